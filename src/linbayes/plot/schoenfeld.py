"""The scaled Schoenfeld residuals of a hazard model, which show how a ratio changes over time."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.common import checks
from linbayes.model.checking.schoenfeld import schoenfeld_residuals
from linbayes.model.fitted import Fitted, state_of
from linbayes.plot.rows import MOST_POINTS
from linbayes.plot.style import BLUE, GREY, axes, dots, finish, label
from linbayes.sources.frames import Data


def schoenfeld(
    model: Fitted,
    data: Data,
    term: str | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A coefficient's log hazard ratio over time, from its scaled Schoenfeld residuals.

    If hazards are proportional, the curve keeps to the dashed line. The default `term` is the one
    that drifts most. Time is on Kaplan and Meier's scale, as in `diagnose`'s test.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"days": [3, 5, 8, 9, 12, 15, 16], "died": [1, 1, 0, 1, 1, 1, 1]}
    >>> data["dose"] = [1, 3, 2, 0, 4, 2, 5]
    >>> schoenfeld(lb.fit("Surv(days, died) ~ dose", data, "cox"), data).get_ylabel()
    'Log hazard ratio of dose'
    """
    state, level = state_of(model), checks.interval_level(level)
    residuals, ax = schoenfeld_residuals(state, state.table(data), term), axes(ax)
    shown = np.unique(np.linspace(0, len(residuals.ranks) - 1, MOST_POINTS).astype(np.intp))
    dots(ax, residuals.ranks[shown], residuals.values[shown], "Events")
    grid = np.linspace(residuals.ranks[0], residuals.ranks[-1], 100)
    curve, lower, upper = residuals.curve(grid, level)
    ax.plot(grid, curve, color=BLUE, linewidth=2, label="Over time")
    text = f"{100 * level:g}% interval"
    ax.fill_between(grid, lower, upper, color=BLUE, alpha=0.2, linewidth=0, label=text)
    ax.axhline(residuals.coefficient, color=GREY, linestyle="--", label="The model's")
    ticks = np.unique(np.linspace(0, len(residuals.ranks) - 1, 6).astype(np.intp))
    ax.set_xticks(residuals.ranks[ticks], [f"{time:.4g}" for time in residuals.times[ticks]])
    time = state.design.formula.responses[0].children[-2].name
    return finish(ax, label(time, 50), f"Log hazard ratio of {label(residuals.name, 22)}")
