"""What follows from ranking rows by probability: the AUC, and thresholds that reach a target."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from linbayes.core.common import checks
from linbayes.core.linalg.arrays import Mask, Matrix, Vector
from linbayes.errors import InputError

_MOST_DISTINCT = 200_000


class Ranking:
    """The weight of other rows and of events at each distinct score, in rising order.

    Past `_MOST_DISTINCT` scores, neighbours are pooled under the lowest, so memory stays flat.
    """

    def __init__(self, scores: Vector, weights: Matrix) -> None:
        self.scores, place = np.unique(scores, return_inverse=True)
        self.weights: Any = np.stack([np.bincount(place, row, len(self.scores)) for row in weights])
        if len(self.scores) > _MOST_DISTINCT:
            starts = np.linspace(0, len(self.scores), _MOST_DISTINCT // 2, endpoint=False).astype(
                int
            )
            self.scores = self.scores[starts]
            self.weights = np.add.reduceat(self.weights, starts, axis=1)

    @staticmethod
    def of(scores: Vector, is_event: Mask, weight: Vector) -> Ranking:
        return Ranking(scores, np.stack([weight * ~is_event, weight * is_event]))

    def __add__(self, other: Ranking) -> Ranking:
        return Ranking(
            np.append(self.scores, other.scores), np.hstack([self.weights, other.weights])
        )

    def auc(self) -> float:
        others, events = self.weights
        pairs = others.sum() * events.sum()
        return float(events @ (np.cumsum(others) - others / 2) / pairs) if pairs else math.nan

    def auc_error(self) -> float:
        """DeLong's standard error."""
        variance = 0.0
        for own, other in (self.weights, self.weights[::-1]):
            if own.sum() <= 1 or not other.any():
                return math.nan
            places = (np.cumsum(other) - other / 2) / other.sum()
            variance += (
                own @ (places - own @ places / own.sum()) ** 2 / (own.sum() * (own.sum() - 1))
            )
        return math.sqrt(variance)

    def at_or_above(self) -> Matrix:
        return np.cumsum(self.weights[:, ::-1], axis=1, dtype=np.float64)[:, ::-1]

    def threshold(self, precision: float | None, recall: float | None) -> float:
        """The lowest threshold with the wanted precision, or the highest with the wanted recall."""
        if (precision is None) == (recall is None):
            raise InputError("Give either a wanted precision or a wanted recall.")
        others, events = self.at_or_above()
        if not events[0]:
            raise InputError("These rows hold no event, so precision and recall are undefined.")
        if recall is not None:
            wanted = checks.number("recall", recall, high=1.0)
            return _just_below(self.scores[events / events[0] >= wanted - 1e-12][-1])
        wanted, reached = (
            checks.number("precision", precision, high=1.0),
            events / (events + others),
        )
        if reached.max() < wanted - 1e-12:
            raise InputError(
                f"No threshold reaches a precision of {wanted:g} on these rows. "
                f"The most is {reached.max():.3g}."
            )
        return _just_below(self.scores[reached >= wanted - 1e-12][0])


def _just_below(probability: float) -> float:
    """So that the row which set the threshold still reaches it after a rounding error."""
    return float(probability) * (1 - 1e-13)
