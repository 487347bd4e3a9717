"""The columns along which a fit is drawn, and where their values stand on an axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import resolve_name
from linbayes.common.labels import label_of
from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.design import Design
from linbayes.formula.nulls import hole_name
from linbayes.formula.parser import parse
from linbayes.io.interop import Data
from linbayes.model.predicting.request import Request
from linbayes.model.questions.settings import FocalVariable
from linbayes.model.state import State
from linbayes.model.views.doses import doses_between, least_in_logs
from linbayes.model.views.sample import Sample, Thinned, Values, as_sample, thinned, thinned_chunk
from linbayes.model.views.typical import TypicalRows

STEPS = 300
_MOST_LEVELS = 25
_MOST_RANKED = 50  # predictors, as ranking costs a prediction for each
_JITTER = 0.3  # of the distance between two levels
_MILLISECONDS_A_DAY = 86_400e3
_ROW_NUMBER = "Row number"


@dataclass(frozen=True)
class Axis:
    """How the horizontal axis of a picture is named and marked."""

    name: str
    is_date: bool = False
    levels: tuple[str, ...] = ()  # of a category, which stand at 0, 1 and so on
    least_in_logs: float | None = None  # on an axis in logs, the least value above 0
    has_zero: bool = False  # whether such an axis runs on down to 0


@dataclass(frozen=True)
class AxisGrid:
    """The values of one column at which a fit is evaluated."""

    axis: Axis
    values: Values
    positions: Values  # of those values on the axis
    row_positions: Values  # of the sample's rows; NaN for a hole, or a level that is not shown


def grid_along(state: State, sample: Sample, x: str | None) -> AxisGrid:
    """Lay a grid along the column `x`, or along the most telling one if that is None."""
    design = state.design
    if x is not None and _is_flat(design) and x not in design.predictors:
        ends = np.array([sample[x].min(), sample[x].max()])
        return AxisGrid(Axis(x), ends, ends, sample[x])
    name = _column_to_draw(state, sample, x)
    column = sample[name]
    if FocalVariable.of(state, name).is_category:
        levels = chosen_values(state, sample, name, _MOST_LEVELS)
        jitter = np.random.default_rng(0).uniform(-_JITTER, _JITTER, len(column))
        axis = Axis(name, levels=tuple(value_names(design, name, levels)))
        return AxisGrid(axis, levels, np.arange(len(levels)), index_among(column, levels) + jitter)
    # Half of the steps follow the rows, so that a skewed column keeps its detail.
    shares = np.linspace(0, 1, STEPS // 2)
    even = np.linspace(column.min(), column.max(), len(shares))
    values = np.sort(np.append(even, np.quantile(column, shares)))
    axis = Axis(name, is_date=design.kinds[name] == "date")
    if (least := least_in_logs(design, name, column)) is not None:
        values = doses_between(least, column, STEPS)
        axis = Axis(name, least_in_logs=least, has_zero=bool(column.min() == 0))
    if (holes := sample.get(hole_name(name))) is not None:
        column = np.where(holes, np.nan, column)
    return AxisGrid(axis, values, on_axis(design, name, values), on_axis(design, name, column))


def _is_flat(design: Design) -> bool:
    """Say whether the model has no column along which its fit moves, as y ~ 1 has none."""
    return not design.moving and not any(node.is_series for node in design.factors)


def sample_along(state: State, data: Data, x: str | None) -> tuple[Sample, str | None]:
    """Thin the data. For a flat fit, add a column to draw it along, and give that column's name.

    By default that is the one in ``poly(x, 0)``, or the table's only spare number, or the row's.
    """
    design = state.design
    if not _is_flat(design) or isinstance(data, Thinned):
        return thinned(state, data), x
    table = state.table(data)
    kinds = table.schema.kinds
    if x is None:
        used = state.labelled_kinds(state.weights)
        spare = [name for name, kind in kinds.items() if kind == "number" and name not in used]
        named = parse(design.text, design.columns, design.not_in_dot).named
        spare = [name for name in spare if name in named] or spare
        x = spare[0] if len(spare) == 1 else None
    if x is None:
        chunk = thinned_chunk(state, table)
        return as_sample(chunk) | {_ROW_NUMBER: chunk.numbers.astype(np.float64)}, _ROW_NUMBER
    name = resolve_name(x, kinds)
    return as_sample(thinned_chunk(state, table, {name: "number"})), name


def _column_to_draw(state: State, sample: Sample, x: str | None) -> str:
    """Return the model's name for `x`. The default is a number, if there is one."""
    if not x and isinstance(design := state.design, CurveDesign):
        inputs = list(design.formula.node.columns())
        x = next((name for name in continuous_columns(state, sample) if name in inputs), None)
    names = [x] if x else sorted(state.design.moving)
    variables = [FocalVariable.of(state, name) for name in names]
    categories = [variable.name for variable in variables if variable.is_category]
    if categories and (x or not continuous_columns(state, sample)):
        return categories[0]
    return choose_axes(state, sample, [x])[0]


def continuous_columns(state: State, sample: Sample) -> list[str]:
    """Return the predictors that can be an axis, those that move the prediction most first."""
    design = state.design
    labelled = (node for node in design.factors if node.makes_category and not node.is_visits)
    unusable = {name for node in labelled for name in node.columns()}
    unusable |= design.predictors.keys() - design.moving
    numeric = (name for name, kind in design.predictors.items() if kind in ("number", "date"))
    names = [name for name in numeric if name not in unusable and np.ptp(sample[name]) > 0]

    def influence(name: str) -> float:
        values = np.quantile(sample[name], np.linspace(0.05, 0.95, 9), method="nearest")
        predicted = state.fit.predict(TypicalRows(design, sample).in_average_group({name: values}))
        change = float(np.ptp(predicted, axis=0).max())
        return change if len(set(values)) > 2 else 0.1 * change  # two values make a dull curve

    return sorted(names, key=influence, reverse=True) if 2 < len(names) <= _MOST_RANKED else names


def choose_axes(state: State, sample: Sample, named: list[str | None]) -> list[str]:
    """Return a numeric predictor for each axis: the one that is named, or else the best left."""
    usable = continuous_columns(state, sample)
    if len(usable) < len(named):
        raise InputError(
            f"This plot needs {len(named)} numeric predictors that vary, and there are "
            f"{len(usable)}."
        )
    known = dict.fromkeys(usable)
    chosen = [
        resolve_name(name, known, " among the numeric predictors") if name else None
        for name in named
    ]
    spare = (name for name in usable if name not in chosen)
    return [name or next(spare) for name in chosen]


def chosen_values(state: State, sample: Sample, name: str, most: int) -> Values:
    """Return a category's commonest levels in its own order, or three values of a number."""
    variable = FocalVariable.of(state, name)
    distinct, counts = np.unique(sample[name][sample[name] != ""], return_counts=True)
    if not variable.is_category and len(distinct) > 3:
        return np.unique(np.quantile(sample[name], [0.1, 0.5, 0.9], method="nearest"))
    commonest = distinct[np.sort(np.argsort(-counts, kind="stable")[:most])]
    rank_of = {level: rank for rank, level in enumerate(variable.levels)}
    ranks = [rank_of.get(label_of(value), len(rank_of)) for value in commonest]
    return np.asarray(commonest[np.argsort(ranks, kind="stable")])


def value_names(design: Design, name: str, values: Values) -> list[str]:
    """Return some values of a column as short labels."""
    kind = design.kinds.get(name)  # a calendar term has none
    if kind == "date":
        return [str(day)[:10] for day in on_axis(design, name, values)]

    def as_text(value: str | float) -> str:
        if isinstance(value, str):
            return value
        return str(bool(value)) if kind == "boolean" else f"{value:.4g}"

    return [label(as_text(value), 16) for value in values]


def index_among(values: Values, choices: Values) -> Vector:
    """Return each value's index among the choices, or NaN if it is none of them."""
    is_same = values[:, None] == choices
    return np.where(is_same.any(axis=1), is_same.argmax(axis=1), np.nan)


def on_axis(design: Design, name: str, values: Values) -> Values:
    """Return a column's values as they are drawn: days since 1970 go back to being dates."""
    return as_moments(values) if design.kinds[name] == "date" else values


def as_moments(days: Values) -> Values:
    """Turn days since 1970 into times, to the nearest millisecond."""
    return np.rint(days * _MILLISECONDS_A_DAY).astype("datetime64[ms]")


def outcome_index(state: State, response: str | None) -> int:
    """Return the index of the response or class that is named, or 0 if none is."""
    if response is None:
        return 0
    outcomes = state.design.layout.outcomes
    return outcomes.index(resolve_name(response, dict.fromkeys(outcomes)))


def response_label(request: Request, outcome: int = 0) -> str:
    """Return the name of an axis along which a numeric response is predicted."""
    state = request.state
    if state.method.has_baseline:
        return "Median time"
    name = label(state.layout.outcomes[outcome])
    if (logged := state.design.logged) is None:
        return name
    return f"{name}, on the log scale" if request.shift is None else label(logged[0])
