"""The check for residuals that are alike along a time, in the whole table or within groups."""

from __future__ import annotations

from dataclasses import replace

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
from linbayes.core.priors.registry import process_of
from linbayes.errors import listing
from linbayes.formula.expressions import column_node
from linbayes.io.tables import Table
from linbayes.model.diagnostics.examination import MOST_COLUMNS, Examination
from linbayes.model.diagnostics.findings import Evidence, Finding, judged
from linbayes.model.diagnostics.remedies import Remedy
from linbayes.model.diagnostics.residuals import spans_of
from linbayes.model.diagnostics.roles import is_named_as_id, is_named_as_time
from linbayes.model.state import State

_MATTERS = 0.12  # the least autocorrelation that matters
_MOST_SERIES = 6  # columns to try as the labels of the series
_FIRST_LOOK = 1000  # rows, in which most columns already show that they are in no order


def times_among(exam: Examination, dates: set[str]) -> list[str]:
    """Return the columns that are dates or are named as times, or are predictors in order."""
    no_series = np.zeros(len(exam.rows), np.intp)
    columns = _columns(exam)
    named = [name for name in columns if name in dates or is_named_as_time(name)]
    used = (name for name in columns if name in exam.design.measured and name not in named)
    return named + [name for name in used if _runs_one_way(columns[name], no_series)]


def unused_orders(state: State, table: Table) -> dict[str, Kind]:
    """Return the dates and numbers that the model leaves out, the likeliest times first.

    Their kinds are judged from the table's first rows alone.
    """
    schema = table.schema
    unused = {}
    names = [
        n for n, k in schema.kinds.items() if k in ("date", "number") and n not in schema.empty
    ]
    names.sort(key=lambda name: not (schema.kinds[name] == "date" or is_named_as_time(name)))
    for name in names[:MOST_COLUMNS]:
        if not match_name(name, state.design.kinds) and name not in state.row_design.columns:
            unused[name] = schema.kinds[name]
    return unused


def _series(exam: Examination) -> dict[str, Indices]:
    """Return each way to split the rows into series, by its text. Under "" they are all one."""
    pairs = zip(exam.design.groups, exam.block.groups, strict=True)
    series = {group.written: rows.codes for group, rows in pairs if not group.is_series}
    labels = {}
    for name in exam.design.predictors:
        column = exam.rows.columns.get(name)
        if isinstance(column, Categories) and name in exam.design.moving:
            labels[name] = column.codes
    for name, codes in (labels | exam.unused).items():
        if len(series) < _MOST_SERIES and 1 < len(np.unique(codes)) <= exam.counts.sum() / 3:
            series[column_node(name).text] = codes
    return {"": np.zeros(len(exam.rows), np.intp)} | series


def _runs_one_way(values: Vector, series: Indices) -> bool:
    """Say whether the values only rise, or only fall, down the rows of every series."""
    for rows in slice(_FIRST_LOOK), slice(None):
        order = np.argsort(series[rows], kind="stable")
        steps = np.diff(values[order])[np.diff(series[order]) == 0]
        if not ((steps >= 0).all() or (steps <= 0).all()):
            return False
    return bool(steps.any())


def _counts_steps(values: Vector, series: Indices) -> bool:
    """Say whether these are whole numbers with few gaps, none repeated within a series."""
    if (values != np.floor(values)).any():
        return False
    size = len(np.unique(values))
    if np.ptp(values) > 1.2 * size or len(values) > size * (np.ptp(series) + 1):
        return False
    return len(np.unique(series + 1j * values)) == len(values)


def _columns(exam: Examination) -> dict[str, Vector]:
    """Return the numeric columns that could be a time. Those of seasons are."""
    design = exam.design
    series = [group.levels.node for group in design.groups if group.is_series]
    followed = {name for node in series for name in node.columns()}
    parts = (part for node in design.factors for part in node.walk() if part.is_calendar)
    dated = {name for part in parts for name in part.columns()}
    no_numbers = design.kinds.keys() - (set(design.measured) & design.moving) - dated
    skipped = followed | no_numbers | exam.unused.keys()  # the last are ids of groups
    skipped -= {name for node in series for name in node.children[0].columns()}
    numeric = ((n, v) for n, v in exam.rows.columns.items() if isinstance(v, np.ndarray))
    # Only the columns that a fit adds for its own use have names that start with a space.
    named = ((n, v) for n, v in numeric if n not in skipped and not n.startswith(" "))
    return {n: v for n, v in named if np.isfinite(v).mean() > 0.9}


def _may_be_time(exam: Examination, name: str, known: Mask, times: Vector, series: Indices) -> bool:
    """Say whether a column that is not named as a time behaves as one. An id never does."""
    if name not in exam.design.measured:
        is_one_to_a_row = (times == np.floor(times)).all() and len(np.unique(times)) == len(times)
        if is_one_to_a_row or is_named_as_id(name):
            return False
    in_order = _runs_one_way(times, series) or _counts_steps(times, series)
    return in_order and not _sorted_by_response(exam, known, times, series)


def _evidence(
    exam: Examination, scores: Vector, name: str, known: Mask, codes: Indices, series: str
) -> Evidence | None:
    """Test the lag-one autocorrelation along a column, from both sides."""
    times = np.asarray(exam.rows.columns[name])[known]
    score, correlation = serial_correlation(scores, exam.counts[known], times, codes[known])
    if not (score or correlation):
        return None
    if correlation < 0:
        # Each fitted degree of freedom can leave neighbours less alike, by up to 2 / n.
        smooths = exam.state.fit.statistics(exam.state.layout)[0].get("edf", {})
        spent = exam.state.layout.n_plain + sum(smooths.values())
        spent += sum(len(season.levels) * len(season.terms) for season in exam.state.layout.paths)
        by_fitting = 2 * spent / len(np.unique(codes[known] + 1j * times))
        score *= max(1 + by_fitting / correlation, 0.0)
    within, bar = (f" within each {series}", f" | {series}") if series else ("", "")
    claim = (
        f"residuals {'are alike' if correlation > 0 else 'alternate'} along {name}{within}: "
        f"neighbours have a correlation of {correlation:.2f}"
    )
    test = ResidualTest(score, float(2 * ndtr(-abs(score))), "Two-sided z")
    # A column that merely runs in order finds what the time does, and says less.
    size = abs(score) * (1.2 if is_named_as_time(name) else 1.0)
    return Evidence(
        f"ar1({column_node(name).text}{bar})", claim, test, size, abs(correlation) > _MATTERS
    )


def serial(exam: Examination, dates: set[str]) -> Finding | None:
    """Test the residuals' lag-one autocorrelation along each likely time, in each likely series."""
    # A season leaves neighbours as alike as it found them. Other series follow them.
    is_followed = any(process_of(series).mimics_noise for series in exam.state.layout.paths)
    if exam.state.row_design.cluster or is_followed or exam.design.visits:
        return None
    columns = _columns(exam)
    evidence, names, series_of = [], [], {}
    scores = None  # they are costly, so they wait until a time turns up
    for series, codes in _series(exam).items():
        for name, values in columns.items():
            known = np.isfinite(values)
            times = values[known]
            is_named = name in dates or is_named_as_time(name)
            if not (is_named or _may_be_time(exam, name, known, times, codes[known])):
                continue
            if name not in dates and _separates_classes(exam, known, times):
                continue  # such as hours worked, where the response is being in work
            if scores is None:
                scores = _scores(exam)
            z = scores[known]
            if name not in dates and (times % 1).any() and not _runs_one_way(times, codes[known]):
                z = _without_trend(z, times, exam.counts[known])  # it may be a measured duration
            if (tested := _evidence(exam, z, name, known, codes, series)) is not None:
                evidence.append(tested)
                names.append(name)
                series_of[tested.about] = series

    def explain(faults: list[Evidence]) -> tuple[str, Remedy]:
        worst = faults[0]
        consequence = "So intervals are wider than they need be, and the next row is predictable."
        if worst.test.statistic > 0:
            consequence = (
                "So intervals are too narrow, and later rows will be predicted worse than the "
                "scores say."
            )
        return f"R{worst.claim[1:]}. {consequence}", _remedy(
            exam, worst.about, series_of[worst.about]
        )

    clear = (
        f"No correlation shows between neighbours along {listing(dict.fromkeys(names), most=4)}."
    )
    return judged("serial correlation", evidence, exam.chance, if_clear=clear, if_fault=explain)


def _remedy(exam: Examination, term: str, series: str) -> Remedy:
    """Advise the series term or, as robust errors can't go with one, clusters in its place."""
    if not exam.state.method.sandwiched:
        return exam.adding(term)
    if series:
        return Remedy.setting(cluster=series.strip("`"))
    if exam.state.row_design.sampled:
        return Remedy(advice="cluster, naming a column that divides the time into long runs")
    return replace(exam.adding(term), without=("errors",))


def _scores(exam: Examination) -> Vector:
    """Return the quantile residuals where the model has them, and else its score residuals."""
    state = exam.state
    if state.fit.no_intervals or not exam.response.has_quantile_residuals:
        return exam.residuals.z
    return np.nan_to_num(spans_of(state, exam.rows, exam.which).mean_scores())


def _sorted_by_response(exam: Examination, known: Mask, times: Vector, series: Indices) -> bool:
    """Say whether this order sorts the response, so that it follows from it and is no time."""
    y = exam.response.values(exam.rows)[known]
    order = np.argsort(times, kind="stable")
    return _runs_one_way(y[order], series[order])


def _separates_classes(exam: Examination, known: Mask, times: Vector) -> bool:
    """Say whether, in this order, the rows of each of the response's few values lie together."""
    y = exam.response.values(exam.rows)[known][np.argsort(times, kind="stable")]
    return bool(np.count_nonzero(np.diff(y)) < len(np.unique(y)) < len(y) / 3)


def _without_trend(scores: Vector, times: Vector, counts: Vector) -> Vector:
    """Return the scores less their least-squares quartic in the rank of time."""
    plain = Residuals(scores, np.ones(len(scores)), counts)
    constant = plain.span(np.zeros((len(scores), 0)))
    return scores - plain.pattern(bends(times, counts, 4), constant).fitted
