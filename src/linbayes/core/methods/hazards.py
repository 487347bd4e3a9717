"""What the proportional hazards models share, in which a row's hazard is a baseline × exp(η)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.families.family import Family
from linbayes.core.families.piecewise import Hazard
from linbayes.core.fits.hazards import Baseline
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.methods.method import Method
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_RATIOS = "Each hazard ratio is the factor on the rate of events for one unit, at any time."
_VARYING_RATIOS = (
    "Each hazard ratio is the factor on the rate of events for one unit. Where it varies with "
    "time, the coefficient is its log's average over the events."
)


@dataclass(frozen=True)
class HazardMethod(Method[RegressionFit]):
    """A model of a right-censored time, with a baseline hazard in place of an intercept."""

    has_baseline = True

    @property
    def response_family(self) -> Family:
        return Hazard()

    def for_censored(self, written: str) -> Self:
        """Return this model for a response that is written as Surv(), and refuse any other."""
        if written != "Surv":
            raise InputError(
                f"The {self.name} model takes Surv(). For between(), use weibull or lognormal."
            )
        return self

    def require_terms(self, layout: Layout) -> None:
        """Refuse a response that isn't censored, and a formula that removes the intercept."""
        super().require_terms(layout)
        if not layout.censored:
            raise InputError(
                f"The {self.name} model needs a response such as Surv({layout.outcomes[0]}, event)."
            )
        if not layout.intercept:
            raise InputError(
                f"The {self.name} model has a baseline hazard, and no intercept to remove."
            )

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        ratios = _RATIOS if layout.varying is None else _VARYING_RATIOS
        if not layout.strata:
            return [ratios]
        return [ratios, f"Each of {len(layout.strata):,} strata has a baseline hazard of its own."]


def first_entry_sentences(baseline: Baseline | None) -> list[str]:
    """Say what the chances are conditional on, if no row was watched from time 0."""
    if baseline is None or not baseline.first_times.any():
        return []
    first = baseline.first_times[baseline.last_times >= 0]
    when = f", at {first[0]:g}"
    if np.ptp(first):
        when = f" in each stratum, which is between {first.min():g} and {first.max():g}"
    return [f"Chances and times are given survival to the first entry{when}."]


def last_times(source: Source) -> Vector:
    """Return the longest time for which a row was watched in each stratum, or -1 if it has none."""
    return source.fold(partial(_last_times, len(source.layout.strata) or 1), np.maximum)


def _last_times(n_strata: int, block: Block) -> Vector:
    longest = np.full(n_strata, -1.0)
    np.maximum.at(longest, block.stratum, block.y[:, 0])
    return longest
