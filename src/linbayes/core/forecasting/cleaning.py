"""This module takes out of a series what its trend and seasons should not have to explain.

That is its outliers, the shifts of its level, and the effects of its columns, all at one node.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.forecasting import kalman, regression
from linbayes.core.forecasting.counts import filtered_rows
from linbayes.core.forecasting.nodes import Nodes
from linbayes.core.forecasting.outliers import (
    Interventions,
    gross_rows,
    has_suspects,
    interventions,
)
from linbayes.core.forecasting.rows import Rows
from linbayes.core.forecasting.scales import ROOT, Scales
from linbayes.core.forecasting.seasons import MANY_ZEROS
from linbayes.core.forecasting.structure import SeriesStructure, System

_SHARE_OF_EFFECT, _FLAT = 0.6, 1e3  # the second is a prior sd, in those of the noise
_RARE_COUNT = 4  # below this median, a Gaussian search for outliers would take true counts
# What a shift must add to the log likelihood. Nodes that were chosen without it have learned to
# wander, and would hide it. So it is tried on little evidence, and judged at the nodes that follow.
_SHIFT_TRIED, _SHIFT_KEPT = 6.0, 12.0
_COUNT_SHIFT_TRIED, _COUNT_SHIFT_KEPT = 2.0, 8.0  # to the log evidence, which pays for its size


class Cleaned(NamedTuple):
    """A series as the search for its nodes sees it."""

    outlying: Mask
    shifts: Vector  # the first position at each new level
    column_sds: Vector  # of its own columns, and then of the shifts
    columns: Matrix  # the response on each scale, or for counts the offset that columns give
    jacobians: Vector

    def has_rows_of(self, other: Cleaned) -> bool:
        """Say whether the two have the same outliers and shifts."""
        return all(map(np.array_equal, self[:2], other[:2]))


class _Search(NamedTuple):
    """What the search for interventions made of one scale."""

    log_evidence: float
    scale: int
    column_sds: Vector
    found: Interventions


def first_cleaned(structure: SeriesStructure, rows: Rows) -> Cleaned:
    """Clean a series before it has any nodes, at the prior's median."""
    if not structure.counts:
        return _of_amounts(_at(structure, None), rows, None, _SHIFT_TRIED)
    roots = _of_amounts(
        _at(replace(structure, response="amounts"), None), rows, ROOT, _SHIFT_TRIED, any_scale=False
    )
    return _of_counts(_at(structure, None), rows, roots, _COUNT_SHIFT_TRIED)


def cleaned_again(structure: SeriesStructure, rows: Rows, first: Cleaned, nodes: Nodes) -> Cleaned:
    """Clean it at the best of its nodes."""
    system = _at(structure, nodes)
    if structure.counts:
        return _of_counts(system, rows, first, _COUNT_SHIFT_KEPT)
    return _of_amounts(system, rows, int(np.bincount(nodes.scales).argmax()), _SHIFT_KEPT)


def _at(structure: SeriesStructure, nodes: Nodes | None) -> System:
    point = np.zeros(structure.n_hyperparameters) if nodes is None else nodes.best
    present = np.ones(len(structure.seasons), bool) if nodes is None else nodes.present
    return System(structure, structure.values(point[None], present))


def _gross(rows: Rows, shifts: Vector) -> Mask:
    """Mark the values that are far beyond the others between the same two shifts."""
    y = np.where(rows.marked_by(regression.RECURRING), 0.0, rows.y)
    return np.concatenate([gross_rows(run) for run in np.split(y, rows.steps.searchsorted(shifts))])


def _pulses(outlying: Mask) -> Matrix:
    return 1.0 * (np.arange(len(outlying))[:, None] == np.flatnonzero(outlying))


def _mostly_explained(outliers: Rows, x: Matrix, y: Vector, sds: Vector) -> Mask:
    """Mark the outliers that are small beside what their regressors do, as on the hottest day.

    `x` has the whitened columns, and then a pulse for each outlier.
    """
    with_pulses = np.append(sds, np.full(len(outliers.y), _FLAT))
    means = regression.coefficients(x[None], y[None, :, None], with_pulses).means[0, :, 0]
    slopes, pulses = np.split(means, [len(sds)])
    effects = outliers.x @ (slopes * (outliers.kinds == regression.REGRESSOR))
    return np.asarray(np.abs(pulses) < _SHARE_OF_EFFECT * np.abs(effects))


def _of_amounts(
    system: System, rows: Rows, scale: int | None, shift_gain: float, *, any_scale: bool = True
) -> Cleaned:
    moves = list(kalman.updates(system, rows.steps))

    def whiten(columns: Matrix) -> Matrix:
        return kalman.whitened(moves, columns).innovations[0]

    scales, x = Scales.of(rows.y), whiten(rows.x)
    columns = scales.columns(rows.y)
    innovations = whiten(columns)
    if scale is None or np.isinf(scales.log_jacobians[scale]):
        evidence = kalman.log_evidence(np.sum(innovations**2, axis=0), np.zeros(1), len(x))
        scale = int(np.argmax(evidence + scales.log_jacobians))
    periods = [season.period for season in system.structure.seasons]

    def searched(number: int) -> _Search:
        sds = regression.learned_sds(x, innovations[:, number], rows.kinds)
        ridge = np.vstack([x, np.diag(1 / sds)])
        found = interventions(whiten, columns[:, number], ridge, periods, shift_gain)
        return _Search(found.log_evidence + scales.log_jacobians[number], number, sds, found)

    # A fall to a tenth is clearest on the log scale, and for that very reason counts against it.
    others = np.flatnonzero(np.isfinite(scales.log_jacobians) & has_suspects(innovations))
    rivals = [searched(number) for number in others.tolist() if number != scale and any_scale]
    searches = [searched(scale), *(rival for rival in rivals if len(rival.found.starts))]
    _, scale, sds, (outlying, starts, _) = max(searches, key=lambda search: search.log_evidence)
    outlying &= ~rows.marked_by(regression.RECURRING)
    shifts = rows.steps[starts]
    if system.structure.response == "sizes":  # of which a few large ones are to be expected
        outlying = _gross(rows, shifts)
    elif np.mean(rows.y == 0) >= MANY_ZEROS:  # and then it is the other values that stand out
        outlying[:] = False
    if len(shifts):
        rows = rows.shifted(shifts)
        x = whiten(rows.x)
        sds = regression.learned_sds(x, innovations[:, scale], rows.kinds)
    if outlying.any() and (rows.kinds == regression.REGRESSOR).any():
        both = np.hstack([x, whiten(_pulses(outlying))])
        outlying[outlying] = ~_mostly_explained(rows[outlying], both, innovations[:, scale], sds)

    pulses = _pulses(outlying)
    fills = np.zeros((0, columns.shape[1] + x.shape[1]))
    if outlying.any():
        scales = Scales.of(rows.y[~outlying])
        columns = scales.columns(np.where(outlying, np.median(rows.y), rows.y))
        basis, triangle = np.linalg.qr(whiten(pulses))
        innovations, whole_x = whiten(columns), x
        fills = np.linalg.solve(triangle, basis.T @ np.hstack([innovations, whole_x]))
        innovations, x = (part - basis @ (basis.T @ part) for part in (innovations, whole_x))
        sds = regression.learned_sds(x, innovations[:, scale], rows.kinds)
    means = regression.coefficients(x[None], innovations[None], sds).means[0]
    filled, filled_x = np.hsplit(np.hstack([columns, rows.x]) - pulses @ fills, [columns.shape[1]])
    jacobians = scales.log_jacobians * (len(rows.y) - 1) / (np.sum(~outlying) - 1)
    return Cleaned(outlying, shifts, sds, filled - filled_x @ means, jacobians)


def _of_counts(system: System, rows: Rows, proposed: Cleaned, shift_gain: float) -> Cleaned:
    """Take the outliers that were proposed, and the shifts that hold as counts too."""
    is_rare = np.median(rows.y) < _RARE_COUNT

    def outliers_given(shifts: Vector) -> Mask:
        return _gross(rows, shifts) if is_rare else proposed.outlying

    def sds_of(shifted: Rows) -> Vector:
        return regression.count_sds(shifted.kinds, log_odds=system.structure.intermittent)

    def log_evidence(shifts: Vector) -> float:
        kept = rows[~outliers_given(proposed.shifts)].shifted(shifts)
        return float(filtered_rows(system, kept, sds_of(kept)).log_densities.sum())

    shifts = proposed.shifts
    for shift in proposed.shifts:
        if log_evidence(shifts) - log_evidence(others := shifts[shifts != shift]) < shift_gain:
            shifts = others
    outlying, shifted = outliers_given(shifts), rows.shifted(shifts)
    sds, offsets = sds_of(shifted), np.zeros(len(rows.y))
    if len(sds):
        means = filtered_rows(system, shifted[~outlying], sds).means
        offsets = shifted.x @ means[0, system.n_states :]
    return Cleaned(outlying, shifts, sds, offsets[:, None], np.zeros(1))
