"""A thinned copy of the data to draw, and made-up rows to evaluate a model on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.core.common.columns import Categories, Chunk, Kind, resolve_name
from linbayes.core.fits.fit import Columns
from linbayes.core.inference.averages import Part
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.formula import evaluate, trials
from linbayes.formula.design import Design
from linbayes.formula.expressions import LABELLERS
from linbayes.model.checking.scoring import labelled_rows
from linbayes.model.predicting.request import Request
from linbayes.model.questions.population import as_part
from linbayes.model.sampling import sample_rows
from linbayes.model.state import State
from linbayes.model.subjects.spans import as_subjects
from linbayes.plot.style import label
from linbayes.sources.frames import Data
from linbayes.sources.tables import Table

MOST_POINTS = 2000
_MOST_NAMED = 6


@dataclass(frozen=True)
class Thinned:
    """Rows that are already thinned, so that several plots can share one pass over the data."""

    columns: Columns


def thinned(state: State, data: Data) -> Columns:
    if isinstance(data, Thinned):
        return data.columns
    return as_columns(thinned_chunk(state, state.table(data)))


def thinned_chunk(state: State, table: Table, also: Mapping[str, Kind] | None = None) -> Chunk:
    """Sample the rows to draw, with the model's columns and those in `also`."""
    rows = as_subjects(labelled_rows(Request(state), table, also))
    parts = rows.pieces(state.design, state.method.response_family)
    drawn = sample_rows(parts if state.design.has_trials else rows.parts, MOST_POINTS)
    if drawn is None:
        raise rows.none_left()
    return _with_fallbacks(state.design, drawn[0])


def _with_fallbacks(design: Design, rows: Chunk) -> Chunk:
    """Give x the value of coalesce(x, ...), where that is its only use, so that it can be drawn."""
    nullable, columns = design.nullable, dict(rows.columns)
    uses = Counter(name for call in nullable.calls for name in call.columns())
    for call in nullable.calls:
        first = call.children[0].bare
        if first.op == "column" and first.value in nullable.columns and uses[first.value] == 1:
            columns[first.value] = evaluate.numbers(call, rows, design.extents)
    return replace(rows, columns=columns)


def as_columns(chunk: Chunk) -> Columns:
    return {
        name: np.array([*v.labels, ""], dtype=object)[v.codes] if isinstance(v, Categories) else v
        for name, v in chunk.columns.items()
    }


def as_chunk(columns: Columns) -> Chunk:
    def typed(values: Any) -> Any:
        if values.dtype != object:
            return values
        labels, codes = np.unique(values, return_inverse=True)
        return Categories(np.where(values == "", -1, codes), tuple(labels))

    n_rows = len(next(iter(columns.values())))
    return Chunk(
        {name: typed(values) for name, values in columns.items()}, np.arange(1, n_rows + 1)
    )


def continuous_columns(state: State, sample: Columns) -> list[str]:
    """The predictors that can be an axis, those that move the prediction most coming first."""
    design = state.design
    coded = {name for f in design.factors if f.op in LABELLERS for name in f.columns()}
    coded |= design.predictors.keys() - design.moving
    numeric = (name for name, kind in design.predictors.items() if kind in ("number", "date"))
    names = [name for name in numeric if name not in coded and np.ptp(sample[name]) > 0]

    def sway(name: str) -> float:
        values = np.quantile(sample[name], np.linspace(0.05, 0.95, 9), method="nearest")
        moved = state.fit.predict(design_at(design, sample, {name: values}))
        return float(np.ptp(moved, axis=0).max()) * (1.0 if len(set(values)) > 2 else 0.1)

    return sorted(names, key=sway, reverse=True) if 2 < len(names) <= 50 else names


def choose_axes(state: State, sample: Columns, named: list[str | None]) -> list[str]:
    usable = continuous_columns(state, sample)
    if len(usable) < len(named):
        raise InputError(
            f"This plot needs {len(named)} numeric predictors that vary, and there are "
            f"{len(usable)}."
        )
    chosen = [
        name and resolve_name(name, dict.fromkeys(usable), " among the numeric predictors")
        for name in named
    ]
    spare = iter(name for name in usable if name not in chosen)
    return [name or next(spare) for name in chosen]


def _typical(sample: Columns, name: str) -> Any:
    """The column's median or commonest value, as an array of one."""
    distinct, places = np.unique(sample[name], return_inverse=True)
    weights = np.bincount(places, sample.get(trials.COUNT))
    if len(distinct) > 1:
        weights = weights * (distinct != "" if distinct.dtype == object else ~np.isnan(distinct))
    middle = np.searchsorted(weights.cumsum(), weights.sum() / 2, side="right")
    return distinct[[weights.argmax() if distinct.dtype == object else middle]]


def typical_rows(design: Design, sample: Columns, varied: Mapping[str, Any]) -> Chunk:
    """With some columns varied, and the rest typical."""
    n_rows = len(next(iter(varied.values())))
    others = design.predictors.keys() & sample.keys() - varied.keys()
    held = {name: np.repeat(_typical(sample, name), n_rows) for name in others}
    return as_chunk({**held, **varied})


def part_at(design: Design, sample: Columns, varied: Mapping[str, Any]) -> Part:
    """Those rows in the design. They stand for the population, unless the group is what varies."""
    rows = design.encode(typical_rows(design, sample, varied))
    held = (set(group.levels.node.columns()) <= varied.keys() for group in design.groups)
    return as_part(rows, np.ones(len(rows)), [np.full(len(rows), not own) for own in held])


def design_at(design: Design, sample: Columns, varied: Mapping[str, Any]) -> Block:
    """The same in an average group, which has no effects."""
    return part_at(design, sample, varied).rows


def response_label(request: Request, which: int = 0) -> str:
    if request.state.method.has_baseline:
        return "Median time"
    name, logged = label(request.state.layout.outcomes[which]), request.state.design.logged
    if logged is None:
        return name
    return f"{name}, on the log scale" if request.shift is None else label(logged[0])


def shown_value(design: Design, name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if design.kinds[name] == "date":
        return str(np.datetime64(round(value), "D"))
    if design.kinds[name] == "boolean":
        return str(bool(value))
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"


def held_values(
    design: Design, sample: Columns, varied: Collection[str], fixed: Columns | None = None
) -> str:
    """The other predictors, as in "age = 54, sex = f". They are typical, unless `fixed`."""
    skipped = design.dispensable - (fixed or {}).keys() | set(varied)
    names, texts = [name for name in design.predictors if name not in skipped], []
    for name in names[:_MOST_NAMED]:
        value = (fixed[name] if fixed and name in fixed else _typical(sample, name))[0]
        texts.append(f"{label(name, 14)}\xa0=\xa0{label(shown_value(design, name, value), 14)}")
    if len(names) > _MOST_NAMED:
        texts.append(f"and {len(names) - _MOST_NAMED} more at their median or commonest")
    return ", ".join(texts)


def held_note(
    design: Design,
    sample: Columns,
    varied: Collection[str],
    fixed: Columns | None = None,
    groups: str = "An average group",
) -> str:
    values, named = held_values(design, sample, varied, fixed), {*varied, *(fixed or ())}
    if any(not set(group.levels.node.columns()) <= named for group in design.groups):
        return f"{groups}, at {values}" if values else groups
    return f"At {values}" if values else ""


def on_axis(design: Design, name: str, values: Any) -> Any:
    """Days since 1970 go back to being dates."""
    return (values * 86_400e3).astype("datetime64[ms]") if design.kinds[name] == "date" else values


def response_place(state: State, response: str | None) -> int:
    outcomes = state.design.layout.outcomes
    return (
        0 if response is None else outcomes.index(resolve_name(response, dict.fromkeys(outcomes)))
    )
