"""`evaluate`: scoring a model on labelled rows, in one pass."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk, Kind, match_name, resolve_name
from linbayes.common.notices import Notice, announce
from linbayes.core.decision.ranking import Ranking
from linbayes.core.decision.scores import Report, prior_factors
from linbayes.core.families.edges import Edged
from linbayes.core.fits.fit import Fit
from linbayes.core.summaries.blocks import Block
from linbayes.display.evaluation import Scores
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows, label_kind, no_trials
from linbayes.model.predicting.outside import new_groups
from linbayes.model.predicting.request import Request
from linbayes.model.responses.kind import Mergeable, tile_spans
from linbayes.model.scoring.dealing import counts_of
from linbayes.model.state import State
from linbayes.model.subjects.asking import subject_kinds
from linbayes.model.subjects.spans import joined

S = TypeVar("S")

Forecast = Any
"""Some rows' predictive distribution, in a form that only their kind of response knows."""


def labelled_rows(
    request: Request,
    table: Table,
    also: Mapping[str, Kind] | None = None,
    *,
    holes: bool = False,
    effective: bool = False,
    to_search: bool = False,
) -> UsableRows:
    """Return the rows that can be scored, weighted as in the fit if the table has that column.

    They must `also` have those columns. With `holes`, they may lack what the model can impute.
    With `effective`, sampling weights add up to the number of rows that intervals rest on.
    With `to_search`, they have every column that a search chose among, for a fold to repeat it.
    """
    state, weights = request.state, request.weights_in(table)
    request.response.require_weights(weights)
    of_model = request.present(state.labelled_kinds(weights), table)
    required = {**(also or {}), **request.cost_kinds(table)}
    imputed = set(state.fillable) - required.keys() if holes else set()
    kinds = subject_kinds(state, table) | required | of_model
    candidates = state.findings.candidates if to_search and state.findings else {}
    for name in candidates:
        resolve_name(name, table.schema.kinds, ", which each fold's search needs")
    nullable = state.design.nullable
    nullable = replace(nullable, columns=nullable.columns | (candidates.keys() - kinds.keys()))
    rows = UsableRows(
        table,
        candidates | kinds,
        state.row_design.within(kinds),
        optional=[name for name in state.design.predictors if name in imputed],
        nullable=nullable.without(required),
        effective=effective,
    )
    return joined(state.design, rows)


def cluster_kinds(state: State, table: Table) -> dict[str, Kind]:
    """Return how to read the table's clusters, where folds are to hold those out whole."""
    row_design = state.row_design
    names = [name for name in (row_design.cluster, row_design.survey_strata) if name]
    if not (row_design.cluster and all(match_name(name, table.schema.kinds) for name in names)):
        return {}
    return {name: label_kind(table, name, state.design.kinds, "cluster")[1] for name in names}


def fold_labelled(
    request: Request,
    rows: UsableRows,
    summarise: Callable[[Chunk, Block], S],
    merge: Callable[[S, S], S],
) -> tuple[int, S]:
    """Summarise each piece of the rows with its block, and return their count and merged sums."""
    state, weights = request.state, rows.weights

    def of_chunk(chunk: Chunk) -> tuple[int, S]:
        return len(chunk), summarise(chunk, state.encode(chunk, weights, labelled=True))

    pieces = rows.pieces(state.design, state.method.response_family)
    total = pieces.fold(of_chunk, lambda a, b: (a[0] + b[0], merge(a[1], b[1])))
    if total is None:
        raise rows.none_left()
    return total


def with_row_factors(request: Request, rows: UsableRows) -> Request:
    """Return the request with what reweights these rows to its priors, if it has any."""
    if request.priors is None:
        return request
    state, classes = request.state, request.classes
    pieces = rows.pieces(state.design, state.method.response_family)
    count = partial(_class_totals, state.design, len(classes), rows.weights)
    if (totals := pieces.fold(count, operator.add)) is None:
        raise rows.none_left()
    return replace(request, row_factors=prior_factors(request.priors, totals, classes))


def _class_totals(design: Design, n_classes: int, weights: str | None, chunk: Chunk) -> Vector:
    totals = np.bincount(design.response(chunk), counts_of(chunk, weights), n_classes)
    return totals.astype(np.float64)


def row_weights(request: Request, block: Block) -> Vector:
    """Return the weights of rows of classes, reweighted to any priors."""
    factors = request.row_factors
    return block.weighted(np.ones(len(block)) if factors is None else factors[block.y])


@dataclass(frozen=True)
class Tally:
    """A count of scored rows, and the sums that their kind of response keeps of them."""

    n_rows: int
    sums: Mergeable

    @staticmethod
    def of(request: Request, chunk: Chunk, block: Block, forecast: Forecast) -> Tally:
        return Tally(len(block), request.response.score_sums(request, chunk, block, forecast))

    def merge(self, other: Tally) -> Tally:
        return Tally(self.n_rows + other.n_rows, self.sums.merge(other.sums))

    def report(self, request: Request) -> Report:
        return request.response.scores(request, self.sums)


def ranking_scores(request: Request, by_fit: Sequence[Tally], total: Tally) -> Report:
    """Return the AUC or the concordance, from the pairs of rows that the same fit scored."""
    return request.response.ranking_scores(request, [tally.sums for tally in by_fit], total.sums)


def tiles(fit: Fit, chunk: Chunk, block: Block) -> Iterator[tuple[Chunk, Block]]:
    """Split rows and their block alike, into pieces that are small enough to forecast at once."""
    return ((chunk.take(span), block.piece(span)) for span in tile_spans(fit, block))


def forecast(request: Request, block: Block) -> Forecast:
    return request.response.forecast(request, block)


def _tally(request: Request, chunk: Chunk, block: Block) -> Tally:
    def of_span(span: slice) -> Tally:
        piece = block.piece(span)
        return Tally.of(request, chunk.take(span), piece, forecast(request, piece))

    return reduce(Tally.merge, map(of_span, request.response.scoring_spans(block)))


def require_one_to_decide(request: Request) -> None:
    """Refuse options whose answers can't be scored, such as a decision about a censored row."""
    request.response.require_scorable(request)


def finished(request: Request, rows: UsableRows, tally: Tally, further: Report) -> Scores:
    """Return the counts of rows, the tally's scores and some further ones. Give any warnings."""
    n_split, n_empty, _ = rows.trials(request.state.design)
    announce(no_trials(n_empty))
    if rows.weights is None:
        announce(request.assumed_weight())
    counts = {"n_rows": tally.n_rows - n_split, "n_dropped": rows.census().n_dropped}
    if rows.row_design.subject and (n := request.response.n_subjects(tally.sums)) is not None:
        counts["n_subjects"] = n
    scores = Scores(counts | tally.report(request) | further)
    if scores.get("log_loss") == math.inf and isinstance(
        request.state.method.response_family.link, Edged
    ):
        text = (
            "The log loss is infinite, as some row lies past the edge of the link's range, where "
            "its own class has a probability of 0. Go by the Brier score, or drop link."
        )
        announce([Notice("data", text)])
    return scores


def evaluate(request: Request, table: Table) -> Scores:
    """Score the model as it stands on a table's labelled rows."""
    require_one_to_decide(request)
    rows = labelled_rows(request, table, holes=True, effective=True)
    design = request.state.design
    announce(new_groups(design.new_groups(rows.new_levels(design))))
    request = with_row_factors(request, rows)
    _, tally = fold_labelled(request, rows, partial(_tally, request), Tally.merge)
    return finished(request, rows, tally, {})


def require_two_classes(request: Request) -> None:
    if len(request.response.outcomes) != 2:
        raise InputError("A threshold needs a classifier with two classes.")


def ranked_events(block: Block, log_proba: Matrix) -> Ranking:
    return Ranking.of(np.exp(log_proba[:, 1]), block.y == 1, block.weighted(np.ones(len(block))))


def event_ranking(request: Request, table: Table) -> Ranking:
    """Rank the rows by the probability of the event. Their weights stay counts."""
    require_two_classes(request)

    def rank(_: Chunk, block: Block) -> Ranking:
        return ranked_events(block, request.log_proba(block))

    rows = labelled_rows(request, table, holes=True, effective=True)
    return fold_labelled(request, rows, rank, operator.add)[1]
