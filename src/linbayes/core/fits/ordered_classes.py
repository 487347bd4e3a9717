"""The outcome of ordered classes: the cumulative link model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, log_softmax, runs
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.fits.classes import LATENT_POINTS, Classes, link_of
from linbayes.core.fits.outcome import joint_terms
from linbayes.core.fits.probabilities import mixed_log_proba
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.nearly_linear import nearly_linear_interval
from linbayes.core.integration.points import normal_points, quantiles_over_points
from linbayes.core.integration.several import RowGaussians
from linbayes.core.integration.widening import widening
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError

_ROWS_AT_ONCE = 32  # so that their points stay in the processor's cache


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
        """Take each class's quantiles from the posterior of the cut points around it."""
        unit = np.eye(fit.n_predictors)
        dof = fit.joint.error_dof(rows, unit[:1] + unit[1:])
        factors = np.reshape(widening(dof, level), (-1, 1))
        means, variances, with_next = fit.joint.of_cut_points(rows)
        variances, with_next = variances * factors, with_next * factors
        link, weights = link_of(fit), fit.posterior.weights

        def past_cut(number: int) -> Matrix:
            """Return the interval for η less one cut point."""
            centre = weights @ means[..., number]
            offsets = (means[..., number] - centre).T
            errors = Mixture(weights, offsets, variances[..., number].T, np.inf)
            return np.array(errors.interval(level, centre))

        by_class = [link.complement(past_cut(0))[::-1]]
        for rank in range(1, means.shape[2]):
            pair = slice(rank - 1, rank + 1)
            covariances = variances[..., pair, None] * np.ones(2)
            covariances[..., 0, 1] = covariances[..., 1, 0] = with_next[..., rank - 1]
            mixture = RowGaussians(weights, means[..., pair], covariances).merged(fit.joint.pools)
            by_class.append(_interval_between(link, mixture, (1 - level) / 2))
        by_class.append(link.inverse(past_cut(-1)))
        return self.whole_family(fit).with_unseen(np.array(by_class)).transpose(2, 0, 1)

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


def _interval_between(link: ProbabilityLink, passing: RowGaussians, tail: float) -> Matrix:
    """Return the interval, (2, rows), for the chance to pass one cut point and not the next."""
    logs, is_trusted = nearly_linear_interval(
        lambda past: np.log(link.between(*past)), passing, tail
    )
    ends = np.exp(np.minimum(logs, 0.0))
    for rows in runs(np.flatnonzero(~is_trusted), _ROWS_AT_ONCE):
        chances = link.between(*passing.at(normal_points(LATENT_POINTS, 2), rows))
        ends[:, rows] = quantiles_over_points(chances.T, [tail, 1 - tail])
    return ends
