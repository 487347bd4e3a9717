"""This module computes Cox's partial likelihood and its derivatives, with Efron's rule for ties.

A row's risk is w exp(η). At an event time, let R be the total risk of the rows at risk, and T that
of the d rows whose event it is. Efron's rule has a term for each j from 0 to d - 1, in which the
share f = j / d of the tied rows has left, and the total at risk is S = R - f T. Then

    log likelihood = Σ over events of w η - Σ over terms of c log S,

where a term's count c is the tied rows' weight over the number of terms. A whole weight is a count,
so an event of weight 2 is two tied events. Times that differ only by rounding are tied too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, capped_exp
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.bounds import ROUNDING, Bounds, is_exact, starts_of_ties

_MOST_TERMS = 2**22  # of Efron's in all, past which a long run of ties takes the midpoint rule
FARTHEST = 300.0  # the largest size of a log risk, so that the square of a risk is still a float
_SAFE = 260.0  # the size of the log of a total risk that clipping at FARTHEST hasn't touched
_BAND = 16.0  # the span of logs within which a difference of running totals keeps enough digits


def _bands(logs: Vector) -> Iterator[Mask]:
    """Yield masks that split terms into sets of like size, so that a vast one swamps no others."""
    numbers = ((logs - logs.min()) / _BAND).astype(np.intp)
    return (numbers == number for number in np.flatnonzero(np.bincount(numbers)))


@dataclass(frozen=True)
class EventTimes:
    """The distinct times of events in each stratum, one stratum after another."""

    times: tuple[Vector, ...]  # for each stratum, in rising order

    @cached_property
    def edges(self) -> Indices:
        """Return where each stratum's times start in the joint list, and then where it ends."""
        return np.cumsum([0, *map(len, self.times)])

    def passed(self, times: Vector, strata: Indices) -> Indices:
        """Count the event times up to each time in its stratum, plus those of earlier strata."""
        times = times * (1 + ROUNDING)
        if len(self.times) == 1:
            return np.searchsorted(self.times[0], times, side="right")
        counts = np.empty(len(times), np.intp)
        order = np.argsort(strata, kind="stable")
        members = np.split(order, np.searchsorted(strata[order], np.arange(1, len(self.times))))
        for event_times, start, rows in zip(self.times, self.edges, members, strict=False):
            counts[rows] = start + np.searchsorted(event_times, times[rows], side="right")
        return counts

    def running(self, values: Array, *, backwards: bool = False) -> Array:
        """Return cumulative sums over the event times, on the last axis, within each stratum."""
        step = -1 if backwards else 1
        by_stratum = np.split(values, self.edges[1:-1], axis=-1)
        return np.concatenate(
            [run[..., ::step].cumsum(axis=-1)[..., ::step] for run in by_stratum], axis=-1
        )


@dataclass(frozen=True)
class RiskSpans:
    """The run of event times at which each row is at risk: those after `before`, up to `last`.

    Times are numbered from 1 in the joint list, and 0 stands for none in the row's stratum.
    """

    before: Indices  # (rows,), or empty if no row enters late
    last: Indices  # (rows,)
    events: Indices  # the rows that end in an event

    @staticmethod
    def of(times: EventTimes, bounds: Bounds, strata: Indices) -> RiskSpans:
        """Place each row's entry and end among the event times of its stratum."""

        def within_stratum(values: Vector) -> Indices:
            passed = times.passed(values, strata)
            return np.where(passed > times.edges[strata], passed, 0)

        late = np.isfinite(bounds["entry"]).any()
        before = within_stratum(bounds["entry"]) if late else np.zeros(0, np.intp)
        last = within_stratum(bounds["low"])
        events = np.flatnonzero(is_exact(bounds))
        if late:  # a span that is shorter than the rounding is still at risk of its own event
            brief = events[(before[events] == last[events]) & (last[events] > 0)]
            before[brief] = np.where(
                last[brief] - 1 > times.edges[strata[brief]], last[brief] - 1, 0
            )
        return RiskSpans(before, last, events)

    def over(self, running: Array) -> Array:
        """Return each row's sum over its span, from cumulative sums that are (..., event times)."""
        padded = np.concatenate([np.zeros((*running.shape[:-1], 1)), running], axis=-1)
        to_last = padded.take(self.last, axis=-1)
        return to_last - padded.take(self.before, axis=-1) if len(self.before) else to_last


@dataclass(frozen=True)
class RiskSets:
    """All that the partial likelihood needs of the rows, apart from their linear predictors."""

    times: EventTimes
    spans: RiskSpans
    columns: Matrix  # [1, x] transposed: (1 + slopes, rows)
    weight: Vector  # (rows,)
    # These have an entry for each of Efron's terms.
    term_times: Indices  # its event time, numbered from 0
    fractions: Vector  # f, the share of the tied rows that has left
    counts: Vector  # c

    @staticmethod
    def of(x: Matrix, bounds: Bounds, strata: Indices, n_strata: int, weight: Vector) -> RiskSets:
        """Find the event times of some rows, each row's span among them, and Efron's terms."""
        events = np.flatnonzero(is_exact(bounds))
        order = events[np.argsort(strata[events], kind="stable")]
        by_stratum = np.split(
            bounds["low"][order], np.searchsorted(strata[order], np.arange(1, n_strata))
        )
        times = EventTimes(tuple(run[starts_of_ties(run)] for run in map(np.unique, by_stratum)))
        spans = RiskSpans.of(times, bounds, strata)
        n_times = times.edges[-1]
        places, event_weights = spans.last[events] - 1, weight[events]
        totals = np.bincount(places, event_weights, n_times)
        if (event_weights == np.rint(event_weights)).all():
            n_tied = totals
        else:
            n_tied = np.bincount(places, minlength=n_times)
        n_terms = np.minimum(n_tied, max(_MOST_TERMS // n_times, 64)).astype(np.intp)
        term_times = np.repeat(np.arange(n_times), n_terms)
        j = np.arange(len(term_times)) - (n_terms.cumsum() - n_terms)[term_times]
        # This is j / d if every tied event has a term, and otherwise the midpoint of a run of them.
        fractions = (j + 0.5) / n_terms[term_times] - 0.5 / n_tied[term_times]
        columns = np.vstack([np.ones(len(x)), x.T])
        counts = (totals / n_terms)[term_times]
        return RiskSets(times, spans, columns, weight, term_times, fractions, counts)

    @property
    def n_slopes(self) -> int:
        return len(self.columns) - 1

    def moved(self, shift: Vector) -> RiskSets:
        """Return the same with `shift` added to the columns of x."""
        return replace(self, columns=self.columns + np.append(0.0, shift)[:, None])

    def with_slopes(self, offset: Vector, slopes: Vector) -> RiskSums:
        """Return the sums over the risk sets, where η is this offset plus x @ slopes."""
        return self.at(offset + slopes @ self.columns[1:])

    def at(self, eta: Vector) -> RiskSums:
        """Return the sums over the risk sets at these linear predictors."""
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
        """Sum values over the rows at risk at each time: from (k, rows) to (k, event times)."""
        spans, size = self.spans, self.times.edges[-1] + 1
        leaving = by_level(spans.last, size, values)
        if len(spans.before):
            leaving -= by_level(spans.before, size, values)
        return self.times.running(leaving[:, 1:], backwards=True)


@dataclass(frozen=True)
class RiskSums:
    """The sums over the risk sets at one value of η, and what follows from them.

    Where a method takes `by_time`, each event time's contribution is multiplied by that. The test
    of proportional hazards needs it.
    """

    sets: RiskSets
    eta: Vector  # (rows,)
    risks: Vector  # (rows,): w exp(η), with η clipped at FARTHEST
    at_risk: Matrix  # (1 + slopes, event times): the sums of risk × [1, x] over the rows at risk
    tied: Matrix  # the same over the rows that have their event then

    @cached_property
    def _totals(self) -> Vector:
        """Return S = R - f T for each of Efron's terms, kept above 0."""
        sets = self.sets
        totals = self.at_risk[0, sets.term_times] - sets.fractions * self.tied[0, sets.term_times]
        return np.maximum(totals, 1e-150)

    def efron(self, of_gone: int, of_total: int) -> Vector:
        """Return Σ c f^of_gone / S^of_total over the terms of each event time.

        The powers (0, 0) give the events, and (0, 1) the steps of the cumulative baseline hazard.
        """
        sets = self.sets
        terms = sets.counts * sets.fractions**of_gone / self._totals**of_total
        return np.asarray(np.bincount(sets.term_times, terms, self.tied.shape[1]), float)

    @property
    def log_likelihood(self) -> float:
        """Return the log partial likelihood, or -inf where clipping the risks would falsify it.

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
        """Return the sums of `efron` with each term times m: (slopes, event times).

        m is the mean of x, weighted by risk, over the rows that the term takes to be at risk.
        """
        on_all = self.efron(of_gone, of_total + 1)
        on_tied = self.efron(of_gone + 1, of_total + 1)
        return on_all * self.at_risk[1:] - on_tied * self.tied[1:]

    def expected(self, by_time: Vector | float = 1.0) -> Vector:
        """Return each row's expected events: its risk times the baseline hazard over its span."""
        spans = self.sets.spans
        steps = self.efron(0, 1)
        hazards = np.zeros(len(self.risks))
        for band in _bands(np.log(steps)):
            hazards += spans.over(self.sets.times.running(by_time * steps * band))
        # At the time of its own event, a row is only 1 - f at risk.
        hazards[spans.events] -= (by_time * self.efron(1, 1))[spans.last[spans.events] - 1]
        return hazards * self.risks

    @property
    def row_eta(self) -> Vector:
        """The η of each of the table's rows, which a subclass may have cut into parts."""
        return self.eta

    @property
    def row_expected(self) -> Vector:
        """The expected events of each of those rows."""
        return self.expected()

    def gradient(self, by_time: Vector | float = 1.0) -> Vector:
        """Return the gradient in the slopes: Σ over events of w x - Σ over terms of c m."""
        sets, events = self.sets, self.sets.spans.events
        by_event = (
            by_time if np.ndim(by_time) == 0 else np.take(by_time, sets.spans.last[events] - 1)
        )
        observed = sets.columns[1:].take(events, axis=1) @ (sets.weight[events] * by_event)
        return observed - (self.means(0, 0) * by_time).sum(axis=1)

    def information(self, by_time: Vector | float = 1.0) -> Matrix:
        """Return minus the Hessian: Σ over rows of expected × x xᵀ - Σ over terms of c m mᵀ."""
        x, at_risk, tied = self.sets.columns[1:], self.at_risk[1:], self.tied[1:]
        # m is (at_risk - f tied) / S, so m mᵀ has terms in 1, f and f².
        constant, linear, quadratic = (by_time * self.efron(power, 2) for power in range(3))
        mean_products = (at_risk * constant - tied * linear) @ at_risk.T
        mean_products -= (at_risk * linear - tied * quadratic) @ tied.T
        return (x * self.expected(by_time)) @ x.T - mean_products

    def row_gradients(self) -> RowGradients:
        """Return the sums from which each row's score residual follows."""
        times = self.sets.times
        steps = np.vstack([self.efron(0, 1), self.means(0, 1)])
        spared = np.vstack([self.efron(1, 1), self.means(1, 1)])
        counts = self.efron(0, 0)
        of_baseline = [times.running(self.efron(0, 2)), self.efron(1, 2), steps[0] / counts]
        return RowGradients(
            times, times.running(steps), spared, self.means(0, 0) / counts, np.array(of_baseline)
        )


@dataclass(frozen=True)
class RowGradients:
    """Sums by event time that give each row's part of the gradient, for a sandwich covariance."""

    times: EventTimes
    running: Matrix  # (1 + slopes, event times): cumulative sums of the hazard's steps × [1, m]
    spared: Matrix  # the part of one such step that a row is spared at the time of its own event
    means: Matrix  # (slopes, event times): m, averaged over each time's terms
    # By event time: the cumulative sum of c / S², what is spared of it, and the mean of 1 / S.
    of_baseline: Matrix

    def in_columns(self, change: Matrix) -> RowGradients:
        """Return the same sums for the columns `x @ change`."""
        running, spared = (
            np.vstack([sums[:1], change.T @ sums[1:]]) for sums in (self.running, self.spared)
        )
        return replace(self, running=running, spared=spared, means=change.T @ self.means)

    def of(self, x: Matrix, eta: Vector, bounds: Bounds, strata: Indices) -> Matrix:
        """Return the score residuals of some fitted rows, for a weight of 1: (rows, slopes).

        A row's is x - m at its event, if it has one, less exp(η) Σ (x - m) dΛ over its span, where
        dΛ is a step of the cumulative baseline hazard.
        """
        spans = RiskSpans.of(self.times, bounds, strata)
        event_places = spans.last[spans.events] - 1
        sums = spans.over(self.running)
        sums[:, spans.events] -= self.spared[:, event_places]
        residuals = (sums[1:] - x.T * sums[0]) * capped_exp(eta)
        residuals[:, spans.events] += x.T[:, spans.events] - self.means[:, event_places]
        return residuals.T

    def on_baseline(self, ends: Indices, eta: Vector, bounds: Bounds, strata: Indices) -> Matrix:
        """Return the derivative, in each row's weight, of its baseline's gain in runs of steps.

        `ends` is (strata, runs + 1), and counts the stratum's event times up to each run's ends.
        The derivative is the integral of dM / S, for the row's martingale M.
        """
        spans, origins = RiskSpans.of(self.times, bounds, strata), self.times.edges[strata]
        start = np.maximum(spans.before, origins) if len(spans.before) else origins
        ends = ends[strata] + origins[:, None]
        reached = np.clip(ends, start[:, None], np.maximum(spans.last, start)[:, None])
        running, spared, of_event = np.pad(self.of_baseline, ((0, 0), (1, 0)))
        risks, last = capped_exp(eta), spans.last[spans.events]
        derivatives = -risks[:, None] * np.diff(running[reached * (reached > origins[:, None])])
        run_of_event = (ends[spans.events, 1:] < last[:, None]).sum(axis=1)
        derivatives[spans.events, run_of_event] += (
            of_event[last] + risks[spans.events] * spared[last]
        )
        return derivatives
