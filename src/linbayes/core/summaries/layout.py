"""What the columns of a design mean: their names, their terms, and how they were recoded."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg import doubled
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class TermColumns:
    """A term of the formula, and the slopes that belong to it."""

    name: str
    columns: range
    basis: bool  # its columns mean nothing one at a time


@dataclass(frozen=True)
class TermPrior:
    """A term whose columns share one default prior.

    The term is some numeric columns (or none) crossed with the cells of some categories (or none).
    """

    columns: Indices  # the slopes that it touches
    numeric: Matrix  # (columns, k): the numeric part alone, as combinations of those columns
    cells: Array  # (columns, max(k, 1), cells): the slopes that add one unit in one cell only
    whiten: bool  # the numeric columns are powers, which only make sense together


@dataclass(frozen=True)
class Recoding:
    """From coefficients on centred powers to those on raw powers: raw = (high + low) @ fitted."""

    positions: Indices  # in the coefficient vector, intercept first
    high: Matrix
    low: Matrix

    def apply(self, coefficients: Array) -> Array:
        raw = coefficients.copy()
        raw[self.positions] = self.high @ coefficients[self.positions]
        return raw

    def apply_doubled(self, high: Vector, low: Vector) -> Vector:
        part, part_low = high[self.positions], low[self.positions]
        total, error = doubled.dot(self.high.T, part)
        raw = high + low
        raw[self.positions] = total + (error + self.low @ part + self.high @ part_low)
        return raw


@dataclass(frozen=True)
class Layout:
    """Coefficient vectors always have a first place for the intercept; it is 0 if there's none."""

    names: tuple[str, ...]
    intercept: bool = True
    outcomes: tuple[str, ...] = ("y",)  # the responses, or the classes
    priors: Callable[[], tuple[TermPrior, ...]] | None = None  # lazy, as they can be large
    recoding: Recoding | None = None
    response: str = "y"  # of a classifier
    owners: tuple[TermColumns, ...] = ()  # empty where there is no formula

    @property
    def n_slopes(self) -> int:
        return len(self.names)

    @property
    def terms(self) -> tuple[str, ...]:
        return (INTERCEPT, *self.names) if self.intercept else self.names

    @property
    def reported(self) -> slice:
        """The places in a coefficient vector that `terms` names."""
        return slice(0 if self.intercept else 1, None)

    def raw(self, centred: Array, centre: Vector) -> Array:
        """Coefficients (on the first axis) as users read them, from those about `centre`."""
        coefficients = centred.copy()
        coefficients[0] -= centred[1:].T.dot(centre).T
        return coefficients if self.recoding is None else self.recoding.apply(coefficients)

    def mixed_rows(self, centre: Vector) -> tuple[Indices, Matrix]:
        """The raw coefficients that mix several centred ones: their places, and the mixtures."""
        positions = np.zeros(1, np.intp) if self.recoding is None else self.recoding.positions
        rows = np.zeros((len(positions), self.n_slopes + 1))
        rows[:, positions] = 1.0 if self.recoding is None else self.recoding.high
        rows[:, 1:] -= rows[:, :1] * centre
        return positions, rows
