"""The shape of a Gaussian model's noise, as its residuals show it: a mixture of a few normals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Vector, log_softmax
from linbayes.core.integration.mixture import Mixture
from linbayes.core.predictive.residuals import ResidualDistribution

_EDGES = np.array([0.0, 0.03, 0.25, 0.75, 0.97, 1.0])  # of the shares that the normals start from
_EM_STEPS = 300
# Each normal also holds so many made-up rows of this sd about its mean, so that none collapses.
_PRIOR_ROWS, _PRIOR_SD = 1.0, 0.5


@dataclass(frozen=True)
class NoiseShape:
    """A mixture of normals with a mean of 0 and a variance of 1."""

    weights: Vector
    means: Vector
    variances: Vector

    @staticmethod
    def of(residuals: ResidualDistribution, n: float, blur: float) -> NoiseShape:
        """Fit n residuals by EM. Those that don't deny the Gaussian keep it.

        The share `blur` of their variance is the Gaussian error of their means, and is taken out.
        """
        residuals = residuals.centred().scaled()
        if not residuals.denies_gaussian(n):
            return NoiseShape(np.ones(1), np.zeros(1), np.ones(1))
        x, shares = residuals.values[:, None], residuals.shares[:, None]
        # Each bin starts in the slices between the edges that it overlaps.
        counts = n * np.diff(np.clip(_EDGES - shares.cumsum(axis=0) + shares, 0, shares), axis=1)
        for _ in range(_EM_STEPS):
            totals = counts.sum(axis=0) + 1e-9
            means = (counts * x).sum(axis=0) / totals
            squares = (counts * (x - means) ** 2).sum(axis=0) + _PRIOR_ROWS * _PRIOR_SD**2
            variances = squares / (totals + _PRIOR_ROWS)
            logs = np.log(totals) - (np.log(variances) + (x - means) ** 2 / variances) / 2
            counts = n * shares * np.exp(log_softmax(logs))
        weights = totals / totals.sum()
        variances = np.maximum(variances - blur, variances / 10)
        means = means - weights @ means
        variance = weights @ (variances + means**2)
        return NoiseShape(weights, means / np.sqrt(variance), variances / variance)

    def added_to(self, errors: Mixture, noise: Array) -> Mixture:
        """Return the errors of a mean plus noise of this shape, given its variance by component."""
        if len(self.weights) == 1:
            return errors.plus_noise(noise)
        noise = np.broadcast_to(noise, errors.squares.shape)
        errors, noise = errors.pooled(noise, noise)
        noise = np.repeat(noise, len(self.weights), axis=1)
        both, count = errors.repeated(self.weights), len(errors.weights)
        offsets = both.offsets + np.sqrt(noise) * np.tile(self.means, count)
        squares = both.squares + noise * np.tile(self.variances, count)
        return Mixture(both.weights, offsets, squares, both.dof)

    def drawn(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        chosen = np.searchsorted(self.weights.cumsum()[:-1], rng.random(shape))
        return self.means[chosen] + np.sqrt(self.variances[chosen]) * rng.standard_normal(shape)
