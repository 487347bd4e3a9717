"""Two classes: η is the log odds of the second."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit

from linbayes.core.families.family import Family, RowTerms
from linbayes.core.families.links import LOGIT
from linbayes.core.families.response import CLASS
from linbayes.core.integration.sigmoid import (
    log_mean_power,
    log_mean_sigmoid,
    rough_sigmoid_terms,
)
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector


@dataclass(frozen=True)
class Binomial(Family):
    link = LOGIT
    response = CLASS
    learns_bases = False

    def link_variance(self, eta: Array) -> float:
        return math.pi**2 / 3

    @property
    def coding(self) -> Matrix:
        """The classes' η = coding @ the free predictors."""
        return np.array([[0.0], [1.0]])

    def terms(self, y: Indices, eta: Matrix, hessian: bool) -> RowTerms:
        sign = 1.0 - 2.0 * y
        against = eta[0] * sign
        small = np.exp(-np.abs(against))
        large = 1 / (1 + small)
        wrong = np.maximum(small, against > 0) * large
        loss = np.log1p(small) + np.maximum(against, 0.0)
        return loss, (wrong * sign)[None], (small * large * large)[None] if hessian else None

    def mean_terms(self, y: Indices, eta: Matrix, covariances: Array) -> tuple[Matrix, Matrix]:
        sign = 1.0 - 2.0 * y
        wrong, curvature = rough_sigmoid_terms(eta[0] * sign, covariances[..., 0, 0])
        return (wrong * sign)[None], curvature[None]

    def skew(self, y: Indices, eta: Matrix, covariances: Array) -> Matrix:
        p, q = expit(eta), expit(-eta)
        return p * q * (q - p) * covariances[..., 0, 0]

    def tilted(self, y: Indices, mean: Vector, variance: Vector, power: Vector | float) -> Matrix:
        if mean.ndim > 1:
            y = y if y.size == mean.size else np.broadcast_to(y, mean.shape)
            power = np.broadcast_to(power, mean.shape).ravel() if np.ndim(power) else power
            y = y.ravel()
            return self.tilted(y, mean.ravel(), variance.ravel(), power).reshape(3, *mean.shape)
        sign = 2.0 * y - 1.0
        found = log_mean_sigmoid(sign * mean, variance, rough=True)
        if isinstance(power, np.ndarray) and (part := power < 1).any():
            found[:, part] = log_mean_power((sign * mean)[part], variance[part], power[part])
        found[1] *= sign
        return found

    def log_likelihood(self, y: Indices, eta: Array) -> Matrix:
        return log_expit((2.0 * y - 1.0) * eta[0])
