"""This module finds the columns that a formula takes as they come."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from linbayes.formula.expressions import LABELLERS, STANDARDISERS, Node
from linbayes.formula.terms.kinds import TERMS


def plain_columns(nodes: Sequence[Node]) -> Iterator[str]:
    """Yield the columns that no I(), C() or arithmetic declares to be numbers or levels."""
    for node in nodes:
        if node.op == "column":
            yield node.value
        elif node.op in (*TERMS, *STANDARDISERS) and node.op not in (*LABELLERS, "|"):
            yield from plain_columns(node.children)
