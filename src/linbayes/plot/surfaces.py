"""The mean over two columns, as filled contours."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.spatial import KDTree

from linbayes.core.common.columns import match_name
from linbayes.core.fits.fit import Columns, of_classes, of_numbers
from linbayes.core.linalg.arrays import Vector
from linbayes.errors import InputError
from linbayes.model.fitted import Fitted, state_of
from linbayes.model.predicting.request import Request
from linbayes.model.sampling import all_rows
from linbayes.model.state import State
from linbayes.plot import rows
from linbayes.plot.next_steps import answer_of
from linbayes.plot.style import ORANGE, axes, date_axis, finish, font_family, label
from linbayes.sources.frames import Data, Frame

_STEPS = 70
_NEAR = 0.1  # of the plot's side: the least distance from every row at which it fades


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
) -> Axes:
    """The mean over two numeric columns, with the rows marked and the regions far from them faded.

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
    state = state_of(model)
    request, design, sample = (
        Request.checked(state, units=units),
        state.design,
        rows.thinned(state, data),
    )
    names, ax = rows.choose_axes(state, sample, [x, z]), axes(ax)
    if names[0] == names[1]:
        raise InputError("This plot needs two different columns.")
    request.require_mean(names)
    top = {} if best is None else _columns(state, answer_of(best, "best", "regret").head(1), names)
    runs = {} if suggested is None else _columns(state, answer_of(suggested, "suggest"), names)
    spans = (np.concatenate([own[name] for own in (sample, top, runs) if own]) for name in names)
    sides = [np.linspace(span.min(), span.max(), _STEPS) for span in spans]
    grid = dict(zip(names, (side.ravel() for side in np.meshgrid(*sides)), strict=True))
    held = {name: values.repeat(_STEPS**2) for name, values in top.items() if name not in names}
    heights, title = _heights(request, sample, grid | held, response)
    at = [rows.on_axis(design, name, side) for name, side in zip(names, sides, strict=True)]
    shown = np.ma.masked_invalid(heights.reshape(_STEPS, _STEPS))
    far = _distances(sample, grid).reshape(_STEPS, _STEPS)
    # The colours are spent where there are rows.
    near = shown[far <= 1].compressed()
    levels = MaxNLocator(12).tick_values(*((near.min(), near.max()) if len(near) else (0, 1)))
    filled = ax.contourf(*at, shown, levels=levels, cmap="viridis", extend="both")
    if far.max() > 1:
        ax.contourf(*at, far, levels=[1, far.max() + 1], colors="white", alpha=0.7)
    across, up = (rows.on_axis(design, name, sample[name]) for name in names)
    ax.scatter(
        across, up, 12, "white", edgecolors="#222222", linewidths=0.6, label="Rows", clip_on=False
    )
    _mark(ax, *([rows.on_axis(design, n, own[n]) for n in names if own] for own in (top, runs)))
    ax.figure.colorbar(filled, ax=ax).set_label(title, family=font_family())
    if design.kinds[names[0]] == "date":
        date_axis(ax)
    notes = [
        rows.held_note(design, sample, names, held),
        "Faded where far from the rows" if far.max() > 1 else "",
    ]
    return finish(ax, label(names[0], 50), label(names[1], 50), "\n".join(filter(None, notes)))


def _columns(state: State, frame: pl.DataFrame, names: list[str]) -> Columns:
    """Its predictors, which must include these."""
    table = state.table(frame)
    wanted = [n for n in state.design.predictors if n in names or match_name(n, table.schema.kinds)]
    chunks = table.chunks({name: state.design.kinds[name] for name in wanted})
    return rows.as_columns(all_rows(chunks, 1000, "A plot of suggested runs"))


def _mark(ax: Axes, top: list[Vector], runs: list[Vector]) -> None:
    style: dict[str, Any] = {"edgecolors": "black", "linewidths": 0.8, "clip_on": False}
    if runs:
        ax.scatter(runs[0], runs[1], 45, ORANGE, marker="D", label="Suggested", zorder=4, **style)
        numbers: dict[tuple[Any, ...], list[str]] = {}
        for number, point in enumerate(zip(*runs, strict=True), 1):
            numbers.setdefault(point, []).append(str(number))
        box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "edgecolor": "none"}
        for point, own in numbers.items():
            text = label(",".join(own), 12)
            ax.annotate(text, point, (6, 6), textcoords="offset points", size="x-small", bbox=box)
    if top:
        ax.scatter(top[0], top[1], 220, "#D55E00", marker="*", label="Best", zorder=5, **style)


def _heights(
    request: Request, sample: Columns, grid: Columns, response: str | None
) -> tuple[Vector, str]:
    state = request.state
    block, classes = rows.design_at(state.design, sample, grid), state.design.classes
    which = rows.response_place(state, None if response is None else str(response))
    if classes:
        which = len(classes) - 1 if response is None else which
        proba = np.exp(of_classes(state.fit).log_proba(block)[:, which])
        return proba, f"Probability of {label(classes[which], 20)}"
    laws = (
        request.in_units(of_numbers(state.fit).laws(p)) for p in block.pieces(width=state.fit.width)
    )
    return np.concatenate([each[which].mean for each in laws]), rows.response_label(request, which)


def _distances(sample: Columns, grid: Columns) -> Vector:
    """To the nearest row, against what is far: a design of few points may well have gaps."""
    seen, wanted = (
        np.column_stack([(each[name] - sample[name].min()) / np.ptp(sample[name]) for name in grid])
        for each in (sample, grid)
    )
    tree = KDTree(distinct := np.unique(seen, axis=0))
    spacing = np.median(tree.query(distinct, 2)[0][:, 1])
    return np.asarray(tree.query(wanted)[0] / np.clip(0.75 * spacing, _NEAR, 0.4))
