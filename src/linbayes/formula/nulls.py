"""This module says which rows a formula can use, when `coalesce` fills some empty cells."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Mask
from linbayes.common.columns import Chunk, Kind
from linbayes.errors import InputError
from linbayes.formula.expressions import Node
from linbayes.formula.functions import ACCEPTING_NULLS


def has_value(node: Node, chunk: Chunk) -> Mask:
    """Return the rows in which an expression is not empty. A column yet to be set is not."""
    if node.op == "column":
        return chunk.complete([node.value] if node.value in chunk.columns else [])
    if not node.children:
        return np.ones(len(chunk), dtype=bool)
    by_child = np.array([has_value(child, chunk) for child in node.children])
    return np.asarray(by_child.any(axis=0) if node.op in ACCEPTING_NULLS else by_child.all(axis=0))


def needed_parts(node: Node) -> Iterator[Node]:
    """Yield the columns and the outermost calls that accept nulls, which must each have a value."""
    if node.op == "column" or node.op in ACCEPTING_NULLS:
        yield node
    else:
        for child in node.children:
            yield from needed_parts(child)


def require_no_text(nodes: Iterable[Node], kinds: Mapping[str, Kind], digits: set[str]) -> None:
    """Refuse a column of text, unless it holds `digits`, as an argument that may be empty."""
    for call in (part for node in nodes for part in node.walk() if part.op in ACCEPTING_NULLS):
        for argument in (child.bare for child in call.children if child.bare.op == "column"):
            if kinds[argument.value] == "text" and argument.value not in digits:
                raise InputError(
                    f"{call.op}() takes numbers and dates, and {argument.name} holds text. Give "
                    "its empty cells a label in the table, or compare it with one, as in "
                    f'{call.op}({argument.text} == "a word", 0).'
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
        within = Nullable(frozenset(name for call in calls for name in call.columns()), calls)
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
