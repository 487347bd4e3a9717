"""Rows' means and responses, simulated at draws of all that the rows share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from linbayes.core.families.links import Log
from linbayes.core.linalg.arrays import Array, Matrix
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.posterior.stacked import StackedPredictor
from linbayes.core.summaries.blocks import Block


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
        return self.predictor.eta(rows)[:, :, None] + self.predictor.times(rows, self.offsets)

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
