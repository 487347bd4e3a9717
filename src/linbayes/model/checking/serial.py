"""The check for residuals that are alike along a time, in the whole table or within groups."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from linbayes.core.common.columns import Categories, Kind, match_name
from linbayes.core.inference.misfit import Residuals, bends, serial_correlation
from linbayes.core.linalg.arrays import Indices, Mask, Vector
from linbayes.errors import listing
from linbayes.formula.expressions import column_node
from linbayes.model.checking.examination import MOST_COLUMNS, Examination, Finding
from linbayes.model.checking.residuals import spans_of
from linbayes.model.state import State
from linbayes.sources.tables import Table

_TIMELIKE = re.compile(
    r"(?i)(^|[^a-z])(t|time|date|year|yr|quarter|month|week|day|hour|minute|second|period|season|"
    r"visit|wave|order|run|step|sequence|timestamp)s?($|[^a-z])|[年月日周]|时间"
)
_MATTERS, _MOST_SERIES = 0.12, 6  # a correlation; columns to try as the series


class _Tried(NamedTuple):
    score: float
    correlation: float
    time: str
    series: str  # as a formula would have it


def unused_orders(state: State, table: Table) -> dict[str, Kind]:
    """The dates and numbers that the model leaves out, as far as their first rows can be read."""
    schema, found = table.schema, {}
    names = [
        n for n, k in schema.kinds.items() if k in ("date", "number") and n not in schema.empty
    ]
    names.sort(key=lambda name: not (schema.kinds[name] == "date" or _TIMELIKE.search(name)))
    for name in names[:MOST_COLUMNS]:
        if not match_name(name, state.design.kinds) and name not in state.row_design.columns:
            found[name] = schema.kinds[name]
    return found


def _series(one: Examination) -> dict[str, Indices]:
    pairs = zip(one.design.groups, one.block.groups, strict=True)
    found = {group.written: rows.codes for group, rows in pairs if not group.is_path}
    used = {
        n: v for n in one.design.predictors if isinstance(v := one.rows.columns.get(n), Categories)
    }
    labels = {n: v.codes for n, v in used.items() if n in one.design.moving} | one.unused
    for name, codes in labels.items():
        if len(found) < _MOST_SERIES and 1 < len(np.unique(codes)) <= one.counts.sum() / 3:
            found[column_node(name).text] = codes
    return {"": np.zeros(len(one.rows), np.intp)} | found


def _runs_one_way(values: Vector, series: Indices) -> bool:
    order = np.argsort(series, kind="stable")
    steps = np.diff(values[order])[np.diff(series[order]) == 0]
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _counts_steps(values: Vector, series: Indices) -> bool:
    """Whole numbers with few gaps, of which a series has each once."""
    size = len(np.unique(values))
    if (values % 1).any() or np.ptp(values) > 1.2 * size:
        return False
    return len(np.unique(series + 1j * values)) == len(values)


def _columns(one: Examination) -> dict[str, Vector]:
    design = one.design
    followed = {
        name for group in design.groups if group.is_path for name in group.levels.node.columns()
    }
    skipped = (
        followed
        | (design.kinds.keys() - set(design.measured))
        | (design.predictors.keys() - design.moving)
    )
    numeric = ((n, v) for n, v in one.rows.columns.items() if isinstance(v, np.ndarray))
    # Only the columns that a fit adds for its own use have names that start with a space.
    named = ((n, v) for n, v in numeric if n not in skipped and not n.startswith(" "))
    return {n: v for n, v in named if np.isfinite(v).mean() > 0.9}


def serial(one: Examination, dates: set[str]) -> Finding | None:
    if one.state.row_design.cluster or one.state.layout.paths:
        return None
    columns, tried, scores = _columns(one), [], None
    for series, codes in _series(one).items():
        for name, values in columns.items():
            known = np.isfinite(values)
            own, times = codes[known], values[known]
            named = name in dates or bool(_TIMELIKE.search(name))
            ordered = _runs_one_way(times, own) or _counts_steps(times, own)
            if not (named or (ordered and not _sorted_by_response(one, known, times, own))):
                continue
            scores = _scores(one) if scores is None else scores
            z = scores[known]
            if not (ordered or name in dates or not (times % 1).any()):
                z = _without_trend(z, times, one.counts[known])  # it may be a measured duration
            found = serial_correlation(z, one.counts[known], times, own)
            tried += [_Tried(*found, name, series)] if any(found) else []
    if not tried:
        return None
    found_any = [
        t for t in tried if ndtr(-t.score) * len(tried) < one.chance and t.correlation > _MATTERS
    ]
    if not found_any:
        names = listing(dict.fromkeys(each.time for each in tried), most=4)
        return "serial correlation", True, f"Neighbouring rows along {names} are not alike.", None
    # A row number finds what the time does, and says less.
    worst = max(
        found_any,
        key=lambda t: t.score * (1.2 if t.time in dates or _TIMELIKE.search(t.time) else 1),
    )
    within, bar = (
        (f" within each {worst.series}", f" | {worst.series}") if worst.series else ("", "")
    )
    text = (
        f"Residuals are alike along {worst.time}{within}: neighbours have a correlation of "
        f"{worst.correlation:.2f}. So intervals are too narrow, and later rows will be predicted "
        "worse than the scores say."
    )
    return (
        "serial correlation",
        False,
        text,
        f"ar1({column_node(worst.time).text}{bar}){one.with_scales()}",
    )


def _scores(one: Examination) -> Vector:
    state, design = one.state, one.design
    if state.fit.no_intervals or (len(design.classes) > 2 and not state.ordinal):
        return one.residuals.z
    return np.nan_to_num(spans_of(state, one.rows, one.which).mean_scores())


def _sorted_by_response(one: Examination, known: Mask, times: Vector, series: Indices) -> bool:
    """Then a column that numbers the rows follows from the response."""
    design, rows = one.design, one.rows
    y = design.observed_share(rows) if design.has_trials else design.response(rows)
    y, order = y.reshape(len(rows), -1)[known, 0], np.argsort(times, kind="stable")
    by_class = np.count_nonzero(np.diff(y[order])) < len(np.unique(y)) < len(y) / 3
    return bool(by_class) or _runs_one_way(y[order], series[order])


def _without_trend(scores: Vector, times: Vector, counts: Vector) -> Vector:
    plain = Residuals(scores, np.ones(len(scores)), counts)
    return (
        scores
        - plain.pattern(bends(times, counts, 4), plain.span(np.zeros((len(scores), 0)))).fitted
    )
