"""The outcome of three or more classes without an order: the multinomial logit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.core.families.softmax import FEW_POINTS_BELOW, Softmax, eta_draws, log_mean_softmax
from linbayes.core.fits.classes import LATENT_POINTS, NominalClasses, gaussian_root
from linbayes.core.fits.fit import ClassLabels, Columns, stacked
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.tables import predictor_table
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.widening import widening
from linbayes.core.linalg.arrays import (
    Array,
    Matrix,
    Vector,
    affine,
    log_softmax,
    log_sum_exp,
    row_squares,
)
from linbayes.core.posterior.posterior import estimate_table
from linbayes.core.posterior.several import eta_covariances
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout, labelled

_SINGLE_GAUSSIAN_POINTS = 4096


def against_first(n_classes: int) -> Softmax:
    """Return the family whose predictors are each class's log odds against the first."""
    return Softmax(np.eye(n_classes)[:, 1:])


@dataclass(frozen=True, kw_only=True)
class ManyClasses(NominalClasses):
    """The probabilities are softmax(coding @ η), averaged over η at fixed quasi-random points."""

    coding: Matrix  # shape (classes, free predictors)
    full_rule_variance: float = FEW_POINTS_BELOW  # of η, above which a row takes every point

    def whole_family(self, fit: RegressionFit) -> Softmax:
        return Softmax(self.coding)

    def class_contrasts(self, *, baseline: bool) -> Matrix:
        n_classes, n_predictors = self.coding.shape
        if baseline and n_predictors < n_classes:
            return self.coding[1:] - self.coding[0]
        return self.coding

    def predict(self, fit: RegressionFit, rows: Block) -> Matrix:
        if fit.scales is None and self.predictive == "plugin":
            eta = map_rows(lambda piece: _dense_eta(fit, piece), rows)
            return log_softmax(eta @ self.coding.T)
        return super().predict(fit, rows)

    def log_proba_of_piece(self, fit: RegressionFit, rows: Block) -> Matrix:
        if fit.scales is None:
            return self._averaged(fit, *_dense_moments(fit, rows))
        whole, of_new_groups = fit.joint.of_rows(rows)
        plugs_in = fit.classical or self.predictive == "plugin"
        mixture = (of_new_groups if plugs_in else whole).merged(fit.joint.pools)
        by_component = [
            self._averaged(fit, means, covariances)
            for means, covariances in zip(mixture.means, mixture.covariances, strict=True)
        ]
        return log_sum_exp(np.stack(by_component, axis=2) + np.log(mixture.weights))

    def log_proba_of_moments(self, fit: RegressionFit, means: Matrix, covariances: Array) -> Matrix:
        if self.predictive == "plugin":
            return log_softmax(means @ self.coding.T)
        return self._averaged(fit, means, covariances)

    def _averaged(self, fit: RegressionFit, means: Matrix, covariances: Array) -> Matrix:
        logs = np.empty((len(means), len(self.coding)))
        for run, draws in eta_draws(
            means, covariances, self.coding, _n_points(fit), few_below=self.full_rule_variance
        ):
            logs[run] = log_mean_softmax(draws)
        return logs

    def interval_of_piece(
        self, fit: RegressionFit, rows: Block, level: float, shifts: Vector
    ) -> Array:
        if fit.scales is None:
            means, covariances = _dense_moments(fit, rows)
            dof: Vector | float = _dense_dof(fit)
        else:
            merged = fit.row_gaussians(rows).merged()
            means, covariances = merged.means[0], merged.covariances[0]
            dof = fit.joint.error_dof(rows, np.eye(fit.n_predictors))
        covariances = covariances * np.reshape(widening(dof, level), (-1, 1, 1))
        tails = [(1 - level) / 2, (1 + level) / 2]
        ends = np.empty((len(rows), len(self.coding), 2))
        for run, draws in eta_draws(
            means, covariances, self.coding, _n_points(fit), few_below=-1.0
        ):
            logs = log_softmax(draws + shifts[:, None], axis=1)
            if fit.scales is None:
                with np.errstate(invalid="ignore"):  # between two logs of 0
                    quantiles = np.exp(np.nan_to_num(np.quantile(logs, tails, axis=2), nan=-np.inf))
            else:
                quantiles = np.quantile(np.exp(logs), tails, axis=2, method="hazen")
            ends[run] = np.moveaxis(quantiles, 0, 2)
        return ends

    def coefficients(self, fit: RegressionFit, layout: Layout, level: float) -> Columns:
        if fit.scales is None:
            tables = self._contrast_tables(fit, layout, level)
            return stacked(layout.terms, tables, "class", layout.outcomes[-len(tables) :])
        tables = [
            predictor_table(fit, layout, level, number, "odds_ratio")
            for number in range(fit.n_predictors)
        ]
        terms, *_ = [table.pop("term") for table in tables]
        return stacked(terms, tables, "class", layout.outcomes[1:])

    def _contrast_tables(self, fit: RegressionFit, layout: Layout, level: float) -> list[Columns]:
        """Tabulate each reported predictor, where the free ones are in another coding."""
        estimates = self.raw(fit, layout, baseline=True)[:, layout.reported]
        variances = np.full_like(estimates, np.nan)
        dofs: Array = np.full(len(estimates), _dense_dof(fit))
        test = ""
        if self.has_tests(fit):
            test = "z" if np.isinf(dofs).all() else "t"
        if (posterior := fit.responses[0].posterior) is not None:
            variances = row_squares(self.raw_root(fit, layout, baseline=True))[:, layout.reported]
            variances[variances == 0] = np.nan
        if getattr(posterior, "imputations", None) is not None:
            (predictor,) = fit.predictors()
            weights = predictor.of_raw(layout, np.eye(layout.n_slopes + 1)[layout.reported])
            dofs = np.reshape(predictor.spread(weights).dof, estimates.shape)
        return [
            estimate_table(
                estimate, Mixture.single(variance, dof), level, test=test, ratio="odds_ratio"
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
        return {
            labelled(name, term): values
            for name, (formula, place) in zip(fit.stacking.names, layout.further, strict=True)
            for term, values in zip(
                formula.terms, raw[:, place][:, formula.reported].T, strict=True
            )
        }

    def sample(
        self, fit: RegressionFit, layout: Layout, n: int, rng: np.random.Generator
    ) -> Columns:
        """Return a table of draws, each of which has a row for every class after the first."""
        table = super().sample(fit, layout, n, rng)
        if fit.scales is None:
            return table
        labels = layout.outcomes[1:]
        long: Columns = {}
        for term in layout.terms:
            by_class = [table.pop(labelled(label, term)) for label in ("", *labels[1:])]
            long[term] = np.column_stack(by_class).ravel()
        long |= {name: np.repeat(values, len(labels)) for name, values in table.items()}
        return long | {"class_" if "class" in long else "class": ClassLabels(labels * n)}


def _n_points(fit: RegressionFit) -> int:
    return _SINGLE_GAUSSIAN_POINTS if fit.scales is None else LATENT_POINTS


def _dense_eta(fit: RegressionFit, rows: Block) -> Matrix:
    """Return the means of the free predictors, by row, where there are no groups."""
    centred = fit.responses[0].centred.reshape(fit.n_predictors, -1)
    return rows.plus_offset(affine(rows.x, fit.centre[: centred.shape[1] - 1], centred.T))


def _dense_moments(fit: RegressionFit, rows: Block) -> tuple[Matrix, Array]:
    """Return those means and their covariances, under a posterior of a single component."""
    centre = fit.centre[: fit.stacking.widths[0]]
    return _dense_eta(fit, rows), eta_covariances(rows.x, centre, gaussian_root(fit))


def _dense_dof(fit: RegressionFit) -> float:
    """Return the degrees of freedom of such a posterior, which clusters or imputation limit."""
    return float(getattr(fit.responses[0].posterior, "dof", np.inf))
