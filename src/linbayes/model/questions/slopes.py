"""The rows a little to either side of their value of one column, for an average slope.

Each expression moves along its exact tangent, so no row leaves the domain of a transform.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, dense, or_one
from linbayes.common.columns import Chunk
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.jacobian import slope
from linbayes.formula.terms.term import Term

_STEP = 1e-5  # of the move that changes some term by much
_ANY_STEP = 1e100  # where nothing moves, so that no rounding is multiplied up
_MOST_MOVE = 1e-3  # in the linear predictor, under a curved link


@dataclass(frozen=True)
class Slope:
    """The derivative of each row's mean in one column, as a central difference."""

    design: Design
    column: str
    coefficients: Matrix | None  # of the design's columns, by predictor, if the link is curved
    average: Average | None  # of the training rows

    def versions(self, chunk: Chunk) -> list[tuple[Chunk, Block, Vector]]:
        """Return the rows on each side, their design rows, and what multiplies their means."""
        tangents = {}
        pace = np.zeros(len(chunk))
        for term in (part for whole in self.design.factors.values() for part in whole.parts()):
            node = term.argument()
            if node is not None and self.column in node.columns():
                values, slopes = tangents[node] = self._tangent(node, chunk)
                pace = np.maximum(pace, self._pace(term, values) * np.abs(slopes))
        step = np.where(pace > 0, _STEP / or_one(pace), _ANY_STEP)
        sides = self._sides(chunk, tangents, step)
        if self.coefficients is None:
            return sides
        (_, up, _), (_, down, _) = sides
        moved = dense(up.x[:, self._places] - down.x[:, self._places])
        sizes = (np.abs(moved) @ np.abs(self.coefficients[:, self._places]).T).max(axis=1)
        if sizes.max() <= _MOST_MOVE:
            return sides
        return self._sides(chunk, tangents, step / np.maximum(sizes / _MOST_MOVE, 1.0))

    def _pace(self, term: Term, values: Vector) -> Vector | float:
        """Return one over the move in a number that changes a term's columns by much.

        A plain term steps by its size in training, or small rows would be lost in rounding.
        """
        if type(term) is Term and self.average is not None:
            alone = [piece.start for piece in self.design.coding.pieces if piece.factors == (term,)]
            return term.pace(np.append(values, self.average.slopes[alone]))
        return term.pace(values)

    @cached_property
    def _places(self) -> Indices:
        """The design's columns that hold this one."""
        uses_column = np.zeros(self.design.layout.n_slopes, dtype=bool)
        for piece in self.design.coding.pieces:
            if any(self.column in factor.node.columns() for factor in piece.factors):
                uses_column[piece.start : piece.start + piece.size] = True
        return np.flatnonzero(uses_column)

    def _tangent(self, node: Node, chunk: Chunk) -> tuple[Vector, Vector]:
        """Return an expression's values, and its derivatives in the column."""
        values = evaluate.numbers(node, chunk, self.design.extents)
        slopes = slope(node, self.column, chunk, self.design.extents, jump=0.0)
        if not (finite := np.isfinite(slopes)).all():
            where = evaluate.row_of(node, chunk, int(finite.argmin()))
            raise InputError(
                f"{node.name} has no finite slope in {where}, so {self.column} has no average "
                "slope. Give two values in at."
            )
        return values, slopes

    def _sides(
        self, chunk: Chunk, tangents: dict[Node, tuple[Vector, Vector]], step: Vector
    ) -> list[tuple[Chunk, Block, Vector]]:
        """Return the rows a step up and a step down, with each expression on its tangent."""
        x = np.nan_to_num(np.asarray(chunk.columns[self.column]))  # an empty cell has no slope
        step = (x + np.maximum(step, 4 * np.spacing(np.abs(x)))) - x  # one that x can take exactly
        sides = []
        for signed in (step, -step):
            shifted = {
                evaluate.shifted_name(node): values + signed * slopes
                for node, (values, slopes) in tangents.items()
            }
            side = replace(chunk, columns={**chunk.columns, **shifted})
            sides.append((side, self.design.encode(side), 0.5 / signed))
        return sides
