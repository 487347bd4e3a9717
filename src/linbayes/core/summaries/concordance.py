"""This module computes Harrell's concordance index for censored responses, in O(n log n) time."""

from __future__ import annotations

import math

import numpy as np

from linbayes.common.arrays import Indices, Vector
from linbayes.core.summaries.bounds import Bounds, is_exact, with_ties


def concordance(risk: Vector, bounds: Bounds, strata: Indices, weight: Vector) -> float:
    """Return the share of comparable pairs in which the row of higher risk has its event first.

    A pair is comparable if it is in one stratum, and one row was still at risk when the other had
    had its event. A tie in risk counts as a half. With no such pair, the result is NaN.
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
    # Rows of one risk may differ in their last digits, by the way that they were summed.
    risk = np.rint(risk[rows] / (1e-12 * np.abs(risk).max() or 1.0))
    orders = [np.argsort(risk)]
    if (np.diff(risk[orders[0]]) == 0).any():  # ties are broken both ways, and averaged
        orders = [np.lexsort((sign * keys, risk)) for sign in (1, -1)]
    if strata.any():
        orders = [order[np.argsort(keys[order] >> n_bits, kind="stable")] for order in orders]
    agreeing = [_inversions(keys[order], later[order], earlier[order], n_bits) for order in orders]
    return float(np.mean(agreeing) / pairs) if pairs > 1e-9 * weight.max() ** 2 else math.nan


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
