"""The results of classical fits, whose hyperparameters are estimated and not integrated over."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.factored import Factored
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout


@dataclass(frozen=True)
class KnappHartung:
    """Knapp and Hartung's correction of a meta-analysis for its estimated heterogeneity."""

    q: float  # the factor on the covariance of the coefficients
    new_study_dof: float


@dataclass(frozen=True)
class Estimated(Factored):
    """A REML fit: one Gaussian at the estimated hyperparameters, with Satterthwaite's t errors.

    Further nodes, of no weight, serve for derivatives in the hyperparameters. Each is
    `difference_step` standard errors away, along one of their independent axes. Or, with `axes`,
    that matrix takes the derivatives towards the nodes to those along such axes.
    """

    difference_step: float
    noise_changes: Vector
    degrees: Vector  # of freedom, of each raw coefficient; with `axes`, the most that it may have
    smooth_moves: Matrix | None = None  # how far each of those moves takes each smooth's scale
    axes: Matrix | None = None
    studies: KnappHartung | None = None
    # Whether an F test has lmerTest's degrees of freedom. Up to format 3, a mean variance's served.
    tests_by_axis: bool = False

    def changes(self, by_node: Array) -> Array:
        """Return how some values change along each axis, given them with the nodes first."""
        changes = (by_node[1:] - by_node[:1]) / self.difference_step
        return changes if self.axes is None else np.tensordot(self.axes.T, changes, 1)

    def estimated_components(self) -> VarianceComponents:
        """Return the estimates, and then their values one standard error along each axis."""
        groups = super().estimated_components().groups
        moved = tuple(
            np.concatenate([covariances[:1], covariances[:1] + self.changes(covariances)])
            for covariances in groups
        )
        changes = np.append(0.0, self.noise_changes)[: self.gaussians.n_nodes]
        return VarianceComponents(self.dispersions * (1 + changes), moved)

    def _of_complete_rows(self) -> Gaussians:
        gaussians = super()._of_complete_rows()
        if self.studies is None:
            return gaussians
        return gaussians.plain_widened(math.sqrt(self.studies.q))

    @cached_property
    def mean(self) -> Coefficients:
        return self.nodes.mean.take(np.zeros(1, np.intp))

    def of_variances(self, squares: Matrix) -> Mixture:
        """Return the t distributions of some errors, from their variances by row and node."""
        if self.stretch is not None:
            return Mixture.single(squares[:, 0], self.design_dof)
        most = float(np.nanmax(self.degrees))
        # A fit too large to keep the others has hyperparameters that are well known.
        if squares.shape[1] == 1:
            return Mixture.single(squares[:, 0], most)
        spread = Satterthwaite.of(squares[:, 0], self.changes(squares.T).T, self.noise_changes)
        dof = spread.dof if self.axes is None else np.minimum(spread.dof, most)
        return replace(spread, dof=dof, smooth_moves=self.smooth_moves)

    def _mixture(self, offsets: Matrix, squares: Matrix) -> Mixture:
        return self.of_variances(squares)

    def _with_new_studies(self, spread: Mixture, is_new: Mask | np.bool_) -> Mixture:
        """Give a new study's true value t on k - 2, after Higgins, Thompson and Spiegelhalter."""
        if self.studies is None or not np.any(is_new):
            return spread
        dof = np.where(is_new, self.studies.new_study_dof, spread.dof)
        changes = spread.squares * np.sqrt(2 / dof)[:, None]
        return replace(Satterthwaite.of(spread.squares[:, 0], changes, np.zeros(1)), dof=dof)

    def of_rows(self, rows: Block, centre: Vector, one: float = 1.0) -> Mixture:
        spread = super().of_rows(rows, centre, one)
        if self.studies is None:
            return spread
        return self._with_new_studies(spread, self._new_rows(0, rows.groups[0])[1].any(axis=1))

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        spread = super().of_sums(dense, groups)
        if self.studies is None:
            return spread
        new = groups[0][:, :, self.structure.n_levels[0] :]
        return self._with_new_studies(spread, new.any(axis=(1, 2)))

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        spread, unknown = super().of_coefficients(layout, centre), np.isnan(self.degrees)
        squares = np.where(unknown, np.nan, spread.squares[:, 0])
        from_nodes = any(
            source is not None for source in (self.axes, self.imputations, self.stretch)
        )
        dof = np.where(unknown, np.nan, spread.dof) if from_nodes else self.degrees
        return replace(Satterthwaite.of(squares, np.zeros((len(squares), 0)), np.zeros(0)), dof=dof)

    def root(self, *, classical: bool) -> Matrix:
        return self.plain_roots[0]


@dataclass(frozen=True)
class Maximised(Factored):
    """A maximum likelihood fit. Its root ends with a column for the error of each hyperparameter.

    With few groups, their variances come out too small. The estimates then stay where they are, and
    their errors are those of `restricted`, which is at the greatest restricted likelihood.
    """

    components: VarianceComponents  # the estimate, and then after each of those moves
    unknown: Indices  # the raw coefficients that the rows leave undetermined
    restricted: Estimated | None = None

    @cached_property
    def for_errors(self) -> Factored:
        """The restricted fit with this one's means, if there is one, and otherwise this fit."""
        if self.restricted is None:
            return self
        at_maximum, at_restricted = (
            cast(Conditionals, self.nodes),
            cast(Conditionals, self.restricted.nodes),
        )
        marginal_of = self.marginal_of and (self.marginal_of[0].for_errors, self.marginal_of[1])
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
        if isinstance(nodes, Conditionals) and self.restricted is not None:
            nodes = replace(nodes.take(np.zeros(1, np.intp)), moves=nodes.moves)
        return nodes.gaussians(self.structure)

    def estimated_components(self) -> VarianceComponents:
        return self.components

    def of_rows(self, rows: Block, centre: Vector, one: float = 1.0) -> Mixture:
        return Factored.of_rows(self.for_errors, rows, centre, one)

    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        return Factored.of_sums(self.for_errors, dense, groups)

    def covariance_of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Matrix:
        return Factored.covariance_of_sums(self.for_errors, dense, groups)

    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        spread = Factored.of_coefficients(self.for_errors, layout, centre)
        spread.squares[self.unknown] = np.nan
        return spread

    def with_moves(self, dense: Matrix) -> Matrix:
        """Return how weighted sums of the dense coefficients change in each move."""
        root = self.root(classical=True)
        return dense @ root[:, root.shape[1] + 1 - len(self.components) :]
