"""The posterior of all the crossed effects at one node, given the dense block.

Vectors of effects, or of their coordinates u, are the columns of a matrix. Its rows are the
innermost grouping's and then the others', each term by term. With R for a root of each innermost
level's covariance given all else, and C for those levels' cross-products with the other effects,

    the innermost effects = R (ζ - RᵀC @ the other effects), for standard normal ζ.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from linbayes.common.arrays import Array, Matrix, Rows, Vector
from linbayes.core.factors.cholesky.level_blocks import inverse_cholesky
from linbayes.core.factors.iterative.schur import OtherLevels
from linbayes.core.factors.iterative.sparse_blocks import level_grams, level_matrix, multiplied
from linbayes.core.factors.structure import Crossing
from linbayes.core.linalg.chains import identity, product, square_roots, transposed
from linbayes.core.linalg.krylov import column_products
from linbayes.core.priors.roots import LevelRoot

# Of a residual, beside the right side. It leaves a mean within about 1e-4 of its sd, and the error
# of a sum of squares is its square.
TOLERANCE = 1e-7


@dataclass(frozen=True)
class NodeProducts:
    """One node's information about the crossed effects."""

    withins: tuple[Array, ...]  # each grouping's own blocks: (terms, terms, levels)
    links: Rows  # C
    among: Rows  # the other effects with each other
    coupling: Matrix  # all the effects with the dense block: (effects, width)
    # Blocks Λ for the innermost levels, if the others' information is `among` less CᵀΛC.
    lost: Array | None


@dataclass(frozen=True)
class Solved:
    """The solution of A x = b for the crossed effects' part of A, with a column for each b."""

    move: Matrix  # x, which is in u
    innermost: Matrix  # the part of b that the innermost levels' own normals take
    # The others' system in the coordinates of conjugate gradients.
    right: Matrix
    solution: Matrix
    residual: Matrix

    def products(self, other: Solved) -> Matrix:
        """Return bᵀA⁻¹b' for each column of both. With the residual, its error is second order."""
        of_others = self.right.T @ other.solution + self.solution.T @ other.residual
        return np.asarray(self.innermost.T @ other.innermost + of_others)

    @property
    def squares(self) -> Vector:
        """The diagonal of its `products` with itself."""
        of_others = column_products(self.solution, self.right + self.residual)
        return column_products(self.innermost, self.innermost) + of_others


@dataclass(frozen=True)
class CrossedLevels:
    """That posterior's precision, with the innermost levels eliminated exactly."""

    priors: tuple[LevelRoot, ...]  # of one node
    inverse: Array  # takes a level's ζ to its u: (1, terms, terms, levels)
    links: Rows  # RᵀC
    others: OtherLevels
    coupling: Matrix

    @staticmethod
    def of(
        products: NodeProducts, priors: Sequence[LevelRoot], crossing: Crossing
    ) -> CrossedLevels:
        innermost, *outer = priors
        values = innermost.values[..., None]
        inverse = inverse_cholesky(values, products.withins[0][None])
        root = product(values, inverse)
        links = taken = multiplied(level_matrix(transposed(root)), products.links)
        if products.lost is not None:
            both = square_roots(product(root, transposed(root)) + products.lost)
            taken = multiplied(level_matrix(transposed(both)), products.links)
        others = OtherLevels.of(products.among, taken, products.withins[1:], outer, crossing)
        return CrossedLevels(tuple(priors), inverse, links, others, products.coupling)

    @cached_property
    def spans(self) -> list[slice]:
        """The rows of each grouping."""
        edges = accumulate((prior.shape[0] for prior in self.priors), initial=0)
        return [slice(start, stop) for start, stop in pairwise(edges)]

    @property
    def n_innermost(self) -> int:
        """The number of the innermost grouping's effects."""
        return self.spans[0].stop

    @cached_property
    def root(self) -> Array:
        """R, in the shape (1, terms, terms, levels)."""
        return product(self.priors[0].values[..., None], self.inverse)

    @cached_property
    def _inverse_matrix(self) -> Rows:
        return level_matrix(self.inverse)

    @property
    def log_determinant(self) -> float:
        pivots = np.einsum("niil->nil", self.inverse)
        return self.others.log_determinant - 2 * float(np.log(pivots).sum())

    def effects(self, u: Matrix) -> Matrix:
        """Return L u."""
        pairs = zip(self.priors, self.spans, strict=True)
        return np.vstack([prior.times(u[None, span])[0] for prior, span in pairs])

    def in_coordinates(self, gradient: Matrix) -> Matrix:
        """Return Lᵀg, which is the gradient in u."""
        pairs = zip(self.priors, self.spans, strict=True)
        return np.vstack([prior.transposed_times(gradient[None, span])[0] for prior, span in pairs])

    def coordinates(self, z: Matrix, zeta: Matrix | float = 0.0) -> Matrix:
        """Return every effect's u, from the others' z and the innermost levels' ζ."""
        of_others = self.others.root @ z
        shifted = zeta - self.links @ (self.others.prior_root @ of_others)
        return np.vstack([self._inverse_matrix @ shifted, of_others])

    def loadings(self, right: Matrix) -> tuple[Matrix, Matrix]:
        """Return how weighted sums of u load on ζ and on z, which transposes `coordinates`."""
        on_zeta = self._inverse_matrix.T @ right[: self.n_innermost]
        left = right[self.n_innermost :] - self.others.prior_root.T @ (self.links.T @ on_zeta)
        return on_zeta, self.others.root.T @ left

    def solve(self, right: Matrix, tolerance: float = TOLERANCE) -> Solved:
        """Solve for right sides that are in u."""
        on_zeta, on_z = self.loadings(right)
        constants = self.others.constants
        deflated = constants.times_root(on_z)
        krylov = self.others.iterated(deflated, tolerance)
        move = self.coordinates(constants.times_root(krylov.solution), on_zeta)
        return Solved(move, on_zeta, deflated, krylov.solution, krylov.residual)

    @cached_property
    def regression(self) -> Solved:
        """Its `move` is minus the mean change in u for a unit change in each dense coefficient."""
        return self.solve(self.in_coordinates(self.coupling))

    @cached_property
    def effect_regression(self) -> Matrix:
        """The same for the effects."""
        return self.effects(self.regression.move)

    @cached_property
    def other_loadings(self) -> Rows:
        """The other effects' loadings on z, which are L G."""
        return multiplied(self.others.prior_root, self.others.root)

    @cached_property
    def passed(self) -> Rows:
        """RᵀC L G, which takes z to minus its part in the innermost levels."""
        passed = multiplied(self.links, self.other_loadings)
        passed.sum_duplicates()  # its entries are looked up, which needs them in order
        return passed

    @cached_property
    def passed_blocks(self) -> Array:
        """The covariance of that part within each level, were z standard normal."""
        return level_grams(self.passed, self.inverse.shape[1])

    @cached_property
    def local_covariances(self) -> list[Array]:
        """Each level's covariance of u, were z standard normal: (terms, terms, levels)."""
        of_zeta = identity(self.inverse.shape[1]) + self.passed_blocks
        blocks = [product(product(self.inverse, of_zeta), transposed(self.inverse))[0]]
        for prior, span in zip(self.priors[1:], self.spans[1:], strict=True):
            rows = self.others.root[span.start - self.n_innermost : span.stop - self.n_innermost]
            blocks.append(level_grams(rows, prior.values.shape[1]))
        return blocks

    @cached_property
    def local_variances(self) -> Vector:
        """The same for each effect by itself."""
        by_grouping = (
            np.einsum("ia,abl,ib->il", prior.values[0], blocks, prior.values[0]).ravel()
            for prior, blocks in zip(self.priors, self.local_covariances, strict=True)
        )
        return np.concatenate(list(by_grouping))

    @cached_property
    def summed_covariances(self) -> list[Matrix]:
        """For each grouping, an unbiased estimate of the sum of its levels' covariances of u.

        With u = U z, that is the local part plus U (K⁻¹ - I) Uᵀ. Let V be U's part within the
        clusters, and E = I - K. A level's block of V E Vᵀ is 0, so V's own term is V E K⁻¹E Vᵀ.
        Each factor below then vanishes with the grouping's sd. The gradient divides by that sd, and
        so would otherwise be all noise near 0.
        """
        others, (y, excess, _) = self.others, self.others.probes
        own_y, own_excess, own_moved = (
            np.pad(others.cluster_root @ z, ((self.n_innermost, 0), (0, 0)))
            for z in (y, excess, y - others.times(y))
        )
        rest_y, rest_excess = self.coordinates(y) - own_y, self.coordinates(excess) - own_excess
        left = np.hstack([own_excess, rest_excess])
        right = np.hstack([own_moved + 2 * rest_y, rest_y])
        sums = []
        for local, span in zip(self.local_covariances, self.spans, strict=True):
            rest = left[span].reshape(len(local), -1) @ right[span].reshape(len(local), -1).T
            sums.append(local.sum(axis=2) + (rest + rest.T) / 2)
        return sums
