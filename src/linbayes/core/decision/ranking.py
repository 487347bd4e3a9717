"""What follows from ranking rows by probability: the area under the ROC curve, and its error."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from linbayes.core.linalg.arrays import Mask, Matrix, Vector

_MOST_DISTINCT = 200_000
_MOST_IN_ALL, _FEWEST_EACH = 2_000_000, 10_000  # distinct scores, where many classes are ranked


class Ranking:
    """The weight of other rows and of events at each distinct score, in rising order.

    Past `most` scores, neighbours are pooled under the lowest, so memory stays flat.
    """

    def __init__(self, scores: Vector, weights: Matrix, most: int = _MOST_DISTINCT) -> None:
        self.most = most
        self.scores, place = np.unique(scores, return_inverse=True)
        self.weights: Any = np.stack([np.bincount(place, row, len(self.scores)) for row in weights])
        if len(self.scores) > most:
            starts = np.linspace(0, len(self.scores), most // 2, endpoint=False).astype(int)
            self.scores = self.scores[starts]
            self.weights = np.add.reduceat(self.weights, starts, axis=1)

    @staticmethod
    def of(scores: Vector, is_event: Mask, weight: Vector, n_classes: int = 2) -> Ranking:
        most = min(max(_MOST_IN_ALL // n_classes, _FEWEST_EACH), _MOST_DISTINCT)
        return Ranking(scores, np.stack([weight * ~is_event, weight * is_event]), most)

    def __add__(self, other: Ranking) -> Ranking:
        weights = np.hstack([self.weights, other.weights])
        return Ranking(np.append(self.scores, other.scores), weights, self.most)

    def auc(self) -> float:
        return auc_within([self])[0]

    def at_or_above(self) -> Matrix:
        return np.cumsum(self.weights[:, ::-1], axis=1, dtype=np.float64)[:, ::-1]


def auc_within(rankings: Sequence[Ranking], counts: Vector | None = None) -> tuple[float, float]:
    """Return the AUC over the pairs of rows that share a ranking, and DeLong's standard error.

    `counts` are the numbers of other rows and of events, where the weights are not counts.
    """
    totals = np.array([ranking.weights.sum(axis=1) for ranking in rankings])
    if not (pairs := totals.prod(axis=1).sum()):
        return math.nan, math.nan
    weights = np.hstack([ranking.weights for ranking in rankings])
    opposite = np.repeat(totals[:, ::-1].T, [len(each.scores) for each in rankings], axis=1)
    below = np.hstack([each.weights.cumsum(axis=1) for each in rankings]) - weights / 2
    # At each score, the weight of the opposite rows that a row is rightly ordered with.
    wins = np.array([opposite[0] - below[1], below[0]])
    auc, sizes = float(weights[1] @ wins[1] / pairs), totals.sum(axis=0)
    counts = sizes if counts is None else counts
    if counts.min() <= 1:
        return auc, math.nan
    squares = (weights * (wins - auc * opposite) ** 2).sum(axis=1)
    return auc, math.sqrt(squares @ (sizes / (counts - 1))) / pairs
