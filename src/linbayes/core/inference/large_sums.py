"""The sum of many new responses, drawn without drawing each of them every time.

Given the coefficients, such a sum is its mean plus noise that is nearly Gaussian. And where the
coefficients are well known, that mean is nearly a function of one combination of them. A short
simulation of every row measures both, and shows whether they hold.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, or_one
from linbayes.core.inference.simulation import Simulation
from linbayes.core.summaries.blocks import Block

RowNumbers = Callable[[Simulation, Block, np.random.Generator], tuple[Matrix, Matrix]]
"""A function that gives the rows' means and simulated responses, by row and draw."""

_TRIAL_WORK = 3e6  # rows × draws of the short simulation
_TRIAL_DRAWS = 24, 256  # its fewest and its most
_STEP = 1e-4  # of forward differences in a linear predictor
# Within the limits below, a 95% interval's ends are right to about 0.02 sd.
_MOST_KURTOSIS = 0.1  # of the noise, in excess of a Gaussian's
_MOST_SKEW = 0.4  # of the noise, which a gamma distribution is matched to
_MOST_CURVATURE = 0.05  # of the mean in its combination, as a share of its sd
_MOST_UNEXPLAINED = 0.15  # the share of the mean's sd that its regression may leave


def trial_draws(n_rows: int) -> int:
    return int(np.clip(_TRIAL_WORK / n_rows, *_TRIAL_DRAWS))


def gradients_of_sums(
    trial: Simulation, numbers: RowNumbers, rows: Block, edges: Indices
) -> Matrix:
    """Return the gradient of each sum's mean in the flat vector, at the posterior mean."""
    predictor = trial.predictor
    intercepts = [place.start for place in predictor.stacking.places]
    offsets = np.zeros((len(predictor.mean), len(intercepts) + 1))
    offsets[intercepts, np.arange(len(intercepts)) + 1] = _STEP
    components = trial.components.take(np.zeros(offsets.shape[1], np.intp))
    nudged, rng = Simulation(predictor, offsets, components), np.random.default_rng(0)
    means = np.vstack([numbers(nudged, piece, rng)[0] for piece in rows.pieces()])
    slopes = (means[:, 1:] - means[:, :1]).T[None] / _STEP
    spans = (slice(*ends) for ends in pairwise(edges))
    return np.vstack([predictor.gradient_of(rows.piece(s), slopes[:, :, s]) for s in spans])


@dataclass(frozen=True)
class LargeSums:
    """Regressions, for each sum, of its mean and its noise's variance on the posterior's draws."""

    gradients: Matrix  # (sums, coefficients), scaled to give combinations of variance 1
    dispersion: float  # the typical one
    of_mean: Matrix  # (sums, 4), on `_regressors`
    of_variance: Matrix  # (sums, 3), on all but the last of those
    unexplained: Vector  # the sd that the regression of the mean leaves
    skew: Vector  # of the noise
    holds: Mask  # the sums for which all this is right

    @staticmethod
    def of(trial: Simulation, gradients: Matrix, sums: Array, n_draws: int) -> LargeSums:
        """Learn from a trial's sums of the rows' means, and of their noise to the powers 1 to 3.

        `sums` is (4, sums, draws). The result is no less precise than `n_draws` plain draws.
        """
        means, noise, squares, cubes = sums
        n_trials = means.shape[1]
        gradients = gradients / or_one((gradients @ trial.offsets).std(axis=1, keepdims=True))
        dispersion = float(trial.components.dispersions.mean())
        x = _regressors(gradients, dispersion, trial)
        of_mean, of_variance = _regressed(x, means), _regressed(x[..., :3], squares)
        residuals = means - np.einsum("sdk,sk->sd", x, of_mean)
        unexplained = np.sqrt((residuals**2).sum(axis=1) / (n_trials - x.shape[2]))
        variance = or_one(squares.mean(axis=1))
        skew = cubes.mean(axis=1) / variance**1.5
        # This is a little above the noise's excess kurtosis, and sets the variance's precision.
        kurtosis = squares.var(axis=1) / variance**2
        holds = (kurtosis > 0) & (kurtosis <= min(_MOST_KURTOSIS, 2 * n_trials / n_draws))
        holds &= np.abs(skew) <= _MOST_SKEW
        holds &= np.abs(noise.mean(axis=1)) <= 5 * np.sqrt(variance / n_trials)
        holds &= np.abs(of_mean[:, 3]) <= _MOST_CURVATURE * means.std(axis=1)
        holds &= unexplained <= _MOST_UNEXPLAINED * means.std(axis=1)
        return LargeSums(gradients, dispersion, of_mean, of_variance, unexplained, skew, holds)

    def drawn(self, simulation: Simulation, rng: np.random.Generator) -> Array:
        """Return the means and the responses of the sums that it holds for: (2, sums, draws)."""
        chosen = self.holds
        x = _regressors(self.gradients[chosen], self.dispersion, simulation)
        means = np.einsum("sdk,sk->sd", x, self.of_mean[chosen])
        means += self.unexplained[chosen, None] * rng.standard_normal(means.shape)
        variances = np.einsum("sdk,sk->sd", x[..., :3], self.of_variance[chosen])
        skew = self.skew[chosen, None]
        shapes = 4 / np.maximum(skew**2, 1e-6)
        noise = (rng.gamma(shapes, size=means.shape) - shapes) / np.copysign(np.sqrt(shapes), skew)
        return np.array([means, means + np.sqrt(np.maximum(variances, 0.0)) * noise])


def _regressors(gradients: Matrix, dispersion: float, simulation: Simulation) -> Array:
    """Return 1, the dispersion's change, and the combination and its square: (sums, draws, 4)."""
    combinations = gradients @ simulation.offsets
    changes = simulation.components.dispersions / (dispersion or 1.0) - bool(dispersion)
    columns = np.broadcast_arrays(1.0, changes, combinations, combinations**2 - 1)
    return np.stack(columns, axis=2)


def _regressed(x: Array, y: Matrix) -> Matrix:
    """Return each sum's coefficients of least squares. A column that never varies gets 0."""
    return np.asarray((np.linalg.pinv(x, rcond=1e-9) @ y[:, :, None])[:, :, 0])
