"""The pass before a fit that learns levels, ranges and moments. It runs only if needed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from linbayes.core.common.columns import Chunk, Kind
from linbayes.core.linalg.arrays import Vector
from linbayes.core.summaries.scatter import ColumnScatter
from linbayes.engine.parts import Parts
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node
from linbayes.formula.terms.smooth import MOST_KNOTS
from linbayes.formula.terms.term import standardised

MAX_LEVELS = 20_000
MAX_GROUPS = 2_000_000


def _extent(tally: ColumnScatter, distinct: int) -> Extent:
    divisor = tally.weight - 1 if tally.weight > 1.5 else tally.weight
    return Extent(tally.mean, math.sqrt(tally.squares / divisor), tally.low, tally.high, distinct)


@dataclass(frozen=True)
class Survey:
    n_rows: int
    tallies: dict[str, ColumnScatter]
    levels: dict[Node, set[str]]
    few_values: set[float]  # of the response, until there are three
    distinct: dict[str, Vector] = field(default_factory=dict)  # until a smooth has enough

    def merge(self, other: Survey) -> Survey:
        return Survey(
            self.n_rows + other.n_rows,
            {text: tally.merge(other.tallies[text]) for text, tally in self.tallies.items()},
            {
                node: _within_limit(node, found | other.levels[node])
                for node, found in self.levels.items()
            },
            set(sorted(self.few_values | other.few_values)[:3]),
            {
                text: _some_distinct(np.append(v, other.distinct[text]))
                for text, v in self.distinct.items()
            },
        )


def _some_distinct(values: Vector) -> Vector:
    first = np.unique(values[: 4 * MOST_KNOTS])
    return (first if len(first) >= MOST_KNOTS else np.unique(values))[:MOST_KNOTS]


def _within_limit(node: Node, levels: set[str]) -> set[str]:
    if node.op == "|" and len(levels) > MAX_GROUPS:
        raise InputError(f"{node.name} has more than {MAX_GROUPS:,} groups, which is the limit.")
    if node.op != "|" and len(levels) > MAX_LEVELS:
        raise InputError(
            f"{node.name} has more than {MAX_LEVELS:,} levels, which is the limit. If it is an "
            f'identifier, leave it out: "- {node.text}".'
        )
    return levels


def survey(
    rows: Parts[Chunk],
    kinds: Mapping[str, Kind],
    counts: str | None,
    arguments: list[Node],
    categorical: list[Node],
    undecided: Node | None,
) -> tuple[Survey | None, dict[str, Extent]]:
    """A transform inside another is learned first, in a pass of its own."""
    extents: dict[str, Extent] = {}

    def ready(node: Node) -> bool:
        return all(argument.text in extents for argument in standardised(node))

    while True:
        waiting = [node for node in arguments if node.text not in extents]
        last = all(map(ready, [*waiting, *categorical, *([undecided] if undecided else [])]))
        work = partial(
            _survey_chunk,
            kinds,
            counts,
            dict(extents),
            [node for node in waiting if ready(node)],
            categorical if last else [],
            undecided if last else None,
        )
        found = rows.fold(work, Survey.merge)
        if found is None:
            return None, extents
        extents |= {
            text: _extent(tally, len(found.distinct[text])) for text, tally in found.tallies.items()
        }
        if last:
            return found, extents


def _survey_chunk(
    kinds: Mapping[str, Kind],
    counts: str | None,
    extents: Mapping[str, Extent],
    arguments: list[Node],
    categorical: list[Node],
    undecided: Node | None,
    chunk: Chunk,
) -> Survey:
    weight = None if counts is None else np.asarray(chunk.columns[counts])
    few = (
        []
        if undecided is None
        else np.unique(evaluate.numbers(undecided, chunk, extents))[:3].tolist()
    )
    values = {node.text: evaluate.numbers(node, chunk, extents) for node in arguments}
    return Survey(
        len(chunk),
        {text: ColumnScatter.of(each, weight) for text, each in values.items()},
        {
            node: _within_limit(node, evaluate.categories(node, chunk, extents, kinds).present())
            for node in categorical
        },
        set(few),
        {text: _some_distinct(each) for text, each in values.items()},
    )
