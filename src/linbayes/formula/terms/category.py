"""A column of labels, a comparison or `C(x)` is coded with one column for each level."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from linbayes.common.columns import Chunk
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.terms.term import Entries, Term


class Category(Term):
    """A category has an indicator for each level. The coding may then drop the baseline's."""

    arguments: ClassVar[tuple[str, ...]] = ("baseline",)
    indexed = True

    def range_checked_columns(self) -> list[str]:
        return []

    def argument(self) -> None:
        return None

    def labelled(self) -> list[Node]:
        return [self.node]

    @property
    def levels(self) -> tuple[str, ...]:
        return self.learned.levels[self.node.text]

    @property
    def width(self) -> int:
        return len(self.levels)

    def names(self) -> list[str]:
        return [f"{self.node.name}[{level}]" for level in self.levels]

    def entries(self, chunk: Chunk) -> Entries:
        values = evaluate.categories(self.node, chunk, self.learned.extents, self.learned.kinds)
        codes = evaluate.level_numbers(self.node.name, values, self.levels, chunk)
        return Entries(np.ones((len(chunk), 1)), codes[:, None])


class Strata(Category):
    """`strata(g)` gives each level a baseline hazard of its own, and adds no columns."""

    arguments = ()
