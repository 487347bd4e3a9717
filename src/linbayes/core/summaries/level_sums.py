"""What default priors need from the rows and, for a Gaussian response, all that the fit needs."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import numpy as np

from linbayes.core.linalg.arrays import Indices, Matrix, Vector, column_norms, or_one
from linbayes.core.summaries.block_factor import choose_shift
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.cross import CrossProducts, by_grouping
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments, block_moments
from linbayes.core.summaries.structure import BlockStructure


@dataclass(frozen=True)
class ColumnSummary:
    moments: Moments  # of the plain columns and the response
    totals: Vector  # weighted sums: of the smooths' columns, then each grouping's and their squares

    @staticmethod
    def of(layout: Layout, block: Block) -> ColumnSummary:
        weight = np.ones(len(block)) if block.weight is None else block.weight
        more = layout.n_plain < layout.n_slopes
        totals = [weight @ block.read()[:, layout.n_plain :] if more else np.zeros(0)]
        totals += [weight @ z for group in block.groups for z in (group.z, group.z**2)]
        return ColumnSummary(
            block_moments(layout.names, _plain(layout, block)), np.concatenate(totals)
        )

    def merge(self, other: ColumnSummary) -> ColumnSummary:
        return ColumnSummary(self.moments.merge(other.moments), self.totals + other.totals)

    def means(self, layout: Layout) -> Vector:
        """Of every slope's column."""
        smooths = self.totals[: layout.n_slopes - layout.n_plain] / self.moments.weight
        return np.append(self.moments.mean[: layout.n_plain], smooths)

    def group_columns(self, layout: Layout) -> list[tuple[Vector, Vector]]:
        """The means and the sds of each grouping's columns."""
        found, start = [], layout.n_slopes - layout.n_plain
        for size in (len(group.terms) for group in layout.groups):
            mean, square = (
                self.totals[start : start + 2 * size].reshape(2, -1) / self.moments.weight
            )
            variance = square - mean**2
            found.append((mean, np.sqrt(np.where(variance > 1e-14 * square, variance, 0.0))))
            start += 2 * size
        return found


def _plain(layout: Layout, block: Block) -> Block:
    x = block.x[:, : layout.n_plain] if layout.n_plain < layout.n_slopes else block.x
    return replace(block, x=x, y=block.y.reshape(len(block), -1).astype(np.float64, copy=False))


def level_totals(cross: CrossProducts, order: BlockStructure, at: int) -> Matrix:
    """Return each dense column's total by level, in a grouping whose first term is an intercept."""
    dense = np.arange(order.n_dense)
    if at in order.places:
        return cross.border[0, dense, order.places[at]][:, : order.n_levels[at]]
    assert cross.nest is not None
    inner = cross.nest.coupling.of_rows(dense).filled()
    inner = inner.reshape(-1, len(dense), *order.nest_shape)[0]
    return by_grouping(inner, order)[order.nest.index(at)][:, 0]


@dataclass(frozen=True)
class LevelSums:
    """Cross-products about a shift, with the response as one more slope, after the others."""

    column_summary: ColumnSummary
    shift: Vector
    structure: BlockStructure
    cross: CrossProducts
    # Where the weights are known errors: the moments with no weights, and under their squares.
    reweighted: tuple[Moments, ...] = ()
    # By grouping: where its levels stand among more of them, if they are not the first.
    moved: Mapping[int, Indices] = field(default_factory=dict)

    @staticmethod
    def of(layout: Layout, structure: BlockStructure, known: bool, block: Block) -> LevelSums:
        column_summary, near = ColumnSummary.of(layout, block), choose_shift(_plain(layout, block))
        shift = np.zeros(layout.n_slopes + 1)
        shift[: layout.n_plain], shift[-1] = near[:-1], near[-1]

        def of_tile(rows: Block) -> CrossProducts:
            rows = structure.arranged(rows, shift)
            weights = None if rows.weight is None else rows.weight[None]
            return CrossProducts.of(rows, structure, weights)

        cross = reduce(operator.add, map(of_tile, structure.tiles(block, 1)))
        weights = (None, block.weight**2) if known and block.weight is not None else ()
        each = (ColumnSummary.of(layout, replace(block, weight=own)).moments for own in weights)
        return LevelSums(column_summary, shift, structure, cross, tuple(each))

    def without_response(self) -> CrossProducts:
        kept = np.delete(np.arange(self.structure.width), self.structure.n_dense - 1)
        return self.cross.of_columns(kept)

    def merge(self, other: LevelSums) -> LevelSums:
        """`other` may have more levels, after those that this has."""
        cross = self.about(other.shift, other.structure).cross + other.cross
        columns = self.column_summary.merge(other.column_summary)
        reweighted = tuple(map(Moments.merge, self.reweighted, other.reweighted))
        return LevelSums(columns, other.shift, other.structure, cross, reweighted)

    def of_levels(self, at: int) -> Matrix:
        """By level, where the first term is an intercept: weight, then mean slopes and response."""
        sums = level_totals(self.cross, self.structure, at)
        return np.column_stack([sums[0], self.shift + (sums[1:] / sums[0]).T])

    def typical_weight(self, layout: Layout) -> float:
        """Of a study: that of Higgins and Thompson's I², which allows for the plain terms."""
        if not self.reweighted:
            return 1.0
        moments = self.column_summary.moments
        origin = moments.mean if layout.intercept else 0 * moments.mean

        def root(own: Moments) -> Matrix:
            rows = np.vstack(
                [
                    np.append(1.0, own.mean - origin) * own.weight**0.5,
                    np.pad(own.factor, ((0, 0), (1, 0))),
                ]
            )
            return rows[:, 0 if layout.intercept else 1 : layout.n_plain + 1]

        weighted, squared = root(moments), root(self.reweighted[1])
        sizes = or_one(column_norms(weighted))
        solved, _, rank, _ = np.linalg.lstsq((weighted / sizes).T, (squared / sizes).T, rcond=1e-9)
        if moments.n_rows <= rank:
            return moments.weight / moments.n_rows
        return float(moments.weight - (solved**2).sum()) / (moments.n_rows - int(rank))

    def places(self, at: int) -> Indices:
        return self.moved.get(at, np.arange(self.structure.n_levels[at]))

    def about(self, shift: Vector, there: BlockStructure) -> LevelSums:
        """The same sums about another shift, and in a structure that may have more levels."""
        here = self.structure
        places = [np.arange(here.n_dense)]
        for at, place in there.places.items():
            terms = there.n_levels[at] * np.arange(here.n_terms[at])
            places.append((place.start + terms[:, None] + self.places(at)).ravel())
        # A change of shift adds a multiple of the column of ones to each column.
        rows = np.concatenate([*places, np.arange(1, here.n_dense)])
        columns = np.append(np.arange(here.width), np.zeros(here.n_dense - 1, np.intp))
        values = np.append(np.ones(here.width), self.shift - shift)
        if there.sparse:
            from scipy.sparse import csr_array

            change = csr_array((values, (rows, columns)), shape=(there.width, here.width))
        else:
            change = np.zeros((there.width, here.width))
            change[rows, columns] = values
        moved = self.cross.mapped(change, sparse=there.sparse)
        if here.nest and there.nest_shape != here.nest_shape:
            moved = moved.spread_out(self.places(here.nest[0]), there.nest_shape[1])
        return LevelSums(self.column_summary, shift, there, moved)


def sum_levels(
    source: Source, previous: LevelSums | None = None, *, known: bool = False
) -> LevelSums:
    nest = previous.structure.nest if previous else None
    structure = BlockStructure.of(source.layout, source.sparse, nest)
    structure = replace(structure, n_dense=structure.n_dense + 1)
    sums = source.fold(partial(LevelSums.of, source.layout, structure, known), LevelSums.merge)
    return sums if previous is None else previous.merge(sums)
