"""What a factor of the posterior precision is, whatever its kind.

The prior of the coefficients is β = mean + L u, where L is its root (`Roots`) and each coordinate
of u is standard normal or flat. The rows give the information H = XᵀWX. The posterior precision of
u is then

    A = LᵀHL + D,

where the diagonal D is 1 for a normal coordinate and 0 for a flat one. Working in u lets a prior sd
be zero. The posterior covariance of β is Σ = L A⁻¹ Lᵀ.

A `FactorKind` sums rows into an `Information`. That and a prior give a `Factor` of A, which gives
the `Gaussians` that answer questions. Each holds several nodes, which are values of the
hyperparameters, on the first axis of its arrays. An operand of one node serves for all of them.

The plain coefficients are those of the design's own columns, smooths included. The plain
coordinates are their part of u. All other coefficients are the effects of groupings.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeAlias, TypeVar

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector
from linbayes.core.factors.coefficients import Coefficients, Places
from linbayes.core.factors.kept_levels import KeptLevels
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.prior import ArrangedPrior
from linbayes.core.factors.structure import Structure
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout

Whole = TypeVar("Whole", bound="Information")

PairWeights: TypeAlias = Mapping[tuple[int, int], Matrix]
"""The weights Wⱼₖ of shape (nodes, rows), for predictors j and k. Each pair is given once."""

UnitInformation: TypeAlias = Callable[[], tuple["Information", float]]
"""A function that gives the information of rows under their own weights, and their number."""


@dataclass(frozen=True)
class ConstantProducts:
    """The information of some plain coefficients that have no column, such as cut points."""

    places: range  # among the plain coefficients
    among: Array  # with each other: (nodes, constants, constants)
    # From any columns of the rows, dense or sparse, to shape (nodes, constants, columns).
    with_columns: Callable[[Rows], Array]


class FactorKind(Protocol):
    """One way to hold and factor the precision. Its rows are those of `Structure.arranged`."""

    def suits(self, layout: Layout) -> bool:
        """Say whether a model of this layout should have this kind."""

    def structure(self, layout: Layout, sparse: bool, like: Structure | None) -> Structure:
        """Arrange the coefficients, in the same way as `like` if given, or refuse their number."""

    def settled(
        self, structure: Structure, layout: Layout, information: UnitInformation, may_decline: bool
    ) -> Structure | None:
        """Finish the structure, where it depends on how the rows link the levels.

        If it `may_decline`, the result is None where the last kind of the registry would be better.
        """

    def information(self, structure: Structure, rows: Block, weights: Matrix | None) -> Information:
        """Return XᵀWX, for weights of shape (nodes, rows) and of either sign. None means ones."""

    def information_of_predictors(
        self, structure: Structure, rows: Block, owners: Owners, weights: PairWeights
    ) -> Information:
        """Return the sum of XⱼᵀWⱼₖXₖ over all j and k, where Xⱼ has predictor j's columns."""

    def information_with_constants(
        self, structure: Structure, rows: Block, weights: Matrix, constants: ConstantProducts
    ) -> Information:
        """Return XᵀWX for rows that lack the constants' columns, and put those in their places."""


class Information(Protocol):
    """The rows' information H about the coefficients. That of two sets of rows merges by `+`."""

    @property
    def n_nodes(self) -> int: ...

    def __add__(self, other: Self) -> Self: ...

    def take(self, nodes: Indices) -> Self: ...

    def joined(self, others: Sequence[Self]) -> Self:
        """Return its nodes, followed by those of the others."""

    def summed(self, weights: Vector) -> Self:
        """Return one node, which is the weighted sum of its nodes."""

    def times(self, vector: Coefficients, structure: Structure) -> Coefficients:
        """Return H β."""

    def factor(self, structure: Structure, roots: Roots) -> Factor:
        """Return the factor of A under this prior."""

    def plain_diagonal(self, count: int) -> Matrix:
        """Return H's diagonal for the first plain coefficients: shape (nodes, count)."""

    def level_totals(self, structure: Structure, grouping: int) -> Matrix:
        """Return the first node's H between the plain coefficients and a grouping's first term.

        The shape is (plain coefficients, levels). If that term is an intercept, these are the
        columns' weighted totals by level.
        """

    def without_plain(self, place: int) -> Self:
        """Remove one plain coefficient's row and column."""

    def moved(
        self, old: Structure, new: Structure, gaps: Vector, levels: Mapping[int, Indices]
    ) -> Self:
        """Return one node's H with `gaps` added to the slopes' columns, and among more levels.

        `levels` gives, for each grouping, the places of the old levels among the new.
        """

    def in_basis(self, structure: Structure, basis: Matrix) -> Self:
        """Return H for the coordinates v, where the plain coefficients are basis @ v."""

    def concave_part(
        self, structure: Structure, roots: Roots, mean: Coefficients
    ) -> tuple[Self, Coefficients] | None:
        """Add the E that flattens H where the likelihood curves upwards, or return None if nowhere.

        The result is H + E and E @ mean.
        """

    def innermost_variances(self, roots: Roots, grouping: int) -> Array:
        """Return the variances of the innermost grouping's effects, given all other coefficients.

        The shape is (nodes, terms, levels). The levels must be independent under the prior.
        """

    def with_level_covariances(
        self, roots: Roots, grouping: int, covariances: Array
    ) -> tuple[Self, Vector]:
        """Lower H until the innermost levels' u have these covariances, given all else.

        Their shape is (nodes, terms, terms, levels). The second result is the sum of the log
        determinants of the precisions that the levels then have.
        """


class Step(Protocol):
    """A move in u, and its length in posterior sds."""

    @property
    def move(self) -> Coefficients: ...

    @property
    def squared_length(self) -> Vector:
        """The value of moveᵀ A move. A Newton step promises half of it in log density."""


class Factor(Protocol):
    """The posterior precision A, in a form that can be solved."""

    @property
    def roots(self) -> Roots: ...

    @property
    def prior(self) -> ArrangedPrior: ...

    @property
    def log_determinant(self) -> Vector: ...

    def solve(self, gradient: Coefficients, at: Coefficients | None = None) -> Step:
        """Return Newton's step A⁻¹(Lᵀg - D u), for a log likelihood's gradient g in β.

        `at` is the u that the step starts from, and None means 0.
        """

    def solve_profiled(
        self, gradient: Coefficients, at: Coefficients, extra: Coefficients, profiled: Indices
    ) -> Step:
        """Return that step, plus the part of an `extra` gradient that moves some plain coordinates.

        With C = A⁻¹ and P for those coordinates, the addition is C[:, P] C[P, P]⁻¹ (C Lᵀ extra)[P].
        """

    def random_steps(self, n: int, rng: np.random.Generator) -> Step:
        """Draw `n` moves from N(0, A⁻¹), for a factor of one node."""

    def marginal_distance(self, move: Coefficients) -> Vector:
        """Return a move's squared length in sds, with the nested levels integrated out.

        Those are the levels of `Structure.nested_with` the innermost grouping.
        """

    def plain_root(self, coordinates: slice | Indices | None = None) -> Array:
        """Return a root of A⁻¹ for some plain coordinates, or all: (nodes, coordinates, any)."""

    def basis_root(self) -> Array:
        """Return a root of the covariance of what the plain coefficients' basis multiplies."""

    def learned_shares(self) -> Matrix:
        """Return diag F for the plain coordinates, where F = I - A⁻¹D.

        F takes the unpenalised fit to this one, so these add up to effective degrees of freedom.
        """

    def test_shares(self) -> Matrix:
        """Return diag(2F - F²) for the plain coordinates, which gives a smooth's test its rank."""

    def evidence_gradients(self, point: Coefficients, given: Indices | None = None) -> list[Array]:
        """Return the log evidence's gradient in the `parameters` of each term's root, with H held.

        `point` is the posterior mean of u. By Fisher's identity, the gradient is the posterior mean
        of the log prior's, so it needs only a selected inverse of A. Flat plain coordinates that
        are `given` are held at `point`, and are not integrated over.
        """

    def average_information(
        self, point: Coefficients, changes: list[Array]
    ) -> tuple[Matrix, Vector]:
        """Return one node's average information in some changes of the roots' `parameters`.

        It is the mean of the observed and the expected information, and needs no inverse (Gilmour,
        Thompson and Cullis, 1995). `changes` has an array for each term, with the changes on its
        first axis. The second result is how fast each lowers the penalised sum of squares.
        """

    def gaussians(self, point: Coefficients, given: Indices | None = None) -> Gaussians:
        """Return N(L point, Σ), conditional on the plain coordinates that are `given`.

        It is for a fit's passes, so Σ need only be right for the rows that gave the information.
        """

    def about(self, mean: Coefficients) -> Gaussians:
        """Return N(mean, Σ) for a mean of β, to answer any question with."""

    def independent_levels(self) -> IndependentLevels:
        """Return the innermost grouping's levels, which must be independent under the prior."""


class IndependentLevels(Protocol):
    """The innermost levels, whose posteriors are independent given all other coefficients.

    Arrays have the shape (nodes, terms, terms, levels).
    """

    @property
    def effect_roots(self) -> Array:
        """Roots of each level's conditional covariance."""

    @property
    def coordinate_roots(self) -> Array:
        """Triangular roots of the same for its coordinates of u, on the same normals."""

    def gaussians_of_others(self, point: Coefficients) -> Gaussians:
        """Return the Gaussians in which each of these levels keeps to its conditional mean."""


class Gaussians(Protocol):
    """A Gaussian over all the coefficients at each node. Its rows are arranged.

    The plain coefficients are mean + `plain_root` @ ξ, for some standard normals ξ. Group effects
    load on ξ too, and on further normals that are independent of it.
    """

    @property
    def mean(self) -> Coefficients: ...

    @property
    def n_nodes(self) -> int: ...

    def with_mean(self, mean: Coefficients) -> Gaussians: ...

    def plain_root(self, places: Places) -> Array:
        """Return how some plain coefficients load on ξ: shape (nodes, places, normals)."""

    def loadings(self, rows: Block, columns: slice | Indices) -> tuple[Array, Matrix | float]:
        """Return how rows' predictors load on ξ, as (nodes, rows, normals), and the variance left.

        `columns` says which of the arranged columns the rows have. The product of the loadings and
        `plain_root` is the covariance of a row's predictor with plain coefficients.
        """

    def variances(self, rows: Block) -> Matrix:
        """Return xᵀΣx for each row x: shape (nodes, rows)."""

    def covariances(self, rows: Block, owners: Owners) -> Array:
        """Return the covariance of each row's predictors: (nodes, rows, predictors, predictors)."""

    def sum_loadings(self, node: int, weights: Coefficients) -> list[Matrix]:
        """Return matrices M, with a row for each weighted sum, whose M Mᵀ add up to WΣWᵀ."""

    def draws(self, node: int, n: int, rng: np.random.Generator) -> Coefficients: ...

    def along(self, node: int, normals: Matrix, plain: Matrix) -> Coefficients:
        """Return the mean offset of every coefficient, given each column of `normals` as ξ.

        `plain` has, by row, the plain coefficients' exact offsets, which those normals stand for.
        """

    def level_loadings(self) -> tuple[Array, Matrix]:
        """Return the loadings on ξ and the other sd of each level of a lone random intercept."""

    def rough_variances(self, structure: Structure, grouping: int) -> Matrix:
        """Return the first node's variances of a grouping's effects, by term and level.

        They are cheap, and may be conditional on other coefficients.
        """

    def of_levels(self, kept: KeptLevels) -> Gaussians:
        """Return the marginal Gaussians of the coefficients that `kept` keeps."""

    def given_plain(self, count: int) -> Gaussians:
        """Return the Gaussians conditional on the first plain coefficients being at their mean."""

    def given_sums(self, weights: Matrix) -> Gaussians:
        """Return the same for weighted sums of them, with a row of `weights` for each sum."""

    def widened(self, sigma: Vector) -> Gaussians:
        """Multiply every sd by each node's σ."""

    def plain_widened(self, factor: float) -> Gaussians:
        """Multiply all loadings on ξ, and so the plain coefficients' sds, by a factor."""

    def stretched(self, columns: Matrix) -> Gaussians:
        """Add `columns` times the plain coefficients' offsets, for `Structure.root_columns`."""

    def with_last_columns(self, columns: Array) -> Gaussians:
        """Add a normal at the end of ξ for each of the `Structure.root_columns`, or each node's."""

    def with_further(self, columns: Matrix, level_factors: tuple[float, ...]) -> Gaussians:
        """Add such normals at the start of ξ, and widen the levels as `further_root_for` says."""

    def further_root_for(
        self, gaps: Coefficients, weights: Vector, n_plain: int
    ) -> tuple[Matrix, tuple[float, ...]]:
        """Return the arguments of `with_further` that add about gapsᵀgaps for the effects.

        `weights` are the nodes'. The plain coefficients gain nothing.
        """


def joined_information(parts: Sequence[Whole]) -> Whole:
    """Return the nodes of all these parts, in order."""
    return parts[0].joined(parts[1:])
