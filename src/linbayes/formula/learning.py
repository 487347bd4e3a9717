"""A pass before the fit learns the levels, ranges and moments that a formula needs, if any."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk, Kind
from linbayes.core.summaries.scatter import ColumnScatter
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node
from linbayes.formula.knots import Counts, with_quantiles
from linbayes.formula.medians import learned_medians
from linbayes.formula.terms.smooth import MOST_KNOTS
from linbayes.formula.terms.term import standardised
from linbayes.parallel.parts import Parts

MAX_LEVELS = 20_000
MAX_GROUPS = 2_000_000
_MOST_CURVES_BY_NUMBER = 8


def _extent(tally: ColumnScatter, distinct: int) -> Extent:
    """Turn a column's tally into its mean, standard deviation and range."""
    divisor = tally.weight - 1 if tally.weight > 1.5 else tally.weight
    return Extent(tally.mean, math.sqrt(tally.squares / divisor), tally.low, tally.high, distinct)


@dataclass(frozen=True)
class Wanted:
    """This lists the expressions that a survey is to learn about."""

    measured: list[Node]  # for their extents
    smoothed: list[Node]  # those measured that may need quantiles
    labelled: list[Node]  # for their levels
    undecided: Node | None = None  # a response that may be a class
    splitting: Mapping[Node, Node] = field(default_factory=dict)  # a numeric `by` -> its smooth

    def __bool__(self) -> bool:
        return bool(self.measured or self.labelled or self.undecided)

    def checked(self, node: Node, levels: set[str]) -> set[str]:
        """Return a node's levels, or raise an error if there are too many."""
        if node in self.splitting and len(levels) > _MOST_CURVES_BY_NUMBER:
            _require_whole(self.splitting[node], node, levels)
        if node.op == "|" and len(levels) > MAX_GROUPS:
            raise InputError(
                f"{node.name} has more than {MAX_GROUPS:,} groups, which is the limit."
            )
        if node.op != "|" and len(levels) > MAX_LEVELS:
            raise InputError(
                f"{node.name} has more than {MAX_LEVELS:,} levels, which is the limit. If it is "
                f'an identifier, leave it out: "- {node.text}".'
            )
        return levels


def _require_whole(smooth: Node, by: Node, levels: set[str]) -> None:
    """Refuse a smooth's `by` that has many values, unless they are all whole numbers."""
    if all(label.removeprefix("-").isdecimal() for label in levels):
        return
    x, z = smooth.children[0].text, by.text
    raise InputError(
        f"In {smooth.text}, by takes labels, and {z} is a measurement: it has over "
        f"{_MOST_CURVES_BY_NUMBER} values, not all whole numbers. For a slope in {z} that changes "
        f"with {x}, write s({x}) + s({x}):{z}. For a curve at each value, "
        f"store {z} as text."
    )


@dataclass(frozen=True)
class Survey:
    """A survey holds what a pass has learned from some rows. Surveys of two parts can be merged."""

    n_rows: int
    tallies: dict[str, ColumnScatter]  # by the text of each measured expression
    levels: dict[Node, set[str]]
    few_values: set[float]  # of the response, until there are three
    distinct: dict[str, Vector] = field(default_factory=dict)  # until a smooth has enough


def _merged(wanted: Wanted, left: Survey, right: Survey) -> Survey:
    """Merge the surveys of two sets of rows, and check the number of levels again."""
    return Survey(
        left.n_rows + right.n_rows,
        {text: tally.merge(right.tallies[text]) for text, tally in left.tallies.items()},
        {
            node: wanted.checked(node, levels | right.levels[node])
            for node, levels in left.levels.items()
        },
        set(sorted(left.few_values | right.few_values)[:3]),
        {
            text: _some_distinct(np.append(values, right.distinct[text]))
            for text, values in left.distinct.items()
        },
    )


def _some_distinct(values: Vector) -> Vector:
    """Return up to MOST_KNOTS + 1 distinct values, sorting all only if the first are too few."""
    first = np.unique(values[: 4 * MOST_KNOTS])
    return (first if len(first) > MOST_KNOTS else np.unique(values))[: MOST_KNOTS + 1]


def survey(
    rows: Parts[Chunk], kinds: Mapping[str, Kind], counts: Counts, wanted: Wanted
) -> tuple[Survey | None, dict[str, Extent]]:
    """Survey the rows, and return the survey with each measured expression's extent.

    The survey is None if no row counts. The argument of a center() or scale() within another
    expression is learned first, in a pass of its own, and medians before that.
    """
    counted = rows.map(partial(_rows_that_count, counts))
    medians = [node for node in wanted.measured if node.op == "median"]
    extents = learned_medians(counted, counts, medians)

    def ready(node: Node | None) -> bool:
        return node is None or all(argument.text in extents for argument in standardised(node))

    while True:
        waiting = [node for node in wanted.measured if node.text not in extents]
        is_last_pass = all(map(ready, [*waiting, *wanted.labelled, wanted.undecided]))
        this_pass = Wanted([node for node in waiting if ready(node)], [], [])
        if is_last_pass:
            this_pass = replace(wanted, measured=waiting)
        work = partial(_survey_chunk, kinds, counts, dict(extents), this_pass)
        surveyed = rows.fold(work, partial(_merged, this_pass))
        if surveyed is None:
            return None, extents
        extents |= {
            text: _extent(tally, len(surveyed.distinct[text]))
            for text, tally in surveyed.tallies.items()
        }
        if is_last_pass:
            return surveyed, with_quantiles(counted, counts, wanted.smoothed, extents)


def _rows_that_count(counts: Counts, chunk: Chunk) -> Chunk | None:
    """Drop the rows that count for nothing, as those with no trials do. Return None if all go."""
    weight = counts(chunk)
    rows = chunk if weight is None else chunk.filter(weight > 0)
    return rows if len(rows) else None


def _survey_chunk(
    kinds: Mapping[str, Kind],
    counts: Counts,
    extents: Mapping[str, Extent],
    wanted: Wanted,
    all_rows: Chunk,
) -> Survey | None:
    """Survey one chunk, given the extents that earlier passes have learned."""
    if (chunk := _rows_that_count(counts, all_rows)) is None:
        return None
    few_values = []
    if wanted.undecided is not None:
        few_values = np.unique(evaluate.numbers(wanted.undecided, chunk, extents))[:3].tolist()
    weight = counts(chunk)
    values = {node.text: evaluate.numbers(node, chunk, extents) for node in wanted.measured}
    return Survey(
        len(chunk),
        {text: ColumnScatter.of(numbers, weight) for text, numbers in values.items()},
        {
            node: wanted.checked(node, evaluate.categories(node, chunk, extents, kinds).present())
            for node in wanted.labelled
        },
        set(few_values),
        {text: _some_distinct(numbers) for text, numbers in values.items()},
    )
