"""This module ranks rows by a score, and gives the area under the ROC curve with its error."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector

# Limits on the distinct scores that are kept, which bound the memory.
_MOST_DISTINCT = 200_000  # in one ranking
_MOST_IN_ALL = 2_000_000  # in the rankings of all the classes together
_FEWEST_EACH = 10_000  # that one ranking may keep, however many classes there are
_ROUNDING = 1e-14


class Ranking:
    """The total weight of non-events and of events at each distinct score.

    `scores` is in rising order, and `weights` is (2, scores) with the non-events first. Past `most`
    scores, neighbours are pooled under the lowest, so memory stays flat.
    """

    def __init__(self, scores: Vector, weights: Matrix, most: int = _MOST_DISTINCT) -> None:
        """Total the weights, (2, rows), by score. Past `most` scores, neighbours are pooled."""
        self.most = most
        distinct, place = np.unique(scores, return_inverse=True)
        # Equal rows may be scored a few bits apart, by their place in a block. They still tie.
        is_new = np.ones(len(distinct), dtype=bool)
        is_new[1:] = ~np.isclose(distinct[1:], distinct[:-1], rtol=_ROUNDING, atol=0.0)
        self.scores, place = distinct[is_new], (np.cumsum(is_new) - 1)[place]
        totals = [np.bincount(place, row, len(self.scores)) for row in weights]
        self.weights: Matrix = np.stack(totals)
        if len(self.scores) > most:
            starts = np.linspace(0, len(self.scores), most // 2, endpoint=False).astype(int)
            self.scores = self.scores[starts]
            self.weights = np.add.reduceat(self.weights, starts, axis=1)

    @staticmethod
    def of(scores: Vector, is_event: Mask, weight: Vector, n_classes: int = 2) -> Ranking:
        """Rank some rows. `n_classes` says how many rankings share the memory."""
        most = min(max(_MOST_IN_ALL // n_classes, _FEWEST_EACH), _MOST_DISTINCT)
        return Ranking(scores, np.stack([weight * ~is_event, weight * is_event]), most)

    def __add__(self, other: Ranking) -> Ranking:
        weights = np.hstack([self.weights, other.weights])
        return Ranking(np.append(self.scores, other.scores), weights, self.most)

    def auc(self) -> float:
        return auc_within([self])[0]

    def at_or_above(self) -> Matrix:
        """Return the weight of non-events and of events that reach each score: (2, scores)."""
        return np.cumsum(self.weights[:, ::-1], axis=1, dtype=np.float64)[:, ::-1]


def auc_within(rankings: Sequence[Ranking], counts: Vector | None = None) -> tuple[float, float]:
    """Return the AUC over the pairs of rows that share a ranking, and DeLong's standard error.

    The AUC is the share of pairs of an event and a non-event in which the event scores higher, with
    a tie as a half. `counts` are the effective numbers of non-events and of events, where the
    weights are not counts.
    """
    totals = np.array([ranking.weights.sum(axis=1) for ranking in rankings])
    if not (pairs := totals.prod(axis=1).sum()):
        return math.nan, math.nan
    # The arrays are (2, scores), with the rankings side by side.
    weights = np.hstack([ranking.weights for ranking in rankings])
    opposite = np.repeat(totals[:, ::-1].T, [len(ranking.scores) for ranking in rankings], axis=1)
    below = np.hstack([ranking.weights.cumsum(axis=1) for ranking in rankings]) - weights / 2
    # At each score, the weight of the opposite rows that a row is rightly ordered with.
    wins = np.array([opposite[0] - below[1], below[0]])
    auc = float(weights[1] @ wins[1] / pairs)
    class_weights = totals.sum(axis=0)
    counts = class_weights if counts is None else counts
    if counts.min() <= 1:
        return auc, math.nan
    squares = (weights * (wins - auc * opposite) ** 2).sum(axis=1)
    return auc, math.sqrt(squares @ (class_weights / (counts - 1))) / pairs
