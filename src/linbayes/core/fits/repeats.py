"""The summary of a table's distinct rows, kept beside that of all its rows through updates."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.linalg.arrays import Vector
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
    summarise: Callable[[Source, Any], Any],
    *,
    precisions: bool,
    all_rows: Callable[[], Any],
    earlier: Repeats | None = None,
    earlier_summary: Callable[[], Any] = lambda: None,
) -> Repeats | None:
    """Add the source's rows, whose fingerprints are `new`, to the earlier fit's repeats.

    `summarise` adds rows to a summary or to None. `all_rows` gives the summary of every row so
    far, and `earlier_summary` the earlier fit's own; both are called only where rows repeat.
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
    added, distinct_rows = merged.counted_once(precisions), None
    if earlier is not None:
        seen = np.searchsorted(merged.columns, earlier.fingerprints.columns)
        added[seen] -= added[seen] if precisions else earlier.fingerprints.counted_once(False)
        distinct_rows = earlier.distinct_rows or earlier_summary()
    added = added[np.searchsorted(merged.columns, new.columns)]
    if added.any():
        distinct_rows = summarise(first_copies(source, new, added), distinct_rows)
    return Repeats(merged, all_rows(), distinct_rows)


def recovered_repeats(source: Source, sums: LevelSums) -> Repeats | None:
    """Stand in for the fingerprints that a file of format 3 lacks, where its levels have one row.

    Such a level's sums are that row's own, so they show which of the new rows repeat it.
    """
    n_earlier, layout = sums.column_summary.moments.n_rows, source.layout
    for at, group in enumerate(layout.groups):
        if sums.structure.n_levels[at] != n_earlier or len(group.terms) != 1:
            continue
        responses = np.full(group.n_levels, np.nan)
        responses[sums.places(at)] = sums.of_levels(at)[:, -1]
        copies = source.map(partial(_same_response, at, responses, np.nanstd(responses)))
        if not copies.parts.fold(len, operator.add) or not (seen := fingerprints(copies)):
            return None
        # The other earlier rows get hashes that no row is likely to have.
        columns = np.append(seen.columns, np.arange(n_earlier - len(seen), dtype=np.float64))
        order, ones = np.argsort(columns), np.ones(n_earlier)
        values = np.pad(seen.responses, (0, n_earlier - len(seen)))
        return Repeats(Fingerprints(columns[order], values[order], ones, ones, ones.cumsum() - 1))
    return None


def _same_response(at: int, responses: Vector, sd: float, block: Block) -> Block | None:
    same = np.abs(block.y.ravel() - responses[block.groups[at].codes]) <= 1e-9 * sd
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
