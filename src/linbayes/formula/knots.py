"""Where even knots would leave most rows in a few intervals, the knots follow the quantiles."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.summaries.quantiles import Bins, quantiles
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node
from linbayes.parallel.parts import Parts

Counts = Callable[[Chunk], Vector | None]
"""A function that says how many times each row counts. It returns None if each counts once."""

# A column is crowded if one seventeenth of its range holds over a third of the rows.
_WINDOWS, _MOST_IN_WINDOW = 17, 1 / 3
_BINS_PER_WINDOW = 64
# The quantiles lie closer in the tails, whose few rows stretch far and need knots of their own.
_PROBABILITIES = np.sin(np.linspace(0, np.pi / 2, 17)) ** 2
_LONGEST = 8.0  # a step's width, against its shorter neighbour's
_BLUR = 1.5  # widths, over which each step is spread


def with_quantiles(
    rows: Parts[Chunk], counts: Counts, smoothed: list[Node], extents: Mapping[str, Extent]
) -> dict[str, Extent]:
    """Return the extents, with quantiles added for each smoothed expression that is crowded."""
    updated = dict(extents)
    varying = [node for node in smoothed if extents[node.text].distinct > 1]
    if not varying:
        return updated
    histograms = rows.fold(partial(_histograms, counts, varying, updated), operator.add)
    assert histograms is not None  # a column that varies has rows
    for node, histogram in zip(varying, histograms, strict=True):
        window_counts = np.convolve(histogram, np.ones(_BINS_PER_WINDOW), "valid")
        if window_counts.max() > (_MOST_IN_WINDOW + 1e-9) * histogram.sum():
            extent = extents[node.text]
            count = partial(_bins_of_all_rows, rows, counts, node, extents)
            inner = quantiles(count, extent.low, extent.high, _PROBABILITIES[1:-1]).tolist()
            updated[node.text] = replace(extent, quantiles=(extent.low, *inner, extent.high))
    return updated


def _histograms(
    counts: Counts, nodes: list[Node], extents: Mapping[str, Extent], chunk: Chunk
) -> Matrix:
    """Count a chunk's rows in even bins over each expression's range, as (expressions, bins)."""
    n_bins = _WINDOWS * _BINS_PER_WINDOW
    weight = counts(chunk)
    histograms = []
    for node in nodes:
        extent = extents[node.text]
        places = evaluate.numbers(node, chunk, extents) - extent.low
        places *= n_bins / (extent.high - extent.low)
        histograms.append(np.bincount(places.astype(np.intp).clip(0, n_bins - 1), weight, n_bins))
    return np.array(histograms)


def _bins_of_all_rows(
    rows: Parts[Chunk], counts: Counts, node: Node, extents: Mapping[str, Extent], edges: Vector
) -> Bins:
    """Make one pass that counts an expression's values between these edges."""
    bins = rows.fold(partial(_bins_of_chunk, counts, node, extents, edges), Bins.merge)
    assert bins is not None
    return bins


def _bins_of_chunk(
    counts: Counts, node: Node, extents: Mapping[str, Extent], edges: Vector, chunk: Chunk
) -> Bins:
    return Bins.of(edges, evaluate.numbers(node, chunk, extents), counts(chunk))


@dataclass(frozen=True)
class SmoothRank:
    """This maps a column's range smoothly onto 0 to 1, and is close to the column's rank.

    It is a sum of Cauchy distribution functions, one for each step between the quantiles. Beyond
    the range it goes on along its tangent.
    """

    quantiles: tuple[float, ...]

    @cached_property
    def steps(self) -> tuple[Vector, Vector]:
        """The steps' centres and widths. Rows at one value need no knots, so ties count once."""
        values = np.unique(self.quantiles)
        gaps = np.diff(values)
        # A long step beside a short one has most of its rows at that end.
        padded = np.pad(gaps, 1, constant_values=1e9 * gaps.sum())
        before, after = padded[:-2], padded[2:]
        widths = np.minimum(gaps, _LONGEST * np.minimum(before, after))
        centres = values[:-1] + widths / 2 + (gaps - widths) / (1 + (after / before) ** 4)
        return centres, _BLUR * widths

    def _unscaled_rank(self, x: Vector) -> Vector:
        """Return Σ arctan((x - centre) / width), summed over the steps."""
        centres, widths = self.steps
        return np.arctan((x[:, None] - centres) / widths).sum(axis=1)

    @cached_property
    def ends(self) -> Vector:
        """The unscaled rank at the two ends of the range."""
        return self._unscaled_rank(np.array([self.quantiles[0], self.quantiles[-1]]))

    def _clipped(self, x: Vector) -> Vector:
        return np.clip(x, self.quantiles[0], self.quantiles[-1])

    def slope(self, x: Vector) -> Vector:
        """Return the map's derivative, which is constant beyond each end of the range."""
        centres, widths = self.steps
        densities = 1 / (widths * (1 + ((self._clipped(x)[:, None] - centres) / widths) ** 2))
        return densities.sum(axis=1) / np.ptp(self.ends)

    def __call__(self, x: Vector) -> Vector:
        """Return the smooth rank of each value, which is outside 0 to 1 beyond the range."""
        within = self._clipped(x)
        rank = (self._unscaled_rank(within) - self.ends[0]) / np.ptp(self.ends)
        beyond = np.flatnonzero(x != within)
        rank[beyond] += self.slope(x[beyond]) * (x - within)[beyond]
        return rank
