"""This module defines `Term`, which is a plain number and the base of every other kind."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk, Kind
from linbayes.core.summaries.event_spread import EventSpread
from linbayes.core.summaries.layout import SmoothColumns
from linbayes.core.summaries.margin import Margin
from linbayes.core.summaries.timeline import Timeline
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import LEARNED, Node
from linbayes.formula.holiday_calendar import HolidayCalendar
from linbayes.formula.powers import Powers

Point = tuple[str, float]
"""A point is the label of a series, and a time."""


@dataclass(frozen=True)
class Learned:
    """This holds what the terms took from the data at the first fit."""

    kinds: Mapping[str, Kind]
    levels: Mapping[str, tuple[str, ...]]  # by expression, baseline first
    extents: Mapping[str, Extent]
    centred: Collection[Node] = ()  # the terms that may recode their columns about the mean
    timelines: Mapping[str, Timeline] = field(default_factory=dict)
    ahead: Mapping[str, Collection[Point]] = field(default_factory=dict)  # new points, by series
    origins: Mapping[str, float] = field(default_factory=dict)  # by factor, where it is not 0
    basis_sizes: Mapping[str, int] = field(default_factory=dict)  # of the smooths that grew
    rough_smooths: Mapping[str, float] = field(default_factory=dict)  # see `Design`
    continuations: Mapping[str, list[float]] = field(default_factory=dict)  # likewise
    calendars: Mapping[str, HolidayCalendar] = field(default_factory=dict)  # by holiday term
    margins: Mapping[str, Margin] = field(default_factory=dict)  # by input of a flexible term
    hole_sizes: Mapping[str, float] = field(default_factory=dict)  # see `Design`
    events: EventSpread | None = None  # where a hazard ratio varies with time


class Entries(NamedTuple):
    """These are a term's values in each row, and which of the term's columns they belong in.

    `values` is (rows, entries). `places` broadcasts against it, so rows may share their places.
    """

    values: Matrix
    places: Indices
    low: Matrix | None = None  # what rounding took from the values


def numbers_as_entries(values: Vector) -> Entries:
    """Return the entries of a term that has one column."""
    return Entries(values[:, None], np.zeros((1, 1), np.intp))


@dataclass(frozen=True)
class Term:
    """A term codes one factor of a formula as columns.

    This base class is a number: one column, with the usual prior. Other kinds override what
    differs.
    """

    node: Node
    learned: Learned = field(compare=False)

    arguments: ClassVar[tuple[str, ...]] = ()  # those of its function, after the first
    n_inputs: ClassVar[int] = 1  # the expressions that come before those
    most_inputs: ClassVar[int] = 1  # where it may take more than that
    basis: ClassVar[bool] = False  # its columns mean nothing one at a time
    whitened: ClassVar[bool] = False  # its default prior takes its columns together
    indexed: ClassVar[bool] = False  # a row fills only some of its columns

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        """Return the function's arguments with their defaults filled in, and refuse bad ones."""
        return options

    @staticmethod
    def implied(node: Node) -> list[tuple[Node, ...]]:
        """List the plain terms that come with this one, as a line comes with a smooth."""
        return []

    def range_checked_columns(self) -> list[str]:
        """List the data's columns whose values can lie outside the training range."""
        return self.node.columns()

    def smooths(self, start: int) -> list[SmoothColumns]:
        """List the term's priors that have a scale to learn, if its columns begin at `start`."""
        return []

    def measured(self) -> list[Node]:
        """List the expressions whose mean, sd and range the term needs."""
        return standardised(self.node)

    def smoothed(self) -> list[Node]:
        """List the measured expressions that the term places knots along."""
        return []

    def parts(self) -> list[Term]:
        """List the terms, each of one number, that this term is the product of."""
        return [self]

    def argument(self) -> Node | None:
        """Return the one number that the columns are functions of, or None if they code labels."""
        return self.node

    def pace(self, x: Vector) -> Vector | float:
        """Return one over the change in the argument, near x, that moves the columns by much.

        It sets the step of a numerical derivative.
        """
        return 1 / (float(np.abs(x).max()) or math.inf)

    def labelled(self) -> list[Node]:
        """List the expressions whose levels the term needs."""
        return []

    @property
    def levels(self) -> tuple[str, ...]:
        """A category's levels, baseline first. A term that is not a category has none."""
        return ()

    @property
    def width(self) -> int:
        """The number of its columns, before any baseline is dropped."""
        return 1

    @property
    def degree(self) -> int:
        """The highest power, if its columns are the powers of one number, and otherwise 0."""
        return int(type(self) is Term)

    @property
    def origin(self) -> float | None:
        """What is subtracted from its argument before fitting, if anything."""
        return self.learned.origins.get(self.node.text)

    @property
    def filled(self) -> int:
        """The most entries that a row can have."""
        return self.width

    def names(self) -> list[str]:
        """Name each of the term's columns."""
        name = self.node.name
        return [f"{name}[{at + 1}]" for at in range(self.width)] if self.basis else [name]

    def entries(self, chunk: Chunk) -> Entries:
        """Evaluate the term's columns on complete rows."""
        values = evaluate.term_values(self.node, chunk, self.learned.extents)
        return numbers_as_entries(values if self.origin is None else values - self.origin)

    def on_margin(self, flex: Node, margin: Margin, slopes: Vector) -> Vector:
        """Return what it adds at each slot of a flexible term, or 0 if it isn't part of that curve.

        A term of the same one number is part of it where the flexible term has no functions itself.
        """
        (number,), values = flex.children, np.zeros(len(margin.shares))
        reads_it = number.is_column and set(self.node.columns()) == {number.value}
        if flex.is_only_doubt and reads_it and not margin.labels:
            knots = Chunk({number.value: np.array(margin.knots)}, np.arange(len(margin.knots)))
            entries = self.entries(knots)
            values[: len(knots)] = (entries.values * slopes[entries.places]).sum(axis=1)
        return values

    def recoding(self, start: int) -> Powers | None:
        """Return the powers that are fitted from design column `start` on, for a polynomial."""
        return None


class Offset(Term):
    """An offset is a number whose coefficient is fixed at 1."""

    def range_checked_columns(self) -> list[str]:
        return []

    def argument(self) -> Node:
        return self.node.children[0]

    def entries(self, chunk: Chunk) -> Entries:
        return numbers_as_entries(
            evaluate.term_values(self.argument(), chunk, self.learned.extents)
        )


def standardised(node: Node) -> list[Node]:
    """List what an expression must learn first: what it centres or scales, and its medians."""
    learned = (part for part in node.walk() if part.op in LEARNED)
    return [part if part.op == "median" else part.children[0] for part in learned]


def whole(value: object, what: str, most: int, least: int = 1) -> int:
    """Return a whole number from `least` to `most`, or raise an error that calls it `what`."""
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most:,}.")
    return value
