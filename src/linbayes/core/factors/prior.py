"""A prior's root, split between the dense block and the eliminated groupings."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.priors.roots import LevelRoot, Root, Roots


class PlacedRoot(NamedTuple):
    """One term's root, and its place in the dense block of β and of u."""

    term: int  # its number in `Roots.blocks`
    root: Root
    rows: slice
    coordinates: slice


@dataclass(frozen=True)
class ArrangedPrior:
    """The map β - mean = L u, for vectors in the order of one `Structure`.

    Only `coefficients` and `penalty` are for code outside `core.factors`.
    """

    roots: Roots
    eliminated: tuple[int, ...] = ()

    def coefficients(self, point: Coefficients) -> Coefficients:
        """Return L u, which is the coefficients less their prior mean."""
        pairs = zip(self.eliminated_roots, point.level_blocks, strict=True)
        effects = tuple(root.effects(u) for root, u in pairs)
        return Coefficients(self.dense_times(point.dense_block[:, :, None])[:, :, 0], effects)

    def penalty(self, point: Coefficients) -> Vector:
        """Return uᵀDu / 2, which is minus the log prior but for a constant."""
        squares = (np.einsum("njl,njl->n", u, u) for u in point.level_blocks)
        return sum(squares, point.dense_block**2 @ self.dense_precision) / 2

    @cached_property
    def eliminated_roots(self) -> tuple[LevelRoot, ...]:
        return tuple(self.roots.groups[grouping] for grouping in self.eliminated)

    @cached_property
    def dense_roots(self) -> list[PlacedRoot]:
        """The terms of the dense block, in order."""
        placed, row, coordinate = [], 0, 0
        for term, root in enumerate(self.roots.blocks):
            if term - 1 not in self.eliminated:  # the first term is the plain coefficients
                n_rows, n_coordinates = root.shape
                coordinates = slice(coordinate, coordinate + n_coordinates)
                placed.append(PlacedRoot(term, root, slice(row, row + n_rows), coordinates))
                row += n_rows
                coordinate += n_coordinates
        return placed

    @cached_property
    def dense_precision(self) -> Vector:
        """The diagonal of D in the dense block."""
        return np.concatenate([placed.root.precision for placed in self.dense_roots])

    def dense_times(self, matrix: Array) -> Array:
        """Return L M in the dense block, for M of shape (nodes, coordinates, any)."""
        return _stacked([p.root.times(matrix[:, p.coordinates]) for p in self.dense_roots])

    def dense_transposed_times(self, matrix: Array) -> Array:
        """Return LᵀM in the dense block, for M of shape (nodes, coefficients, any)."""
        return _stacked([p.root.transposed_times(matrix[:, p.rows]) for p in self.dense_roots])

    def on_both_sides(self, matrix: Array) -> Array:
        """Return LᵀML in the dense block, for a symmetric M."""
        diagonal = _stacked([placed.root.diagonal for placed in self.dense_roots])
        both = self._mixed(self._mixed(matrix, axis=1), axis=2) * diagonal[:, None]
        both *= diagonal[:, :, None]
        return both

    def _mixed(self, matrix: Array, axis: int) -> Array:
        """Apply each term's `mixed` along one axis, and keep the matrix's order in memory."""
        turned = matrix.swapaxes(1, axis)
        if len(self.dense_roots) == 1:
            return self.roots.columns.mixed(turned).swapaxes(1, axis)
        parts = [p.root.mixed(turned[:, p.rows]).swapaxes(1, axis) for p in self.dense_roots]
        n_nodes = max(map(len, parts))
        return np.concatenate([np.broadcast_to(p, (n_nodes, *p.shape[1:])) for p in parts], axis)


def _stacked(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
