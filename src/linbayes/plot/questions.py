"""The answers of `means`, `effects` and `explain`."""

from __future__ import annotations

from typing import Unpack

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data, Frame, to_polars
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.views.explanation import waterfall
from linbayes.plot.inputs import opened, takes_reading_options
from linbayes.plot.style import (
    BLUE,
    COLOURS,
    GREY,
    ORANGE,
    axes,
    colour,
    date_axis,
    finish,
    line_style,
    marker,
)

_TALLEST = 150.0  # inches, past which the rows are set closer
_FIGURES = ("estimate", "std_error", "lower", "upper", "p_value", "p_positive", "groups")
_GROUPS = {"population": "Over the population of groups"}


def effects(table: Frame, *, ax: Axes | None = None) -> Axes:
    """Draw each estimate and its interval, from a model's `effects`, `means` or `contrast`.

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
    if labels and labels[0] in ("df", "df_") and frame[labels[0]].dtype.is_float():
        labels.pop(0)  # degrees of freedom, and not a column of `by`
    keys = frame.columns[:n_keys]
    ways = list(frame["groups"][:1]) if "groups" in frame.columns[n_keys:] else []
    notes = [_GROUPS.get(way, label(f"Over {way} groups", 60)) for way in ways]
    for key in keys:
        if (axis := _as_axis(frame[key])) is not None:
            others = [name for name in (*keys, *labels) if name != key]
            return _lines(frame.with_columns(axis), key, others, notes, axes(ax))
    return _intervals(frame, keys[0], [*keys[1:], *labels], notes, ax)


def _as_axis(values: pl.Series) -> pl.Series | None:
    """Return a column as numbers or dates to draw lines along, or None if it has no such values."""
    if values.dtype == pl.String and values.str.contains(r"^\d{4}-\d\d-\d\d$").all():
        values = values.str.to_date(strict=False)
    is_continuous = values.dtype.is_numeric() or values.dtype == pl.Date
    return values if is_continuous and values.n_unique() > 1 else None


def _series(frame: pl.DataFrame, splits: list[str]) -> dict[str | None, pl.DataFrame]:
    """Split the table into the series that are drawn, each by the text of its legend."""
    if not splits:
        return {None: frame}
    parts = frame.partition_by(splits, maintain_order=True, as_dict=True)
    series: dict[str | None, pl.DataFrame] = {}
    for values, part in parts.items():
        text = ", ".join(f"{name} {value}" for name, value in zip(splits, values, strict=True))
        series[text] = part
    return series


def _lines(frame: pl.DataFrame, x: str, splits: list[str], notes: list[str], ax: Axes) -> Axes:
    """Draw the estimates along the column `x`, as a line with a band for each series."""
    series = _series(frame.sort(x, maintain_order=True), splits)
    for index, (text, part) in enumerate(series.items()):
        along, lower, upper = (part[name].to_numpy() for name in (x, "lower", "upper"))
        ax.fill_between(along, lower, upper, color=colour(index), alpha=0.2, linewidth=0)
        style = line_style(index)
        if part.height <= 12:
            style["marker"] = marker(index)
        ax.plot(along, part["estimate"], linewidth=2, label=label(text) if text else None, **style)
    if frame[x].dtype == pl.Date:
        date_axis(ax)
    return finish(ax, label(x, 50), "Mean, with its interval", ". ".join(notes))


def _intervals(
    frame: pl.DataFrame, first: str, splits: list[str], notes: list[str], ax: Axes | None
) -> Axes:
    """Draw a row for each value of the column `first`, with a mark for each series."""
    measure = _measure(frame)
    side = "" if first == "contrast" else label(first)
    n_series = frame.select(splits).n_unique() if splits else 1
    if splits and (frame[first].n_unique() == 1 or n_series > len(COLOURS)):
        # The values of `by` are then rows too.
        if frame[first].n_unique() > 1:
            splits = [first, *splits]
        elif measure != "Slope":
            notes = [label(frame[first][0]), *notes]
        side = label(", ".join(splits))
        first = " row"
        frame = frame.with_columns(pl.concat_str(splits, separator=", ").alias(first))
        splits = []
    row_of = {name: index for index, name in enumerate(dict.fromkeys(frame[first]))}
    parts = _series(frame, splits)
    inches = max(2.6, 1.6 + (0.2 + 0.1 * len(parts)) * len(row_of))
    ax = axes(ax, min(inches, _TALLEST))
    for index, (text, part) in enumerate(parts.items()):
        height = np.array([row_of[name] for name in part[first]], float)
        height += 0.6 * ((index + 0.5) / len(parts) - 0.5)
        ax.hlines(height, part["lower"], part["upper"], color=colour(index), linewidth=2)
        name = label(text) if text else None
        ax.plot(
            part["estimate"], height, marker(index), color=colour(index), markersize=5, label=name
        )
    if "contrast" in frame:
        ax.axvline(1 if measure == "Ratio" else 0, color=GREY, linewidth=0.8, zorder=0)
    ax.set_yticks(range(len(row_of)), [label(name, 26) for name in row_of])
    if inches > _TALLEST:
        ax.tick_params(axis="y", labelsize=min(10.0, 60 * _TALLEST / len(row_of)))
    ax.set_ylim(len(row_of) - 0.5, -0.5)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    return finish(ax, f"{measure}, with its interval", side, ". ".join(notes))


def _measure(frame: pl.DataFrame) -> str:
    """Name what a table's estimates are: means, slopes, ratios or differences."""
    if "contrast" not in frame:
        return "Mean"
    if (frame["contrast"] == "slope").all():
        return "Slope"
    return "Ratio" if frame["contrast"].str.contains(" / ").all() else "Difference"


@takes_reading_options
def explanation(
    model: Fitted,
    data: Data,
    row: int = 0,
    *,
    ax: Axes | None = None,
    **reading: Unpack[ReadingOptions],
) -> Axes:
    """Draw how the terms take one row of `data` from the baseline to its linear predictor.

    `row` counts from 0. With several classes or responses, it is the last one's.

    Examples
    --------
    >>> import linbayes as lb
    >>> data = {"x": [1, 2, 3, 4, 5, 6], "y": [1.2, 3.9, 9.3, 15.8, 25.1, 36.2]}
    >>> [text.get_text() for text in explanation(lb.fit("y ~ x", data), data).get_yticklabels()]
    ['x = 1']
    """
    view = waterfall(state_of(model), opened(model, data, reading), row)
    n_terms = len(view.terms)
    ax = axes(ax, max(2.8, 1.8 + 0.3 * n_terms))
    shades = np.where(view.steps < 0, BLUE, ORANGE)
    bars = ax.barh(range(n_terms), view.steps, 0.6, view.totals[:-1], color=shades)
    texts = [f"{step:+.3g}" for step in view.steps]
    ax.bar_label(bars, texts, padding=3, fontsize="small", backgroundcolor="white")
    baseline, total = view.totals[[0, -1]]
    ax.axvline(baseline, color=GREY, linestyle=":", label=f"Average row: {baseline:.4g}")
    ax.axvline(total, color="black", linewidth=1, label=f"This row: {total:.4g}")
    ax.set_yticks(range(n_terms), [label(name, 28) for name in view.terms])
    ax.set_ylim(max(n_terms, 1) - 0.5, -0.5)
    ax.use_sticky_edges = False
    ax.margins(x=0.25)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    return finish(ax, view.predictor_name, "")
