"""The moments of a design's columns, which default priors take their units from."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments, block_moments


@dataclass(frozen=True)
class ColumnSummary:
    """The moments of the plain columns and the response, and the totals of all other columns."""

    moments: Moments  # of the plain columns and the response
    totals: Vector  # weighted sums: of the smooths' columns, then each grouping's and their squares

    @staticmethod
    def of(layout: Layout, block: Block) -> ColumnSummary:
        weight = np.ones(len(block)) if block.weight is None else block.weight
        more = layout.n_plain < layout.n_slopes
        totals = [weight @ block.read()[:, layout.n_plain :] if more else np.zeros(0)]
        totals += [weight @ z for group in block.groups for z in (group.z, group.z**2)]
        return ColumnSummary(
            block_moments(layout.names, plain_part(layout, block)), np.concatenate(totals)
        )

    def merge(self, other: ColumnSummary) -> ColumnSummary:
        return ColumnSummary(self.moments.merge(other.moments), self.totals + other.totals)

    def means(self, layout: Layout) -> Vector:
        """Return the mean of every slope's column."""
        smooths = self.totals[: layout.n_slopes - layout.n_plain] / self.moments.weight
        return np.append(self.moments.mean[: layout.n_plain], smooths)

    def group_columns(self, layout: Layout) -> list[tuple[Vector, Vector]]:
        """Return the means and the sds of each grouping's columns."""
        by_grouping, start = [], layout.n_slopes - layout.n_plain
        for size in (len(group.terms) for group in layout.groups):
            mean, square = (
                self.totals[start : start + 2 * size].reshape(2, -1) / self.moments.weight
            )
            variance = square - mean**2
            by_grouping.append((mean, np.sqrt(np.where(variance > 1e-14 * square, variance, 0.0))))
            start += 2 * size
        return by_grouping


def plain_part(layout: Layout, block: Block) -> Block:
    """Return the rows without their smooths' columns, and with the response as a matrix."""
    x = block.x[:, : layout.n_plain] if layout.n_plain < layout.n_slopes else block.x
    return replace(block, x=x, y=block.y.reshape(len(block), -1).astype(np.float64, copy=False))
