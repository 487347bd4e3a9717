"""The `Term` protocol, and its simplest member: a number."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.common.columns import Chunk, Kind
from linbayes.core.summaries.layout import SmoothColumns
from linbayes.core.summaries.timeline import Timeline
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import STANDARDISERS, Node
from linbayes.formula.powers import Powers


@dataclass(frozen=True)
class Learned:
    """What the terms took from the data at the first fit."""

    kinds: Mapping[str, Kind]
    levels: Mapping[str, tuple[str, ...]]  # by expression, baseline first
    extents: Mapping[str, Extent]
    centred: Collection[Node] = ()  # the terms that may recode their columns about the mean
    timelines: Mapping[str, Timeline] = field(default_factory=dict)
    ahead: Mapping[str, Collection[Any]] = field(default_factory=dict)  # new points, by series term
    origins: Mapping[str, float] = field(default_factory=dict)  # by factor, where it is not 0
    basis_sizes: Mapping[str, int] = field(default_factory=dict)  # of the smooths that grew
    rough_smooths: Mapping[str, float] = field(default_factory=dict)  # see `Design`
    continuations: Mapping[str, list[float]] = field(default_factory=dict)  # likewise


class Entries(NamedTuple):
    """Each row's values, and which of the term's columns they belong in."""

    values: Matrix
    places: Indices
    low: Matrix | None = None  # what rounding took from the values


def numbers_as_entries(values: Vector) -> Entries:
    return Entries(values[:, None], np.zeros((1, 1), np.intp))


@dataclass(frozen=True)
class Term:
    """One factor of a formula. As it stands, it is a number: one column, with the usual prior."""

    node: Node
    learned: Learned = field(compare=False)

    arguments: ClassVar[tuple[str, ...]] = ()  # those of its function, after the first
    n_inputs: ClassVar[int] = 1  # the expressions that come before those
    basis: ClassVar[bool] = False  # its columns mean nothing one at a time
    whitened: ClassVar[bool] = False  # its default prior takes its columns together
    indexed: ClassVar[bool] = False  # a row fills only some of its columns

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        """The arguments with their defaults filled in. Bad ones are refused."""
        return options

    @staticmethod
    def implied(node: Node) -> list[tuple[Node, ...]]:
        """The plain terms that come with it."""
        return []

    def ranged(self) -> list[str]:
        """The columns whose values can lie outside the training rows."""
        return self.node.columns()

    def smooths(self, start: int) -> list[SmoothColumns]:
        """Its priors with a scale to learn, if its columns start at `start`."""
        return []

    def measured(self) -> list[Node]:
        """The expressions whose mean, sd and range it needs."""
        return standardised(self.node)

    def smoothed(self) -> list[Node]:
        """Those of them that it places knots along."""
        return []

    def parts(self) -> list[Term]:
        """The terms of one number that it is a product of."""
        return [self]

    def argument(self) -> Node | None:
        """The one number that its columns are functions of. None if they are of labels."""
        return self.node

    def pace(self, x: Vector) -> Vector | float:
        """At these values of that number: one over the move that changes its columns by much."""
        return 1 / (float(np.abs(x).max()) or math.inf)

    def labelled(self) -> list[Node]:
        """The expressions whose levels it needs."""
        return []

    @property
    def levels(self) -> tuple[str, ...]:
        """Those of a category, which an interaction may code with or without the baseline."""
        return ()

    @property
    def width(self) -> int:
        return 1

    @property
    def degree(self) -> int:
        """The highest power, if its columns are the powers of one number, and otherwise 0."""
        return int(type(self) is Term)

    @property
    def origin(self) -> float | None:
        """What is taken from that number before fitting, if anything."""
        return self.learned.origins.get(self.node.text)

    @property
    def filled(self) -> int:
        """The most entries that a row can have."""
        return self.width

    def names(self) -> list[str]:
        name = self.node.name
        return [f"{name}[{at + 1}]" for at in range(self.width)] if self.basis else [name]

    def entries(self, chunk: Chunk) -> Entries:
        values = evaluate.term_values(self.node, chunk, self.learned.extents)
        return numbers_as_entries(values if self.origin is None else values - self.origin)

    def recoding(self, start: int) -> Powers | None:
        """How its fitted columns, from design column `start` on, stand for the reported ones."""
        return None


class Offset(Term):
    """A number whose coefficient is 1."""

    def ranged(self) -> list[str]:
        return []

    def argument(self) -> Node:
        return self.node.children[0]

    def entries(self, chunk: Chunk) -> Entries:
        return numbers_as_entries(
            evaluate.term_values(self.argument(), chunk, self.learned.extents)
        )


def standardised(node: Node) -> list[Node]:
    """The arguments of center() and scale() within an expression."""
    return [part.children[0] for part in node.walk() if part.op in STANDARDISERS]


def whole(value: Any, what: str, most: int, least: int = 1) -> int:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most:,}.")
    return value
