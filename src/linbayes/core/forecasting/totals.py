"""This module adds up the draws of several series, whose errors are correlated.

Each series is fitted alone, so its draws are put in an order that gives them the dependence of its
past errors on the others': a Gaussian copula. The scores that set that order are the series'
errors times one random matrix, which all series share. They then have the errors' correlation,
without that matrix of every pair being formed.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, or_one

_LATEST = 1000  # times, whose errors are used
_LEAST_RUNS = 12  # of errors that are added up, within those times


@dataclass(frozen=True)
class Copula:
    """The dependence among the series that have rows at some of these times."""

    times: Vector  # distinct and in order
    ahead: int
    n_draws: int

    @cached_property
    def _normals(self) -> Array:
        half = np.random.default_rng(0).standard_normal((2, len(self._latest), self.n_draws // 2))
        return np.concatenate([half, -half], axis=2)

    @property
    def _latest(self) -> Vector:
        return self.times[-_LATEST:]

    def ordered(self, draws: Matrix, times: Vector, surprises: Vector) -> Matrix:
        """Return a series' draws in its order. `surprises` are at its own past times.

        The draws have a row for each step ahead, or one for their sum. Series often move together
        slowly, and less from one step to the next. So a score comes from single errors as far as
        the first step's variance explains its own, and otherwise from sums of errors.
        """
        errors, is_late = np.zeros(len(self._latest)), times >= self._latest[0]
        errors[np.searchsorted(self._latest, times[is_late])] = surprises[is_late]
        width = max(min(self.ahead, len(errors) // _LEAST_RUNS), 1)
        both = np.array([errors, np.convolve(errors, np.ones(width), "same")])
        both /= or_one(np.linalg.norm(both, axis=1))[:, None]
        single, summed = (both[:, None] @ self._normals)[:, 0]

        draws, tail = np.sort(draws, axis=1), self.n_draws // 20
        spreads = (draws[:, -tail] - draws[:, tail])[:, None]
        shares = np.minimum(spreads[0] / or_one(spreads), 1.0) ** 2 * (len(draws) > 1)
        scores = np.sqrt(shares) * single + np.sqrt(1 - shares) * summed
        ordered = np.empty_like(draws)
        np.put_along_axis(ordered, np.argsort(scores, axis=1), draws, axis=1)
        return ordered
