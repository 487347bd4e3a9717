"""The predictive distribution of a Gaussian response, which is a mixture of normals or of t's."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Array, Vector, capped_exp, or_one
from linbayes.core.families.jet import Values
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.rules import hermite

MOST_VARIANCE = 0.25  # of log σ on two degrees of freedom, at which σ² ceases to have a mean
TAILS = 1.96**2 - 1  # a variance v of log σ widens a 95% interval as exp(TAILS v) on σ² would


@dataclass(frozen=True)
class GaussianPredictive:
    """The distribution of a new Gaussian response. Both mixtures are centred on `mean`."""

    mean: Vector
    of_mean: Mixture  # the uncertainty of the row's mean
    of_new: Mixture  # the same with the noise of a new response added

    def std(self) -> Vector:
        return self.of_new.std()

    def interval(self, level: float) -> tuple[Vector, Vector]:
        return self.of_new.interval(level, self.mean)

    def mean_interval(self, level: float) -> tuple[Vector, Vector]:
        return self.of_mean.interval(level, self.mean)

    def log_density(self, y: Vector) -> Vector:
        return self.of_new.log_density(y - self.mean)

    def quantile(self, probability: Values) -> Vector:
        return self.mean + self.of_new.quantile(probability)

    def cdf_and_sf(self, y: Vector) -> tuple[Vector, Vector]:
        return self.of_new.cdf_and_sf(y - self.mean)

    def partial_expectations(self, amount: Vector) -> tuple[Vector, Vector]:
        below = self.of_new.shortfall(amount - self.mean)
        return below, below + self.mean - amount


def heteroscedastic_predictive(
    eta: Vector,
    errors: Mixture,
    dispersions: Array,
    log_sd_variance: Vector,
    widened: Vector | None,
    covariance: Values = 0.0,
) -> GaussianPredictive:
    """Return the predictive distribution of rows whose log noise sd is itself uncertain.

    A row's mean is `eta` plus `errors`, and each component of those has a σ² in `dispersions`.
    The error of log σ is Gaussian. It is integrated by a Gauss-Hermite rule, at whose node z the
    noise variance has the factor exp(2 z √log_sd_variance). The mean is conditioned on z through
    its `covariance` with log σ.

    `widened` is a multiple by which the variance of the mean already allows for the error of σ.
    If it is given, the factor at each node takes its place.
    """
    nodes, weights = hermite(5)
    dispersions = np.broadcast_to(dispersions, errors.squares.shape)
    pooled, dispersions = errors.pooled(dispersions, dispersions)
    n_pools = len(pooled.weights)
    log_sd_error = np.sqrt(log_sd_variance)
    factors = np.tile(capped_exp(2 * log_sd_error[:, None] * nodes), n_pools)
    noise = np.repeat(dispersions, len(nodes), axis=1) * factors

    by_node = pooled.repeated(weights)
    slope_on_z = (covariance / or_one(log_sd_error))[:, None]
    offsets = by_node.offsets + np.tile(slope_on_z * nodes, n_pools)
    squares = np.maximum(by_node.squares - slope_on_z**2, 0.0)
    if widened is not None:
        squares = squares * factors / widened[:, None]
    conditioned = replace(by_node, offsets=offsets, squares=squares)
    return GaussianPredictive(eta, errors, conditioned.plus_noise(noise))
