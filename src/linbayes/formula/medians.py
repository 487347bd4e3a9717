"""`fill(x)` learns the median of x among the training rows that have it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.core.summaries.quantiles import Bins, quantiles_of_each
from linbayes.formula import evaluate
from linbayes.formula.evaluate import Extent
from linbayes.formula.expressions import Node
from linbayes.formula.knots import Counts
from linbayes.formula.nulls import has_value
from linbayes.parallel.parts import Parts


def learned_medians(
    rows: Parts[Chunk], counts: Counts, medians: Sequence[Node]
) -> dict[str, Extent]:
    """Return the extent of each median, which is a constant. One within another is learned first.

    An expression that no row has is given 0. Its term is then constant, and the fit says so.
    """
    if not medians:
        return {}
    inner = (part for median in medians for part in median.value.walk() if part.op == "median")
    extents = learned_medians(rows, counts, list(dict.fromkeys(inner)))

    def count(nodes: Sequence[Node], edges: Mapping[int, Vector]) -> dict[int, Bins]:
        return rows.fold(partial(_bins, counts, extents, nodes, dict(edges)), _merged) or {}

    whole = count(medians, dict.fromkeys(range(len(medians)), np.array([-np.inf])))
    ranges = {medians[at]: (b.lows[0], b.highs[0]) for at, b in whole.items() if b.weights[0] > 0}
    found = quantiles_of_each(partial(count, list(ranges)), list(ranges.values()), np.array([0.5]))
    values = dict.fromkeys(medians, 0.0)
    values |= {median: float(value[0]) for median, value in zip(ranges, found, strict=True)}
    return extents | {node.text: Extent(x, 0.0, x, x, 1) for node, x in values.items()}


def _bins(
    counts: Counts,
    extents: Mapping[str, Extent],
    medians: Sequence[Node],
    edges: Mapping[int, Vector],
    chunk: Chunk,
) -> dict[int, Bins]:
    """Count the values that a chunk has of each median's argument, between its edges."""
    weight = counts(chunk)
    bins = {}
    for at, its_edges in edges.items():
        argument = medians[at].value
        present = has_value(argument, chunk)
        values = evaluate.numbers_where(present, argument, chunk, extents)
        bins[at] = Bins.of(its_edges, values, None if weight is None else weight[present])
    return bins


def _merged(left: dict[int, Bins], right: dict[int, Bins]) -> dict[int, Bins]:
    return {at: bins.merge(right[at]) for at, bins in left.items()}
