"""This module scores the predictions of competing risks: each hazard, and each incidence."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, or_one
from linbayes.common.labels import label_of
from linbayes.core.decision.loss import Loss
from linbayes.core.decision.scores import ClassScores, Report
from linbayes.core.decision.survival_scores import (
    CensoredScores,
    concordance_within,
    known_at,
    product_limit,
)
from linbayes.core.summaries.bounds import Bounds, is_exact
from linbayes.errors import InputError

_OF_A_LOSS = ("loss", "loss_most_probable", "loss_best_constant", "best_constant_action", "actions")


class Subjects(NamedTuple):
    """What was predicted of some subjects at their entry, and what became of them."""

    bounds: Bounds  # whose event is one of any cause
    causes: Indices  # the number of each one's cause, where it has one
    weight: Vector
    chances: Array  # (subjects, times, causes and then none)
    costs: Array  # (subjects, causes and then none, actions), with no actions if there is no loss

    def outcomes(self, time: float) -> tuple[Vector, Indices]:
        """Return each subject's weight in a score at this time, and its state then."""
        shares, failed = known_at(time, self.bounds, self.weight)
        return shares, np.where(failed, self.causes, self.chances.shape[2] - 1)


@dataclass(frozen=True)
class CauseScores:
    """The scored rows of each cause's hazard, and the subjects' incidences."""

    hazards: tuple[CensoredScores, ...]
    batches: tuple[Subjects, ...]

    def merge(self, other: CauseScores) -> CauseScores:
        hazards = tuple(map(CensoredScores.merge, self.hazards, other.hazards))
        return CauseScores(hazards, self.batches + other.batches)

    def report(self, outcomes: Sequence[str], times: Sequence[float], loss: Loss | None) -> Report:
        """Return the scores by name. `outcomes` name the causes, and last the lack of any."""
        by_cause = [scores.report((), events=True) for scores in self.hazards]
        report: Report = {
            name: sum(scores[name] for scores in by_cause) for name in ("n_events", "log_score")
        }
        shares = [scores["concordance"] for scores in by_cause]
        report |= self._concordances(outcomes, shares)
        subjects = Subjects._make(map(np.concatenate, zip(*self.batches, strict=True)))
        for at, time in enumerate(times):
            weight, states = subjects.outcomes(time)
            known, total = weight > 0, weight.sum() or math.nan
            errors = subjects.chances[known, at] - np.eye(len(outcomes))[states[known]]
            *briers, of_none = (weight[known] @ errors**2 / total).tolist()
            report[f"brier_{label_of(time)}"] = of_none
            for name, brier in zip(outcomes, briers, strict=False):
                report[f"brier_{name}_by_{label_of(time)}"] = brier
        return report if loss is None else report | _costs(subjects, outcomes, times[0], loss)

    def ranking(self, outcomes: Sequence[str], by_fit: Sequence[CauseScores]) -> Report:
        """Return the concordances of the pairs of rows that one and the same fit scored."""
        shares = [
            concordance_within([fit.hazards[cause] for fit in by_fit]) if by_fit else math.nan
            for cause in range(len(self.hazards))
        ]
        return self._concordances(outcomes, shares)

    def _concordances(self, names: Sequence[str], shares: list[float]) -> Report:
        """Name each hazard's concordance, after their mean over the events."""
        counts = np.array([scores.n_events for scores in self.hazards]) * np.isfinite(shares)
        mean = counts @ np.nan_to_num(shares) / (counts.sum() or math.nan)
        each = {f"concordance_{name}": share for name, share in zip(names, shares, strict=False)}
        return {"concordance": float(mean), **each}


def _costs(subjects: Subjects, outcomes: Sequence[str], time: float, loss: Loss) -> Report:
    """Return what the actions would have cost, from the subjects whose outcome is known."""
    weight, states = subjects.outcomes(time)
    chances = subjects.chances[:, 0]
    known = weight > 0
    if not known.any() or np.isnan(chances[known]).any():
        raise InputError(
            f"Too few rows were watched until {time:g} to tell what the actions would have cost. "
            "Give an earlier time."
        )
    # The known subjects stand for all that had entered by then.
    weight *= subjects.weight[subjects.bounds["entry"] < time].sum() / weight.sum()
    log_chances = np.log(np.maximum(chances[known], 1e-300))
    scores = ClassScores.of(log_chances, states[known], weight[known], subjects.costs[known])
    report = scores.report(outcomes, loss)
    return {name: report[name] for name in _OF_A_LOSS}


def aalen_johansen(bounds: Bounds, weight: Vector, is_of_cause: Mask) -> Matrix:
    """Return a cause's incidence as two rows: the times at which rows end, and its value there.

    Each fall of Kaplan and Meier's curve, for an event of any cause, is shared among its events.
    """
    times, lasting = product_limit(bounds, weight)
    places = np.searchsorted(times, bounds["low"])
    marks = is_exact(bounds), is_of_cause
    of_any, of_cause = (np.bincount(places, weight * mark).astype(np.float64) for mark in marks)
    return np.array([times, (-np.diff(lasting, prepend=1.0) * of_cause / or_one(of_any)).cumsum()])
