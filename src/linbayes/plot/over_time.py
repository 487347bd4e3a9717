"""The parts of a fit over time, in a panel each."""

from __future__ import annotations

from matplotlib.axes import Axes

from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.components import Component, Components, components_of
from linbayes.model.views.forecasts import FittedForecasts, parts_of_series
from linbayes.plot.style import BLUE, GREY, axes, finish, font_family, mark_axis, named_ticks

_PANEL_HEIGHT = 1.6  # inches
_MOST_MARKS = 24  # levels, past which they are joined in a line


def components(
    model: Fitted | FittedForecasts,
    time: str | None = None,
    *,
    series: object = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the trend, each season or other series, the calendar terms and the holidays.

    Each has a panel, with its band, on the scale of the linear predictor. The trend is the level
    of an average row, with every term of the time that doesn't repeat, such as ``s(day)``. The
    others are what they add to it. `time` is the column of times, if the formula leaves that open.
    Of a model with several series, `series` names the one to draw, by default the longest.
    A `Forecaster` serves too, and then needs `series` if it has several.

    The panels take the place of `ax`. The top one is returned, and all are in its figure's `axes`.

    Examples
    --------
    >>> import numpy as np
    >>> import linbayes as lb
    >>> day = np.arange("2024-01-01", "2024-03-01", dtype="datetime64[D]")
    >>> data = {"day": day, "y": np.arange(60) % 7 + np.random.default_rng(0).normal(size=60)}
    >>> top = components(lb.fit("y ~ day + weekday(day)", data))
    >>> [ax.get_title("left") for ax in top.figure.axes][1:]
    ['weekday(day)']
    """
    if isinstance(model, FittedForecasts):
        return draw_components(parts_of_series(model, time, series, level), ax)
    return draw_components(components_of(state_of(model), time, series, level), ax)


def draw_components(view: Components, ax: Axes | None) -> Axes:
    """Draw the panels one above another, in the place of `ax` or in a new figure."""
    whole = axes(ax, 0.6 + _PANEL_HEIGHT * len(view.panels))
    panels = [whole]
    if len(view.panels) > 1:
        if (place := whole.get_subplotspec()) is None:
            raise InputError("components has several panels, so ax must be a subplot.")
        grid = place.subgridspec(len(view.panels), 1)
        whole.set_subplotspec(grid[0])
        panels += (whole.figure.add_subplot(grid[row]) for row in range(1, len(view.panels)))
    for panel, part in zip(panels, view.panels, strict=True):
        _draw_part(panel, part)
        if view.forecast_from is not None and not part.axis.levels:
            panel.axvline(view.forecast_from, color=GREY, linestyle=":")  # type: ignore[arg-type]
        name = label(part.name, 60)
        finish(panel, "", "", f"{view.note}\n{name}" if panel is whole and view.note else name)
        if not part.axis.is_date:
            panel.set_xlabel(label(part.axis.name, 50), family=font_family())
    return whole


def _draw_part(ax: Axes, part: Component) -> None:
    """Draw a line with a shaded band or, at a few levels, marks with bars."""
    levels = part.axis.levels
    if part.is_centred:
        ax.axhline(0, color=GREY, linewidth=0.6)
    if 0 < len(levels) <= _MOST_MARKS:
        ax.vlines(part.positions, part.lower, part.upper, color=BLUE, linewidth=4, alpha=0.35)
        ax.plot(part.positions, part.mean, "o", color=BLUE, markersize=4)
    else:
        ax.fill_between(part.positions, part.lower, part.upper, color=BLUE, alpha=0.25, linewidth=0)
        ax.plot(part.positions, part.mean, color=BLUE, linewidth=1.2)
    if len(levels) > _MOST_MARKS // 2:
        named_ticks(ax, levels, every=False)
    else:
        mark_axis(ax, part.axis)
