"""The hazard ratio between two values of a column, whatever terms that column is in."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.core.fits.fit import linear
from linbayes.formula.terms.varying import curves_of
from linbayes.model.questions.settings import FocalVariable
from linbayes.model.responses.over_time import usual_times
from linbayes.model.state import State

_ALIKE = 1e-6  # a difference between log ratios that is only rounding


def hazard_ratios(
    state: State, rows: Chunk, variable: FocalVariable, values: tuple[object, object], level: float
) -> list[dict[str, float]]:
    """Return the ratio at the second value against the first, with its interval.

    If it varies with time, there is one for each of a few usual times, which has that `time` too.

    Where it differs between rows, as in an interaction, this is its geometric mean over them, with
    the `least` and the `most` of them. A column that sets the stratum or the group has no ratio.
    """
    design = state.design
    apart = [*design.formula.strata, *(group.levels.node for group in design.groups)]
    if any(variable.name in node.columns() for node in apart):
        return []
    needed = [name for name in design.predictors if name in rows.columns]
    rows = rows.filter(design.nullable.complete(rows, needed))
    if not len(rows):
        return []
    first, second = (
        design.encode(variable.set_to(variable.label(value, "at"), rows)) for value in values
    )
    (predictor,) = linear(state.fit).predictors()
    predictor = predictor.for_rows(first)
    shares = np.full((1, 1, len(rows)), 1 / len(rows))
    weights = predictor.gradient_of(second, shares) - predictor.gradient_of(first, shares)
    by_row = predictor.eta(second) - predictor.eta(first)
    log_ratio = by_row.mean(axis=1)
    gaps = by_row - log_ratio
    times: dict[str, Vector] = {}
    moves = [
        (term, slice(start + 1, start + 1 + term.n_functions), weights[0, column + 1])
        for term, column, start in curves_of(design.coding.pieces)
        if variable.name in term.node.columns()
    ]
    if moves:
        times["time"] = usual_times(state)
        changes = np.zeros((len(times["time"]), weights.shape[1]))
        for term, places, move in moves:
            changes[:, places] = move * term.functions(times["time"])
        weights, log_ratio = weights + changes, log_ratio + changes @ predictor.mean
    lower, upper = predictor.error_distribution(weights).interval(level, log_ratio)
    table = {"estimate": np.exp(log_ratio), "lower": np.exp(lower), "upper": np.exp(upper)} | times
    if np.ptp(gaps) > _ALIKE:
        table |= {"least": np.exp(log_ratio + gaps.min()), "most": np.exp(log_ratio + gaps.max())}
    return [{name: float(table[name][row]) for name in table} for row in range(len(weights))]
