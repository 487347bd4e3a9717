"""Refusing an update with rows that the model has seen, which it would count twice.

Checksums find whole batches that come again, alone or at either end of a longer table. A sketch
finds many shared rows in any order. New rows can equal old ones too, so each is held against what
chance would give.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Indices, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.common.hashing import HASH_RANGE, Hashes, shortened
from linbayes.core.summaries.blocks import add_each
from linbayes.errors import InputError
from linbayes.model.data.batches import (
    N_COUNTERS,
    N_MADE_UP,
    Batches,
    RowsDigest,
    as_numbers,
    row_hashes,
    sketch_of,
)
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import sample_rows
from linbayes.model.state import State
from linbayes.parallel.parts import Parts

_SURPRISE_BITS = 10.0  # a coincidence of one in a thousand
_ENOUGH_ROWS = 1000  # distinct ones, to judge a coincidence by
_SURE = 5.0  # standard errors of a sketch's estimate
_SAMPLED_ROWS = 5000  # from which the response's values are learned
_REMEDY = (
    "and an update would count them twice. Give only new rows, or refit on all the rows together."
)

Placed = tuple[Chunk, int]
"""Some rows, and the number of those before them."""


def require_unseen(state: State, rows: UsableRows, trace: RowsDigest) -> None:
    """Refuse rows of earlier batches, unless new rows could equal them by chance."""
    batches, names = state.batches, sorted(rows.kinds)
    if batches.sketch is None:
        return
    responses = [name for node in state.design.formula.responses for name in node.columns()]
    placed = rows.parts.numbered(len, _placed)
    for span, n_tried in _repeated_spans(batches, trace, placed, names):
        cells = placed.fold(partial(_cells, names, responses, span), _merge_cells) or Counter()
        # Among many batches of one size, any pair may coincide.
        if _surprise(cells) > _SURPRISE_BITS + 2 * math.log2(n_tried):
            which = "these very rows" if len(span) == trace.n_rows else "some of these rows"
            raise InputError(f"The model has already seen {which} ({len(span):,}), {_REMEDY}")
    n_shared = _n_shared(batches, trace)
    if n_shared and not _are_replicates(batches, trace, rows.parts, names, responses, n_shared):
        raise InputError(f"The model has already seen many of these rows, {_REMEDY}")


def _placed(chunk: Chunk, before: int) -> Placed:
    return chunk, before


def _equal_pairs(left: Vector | Indices, right: Vector | Indices) -> tuple[float, float]:
    """Estimate the pairs of equal rows between two sketches, and give the standard error."""
    left, right = left.astype(float), right.astype(float)
    return float(left @ right), math.sqrt((left @ left) * (right @ right) / N_COUNTERS)


def _repeated_spans(
    batches: Batches, trace: RowsDigest, placed: Parts[Placed], names: list[str]
) -> list[tuple[range, int]]:
    """Find where the table has the checksum of earlier batches, and how many were tried there."""
    assert batches.sketch is not None
    n = trace.n_rows
    alike = batches.runs_of(n)
    if trace.checksum in alike:
        return [(range(n), len(alike))]
    # The sketch rules most runs out, which saves reading a large table again.
    pairs, error = _equal_pairs(batches.sketch, trace.sketch)
    runs = [run for run in batches.outer_runs() if run[0] < min(n, pairs + _SURE * error)]
    if not runs:
        return []
    sizes, checksums = np.array(runs).T
    sums = placed.fold(partial(_head_sums, names, np.append(sizes, n - sizes)), operator.add)
    assert sums is not None
    heads, before_tails = np.split((sums % np.uint64(HASH_RANGE)).astype(np.int64), 2)
    tails = (trace.checksum - before_tails) % HASH_RANGE
    spans = [range(size) for size in sizes[heads == checksums]]
    spans += [range(n - size, n) for size in sizes[tails == checksums]]
    return [(span, 2 * len(runs)) for span in sorted(spans, key=len, reverse=True)]


def _head_sums(names: list[str], lengths: Indices, placed: Placed) -> Hashes:
    """Return these rows' part in the checksums of the table's first rows, for each length."""
    chunk, before = placed
    running = np.append(np.uint64(0), shortened(row_hashes(chunk, names)).cumsum())
    return running[np.clip(lengths - before, 0, len(chunk))]


Cells = Counter[tuple[int, int, bool]]
"""Counts of distinct rows: a row's hash, its response's, and whether that has many digits."""


def _cells(names: list[str], responses: list[str], span: range, placed: Placed) -> Cells:
    """Count the distinct rows, of those that lie within a span of the table."""
    chunk, before = placed
    chunk = chunk.take(slice(max(span.start - before, 0), max(span.stop - before, 0)))
    precise = np.zeros(len(chunk), dtype=bool)
    for name in responses:
        if not isinstance(values := chunk.columns[name], Categories):
            precise |= np.abs(values - values.round(4)) > 1e-9 * np.abs(values)
    hashes = (row_hashes(chunk, columns).tolist() for columns in (names, responses))
    return Counter(zip(*hashes, precise.tolist(), strict=True))


def _merge_cells(left: Cells, right: Cells) -> Cells:
    return Counter(dict(sorted((left + right).items())[:_ENOUGH_ROWS]))


def _surprise(cells: Cells) -> float:
    """Return roughly the bits of surprise if new rows of the same design had the same responses.

    Each distinct row brings the entropy of the response, and a count c brings log2(√c).
    """
    if any(precise for _, _, precise in cells):
        return math.inf
    by_response: Counter[int] = Counter()
    for (_, response, _), count in cells.items():
        by_response[response] += count
    if len(by_response) == 1:
        return 0.0
    shares = np.array(list(by_response.values())) / cells.total()
    return float(-len(cells) * shares @ np.log2(shares) + np.log2(list(cells.values())).sum() / 2)


def _n_shared(batches: Batches, trace: RowsDigest) -> float:
    """Estimate the rows that equal earlier ones beyond chance. It is 0 unless that is sure.

    By Cauchy and Schwarz, the cosine of two independent tables' sketches is at most the share of
    either's squared length that comes from its own repeated rows.
    """
    assert batches.sketch is not None
    tables = (batches.sketch, sum(batches.sizes) + N_MADE_UP), (trace.sketch, trace.n_rows)
    repeated = max(1 - n / max(_equal_pairs(sketch, sketch)[0], n, 1) for sketch, n in tables)
    pairs, error = _equal_pairs(batches.sketch, trace.sketch)
    excess = pairs - repeated * error * math.sqrt(N_COUNTERS)
    return excess if excess > _SURE * error + 2 else 0.0  # small tables err by whole rows


def _are_replicates(
    batches: Batches,
    trace: RowsDigest,
    parts: Parts[Chunk],
    names: list[str],
    responses: list[str],
    n_shared: float,
) -> bool:
    """Say whether the shared rows may be new responses at the earlier rows' predictors.

    Many such rows would have had another response before. So rows are given a neighbouring one,
    and those decoys match earlier rows too: a third as often as the true rows, or more.
    """
    assert batches.sketch is not None
    sampled = sample_rows(parts, _SAMPLED_ROWS)
    assert sampled is not None
    values = as_numbers(sampled[0].columns[responses[0]])
    _, first, counts = np.unique(values, return_index=True, return_counts=True)
    work = partial(_decoys, names, responses, sampled[0].take(first), counts)
    n_decoys, decoys = parts.fold(work, add_each) or (0, 0)
    if not n_decoys:
        return True
    # What they match in their own table is chance.
    earlier = batches.sketch - min(sum(batches.sizes) / trace.n_rows, 1.0) * trace.sketch
    matches, error = _equal_pairs(earlier, decoys)
    # The likelier two responses are to agree, the more doubt the rows are given.
    doubt = 4 * error * float(counts @ counts) / len(values) ** 2
    return matches >= min(n_shared * n_decoys / trace.n_rows / 3 - doubt, 3 * error)


def _decoys(
    names: list[str], responses: list[str], distinct: Chunk, counts: Indices, chunk: Chunk
) -> tuple[int, Indices]:
    """Count and sketch the rows, each with the commoner of the responses next to its own.

    `distinct` has a row for each response, in order. A row whose own is far commoner is left out.
    """
    known, values = (as_numbers(rows.columns[responses[0]]) for rows in (distinct, chunk))
    padded = np.pad(counts, 1)
    below, above = np.searchsorted(known, values), np.searchsorted(known, values, "right") + 1
    neighbour = np.where(padded[below] >= padded[above], below, above)
    own_count = np.where(above - below == 2, padded[below + 1], 0)
    chosen = np.flatnonzero(own_count <= 2 * padded[neighbour])
    rows = chunk.take(chosen)
    donors = neighbour[chosen] - 1
    changed = {name: distinct.columns[name][donors] for name in responses}
    decoys = replace(rows, columns={**rows.columns, **changed})
    return len(decoys), sketch_of(row_hashes(decoys, names))
