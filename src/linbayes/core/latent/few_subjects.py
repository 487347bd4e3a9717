"""A proposal for the covariance of visits, where the subjects are hardly more than the visits.

The prior has a factor Pᵢᵢ^-h for each diagonal entry of the precision P = UᵀU, which leaves the
posterior far from Gaussian. But that factor is ∫ λ^(h - 1) exp(-λ Pᵢᵢ) dλ, and given those λ each
row a of Bartlett's triangle is nearly that of a Wishart, with the density aⱼ^m exp(-aᵀM a / 2) in
the log of its diagonal entry. So the λ are drawn first, and then the rows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv, gammaln, ndtr, stdtrit

from linbayes.common.arrays import Array, Matrix, Vector, row_squares
from linbayes.core.integration.lattice import weighed
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.latent.unstructured import Bartlett

_TAILS = 8.0  # the degrees of freedom of the proposal for each log λ
_ROUNDS = 6  # in which that proposal takes the moments of its own weighted points
_LEAST = 1e-3  # of an eigenvalue of the rows' part of M, in which each subject adds about 1


@dataclass(frozen=True)
class WishartMixture:
    """The rows of Bartlett's triangle, as a mixture over λ."""

    origin: Matrix  # U₀, with columns of length 1, so that each λ is about h
    powers: Vector  # m, by row
    matrices: list[Matrix]  # M at λ = 0, by row

    @staticmethod
    def of(coordinates: Bartlett, curvature: Matrix, tilt: float) -> WishartMixture:
        """Match the curvature at the origin, the mode of the posterior with `tilt` less power."""
        origin = coordinates.origin / np.linalg.norm(coordinates.origin, axis=0)
        count, h = len(origin), (len(origin) + 1) / 2
        powers, matrices = np.zeros(count), []
        for row in range(count):
            places = [*(count + row * (row - 1) // 2 + np.arange(row)), row]
            slopes = 2 * origin[row] * origin[: row + 1]  # of each log Pᵢᵢ
            given = curvature[np.ix_(places, places)] + h * slopes @ slopes.T
            given[-1, :-1] = given[:-1, -1] = 0.0  # as the gradient is 0
            given[-1, -1] /= 2
            powers[row] = given[-1, -1] + tilt
            values, axes = np.linalg.eigh(given - 2 * h * origin[: row + 1] @ origin[: row + 1].T)
            matrices.append(axes * np.maximum(values, _LEAST) @ axes.T)
        return WishartMixture(origin, powers, matrices)

    def widened(self, share: float) -> WishartMixture:
        """Return the mixture that this share of the subjects would give."""
        of_jacobian = np.arange(len(self.powers)) + 2
        powers = of_jacobian + share * (self.powers - of_jacobian)
        return WishartMixture(self.origin, powers, [share * own for own in self.matrices])

    @property
    def _h(self) -> float:
        return (len(self.origin) + 1) / 2

    def _roots(self, log_rates: Matrix) -> list[Array]:
        """Return each row's Cholesky factor of M, at each point of log λ."""
        added = 2 * (self.origin * np.exp(log_rates)[:, None]) @ self.origin.T
        whole = (own + added[:, : len(own), : len(own)] for own in self.matrices)
        return [np.asarray(np.linalg.cholesky(matrix)) for matrix in whole]

    def _log_marginal(self, log_rates: Matrix) -> Vector:
        """Return the log density of log λ, but for a constant."""
        logs = self._h * log_rates.sum(axis=1)
        for power, root in zip(self.powers, self._roots(log_rates), strict=True):
            diagonal = np.log(np.einsum("nii->ni", root))
            logs -= diagonal[:, :-1].sum(axis=1) + power * diagonal[:, -1]
        return np.asarray(logs)

    def _log_rates(self, z: Matrix) -> tuple[Matrix, Vector]:
        """Turn standard normal points into ones of log λ, and return their log density too."""
        t = stdtrit(_TAILS, ndtr(z))
        log_t = t_log_density(t**2, _TAILS).sum(axis=1)
        centre, covariance = np.full(z.shape[1], math.log(self._h)), np.eye(z.shape[1]) / 4
        for _ in range(_ROUNDS):
            root = np.linalg.cholesky(covariance)
            points, log_q = centre + t @ root.T, log_t - np.log(root.diagonal()).sum()
            nodes = weighed(points, self._log_marginal(points) - log_q)
            trust = nodes.effective / (nodes.effective + len(root))
            centre = nodes.weights @ points
            spread = ((points - centre).T * nodes.weights) @ (points - centre)
            covariance = trust * spread * (1 - 1 / _TAILS) + (1 - trust) * covariance
        return points, log_q

    def drawn(self, z: Matrix) -> tuple[Matrix, Vector]:
        """Turn standard normal points into Bartlett's coordinates, which take one more by visit.

        With them comes what to divide the posterior by, in logs: the density of λ and the point,
        over that of λ given the point.
        """
        count, h = len(self.origin), self._h
        log_rates, log_q = self._log_rates(z[:, :count])
        triangles = np.zeros((len(z), count, count))
        triangles[:, *np.tril_indices(count, -1)] = z[:, 2 * count :]
        log_q += t_log_density(z[:, 2 * count :] ** 2, math.inf).sum(axis=1)
        for row, (power, root) in enumerate(zip(self.powers, self._roots(log_rates), strict=True)):
            half_square = gammaincinv(power / 2, ndtr(z[:, count + row]))
            triangles[:, row, row] = np.sqrt(2 * half_square)
            standard = triangles[:, row, : row + 1, None]
            triangles[:, row, : row + 1] = np.linalg.solve(root.swapaxes(1, 2), standard)[:, :, 0]
            log_q += (
                power / 2 * np.log(half_square) - half_square + math.log(2) - gammaln(power / 2)
            )
            log_q += np.log(np.einsum("nii->ni", root)[:, :-1]).sum(axis=1)
        gammas = np.exp(log_rates) * row_squares((triangles @ self.origin).swapaxes(1, 2))
        log_q -= (h * np.log(gammas) - gammas - gammaln(h)).sum(axis=1)
        diagonal = np.log(np.einsum("nii->ni", triangles))
        return np.hstack([diagonal, triangles[:, *np.tril_indices(count, -1)]]), log_q
