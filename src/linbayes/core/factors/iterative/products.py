"""The rows' information about crossed groupings, whose links with each other are sparse."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations

import numpy as np
from scipy.sparse import block_array, csr_array, eye_array, hstack, kron

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector, dense
from linbayes.core.factors.cholesky.cross_products import CrossProducts, LevelProducts
from linbayes.core.factors.cholesky.level_matching import lost_directions
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense_block import flattening
from linbayes.core.factors.iterative.factor import IterativeFactor, dense_schur
from linbayes.core.factors.iterative.levels import CrossedLevels, NodeProducts
from linbayes.core.factors.iterative.sparse_blocks import level_matrix, multiplied
from linbayes.core.factors.protocol import Factor
from linbayes.core.factors.structure import Structure, indicator
from linbayes.core.linalg.chains import identity, product, times, transposed
from linbayes.core.linalg.stacks import SparseStack, stack_of
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import LevelRows


def _levels(part: CrossProducts) -> LevelProducts:
    assert part.level_blocks is not None
    return part.level_blocks


@dataclass(frozen=True)
class CrossedProducts:
    """The `Information` of an iterative factor. That protocol says what its methods return."""

    # Each grouping's products with itself and with the dense block, as if it were alone. The
    # innermost comes first, and it alone has the dense block's own products.
    by_grouping: tuple[CrossProducts, ...]
    links: tuple[SparseStack, ...]  # ZₐᵀWZᵦ, for each of the `pairs`
    # Where quadrature has lowered the information, the others' is less by CᵀΛC, for their links C
    # with the innermost levels. That would be dense, so these blocks Λ are kept instead.
    lost: Array | None = None

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The places in `by_grouping` of each pair. Those with the innermost come first."""
        return list(combinations(range(len(self.by_grouping)), 2))

    @property
    def n_nodes(self) -> int:
        return self.by_grouping[0].n_nodes

    def __add__(self, other: CrossedProducts) -> CrossedProducts:
        assert self.lost is None and other.lost is None
        parts = tuple(map(operator.add, self.by_grouping, other.by_grouping))
        return CrossedProducts(parts, tuple(map(operator.add, self.links, other.links)))

    def take(self, nodes: Indices) -> CrossedProducts:
        if self.n_nodes == len(nodes) == 1:  # which keeps what is cached
            return self
        return CrossedProducts(
            tuple(part.take(nodes) for part in self.by_grouping),
            tuple(link.take(nodes) for link in self.links),
            None if self.lost is None else self.lost[nodes],
        )

    def joined(self, others: Sequence[CrossedProducts]) -> CrossedProducts:
        every = (self, *others)
        parts = zip(*(information.by_grouping for information in every), strict=True)
        links = zip(*(information.links for information in every), strict=True)
        lost = [information.lost for information in every if information.lost is not None]
        return CrossedProducts(
            tuple(first.joined(rest) for first, *rest in parts),
            tuple(first.joined(rest) for first, *rest in links),
            np.concatenate(lost) if lost else None,
        )

    def summed(self, weights: Vector) -> CrossedProducts:
        """Return the weighted sum. Any Λ is averaged apart, which is right to first order."""
        lost = self.lost
        return CrossedProducts(
            tuple(part.summed(weights) for part in self.by_grouping),
            tuple(link.summed(weights) for link in self.links),
            None if lost is None else np.tensordot(weights, lost, 1)[None] / weights.sum() ** 2,
        )

    def times(self, vector: Coefficients, structure: Structure) -> Coefficients:
        """Return H β, from each grouping's part and then from the links between them."""
        groupings = zip(self.by_grouping, structure.eliminated, vector.level_blocks, strict=True)
        parts = [
            part.times(Coefficients(vector.dense_block, (effects,)), structure.with_only(grouping))
            for part, grouping, effects in groupings
        ]
        effects = [block.reshape(len(block), -1) for block in vector.level_blocks]
        linked = [np.zeros(1)] * len(parts)
        for (a, b), link in zip(self.pairs, self.links, strict=True):
            linked[a] = linked[a] + link.times(effects[b])
            linked[b] = linked[b] + link.transposed_times(effects[a][:, :, None])[:, :, 0]
        shaped = [part.level_blocks[0] for part in parts]
        if self.lost is not None:
            taken = times(self.lost, linked[0].reshape(shaped[0].shape)).reshape(len(linked[0]), -1)
            for b, link in enumerate(self.links[: len(parts) - 1], 1):
                linked[b] = linked[b] - link.transposed_times(taken[:, :, None])[:, :, 0]
        sums = (own + more.reshape(own.shape) for own, more in zip(shaped, linked, strict=True))
        return Coefficients(reduce(operator.add, (part.dense_block for part in parts)), tuple(sums))

    @cached_property
    def by_node(self) -> list[NodeProducts]:
        return [self._of_node(node) for node in range(self.n_nodes)]

    def _of_node(self, node: int) -> NodeProducts:
        """Put the other groupings' parts side by side."""
        withins = tuple(_levels(part).within[node] for part in self.by_grouping)
        links = {pair: link[node] for pair, link in zip(self.pairs, self.links, strict=True)}
        others = range(1, len(withins))
        with_innermost, among = links[0, 1], level_matrix(withins[1:])
        if len(others) > 1:
            with_innermost = hstack([links[0, b] for b in others], format="csr")
            sizes = {b: links[0, b].shape[1] for b in others}
            upper = block_array(
                [
                    [links.get((a, b), csr_array((sizes[a], sizes[b]))) for b in others]
                    for a in others
                ]
            )
            among = csr_array(among + upper + upper.T)
        coupling = np.vstack([dense(_levels(part).coupling[node]).T for part in self.by_grouping])
        lost = None if self.lost is None else self.lost[node]
        return NodeProducts(withins, with_innermost, among, coupling, lost)

    def levels(self, structure: Structure, roots: Roots) -> list[CrossedLevels]:
        """Return the crossed effects' posterior at each node, given the dense block."""
        assert structure.crossing is not None
        nodes = []
        for node in range(max(len(roots), self.n_nodes)):
            of_node = roots.take(np.array([min(node, len(roots) - 1)]))
            priors = [of_node.groups[grouping] for grouping in structure.eliminated]
            products = self.by_node[min(node, self.n_nodes - 1)]
            nodes.append(CrossedLevels.of(products, priors, structure.crossing))
        return nodes

    def factor(self, structure: Structure, roots: Roots) -> Factor:
        dense_block = self.by_grouping[0].dense_block
        return IterativeFactor.of(
            structure.prior(roots), dense_block, self.levels(structure, roots)
        )

    def plain_diagonal(self, count: int) -> Matrix:
        return self.by_grouping[0].plain_diagonal(count)

    def level_totals(self, structure: Structure, grouping: int) -> Matrix:
        place = structure.eliminated.index(grouping) if grouping in structure.eliminated else 0
        view = structure.with_only(structure.eliminated[place])
        return self.by_grouping[place].level_totals(view, grouping)

    def without_plain(self, place: int) -> CrossedProducts:
        return replace(self, by_grouping=tuple(p.without_plain(place) for p in self.by_grouping))

    def moved(
        self, old: Structure, new: Structure, gaps: Vector, levels: Mapping[int, Indices]
    ) -> CrossedProducts:
        assert self.lost is None
        parts, moves = [], []
        hidden = dict.fromkeys(old.eliminated, np.zeros(0, np.intp))
        for part, grouping in zip(self.by_grouping, old.eliminated, strict=True):
            places = levels[grouping]
            shown = {**levels, **hidden, grouping: places}
            parts.append(part.moved(old.with_only(grouping), new.with_only(grouping), gaps, shown))
            move = indicator(LevelRows(places, np.ones((len(places), 1))), new.n_levels[grouping])
            moves.append(kron(eye_array(new.n_terms[grouping]), move, format="csr"))
        if old.eliminated_levels == new.eliminated_levels:
            return CrossedProducts(tuple(parts), self.links)
        links = (
            SparseStack(((moves[a].T @ link[0] @ moves[b]).tocsr().sorted_indices(),))
            for (a, b), link in zip(self.pairs, self.links, strict=True)
        )
        return CrossedProducts(tuple(parts), tuple(links))

    def in_basis(self, structure: Structure, basis: Matrix) -> CrossedProducts:
        parts = tuple(part.in_basis(structure, basis) for part in self.by_grouping)
        return replace(self, by_grouping=parts)

    def concave_part(
        self, structure: Structure, roots: Roots, mean: Coefficients
    ) -> tuple[CrossedProducts, Coefficients] | None:
        first, *others = self.by_grouping
        schur = dense_schur(first.dense_block, self.levels(structure, roots))
        if (flattened := flattening(structure.prior(roots), schur, mean)) is None:
            return None
        added, gradient = flattened
        first = replace(first, dense_block=first.dense_block + added)
        return replace(self, by_grouping=(first, *others)), gradient

    def innermost_variances(self, roots: Roots, grouping: int) -> Array:
        return self.by_grouping[0].innermost_variances(roots, grouping)

    def with_level_covariances(
        self, roots: Roots, grouping: int, covariances: Array
    ) -> tuple[CrossedProducts, Vector]:
        """Take H V VᵀH from H, for the `lost_directions` V of each innermost level.

        The links C become MᵀC, where M = I - V VᵀH. The loss among the other effects is CᵀV VᵀC. In
        the new links that has Λ = M⁻¹V VᵀM⁻ᵀ, and M only shrinks each column v of V by vᵀHv.
        """
        assert self.lost is None
        first, *others = self.by_grouping
        within = _levels(first).within
        directions = lost_directions(within, roots.groups[grouping].values[..., None], covariances)
        moved = product(within, directions)
        kept = identity(within.shape[1]) - product(moved, transposed(directions))  # Mᵀ
        unshrunk = directions / (1 - (directions * moved).sum(axis=1, keepdims=True))
        with_dense = _levels(first).coupling.mixed(product(directions, transposed(directions)))
        lowered, log_precision = first.with_level_covariances(roots, grouping, covariances)

        parts, links = [lowered], []
        for part, link in zip(others, self.links, strict=False):
            coupling = _levels(part).coupling
            one, *rest = (
                stack_of(-(with_dense[node] @ link[node]), sparse=isinstance(coupling, SparseStack))
                for node in range(self.n_nodes)
            )
            levels = LevelProducts(_levels(part).within, coupling + one.joined(rest))
            parts.append(replace(part, level_blocks=levels))
            by_node: list[Rows] = [
                multiplied(level_matrix([blocks]), link[node]) for node, blocks in enumerate(kept)
            ]
            links.append(SparseStack(tuple(by_node)))
        lost = product(unshrunk, transposed(unshrunk))
        return CrossedProducts(
            tuple(parts), (*links, *self.links[len(links) :]), lost
        ), log_precision
