"""This module keeps a summary of a table's distinct rows beside that of all, through updates.

The module `fingerprints` says why repeats must count once where the terms can interpolate the rows.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.notices import Notice
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.fingerprints import (
    Fingerprints,
    fingerprints,
    first_copies,
    merge_fingerprints,
    n_coefficients,
)
from linbayes.core.summaries.moments import Moments
from linbayes.errors import counted

S = TypeVar("S", bound=Moments | LevelSums)


@dataclass(frozen=True)
class Repeats:
    """What a fit knows of repeated rows, while its terms could interpolate the distinct ones.

    The two summaries are None until a row is repeated: the fit's own then serves for both.
    """

    fingerprints: Fingerprints
    all_rows: Moments | LevelSums | None = None
    distinct_rows: Moments | LevelSums | None = None


def track_repeats(
    source: Source,
    new: Fingerprints | None,
    summarise: Callable[[Source, S | None], S],
    *,
    precisions: bool,
    all_rows: Callable[[], S],
    earlier: Repeats | None = None,
    earlier_summary: Callable[[], object] = lambda: None,
) -> Repeats | None:
    """Add the source's rows, whose fingerprints are `new`, to the earlier fit's repeats.

    `summarise` adds rows to a summary or to None. `all_rows` gives the summary of every row so far,
    and `earlier_summary` the earlier fit's own; both are called only where rows repeat. The result
    is None once the terms can't interpolate the distinct rows.
    """
    if new is None:
        return None
    merged: Fingerprints | None = new
    if earlier is not None:
        merged = merge_fingerprints(n_coefficients(source.layout), earlier.fingerprints, new)
    if merged is None:
        return None
    if not merged.has_repeats(precisions):
        return Repeats(merged)
    # Each distinct row is added with the part of its weight that the earlier summary lacks.
    to_add = merged.counted_once(precisions)
    distinct_rows: S | None = None
    if earlier is not None:
        seen = np.searchsorted(merged.columns, earlier.fingerprints.columns)
        if precisions:
            to_add[seen] = 0.0
        else:
            to_add[seen] -= earlier.fingerprints.counted_once(precisions=False)
        distinct_rows = cast("S | None", earlier.distinct_rows or earlier_summary())
    to_add = to_add[np.searchsorted(merged.columns, new.columns)]
    if to_add.any():
        distinct_rows = summarise(first_copies(source, new, to_add), distinct_rows)
    return Repeats(merged, all_rows(), distinct_rows)


def recovered_repeats(source: Source, sums: LevelSums) -> Repeats | None:
    """Rebuild the fingerprints that a file of format 3 lacks, or return None.

    That is possible if some grouping has one row in each level. Such a level's sums are that row's
    own, so they show which of the source's new rows repeat it.
    """
    n_earlier = sums.column_summary.moments.n_rows
    for grouping, group in enumerate(source.layout.groups):
        if sums.structure.n_levels[grouping] != n_earlier or len(group.terms) != 1:
            continue
        responses = np.full(group.n_levels, np.nan)
        responses[sums.places(grouping)] = sums.of_levels(grouping)[:, -1]
        copies = source.map(partial(_same_response, grouping, responses, np.nanstd(responses)))
        if not copies.parts.fold(len, operator.add) or not (seen := fingerprints(copies)):
            return None
        # The other earlier rows get hashes that no row is likely to have.
        columns = np.append(seen.columns, np.arange(n_earlier - len(seen), dtype=np.float64))
        order, ones = np.argsort(columns), np.ones(n_earlier)
        values = np.pad(seen.responses, (0, n_earlier - len(seen)))
        return Repeats(Fingerprints(columns[order], values[order], ones, ones, ones.cumsum() - 1))
    return None


def _same_response(grouping: int, responses: Vector, sd: float, block: Block) -> Block | None:
    """Keep the rows whose response equals the earlier one of their level, if there are any."""
    same = np.abs(block.y.ravel() - responses[block.groups[grouping].codes]) <= 1e-9 * sd
    return block.take(np.flatnonzero(same)) if same.any() else None


def repeats_notice(distinct: Fingerprints, precisions: bool) -> Notice:
    """Say that repeats were counted once, and why."""
    repeated = int(((distinct.copies if precisions else distinct.weights) > 1 + 1e-9).sum())
    text = (
        f"Exact repeats of {counted(repeated, 'row')} count once. The terms can pass through all "
        f"{len(distinct):,} distinct rows, so a repeat, or a count above 1, would say that there "
        "is no noise."
    )
    return Notice("data", text)
