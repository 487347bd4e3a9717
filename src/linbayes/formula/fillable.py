"""The covariate model sees predictors as category codes, and as numbers on a Gaussian scale."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from linbayes.common.arrays import Indices, Mask, Matrix, Vector, capped_exp
from linbayes.common.columns import Categories, Chunk, Column
from linbayes.formula import evaluate


@dataclass(frozen=True)
class Fillable:
    """An imputed variable has labels or a few values, or is a number, Gaussian on some scale.

    A number with a `heap`, such as an amount that is often zero, is semicontinuous. It has two
    parts: a category that is 0 at the heap and 1 elsewhere, and the number that it is elsewhere.
    """

    name: str
    labels: tuple[str, ...] = ()
    values: tuple[float, ...] = ()
    origin: float = 0.0
    side: float = 0.0  # 1 or -1 where that scale is the log of its distance from the origin
    mean: float = 0.0  # on that scale
    sd: float = 1.0
    width: float = 0.0  # above 0 where that scale is the probit of (x - origin) / width
    low: float = -math.inf  # imputed numbers stay from here to `high`
    high: float = math.inf
    whole: bool = False  # they are rounded to whole numbers
    heap: float | None = None

    @property
    def is_number(self) -> bool:
        return not (self.labels or self.values)

    @property
    def n_levels(self) -> int:
        """The number of categories in its code, or 0 if it is only a number."""
        return len(self.labels or self.values) if self.heap is None else 2

    def coded(self, column: Column) -> Indices:
        """Return each row's category code, or -1 where it is missing.

        An unknown number counts as the nearest known value, and an unknown label as missing.
        """
        if isinstance(column, Categories):
            places = {label: at for at, label in enumerate(self.labels)}
            return np.append(evaluate.label_places(column.labels, places), -1)[column.codes]
        if self.heap is not None:
            return np.where(np.isnan(column), -1, column != self.heap)
        middles = np.convolve(self.values, [0.5, 0.5])[1:-1]
        return np.where(np.isnan(column), -1, np.searchsorted(middles, column))

    def standardised(self, column: Vector) -> Vector:
        """Take numbers to their Gaussian scale. Those at the heap have no place on it."""
        if self.heap is not None:
            column = np.where(column == self.heap, np.nan, column)
        # A number beyond the origin of a log is only as far out as any could plausibly be.
        return np.maximum(self.scaled(column), -6.0) if self.side else self.scaled(column)

    def scaled(self, column: Vector) -> Vector:
        """Return (f(x) - mean) / sd, where f is its log, its probit or the identity.

        This is the inverse of `unscaled`.
        """
        if self.side:
            column = np.log(np.maximum(self.side * (column - self.origin), 1e-300))
        elif self.width:
            column = ndtri(np.clip((column - self.origin) / self.width, 1e-9, 1 - 1e-9))
        return (column - self.mean) / self.sd

    def unscaled(self, standardised: Vector) -> Vector:
        """Take numbers back from their Gaussian scale, whatever their bounds."""
        x = self.mean + self.sd * standardised
        if self.side:
            return self.origin + self.side * capped_exp(x)
        return self.origin + self.width * ndtr(x) if self.width else x

    def numbers(self, standardised: Vector) -> Vector:
        """Take numbers back from their Gaussian scale to values that the column could have."""
        x = self.unscaled(standardised)
        if self.whole:
            return np.clip(np.rint(x), self.low, self.high)
        # Reflection keeps a number within its bounds without heaping any on them.
        x = np.where(x < self.low, 2 * self.low - x, x)
        return np.maximum(np.where(x > self.high, 2 * self.high - x, x), self.low)

    def filled(self, column: Column, holes: Mask, codes: Indices, values: Vector) -> Column:
        """Fill a column's missing rows, `holes`, from codes, standardised numbers or both."""
        if isinstance(column, Categories):
            labels = tuple(dict.fromkeys([*self.labels, *column.labels]))
            places = {label: at for at, label in enumerate(labels)}
            seen = np.array([*map(places.get, column.labels), -1], np.intp)[column.codes]
            return Categories(np.where(holes, codes, seen).astype(np.intp), labels)
        if self.values:
            return np.where(holes, np.array(self.values)[codes], column)
        filled = column.copy()
        filled[holes] = self.numbers(values[holes])
        if self.heap is not None:
            filled[holes & (codes == 0)] = self.heap
        return filled


class Place(NamedTuple):
    """A place is a predictor's column among the codes and among the numbers, where it has one."""

    code: int | None
    value: int | None

    def parts(self, codes: Indices, values: Matrix) -> tuple[Indices, Vector]:
        """Return the predictor's codes and its numbers. A part that it lacks is all zeros."""
        return (
            np.zeros(len(codes), np.intp) if self.code is None else codes[:, self.code],
            np.zeros(len(codes)) if self.value is None else values[:, self.value],
        )


@dataclass(frozen=True)
class Fillables:
    """These are imputed variables, which rows hold as a matrix of codes and one of numbers."""

    columns: tuple[Fillable, ...]

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def n_levels(self) -> tuple[int, ...]:
        """The number of categories in each column of codes."""
        return tuple(column.n_levels for column in self.columns if column.n_levels)

    @cached_property
    def places(self) -> list[Place]:
        """Each predictor's place in the two matrices."""
        code_places, value_places = count(), count()
        places = []
        for predictor in self.columns:
            code = next(code_places) if predictor.n_levels else None
            value = next(value_places) if predictor.is_number else None
            places.append(Place(code, value))
        return places

    @cached_property
    def has_heaps(self) -> bool:
        return any(column.heap is not None for column in self.columns)

    def off_heap(self, codes: Indices) -> Mask:
        """Mark the values that are not at their column's heap, in an array of (rows, numbers)."""
        numbers = [place for place in self.places if place.value is not None]
        is_off_heap = np.ones((len(codes), len(numbers)), dtype=bool)
        for code, value in numbers:
            if code is not None:
                is_off_heap[:, value] = codes[:, code] != 0
        return is_off_heap

    def read(self, rows: Chunk) -> tuple[Indices, Matrix]:
        """Return the rows' codes and standardised numbers, as the covariate model takes them.

        A missing code is -1 and a missing number is NaN. A column that the rows lack is all
        missing.
        """
        codes = np.full((len(rows), len(self.n_levels)), -1)
        values = np.full(
            (len(rows), sum(predictor.is_number for predictor in self.columns)), np.nan
        )
        for predictor, place in zip(self.columns, self.places, strict=True):
            if (column := rows.columns.get(predictor.name)) is None:
                continue
            if place.code is not None:
                codes[:, place.code] = predictor.coded(column)
            if place.value is not None:
                values[:, place.value] = predictor.standardised(np.asarray(column))
        return codes, values

    def written(
        self, rows: Chunk, codes: Indices, values: Matrix, only: str | None = None
    ) -> Chunk:
        """Fill the rows' missing cells from these codes and numbers, in every column or `only`."""
        columns = dict(rows.columns)
        for predictor, place in zip(self.columns, self.places, strict=True):
            name = predictor.name
            if name not in columns or only not in (None, name):
                continue
            missing = ~rows.complete([name])
            if missing.any():
                columns[name] = predictor.filled(
                    columns[name], missing, *place.parts(codes, values)
                )
        return replace(rows, columns=columns)
