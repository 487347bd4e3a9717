"""The scaled Schoenfeld residuals of a hazard model, which show how a ratio changes over time."""

from __future__ import annotations

from typing import Unpack

from matplotlib.axes import Axes

from linbayes.display.figure_text import label, percent
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.schoenfeld import ratio_over_time
from linbayes.plot.inputs import opened, takes_reading_options
from linbayes.plot.style import BLUE, GREY, axes, dots, finish


@takes_reading_options
def schoenfeld(
    model: Fitted,
    data: Data,
    term: str | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw a coefficient's log hazard ratio over time, from its scaled Schoenfeld residuals.

    If the model is right, the curve keeps to its dashed line. The default `term` is the one that
    drifts most. Time is on Kaplan and Meier's scale, as in `diagnose`'s test.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"days": [3, 5, 8, 9, 12, 15, 16], "died": [1, 1, 0, 1, 1, 1, 1]}
    >>> data["dose"] = [1, 3, 2, 0, 4, 2, 5]
    >>> schoenfeld(lb.fit("Surv(days, died) ~ dose", data, "cox"), data).get_ylabel()
    'Log hazard ratio of dose'
    """
    view = ratio_over_time(state_of(model), opened(model, data, reading), term, level)
    ax = axes(ax)
    dots(ax, view.event_positions, view.residuals, "Events")
    ax.plot(view.grid, view.trend, color=BLUE, linewidth=2, label="Over time")
    text = f"{percent(level)} interval"
    ax.fill_between(
        view.grid, view.lower, view.upper, color=BLUE, alpha=0.2, linewidth=0, label=text
    )
    ax.plot(view.grid, view.coefficient, color=GREY, linestyle="--", label="The model's")
    ax.set_xticks(view.tick_positions, [f"{time:.4g}" for time in view.tick_times])
    return finish(ax, label(view.time_name, 50), f"Log hazard ratio of {label(view.term, 22)}")
