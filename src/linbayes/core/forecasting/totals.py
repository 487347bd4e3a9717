"""This module adds up the draws of several series, whose errors are correlated.

Each series is fitted alone, so its draws are put in an order that gives them the dependence of its
past errors on the others': a Gaussian copula. The scores that set that order are the series'
errors times one random matrix, which all series share. They then have the errors' correlation,
without that matrix of every pair being formed.

Errors that persist in the sum make the series move together more, the further ahead they are. The
total's quantiles then go part of the way to the sums of the series' own quantiles, which they would
be if all moved as one. That keeps its mean, and the limits of its parts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, or_one
from linbayes.core.forecasting.outlook import recent_weights
from linbayes.core.forecasting.persistence import variance_ratios

_LATEST = 1000  # times, whose errors are used
_LEAST_RUNS = 12  # of errors that are added up, within those times
_MOST_CORRELATION = 0.9  # of two steps, at which about twice an error lasts
_MOSTLY_SEEN, _FEWEST_TIMES = 0.8, 12  # the first is a share of the sum of the series' sds


class SeriesDraws(NamedTuple):
    """One series' part in a total."""

    draws: Matrix  # with a row for each step ahead, or one for their sum
    sd: float  # of its first steps
    carried: float  # the share of an error that lasts, and so enters those of later steps
    times: Vector  # of its past errors
    surprises: Vector  # those errors, standardised

    @staticmethod
    def of(paths: Iterable[Matrix], times: Vector, surprises: Vector, summed: bool) -> SeriesDraws:
        """Take joint draws, some steps at a time, and add up the steps if they are `summed`.

        If an error's share α lasts, the first two steps have the correlation α / √(1 + α²).
        """
        kept, first = list[Matrix](), list[Vector]()
        for some in paths:
            if len(first) < 2:  # a step at which it is closed says nothing
                first += list(some[np.ptp(some, axis=1) > 0][: 2 - len(first)])
            kept = [sum(kept, some.sum(axis=0, keepdims=True))] if summed else [*kept, some]
        sd = float(first[0].std()) if first else 0.0
        correlation = 0.0
        if len(first) == 2:
            now, after = ((draws - draws.mean()) / draws.std() for draws in first)
            correlation = float(np.clip(np.mean(now * after), 0.0, _MOST_CORRELATION))
        carried = correlation / math.sqrt(1 - correlation**2)
        return SeriesDraws(np.vstack(kept), sd, carried, times, surprises)


@dataclass(frozen=True)
class Dependence:
    """The dependence among the series that have rows at some of these times."""

    times: Vector  # distinct and in order
    ahead: int
    n_draws: int
    steps_a_year: float

    def total(self, parts: Iterable[SeriesDraws]) -> Matrix:
        """Return the sorted draws of the parts' sum. It holds only one part at a time."""
        by_copula = as_one = np.zeros((1, 1))
        errors, in_copula, seen = np.zeros((3, len(self._latest)))
        sds, carried, is_whole = [], [], True
        for part in parts:
            own, draws = self._errors(part), np.sort(part.draws, axis=1)
            by_copula, as_one = by_copula + self._ordered(draws, own), as_one + draws
            errors += part.sd * own * math.sqrt(np.count_nonzero(own))
            in_copula += part.sd * own
            seen += part.sd * (own != 0)
            sds.append(part.sd)
            carried.append(part.carried)
            is_whole = is_whole and not (draws % 1).any()
        by_copula = np.sort(by_copula, axis=1)
        if not in_copula.any():
            return by_copula
        errors = _where_mostly_seen(errors, seen / sum(sds)) / np.linalg.norm(in_copula)
        ratios = self._ratios(errors, float(np.average(carried, weights=sds)), len(as_one) == 1)
        own_sds, greatest = by_copula.std(axis=1), as_one.std(axis=1)
        lacking, room = own_sds * (np.sqrt(ratios) - 1), np.maximum(greatest - own_sds, 0.0)
        shares = np.clip(lacking, 0.0, room) / or_one(room)
        total = by_copula + shares[:, None] * (as_one - by_copula)
        return np.rint(total) if is_whole else total

    @cached_property
    def _normals(self) -> Array:
        half = np.random.default_rng(0).standard_normal((2, len(self._latest), self.n_draws // 2))
        return np.concatenate([half, -half], axis=2)

    @property
    def _latest(self) -> Vector:
        return self.times[-_LATEST:]

    def _errors(self, part: SeriesDraws) -> Vector:
        """Return a series' errors at the latest times, or 0 where it has none, with a norm of 1."""
        errors, is_late = np.zeros(len(self._latest)), part.times >= self._latest[0]
        errors[np.searchsorted(self._latest, part.times[is_late])] = part.surprises[is_late]
        return errors / (np.linalg.norm(errors) or 1.0)

    def _ordered(self, draws: Matrix, errors: Vector) -> Matrix:
        """Return a series' sorted draws in the order of the copula.

        Series often move together slowly, and less from one step to the next. So a score comes from
        single errors as far as the first step's variance explains its own, and otherwise from sums
        of errors.
        """
        width = max(min(self.ahead, len(errors) // _LEAST_RUNS), 1)
        both = np.array([errors, np.convolve(errors, np.ones(width), "same")])
        both /= or_one(np.linalg.norm(both, axis=1))[:, None]
        single, summed = (both[:, None] @ self._normals)[:, 0]

        tail = self.n_draws // 20
        spreads = (draws[:, -tail] - draws[:, tail])[:, None]
        shares = np.minimum(spreads[0] / or_one(spreads), 1.0) ** 2 * (len(draws) > 1)
        scores = np.sqrt(shares) * single + np.sqrt(1 - shares) * summed
        ordered = np.empty_like(draws)
        np.put_along_axis(ordered, np.argsort(scores, axis=1), draws, axis=1)
        return ordered

    def _ratios(self, errors: Vector, carried: float, summed: bool) -> Vector:
        """Return the total's variance over the copula's, from its errors in units of that sd."""
        if not errors.any():
            return np.ones(1)
        responses = np.append(1.0, np.full(self.ahead - 1, carried))
        if summed:
            ratios = variance_ratios(errors, responses.cumsum(), self.steps_a_year)[-1:]
        else:
            ratios = variance_ratios(errors, responses, self.steps_a_year)
        # The correlations are as uncertain as a series' own noise is, and a t allows for that.
        weights = recent_weights(len(errors), self.steps_a_year)
        return np.asarray(ratios * (1 + 2 * weights @ weights))


def _where_mostly_seen(errors: Vector, shares: Vector) -> Vector:
    """Keep the sums of errors that have most of the series in them, and make up for the rest.

    The copula takes a missing error for 0, and so understates the correlations of a young series.
    """
    fullest = np.sort(shares[shares > 0])[-_FEWEST_TIMES:]
    is_kept = shares >= min(_MOSTLY_SEEN, fullest[0] * (1 - 1e-9))
    return np.asarray(errors[is_kept] / np.sqrt(shares[is_kept]))
