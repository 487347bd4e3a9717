"""Each row's own score by leave-one-out, for comparing models and for a fit's statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.decision.scores import Report
from linbayes.core.families.edges import without_rounding
from linbayes.core.fits.fit import linear
from linbayes.core.inference.leave_one_out import fixed_parameters
from linbayes.core.summaries.blocks import Block, add_each
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.predicting.request import Request
from linbayes.model.scoring import evaluation
from linbayes.model.scoring.dealing import FOLD, PLACE, Clusters
from linbayes.model.scoring.held_out import Forecast, HeldOut, dealt_tallies, has_unsafe_rows
from linbayes.model.scoring.refitting import refitted
from linbayes.model.state import State
from linbayes.model.subjects.spans import SUBJECT, is_first, summed_by_subject
from linbayes.parallel.parts import merge_all

_RowScores = tuple[list[Matrix], list[evaluation.Tally]]


@dataclass(frozen=True)
class LeftOutScores:
    """The rows' left-out scores, in their order."""

    counts: Vector
    weights: Vector  # the same, unless they are precisions
    logs: Matrix  # log scores, by response
    squares: Matrix  # squared errors, likewise
    of_censored: Report
    units: Vector | None = None  # labels of independent sets of rows, unless each count is one

    @property
    def mean_logs(self) -> Vector:
        return self.counts @ self.logs / self.counts.sum()

    @property
    def mean_squares(self) -> Vector:
        return self.weights @ self.squares / self.weights.sum()


def _by_row(
    request: Request, chunk: Chunk, block: Block, forecast: Forecast, logs: Matrix | None
) -> _RowScores:
    """Return a table of the rows' scores and, for a censored response, their tally.

    Its columns are the row's place or subject, its weight, each response's log score, each one's
    squared error, the row's batch, and whether it is its subject's first.
    """
    squares = np.full((len(block), 1), np.nan)
    tallies = []
    if request.state.design.classes:
        logs = forecast[np.arange(len(block)), block.y, None]
        logs = without_rounding(request.state.method.response_family.link, logs)
    elif block.bounds is not None:
        tallies = [evaluation.Tally.of(request, chunk, block, forecast)]
        if logs is None:  # with several causes, the likelihood is the product of theirs
            each = zip(forecast, block.further if request.state.causes else [block], strict=True)
            logs = np.sum([own.log_density(rows.bounds) for own, rows in each], axis=0)[:, None]
    else:
        pairs = list(zip(forecast, block.y.T, strict=True))
        if logs is None:
            logs = np.column_stack([predictive.log_density(y) for predictive, y in pairs])
        squares = np.column_stack([(y - predictive.mean) ** 2 for predictive, y in pairs])
    weights = block.weighted(np.ones(len(block)))
    places = np.asarray(chunk.columns.get(SUBJECT, chunk.columns[PLACE]))
    batches = np.asarray(chunk.columns.get(FOLD, places))
    return [np.column_stack([places, weights, logs, squares, batches, is_first(chunk)])], tallies


def _by_subject(table: Matrix) -> Matrix:
    """Add up each subject's log scores, over the weight of its first span."""
    first = table[:, -1] > 0
    table = table[:, :-1]
    if not first.all():
        subjects = table[:, 0].astype(np.intp)
        sums = summed_by_subject(subjects, table[:, 1:2] * table[:, 2:-1])
        table[:, 2:-1] = sums[subjects] / table[:, 1:2]
    return table[first]


def scores_by_row(
    request: Request, rows: UsableRows, clusters: Clusters | None = None
) -> LeftOutScores | None:
    """Score each row by a fit without it. Return None if any row then lacks a score.

    Any `clusters` are left out whole, in place of the model's own.
    """
    state = request.state
    if state.fit.no_intervals and not state.design.classes:
        return None
    if (clusters or math.isinf(fixed_parameters(state.fit))) and state.fit.n_rows > 20_000:
        return None  # it would take many times the fit itself
    if state.method.sandwiched:  # the formulas for leaving a row out need the model's own errors
        request = replace(request, state=refitted(state, rows))
    held_out: HeldOut[_RowScores] = HeldOut(request, rows, _by_row, add_each)
    held_out.one_by_one(clusters=clusters)
    if (total := held_out.total) is None or held_out.n_unpredicted:
        return None
    tables, tallies = total
    table = _by_subject(np.vstack(tables))
    censored = {}
    if (tally := merge_all(evaluation.Tally.merge, tallies)) is not None:
        ranked = evaluation.ranking_scores(request, dealt_tallies(request, rows), tally)
        censored = tally.report(request) | ranked
    table = table[table[:, 0].argsort()]
    counts = np.ones(len(table)) if state.precisions else table[:, 1]
    logs, squares = np.split(table[:, 2:-1], 2, axis=1)
    units = None
    if clusters or Clusters.of(state, rows):
        units = table[:, -1]
    elif state.row_design.sampled:
        units = table[:, 0]
    return LeftOutScores(counts, table[:, 1], logs, squares, censored, units)


def with_refitted_leave_one_out(state: State, table: Table) -> State:
    """Mend a fit's leave-one-out statistics, where their formula misjudges some of its rows."""
    request = Request(state)
    rows = evaluation.labelled_rows(request, table)
    if state.method.sandwiched or not has_unsafe_rows(state, rows):
        return state
    unknown = np.full(len(state.layout.outcomes), np.nan)
    scores = scores_by_row(request, rows)
    logs, squares = (scores.mean_logs, scores.mean_squares) if scores else (unknown, unknown)
    by_response = [
        {"press": square * state.fit.weight, "loo_rmse": math.sqrt(square), "loo_log_score": log}
        for log, square in zip(logs.tolist(), squares.tolist(), strict=True)
    ]
    return replace(state, fit=linear(state.fit).with_statistics(by_response))
