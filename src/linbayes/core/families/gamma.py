"""Positive amounts whose sd is proportional to their mean. The dispersion is 1/shape."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.special import gammainc, gammaincc, gammaln, zeta

from linbayes.common.arrays import Array, Vector, capped_exp
from linbayes.core.families.censored import LocationFamily
from linbayes.core.families.family import LOG_DISPERSION, Parameter
from linbayes.core.families.jet import Jet, partials
from linbayes.core.families.links import LOG, Link
from linbayes.core.families.log_gamma import stirling_remainder
from linbayes.core.families.response import Response
from linbayes.core.families.univariate import ETA

_CLEAR, _MATTERS = 2.0, 1.15  # a gap between two dispersions: as a z value, and as a ratio

_STEP = 0.01  # in the log dispersion, which balances truncation against rounding in a gamma's tail
# Central differences over five points, for the derivatives of order 0 to 3.
_STENCILS = (
    np.array([[0, 0, 12, 0, 0], [1, -8, 0, 8, -1], [-1, 16, -30, 16, -1], [-6, 12, 0, -12, 6]]) / 12
)


@dataclass(frozen=True)
class Gamma(LocationFamily):
    """The gamma family, in which η is the log of the mean."""

    link: Link = field(default=LOG, kw_only=True)

    links = (LOG,)
    response = Response(
        "amount",
        low=0.0,
        requirement="gamma needs amounts above zero. For real zeros, use hurdle= or tweedie.",
    )
    dispersion_parameter = Parameter("shape", -1, orthogonal=True)

    def loss(self, y: Array, eta: Array) -> Array:
        gap = np.minimum(np.log(y) - eta, 300.0)
        return (np.expm1(gap) - gap) / self.dispersion

    def log_saturated(self, y: Array) -> Array:
        shape = 1 / self.dispersion
        # Stirling's series, where the direct form would cancel.
        series = np.log(shape / math.tau) / 2 - self.dispersion / 12
        direct = shape * (np.log(shape) - 1) - gammaln(shape)
        return np.where(shape > 1e4, series, direct) - np.log(y)

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        second = capped_exp(np.log(y) - eta) / self.dispersion
        return 1 / self.dispersion - second, second

    def third(self, y: Array, eta: Array) -> Array:
        return -self.derivatives(y, eta)[1]

    def log_density_jet(self, y: Array, eta: Array, order: int) -> Jet:
        """Return the jet of log(k) / 2 - R(k) - loss, for the shape k and Stirling's remainder R.

        The loss is proportional to k, so each derivative in the log dispersion changes its sign.
        """
        log_shape = -Jet.variable(np.log(self.dispersion), LOG_DISPERSION, order)
        saturated = log_shape * 0.5 - stirling_remainder(log_shape)
        relative_shape = log_shape.chain(np.ones(()), 1.0, 1.0, 1.0)
        loss = relative_shape * self.loss_jet(y, eta, order)
        return saturated.with_value(self.log_saturated(y)) - loss

    def log_band_jet(self, low: Vector | None, high: Vector | None, eta: Array, order: int) -> Jet:
        """Return the jet, with numerical derivatives in the log dispersion and exact ones in η.

        The incomplete gamma function has no closed derivative in its shape. The differences are
        good to about 1e-8, or 1e-4 for the third in the dispersion alone.
        """
        dispersions = [self.dispersion * math.exp(_STEP * move) for move in range(-2, 3)]
        moved = -np.array([self.at(d).band_terms(low, high, eta, order) for d in dispersions])
        derivatives = {}
        for key in partials((LOG_DISPERSION, ETA), order):
            count = key.count(LOG_DISPERSION)
            stencil = _STENCILS[count] / _STEP**count
            derivatives[key] = np.tensordot(stencil, moved[:, key.count(ETA)], 1)
        return Jet(moved[2, 0], derivatives, order)

    def information(self, eta: Array) -> Array:
        return np.ones_like(eta) / self.dispersion

    def cdf(self, y: Array, eta: Array) -> Array:
        return gammainc(1 / self.dispersion, y * capped_exp(-eta) / self.dispersion)

    def survival(self, y: Array, eta: Array) -> Array:
        return gammaincc(1 / self.dispersion, y * capped_exp(-eta) / self.dispersion)

    def shortfall(self, amount: Array, eta: Array) -> Array:
        weighted = gammainc(1 / self.dispersion + 1, amount * capped_exp(-eta) / self.dispersion)
        return amount * self.cdf(amount, eta) - capped_exp(eta) * weighted

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return self.dispersion * mean_square

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return rng.gamma(1 / self.dispersion, self.dispersion * capped_exp(eta))

    def dispersion_warning(self, excess: float, square: float, total: float) -> str | None:
        """Compare Pearson's dispersion with the likelihood's. They agree if the noise is gamma."""
        shape, ratio = 1 / self.dispersion, excess / square / self.dispersion
        likelihood_variance = 1 / (shape**2 * zeta(2, shape) - shape) if shape < 1e4 else 2.0
        error = math.sqrt((2 + 2 * self.dispersion - likelihood_variance) / square)
        if abs(math.log(ratio)) < max(_CLEAR * error, math.log(_MATTERS)):
            return None
        return (
            f"Pearson's dispersion is {ratio:.3g} times the gamma's own, so the noise is not gamma "
            f"and the intervals are too {'narrow' if ratio > 1 else 'wide'}. For effects, use "
            'errors="robust".'
        )
