"""What a Gaussian Markov process in time must give, to be a term such as f(t) or f(t | g).

The levels of its grouping are the points (series, time) that the rows are at, and a level's effects
are the process's state there. Gaps and ages are in steps of the grouping's `Timeline`. Most
processes need only subclass `StateSpace`, which derives all of this from their matrices.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Vector
from linbayes.common.notices import Notice
from linbayes.core.priors.groups import GroupColumns, GroupPrior, Parameters, Reported
from linbayes.core.priors.roots import Roots, StateSpaceRoot
from linbayes.core.summaries.layout import Grouping
from linbayes.core.summaries.timeline import NewPoints

# Where a process can take the place of the noise, a classical search stops once an sd is this many
# times the least that the rows could show.
MOST_RESOLUTIONS = 1000.0


class Bridges(NamedTuple):
    """The state at each new point, given the two seen points around it.

    It is weights[0] @ before + weights[1] @ after + root @ z, for a standard normal z.
    """

    weights: Array  # (2, nodes, states, states, points)
    roots: Array  # (nodes, states, states, points)


class Chain(NamedTuple):
    """The joint distribution of the new points' deviations d from their means.

    Taken in the order `order`, they follow d[i] = steps[i] @ d[i - 1] + innovation_roots[i] @ z[i].
    """

    steps: Array  # (nodes, states, states, points), in that order
    innovation_roots: Array
    order: Indices


class Estimate(NamedTuple):
    """A reported hyperparameter's estimate, and the ends of its 95% interval."""

    value: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Process(ABC):
    """A `GroupKind` whose levels are times.

    A subclass is a frozen dataclass too. Its fields, which are numbers, are the further arguments
    of its function in a formula. It refuses bad ones in `__post_init__`, with an `InputError`.
    Three fields are special. A `period` is written in the time's units, and arrives in steps.
    `harmonics` is written as k. `steps_a_year` is never written, and is set where times are dates.
    """

    name: ClassVar[str]  # of that function, and in model files
    mimics_noise: ClassVar[bool] = True  # see `GroupKind`
    # Whether it is scatter, which a mean over the rows averages out, and not part of that mean.
    is_scatter: ClassVar[bool] = False
    sentences: ClassVar[tuple[str, ...]] = ()  # for a summary, on how to read its hyperparameters

    @property
    @abstractmethod
    def states(self) -> Mapping[str, float]:
        """The name of each state, and its coefficient in the linear predictor. The first's is 1."""

    @abstractmethod
    def prior(self, grouping: Grouping, columns: GroupColumns) -> GroupPrior: ...

    @abstractmethod
    def root(self, values: Array, parameters: Parameters, gaps: Vector) -> SeriesRoot:
        """Return its prior's root from the fields that a model file keeps."""

    @abstractmethod
    def reported(self, grouping: Grouping) -> list[Reported]: ...

    @abstractmethod
    def reported_values(
        self, grouping: Grouping, roots: Array, dynamics: Parameters
    ) -> list[Vector]: ...

    @abstractmethod
    def bridges(self, parameters: Parameters, new: NewPoints, chosen: Indices | slice) -> Bridges:
        """Return the distribution of the state at each of the chosen new points."""

    @abstractmethod
    def chain(self, parameters: Parameters, new: NewPoints) -> Chain:
        """Return how all the new points vary together, given the seen ones."""

    def notices(self, grouping: Grouping, estimates: Mapping[str, Estimate]) -> Iterator[Notice]:
        """Yield what users should know of a fit that has these reported hyperparameters."""
        yield from ()


def reported_in_series(grouping: Grouping, name: str, is_sd: bool) -> Reported:
    return Reported(grouping.name, name, None, is_sd, name, f"{name}({grouping.name})")


def typical_sds(roots: Array) -> Vector:
    """Return a process's typical sd at each node, from the `values` of its root."""
    return np.abs(roots[:, 0, 0])


@dataclass(frozen=True)
class SeriesRoot(StateSpaceRoot, ABC):
    """The root of a process over the points of some series, which lie end to end.

    `values` is the process's typical sd times the identity. Where classes each have a copy of the
    states, the matrix that mixes them takes the identity's place, state by state.
    """

    process: Process
    dynamics: Parameters
    gaps: Vector  # back from each level, and infinite where a series starts

    @cached_property
    def distinct_gaps(self) -> tuple[Vector, Indices]:
        """The distinct gaps, and which of them each level has."""
        return np.unique(self.gaps, return_inverse=True)

    @cached_property
    def _one_of_each_gap(self) -> Self:
        gaps = self.distinct_gaps[0]
        return replace(self, n_levels=len(gaps), gaps=gaps)

    @cached_property
    def by_gap(self) -> tuple[Array, Array]:
        """T and Q at each distinct gap, in the shape (nodes, gaps, terms, terms)."""
        root = self._one_of_each_gap
        return np.moveaxis(root.transition_matrices, 3, 1), np.moveaxis(root.innovation_roots, 3, 1)

    def gradient_by_gap(self, excess: Array, with_earlier: Array) -> Array:
        """Return the gradient from the sums by gap of E[u uᵀ] - I, and of E[u x[t - 1]ᵀ]."""
        squares = excess + np.eye(excess.shape[2])
        return self._one_of_each_gap.gradient_from_moments(
            np.moveaxis(squares, 1, 3), np.moveaxis(with_earlier, 1, 3)
        )

    def take(self, nodes: Indices) -> Self:
        dynamics = tuple(by_node[nodes] for by_node in self.dynamics)
        return replace(self, values=self.values[nodes], dynamics=dynamics)

    def joined(self, others: Sequence[Self]) -> Self:
        by_parameter = zip(*(root.dynamics for root in (self, *others)), strict=True)
        return replace(super().joined(others), dynamics=tuple(map(np.concatenate, by_parameter)))


def series_in(roots: Roots) -> dict[int, SeriesRoot]:
    """Return the root of each series, by its number among the groupings."""
    numbered = enumerate(roots.groups)
    return {number: root for number, root in numbered if isinstance(root, SeriesRoot)}
