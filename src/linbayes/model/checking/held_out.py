"""Predicting each row from a fit that never saw it: by leave-one-out, or in folds."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.common.labels import find_label, sorted_labels
from linbayes.core.common.notices import Notice
from linbayes.core.fits.fit import Fit, of_numbers
from linbayes.core.inference.leave_one_out import (
    fixed_parameters,
    is_maximised,
    left_out,
    removed_weight,
)
from linbayes.core.linalg.arrays import Indices, Matrix
from linbayes.core.methods.method import Method
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block, Source, add_each, weighted_block
from linbayes.engine.parts import Parts, merge_all
from linbayes.errors import InputError, quoted
from linbayes.formula.evaluate import is_boolean
from linbayes.formula.survey import survey
from linbayes.model.checking import scoring
from linbayes.model.fitting.events import with_baseline
from linbayes.model.fitting.imputing import FOR_A_FOLD, Imputer
from linbayes.model.fitting.series import with_timelines
from linbayes.model.predicting.request import Request
from linbayes.model.rows import UsableRows
from linbayes.model.state import State

S = TypeVar("S")
Summarise = Callable[[Request, Chunk, Block, Any, Matrix | None], S]
"""Takes rows, their forecast and, where that is only a summary of it, their own log densities."""

# No column of a table can have these names, as names are stripped.
PLACE, FOLD = " place", " fold"
_MOST_OPTIMISM = 0.004  # in the mean log score
_MOST_REFITS, _BATCHES = 300, 30  # rows refitted one by one; else, or if Bayesian, in batches


def with_column(chunk: Chunk, name: str, values: Any) -> Chunk:
    return replace(chunk, columns={**chunk.columns, name: values})


def _placed(chunk: Chunk, before: int) -> Chunk:
    return with_column(chunk, PLACE, before + np.arange(len(chunk)))


def _only(fold: int, wanted: bool, chunk: Chunk) -> Chunk | None:
    rows = chunk.filter((np.asarray(chunk.columns[FOLD]) == fold) == wanted)
    return rows if len(rows) else None


def _before(fold: int, chunk: Chunk) -> Chunk | None:
    rows = chunk.filter(np.asarray(chunk.columns[FOLD]) < fold)
    return rows if len(rows) else None


def _plain_method(state: State) -> Method[Any]:
    return replace(state.method, errors="classical", cluster=None)


def refitted(state: State, rows: UsableRows) -> State:
    """The same model, with all that it learned from rows learned again from these."""
    design, method = state.design, _plain_method(state)
    imputer = None
    if state.imputation is not None:
        imputer = Imputer.of(design, rows, counts=not (state.precisions or design.proportion))
        rows = imputer.rows
    wanted = design.wanted()
    nodes, response = wanted.labelled, []
    if design.classes and not (design.has_trials or state.ordinal):
        response = [design.formula.responses[0]]
    counts = design.row_counts(None if state.precisions else rows.weights)
    wanted = replace(wanted, labelled=nodes + response)
    found, extents = survey(rows.parts, design.kinds, counts, wanted)
    if found is None:
        raise rows.none_left()
    for node in response:
        if absent := [
            label for label in design.classes if find_label(label, list(found.levels[node])) is None
        ]:
            raise InputError(f"No row to fit on has the class {quoted(absent[0])}.")
    levels = {}
    for node in nodes:
        order = dict.fromkeys([*design.levels[node.text], *sorted_labels(found.levels[node])])
        fixed = is_boolean(node, design.kinds)
        levels[node.text] = tuple(x for x in order if fixed or x in found.levels[node])
    design = with_timelines(replace(design, levels=levels, extents=extents, timelines={}), rows)
    design = with_baseline(design, method, rows)

    def fit_to(own: UsableRows) -> tuple[Fit, None]:
        return method.run(own.source(design, method.response_family)), None

    if imputer is None:
        return replace(state, design=design, method=method, fit=fit_to(rows)[0])
    fit, imputation, _ = imputer.fitted(design, method, fit_to, FOR_A_FOLD)
    return replace(state, design=design, method=method, fit=fit, imputation=imputation)


def are_training_rows(state: State, rows: UsableRows) -> bool:
    if state.average is None or rows.new_levels(state.design):
        return False
    source, average = rows.averaged_source(
        state.design, state.method.response_family, state.precisions
    )
    source.fold(len, operator.add)
    return state.average.matches(cast(Average, average()))


@dataclass
class HeldOut(Generic[S]):
    """Sums something over the rows, each with a forecast that was made without it."""

    request: Request
    rows: UsableRows
    summarise: Summarise[S]
    merge: Callable[[S, S], S]
    total: S | None = None
    n_unpredicted: int = 0
    warnings: list[Notice] = field(default_factory=list)

    def _add(self, parts: Parts[Chunk], work: Callable[[Chunk], tuple[S | None, int]]) -> int:
        merge = self.merge
        found = parts.fold(work, lambda a, b: (merge_all(merge, [a[0], b[0]]), a[1] + b[1]))
        self.total = merge_all(merge, [self.total, found[0] if found else None])
        return found[1] if found else 0

    def _score(self, state: State, pieces: Parts[Chunk]) -> None:
        self.warnings += (notice for notice in state.fit.notices if notice.kind == "convergence")
        request = replace(self.request, state=state)
        work = partial(_scored, request, self.rows.weights, self.summarise, self.merge)
        self.n_unpredicted += self._add(pieces, work)

    def in_folds(self, count: int, tagged: Parts[Chunk], *, forward: bool = False) -> None:
        """Going `forward`, each is predicted from those before it, and from any rows of fold -1."""
        state, tagged = self.request.state, tagged.kept()
        for fold in range(count):
            others = partial(_before, fold) if forward else partial(_only, fold, False)
            kept, held = (
                self.rows.within(tagged.map(own)) for own in (others, partial(_only, fold, True))
            )
            try:
                own = refitted(state, kept)
            except InputError as error:
                rows = "On the rows before" if forward else "Without"
                raise InputError(
                    f"{rows} fold {fold + 1} of {count}, the fit fails. {error}"
                ) from error
            self._score(own, held.pieces(own.design, own.method.response_family))

    def one_by_one(self, *, refits: bool = True) -> None:
        """The request's model must be a fit to these rows or, without `refits`, to more."""
        state, weights = self.request.state, self.rows.weights
        pieces = self.rows.pieces(state.design, state.method.response_family).numbered(len, _placed)
        pieces = pieces.kept()
        if not refits or fixed_parameters(state.fit) <= _MOST_OPTIMISM * state.fit.n:
            work = partial(_by_formula, self.request, weights, self.summarise, self.merge, refits)
            if not self._add(pieces, work):
                return
            unsafe = pieces.fold(partial(_unsafe_places, state, weights), operator.add) or []
        else:
            unsafe = None
        count = (pieces.fold(len, operator.add) or 0) if unsafe is None else len(unsafe)
        cheap = state.fit.classical and not is_maximised(state.fit)
        batches = count if count <= (_MOST_REFITS if cheap else _BATCHES) else _BATCHES
        tagged = pieces.map(
            partial(_in_batches, batches, None if unsafe is None else np.array(unsafe))
        )
        for batch in range(batches):
            blocks = tagged.map(partial(_without_one, state, weights, batch))
            held = tagged.map(partial(_only, batch, True))
            try:
                fit = state.method.run(Source(blocks, state.design.layout, state.design.sparse))
            except InputError:  # such as classes that only these rows kept from being separated
                self.n_unpredicted += held.fold(len, operator.add) or 0
                continue
            self._score(replace(state, fit=fit), held)


def _in_batches(count: int, unsafe: Indices | None, chunk: Chunk) -> Chunk:
    places = np.asarray(chunk.columns[PLACE])
    if unsafe is None:
        return with_column(chunk, FOLD, places % count)
    return with_column(
        chunk, FOLD, np.where(np.isin(places, unsafe), np.searchsorted(unsafe, places) % count, -1)
    )


def _without_one(state: State, weights: str | None, batch: int, chunk: Chunk) -> Block | None:
    block, held = state.design.encode(chunk, weights, labelled=True), chunk.columns[FOLD] == batch
    if block.weight is None:
        block = block.take(np.flatnonzero(~held))
    else:
        removed = np.ravel(removed_weight(block.weight, state.precisions))
        block = replace(block, weight=block.weight - held * removed)
    kept = weighted_block(block)
    return kept and replace(kept.piece(slice(None)), x_low=kept.x_low)


def _tiles(state: State, weights: str | None, chunk: Chunk) -> Iterator[tuple[Chunk, Block]]:
    return scoring.tiles(state.fit, chunk, state.encode(chunk, weights, labelled=True))


def _by_formula(
    request: Request,
    weights: str | None,
    summarise: Summarise[S],
    merge: Any,
    refits: bool,
    chunk: Chunk,
) -> tuple[S | None, int]:
    """The sum over the rows for which it is safe, and the count of the others."""
    sums, n_unsafe, fit = [], 0, request.state.fit
    for rows, block in _tiles(request.state, weights, chunk):
        found = left_out(fit, block)
        safe = ~found.unsafe if refits else np.isfinite(found.log_density.sum(axis=1))
        if refits:
            n_unsafe += int((~safe).sum())
        if safe.any() and not safe.all():
            rows, block = rows.filter(safe), block.take(np.flatnonzero(safe)).piece(slice(None))
            found = left_out(fit, block)
        if safe.any():
            sums.append(summarise(request, rows, block, found.forecast, found.log_density))
    return merge_all(merge, sums), n_unsafe


def _unsafe_places(state: State, weights: str | None, chunk: Chunk) -> list[int]:
    tiles = _tiles(state, weights, chunk)
    found = (rows.filter(left_out(state.fit, block).unsafe) for rows, block in tiles)
    return [place for rows in found for place in np.asarray(rows.columns[PLACE]).tolist()]


def _scored(
    request: Request, weights: str | None, summarise: Summarise[S], merge: Any, chunk: Chunk
) -> tuple[S | None, int]:
    """Rows of a level that the fit never saw are counted, and left out."""
    state = request.state
    known = chunk.filter(state.design.knows(state.standing_in(chunk)))
    if len(known) and not state.design.classes and any(n.kind == "rank" for n in state.fit.notices):
        law: Any = of_numbers(state.fit).laws(state.encode(known))[0]
        ends = law.eta if state.method.has_baseline else law.mean_interval(0.5)[0]
        known = known.filter(np.isfinite(ends) | bool(state.fit.no_intervals))
    tiles = _tiles(state, weights, known) if len(known) else ()
    sums = (summarise(request, c, b, scoring.forecast(request, b), None) for c, b in tiles)
    return merge_all(merge, sums), len(chunk) - len(known)


def _by_row(
    request: Request, chunk: Chunk, block: Block, forecast: Any, logs: Matrix | None
) -> tuple[list[Matrix], list[scoring.Tally]]:
    squares, tallies = np.full(len(block), np.nan), []
    if request.state.design.classes:
        logs = forecast[np.arange(len(block)), block.y, None]
    elif block.bounds is not None:
        tallies = [scoring.Tally.of(request, chunk, block, forecast)]
        logs = forecast[0].log_density(block.bounds)[:, None] if logs is None else logs
    else:
        pairs = list(zip(forecast, block.y.T, strict=True))
        logs = np.column_stack([law.log_density(y) for law, y in pairs]) if logs is None else logs
        squares = np.sum([(y - law.mean) ** 2 for law, y in pairs], axis=0)
    counts = (
        np.ones(len(block)) if block.weight is None or request.state.precisions else block.weight
    )
    return [np.array([chunk.columns[PLACE], counts, logs.sum(axis=1), squares])], tallies


def scores_by_row(request: Request, rows: UsableRows) -> tuple[Matrix | None, dict[str, Any]]:
    """By leave-one-out: counts, log scores and squared errors. None if any lacks one.

    Also the scores of a censored response.
    """
    state = request.state
    if state.fit.no_intervals and not state.design.classes:
        return None, {}
    if math.isinf(fixed_parameters(state.fit)) and state.fit.n_rows > 20_000:
        return None, {}  # it would take many times the fit itself
    request = replace(request, state=refitted(state, rows)) if state.method.sandwiched else request
    held: HeldOut[Any] = HeldOut(request, rows, _by_row, add_each)
    held.one_by_one()
    if held.total is None or held.n_unpredicted:
        return None, {}
    found, tally = np.hstack(held.total[0]), merge_all(scoring.Tally.merge, held.total[1])
    return found[1:, found[0].argsort()], tally.report(request) if tally else {}
