"""`flex(x)` is any function of a column, or of two or three, and `fixed(x)` the same unshrunk.

Both take numbers and categories alike, with their empty cells and new levels.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from linbayes.common.arrays import Array, Mask, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.core.priors.flexible import FLEX, FlexibleBasis
from linbayes.core.summaries.layout import SmoothColumns
from linbayes.core.summaries.margin import MOST_LEVELS, Margin
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.nulls import has_value
from linbayes.formula.terms.term import Entries, Learned, Term, whole


def labels_with_holes(node: Node, chunk: Chunk, learned: Learned) -> Categories:
    """Evaluate an expression as labels, with a code of -1 where it is empty."""
    present = has_value(node, chunk)
    values = evaluate.categories(node, chunk.filter(present), learned.extents, learned.kinds)
    codes = np.full(len(chunk), -1)
    codes[present] = values.codes
    return Categories(codes, values.labels)


def numbers_with_holes(node: Node, chunk: Chunk, learned: Learned) -> Vector:
    """Evaluate an expression as numbers, with NaN where it is empty."""
    present = has_value(node, chunk)
    if present.all():
        return evaluate.term_values(node, chunk, learned.extents)
    values = np.full(len(chunk), np.nan)
    values[present] = evaluate.term_values(node, _rows_of(node, chunk, present), learned.extents)
    return values


def _rows_of(node: Node, chunk: Chunk, wanted: Mask) -> Chunk:
    """Return some rows of only the columns that an expression may read, which spares a copy."""
    names = {*node.columns(), *map(evaluate.shifted_name, node.walk())} & chunk.columns.keys()
    columns = {name: chunk.columns[name] for name in names}
    return Chunk(columns, chunk.numbers, chunk.where).filter(wanted)


class Axis(Term):
    """An axis is one input of a flexible term. It has no columns of its own."""

    @property
    def margin(self) -> Margin:
        return self.learned.margins[self.node.text]

    @property
    def is_category(self) -> bool:
        return evaluate.is_categorical(self.node.bare, self.learned.kinds)

    def argument(self) -> Node | None:
        return None if self.is_category else self.node

    def pace(self, x: Vector) -> Vector | float:
        knots = self.margin.knots
        if len(knots) < 2:
            return 0.0
        gaps = np.diff(knots)[np.searchsorted(knots[1:-1], x)]
        return np.asarray(1 / gaps)

    def values(self, chunk: Chunk) -> Vector:
        """Return each row's number or, for a category, the number of its slot. A hole is NaN."""
        if not self.is_category:
            return numbers_with_holes(self.node, chunk, self.learned)
        values, known = labels_with_holes(self.node, chunk, self.learned), self.margin.labels
        slots = evaluate.label_places(values.labels, {label: at for at, label in enumerate(known)})
        return np.append(np.where(slots < 0, len(known), slots), np.nan)[values.codes]


class Flex(Term):
    """A flexible term has one learned scale, which shrinks all of it, and so can remove it."""

    arguments = ("k",)
    most_inputs = 3
    basis = True
    shrunk: ClassVar[bool] = True

    @staticmethod
    def checked(options: dict[str, Any]) -> dict[str, Any]:
        if "k" in options:
            whole(options["k"], "k, the number of functions,", MOST_LEVELS, least=0)
        return options

    @cached_property
    def axes(self) -> list[Axis]:
        return [Axis(child, self.learned) for child in self.node.children]

    def parts(self) -> list[Term]:
        return list(self.axes)

    def range_checked_columns(self) -> list[str]:
        return [name for axis in self.axes if not axis.is_category for name in axis.node.columns()]

    @cached_property
    def functions(self) -> FlexibleBasis:
        margins = [axis.margin for axis in self.axes]
        k, unseen = self.node.options.get("k"), self.learned.hole_sizes.get(self.node.text, 1.0)
        if k == 0 and (len(margins) > 1 or not self.shrunk):
            raise InputError(f"{self.node.text} needs a k of 1 or more. Only flex(x) takes 0.")
        return FlexibleBasis.of(margins, k, shrunk=self.shrunk, unseen=unseen)

    @property
    def margins(self) -> tuple[Margin, ...]:
        """The slots along each axis of `table`."""
        return self.functions.margins

    @property
    def extends(self) -> bool:
        """Whether it goes on in a line beyond a number's knots. Otherwise it levels off."""
        return self.functions.extends

    @property
    def is_curve(self) -> bool:
        """Whether it is a function of one number that has over two values."""
        has_knots = len(self.margins) == 1 and len(self.margins[0].knots) > 2
        return has_knots and not self.node.is_only_doubt

    def grid(self, n: int) -> Vector:
        """Return n points over a curve's range, which lie closer where the knots do."""
        knots = self.margins[0].knots
        return np.interp(np.linspace(0, len(knots) - 1, n), np.arange(len(knots)), knots)

    def table(self, slopes: Vector) -> Array:
        """Return the term's value at every combination of slots, given its columns' slopes."""
        return self.functions.table(slopes)

    def on_margin(self, flex: Node, margin: Margin, slopes: Vector) -> Vector:
        has_same_input = self.node.children == flex.children
        return self.table(slopes) if has_same_input else np.zeros(len(margin.shares))

    @property
    def width(self) -> int:
        return self.functions.width

    def smooths(self, start: int) -> list[SmoothColumns]:
        name, columns = self.node.name, range(start, start + self.width)
        return [SmoothColumns(name, columns, np.eye(self.width), (name,), (), kind=FLEX)]

    def entries(self, chunk: Chunk) -> Entries:
        columns = self.functions.columns([axis.values(chunk) for axis in self.axes])
        return Entries(columns.T, np.arange(self.width)[None])


class Fixed(Flex):
    """A fixed term has plain columns, with the weak prior that any slope has."""

    basis = shrunk = False

    def smooths(self, start: int) -> list[SmoothColumns]:
        return []

    def names(self) -> list[str]:
        """Name a slope, and a level's contrast, as the bare column's would be."""
        numbered = [f"{self.node.name}[{at + 1}]" for at in range(self.width)]
        axis, *others = self.axes
        if others:
            return numbered
        name, margin = axis.node.name, axis.margin
        first = [f"{name}[T.{label}]" for label in margin.labels[1:]] if margin.labels else [name]
        last = [f"isna({axis.node.text})"] if margin.has_holes and margin.varies else []
        return [*(first + numbered[len(first) :])[: self.width - len(last)], *last]
