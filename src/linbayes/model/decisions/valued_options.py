"""Options whose value is averaged over many rows, as functions of the coefficients.

Every row counts in an option's value at the estimate, and in its gradient there. Only the remainder
beyond that line is taken from a sample of the rows, so a draw costs the same however many they are.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one
from linbayes.common.columns import Chunk
from linbayes.core.inference.averages import MeanResponse, WeightedRows
from linbayes.core.inference.probability_best import offset_draws
from linbayes.core.inference.whitened_parameters import typical_components
from linbayes.core.posterior.components import VarianceComponents
from linbayes.errors import InputError
from linbayes.formula.row_functions import RowFunction
from linbayes.model.decisions.valuation import Population, Valuation

_ROWS_AT_ONCE = 2**15
_CELLS_AT_ONCE = 2**18  # rows times draws
_MOST_PAIRS = 2e8  # of an option and a row
_LONGEST_STEP = 0.1  # of a secant in a linear predictor, under a curved link


@dataclass(frozen=True)
class Averager:
    """What values any options in one model: its mean response, and the rows to average over."""

    mean: MeanResponse
    encoded: Callable[[Chunk], WeightedRows]
    valuation: Valuation
    population: Population

    @cached_property
    def typical(self) -> VarianceComponents:
        return typical_components(self.mean.predictor)

    @cached_property
    def _steps(self) -> Matrix:
        """Columns of offsets that each move one predictor's intercept, by about its own error.

        A secant over that distance stays finite where the value has a jump.
        """
        offsets = offset_draws(self.mean, 32, np.random.default_rng(0))[0]
        intercepts = [place.start for place in self.mean.predictor.stacking.places]
        sizes = or_one(offsets[intercepts].std(axis=1))
        steps = np.zeros((len(offsets), len(intercepts)))
        is_linear = self.mean.link.linear
        steps[intercepts, range(len(sizes))] = sizes if is_linear else sizes.clip(0, _LONGEST_STEP)
        return steps

    def line(self, options: Chunk, population: Population) -> tuple[Vector, Matrix]:
        """Return the options' values over some rows at the estimate, and their gradients."""
        predictor, steps, size = self.mean.predictor, self._steps, len(population)
        offsets = np.hstack([0 * steps[:, :1], steps, -steps])
        levels, gradients = [], []
        for some in options.pieces(max(_ROWS_AT_ONCE // size, 1)):
            part = self.encoded(rows := population.beside(some))
            values = self.valuation.function(rows)(self.mean.moved(part, offsets, self.typical))
            up, down = np.split(values[:, 1:], 2, axis=1)
            slopes = (up - down) / (2 * steps.sum(axis=0))
            for start in range(0, len(rows), size):
                span = slice(start, start + size)
                levels.append(population.shares @ values[span, 0])
                weighted = slopes[span].T * population.shares
                gradients.append(predictor.gradient_of(part.rows.piece(span), weighted[None])[0])
        return np.array(levels), np.array(gradients)


@dataclass(frozen=True)
class ValuedOptions:
    """Some options, and the sample of the rows that is evaluated at every draw."""

    averager: Averager
    options: Chunk
    sample: Population

    @staticmethod
    def of(averager: Averager, options: Chunk, most_rows: int | None = None) -> ValuedOptions:
        """Take a sample of this size, or by default a larger one where the options are fewer."""
        population = averager.population
        if len(options) * len(population) > _MOST_PAIRS:
            raise InputError(
                f"{len(options):,} options in each of {len(population):,} rows are too many. Give "
                "fewer options, a range, or a sample of the rows."
            )
        size = most_rows or int(np.clip(2**14 // len(options), 16, 256))
        return ValuedOptions(averager, options, population.thinned(size))

    def __len__(self) -> int:
        return len(self.options)

    @property
    def effort(self) -> int:
        """About how many evaluations of a link one option's value takes."""
        return len(self.sample) * self.averager.mean.effort

    @cached_property
    def rows(self) -> Chunk:
        return self.sample.beside(self.options)

    @cached_property
    def _part(self) -> WeightedRows:
        return self.averager.encoded(self.rows)

    @cached_property
    def _functions(self) -> dict[range, RowFunction]:
        return {}

    @cached_property
    def _correction(self) -> tuple[Vector, Matrix]:
        """What all the rows add to the sample's values at the estimate, and to their gradients."""
        averager, size = self.averager, len(self)
        if self.sample is averager.population:
            return np.zeros(size), np.zeros((size, 0))
        levels, gradients = averager.line(self.options, averager.population)
        of_sample = averager.line(self.options, self.sample)
        return levels - of_sample[0], gradients - of_sample[1]

    def moved(
        self, offsets: Matrix, components: VarianceComponents, chosen: range | None = None
    ) -> Matrix:
        """Return the value of each option, or of the chosen ones, at each column of offsets."""
        chosen, size = chosen or range(len(self)), len(self.sample)
        at_once = max(_CELLS_AT_ONCE // (size * offsets.shape[1]), 1)
        levels, gradients = (each[chosen.start : chosen.stop] for each in self._correction)
        values = levels[:, None] + gradients @ offsets[: gradients.shape[1]]
        for start in range(0, len(chosen), at_once):
            some = chosen[start : start + at_once]
            span = slice(some.start * size, some.stop * size)
            if some not in self._functions:
                self._functions[some] = self.averager.valuation.function(self.rows.take(span))
            means = self.averager.mean.moved(self._part.piece(span), offsets, components)
            by_row = self._functions[some](means).reshape(len(some), size, -1)
            values[start : start + at_once] += self.sample.shares @ by_row
        return values
