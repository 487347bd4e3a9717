"""Any family, with predictors for its other parameters: `noise=`, and a Tweedie power."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np

from linbayes.common.arrays import Array
from linbayes.core.families.family import LOG_DISPERSION, SIGMA, Family, Responses
from linbayes.core.families.jet import Jet, Values
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.normal import Normal
from linbayes.core.families.precisions import WithPrecisions
from linbayes.core.families.univariate import ETA, POWER, OnePredictor, UnivariateFamily

# The variable of a family's jet that each predictor moves, and the rate at which it does.
_MOVES = {"noise": (LOG_DISPERSION, 2.0), "power": (POWER, 1.0)}


@dataclass(frozen=True)
class DistributionalFamily(CompoundFamily):
    """A distributional family: after η comes one predictor for each parameter in `names`.

    With any such parameter the saturated density varies too, so it counts as part of the loss.
    """

    family: OnePredictor
    names: tuple[str, ...] = ()

    @property
    def base(self) -> OnePredictor:
        return self.family

    @property
    def n_predictors(self) -> int:
        return 1 + len(self.names)

    @property
    def is_gaussian(self) -> bool:
        """Whether the rows are Gaussian and uncensored, with a formula for their noise."""
        family = self.family.base if isinstance(self.family, WithPrecisions) else self.family
        return isinstance(family, Normal) and self.names == ("noise",)

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        return replace(self, family=self.family.at(dispersion), curvature=curvature)

    def for_responses(self, y: Responses) -> Family:
        return replace(self, family=cast(OnePredictor, self.family.for_responses(y)))

    def univariate(self, eta: Array) -> UnivariateFamily:
        family = self.family
        for name, predictor in zip(self.names, eta[1:], strict=False):
            family = family.moved(name, predictor)
        return cast(UnivariateFamily, family)

    def bending_distance(self, eta: Array) -> Values:
        return (
            np.sqrt(self.univariate(eta).dispersion) if self.dispersion_parameter is SIGMA else 1.0
        )

    def starting_eta(self, y: Responses) -> Array:
        return np.array([self.family.starting_eta(y), *(np.zeros(len(y)) for _ in self.names)])

    def log_saturated(self, y: Responses) -> Array:
        return np.zeros(len(y)) if self.names else self.family.log_saturated(y)

    def log_density(
        self, y: Responses, eta: Array, order: int, *, in_dispersion: bool = False
    ) -> Jet:
        """Restate the base family's jet in terms of the predictors, by the chain rule."""
        family: OnePredictor = self.univariate(eta)
        if not self.names and not in_dispersion:
            return -family.loss_jet(y, eta[0], order)
        if not order:
            return Jet(family.log_saturated(y) - family.loss(y, eta[0]))
        moves = dict(enumerate([(ETA, 1.0), *(_MOVES[name] for name in self.names)]))
        if in_dispersion:
            moves[LOG_DISPERSION] = LOG_DISPERSION, 1.0
        jet = family.log_density_jet(y, eta[0], order).in_terms_of(moves)
        return jet if self.names else jet.with_value(-family.loss(y, eta[0]))

    def mean(self, eta: Array) -> Array:
        if self.of_times:
            return self.link.inverse(eta[0] + self.univariate(eta).mean_shift())
        return self.link.inverse(eta[0])

    def moments(self, eta: Array) -> tuple[Array, Array]:
        mean = self.mean(eta)
        return mean, self.univariate(eta).variance(mean, mean**2)

    def simulated(self, eta: Array, rng: np.random.Generator) -> Array:
        return self.univariate(eta).simulated(eta[0], rng)

    def cdf(self, y: Array, eta: Array) -> Array:
        return self.univariate(eta).cdf(y, eta[0])

    def survival(self, y: Array, eta: Array) -> Array:
        return self.univariate(eta).survival(y, eta[0])

    def shortfall(self, amount: Array, eta: Array) -> Array:
        return self.univariate(eta).shortfall(amount, eta[0])
