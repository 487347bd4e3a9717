"""What the classical and the Bayesian model of a family share."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from linbayes.core.families.additive import Additive
from linbayes.core.families.censored import LocationFamily
from linbayes.core.families.edges import Edged
from linbayes.core.families.family import Family
from linbayes.core.families.multiplicative import Multiplicative
from linbayes.core.families.precisions import WithPrecisions
from linbayes.core.families.univariate import OnePredictor, UnivariateFamily
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.methods import registry
from linbayes.core.methods.compound import CompoundModel
from linbayes.core.methods.edges import require_inside
from linbayes.core.methods.method import (
    Method,
    require_one_response,
)
from linbayes.core.methods.precisions import as_precisions, fit_with_precisions
from linbayes.core.summaries.blocks import (
    Block,
    Source,
    less_offset,
    weighted_sum,
)
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_FOLLOWS = {
    "noise": "log of the spread follows",
    "zeros": "log odds of an extra zero follow",
    "hurdle": "log odds of a zero follow",
}


@dataclass(frozen=True)
class FamilyMethod(Method[RegressionFit]):
    """A method for a family of numbers, with any formulas for its noise or its zeros."""

    family: UnivariateFamily
    noise: str | None = field(default=None, kw_only=True)
    zeros: str | None = field(default=None, kw_only=True)
    hurdle: str | None = field(default=None, kw_only=True)
    power: float | None = field(default=None, kw_only=True)  # of a Tweedie, if it is given

    def __post_init__(self) -> None:
        if self.zeros is not None and self.hurdle is not None:
            raise InputError("Give zeros or hurdle, not both.")
        if self._has_link_unit and (self.noise or self.zeros or self.hurdle):
            raise InputError(
                f'link="{self.family.link.name}" takes no noise, zeros or hurdle. Drop link, and '
                "ask effects for differences or ratios."
            )
        if self.precisions:
            self._require_one_dispersion(self.row_design.weights or "weight")

    @property
    def _has_link_unit(self) -> bool:
        """Whether its link needs to know the mean response."""
        return isinstance(self.family.link, Edged) or isinstance(self.family, Multiplicative)

    @property
    def entry(self) -> registry.Entry:
        is_relinked = isinstance(self.family, Multiplicative)
        return registry.with_log_link(super().entry) if is_relinked else super().entry

    def _require_one_dispersion(self, weights: str) -> None:
        """Refuse precisions where a row's variance has a part that the dispersion doesn't set."""
        tweedie = "bayes-tweedie" if self.bayesian else "tweedie"
        if self.family.response.whole:
            raise InputError(
                f"{self.name} takes no precisions, since an average of counts is not a count. Fit "
                f"{tweedie} to the averages, with the same weights. Or drop the weights, and model "
                f'the totals with offset(log({weights})) and noise="log({weights})".'
            )
        if self.hurdle is not None:
            raise InputError(
                "hurdle takes no precisions, since an average of more rows is less often zero. "
                f"Drop hurdle and use {tweedie}, which allows for that. Or drop the weights, and "
                f'give hurdle="log({weights})" and noise="log({weights})".'
            )

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        if not self._has_link_unit:
            return self._fit_rows(source, previous)
        source = source.kept()
        unit = self._mean_response(source) if previous is None else previous.link_unit
        fit = self.in_units(unit)._fit_rows(source, previous)
        if self.refuses_edges:
            require_inside(fit, source)
        return replace(fit, link_unit=unit)

    def _mean_response(self, source: Source) -> float:
        _, weight, total, _ = source.total(partial(_checked_sums, self.family, source.layout))
        if not total > 0:
            raise InputError(
                f'link="{self.family.link.name}" needs a mean above 0, and that of '
                f"{source.layout.outcomes[0]} is {total / weight:.6g}. Drop link."
            )
        return float(total / weight)

    def in_units(self, unit: float) -> Self:
        """Return the method for a response of this typical size."""
        return replace(self, family=self.family.in_units(unit))

    def _fit_rows(self, source: Source, previous: RegressionFit | None) -> RegressionFit:
        fit_family = partial(self.fit_family, previous=previous)
        return fit_with_precisions(fit_family, source) if self.precisions else fit_family(source)

    @abstractmethod
    def fit_family(self, source: Source, previous: RegressionFit | None) -> RegressionFit:
        """Fit the source's `rows`, in which any precisions have a mean of 1."""

    def takes_scales(self) -> bool:
        return True

    def for_censored(self, written: str) -> Method[Any]:
        if self.hurdle is not None:
            raise InputError(f"hurdle takes a plain response, and no {written}().")
        if isinstance(self.family, Multiplicative):
            raise InputError(f'link="log" takes no {written}(). Drop link, or use lognormal.')
        return self if self.censors else super().for_censored(written)

    @property
    def censors(self) -> bool:
        """Whether it can fit a censored response."""
        return isinstance(self.family, LocationFamily)

    def compound(self, source: Source) -> CompoundModel:
        """Return the model of these rows with all of its predictors."""
        likelihood = self._censored_family(source.layout)
        return CompoundModel(self.name, self.family, likelihood, source, precisions=self.precisions)

    def rows(self, source: Source) -> Source:
        """Return the rows as the family reads them, kept for many passes.

        An offset in the response's own units is subtracted, and precisions go with the response.
        """
        in_units = source.layout.offset and self.family.link.linear
        source = source.map(less_offset) if in_units else source
        return (as_precisions(source) if self.precisions else source).kept()

    @property
    def response_family(self) -> Family:
        return self.family

    def require_terms(self, layout: Layout) -> None:
        require_one_response(layout, self.name)
        if layout.visits and isinstance(self.family, Multiplicative):
            raise InputError(f'link="log" takes no {layout.visits.name}. Drop one or the other.')
        if layout.offset and isinstance(self.family, Additive):
            raise InputError(
                'With link="identity" an offset would be added to the mean, where an exposure '
                "multiplies it. Drop link, and ask effects for differences. Or multiply each term "
                "by the exposure, as in y ~ 0 + years + years:x."
            )
        super().require_terms(layout)

    def likelihood_family(self, layout: Layout) -> OnePredictor:
        """Return the family as the `rows` need it, where they are censored or have precisions."""
        family = self._censored_family(layout)
        return WithPrecisions(base=family) if self.precisions else family

    def _censored_family(self, layout: Layout) -> OnePredictor:
        if layout.censored and isinstance(self.family, LocationFamily):
            return self.family.censored()
        return self.family

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        """Say how to read the coefficients and the weights, and what further formulas model."""
        link = self.family.link
        sentences = []
        if link.ratio:
            sentences.append(
                f"Coefficients are on the {link.scale} scale: each {link.ratio.replace('_', ' ')} "
                f"is the factor on the {link.multiplies} for one unit."
            )
        elif link.scale == "identity":
            sentences.append("The link is the identity: coefficients are differences in the mean.")
        elif not link.linear:
            sentences.append(f"Coefficients are on the {link.scale} scale of the mean.")
        if self.power is not None:
            sentences.append(f"The power is fixed at {self.power:g}.")
        if fit.precisions and (parameter := self.family.dispersion_parameter):
            sentences.append(
                f"Weights are precisions, so {parameter.name} is that of a row of weight 1."
            )
        if self.zeros or self.hurdle or layout.cuts:
            sentences.append(
                "They are of one part of the response. means and effects are of the whole."
            )
        formulas = {"noise": self.noise, "zeros": self.zeros, "hurdle": self.hurdle}
        return sentences + [f"The {_FOLLOWS[name]} {formulas[name]}." for name in layout.formulas]

    def checked_sums(self, source: Source, *, zeros: bool = False) -> tuple[int, float, float]:
        """Check the responses, and return the rows, their weight and a start for the intercept.

        That is the link of the mean response, less the mean offset. With `zeros`, counts may all
        be 0.
        """
        n_rows, weight, total, offsets = source.total(
            partial(_checked_sums, self.family, source.layout)
        )
        if self.family.response.whole and not (total or zeros):
            raise InputError(
                f"{source.layout.outcomes[0]} is zero in every row, so its rate has no estimate "
                "above 0."
            )
        level = self.family.link(np.array(total / weight)) - offsets / weight if total else 0.0
        return n_rows, weight, float(level)


def _checked_sums(
    family: UnivariateFamily, layout: Layout, block: Block
) -> tuple[int, float, float, float]:
    """Check a block's responses, and sum its rows, weights, responses and offsets."""
    y = block.y.reshape(len(block))
    if not np.isfinite(y).all():
        block.reject_non_finite(layout.names)
    places = (block.origin or 0) + (np.arange(len(y)) if block.rows is None else block.rows)
    if block.bounds is None:
        response = family.response.under(layout.formulas)
        response.require_valid(y, layout.outcomes[0], lambda row: f"row index {places[row]}")
    offsets = weighted_sum(block.plus_offset(np.zeros(len(y))), block.weight)
    return len(block), block.total_weight, weighted_sum(y, block.weight), offsets
