"""The sums over the rows that are all that a fit to a Gaussian response needs."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, column_norms, or_one
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Information
from linbayes.core.factors.registry import kind_of, settled_structure, structure_for
from linbayes.core.factors.structure import Structure
from linbayes.core.summaries.block_factor import choose_shift
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.level_sums import ColumnSummary, plain_part
from linbayes.core.summaries.moments import Moments


@dataclass(frozen=True)
class LevelSums:
    """The cross-products of [1, columns, response, group effects], taken about a shift."""

    column_summary: ColumnSummary
    shift: Vector
    structure: Structure
    cross: Information
    # Where the weights are known errors: the moments with no weights, and under their squares.
    reweighted: tuple[Moments, ...] = ()
    # By grouping: where its levels stand among more of them, if they are not the first.
    moved: Mapping[int, Indices] = field(default_factory=dict)

    @staticmethod
    def of(layout: Layout, structure: Structure, known: bool, block: Block) -> LevelSums:
        """Sum one block of rows, about a shift near their means."""
        column_summary, near = (
            ColumnSummary.of(layout, block),
            choose_shift(plain_part(layout, block)),
        )
        shift = np.zeros(layout.n_slopes + 1)
        shift[: layout.n_plain], shift[-1] = near[:-1], near[-1]
        cross = _information(structure, shift, block)
        weights = (None, block.weight**2) if known and block.weight is not None else ()
        reweighted = (
            ColumnSummary.of(layout, replace(block, weight=weight)).moments for weight in weights
        )
        return LevelSums(column_summary, shift, structure, cross, tuple(reweighted))

    def without_response(self) -> Information:
        return self.cross.without_plain(self.structure.n_columns - 1)

    def with_residual(self, mean: Vector) -> tuple[Coefficients, float]:
        """Return Xᵀr and rᵀr, for the residual r = y - X mean of some plain coefficients."""
        structure, weights = self.structure, np.append(-mean, 1.0)
        no_effects = [
            np.zeros((1, *shape))
            for shape in zip(structure.n_terms, structure.n_levels, strict=True)
        ]
        products = self.cross.times(structure.coefficients(weights[None], no_effects), structure)
        squares = float(products.plain(len(weights))[0] @ weights)
        return products.spliced(len(mean), len(weights)), squares

    def merge(self, other: LevelSums) -> LevelSums:
        """Add the sums of other rows, which may have more levels after those that these have."""
        cross = self.about(other.shift, other.structure).cross + other.cross
        columns = self.column_summary.merge(other.column_summary)
        reweighted = tuple(map(Moments.merge, self.reweighted, other.reweighted))
        return LevelSums(columns, other.shift, other.structure, cross, reweighted)

    def of_levels(self, grouping: int) -> Matrix:
        """Return each level's weight, and then its mean columns and response.

        The grouping's first term must be an intercept.
        """
        sums = self.cross.level_totals(self.structure, grouping)
        return np.column_stack([sums[0], self.shift + (sums[1:] / sums[0]).T])

    def typical_weight(self, layout: Layout) -> float:
        """Return the typical precision of a study, as Higgins and Thompson's I² takes it.

        It is (tr W - tr((XᵀWX)⁻¹XᵀW²X)) / (n - p), which allows for the p plain terms.
        """
        if not self.reweighted:
            return 1.0
        moments = self.column_summary.moments
        origin = moments.mean if layout.intercept else 0 * moments.mean

        def root(weighting: Moments) -> Matrix:
            rows = np.vstack(
                [
                    np.append(1.0, weighting.mean - origin) * weighting.weight**0.5,
                    np.pad(weighting.factor, ((0, 0), (1, 0))),
                ]
            )
            return rows[:, 0 if layout.intercept else 1 : layout.n_plain + 1]

        weighted, squared = root(moments), root(self.reweighted[1])
        sizes = or_one(column_norms(weighted))
        solved, _, rank, _ = np.linalg.lstsq((weighted / sizes).T, (squared / sizes).T, rcond=1e-9)
        if moments.n_rows <= rank:
            return moments.weight / moments.n_rows
        return float(moments.weight - (solved**2).sum()) / (moments.n_rows - int(rank))

    def places(self, grouping: int) -> Indices:
        """Return where a grouping's levels stand among those of later rows."""
        return self.moved.get(grouping, np.arange(self.structure.n_levels[grouping]))

    def about(self, shift: Vector, structure: Structure) -> LevelSums:
        """Return the same sums about another shift, in a structure that may have more levels."""
        levels = {grouping: self.places(grouping) for grouping in range(len(structure.n_levels))}
        cross = self.cross.moved(self.structure, structure, self.shift - shift, levels)
        return LevelSums(self.column_summary, shift, structure, cross)


def sum_levels_in(source: Source, structure: Structure, *, known: bool = False) -> LevelSums:
    """Sum the rows in a model's structure. `known` says that the weights are precisions."""
    with_response = replace(structure, n_columns=structure.n_columns + 1)
    return source.fold(partial(LevelSums.of, source.layout, with_response, known), LevelSums.merge)


def sum_levels(
    source: Source,
    previous: LevelSums | None = None,
    *,
    known: bool = False,
    kind: str | None = None,
) -> LevelSums:
    """Choose a structure, sum the rows in it, and merge any `previous` sums.

    `kind` forces the kind of factor. If the sums call for another kind, the rows are read again.
    """
    layout, like = source.layout, None if previous is None else previous.structure
    structure = structure_for(layout, source.sparse, like=like, kind=kind)
    sums = sum_levels_in(source, structure, known=known)
    sums = sums if previous is None else previous.merge(sums)
    settled = settled_structure(
        structure,
        layout,
        source.sparse,
        lambda: (sums.cross, sums.column_summary.moments.n_rows),
        is_fixed=like is not None or kind is not None,
    )
    if settled.kind != structure.kind:
        return sum_levels_in(source, settled, known=known)
    return replace(sums, structure=replace(sums.structure, crossing=settled.crossing))


def unit_information(structure: Structure, source: Source) -> tuple[Information, float]:
    """Return the information that the rows would give about a Gaussian mean, and their weight."""
    information, weight = source.total(partial(_unit_information, structure))
    return information, weight


def _unit_information(structure: Structure, block: Block) -> tuple[Information, float]:
    no_shift = np.zeros(structure.n_columns - 1)
    return _information(structure, no_shift, block), block.total_weight


def _information(structure: Structure, shift: Vector, block: Block) -> Information:
    """Return the cross-products of one block of rows about a shift, a tile at a time."""

    def of_tile(rows: Block) -> Information:
        rows = structure.arranged(rows, shift)
        weights = None if rows.weight is None else rows.weight[None]
        return kind_of(structure).information(structure, rows, weights)

    return reduce(operator.add, map(of_tile, structure.tiles(block, 1)))
