"""Sums of means in which only the rows whose predictors are poorly known take every draw.

In any other row, the mean is nearly linear in the coefficients. What is left depends on the draw's
variance components and hardly at all on its coefficients, so a few draws at each value are enough.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

import numpy as np

from linbayes.common.arrays import Mask, Matrix
from linbayes.core.inference.averages import LOOSE, MeanResponse, Totals, WeightedRows
from linbayes.core.summaries.blocks import Block

_FEW_ROWS = 2000  # up to which every row takes every draw
_SHARED_DRAWS = 16  # which the values of the components share by weight, though each gets one


@dataclass(frozen=True, kw_only=True)
class DrawnMeans(MeanResponse, ABC):
    """A mean response that a Bayesian fit evaluates at its draws, having no expansion of it."""

    n_rows: int  # in the whole question

    @abstractmethod
    def at_every_draw(self, parts: Sequence[WeightedRows]) -> Totals:
        """Return Σ weight × mean over all the parts' rows."""

    @property
    def is_loose(self) -> bool:
        """Whether something that all rows share, other than the components, is poorly known."""
        return False

    @cached_property
    def _thinned(self) -> tuple[Self, Matrix] | None:
        """The mean at a few draws, and the matrix that averages those for each of all the draws."""
        if self.draws is None or self.varied is None or self.n_rows <= _FEW_ROWS or self.is_loose:
            return None
        values = self.varied.distinct()[1]
        counts = np.ceil(np.bincount(values) * _SHARED_DRAWS / len(values)).astype(np.intp)
        if 2 * counts.sum() > len(values):
            return None
        chosen = np.concatenate(
            [np.flatnonzero(values == value)[:count] for value, count in enumerate(counts)]
        )
        return self.with_draws(chosen), (values[chosen, None] == values) / counts[values]

    def summed(self, parts: Sequence[WeightedRows]) -> Totals:
        """Return Σ weight × mean. A row that is loose in one version takes every draw in all."""
        if self._thinned is None:
            return self.at_every_draw(parts)
        few, averaging = self._thinned
        loose = np.any([few._loose_rows(part.rows) for part in parts], axis=0)
        totals = []
        if len(rows := np.flatnonzero(loose)):
            totals.append(self.at_every_draw([part.take(rows) for part in parts]))
        if len(rows := np.flatnonzero(~loose)):
            at_few = few.at_every_draw([part.take(rows) for part in parts])
            totals.append(replace(at_few, remainder=at_few.remainder @ averaging))
        return reduce(operator.add, totals)

    def _loose_rows(self, rows: Block) -> Mask:
        """Mark the rows in which some predictor varies much over the draws."""
        assert self.draws is not None
        pieces = rows.pieces(width=self.draws.shape[1])
        moves = (self.predictor.times(piece, self.draws) for piece in pieces)
        squares = [np.einsum("prd,prd->pr", move, move).max(axis=0) for move in moves]
        variances = np.concatenate(squares) / self.draws.shape[1]
        return np.asarray((variances > LOOSE) | self.is_near_edge(rows, variances))
