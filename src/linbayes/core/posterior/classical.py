"""The result of a classical fit, whose hyperparameters are estimated and not integrated over."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeGuard

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, or_one
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals, StoredFactors
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout


@dataclass(frozen=True)
class KnappHartung:
    """Knapp and Hartung's correction of a meta-analysis for its estimated heterogeneity."""

    q: float  # the factor on the covariance of the coefficients
    new_study_dof: float


@dataclass(frozen=True)
class SatterthwaiteNodes:
    """The meaning of a result's further nodes, which have no weight and serve for derivatives.

    Each is `step` standard errors away, along one independent axis of the hyperparameters' error.
    Or, with `axes`, that matrix takes the derivatives towards the nodes to those along such axes.
    """

    step: float
    noise_changes: Vector  # in log σ², along each axis
    # Of freedom, of each raw coefficient, and NaN if it is undetermined. With `axes`, their limit.
    degrees: Vector
    smooth_moves: Matrix | None = None  # the change in each smooth's sd along each axis
    axes: Matrix | None = None
    tests_by_axis: bool = True  # whether an F test has lmerTest's degrees, or its mean variance's
    # Columns that Kenward and Roger's adjustment adds to the first node's root. The second node is
    # then the estimate without them, from which the steps start.
    kenward_roger: Matrix | None = None
    least_dof: float | None = None  # of any mean square that a group's variance is found from

    @property
    def start(self) -> int:
        """The node from which the steps start."""
        return int(self.kenward_roger is not None)

    def changes(self, by_node: Array) -> Array:
        """Return how some values change along each axis, given them with the nodes first."""
        changes = (by_node[self.start + 1 :] - by_node[self.start]) / self.step
        return changes if self.axes is None else np.tensordot(self.axes.T, changes, 1)

    def errors(self, squares: Matrix) -> Mixture:
        """Return the t distributions of some errors, from their variances by row and node."""
        most = float(np.nanmax(self.degrees))
        # A fit too large to keep the other nodes has hyperparameters that are well known.
        if squares.shape[1] == 1:
            return Mixture.single(squares[:, 0], most)
        changes = self.changes(squares.T).T
        if self.start:  # the degrees of freedom are those of the variance before it is adjusted
            changes = changes * (or_one(squares[:, 0]) / or_one(squares[:, 1]))[:, None]
        errors = Satterthwaite.of(squares[:, 0], changes, self.noise_changes)
        dof = errors.dof if self.axes is None else np.minimum(errors.dof, most)
        return replace(errors, dof=dof, smooth_moves=self.smooth_moves)


@dataclass(frozen=True, kw_only=True)
class ClassicalEstimate(GaussianMixture):
    """One Gaussian over the coefficients, at the estimated hyperparameters.

    Alone it gives z intervals. Each field adds something that allows for the estimates' error.
    """

    satterthwaite: SatterthwaiteNodes | None = None  # which gives t in place of z
    studies: KnappHartung | None = None
    # In maximum likelihood, the root ends with a column for each axis of the hyperparameters'
    # error. These are their estimates, and then their values one standard error along each axis.
    components: VarianceComponents | None = None
    # With few groups, maximum likelihood makes their variances too small. The estimates stay, and
    # their errors are those of this result, which is at the greatest restricted likelihood.
    restricted: ClassicalEstimate | None = None
    # The raw coefficients that the rows leave undetermined, where `satterthwaite` doesn't say.
    unknown: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    integral: str = "laplace"  # over the effects, which may be "quadrature" or "ep" for thin groups
    # Laplace's approximation leaves the effects at their modes. This is their conditional mean less
    # that, and then how it changes along each axis of `components`.
    skew_shifts: Coefficients | None = None

    @cached_property
    def given_coefficients(self) -> GaussianMixture:
        """The posterior of the groups' effects, with every other estimate taken as known."""
        assert self.conditionals is not None
        nodes = self.conditionals.take(np.zeros(1, np.intp))
        gaussians = nodes.gaussians(self.structure).given_plain(self.structure.n_columns)
        given = StoredFactors(gaussians, nodes.group_roots, nodes.series)
        return GaussianMixture(self.structure, np.ones(1), self.dispersions[:1], given)

    @cached_property
    def mean(self) -> Coefficients:
        return self.nodes.mean.take(np.zeros(1, np.intp))

    @cached_property
    def for_errors(self) -> ClassicalEstimate:
        """The restricted result with this one's means, if there is one, and otherwise itself."""
        if self.restricted is None:
            return self
        at_maximum, at_restricted = self.nodes, self.restricted.nodes
        assert isinstance(at_maximum, Conditionals) and isinstance(at_restricted, Conditionals)
        marginal_of = None
        if self.marginal_of is not None:
            marginal_of = self.marginal_of[0].for_errors, self.marginal_of[1]
        return replace(
            self.restricted,
            structure=self.structure,
            marginal_of=marginal_of,
            nodes=replace(at_restricted, mean=at_maximum.mean, moves=at_maximum.moves),
            further=self.further,
            level_factors=self.level_factors,
            imputations=self.imputations,
            ahead=self.ahead,
        )

    def _of_complete_rows(self) -> Gaussians:
        nodes = self.for_errors.nodes
        if self.restricted is not None and isinstance(nodes, Conditionals):
            nodes = replace(nodes.take(np.zeros(1, np.intp)), moves=nodes.moves)
        gaussians = nodes.gaussians(self.structure)
        if self.satterthwaite and (adjustment := self.satterthwaite.kenward_roger) is not None:
            is_first = np.arange(gaussians.n_nodes) == 0
            return gaussians.with_last_columns(np.multiply.outer(is_first, adjustment))
        if self.studies is None:
            return gaussians
        return gaussians.plain_widened(math.sqrt(self.studies.q))

    def estimated_components(self) -> VarianceComponents:
        """Return the estimates, and then their values one standard error along each axis."""
        if self.components is not None:
            return self.components
        at_nodes = super().estimated_components()
        if self.satterthwaite is None:
            return at_nodes
        groups = tuple(
            np.concatenate([by_node[:1], by_node[:1] + self.satterthwaite.changes(by_node)])
            for by_node in at_nodes.groups
        )
        changes = np.append(0.0, self.satterthwaite.noise_changes)[: self.gaussians.n_nodes]
        return VarianceComponents(self.dispersions * (1 + changes), groups)

    def with_moves(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        """Return how weighted sums of the coefficients change with the `components`."""
        assert self.components is not None
        if any(weights.any() for weights in groups):
            loadings = next(self._loadings_of_sums(dense, groups))[0]
        else:
            loadings = dense @ self.root(classical=True)
        return loadings[:, loadings.shape[1] + 1 - len(self.components) :]

    def of_variances(self, squares: Matrix) -> Mixture:
        """Return the distributions of some errors, from their variances by row and node."""
        if self.satterthwaite is None or self.stretch is not None:
            return Mixture.single(squares[:, 0], self.design_dof)
        return self.satterthwaite.errors(squares)

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        return self.of_variances(squares)

    def _with_new_studies(self, errors: Mixture, is_new: Mask | np.bool_) -> Mixture:
        """Give a new study's true value t on k - 2, after Higgins, Thompson and Spiegelhalter."""
        if self.studies is None or not np.any(is_new):
            return errors
        dof = np.where(is_new, self.studies.new_study_dof, errors.dof)
        changes = errors.squares * np.sqrt(2 / dof)[:, None]
        return replace(Satterthwaite.of(errors.squares[:, 0], changes, np.zeros(1)), dof=dof)

    def with_effects(self, errors: Mixture, weights: Sequence[Array]) -> Mixture:
        """Bound the tails of the sums that have any of these weights on the groups' effects.

        A group's variance is a difference of mean squares, so its error can be many times its size.
        Satterthwaite's one degree of freedom then makes a mean less certain than a new response.
        A smooth's variance does the same, so with no groups every sum is bounded.
        """
        nodes = self.for_errors.satterthwaite
        least = None if nodes is None else nodes.least_dof
        if least is None or self.imputations or not isinstance(errors, Satterthwaite):
            return errors
        by_grouping = [each.any(axis=tuple(range(1, each.ndim))) for each in weights]
        chosen = np.any(by_grouping, axis=0) if by_grouping else np.ones(len(errors.dof), bool)
        if nodes and nodes.axes is not None:  # its steps are in variances, and so are not 0 at 0
            errors = errors.raised_to_one_dof(chosen)
        return errors.as_differences(least, chosen)

    def of_rows(self, rows: Block, centre: Vector, intercept: float = 1.0) -> Mixture:
        errors = GaussianMixture.of_rows(self.for_errors, rows, centre, intercept)
        errors = self.with_effects(errors, [group.z for group in rows.groups])
        if self.studies is None:
            return errors
        return self._with_new_studies(errors, self._new_rows(0, rows.groups[0])[1].any(axis=1))

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        errors = self.with_effects(GaussianMixture.of_sums(self.for_errors, dense, groups), groups)
        if self.studies is None:
            return errors
        of_new_levels = groups[0][:, :, self.structure.n_levels[0] :]
        return self._with_new_studies(errors, of_new_levels.any(axis=(1, 2)))

    def covariance_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        return GaussianMixture.covariance_of_sums(self.for_errors, dense, groups)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        """Return each coefficient's error distribution, on Satterthwaite's dof if it has them.

        A coefficient that the rows don't determine has a variance of NaN.
        """
        errors = GaussianMixture.of_coefficients(self.for_errors, layout, centre)
        squares = errors.squares.copy()
        squares[self.unknown] = np.nan
        if self.satterthwaite is None:
            return replace(errors, squares=squares)
        # The stored degrees serve, even where the fit was too large to keep its further nodes.
        dof = self.satterthwaite.degrees
        is_unknown = np.isnan(dof)
        changed_by = self.satterthwaite.axes, self.imputations, self.stretch
        if any(source is not None for source in changed_by):
            dof = np.where(is_unknown, np.nan, errors.dof)
        variances = np.where(is_unknown, np.nan, squares[:, 0])
        no_changes = np.zeros((len(variances), 0))
        return replace(Satterthwaite.of(variances, no_changes, np.zeros(0)), dof=dof)


def satterthwaite_of(posterior: object) -> SatterthwaiteNodes | None:
    """Return the addition that gives a posterior of any kind its t errors, if it has that."""
    return posterior.satterthwaite if isinstance(posterior, ClassicalEstimate) else None


def is_maximum_likelihood(posterior: object) -> TypeGuard[ClassicalEstimate]:
    """Say whether a posterior's root has columns for the error of its hyperparameters."""
    return isinstance(posterior, ClassicalEstimate) and posterior.components is not None
