"""A log hazard ratio over time, from the scaled Schoenfeld residuals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Indices, Vector
from linbayes.io.interop import Data
from linbayes.model.diagnostics.schoenfeld import schoenfeld_residuals
from linbayes.model.state import State
from linbayes.model.views.sample import MOST_POINTS
from linbayes.model.views.survival import time_name

_STEPS = 100
_N_TICKS = 6


@dataclass(frozen=True, kw_only=True)
class RatioOverTime:
    """One coefficient's residuals and their trend. Positions are on Kaplan and Meier's scale."""

    term: str
    time_name: str
    coefficient: Vector  # the model's, along the grid
    event_positions: Vector
    residuals: Vector
    grid: Vector
    trend: Vector
    lower: Vector
    upper: Vector
    tick_positions: Vector
    tick_times: Vector


def ratio_over_time(state: State, data: Data, term: str | None, level: float) -> RatioOverTime:
    """Return one coefficient's hazard ratio over time, by default for the term that drifts most."""
    level = checks.interval_level(level)
    events = schoenfeld_residuals(state, state.table(data), term)

    def evenly_spaced(most: int) -> Indices:
        return np.unique(np.linspace(0, len(events.ranks) - 1, most).astype(np.intp))

    shown, ticks = evenly_spaced(MOST_POINTS), evenly_spaced(_N_TICKS)
    grid = np.linspace(events.ranks[0], events.ranks[-1], _STEPS)
    trend, lower, upper = events.curve(grid, level)
    return RatioOverTime(
        term=events.name,
        time_name=time_name(state),
        coefficient=np.interp(grid, events.ranks, events.coefficient),
        event_positions=events.ranks[shown],
        residuals=events.values[shown],
        grid=grid,
        trend=trend,
        lower=lower,
        upper=upper,
        tick_positions=events.ranks[ticks],
        tick_times=events.times[ticks],
    )
