"""Costs that differ by row: a column, or arithmetic of columns in the formula's own grammar."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.common.columns import Chunk, Kind, match_name
from linbayes.core.decision.amounts import UnitLoss
from linbayes.core.decision.loss import Cost, Loss, cost_columns
from linbayes.errors import InputError, quoted
from linbayes.formula import evaluate
from linbayes.formula.describing import is_row_arithmetic
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node, branch, column_node
from linbayes.formula.factor_parser import FactorParser
from linbayes.formula.nulls import Nullable
from linbayes.formula.uses import column_kinds
from linbayes.io.tables import Table


@lru_cache(256)
def _parsed(text: str, columns: tuple[str, ...], owner: str = "The loss") -> Node:
    """Read a cost as the name of a column, or else as arithmetic of columns."""
    named = match_name(text, dict.fromkeys(columns))
    if len(named) == 1:
        return column_node(named[0])
    try:
        parser = FactorParser(text, columns)
        node = parser.expression()
        parser.expect("end", 'an operator such as "+"')
    except InputError as error:
        raise InputError(
            f"{owner} has the cost {quoted(text)}, which is neither a number nor a column of the "
            f"data, nor arithmetic of them. {error}"
        ) from error
    if not is_row_arithmetic(node):
        raise InputError(f"The cost {quoted(text)} must be arithmetic of each row's own values.")
    return node


def cost_kinds(
    texts: Sequence[str], design: Design, table: Table, owner: str = "The loss"
) -> dict[str, Kind]:
    """Return how to read the costs' columns. One that the model uses goes by the model's name."""
    return kinds_of_costs(texts, design.kinds, table, owner)


def kinds_of_costs(
    texts: Sequence[str], used: Mapping[str, Kind], table: Table, owner: str = "The loss"
) -> dict[str, Kind]:
    """Do that for a model that reads the columns `used`."""
    kinds = {
        next(iter(match_name(name, used)), name): kind for name, kind in table.schema.kinds.items()
    }
    nodes = [branch(text, "I", _parsed(text, tuple(kinds), owner)) for text in texts]
    needed = column_kinds(nodes, kinds)
    for name, kind in needed.items():
        if used.get(name) in ("text", "code") and kind not in ("text", "code"):
            raise InputError(
                f"{owner} takes a cost from {name}, which the model uses as a category."
            )
    return needed


def cost_values(cost: Cost, chunk: Chunk) -> Vector:
    """Return a cost's value in each of some complete rows."""
    if not isinstance(cost, str):
        return np.full(len(chunk), float(cost))
    return evaluate.numbers(_parsed(cost, tuple(chunk.columns)), chunk, {})


def unit_costs(loss: UnitLoss, chunk: Chunk) -> Matrix:
    """Return the costs of a unit too little and of one too much: (2, rows), NaN where unknown."""
    complete = has_costs(loss, chunk)
    costs = np.full((2, len(chunk)), np.nan)
    for values, cost in zip(costs, loss.costs[0], strict=True):
        values[complete] = cost_values(cost, chunk.filter(complete))
        if (values <= 0).any():
            first = int((values <= 0).argmax())
            raise InputError(
                f"A unit cost must be above zero, but {cost} is {values[first]:g} in "
                f"{chunk.row(first)}."
            )
    return costs


def has_costs(loss: Loss | UnitLoss, chunk: Chunk) -> Mask:
    """Mark the rows that have every column that the loss takes a cost from."""
    costs = [_parsed(text, tuple(chunk.columns)) for text in cost_columns(loss)]
    return Nullable.of(costs).complete(chunk, (name for node in costs for name in node.columns()))
