"""The share of the rows that lasts, by the model and by the rows themselves."""

from __future__ import annotations

from typing import Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from linbayes.common.arrays import Vector
from linbayes.display.figure_text import label, percent
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.survival import survival_curves
from linbayes.plot.inputs import opened, takes_reading_options
from linbayes.plot.style import axes, colour, finish, line_style

_COUNTS_HEIGHT = 0.07  # of each line of numbers at risk, on the scale of the chances


@takes_reading_options
def survival(
    model: Fitted,
    data: Data,
    by: str | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw the model's mean chance of lasting with its band, over the Kaplan-Meier steps.

    With several causes it draws each one's cumulative incidence, over the Aalen-Johansen steps.
    `by` gives a curve for the rows at each level of a column, or for three ranges of a number.
    The rows still at risk are counted under the curves, without any sampling weights. A subject
    with several spans counts once, with the columns of its first, until its first event. Where all
    the rows of a hazard model entered late, the curves start at the first entry.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"days": [3, 5, 8, 9, 12, 15], "died": [1, 1, 0, 1, 1, 0]}
    >>> survival(lb.fit("Surv(days, died) ~ 1", data, "cox"), data).get_xlabel()
    'days'
    """
    view = survival_curves(state_of(model), opened(model, data, reading), by, level, _ticks)
    ax = axes(ax, 4.8)
    band_name = None if by or view.are_incidences else f"{percent(level)} interval"
    steps_name = "Aalen-Johansen" if view.are_incidences else "Kaplan-Meier"
    n_count_lines = 0
    for index, line in enumerate(view.curves):
        shade = colour(index)
        ax.plot(line.times, line.mean, linewidth=2, label=line.name, **line_style(index))
        ax.fill_between(
            line.times,
            line.lower,
            line.upper,
            color=shade,
            alpha=0.18,
            linewidth=0,
            label=band_name,
        )
        if line.observed is None:
            continue
        text = steps_name if index == len(view.curves) - 1 else None
        ax.step(*line.observed.steps, where="post", color=shade, linewidth=0.9, label=text)
        if line.observed.at_risk is None:
            continue
        n_count_lines += 1
        height = -_COUNTS_HEIGHT * n_count_lines
        for tick, count in zip(view.ticks, line.observed.at_risk, strict=True):
            ax.text(
                tick,
                height,
                f"{count:,.0f}",
                color=shade,
                ha="center",
                va="center",
                fontsize="small",
            )
    ax.set_xticks(view.ticks)
    length = view.last_time - view.first_time
    ax.set_xlim(view.first_time - 0.06 * length, view.last_time + 0.04 * length)
    ax.set_yticks(np.linspace(0, 1, 6))
    ax.set_ylim(-0.04 - _COUNTS_HEIGHT * n_count_lines, 1.04)
    title = "The numbers at risk stand under the curves" if n_count_lines else ""
    chance = "Cumulative incidence" if view.are_incidences else "Chance of lasting"
    if view.first_time:
        chance += f" from {view.first_time:.4g}"
    return finish(ax, label(view.time_name, 50), chance, title)


def _ticks(start: float, end: float) -> Vector:
    """Return a few round times from `start` to `end`."""
    ticks = np.asarray(MaxNLocator(6).tick_values(start, end))
    return np.asarray(ticks[(ticks >= start) & (ticks <= end)])
