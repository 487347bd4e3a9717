"""The parts of a series at its past times, given all its rows, by Durbin and Koopman's smoother.

It is for pictures, so it works at one typical node, and a row at a time. A count stands as the
Gaussian row that would have moved the filter as it did.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.forecasting import scales
from linbayes.core.forecasting.counts import LEVEL_SD, filtered_rows, first_level
from linbayes.core.forecasting.fitting import SeriesFit
from linbayes.core.forecasting.regression import REGRESSOR, SHIFT
from linbayes.core.forecasting.rows import Rows
from linbayes.core.forecasting.structure import System

_FLAT = 1e5  # the variance of a Gaussian response's first level, where the noise has about 1


class Smoothed(NamedTuple):
    """Each of the structure's parts, the regressors and the holidays at each row: (rows, parts)."""

    means: Matrix
    sds: Matrix


def smoothed(
    system: System, rows: Rows, variances: Vector, level: tuple[float, float], column_sds: Vector
) -> tuple[Smoothed, float]:
    """Smooth Gaussian rows at one node, and return their mean squared innovation too.

    `level` is the mean and variance of the first one.
    """
    structure, n_columns = system.structure, len(column_sds)
    gaps, gap_of = np.unique(np.diff(rows.steps, append=rows.steps[-1]), return_inverse=True)
    moves = [(steps[0], noise[0]) for _, steps, noise in system.moves(gaps)]
    still, none = np.eye(n_columns), np.zeros((n_columns, n_columns))

    def over(gap: int) -> tuple[Matrix, Matrix]:
        advance = block_diag(*(steps[gap] for steps, _ in moves), still)
        return advance, block_diag(*(noise[gap] for _, noise in moves), none)

    by_gap = [over(gap) for gap in range(len(gaps))]
    sizes = [len(part.process.states) for part in structure.parts]
    of_columns = np.where(rows.kinds == SHIFT, 0, len(sizes) + (rows.kinds != REGRESSOR))
    owners = np.append(np.repeat(range(len(sizes)), sizes), of_columns)
    in_part = owners[:, None] == np.arange(len(sizes) + 2)
    loadings = np.hstack([np.tile(structure.loading, (len(rows.y), 1)), rows.x])

    mean, covariance = np.zeros(len(owners)), block_diag(system.start()[0], np.diag(column_sds**2))
    mean[0], covariance[0, 0] = level
    past: list[tuple[Array, ...]] = []
    for y, variance, loading, gap in zip(rows.y, variances, loadings, gap_of, strict=True):
        parts = loading[:, None] * in_part
        with_parts = covariance @ parts
        with_row, error = with_parts.sum(axis=1), y - loading @ mean
        total = loading @ with_row + variance
        past.append((mean @ parts, (parts * with_parts).sum(axis=0), with_parts, error, total))
        advance, noise = by_gap[gap]
        mean = advance @ (mean + with_row * error / total)
        covariance = (
            advance @ (covariance - np.outer(with_row, with_row) / total) @ advance.T + noise
        )

    pull, information = np.zeros(len(owners)), np.zeros_like(covariance)
    means, squares = np.empty((2, len(past), in_part.shape[1]))
    for row in reversed(range(len(past))):
        (before, variance, with_parts, error, total), loading = past[row], loadings[row]
        advance = by_gap[gap_of[row]][0]
        onward = advance - np.outer(advance @ with_parts.sum(axis=1), loading) / total
        pull = loading * error / total + onward.T @ pull
        information = np.outer(loading, loading) / total + onward.T @ information @ onward
        means[row] = before + pull @ with_parts
        squares[row] = variance - (with_parts * (information @ with_parts)).sum(axis=0)
    misfit = float(np.mean([error**2 / total for *_, error, total in past[1:]]))
    return Smoothed(means, np.sqrt(np.maximum(squares, 0.0))), misfit


def parts_of(fit: SeriesFit, rows: Rows) -> Smoothed:
    """Return the parts on the main scale, for rows without outliers. Shifts are in the trend."""
    rows = rows.shifted(fit.shifts)
    values = np.median(fit.values[fit.scales == fit.main_scale], axis=0)
    system = System(fit.structure, values[None])
    if fit.structure.counts:
        rows = rows.in_two_parts()[0] if fit.structure.intermittent else rows
        found = filtered_rows(system, rows, fit.column_sds)
        (before, wide), (after, narrow) = found.predicted[:, 0], found.updated[:, 0]
        share = np.maximum(1 - narrow / wide, 1e-9)  # Kalman's gain in η
        stand_ins = Rows(rows.steps, before + (after - before) / share, rows.x, rows.kinds)
        level = first_level(fit.structure, rows), LEVEL_SD**2
        return smoothed(system, stand_ins, narrow / share, level, fit.column_sds)[0]
    z = scales.transformed(rows.y, np.array(fit.main_scale if np.ptp(rows.y) else scales.PLAIN))
    variances = np.full(len(z), system.noise_variances[0])
    on_scale = Rows(rows.steps, z, rows.x, rows.kinds)
    parts, misfit = smoothed(system, on_scale, variances, (z[0], _FLAT), fit.column_sds)
    return Smoothed(parts.means, parts.sds * np.sqrt(misfit))
