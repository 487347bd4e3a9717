"""Rows' means and responses, simulated at draws of all that the rows share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.links import Log
from linbayes.core.families.ordinal import Ordinal
from linbayes.core.fits.fit import Fit
from linbayes.core.fits.hazards import CoxFit, PiecewiseFit
from linbayes.core.linalg.arrays import Array, Matrix, capped_exp
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.stacked import StackedPredictor
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact


@dataclass(frozen=True)
class Simulation:
    predictor: Predictor
    offsets: Matrix  # of the coefficients, by column
    components: VarianceComponents

    @staticmethod
    def of(predictor: Predictor, n: int, rng: np.random.Generator) -> Simulation:
        return Simulation(predictor, *predictor.draws(n, rng))

    def eta(self, rows: Block) -> Array:
        """Of shape (predictors, rows, draws)."""
        return self.predictor.eta_at(rows, self.offsets)

    def family(self, rows: Block) -> Any:
        precision = np.reshape(self.predictor.precision(rows), (-1, 1))
        return self.predictor.family.at(self.components.dispersions / precision)

    def numbers(
        self, rows: Block, rng: np.random.Generator, shift: float | None = None
    ) -> tuple[Matrix, Matrix]:
        """By row and draw: the mean and a response. With `shift`, of y, given log(y + shift)."""
        eta, family = self.eta(rows), self.family(rows)
        if isinstance(self.predictor, StackedPredictor):
            (mean, variance), drawn = family.moments(eta), family.simulated(eta, rng)
        else:
            mean, drawn = (
                family.link.inverse(eta[0] + family.mean_shift()),
                family.simulated(eta[0], rng),
            )
            variance = 0.0 if shift is None else family.link_variance(eta[0])
        if shift is None:
            return mean, drawn
        return Log(shift).mean(mean, variance), Log(shift).inverse(drawn)

    def log_likelihood(self, fit: Fit, rows: Block) -> Matrix:
        """Of each row's response, by draw. A hazard's lacks the baseline at an event."""
        eta, y = self.eta(rows), rows.y
        if isinstance(fit, CoxFit | PiecewiseFit):
            drawn = (self.predictor.mean[:, None] + self.offsets)[: self.predictor.centred.size]
            baselines = np.column_stack([fit.baseline_over(rows, own) for own in drawn.T])
            return is_exact(y)[:, None] * eta[0] - baselines * capped_exp(eta[0])
        if isinstance(family := self.predictor.family, Ordinal):
            chances = family.means(eta)
            chances = np.concatenate([1 - chances, chances]) if len(chances) == 1 else chances
            return np.log(np.maximum(chances[y, np.arange(len(y))], 1e-300))
        dispersions = self.components.dispersions[:, None] / self.predictor.precision(rows)
        found = family.at(dispersions).for_responses(y).log_likelihood(y, eta.swapaxes(1, 2))
        return (
            found - np.log(math.tau * dispersions) / 2 if isinstance(family, Gaussian) else found
        ).T
