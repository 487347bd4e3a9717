"""The joint posterior of each row's K linear predictors, in a latent model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.owners import Owners
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.several import RowGaussians
from linbayes.core.posterior.classical import satterthwaite_of
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.imputations import allowing_for_imputations
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.stacking import Stacking
from linbayes.core.summaries.timeline import NewPoints

_POOLS = 5  # the most Gaussians that the nodes are merged into, for a row's averages


@dataclass(frozen=True)
class JointPosterior:
    """A mixture of Gaussians over all the coefficients, read one row's predictors at a time."""

    posterior: GaussianMixture
    predictor: Predictor

    @property
    def stacking(self) -> Stacking:
        return self.predictor.stacking

    @cached_property
    def owners(self) -> Owners:
        """The predictor that each coefficient belongs to."""
        return self.posterior.structure.owners(self.stacking)

    def arranged(self, rows: Block) -> Block:
        """Return the rows in the one design, with their columns in the posterior's order."""
        joined = self.stacking.joined(rows) if self.stacking.names else rows
        return self.posterior.arranged(joined, self.predictor.shift)

    def eta(self, rows: Block) -> Matrix:
        """Return the predictors' means, with the forecasts of series: shape (predictors, rows)."""
        eta = self.predictor.eta(rows)
        for number, group in enumerate(self.stacking.groups(rows)):
            if isinstance(group.new, NewPoints):
                neighbours = self.posterior.between(number, group)
                for owner in np.unique(owners := self.stacking.of_terms[number]):
                    of_owner = neighbours.of_terms(owners == owner)
                    eta[owner] += self.posterior.forecasts([of_owner])[0]
        return eta

    def eta_at(self, rows: Block, effects: Coefficients) -> Array:
        """Return the predictors at some draws, without new levels: (predictors, rows, draws)."""
        offsets = self.owners.eta(self.arranged(rows), effects - self.posterior.mean)
        return offsets.swapaxes(1, 2) + self.eta(rows)[:, :, None]

    def new_covariances(self, rows: Block, posterior: GaussianMixture) -> Array:
        """Return what the rows' new groups add: shape (nodes, rows, predictors, predictors)."""
        size = len(self.stacking.widths)
        covariances = np.zeros((posterior.gaussians.n_nodes, len(rows), size, size))
        if not any(group.new for group in rows.groups):
            return covariances
        for number, z, root in posterior.new_loadings(self.stacking.joined(rows)):
            masks = self.stacking.of_terms[number] == np.arange(size)[:, None]
            loadings = (z[..., None, :] * masks) @ root[:, None]
            covariances += loadings @ loadings.swapaxes(2, 3)
        return covariances

    def of_rows(self, rows: Block) -> tuple[RowGaussians, RowGaussians]:
        """Return the posterior of each row's predictors: whole, and from its new groups alone."""
        posterior, weights = self.posterior, self.posterior.weights
        arranged = self.arranged(rows)
        offsets = [
            posterior.offsets_of(self.owners.rows_of(arranged, number), columns)
            for number, columns in enumerate(self.owners.columns)
        ]
        means = self.eta(rows).T + np.stack(offsets, axis=2)
        whole = posterior.gaussians.covariances(arranged, self.owners)
        whole += self.new_covariances(rows, posterior.for_errors)[: len(weights)]
        of_new_groups = self.new_covariances(rows, posterior)
        return RowGaussians(weights, means, whole), RowGaussians(weights, means, of_new_groups)

    def covariances_with(self, rows: Block, loadings: Vector, n_predictors: int) -> Matrix:
        """Return, by row, the covariance of each of the first predictors with another quantity.

        The posterior has one node, and `loadings` is that quantity's row of its root.
        """
        arranged = self.arranged(rows)
        covariances = np.empty((len(rows), n_predictors))
        for number, columns in enumerate(self.owners.columns[:n_predictors]):
            shared, _ = self.posterior.gaussians.loadings(
                self.owners.rows_of(arranged, number), columns
            )
            covariances[:, number] = shared[0] @ loadings
        return covariances

    def of_cut_points(self, rows: Block) -> tuple[Array, Array, Array]:
        """Return the moments of η + d, for each constant predictor d after the first, η.

        They are the means, the variances and the covariance of each sum with the next, by node,
        row and constant. This takes time linear in the number of constants.
        """
        posterior = self.posterior
        eta = self.eta(rows)
        first_rows = self.owners.rows_of(self.arranged(rows), 0)
        first_columns = self.owners.columns[0]
        cuts = np.concatenate(self.owners.columns[1:])
        first_means = eta[0] + posterior.offsets_of(first_rows, first_columns)
        cut_means = eta[1:, :1].T + posterior.offsets.plain(cuts)
        shared, unshared = posterior.gaussians.loadings(first_rows, first_columns)
        roots = posterior.gaussians.plain_root(cuts)
        of_new_groups = np.atleast_2d(posterior.for_errors.new_variances(rows))[: len(shared)]
        of_first = (row_squares(shared) + unshared + of_new_groups)[:, :, None]
        with_cuts = shared @ roots.swapaxes(1, 2)
        between_cuts = (roots[:, 1:] * roots[:, :-1]).sum(axis=2)
        variances = np.maximum(of_first + 2 * with_cuts + row_squares(roots)[:, None], 0.0)
        with_next = of_first + with_cuts[..., 1:] + with_cuts[..., :-1] + between_cuts[:, None]
        return first_means[:, :, None] + cut_means[:, None], variances, with_next

    def error_dof(self, rows: Block, sums: Matrix) -> Vector | float:
        """Return each row's degrees of freedom: the least of these weighted sums of predictors."""
        errors = self.posterior.for_errors
        if errors.imputations is None and satterthwaite_of(errors) is None:
            return errors.design_dof
        dof = _errors_of_sums(errors, self, rows, sums).dof
        return np.broadcast_to(dof, len(rows) * len(sums)).reshape(len(rows), len(sums)).min(axis=1)

    @cached_property
    def pools(self) -> Indices:
        """The pool of each node, by the total variance that it gives a new group.

        Nodes in one pool are merged into one Gaussian. Each pool has half the weight of the last.
        """
        posterior = self.posterior
        if not posterior.group_roots:
            return np.zeros(len(posterior.weights), np.intp)
        order = np.argsort(sum(row_squares(root).sum(axis=1) for root in posterior.group_roots))
        middles = posterior.weights[order].cumsum() - posterior.weights[order] / 2
        # The last pools are the smallest, as the tail is there.
        pools = (-np.log2(1 - middles * (1 - 2.0**-_POOLS))).astype(np.intp)
        return np.unique(pools, return_inverse=True)[1][np.argsort(order)]


@allowing_for_imputations
def _errors_of_sums(
    posterior: GaussianMixture, joint: JointPosterior, rows: Block, sums: Matrix
) -> Mixture:
    """Return the errors of weighted sums of a classical fit's predictors.

    `sums` has shape (sums, K). The result has an entry for each sum in each row, row by row.
    """
    covariances = posterior.gaussians.covariances(joint.arranged(rows), joint.owners)
    covariances += joint.new_covariances(rows, posterior)
    squares = np.einsum("sj,nrjk,sk->rsn", sums, covariances, sums).reshape(-1, len(covariances))
    errors = posterior.of_variances(squares)
    on_effects = [np.repeat(group.z, len(sums), axis=0) for group in joint.stacking.groups(rows)]
    return errors.as_wide_as(posterior.with_effects(errors, on_effects))
