"""The outcome of a Gaussian response whose log noise sd has a fit of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, affine, capped_exp
from linbayes.core.fits.fit import Columns
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture, Satterthwaite
from linbayes.core.posterior.predictor import Precision
from linbayes.core.predictive.gaussian import MOST_VARIANCE, heteroscedastic_predictive
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout


@dataclass(frozen=True)
class SeparateNoise(Numbers):
    """Each row's σ is the posterior's, times the exponential of a second fit's predictor."""

    log_sd: RegressionFit
    # Whether the nodes of the mean's posterior already allow for the noise being uncertain.
    in_nodes: bool = False

    @property
    def noise(self) -> RegressionFit:
        return self.log_sd

    def row_precisions(self, fit: RegressionFit, rows: Block) -> Precision:
        precision = fit.weight_precisions(rows)
        if rows.noise is None:
            return precision
        return precision * capped_exp(-2 * self.log_sd.linear_predictor(rows.noise, 0))

    def predictive(
        self, fit: RegressionFit, rows: Block, eta: Vector, errors: Mixture, dispersions: Array
    ) -> Predictive:
        """Return the predictive distribution with each row's own σ, and the error of that σ."""
        if rows.noise is None:
            return super().predictive(fit, rows, eta, errors, dispersions)
        (posterior,) = self.log_sd.require_posteriors()
        centre = self.log_sd.centre
        log_sds = self.log_sd.linear_predictor(rows.noise, 0)
        dispersions = dispersions * capped_exp(2 * log_sds)[:, None]
        if isinstance(errors, Satterthwaite):  # the noise's root has the same perturbations of θ
            changes = 2 * affine(rows.noise.x, centre, posterior.root(classical=True))
            count = errors.changes.shape[1]  # after imputation, one more than the root may have
            errors = replace(errors, noise_changes=np.pad(changes, ((0, 0), (0, 1)))[:, :count])
        if fit.classical:
            return super().predictive(fit, rows, eta, errors, dispersions)
        weights = fit.posterior.weights
        node_logs = np.log(fit.posterior.dispersions) / 2
        between_nodes = weights @ (node_logs - weights @ node_logs) ** 2
        variance = np.maximum(posterior.of_rows(rows.noise, centre).std() ** 2 - between_nodes, 0.0)
        widened = None if self.in_nodes else np.exp(2 * np.minimum(variance, MOST_VARIANCE))
        return heteroscedastic_predictive(eta, errors, dispersions, variance, widened)

    def n_held_fixed(self, fit: RegressionFit) -> float:
        return len(self.log_sd.responses[0].centred)

    def parts(self, fit: RegressionFit, layout: Layout, level: float) -> dict[str, Columns]:
        return {"noise": self.log_sd.coefficients(layout.noise, level)} if layout.noise else {}

    def statistics(
        self, fit: RegressionFit, layout: Layout, stats: dict[str, Any]
    ) -> dict[str, Any]:
        if not layout.noise:
            return stats
        table = self.log_sd.coefficients(layout.noise, 0.95)
        stats = stats | {"noise": dict(zip(table["term"], table["estimate"].tolist(), strict=True))}
        if self.log_sd.scales is not None and self.log_sd.scales.edf:
            edf = {f"noise: {name}": value for name, value in self.log_sd.scales.edf.items()}
            stats["edf"] = stats.get("edf", {}) | edf
        return stats

    def further_draws(
        self,
        fit: RegressionFit,
        layout: Layout,
        raw: Matrix,
        dispersions: Vector,
        rng: np.random.Generator,
    ) -> Columns:
        if not layout.noise:
            return super().further_draws(fit, layout, raw, dispersions, rng)
        by_term = self.log_sd.draws(layout.noise, len(raw), rng)[0][:, 0].T
        return {f"noise: {term}": v for term, v in zip(layout.noise.terms, by_term, strict=True)}
