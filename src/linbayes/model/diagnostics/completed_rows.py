"""Filling the holes of the rows that a fitted model is checked on."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.common.columns import Chunk
from linbayes.model.data.subsample import in_own_order
from linbayes.model.imputation.joint_chain import Filling
from linbayes.model.imputation.likelihood import DrawnLikelihood
from linbayes.model.imputation.runs import WARM_UP
from linbayes.model.state import State


def completed(state: State, rows: Chunk, weights: str | None) -> Chunk:
    """Draw one imputation under a fitted model, as complete rows alone would mislead a check."""
    if state.imputation is None or not state.imputation.incomplete(rows).any():
        return rows
    # In an order of their own, the same rows meet the same random numbers from any source.
    modelled = {name: rows.columns[name] for name in state.design.kinds if name in rows.columns}
    order = in_own_order(replace(rows, columns=modelled))
    rows = rows.take(order)
    filling = Filling.of(state.imputation.fillables, rows, state.standing_in(rows))
    rng = np.random.default_rng(0)
    design, new = state.design.foreseeing(state.design.new_levels(rows))
    likelihood = DrawnLikelihood.drawn(design, weights, state.fit, rng, new)
    for _ in range(WARM_UP):
        filling = filling.swept(state.imputation.covariate_model, likelihood, rng)
    return filling.filled.take(np.argsort(order))
