"""The sums of Cox's partial likelihood, where some log hazard ratios vary with time.

A cell is the event times of one stratum in one period. A row is at risk through a run of whole
cells, and in a part of at most two more: the one that it enters and the one in which it ends. The
parts are rows of an ordinary partial likelihood. A whole cell only adds the row's risk to a total
that all its times share, so those are summed a few rows at a time, and never kept.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.risk_sets import FARTHEST, RiskSets, RiskSpans, RiskSums
from linbayes.core.summaries.varying import VaryingRatios, ranges

_CELLS_AT_ONCE = 2**18  # rows times periods


@dataclass(frozen=True)
class VaryingRiskSets:
    """All that such a partial likelihood needs of the rows.

    Its slopes are those of the plain `RiskSets`, and then u, where θ = root @ u.
    """

    parts: RiskSets  # each row's last part, and then the first parts of those that enter late
    owners: Indices  # the row of each part
    varying: VaryingRatios
    root: Matrix
    z: Matrix  # by row
    cell_of_time: Indices
    periods: Indices  # by cell
    whole: tuple[Indices, Indices]  # by row: its first whole cell, and the one after its last

    @staticmethod
    def of(
        sets: RiskSets, strata: Indices, varying: VaryingRatios, z: Matrix, root: Matrix
    ) -> VaryingRiskSets:
        """Cut the rows of some risk sets into parts and whole cells."""
        times, spans = sets.times, sets.spans
        period_of_time = varying.period_of(np.concatenate(times.times))
        opens_cell = np.diff(period_of_time, prepend=-1) != 0
        opens_cell[times.edges[times.edges < len(opens_cell)]] = True
        cell_of_time, periods = opens_cell.cumsum() - 1, period_of_time[opens_cell]
        edges = np.append(np.flatnonzero(opens_cell), len(opens_cell))

        # Counting the event times from 0, a row is at risk from `start` until before `stop`.
        origin = times.edges[strata]
        start = np.maximum(spans.before, origin) if len(spans.before) else origin
        is_seen = spans.last > start
        start, stop = start * is_seen, spans.last * is_seen
        first, last = cell_of_time[start], cell_of_time[np.maximum(stop - 1, 0)]
        enters = (start > edges[first]) & (first < last)
        late = np.flatnonzero(enters)

        owners = np.append(np.arange(len(z)), late)
        before = np.append(np.maximum(start, edges[last]), start[late])
        before[before <= origin[owners]] = 0
        basis = varying.basis[periods[np.append(last, first[late])]]
        of_time = (z[owners][:, varying.owners] * basis) @ root
        parts = replace(
            sets,
            spans=RiskSpans(before, np.append(stop, edges[first[late] + 1]), spans.events),
            columns=np.vstack([sets.columns[:, owners], of_time.T]),
            weight=sets.weight[owners],
        )
        whole = first + enters, last
        return VaryingRiskSets(parts, owners, varying, root, z, cell_of_time, periods, whole)

    @property
    def counts(self) -> Vector:
        return self.parts.counts

    @property
    def n_slopes(self) -> int:
        return self.parts.n_slopes

    @property
    def fixed(self) -> Matrix:
        """The rows' [1, x] transposed, without the columns that depend on time."""
        return self.parts.columns[: -self.root.shape[1], : len(self.z)]

    def moved(self, shift: Vector) -> VaryingRiskSets:
        """Return the same with `shift` added to the columns, which is 0 for those of time."""
        return replace(self, parts=self.parts.moved(shift))

    def with_slopes(self, offset: Vector, slopes: Vector) -> VaryingSums:
        """Return the sums over the risk sets, where the rows' η is this offset plus the slopes'."""
        n_fixed = len(self.fixed) - 1
        eta = offset + slopes[:n_fixed] @ self.fixed[1:]
        of_time = slopes[n_fixed:] @ self.parts.columns[n_fixed + 1 :]
        curves = self.varying.curves(self.root @ slopes[n_fixed:])
        totals = np.zeros((len(self.periods), n_fixed + 1 + self.z.shape[1]))
        for rows, risks in self.whole_risks(eta, curves):
            totals += risks.T @ np.hstack([self.fixed[:, rows].T, self.z[rows]])
        of_fixed, of_z = np.split(totals, [n_fixed + 1], axis=1)
        of_u = (of_z[:, self.varying.owners] * self.varying.basis[self.periods]) @ self.root
        sums = self.parts.at(eta[self.owners] + of_time)
        at_risk = sums.at_risk + np.vstack([of_fixed.T, of_u.T]).take(self.cell_of_time, axis=1)
        return VaryingSums(sums.sets, sums.eta, sums.risks, at_risk, sums.tied, self, eta, curves)

    def whole_risks(self, eta: Vector, curves: Matrix) -> Iterator[tuple[slice, sparse.csr_array]]:
        """Yield runs of rows, each with its rows' risks in their whole cells: (rows, cells)."""
        n_periods = self.varying.n_periods
        step = _CELLS_AT_ONCE // n_periods
        for start in range(0, len(eta), step):
            rows = slice(start, min(start + step, len(eta)))
            first, stop = (ends[rows] for ends in self.whole)
            owners, cells = ranges(first, stop)
            by_period = eta[rows, None] + self.z[rows] @ curves
            logs = by_period.take(owners * n_periods + self.periods[cells])
            risks = np.exp(logs.clip(-FARTHEST, FARTHEST)) * self.parts.weight[rows][owners]
            compressed = risks, cells, np.append(0, (stop - first).cumsum())
            yield rows, sparse.csr_array(compressed, (len(first), len(self.periods)))


@dataclass(frozen=True)
class VaryingSums(RiskSums):
    """The sums of the parts, in which the totals at risk have those of the whole cells too."""

    rows: VaryingRiskSets
    mean_eta: Vector  # by row, without the shifts
    curves: Matrix  # β

    @property
    def row_eta(self) -> Vector:
        return self.mean_eta

    def _cell_hazards(self, by_time: Vector | float) -> Vector:
        """Return the baseline's hazard in each cell."""
        return np.asarray(np.bincount(self.rows.cell_of_time, by_time * self.efron(0, 1)), float)

    @cached_property
    def row_expected(self) -> Vector:
        totals = np.asarray(np.bincount(self.rows.owners, self.expected()), float)
        hazards = self._cell_hazards(1.0)
        for rows, risks in self.rows.whole_risks(self.mean_eta, self.curves):
            totals[rows] += risks @ hazards
        return totals

    def information(self, by_time: Vector | float = 1.0) -> Matrix:
        """Add to the parts' information the whole cells' Σ expected × x xᵀ."""
        sets, varying, hazards = self.rows, self.rows.varying, self._cell_hazards(by_time)
        n_fixed, n_sources = len(sets.fixed) - 1, len(varying.sources)
        by_cell = np.column_stack([hazards, hazards[:, None] * varying.basis[sets.periods]])
        with_fixed = np.zeros((n_fixed, n_fixed + len(varying.owners)))
        products = np.zeros((len(hazards), n_sources**2))
        for rows, risks in sets.whole_risks(self.mean_eta, self.curves):
            x, z, expected = sets.fixed[1:, rows], sets.z[rows], risks @ by_cell
            weighted = [x.T * expected[:, :1], z[:, varying.owners] * expected[:, 1:]]
            with_fixed += x @ np.hstack(weighted)
            products += risks.T @ (z[:, :, None] * z[:, None]).reshape(len(z), -1)
        by_period = by_level(sets.periods, varying.n_periods, products.T * hazards)
        among = sets.root.T @ varying.among(by_period.reshape(n_sources, n_sources, -1)) @ sets.root
        mixed = with_fixed[:, n_fixed:] @ sets.root
        whole = np.block([[with_fixed[:, :n_fixed], mixed], [mixed.T, among]])
        return super().information(by_time) + whole
