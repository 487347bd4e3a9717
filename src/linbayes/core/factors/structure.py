"""Where each coefficient stands in the posterior precision.

A chain of groupings, each nested in the next, is eliminated level by level: their part of the
precision is a tree of small blocks. The plain coefficients and all other groupings form the dense
block. An iterative factor instead eliminates several groupings that cross. Code outside
`core.factors` doesn't see which grouping is where.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector, dense, shifted
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.prior import ArrangedPrior
from linbayes.core.factors.readings import Readings
from linbayes.core.linalg.stacks import by_level
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.stacking import Stacking
from linbayes.core.summaries.timeline import Neighbours

MOST_DENSE_COLUMNS = 60  # of arranged rows, up to which they are cheaper dense than sparse

# An iterative factor keeps about so many vectors of all the effects, besides one for each dense
# column. It takes as long as a dense factor of so many numbers, however small it is.
_ITERATIVE_VECTORS, _LEAST_ITERATIVE_CELLS = 64, 2**21


@dataclass(frozen=True)
class Crossing:
    """Which effects an iterative factor's preconditioner treats together.

    It covers the eliminated groupings but the innermost. Their effects are numbered grouping by
    grouping, and term by term.
    """

    clusters: Indices  # of each effect. A cluster's block of the precision is factored exactly.
    # Pairs of effects: much of a child's information is from rows that its parent has too.
    children: Indices
    parents: Indices
    n_probes: int  # the vectors from which traces are estimated


@dataclass(frozen=True)
class Structure:
    """The arrangement of a model's coefficients, and of its rows to match.

    The dense block is [intercept, slopes], and then each grouping that is not eliminated, term by
    term. Groupings are numbered as in the layout.
    """

    n_columns: int  # the plain coefficients: an intercept and the slopes
    n_levels: tuple[int, ...]  # by grouping
    n_terms: tuple[int, ...]
    eliminated: tuple[int, ...]  # the groupings outside the dense block, innermost first
    sparse: bool  # whether arranged rows are
    # For each eliminated grouping but the last: the level of the next that each level lies in.
    outer_levels: tuple[Indices, ...] = field(default=(), compare=False)
    kind: str = "elimination"  # its key in the registry
    # This is set where the eliminated groupings cross, and so have no `outer_levels`.
    crossing: Crossing | None = field(default=None, compare=False)
    # And this where they are a stack of series on the same points: each one's states' loadings.
    loadings: tuple[tuple[float, ...], ...] = ()
    n_uneven: int = 0  # the runs of gaps that need matrices of their own, as its times are uneven

    @staticmethod
    def eliminating(
        layout: Layout,
        sparse: bool,
        chain: Sequence[int],
        crossing: Crossing | None = None,
        loadings: tuple[tuple[float, ...], ...] = (),
    ) -> Structure:
        """Return the structure that eliminates these groupings, which nest, cross or stack."""
        n_levels = tuple(group.n_levels for group in layout.groups)
        n_terms = tuple(len(group.terms) for group in layout.groups)
        sizes = list(map(operator.mul, n_levels, n_terms))
        n_sparse_columns = sum(sizes) - sum(sizes[grouping] for grouping in chain)
        if sparse:
            n_sparse_columns += layout.n_slopes
        pairs = [] if crossing or loadings else list(pairwise(chain))
        nesting = layout.nesting() if pairs else {}
        return Structure(
            n_columns=layout.n_slopes + 1,
            n_levels=n_levels,
            n_terms=n_terms,
            eliminated=tuple(chain),
            sparse=n_sparse_columns > MOST_DENSE_COLUMNS,
            outer_levels=tuple(nesting[pair] for pair in pairs),
            crossing=crossing,
            loadings=loadings,
        )

    @cached_property
    def readings(self) -> Readings | None:
        """How rows read the eliminated groupings, if those are a stack of series."""
        if not self.loadings:
            return None
        return Readings(self.loadings, self.n_terms[self.eliminated[0]] // len(self.loadings[0]))

    def with_only(self, grouping: int) -> Structure:
        """Return the structure with one of its crossed groupings, and no levels in the others."""
        hidden = set(self.eliminated) - {grouping}
        n_levels = tuple(0 if at in hidden else n for at, n in enumerate(self.n_levels))
        return replace(self, n_levels=n_levels, eliminated=(grouping,), crossing=None)

    @cached_property
    def dense_places(self) -> dict[int, slice]:
        """The columns of each grouping that is in the dense block."""
        places, start = {}, self.n_columns
        for grouping, size in enumerate(map(operator.mul, self.n_levels, self.n_terms)):
            if grouping not in self.eliminated:
                places[grouping], start = slice(start, start + size), start + size
        return places

    @cached_property
    def width(self) -> int:
        """The number of columns that arranged rows have, which is a measure of cost."""
        return max((place.stop for place in self.dense_places.values()), default=self.n_columns)

    @cached_property
    def eliminated_levels(self) -> tuple[int, ...]:
        return tuple(self.n_levels[grouping] for grouping in self.eliminated)

    @cached_property
    def eliminated_shape(self) -> tuple[int, int]:
        """The number of terms of the innermost chain of groupings, and of its innermost levels."""
        if not self.eliminated:
            return 0, 0
        if self.readings is not None:  # the rows say nothing more of a stack's states
            return self.readings.count, self.eliminated_levels[0]
        chain = self.nested_with(self.eliminated[0])
        return sum(self.n_terms[grouping] for grouping in chain), self.eliminated_levels[0]

    @property
    def estimates_variances(self) -> bool:
        """Whether the rows' variances are estimates, which may be a few per cent off."""
        return self.crossing is not None

    @property
    def n_crossed(self) -> int:
        """The number of effects that are neither in that chain nor in the dense block."""
        crossed = self.eliminated[1:] if self.crossing else ()
        return sum(self.n_levels[grouping] * self.n_terms[grouping] for grouping in crossed)

    @property
    def cells(self) -> int:
        """About how many numbers one node's factor holds. A sparse level counts as 30 links."""
        n_terms, n_levels = self.eliminated_shape
        if self.readings is not None:
            n_states = self.readings.matrix.shape[1]
            of_levels = n_terms * n_levels * (self.width + 2 * n_states)
            return self.width**2 + of_levels + 3 * self.n_uneven * n_states**2
        if self.crossing:
            n_effects = n_terms * n_levels + self.n_crossed
            return max(n_effects * (self.width + _ITERATIVE_VECTORS), _LEAST_ITERATIVE_CELLS)
        return self.width**2 + n_terms * n_levels * (n_terms + (30 if self.sparse else self.width))

    def arranged(self, rows: Block, shift: Vector, intercept: float = 1.0) -> Block:
        """Return the rows as a factor reads them, with `shift` taken from their columns.

        `x` then has the dense block's columns, of which the first is `intercept`, and `groups`
        the eliminated groupings. A new level has no entries. If there is room for one more slope
        than the rows have, the response fills it.
        """
        known = [
            LevelRows(
                np.minimum(group.codes, count - 1),
                np.where(group.codes[:, None] < count, group.z, 0.0),
            )
            if group.new
            else group
            for group, count in zip(rows.groups, self.n_levels, strict=True)
        ]
        x, width = rows.read(), rows.x.shape[1]
        y = rows.y - shift[width:] if len(shift) > width else np.zeros((len(rows), 0))
        indicators = [
            indicator(known[grouping], self.n_levels[grouping]) for grouping in self.dense_places
        ]
        if self.sparse:
            from scipy.sparse import csr_array, hstack

            plain = [np.full((len(rows), 1), intercept), shifted(x, shift[:width]), y]
            columns = hstack([*map(csr_array, plain), *indicators], format="csr")
        else:
            columns = np.empty((len(rows), self.width), order="F")
            columns[:, 0] = intercept
            np.subtract(dense(x), shift[:width], out=columns[:, 1 : 1 + width])
            columns[:, 1 + width : self.n_columns] = y
            for place, effects in zip(self.dense_places.values(), indicators, strict=True):
                columns[:, place] = effects.toarray()
        groups = tuple(known[grouping] for grouping in self.eliminated)
        return Block(
            columns, rows.y, rows.weight, first=rows.first, offset=rows.offset, groups=groups
        )

    def summed(self, rows: Block, values: Matrix) -> Coefficients:
        """Return Xᵀv for arranged rows X, and values v of shape (nodes, rows)."""
        effects = (
            by_level(group.codes, n_levels, values[:, None] * group.z.T)
            for group, n_levels in zip(rows.groups, self.eliminated_levels, strict=True)
        )
        return Coefficients(values @ rows.x, tuple(effects))

    def effects(self, coefficients: Coefficients) -> list[Array]:
        """Return each grouping's part of β or of u, in the shape (nodes, terms, levels)."""
        effects = dict(zip(self.eliminated, coefficients.level_blocks, strict=True))
        # The plain coordinates of u may be more or fewer than the plain coefficients.
        excess = coefficients.dense_block.shape[1] - self.width
        for grouping, place in self.dense_places.items():
            values = coefficients.dense_block[:, place.start + excess : place.stop + excess]
            effects[grouping] = values.reshape(-1, self.n_terms[grouping], self.n_levels[grouping])
        return [effects[grouping] for grouping in range(len(effects))]

    def coefficients(self, plain: Matrix, effects: Sequence[Array]) -> Coefficients:
        """Put together plain values of shape (nodes, any) and each grouping's effects."""
        others = (effects[grouping].reshape(len(plain), -1) for grouping in self.dense_places)
        level_blocks = tuple(effects[grouping] for grouping in self.eliminated)
        return Coefficients(np.hstack([plain, *others]), level_blocks)

    def with_effects(
        self, coefficients: Coefficients, grouping: int, effects: Array
    ) -> Coefficients:
        """Return a copy of β or of u in which one grouping has these values."""
        every = self.effects(coefficients)
        every[grouping] = effects
        n_plain = coefficients.dense_block.shape[1] - self.width + self.n_columns
        return self.coefficients(coefficients.plain(n_plain), every)

    def root_columns(self, moves: Coefficients) -> Matrix:
        """Return a column for each move of β, in the form that `Gaussians` add to their root.

        A column keeps the move of the dense block. The eliminated levels follow it by regression.
        """
        return moves.dense_block.T

    def plain_root_columns(self, columns: Matrix) -> Matrix:
        """Return the same for columns that move the plain coefficients."""
        return np.pad(columns, ((0, self.width - len(columns)), (0, 0)))

    def neighbours(self, grouping: int, levels: Indices, weights: Array) -> Neighbours:
        """Return, for arranged rows, the seen points of a series that their new times follow."""
        if grouping not in self.dense_places:
            return Neighbours(levels, weights, None, self.eliminated.index(grouping))
        steps = self.n_levels[grouping] * np.arange(self.n_terms[grouping])
        return Neighbours(levels, weights, self.dense_places[grouping].start + steps)

    def owners(self, stacking: Stacking) -> Owners:
        """Return the linear predictor that each coefficient belongs to."""
        plain = np.repeat(np.arange(len(stacking.widths)), np.add(stacking.widths, 1))
        others = (np.repeat(stacking.of_terms[g], self.n_levels[g]) for g in self.dense_places)
        of_terms = tuple(stacking.of_terms[grouping] for grouping in self.eliminated)
        return Owners(np.concatenate([plain, *others]), of_terms, self.eliminated_levels)

    def prior(self, roots: Roots) -> ArrangedPrior:
        """Return the prior as a map from u to β."""
        return ArrangedPrior(roots, self.eliminated)

    @property
    def innermost(self) -> int | None:
        """The grouping, if any, whose levels can be integrated out singly or in sequence."""
        return self.eliminated[0] if self.eliminated else None

    def innermost_codes(self, rows: Block) -> Indices:
        """Return each arranged row's level in that grouping."""
        return rows.groups[0].codes

    @property
    def n_innermost_levels(self) -> int:
        return self.eliminated_shape[1]

    @property
    def n_innermost_effects(self) -> int:
        """The number of effects that reach each of those levels, summed over the levels."""
        return math.prod(self.eliminated_shape)

    @property
    def n_beside_innermost(self) -> int:
        """About how many coefficients there are besides. An outer level counts as one."""
        return self.width + (0 if self.loadings else sum(self.eliminated_levels[1:]))

    def nested_with(self, grouping: int) -> list[int]:
        """Return the chain of nested groupings that this one is solved with, itself included."""
        is_in_chain = grouping in self.eliminated and not self.crossing
        return list(self.eliminated) if is_in_chain else [grouping]

    def tiles(self, rows: Block, n_nodes: int) -> Iterator[Block]:
        """Yield the rows in pieces that fit the cache, unless sums by level would then cost
        more.
        """
        width = n_nodes * (8 if self.sparse else self.width)
        least = max(
            8 * self.eliminated_shape[1], 2 * self.width, self.width**2 // 16 if self.sparse else 0
        )
        return rows.pieces(max(2**18, least * width), width=width)


def indicator(rows: LevelRows, n_levels: int) -> Rows:
    """Return the sparse columns Z of a grouping, term by term: shape (rows, terms x levels)."""
    from scipy.sparse import csr_array

    n_rows, n_terms = rows.z.shape
    places = rows.codes[:, None] + n_levels * np.arange(n_terms)
    entries = rows.z.ravel(), places.ravel(), n_terms * np.arange(n_rows + 1)
    return csr_array(entries, shape=(n_rows, n_terms * n_levels))
