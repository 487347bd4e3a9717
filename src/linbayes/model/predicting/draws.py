"""`sample` for rows: draws of their means, and of their responses."""

from __future__ import annotations

from typing import cast

import numpy as np
import polars as pl

from linbayes.core.common.columns import Chunk
from linbayes.core.common.notices import announce
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.inference.simulation import Simulation
from linbayes.core.linalg.arrays import Array, Vector, runs
from linbayes.errors import InputError
from linbayes.formula import evaluate, trials
from linbayes.formula.design import Design
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.prediction import gathered
from linbayes.model.predicting.request import Request
from linbayes.model.sampling import all_rows, in_own_order
from linbayes.model.state import State
from linbayes.sources.tables import Table

_MOST_CELLS = 10**8  # draws times rows, which is the length of the answer
_PIECE_CELLS, _PIECE_ROWS = 2**20, 4096  # that are simulated at once


def trials_of(state: State, rows: Chunk) -> Vector | None:
    """Where the response counts successes."""
    design = state.design
    if design.proportion:
        return np.asarray(rows.columns[cast(str, state.weights)])
    if not design.has_trials:
        return None
    return evaluate.numbers(trials.number_of(design.formula.responses[0]), rows, {})


def simulation_for(
    state: State, rows: Chunk, n: int, rng: np.random.Generator, *, every_group: bool = False
) -> tuple[Design, Simulation]:
    """Draw what these rows depend on. The design numbers their new levels as the draws do."""
    predictor, *others = linear(state.fit).predictors()
    if state.fit.no_intervals or others:
        reason = state.fit.no_intervals or ""
        raise InputError(
            f"Simulating needs a model of one response, with intervals. {reason}".strip()
        )
    design, room = state.design.foreseeing(state.design.new_levels(rows))
    levels = [
        np.arange(group.grouping.n_levels)
        if every_group and not group.is_path
        else group.levels.codes(rows)[0]
        for group in design.groups
    ]
    return design, Simulation.of(predictor.expecting(room, levels, n), n, rng)


def simulated(
    state: State, design: Design, simulation: Simulation, rows: Chunk, rng: np.random.Generator
) -> Array:
    """Return what `Simulation.responses` gives, for complete rows. A share stays a share.

    The rows take their random numbers in an order that their values decide.
    """
    n = simulation.offsets.shape[1]
    typical, drawn = both = np.empty((2, len(rows), n))
    for at in runs(in_own_order(rows), min(_PIECE_CELLS // n, _PIECE_ROWS)):
        piece = rows.take(at)
        block = state.with_precisions(design.encode(piece), piece)
        counts = trials_of(state, piece)
        typical[at], drawn[at] = simulation.responses(state.fit, block, rng, counts)
        if design.proportion and counts is not None:
            drawn[at] /= np.maximum(np.rint(counts), 1.0)[:, None]
    return both


def _drawn(state: State, rows: Chunk, n: int, entropy: int, *, responses: bool) -> Array:
    """Return the means, and any responses, of complete rows: shape (1 or 2, rows, draws)."""
    rng = np.random.default_rng(entropy)
    if responses:
        design, simulation = simulation_for(state, rows, n, rng)
        return simulated(state, design, simulation, rows, np.random.default_rng([entropy, 1]))
    means = state.fit.curves(state.design.encode(rows), 0, n, rng)
    if not means.shape[1] or len(state.design.formula.responses) > 1:
        raise InputError("Draws for rows need a Bayesian model of one response or two classes.")
    return means[None]


def _further_columns(request: Request, table: Table) -> list[str]:
    """That a response's law depends on."""
    state, response = request.state, request.state.design.formula.responses[0]
    if state.design.has_trials:
        return (
            [cast(str, state.weights)]
            if state.design.proportion
            else trials.number_of(response).columns()
        )
    if state.precisions and (weights := request.weights_in(table)):
        return [weights]
    announce(request.assumed_weight())
    return []


def drawn_rows(state: State, table: Table, n: int, seed: int | None, *, responses: bool) -> Columns:
    """Return one row for each draw of each row. The rows' order and source change no draw."""
    design, request = state.design, Request(state)
    entropy = cast(int, np.random.SeedSequence(seed).entropy)
    kinds = request.present(design.predictors, table)
    if responses:
        kinds |= {name: design.kinds[name] for name in _further_columns(request, table)}
    purpose = f"With {n:,} draws, sample"
    every = all_rows(table.chunks(kinds), _MOST_CELLS // n, purpose, may_be_empty=True)
    places = in_own_order(every)
    needed = every.columns.keys() - set(state.fillable)
    places = places[design.nullable.complete(every, needed)[places]]
    rows, whole = every.take(places), np.full((1 + responses, len(every), n), np.nan)
    if state.imputation and state.imputation.incomplete(rows).any():
        filled, shares = state.imputation.fillings(design, rows)
        chosen = shares.drawn(np.random.default_rng([entropy, 2]), n)
        versions = _drawn(state, filled, n, entropy, responses=responses)
        whole[:, places] = np.take_along_axis(versions, chosen[None], axis=1)
    else:
        whole[:, places] = _drawn(state, rows, n, entropy, responses=responses)
    announce(Outside.of(state, state.standing_in(rows)).notices(state))
    typical, *drawn = whole.swapaxes(1, 2)
    found: Columns = dict(
        zip(("draw", "row"), np.indices(typical.shape).reshape(2, -1), strict=True)
    )
    if len(design.classes) <= 2:
        found["median" if state.method.has_baseline else "mean"] = typical.ravel()
    if responses:
        found["response"] = _typed(state, drawn[0].ravel())
    return found


def _typed(state: State, values: Vector) -> pl.Series:
    if state.design.classes and not state.design.has_trials:
        return gathered(state.classes, values)
    return pl.Series(values, nan_to_null=True)
