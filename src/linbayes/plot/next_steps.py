"""Pictures of the tables that `best` and `plan` give."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from linbayes.common import checks
from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.io.interop import Frame
from linbayes.plot.inputs import answer_of
from linbayes.plot.style import BLUE, GREY, ORANGE, axes, finish


def _cell(value: object) -> str:
    """Write one of an option's values, with a float to four significant digits."""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _chance(probability: float) -> str:
    """Write a probability as a whole percentage, but never as 0% or 100%."""
    if probability > 0.99:
        return "over 99%"
    if probability < 0.01:
        return "under 1%"
    return f"{probability:.0%}"


def best(table: Frame, *, most: int = 15, ax: Axes | None = None) -> Axes:
    """Draw the leading options from `Model.best`, with their intervals and chances to be best.

    Examples
    --------
    >>> import linbayes as lb
    >>> model = lb.fit("y ~ diet", {"diet": list("aaabbb"), "y": [4, 5, 6, 5, 8, 9]})
    >>> best(model.best({"diet": ["a", "b"]})).get_ylabel()
    'diet'
    """
    whole = answer_of(table, "best", "estimate", "lower", "upper", "p_best")
    frame = whole.head(checks.whole_number("most", most, high=100))
    names = whole.columns[: whole.columns.index("estimate")]
    names = [name for name in names if whole[name].n_unique() > 1][:6] or names[:1]
    ax = axes(ax, max(3.0, 1.6 + 0.28 * len(frame)))
    heights = -np.arange(len(frame))
    marked = np.zeros(len(frame), bool)
    for name in {"outside", "on_edge"} & set(frame.columns[len(names) :]):
        marked |= frame[name].to_numpy().astype(bool)
    ax.hlines(heights, frame["lower"], frame["upper"], color=BLUE, linewidth=2)
    estimates = frame["estimate"].to_numpy()
    ax.plot(estimates[~marked], heights[~marked], "o", color=BLUE)
    if marked.any():
        note = "On the edge of a range, or outside the training rows"
        ax.plot(estimates[marked], heights[marked], "o", color=BLUE, mfc="white", label=note)
    options = [", ".join(map(_cell, row)) for row in frame[names].iter_rows()]
    ax.set_yticks(heights, [label(option, 40) for option in options])
    side = ax.secondary_yaxis("right")
    side.set_yticks(heights, [_chance(probability) for probability in frame["p_best"]])
    side.tick_params(length=0, colors=GREY)
    side.spines["right"].set_visible(False)
    side.set_ylabel("Chance of being the best", color=GREY)
    ax.set_ylim(-len(frame) + 0.4, 0.6)
    title = "Least regret first"
    if len(whole) > len(frame):
        title += f": {len(frame)} of {len(whole):,}"
    return finish(ax, "Estimate and interval", label(", ".join(names), 50), title)


_MEASURES = {
    "p_clear": "Chance of a 95% interval that excludes 0",
    "gain": "Expected gain",
    "std_error": "Standard error afterwards",
}


def plan(table: Frame, column: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a column from `Model.plan` against the number of copies: p_clear, or else gain.

    Examples
    --------
    >>> import linbayes as lb
    >>> model = lb.fit("y ~ x", {"x": [1, 2, 3, 4, 5, 6], "y": [4, 5, 3, 5, 4, 6]})
    >>> plan(model.plan({"x": [1, 6]}, [1, 5, 20], term="x"), "std_error").get_ylabel()
    'Standard error afterwards'
    """
    frame = answer_of(table, "plan", "copies").sort("copies")
    if not (present := [name for name in _MEASURES if name in frame.columns]):
        raise InputError("This plot takes the table that plan gives, with p_clear or gain.")
    column = checks.choice("column", column or present[0], present)
    ax = axes(ax)
    copies = frame["copies"].to_numpy()
    ax.plot(copies, frame[column], "o-", color=ORANGE if column == "gain" else BLUE, clip_on=False)
    if copies[0] > 0 and copies[-1] > 50 * copies[0]:
        ax.set_xscale("log")
    ax.set_ylim(0, 1 if column == "p_clear" else None)
    if column == "p_clear":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return finish(ax, "Copies of the rows", _MEASURES[column])
