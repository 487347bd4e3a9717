"""This module holds the average row of a design, which explanations are measured from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout

V = TypeVar("V", float, Vector)


@dataclass(frozen=True)
class Average:
    """The weighted means of the design's columns, the offset and the responses over some rows."""

    weight: float  # the total
    slopes: Vector  # the mean of each slope's column
    offset: float
    responses: Vector  # the mean of each response, or of the class number
    # For each grouping, (terms, levels): the mean over all rows of the column that an effect
    # multiplies, which is 0 outside its level.
    groups: tuple[Matrix, ...]

    @staticmethod
    def of(layout: Layout, block: Block) -> Average:
        """Average a block whose weights are counts."""
        weight = np.ones(len(block)) if block.weight is None else block.weight
        total = float(weight.sum())
        shares = weight / total
        groups = (
            by_level(rows.codes, group.n_levels, shares * rows.z.T)
            for rows, group in zip(block.groups, layout.groups, strict=True)
        )
        offset = 0.0 if block.offset is None else float(shares @ block.offset)
        responses = np.atleast_1d(shares @ block.y)
        return Average(total, shares @ block.x, offset, responses, tuple(groups))

    def merge(self, other: Average) -> Average:
        """Return the average of both sets of rows. `other` may have further levels, at the end."""
        weight = self.weight + other.weight
        share = other.weight / weight

        def pooled(first: V, second: V) -> V:
            return first + share * (second - first)

        groups = (
            pooled(np.pad(first, ((0, 0), (0, second.shape[1] - first.shape[1]))), second)
            for first, second in zip(self.groups, other.groups, strict=True)
        )
        return Average(
            weight,
            pooled(self.slopes, other.slopes),
            pooled(self.offset, other.offset),
            pooled(self.responses, other.responses),
            tuple(groups),
        )

    def spread_out(self, layout: Layout, places: Mapping[int, Indices]) -> Average:
        """Renumber the levels for a layout that has more. `places` has new numbers by grouping."""
        groups = list(self.groups)
        for grouping, numbers in places.items():
            groups[grouping] = by_level(numbers, layout.groups[grouping].n_levels, groups[grouping])
        return replace(self, groups=tuple(groups))

    def matches(self, other: Average) -> bool:
        """Say whether the total weights and the means agree, as they do for the same rows."""
        first, second = (np.r_[a.weight, a.slopes, a.offset, a.responses] for a in (self, other))
        return bool(np.allclose(first, second, rtol=1e-9, atol=1e-12 * np.abs(first[1:]).max()))
