"""Faults of the predictors: the end time or the status among them, under any name."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from linbayes.core.common.columns import Categories, Chunk
from linbayes.core.linalg.arrays import Mask, Matrix, Vector
from linbayes.errors import listing
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.functions import ACCEPTING_NULLS
from linbayes.formula.parser import Formula
from linbayes.formula.rewriting import without_columns, without_swept
from linbayes.model.fitting.survival_tables.reading import Fault, SurvivalTable

_FEWEST_ROWS, _FEWEST_OF_EACH = 20, 5  # to tell a copy from a strong predictor; of each outcome
_MOST_LEVELS, _MOST_COLUMNS = 12, 200
# The share of the times' variance that a copy leaves. Rounding to whole months leaves under 1e-3.
_LEFT_BY_SWEPT, _LEFT_BY_NAMED = 1e-3, 1e-6


def _used(formula: Formula) -> list[str]:
    return list(dict.fromkeys(name for node in formula.factors() for name in node.columns()))


def _without(table: SurvivalTable, reason: str, names: list[str]) -> Fault:
    plan, right = table.plan, table.right
    if named := [name for name in names if name not in plan.formula.swept]:
        right = without_columns(right, named, list(plan.table.schema.kinds))
    if swept := [name for name in names if name in plan.formula.swept]:
        right = without_swept(right, swept)
        reason = f'"." takes in {listing(swept)}. {reason}'
    return Fault(reason, f"{table.response.text} ~ {right}")


def _telling(node: Node, used: Collection[str], known: Collection[str]) -> list[str]:
    """Return the used columns that give an expression away, beside those `known` at entry."""
    if node.op == "column":
        return [node.value] if node.value in used and node.value not in known else []
    unknown = [child for child in node.children if set(child.columns()) - set(known)]
    if node.op in ("-", "/"):  # what follows is an origin or a unit
        unknown = unknown[:1] if node.children[0].columns() else unknown
    each = [_telling(child, used, known) for child in unknown]
    gives_away = node.op in ACCEPTING_NULLS or all(each)
    return list(dict.fromkeys(name for names in each for name in names)) if gives_away else []


def response_is_a_predictor(table: SurvivalTable) -> Fault | None:
    known = set(table.start.columns() if table.start else ())
    subtracted = (part.children for part in table.stop.walk() if part.op == "-")
    origins = {name for end, origin in subtracted if end.columns() for name in origin.columns()}
    for option, formula in zip([None, *table.plan.further], table.plan.formulas, strict=True):
        used = _used(formula)
        ends = _telling(table.stop, used, known)
        if not (names := ends or _telling(table.status, used, known | origins)):
            continue
        what = "when a row's follow-up ends" if ends else "whether a row has its event"
        reason = f"{listing(names)} says {what}, which is what is predicted, and so no predictor."
        if option is not None:
            return Fault(f"{reason} Take it out of {option}.")
        if ends and table.start is not None:
            reason += f" For an effect that changes with time, use {table.start.name}."
        return _without(table, reason, names)
    return None


def filled_by_outcome(table: SurvivalTable) -> Fault | None:
    """A date or a cause of death, as a predictor, would drop all of the living."""
    if not table.has_holes:
        return None
    used, unit = _used(table.plan.formula), "row"
    names = _empty_by_outcome(table.sample, used, *table.outcomes)
    if not names and table.last_spans is not None:
        events, unit = table.events(last := table.last_spans[0]), "subject"
        names = _empty_by_outcome(last, used, events, ~events)
    if not names:
        return None
    harm = f"the {unit}s of one outcome would be dropped"
    if set(names) <= set(table.rows.optional):
        harm = f"the {unit}s of one outcome have next to no values to impute from"
    reason = (
        f"Whether {listing(names, last='or')} is empty says whether a {unit} has its event, and "
        f"{harm}."
    )
    return _without(table, reason, names)


def _empty_by_outcome(rows: Chunk, names: list[str], events: Mask, censored: Mask) -> list[str]:
    if min(events.sum(), censored.sum()) < _FEWEST_OF_EACH:
        return []
    filled = {name: rows.complete([name]) for name in names}
    return [n for n, own in filled.items() if abs(own[events].mean() - own[censored].mean()) > 0.8]


def copies_the_response(table: SurvivalTable) -> Fault | None:
    """Spans may repeat their subject's end time and final status, which its last span shows."""
    if (rows := table.usable) is None:
        return None
    used = _used(table.plan.formula)
    if (fault := _copy_among(table, rows, used)) or table.start is None:
        return fault
    if table.last_spans is None:  # a row with an event is most often its subject's last
        return _copy_among(table, rows.filter(table.events(rows)), used)
    last, steady = table.last_spans
    last = last.filter(table.plan.nullable.complete(last, {*used} - {*table.rows.optional}))
    return _copy_among(table, last, [name for name in used if name in steady])


def _copy_among(table: SurvivalTable, rows: Chunk, columns: list[str]) -> Fault | None:
    if len(rows) < _FEWEST_ROWS:
        return None
    whole = [name for name in columns if rows.complete([name]).all()]
    if names := _giving_the_end(table, rows, whole):
        return _without(table, f"The end of follow-up can be read off {listing(names)}.", names)
    swept = [name for name in whole if name in table.plan.formula.swept]
    events = table.events(rows) if swept else np.zeros(0, dtype=bool)
    if names := [name for name in swept if _gives_the_status(rows, name, events)]:
        return _without(table, f"The status can be read off {listing(names)}.", names)
    return None


def _gives_the_status(rows: Chunk, name: str, events: Mask) -> bool:
    column = rows.columns[name]
    values = column.codes if isinstance(column, Categories) else column
    if min(events.sum(), (~events).sum()) < _FEWEST_OF_EACH:
        return False
    few = len(np.unique(values)) <= min(_MOST_LEVELS, len(rows) / 5)
    return few and not np.isin(values[events], values[~events]).any()


def _giving_the_end(table: SurvivalTable, rows: Chunk, names: list[str]) -> list[str]:
    """Return the columns that the end time is a linear function of, beside the entry."""
    stop = table.stop.bare.children[0] if table.stop.bare.op == "log" else table.stop
    numeric = [
        name
        for name in names
        if isinstance(values := rows.columns[name], np.ndarray) and np.isfinite(values).all()
    ]
    ends = evaluate.numbers(stop, rows, {})
    if not numeric or len(np.unique(ends)) < _FEWEST_ROWS / 2:
        return []
    entry = evaluate.numbers(table.start, rows, {}) if table.start else np.zeros(len(rows))
    each = (np.asarray(rows.columns[name]) for name in numeric)
    columns = _beyond(entry, np.column_stack([ends, *each]))
    ends, columns = columns[:, 0], columns[:, 1:]
    swept = np.isin(numeric, table.plan.formula.swept)
    slopes = ends @ columns
    alone = (slopes > 0) & (1 - slopes**2 < np.where(swept, _LEFT_BY_SWEPT, _LEFT_BY_NAMED))
    if not alone.any() and swept.any() and len(numeric) <= min(_MOST_COLUMNS, len(rows) / 4):
        # A date of last contact gives the end only together with the date of entry.
        slopes = np.asarray(np.linalg.lstsq(columns, ends, rcond=1e-9)[0], np.float64)
        alone = swept & (slopes > 0.1) & (np.sum((ends - columns @ slopes) ** 2) < _LEFT_BY_SWEPT)
    return [name for name, gives in zip(numeric, alone, strict=True) if gives]


def _beyond(entry: Vector, columns: Matrix) -> Matrix:
    """Return what a line in the entry leaves of each column, at length 1 unless that is nothing."""
    entry, columns = entry - entry.mean(), columns - columns.mean(axis=0)
    columns = columns / np.maximum(np.abs(columns).max(axis=0), 1e-300)
    left = columns - np.outer(entry, entry @ columns / (entry @ entry or 1.0))
    lengths = np.linalg.norm(left, axis=0)
    return left / np.where(lengths > 1e-6, lengths, np.inf)
