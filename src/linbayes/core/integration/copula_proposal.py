"""An importance-sampling proposal for many hyperparameters, which follows each one's own skew.

Over many dimensions a small mismatch in each leaves all the weight on a few nodes. So each
coordinate's margin is shaped like the posterior along a line through the mode, and a Gaussian
copula joins the margins.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtrit

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.integration.lattice import SIZES, Nodes, Proposal, lattice
from linbayes.core.integration.mixture import t_log_density
from linbayes.core.integration.mode import Batched, Mode

# Both are distances from the mode, in a coordinate's conditional sds. They reach further to the
# left, where the log of an sd has its long tail.
_PROBES = np.array([-4.5, -1.7, 1.3, 2.8])  # where the posterior is evaluated
_GRID = np.linspace(-20, 12, 257)  # where each margin is tabulated

_WIDEST_CONDITIONAL_SD = 1.0
_MOST_WIDENING = 3.0  # of a margin, from its conditional sd towards its marginal sd
_FALL_OUTSIDE = 50.0  # the fall in log density that stands for an infinite or undefined one


@dataclass(frozen=True)
class CopulaProposal(Proposal):
    """A copula proposal, whose `axes` are a square root of the copula's correlation matrix.

    The scores axes @ z are mapped to each coordinate's margin by interpolation in three tables,
    which have shape (coordinates, grid points).
    """

    offsets: Matrix  # the distance from the centre
    normal_scores: Matrix  # Φ⁻¹ of the margin's distribution function there
    log_slopes: Matrix  # the log of d offset / d score, which is the Jacobian
    basis: Matrix  # which takes these coordinates to the points, and keeps volumes

    @staticmethod
    def of(
        log_density: Batched, mode: Mode, signs: Mask, basis: Matrix | None = None
    ) -> CopulaProposal:
        """Shape the margins from four evaluations along each coordinate.

        The correlations are those of Laplace's approximation at the mode. A margin can follow a
        long tail only along its own coordinate, so a `basis` may give other ones than the points'.
        """
        size = len(mode.point)
        basis = np.eye(size) if basis is None else basis
        curvature = basis.T @ mode.curvature @ basis
        point = np.asarray(np.linalg.solve(basis, mode.point), np.float64)
        mode = replace(mode, point=point, curvature=curvature)
        root = Proposal.around(mode, signs).axes
        covariance = root @ root.T
        sds = np.sqrt(covariance.diagonal())
        conditional_sds = np.linalg.inv(covariance).diagonal() ** -0.5
        units = np.minimum(conditional_sds, _WIDEST_CONDITIONAL_SD)

        moves = (_PROBES[:, None, None] * np.diag(units)).reshape(-1, size)
        values = log_density((mode.point + np.vstack([np.zeros(size), moves])) @ basis.T)
        falls = np.nan_to_num(values[0] - values[1:], nan=_FALL_OUTSIDE, posinf=_FALL_OUTSIDE)
        margins = [_margin(of_coordinate) for of_coordinate in falls.reshape(-1, size).T]
        scores, log_slopes = map(np.array, zip(*margins, strict=True))
        stretch = units * np.minimum(sds / conditional_sds, _MOST_WIDENING)

        eigenvalues, vectors = np.linalg.eigh(covariance / np.outer(sds, sds))
        correlation_root = (vectors * np.sqrt(np.abs(eigenvalues))) @ vectors.T
        return CopulaProposal(
            centre=mode.point,
            # The widest come first, so that the order of the terms is immaterial.
            axes=correlation_root[:, np.argsort(-sds)],
            n_free=size,
            signs=signs,
            offsets=np.outer(stretch, _GRID),
            normal_scores=scores,
            log_slopes=log_slopes + np.log(stretch)[:, None],
            basis=basis,
        )

    def size(self, most: float) -> int:
        """Choose the number of nodes, which is over 100 and over three for each coordinate."""
        least = next((n for n in SIZES if n > max(3 * self.n_free, 100)), SIZES[-1])
        return max([least, *(n for n in SIZES if n <= min(most, 251))])

    def placed(self, n: int) -> tuple[Matrix, Vector]:
        """Return n points and their log volumes. The z are t variables, for heavier tails."""
        dof = self.n_free + 2.0
        z = stdtrit(dof, lattice(n, self.n_free))
        log_volumes = np.linalg.slogdet(self.axes)[1] - t_log_density(z**2, dof).sum(axis=1)
        points = np.empty_like(z)
        for coordinate, scores in enumerate(self.axes @ z.T):
            tabulated = self.normal_scores[coordinate]
            offsets = np.interp(scores, tabulated, self.offsets[coordinate])
            points[:, coordinate] = self.centre[coordinate] + offsets
            log_volumes += np.interp(scores, tabulated, self.log_slopes[coordinate])
        return points @ self.basis.T, log_volumes - np.log(n)

    def adapted(self, nodes: Nodes) -> None:
        """Return None, since this proposal is never adapted to its weights."""
        return None


def _margin(falls: Vector) -> tuple[Vector, Vector]:
    """Tabulate a margin on `_GRID`, given how far the log density falls at each of `_PROBES`.

    Return each grid point's normal score, and the log of d(grid point) / d(score).
    """
    # The density must fall, and go on falling, for the margin to be proper.
    falls = np.maximum(falls, 0.2 * np.abs(_PROBES))
    falls[[0, -1]] = np.maximum(falls[[0, -1]], falls[[1, -2]] + 0.5)
    # The signed root of twice the fall is straight for a Gaussian, so that is what is interpolated.
    knots = np.insert(_PROBES, 2, 0.0)
    signed_roots = np.insert(np.sign(_PROBES) * np.sqrt(2 * falls), 2, 0.0)
    fall = np.interp(_GRID, knots, signed_roots) ** 2 / 2
    # Beyond the probes the fall goes on as a line, as it does for the log of a small sd.
    left, right = np.maximum(_PROBES[0] - _GRID, 0.0), np.maximum(_GRID - _PROBES[-1], 0.0)
    fall += left * (falls[0] - falls[1]) / (_PROBES[1] - _PROBES[0])
    fall += right * (falls[3] - falls[2]) / (_PROBES[3] - _PROBES[2])
    masses = np.exp(-np.minimum(fall, 300.0))
    masses /= masses.sum()
    # Each tail is summed from its own end, to keep its digits.
    below = np.cumsum(masses) - masses / 2
    above = np.cumsum(masses[::-1])[::-1] - masses / 2
    scores = np.where(below < 0.5, ndtri(below), -ndtri(above))
    return scores, t_log_density(scores**2, np.inf) - np.log(masses / (_GRID[1] - _GRID[0]))
