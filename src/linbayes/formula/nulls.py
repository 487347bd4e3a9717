"""This module says which rows a formula can use, when `fill` or the like covers empty cells."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Mask
from linbayes.common.columns import Chunk, Kind
from linbayes.errors import InputError
from linbayes.formula.expressions import Node
from linbayes.formula.functions import ACCEPTING_NULLS


def hole_name(column: str) -> str:
    """Name the column that marks another's empty cells, once they hold values to be drawn at."""
    return f" hole in {column}"


def has_value(node: Node, chunk: Chunk) -> Mask:
    """Return the rows in which an expression is not empty. A column yet to be set is not."""
    if node.op == "column":
        if (holes := chunk.columns.get(hole_name(node.value))) is not None:
            return np.asarray(holes) == 0
        return chunk.complete([node.value] if node.value in chunk.columns else [])
    if not node.children or node.is_null_flag or node.fills_with_label or node.is_flexible:
        return np.ones(len(chunk), dtype=bool)
    by_child = np.array([has_value(child, chunk) for child in node.children])
    return np.asarray(by_child.any(axis=0) if node.op in ACCEPTING_NULLS else by_child.all(axis=0))


def needed_parts(node: Node) -> Iterator[Node]:
    """Yield the columns and the outermost calls that accept nulls, which must each have a value."""
    if node.op == "column" or node.op in ACCEPTING_NULLS or node.is_flexible:
        yield node
    else:
        for child in node.children:
            yield from needed_parts(child)


def require_no_text(nodes: Iterable[Node], kinds: Mapping[str, Kind], digits: set[str]) -> None:
    """Refuse a column of text, unless it holds `digits`, as an argument that may be empty."""
    for call in (part for node in nodes for part in node.walk() if part.op in ACCEPTING_NULLS):
        if call.is_null_flag or call.fills_with_label:
            continue
        for argument in (child.bare for child in call.children):
            name = argument.value if argument.is_column else None
            holds_text = name is not None and kinds[name] == "text" and name not in digits
            if holds_text or (call.op == "fill" and argument.labels):
                raise InputError(
                    f"{call.text} takes numbers and dates, and {argument.name} holds text. To give "
                    f'its empty cells a label, write fill({argument.text}, "missing").'
                )


def require_holes(nodes: Iterable[Node], nullable: Nullable) -> None:
    """Refuse an isna(x) that could never be true, as every row that is used must have x."""
    for flag in (part for node in nodes for part in node.walk() if part.is_null_flag):
        if nullable.columns.isdisjoint(flag.columns()):
            x = flag.children[0].text
            raise InputError(
                f"{flag.text} would never be true, as the formula also needs a value of {x}. "
                f'Write fill({x}) for its other uses, or fill({x}, "missing") for a category.'
            )


@dataclass(frozen=True)
class Nullable:
    """This holds the columns that a usable row may lack, and the calls that must have a value."""

    columns: frozenset[str] = frozenset()
    calls: tuple[Node, ...] = ()

    @staticmethod
    def of(nodes: Iterable[Node]) -> Nullable:
        """Find the columns that these expressions read only within calls that accept nulls."""
        parts = dict.fromkeys(part for node in nodes for part in needed_parts(node))
        calls = tuple(part for part in parts if part.op != "column")
        columns = frozenset(name for call in calls for name in call.columns())
        within = Nullable(columns, tuple(call for call in calls if not call.is_flexible))
        return within.without(part.value for part in parts if part.op == "column")

    @staticmethod
    def shared(formulas: Sequence[tuple[Nullable, Iterable[str]]]) -> Nullable:
        """Combine what several formulas may lack. Each comes with all the columns it reads."""
        columns = frozenset(name for nullable, _ in formulas for name in nullable.columns)
        calls = tuple(dict.fromkeys(call for nullable, _ in formulas for call in nullable.calls))
        needed = (
            name for nullable, names in formulas for name in names if name not in nullable.columns
        )
        return Nullable(columns, calls).without(needed)

    @property
    def set_aside(self) -> frozenset[str]:
        """The columns whose holes are flagged or get a constant, and not another column's value."""
        shared = (call for call in self.calls if any(c.columns() for c in call.children[1:]))
        return self.columns - {name for call in shared for name in call.columns()}

    def without(self, needed: Iterable[str | None]) -> Nullable:
        """Return a copy in which these columns must have values, as they have another use."""
        return replace(self, columns=self.columns - set(needed))

    def complete(self, chunk: Chunk, names: Iterable[str] | None = None) -> Mask:
        """Return the rows that have all that is needed of these columns, or of all columns."""
        wanted = set(chunk.columns if names is None else names)
        complete = chunk.complete(wanted - self.columns)
        for call in self.calls:
            if wanted & self.columns & set(call.columns()):
                complete &= has_value(call, chunk)
        return complete
