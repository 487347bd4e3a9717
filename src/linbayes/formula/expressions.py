"""The expressions that a factor may be: a column, or functions and arithmetic of columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
CENSORED = ("Surv", "between")
LABELLERS = ("C", "strata")
SMOOTHS = ("s", "s:", "te")
SERIES = "in time"  # the op of any term f(t | g) whose effects follow a process in time
GROUPINGS = ("|", SERIES)  # what effects vary by: levels, or times
STANDARDISERS = ("center", "scale")


@dataclass(frozen=True)
class Node:
    """Two nodes are the same if they read the same."""

    text: str
    op: str = field(compare=False)  # "column", "number", "text", "()", an operator or a function
    children: tuple[Node, ...] = field(default=(), compare=False)
    value: Any = field(default=None, compare=False)
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    height: int = field(default=1, compare=False)

    @property
    def name(self) -> str:
        """As a term is called: a bare column needs no backticks."""
        return str(self.value) if self.op in ("column", "|") else self.text

    @property
    def bare(self) -> Node:
        """Without the wrappers that change nothing."""
        return self.children[0].bare if self.op in ("I", "()") else self

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    def columns(self) -> list[str]:
        return [node.value for node in self.walk() if node.op == "column"]


def column_node(name: str) -> Node:
    plain = name.replace(".", "_").isidentifier()
    return Node(name if plain else f"`{name}`", "column", value=name)


def branch(text: str, op: str, *children: Node, **options: Any) -> Node:
    return Node(text, op, children, None, options, 1 + max(child.height for child in children))


def grouping_node(columns: tuple[Node, ...]) -> Node:
    """Its text sets it apart from a category of the same column, whose levels are frozen."""
    text, name = (
        ":".join(parts) for parts in zip(*((c.text, c.name) for c in columns), strict=True)
    )
    return Node(f"| {text}", "|", columns, name)
