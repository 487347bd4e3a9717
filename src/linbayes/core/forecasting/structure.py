"""The structural model of one series: its parts, their prior, and its matrices at some nodes.

    η = trend + passing swings + seasons + regressors

The trend and the seasons are the formulas' terms, with the same proportions among their sds. This
module adds how large each is beside the others. A count is negative binomial about exp(η). Whether
an intermittent series has any amount is Bernoulli, with the log odds η. Any other response is η
plus Gaussian noise, and all the sds then share one scale s, whose prior is 1 / s.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Mask, Matrix, Numbers, Vector
from linbayes.core.priors.hyperparameters import Positive, Transformed
from linbayes.core.priors.proportions import RelativeSd
from linbayes.core.priors.season import Season
from linbayes.core.priors.state_space import StateSpace, matrices
from linbayes.core.priors.trend import Trend
from linbayes.core.summaries.timeline import Timeline

Response = Literal["amounts", "counts", "occurrences", "sizes"]
"""The last two are the parts of an intermittent series: whether it has any amount, and how much."""

_ONE_SERIES = Timeline(np.zeros(1, np.intp), np.zeros(1), 1.0)
_MONTHS = 12  # in a year. At that step or a longer one, swings gained nothing on real series.
# On the log scale, the limit of a trend's sds. Without it, one count after many zeros would pass
# for the start of an explosion.
_LARGEST_MOVE = 0.3
_FARTHEST = 5.0  # prior sds, which keeps every covariance well enough conditioned to factor


@dataclass(frozen=True)
class Swings(StateSpace):
    """Departures that pass, as weather does. This is an AR(1) process of positive correlation."""

    steps_a_year: float

    name = "swings"

    @property
    def states(self) -> Mapping[str, float]:
        return {"swing": 1.0}

    @property
    def reversal(self) -> Matrix:
        return np.eye(1)

    def hyperparameters(self, timeline: Timeline) -> Sequence[Transformed]:
        return RelativeSd("step", 0.6), Positive("memory", 0.7 * self.steps_a_year**0.25, 1.2)

    def transition(self, values: Sequence[Matrix], gaps: Vector) -> tuple[Array, Array]:
        step, memory = values
        variance = step**2 * np.expm1(-2 * gaps / memory) / np.expm1(-2 / memory)
        return matrices([[np.exp(-gaps / memory)]]), matrices([[variance]])

    def start(self, values: Sequence[Matrix]) -> Array:
        step, memory = values
        return matrices([[step**2 / -np.expm1(-2 / memory)]])


class Part(NamedTuple):
    """One process of a structure, and its places among the hyperparameters and the states."""

    process: StateSpace
    hyperparameters: slice
    states: slice


@dataclass(frozen=True)
class SeriesStructure:
    """Which parts a series has. Its first hyperparameter is the noise's sd, or a count's 1 / √θ."""

    steps_a_year: float
    seasons: tuple[Season, ...]
    response: Response = "amounts"

    @property
    def counts(self) -> bool:
        """Whether the response is not Gaussian on any scale."""
        return self.response in ("counts", "occurrences")

    @property
    def intermittent(self) -> bool:
        return self.response == "occurrences"

    @property
    def has_swings(self) -> bool:
        return self.steps_a_year > _MONTHS

    @cached_property
    def parts(self) -> list[Part]:
        """The trend, any swings, and then the seasons."""
        swings = [Swings(self.steps_a_year)] if self.has_swings else []
        parts, column, state = [], 1, 0
        for process in (Trend(self.steps_a_year), *swings, *self.seasons):
            stop, end = (
                column + len(process.hyperparameters(_ONE_SERIES)),
                state + len(process.states),
            )
            parts.append(Part(process, slice(column, stop), slice(state, end)))
            column, state = stop, end
        return parts

    @property
    def season_parts(self) -> list[Part]:
        return self.parts[len(self.parts) - len(self.seasons) :]

    @cached_property
    def loading(self) -> Vector:
        """Each state's coefficient in η. The first state is the level."""
        return np.concatenate([list(part.process.states.values()) for part in self.parts])

    @cached_property
    def _prior(self) -> tuple[Vector, Vector, Mask]:
        """Each hyperparameter's median, the sd of its log, and whether it is an sd."""
        if self.counts:  # on the log scale, where a level wanders by about a fifth in a year
            noise, of_trend, of_others = 0.5, 0.25 / self.steps_a_year**0.5, 0.12
        else:  # the shorter the step, the less of a row is the trend's
            noise, of_trend, of_others = 0.9, self.steps_a_year**-0.2, 1.0
        if self.response == "sizes":  # which are nearly all noise
            of_trend, of_others = of_trend / 5, of_others / 5
        medians, log_sds, is_sd = [noise], [1.0], [True]
        for part in self.parts:
            size = of_trend if isinstance(part.process, Trend) else of_others
            for parameter in part.process.hyperparameters(_ONE_SERIES):
                assert isinstance(parameter, RelativeSd | Positive)
                medians.append(parameter.median * (size if parameter.is_sd else 1.0))
                log_sds.append(parameter.log_sd)
                is_sd.append(parameter.is_sd)
        return np.array(medians), np.array(log_sds), np.array(is_sd)

    @property
    def n_hyperparameters(self) -> int:
        return self.parts[-1].hyperparameters.stop

    def values(self, points: Matrix, present: Mask) -> Matrix:
        """Return the hyperparameters at points that are standard normal under the prior.

        `present` says which seasons each point has, and the sds of the others are 0. With a shared
        scale, the noise and the steps are put in the unit of their joint sd.
        """
        medians, log_sds, is_sd = self._prior
        values = medians * np.exp(log_sds * np.clip(points, -_FARTHEST, _FARTHEST))
        for number, part in enumerate(self.season_parts):
            self.scale_sds(values, part, present[..., number, None].astype(np.float64))
        if self.counts:
            of_trend = is_sd & (np.arange(len(is_sd)) < self.parts[0].hyperparameters.stop)
            of_trend[0] = False
            values[:, of_trend] /= np.hypot(1.0, values[:, of_trend] / _LARGEST_MOVE)
        else:
            steps = [part.hyperparameters.start for part in self.parts[: 1 + self.has_swings]]
            values[:, is_sd] /= np.linalg.norm(values[:, [0, *steps]], axis=1, keepdims=True)
        return values

    def scale_sds(self, values: Matrix, part: Part, factors: Numbers) -> None:
        """Multiply the sds of one part, in place."""
        is_sd = self._prior[2][part.hyperparameters]
        values[:, part.hyperparameters] *= np.where(is_sd, factors, 1.0)

    def presence(self, values: Matrix) -> Mask:
        """Mark the seasons that each node has: (nodes, seasons)."""
        return values[:, [part.hyperparameters.start for part in self.season_parts]] > 0


class Window(NamedTuple):
    """Some later responses and the state at the last of them, given the state x now.

    Stacked, they have the mean `action @ x` and the covariance `noise`.
    """

    action: Array  # (nodes, rows + states, states)
    noise: Array  # (nodes, rows + states, rows + states)


@dataclass(frozen=True)
class System:
    """A structure at some nodes. `values` is (nodes, hyperparameters)."""

    structure: SeriesStructure
    values: Matrix

    def __len__(self) -> int:
        return len(self.values)

    @property
    def n_states(self) -> int:
        return len(self.structure.loading)

    @property
    def noise_variances(self) -> Vector:
        """The Gaussian noise's variance at each node. A count's η has none."""
        return np.zeros(len(self)) if self.structure.counts else self.values[:, 0] ** 2

    def _of(self, part: Part) -> list[Matrix]:
        return list(self.values[:, part.hyperparameters].T[:, :, None])

    def start(self) -> Array:
        """Return the state's covariance at the first time, about a level that the caller sets."""
        covariance = np.zeros((len(self), self.n_states, self.n_states))
        for part in self.structure.parts:
            covariance[:, part.states, part.states] = part.process.start(self._of(part))[:, 0]
        return covariance

    def moves(self, gaps: Vector) -> Iterator[tuple[slice, Array, Array]]:
        """Yield each part's states, and its T and V over the gaps: (nodes or 1, gaps, ·, ·)."""
        for part in self.structure.parts:
            steps, noise = part.process.transition(self._of(part), gaps)
            yield part.states, steps.reshape(-1, *steps.shape[-3:]), noise

    def window(self, offsets: Vector) -> Window:
        """Return the window of the responses at these rising numbers of steps from now.

        The noise that has entered by the offset a covaries with the response at b ≥ a as
        zᵀ T(b - a) V(a) z, for the loading z.
        """
        n, rows = len(offsets), np.arange(len(offsets))
        lags = np.abs(offsets[:, None] - offsets)
        gaps, places = np.unique(np.vstack([offsets, lags]), return_inverse=True)
        from_now, between = places.ravel()[:n], places.ravel()[n:].reshape(n, n)
        size = n + self.n_states
        action, noise = (
            np.zeros((len(self), size, self.n_states)),
            np.zeros((len(self), size, size)),
        )
        by_lag = np.zeros((len(self), len(gaps), n))
        for states, steps, variances in self.moves(gaps):
            loading, below = (
                self.structure.loading[states],
                slice(n + states.start, n + states.stop),
            )
            reach, entered = loading @ steps, (variances @ loading)[:, from_now]
            by_lag += reach @ entered.swapaxes(1, 2)
            action[:, :n, states], action[:, below, states] = (
                reach[:, from_now],
                steps[:, from_now[-1]],
            )
            noise[:, :n, below] = (steps[:, between[-1]] @ entered[..., None])[..., 0]
            noise[:, below, below] = variances[:, from_now[-1]]
        noise[:, n:, :n] = noise[:, :n, n:].swapaxes(1, 2)
        noise[:, :n, :n] = by_lag[:, between, np.minimum.outer(rows, rows)]
        noise[:, rows, rows] += self.noise_variances[:, None]
        return Window(action, noise)
