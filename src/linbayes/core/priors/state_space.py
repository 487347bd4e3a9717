"""A linear Gaussian state-space process, with all that follows from its matrices.

Over a gap g the state moves as x' = T(g) x + e, where e is Gaussian with covariance V(g). A
subclass of `StateSpace` gives T, V and the covariance at the start. This module derives the prior's
root, the evidence's gradient, what is reported, and the distribution at new times.

Here a matrix is on the last two axes, as in (nodes, gaps, states, states). Roots and forecasts have
it on the middle two, as `linalg.chains` does.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector, or_one
from linbayes.core.integration.several import lower_roots
from linbayes.core.linalg.chains import lagged, led
from linbayes.core.linalg.shared_blocks import Recurrence, SharedBlocks, by_kind
from linbayes.core.priors.groups import GroupColumns, GroupPrior, Parameters, Reported
from linbayes.core.priors.hyperparameters import Transformed
from linbayes.core.priors.series import (
    MOST_RESOLUTIONS,
    Bridges,
    Chain,
    Process,
    SeriesRoot,
    reported_in_series,
    typical_sds,
)
from linbayes.core.summaries.layout import Grouping
from linbayes.core.summaries.timeline import NewPoints, Timeline


def matrices(rows: Sequence[Sequence[Array | float]]) -> Array:
    """Return a stack of square matrices from their entries, which are broadcast together."""
    entries = np.broadcast_arrays(*(entry for row in rows for entry in row))
    return np.stack(entries, axis=-1).reshape(*entries[0].shape, len(rows), len(rows))


class StateSpace(Process):
    """A process that is given by its matrices. It must keep three rules.

    - A move over two gaps is the same as one move over their sum.
    - Every covariance grows with the square of the sds: it has no part of a fixed size.
    - V may be singular, as for a constant drift. The hyperparameters must then change neither the
      directions that have no noise nor T's action in them, or the gradient is wrong.

    `values` has a column of shape (nodes, 1) for each hyperparameter, in their order.
    """

    @abstractmethod
    def hyperparameters(self, timeline: Timeline) -> Sequence[Transformed]:
        """Return its hyperparameters, whose priors may depend on the step and the length."""

    @abstractmethod
    def transition(self, values: Sequence[Matrix], gaps: Vector) -> tuple[Array, Array]:
        """Return T and V over finite gaps. Each broadcasts to (nodes, gaps, states, states)."""

    @abstractmethod
    def start(self, values: Sequence[Matrix]) -> Array:
        """Return the state's covariance at a series' first time: (nodes, 1, states, states)."""

    @property
    @abstractmethod
    def reversal(self) -> Matrix:
        """The matrix that gives the state as it is seen with time running backwards.

        It changes the sign of a slope, for example. It serves times before a series' first.
        """

    def prior(self, grouping: Grouping, columns: GroupColumns) -> StateSpacePrior:
        return StateSpacePrior(grouping, columns, self)

    def root(self, values: Array, parameters: Parameters, gaps: Vector) -> MatrixRoot:
        return MatrixRoot(values, len(gaps), self, parameters, gaps)

    def reported(self, grouping: Grouping) -> list[Reported]:
        parameters = self.hyperparameters(grouping.times)
        return [reported_in_series(grouping, p.name, p.is_sd) for p in parameters]

    def reported_values(
        self, grouping: Grouping, roots: Array, dynamics: Parameters
    ) -> list[Vector]:
        """Return the hyperparameters themselves. Where every sd is 0, the others mean nothing."""
        sds, parameters = typical_sds(roots), self.hyperparameters(grouping.times)
        return [
            np.abs(value) * sds if parameter.is_sd else np.where(sds > 0, value, np.nan)
            for parameter, value in zip(parameters, dynamics, strict=True)
        ]

    def moves(self, parameters: Parameters, gaps: Vector) -> tuple[Array, Array]:
        """Return T and V over any gaps. After an infinite one a series starts, and T is 0."""
        values = [by_node[:, None] for by_node in parameters]
        starts = np.isinf(gaps)
        steps, noise = self.transition(values, np.where(starts, 1.0, gaps))
        shape = (len(parameters[0]), len(gaps), len(self.states), len(self.states))
        is_start = np.broadcast_to(starts[:, None, None], shape)
        return np.where(is_start, 0.0, steps), np.where(is_start, self.start(values), noise)

    def covariances(self, parameters: Parameters, ages: Vector) -> Array:
        """Return the state's covariance so many steps after a series' start: T P₀ Tᵀ + V."""
        steps, noise = self.moves(parameters, ages)
        start = self.start([by_node[:, None] for by_node in parameters])
        return steps @ start @ steps.swapaxes(2, 3) + noise

    def bridges(self, parameters: Parameters, new: NewPoints, chosen: Indices | slice) -> Bridges:
        return self._bridges(parameters, new.since[chosen], new.until[chosen], new.ages[chosen])

    def chain(self, parameters: Parameters, new: NewPoints) -> Chain:
        """Bridge each new point from the one before it, if no seen point lies between them.

        The points before a series' first time are taken from the last to the first instead.
        """
        is_early = np.isinf(new.since) & np.isfinite(new.until)
        is_alone = np.isinf(new.since) & np.isinf(new.until)
        links = np.where(is_early, np.append(new.gaps[1:], np.inf), new.gaps)
        links = np.where(is_alone & np.isfinite(links), np.diff(new.ages, prepend=0.0), links)
        since = np.where(is_early, np.inf, np.minimum(new.since, links))
        until = np.where(is_early, np.minimum(new.until, links), new.until)
        weights, roots = self._bridges(parameters, since, until, new.ages)
        steps = np.where(np.isfinite(links), weights[0], 0.0)
        places, runs = np.arange(len(new)), np.cumsum(np.isinf(new.gaps))
        order = np.lexsort((np.where(is_early, -places, places), runs))
        return Chain(steps[..., order], roots[..., order], order)

    def _bridges(
        self, parameters: Parameters, since: Vector, until: Vector, ages: Vector
    ) -> Bridges:
        """Condition the state at some times on the states so many steps before and after them.

        With T₁, V₁ for the move from the one and T₂, V₂ for that to the other, this is Kalman's
        update with the gain K = V₁T₂ᵀ(T₂V₁T₂ᵀ + V₂)⁻. A time with only a later neighbour is a
        forecast of the reversed process, and its weight comes first. A time with neither has the
        covariance of its age.
        """
        ages = np.where(np.isinf(since) & np.isinf(until), ages, 0.0)
        cases, case_of = np.unique([since, until, ages], axis=1, return_inverse=True)
        since, until, ages = cases
        is_early = np.isinf(since) & np.isfinite(until)
        is_alone = np.isinf(since) & np.isinf(until)

        first_step, first_noise = self.moves(parameters, np.where(is_early, until, since))
        first_noise[:, is_alone] = self.covariances(parameters, ages[is_alone])
        second_step, second_noise = self.moves(parameters, np.where(is_early, np.inf, until))
        with_after = first_noise @ second_step.swapaxes(2, 3)
        whitener = _inverses(lower_roots(second_step @ with_after + second_noise))
        gain = with_after @ whitener.swapaxes(2, 3) @ whitener
        unexplained = np.eye(len(self.states)) - gain @ second_step
        # Joseph's form of the covariance, which rounding can't make negative.
        covariance = unexplained @ first_noise @ unexplained.swapaxes(2, 3)
        covariance += gain @ second_noise @ gain.swapaxes(2, 3)

        before, roots = unexplained @ first_step, lower_roots(covariance)
        before[:, is_early] = self.reversal @ before[:, is_early] @ self.reversal
        roots[:, is_early] = self.reversal @ roots[:, is_early]
        weights = np.array([_levels_last(before), _levels_last(gain)])
        return Bridges(weights[..., case_of.ravel()], _levels_last(roots)[..., case_of.ravel()])


def _levels_last(stack: Array) -> Array:
    return np.moveaxis(stack, 1, 3)


def _inverses(roots: Array) -> Array:
    """Return a generalised inverse of each Cholesky factor, which may have columns of zeros."""
    is_zero = np.einsum("...ii->...i", roots)[..., None] == 0
    filled = roots + is_zero * np.eye(roots.shape[-1])
    return np.where(is_zero, 0.0, np.linalg.inv(filled))


@dataclass(frozen=True)
class StateSpacePrior(GroupPrior):
    """The prior of such a process, whose θ has a coordinate for each of its hyperparameters."""

    process: StateSpace

    @cached_property
    def hyperparameters(self) -> Sequence[Transformed]:
        return self.process.hyperparameters(self.grouping.times)

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> MatrixRoot:
        pairs = zip(self.hyperparameters, theta.T, strict=True)
        values = tuple(parameter.value(coordinate) for parameter, coordinate in pairs)
        return self._root(values, self.units(unit)[0])

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> MatrixRoot:
        if self.columns.may_replace_noise:
            limits = np.where(self.is_sd, np.arcsinh(MOST_RESOLUTIONS), np.inf)
            theta = np.clip(theta, -limits, limits)
        pairs = zip(self.hyperparameters, theta.T, strict=True)
        values = tuple(parameter.free_value(coordinate) for parameter, coordinate in pairs)
        return self._root(values, resolution)

    def _root(self, values: Parameters, unit: float) -> MatrixRoot:
        """Take the typical sd out of the sds. It gives η the variance that it has halfway along."""
        times, z = self.grouping.times, np.array(list(self.process.states.values()))
        halfway = self.process.covariances(values, np.array([times.span / 2]))[:, 0]
        typical = np.sqrt(halfway @ z @ z / (z @ z))
        parameters = tuple(
            value / or_one(typical) if is_sd else value
            for value, is_sd in zip(values, self.is_sd, strict=True)
        )
        roots = self.for_each_class(unit * typical[:, None, None] * np.eye(len(z)))
        return self.process.root(roots, parameters, times.gaps)


@dataclass(frozen=True)
class MatrixRoot(SeriesRoot):
    """The root of such a process. Its `parameters` are the entries of T and V at each distinct gap.

    So the gradient in the hyperparameters follows by the chain rule, whatever they are.
    """

    process: StateSpace

    @cached_property
    def by_gap(self) -> tuple[Array, Array]:
        """T and a Cholesky factor Q of V, for all the terms: (nodes, gaps, terms, terms)."""
        steps, noise = self.process.moves(self.dynamics, self.distinct_gaps[0])
        roots = lower_roots(noise)
        if (n_classes := self.values.shape[1] // steps.shape[2]) > 1:
            steps, roots = (
                np.kron(np.eye(n_classes), part).astype(float) for part in (steps, roots)
            )
        return steps, self.values[:, None] @ roots

    @property
    def parameters(self) -> Array:
        steps, roots = self.by_gap
        return np.stack([steps, roots @ roots.swapaxes(2, 3)], axis=1)

    def _by_level(self, by_gap: Array) -> Array:
        return _levels_last(by_gap).take(self.distinct_gaps[1], axis=3)

    @cached_property
    def transition_matrices(self) -> Array:
        return self._by_level(self.by_gap[0])

    @cached_property
    def innovation_roots(self) -> Array:
        return self._by_level(self.by_gap[1])

    def _shared(self, by_gap: Array) -> SharedBlocks:
        return SharedBlocks(by_gap, self.distinct_gaps[1])

    @cached_property
    def _recurrence(self) -> Recurrence:
        return Recurrence.of(self._shared(self.by_gap[0]))

    def _states(self, u: Array) -> Array:
        return self._recurrence.forwards(self._shared(self.by_gap[1]).times(u))

    def _transposed_states(self, weights: Array) -> Array:
        return self._shared(self.by_gap[1]).transposed_times(self._recurrence.backwards(weights))

    def gradient_from_moments(self, squares: Array, with_earlier: Array) -> Array:
        gaps, gap_of = self.distinct_gaps
        excess = squares - np.eye(squares.shape[1])[:, :, None]
        sums = (by_kind(gap_of, len(gaps), np.moveaxis(m, 3, 1)) for m in (excess, with_earlier))
        return self.gradient_by_gap(*sums)

    def gradient_by_gap(self, excess: Array, with_earlier: Array) -> Array:
        """Return Q⁻ᵀ Σ E[u x[t - 1]ᵀ] for T, and Q⁻ᵀ Σ (E[u uᵀ] - I) Q⁻¹ / 2 for V, by gap."""
        inverses = _inverses(self.by_gap[1])
        in_steps = inverses.swapaxes(2, 3) @ with_earlier
        in_noise = inverses.swapaxes(2, 3) @ excess @ inverses / 2
        return np.stack([in_steps, in_noise], axis=1)

    def stretched(self, changes: Array, u: Array) -> Array:
        """Return L⁻¹ dC L⁻ᵀ u, as `ColumnRoot.stretched` does.

        With A = Q⁻¹ dT and x = L u, it is A x[t - 1] + Lᵀ(Aᵀu at t + 1) + Q⁻¹ dV Q⁻ᵀ u.
        """
        inverses = _inverses(self.by_gap[1])
        of_steps = self._shared(inverses @ changes[:, 0])
        of_noise = self._shared(inverses @ changes[:, 1] @ inverses.swapaxes(2, 3))
        innovations = u.reshape(1, -1, 1, self.n_levels)
        moves = of_steps.times(lagged(self._states(innovations)))
        moves += self._transposed_states(led(of_steps.transposed_times(innovations)))
        moves += of_noise.times(innovations)
        return moves.reshape(len(changes), *u.shape[1:])
