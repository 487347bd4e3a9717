"""Telling spans of the same subjects from late entries that only happen to meet others' exits."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import bdtrc

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Chunk, Kind, match_name
from linbayes.common.notices import kept_notices
from linbayes.core.summaries.bounds import bounds_of, with_ties
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.responses.censoring import ENTRY, STOP
from linbayes.io.tables import Table
from linbayes.model.subjects.spans import adjoins, gathered, marks_of

_MOST_COLUMNS, _MOST_ROWS = 50, 20_000  # that are searched for a label; of each of those columns
_BY_CHANCE = 1e-4  # for each column
_TOGETHER = " predictors"  # the predictors taken as one label


@dataclass(frozen=True)
class Adjoining:
    """The evidence that some rows go on from others."""

    n_rows: int  # that begin when another ends
    label: str | None  # a column that says whose they are
    linking: str | None  # the same, though it may be a predictor


def find_adjoining(design: Design, table: Table) -> Adjoining | None:
    """Return None unless rows begin when others end in a way that chance doesn't explain.

    The response must have a start, and the table must have the columns of both times.
    """
    start, stop, _ = design.formula.responses[0].children
    kinds = {name: design.kinds[name] for name in (*start.columns(), *stop.columns())}
    times = gathered(table.chunks(kinds).map(partial(_with_times, design, False)))
    if times is None:
        return None
    entry, end = (np.asarray(times.columns[name]) for name in (ENTRY, STOP))
    bounds = with_ties(bounds_of(end, np.inf, entry))
    entries, stops = np.sort(bounds["entry"]), np.sort(bounds["low"])
    ended = np.searchsorted(stops, entries, side="right")
    meeting = ended - np.searchsorted(stops, entries)
    if not meeting.any():
        return None
    n_overlapping = len(stops) * (len(stops) - 1) / 2 - ended.sum()
    labels = _labels(design, table, kinds, meeting.sum() / (meeting.sum() + n_overlapping))
    if not (labels or _all_go_on(entries, stops) or _meet_too_often(entries, stops)):
        return None
    columns = [name for name in labels if name != _TOGETHER]
    unused = (name for name in columns if name not in design.moving)
    return Adjoining(int(np.count_nonzero(meeting)), next(unused, None), next(iter(columns), None))


def _with_times(design: Design, with_marks: bool, chunk: Chunk) -> Chunk | None:
    """Return the rows' times and, `with_marks`, a mark of their values in each other column."""
    start, stop, _ = design.formula.responses[0].children
    timed = {*start.columns(), *stop.columns()}
    rows = chunk.filter(design.nullable.complete(chunk, timed))
    columns = {ENTRY: evaluate.numbers(start, rows, {}), STOP: evaluate.numbers(stop, rows, {})}
    if with_marks:
        others = [name for name in rows.columns if name not in timed]
        for name in others:
            columns[name] = np.where(rows.complete([name]), marks_of(rows, [name]), np.nan)
        columns[_TOGETHER] = marks_of(rows, [name for name in others if name in design.predictors])
    rows = Chunk(columns, rows.numbers).filter(columns[ENTRY] < columns[STOP])
    return rows if len(rows) else None


def _all_go_on(entries: Vector, stops: Vector) -> bool:
    """Say whether each late row has an end to go on from, and most rows that end then do go on."""
    times, beginning = np.unique(entries[entries > entries[0]], return_counts=True)
    ending = np.searchsorted(stops, times, side="right") - np.searchsorted(stops, times)
    return bool((beginning <= ending).all() and beginning.sum() >= max(0.75 * ending.sum(), 3))


def _meet_too_often(entries: Vector, stops: Vector) -> bool:
    """Say whether entries meet an end far more often than the ends of that stretch meet another."""
    times = np.unique(entries[entries >= stops[0]])
    _, ties = np.unique(stops[stops <= times[-1]], return_counts=True)
    chance = (ties[ties > 1].sum() + 1) / (ties.sum() + 1)
    n_met = int(np.isin(times, stops).sum())
    return n_met > 2 * chance * len(times) and bdtrc(n_met - 1, len(times), chance) < _BY_CHANCE**2


def _labels(design: Design, table: Table, timed: dict[str, Kind], chance: float) -> list[str]:
    """Return the columns in which rows of one value adjoin, where any two rows mostly overlap.

    `chance` is the share that adjoin, of all the pairs that adjoin or overlap. The likeliest label
    comes first.
    """
    schema = table.schema
    known = {name: kind for name, kind in design.kinds.items() if match_name(name, schema.kinds)}
    spare = [name for name in schema.kinds if not match_name(name, known)][:_MOST_COLUMNS]
    others = {name: schema.kinds[name] for name in spare}
    predictors = {name: kind for name, kind in known.items() if name in design.predictors}
    samples: dict[str, Matrix] = {}
    # No one asked for the other columns, so they are passed over if they can't be read.
    for kinds in others | predictors, predictors:
        with suppress(InputError), kept_notices():
            marked = table.chunks(kinds | timed).map(partial(_with_times, design, True))
            samples = marked.fold(_samples, _merged) or {}
            break
    shares = {}
    for name, sample in samples.items():
        marks, entry, stop = sample[:, np.lexsort(sample[::-1])]
        same, adjoining = marks[1:] == marks[:-1], adjoins(stop[:-1], entry[1:])
        n_adjoining = int((same & adjoining).sum())
        n_pairs = n_adjoining + int((same & ~adjoining & (entry[1:] < stop[:-1])).sum())
        mostly = n_adjoining > n_pairs * (1 + chance) / 2
        if mostly and bdtrc(n_adjoining - 1, n_pairs, chance) < _BY_CHANCE:
            shares[name] = n_adjoining / n_pairs, n_adjoining / len(marks)
    return sorted(shares, key=shares.__getitem__, reverse=True)


def _samples(chunk: Chunk) -> dict[str, Matrix]:
    """Return, by column, some rows' marks, entries and stops. Rows of one mark stay together."""
    columns = {name: np.asarray(values) for name, values in chunk.columns.items()}
    times = columns.pop(ENTRY), columns.pop(STOP)
    return {
        name: _lowest(np.array([marks, *times])[:, ~np.isnan(marks)])
        for name, marks in columns.items()
    }


def _merged(left: dict[str, Matrix], right: dict[str, Matrix]) -> dict[str, Matrix]:
    return {name: _lowest(np.hstack([sample, right[name]])) for name, sample in left.items()}


def _lowest(sample: Matrix) -> Matrix:
    if sample.shape[1] <= _MOST_ROWS:
        return sample
    return sample[:, np.argpartition(sample[0] + 1j * sample[1], _MOST_ROWS)[:_MOST_ROWS]]
