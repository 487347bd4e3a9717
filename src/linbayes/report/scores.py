"""The report's scores: for rows like these, for a new group and for later rows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from linbayes.common.columns import Categories, Kind
from linbayes.core.decision.scores import Report
from linbayes.core.inference.leave_one_out import fixed_parameters
from linbayes.display.evaluation import Scores
from linbayes.errors import InputError
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import label_kind, ordered_kind
from linbayes.model.data.subsample import SampledTable
from linbayes.model.predicting.request import Request
from linbayes.model.scoring.evaluation import cluster_kinds, evaluate
from linbayes.model.scoring.refitting import RefitCost, drafts_if_costly, refit_cost
from linbayes.model.scoring.training_rows import from_training
from linbayes.model.state import State
from linbayes.workflows.validation import FOLDS_WITH_SEARCH, validate

_FOLDS, _FEWER_FOLDS, _FEWER_STEPS = 10, 5, 3  # the last two where even drafts are slow
_MANY_TIMES = 10
_OTHER_FOLDS = {_FOLDS: "nine tenths", _FEWER_FOLDS: "four fifths"}
_BY_DRAFTS = (
    " To save time the refits were approximate, so validate can give slightly different scores."
)
_DATED = re.compile(r"(?i)year|date|年份?|日期")


@dataclass(frozen=True)
class Harder:
    """A harder test than the usual one. Without scores, `how` says why there are none."""

    case: str  # as in "For later rows"
    how: str
    scores: Report | None


def _validated(request: Request, *arguments: Any, **options: Any) -> Scores:
    with drafts_if_costly(request.state):
        return validate(request, *arguments, **options)


def _most_folds(state: State) -> int:
    return _FEWER_FOLDS if refit_cost(state) is RefitCost.VERY_HIGH else _FOLDS


def _of_drafts(state: State) -> str:
    return "" if refit_cost(state) is RefitCost.LOW else _BY_DRAFTS


def usual_scores(request: Request, table: SampledTable) -> tuple[Scores, str]:
    """Return the scores, out of sample if that can be had, and a sentence that says how."""
    state = request.state
    sampled_only = table.n_read > len(table.rows)
    if not from_training(state, table):
        return evaluate(request, table), "These are not the very rows that the model learned from."
    new_rows, most, of_drafts = state.fit.new_rows, _most_folds(state), _of_drafts(state)
    n_fixed = fixed_parameters(state.fit)  # each flatters leave-one-out's formula by about 1 / n
    try:
        if new_rows and new_rows.new_clusters and cluster_kinds(state, table):
            folds = min(most, state.fit.statistics(state.layout)[0]["n_clusters"])
            how = f"Each row was predicted by a fit that never saw its {state.row_design.cluster}."
            return _validated(request, table, folds, None, 0), how + of_drafts
        if visits := state.layout.visits:
            folds = min(most, state.fit.statistics(state.layout)[0]["n_subjects"])
            how = f"Each row was predicted by a fit that never saw its {visits.subject}."
            return _validated(request, table, folds, None, 0), how + of_drafts
        if state.findings is not None:
            scores = _validated(request, table, FOLDS_WITH_SEARCH, None, 0)
            how = "Each row was predicted by a new search of the other four fifths."
            return scores, how + of_drafts
        filled = bool(state.imputation and state.imputation.n_filled)
        if filled or math.isinf(n_fixed) or (n_fixed > 0.01 * state.fit.n and not sampled_only):
            scores = _validated(request, table, min(most, math.ceil(state.fit.n)), None, 0)
            how = f"Each row was predicted by a fit to the other {_OTHER_FOLDS[most]} of the rows."
            return scores, how + of_drafts
        # Errors of another kind leave no leverages to go by, so that fit is made again.
        scores = _validated(
            request, table, "loo", None, 0, refits=not sampled_only or state.method.sandwiched
        )
    except InputError:
        how = "These rows are too few to hold any out, so new rows will score worse."
        return evaluate(request, table), how
    return scores, "Each row was predicted as if the model had never seen it." + of_drafts


def split_kinds(state: State, table: Table, by: str | None, after: str | None) -> dict[str, Kind]:
    """Return how to read the columns that were named, under the model's name for each."""
    kinds = []
    if by is not None:
        kinds.append(label_kind(table, by, state.design.kinds, "by"))
    if after is not None:
        kinds.append(ordered_kind(table, after, state.design.kinds, "after"))
    return dict(kinds)


def _model_grouping(state: State) -> str | None:
    """Return the coarsest grouping, as a new level of that brings new levels of those within it."""
    sizes = {}
    for group in state.design.groups:
        columns = group.levels.node.columns()
        if not group.is_series and len(columns) == 1:
            sizes[columns[0]] = group.grouping.n_levels
    usable = [name for name, size in sizes.items() if size > 2 and name not in state.design.moving]
    return min(usable, key=sizes.__getitem__, default=None)


def _model_time(state: State) -> str | None:
    """Return the time of a series, or else a predictor that is a date or is named like one."""
    design = state.design
    of_series = [group.levels.node.columns()[0] for group in design.groups if group.is_series]
    dates = [n for n in design.measured if design.kinds[n] == "date" or _DATED.fullmatch(n)]
    return next(iter(of_series + dates), None)


def _steps_in_time(state: State, table: SampledTable, time: str) -> int | str:
    """Return fewer steps than usual, unless the later rows have so few times that those are few."""
    name, _ = ordered_kind(table, time, state.design.kinds, "after")
    times = np.asarray(table.rows.filter(table.rows.complete([name])).columns[name])
    n_later = len(np.unique(times[times > np.median(times)])) if len(times) else 0
    return _FEWER_STEPS if n_later > _MANY_TIMES else "loo"


def _attempted(case: str, how: str, score: Callable[[], Scores], *, was_asked: bool) -> Harder:
    """Make a harder test. One that was asked for must succeed, and another may say why it can't."""
    try:
        return Harder(case, how, score())
    except InputError as error:
        if was_asked:
            raise
        text = f"{case}, expect larger misses. These rows can't say how large: {error}"
        return Harder(case, text, None)


def harder_scores(
    request: Request, table: SampledTable, by: str | None, after: str | None
) -> list[Harder]:
    """Score new levels of `by` and rows later in `after`.

    On its training rows, the model's own grouping and time stand in for those that weren't given.
    """
    state = request.state
    tests, most = [], _most_folds(state)
    # Rows that the model didn't learn from were scored with no refit, so nothing was said of those.
    of_drafts = "" if from_training(state, table) else _of_drafts(state)
    grouping, time = by, after
    if from_training(state, table):
        grouping, time = by or _model_grouping(state), after or _model_time(state)
    if grouping:
        name, _ = label_kind(table, grouping, state.design.kinds, "by")
        values = table.rows.filter(table.rows.complete([name])).columns[name]
        n_levels = len(Categories.of(values, boolean=False).present())
        folds = most if state.findings is None else FOLDS_WITH_SEARCH
        score = partial(_validated, request, table, "loo" if n_levels <= folds else folds, name, 0)
        how = f"Each {name} was predicted by a fit that had none of its rows.{of_drafts}"
        tests.append(_attempted(f"For a new {name}", how, score, was_asked=by is not None))
    if time:
        steps = "loo" if most == _FOLDS else _steps_in_time(state, table, time)
        score = partial(_validated, request, table, steps, None, 0, after=time)
        how = f"The later half of the rows, by {time}, was predicted in steps from earlier ones."
        how += of_drafts
        tests.append(_attempted("For later rows", how, score, was_asked=after is not None))
    return tests
