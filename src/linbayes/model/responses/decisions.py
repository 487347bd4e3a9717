"""The columns `action` and `risk`, from a table of losses and the chances of its outcomes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.common.labels import label_of
from linbayes.core.decision.loss import Loss, least_risk
from linbayes.core.fits.fit import Columns

if TYPE_CHECKING:
    from linbayes.model.predicting.request import Request


def gathered(values: Sequence[Hashable] | pl.Series, places: Vector) -> pl.Series:
    """Return the values at these places, with a null wherever a place is NaN."""
    return pl.Series(values).gather(pl.Series(places, nan_to_null=True).cast(pl.UInt32))


def decision_columns(request: Request, proba: Matrix, rows: Chunk) -> Columns:
    """Return each row's Bayes action and its expected loss, if the request has a table of losses.

    `proba` is (rows, outcomes). A row that lacks a cost or its probabilities gets nulls.
    """
    if request.loss is None:
        return {}
    known = request.has_costs(rows) & np.isfinite(proba[:, 0])
    action, risk = np.full((2, len(rows)), np.nan)
    action[known], risk[known] = least_risk(proba[known], request.cost_table(rows.filter(known)))
    return {"action": gathered(_typed_actions(request, request.loss), action), "risk": risk}


def _typed_actions(request: Request, loss: Loss) -> Sequence[Hashable]:
    """Return the actions in one type, as a column needs: the classes', if they are the classes."""
    labels = [label_of(action) for action in loss.actions]
    if set(labels) <= set(request.state.design.classes):
        return request.state.typed(labels)
    has_one_type = len({type(action) for action in loss.actions}) == 1
    if has_one_type and isinstance(loss.actions[0], int | float):
        return list(loss.actions)
    return labels
