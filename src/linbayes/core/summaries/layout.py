"""This module says what a design's columns mean: their names, terms and priors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.linalg import doubled
from linbayes.core.summaries.timeline import Timeline
from linbayes.core.summaries.visits import Visits

if TYPE_CHECKING:
    from linbayes.core.summaries.varying import VaryingRatios

INTERCEPT = "Intercept"
OVER_TIME = "ratios over time"  # the kind of a smooth of time in a hazard model


def labelled(label: str, name: str) -> str:
    return f"{label}: {name}" if label else name


@dataclass(frozen=True)
class TermColumns:
    """A term of the formula, and the slopes that belong to it."""

    name: str
    columns: range
    basis: bool  # its columns mean nothing one at a time


@dataclass(frozen=True)
class TermEffects:
    """A product of numbers, crossed with the cells of some categories, in the design's columns.

    The product has k columns, with the last factor's changing fastest. With no numbers it is 1.
    """

    columns: Indices  # the slopes that it touches
    numeric: Matrix  # (columns, k): the product alone, as combinations of those columns
    cells: Array  # (columns, k, cells): the slopes that add one unit of it in one cell only


@dataclass(frozen=True, eq=False)
class NumericFactor:
    """A number or a basis within a term, and the columns that tell where its centre is."""

    width: int
    product: TermEffects | None = None  # the smallest that holds it, as its first factor
    others: TermEffects | None = None  # that product without it, unless it stands alone


@dataclass(frozen=True)
class TermPrior:
    """What the default prior must know of a term that needs more than an sd for each column."""

    term: str
    factors: tuple[NumericFactor, ...]
    # By the places of the factors left out: the term, and the lower ones that centring it brings.
    expansion: Mapping[frozenset[int], TermEffects]
    categories: frozenset[str]
    sources: frozenset[frozenset[str]]  # the data's columns that each factor is made from
    basis: bool  # its columns mean nothing one at a time
    whiten: bool  # they are powers, which only make sense together


@dataclass(frozen=True)
class SmoothColumns:
    """The prior of a smooth's nonlinear part: its slopes are τ root @ z, with z standard normal.

    A surface has a τ for each direction, and z then has the precision Σ share / τ².
    """

    name: str
    columns: range
    root: Matrix
    scales: tuple[str, ...]  # smooths that name the same one share that τ
    lines: tuple[str, ...]  # the plain terms that are its straight part
    shares: Matrix | None = None  # of a surface: by z, and by direction
    kind: str = "smooths"  # or "holidays", which have such a prior too
    n_weak: int = 0  # the first of z, which have no τ: their root is that of a weak prior


@dataclass(frozen=True)
class Grouping:
    """A term whose effects vary by level: by the labels of some columns, or by time."""

    name: str
    levels: tuple[str, ...]  # of a series term, the labels of its series
    terms: tuple[str, ...]  # the effects that each level has
    sets: tuple[range, ...]  # of the terms that are correlated; an intercept comes first in its set
    shift: Vector  # taken from each column before fitting
    known_sd: float = 0.0  # of an intercept that is in no set, in the unit of η
    labels: tuple[str, ...] = ()  # of each term's predictor, as in "zeros". The mean's is "".
    # Among classes, each predictor has the same terms, and this mixes independent effects for them.
    mixing: Matrix | None = None
    # A series term has a level at each point of its timeline. Its prior is the process of this name
    # in `priors.registry`, made with these options. Other groupings' levels are exchangeable.
    timeline: Timeline | None = None
    process: str = ""
    options: Mapping[str, float] = field(default_factory=dict)
    points: str = ""  # its columns of times and series. With the same, a row has the same level.
    # A curve's columns are slopes and give no unit, so this takes standardised effects to its own.
    standardiser: Matrix | None = None

    @property
    def n_levels(self) -> int:
        return len(self.timeline or self.levels)

    @property
    def times(self) -> Timeline:
        """The timeline of a grouping that is known to have one."""
        assert self.timeline is not None
        return self.timeline

    @property
    def term_labels(self) -> tuple[str, ...]:
        return self.labels or ("",) * len(self.terms)

    @property
    def n_distinct_terms(self) -> int:
        """The number of its terms, counting once those that classes each have a copy of."""
        return len(self.terms) if self.mixing is None else len(self.terms) // len(self.mixing)

    def is_intercept(self, term: int) -> bool:
        return self.terms[term] == labelled(self.term_labels[term], INTERCEPT)

    @property
    def to_raw(self) -> Matrix:
        """The matrix that takes effects on the shifted columns to those on the raw ones."""
        matrix = np.eye(len(self.terms))
        for places in self.sets:  # only those beside an intercept are shifted
            matrix[places[0], places] -= self.shift[places]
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
    """The map from coefficients on centred powers to those on raw powers.

    It is raw = (high + low) @ fitted, where `low` holds what rounding took from `high`.
    """

    positions: Indices  # in the coefficient vector, intercept first
    high: Matrix
    low: Matrix

    def apply(self, coefficients: Array) -> Array:
        raw = coefficients.copy()
        raw[self.positions] = self.high @ coefficients[self.positions]
        return raw

    def apply_doubled(self, high: Vector, low: Vector) -> Vector:
        """Apply it in doubled precision, to the coefficients high + low."""
        part, part_low = high[self.positions], low[self.positions]
        total, error = doubled.dot(self.high.T, part)
        raw = high + low
        raw[self.positions] = total + (error + self.low @ part + self.high @ part_low)
        return raw


@dataclass(frozen=True)
class Layout:
    """The names, terms and priors of a design's columns.

    A vector of coefficients is [intercept, slopes]. The first is 0 if there is no intercept.
    """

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
    formulas: Mapping[str, Layout] = field(default_factory=dict)  # further ones, by their option
    large: LargeCategory | None = None
    # By the places of two groupings, the first nested in the second: each level's outer level.
    nesting: Callable[[], Mapping[tuple[int, int], Indices]] = dict
    censored: str = ""  # "Surv" or "between"
    strata: tuple[str, ...] = ()  # their labels
    relative: bool = False  # a baseline takes the intercept's place, so that is not reported
    breaks: tuple[float, ...] | None = None  # between the pieces of a baseline hazard
    varying: VaryingRatios | None = None  # the hazard ratios that vary with time
    # The columns after the formula's own: of a baseline's pieces, or of further predictors.
    constants: range = range(0)
    further: tuple[tuple[Layout, slice], ...] = ()  # each of those, and its coefficients' places
    cuts: range = range(0)  # the places of those that are minus a cut point
    response_unit: float = 0.0  # of a response in η's units, where its offset would hide that
    visits: Visits | None = None

    @property
    def noise(self) -> Layout | None:
        return self.formulas.get("noise")

    @property
    def n_slopes(self) -> int:
        return len(self.names)

    @property
    def n_own(self) -> int:
        """The number of slopes that are the formula's, and come before the `constants`."""
        return len(self.names) - len(self.constants)

    @property
    def n_plain(self) -> int:
        """The number of those that come before the smooths' columns."""
        return min(self.smooths[0].columns.start, self.n_own) if self.smooths else self.n_own

    @property
    def plain(self) -> Layout:
        """The same layout without its smooths, its groupings and its further columns."""
        return replace(
            self,
            names=self.names[: self.n_plain],
            smooths=(),
            groups=(),
            varying=None,
            constants=range(0),
            further=(),
            cuts=range(0),
        )

    @property
    def lines(self) -> set[str]:
        """The columns that are only the straight part of a smooth, and mean nothing alone."""
        names = {line for smooth in self.smooths if smooth.columns for line in smooth.lines}
        owners = (owner for owner in self.owners if names & set(owner.name.split(":")))
        return {self.names[column] for owner in owners for column in owner.columns}

    @property
    def in_bases(self) -> set[str]:
        """The columns of a basis or a smooth, none of which can move while the others stay."""
        owners = (owner for owner in self.owners if owner.basis)
        return self.lines | {self.names[column] for owner in owners for column in owner.columns}

    @property
    def paths(self) -> tuple[Grouping, ...]:
        """The groupings whose levels are times."""
        return tuple(group for group in self.groups if group.timeline)

    @property
    def plain_groups(self) -> tuple[Grouping, ...]:
        """The groupings whose levels are exchangeable."""
        return tuple(group for group in self.groups if not group.timeline)

    @property
    def has_scales(self) -> bool:
        """Whether some term has hyperparameters to learn."""
        return bool(self.smooths or self.groups or self.visits)

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the coefficients that are reported."""
        first = [INTERCEPT] if self.intercept and not self.relative else []
        return (*(self.names[cut - 1] for cut in self.cuts), *first, *self.names[: self.n_plain])

    @property
    def reported(self) -> Any:
        """The places in a coefficient vector that `terms` names: a slice, unless it has cuts."""
        plain = slice(0 if self.intercept and not self.relative else 1, self.n_plain + 1)
        return np.r_[self.cuts, plain] if self.cuts else plain

    def raw(self, centred: Array, centre: Vector) -> Array:
        """Return coefficients, on the first axis, as users read them, from those about `centre`."""
        coefficients = centred.copy()
        of_first = slice(self.n_own if self.further else None)
        coefficients[0] -= centred[1:][of_first].T.dot(centre[of_first]).T
        if self.recoding is not None:
            coefficients = self.recoding.apply(coefficients)
        for layout, place in self.further:
            coefficients[place] = layout.raw(centred[place], centre[place.start : place.stop - 1])
        if self.cuts:
            coefficients[self.cuts] = -coefficients[self.cuts]
            if self.relative:
                coefficients[self.cuts] -= coefficients[0]
        return coefficients

    def mixed_rows(self, centre: Vector) -> tuple[Indices, Matrix]:
        """Return the places and the weights of raw coefficients that mix several centred ones."""
        if self.further:
            return np.arange(len(centre) + 1), self.raw(np.eye(len(centre) + 1), centre)
        positions = np.zeros(1, np.intp) if self.recoding is None else self.recoding.positions
        rows = np.zeros((len(positions), self.n_slopes + 1))
        rows[:, positions] = 1.0 if self.recoding is None else self.recoding.high
        rows[:, 1:] -= rows[:, :1] * centre
        return positions, rows
