"""Eliminating nested groupings from the posterior precision, level by level.

Eliminating a level touches only the levels that it lies within, and the dense block. So nothing
else fills in, and the cost is in proportion to the levels. Arrays by level are as in
`linalg.chains`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import EPS, Array, Indices, Matrix, Vector
from linbayes.core.factors.cholesky.level_blocks import LevelBlocks
from linbayes.core.factors.cholesky.state_blocks import StateBlocks
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.linalg.chains import product, times, transposed, transposed_times
from linbayes.core.linalg.span_stack import SpanStack
from linbayes.core.linalg.stacks import Stack, by_level
from linbayes.core.priors.roots import LevelRoot, StateSpaceRoot


@dataclass(frozen=True)
class LevelTree:
    """The eliminated groupings' blocks of the factor, innermost first. There may be none.

    They give the effects' distribution given the dense block, in terms of standard normals ζ.
    """

    blocks: tuple[LevelBlocks, ...]
    outer_levels: tuple[Indices, ...]

    def take(self, nodes: Indices) -> LevelTree:
        return LevelTree(tuple(block.take(nodes) for block in self.blocks), self.outer_levels)

    def forward(self, sums: Coefficients, less: Sequence[Array] = ()) -> Coefficients:
        """Substitute forwards, from the innermost levels out.

        For a weighted sum of the coefficients, the result is its loading on each level's ζ, and the
        weights that are left for the dense block. `less` is taken from each grouping's loadings on
        the way.
        """
        dense_block, loadings, passed_up = sums.dense_block, [], None
        for depth, (block, weights) in enumerate(zip(self.blocks, sums.level_blocks, strict=True)):
            size = weights.shape[1]
            z = block.transposed_times(
                weights if passed_up is None else weights - passed_up[:, :size]
            )
            z = z - less[depth] if less else z
            loadings.append(z)
            dense_block = dense_block - block.to_dense.times(z.reshape(len(z), -1))
            if depth < len(self.outer_levels):
                passed = times(block.to_outer, z)
                passed = passed if passed_up is None else passed + passed_up[:, size:]
                passed_up = by_level(
                    self.outer_levels[depth], sums.level_blocks[depth + 1].shape[2], passed
                )
        return Coefficients(dense_block, tuple(loadings))

    def backward(self, dense_block: Matrix, zetas: Sequence[Array]) -> list[Array]:
        """Substitute backwards from offsets of the dense block, and return each grouping's z."""
        outermost_first, outer = [], None
        for depth in reversed(range(len(self.blocks))):
            block, z = self.blocks[depth], zetas[depth]
            z = z - block.to_dense.transposed_times(dense_block[:, :, None]).reshape(z.shape)
            if outer is not None:
                outer = outer.take(self.outer_levels[depth], axis=2)
                z -= transposed_times(block.to_outer, outer)
            outermost_first.append(z)
            if depth:
                effects = block.times(z)
                outer = effects if outer is None else np.concatenate([effects, outer], axis=1)
        return outermost_first[::-1]

    def effects(self, dense_block: Matrix, zetas: Sequence[Array]) -> tuple[Array, ...]:
        """Return the offsets of each grouping's effects, given the dense block's and these ζ."""
        pairs = zip(self.blocks, self.backward(dense_block, zetas), strict=True)
        return tuple(block.times(z) for block, z in pairs)

    def covariances(self, dense_root: Array) -> list[Array]:
        """Return, level by level, the covariance of what each grouping's blocks have `tracked`.

        This is a selected inverse, found from the outermost grouping inwards. `dense_root` is a
        root of the dense block's covariance.
        """
        first, *outer = self.blocks
        if isinstance(first, StateBlocks) and isinstance(first.to_dense, SpanStack) and not outer:
            return [first.tracked_by_span(dense_root)]
        outermost_first: list[Array] = []
        loadings, local = None, None  # the outer effects' loadings on ξ, and covariance given ξ
        for depth in reversed(range(len(self.blocks))):
            block = self.blocks[depth]
            n_nodes, size, _, n_levels = block.root.shape
            shared = block.to_dense.transposed_times(dense_root).reshape(
                n_nodes, size, n_levels, -1
            )
            shared, to_outer, given = block.tracked(shared)
            if loadings is not None and local is not None:
                loadings = loadings.take(self.outer_levels[depth], axis=2)
                local = local.take(self.outer_levels[depth], axis=3)
                shared = shared + np.einsum("nail,nalc->nilc", to_outer, loadings)
                moved = product(local, to_outer)
                given = given + product(transposed(to_outer), moved)
            outermost_first.append(given + np.einsum("nilc,njlc->nijl", shared, shared))
            if not depth:
                break
            effect_loadings = -np.einsum("njil,nilc->njlc", block.root, shared)
            effect_local = product(product(block.root, given), block.root.swapaxes(1, 2))
            if loadings is None or local is None:
                loadings, local = effect_loadings, effect_local
            else:
                side = -product(moved, block.root.swapaxes(1, 2))
                top = np.concatenate([effect_local, side.swapaxes(1, 2)], axis=2)
                local = np.concatenate([top, np.concatenate([side, local], axis=2)], axis=1)
                loadings = np.concatenate([effect_loadings, loadings], axis=1)
        return outermost_first[::-1]


@dataclass(frozen=True)
class Elimination:
    """The eliminated groupings' part of the factor, with what takes it to the coordinates u."""

    tree: LevelTree
    inverses: tuple[Array, ...]  # of each level's own Cholesky factor, in the prior's coordinates
    log_determinant: Vector | float = 0.0

    def whitened(self, gradient: Coefficients, at: Coefficients | None) -> Coefficients:
        """Substitute a log likelihood's gradient forwards, with the prior's at u if that is
        given.
        """
        groupings = zip(
            self.tree.blocks, self.inverses, at.level_blocks if at else (), strict=False
        )
        less = [
            block.transposed_innovations(transposed_times(inverse, u))
            for block, inverse, u in groupings
        ]
        return self.tree.forward(gradient, less)

    def move(self, dense_block: Matrix, whitened: Sequence[Array]) -> tuple[Array, ...]:
        """Return each grouping's move in u, given the dense block's move in β."""
        groupings = zip(
            self.tree.blocks, self.inverses, self.tree.backward(dense_block, whitened), strict=True
        )
        return tuple(times(inverse, block.innovations(z)) for block, inverse, z in groupings)

    def evidence_gradients(
        self, priors: Sequence[LevelRoot], means: Sequence[Array], dense_root: Array
    ) -> list[Array]:
        """Return the log evidence's gradient in the parameters of each grouping's root."""
        covariances = self.tree.covariances(dense_root)
        groupings = zip(self.tree.blocks, priors, self.inverses, means, covariances, strict=True)
        return [
            block.evidence_gradient(prior, inverse, u, covariance)
            for block, prior, inverse, u, covariance in groupings
        ]


def eliminate(
    dense_block: Array,
    within: Array,
    coupling: Stack,
    priors: Sequence[LevelRoot],
    outer_levels: tuple[Indices, ...],
) -> tuple[Elimination, Array]:
    """Eliminate the groupings, innermost first, and return the dense block's Schur complement too.

    The first three arguments are the parts of the information, and one node of them serves for all.
    """
    blocks, inverses = [], []
    schur, log_determinant = dense_block, np.zeros(len(priors[0].values))
    for depth, prior in enumerate(priors):
        block: LevelBlocks
        if isinstance(prior, StateSpaceRoot):
            block, inverse = StateBlocks.along(prior, within, coupling)
        else:
            block, inverse = LevelBlocks.of(prior, within, coupling)
        blocks.append(block)
        inverses.append(inverse)
        log_determinant -= 2 * np.log(np.einsum("niil->nil", inverse)).sum(axis=(1, 2))
        explained = block.to_dense.gram()
        schur = np.subtract(schur, explained, out=explained)
        if depth < len(outer_levels):
            size = prior.values.shape[1]
            left = within[:, size:, size:] - product(block.to_outer, transposed(block.to_outer))
            coupling = block.passed_on(coupling, outer_levels[depth])
            within = by_level(outer_levels[depth], priors[depth + 1].n_levels, left)
    # Under a huge prior sd the two nearly cancel, and rounding must not leave less than nothing.
    np.einsum("nii->ni", schur)[:] += 16 * EPS * np.einsum("nii->ni", dense_block)
    tree = LevelTree(tuple(blocks), outer_levels)
    return Elimination(tree, tuple(inverses), log_determinant), schur
