"""A response that is one of some ordered classes, such as a rating from poor to excellent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.core.summaries.blocks import Block
from linbayes.model.responses.classes import Classes
from linbayes.model.responses.kind import ScoreResiduals
from linbayes.model.state import State

if TYPE_CHECKING:
    from linbayes.model.predicting.request import Request


class Ratings(Classes):
    """Classes from the lowest up. Two of them have the residuals and effects of unordered ones."""

    is_ordered = True
    scores_the_order = True

    @staticmethod
    def describes(state: State) -> bool:
        return state.ordinal

    def middle_rating(self, class_weights: Vector) -> int | None:
        if self.is_binary:
            return None
        share_up_to = class_weights.cumsum()[:-1] / class_weights.sum()
        return int(np.abs(share_up_to - 0.5).argmin()) + 1

    def score_residuals(
        self, rows: Chunk, block: Block, weights: str | None, *, in_training: bool
    ) -> list[ScoreResiduals]:
        """Return the cumulative logit's score, P(Y < y) - P(Y > y), of variance (1 - Σ p³) / 3.

        The fitted value is the mean of the class's number.
        """
        from linbayes.core.inference.residual_tests import Residuals

        if self.is_binary:
            return super().score_residuals(rows, block, weights, in_training=in_training)
        proba = self.fitted_probabilities(block, in_training=in_training)
        true_class = np.arange(len(block)), block.y
        score = 2 * proba.cumsum(axis=1)[true_class] - proba[true_class] - 1
        sd = np.sqrt((1 - (proba**3).sum(axis=1)) / 3)
        residuals = Residuals(score / sd, sd, self.row_counts(rows, weights), least_variance=1.0)
        return [ScoreResiduals(self.name, residuals, proba @ np.arange(proba.shape[1]))]

    def linear_predictor(self, fitted: Vector) -> Vector:
        return super().linear_predictor(fitted) if self.is_binary else fitted

    @property
    def assumptions(self) -> list[str]:
        return ["It takes the classes to be in that order, from the lowest up."]

    def effect_subject(self, request: Request, effect: Mapping[str, Any]) -> str:
        if (middle := self.middle_rating(request.class_weights)) is None:
            return super().effect_subject(request, effect)
        chance = self.chance_of(self.outcomes[middle])
        return f"{chance} or above" if middle + 1 < len(self.outcomes) else chance
