"""What the columns of a design mean: their names, their terms, and how they were recoded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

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
    term: str


@dataclass(frozen=True)
class SmoothColumns:
    """The part of a smooth that bends: its slopes are τ root @ z, with z standard normal."""

    name: str
    columns: range
    root: Matrix
    scale: str  # smooths with the same one share their τ
    line: str | None  # the plain term that is its straight part, unless it is periodic


@dataclass(frozen=True)
class Grouping:
    """Effects that vary by the levels of one column, or of several combined."""

    name: str
    levels: tuple[str, ...]
    terms: tuple[str, ...]
    sets: tuple[range, ...]  # of the terms that are correlated; an intercept comes first in its set
    shift: Vector  # taken from each column before fitting
    known_sd: float = 0.0  # of an intercept that is in no set, in the unit of η

    @property
    def to_raw(self) -> Matrix:
        """From effects on the shifted columns to those on the raw ones."""
        matrix = np.eye(len(self.terms))
        if INTERCEPT in self.terms:
            matrix[self.terms.index(INTERCEPT)] -= self.shift
        return matrix


@dataclass(frozen=True)
class LargeCategory:
    """A term of so many levels that they are best taken by number, as a grouping's are."""

    columns: range  # one for each level after the baseline
    rest: Layout  # of the other terms

    @property
    def n_levels(self) -> int:
        return len(self.columns) + 1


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
    offset: bool = False
    smooths: tuple[SmoothColumns, ...] = ()  # their columns come last, and are not reported
    groups: tuple[Grouping, ...] = ()
    noise: Layout | None = None  # of log σ
    large: LargeCategory | None = None
    # By the places of two groupings, the first nested in the second: each level's outer level.
    nesting: Callable[[], Mapping[tuple[int, int], Indices]] = dict
    censored: str = ""  # "Surv" or "between"
    strata: tuple[str, ...] = ()  # their labels
    relative: bool = False  # a baseline takes the intercept's place, so that is not reported
    breaks: tuple[float, ...] | None = None  # between the pieces of a baseline hazard
    # The columns of constants that the family adds to η as it needs. They are 0 in every row.
    constants: range = range(0)

    @property
    def n_slopes(self) -> int:
        return len(self.names)

    @property
    def n_plain(self) -> int:
        if self.smooths:
            return self.smooths[0].columns.start
        return len(self.names) - len(self.constants)

    @property
    def plain(self) -> Layout:
        """Without its smooths and groups."""
        return replace(
            self, names=self.names[: self.n_plain], smooths=(), groups=(), constants=range(0)
        )

    @property
    def lines(self) -> set[str]:
        """The columns that are only the straight part of a smooth, and mean nothing alone."""
        names = {smooth.line for smooth in self.smooths if smooth.columns}
        owners = (owner for owner in self.owners if names & set(owner.name.split(":")))
        return {self.names[at] for owner in owners for at in owner.columns}

    @property
    def has_scales(self) -> bool:
        return bool(self.smooths or self.groups)

    @property
    def terms(self) -> tuple[str, ...]:
        plain = self.names[: self.n_plain]
        return (INTERCEPT, *plain) if self.intercept and not self.relative else plain

    @property
    def reported(self) -> slice:
        """The places in a coefficient vector that `terms` names."""
        return slice(0 if self.intercept and not self.relative else 1, self.n_plain + 1)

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
