"""Cox's partial likelihood, as an objective for Newton's method."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.solvers.objective import Evaluation
from linbayes.core.summaries.risk_sets import RiskSets, RiskSums

_RIDGE = 1e-13  # for each event; it serves a column that varies in no risk set


@dataclass(frozen=True)
class RiskEvaluation(Evaluation):
    """An evaluation that keeps its sums, from which the baseline hazard follows."""

    sums: RiskSums


@dataclass(frozen=True)
class PartialLikelihood:
    """Minus the log partial likelihood of the slopes, plus a constant that keeps it positive."""

    sets: RiskSets
    offset: Vector
    null: RiskSums  # with no slopes

    def at(self, point: Vector, *, hessian: bool = False) -> RiskEvaluation:
        """Evaluate the objective and its gradient at these slopes, and if asked its Hessian."""
        sums = (
            self.sets.at(self.offset + point @ self.sets.columns[1:]) if point.any() else self.null
        )
        loss, n_events = -sums.log_likelihood, float(self.sets.counts.sum())
        if not math.isfinite(loss):
            return RiskEvaluation(point, math.inf, math.inf, np.zeros(len(point)), None, sums)
        null = self.null.log_likelihood  # which weights below 1 can make positive
        value = loss + null + abs(null) + n_events
        information = None
        if hessian:
            information = sums.information() + _RIDGE * n_events * np.eye(len(point))
        return RiskEvaluation(point, value, loss, -sums.gradient(), information, sums)
