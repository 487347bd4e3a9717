"""Scoring a model on labelled rows, in one pass."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.common.notices import announce
from linbayes.core.decision.ranking import Ranking
from linbayes.core.decision.regression_scores import score_report, score_sums
from linbayes.core.decision.scores import ClassScores
from linbayes.core.summaries.blocks import Block, add_each
from linbayes.display.results import by_response
from linbayes.errors import InputError
from linbayes.model.outside import new_groups
from linbayes.model.prediction import Request
from linbayes.model.rows import UsableRows, no_trials
from linbayes.sources.tables import Table

S = TypeVar("S")


def labelled_rows(request: Request, table: Table) -> UsableRows:
    """Weighted as in the fit, if the table has that column."""
    state = request.state
    weights = request.weights_in(table)
    if state.design.proportion and weights is None:
        raise InputError(f"These rows need the column of trials, {state.weights}.")
    kinds = request.present(state.labelled_kinds(weights), table)
    return UsableRows(table, request.cost_kinds(table) | kinds, weights)


def fold_labelled(
    request: Request,
    rows: UsableRows,
    summarise: Callable[[Chunk, Block], S],
    merge: Callable[[S, S], S],
) -> tuple[int, S]:
    design, weights = request.state.design, rows.weights

    def of_chunk(chunk: Chunk) -> tuple[int, S]:
        return len(chunk), summarise(chunk, design.encode(chunk, weights, labelled=True))

    found = rows.pieces(design, request.state.method.response_family).fold(
        of_chunk, lambda a, b: (a[0] + b[0], merge(a[1], b[1]))
    )
    if found is None:
        raise rows.none_left()
    return found


def evaluate(request: Request, table: Table) -> dict[str, Any]:
    state, rows = request.state, labelled_rows(request, table)
    announce(new_groups(rows.new_levels(state.design)))
    if not state.design.classes:
        if rows.weights is None:
            announce(request.assumed_weight())
        n_rows, totals = fold_labelled(
            request, rows, partial(_regression_scores, request), add_each
        )
        scores = by_response(score_report(*totals), state.design.layout.outcomes) | {
            "level": request.level
        }
    else:
        n_rows, found = fold_labelled(
            request, rows, partial(_class_scores, request), ClassScores.merge
        )
        scores = found.report(state.classes, request.loss)
        scores |= {} if request.threshold is None else {"threshold": request.threshold}
    doubled, empty, _ = rows.trials(state.design)
    announce(no_trials(empty))
    return {"n_rows": n_rows - doubled, "n_dropped": rows.census().n_dropped, **scores}


def _regression_scores(request: Request, _: Chunk, block: Block) -> tuple[Any, ...]:
    fit, level = request.state.fit, request.level or 0.95
    pieces = block.pieces(width=fit.width)
    sums = (
        score_sums(fit.laws(p), p.y, None if fit.precisions else p.weight, level) for p in pieces
    )
    return reduce(add_each, sums)


def _class_scores(request: Request, chunk: Chunk, block: Block) -> ClassScores:
    table = request.cost_table(chunk)
    return ClassScores.of(request.log_proba(block), block.y, block.weight, table, request.threshold)


def event_ranking(request: Request, table: Table) -> Ranking:
    """The rows ranked by the probability of the event."""
    if len(request.state.design.classes) != 2:
        raise InputError("A threshold needs a classifier with two classes.")

    def rank(_: Chunk, block: Block) -> Ranking:
        weight = np.ones(len(block)) if block.weight is None else block.weight
        return Ranking.of(np.exp(request.log_proba(block)[:, 1]), block.y == 1, weight)

    return fold_labelled(request, labelled_rows(request, table), rank, operator.add)[1]
