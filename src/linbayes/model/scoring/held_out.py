"""Predicting each row from a fit that never saw it: by leave-one-out, or in folds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector, log_softmax
from linbayes.common.columns import Chunk
from linbayes.common.notices import Notice
from linbayes.core.decision.loss import log_of
from linbayes.core.fits.fit import of_numbers
from linbayes.core.inference.leave_one_out import (
    LeftOut,
    fixed_parameters,
    is_maximised,
    left_out,
    removed_weight,
)
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.formula.responses import trials
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import all_rows, in_own_order
from linbayes.model.fitting.causes import CauseWithoutEvents
from linbayes.model.predicting.request import Request
from linbayes.model.scoring import evaluation
from linbayes.model.scoring.dealing import (
    FOLD,
    PLACE,
    Clusters,
    Deal,
    Deck,
    by_subject,
    counts_of,
    placed,
    with_column,
)
from linbayes.model.scoring.refitting import Keeps, OneClassLeft, refitted
from linbayes.model.state import State
from linbayes.model.subjects.spans import (
    as_at_first_span,
    count_subjects,
    has_spans,
    renumbered,
    subject_numbers,
)
from linbayes.parallel.parts import LocalParts, Parts, merge_all

S = TypeVar("S")
Forecast: TypeAlias = Any
"""The log probabilities of the classes, (rows, classes), or each response's predictive."""
Summarise = Callable[[Request, Chunk, Block, Forecast, Matrix | None], S]
"""A function of rows, their forecast and, if that only summarises it, their exact log densities."""

_MOST_OPTIMISM = 0.004  # in the mean log score
_MOST_REFITS = 300  # rows that a classical model is refitted without, one by one
_BATCHES = 30  # in which more rows than that, or those of a Bayesian model, are left out
DEALT_FOLDS = 10
_MOST_SORTED = 20_000  # up to these rows, their order doesn't change a deal
# Past those rows, fewer folds serve, where fitting on fewer rows lowers the score by under this.
_MOST_PESSIMISM = _MOST_OPTIMISM / 2
_MOST_LEVERAGE, _FEW_ROWS = 0.5, 300
_LARGE_TIE = 0.01  # of the rows


def _only(fold: int, wanted: bool, chunk: Chunk) -> Chunk | None:
    rows = chunk.filter((np.asarray(chunk.columns[FOLD]) == fold) == wanted)
    return rows if len(rows) else None


def _before(fold: int, chunk: Chunk) -> Chunk | None:
    rows = chunk.filter(np.asarray(chunk.columns[FOLD]) < fold)
    return rows if len(rows) else None


@dataclass
class HeldOut(Generic[S]):
    """A running sum over rows, each of which has a forecast that was made without it."""

    request: Request
    rows: UsableRows
    summarise: Summarise[S]
    merge: Callable[[S, S], S]
    by_fit: list[S] = field(default_factory=list)  # a formula's rows count as those of one fit
    n_unpredicted: int = 0
    warnings: list[Notice] = field(default_factory=list)
    in_large_folds: bool = False  # whether `one_by_one` left every row out in one of a few batches
    n_batches: int | None = None  # those that it dealt all the rows to, if it left none out alone

    @property
    def total(self) -> S | None:
        return merge_all(self.merge, self.by_fit)

    def _add(self, parts: Parts[Chunk], work: Callable[[Chunk], tuple[S | None, int]]) -> int:
        """Add the sum that `work` gives for these rows, and return the count that it left out."""
        total, n_left_out = parts.fold(work, partial(_merged_with_counts, self.merge)) or (None, 0)
        if total is not None:
            self.by_fit.append(total)
        return n_left_out

    def _score(self, refit: State, pieces: Parts[Chunk]) -> None:
        self.warnings += (notice for notice in refit.fit.notices if notice.kind == "convergence")
        work = partial(_scored, self.request, refit, self.rows.weights, self.summarise, self.merge)
        self.n_unpredicted += self._add(pieces, work)

    def _pieces(self, rows: UsableRows) -> Parts[Chunk]:
        return rows.pieces(self.request.state.design, self.request.state.method.response_family)

    def in_folds(self, count: int, tagged: Parts[Chunk], *, forward: bool = False) -> None:
        """Predict each fold from a fit to the others, which learns its own levels and knots.

        Going `forward`, each is predicted from those before it, and from any rows of fold -1.
        """
        tagged = as_at_first_span(self.rows, tagged.kept(), FOLD)
        for fold in range(count):
            others = partial(_before, fold) if forward else partial(_only, fold, False)
            left_out = self.rows.within(tagged.map(partial(_only, fold, True)))
            try:
                refit = refitted(self.request.state, self.rows.within(tagged.map(others)))
            except OneClassLeft:
                self.n_unpredicted += self._pieces(left_out).fold(len, operator.add) or 0
            except InputError as error:
                rows = "On the rows before" if forward else "Without"
                raise InputError(
                    f"{rows} fold {fold + 1} of {count}, the fit fails. {error}"
                ) from error
            else:
                self._score(refit, left_out.pieces(refit.design, refit.method.response_family))

    def _refit_and_score(self, others: Parts[Chunk], left_out: Parts[Chunk], keeps: Keeps) -> None:
        """Score some rows by a fit to the others. If that fails, they are only counted."""
        try:
            refit = refitted(self.request.state, self.rows.within(others), keeps)
        except InputError as error:  # such as classes that only these rows kept from separating
            if isinstance(error, CauseWithoutEvents):
                self.warnings.append(Notice("data", str(error)))
            self.n_unpredicted += left_out.fold(len, operator.add) or 0
        else:
            self._score(refit, left_out)

    def in_dealt_folds(self, seed: int = 0) -> None:
        """Split the counts of complete rows into folds that keep the model's levels and knots."""
        design, rows = self.request.state.design, self.rows
        if clusters := Clusters.of(self.request.state, rows):
            return self._in_clusters(clusters, min(DEALT_FOLDS, len(clusters)), seed)
        n_folds = DEALT_FOLDS
        if (rows.parts.fold(len, operator.add) or 0) > _MOST_SORTED:
            n_folds = min(_enough_folds(self.request.state), n_folds)
        else:
            table = all_rows(rows.parts, _MOST_SORTED, "A deal")
            rows = rows.within(LocalParts.of([renumbered(table.take(in_own_order(table)))]))
        pieces = self._pieces(rows).numbered(len, placed).kept()
        deal = Deal.of(pieces, design, rows.row_design, n_folds, seed)
        for fold in range(int(min(n_folds, deal.sizes.max()))):
            others = pieces.map(partial(_without_fold, deal, fold))
            self._refit_and_score(others, pieces.map(partial(_of_fold, deal, fold)), Keeps.DESIGN)

    def one_by_one(self, *, refits: bool = True, clusters: Clusters | None = None) -> None:
        """Leave out each row: by a formula where that is safe, and otherwise by refitting.

        The request's model must be a fit to these rows or, without `refits`, to more.
        """
        state, weights = self.request.state, self.rows.weights
        most = _MOST_REFITS if _is_quick_to_refit(state) else _BATCHES
        if clusters := clusters or Clusters.of(state, self.rows):
            self.n_batches = None if len(clusters) <= most else _BATCHES
            return self._in_clusters(clusters, self.n_batches or len(clusters))
        pieces = self._pieces(self.rows).numbered(len, placed).kept()
        spanned = has_spans(self.rows)  # no formula leaves out several rows together
        if not spanned and (not refits or n_held_fixed(state) <= _MOST_OPTIMISM * state.fit.n):
            work = partial(_by_formula, self.request, weights, self.summarise, self.merge, refits)
            if not self._add(pieces, work):
                return
            unsafe = pieces.fold(partial(_unsafe_places, state, weights), operator.add) or []
        else:
            unsafe = None
        count = count_subjects(self.rows.within(pieces)) if unsafe is None else len(unsafe)
        batches = count if count <= most else _BATCHES
        if unsafe is None and count > _MOST_SORTED:
            batches = _enough_folds(state)
            self.in_large_folds = batches <= DEALT_FOLDS and not (
                weights or state.design.has_trials
            )
        if unsafe is None and batches < count:
            self.n_batches = batches
        deck = Deck(count, batches, 0)
        places = None if unsafe is None else np.array(unsafe)
        if (pieces.fold(len, operator.add) or 0) <= _MOST_SORTED:
            # So few rows are refitted far faster here than by a scheduler, and in any order alike.
            table = _in_batches_by_value(deck, places, all_rows(pieces, _MOST_SORTED, "A deal"))
            tagged: Parts[Chunk] = LocalParts.of(list(table.pieces(state.design.block_rows)))
        else:
            tagged = pieces.map(partial(_in_batches, deck, places))
        self._in_batches(tagged, batches, whole=not state.row_design.copies)

    def _in_clusters(self, clusters: Clusters, count: int, seed: int = 0) -> None:
        pieces = self._pieces(self.rows).numbered(len, placed)
        self._in_batches(
            pieces.map(partial(clusters.in_folds, count, seed)).kept(), count, whole=True
        )

    def _in_batches(self, tagged: Parts[Chunk], count: int, *, whole: bool) -> None:
        """Leave out each batch's rows `whole`, or else one count of each."""
        keeps = Keeps.DESIGN if self.request.state.design.has_trials else Keeps.LEVELS
        for batch in range(count):
            others = tagged.map(partial(_without_batch, whole, self.rows.weights, batch))
            self._refit_and_score(others, tagged.map(partial(_only, batch, True)), keeps)


def _is_quick_to_refit(state: State) -> bool:
    """Say whether it is classical, and has no groups or smooths whose scales take a search."""
    layout = state.layout
    has_scales = bool(layout.groups or layout.smooths)
    return state.fit.classical and not (is_maximised(state.fit) and has_scales)


def _enough_folds(state: State) -> int:
    """Return the fewest folds that score about as leave-one-out would, for a table of many rows.

    With d coefficients, k folds of n rows lower the mean log score by d / (2 n (k - 1)) more. Only
    events count in n, and the rarest class sets it.
    """
    if state.causes:
        return max(map(_enough_folds, state.causes))
    fit, n_slopes = state.fit, state.layout.n_slopes
    n = min(fit.n, fit.statistics(state.layout)[0].get("n_events", math.inf))
    if len(weights := fit.class_weights):
        n = min(n, len(weights) * weights.min())
    if fit.regression is None:  # each class has a mean and a covariance
        size = len(weights) * (n_slopes + 1) * (n_slopes + 2) // 2
    else:
        size = len(fit.regression.predictors()[0].mean)
    enough = (k for k in (5, DEALT_FOLDS) if size <= 2 * n * (k - 1) * _MOST_PESSIMISM)
    return next(enough, _BATCHES)


def _merged_with_counts(
    merge: Callable[[S, S], S], left: tuple[S | None, int], right: tuple[S | None, int]
) -> tuple[S | None, int]:
    return merge_all(merge, [left[0], right[0]]), left[1] + right[1]


def has_unsafe_rows(state: State, rows: UsableRows) -> bool:
    """Say whether a formula would misjudge some of the rows that a model was fitted on."""
    if has_spans(rows):
        return True
    if math.isinf(fixed_parameters(state.fit)) or not _minds_leverage(state):
        return False
    pieces = rows.pieces(state.design, state.method.response_family).numbered(len, placed)
    return bool(pieces.fold(partial(_unsafe_places, state, rows.weights), operator.add))


def n_held_fixed(state: State) -> float:
    """Count the estimates that a formula for leaving a row out would hold fixed."""
    if state.row_design.sampled:  # the formulas leave out one count, and not a whole weight
        return math.inf
    options, stats = state.options, state.fit.statistics(state.layout)[0]
    chosen = isinstance(options.get("alpha"), str) or isinstance(options.get("C"), str)
    learns_penalty = chosen or "slope_sd" in stats or "prior_widening" in stats
    return fixed_parameters(state.fit) + (1 if learns_penalty else 0)


def tally_of(
    request: Request, chunk: Chunk, block: Block, forecast: Forecast, logs: Matrix | None
) -> evaluation.Tally:
    """Score some rows, by their exact log densities where those are given."""
    if logs is not None and not request.state.design.classes:
        forecast = list(map(_KnownDensity, forecast, logs.T))
    return evaluation.Tally.of(request, chunk, block, forecast)


def effective_tally(rows: UsableRows) -> Summarise[evaluation.Tally]:
    """Return a `tally_of` whose sampling weights add up to the number that intervals rest on."""
    share = rows.effective_share()

    def tally(
        request: Request, chunk: Chunk, block: Block, forecast: Forecast, logs: Matrix | None
    ) -> evaluation.Tally:
        counted = replace(block, weight=share * block.weighted(np.ones(len(block))))
        return tally_of(request, chunk, counted, forecast, logs)

    return tally_of if share == 1 else tally


@dataclass(frozen=True)
class _KnownDensity:
    """A predictive distribution with a better log density at the rows' own responses."""

    predictive: Predictive
    logs: Vector

    def log_density(self, y: Vector) -> Vector:
        return self.logs

    def __getattr__(self, name: str) -> object:
        return getattr(self.predictive, name)


def dealt_tallies(request: Request, rows: UsableRows, seed: int = 0) -> list[evaluation.Tally]:
    held_out = HeldOut(request, rows, effective_tally(rows), evaluation.Tally.merge)
    held_out.in_dealt_folds(seed)
    return held_out.by_fit


def _in_batches(deck: Deck, unsafe: Indices | None, chunk: Chunk) -> Chunk:
    """Deal the subjects, the `unsafe` rows or else all the rows into batches, by their places."""
    if subject_numbers(chunk) is not None:
        return by_subject(deck, chunk)
    places = np.asarray(chunk.columns[PLACE])
    if unsafe is None:
        return with_column(chunk, FOLD, deck.folds_at(places))
    batches = deck.folds_at(np.searchsorted(unsafe, places))
    return with_column(chunk, FOLD, np.where(np.isin(places, unsafe), batches, -1))


def _in_batches_by_value(deck: Deck, unsafe: Indices | None, table: Chunk) -> Chunk:
    """Deal all the rows in an order that their values decide."""
    order = in_own_order(table)
    if subject_numbers(table) is not None:
        dealt = by_subject(deck, renumbered(table.take(order)))
        return with_column(table, FOLD, np.asarray(dealt.columns[FOLD])[order.argsort()])
    if unsafe is not None:
        order = order[np.isin(np.asarray(table.columns[PLACE])[order], unsafe)]
    batches = np.full(len(table), -1)
    batches[order] = deck.folds_at(np.arange(len(order)))
    return with_column(table, FOLD, batches)


def _without_batch(whole: bool, weights: str | None, batch: int, chunk: Chunk) -> Chunk | None:
    """Take one count, or the `whole` weight, from each row of the batch."""
    counts = counts_of(chunk, weights)
    removed = np.where(chunk.columns[FOLD] == batch, np.ravel(removed_weight(counts, whole)), 0.0)
    return _reweighted(chunk, weights, counts - removed)


def _without_fold(deal: Deal, fold: int, chunk: Chunk) -> Chunk | None:
    return _reweighted(
        chunk, deal.weights, counts_of(chunk, deal.weights) - deal.weight_in_fold(fold, chunk)
    )


def _of_fold(deal: Deal, fold: int, chunk: Chunk) -> Chunk | None:
    weight = deal.weight_in_fold(fold, chunk)
    return with_column(chunk, trials.COUNT, weight).filter(weight > 0) if weight.any() else None


def _reweighted(chunk: Chunk, weights: str | None, remaining: Vector) -> Chunk | None:
    """Return the rows that have some weight remaining, with that as their weight."""
    column = trials.COUNT if trials.COUNT in chunk.columns else weights
    rows = chunk if column is None else with_column(chunk, column, remaining)
    return rows.filter(remaining > 0) if remaining.any() else None


def _tiles(state: State, weights: str | None, chunk: Chunk) -> Iterator[tuple[Chunk, Block]]:
    return evaluation.tiles(state.fit, chunk, state.encode(chunk, weights, labelled=True))


def _by_formula(
    request: Request,
    weights: str | None,
    summarise: Summarise[S],
    merge: Callable[[S, S], S],
    refits: bool,
    chunk: Chunk,
) -> tuple[S | None, int]:
    """Sum over the rows that a formula can safely leave out, and count those that need refits."""
    state = request.state
    sums, n_unsafe = [], 0
    for rows, block in _tiles(state, weights, chunk):
        deleted = left_out(state.fit, block)
        if refits:
            safe = ~_unsafe(state, deleted)
            n_unsafe += int((~safe).sum())
        else:
            safe = np.isfinite(deleted.log_density.sum(axis=1))
        if not safe.any():
            continue
        if not safe.all():
            rows, block = rows.filter(safe), block.take(np.flatnonzero(safe)).piece(slice(None))
            deleted = left_out(state.fit, block)
        forecast = deleted.forecast
        if state.design.classes:
            forecast = forecast if refits else _with_ties_kept(state, block, forecast)
            forecast = _under_priors(request, block, forecast)
        sums.append(summarise(request, rows, block, forecast, deleted.log_density))
    return merge_all(merge, sums), n_unsafe


def _minds_leverage(state: State) -> bool:
    """Say whether a row of high leverage must be refitted, even where a formula is exact.

    The formula holds the knots, the scalings and the prior's shape, which such a row helped to set.
    They matter little where a table is so wide, or its groups so small, that all rows are such.
    """
    layout, design = state.layout, state.design
    # Without a prior or a penalty, powers span the same curves however they are scaled.
    has_basis = any(term.basis and not term.degree for term in design.factors.values())
    has_basis |= bool(layout.smooths)
    has_basis |= not state.fit.classical and any(owner.basis for owner in layout.owners)
    narrow = state.bayesian and not layout.groups and 4 * layout.n_slopes < state.fit.n
    return narrow or (has_basis and (not layout.groups or state.fit.n <= _FEW_ROWS))


def _unsafe(state: State, deleted: LeftOut) -> Mask:
    if _minds_leverage(state):
        return deleted.unsafe | (deleted.leverage > _MOST_LEVERAGE)
    return deleted.unsafe


def _with_ties_kept(state: State, block: Block, log_proba: Matrix) -> Matrix:
    """Give rows that tie with many others their fitted probabilities, so that they still tie."""
    fitted = Request(state).log_proba(block)
    _, places, sizes = np.unique(fitted[:, 0].round(12), return_inverse=True, return_counts=True)
    in_large_tie = sizes[places] >= max(_LARGE_TIE * len(block), 50)
    return np.where(in_large_tie[:, None], fitted, log_proba)


def _under_priors(request: Request, block: Block, log_proba: Matrix) -> Matrix:
    """Reweight left-out probabilities from the class frequencies that each row's refit has."""
    if request.priors is None:
        return log_proba
    removed = np.eye(len(request.priors))[block.y] * removed_weight(block.weight, False)
    return log_softmax(
        log_proba + log_of(request.priors / np.maximum(request.class_weights - removed, 0.1))
    )


def _unsafe_places(state: State, weights: str | None, chunk: Chunk) -> list[int]:
    tiles = _tiles(state, weights, chunk)
    unsafe = (rows.filter(_unsafe(state, left_out(state.fit, block))) for rows, block in tiles)
    return [place for rows in unsafe for place in np.asarray(rows.columns[PLACE]).tolist()]


def _scored(
    whole: Request,
    state: State,
    weights: str | None,
    summarise: Summarise[S],
    merge: Callable[[S, S], S],
    chunk: Chunk,
) -> tuple[S | None, int]:
    """Score rows by a refit. Those of a level or a class that it never saw are only counted."""
    known = chunk.filter(state.design.knows(state.standing_in(chunk)))
    if len(known) and state.design.classes:
        sums, n_scored = _scored_classes(whole, state, weights, summarise, known)
        return merge_all(merge, sums), len(chunk) - n_scored
    if len(known) and any(notice.kind == "rank" for notice in state.fit.notices):
        one = state.causes[0] if state.causes else state  # all causes have the same columns
        predictive: Any = of_numbers(one.fit).predictives(one.encode(known))[0]
        ends = predictive.eta if state.method.has_baseline else predictive.mean_interval(0.5)[0]
        known = known.filter(np.isfinite(ends) | bool(state.fit.no_intervals))
    if not len(known):
        return None, len(chunk)
    request = replace(whole, state=state)
    sums = [
        summarise(request, rows, block, evaluation.forecast(request, block), None)
        for rows, block in _tiles(state, weights, known)
    ]
    return merge_all(merge, sums), len(chunk) - len(known)


def _scored_classes(
    whole: Request, state: State, weights: str | None, summarise: Summarise[S], chunk: Chunk
) -> tuple[list[S], int]:
    """Score rows by a refit that may lack some classes, which then have a probability of 0."""
    classes, request = whole.state.design.classes, replace(whole, state=state)
    places = np.array([classes.index(label) for label in state.design.classes])
    # Ordered classes give even an unseen one a little probability.
    seen = places if state.ordinal else places[state.fit.class_weights > 0]
    if whole.priors is not None:
        priors = whole.priors[places] * np.isin(places, seen)
        request = replace(request, priors=priors / priors.sum())
    chunk = chunk.filter(np.isin(whole.state.design.response(chunk), seen))
    sums = []
    for rows, block in _tiles(state, weights, chunk) if len(chunk) else ():
        log_proba = np.full((len(rows), len(classes)), -np.inf)
        log_proba[:, places] = request.log_proba(block)
        sums.append(summarise(whole, rows, replace(block, y=places[block.y]), log_proba, None))
    return sums, len(chunk)
