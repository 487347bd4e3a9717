"""This module scores a classifier's probabilities and decisions, by sums over rows that merge."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one, row_squares
from linbayes.core.decision.loss import Loss, least_risk, predicted_class
from linbayes.core.decision.proportions import as_count, precision_and_recall
from linbayes.core.decision.ranking import Ranking
from linbayes.errors import InputError, listing, quoted

_N_BINS = 10  # of equal width in the stated probability, for the calibration table

Report = dict[str, Any]
"""Scores by name, as users get them: numbers, labels, None, and lists and tables of those."""


@dataclass(frozen=True)
class ClassScores:
    """Weighted sums over some scored rows, from which all of a classifier's scores follow.

    A row's weight is its count, times a factor for its class if the rows are reweighted to other
    priors.
    """

    confusion: Matrix  # (true class, predicted class)
    log_loss: float
    brier: float  # Σₖ (pₖ - 1[y = k])², halved if there are two classes
    ranked_probability: float  # the same for cumulative probabilities, over K - 1
    # Its rows are sums by bin: of the weight, of that times the stated probability, of that where
    # the claim came true, and of count × factor².
    calibration: Matrix
    rankings: tuple[Ranking, ...]  # from `class_rankings`
    realised_cost: float  # of the Bayes actions
    most_probable_cost: float  # of acting as if the most probable class were certain
    constant_costs: Vector  # of always taking each action
    actions: Matrix  # (true class, action taken)
    counts: Matrix  # the confusion before any reweighting, which the intervals rest on

    @staticmethod
    def of(
        log_proba: Matrix,
        y: Indices,
        weight: Vector | None,
        table: Array,
        threshold: float | None = None,
        factors: Vector | None = None,
    ) -> ClassScores:
        """Score log probabilities, (rows, classes), against the true classes y.

        `weight` counts the rows, `table` is from `cost_table`, and `factors` multiply the weight of
        each class's rows. A threshold sets the predicted class, but not the action.
        """
        n_rows, n_classes = log_proba.shape
        rows, one_hot = np.arange(n_rows), np.eye(n_classes)
        counts = np.ones(n_rows) if weight is None else weight
        weight = counts if factors is None else counts * factors[y]
        proba = np.exp(log_proba)
        most_probable = log_proba.argmax(axis=1)
        truth = one_hot[y]
        predicted = one_hot[predicted_class(log_proba, threshold)]
        binary = n_classes == 2
        # Two classes are judged on the event; more, on the class that was thought most probable.
        claimed = np.ones_like(most_probable) if binary else most_probable
        stated = proba[rows, claimed]
        bins = np.minimum((stated * _N_BINS).astype(np.intp), _N_BINS - 1)
        to_bin = (weight, weight * stated, weight * (y == claimed), weight**2 / or_one(counts))
        by_bin = np.stack([np.bincount(bins, values, _N_BINS) for values in to_bin])
        action = least_risk(proba, table)[0]
        action_if_certain = least_risk(one_hot[most_probable], table)[0]
        costs = table[y] if table.ndim == 2 else table[rows, y]  # (rows, actions)
        errors = proba - truth
        return ClassScores(
            confusion=(truth.T * weight) @ predicted,
            log_loss=float(-weight @ log_proba[rows, y]),
            brier=float(weight @ row_squares(errors)) / (2 if binary else 1),
            ranked_probability=float(weight @ row_squares(errors.cumsum(axis=1))) / (n_classes - 1),
            calibration=by_bin.astype(np.float64),
            rankings=class_rankings(log_proba, y, weight),
            realised_cost=float(weight @ costs[rows, action]),
            most_probable_cost=float(weight @ costs[rows, action_if_certain]),
            constant_costs=weight @ costs,
            actions=(truth.T * weight) @ np.eye(costs.shape[1])[action],
            counts=(truth.T * counts) @ predicted,
        )

    def merge(self, other: ClassScores) -> ClassScores:
        """Return the sums over both sets of rows."""
        return ClassScores(
            self.confusion + other.confusion,
            self.log_loss + other.log_loss,
            self.brier + other.brier,
            self.ranked_probability + other.ranked_probability,
            self.calibration + other.calibration,
            tuple(a + b for a, b in zip(self.rankings, other.rankings, strict=True)),
            self.realised_cost + other.realised_cost,
            self.most_probable_cost + other.most_probable_cost,
            self.constant_costs + other.constant_costs,
            self.actions + other.actions,
            self.counts + other.counts,
        )

    @property
    def _is_reweighted(self) -> bool:
        return not np.array_equal(self.confusion, self.counts)

    def rates(self, classes: Sequence[Hashable], level: float) -> Report:
        """Return the event's precision and recall or, with over two classes, each one's."""
        totals = self.confusion.sum(axis=1)
        priors = totals / totals.sum() if self._is_reweighted else None
        if len(classes) == 2:
            return precision_and_recall(self.counts, 1, level, priors)
        by_class = [
            {"class": label, **precision_and_recall(self.counts, k, level, priors)}
            for k, label in enumerate(classes)
        ]
        return {"by_class": by_class}

    def effective_counts(self) -> Matrix:
        """Return Kish's effective numbers, (Σw)² / Σw², of non-events and events: (rankings, 2)."""
        totals, counts = self.confusion.sum(axis=1), self.counts.sum(axis=1)
        squares = totals**2 / or_one(counts)
        others = (totals.sum() - totals) ** 2 / or_one(squares.sum() - squares)
        return np.column_stack([others, counts])[-len(self.rankings) :]

    def report(
        self,
        classes: Sequence[Hashable],
        loss: Loss | None,
        level: float = 0.95,
        *,
        ordered: bool = False,
    ) -> Report:
        """Return the scores as means over the rows, with the costs if there is a loss."""
        total = float(self.confusion.sum())
        _, stated, observed, _ = self.calibration
        aucs = [auc for ranking in self.rankings if not math.isnan(auc := ranking.auc())]
        report: Report = {
            "accuracy": float(self.confusion.trace()) / total,
            "log_loss": self.log_loss / total,
            "brier": self.brier / total,
        }
        if ordered:
            report["ranked_probability_score"] = self.ranked_probability / total
        report |= {
            "auc": sum(aucs) / len(aucs) if aucs else None,
            **self.rates(classes, level),
            "level": level,
            "calibration_error": float(np.abs(stated - observed).sum()) / total,
            "confusion": _labelled(self.confusion, classes, classes),
            "calibration": self._calibration_table(),
        }
        if loss is None:
            return report
        if len(classes) == 2:
            with suppress(InputError):  # more actions, or costs by row, imply no one threshold
                report["loss_threshold"] = loss.threshold(classes[1])
        return report | {
            "loss": self.realised_cost / total,
            "loss_most_probable": self.most_probable_cost / total,
            "loss_best_constant": float(self.constant_costs.min()) / total,
            "best_constant_action": loss.actions[int(self.constant_costs.argmin())],
            "actions": _labelled(self.actions, classes, loss.actions),
        }

    def _calibration_table(self) -> list[dict[str, float]]:
        """Return the mean stated probability and the observed frequency in each bin with rows."""
        table = []
        for number, (weight, stated, observed, squares) in enumerate(self.calibration.T):
            if not weight:
                continue
            row = {
                "lower": number / _N_BINS,
                "upper": (number + 1) / _N_BINS,
                "count": as_count(weight),
                "predicted": float(stated / weight),
                "observed": float(observed / weight),
            }
            if self._is_reweighted:
                row["effective_count"] = float(weight**2 / squares)
            table.append(row)
        return table


def class_rankings(log_proba: Matrix, y: Indices, weight: Vector) -> tuple[Ranking, ...]:
    """Rank the rows by the event's log odds or, of more classes, by each one's log probability."""
    n_classes = log_proba.shape[1]
    if n_classes == 2:
        return (Ranking.of(log_proba[:, 1] - log_proba[:, 0], y == 1, weight),)
    return tuple(Ranking.of(log_proba[:, k], y == k, weight, n_classes) for k in range(n_classes))


def prior_factors(priors: Vector, counts: Vector, classes: Sequence[object]) -> Vector:
    """Return the factors on each class's rows that bring these counts to the priors."""
    if absent := [
        quoted(classes[k]) for k in np.flatnonzero((counts == 0) & (priors > 0)).tolist()
    ]:
        raise InputError(
            f"These rows hold none of {listing(absent)}, so they can't be reweighted to priors. "
            "Score rows of every class."
        )
    return priors * counts.sum() / or_one(counts)


def _labelled(
    counts: Matrix, rows: Sequence[Hashable], columns: Sequence[Hashable]
) -> dict[Hashable, dict[Hashable, float]]:
    """Return a matrix of counts as {row label: {column label: count}}."""
    return {
        label: dict(zip(columns, map(as_count, row), strict=True))
        for label, row in zip(rows, counts, strict=True)
    }
