"""The hazard ratio of a tv() term, over time."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from linbayes.display.figure_text import label, percent
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.ratios import RatioCurves, ratio_curves
from linbayes.plot.style import GREY, axes, colour, finish, line_style

_MARGIN = 1.5  # the factor by which the axis reaches beyond what it must show


def hazard_ratio(
    model: Fitted, term: str | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Draw the hazard ratio of a ``tv(x)`` term over time, with its band, on a log scale.

    `term` is that term or its column, and by default the first. A category has a curve for each
    level against its baseline. The marks along the bottom show when the events came. Where
    x also has a smooth, it has no one ratio, and the curve is the factor by which time changes its
    ratio for one unit.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"days": [3, 5, 8, 9, 12, 15, 16, 20], "died": [1, 1, 0, 1, 1, 1, 1, 1]}
    >>> data["dose"] = [1, 3, 2, 0, 4, 2, 5, 1]
    >>> hazard_ratio(lb.fit("Surv(days, died) ~ tv(dose)", data)).get_ylabel()
    'Hazard ratio of dose'
    """
    view = ratio_curves(state_of(model), term, level)
    ax = axes(ax)
    for index, curve in enumerate(view.curves):
        is_alone = view.n_curves == 1
        band = f"{percent(level)} interval" if is_alone else None
        ends = curve.lower, curve.upper
        ax.fill_between(view.times, *ends, color=colour(index), alpha=0.2, linewidth=0, label=band)
        name = None if is_alone else label(curve.name, 22)
        ax.plot(view.times, curve.estimate, linewidth=2, label=name, **line_style(index))
    ax.axhline(1, color=GREY, linewidth=0.8, zorder=0)
    along_bottom = ax.get_xaxis_transform()
    ax.vlines(view.event_times, 0, 0.03, color=GREY, linewidth=0.5, transform=along_bottom)
    _scale(ax, view)
    n_drawn = len(view.curves)
    title = f"{n_drawn} of {view.n_curves:,} levels" if n_drawn < view.n_curves else ""
    name = view.curves[0].name if view.n_curves == 1 else view.term
    what = "Factor on the hazard ratio" if view.of_change else "Hazard ratio"
    return finish(ax, label(view.time_name, 50), f"{what} of {label(name, 22)}", title)


def _scale(ax: Axes, view: RatioCurves) -> None:
    """Make the axis logarithmic. A band may leave it where there are next to no events."""
    in_bulk = (view.times >= view.bulk[0]) & (view.times <= view.bulk[1])
    parts = (part for c in view.curves for part in (c.estimate, c.lower[in_bulk], c.upper[in_bulk]))
    shown = np.concatenate([[1.0], *parts]).clip(1e-100, 1e100)
    low, high = np.nanmin(shown), np.nanmax(shown)
    margin = min(_MARGIN, (high / low) ** 0.25)
    ax.set_yscale("log")
    ax.set_ylim(low / margin, high * margin)
    if high / low < 4:
        ax.yaxis.set_major_locator(MaxNLocator(5))
    elif high / low < 300:
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.yaxis.set_minor_locator(NullLocator())
