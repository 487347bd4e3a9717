"""Harrell's concordance: how often, of two rows, the one with more risk has its event first."""

from __future__ import annotations

import math

import numpy as np

from linbayes.core.linalg.arrays import Indices, Vector
from linbayes.core.summaries.bounds import Bounds, is_exact, with_ties


def concordance(risk: Vector, bounds: Bounds, strata: Indices, weight: Vector) -> float:
    """A pair counts if it is in one stratum, and one row was at risk when the other had its event.

    A tie in risk counts as a half.
    """
    bounds = with_ties(bounds)
    exact, rows = is_exact(bounds), np.arange(len(risk))
    late, banded = rows[np.isfinite(bounds["entry"])], rows[~exact & np.isfinite(bounds["high"])]
    # A row that enters late is one that was always at risk, less one that left at its entry.
    times = np.concatenate([bounds["low"], bounds["entry"][late], bounds["high"][banded]])
    lasts = np.concatenate(
        [~exact, np.ones(len(late), dtype=bool), np.zeros(len(banded), dtype=bool)]
    )
    keys = 2 * np.unique(times, return_inverse=True)[1] + lasts
    later = np.concatenate([weight, -weight[late], np.zeros(len(banded))])
    earlier = np.concatenate([weight * exact, np.zeros(len(late)), weight[banded]])
    rows, n_bits = np.concatenate([rows, late, banded]), int(keys.max()).bit_length()
    keys |= strata[rows] << n_bits
    pairs = _all_pairs(keys, later, earlier, n_bits)
    # Rows of one risk may differ in their last digits, by the way that they were summed.
    risk = np.rint(risk[rows] / (1e-12 * np.abs(risk).max() or 1.0))
    orders = [np.argsort(risk)]
    if (np.diff(risk[orders[0]]) == 0).any():
        orders = [np.lexsort((sign * keys, risk)) for sign in (1, -1)]
    if strata.any():
        orders = [order[np.argsort(keys[order] >> n_bits, kind="stable")] for order in orders]
    agreeing = [_out_of_order(keys[at], later[at], earlier[at], n_bits) for at in orders]
    return float(np.mean(agreeing) / pairs) if pairs > 1e-9 * weight.max() ** 2 else math.nan


def _all_pairs(keys: Indices, later: Vector, earlier: Vector, n_bits: int) -> float:
    distinct, places = np.unique(keys, return_inverse=True)
    totals = np.bincount(places, later).cumsum()
    ends = np.searchsorted(distinct, ((distinct >> n_bits) + 1) << n_bits) - 1
    return float(np.bincount(places, earlier) @ (totals[ends] - totals))


def _out_of_order(keys: Indices, later: Vector, earlier: Vector, n_bits: int) -> float:
    """The sum of later[j] earlier[i] over j before i with a greater key, a bit of it at a time.

    Keys that agree so far stay together, in their first order.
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
