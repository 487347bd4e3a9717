"""The records of the Cholesky factor's blocks, which no other code outside `core.factors` reads."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

from linbayes.core.factors.cholesky.cross_products import CrossProducts, LevelProducts
from linbayes.core.factors.cholesky.elimination import LevelTree
from linbayes.core.factors.cholesky.gaussians import BlockGaussians
from linbayes.core.factors.cholesky.level_blocks import LevelBlocks
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.structure import Structure
from linbayes.core.linalg.arrays import Array
from linbayes.core.linalg.stacks import Stack
from linbayes.core.posterior.conditionals import StoredFactors
from linbayes.model.file.shapes import (
    ARRAY,
    COUNT,
    FLAG,
    INDICES,
    STACK,
    Key,
    listed,
    optional,
    record,
    viewed,
)

STRUCTURE = record(
    "structure",
    Structure,
    n_columns=COUNT,
    n_levels=listed(COUNT),
    n_terms=listed(COUNT),
    nested_groupings=Key("eliminated", listed(COUNT)),
    outer_levels=listed(INDICES),
    sparse=FLAG,
)
CROSS_PRODUCTS = record(
    "cross_products",
    CrossProducts,
    columns=Key("dense_block", ARRAY),
    levels=Key(
        "level_blocks",
        optional(
            record(
                "level_products",
                LevelProducts,
                own=Key("within", ARRAY),
                with_columns=Key("coupling", STACK),
            )
        ),
    ),
)
COEFFICIENTS = record(
    "coefficients",
    Coefficients,
    columns=Key("dense_block", ARRAY),
    levels=Key("level_blocks", listed(ARRAY)),
)


def _stored(
    mean: Coefficients,
    root: Array,
    level_roots: Sequence[Array],
    to_dense: Sequence[Stack],
    group_roots: tuple[Array, ...],
) -> StoredFactors:
    pairs = zip(level_roots, to_dense, strict=True)
    tree = LevelTree(tuple(LevelBlocks(own, links, own[:, :0]) for own, links in pairs), ())
    return StoredFactors(BlockGaussians(mean, root, tree), group_roots)


def _of_stored(nodes: StoredFactors) -> SimpleNamespace:
    stored = nodes.stored
    assert isinstance(stored, BlockGaussians)
    return SimpleNamespace(
        mean=nodes.mean,
        root=stored.root,
        level_roots=[own.root for own in stored.tree.blocks],
        to_dense=[own.to_dense for own in stored.tree.blocks],
        group_roots=nodes.group_roots,
    )


_STORED = record(
    "stored_factors",
    _stored,
    means=Key("mean", COEFFICIENTS),
    root=ARRAY,
    level_roots=listed(ARRAY),
    level_loadings=Key("to_dense", listed(STACK)),
    group_roots=listed(ARRAY),
)
STORED_FACTORS = viewed(_STORED, _of_stored)
