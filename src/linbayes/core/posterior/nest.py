"""The Cholesky factor's blocks for nested groupings: small ones, one for each level.

Eliminating a level touches only the levels that it lies within, and the border. So the cost is in
proportion to the levels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import EPS, Array, Indices, Matrix, Vector
from linbayes.core.linalg.stacks import Stack, by_level
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.summaries.cross import Coefficients, CrossProducts


def _times(blocks: Array, vectors: Array) -> Array:
    return np.einsum("njil,nil->njl", blocks, vectors)


def _transposed_times(blocks: Array, vectors: Array) -> Array:
    return np.einsum("njil,njl->nil", blocks, vectors)


def _product(left: Array, right: Array) -> Array:
    return np.einsum("njal,nail->njil", left, right)


@dataclass(frozen=True)
class LevelBlocks:
    """Given the border and the outer groupings' effects, with ζ standard normal:

    a level's effects = mean + root @ (ζ - to_border.T @ border - to_outer.T @ outer effects).
    """

    root: Array  # (nodes, terms, terms, levels)
    to_border: Stack  # (nodes, width, terms x levels)
    to_outer: Array  # (nodes, outer terms, terms, levels)

    def take(self, nodes: Indices) -> LevelBlocks:
        return LevelBlocks(self.root[nodes], self.to_border.take(nodes), self.to_outer[nodes])

    def widened(self, sigma: Vector) -> LevelBlocks:
        by_node = sigma[:, None, None, None]
        to_border = self.to_border.scaled(1 / sigma)
        return LevelBlocks(self.root * by_node, to_border, self.to_outer / by_node)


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
            z = _transposed_times(own.root, wanted if taken is None else wanted - taken[:, :size])
            z = z - less[depth] if less else z
            found.append(z)
            border = border - own.to_border.times(z.reshape(len(z), -1))
            if depth < len(self.parents):
                passed = _times(own.to_outer, z)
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
                z -= _transposed_times(own.to_outer, outer)
            found.append(z)
            if depth:
                effects = _times(own.root, z)
                outer = effects if outer is None else np.concatenate([effects, outer], axis=1)
        return found[::-1]

    def effects(self, border: Matrix, zetas: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(self.blocks, self.backward(border, zetas), strict=True)
        return tuple(_times(own.root, z) for own, z in pairs)

    def covariances(self, border_root: Array) -> list[Array]:
        """Of what `backward` gives, level by level, if the border has this root."""
        found: list[Array] = []
        loadings, local = None, None  # of the outer effects: on the border, and given the border
        for depth in reversed(range(len(self.blocks))):
            own = self.blocks[depth]
            n_nodes, size, _, n_levels = own.root.shape
            shared = own.to_border.transposed_times(border_root).reshape(
                n_nodes, size, n_levels, -1
            )
            given = np.broadcast_to(np.eye(size)[:, :, None], own.root.shape)
            if loadings is not None and local is not None:
                loadings = loadings.take(self.parents[depth], axis=2)
                local = local.take(self.parents[depth], axis=3)
                shared = shared + np.einsum("nail,nalc->nilc", own.to_outer, loadings)
                moved = _product(local, own.to_outer)
                given = given + _product(own.to_outer.swapaxes(1, 2), moved)
            found.append(given + np.einsum("nilc,njlc->nijl", shared, shared))
            if not depth:
                break
            own_loadings = -np.einsum("njil,nilc->njlc", own.root, shared)
            own_local = _product(_product(own.root, given), own.root.swapaxes(1, 2))
            if loadings is None or local is None:
                loadings, local = own_loadings, own_local
            else:
                side = -_product(moved, own.root.swapaxes(1, 2))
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
        less = [] if at is None else list(map(_transposed_times, self.inverses, at.levels))
        return self.nest.forward(gradient, less)

    def point(self, border: Matrix, whitened: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(map(_times, self.inverses, self.nest.backward(border, whitened)))

    def summed_covariances(self, covariances: Sequence[Array]) -> list[Array]:
        """Of u over each grouping's levels, from those that `Nest.covariances` gives."""
        pairs = zip(self.inverses, covariances, strict=True)
        return [np.einsum("nail,nbil->nab", _product(own, z), own) for own, z in pairs]


def _inverse_factors(precision: Array) -> Array:
    """Gram-Schmidt for all levels at once, as LAPACK's time on tiny matrices is overhead."""
    inverses = np.zeros_like(precision)
    for at in range(precision.shape[1]):
        column, earlier = inverses[:, :, at], inverses[:, :, :at]
        pivot = precision[:, at, at]
        if at:
            overlaps = _transposed_times(earlier, precision[:, :, at])
            column -= _times(earlier, overlaps)
            pivot = pivot - (overlaps**2).sum(axis=1)
        column[:, at] = 1.0
        column /= np.sqrt(np.maximum(pivot, 1.0))[:, None]
    return inverses


def eliminate(
    cross: CrossProducts, priors: Sequence[LevelRoot], parents: tuple[Indices, ...]
) -> Eliminated:
    """One node's cross-products serve for all."""
    if cross.nest is None:
        return Eliminated(Nest((), ()), (), cross.border)
    own, coupling, blocks, inverses = cross.nest.own, cross.nest.coupling, [], []
    border, log_determinant = cross.border, np.zeros(len(priors[0].values))
    for depth, prior in enumerate(priors):
        size = prior.values.shape[1]
        half = np.einsum("nja,njkl->nakl", prior.values, own[:, :size, :size])
        precision = np.einsum("nakl,nkb->nabl", half, prior.values) + np.eye(size)[:, :, None]
        inverses.append(_inverse_factors(precision))
        log_determinant -= 2 * np.log(np.einsum("niil->nil", inverses[-1])).sum(axis=(1, 2))
        root = np.einsum("nja,nail->njil", prior.values, inverses[-1])
        to_outer = _product(own[:, size:, :size], root)
        to_border = coupling.mixed(np.concatenate([root, np.zeros_like(to_outer)], axis=1))
        blocks.append(LevelBlocks(root, to_border, to_outer))
        taken = to_border.gram()
        border = np.subtract(border, taken, out=taken)
        if depth < len(parents):
            outward = to_outer.swapaxes(1, 2)
            left = own[:, size:, size:] - _product(to_outer, outward)
            kept = np.broadcast_to(np.eye(left.shape[1])[:, :, None], left.shape)
            mixing = np.concatenate([-_product(root, outward), kept], axis=1)
            coupling = coupling.mixed(mixing, parents[depth])
            own = by_level(parents[depth], priors[depth + 1].n_levels, left)
    # Under a huge scale the two nearly cancel, and rounding must not leave less than nothing.
    np.einsum("nii->ni", border)[:] += 16 * EPS * np.einsum("nii->ni", cross.border)
    return Eliminated(Nest(tuple(blocks), parents), tuple(inverses), border, log_determinant)
