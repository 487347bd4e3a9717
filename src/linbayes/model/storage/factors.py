"""The records of a factor's blocks, which no other code outside `core.factors` reads.

A new kind of factor that keeps the rows' information in another form adds its record to
`Information`. The factor itself is not saved, but computed again on loading.
"""

from typing import Annotated, Self

from msgspec import Meta

from linbayes.common.arrays import Rows
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.registry import KINDS
from linbayes.core.factors.structure import Crossing, Structure
from linbayes.core.linalg.stacks import DenseStack, SparseStack
from linbayes.core.posterior.conditionals import StoredFactors
from linbayes.model.storage.records import Floats, Integers, Record, to_value


class CrossingRecord(Record):
    """The preconditioner of an iterative factor, over its groupings' effects but the innermost's.

    Effects with one number in `clusters` are factored together. Each of the `children` follows the
    effect of a coarser grouping that stands at the same place in `parents`.
    """

    holds = Crossing

    clusters: Integers
    children: Integers
    parents: Integers
    n_probes: Annotated[int, Meta(ge=1, le=1000)]


class StructureRecord(Record):
    """The kind of factor that holds the posterior precision, and its order of the coefficients.

    The `eliminated_groupings`, innermost first, are nested and are held level by level.
    `outer_levels` gives the level of the next that each of their levels lies in. The dense block
    has the design's columns, and then the effects of each other grouping, term by term. With a
    `crossing`, the eliminated groupings are not nested. With `loadings`, they are series on the
    same points, whose states have those coefficients in the linear predictor. The levels'
    cross-products are then of that sum alone, for each class, and `n_uneven` is a measure of cost.
    """

    holds = Structure
    attributes = {"factor": "kind", "eliminated_groupings": "eliminated"}

    factor: Annotated[str, Meta(pattern=f"^({'|'.join(KINDS)})$")]
    n_columns: int
    n_levels: tuple[int, ...]
    n_terms: tuple[int, ...]
    eliminated_groupings: tuple[int, ...]
    outer_levels: tuple[Integers, ...]
    sparse: bool
    crossing: CrossingRecord | None = None
    loadings: tuple[tuple[float, ...], ...] = ()
    n_uneven: int = 0


class SparseMatrixRecord(Record):
    """A matrix in compressed sparse rows."""

    attributes = {"values": "data", "columns": "indices", "row_starts": "indptr"}

    values: Floats
    columns: Integers
    row_starts: Integers
    n_columns: int

    @classmethod
    def of(cls, matrix: Rows) -> Self:
        return cls.copy_of(matrix, n_columns=matrix.shape[1])

    def value(self) -> Rows:
        from scipy.sparse import csr_array

        row_starts = self.row_starts.value()
        matrix = csr_array(
            (self.values.value(), self.columns.value(), row_starts),
            shape=(len(row_starts) - 1, self.n_columns),
        )
        matrix.check_format()
        return matrix


class DenseMatricesRecord(Record, tag_field="kind", tag="dense"):
    """A matrix for each component, or one for all, along the first axis of an array."""

    holds = DenseStack
    attributes = {"matrices": "values"}

    matrices: Floats


class SparseMatricesRecord(Record, tag_field="kind", tag="sparse"):
    """A sparse matrix for each component, or one for all."""

    holds = SparseStack

    matrices: tuple[SparseMatrixRecord, ...]

    @classmethod
    def of(cls, stack: SparseStack) -> Self:
        return cls(tuple(map(SparseMatrixRecord.of, stack.matrices)))


Matrices = DenseMatricesRecord | SparseMatricesRecord


class LevelProductsRecord(Record):
    """By innermost level: the cross-products of its effects, and theirs with the dense block."""

    holds = "linbayes.core.factors.cholesky.cross_products:LevelProducts"
    attributes = {"with_dense_block": "coupling"}

    within: Floats
    with_dense_block: Matrices


class CrossProductsRecord(Record, tag_field="kind", tag="cross_products"):
    """The weighted cross-products of the dense block, and of any eliminated groupings."""

    holds = "linbayes.core.factors.cholesky.cross_products:CrossProducts"

    dense_block: Floats
    level_blocks: LevelProductsRecord | None


class CrossedProductsRecord(Record, tag_field="kind", tag="crossed_products"):
    """The weighted cross-products of groupings that cross, for an iterative factor.

    `by_grouping` has each one's products with itself and with the dense block, and the first has
    that block's own. `links` has those of each pair, in the order (1, 2), (1, 3), (2, 3). With
    `lost` blocks M for the first grouping's levels, the others' products are less by C'MC, where C
    is their links with the first.
    """

    holds = "linbayes.core.factors.iterative.products:CrossedProducts"

    by_grouping: tuple[CrossProductsRecord, ...]
    links: tuple[SparseMatricesRecord, ...]
    lost: Floats | None


Information = CrossProductsRecord | CrossedProductsRecord


class CoefficientsRecord(Record):
    """The coefficients of each component, less the prior's mean, in the structure's order."""

    holds = Coefficients

    dense_block: Floats
    level_blocks: tuple[Floats, ...]


class StoredFactorsRecord(Record, tag_field="kind", tag="stored_factors"):
    """Components that each have a covariance root of their own.

    The dense block is mean + root u, and a level's effects are mean + level_root (v - loadings'
    root u), for standard normal u and v. `group_roots` are of each grouping's prior covariance.
    """

    holds = StoredFactors

    means: CoefficientsRecord
    root: Floats
    level_roots: tuple[Floats, ...]
    level_loadings: tuple[Matrices, ...]
    group_roots: tuple[Floats, ...]

    @classmethod
    def of(cls, nodes: StoredFactors) -> Self:
        from linbayes.core.factors.cholesky.gaussians import BlockGaussians

        gaussians = nodes.stored
        assert isinstance(gaussians, BlockGaussians)
        return cls.copy_of(
            nodes,
            means=nodes.mean,
            root=gaussians.root,
            level_roots=[block.root for block in gaussians.tree.blocks],
            level_loadings=[block.to_dense for block in gaussians.tree.blocks],
        )

    def value(self) -> StoredFactors:
        from linbayes.core.factors.cholesky.elimination import LevelTree
        from linbayes.core.factors.cholesky.gaussians import BlockGaussians
        from linbayes.core.factors.cholesky.level_blocks import LevelBlocks

        pairs = zip(to_value(self.level_roots), to_value(self.level_loadings), strict=True)
        blocks = tuple(LevelBlocks(root, loadings, root[:, :0]) for root, loadings in pairs)
        gaussians = BlockGaussians(self.means.value(), self.root.value(), LevelTree(blocks, ()))
        return StoredFactors(gaussians, to_value(self.group_roots))
