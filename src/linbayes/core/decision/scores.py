"""How good a classifier's probabilities and decisions were, as a summary that merges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.decision.loss import Loss, least_risk, predicted_class
from linbayes.core.decision.proportions import precision_and_recall
from linbayes.core.decision.ranking import Ranking
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, or_one, row_squares
from linbayes.errors import InputError, listing, quoted

_N_BINS = 10


@dataclass(frozen=True)
class ClassScores:
    confusion: Matrix  # true class by predicted class
    log_loss: float
    brier: float
    ranked: float  # the same for the chances of at most each class, which suits ordered ones
    calibration: Matrix  # weight, predicted, observed, and weight times its factor, by bin
    rankings: tuple[Ranking, ...]
    realised: float
    most_probable: float  # the cost of acting as if the most probable class were certain
    constant: Vector  # the cost of always taking each action
    actions: Matrix  # true class by action taken
    counts: Matrix  # the confusion before any reweighting, which the intervals rest on

    @staticmethod
    def of(
        log_proba: Matrix,
        y: Indices,
        weight: Vector | None,
        table: Any,
        threshold: float | None = None,
        factors: Vector | None = None,
    ) -> ClassScores:
        """`factors` multiply the weight of each class's rows."""
        n_rows, n_classes = log_proba.shape
        counts = np.ones(n_rows) if weight is None else weight
        weight = counts if factors is None else counts * factors[y]
        proba, rows, guess = np.exp(log_proba), np.arange(n_rows), log_proba.argmax(axis=1)
        truth = np.eye(n_classes)[y]
        said = np.eye(n_classes)[predicted_class(log_proba, threshold)]
        binary = n_classes == 2
        # Two classes are judged on the event; more, on the class that was thought most probable.
        claimed = np.ones_like(guess) if binary else guess
        stated = proba[rows, claimed]
        bins = np.minimum((stated * _N_BINS).astype(np.intp), _N_BINS - 1)
        sums = (weight, weight * stated, weight * (y == claimed), weight**2 / or_one(counts))
        action = least_risk(proba, table)[0]
        costs = table[y] if table.ndim == 2 else table[rows, y]
        return ClassScores(
            (truth.T * weight) @ said,
            float(-weight @ log_proba[rows, y]),
            float(weight @ row_squares(proba - truth)) / (2 if binary else 1),
            float(weight @ row_squares((proba - truth).cumsum(axis=1))) / (n_classes - 1),
            np.stack([np.bincount(bins, values, _N_BINS) for values in sums]).astype(np.float64),
            class_rankings(log_proba, y, weight),
            float(weight @ costs[rows, action]),
            float(weight @ costs[rows, least_risk(np.eye(n_classes)[guess], table)[0]]),
            weight @ costs,
            (truth.T * weight) @ np.eye(costs.shape[1])[action],
            (truth.T * counts) @ said,
        )

    def merge(self, other: ClassScores) -> ClassScores:
        return ClassScores(
            self.confusion + other.confusion,
            self.log_loss + other.log_loss,
            self.brier + other.brier,
            self.ranked + other.ranked,
            self.calibration + other.calibration,
            tuple(a + b for a, b in zip(self.rankings, other.rankings, strict=True)),
            self.realised + other.realised,
            self.most_probable + other.most_probable,
            self.constant + other.constant,
            self.actions + other.actions,
            self.counts + other.counts,
        )

    @property
    def _is_reweighted(self) -> bool:
        return not np.array_equal(self.confusion, self.counts)

    def rates(self, classes: Sequence[Any], level: float) -> dict[str, Any]:
        """Return the event's precision and recall or, of more classes, each one's."""
        totals = self.confusion.sum(axis=1)
        priors = totals / totals.sum() if self._is_reweighted else None
        if len(classes) == 2:
            return precision_and_recall(self.counts, 1, level, priors)
        each = (precision_and_recall(self.counts, at, level, priors) for at in range(len(classes)))
        return {
            "by_class": [{"class": label, **own} for label, own in zip(classes, each, strict=True)]
        }

    def effective_counts(self) -> Matrix:
        """Return for each ranking Kish's effective numbers of other rows and of events."""
        totals, counts = self.confusion.sum(axis=1), self.counts.sum(axis=1)
        squares = totals**2 / or_one(counts)
        others = (totals.sum() - totals) ** 2 / or_one(squares.sum() - squares)
        return np.column_stack([others, counts])[-len(self.rankings) :]

    def report(
        self,
        classes: Sequence[Any],
        loss: Loss | None,
        level: float = 0.95,
        *,
        ordered: bool = False,
    ) -> dict[str, Any]:
        total = float(self.confusion.sum())
        weights, stated, observed, squares = self.calibration
        aucs = [auc for ranking in self.rankings if not math.isnan(auc := ranking.auc())]
        report: dict[str, Any] = {
            "accuracy": float(self.confusion.trace()) / total,
            "log_loss": self.log_loss / total,
            "brier": self.brier / total,
            **({"ranked_probability_score": self.ranked / total} if ordered else {}),
            "auc": sum(aucs) / len(aucs) if aucs else None,
            **self.rates(classes, level),
            "level": level,
            "calibration_error": float(np.abs(stated - observed).sum()) / total,
            "confusion": _labelled(self.confusion, classes, classes),
            "calibration": [
                {
                    "lower": at / _N_BINS,
                    "upper": (at + 1) / _N_BINS,
                    "count": _count(weights[at]),
                    "predicted": float(stated[at] / weights[at]),
                    "observed": float(observed[at] / weights[at]),
                    **(
                        {"effective_count": float(weights[at] ** 2 / squares[at])}
                        if self._is_reweighted
                        else {}
                    ),
                }
                for at in np.flatnonzero(weights).tolist()
            ],
        }
        if loss is None:
            return report
        if len(classes) == 2:
            with suppress(InputError):  # more actions, or costs by row, imply no one threshold
                report["loss_threshold"] = loss.threshold(classes[1])
        return report | {
            "loss": self.realised / total,
            "loss_most_probable": self.most_probable / total,
            "loss_best_constant": float(self.constant.min()) / total,
            "best_constant_action": loss.actions[int(self.constant.argmin())],
            "actions": _labelled(self.actions, classes, loss.actions),
        }


def class_rankings(log_proba: Matrix, y: Indices, weight: Vector) -> tuple[Ranking, ...]:
    """Rank the rows by the event's log odds or, of more classes, by each one's log probability."""
    if log_proba.shape[1] == 2:
        return (Ranking.of(log_proba[:, 1] - log_proba[:, 0], y == 1, weight),)
    each = enumerate(log_proba.T)
    return tuple(Ranking.of(scores, y == at, weight, log_proba.shape[1]) for at, scores in each)


def prior_factors(priors: Vector, counts: Vector, classes: Sequence[Any]) -> Vector:
    """Return the factors on each class's rows that bring these counts to the priors."""
    if absent := [
        quoted(classes[at]) for at in np.flatnonzero((counts == 0) & (priors > 0)).tolist()
    ]:
        raise InputError(
            f"These rows hold none of {listing(absent)}, so they can't be reweighted to priors. "
            "Score rows of every class."
        )
    return priors * counts.sum() / or_one(counts)


def _count(weight: float) -> float:
    return int(weight) if float(weight).is_integer() else float(weight)


def _labelled(counts: Matrix, rows: Sequence[Any], columns: Sequence[Any]) -> dict[Any, Any]:
    return {
        label: dict(zip(columns, map(_count, row), strict=True))
        for label, row in zip(rows, counts, strict=True)
    }
