"""The mean over two columns, as filled contours."""

from __future__ import annotations

from typing import Any, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from linbayes.display.figure_text import label
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data, Frame
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.sample import Values
from linbayes.model.views.surfaces import mean_surface
from linbayes.plot.inputs import answer_of, opened, takes_reading_options
from linbayes.plot.style import ORANGE, axes, finish, font_family, mark_axis

_MARK_STYLE: dict[str, Any] = {"edgecolors": "black", "linewidths": 0.8, "clip_on": False}


@takes_reading_options
def surface(
    model: Fitted,
    data: Data,
    x: str | None = None,
    z: str | None = None,
    *,
    response: str | None = None,
    units: str | None = None,
    best: Frame | None = None,
    suggested: Frame | None = None,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw the mean over two numeric columns, marking the rows and fading regions far from them.

    Other predictors are held at their median or commonest value, in an average group. A classifier
    shows the probability of its event, or of the class that `response` names.

    Given the table from `Model.best`, it marks the best point and holds the other predictors
    there. Given that from `Model.suggest`, it numbers the runs.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 1, 2, 3], "z": [1, 1, 1, 2, 2, 3], "y": [1.1, 2, 3.2, 2.1, 4, 8.8]}
    >>> surface(lb.fit("y ~ x * z", data), data, "x", "z").get_ylabel()
    'z'
    """
    view = mean_surface(
        state_of(model),
        opened(model, data, reading),
        [x, z],
        response=response,
        units=units,
        best=None if best is None else answer_of(best, "best", "regret").head(1),
        suggested=None if suggested is None else answer_of(suggested, "suggest"),
    )
    ax = axes(ax)
    heights = np.ma.masked_invalid(view.heights)
    # The colours are spent where there are rows.
    near = heights[view.remoteness <= 1].compressed()
    levels = MaxNLocator(12).tick_values(*((near.min(), near.max()) if len(near) else (0, 1)))
    filled = ax.contourf(*view.sides, heights, levels=levels, cmap="viridis", extend="both")
    notes = [view.note] if view.note else []
    if (farthest := view.remoteness.max()) > 1:
        ax.contourf(
            *view.sides, view.remoteness, levels=[1, farthest + 1], colors="white", alpha=0.7
        )
        notes.append("Faded where far from the rows")
    across, up = view.rows
    ax.scatter(
        across, up, 12, "white", edgecolors="#222222", linewidths=0.6, label="Rows", clip_on=False
    )
    if view.suggested:
        _number_runs(ax, *view.suggested)
    if view.best:
        across, up = view.best
        ax.scatter(across, up, 220, "#D55E00", marker="*", label="Best", zorder=5, **_MARK_STYLE)
    ax.figure.colorbar(filled, ax=ax).set_label(view.height_name, family=font_family())
    mark_axis(ax, view.across)
    return finish(ax, label(view.across.name, 50), label(view.up.name, 50), "\n".join(notes))


def _number_runs(ax: Axes, across: Values, up: Values) -> None:
    """Mark the suggested runs. Those at one point share a list of their numbers."""
    ax.scatter(across, up, 45, ORANGE, marker="D", label="Suggested", zorder=4, **_MARK_STYLE)
    numbers_at: dict[tuple[float, float], list[str]] = {}
    for number, point in enumerate(zip(across, up, strict=True), 1):
        numbers_at.setdefault(point, []).append(str(number))
    box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
    for point, numbers in numbers_at.items():
        text = label(",".join(numbers), 12)
        ax.annotate(text, point, (6, 6), textcoords="offset points", size="x-small", bbox=box)
