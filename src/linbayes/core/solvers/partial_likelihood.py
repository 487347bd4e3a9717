"""Cox's partial likelihood, as an objective for Newton's method."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.solvers.objective import Evaluation
from linbayes.core.summaries.risk_sets import RiskSets, RiskSums
from linbayes.core.summaries.varying_risk_sets import VaryingRiskSets

_RIDGE = 1e-13  # for each event; it serves a column that varies in no risk set


@dataclass(frozen=True)
class RiskEvaluation(Evaluation):
    """An evaluation that keeps its sums, from which the baseline hazard follows."""

    sums: RiskSums


@dataclass(frozen=True)
class PartialLikelihood:
    """Minus the log partial likelihood of the slopes, plus a constant that keeps it positive."""

    sets: RiskSets | VaryingRiskSets
    offset: Vector
    null: RiskSums  # with no slopes

    def at(self, point: Vector, *, hessian: bool = False) -> RiskEvaluation:
        """Evaluate the objective and its gradient at these slopes, and if asked its Hessian."""
        sums = self.sets.with_slopes(self.offset, point) if point.any() else self.null
        loss, n_events = -sums.log_likelihood, float(self.sets.counts.sum())
        if not math.isfinite(loss):
            return RiskEvaluation(point, math.inf, math.inf, np.zeros(len(point)), None, sums)
        null = self.null.log_likelihood  # which weights below 1 can make positive
        value = loss + null + abs(null) + n_events
        information = None
        if hessian:
            information = sums.information() + _RIDGE * n_events * np.eye(len(point))
        return RiskEvaluation(point, value, loss, -sums.gradient(), information, sums)


@dataclass(frozen=True)
class PenalisedEvaluation(RiskEvaluation):
    """An evaluation with a penalty, which keeps the one without it."""

    free: RiskEvaluation


@dataclass(frozen=True)
class PenalisedLikelihood:
    """The same objective plus Σ precision × slope² / 2."""

    likelihood: PartialLikelihood
    precision: Vector
    known: RiskEvaluation  # of the likelihood and its Hessian, at the point that a search starts at

    def at(self, point: Vector, *, hessian: bool = False) -> PenalisedEvaluation:
        is_known = np.array_equal(point, self.known.point)
        free = self.known if is_known else self.likelihood.at(point, hessian=hessian)
        value = free.value + float(self.precision @ point**2) / 2
        gradient = free.gradient + self.precision * point
        curvature = None if free.hessian is None else free.hessian + np.diag(self.precision)
        return PenalisedEvaluation(point, value, free.loss, gradient, curvature, free.sums, free)
