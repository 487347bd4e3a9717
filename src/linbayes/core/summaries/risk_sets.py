"""Cox's partial likelihood with Efron's ties, from sums over the rows at risk at each event.

A weight is a count, so an event of weight 2 is two tied events. Times that differ only by
rounding are tied too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector, capped_exp
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.bounds import ROUNDING, Bounds, is_exact, starts_of_ties

_MOST_TERMS = 2**22  # past which a long run of ties is summed by the midpoint rule
FARTHEST = 300.0  # the largest size of a log risk, so that the square of a risk is still a float
_SAFE = 260.0  # the size of the log of a total risk that clipping at FARTHEST hasn't touched
_BAND = 16.0  # the span of logs within which a difference of running totals keeps enough digits


def _bands(logs: Vector) -> Iterator[Mask]:
    """Split terms into sets of like size, so that a vast one doesn't swamp the rest."""
    numbers = ((logs - logs.min()) / _BAND).astype(np.intp)
    return (numbers == number for number in np.flatnonzero(np.bincount(numbers)))


@dataclass(frozen=True)
class EventTimes:
    """The distinct times of events in each stratum, one stratum after another."""

    times: tuple[Vector, ...]

    @cached_property
    def edges(self) -> Indices:
        return np.cumsum([0, *map(len, self.times)])

    def passed(self, times: Vector, strata: Indices) -> Indices:
        """How many of them come at or before each time, with those of earlier strata."""
        times = times * (1 + ROUNDING)
        if len(self.times) == 1:
            return np.searchsorted(self.times[0], times, side="right")
        found, order = np.empty(len(times), np.intp), np.argsort(strata, kind="stable")
        runs = np.split(order, np.searchsorted(strata[order], np.arange(1, len(self.times))))
        for own, start, rows in zip(self.times, self.edges, runs, strict=False):
            found[rows] = start + np.searchsorted(own, times[rows], side="right")
        return found

    def running(self, values: Array, *, backwards: bool = False) -> Array:
        """Totals along the last axis, within each stratum."""
        step = -1 if backwards else 1
        parts = np.split(values, self.edges[1:-1], axis=-1)
        return np.concatenate([p[..., ::step].cumsum(axis=-1)[..., ::step] for p in parts], axis=-1)


@dataclass(frozen=True)
class Spans:
    """For each row, the first and the last of the event times at which it is at risk.

    They count from 1, and 0 stands for none.
    """

    before: Indices  # the one before the first
    last: Indices
    events: Indices  # the rows that end in an event

    @staticmethod
    def of(times: EventTimes, bounds: Bounds, strata: Indices) -> Spans:
        def within_stratum(values: Vector) -> Indices:
            passed = times.passed(values, strata)
            return np.where(passed > times.edges[strata], passed, 0)

        late = np.isfinite(bounds["entry"]).any()
        before = within_stratum(bounds["entry"]) if late else np.zeros(0, np.intp)
        last, events = within_stratum(bounds["low"]), np.flatnonzero(is_exact(bounds))
        if late:  # a span that is shorter than the rounding is still at risk of its own event
            brief = events[(before[events] == last[events]) & (last[events] > 0)]
            before[brief] = np.where(
                last[brief] - 1 > times.edges[strata[brief]], last[brief] - 1, 0
            )
        return Spans(before, last, events)

    def over(self, running: Array) -> Array:
        """For each row, the sum over its span, from running totals on the last axis."""
        padded = np.concatenate([np.zeros((*running.shape[:-1], 1)), running], axis=-1)
        found = padded.take(self.last, axis=-1)
        return found - padded.take(self.before, axis=-1) if len(self.before) else found


@dataclass(frozen=True)
class RiskSets:
    times: EventTimes
    spans: Spans
    columns: Matrix  # [1, x], by column
    weight: Vector
    # Efron's terms: the time of each, the share of the tied rows that has left, and its count.
    of_term: Indices
    gone: Vector
    counts: Vector

    @staticmethod
    def of(x: Matrix, bounds: Bounds, strata: Indices, n_strata: int, weight: Vector) -> RiskSets:
        seen = np.flatnonzero(is_exact(bounds))
        order = seen[np.argsort(strata[seen], kind="stable")]
        runs = np.split(
            bounds["low"][order], np.searchsorted(strata[order], np.arange(1, n_strata))
        )
        times = EventTimes(tuple(run[starts_of_ties(run)] for run in map(np.unique, runs)))
        spans, size = Spans.of(times, bounds, strata), times.edges[-1]
        places, own = spans.last[seen] - 1, weight[seen]
        totals = np.bincount(places, own, size)
        ties = totals if (own == np.rint(own)).all() else np.bincount(places, minlength=size)
        n_terms = np.minimum(ties, max(_MOST_TERMS // size, 64)).astype(np.intp)
        of_term = np.repeat(np.arange(size), n_terms)
        numbers = np.arange(len(of_term)) - (n_terms.cumsum() - n_terms)[of_term]
        gone = (numbers + 0.5) / n_terms[of_term] - 0.5 / ties[of_term]
        columns = np.vstack([np.ones(len(x)), x.T])
        return RiskSets(times, spans, columns, weight, of_term, gone, (totals / n_terms)[of_term])

    def at(self, eta: Vector) -> RiskSums:
        spans, size = self.spans, self.times.edges[-1] + 1
        clipped = np.clip(eta, -FARTHEST, FARTHEST)
        risks = self.weight * np.exp(clipped)
        weighted = self.columns * risks
        if len(spans.before) and np.ptp(clipped) > _BAND:
            at_risk = np.zeros((len(weighted), size - 1))
            for band in _bands(clipped):
                sums = self._at_risk(np.vstack([weighted * band, band]))
                at_risk += sums[:-1] * (sums[-1] > 0)  # with none at risk, the sum is rounding
        else:
            at_risk = self._at_risk(weighted)
        tied = by_level(spans.last[spans.events], size, weighted.take(spans.events, axis=1))[:, 1:]
        return RiskSums(self, eta, risks, at_risk, tied)

    def _at_risk(self, values: Matrix) -> Matrix:
        """Return the sums of these values over the rows at risk, by time."""
        spans, size = self.spans, self.times.edges[-1] + 1
        leaving = by_level(spans.last, size, values)
        if len(spans.before):
            leaving -= by_level(spans.before, size, values)
        return self.times.running(leaving[:, 1:], backwards=True)


@dataclass(frozen=True)
class RiskSums:
    sets: RiskSets
    eta: Vector
    risks: Vector
    at_risk: Matrix  # sums of risk times [1, x], by time
    tied: Matrix  # and over the rows that have their event then

    @cached_property
    def _totals(self) -> Vector:
        sets = self.sets
        found = self.at_risk[0, sets.of_term] - sets.gone * self.tied[0, sets.of_term]
        return np.maximum(found, 1e-150)

    def efron(self, of_gone: int, of_total: int) -> Vector:
        """By time, the sum of the share gone and of 1 over the total at risk, to these powers."""
        sets = self.sets
        terms = sets.counts * sets.gone**of_gone / self._totals**of_total
        return np.asarray(np.bincount(sets.of_term, terms, self.tied.shape[1]), float)

    @property
    def log_likelihood(self) -> float:
        """The log partial likelihood, or -inf where clipping the risks would falsify it.

        Clipping is harmless where the row that has the event holds all of the risk at that time.
        """
        spans = self.sets.spans
        eta = self.eta[spans.events]
        if np.abs(self.eta).max() > FARTHEST:
            totals = self.at_risk[0, spans.last[spans.events] - 1]
            holds_all = self.risks[spans.events] >= (1 - 1e-12) * totals
            is_safe = (totals > math.exp(-_SAFE)) & (totals < math.exp(_SAFE))
            if not (holds_all | is_safe).all():
                return -math.inf
            eta = np.where(holds_all, np.clip(eta, -FARTHEST, FARTHEST), eta)
        return float(self.sets.weight[spans.events] @ eta - self.sets.counts @ np.log(self._totals))

    def means(self, of_gone: int, of_total: int) -> Matrix:
        """The same times the mean of x over the rows at risk."""
        whole, gone = (self.efron(of_gone + more, of_total + 1) for more in (0, 1))
        return whole * self.at_risk[1:] - gone * self.tied[1:]

    def expected(self, by_time: Vector | float = 1.0) -> Vector:
        """Each row's events, with each time counting for so much."""
        spans, steps = self.sets.spans, self.efron(0, 1)
        found = np.zeros(len(self.risks))
        for band in _bands(np.log(steps)):
            found += spans.over(self.sets.times.running(by_time * steps * band))
        found[spans.events] -= (by_time * self.efron(1, 1))[spans.last[spans.events] - 1]
        return found * self.risks

    def gradient(self, by_time: Vector | float = 1.0) -> Vector:
        sets, events = self.sets, self.sets.spans.events
        counted = (
            by_time if np.ndim(by_time) == 0 else np.take(by_time, sets.spans.last[events] - 1)
        )
        seen = sets.columns[1:].take(events, axis=1) @ (sets.weight[events] * counted)
        return seen - (self.means(0, 0) * by_time).sum(axis=1)

    def information(self, by_time: Vector | float = 1.0) -> Matrix:
        x, at_risk, tied = self.sets.columns[1:], self.at_risk[1:], self.tied[1:]
        whole, mixed, gone = (by_time * self.efron(power, 2) for power in range(3))
        squares = (at_risk * whole - tied * mixed) @ at_risk.T - (
            at_risk * mixed - tied * gone
        ) @ tied.T
        return (x * self.expected(by_time)) @ x.T - squares

    def row_gradients(self) -> RowGradients:
        times = self.sets.times
        steps = np.vstack([self.efron(0, 1), self.means(0, 1)])
        spared = np.vstack([self.efron(1, 1), self.means(1, 1)])
        return RowGradients(
            times, times.running(steps), spared, self.means(0, 0) / self.efron(0, 0)
        )


@dataclass(frozen=True)
class RowGradients:
    """What gives each row's own part of the gradient."""

    times: EventTimes
    running: Matrix  # of the hazard, and of that times the mean of x
    spared: Matrix  # what a row is spared of those at the time of its own event
    means: Matrix

    def in_columns(self, change: Matrix) -> RowGradients:
        """For columns that are its own times this matrix."""
        running, spared = (
            np.vstack([each[:1], change.T @ each[1:]]) for each in (self.running, self.spared)
        )
        return RowGradients(self.times, running, spared, change.T @ self.means)

    def of(self, x: Matrix, eta: Vector, bounds: Bounds, strata: Indices) -> Matrix:
        """For one count of each row."""
        spans = Spans.of(self.times, bounds, strata)
        sums, own = spans.over(self.running), spans.last[spans.events] - 1
        sums[:, spans.events] -= self.spared[:, own]
        found = (sums[1:] - x.T * sums[0]) * capped_exp(eta)
        found[:, spans.events] += x.T[:, spans.events] - self.means[:, own]
        return found.T
