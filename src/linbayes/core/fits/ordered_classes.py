"""The outcome of ordered classes: the cumulative link model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, log_softmax
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.fits.classes import LATENT_POINTS, Classes, link_of
from linbayes.core.fits.outcome import joint_terms
from linbayes.core.fits.probabilities import mixed_log_proba
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.points import normal_points, quantiles_over_points
from linbayes.core.integration.several import RowGaussians
from linbayes.core.integration.widening import widening
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError


@dataclass(frozen=True, kw_only=True)
class OrderedClasses(Classes):
    """The chance of passing cut point c is F(η - c). The predictors are η, and then each -c."""

    def whole_family(self, fit: RegressionFit) -> Ordinal:
        return Ordinal(self.class_weights, link=link_of(fit))

    def log_proba_of_piece(self, fit: RegressionFit, rows: Block) -> Matrix:
        """Average the chance of passing each cut point, and take differences of those."""
        means, variances, _ = fit.joint.of_cut_points(rows)
        if fit.classical:  # at the estimates, but a new group's effect is unknown
            variances = 0 * variances + np.reshape(fit.posterior.new_variances(rows), (1, -1, 1))
        weights = fit.posterior.weights
        tails = mixed_log_proba(
            link_of(fit),
            means.reshape(len(weights), -1).T,
            variances.reshape(len(weights), -1).T,
            weights,
            self.predictive,
        )
        below, above = tails.T.reshape(2, len(rows), -1)
        # Each class is a difference within the tail that it lies in, where its digits are.
        is_low = below[:, 1:] < above[:, :-1]
        outer = np.where(is_low, below[:, 1:], above[:, :-1])
        gaps = np.minimum(np.where(is_low, below[:, :-1], above[:, 1:]) - outer, -1e-9)
        logs = np.column_stack([below[:, 0], outer + np.log(-np.expm1(gaps)), above[:, -1]])
        family = self.whole_family(fit)
        if family.present.all():
            return log_softmax(logs)
        of_every_class = np.log(family.with_unseen(np.ones(logs.T.shape))).T
        of_every_class[:, family.present] += logs
        return log_softmax(of_every_class)

    def proba_interval(
        self, fit: RegressionFit, rows: Block, level: float, priors: Vector | None
    ) -> Array:
        if priors is not None:
            raise InputError("With priors, an ordinal model gives no intervals. Leave out level.")
        return super().proba_interval(fit, rows, level, priors)

    def interval_of_piece(
        self, fit: RegressionFit, rows: Block, level: float, shifts: Vector
    ) -> Array:
        """Take quantiles over points that each class has for the two cut points around it."""
        unit = np.eye(fit.n_predictors)
        dof = fit.joint.error_dof(rows, unit[:1] + unit[1:])
        factors = np.reshape(widening(dof, level), (-1, 1))
        means, variances, with_next = fit.joint.of_cut_points(rows)
        variances, with_next = variances * factors, with_next * factors
        link = link_of(fit)
        n_cuts = means.shape[2]
        by_class = []
        for rank in range(n_cuts + 1):
            pair = [max(rank - 1, 0), min(rank, n_cuts - 1)]
            covariances = variances[..., pair, None] * np.ones(2)
            if 0 < rank < n_cuts:
                covariances[..., 0, 1] = covariances[..., 1, 0] = with_next[..., rank - 1]
            mixture = RowGaussians(fit.posterior.weights, means[..., pair], covariances)
            past_lower, past_upper = mixture.merged(fit.joint.pools).at(
                normal_points(LATENT_POINTS, 2), np.arange(len(rows))
            )
            if rank == 0:
                by_class.append(link.complement(past_upper))
            elif rank == n_cuts:
                by_class.append(link.inverse(past_lower))
            else:
                by_class.append(link.between(past_lower, past_upper))
        proba = self.whole_family(fit).with_unseen(np.array(by_class)).transpose(2, 0, 1)
        tails = [(1 - level) / 2, (1 + level) / 2]
        return np.moveaxis(quantiles_over_points(proba, tails), 0, 2)

    def row_terms(self, fit: RegressionFit, rows: Block, eta: Matrix) -> tuple[Matrix, Array]:
        """Return the terms in η alone, which moves both of the cut points around a row."""
        family = self.whole_family(fit)
        y = family.prepared(rows)
        passing = eta[0] + np.take_along_axis(eta[1:], family.constants_of(y), axis=0)
        gradients, hessians = joint_terms(family, y, passing)
        return gradients.sum(axis=1, keepdims=True), hessians.sum(axis=(1, 2), keepdims=True)

    def recentred(self, fit: RegressionFit, gap: Vector, coefficients: Matrix) -> Matrix:
        """Move the cut points, which stand in for an intercept."""
        first = fit.stacking.places[0]
        moved = coefficients.copy()
        moved[first.stop :] += gap[: first.stop - 1] @ moved[first][1:]
        return moved
