"""Learning one prior sd for all of a classifier's slopes, from a Gaussian posterior.

Dividing that posterior by its prior leaves a Gaussian stand-in for the likelihood. With that held,
one eigendecomposition gives the evidence and the posterior under any other sd.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector, log_sum_exp
from linbayes.core.linalg.factor import triangularise
from linbayes.core.priors.default import DECISIVE
from linbayes.core.priors.scale import log_half_t

_STEP = 0.02
_LOG_SDS = np.arange(-10.0, 14.0, _STEP)  # one far value can make a standardised slope thousands
# The prior is a half-t(3) times the sd, over the half-t's mean. The half-t alone has so much mass
# near zero that intervals for small slopes are too narrow.
_LOG_PRIOR = log_half_t(_LOG_SDS) + _LOG_SDS - np.log(2 * np.sqrt(3) / np.pi) + np.log(_STEP)


@dataclass(frozen=True)
class SlopeScale:
    """The evidence and the posterior as functions of the slopes' prior sd.

    The posterior under `sd` is mean + root @ z, in coordinates where that prior is standard normal.
    On a principal axis of the slopes with the posterior variance v, a prior variance of r in place
    of 1 multiplies both the mean and the variance by 1 / (1 + v (1 / r - 1)).
    """

    mean: Vector
    root: Matrix
    is_slope: Mask
    sd: float  # of the standardised slopes, in that prior

    @cached_property
    def _axes(self) -> tuple[Vector, Matrix]:
        """The slopes' posterior variances along their principal axes, and those axes."""
        slopes = self.root[self.is_slope]
        variances, axes = np.linalg.eigh(slopes @ slopes.T)
        return np.maximum(variances, 1e-15), axes

    @property
    def _unlearned(self) -> Vector:
        """The share of the prior's variance that is left on each axis, which is at most all."""
        return np.minimum(self._axes[0], 1.0)

    def _shrinkage(self, ratio: Vector | float) -> Matrix:
        """Return the factor on each axis's mean and variance, for a prior variance of `ratio`."""
        return 1 / (1 + np.multiply.outer(1 / ratio - 1, self._unlearned))

    @cached_property
    def _log_weights(self) -> Vector:
        """The log of the prior times the evidence, over the present evidence, at each sd of the
        grid.
        """
        (variances, axes), ratios = self._axes, np.exp(2 * _LOG_SDS) / self.sd**2
        factors, squares = self._shrinkage(ratios), (self.mean[self.is_slope] @ axes) ** 2
        fits = (1 - 1 / ratios) * (factors @ squares)
        volumes = np.log(factors).sum(axis=1) - len(variances) * np.log(ratios)
        return (fits + volumes) / 2 + _LOG_PRIOR

    @property
    def log_gain(self) -> float:
        """The amount that integrating over the sd adds to the log evidence."""
        return float(log_sum_exp(self._log_weights))

    @property
    def learned_sd(self) -> float:
        """The slopes' prior sd at the posterior mean of its log."""
        return float(np.exp(np.exp(self._log_weights - self.log_gain) @ _LOG_SDS))

    def log_gain_at(self, sd: float) -> float:
        """Return what a prior of this sd adds to the log evidence."""
        gains = self._log_weights - _LOG_PRIOR
        return float(np.interp(np.log(sd), _LOG_SDS, gains))

    def outgrows(self, sd: float) -> bool:
        """Say whether the rows show decisively that the slopes are larger than this sd allows."""
        return self.learned_sd > sd and self.log_gain - self.log_gain_at(sd) > DECISIVE

    def under(self, sd: float) -> tuple[Vector, Matrix]:
        """Return the mean and the root under a prior of this sd, in the same coordinates."""
        return self._shrunk_by(self._shrinkage((sd / self.sd) ** 2))

    def integrated(self) -> tuple[Vector, Matrix]:
        """Return the mean and a root of the covariance, over the posterior of the sd."""
        weights = np.exp(self._log_weights - self.log_gain)
        by_sd = self._shrinkage(np.exp(2 * _LOG_SDS) / self.sd**2)
        mean, root = self._shrunk_by(weights @ by_sd)
        _, moves, along = self._along_axes
        between = triangularise(np.sqrt(weights)[:, None] * (by_sd - weights @ by_sd) * along)
        return mean, triangularise(root.T, between @ moves.T).T

    @cached_property
    def _along_axes(self) -> tuple[Matrix, Matrix, Vector]:
        """The directions of z that move the slopes along their axes, those moves, and the mean.

        The mean is in units of the moves, in which the intercepts follow the slopes.
        """
        variances, axes = self._axes
        directions = self.root[self.is_slope].T @ axes / np.sqrt(variances)
        return (
            directions,
            self.root @ directions,
            self.mean[self.is_slope] @ axes / np.sqrt(variances),
        )

    def _shrunk_by(self, factors: Vector) -> tuple[Vector, Matrix]:
        """Return the mean and the root after these factors on each axis's mean and variance."""
        directions, moves, along = self._along_axes
        root = self.root + (moves * (np.sqrt(factors) - 1)) @ directions.T
        return self.mean + moves @ ((factors - 1) * along), root
