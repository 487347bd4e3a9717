"""Positive amounts whose sd is proportional to their mean. The dispersion is 1/shape."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import gammainc, gammaincc, gammaln

from linbayes.core.families.scalar import Scalar
from linbayes.core.linalg.arrays import Array, Mask, Vector, capped_exp


@dataclass(frozen=True)
class Gamma(Scalar):
    log_link = True
    ratio = "ratio"
    dispersion_name = "shape"
    requirement = "gamma needs amounts above zero. Where zeros are real, model them apart."

    def invalid(self, y: Vector) -> Mask:
        return y <= 0

    def loss(self, y: Array, score: Array) -> Array:
        gap = np.minimum(np.log(y) - score, 300.0)
        return (np.expm1(gap) - gap) / self.dispersion

    def log_peak(self, y: Array) -> Array:
        shape = 1 / self.dispersion
        # Stirling's series, where the direct form would cancel.
        series = np.log(shape / math.tau) / 2 - self.dispersion / 12
        direct = shape * (np.log(shape) - 1) - gammaln(shape)
        return np.where(shape > 1e4, series, direct) - np.log(y)

    def derivatives(self, y: Array, score: Array) -> tuple[Array, Array]:
        second = capped_exp(np.log(y) - score) / self.dispersion
        return 1 / self.dispersion - second, second

    def third(self, y: Array, score: Array) -> Array:
        return -self.derivatives(y, score)[1]

    def information(self, score: Array) -> Array:
        return np.ones_like(score) / self.dispersion

    def cdf(self, y: Array, score: Array) -> Array:
        return gammainc(1 / self.dispersion, y * capped_exp(-score) / self.dispersion)

    def survival(self, y: Array, score: Array) -> Array:
        return gammaincc(1 / self.dispersion, y * capped_exp(-score) / self.dispersion)

    def shortfall(self, amount: Array, score: Array) -> Array:
        weighted = gammainc(1 / self.dispersion + 1, amount * capped_exp(-score) / self.dispersion)
        return amount * self.cdf(amount, score) - capped_exp(score) * weighted

    def variance(self, mean: Array, mean_square: Array) -> Array:
        return self.dispersion * mean_square
