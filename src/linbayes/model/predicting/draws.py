"""`sample` for rows: posterior draws of their means, and posterior predictive responses."""

from __future__ import annotations

from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Vector, runs
from linbayes.common.columns import Chunk
from linbayes.common.notices import announce
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.inference.simulation import Simulation
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.io.tables import Table
from linbayes.model.data.subsample import all_rows, in_own_order
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.request import Request
from linbayes.model.responses.registry import response_of
from linbayes.model.state import State

_MOST_CELLS = 10**8  # draws times rows, which is the length of the answer
_PIECE_CELLS, _PIECE_ROWS = 2**20, 4096  # that are simulated at once


def trials_of(state: State, rows: Chunk) -> Vector | None:
    """Return each row's number of trials, if the response counts successes."""
    return response_of(state).trials(rows)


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
    design, new_levels = state.design.foreseeing(state.design.new_levels(rows))
    levels = [
        np.arange(group.grouping.n_levels)
        if every_group and not group.is_series
        else group.levels.codes(rows)[0]
        for group in design.groups
    ]
    return design, Simulation.of(predictor.expecting(new_levels, levels, n), n, rng)


def simulated(
    state: State, design: Design, simulation: Simulation, rows: Chunk, rng: np.random.Generator
) -> Array:
    """Return draws of complete rows' typical values and of their responses: (2, rows, draws).

    The rows take their random numbers in an order that their values decide.
    """
    response, n = response_of(state), simulation.offsets.shape[1]
    draws = np.empty((2, len(rows), n))
    for places in runs(in_own_order(rows), min(_PIECE_CELLS // n, _PIECE_ROWS)):
        piece = rows.take(places)
        block = state.with_precisions(design.encode(piece), piece)
        draws[0, places], draws[1, places] = response.simulated(simulation, piece, block, rng)
    return draws


def _of_complete_rows(state: State, rows: Chunk, n: int, entropy: int, *, responses: bool) -> Array:
    """Return draws of the means, and of any responses: (1 or 2, rows, draws)."""
    rng = np.random.default_rng(entropy)
    if responses:
        design, simulation = simulation_for(state, rows, n, rng)
        return simulated(state, design, simulation, rows, np.random.default_rng([entropy, 1]))
    means = state.fit.curves(state.design.encode(rows), 0, n, rng)
    if not means.shape[1] or len(state.design.formula.responses) > 1:
        raise InputError("Draws for rows need a Bayesian model of one response or two classes.")
    return means[None]


def _of_rows(state: State, rows: Chunk, n: int, entropy: int, *, responses: bool) -> Array:
    """Return the same for rows that may be incomplete. Each draw takes one imputation of those."""
    if not (state.imputation and state.imputation.incomplete(rows).any()):
        return _of_complete_rows(state, rows, n, entropy, responses=responses)
    versions, shares = state.imputation.fillings(state.design, rows)
    chosen = shares.drawn(np.random.default_rng([entropy, 2]), n)
    by_version = _of_complete_rows(state, versions, n, entropy, responses=responses)
    return np.take_along_axis(by_version, chosen[None], axis=1)


def _columns_of_noise(request: Request, table: Table) -> list[str]:
    """List the columns of trials or of precisions, which a response needs and a mean doesn't."""
    if request.state.precisions and (weights := request.weights_in(table)):
        return [weights]
    announce(request.assumed_weight())
    return request.response.trial_columns


def drawn_rows(state: State, table: Table, n: int, seed: int | None, *, responses: bool) -> Columns:
    """Return one row for each draw of each row. The rows' order and source change no draw."""
    design, request = state.design, Request(state)
    entropy = cast(int, np.random.SeedSequence(seed).entropy)
    kinds = request.present(design.predictors, table)
    if responses:
        kinds |= {name: design.kinds[name] for name in _columns_of_noise(request, table)}
    purpose = f"With {n:,} draws, sample"
    every_row = all_rows(table.chunks(kinds), _MOST_CELLS // n, purpose, may_be_empty=True)
    every_row = request.with_empty_groups_named(every_row)
    usable = design.nullable.complete(every_row, every_row.columns.keys() - set(state.fillable))
    places = in_own_order(every_row)
    places = places[usable[places]]
    rows = every_row.take(places)
    draws = np.full((2 if responses else 1, len(every_row), n), np.nan)
    draws[:, places] = _of_rows(state, rows, n, entropy, responses=responses)
    announce(Outside.of(state, state.standing_in(rows)).notices(state))
    draw_numbers, row_numbers = np.indices((n, len(every_row))).reshape(2, -1)
    columns: Columns = {"draw": draw_numbers, "row": row_numbers}
    if typical := request.response.typical_name:
        columns[typical] = draws[0].T.ravel()
    if responses:
        columns["response"] = request.response.typed(draws[1].T.ravel())
    return columns
