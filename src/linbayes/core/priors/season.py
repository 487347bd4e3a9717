"""The term season(t, period | g): a cycle that sums to 0, and may slowly change.

It is a sum of harmonics. Each is a pair of states that turns by 2πk / period in a step, and takes a
Gaussian step as it does, which is the trigonometric season of structural time series. Two times
a and b after the start so have the covariance

    (size² + change² min(a, b)) Σ share[k] cos(2πk (a - b) / period).

The shares sum to 1, and fall as k to the power -2 smoothness. With all the harmonics of a whole
period and no smoothness, that is a random walk for each place in the cycle, less their mean.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.priors.hyperparameters import Positive, Transformed
from linbayes.core.priors.proportions import Proportional, RelativeSd
from linbayes.core.summaries.timeline import Timeline
from linbayes.errors import InputError

_USUAL_HARMONICS = 12  # which are all that the hours of a day have
_ROUNDING = 1e-9  # of a period that was divided by a step


@dataclass(frozen=True)
class Season(Proportional):
    """The season, whose cosine states are added to the linear predictor."""

    period: float  # in steps
    harmonics: int = 0  # or 0 for all that the period has, up to 12
    steps_a_year: float = 0.0  # or 0 where the times are not dates

    name = "season"
    mimics_noise = False
    sentences = (
        "A season's size is its sd at the start, and its change is the sd of what one step adds. "
        "Its smoothness is the power by which its harmonics fall.",
    )

    def __post_init__(self) -> None:
        if not 2 - _ROUNDING <= self.period < math.inf:
            raise InputError(
                f"a season must last at least 2 steps, and this one lasts {self.period:.3g}. "
                "Give a longer period, or rows that are closer in time."
            )
        if self.harmonics not in range(self._most_harmonics + 1):
            raise InputError(
                f"a season of {self.period:.4g} steps takes a whole number of harmonics from 1 to "
                f"{self._most_harmonics}."
            )

    @property
    def _most_harmonics(self) -> int:
        return math.floor(self.period / 2 + _ROUNDING)

    @property
    def orders(self) -> Vector:
        """How many times each harmonic turns in one period."""
        return np.arange(1.0, (self.harmonics or min(self._most_harmonics, _USUAL_HARMONICS)) + 1)

    @property
    def states(self) -> Mapping[str, float]:
        waves = (("cosine", 1.0), ("sine", 0.0))
        return {f"{wave} {k:.0f}": loading for k in self.orders for wave, loading in waves}

    @property
    def reversal(self) -> Matrix:
        return np.diag(np.tile([1.0, -1.0], len(self.orders)))

    def hyperparameters(self, timeline: Timeline) -> Sequence[Transformed]:
        """Return them. A cycle changes by about a tenth in one period or, if longer, a year."""
        return (
            RelativeSd("size", 2.0, 1.3),
            RelativeSd("change", 0.22 / math.sqrt(max(self.period, self.steps_a_year)), 1.2),
            Positive("smoothness", 0.6, 0.6),
        )

    def shares(self, smoothness: Matrix) -> Array:
        """Return each harmonic's share of the variance: (nodes, 1, harmonics).

        One that alternates at every step is seen in one phase only, and so has half a share.
        """
        alternates = np.abs(2 * self.orders - self.period) < _ROUNDING * self.period
        weights = self.orders ** (-2 * smoothness[..., None]) * np.where(alternates, 0.5, 1.0)
        return weights / weights.sum(axis=-1, keepdims=True)

    def _covariance(self, variance: Matrix, smoothness: Matrix) -> Array:
        by_state = np.repeat(variance[..., None] * self.shares(smoothness), 2, axis=-1)
        return by_state[..., None] * np.eye(by_state.shape[-1])

    def angles(self, gaps: Vector) -> Matrix:
        """Return how far each harmonic turns over each gap: (gaps, harmonics)."""
        return math.tau * (np.outer(gaps, self.orders) / self.period % 1)

    def turns(self, gaps: Vector) -> Array:
        """Return the rotation of the states over each gap."""
        angles, cosines = self.angles(gaps), 2 * np.arange(len(self.orders))
        sines = cosines + 1
        turns = np.zeros((len(gaps), 2 * len(cosines), 2 * len(cosines)))
        turns[:, cosines, cosines] = turns[:, sines, sines] = np.cos(angles)
        turns[:, cosines, sines], turns[:, sines, cosines] = np.sin(angles), -np.sin(angles)
        return turns

    def transition(self, values: Sequence[Matrix], gaps: Vector) -> tuple[Array, Array]:
        _, change, smoothness = values
        return self.turns(gaps), self._covariance(change**2 * gaps, smoothness)

    def start(self, values: Sequence[Matrix]) -> Array:
        size, _, smoothness = values
        return self._covariance(size**2, smoothness)
