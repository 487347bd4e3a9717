"""The answers of `means`, `effects` and `explain`."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from linbayes.core.common import checks
from linbayes.core.common.columns import Categories, Chunk
from linbayes.errors import InputError
from linbayes.model.model import Model, state_of
from linbayes.model.questions.explain import Explanation, contributions
from linbayes.model.request import Request
from linbayes.model.state import State
from linbayes.plot.style import BLUE, COLOURS, GREY, ORANGE, axes, colour, finish, label, marker
from linbayes.sources.frames import Data, to_polars

_MOST_ROWS, _MOST_TERMS = 30, 12
_FIGURES = ("estimate", "std_error", "lower", "upper", "p_value", "p_positive", "groups")


def effects(table: Any, *, ax: Axes | None = None) -> Axes:
    """The table from a model's `effects`, `means` or `contrast`: each estimate with its interval.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"diet": list("aaabbb"), "gain": [4, 5, 6, 7, 8, 9.5]}
    >>> effects(lb.fit("gain ~ diet", data).effects("diet", data)).get_xlabel()
    'Difference, with its interval'
    """
    frame = to_polars(table)
    if not {"estimate", "lower", "upper"} <= set(frame.columns[1:]):
        raise InputError("This plot needs the table that effects, means or contrast returns.")
    first, *splits = (name for name in frame.columns if name not in _FIGURES)
    names = list(dict.fromkeys(frame[first]))
    parts = frame.partition_by(splits, maintain_order=True, as_dict=True) if splits else {(): frame}
    sideways = len(names) == 1 and bool(splits)  # the values of `by` are then the rows
    if sideways:
        title, first = f"{names[0]}", "row"
        frame = frame.with_columns(row=pl.concat_str(splits, separator=", "))
        names, parts = list(frame[first]), {(): frame}
    shown, parts = names[:_MOST_ROWS], dict(list(parts.items())[: len(COLOURS)])
    ax = axes(ax, max(2.6, 1.6 + (0.2 + 0.1 * len(parts)) * len(shown)))
    for at, (key, part) in enumerate(parts.items()):
        part = part.filter(pl.col(first).is_in(shown))
        height = np.array(list(map(shown.index, part[first]))) + 0.6 * (
            (at + 0.5) / len(parts) - 0.5
        )
        text = label(", ".join(f"{name} {v}" for name, v in zip(splits, key, strict=False))) or None
        ax.hlines(height, part["lower"], part["upper"], color=colour(at), linewidth=2)
        ax.plot(part["estimate"], height, marker(at), color=colour(at), markersize=5, label=text)
    what = "Mean"
    if "contrast" in frame:
        contrasts = frame["contrast"]
        what = "Ratio" if contrasts.str.contains(" / ").all() else "Difference"
        what = "Slope" if (contrasts == "slope").all() else what
        ax.axvline(int(what == "Ratio"), color=GREY, linewidth=0.8, zorder=0)
    ax.set_yticks(range(len(shown)), [label(name, 26) for name in shown])
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    notes = [label(title)] if sideways and what != "Slope" else []
    notes += [f"Over {frame['groups'][0]} groups"] if "groups" in frame else []
    drawn = len(shown) * len(parts)
    notes += [f"{drawn} of {frame.height:,} rows"] * (drawn < frame.height)
    side = label(", ".join(splits)) if sideways else "" if first == "contrast" else label(first)
    return finish(ax, f"{what}, with its interval", side, ". ".join(notes))


def explanation(model: Model, data: Data, row: int = 0, *, ax: Axes | None = None) -> Axes:
    """How the terms take one row of `data` from the baseline to its linear predictor.

    `row` counts from 0. With several classes or responses, it is the last one's.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.3, 15.8, 25.1, 36.2]}
    >>> [text.get_text() for text in explanation(lb.fit("y ~ x", data), data).get_yticklabels()]
    ['x = 1']
    """
    state, row = state_of(model), checks.whole_number("row", row, low=0)
    request, table = Explanation(Request(state)), state.table(data)

    def wanted(chunk: Chunk, before: int) -> list[Chunk]:
        return [chunk.take([row - before])] if before <= row < before + len(chunk) else []

    found = table.chunks(request.kinds(table)).numbered(len, wanted).fold(list, operator.add)
    if not found or not found[0].complete().all():
        raise InputError(f"Row {row} (from 0) is {'incomplete' if found else 'past the last row'}.")
    parts = contributions(state, state.fit.predictors()[-1], state.design.encode(found[0]))
    (_, baseline), *terms = ((name, float(part[0, -1])) for name, part in parts.items())
    terms = sorted(
        ((_with_value(state, found[0], n), v) for n, v in terms), key=lambda t: -abs(t[1])
    )
    if len(rest := terms[_MOST_TERMS - 1 :]) > 1:
        terms[_MOST_TERMS - 1 :] = [(f"{len(rest)} other terms", sum(value for _, value in rest))]
    steps = np.array([value for _, value in terms])
    ax, ends = axes(ax, max(2.8, 1.8 + 0.3 * len(terms))), baseline + np.append(0.0, steps.cumsum())
    bars = ax.barh(
        range(len(steps)), steps, 0.6, ends[:-1], color=np.where(steps < 0, BLUE, ORANGE)
    )
    ax.bar_label(
        bars,
        [f"{step:+.3g}" for step in steps],
        padding=3,
        fontsize="small",
        backgroundcolor="white",
    )
    ax.axvline(baseline, color=GREY, linestyle=":", label=f"Average row: {baseline:.4g}")
    ax.axvline(ends[-1], color="black", linewidth=1, label=f"This row: {ends[-1]:.4g}")
    ax.set_yticks(range(len(terms)), [label(name, 28) for name, _ in terms])
    ax.set_ylim(max(len(terms), 1) - 0.5, -0.5)
    ax.use_sticky_edges = False
    ax.margins(x=0.25)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    name = label(state.layout.outcomes[-1], 24)
    prefix = (
        "Log odds of "
        if state.design.classes
        else "Log of " * state.method.response_family.log_link
    )
    return finish(ax, prefix + name, "")


def _with_value(state: State, row: Chunk, term: str) -> str:
    if term not in row.columns or state.design.kinds[term] == "date":
        return term
    values = row.columns[term]
    if isinstance(values, Categories) or state.design.kinds[term] == "boolean":
        values = Categories.of(values, boolean=True)
        return f"{term} = {values.labels[values.codes[0]]}"
    return f"{term} = {values[0]:.4g}"
