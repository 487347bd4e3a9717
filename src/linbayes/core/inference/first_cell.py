"""How the causes share the first cell of time, for rows whose hazards are high and uncertain.

Within a cell the causes' hazards are in proportion at every draw, but their posterior averages need
not be. That matters only in the first cell, which spans all of log time up to its end. So there the
mean survival curves are raced against each other, on a grid in log time that is each row's own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, or_one
from linbayes.core.families.poisson import Poisson
from linbayes.core.inference.cause_hazards import CauseHazard, Scatter
from linbayes.core.predictive.incidence import Cells, Endings

_SLIGHT = 0.02  # a hazard in the cell, or its variance over its mean, that needs no race
_GRID = np.linspace(0, 1, 64)  # over the log times in which one cause may end a row
_SDS, _BELOW, _ABOVE = 6.0, 12.0, 3.0  # those reach so many sds of log H, and then so much further
_STEP = 1e-3  # in log H, for a derivative


@dataclass(frozen=True)
class FirstCell:
    """The race in the first cell, for the rows that need it. Matrices are (causes, those rows)."""

    cell: int
    rows: Indices
    means: Matrix  # of log H at the cell's end
    sds: Matrix

    @staticmethod
    def of(
        cells: Cells,
        hazards: Sequence[CauseHazard],
        increments: Array,
        window: Array,
        populations: Sequence[Scatter | None],
    ) -> FirstCell:
        """Pick the rows, given the averaged increments and the window that is asked about."""
        cell, own = cells.first, increments[:, :, cells.first]
        is_whole = (window[:, :, cell] > 1 - 1e-9) | (own == 0)
        needs: Mask = is_whole.all(axis=0) & (own.sum(axis=0) > _SLIGHT)
        if cells.is_one_period[cell]:  # each cause has its own chance, while those leave room
            needs &= -np.expm1(-own).sum(axis=0) > 1
        if hazards[0].scatter is None or not needs.any():
            return FirstCell(cell, np.zeros(0, np.intp), own[:, :0], own[:, :0])
        pairs = zip(hazards, populations, strict=True)
        means, variances = np.stack([h.log_moments_by(cell, p) for h, p in pairs], axis=1)
        log_spreads = means + 1.5 * variances + np.log(-np.expm1(-variances))
        needs &= log_spreads.max(axis=0) > math.log(_SLIGHT)
        rows = np.flatnonzero(needs & ~np.any([hazard.is_capped for hazard in hazards], axis=0))
        return FirstCell(cell, rows, means[:, rows], np.sqrt(variances[:, rows]))

    @cached_property
    def _log_times(self) -> Matrix:
        """Each row's grid, in the log of the share of the cell: (rows, points)."""
        low = np.minimum(-self.means - _SDS * self.sds - _BELOW, -1.0)
        high = np.minimum(-self.means + _SDS * self.sds + _ABOVE, 0.0)
        by_cause = low[:, :, None] + (high - low)[:, :, None] * _GRID
        return np.sort(np.hstack([*by_cause, np.zeros((len(self.rows), 1))]))

    def _increments(self, cause: int, shift: float = 0.0) -> Matrix:
        """Return what each step of the grid adds to one cause's -log E exp(-H)."""
        sds = self.sds[cause][:, None]
        highest = _SDS * sds + 2 * _ABOVE  # by which every row has ended
        logs = np.minimum(self.means[cause][:, None] + shift + self._log_times, highest)
        variances = np.broadcast_to(sds**2, logs.shape).reshape(1, -1)
        # That mean is a Poisson count's probability of 0.
        lasting = Poisson().tilted(np.zeros(logs.size), logs.reshape(1, -1), variances, 1.0)[0]
        hazards = np.maximum(-lasting.reshape(logs.shape), 0.0)
        return np.diff(np.maximum.accumulate(hazards, axis=1), prepend=0.0)

    @cached_property
    def _steps(self) -> Array:
        return np.array([self._increments(cause) for cause in range(len(self.means))])

    def raced(self, increments: Array) -> Array:
        """Return the increments with the first cell's total divided as the race divides it."""
        if not len(self.rows):
            return increments
        chances, raced = _chances(self._steps), increments.copy()
        totals = increments[:, self.rows, self.cell].sum(axis=0)
        raced[:, self.rows, self.cell] = totals * chances / or_one(chances.sum(axis=0))
        return raced

    def slopes(self, cause: int) -> Matrix:
        """Return the derivative of each cause's chance in the cell, in one cause's log hazard."""
        moved = self._steps.copy()
        moved[cause] = self._increments(cause, _STEP)
        return (_chances(moved) - _chances(self._steps)) / _STEP


def _chances(increments: Array) -> Matrix:
    return np.asarray(Endings(increments).by_cell.sum(axis=2))
