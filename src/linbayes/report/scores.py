"""The report's scores: for rows like these, for a new group and for later rows."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from linbayes.core.common.columns import Categories, Kind
from linbayes.core.inference.leave_one_out import fixed_parameters
from linbayes.display.evaluation import Scores
from linbayes.errors import InputError
from linbayes.model.checking.scoring import cluster_kinds, evaluate
from linbayes.model.checking.training_rows import from_training
from linbayes.model.checking.validation import validate
from linbayes.model.predicting.request import Request
from linbayes.model.rows import label_kind, ordered_kind
from linbayes.model.sampling import SampledTable
from linbayes.model.state import State
from linbayes.sources.tables import Table

_FOLDS = 10
_DATED = re.compile(r"(?i)year|date|年份?|日期")


@dataclass(frozen=True)
class Harder:
    """A harder test than the usual one. Without scores, `how` says why there are none."""

    case: str  # as in "For later rows"
    how: str
    scores: Mapping[str, Any] | None


def usual_scores(request: Request, table: SampledTable) -> tuple[Scores, str]:
    """Out of sample if that can be had, and a sentence that says how."""
    state, sampled_only = request.state, table.n_read > len(table.rows)
    if not from_training(state, table):
        return evaluate(request, table), "These are not the very rows that the model learned from."
    fixed, new_rows = fixed_parameters(state.fit), state.fit.new_rows
    try:
        if new_rows and new_rows.new_clusters and cluster_kinds(state, table):
            folds = min(_FOLDS, state.fit.statistics(state.layout)[0]["n_clusters"])
            how = f"Each row was predicted by a fit that never saw its {state.row_design.cluster}."
            return validate(request, table, folds, None, 0), how
        filled = bool(state.imputation and state.imputation.n_filled)
        if filled or math.isinf(fixed) or (fixed > 0.01 * state.fit.n and not sampled_only):
            found = validate(request, table, min(_FOLDS, math.ceil(state.fit.n)), None, 0)
            return found, "Each row was predicted by a fit to the other nine tenths of the rows."
        # Errors of another kind leave no leverages to go by, so that fit is made again.
        found = validate(
            request, table, "loo", None, 0, refits=not sampled_only or state.method.sandwiched
        )
    except InputError:
        how = "These rows are too few to hold any out, so new rows will score worse."
        return evaluate(request, table), how
    return found, "Each row was predicted as if the model had never seen it."


def split_kinds(state: State, table: Table, by: str | None, after: str | None) -> dict[str, Kind]:
    """The columns that were named, by the model's name for each."""
    known = state.design.kinds
    found = [] if by is None else [label_kind(table, by, known, "by")]
    return dict(found + ([] if after is None else [ordered_kind(table, after, known, "after")]))


def _own_grouping(state: State) -> str | None:
    """The coarsest, as a new level of that brings new levels of those within it."""
    groups = (group for group in state.design.groups if not group.is_path)
    sizes = {
        g.levels.node.columns()[0]: g.grouping.n_levels
        for g in groups
        if len(g.levels.node.columns()) == 1
    }
    usable = [name for name, size in sizes.items() if size > 2 and name not in state.design.moving]
    return min(usable, key=sizes.__getitem__, default=None)


def _own_time(state: State) -> str | None:
    design = state.design
    paths = [group.levels.node.columns()[0] for group in design.groups if group.is_path]
    dates = [n for n in design.measured if design.kinds[n] == "date" or _DATED.fullmatch(n)]
    return next(iter(paths + dates), None)


def harder_scores(
    request: Request, table: SampledTable, by: str | None, after: str | None
) -> list[Harder]:
    """A split that was asked for must succeed. The model's own are tried on its own rows."""
    state, found = request.state, []
    own_rows = from_training(state, table)

    def scored(case: str, how: str, asked: bool, folds: int | str, **split: Any) -> None:
        try:
            scores = validate(request, table, folds, split.get("by"), 0, after=split.get("after"))
        except InputError as error:
            if asked:
                raise
            text = f"{case}, expect larger misses. These rows can't say how large: {error}"
            found.append(Harder(case, text, None))
        else:
            found.append(Harder(case, how, scores))

    if column := by or (own_rows and _own_grouping(state)):
        name, _ = label_kind(table, column, state.design.kinds, "by")
        values = table.rows.filter(table.rows.complete([name])).columns[name]
        few = len(Categories.of(values, boolean=False).present()) <= _FOLDS
        how = f"Each {name} was predicted by a fit that had none of its rows."
        scored(f"For a new {name}", how, by is not None, "loo" if few else _FOLDS, by=name)
    if column := after or (own_rows and _own_time(state)):
        how = f"The later half of the rows, by {column}, was predicted in steps from earlier ones."
        scored("For later rows", how, after is not None, "loo", after=column)
    return found
