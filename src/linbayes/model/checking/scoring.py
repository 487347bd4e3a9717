"""Scoring a model on labelled rows, in one pass."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from linbayes.core.common.columns import Chunk, Kind, match_name
from linbayes.core.common.notices import announce
from linbayes.core.decision.amounts import best_amount, realised_cost
from linbayes.core.decision.ranking import Ranking
from linbayes.core.decision.regression_scores import score_report, score_sums
from linbayes.core.decision.scores import ClassScores, prior_factors
from linbayes.core.decision.survival_scores import CensoredScores
from linbayes.core.fits.fit import Fit
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.summaries.blocks import Block, add_each, weighted_sum
from linbayes.display.evaluation import Scores
from linbayes.display.results import by_response, plain
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.formula.evaluate import numbers
from linbayes.model.checking.dealing import counts_of
from linbayes.model.predicting.costs import unit_costs
from linbayes.model.predicting.outside import new_groups
from linbayes.model.predicting.request import Request
from linbayes.model.rows import UsableRows, label_kind, no_trials
from linbayes.model.state import State
from linbayes.model.subjects.asking import subject_kinds
from linbayes.model.subjects.spans import follow_up, joined
from linbayes.sources.tables import Table

S = TypeVar("S")


def labelled_rows(
    request: Request,
    table: Table,
    also: Mapping[str, Kind] | None = None,
    *,
    holes: bool = False,
    effective: bool = False,
) -> UsableRows:
    """Weighted as in the fit, if the table has that column. They may have `holes` that it fills."""
    state = request.state
    weights = request.weights_in(table)
    if state.fit.known_errors and weights is None:
        raise InputError(f"These rows need their standard errors, in {state.weights}.")
    if state.design.proportion and weights is None:
        raise InputError(f"These rows need the column of trials, {state.weights}.")
    kinds = request.present(state.labelled_kinds(weights), table)
    others = {**(also or {}), **request.cost_kinds(table)}
    optional = [name for name in state.design.predictors if name in state.fillable and holes]
    kinds = subject_kinds(state, table) | others | kinds
    rows = UsableRows(
        table,
        kinds,
        state.row_design.within(kinds),
        optional=[n for n in optional if n not in others],
        nullable=state.design.nullable.without(others),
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
    design, weights = request.state.design, rows.weights

    def of_chunk(chunk: Chunk) -> tuple[int, S]:
        return len(chunk), summarise(chunk, request.state.encode(chunk, weights, labelled=True))

    found = rows.pieces(design, request.state.method.response_family).fold(
        of_chunk, lambda a, b: (a[0] + b[0], merge(a[1], b[1]))
    )
    if found is None:
        raise rows.none_left()
    return found


def with_row_factors(request: Request, rows: UsableRows) -> Request:
    """Return the request with what reweights these rows to its priors, if it has any."""
    if request.priors is None:
        return request
    state = request.state
    pieces = rows.pieces(state.design, state.method.response_family)
    totals = pieces.fold(partial(_class_totals, state.design, rows.weights), operator.add)
    if totals is None:
        raise rows.none_left()
    return replace(request, row_factors=prior_factors(request.priors, totals, state.design.classes))


def _class_totals(design: Design, weights: str | None, chunk: Chunk) -> Vector:
    totals = np.bincount(design.response(chunk), counts_of(chunk, weights), len(design.classes))
    return totals.astype(np.float64)


def row_weights(request: Request, block: Block) -> Vector:
    """Return the weights of rows of classes, reweighted to any priors."""
    factors = request.row_factors
    return block.weighted(np.ones(len(block)) if factors is None else factors[block.y])


@dataclass(frozen=True)
class Tally:
    """Sums over scored rows: of a number's errors, of its costs, and of classes or ranges."""

    n_rows: int
    errors: tuple[Any, ...] = ()
    costs: tuple[Any, ...] = ()
    classes: ClassScores | None = None
    censored: CensoredScores | None = None

    @staticmethod
    def of(request: Request, chunk: Chunk, block: Block, forecast: Any) -> Tally:
        """`forecast` is a law for each response, or the log probabilities."""
        counts = None if request.state.fit.precisions else block.weight
        if request.state.design.classes:
            how = request.cost_table(chunk), request.threshold, request.row_factors
            return Tally(len(block), classes=ClassScores.of(forecast, block.y, counts, *how))
        if block.bounds is not None:
            (law,) = forecast
            risk = law.eta if request.state.method.has_baseline else -law.eta
            unlogged = request.shift is not None
            block = replace(block, weight=counts)
            scores = CensoredScores.of(
                law, risk, block, request.times, follow_up(chunk), unlogged=unlogged
            )
            return Tally(len(block), censored=scores)
        laws, y, classes = request.in_units(forecast), block.y, None
        costs: tuple[Any, ...] = ()
        if request.shift is not None:
            y = _original(request, chunk)
        if request.unit_loss is not None:
            prices = unit_costs(request.unit_loss, chunk)
            amount, risk = best_amount(laws[0], *prices)
            spent = (realised_cost(each, y[:, 0], *prices) for each in (amount, laws[0].mean))
            costs = tuple(weighted_sum(each, counts) for each in (*spent, risk))
        if request.ranges is not None:
            logs = np.log(np.maximum(request.ranges.probabilities(laws[0]), 1e-300))
            classes = ClassScores.of(
                logs, request.ranges.of_values(y[:, 0]), counts, request.cost_table(chunk)
            )
        return Tally(len(block), score_sums(laws, y, counts, request.level or 0.95), costs, classes)

    def merge(self, other: Tally) -> Tally:
        return Tally(
            self.n_rows + other.n_rows,
            add_each(self.errors, other.errors),
            add_each(self.costs, other.costs),
            self.classes and other.classes and self.classes.merge(other.classes),
            self.censored and other.censored and self.censored.merge(other.censored),
        )

    def report(self, request: Request) -> dict[str, Any]:
        state, scores = request.state, {}
        if self.errors:
            scores = by_response(score_report(*self.errors), state.layout.outcomes)
            scores["level"] = request.level
        if self.censored is not None:
            found = self.censored.report(request.times, events=state.design.censored == "Surv")
            scores = {name: plain(value) for name, value in found.items()}
        if self.classes is not None:
            scores |= self.classes.report(
                state.classes or request.classes,
                request.loss,
                request.level or 0.95,
                ordered=state.ordinal,
            )
        names = ("loss", "loss_at_mean", "risk")
        scores |= {
            name: plain(total / self.errors[0])
            for name, total in zip(names, self.costs, strict=False)
        }
        if request.priors is not None:
            scores["priors"] = dict(zip(state.classes, request.priors.tolist(), strict=True))
        if request.threshold is not None:
            # One that was found for a target is a float that says what it rests on.
            is_float = isinstance(request.threshold, float)
            scores["threshold"] = request.threshold if is_float else float(request.threshold)
        return scores


def _original(request: Request, chunk: Chunk) -> Matrix:
    """From the column itself, so that a value on a cut stays on it."""
    design = request.state.design
    inner = design.formula.responses[0].bare.children[0]
    if request.shift:
        inner = next(part for part in inner.bare.children if part.bare.op != "number")
    return numbers(inner, chunk, design.extents)[:, None]


def tiles(fit: Fit, chunk: Chunk, block: Block) -> Iterator[tuple[Chunk, Block]]:
    if block.incomplete is not None:
        return ((chunk.take(span), block.piece(span)) for span in block.spans(width=2**11))
    spans = (
        block.spans(width=fit.width) if block.y.ndim > 1 else block.spans(2**20, width=fit.width)
    )
    return ((chunk.take(span), block.piece(span)) for span in spans)


def forecast(request: Request, block: Block) -> Any:
    return (
        request.log_proba(block)
        if request.state.design.classes
        else replace(request, shift=None).laws(block)
    )


def _tally(request: Request, chunk: Chunk, block: Block) -> Tally:
    parts: Iterator[tuple[Chunk, Block]]
    if n_classes := len(request.state.design.classes):
        spans = block.spans(2**21, width=n_classes)
        parts = ((chunk.take(span), block.piece(span)) for span in spans)
    else:
        parts = tiles(request.state.fit, chunk, block)
    return reduce(Tally.merge, (Tally.of(request, c, b, forecast(request, b)) for c, b in parts))


def require_one_to_decide(request: Request) -> None:
    if request.state.design.censored and (request.unit_loss or request.ranges):
        raise InputError(
            "What a decision would have cost is unknown for a censored row, so it can't be scored. "
            "To score the chance of lasting, give times."
        )
    if request.times and not request.state.design.censored:
        raise InputError("times scores a censored response. For this one, give cuts.")
    if (request.unit_loss or request.ranges) and len(request.state.design.formula.responses) > 1:
        raise InputError("Scoring a decision needs a model of one response.")


def finished(request: Request, rows: UsableRows, tally: Tally, **more: Any) -> Scores:
    doubled, empty, _ = rows.trials(request.state.design)
    announce(no_trials(empty))
    if rows.weights is None:
        announce(request.assumed_weight())
    counts = {"n_rows": tally.n_rows - doubled, "n_dropped": rows.census().n_dropped}
    if rows.row_design.subject and tally.censored:
        counts["n_subjects"] = tally.censored.n_subjects
    return Scores(counts | tally.report(request) | more)


def evaluate(request: Request, table: Table) -> Scores:
    require_one_to_decide(request)
    rows = labelled_rows(request, table, holes=True, effective=True)
    design = request.state.design
    announce(new_groups(design.new_groups(rows.new_levels(design))))
    request = with_row_factors(request, rows)
    return finished(
        request, rows, fold_labelled(request, rows, partial(_tally, request), Tally.merge)[1]
    )


def require_two_classes(request: Request) -> None:
    if len(request.state.design.classes) != 2:
        raise InputError("A threshold needs a classifier with two classes.")


def ranked_events(block: Block, log_proba: Matrix) -> Ranking:
    return Ranking.of(np.exp(log_proba[:, 1]), block.y == 1, block.weighted(np.ones(len(block))))


def event_ranking(request: Request, table: Table) -> Ranking:
    """Rank the rows by the probability of the event. Their weights stay counts."""
    require_two_classes(request)

    def rank(_: Chunk, block: Block) -> Ranking:
        return ranked_events(block, request.log_proba(block))

    return fold_labelled(
        request, labelled_rows(request, table, holes=True, effective=True), rank, operator.add
    )[1]
