"""This module scores predictions of a censored response, and keeps a few numbers for each row.

A row is a span of time. A subject whose predictors change has several, one after another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector, or_one
from linbayes.common.labels import label_of
from linbayes.core.decision.proportions import as_count
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING, Bounds, is_exact, with_ties
from linbayes.core.summaries.concordance import RiskShifts, concordant_pairs, share_of_pairs


class FollowUp(NamedTuple):
    """What became of each row's subject."""

    first: Mask  # whether the row is its subject's first span
    bounds: Bounds  # of the subject's whole follow-up; only those of first spans are read


class _ScoredRows(NamedTuple):
    """What the scores need of some rows. Each array has the rows on its first axis."""

    bounds: Bounds
    strata: Indices
    weight: Vector
    risk: Vector  # higher for a row whose event is expected sooner
    log_likelihood: Vector
    survival: Matrix  # (rows, times): the predicted chance to outlast each time, given the entry
    is_first_span: Mask
    subject_bounds: Bounds


@dataclass(frozen=True)
class CensoredScores:
    """Scored rows, from which the log score, the concordance and Brier scores follow.

    A subject's log score is the sum over its spans. Its Brier score is from its first span.
    """

    batches: tuple[_ScoredRows, ...]
    shifts: tuple[RiskShifts, ...] = ()  # by batch, where the risks vary with time

    @staticmethod
    def of(
        predictive: Predictive,
        risk: Vector,
        rows: Block,
        times: Sequence[float],
        follow_up: FollowUp | None = None,
        *,
        unlogged: bool = False,
    ) -> CensoredScores:
        """Score the rows under their predictive distribution, with Brier scores at `times`.

        With `unlogged`, the distribution and the bounds are of log y, and the log score is of y
        itself. Without `follow_up`, each row is a subject.
        """
        assert rows.bounds is not None
        survival = np.zeros((len(rows), len(times)))
        for column, time in enumerate(times):
            survival[:, column] = predictive.cdf_and_sf(np.full(len(rows), time))[1]
        entry = rows.bounds["entry"]
        if times and (late := entry > 0).any():
            survival[late] /= or_one(predictive.cdf_and_sf(np.maximum(entry, 0.0))[1][late, None])
        log_likelihood = predictive.log_density(rows.bounds)
        if unlogged:  # a density takes the Jacobian 1 / y, and a probability takes none
            log_y = np.where(is_exact(rows.bounds), rows.bounds["low"], 0.0)
            log_likelihood = log_likelihood - log_y
        if follow_up is None:
            follow_up = FollowUp(np.ones(len(rows), dtype=bool), rows.bounds)
        scored = _ScoredRows(
            bounds=rows.bounds,
            strata=rows.stratum,
            weight=rows.weighted(np.ones(len(rows))),
            risk=risk,
            log_likelihood=log_likelihood,
            survival=survival,
            is_first_span=follow_up.first,
            subject_bounds=follow_up.bounds,
        )
        return CensoredScores((scored,))

    @property
    def n_subjects(self) -> int:
        return sum(int(batch.is_first_span.sum()) for batch in self.batches)

    @property
    def n_events(self) -> float:
        return sum(float(batch.weight @ is_exact(batch.bounds)) for batch in self.batches)

    def with_shifts(self, shifts: RiskShifts) -> CensoredScores:
        """Say how the risks of one batch of rows vary with time."""
        return replace(self, shifts=(shifts,))

    def merge(self, other: CensoredScores) -> CensoredScores:
        return CensoredScores(self.batches + other.batches, self.shifts + other.shifts)

    def _pairs(self) -> Vector:
        """Count the concordant pairs, and then the comparable ones.

        Risks that vary with time are compared only where one and the same fit gave them.
        """
        if not self.shifts:
            rows = _joined(self.batches)
            return concordant_pairs(rows.risk, rows.bounds, rows.strata, rows.weight)
        by_fit: dict[bytes, list[int]] = {}
        for number, shifts in enumerate(self.shifts):
            by_fit.setdefault(shifts.curves.tobytes(), []).append(number)
        counts = np.zeros(2)
        for numbers in by_fit.values():
            rows = _joined([self.batches[number] for number in numbers])
            z = np.concatenate([self.shifts[number].z for number in numbers])
            shifts = replace(self.shifts[numbers[0]], z=z)
            counts += shifts.concordant_pairs(rows.risk, rows.bounds, rows.strata, rows.weight)
        return counts

    def report(self, times: Sequence[float], *, events: bool) -> dict[str, float]:
        """Return the scores by name, with a count of the `events` or else of the censored rows."""
        rows = _joined(self.batches)
        first, weight = rows.is_first_span, rows.weight
        if events:
            scores = {"n_events": as_count(float(weight @ is_exact(rows.bounds)))}
        else:
            scores = {"n_censored": as_count(float(weight @ ~is_exact(rows.bounds)))}
        scores["log_score"] = float(weight @ rows.log_likelihood / weight[first].sum())
        scores["concordance"] = share_of_pairs(self._pairs(), weight)
        for time, survival in zip(times, rows.survival[first].T, strict=True):
            name = f"brier_{label_of(time)}"
            scores[name] = brier(time, survival, rows.subject_bounds[first], weight[first])
        return scores


def _joined(batches: Sequence[_ScoredRows]) -> _ScoredRows:
    return _ScoredRows._make(map(np.concatenate, zip(*batches, strict=True)))


def concordance_within(fits: Sequence[CensoredScores]) -> float:
    """Return the concordance of the pairs of rows that one and the same fit scored."""
    # Pairs count only within a stratum, so each fit is given strata of its own.
    batches = [
        batch._replace(strata=batch.strata * len(fits) + number)
        for number, fit in enumerate(fits)
        for batch in fit.batches
    ]
    scores = CensoredScores(tuple(batches), tuple(shifts for fit in fits for shifts in fit.shifts))
    return share_of_pairs(scores._pairs(), np.concatenate([batch.weight for batch in batches]))


def product_limit(bounds: Bounds, weight: Vector, *, of_censoring: bool = False) -> Matrix:
    """Return Kaplan and Meier's curve as two rows: the times at which rows end, and S(t) there.

    S(t) is the product, over times up to t, of 1 - events / rows at risk. With `of_censoring` it is
    the chance of remaining uncensored. An event comes just before a censoring at the same time.
    """
    times, places = np.unique(bounds["low"], return_inverse=True)
    ending = np.bincount(places, weight)
    events = np.bincount(places, weight * is_exact(bounds))
    first_at_risk = np.searchsorted(times, bounds["entry"], side="right")
    entering = np.bincount(first_at_risk, weight, len(times) + 1)
    at_risk = entering[:-1].cumsum() - ending.cumsum() + ending
    if of_censoring:
        hazards = (ending - events) / or_one(at_risk - events)
    else:
        hazards = events / or_one(at_risk)
    return np.array([times, np.cumprod(np.maximum(1 - hazards, 0.0))])


def known_at(time: float, bounds: Bounds, weight: Vector) -> tuple[Vector, Mask]:
    """Return each row's weight in a score at some time, and whether its event had come by then.

    Rows whose state at that time is known are weighted by the inverse of their chance of remaining
    uncensored, G(entry) / G(just before min(stop, time)), after Graf and others (1999). No row has
    any weight if some event is known only to lie in an interval, or none is watched so long.
    """
    bounds = with_ties(bounds)
    had_event, entry, stop = is_exact(bounds), bounds["entry"], bounds["low"]
    ends = np.append(stop, entry)
    if len(tied := ends[np.abs(ends - time) <= ROUNDING * time]):
        time = tied.min()
    failed = had_event & (stop <= time)
    if (~had_event & np.isfinite(bounds["high"])).any() or not (stop >= time).any():
        return np.zeros(len(bounds)), failed
    times, uncensored = product_limit(bounds, weight, of_censoring=True)
    uncensored = np.append(1.0, uncensored)
    known = (failed | (stop >= time)) & (entry < time)
    at_entry = uncensored[np.searchsorted(times, entry, side="right")]
    at_exit = uncensored[np.searchsorted(times, np.minimum(stop, time))]
    return known * weight * at_entry / or_one(at_exit), failed


def brier(time: float, survival: Vector, bounds: Bounds, weight: Vector) -> float:
    """Return the Brier score of the rows' predicted chances to outlast a time, or NaN if none."""
    shares, failed = known_at(time, bounds, weight)
    errors = np.where(failed, survival, 1 - survival)[shares > 0] ** 2
    return float(shares[shares > 0] @ errors / shares.sum()) if shares.any() else math.nan
