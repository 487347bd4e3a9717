"""Log hazard ratios that vary with time, and are level within each of some short periods.

In period k, a row's log hazard is its η plus a shift, z @ β[:, k]. Here z is a few of the row's own
columns, and each row of β is a curve in a basis of time whose mean over the events is 0. The
curves' coefficients θ have columns in the design, which are 0 in every encoded row.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector, dense
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import ROUNDING, Bounds, bounds_of


@dataclass(frozen=True, eq=False)
class VaryingRatios:
    """The columns whose ratios vary, and the basis of their curves in each period."""

    sources: Indices  # the design's columns that make up z
    centres: Vector  # taken from each of those
    first_column: int  # of θ in the design
    owners: Indices  # for each entry of θ: the entry of z whose curve it is in
    basis: Matrix  # (periods, entries of θ)
    breaks: Vector  # the times between the periods. A break belongs to the period before it.

    @property
    def columns(self) -> slice:
        """The design's columns of θ."""
        return slice(self.first_column, self.first_column + len(self.owners))

    @property
    def places(self) -> slice:
        """The places of θ in a vector of coefficients, which starts with the intercept."""
        return slice(self.columns.start + 1, self.columns.stop + 1)

    @property
    def n_periods(self) -> int:
        return len(self.basis)

    @cached_property
    def _by_source(self) -> Array:
        """The basis of each source's curve, with zeros for the others: (θ, sources, periods)."""
        is_own = self.owners[:, None] == np.arange(len(self.sources))
        return np.asarray(is_own[:, :, None] * self.basis.T[:, None])

    def z(self, x: Rows) -> Matrix:
        """Return the centred columns whose ratios vary: shape (rows, sources)."""
        return dense(x[:, self.sources]) - self.centres

    def curves(self, theta: Array) -> Array:
        """Return β, of shape (..., sources, periods), from θ on the last axis."""
        return np.tensordot(theta, self._by_source, 1)

    def shifts(self, x: Rows, coefficients: Array) -> Array:
        """Return what each period adds to each row's η: shape (..., rows, periods).

        The dense coefficients are on the last axis.
        """
        return self.z(x) @ self.curves(coefficients[..., self.places])

    def summed(self, z: Matrix, by_period: Array) -> Array:
        """Return each row's gradient in θ, from that in its shifts: (..., rows, periods)."""
        return (by_period @ self.basis) * z[:, self.owners]

    def among(self, products: Array) -> Array:
        """Return θ's cross-products, from z's by period: (..., sources, sources, periods)."""
        with_sources = products[..., self.owners, :, :] * self.basis.T[:, None]
        return np.asarray(
            with_sources.reshape(*with_sources.shape[:-2], -1)
            @ self._by_source.reshape(len(self.owners), -1).T
        )

    def period_of(self, times: Vector) -> Indices:
        return np.searchsorted(self.breaks * (1 + ROUNDING), times)

    def first_and_last(self, bounds: Bounds) -> tuple[Indices, Indices]:
        """Return the first and the last period in which each row is at risk."""
        last = self.period_of(bounds["low"])
        first = np.searchsorted(self.breaks, bounds["entry"] * (1 + ROUNDING), side="right")
        return np.minimum(first, last), last

    def split(self, rows: Block) -> tuple[Block, Indices]:
        """Cut a few rows into a span for each period, and return those and the row of each.

        The spans have θ's columns filled in, so their hazards are proportional.
        """
        assert rows.bounds is not None
        first, last = self.first_and_last(rows.bounds)
        owners, periods = ranges(first, last + 1)
        spans, bounds = rows.take(owners).piece(slice(None)), rows.bounds[owners]
        is_first, is_last = periods == first[owners], periods == last[owners]
        edges = np.concatenate([[-np.inf], self.breaks, [np.inf]])
        bounds = bounds_of(
            np.where(is_last, bounds["low"], edges[periods + 1]),
            np.where(is_last, bounds["high"], np.inf),
            np.where(is_first, bounds["entry"], edges[periods]),
        )
        x = dense(spans.x)
        x[:, self.columns] = self.z(x)[:, self.owners] * self.basis[periods]
        return replace(spans, x=x, bounds=bounds), owners


def ranges(starts: Indices, stops: Indices) -> tuple[Indices, Indices]:
    """Return the number of each range, and its members, with the ranges one after another."""
    lengths = stops - starts
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + np.repeat(stops - lengths.cumsum(), lengths)


def by_owner(values: Array, owners: Indices) -> Array:
    """Add up the values of each row's spans, which `split` has put on the first axis."""
    return np.add.reduceat(values, np.flatnonzero(np.diff(owners, prepend=-1)), axis=0)


def in_baseline(wanted: Vector, ratios: Matrix, at_edges: Vector) -> Vector:
    """Return the cumulative baseline hazard at which each row's own reaches what is `wanted`.

    In each period, a row's hazard is its ratio times the baseline's. `at_edges` is the cumulative
    baseline where the first period begins, and where each ends.
    """
    totals = (ratios * np.diff(at_edges)).cumsum(axis=1)
    rows, periods = np.arange(len(wanted)), (totals[:, :-1] < wanted[:, None]).sum(axis=1)
    excess = (wanted - totals[rows, periods]) / np.maximum(ratios[rows, periods], 1e-150)
    return np.asarray(at_edges[periods + 1] + excess)
