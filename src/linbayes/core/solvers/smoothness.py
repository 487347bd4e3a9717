"""Learning the scales of a penalised likelihood's smooths, from its quadratic expansion.

The coefficients u have the log likelihood bᵀu - uᵀHu / 2 near their estimate. Each is flat, or has
a Gaussian prior whose sd follows from the logs θ of a few scales. With D for the sds, 1 where flat,
and P for the diagonal that marks the others, A = DHD + P, and the restricted likelihood of θ is

    (bᵀ D A⁻¹ D b - log det A) / 2.

Its maximum is often at a scale of 0, where a curve that bends a little has too narrow a band. So
the estimate is the posterior mode of the scales' square roots under their half-t prior, which is
never 0.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from linbayes.common.arrays import Mask, Matrix, Vector, row_squares
from linbayes.core.linalg.factor import damped_cholesky, invert, solve_gram
from linbayes.core.priors.learned import DensePrior

_LOG_SCALES = np.arange(-8.0, 5.1, 0.5)  # at which each scale is tried, and averaged over
_STEP = 1e-5  # of differences in θ
_GRAIN = 2.0**-10  # to which θ is rounded, so that noise from the order of the rows moves nothing


class _Solved(NamedTuple):
    """The posterior of u / sds at one θ."""

    sds: Vector
    factor: Matrix  # of A
    mean: Vector
    log_likelihood: float  # the restricted one


@dataclass(frozen=True)
class Smoothness:
    """The restricted likelihood of the scales. A coordinate of `prior` with no owner is flat."""

    prior: DensePrior
    information: Matrix  # H
    natural: Vector  # b

    @cached_property
    def is_penalised(self) -> Mask:
        return np.array([owner is not None for owner in self.prior.owners])

    def sds(self, theta: Matrix) -> Matrix:
        """Return the coordinates' prior sds, with 1 for a flat one, at each row of θ."""
        return self.prior.root(theta, 1.0, np.ones(len(theta))).values

    def precision(self, theta: Vector) -> Vector:
        """Return each coordinate's prior precision, which is 0 for a flat one."""
        return np.asarray(self.is_penalised / self.sds(theta[None])[0] ** 2)

    def _solved(self, theta: Vector) -> _Solved:
        sds = self.sds(theta[None])[0]
        factor = damped_cholesky(sds[:, None] * self.information * sds + np.diag(self.is_penalised))
        mean = solve_gram(factor, sds * self.natural)
        value = mean @ (sds * self.natural) / 2 - np.log(factor.diagonal()).sum()
        return _Solved(sds, factor, mean, float(value))

    def _log_prior(self, theta: Matrix) -> Vector:
        """Return the log density of the square roots of the scales, at each row of θ."""
        return self.prior.log_density(theta) - theta.sum(axis=1) / 2

    def _loss(self, theta: Vector) -> tuple[float, Vector]:
        """Return minus the log of the restricted likelihood times that density, with its slopes."""
        solved = self._solved(theta)
        in_log_sds = solved.mean**2 + row_squares(invert(solved.factor)) - 1
        up, down = theta + _STEP * np.eye(len(theta)), theta - _STEP * np.eye(len(theta))
        rises = np.log(self.sds(up) / self.sds(down)) @ in_log_sds
        rises += self._log_prior(up) - self._log_prior(down)
        return -solved.log_likelihood - self._log_prior(theta[None])[0], -rises / (2 * _STEP)

    def _along(self, theta: Vector, scale: int) -> tuple[Matrix, list[_Solved]]:
        """Return a grid of θ along one scale, and the posterior at each of its points."""
        points = np.tile(theta, (len(_LOG_SCALES), 1))
        points[:, scale] = _LOG_SCALES
        return points, list(map(self._solved, points))

    def best(self, start: Vector | None) -> Vector:
        """Return the θ of that mode. Without a `start`, grids give one."""
        if start is None:
            start = np.zeros(len(self.prior.scale_names))
            for scale in range(len(start)):
                points, along = self._along(start, scale)
                logs = self._log_prior(points) + [solved.log_likelihood for solved in along]
                start = points[logs.argmax()]
        limits = [(_LOG_SCALES[0], _LOG_SCALES[-1])] * len(start)
        options = {"ftol": 0.0, "gtol": 1e-7}
        found = minimize(self._loss, start, jac=True, bounds=limits, options=options)
        return np.asarray(np.rint(found.x / _GRAIN) * _GRAIN)

    def root(self, theta: Vector) -> Matrix:
        """Return a root of u's covariance, which allows for the error in each scale."""
        solved = self._solved(theta)
        columns = [solved.sds[:, None] * invert(solved.factor)]
        for scale in range(len(theta)):
            points, along = self._along(theta, scale)
            logs = self.prior.log_density(points) + [other.log_likelihood for other in along]
            moves = np.array([other.sds * other.mean for other in along]) - solved.sds * solved.mean
            columns.append(moves.T * np.sqrt(softmax(logs)))
        return np.asarray(np.linalg.qr(np.hstack(columns).T, mode="r")).T

    def _shrunk(self, theta: Vector) -> Matrix:
        """Return I - F, where F takes the fit that has no penalty to this one."""
        inverse = invert(self._solved(theta).factor)
        return np.asarray((inverse @ inverse.T) * self.is_penalised)

    def shares(self, theta: Vector) -> tuple[Vector, Vector]:
        """Return the diagonals of F and of 2F - F², which add up to the edf and to a test's rank.

        Wood's test counts on a rank that falls to the line's where the rows show no bend. So the
        second is taken where each scale has its greatest restricted likelihood, with no prior.
        """
        grids = (self._along(theta, scale)[1] for scale in range(len(theta)))
        likeliest = [np.argmax([solved.log_likelihood for solved in grid]) for grid in grids]
        shrunk = self._shrunk(_LOG_SCALES[likeliest])
        return 1 - self._shrunk(theta).diagonal(), 1 - np.einsum("jk,kj->j", shrunk, shrunk)

    def log_volume(self, theta: Vector) -> float:
        """Return what integrating out the penalised coordinates adds to a penalised maximum."""
        sds = self.sds(theta[None])[0][self.is_penalised]
        information = self.information[np.ix_(self.is_penalised, self.is_penalised)]
        return -float(np.linalg.slogdet(sds[:, None] * information * sds + np.eye(len(sds)))[1]) / 2
