"""The term ar1(t | g): an AR(1) process at any times, or its limit, a random walk.

Over a gap the process keeps the share exp(-rate × gap) of its value, as an Ornstein-Uhlenbeck
process does. In units of its typical sd,

    x[i] = autocorrelation[i] x[i - 1] + innovation_sd[i] u[i].

A negative rate stands for a negative correlation, which decays as the rate's size says and changes
sign at every step. Such a process is cos(πt) a(t) + sin(πt) b(t), where a and b are independent
processes of positive correlation, and at whole steps only a is seen. A random walk has a rate of
all but 0, and an sd of its own at its start.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.common.notices import Notice
from linbayes.core.linalg.chains import backwards, forwards, identity, lagged, led
from linbayes.core.priors.groups import GroupColumns, GroupPrior, Parameters, Reported
from linbayes.core.priors.hyperparameters import Sd
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.priors.scale import Hyperparameter
from linbayes.core.priors.series import (
    MOST_RESOLUTIONS,
    Bridges,
    Chain,
    Estimate,
    Process,
    SeriesRoot,
    reported_in_series,
    typical_sds,
)
from linbayes.core.summaries.layout import INTERCEPT, Grouping
from linbayes.core.summaries.timeline import NewPoints

_WALKS = 100.0  # in θ, the centre of the random walks: so far out that no other ρ is near
_WALK_RATE = 1e-20  # which is 0 to rounding, over any gap
# A decay is minus the log of the correlation over a whole series. Where a likelihood is greatest
# at a limit of ρ, these two stand for it.
_LEAST_LOG_ODDS, _LEAST_DECAY = -7.0, 1e-3
_SLOW_DECAY = 10.0  # stationary fits to random walks have about 1 to 5
_DECISIVE_DECAY = 200.0  # over all the series; a walk loses a quarter of it in log likelihood
_NEAR_ONE, _OVER_SPAN = 0.99, 0.7  # a walk's correlation: over one step, and over a whole series


def _moves(rates: Vector, gaps: Vector) -> tuple[Matrix, Matrix]:
    """Return |ρ|^gap and the innovation sd √(1 - ρ^(2 gap)), in the shape (nodes, gaps)."""
    decays = np.outer(np.abs(rates), gaps)
    return np.exp(-decays), np.sqrt(-np.expm1(-2 * decays))


def _alternation(rates: Vector, steps: Vector) -> Matrix:
    """Return -1 where the rate is negative and the nearest whole step is odd, and otherwise 1."""
    is_odd = np.rint(np.nan_to_num(steps, posinf=0.0)) % 2 == 1
    return np.where(np.outer(rates < 0, is_odd), -1.0, 1.0)


class Dynamics(NamedTuple):
    """The `Parameters` of this process. Both sds are 1 if it is stationary."""

    rates: Vector
    first_sds: Vector  # at the first time of a series
    limiting_sds: Vector  # long after that

    @staticmethod
    def stationary(rates: Vector) -> Dynamics:
        return Dynamics(rates, np.ones(len(rates)), np.ones(len(rates)))

    def bridge(self, since: Vector, until: Vector, ages: Vector) -> tuple[Array, Matrix]:
        """Return the weights of the values before and after some times, and the sd that is left.

        This is the Ornstein-Uhlenbeck bridge, for a positive ρ. With correlations a and b to those
        two values, the weights are a(1 - b²) and b(1 - a²), and the share of the variance left is
        (1 - a²)(1 - b²), all over 1 - a²b². A time with neither has the sd of its age.
        """
        before, sd_before = _moves(self.rates, since)
        after, sd_after = _moves(self.rates, until)
        sd_across = _moves(self.rates, since + until)[1]
        weights = np.array([before * sd_after**2, after * sd_before**2]) / sd_across**2
        sds = sd_before * sd_after / sd_across * self.limiting_sds[:, None]
        is_alone = np.isinf(since) & np.isinf(until)
        of_start, of_rest = _moves(self.rates, ages[is_alone])
        sds[:, is_alone] = np.hypot(
            self.first_sds[:, None] * of_start, self.limiting_sds[:, None] * of_rest
        )
        return weights, sds


class Autoregression(Process):
    """The AR(1) process. It has one state, which is added to the linear predictor."""

    name = "ar1"
    is_scatter = True
    sentences = ("A series' correlation is that of two times one step apart.",)

    @property
    def states(self) -> Mapping[str, float]:
        return {INTERCEPT: 1.0}

    def prior(self, grouping: Grouping, columns: GroupColumns) -> AutoregressionPrior:
        return AutoregressionPrior(grouping, columns)

    def root(self, values: Array, parameters: Parameters, gaps: Vector) -> AutoregressionRoot:
        return AutoregressionRoot(values, len(gaps), self, Dynamics(*parameters), gaps)

    def reported(self, grouping: Grouping) -> list[Reported]:
        return [
            reported_in_series(grouping, "sd", is_sd=True),
            reported_in_series(grouping, "correlation", is_sd=False),
        ]

    def reported_values(
        self, grouping: Grouping, roots: Array, dynamics: Parameters
    ) -> list[Vector]:
        """Return the typical sd, and the correlation over one step."""
        sds, rates = typical_sds(roots), Dynamics(*dynamics).rates
        correlations = np.copysign(np.exp(-np.abs(rates)), rates)
        return [sds, np.where(sds > 0, correlations, np.nan)]

    def bridges(self, parameters: Parameters, new: NewPoints, chosen: Indices | slice) -> Bridges:
        """Bridge as if ρ were positive, and where it is negative turn that by cos(πt)."""
        dynamics = Dynamics(*parameters)
        since, until = new.since[chosen], new.until[chosen]
        weights, sds = dynamics.bridge(since, until, new.ages[chosen])
        if (is_negative := dynamics.rates < 0).any():
            wave = np.cos(np.pi * new.phases[chosen])
            weights[:, is_negative] *= wave
            weights[1] *= _alternation(dynamics.rates, since + until)
            sds[is_negative] = np.sqrt(1 - wave**2 + (wave * sds[is_negative]) ** 2)
        return Bridges(weights[:, :, None, None], sds[:, None, None])

    def chain(self, parameters: Parameters, new: NewPoints) -> Chain:
        """Bridge each new point from the one before it, if no seen point lies between them.

        Where ρ is negative, a point between whole steps is then given its own variance and the
        sign of the nearest step.
        """
        dynamics = Dynamics(*parameters)
        (steps, _), sds = dynamics.bridge(np.minimum(new.since, new.gaps), new.until, new.ages)
        steps = np.where(np.isfinite(new.gaps), steps, 0.0)
        if (dynamics.rates < 0).any():
            exact_sds = self.bridges(parameters, new, slice(None)).roots[:, 0, 0]
            factors = exact_sds / dynamics.bridge(new.since, new.until, new.ages)[1]
            factors *= _alternation(dynamics.rates, new.phases)
            steps[:, 1:] *= factors[:, 1:] / factors[:, :-1]
            sds *= factors
        return Chain(steps[:, None, None], sds[:, None, None], np.arange(len(new)))

    def notices(self, grouping: Grouping, estimates: Mapping[str, Estimate]) -> Iterator[Notice]:
        """Warn of a correlation that can't be told from 1."""
        correlation = estimates["correlation"]
        of_a_walk = max(_NEAR_ONE, _OVER_SPAN ** (1 / grouping.times.span))
        if correlation.value > 0.9 and correlation.upper > of_a_walk:
            yield Notice(
                "data",
                f"The correlation of {grouping.name} reaches 1, or can't be told from it: the "
                "series may wander like a random walk, with no level to return to. Forecasts allow "
                "for that. If it has a trend or a season instead, put that in the formula.",
            )


class _CorrelationOrWalk:
    """The hyperparameter ρ, which is uniform with probability 1/2 and otherwise a random walk's.

    Its coordinate is the log odds of ρ's place in its range: (-1, 1) where every gap is a whole
    number of steps, and otherwise (0, 1). Around `_WALKS`, ρ is 1. The coordinate is then free to
    hold how far apart the walks start: the log odds of the start's share, also uniform, in the
    variance at the end of the longest series.
    """

    name = "correlation"
    is_sd = False

    def log_density(self, theta: Vector) -> Vector:
        return np.logaddexp(_log_logistic(theta), _log_logistic(theta - _WALKS)) - math.log(2)


def _log_logistic(log_odds: Vector) -> Vector:
    """Return the log density of the log odds of a uniform variable."""
    return -np.logaddexp(0, log_odds) - np.logaddexp(0, -log_odds)


class AutoregressionPrior(GroupPrior):
    """The prior whose θ holds the innovation sd over one step, and then the correlation.

    In a classical search the first is the stationary sd instead, and there are no random walks.
    """

    hyperparameters: ClassVar[tuple[Hyperparameter, ...]] = (Sd("step sd"), _CorrelationOrWalk())

    def _log_odds_at(self, decay: float) -> float:
        """Return the θ at which the correlation over the longest series is about exp(-decay)."""
        times = self.grouping.times
        width_of_range = 2 if times.has_whole_steps else 1
        return math.log(width_of_range * times.span / decay)

    def _rates(self, log_odds: Vector) -> Vector:
        if not self.grouping.times.has_whole_steps:
            return np.logaddexp(0, -log_odds)
        sizes = np.clip(np.abs(log_odds), 1e-12, 100.0)  # ρ = tanh(log odds / 2)
        return np.copysign(np.log1p(2 / np.expm1(sizes)), log_odds)

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> AutoregressionRoot:
        """Return the root of a stationary process or of a walk, as each node's θ says."""
        is_walk, span = theta[:, 1] > _WALKS / 2, self.grouping.times.span
        rates = np.where(is_walk, _WALK_RATE, self._rates(theta[:, 1]))
        # These sds are ratios to that of a step. A walk's typical one is that halfway along.
        limiting = 1 / _moves(rates, np.ones(1))[1][:, 0]
        # No rows can tell a lone walk's start from the intercept, so it starts one step from that.
        is_lone = len(self.grouping.levels) == 1
        start = 1.0 if is_lone else np.sqrt(span * np.exp(theta[:, 1] - _WALKS))
        first = np.where(is_walk, start, limiting)
        typical = np.where(is_walk, np.sqrt(first**2 + span / 2), limiting)
        sds = self.units(unit)[0] * np.exp(theta[:, 0]) * typical
        return self._root(sds, Dynamics(rates, first / typical, limiting / typical))

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> AutoregressionRoot:
        """Return the root of a stationary process, with θ held within its limits."""
        most = self._log_odds_at(_LEAST_DECAY)
        least = -most if self.grouping.times.has_whole_steps else _LEAST_LOG_ODDS
        rates = self._rates(np.clip(theta[:, 1], least, most))
        of_sd = theta[:, 0]
        if self.columns.may_replace_noise:
            limit = np.arcsinh(MOST_RESOLUTIONS / _moves(rates, np.ones(1))[1][:, 0])
            of_sd = np.clip(of_sd, -limit, limit)
        return self._root(resolution * np.sinh(of_sd), Dynamics.stationary(rates))

    def _root(self, sds: Vector, dynamics: Dynamics) -> AutoregressionRoot:
        values = self.for_each_class(sds[:, None, None])
        return Autoregression().root(values, dynamics, self.grouping.times.gaps)

    def other_starts(self, theta: Vector) -> list[Vector]:
        """Return a walk that takes the same steps, and one that strays no farther than this."""
        smaller = theta[0] - math.log(self.grouping.times.span) / 2
        return [np.array([theta[0], _WALKS]), np.array([smaller, _WALKS])]

    def favours_other_mode(self, theta: Vector) -> bool:
        """Say whether the process forgets so slowly that it could be a random walk."""
        decay = max(_SLOW_DECAY, _DECISIVE_DECAY / len(self.grouping.levels))
        return bool(theta[1] > max(self._log_odds_at(decay), 0.0))

    def for_thinning(self, theta: Matrix) -> Matrix:
        """Put the log of the typical sd in the place of a step's, as it sets intervals' widths."""
        sds = typical_sds(self.root(theta, 1.0, np.ones(len(theta))).values)
        return np.column_stack([np.log(sds), theta[:, 1]])


class AutoregressionRoot(SeriesRoot):
    """Its root, which is `values` times one scalar recurrence that all terms share."""

    @property
    def rates(self) -> Vector:
        return self.dynamics[0]

    @property
    def parameters(self) -> Array:
        """The entries of `values`, and last atanh ρ, which is smooth where ρ changes sign.

        Gradients in these hold for a stationary process only.
        """
        fisher_z = np.copysign(np.log1p(2 / np.expm1(np.abs(self.rates))) / 2, self.rates)
        return np.column_stack([self.values.reshape(len(self.values), -1), fisher_z])

    @cached_property
    def _recurrence(self) -> tuple[Array, Array]:
        """Each level's autocorrelation and innovation sd, in the shape (nodes, 1, 1, levels)."""
        rates, first_sds, limiting_sds = self.dynamics
        correlations, sds = _moves(rates, self.gaps)
        sds *= limiting_sds[:, None]
        sds[:, np.isinf(self.gaps)] = first_sds[:, None]
        if (rates < 0).any():
            correlations *= _alternation(rates, self.gaps)
        return correlations[:, None, None], sds[:, None, None]

    @property
    def transition_matrices(self) -> Array:
        return self._recurrence[0] * identity(self.values.shape[1])

    @property
    def innovation_roots(self) -> Array:
        return self.values[..., None] * self._recurrence[1]

    @property
    def _derivatives(self) -> tuple[Array, Array]:
        """The derivatives of those two in atanh ρ, each divided by the innovation sd."""
        correlations, sds = self._recurrence
        # The derivative of log |ρ| is (1 - ρ²) / ρ, which is 2 sinh(rate).
        steps = np.nan_to_num(self.gaps, posinf=0.0)
        of_log = np.outer(2 * np.sinh(self.rates), steps)[:, None, None]
        return of_log * correlations / sds, -of_log * (correlations / sds) ** 2

    def _as_scalars(self, matrix: Array) -> Array:
        """Reshape (nodes, terms x levels, any) to (nodes, 1, terms x any, levels)."""
        return self._by_state(matrix).reshape(len(matrix), 1, -1, self.n_levels)

    def _from_scalars(self, scalars: Array) -> Array:
        by_term = scalars.reshape(len(scalars), self.values.shape[1], -1, self.n_levels)
        return self._by_effect(by_term)

    def _run(self, innovations: Array) -> Array:
        correlations, sds = self._recurrence
        return forwards(correlations, sds * innovations)

    def _transposed_run(self, weights: Array) -> Array:
        correlations, sds = self._recurrence
        return sds * backwards(correlations, weights)

    def effects(self, u: Array) -> Array:
        return self.values @ self._run(u[:, None])[:, 0]

    def times(self, matrix: Array) -> Array:
        return LevelRoot.times(self, self._from_scalars(self._run(self._as_scalars(matrix))))

    def transposed_times(self, matrix: Array) -> Array:
        gathered = self._transposed_run(self._as_scalars(matrix))
        return LevelRoot.transposed_times(self, self._from_scalars(gathered))

    def stretched(self, changes: Array, u: Array) -> Array:
        of_correlation, of_sd = self._derivatives
        scalars = u.reshape(1, 1, -1, self.n_levels)
        by_rate = of_correlation * lagged(self._run(scalars)) + 2 * of_sd * scalars
        by_rate += self._transposed_run(led(of_correlation * scalars))
        of_values = changes[:, :-1].reshape(-1, *self.values.shape[1:])
        by_values = LevelRoot.stretched(self, of_values, u)
        return by_values + (changes[:, -1:] * by_rate.ravel()).reshape(by_values.shape)

    def gradient(self, mean: Matrix, root: Array) -> Array:
        u = self._as_scalars(np.concatenate([mean[:, :, None], root], axis=2))
        by_term = u.reshape(len(u), self.values.shape[1], -1, self.n_levels)
        squares = np.einsum("nicl,njcl->nijl", by_term, by_term)
        return self._gradient(squares, (u * lagged(self._run(u))).sum(axis=(1, 2)))

    def gradient_from_moments(self, squares: Array, with_earlier: Array) -> Array:
        products = np.einsum("nij,nijl->nl", np.linalg.inv(self.values), with_earlier)
        return self._gradient(squares, products)

    def _gradient(self, squares: Array, products: Matrix) -> Array:
        """Return the gradient from each level's posterior means of u uᵀ, and of u · x[i - 1]."""
        of_correlation, of_sd = (derivative[:, 0, 0] for derivative in self._derivatives)
        excess = np.einsum("niil->nl", squares) - self.values.shape[1]
        in_values = self.gradient_from_squares(squares.sum(axis=3)).reshape(len(squares), -1)
        in_rate = (of_correlation * products + of_sd * excess).sum(axis=1)
        return np.column_stack([in_values, in_rate])
