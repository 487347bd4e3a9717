"""The linear predictor that each coefficient belongs to, where a model has several."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.linalg.stacks import by_level
from linbayes.core.summaries.blocks import Block, LevelRows


@dataclass(frozen=True)
class Owners:
    """The predictor of each column of arranged rows, and of each term of their groupings."""

    of_dense_block: Indices
    of_level_blocks: tuple[Indices, ...]
    eliminated_levels: tuple[int, ...]

    @cached_property
    def columns(self) -> list[Indices]:
        """Each predictor's arranged columns. Its plain coefficients' places come first."""
        predictors = range(self.of_dense_block.max() + 1)
        return [np.flatnonzero(self.of_dense_block == predictor) for predictor in predictors]

    def rows_of(self, rows: Block, predictor: int) -> Block:
        """Return arranged rows with one predictor's columns and group terms alone."""
        columns = self.columns[predictor]
        unbroken = columns[-1] - columns[0] + 1 == len(columns)
        x = rows.x[:, slice(columns[0], columns[-1] + 1) if unbroken else columns]
        masks = [of_terms == predictor for of_terms in self.of_level_blocks]
        groups: tuple[LevelRows, ...] = ()
        if any(map(np.any, masks)):
            pairs = zip(rows.groups, masks, strict=True)
            groups = tuple(LevelRows(group.codes, group.z * mask) for group, mask in pairs)
        between = []
        for neighbours in rows.between:
            if neighbours.starts is None:
                is_kept = masks[neighbours.block]
            else:
                is_kept = self.of_dense_block[neighbours.starts] == predictor
            between.append(neighbours.of_terms(is_kept))
        return replace(rows, x=x, groups=groups, between=tuple(between))

    def eta(self, rows: Block, coefficients: Coefficients) -> Array:
        """Return the linear predictors without offsets: shape (predictors, nodes, rows)."""
        return np.array(
            [
                coefficients.eta_of_part(self.rows_of(rows, predictor), columns)
                for predictor, columns in enumerate(self.columns)
            ]
        )

    def summed(self, rows: Block, values: Array) -> Coefficients:
        """Return the sum of Xⱼᵀvⱼ over the predictors j, for v of the shape that `eta` has."""
        dense_block = np.empty((values.shape[1], len(self.of_dense_block)))
        for predictor, columns in enumerate(self.columns):
            dense_block[:, columns] = values[predictor] @ self.rows_of(rows, predictor).x
        groupings = zip(rows.groups, self.of_level_blocks, self.eliminated_levels, strict=True)
        effects = (
            by_level(group.codes, n_levels, values[of_terms].swapaxes(0, 1) * group.z.T)
            for group, of_terms, n_levels in groupings
        )
        return Coefficients(dense_block, tuple(effects))
