"""The Cholesky factor's blocks for nested groupings: small ones, one for each level.

Eliminating a level touches only the levels that it lies within, and the border. So the cost is in
proportion to the levels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import EPS, Array, Indices, Matrix, Vector
from linbayes.core.linalg.chains import product, times, transposed, transposed_times
from linbayes.core.linalg.stacks import by_level
from linbayes.core.posterior.level_blocks import LevelBlocks
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.summaries.cross import Coefficients, CrossProducts


@dataclass(frozen=True)
class Nest:
    """Its groupings' blocks, innermost first. There may be none."""

    blocks: tuple[LevelBlocks, ...]
    parents: tuple[Indices, ...]

    def take(self, nodes: Indices) -> Nest:
        return Nest(tuple(each.take(nodes) for each in self.blocks), self.parents)

    def forward(self, sums: Coefficients, less: Sequence[Array] = ()) -> Coefficients:
        """Substitution from the innermost levels out: each one's ζ, and what the border is left."""
        border, found, taken = sums.border, [], None
        for depth, (own, wanted) in enumerate(zip(self.blocks, sums.levels, strict=True)):
            size = wanted.shape[1]
            z = own.transposed_times(wanted if taken is None else wanted - taken[:, :size])
            z = z - less[depth] if less else z
            found.append(z)
            border = border - own.to_border.times(z.reshape(len(z), -1))
            if depth < len(self.parents):
                passed = times(own.to_outer, z)
                passed = passed if taken is None else passed + taken[:, size:]
                taken = by_level(self.parents[depth], sums.levels[depth + 1].shape[2], passed)
        return Coefficients(border, tuple(found))

    def backward(self, border: Matrix, zetas: Sequence[Array]) -> list[Array]:
        """From the border's coefficients inwards: what each grouping's root then multiplies."""
        found, outer = [], None
        for depth in reversed(range(len(self.blocks))):
            own, z = self.blocks[depth], zetas[depth]
            z = z - own.to_border.transposed_times(border[:, :, None]).reshape(z.shape)
            if outer is not None:
                outer = outer.take(self.parents[depth], axis=2)
                z -= transposed_times(own.to_outer, outer)
            found.append(z)
            if depth:
                effects = own.times(z)
                outer = effects if outer is None else np.concatenate([effects, outer], axis=1)
        return found[::-1]

    def effects(self, border: Matrix, zetas: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(self.blocks, self.backward(border, zetas), strict=True)
        return tuple(own.times(z) for own, z in pairs)

    def covariances(self, border_root: Array) -> list[Array]:
        """Of what each grouping's blocks track, level by level, if the border has this root."""
        found: list[Array] = []
        loadings, local = None, None  # of the outer effects: on the border, and given the border
        for depth in reversed(range(len(self.blocks))):
            own = self.blocks[depth]
            n_nodes, size, _, n_levels = own.root.shape
            shared = own.to_border.transposed_times(border_root).reshape(
                n_nodes, size, n_levels, -1
            )
            shared, to_outer, given = own.tracked(shared)
            if loadings is not None and local is not None:
                loadings = loadings.take(self.parents[depth], axis=2)
                local = local.take(self.parents[depth], axis=3)
                shared = shared + np.einsum("nail,nalc->nilc", to_outer, loadings)
                moved = product(local, to_outer)
                given = given + product(transposed(to_outer), moved)
            found.append(given + np.einsum("nilc,njlc->nijl", shared, shared))
            if not depth:
                break
            own_loadings = -np.einsum("njil,nilc->njlc", own.root, shared)
            own_local = product(product(own.root, given), own.root.swapaxes(1, 2))
            if loadings is None or local is None:
                loadings, local = own_loadings, own_local
            else:
                side = -product(moved, own.root.swapaxes(1, 2))
                top = np.concatenate([own_local, side.swapaxes(1, 2)], axis=2)
                local = np.concatenate([top, np.concatenate([side, local], axis=2)], axis=1)
                loadings = np.concatenate([own_loadings, loadings], axis=1)
        return found[::-1]


@dataclass(frozen=True)
class Eliminated:
    """The nest given the border, and the border's cross-products without it."""

    nest: Nest
    inverses: tuple[Array, ...]  # of each level's own Cholesky factor, in the prior's coordinates
    border: Array
    log_determinant: Vector | float = 0.0

    def whitened(self, gradient: Coefficients, at: Coefficients | None) -> Coefficients:
        parts = zip(self.nest.blocks, self.inverses, at.levels if at else (), strict=False)
        less = [
            own.transposed_innovations(transposed_times(inverse, u)) for own, inverse, u in parts
        ]
        return self.nest.forward(gradient, less)

    def point(self, border: Matrix, whitened: Sequence[Array]) -> tuple[Array, ...]:
        parts = zip(
            self.nest.blocks, self.inverses, self.nest.backward(border, whitened), strict=True
        )
        return tuple(times(inverse, own.innovations(z)) for own, inverse, z in parts)

    def prior_gradients(
        self, priors: Sequence[LevelRoot], means: Sequence[Array], border_root: Array
    ) -> list[Array]:
        """Of the log evidence, in each grouping's root."""
        covariances = self.nest.covariances(border_root)
        parts = zip(self.nest.blocks, priors, self.inverses, means, covariances, strict=True)
        return [own.prior_gradient(prior, inverse, u, c) for own, prior, inverse, u, c in parts]


def eliminate(
    cross: CrossProducts, priors: Sequence[LevelRoot], parents: tuple[Indices, ...]
) -> Eliminated:
    """One node's cross-products serve for all."""
    if cross.nest is None:
        return Eliminated(Nest((), ()), (), cross.border)
    own, coupling, blocks, inverses = cross.nest.own, cross.nest.coupling, [], []
    border, log_determinant = cross.border, np.zeros(len(priors[0].values))
    for depth, prior in enumerate(priors):
        found, inverse = LevelBlocks.of(prior, own, coupling)
        blocks.append(found)
        inverses.append(inverse)
        log_determinant -= 2 * np.log(np.einsum("niil->nil", inverse)).sum(axis=(1, 2))
        taken = found.to_border.gram()
        border = np.subtract(border, taken, out=taken)
        if depth < len(parents):
            size = prior.values.shape[1]
            left = own[:, size:, size:] - product(found.to_outer, transposed(found.to_outer))
            coupling = found.passed_on(coupling, parents[depth])
            own = by_level(parents[depth], priors[depth + 1].n_levels, left)
    # Under a huge scale the two nearly cancel, and rounding must not leave less than nothing.
    np.einsum("nii->ni", border)[:] += 16 * EPS * np.einsum("nii->ni", cross.border)
    return Eliminated(Nest(tuple(blocks), parents), tuple(inverses), border, log_determinant)
