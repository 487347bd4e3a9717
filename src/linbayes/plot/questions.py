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
from linbayes.core.fits.fit import linear
from linbayes.errors import InputError
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.predicting.request import Request
from linbayes.model.questions.explain import Explanation, contributions
from linbayes.model.state import State
from linbayes.plot.style import (
    BLUE,
    COLOURS,
    GREY,
    ORANGE,
    axes,
    colour,
    date_axis,
    finish,
    label,
    line_style,
    marker,
)
from linbayes.sources.frames import Data, to_polars

_MOST_TERMS = 12
_TALLEST = 150.0  # inches, past which the rows are set closer
_FIGURES = ("estimate", "std_error", "lower", "upper", "p_value", "p_positive", "groups")
_GROUPS = {"population": "Over the population of groups"}


def effects(table: Any, *, ax: Axes | None = None) -> Axes:
    """The table from a model's `effects`, `means` or `contrast`: each estimate with its interval.

    Means along a number or a date are lines with bands.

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
    n_keys = frame.columns.index("estimate")
    labels = [name for name in frame.columns[n_keys:] if name not in _FIGURES]
    if labels and labels[-1] in ("df", "df_") and frame[labels[-1]].dtype.is_float():
        labels.pop()
    keys = frame.columns[:n_keys]
    ways = list(frame["groups"][:1]) if "groups" in frame.columns[n_keys:] else []
    notes = [_GROUPS.get(way, label(f"Over {way} groups", 60)) for way in ways]
    for key in keys:
        if (axis := _as_axis(frame[key])) is not None:
            others = [name for name in (*keys, *labels) if name != key]
            return _lines(frame.with_columns(axis), key, others, notes, axes(ax))
    return _intervals(frame, keys[0], [*keys[1:], *labels], notes, ax)


def _as_axis(values: pl.Series) -> pl.Series | None:
    if values.dtype == pl.String and values.str.contains(r"^\d{4}-\d\d-\d\d$").all():
        values = values.str.to_date(strict=False)
    return (
        values
        if (values.dtype.is_numeric() or values.dtype == pl.Date) and values.n_unique() > 1
        else None
    )


def _series(frame: pl.DataFrame, splits: list[str]) -> dict[Any, pl.DataFrame]:
    """By the text of its legend."""
    if not splits:
        return {None: frame}
    parts = frame.partition_by(splits, maintain_order=True, as_dict=True)
    names = (zip(splits, key, strict=True) for key in parts)
    texts = (", ".join(f"{name} {value}" for name, value in pairs) for pairs in names)
    return dict(zip(texts, parts.values(), strict=True))


def _lines(frame: pl.DataFrame, x: str, splits: list[str], notes: list[str], ax: Axes) -> Axes:
    for at, (text, part) in enumerate(_series(frame.sort(x, maintain_order=True), splits).items()):
        along, lower, upper = (part[name].to_numpy() for name in (x, "lower", "upper"))
        ax.fill_between(along, lower, upper, color=colour(at), alpha=0.2, linewidth=0)
        style: Any = line_style(at) | {"marker": marker(at) if part.height <= 12 else None}
        ax.plot(along, part["estimate"], linewidth=2, label=text and label(text), **style)
    if frame[x].dtype == pl.Date:
        date_axis(ax)
    return finish(ax, label(x, 50), "Mean, with its interval", ". ".join(notes))


def _intervals(
    frame: pl.DataFrame, first: str, splits: list[str], notes: list[str], ax: Axes | None
) -> Axes:
    what, side = _kind(frame), "" if first == "contrast" else label(first)
    n_series = frame.select(splits).n_unique() if splits else 1
    if splits and (frame[first].n_unique() == 1 or n_series > len(COLOURS)):
        # The values of `by` are then rows too.
        if frame[first].n_unique() > 1:
            splits = [first, *splits]
        elif what != "Slope":
            notes = [label(frame[first][0]), *notes]
        side, first = label(", ".join(splits)), " row"
        frame, splits = frame.with_columns(pl.concat_str(splits, separator=", ").alias(first)), []
    places = {name: at for at, name in enumerate(dict.fromkeys(frame[first]))}
    parts = _series(frame, splits)
    wanted = max(2.6, 1.6 + (0.2 + 0.1 * len(parts)) * len(places))
    ax = axes(ax, min(wanted, _TALLEST))
    for at, (text, part) in enumerate(parts.items()):
        height = np.array([places[name] for name in part[first]], float)
        height += 0.6 * ((at + 0.5) / len(parts) - 0.5)
        ax.hlines(height, part["lower"], part["upper"], color=colour(at), linewidth=2)
        name = text and label(text)
        ax.plot(part["estimate"], height, marker(at), color=colour(at), markersize=5, label=name)
    if "contrast" in frame:
        ax.axvline(1 if what == "Ratio" else 0, color=GREY, linewidth=0.8, zorder=0)
    ax.set_yticks(range(len(places)), [label(name, 26) for name in places])
    if wanted > _TALLEST:
        ax.tick_params(axis="y", labelsize=min(10.0, 60 * _TALLEST / len(places)))
    ax.set_ylim(len(places) - 0.5, -0.5)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    return finish(ax, f"{what}, with its interval", side, ". ".join(notes))


def _kind(frame: pl.DataFrame) -> str:
    if "contrast" not in frame:
        return "Mean"
    if (frame["contrast"] == "slope").all():
        return "Slope"
    return "Ratio" if frame["contrast"].str.contains(" / ").all() else "Difference"


def explanation(model: Fitted, data: Data, row: int = 0, *, ax: Axes | None = None) -> Axes:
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
    if not found or not state.design.nullable.complete(found[0]).all():
        raise InputError(f"Row {row} (from 0) is {'incomplete' if found else 'past the last row'}.")
    parts = contributions(state, linear(state.fit).predictors()[-1], state.design.encode(found[0]))
    (_, baseline), *terms = ((name, float(part[0, -1])) for name, part in parts.items())
    terms = sorted(
        ((_with_value(state, found[0], n), v) for n, v in terms), key=lambda t: -abs(t[1])
    )
    rest = terms[_MOST_TERMS - 1 :]
    if len(rest) > 1:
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
    if scale := state.method.response_family.link.scale:
        name = f"{scale.capitalize()} of {name}"
    return finish(ax, name, "")


def _with_value(state: State, row: Chunk, term: str) -> str:
    if term not in row.columns or state.design.kinds[term] == "date":
        return term
    values = row.columns[term]
    if isinstance(values, Categories) or state.design.kinds[term] == "boolean":
        values = Categories.of(values, boolean=True)
        return f"{term} = {values.labels[values.codes[0]]}"
    return f"{term} = {values[0]:.4g}"
