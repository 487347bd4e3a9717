"""The term trend(t | g): a level that wanders, with a slope that fades and a steady drift.

In continuous time, with independent Brownian motions W and B,

    d level = (slope + drift) dt + step dW,
    d slope = -slope / memory dt + slope_sd √(2 / memory) dB.

So the slope is an Ornstein-Uhlenbeck process, and the drift is one Gaussian number for each series.
This is the damped local linear trend of structural time series, exact over any gap.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.priors.hyperparameters import Positive, Sd, Transformed
from linbayes.core.priors.proportions import Proportional, RelativeSd
from linbayes.core.priors.state_space import matrices
from linbayes.core.summaries.timeline import Timeline
from linbayes.errors import InputError

_YEARS_ASSUMED = 12.0  # the length of a series whose times say nothing of the calendar
_SMALL_LOSS, _TERMS = 0.05, 14  # the series in `_integrated` is then exact to rounding


def _integrated(decays: Array, lost: Array) -> Array:
    """Return 2x - 2l - l² for l = 1 - exp(-x). For a small l that is 2 Σ lᵏ / k, from k = 3."""
    series = lost**3 * np.polyval(2 / np.arange(_TERMS + 2, 2, -1), lost)
    return np.where(lost < _SMALL_LOSS, series, 2 * decays - 2 * lost - lost**2)


@dataclass(frozen=True)
class Trend(Proportional):
    """The trend, whose level is added to the linear predictor."""

    steps_a_year: float = 0.0  # or 0 where the times are not dates

    name = "trend"
    sentences = (
        "A trend's step, slope and drift are sds of its change over one step, and its memory is "
        "the steps in which a slope fades to 37%.",
    )

    def __post_init__(self) -> None:
        if not 0 <= self.steps_a_year < math.inf:
            raise InputError("the steps in a year must be a positive number.")

    @property
    def states(self) -> Mapping[str, float]:
        return {"level": 1.0, "slope": 0.0, "drift": 0.0}

    @property
    def reversal(self) -> Matrix:
        return np.diag([1.0, -1.0, -1.0])

    def hyperparameters(self, timeline: Timeline) -> Sequence[Transformed]:
        """Return those of its moves. Several series also learn how far apart they start."""
        year = self.steps_a_year or max(timeline.span / _YEARS_ASSUMED, 1.0)
        # These were chosen on half of some series of the M3 and tourism competitions.
        moves = (
            RelativeSd("step", 0.75, 1.0),
            RelativeSd("slope", 0.33 / math.sqrt(year), 1.3),
            Positive("memory", 1.5 * year, 1.0),
            RelativeSd("drift", 0.3 / math.sqrt(year), 0.6),
        )
        return (*moves, Sd("start")) if timeline.series[-1] != timeline.series[0] else moves

    def transition(self, values: Sequence[Matrix], gaps: Vector) -> tuple[Array, Array]:
        step, slope, memory = values[:3]
        decays = gaps / memory
        lost = -np.expm1(-decays)
        of_level = step**2 * gaps + (slope * memory) ** 2 * _integrated(decays, lost)
        of_both, of_slope = slope**2 * memory * lost**2, slope**2 * lost * (2 - lost)
        return (
            matrices([[1, memory * lost, gaps], [0, np.exp(-decays), 0], [0, 0, 1]]),
            matrices([[of_level, of_both, 0], [of_both, of_slope, 0], [0, 0, 0]]),
        )

    def start(self, values: Sequence[Matrix]) -> Array:
        """No rows can tell a lone series' start from the intercept, so it is one step from that."""
        step, slope, _, drift, *apart = values
        level = apart[0] if apart else step
        return matrices([[level**2, 0, 0], [0, slope**2, 0], [0, 0, drift**2]])
