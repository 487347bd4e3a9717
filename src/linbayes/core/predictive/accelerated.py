"""The predictive distribution of a time under an accelerated failure time family."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Matrix, Vector, capped_exp
from linbayes.core.families.accelerated import Accelerated
from linbayes.core.integration.mixture import Mixture
from linbayes.core.predictive.averaged import AveragedPredictive
from linbayes.core.predictive.conditional_survival import conditional_mean_and_sd


@dataclass(frozen=True)
class AcceleratedPredictive(AveragedPredictive):
    """The distribution of T, where log T = η + σε, averaged over η and σ. It is a `Lifetime`."""

    family: Accelerated
    # In a classical fit: the joint error of η and σ, as a mixture with a σ² for each component.
    # Only the confidence intervals use it.
    errors: tuple[Mixture, Vector] | None = None

    @property
    def mean(self) -> Vector:
        if self.plug_in:
            return capped_exp(self.eta + np.ravel(self.family.mean_shift()))
        return self._moments[0] @ self.eta_mixture.weights

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.typical_interval(np.zeros(len(self.eta)), level)

    def _interval(self, function: Callable[[Accelerated, Matrix], Matrix], level: float) -> Matrix:
        """Return the interval for a function that is nearly straight in η, with shape (2, rows).

        Within each component the function is replaced by its secant across the interval for η,
        which makes it Gaussian. A classical fit then takes a single t of the mixture's variance.
        """
        mixture, dispersions = self.errors or (self.eta_mixture, self.family.dispersion)
        family = self.family.at(dispersions)
        z = ndtri((1 + level) / 2)
        means = self.eta[:, None] + mixture.offsets
        half_widths = z * np.sqrt(mixture.squares)
        at_lower = function(family, means - half_widths)
        at_upper = function(family, means + half_widths)
        midpoints = (at_upper + at_lower) / 2
        centre = midpoints @ mixture.weights
        variances = np.maximum(((at_upper - at_lower) / (2 * z)) ** 2, 1e-20)  # it may be flat
        of_function = Mixture(mixture.weights, midpoints - centre[:, None], variances, np.inf)
        if self.errors is not None:
            of_function = Mixture.single(of_function.std() ** 2, mixture.dof)
        return np.array(of_function.interval(level, centre))

    def survival_interval(self, time: float, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the interval for P(T > time | T > since), from that for log(-log P)."""

        def log_cumulative_hazard(family: Accelerated, eta: Matrix) -> Matrix:
            at_start = family.cumulative_hazard(since[:, None], eta)
            return np.log(np.maximum(family.cumulative_hazard(time, eta) - at_start, 1e-300))

        upper, lower = np.exp(-capped_exp(self._interval(log_cumulative_hazard, level)))
        return lower, upper

    def typical(self, since: Vector) -> tuple[Vector, Vector]:
        """Return the mean and sd of T, given that T > since."""
        rows = np.arange(len(since))
        mean, sd = conditional_mean_and_sd(
            self._averaged("survival", since, rows),
            self._averaged("mean_above", since, rows),
            self._averaged("square_above", since, rows),
        )
        return np.where(since > 0, mean, self.mean), np.where(since > 0, sd, self.std())

    def typical_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the interval for E[T | T > since], from that for its log."""

        def log_mean(family: Accelerated, eta: Matrix) -> Matrix:
            if not since.any():
                return eta + family.mean_shift()
            log_share = np.log(np.maximum(family.share_above(1, since[:, None], eta), 1e-300))
            log_mean_above = eta + family.mean_shift() + log_share
            return log_mean_above + family.cumulative_hazard(since[:, None], eta)

        lower, upper = capped_exp(self._interval(log_mean, level))
        return lower, upper

    def median_interval(self, since: Vector, level: float) -> tuple[Vector, Vector]:
        """Return the interval for the median of T given T > since, from that for its log."""
        ends = self._interval(lambda family, eta: family.log_median(since[:, None], eta), level)
        lower, upper = capped_exp(ends)
        return lower, upper
