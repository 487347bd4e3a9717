"""How rows read a stack of series: as f = Z x, for the states x of all of them at one level."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from linbayes.common.arrays import Array, Matrix

States: TypeAlias = tuple[Array, ...]
"""A value for each state of each series, in the shape (nodes, terms, levels)."""


@dataclass(frozen=True)
class Readings:
    """The matrix Z, series by series. Each class has its own copy of a series' states."""

    loadings: tuple[tuple[float, ...], ...]  # of each series' states in the linear predictor
    count: int  # of the copies

    @cached_property
    def matrices(self) -> list[Matrix]:
        return [np.asarray(np.kron(np.eye(self.count), [z]), np.float64) for z in self.loadings]

    @cached_property
    def matrix(self) -> Matrix:
        return np.hstack(self.matrices)

    @cached_property
    def places(self) -> list[slice]:
        """The place of each series' terms among the stacked states."""
        edges = accumulate((matrix.shape[1] for matrix in self.matrices), initial=0)
        return [slice(*ends) for ends in pairwise(edges)]

    @property
    def firsts(self) -> slice:
        """Each copy's first state of the first series, whose loading is 1."""
        return slice(0, self.places[0].stop, len(self.loadings[0]))

    def of(self, states: Sequence[Array]) -> Array:
        """Return Z x, in the shape (nodes, readings, levels)."""
        first, *others = (z @ x for z, x in zip(self.matrices, states, strict=True))
        return np.asarray(sum(others, first))

    def spread(self, values: Array) -> States:
        """Return Zᵀv, for v of that shape."""
        if self.count == 1:
            return tuple(z.T * values for z in self.matrices)
        return tuple(z.T @ values for z in self.matrices)

    def split(self, stacked: Array) -> States:
        """Divide an array of shape (nodes, stacked states, levels) among the series."""
        return tuple(stacked[:, place] for place in self.places)
