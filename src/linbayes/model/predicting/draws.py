"""`sample` for rows: draws of their means, and of their responses."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import cast

import numpy as np
import polars as pl

from linbayes.core.common.columns import Chunk
from linbayes.core.common.notices import announce
from linbayes.core.fits.fit import Columns, linear
from linbayes.core.inference.simulation import Simulation
from linbayes.core.linalg.arrays import Array, Mask, Matrix, Vector
from linbayes.errors import InputError
from linbayes.formula import evaluate, trials
from linbayes.formula.design import Design
from linbayes.model.predicting.outside import Outside
from linbayes.model.predicting.prediction import gathered
from linbayes.model.predicting.request import Request
from linbayes.model.rows import merge_levels
from linbayes.model.state import State
from linbayes.sources.tables import Table

Drawer = Callable[[Chunk], Array]


def trials_of(state: State, rows: Chunk) -> Vector | None:
    """Where the response counts successes."""
    design = state.design
    if design.proportion:
        return np.asarray(rows.columns[cast(str, state.weights)])
    if not design.has_trials:
        return None
    return evaluate.numbers(trials.number_of(design.formula.responses[0]), rows, {})


def simulation_for(
    state: State, new: dict[str, frozenset[str]], n: int, rng: np.random.Generator
) -> tuple[Design, Simulation]:
    """With a design that numbers these new levels as the draws do."""
    predictor, *others = linear(state.fit).predictors()
    if state.fit.no_intervals or others:
        reason = state.fit.no_intervals or ""
        raise InputError(
            f"Simulating needs a model of one response, with intervals. {reason}".strip()
        )
    design, room = state.design.foreseeing(new)
    return design, Simulation.of(predictor.expecting(room), n, rng)


def simulated(
    state: State, design: Design, simulation: Simulation, rows: Chunk, rng: np.random.Generator
) -> tuple[Matrix, Matrix]:
    """What `Simulation.responses` gives, for complete rows. A share of trials stays a share."""
    block = state.with_precisions(design.encode(rows), rows)
    counts = trials_of(state, rows)
    typical, drawn = simulation.responses(state.fit, block, rng, counts)
    if design.proportion and counts is not None:
        drawn /= np.maximum(np.rint(counts), 1.0)[:, None]
    return typical, drawn


def _of_means(state: State, design: Design, n: int, entropy: int) -> Drawer:
    def draw(rows: Chunk) -> Array:
        found = state.fit.curves(design.encode(rows), 0, n, np.random.default_rng(entropy))
        if not found.shape[1] or len(design.formula.responses) > 1:
            raise InputError("Draws for rows need a Bayesian model of one response or two classes.")
        return found[None]

    return draw


def _of_responses(state: State, new: dict[str, frozenset[str]], n: int, entropy: int) -> Drawer:
    design, simulation = simulation_for(state, new, n, np.random.default_rng(entropy))

    def draw(rows: Chunk) -> Array:
        rng = np.random.default_rng(
            [entropy, 1, *rows.numbers[:1], *rows.where.encode(errors="replace")]
        )
        return np.array(simulated(state, design, simulation, rows, rng))

    return draw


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
    """One row for each draw of each row. Every block gets the same draws of the coefficients."""
    design, request = state.design, Request(state)
    entropy, kinds = (
        cast(int, np.random.SeedSequence(seed).entropy),
        request.present(design.predictors, table),
    )
    kinds |= (
        {name: design.kinds[name] for name in _further_columns(request, table)} if responses else {}
    )
    chunks = table.chunks(kinds)

    def usable(chunk: Chunk) -> Mask:
        return chunk.complete(chunk.columns.keys() - set(state.fillable))

    new: dict[str, frozenset[str]] = {}
    if design.layout.paths or (responses and design.groups):
        chunks = chunks.kept()
        new = chunks.fold(lambda c: design.new_levels(c.filter(usable(c))), merge_levels) or {}
    if responses:
        draw = _of_responses(state, new, n, entropy)
    else:
        draw = _of_means(state, design.expecting(new), n, entropy)

    def of_chunk(chunk: Chunk) -> list[tuple[Array, Outside]]:
        if n * len(chunk) > 1e8:
            raise InputError("sample takes at most 100,000,000 draws times rows. Ask for fewer.")
        complete, whole = usable(chunk), np.full((1 + responses, len(chunk), n), np.nan)
        rows = chunk.filter(complete)
        if state.imputation and state.imputation.incomplete(rows).any():
            filled, shares = state.imputation.fillings(design, rows)
            chosen = shares.drawn(np.random.default_rng([entropy, chunk.numbers[0]]), n)
            whole[:, complete] = np.take_along_axis(draw(filled), chosen[None], axis=1)
        else:
            whole[:, complete] = draw(rows)
        return [(whole, Outside.of(state, state.standing_in(rows)))]

    parts, outside = zip(*(chunks.fold(of_chunk, operator.add) or ()), strict=True)
    announce(reduce(Outside.merge, outside).notices(state))
    typical, *drawn = np.concatenate(parts, axis=1).swapaxes(1, 2)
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
