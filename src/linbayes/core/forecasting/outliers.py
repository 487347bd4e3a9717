"""This module finds what a series' model can't explain: a typing error, a strike, or a new level.

It is forward selection among interventions, as in Chang, Tiao and Chen (1988): one row, a run of
rows, or a shift of the level. Each must stand out from the rows near it too, since a season of
rough weather is no outlier.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, with_ties

_SUSPECT = 3.0  # robust sds of an innovation, beyond which the rows near it are tried
_SUSPECTS = 3
_LONGEST_RUN = 31
# What an intervention must add to the log likelihood. In a long series, 15 is 5.5 sds.
_GAIN, _MORE_FOR_A_RUN, _MORE_AT_THE_END = 15.0, 3.0, 3.0
_SECOND_EDGE = 8.0  # what a run must add to a shift at either of its ends
_NEIGHBOURS, _ABOVE_NEIGHBOURS = 12, 3.5  # rows on each side; times their root mean square
_FEWEST_NEIGHBOURS = 3  # since a new level fits its first row or two, whatever their noise
_APART = 3.0  # in sds, how many times the series' usual spikes an outlier among them must be
_LEAST_ROWS = 8
_GROSS, _SIZES_FOR_EACH = 5.0, 50  # times the next largest value; values for each that may be so

Whitener = Callable[[Matrix], Matrix]


class _Event(NamedTuple):
    """Some rows in a run, and the squares that a common change in them explains.

    A shift's run is from its first row to the series' end.
    """

    start: int
    stop: int
    squares: float


class Interventions(NamedTuple):
    outlying: Mask
    starts: Indices  # the first row of each shift
    log_evidence: float  # given them, less the gain that each had to reach


def _are_suspect(errors: Array) -> Mask:
    return np.asarray(np.abs(errors) > _SUSPECT * 1.48 * np.median(np.abs(errors), axis=0))


def has_suspects(innovations: Matrix) -> Mask:
    """Mark the columns in which there is anything to look for."""
    return np.asarray(_are_suspect(innovations).any(axis=0))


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


def _best_event(
    whiten: Whitener, errors: Vector, basis: Matrix, runs: Indices, n: int, shift_gain: float
) -> _Event | None:
    """Return the run, or the shift at an end of one, that adds the most, if any adds enough.

    A run is the difference of two shifts, so only those are whitened.
    """
    edges, places = np.unique(runs, return_inverse=True)
    first, second = places.reshape(runs.shape).T
    raw = whiten((np.arange(n)[:, None] >= edges).astype(np.float64))
    steps = _less(raw, basis)
    gram, with_errors = steps.T @ steps, errors @ steps
    lengths = np.diag(gram) + 1e-12 * max(np.sum(raw**2, axis=0).max(), 1.0)
    run_lengths = lengths[first] + lengths[second] - 2 * gram[first, second]
    explained = np.append(
        with_errors**2 / lengths, (with_errors[first] - with_errors[second]) ** 2 / run_lengths
    )
    gains = -(n - 2) / 2 * np.log(np.maximum(1 - explained / (errors @ errors), 1e-12))
    of_shifts, of_runs = np.split(gains, [len(edges)])

    is_long = runs[:, 1] - runs[:, 0] > 1
    is_one_edge = is_long & (
        of_runs - np.maximum(of_shifts[first], of_shifts[second]) < _SECOND_EDGE
    )
    of_runs = of_runs - _MORE_FOR_A_RUN * is_long - _MORE_AT_THE_END * (runs[:, 0] == n - 1)
    is_shift = (of_shifts >= shift_gain) & (edges > 1) & (edges < n - 1)
    is_allowed = np.append(is_shift, (of_runs >= _GAIN) & ~is_one_edge)
    gains = np.append(of_shifts, of_runs)
    # Shifts on either side of an outlier are the same, so rounding error must not choose.
    best = int(with_ties(np.where(is_allowed, gains, -np.inf)).argmax())
    if not is_allowed[best] or (best < len(edges) and gains[best] < of_runs.max()):
        return None
    start, stop = (edges[best], n) if best < len(edges) else runs[best - len(edges)]
    return _Event(int(start), int(stop), float(explained[best]))


def _unusual(events: list[_Event], most: int) -> list[_Event]:
    """Too many events are the series' nature, and will come again. Then keep only the largest."""
    if len(events) <= most:
        return events
    usual = min(event.squares for event in events)
    return [event for event in events if event.squares > _APART**2 * usual]


def _stands_out(event: _Event, errors: Vector, is_comparable: Mask) -> bool:
    """Say whether an event is far beyond the errors near it. A few of those say little."""
    rows = np.flatnonzero(is_comparable)
    place = int(rows.searchsorted(event.start))
    near = errors[rows[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]]
    if len(near) < _FEWEST_NEIGHBOURS:
        return False
    return bool(event.squares > (_ABOVE_NEIGHBOURS * (1 + 4 / len(near))) ** 2 * np.mean(near**2))


def _isolated(
    spikes: list[_Event], shifts: list[_Event], errors: Vector, is_ordinary: Mask
) -> tuple[Mask, Indices]:
    """Keep the events that stand out. A spike is set against rows at its own level."""
    shifts = [shift for shift in shifts if _stands_out(shift, errors, is_ordinary)]
    starts = np.sort(np.array([shift.start for shift in shifts], np.intp))
    levels = starts.searchsorted(np.arange(len(errors)), "right")
    outlying = np.zeros(len(errors), bool)
    for spike in spikes:
        if _stands_out(spike, errors, is_ordinary & (levels == levels[spike.start])):
            outlying[spike.start : spike.stop] = True
    return outlying, starts


def interventions(
    whiten: Whitener, y: Vector, ridge: Matrix, periods: Sequence[float], shift_gain: float
) -> Interventions:
    """Mark the outliers of a response that is about Gaussian, and give each shift's first row.

    `ridge` has the whitened regressors, above a further row for the prior of each. A shift must add
    `shift_gain` to the log likelihood.
    """
    n = len(y)
    if n < _LEAST_ROWS:
        return Interventions(np.zeros(n, bool), np.zeros(0, np.intp), 0.0)

    def padded(columns: Matrix) -> Matrix:
        return np.vstack([whiten(columns), np.zeros((ridge.shape[1], columns.shape[1]))])

    basis, response = np.linalg.qr(ridge)[0], padded(y[:, None])
    errors, exact = _less(response, basis)[:, 0], 1e-20 * np.sum(response**2)
    spikes, shifts = list[_Event](), list[_Event]()
    most, rows = 2 + n // 150, np.arange(n)[:, None]
    is_ordinary = np.arange(n) > 0
    while len(spikes) <= most and len(shifts) <= most + 1:
        sizes = np.abs(errors[: n - 1])
        largest = np.argsort(-sizes, kind="stable")[:_SUSPECTS]
        suspects = 1 + largest[_are_suspect(sizes)[largest]]
        if not len(suspects) or errors @ errors <= exact:
            break
        runs = [run for run in _candidates(suspects, n, periods) if run[1] < n or run[0] == n - 1]
        event = _best_event(padded, errors, basis, np.array(runs), n, shift_gain)
        if event is None:
            break
        if event.stop == n and event.start < n - 1:
            shifts.append(event)
            columns, is_ordinary[event.start] = rows >= event.start, False
        else:
            spikes.append(event)
            columns = rows == np.arange(event.start, event.stop)
            is_ordinary[event.start : event.stop] = False
        basis = _with(basis, padded(columns.astype(np.float64)))
        errors = _less(response, basis)[:, 0]
    by_row = np.append(0.0, errors[: n - 1])
    found = _isolated(_unusual(spikes, most), _unusual(shifts, most + 1), by_row, is_ordinary)
    log_evidence = -(n - 1) / 2 * np.log(np.max([errors @ errors, exact, np.finfo(float).tiny]))
    return Interventions(*found, log_evidence - _GAIN * len(spikes) - shift_gain * len(shifts))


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
