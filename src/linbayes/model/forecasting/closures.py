"""The values of a regressor at which a series is always 0, as when a flag says that it is shut."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Mask
from linbayes.common.columns import Chunk
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.nulls import Nullable
from linbayes.model.forecasting.histories import History, Question

_ALWAYS = 0.975  # the share of zeros, beyond which an interval would hold nothing else
_BY_CHANCE = 1e-4  # of so many zeros, were they as common as in the other rows


class Closure(NamedTuple):
    node: Node
    value: float | str

    def holds(self, question: Question, rows: Chunk) -> Mask:
        has_value, values = _values(question, self.node, rows)
        holds = np.zeros(len(rows), bool)
        holds[has_value] = values == self.value
        return holds


def _values(question: Question, node: Node, rows: Chunk) -> tuple[Mask, Array]:
    """Return which rows have a value of a regressor, and those values."""
    has_value = Nullable.of([node]).complete(rows, node.columns())
    rows = rows.take(has_value)
    if not evaluate.is_categorical(node, question.kinds):
        return has_value, evaluate.numbers(node, rows, {})
    found = evaluate.categories(node, rows, {}, question.kinds)
    return has_value, np.array(found.labels, object)[found.codes]


def closures_of(question: Question, history: History) -> Iterator[Closure]:
    """Yield each level, either value of a flag, or a number's 0, that leaves the response at 0."""
    history = history[~np.isnan(history.y)]
    if not (history.y == 0).any():
        return
    for node in question.regressors:
        has_value, values = _values(question, node, history.others)
        is_zero, distinct = history.y[has_value] == 0, np.unique(values).tolist()
        for value in distinct if values.dtype == object or len(distinct) == 2 else [0.0]:
            here, elsewhere = is_zero[values == value], is_zero[values != value]
            usual = (elsewhere.sum() + 0.5) / (len(elsewhere) + 1)
            if usual ** here.sum() < _BY_CHANCE and here.mean() >= _ALWAYS:
                yield Closure(node, value)
