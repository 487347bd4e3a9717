"""The average row of a design, which explanations are measured from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.core.linalg.arrays import Indices, Matrix, Vector
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout


@dataclass(frozen=True)
class Average:
    weight: float
    slopes: Vector
    offset: float
    responses: Vector  # or the class number
    groups: tuple[Matrix, ...]  # each grouping's columns, by term and level

    @staticmethod
    def of(layout: Layout, block: Block) -> Average:
        """The block's weights are counts."""
        weight = np.ones(len(block)) if block.weight is None else block.weight
        shares = weight / (total := float(weight.sum()))
        groups = (
            by_level(rows.codes, group.n_levels, shares * rows.z.T)
            for rows, group in zip(block.groups, layout.groups, strict=True)
        )
        offset = 0.0 if block.offset is None else float(shares @ block.offset)
        responses = np.atleast_1d(shares @ block.y)
        return Average(total, shares @ block.x, offset, responses, tuple(groups))

    def merge(self, other: Average) -> Average:
        """`other` may have more levels."""
        share = other.weight / (weight := self.weight + other.weight)

        def mixed(ours: Any, theirs: Any) -> Any:
            return ours + share * (theirs - ours)

        groups = (
            mixed(np.pad(ours, ((0, 0), (0, theirs.shape[1] - ours.shape[1]))), theirs)
            for ours, theirs in zip(self.groups, other.groups, strict=True)
        )
        return Average(
            weight,
            mixed(self.slopes, other.slopes),
            mixed(self.offset, other.offset),
            mixed(self.responses, other.responses),
            tuple(groups),
        )

    def spread_out(self, layout: Layout, places: Mapping[int, Indices]) -> Average:
        """With the levels of some groupings at these places, among those that the layout has."""
        groups = list(self.groups)
        for at, own in places.items():
            groups[at] = by_level(own, layout.groups[at].n_levels, groups[at])
        return replace(self, groups=tuple(groups))

    def matches(self, other: Average) -> bool:
        """Whether these are, by all signs, the same rows."""
        ours, theirs = (np.r_[a.weight, a.slopes, a.offset, a.responses] for a in (self, other))
        return bool(np.allclose(ours, theirs, rtol=1e-9, atol=1e-12 * np.abs(ours[1:]).max()))
