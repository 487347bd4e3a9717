"""Where each coefficient stands in the posterior precision.

The grouping with most effects, and those that it is nested in, are the nest: their part of the
precision is a tree of small blocks, one for each level. All else is the border, which is dense.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from linbayes.core.linalg.arrays import Indices, Rows, Vector, dense, shifted
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

MAX_BORDER = 6000
MOST_DENSE_COLUMNS = 60  # of the border, which are then cheaper dense than sparse
_MOST_COUPLING = 2**26  # numbers that join the border to the nest


@dataclass(frozen=True)
class BlockStructure:
    """The border is [1, slopes], then each grouping outside the nest, term by term."""

    n_dense: int
    n_levels: tuple[int, ...]  # by grouping
    n_terms: tuple[int, ...]
    nest: tuple[int, ...]  # its groupings, innermost first
    sparse: bool
    # For each grouping of the nest but the last: its levels' own levels in the next.
    parents: tuple[Indices, ...] = field(default=(), compare=False)

    @staticmethod
    def of(layout: Layout, sparse: bool, nest: Sequence[int] | None = None) -> BlockStructure:
        groups = layout.groups
        n_levels = tuple(group.n_levels for group in groups)
        n_terms = tuple(len(group.terms) for group in groups)
        sizes = list(map(operator.mul, n_levels, n_terms))
        nesting = layout.nesting() if len(groups) > 1 else {}
        nest = _largest_nest(nesting, sizes) if nest is None else tuple(nest)
        loose = sum(sizes) - sum(sizes[at] for at in nest) + (layout.n_slopes if sparse else 0)
        parents = tuple(nesting[pair] for pair in pairwise(nest))
        found = BlockStructure(
            layout.n_slopes + 1, n_levels, n_terms, nest, loose > MOST_DENSE_COLUMNS, parents
        )
        found.require_room(along_path=bool(nest and groups[nest[0]].timeline))
        return found

    def require_room(self, *, along_path: bool) -> None:
        """A path joins all its levels to whatever any of them is joined to."""
        if self.width > MAX_BORDER:
            raise InputError(
                f"Apart from its largest grouping, this model has {self.width:,} coefficients, "
                f"and the limit is {MAX_BORDER:,}. Use fewer levels, smooths or varying slopes."
            )
        n_terms, n_levels = self.nest_shape
        if (along_path or not self.sparse) and self.width * n_terms * n_levels > _MOST_COUPLING:
            raise InputError(
                f"This model joins {n_terms * n_levels:,} group effects to {self.width:,} other "
                f"coefficients, and the limit is {_MOST_COUPLING:,} pairs. Use fewer levels, "
                "smooths or varying slopes."
            )

    @cached_property
    def places(self) -> dict[int, slice]:
        """Of each grouping in the border."""
        found, start = {}, self.n_dense
        for at, size in enumerate(map(operator.mul, self.n_levels, self.n_terms)):
            if at not in self.nest:
                found[at], start = slice(start, start + size), start + size
        return found

    @cached_property
    def width(self) -> int:
        return max((place.stop for place in self.places.values()), default=self.n_dense)

    @cached_property
    def nest_levels(self) -> tuple[int, ...]:
        return tuple(self.n_levels[at] for at in self.nest)

    @cached_property
    def nest_shape(self) -> tuple[int, int]:
        """The terms of all its groupings, and the levels of the innermost."""
        if not self.nest:
            return 0, 0
        return sum(self.n_terms[at] for at in self.nest), self.nest_levels[0]

    @property
    def cells(self) -> int:
        """About how many numbers one node's factor holds."""
        n_terms, n_levels = self.nest_shape
        return self.width**2 + n_terms * n_levels * (n_terms + (30 if self.sparse else self.width))

    def arranged(self, rows: Block, shift: Vector, one: float = 1.0) -> Block:
        """With the border as `x` and the nest as the groups. New levels have no entries.

        If the border has room for one more slope than the rows have, the response fills it.
        """
        known = [
            LevelRows(np.minimum(g.codes, n - 1), np.where(g.codes[:, None] < n, g.z, 0.0))
            if g.new
            else g
            for g, n in zip(rows.groups, self.n_levels, strict=True)
        ]
        x, width = rows.read(), rows.x.shape[1]
        y = rows.y - shift[width:] if len(shift) > width else np.zeros((len(rows), 0))
        others = [indicator(known[at], self.n_levels[at]) for at in self.places]
        if self.sparse:
            from scipy.sparse import csr_array, hstack

            parts = [np.full((len(rows), 1), one), shifted(x, shift[:width]), y]
            border = hstack([*map(csr_array, parts), *others], format="csr")
        else:
            border = np.empty((len(rows), self.width), order="F")
            border[:, 0] = one
            np.subtract(dense(x), shift[:width], out=border[:, 1 : 1 + width])
            border[:, 1 + width : self.n_dense] = y
            for place, other in zip(self.places.values(), others, strict=True):
                border[:, place] = other.toarray()
        nest = tuple(known[at] for at in self.nest)
        return Block(border, rows.y, rows.weight, first=rows.first, offset=rows.offset, groups=nest)

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        """Small enough for the cache, unless each tile's sums by level would then cost more."""
        width = n_nodes * (8 if self.sparse else self.width)
        least = max(
            8 * self.nest_shape[1], 2 * self.width, self.width**2 // 16 if self.sparse else 0
        )
        return rows.pieces(max(2**18, least * width), width=width)


def _largest_nest(nesting: Collection[tuple[int, int]], sizes: list[int]) -> tuple[int, ...]:
    """The chain of groupings, each within the next, that has most effects."""

    def from_inner(at: int) -> tuple[int, ...]:
        return (at, *largest([outer for inner, outer in nesting if inner == at]))

    def largest(starts: Sequence[int]) -> tuple[int, ...]:
        chains = map(from_inner, starts)
        return max(chains, key=lambda chain: sum(sizes[at] for at in chain), default=())

    return largest(range(len(sizes)))


def indicator(rows: LevelRows, n_levels: int) -> Rows:
    """The sparse columns of a grouping, term by term."""
    from scipy.sparse import csr_array

    n_rows, n_terms = rows.z.shape
    places = rows.codes[:, None] + n_levels * np.arange(n_terms)
    entries = rows.z.ravel(), places.ravel(), n_terms * np.arange(n_rows + 1)
    return csr_array(entries, shape=(n_rows, n_terms * n_levels))
