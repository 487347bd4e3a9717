"""Kalman's filter for a Gaussian response, at many nodes and for many columns at once.

It takes a window of rows at a time, so that its work is a few products of matrices. The covariances
depend on the times alone. One recursion of them therefore serves every scale of the response,
every regressor, and every series that has those times or the first of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dtrtri

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.forecasting.structure import System, Window

_WINDOW = 28  # steps. Whole weeks let the windows of business days share their matrices.
_UNEVEN_WINDOW = 12  # rows, each pair of which has a gap of its own


class Update(NamedTuple):
    """How a window of rows y moves the state's mean x, whatever their values are.

    The standardised innovations are e = whitener @ (y - reach @ x), and the state's mean at the
    window's end is advance @ x + gain @ e. Each array has the nodes first.
    """

    rows: slice
    reach: Array
    whitener: Array
    advance: Array
    gain: Array
    log_sds: Matrix  # of the innovations
    covariance: Array  # of the state at the window's end


def _windows(system: System, steps: Vector) -> Iterator[tuple[slice, Window]]:
    """Yield the rows after the first in runs, each with its window. The last ends at a row."""
    on_grid, length = not (steps % 1).any(), _WINDOW * (1 + system.n_states // 48)
    whole: dict[int, Window] = {}
    row, now = 1, steps[0]
    while row < len(steps):
        if not on_grid or steps[row] - now > length:
            stop = min(row + (1 if on_grid else _UNEVEN_WINDOW), len(steps))
            window, end = system.window(steps[row:stop] - now), steps[stop - 1]
        else:
            size = int(min(length, steps[-1] - now))
            if size not in whole:
                whole[size] = system.window(np.arange(1.0, size + 1))
            window, end = whole[size], now + size
            stop = int(np.searchsorted(steps, end, "right"))
            if stop - row < size:
                seen = (steps[row:stop] - now - 1).astype(np.intp)
                kept = np.append(seen, size + np.arange(system.n_states))
                window = Window(window.action[:, kept], window.noise[:, kept[:, None], kept])
        yield slice(row, stop), window
        row, now = stop, end


def _after_first_row(system: System) -> Array:
    """Return the state's covariance given the first row, under a flat prior for the level.

    That row says only that the level is the response less the other parts and the noise.
    """
    others = np.eye(system.n_states)
    others[0] -= system.structure.loading
    covariance = others @ system.start() @ others.T
    covariance[:, 0, 0] += system.noise_variances
    return covariance


def updates(system: System, steps: Vector) -> Iterator[Update]:
    """Yield the updates for rows at these rising times, which are counted in steps."""
    covariance = _after_first_row(system)
    for rows, (action, noise) in _windows(system, steps):
        n = rows.stop - rows.start
        joint = action @ covariance @ action.swapaxes(1, 2)
        joint += noise
        roots = np.linalg.cholesky(joint[:, :n, :n])
        whitener = np.array([dtrtri(root.T)[0].T for root in roots])
        gain = joint[:, n:, :n] @ whitener.swapaxes(1, 2)
        covariance = joint[:, n:, n:] - gain @ gain.swapaxes(1, 2)
        covariance = (covariance + covariance.swapaxes(1, 2)) / 2
        log_sds = np.log(np.einsum("nii->ni", roots))
        yield Update(rows, action[:, :n], whitener, action[:, n:], gain, log_sds, covariance)


def filtered(moves: Iterable[Update], columns: Matrix) -> Iterator[tuple[Update, Array, Array]]:
    """Yield each update, with the innovations and then the state's mean for each column.

    Their shapes are (nodes, rows, columns) and (nodes, states, columns). The level starts at a
    column's first value, which is taken out of the rows so that an origin costs no digits.
    """
    means = None
    for update in moves:
        if means is None:
            means = np.zeros((*update.advance.shape[:2], columns.shape[1]))
        innovations = update.whitener @ (columns[update.rows] - columns[0] - update.reach @ means)
        means = update.advance @ means
        means += update.gain @ innovations
        yield update, innovations, means


class Whitened(NamedTuple):
    """What the filter makes of some columns. The first row has no innovation."""

    innovations: Array  # (nodes, rows - 1, columns)
    log_sds: Matrix  # (nodes, rows - 1)
    means: Array  # of the last state: (nodes, states, columns)
    covariance: Array


def whitened(moves: Iterable[Update], columns: Matrix) -> Whitened:
    """Run the filter to its end, on columns of the shape (rows, columns)."""
    by_window, log_sds = [], []
    for update, innovations, means in filtered(moves, columns):  # noqa: B007
        by_window.append(innovations)
        log_sds.append(update.log_sds)
    means[:, 0] += columns[0]
    return Whitened(np.hstack(by_window), np.hstack(log_sds), means, update.covariance)


def log_evidence(squares: Array, log_determinants: Array, n: Array | int) -> Array:
    """Return log p(y) but for a constant, with the common scale integrated out under 1 / s.

    The arguments are the sum of n squared innovations, and the sum of their log sds.
    """
    return -log_determinants - n / 2 * np.log(np.maximum(squares, np.finfo(float).tiny))
