"""This module computes Harrell's concordance index for censored responses, in O(n log n) time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Rows, Vector
from linbayes.core.summaries.bounds import Bounds, is_exact, with_ties
from linbayes.core.summaries.varying import VaryingRatios


def share_of_pairs(counts: Vector, weight: Vector) -> float:
    """Return the concordance from those two counts, or NaN if no pair of these rows counts."""
    return float(counts[0] / counts[1]) if counts[1] > 1e-9 * weight.max() ** 2 else math.nan


def _rounded(risk: Vector) -> Vector:
    """Tie the rows of one risk, which may differ in their last digits by how they were summed."""
    return np.rint(risk / (1e-12 * np.abs(risk).max() or 1.0))


def concordant_pairs(risk: Vector, bounds: Bounds, strata: Indices, weight: Vector) -> Vector:
    """Count the pairs in which the row of higher risk has its event first, and then all that count.

    A pair is comparable if it is in one stratum, and one row was still at risk when the other had
    had its event. A tie in risk counts as a half.
    """
    bounds = with_ties(bounds)
    exact, rows = is_exact(bounds), np.arange(len(risk))
    late = rows[np.isfinite(bounds["entry"])]
    banded = rows[~exact & np.isfinite(bounds["high"])]
    # Each row makes a record at its lower bound. A row that enters late is one that was always at
    # risk, less one that left at its entry. An event within an interval has come by its upper end.
    times = np.concatenate([bounds["low"], bounds["entry"][late], bounds["high"][banded]])
    outlasts = np.concatenate(
        [~exact, np.ones(len(late), dtype=bool), np.zeros(len(banded), dtype=bool)]
    )
    # A record has one weight as the later of a pair, and another as the earlier.
    later = np.concatenate([weight, -weight[late], np.zeros(len(banded))])
    earlier = np.concatenate([weight * exact, np.zeros(len(late)), weight[banded]])
    rows = np.concatenate([rows, late, banded])
    # Keys order the records by stratum, then by time, and then with events first.
    keys = 2 * np.unique(times, return_inverse=True)[1] + outlasts
    n_bits = int(keys.max()).bit_length()
    keys |= strata[rows] << n_bits
    pairs = _comparable_pairs(keys, later, earlier, n_bits)
    risk = _rounded(risk)[rows]
    orders = [np.argsort(risk)]
    if (np.diff(risk[orders[0]]) == 0).any():  # ties are broken both ways, and averaged
        orders = [np.lexsort((sign * keys, risk)) for sign in (1, -1)]
    if strata.any():
        orders = [order[np.argsort(keys[order] >> n_bits, kind="stable")] for order in orders]
    agreeing = [_inversions(keys[order], later[order], earlier[order], n_bits) for order in orders]
    return np.array([np.mean(agreeing), pairs])


@dataclass(frozen=True)
class RiskShifts:
    """What each period adds to some rows' risks, which is z @ curves."""

    varying: VaryingRatios
    z: Matrix
    curves: Matrix

    @staticmethod
    def of(varying: VaryingRatios, x: Rows, coefficients: Vector) -> RiskShifts:
        return RiskShifts(varying, varying.z(x), varying.curves(coefficients[varying.places]))

    def concordant_pairs(
        self, risk: Vector, bounds: Bounds, strata: Indices, weight: Vector
    ) -> Vector:
        """Count the same, where a pair is judged by its risks at the time of the earlier event."""
        first, last = self.varying.first_and_last(bounds)
        enters = np.isfinite(bounds["entry"]) & (first < last)
        # The rows that enter or end within a period are compared as a stratum of their own.
        rows = np.append(np.arange(len(risk)), np.flatnonzero(enters))
        periods, parts = np.append(last, first[enters]), bounds[rows]
        parts["entry"][: len(risk)][first < last] = -np.inf
        parts["high"][len(risk) :] = np.inf
        risks = risk[rows] + np.einsum("rs,sr->r", self.z[rows], self.curves[:, periods])
        cells = strata[rows] * self.varying.n_periods + periods
        counts = concordant_pairs(risks, parts, cells, weight[rows])
        # The others outlast all its events.
        is_event, first = is_exact(bounds), first + enters
        for period in np.unique(last[is_event]):
            events = np.flatnonzero(is_event & (last == period))
            rows = np.append(events, np.flatnonzero((first <= period) & (period < last)))
            risks = _rounded(risk[rows] + self.z[rows] @ self.curves[:, period])
            counts += _with_earlier_events(risks, strata[rows], weight[rows], len(events))
        return counts


def _with_earlier_events(risk: Vector, strata: Indices, weight: Vector, n_events: int) -> Vector:
    """Count the pairs of one of the first rows, which have events, and one of the later ones."""
    keys = strata + 1j * risk if strata.any() else risk  # which sort by stratum, and then by risk
    distinct, of_events = np.unique(keys[:n_events], return_inverse=True)
    tied = np.bincount(of_events, weight[:n_events])
    by_stratum = np.bincount(strata[:n_events], weight[:n_events], strata.max() + 1)
    keys, strata, weight = keys[n_events:], strata[n_events:], weight[n_events:]
    places = np.searchsorted(distinct, keys)
    at_least = by_stratum.cumsum()[strata] - np.append(0.0, tied.cumsum())[places]
    places = np.minimum(places, len(distinct) - 1)
    agreeing = at_least - (distinct[places] == keys) * tied[places] / 2
    return np.array([weight @ agreeing, weight @ by_stratum[strata]])


def _comparable_pairs(keys: Indices, later: Vector, earlier: Vector, n_bits: int) -> float:
    """Return Σ later[j] earlier[i] over the pairs in one stratum with keys[j] > keys[i].

    A key's stratum is in the bits above its lowest `n_bits`.
    """
    distinct, places = np.unique(keys, return_inverse=True)
    totals = np.bincount(places, later).cumsum()
    last_in_stratum = np.searchsorted(distinct, ((distinct >> n_bits) + 1) << n_bits) - 1
    return float(np.bincount(places, earlier) @ (totals[last_in_stratum] - totals))


def _inversions(keys: Indices, later: Vector, earlier: Vector, n_bits: int) -> float:
    """Return Σ later[j] earlier[i] over the pairs in one stratum with j < i and keys[j] > keys[i].

    The records must be grouped by stratum. This is a radix sort from the highest bit down, which
    counts each pair at the first bit where its keys differ. Keys that agree so far stay together,
    in their first order.
    """
    total = 0.0
    for bit in reversed(range(n_bits)):
        high = (keys >> bit) & 1 > 0
        counted, asking = np.where(high, later, 0.0), np.where(high, 0.0, earlier)
        sums, prefixes = counted.cumsum(), keys >> (bit + 1)
        starts = np.append(0, np.flatnonzero(prefixes[1:] != prefixes[:-1]) + 1)
        total += asking @ sums - np.add.reduceat(asking, starts) @ (sums - counted)[starts]
        order = np.concatenate([np.flatnonzero(~high), np.flatnonzero(high)])
        keys, later, earlier = keys[order], later[order], earlier[order]
    return total
