"""A response that a row may give only bounds on, as `between(low, high)` writes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.decision.survival_scores import CensoredScores, concordance_within
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import Bounds, is_exact
from linbayes.display.results import plain
from linbayes.errors import InputError
from linbayes.formula.describing import time_with_unit
from linbayes.model.responses.numbers import Numeric
from linbayes.model.state import State
from linbayes.model.subjects.spans import follow_up

if TYPE_CHECKING:
    from linbayes.core.decision.scores import Report
    from linbayes.model.predicting.request import Request

_LEAST_SURVIVAL = 1e-12  # until a row's entry, that its chances are divided by


class CensoredNumbers(Numeric[CensoredScores]):
    """One number, censored on the left, on the right or to an interval."""

    is_censored = True
    counts_events: ClassVar[bool] = False  # scores count the exact rows, and not the censored ones
    first_of_two: ClassVar[str] = "is the lower"  # what the concordance tells of a pair of rows

    @staticmethod
    def describes(state: State) -> bool:
        return bool(state.design.censored)

    @property
    def adds_median(self) -> bool:
        return self.state.method.response_family.of_times and self.typical_name == "mean"

    def _bounds(self, rows: Chunk) -> Bounds:
        bounds = self.design.bounds(rows)
        assert bounds is not None
        return bounds

    def observed(self, rows: Chunk) -> Vector:
        bounds = self._bounds(rows)
        return np.where(is_exact(bounds), bounds["low"], np.nan)

    def categories(self, rows: Chunk) -> Indices:
        """Mark the rows that are not censored."""
        return is_exact(self._bounds(rows)).astype(np.intp)

    def require_scorable(self, request: Request) -> None:
        if request.unit_loss or request.ranges:
            raise InputError(
                "What a decision would have cost is unknown for a censored row, so it can't be "
                "scored. To score the chance of lasting, give times."
            )

    def risk(self, eta: Vector) -> Vector:
        """Turn the linear predictor into a score that is higher where a lower value is expected."""
        return -eta

    def score_sums(
        self, request: Request, rows: Chunk, block: Block, forecast: list[Predictive]
    ) -> CensoredScores:
        (predictive,) = forecast
        if self.state.fit.precisions:
            block = replace(block, weight=None)
        risk = self.risk(getattr(predictive, "eta"))  # noqa: B009 (the protocol has no linear predictor)
        unlogged = request.shift is not None
        return CensoredScores.of(
            predictive, risk, block, request.times, follow_up(rows), unlogged=unlogged
        )

    def scores(self, request: Request, sums: CensoredScores) -> Report:
        scores = sums.report(request.times, events=self.counts_events)
        return {name: plain(value) for name, value in scores.items()}

    def n_subjects(self, sums: CensoredScores) -> int:
        return sums.n_subjects

    def ranking_scores(
        self, request: Request, by_fit: Sequence[CensoredScores], total: CensoredScores
    ) -> Report:
        return {"concordance": plain(concordance_within(by_fit)) if by_fit else None}

    def spans_under(self, forecast: list[Predictive], block: Block, which: int) -> Matrix:
        """Return the span between each row's bounds, given that it lasted until its entry."""
        predictive, bounds = forecast[which], self.state.fit.as_fitted(block).bounds
        assert bounds is not None
        spans = self.spans_between(predictive, bounds["low"], bounds["high"])
        is_late = bounds["entry"] > max(self.support.low, 0)
        before_entry = self.at_most(predictive, np.where(is_late, bounds["entry"], -np.inf))
        return (spans - before_entry) / np.maximum(1 - before_entry, _LEAST_SURVIVAL)

    def effect_subject(self, request: Request, effect: Mapping[str, Any]) -> str:
        if not request.times:
            return super().effect_subject(request, effect)
        return f"the chance of surviving past {time_with_unit(self.design, request.times[0])}"

    def how_well(
        self, request: Request, scores: Report, level: float, baselines: Sequence[float]
    ) -> list[str]:
        if scores["concordance"] is None:
            return []
        return [
            f"Given two rows, it tells which {self.first_of_two} {scores['concordance']:.0%} of "
            "the time, where a coin would manage 50%."
        ]
