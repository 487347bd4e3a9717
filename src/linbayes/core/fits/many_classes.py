"""The outcome of three or more classes without an order: the multinomial logit."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import numpy as np
from scipy.special import expit

from linbayes.common.arrays import (
    Array,
    Mask,
    Matrix,
    Vector,
    affine,
    log_softmax,
    log_sum_exp,
    row_squares,
)
from linbayes.core.families.links import LOGIT
from linbayes.core.families.softmax import (
    FEW_POINTS_BELOW,
    Softmax,
    eta_draws,
    log_mean_softmax,
    ranked_classes,
)
from linbayes.core.fits.classes import NominalClasses, gaussian_root
from linbayes.core.fits.fit import Columns, stacked
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.tables import predictor_table
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.nearly_linear import nearly_linear_interval
from linbayes.core.integration.points import quantiles_over_points
from linbayes.core.integration.several import RowGaussians
from linbayes.core.integration.widening import widening
from linbayes.core.posterior.posterior import estimate_table
from linbayes.core.posterior.several import eta_covariances
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout, labelled

PLAIN_POINTS = 4096  # where the posterior is a single Gaussian, and so can afford more


def against_first(n_classes: int) -> Softmax:
    """Return the family whose predictors are each class's log odds against the first."""
    return Softmax(np.eye(n_classes)[:, 1:])


@dataclass(frozen=True, kw_only=True)
class ManyClasses(NominalClasses):
    """The probabilities are softmax(coding @ η), averaged over η at fixed quasi-random points."""

    coding: Matrix  # shape (classes, free predictors)
    n_points: int = PLAIN_POINTS  # for each Gaussian
    # Hazen's rule puts the i-th of n points at (i - 1/2) / n, which is where quasi-random ones lie.
    quantile_rule: Literal["hazen", "linear"] = "hazen"
    full_rule_variance: float = FEW_POINTS_BELOW  # of η, above which a row takes every point

    def whole_family(self, fit: RegressionFit) -> Softmax:
        return Softmax(self.coding)

    def class_contrasts(self, *, baseline: bool) -> Matrix:
        n_classes, n_predictors = self.coding.shape
        if baseline and n_predictors < n_classes:
            return self.coding[1:] - self.coding[0]
        return self.coding

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        if fit.scales is None and self.predictive == "plugin":  # nothing is left to average over
            eta = map_rows(lambda piece: _plain_eta(fit, piece), rows)
            return log_softmax(eta @ self.coding.T)
        return super().predict(fit, rows)

    def log_proba_of_piece(self, fit: RegressionFit, rows: Block) -> Matrix:
        plugs_in = fit.classical or self.predictive == "plugin"
        mixture = _predictors_to_average(fit, rows, plugs_in=plugs_in)
        by_component = [
            self._averaged(means, covariances)
            for means, covariances in zip(mixture.means, mixture.covariances, strict=True)
        ]
        if len(by_component) == 1:
            return by_component[0]
        return log_sum_exp(np.stack(by_component, axis=2) + np.log(mixture.weights))

    def log_proba_of_moments(self, fit: RegressionFit, means: Matrix, covariances: Array) -> Matrix:
        if self.predictive == "plugin":
            return log_softmax(means @ self.coding.T)
        return self._averaged(means, covariances)

    def _averaged(self, means: Matrix, covariances: Array) -> Matrix:
        """Return the log of each class's mean probability, over each row's Gaussian predictors."""
        logs = np.empty((len(means), len(self.coding)))
        for run, draws in eta_draws(
            means, covariances, self.coding, self.n_points, few_below=self.full_rule_variance
        ):
            logs[run] = log_mean_softmax(draws)
        return logs

    def interval_of_piece(
        self, fit: RegressionFit, rows: Block, level: float, shifts: Vector
    ) -> Array:
        """Take quantiles under one Gaussian, which is widened to stand for a t.

        They are over its points, in rows whose log odds are not nearly linear in the predictors.
        """
        means, covariances, dof = _moments_and_dof(fit, rows)
        covariances = covariances * np.reshape(widening(dof, level), (-1, 1, 1))
        tails = [(1 - level) / 2, (1 + level) / 2]
        ends, is_trusted = self._nearly_linear_ends(means, covariances, tails[0], shifts)
        loose = np.flatnonzero(~is_trusted)
        for run, draws in eta_draws(
            means[loose], covariances[loose], self.coding, self.n_points, few_below=-1.0
        ):
            logs = log_softmax(draws + shifts[:, None], axis=1)
            with np.errstate(invalid="ignore"):  # between two logs of 0
                quantiles = quantiles_over_points(logs, tails, self.quantile_rule)
            ends[loose[run]] = np.moveaxis(np.exp(np.nan_to_num(quantiles, nan=-np.inf)), 0, 2)
        return ends

    def _nearly_linear_ends(
        self, means: Matrix, covariances: Array, tail: float, shifts: Vector
    ) -> tuple[Array, Mask]:
        """Return the intervals, (rows, classes, 2), and the rows in which they all hold."""
        eta, order, covariances = ranked_classes(means, covariances, self.coding)
        ranked = np.take_along_axis(eta + shifts, order, axis=1)
        with np.errstate(invalid="ignore"):  # the likeliest class may have a frequency of 0
            gaps = ranked[:, 1:] - ranked[:, :1]
        against_likeliest = RowGaussians(np.ones(1), gaps[None], covariances[None])
        ends, is_trusted = np.empty((*eta.shape, 2)), np.ones(len(eta), dtype=bool)
        for rank, classes in enumerate(order.T):
            log_odds, holds = nearly_linear_interval(
                partial(_log_odds, rank), against_likeliest, tail
            )
            ends[np.arange(len(eta)), classes] = expit(log_odds.T)
            is_trusted &= holds
        return ends, is_trusted

    def coefficients(self, fit: RegressionFit, layout: Layout, level: float) -> Columns:
        if np.array_equal(self.contrasts(), np.eye(fit.n_predictors)):
            tables = [
                predictor_table(fit, layout, level, number, LOGIT.ratio)
                for number in range(fit.n_predictors)
            ]
            terms, *_ = [table.pop("term") for table in tables]
        else:
            tables = self._contrast_tables(fit, layout, level)
            terms = layout.terms
        return stacked(terms, tables, "class", layout.outcomes[-len(tables) :])

    def _contrast_tables(self, fit: RegressionFit, layout: Layout, level: float) -> list[Columns]:
        """Tabulate each reported predictor, where the free ones are in another coding."""
        estimates = self.raw(fit, layout, baseline=True)[:, layout.reported]
        variances = np.full_like(estimates, np.nan)
        dofs: Array = np.full(len(estimates), np.inf)
        if fit.responses[0].posterior is not None:
            variances = row_squares(self.raw_root(fit, layout, baseline=True))[:, layout.reported]
            variances[variances == 0] = np.nan
            dofs = _contrast_dofs(fit, layout)
        test = ""
        if self.has_tests(fit):
            test = "z" if np.isinf(dofs).all() else "t"
        return [
            estimate_table(
                estimate, Mixture.single(variance, dof), level, test=test, ratio=LOGIT.ratio
            )
            for estimate, variance, dof in zip(estimates, variances, dofs, strict=True)
        ]

    def further_draws(
        self,
        fit: RegressionFit,
        layout: Layout,
        raw: Matrix,
        dispersions: Vector,
        rng: np.random.Generator,
    ) -> Columns:
        """Return the draws of each further class's coefficients, under labelled names."""
        return {
            labelled(name, term): values
            for name, (formula, place) in zip(fit.stacking.names, layout.further, strict=True)
            for term, values in zip(
                formula.terms, raw[:, place][:, formula.reported].T, strict=True
            )
        }


def _log_odds(rank: int, gaps: Array) -> Matrix:
    """Return one class's log odds against the rest, from the others' log odds against the first."""
    odds = np.exp(gaps)
    if not rank:
        return np.asarray(-np.log(odds.sum(axis=0)))
    odds[rank - 1] = 1.0  # the first class takes its place among the rest
    return np.asarray(gaps[rank - 1] - np.log(odds.sum(axis=0)))


def _plain_eta(fit: RegressionFit, rows: Block) -> Matrix:
    """Return the means of the free predictors, by row, in a fit with no hyperparameters."""
    centred = fit.responses[0].centred.reshape(fit.n_predictors, -1)
    return rows.plus_offset(affine(rows.x, fit.centre[: centred.shape[1] - 1], centred.T))


def _plain_predictors(fit: RegressionFit, rows: Block) -> RowGaussians:
    """Return the posterior of each row's free predictors in such a fit."""
    centre = fit.centre[: fit.stacking.widths[0]]
    covariances = eta_covariances(rows.x, centre, gaussian_root(fit))
    return RowGaussians(np.ones(1), _plain_eta(fit, rows)[None], covariances[None])


def _predictors_to_average(fit: RegressionFit, rows: Block, *, plugs_in: bool) -> RowGaussians:
    """Return a few Gaussians for each row. With estimates plugged in, new groups still vary."""
    if fit.scales is None:
        return _plain_predictors(fit, rows)
    whole, of_new_groups = fit.joint.of_rows(rows)
    return (of_new_groups if plugs_in else whole).merged(fit.joint.pools)


def _moments_and_dof(fit: RegressionFit, rows: Block) -> tuple[Matrix, Array, Vector | float]:
    """Return the means and covariances of each row's predictors, and their degrees of freedom."""
    dof: Vector | float
    if fit.scales is None:
        single = _plain_predictors(fit, rows)
        dof = fit.require_posteriors()[0].dof
    else:
        single = fit.row_gaussians(rows).merged()
        dof = fit.joint.error_dof(rows, np.eye(fit.n_predictors))
    return single.means[0], single.covariances[0], dof


def _contrast_dofs(fit: RegressionFit, layout: Layout) -> Array:
    """Return the degrees of freedom by reported predictor and, after imputation, by term too."""
    posterior = cast(SharedBasis, fit.require_posteriors()[0])
    if posterior.imputations is None:
        return np.full(fit.n_predictors, posterior.dof)
    (predictor,) = fit.predictors()
    weights = predictor.of_raw(layout, np.eye(layout.n_slopes + 1)[layout.reported])
    return np.reshape(predictor.error_distribution(weights).dof, (fit.n_predictors, -1))
