"""The column along which a fit is drawn, and where its values stand on the axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from linbayes.core.common.columns import resolve_name
from linbayes.core.common.labels import label_of
from linbayes.core.fits.fit import Columns
from linbayes.core.linalg.arrays import Vector
from linbayes.formula.parser import parse
from linbayes.formula.terms.series import Times
from linbayes.model.questions.settings import Lever
from linbayes.model.state import State
from linbayes.plot import rows
from linbayes.plot.style import date_axis, label, named_ticks
from linbayes.sources.frames import Data

STEPS, _MOST_LEVELS = 300, 25
_ROW_NUMBER = "Row number"


@dataclass(frozen=True)
class Axis:
    """The horizontal axis of a curve."""

    name: str
    grid: Any  # the values of the column at which the fit is evaluated
    at: Any  # where those stand on the axis
    seen: Any  # where the rows stand
    discrete: bool

    @staticmethod
    def laid(state: State, sample: Columns, x: str | None, ax: Axes) -> Axis:
        """Choose the column if `x` is None, and set the ticks of `ax` to suit it."""
        design = state.design
        if x is not None and _is_flat(state) and x not in design.predictors:
            ends = np.array([sample[x].min(), sample[x].max()])
            return Axis(x, ends, ends, sample[x], discrete=False)
        name = _column(state, sample, x)
        if Lever.of(state, name).is_category:
            grid = chosen_values(state, sample, name, _MOST_LEVELS)
            seen = nearest(sample[name], grid, exact=True)
            seen = seen + np.random.default_rng(0).uniform(-0.3, 0.3, len(seen))
            named_ticks(ax, value_names(state, name, grid))
            ax.set_xlim(-0.5, len(grid) - 0.5)
            return Axis(name, grid, np.arange(len(grid)), seen, discrete=True)
        # Half of the steps follow the rows, so that a skewed column keeps its detail.
        shares = np.linspace(0, 1, STEPS // 2)
        even = np.linspace(sample[name].min(), sample[name].max(), len(shares))
        grid = np.sort(np.append(even, np.quantile(sample[name], shares)))
        if design.kinds[name] == "date":
            date_axis(ax)
        at, seen = rows.on_axis(design, name, grid), rows.on_axis(design, name, sample[name])
        return Axis(name, grid, at, seen, discrete=False)


def _is_flat(state: State) -> bool:
    """Say whether the model has no column along which its fit moves, as y ~ 1 has none."""
    design = state.design
    return not design.moving and not any(isinstance(t, Times) for t in design.factors.values())


def sample_along(state: State, data: Data, x: str | None) -> tuple[Columns, str | None]:
    """Thin the data. For a flat fit, add a column to draw it along, and give that column's name.

    By default that is the one in ``poly(x, 0)``, or the table's only spare number, or the row's.
    """
    if not _is_flat(state) or isinstance(data, rows.Thinned):
        return rows.thinned(state, data), x
    design, table = state.design, state.table(data)
    kinds, used = table.schema.kinds, state.labelled_kinds(state.weights)
    if x is None:
        spare = [name for name, kind in kinds.items() if kind == "number" and name not in used]
        named = parse(design.text, design.columns, design.not_in_dot).named
        spare = [name for name in spare if name in named] or spare
        x = spare[0] if len(spare) == 1 else None
    if x is None:
        chunk = rows.thinned_chunk(state, table)
        return rows.as_columns(chunk) | {_ROW_NUMBER: chunk.numbers.astype(np.float64)}, _ROW_NUMBER
    name = resolve_name(x, kinds)
    return rows.as_columns(rows.thinned_chunk(state, table, {name: "number"})), name


def _column(state: State, sample: Columns, x: str | None) -> str:
    """By default a number, if there is one."""
    levers = [Lever.of(state, name) for name in ([x] if x else sorted(state.design.moving))]
    categories = [lever.name for lever in levers if lever.is_category]
    if categories and (x or not rows.continuous_columns(state, sample)):
        return categories[0]
    return rows.choose_axes(state, sample, [x])[0]


def chosen_values(state: State, sample: Columns, name: str, most: int) -> Any:
    """A category's commonest levels in its own order, or three values of a number."""
    lever, values = Lever.of(state, name), sample[name]
    distinct, counts = np.unique(values, return_counts=True)
    if not lever.is_category and len(distinct) > 3:
        return np.unique(np.quantile(values, [0.1, 0.5, 0.9], method="nearest"))
    distinct = distinct[np.sort(np.argsort(-counts, kind="stable")[:most])]
    places = {level: at for at, level in enumerate(lever.levels)}
    return distinct[
        np.argsort([places.get(label_of(v), len(places)) for v in distinct], kind="stable")
    ]


def value_names(state: State, name: str, values: Any) -> list[str]:
    kind = state.design.kinds[name]
    if kind == "date":
        return [str(day)[:10] for day in rows.on_axis(state.design, name, values)]
    texts = (
        v if isinstance(v, str) else bool(v) if kind == "boolean" else f"{v:.4g}" for v in values
    )
    return [label(text, 16) for text in texts]


def nearest(values: Any, choices: Any, *, exact: bool) -> Vector:
    """Each value's place among the choices, or NaN."""
    if not exact:
        return np.abs(values[:, None] - choices).argmin(axis=1).astype(float)
    same = values[:, None] == choices
    return np.where(same.any(axis=1), same.argmax(axis=1), np.nan)
