"""This module simulates rows' means and responses at posterior draws that all rows share."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, capped_exp
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.links import Log
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.families.response import CLASS
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import are_bounds


@dataclass(frozen=True)
class Simulation:
    """Some posterior draws of the coefficients' offsets, each with its variance components."""

    predictor: Predictor
    offsets: Matrix  # of the coefficients, by column
    components: VarianceComponents
    seed: int = field(default=0, kw_only=True)  # of the subjects' noise at repeated visits

    @staticmethod
    def of(predictor: Predictor, n: int, rng: np.random.Generator) -> Simulation:
        """Make n draws."""
        draws = predictor.draws(n, rng)
        seed = int(rng.integers(2**63)) if predictor.visits else 0
        return Simulation(predictor, *draws, seed=seed)

    def eta(self, rows: Block) -> Array:
        """Return the linear predictors: shape (predictors, rows, draws)."""
        return self.predictor.eta_at(rows, self.offsets)

    def family(self, rows: Block) -> Family:
        """Return the family with its dispersion by row and draw."""
        precision = np.reshape(self.predictor.precision(rows), (-1, 1))
        return self.predictor.family.at(self.components.dispersions / precision)

    def numbers(
        self, rows: Block, rng: np.random.Generator, shift: float | None = None
    ) -> tuple[Matrix, Matrix]:
        """Return the mean and a simulated response, by row and draw.

        With `shift`, the model is of log(y + shift) and both results are of y.
        """
        eta = self.eta(rows)
        # A family of one predictor has `simulated` too, without that axis of η.
        family = cast(CompoundFamily, self.family(rows))
        variance: Array | float
        if self.predictor.n_predictors > 1:
            mean, variance = family.moments(eta)
            drawn = family.simulated(eta, rng)
        else:
            mean = family.link.inverse(eta[0] + family.mean_shift())
            drawn = family.simulated(eta[0], rng)
            variance = 0.0 if shift is None else family.link_variance(eta[0])
        if (effects := self.predictor.row_effects) is not None:
            precision = np.reshape(self.predictor.precision(rows), (-1, 1))
            drawn = effects.simulated(family, eta, precision, rng)
        if (shape := self.predictor.noise_shape) is not None:
            drawn = mean + np.sqrt(family.link_variance(eta[0])) * shape.drawn(mean.shape, rng)
        if (visits := self.predictor.visits) is not None and rows.visits is not None:
            noise = visits.drawn(rows.visits, mean.shape[1], self.seed, rng)
            drawn = mean + np.sqrt(family.link_variance(eta[0])) * noise
        if shift is None:
            return mean, drawn
        return Log(shift).mean(mean, variance), Log(shift).inverse(drawn)

    @property
    def coefficients(self) -> Matrix:
        """The dense coefficients, one draw to a row."""
        size = self.predictor.centred.size
        return self.predictor.mean[:size] + self.offsets[:size].T

    def chances(self, rows: Block) -> Array:
        """Return the classes' probabilities: shape (classes, rows, draws)."""
        family = cast("Ordinal | Softmax", self.predictor.family)
        eta = self.eta(rows)
        means = family.link.inverse(eta) if len(eta) == 1 else family.means(eta)
        return np.concatenate([1 - means, means]) if len(means) == 1 else means

    def responses(
        self, fit: Fit, rows: Block, rng: np.random.Generator, trials: Vector | None = None
    ) -> tuple[Matrix, Matrix]:
        """Return a typical value and a simulated response, by row and draw, in any family.

        Those are the last class's chance and a class's number or a count of successes; a median
        and a time, NaN past the last one that was watched; or a mean and a number.
        """
        regression = linear(fit)
        if (baseline := regression.outcome.baseline) is not None:
            scale = capped_exp(-self.eta(rows)[0])
            hazards = math.log(2) * scale, rng.standard_exponential(scale.shape) * scale
            median, time = (
                baseline.times_at(regression, rows, reached, self.coefficients)
                for reached in hazards
            )
            return median, time
        if self.predictor.family.response is not CLASS:
            return self.numbers(rows, rng)
        chances = self.chances(rows)
        if trials is not None:
            counts = np.rint(trials).astype(np.int64)[:, None]
            return chances[-1], rng.binomial(counts, chances[-1]).astype(float)
        passed = chances[:-1].cumsum(axis=0) < rng.random(chances.shape[1:])
        return chances[-1], passed.sum(axis=0, dtype=float)

    def log_likelihood(self, fit: Fit, rows: Block) -> Matrix:
        """Return each row's log likelihood by draw. Cox's lacks the baseline at an event."""
        eta, y = self.eta(rows), rows.y
        regression = linear(fit)
        if regression.periods is not None and are_bounds(y):
            y = regression.periods.within_periods(y)[0]
        if (baseline := regression.outcome.baseline) is not None:
            return baseline.log_likelihood(regression, rows, eta[0], self.coefficients)
        if isinstance(family := self.predictor.family, Ordinal):
            return np.log(np.maximum(self.chances(rows)[y, np.arange(len(y))], 1e-300))
        dispersions = self.components.dispersions[:, None] / self.predictor.precision(rows)
        logs = family.at(dispersions).for_responses(y).log_likelihood(y, eta.swapaxes(1, 2))
        if isinstance(family, Gaussian):  # whose loss leaves out the normalising constant
            logs = logs - np.log(math.tau * dispersions) / 2
        return logs.T
