"""The predictors that a model can fill in, and the values that could fill a row's holes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from linbayes.core.common.columns import Categories, Chunk, Column
from linbayes.core.families.mixed import Shares
from linbayes.core.families.predictors import PredictorLaw, normal_grid
from linbayes.core.integration.points import normal_points
from linbayes.core.linalg.arrays import Indices, Mask, Matrix, Vector, capped_exp, log_softmax
from linbayes.errors import InputError, listing
from linbayes.formula import evaluate
from linbayes.formula.design import Design

_MOST_TRIED = 20_000  # combinations of the categories that one row lacks


class Fineness(NamedTuple):
    """How many values stand for one missing number, for several, and for the categories."""

    one: int
    several: int
    combinations: int


FINE, COARSE = Fineness(49, 128, 64), Fineness(7, 16, 16)


@dataclass(frozen=True)
class Fillable:
    """A predictor: some labels, a few values, or else a number that is Gaussian on some scale."""

    name: str
    labels: tuple[str, ...] = ()
    values: tuple[float, ...] = ()
    origin: float = 0.0
    side: float = 0.0  # 1 or -1 where that scale is the log of its distance from the origin
    mean: float = 0.0  # on that scale
    sd: float = 1.0

    @property
    def n_levels(self) -> int:
        return len(self.labels or self.values)

    def coded(self, column: Column) -> Indices:
        """A value that it doesn't know counts as the nearest one, and a label as missing."""
        if isinstance(column, Categories):
            places = {label: at for at, label in enumerate(self.labels)}
            return np.append(evaluate.label_places(column.labels, places), -1)[column.codes]
        middles = np.convolve(self.values, [0.5, 0.5])[1:-1]
        return np.where(np.isnan(column), -1, np.searchsorted(middles, column))

    def standardised(self, column: Vector) -> Vector:
        if self.side:
            least = math.exp(self.mean - 6 * self.sd)
            column = np.log(np.maximum(self.side * (column - self.origin), least))
        return (column - self.mean) / self.sd

    def filled(self, column: Column, holes: Mask, new: Indices | Vector) -> Column:
        """With these codes or standardised numbers in its holes."""
        if isinstance(column, Categories):
            labels = tuple(dict.fromkeys([*self.labels, *column.labels]))
            places = {label: at for at, label in enumerate(labels)}
            codes = np.array([*map(places.get, column.labels), -1], np.intp)[column.codes]
            return Categories(np.where(holes, new, codes).astype(np.intp), labels)
        if self.values:
            return np.where(holes, np.array(self.values)[new.astype(np.intp)], column)
        values = self.mean + self.sd * new
        return np.where(
            holes, self.origin + self.side * capped_exp(values) if self.side else values, column
        )


@dataclass(frozen=True)
class Fillables:
    """The categories come first."""

    columns: tuple[Fillable, ...]

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def n_levels(self) -> tuple[int, ...]:
        return tuple(column.n_levels for column in self.columns if column.n_levels)

    def read(self, rows: Chunk) -> tuple[Indices, Matrix]:
        """As their law takes them. A column that the rows lack is missing."""
        count = len(self.n_levels)
        codes, values = (
            np.full((len(rows), count), -1),
            np.full((len(rows), len(self.columns) - count), np.nan),
        )
        for at, own in enumerate(self.columns):
            if (column := rows.columns.get(own.name)) is not None and at < count:
                codes[:, at] = own.coded(column)
            elif column is not None:
                values[:, at - count] = own.standardised(np.asarray(column))
        return codes, values

    def written(
        self, rows: Chunk, codes: Indices, values: Matrix, only: str | None = None
    ) -> Chunk:
        """With their holes filled from these."""
        columns = dict(rows.columns)
        for own, new in zip(self.columns, [*codes.T, *values.T], strict=True):
            wanted = own.name in columns and only in (None, own.name)
            if wanted and (holes := ~rows.complete([own.name])).any():
                columns[own.name] = own.filled(columns[own.name], holes, new)
        return replace(rows, columns=columns)


@dataclass(frozen=True)
class Imputation:
    """What a model keeps of the rows' holes: the law of its predictors, and no rows."""

    columns: tuple[Fillable, ...]
    law: PredictorLaw
    n_filled: dict[str, int] = field(default_factory=dict)  # in training, by column
    n_imputations: int = 0
    missing_information: dict[str, float] = field(default_factory=dict)  # by coefficient

    @cached_property
    def fillables(self) -> Fillables:
        return Fillables(self.columns)

    def incomplete(self, rows: Chunk) -> Mask:
        return ~rows.complete(rows.columns.keys() & self.fillables.names)

    def fillings(
        self, design: Design, rows: Chunk, fineness: Fineness = FINE, only: str | None = None
    ) -> tuple[Chunk, Shares]:
        """Versions of each row that stand for the law of what it lacks, or `only` of one column."""
        codes, values = self.fillables.read(rows)
        owners, codes, weights = self._categories(codes, values, fineness.combinations)
        if only is not None and only not in self.fillables.names[len(self.fillables.n_levels) :]:
            parts = [(np.arange(len(owners)), values[owners], weights)]
        else:
            parts = list(
                self._numbers(
                    codes, values[owners], weights, np.bincount(owners)[owners], fineness, only
                )
            )
        places, values, weights = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(places, kind="stable")
        places, owners = places[order], owners[places[order]]
        filled = self.fillables.written(rows.take(owners), codes[places], values[order], only)
        nodes = [
            n
            for n in design.partial_functions
            if filled.columns.keys() >= set(n.columns()) and only in (None, *n.columns())
        ]
        kept = evaluate.defined(nodes, filled, design.extents) | ~filled.complete(
            {c for n in nodes for c in n.columns()}
        )
        kept |= np.bincount(owners, kept)[owners] == 0  # the fault is then named as in any row
        shares = Shares(owners[kept], weights[order][kept])
        return filled.filter(kept), shares.times(np.ones(int(kept.sum())))

    def _categories(
        self, codes: Indices, values: Matrix, most: int
    ) -> tuple[Indices, Indices, Vector]:
        """Each row with every combination of the categories that it lacks, and its chance."""
        patterns, which = np.unique(codes < 0, axis=0, return_inverse=True)
        found = []
        for at, pattern in enumerate(patterns):
            rows, counts = (
                np.flatnonzero(which.ravel() == at),
                np.array(self.fillables.n_levels, int)[pattern],
            )
            if (size := math.prod(counts.tolist())) > _MOST_TRIED:
                names = listing(np.array(self.fillables.names)[np.flatnonzero(pattern)])
                raise InputError(
                    f"A row lacks {names}, whose combinations are too many to average over."
                )
            every = np.repeat(codes[rows], size, axis=0)
            every[:, pattern] = np.tile(
                np.indices(counts).reshape(len(counts), size).T, (len(rows), 1)
            )
            logs = self.law.log_density(every, np.repeat(values[rows], size, axis=0))
            weights, chosen = np.exp(log_softmax(logs.reshape(len(rows), size))), np.arange(size)
            if size > most:  # evenly spaced along their running total
                running = weights.cumsum(axis=1) + np.arange(len(rows))[:, None]
                marks = np.arange(len(rows))[:, None] + (np.arange(most) + 0.5) / most
                chosen, weights = (
                    np.searchsorted(running.ravel(), marks) % size,
                    np.full(marks.shape, 1 / most),
                )
            places = (size * np.arange(len(rows))[:, None] + chosen).ravel()
            found.append(
                (
                    np.repeat(rows, weights.shape[1]),
                    every[places],
                    np.maximum(weights.ravel(), 1e-300),
                )
            )
        owners, codes, weights = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(owners, kind="stable")
        return owners[order], codes[order], weights[order]

    def _numbers(
        self,
        codes: Indices,
        values: Matrix,
        weights: Vector,
        n_versions: Indices,
        fineness: Fineness,
        only: str | None,
    ) -> Iterator[tuple[Indices, Matrix, Vector]]:
        wanted = -1 if only is None else self.fillables.names.index(only) - codes.shape[1]
        for law in self.law.conditionals(codes, values, np.isnan(values)):
            root = law.root
            if only is not None:
                root = (
                    np.sqrt((root**2).sum(axis=2, keepdims=True))
                    * (law.columns == wanted)[:, :, None]
                )
            for divisor, at in ((1, n_versions[law.rows] <= 4), (4, n_versions[law.rows] > 4)):
                z, own = _rule(root.shape[2] * bool(root.shape[1]), fineness, divisor)
                moved = law.mean[at, None] + np.einsum(
                    "nij,qj->nqi", root[at][:, :, : z.shape[1]], z
                )
                rows, columns = (
                    np.repeat(law.rows[at], len(own)),
                    np.repeat(law.columns[at], len(own), axis=0),
                )
                found = values[rows]
                np.put_along_axis(found, columns, moved.reshape(columns.shape), axis=1)
                yield rows, found, np.outer(weights[law.rows[at]], own).ravel()


def _rule(size: int, fineness: Fineness, divisor: int) -> tuple[Matrix, Vector]:
    if size < 2:
        return (
            normal_grid(max(fineness.one // divisor, 5) | 1)
            if size
            else (np.zeros((1, 0)), np.ones(1))
        )
    points = normal_points(fineness.several // divisor, size)
    return points, np.full(len(points), 1 / len(points))


def fillable_names(design: Design, others: Sequence[str | None] = ()) -> list[str]:
    """The predictors that a row may lack. Not labels of groups, offsets or times of series."""
    fixed = [n for n in design.factors if n.op in ("|", "ar1", "offset", "strata")]
    needed = {name for node in (*fixed, *design.formula.responses) for name in node.columns()}
    needed |= design.nullable.columns
    return [name for name in design.predictors if name not in needed and name not in others]
