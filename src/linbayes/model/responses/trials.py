"""A response that counts the successes among each row's trials."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np
import polars as pl
from scipy.special import bdtr, betaln, xlogy

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk
from linbayes.core.fits.fit import of_classes
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError, quoted
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.responses.trials import number_of, total
from linbayes.model.responses.classes import Classes
from linbayes.model.responses.kind import ScoreResiduals
from linbayes.model.state import State

if TYPE_CHECKING:
    from linbayes.core.inference.simulation import Simulation
    from linbayes.model.predicting.request import Request


class Trials(Classes):
    """Successes, written as `cbind(successes, failures)`.

    Predictions and scores are of one trial, so they are those of two classes. Simulations and
    residuals are of a row's binomial count.
    """

    is_ordered = True

    @staticmethod
    def describes(state: State) -> bool:
        return state.design.has_trials

    def encode(self, rows: Chunk, weights: str | None = None) -> Block:
        """Return the block without its response, as a row of several trials has no one class."""
        return self.design.encode(rows, weights)

    def values(self, rows: Chunk) -> Vector:
        """Return each row's share of successes."""
        return self.design.observed_share(rows)

    def successes(self, rows: Chunk) -> Vector:
        return self.values(rows) * self.trials(rows)

    def observed(self, rows: Chunk) -> Vector:
        return np.rint(self.successes(rows))

    def categories(self, rows: Chunk) -> None:
        return None

    def trials(self, rows: Chunk) -> Vector:
        return evaluate.numbers(number_of(self.design.formula.responses[0]), rows, {})

    @property
    def trial_columns(self) -> list[str]:
        return number_of(self.design.formula.responses[0]).columns()

    def simulated(
        self, simulation: Simulation, rows: Chunk, block: Block, rng: np.random.Generator
    ) -> tuple[Matrix, Matrix]:
        return simulation.responses(self.state.fit, block, rng, self.trials(rows))

    def typed(self, simulated: Vector) -> pl.Series:
        return pl.Series(simulated, nan_to_null=True)

    def log_likelihood(
        self, simulation: Simulation, design: Design, rows: Chunk, weights: str | None
    ) -> Matrix:
        """Return the binomial log probability, whose coefficient is 1 / ((n + 1) B(s+1, f+1))."""
        of_failure, of_success = simulation.chances(design.encode(rows))
        n, successes = self.trials(rows)[:, None], self.successes(rows)[:, None]
        failures = n - successes
        log_ways = -np.log1p(n) - betaln(successes + 1, failures + 1)
        logs: Matrix = log_ways + xlogy(failures, of_failure) + xlogy(successes, of_success)
        return logs

    def cumulative_spans(
        self, request: Request, rows: Chunk, which: int, *, held_out: bool
    ) -> Matrix:
        """Return the binomial distribution's spans. No formula holds out a row of many trials."""
        chance = np.exp(of_classes(self.state.fit).log_proba(self.encode(rows))[:, 1])
        successes, n = np.rint(self.successes(rows)), np.rint(self.trials(rows)).astype(int)
        below = np.where(successes > 0, bdtr(np.maximum(successes - 1, 0), n, chance), 0.0)
        return np.array([below, bdtr(successes, n, chance)])

    def score_residuals(
        self, rows: Chunk, block: Block, weights: str | None, *, in_training: bool
    ) -> list[ScoreResiduals]:
        chance = self.fitted_probabilities(block, in_training=in_training)[:, 1]
        n = total(self.design.formula.responses[0], rows, self.design.extents, weights)
        counts = self.row_counts(rows, weights)
        return [self.pearson_residuals(1, self.values(rows), chance, counts, n)]

    def chance_of(self, label: str) -> str:
        return f"the chance of {quoted(label)}"

    @property
    def weights_phrase(self) -> str:
        return ""


class Proportions(Trials):
    """A share of successes, whose trials are the weights. A simulated response is a share too."""

    @staticmethod
    def describes(state: State) -> bool:
        return state.design.proportion

    def observed(self, rows: Chunk) -> Vector:
        return self.values(rows)

    def row_counts(self, rows: Chunk, weights: str | None) -> Vector:
        return np.ones(len(rows))

    def trials(self, rows: Chunk) -> Vector:
        return np.asarray(rows.columns[self.trial_columns[0]])

    @property
    def trial_columns(self) -> list[str]:
        return [cast(str, self.state.weights)]

    def require_weights(self, weights: str | None) -> None:
        if weights is None:
            raise InputError(f"These rows need the column of trials, {self.state.weights}.")

    def simulated(
        self, simulation: Simulation, rows: Chunk, block: Block, rng: np.random.Generator
    ) -> tuple[Matrix, Matrix]:
        chances, successes = super().simulated(simulation, rows, block, rng)
        return chances, successes / np.maximum(np.rint(self.trials(rows)), 1.0)[:, None]

    def chance_of(self, label: str) -> str:
        return "the chance of a success"
