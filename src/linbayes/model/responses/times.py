"""A response that is the time until an event, as `Surv(time, status)` writes it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Vector, dense, or_one
from linbayes.common.columns import Chunk
from linbayes.core.decision.survival_scores import CensoredScores
from linbayes.core.families.weibull import Weibull
from linbayes.core.fits.fit import linear
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.concordance import RiskShifts
from linbayes.model.responses.censored import CensoredNumbers
from linbayes.model.responses.kind import ScoreResiduals
from linbayes.model.state import State

if TYPE_CHECKING:
    from linbayes.core.inference.residual_tests import Residuals
    from linbayes.core.summaries.risk_sets import RiskSums
    from linbayes.model.predicting.request import Request

_MOST_COLUMNS = 200  # in the sums over risk sets, whose cost grows as the square of that
_LEAST_EXPECTED = 1e-12  # events in a row, that a residual is divided by the root of


class EventTimes(CensoredNumbers):
    """A time that is censored on the right, and whose distribution is a family's."""

    counts_events = True
    first_of_two = "has its event first"

    @staticmethod
    def describes(state: State) -> bool:
        return state.design.censored == "Surv"

    def log_hazard_ratios(self, block: Block) -> Vector | None:
        """Return each row's log hazard, up to a constant, if the hazards are proportional.

        Among the families, only the Weibull's are. Precisions vary its shape, and so spoil that.
        """
        (predictor,) = linear(self.state.fit).predictors()
        if not isinstance(predictor.family, Weibull) or self.state.precisions:
            return None
        return -predictor.eta(block)[0] / math.sqrt(predictor.family.dispersion)

    def risk_sums(self, block: Block) -> RiskSums | None:
        from linbayes.core.summaries.risk_sets import RiskSets
        from linbayes.core.summaries.varying_risk_sets import VaryingRiskSets

        if block.bounds is None or not is_exact(block.bounds).any():
            return None
        if (log_ratios := self.log_hazard_ratios(block)) is None:
            return None
        layout, weight = self.state.layout, block.weighted(np.ones(len(block)))
        x = dense(block.x[:, : min(layout.n_plain, _MOST_COLUMNS)])
        x = x - weight @ x / weight.sum()
        x /= or_one(np.sqrt(weight @ x**2 / weight.sum()))
        sets = RiskSets.of(x, block.bounds, block.stratum, len(layout.strata) or 1, weight)
        log_ratios = log_ratios - np.median(log_ratios)
        if (varying := layout.varying) is None:
            return sets.at(log_ratios)
        # The curves' coefficients follow the plain ones, for columns of about the same size.
        z = varying.z(block.x)
        units = 1 / or_one(np.sqrt(weight @ z**2 / weight.sum()))[varying.owners]
        theta = linear(self.state.fit).responses[0].centred[varying.places]
        over_time = VaryingRiskSets.of(sets, block.stratum, varying, z, np.diag(units))
        return over_time.with_slopes(log_ratios, np.append(np.zeros(x.shape[1]), theta / units))

    @property
    def axis_label(self) -> str:
        return "Time"

    @property
    def subject(self) -> str:
        return "survival (the time until an event)"

    @property
    def dated_columns(self) -> list[str]:
        return [name for name, kind in self.design.predictors.items() if kind == "date"]


class HazardTimes(EventTimes):
    """A time whose hazard is a baseline times exp(η).

    The baseline is unknown past the last time that was watched, so the time has no mean.
    """

    has_total = False

    @staticmethod
    def describes(state: State) -> bool:
        return state.method.has_baseline

    @property
    def typical_name(self) -> str:
        return "median"

    def last_times(self, predictive: Predictive) -> Vector:
        last: Vector = getattr(predictive, "last")  # noqa: B009 (only a hazard's distribution has one)
        return last

    def risk(self, eta: Vector) -> Vector:
        return eta

    def score_sums(
        self, request: Request, rows: Chunk, block: Block, forecast: list[Predictive]
    ) -> CensoredScores:
        sums = super().score_sums(request, rows, block, forecast)
        if (varying := self.state.layout.varying) is None:
            return sums
        coefficients = linear(self.state.fit).responses[0].centred
        return sums.with_shifts(RiskShifts.of(varying, block.x, coefficients))

    def log_hazard_ratios(self, block: Block) -> Vector:
        (predictor,) = linear(self.state.fit).predictors()
        eta: Vector = predictor.eta(block)[0]
        return eta

    def score_residuals(
        self, rows: Chunk, block: Block, weights: str | None, *, in_training: bool
    ) -> list[ScoreResiduals]:
        if (sums := self.risk_sums(block)) is None:
            return []
        return [ScoreResiduals("The hazard", martingale_residuals(sums), sums.row_eta)]


def martingale_residuals(sums: RiskSums) -> Residuals:
    """Return each row's events less those expected of it, over the root of those expected."""
    from linbayes.core.inference.residual_tests import Residuals

    events = np.zeros(len(sums.row_eta))
    counts = sums.sets.weight[: len(events)]
    events[sums.sets.spans.events] = 1.0
    expected = np.maximum(sums.row_expected / counts, _LEAST_EXPECTED)
    sharpness = np.sqrt(expected)
    return Residuals((events - expected) / sharpness, sharpness, counts, is_observed=True)
