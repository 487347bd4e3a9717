"""Faults of the predictors: the end time or the status among them, under any name."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.errors import listing
from linbayes.formula import evaluate
from linbayes.formula.parser import Formula
from linbayes.formula.responses.follow_up import origin_columns, revealing_columns, without_log
from linbayes.formula.rewriting import without_columns, without_swept
from linbayes.model.fitting.survival_tables.reading import Fault, SurvivalTable

_FEWEST_ROWS, _FEWEST_OF_EACH = 20, 5  # to tell a copy from a strong predictor; of each outcome
_MOST_LEVELS, _MOST_COLUMNS = 12, 200
# The share of the times' variance that a copy leaves. Rounding to whole months leaves under 1e-3.
_LEFT_BY_SWEPT, _LEFT_BY_NAMED = 1e-3, 1e-6


def _used(formula: Formula) -> list[str]:
    return list(dict.fromkeys(name for node in formula.factors() for name in node.columns()))


def _without(table: SurvivalTable, reason: str, names: list[str]) -> Fault:
    """Return a fault whose mended formula leaves these columns out."""
    bound, right = table.bound, table.right
    if named := [name for name in names if name not in bound.formula.swept]:
        right = without_columns(right, named, list(bound.table.schema.kinds))
    if swept := [name for name in names if name in bound.formula.swept]:
        right = without_swept(right, swept)
        reason = f'"." takes in {listing(swept)}. {reason}'
    return Fault(reason, f"{table.response.text} ~ {right}")


def response_is_a_predictor(table: SurvivalTable) -> Fault | None:
    """Find a predictor that the end time or the status is written in terms of."""
    known = set(table.start.columns() if table.start else ())
    origins = origin_columns(table.stop)
    for option, formula in zip([None, *table.bound.further], table.bound.formulas, strict=True):
        used = _used(formula)
        ends = revealing_columns(table.stop, used, known)
        if not (names := ends or revealing_columns(table.status, used, known | origins)):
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
    """Find a predictor that one outcome lacks, as the living lack a cause of death."""
    if not table.has_holes:
        return None
    used, unit = _used(table.bound.formula), "row"
    names = _empty_by_outcome(table.sample, used, *table.outcomes)
    if not names and table.last_spans is not None:
        unit = "subject"
        last, _ = table.last_spans
        events = table.events(last)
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
    return [
        name for name, has in filled.items() if abs(has[events].mean() - has[censored].mean()) > 0.8
    ]


def copies_the_response(table: SurvivalTable) -> Fault | None:
    """Find a predictor whose values give the end time or the status away.

    Spans may repeat their subject's end time and final status, which its last span shows.
    """
    if (rows := table.usable) is None:
        return None
    used = _used(table.bound.formula)
    if (fault := _copy_among(table, rows, used)) or table.start is None:
        return fault
    if table.last_spans is None:  # a row with an event is most often its subject's last
        return _copy_among(table, rows.filter(table.events(rows)), used)
    last, steady = table.last_spans
    last = last.filter(table.bound.nullable.complete(last, {*used} - {*table.rows.optional}))
    return _copy_among(table, last, [name for name in used if name in steady])


def _copy_among(table: SurvivalTable, rows: Chunk, columns: list[str]) -> Fault | None:
    """Look for a copy of the end time among these columns, and then for one of the status."""
    if len(rows) < _FEWEST_ROWS:
        return None
    complete = [name for name in columns if rows.complete([name]).all()]
    if names := _giving_the_end(table, rows, complete):
        return _without(table, f"The end of follow-up can be read off {listing(names)}.", names)
    swept = [name for name in complete if name in table.bound.formula.swept]
    events = table.events(rows) if swept else np.zeros(0, dtype=bool)
    if names := [name for name in swept if _gives_the_status(rows, name, events)]:
        return _without(table, f"The status can be read off {listing(names)}.", names)
    return None


def _gives_the_status(rows: Chunk, name: str, events: Mask) -> bool:
    """Say whether a column has few values, none of which both outcomes share."""
    column = rows.columns[name]
    values = column.codes if isinstance(column, Categories) else column
    if min(events.sum(), (~events).sum()) < _FEWEST_OF_EACH:
        return False
    few = len(np.unique(values)) <= min(_MOST_LEVELS, len(rows) / 5)
    return few and not np.isin(values[events], values[~events]).any()


def _giving_the_end(table: SurvivalTable, rows: Chunk, names: list[str]) -> list[str]:
    """Return the columns that the end time is a linear function of, beside the entry."""
    stop = without_log(table.stop)
    numeric = [
        name
        for name in names
        if isinstance(values := rows.columns[name], np.ndarray) and np.isfinite(values).all()
    ]
    ends = evaluate.numbers(stop, rows, {})
    if not numeric or len(np.unique(ends)) < _FEWEST_ROWS / 2:
        return []
    entry = evaluate.numbers(table.start, rows, {}) if table.start else np.zeros(len(rows))
    candidates = [np.asarray(rows.columns[name]) for name in numeric]
    columns = _beyond(entry, np.column_stack([ends, *candidates]))
    ends, columns = columns[:, 0], columns[:, 1:]
    swept = np.isin(numeric, table.bound.formula.swept)
    slopes = ends @ columns
    is_copy = (slopes > 0) & (1 - slopes**2 < np.where(swept, _LEFT_BY_SWEPT, _LEFT_BY_NAMED))
    if not is_copy.any() and swept.any() and len(numeric) <= min(_MOST_COLUMNS, len(rows) / 4):
        # A date of last contact gives the end only together with the date of entry.
        slopes = np.asarray(np.linalg.lstsq(columns, ends, rcond=1e-9)[0], np.float64)
        is_copy = swept & (slopes > 0.1) & (np.sum((ends - columns @ slopes) ** 2) < _LEFT_BY_SWEPT)
    return [name for name, gives in zip(numeric, is_copy, strict=True) if gives]


def _beyond(entry: Vector, columns: Matrix) -> Matrix:
    """Return what a line in the entry leaves of each column, at length 1 unless that is nothing."""
    entry, columns = entry - entry.mean(), columns - columns.mean(axis=0)
    columns = columns / np.maximum(np.abs(columns).max(axis=0), 1e-300)
    residuals = columns - np.outer(entry, entry @ columns / (entry @ entry or 1.0))
    lengths = np.linalg.norm(residuals, axis=0)
    return residuals / np.where(lengths > 1e-6, lengths, np.inf)
