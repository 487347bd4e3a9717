"""The outcome of a Gaussian fit whose new rows get the noise that its left-out residuals had."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Matrix, Rows, Vector, affine
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.integration.mixture import Mixture
from linbayes.core.posterior.predictor import Precision, Predictor
from linbayes.core.predictive.gaussian import GaussianPredictive
from linbayes.core.predictive.noise_shape import NoiseShape
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block

_LEAST_KEPT = 0.25  # of a row's variance, that is noise however much its mean's error explains


@dataclass(frozen=True)
class ResidualNoise(Numbers):
    """The sd of a row's error is σ times a factor, which the fit of the mean takes no notice of.

    The factor's log is linear in the design's columns, and piecewise linear in the row's mean.
    """

    centre: Vector
    log_sd: Vector  # that log: its value at the centre, and its slopes
    knots: Vector  # values of the mean
    heights: Vector  # what the log gains at each
    limits: Vector  # the least and the greatest log among the training rows
    mean_error: float  # the typical variance of a row's mean, over σ², which the factor includes
    shape: NoiseShape

    @property
    def noise_shape(self) -> NoiseShape:
        return self.shape

    @property
    def is_even(self) -> bool:
        return bool(np.ptp(self.limits) < 1e-6)

    def _variances(self, x: Rows, eta: Vector) -> Vector:
        """Return each row's noise variance over σ²."""
        logs = affine(x, self.centre, self.log_sd) + np.interp(eta, self.knots, self.heights)
        whole = np.exp(2 * np.clip(logs, *self.limits))
        return np.asarray(np.maximum(whole + (whole - 1) * self.mean_error, _LEAST_KEPT * whole))

    def row_precisions(self, fit: RegressionFit, rows: Block) -> Precision:
        variances = self._variances(rows.x, fit.linear_predictor(rows, 0))
        return fit.weight_precisions(rows) / variances

    def predictives(self, fit: RegressionFit, rows: Block, pooled: bool) -> list[Predictive]:
        eta, errors = fit.linear_predictor(rows, 0), fit.posterior.of_rows(rows, fit.centre)
        noise = fit.posterior.dispersions / np.reshape(fit.row_precisions(rows), (-1, 1))
        return [GaussianPredictive(eta, errors, self.shape.added_to(errors, noise))]

    def gaussian_rows(
        self, fit: RegressionFit, predictor: Predictor, rows: Block
    ) -> tuple[Vector, Mixture, Matrix]:
        """Return the rows as the mean was fitted to them, which was with an even noise."""
        return super().gaussian_rows(fit, replace(predictor, precision=fit.weight_precisions), rows)

    def n_held_fixed(self, fit: RegressionFit) -> float:
        return math.inf  # no formula leaves a row out of this noise

    @property
    def sentences(self) -> list[str]:
        if self.is_even and len(self.shape.weights) == 1:
            return []
        spread = f"an sd that varies {math.exp(np.ptp(self.limits)):.2g}-fold between rows"
        traits = [] if self.is_even else [spread]
        traits += ["a shape that is not Gaussian"] if len(self.shape.weights) > 1 else []
        return [f"New rows get the noise of the left-out residuals: {' and '.join(traits)}."]
