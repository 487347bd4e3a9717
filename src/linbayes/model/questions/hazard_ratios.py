"""The hazard ratio between two values of a column, whatever terms that column is in."""

from __future__ import annotations

import numpy as np

from linbayes.common.columns import Chunk
from linbayes.core.fits.fit import linear
from linbayes.model.questions.settings import FocalVariable
from linbayes.model.state import State


def hazard_ratio(
    state: State, rows: Chunk, variable: FocalVariable, values: tuple[object, object], level: float
) -> dict[str, float] | None:
    """Return the ratio at the second value against the first, with its interval.

    Where it differs between rows, as in an interaction, this is its geometric mean over them. A
    column that sets the stratum or the group has no ratio.
    """
    design = state.design
    apart = [*design.formula.strata, *(group.levels.node for group in design.groups)]
    if any(variable.name in node.columns() for node in apart):
        return None
    needed = [name for name in design.predictors if name in rows.columns]
    rows = rows.filter(design.nullable.complete(rows, needed))
    if not len(rows):
        return None
    first, second = (
        design.encode(variable.set_to(variable.label(value, "at"), rows)) for value in values
    )
    (predictor,) = linear(state.fit).predictors()
    predictor = predictor.for_rows(first)
    shares = np.full((1, 1, len(rows)), 1 / len(rows))
    weights = predictor.gradient_of(second, shares) - predictor.gradient_of(first, shares)
    log_ratio = (predictor.eta(second) - predictor.eta(first)).mean(axis=1)
    lower, upper = predictor.error_distribution(weights).interval(level, log_ratio)
    ends = {"estimate": log_ratio, "lower": lower, "upper": upper}
    return {name: float(np.exp(value[0])) for name, value in ends.items()}
