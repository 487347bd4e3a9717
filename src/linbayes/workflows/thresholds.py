"""`threshold`: a cut on the event's probability that meets a target on new rows."""

from __future__ import annotations

import operator

from linbayes.common.arrays import Matrix
from linbayes.common.columns import Chunk
from linbayes.core.decision.ranking import Ranking
from linbayes.core.decision.thresholds import Threshold, threshold_for
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.io.tables import Table
from linbayes.model.predicting.request import Request
from linbayes.model.scoring import evaluation
from linbayes.model.scoring.held_out import HeldOut
from linbayes.model.scoring.training_rows import from_training
from linbayes.workflows.validation import leave_each_out


def threshold(
    request: Request,
    table: Table,
    precision: float | None,
    recall: float | None,
    confidence: float | None,
) -> Threshold:
    """Find the threshold for a target. Training rows are scored as if each were left out."""
    evaluation.require_two_classes(request)
    clusters = evaluation.cluster_kinds(request.state, table)
    is_training = from_training(request.state, table)
    rows = evaluation.labelled_rows(
        request, table, clusters, holes=True, effective=True, to_search=is_training
    )
    factors = evaluation.with_row_factors(request, rows).row_factors
    if is_training:
        rows.keep()
        held_out = HeldOut(request, rows, _ranking, operator.add)
        leave_each_out(held_out)
        if held_out.total is None:
            raise InputError("These training rows are too few to leave any out. Give other rows.")
        ranking = held_out.total
    else:
        ranking = evaluation.event_ranking(request, table)
    return threshold_for(ranking, precision, recall, confidence, factors)


def _ranking(request: Request, chunk: Chunk, block: Block, log_proba: Matrix, _: object) -> Ranking:
    return evaluation.ranked_events(block, log_proba)
