"""Testing the residuals along each smooth of a fit, for bends and cycles that it leaves out."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, dense
from linbayes.common.columns import Chunk
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.missed_bends import (
    Bends,
    NestedBases,
    judged,
    missed_bends,
    row_scores,
    strongest_cycle,
    summands,
)
from linbayes.core.inference.tied_rows import N_BUCKETS, buckets_and_signs, clustered
from linbayes.core.methods.method import Method
from linbayes.core.summaries.blocks import add_each
from linbayes.core.summaries.layout import labelled
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.terms.smooth import MOST_KNOTS, Smooth, b_splines
from linbayes.formula.terms.surface import Smoothing, Surface, VaryingSlope
from linbayes.model.data.complete_rows import UsableRows

_MOST_IN_TERM = 1200
_DOUBLINGS_AHEAD = 3  # a fast wave may show only in a basis that is several times finer
_CELLS_PER_INTERVAL = 4
# A surface is tested in strips too, as a bend may cancel out across it.
_STRIPS, _WIDE_STRIPS = 12, 3
_MOST_TESTED_ALONE = 12  # curves of one term
_LEAST_PER_CYCLE, _ENOUGH_PER_CYCLE = 2.25, 3.3  # splines or values for each turn


@dataclass(frozen=True)
class Direction:
    """A curve, or one margin of a surface, that may grow."""

    formula: str  # the option that gave its formula, or "" for the first
    term: Smoothing
    curve: Smooth

    @property
    def name(self) -> str:
        return labelled(self.formula, self.curve.node.text)

    def allows(self, k: int) -> bool:
        """Say whether its term has room for k B-splines in this direction."""
        curves = [part for part in self.term.parts() if isinstance(part, Smooth)]
        n_splines = self.term.width * math.prod(curve.k / curve.n_columns for curve in curves)
        width = round(n_splines) // self.curve.k * k
        return k == self.curve.k or (k <= self.term.most_splines and width <= _MOST_IN_TERM)

    @property
    def sizes(self) -> list[int]:
        """Return the present size, then some that halve its intervals. The last may be too large.

        A first fit may miss even what its own basis could follow: its knots may be in the wrong
        places, or its search may stop at a straight line. So the present size is tested too.
        """
        sizes = [self.curve.k]
        while self.curve.grows and len(sizes) <= _DOUBLINGS_AHEAD and self.allows(sizes[-1]):
            sizes.append(self._doubled(sizes[-1]))
        return sizes

    def _strips(self, design: Design, chunk: Chunk) -> tuple[Indices | int, int]:
        """Return each row's level of `by`, or its strip of a surface, and how many there are."""
        if isinstance(self.term, Surface):
            (across,) = (margin for margin in self.term.margins if margin != self.curve)
            return _cells(across, design, chunk, _STRIPS), _STRIPS
        by = self.curve.by
        return (by.entries(chunk).places[:, 0], by.width) if by else (0, 1)

    def sums(self, design: Design, chunk: Chunk, by_row: Array) -> Array:
        """Add up the rows' summands, which are (4, predictors, rows), within cells of the range.

        The result is (4 + N_BUCKETS, predictors, strips, cells).
        """
        if isinstance(self.term, VaryingSlope):
            z = evaluate.term_values(self.term.node.children[1], chunk, design.extents)
            by_row = by_row * np.array([z, z**2, z**2, np.ones(len(z))])[:, None]
        n_cells = _n_cells(self.sizes[-1], bool(self.curve.period))
        strips, n_strips = self._strips(design, chunk)
        n_bins = n_strips * n_cells
        cells = strips * n_cells + _cells(self.curve.sized(self.curve.k), design, chunk, n_cells)
        sums = [np.bincount(cells, values, n_bins) for values in by_row.reshape(-1, len(cells))]
        buckets, signs = buckets_and_signs(self._positions(design, chunk))
        cells += buckets * n_bins
        signed = [np.bincount(cells, signs * scores, N_BUCKETS * n_bins) for scores in by_row[0]]
        return np.concatenate(
            [
                np.reshape(sums, (*by_row.shape[:2], n_strips, n_cells)),
                np.reshape(signed, (-1, N_BUCKETS, n_strips, n_cells)).swapaxes(0, 1),
            ]
        )

    def _positions(self, design: Design, chunk: Chunk) -> list[Vector]:
        curves = (part for part in self.term.parts() if isinstance(part, Smooth))
        return [evaluate.term_values(curve.argument(), chunk, design.extents) for curve in curves]

    def _clustered(self, sums: Array, edf: float) -> tuple[Array, float]:
        """Return the four sums, with the rows at one value as a cluster, and the rise in variance.

        The first basis can already meet each of a few values, and grows only to move its knots.
        """
        if self._n_values(sums) <= self.curve.node.options["k"]:
            return sums[:4], 1.0
        return clustered(sums, min(edf, self.term.width))

    def _n_values(self, sums: Array) -> int:
        """Return how many values the rows have at least, as an update may bring new ones."""
        occupied = sums[1].reshape(-1, sums.shape[-1]).any(axis=0)
        return max(self.curve.extent.distinct, int(occupied.sum()))

    def bends(self, sums: Array, inflation: float, edf: float) -> Bends:
        """Test the summed residuals against each basis, in each strip and in pools of strips."""
        bases = _nested_bases(tuple(self.sizes), bool(self.curve.period))
        n_strips = sums.shape[2]
        tests, rises = [], []
        for strips in sums.swapaxes(0, 1):
            pools = [strips, strips.sum(axis=1, keepdims=True)] if n_strips > 1 else [strips]
            if isinstance(self.term, Surface):
                pools.append(
                    strips.reshape(len(strips), _WIDE_STRIPS, -1, sums.shape[3]).sum(axis=2)
                )
            for pool in pools:
                clusters, rise = self._clustered(pool, edf)
                moments = missed_bends(clusters, bases, inflation)
                rises.append(rise)
                tests.append(moments.sum(axis=2, keepdims=True))
                if self.curve.by and 1 < pool.shape[1] <= _MOST_TESTED_ALONE:
                    tests.append(moments)
        curves = sums.reshape(len(sums), -1, sums.shape[-1])
        most = self._most_cycles(self._n_values(sums))
        cycle = strongest_cycle(self._clustered(curves, edf)[0], most, inflation)
        bends = judged(np.concatenate(tests, axis=2), cycle)
        # The fit weighs rows and not clusters, so the rows tell how much of its basis it uses.
        return bends._replace(slack=bends.slack * max(rises))

    def _most_cycles(self, distinct: int) -> float:
        """Return the most turns that its values and its cells could show."""
        if isinstance(self.term, Surface) or not self.curve.grows:
            return 0.0
        n_cells = _n_cells(self.sizes[-1], bool(self.curve.period))
        return (min(distinct, n_cells) if distinct <= MOST_KNOTS else n_cells) / _LEAST_PER_CYCLE

    def resolves(self, n_cycles: float) -> bool:
        return self.size_for(n_cycles) >= _LEAST_PER_CYCLE * n_cycles

    def size_for(self, n_cycles: float) -> int:
        """Return the least size that follows this many turns well, or else the largest."""
        k = self.curve.k
        while k < _ENOUGH_PER_CYCLE * n_cycles and self.allows(self._doubled(k)):
            k = self._doubled(k)
        return k

    def _doubled(self, k: int) -> int:
        return 2 * k - (0 if self.curve.period else 3)


def _n_cells(k: int, cyclic: bool) -> int:
    return _CELLS_PER_INTERVAL * (k if cyclic else k - 3)


def _cells(curve: Smooth, design: Design, chunk: Chunk, count: int) -> Indices:
    share = curve.share(evaluate.term_values(curve.argument(), chunk, design.extents))
    # Evenly spaced values lie on the edges of cells, where rounding must not decide.
    return np.clip(share * count + 1e-6, 0, count - 1).astype(np.intp)


@cache
def _nested_bases(sizes: tuple[int, ...], cyclic: bool) -> NestedBases:
    """Return the finest basis at the cells' centres, and each coarser one in terms of it."""
    n_cells = _n_cells(sizes[-1], cyclic)
    centres: Vector = (np.arange(n_cells) + 0.5) / n_cells
    bases: list[Matrix] = [np.ones((n_cells, 1))]
    for k in sizes:
        values, places, _ = b_splines(centres, k, cyclic=cyclic)
        bases.append(np.zeros((n_cells, k)))
        np.put_along_axis(bases[-1], places, values, axis=1)
    finest = bases[-1]
    gram = finest.T @ finest
    coarser = [dense(np.linalg.solve(gram, finest.T @ basis)) for basis in bases[:-1]]
    return NestedBases(values, places, coarser)


def directions(design: Design) -> list[Direction]:
    """List every curve and every margin of a surface, in all of a design's formulas."""
    return [
        Direction(formula, term, curve)
        for formula, part in {"": design, **design.of_further}.items()
        for term in part.smooths
        for curve in term.parts()
        if isinstance(curve, Smooth) and curve.k
    ]


def _sums(
    design: Design, fit: RegressionFit, weights: str | None, chunk: Chunk
) -> tuple[Array, ...]:
    """Return each direction's sums of these rows' scores."""
    block = design.encode(chunk, weights, labelled=True)
    counts = None if fit.precisions else block.weight
    typical = fit.responses[0].centred[0]
    with np.errstate(all="ignore"):  # a fit without noise has no finite scores, and no misfit
        scores = row_scores(fit, block, list(design.further))
        by_formula = {name: summands(part, counts, typical) for name, part in scores.items()}
        return tuple(
            direction.sums(design, chunk, by_formula[direction.formula])
            for direction in directions(design)
        )


def smooths_edf(design: Design, fit: Fit) -> float:
    """Return the effective degrees of freedom of all the smooths together."""
    return float(sum(fit.statistics(design.layout)[0].get("edf", {}).values()))


def bend_tests(
    design: Design, method: Method[Any], rows: UsableRows, fit: Fit
) -> Iterator[tuple[Direction, Bends]]:
    """Test the residuals along each direction, in one pass over the rows."""
    work = partial(_sums, design, linear(fit), rows.weights)
    by_direction = rows.pieces(design, method.response_family).fold(work, add_each) or ()
    edf = smooths_edf(design, fit)
    inflation = fit.n / max(fit.n - edf, 1.0)
    if design.layout.paths:  # what a path leaves can vary up to twice as much at low frequencies
        inflation *= 2
    for direction, sums in zip(directions(design), by_direction, strict=False):
        if np.isfinite(sums).all():
            yield direction, direction.bends(sums, inflation, edf)
