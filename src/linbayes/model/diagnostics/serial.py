"""The check for residuals that are alike along a time, in the whole table or within groups."""

from __future__ import annotations

import re

import numpy as np
from scipy.special import ndtr

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.common.columns import Categories, Kind, match_name
from linbayes.core.inference.residual_tests import (
    Residuals,
    ResidualTest,
    bends,
    serial_correlation,
)
from linbayes.errors import listing
from linbayes.formula.expressions import column_node
from linbayes.io.tables import Table
from linbayes.model.diagnostics.examination import MOST_COLUMNS, Examination
from linbayes.model.diagnostics.findings import Evidence, Finding, judged
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.diagnostics.residuals import spans_of
from linbayes.model.state import State

_TIMELIKE = re.compile(
    r"(?i)(^|[^a-z])(t|time|date|year|yr|quarter|month|week|day|hour|minute|second|period|season|"
    r"visit|wave|order|run|step|sequence|timestamp)s?($|[^a-z])|[年月日周]|时间"
)
_MATTERS, _MOST_SERIES = 0.12, 6  # a correlation; columns to try as the series


_NAMES_A_ROW = re.compile(
    r"(?i)^(|x\.?|unnamed.*|_*index.*|row.?(names?|labels?|num(ber)?|no)?|obs|case|#|column_?\d*)$|"
    r"(^|[^a-z])(id|no|nr|num|number|code|key)\.?$|(?-i:[a-z]I[dD])$|^id($|[^a-z])|编号|序号"
)


def _is_named_as_time(name: str) -> bool:
    return bool(_TIMELIKE.search(name)) and not re.search(r"(?i)(^|[^a-z])id($|[^a-z])", name)


def times_among(one: Examination, dates: set[str]) -> list[str]:
    """Return the columns that are dates or are named as times, or are predictors in order."""
    no_series = np.zeros(len(one.rows), np.intp)
    columns = _columns(one)
    named = [name for name in columns if name in dates or _is_named_as_time(name)]
    used = (name for name in columns if name in one.design.measured and name not in named)
    return named + [name for name in used if _runs_one_way(columns[name], no_series)]


def unused_orders(state: State, table: Table) -> dict[str, Kind]:
    """The dates and numbers that the model leaves out, as far as their first rows can be read."""
    schema, found = table.schema, {}
    names = [
        n for n, k in schema.kinds.items() if k in ("date", "number") and n not in schema.empty
    ]
    names.sort(key=lambda name: not (schema.kinds[name] == "date" or _is_named_as_time(name)))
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


def _may_be_time(one: Examination, name: str, known: Mask, times: Vector, series: Indices) -> bool:
    """Say whether a column that is not named as a time behaves as one. An id never does."""
    if name not in one.design.measured:
        is_one_to_a_row = len(np.unique(times)) == len(times) and not (times % 1).any()
        if is_one_to_a_row or _NAMES_A_ROW.search(name):
            return False
    in_order = _runs_one_way(times, series) or _counts_steps(times, series)
    return in_order and not _sorted_by_response(one, known, times, series)


def _evidence(
    one: Examination, scores: Vector, name: str, known: Mask, codes: Indices, series: str
) -> Evidence | None:
    """Test the lag-one autocorrelation along a column, from both sides."""
    times = np.asarray(one.rows.columns[name])[known]
    score, correlation = serial_correlation(scores, one.counts[known], times, codes[known])
    if not (score or correlation):
        return None
    if correlation < 0:
        # Each fitted degree of freedom can leave neighbours less alike, by up to 2 / n.
        smooths = one.state.fit.statistics(one.state.layout)[0].get("edf", {})
        spent = one.state.layout.n_plain + sum(smooths.values())
        by_fitting = 2 * spent / len(np.unique(codes[known] + 1j * times))
        score *= max(1 + by_fitting / correlation, 0.0)
    within, bar = (f" within each {series}", f" | {series}") if series else ("", "")
    claim = (
        f"residuals {'are alike' if correlation > 0 else 'alternate'} along {name}{within}: "
        f"neighbours have a correlation of {correlation:.2f}"
    )
    test = ResidualTest(score, float(2 * ndtr(-abs(score))), "Two-sided z")
    # A column that merely runs in order finds what the time does, and says less.
    size = abs(score) * (1.2 if _is_named_as_time(name) else 1.0)
    return Evidence(
        f"ar1({column_node(name).text}{bar})", claim, test, size, abs(correlation) > _MATTERS
    )


def serial(one: Examination, dates: set[str]) -> Finding | None:
    if one.state.row_design.cluster or one.state.layout.paths:
        return None
    columns, evidence, names, scores = _columns(one), [], [], None
    for series, codes in _series(one).items():
        for name, values in columns.items():
            known = np.isfinite(values)
            times = values[known]
            is_named = name in dates or _is_named_as_time(name)
            if not (is_named or _may_be_time(one, name, known, times, codes[known])):
                continue
            scores = _scores(one) if scores is None else scores
            z = scores[known]
            if name not in dates and (times % 1).any() and not _runs_one_way(times, codes[known]):
                z = _without_trend(z, times, one.counts[known])  # it may be a measured duration
            if (tested := _evidence(one, z, name, known, codes, series)) is not None:
                evidence.append(tested)
                names.append(name)

    def fault(faults: list[Evidence]) -> tuple[str, Remedy]:
        worst = faults[0]
        consequence = "So intervals are wider than they need be, and the next row is predictable."
        if worst.test.statistic > 0:
            consequence = (
                "So intervals are too narrow, and later rows will be predicted worse than the "
                "scores say."
            )
        return f"R{worst.claim[1:]}. {consequence}", one.adding(worst.about)

    clear = (
        f"No correlation shows between neighbours along {listing(dict.fromkeys(names), most=4)}."
    )
    return judged("serial correlation", evidence, one.chance, if_clear=clear, if_fault=fault)


def _scores(one: Examination) -> Vector:
    state = one.state
    if state.fit.no_intervals or not one.response.has_quantiles:
        return one.residuals.z
    return np.nan_to_num(spans_of(state, one.rows, one.which).mean_scores())


def _sorted_by_response(one: Examination, known: Mask, times: Vector, series: Indices) -> bool:
    """Then a column that numbers the rows follows from the response."""
    y = one.response.values(one.rows)[known]
    order = np.argsort(times, kind="stable")
    by_class = np.count_nonzero(np.diff(y[order])) < len(np.unique(y)) < len(y) / 3
    return bool(by_class) or _runs_one_way(y[order], series[order])


def _without_trend(scores: Vector, times: Vector, counts: Vector) -> Vector:
    plain = Residuals(scores, np.ones(len(scores)), counts)
    return (
        scores
        - plain.pattern(bends(times, counts, 4), plain.span(np.zeros((len(scores), 0)))).fitted
    )
