"""Samples of a large table that keep rows together: whole groups, and runs of neighbours in time.

A random 20,000 of a million rows hold hardly any two that are neighbours, or of one small group.
So the checks of those look at samples of their own, which one more pass gathers.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from linbayes.common.arrays import Mask, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.common.hashing import mixed
from linbayes.model.data.subsample import SampledTable, sample_rows

_MOST_GROUPINGS, _MOST_TIMES = 4, 2
_ENOUGH_IN_A_LEVEL = 20  # sampled rows, with which a level needs no sample of its own
_MOST_RUNS, _FEWEST_TIMES_IN_A_RUN = 100, 3


@dataclass(frozen=True)
class _WholeGroups:
    """The rows of a share of a column's levels, which their labels alone choose."""

    column: str
    share: float

    def holds(self, rows: Chunk) -> Mask:
        levels = Categories.of(rows.columns[self.column], boolean=False)
        checksums = [zlib.crc32(label.encode(errors="replace")) for label in levels.labels]
        is_chosen = mixed(np.array(checksums, np.uint64)) < self.share * 2.0**64
        return np.append(is_chosen, False)[levels.codes]


@dataclass(frozen=True)
class _Runs:
    """The rows whose times lie in some windows, which are spread evenly over the rows."""

    column: str
    starts: Vector
    ends: Vector

    @staticmethod
    def of(column: str, sampled: Vector, share: float) -> _Runs:
        """Choose windows that hold about a `share` of all the rows, from the sampled times.

        Between two sampled times lie about 1 / `share` rows that were not sampled.
        """
        times = np.unique(sampled[np.isfinite(sampled)])
        n_gaps = max(int(share * len(times)), _FEWEST_TIMES_IN_A_RUN)
        n_runs = min(_MOST_RUNS, n_gaps // _FEWEST_TIMES_IN_A_RUN)
        firsts = ((np.arange(n_runs) + 0.5) * len(times) / n_runs).astype(np.intp)
        lasts = np.minimum(firsts + n_gaps // n_runs, len(times) - 1)
        return _Runs(column, times[firsts], times[lasts])

    def holds(self, rows: Chunk) -> Mask:
        times = np.asarray(rows.columns[self.column])
        run = np.searchsorted(self.starts, times, side="right") - 1
        return (run >= 0) & (times <= self.ends[run])


def _in_any(selections: Sequence[_WholeGroups | _Runs], rows: Chunk) -> Chunk:
    return rows.filter(np.any([selection.holds(rows) for selection in selections], axis=0))


def kept_together(
    sample: SampledTable, groupings: Sequence[str], times: Sequence[str]
) -> list[SampledTable]:
    """Return a sample for each of these columns whose rows the random `sample` has torn apart."""
    size = len(sample.rows)
    share = size / sample.n_read
    if share >= 1:
        return []
    selections: list[_WholeGroups | _Runs] = []
    for name in groupings:
        n_levels = len(Categories.of(sample.rows.columns[name], boolean=False).present())
        if size < _ENOUGH_IN_A_LEVEL * n_levels and len(selections) < _MOST_GROUPINGS:
            selections.append(_WholeGroups(name, share))
    for name in times[:_MOST_TIMES]:
        values = np.asarray(sample.rows.columns[name])
        if len(np.unique(values[np.isfinite(values)])) > _FEWEST_TIMES_IN_A_RUN:
            selections.append(_Runs.of(name, values, share))
    if not selections:
        return []
    parts = sample.source.chunks(sample.schema.kinds).map(partial(_in_any, selections))
    gathered = sample_rows(parts, 2 * size * len(selections))
    if gathered is None:
        return []
    chunks = (gathered[0].filter(selection.holds(gathered[0])) for selection in selections)
    return [sample.with_rows(rows) for rows in chunks if len(rows)]
