"""This module finds the few rows that a series' model can't explain: a typing error, or a strike.

It is forward selection among interventions, as in Chang, Tiao and Chen (1988): one row, a run of
rows, or a shift of the level. A shift competes so that its edges aren't taken for outliers, but its
rows are all kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector

_SUSPECT = 3.5  # robust sds of an innovation, beyond which the rows near it are tried
_SUSPECTS, _ROUNDS = 3, 5
_LONGEST_RUN = 31
# What an intervention must add to the log likelihood. In a long series, 15 is 5.5 sds.
_GAIN, _MORE_FOR_A_RUN, _MORE_AT_THE_END = 15.0, 3.0, 3.0
_APART = 3.0  # in sds, how many times the series' usual spikes an outlier among them must be
_LEAST_ROWS = 8
_GROSS, _SIZES_FOR_EACH = 5.0, 50  # times the next largest value; values for each that may be so

Whitener = Callable[[Matrix], Matrix]


class _Event(NamedTuple):
    """Some rows in a run, and the squares that a common change in them explains."""

    start: int
    stop: int
    squares: float


def _candidates(suspects: Indices, n: int, periods: Sequence[float]) -> list[tuple[int, int]]:
    """List the runs that could cause a surprise at these rows. One in the first cycle is late."""
    runs = {(0, 1)}
    for row in suspects.tolist():
        runs |= {(row - lag, row - lag + 1) for lag in (0, 1, *map(round, periods))}
        for length in range(2, min(_LONGEST_RUN, n // 6) + 1):
            runs |= {(row, row + length), (row - length, row)}
    return sorted((start, stop) for start, stop in runs if start >= 0 and stop <= n)


def _less(columns: Matrix, basis: Matrix) -> Matrix:
    """Take from each column its part along an orthonormal basis."""
    return columns - basis @ (basis.T @ columns)


def _with(basis: Matrix, columns: Matrix) -> Matrix:
    """Extend an orthonormal basis to span further columns."""
    left, sizes, _ = np.linalg.svd(_less(columns, basis), full_matrices=False)
    return np.hstack([basis, left[:, sizes > 1e-6 * np.linalg.norm(columns)]])


def outlying_rows(whiten: Whitener, y: Vector, ridge: Matrix, periods: Sequence[float]) -> Mask:
    """Mark the outliers of a response, on a scale where it is about Gaussian.

    `ridge` has the whitened regressors, above a further row for the prior of each.
    """
    n = len(y)
    outlying = np.zeros(n, bool)
    if n < _LEAST_ROWS:
        return outlying

    def padded(columns: Matrix) -> Matrix:
        return np.vstack([whiten(columns), np.zeros((ridge.shape[1], columns.shape[1]))])

    basis, response = np.linalg.qr(ridge)[0], padded(y[:, None])
    exact = 1e-20 * np.sum(response**2)
    events: list[_Event] = []
    most, rows = 2 + n // 150, np.arange(n)[:, None]
    for _ in range(_ROUNDS + most):
        sizes = np.abs(_less(response, basis)[: n - 1, 0])
        largest = np.argsort(-sizes, kind="stable")[:_SUSPECTS]
        suspects = 1 + largest[sizes[largest] > _SUSPECT * 1.48 * np.median(sizes)]
        squares = np.sum(_less(response, basis) ** 2)
        if not len(suspects) or squares <= exact:
            break
        runs = [run for run in _candidates(suspects, n, periods) if run[1] < n or run[0] == n - 1]
        starts, stops = np.array(runs + [(row, n) for row in suspects if row < n - 1]).T
        raw = padded(1.0 * ((starts <= rows) & (rows < stops)))
        columns = _less(raw, basis)
        lengths = np.sum(columns**2, axis=0) + 1e-12 * np.sum(raw**2, axis=0)
        explained = (response[:, 0] @ columns) ** 2 / lengths
        gains = -(n - 2) / 2 * np.log(np.maximum(1 - explained / squares, 1e-12))
        is_shift = (stops == n) & (starts < n - 1)
        gains -= _MORE_FOR_A_RUN * ((stops - starts > 1) & ~is_shift)
        gains -= _MORE_AT_THE_END * (starts == n - 1)
        best = int(gains.argmax())
        if gains[best] < _GAIN:
            break
        if is_shift[best]:
            basis = _with(basis, raw[:, [best]])
            continue
        events.append(_Event(starts[best], stops[best], explained[best]))
        if len(events) > most:  # then spikes are this series' nature, and will come again
            usual = min(event.squares for event in events)
            events = [event for event in events if event.squares > _APART**2 * usual]
            break
        basis = _with(basis, padded(1.0 * (rows == np.arange(starts[best], stops[best]))))
    for event in events:
        outlying[event.start : event.stop] = True
    return outlying


def gross_rows(y: Vector) -> Mask:
    """Mark the few largest of some values that are mostly 0, if they are far beyond the others.

    Those others are taken for exponential where they are not 0, which is a generous tail.
    """
    sizes = np.sort(y[y > 0])
    for count in range(1 + len(sizes) // _SIZES_FOR_EACH, 0, -1):
        others = sizes[:-count]
        if len(others) >= _LEAST_ROWS // 2:
            least = sizes[-count]
            if least > _GROSS * others[-1] and len(sizes) * np.exp(-least / others.mean()) < 1e-4:
                return y >= least
    return np.zeros(len(y), bool)
