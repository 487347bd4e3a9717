"""Joining each subject's spans, so that the way in which they were split changes nothing.

Spans that adjoin and are alike become one row. A subject still has several where its columns
change, where it went unwatched, or after an event. The rows then say whose they are.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.core.decision.survival_scores import FollowUp
from linbayes.core.fits.fit import Fit
from linbayes.core.summaries.bounds import ROUNDING, bounds_of
from linbayes.errors import InputError, quoted
from linbayes.formula.design import Design
from linbayes.formula.responses.censoring import ENTRY, EVENT, STOP, endings
from linbayes.model.data.batches import row_hashes
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import all_rows
from linbayes.parallel.parts import Parts

# No column of a table can have these names, as names are stripped.
SUBJECT, FIRST = " subject", " first"  # its number from 0, and whether this is its first span
_UNTIL, _ENDED = " followed until", " ended in an event"
_LABEL, _MARK = " label", " mark"


def gathered(parts: Parts[Chunk]) -> Chunk | None:
    """Return a few numbers for every row, in one chunk. It is None if there are no rows."""
    parts = parts.kept()
    return all_rows(parts, sys.maxsize, "Finding subjects") if parts.fold(len, max) else None


def marks_of(chunk: Chunk, names: list[str]) -> Vector:
    """Return a number for each row, which rows share if they are equal in these columns."""
    return (row_hashes(chunk, names) >> np.uint64(12)).astype(np.float64)


def adjoins(stop: Vector, entry: Vector) -> Mask:
    return np.less_equal(np.abs(entry - stop), ROUNDING * np.abs(stop))


def joined(design: Design, rows: UsableRows) -> UsableRows:
    """Return labelled rows with each run of like spans as one, in the place of the run's first."""
    if not (subject := rows.row_design.subject):
        return rows
    if design.censored != "Surv":
        raise InputError(
            "subject says which spans of a Surv() response are one subject's. For other rows that "
            f"belong together, give cluster={quoted(subject)}, or add a group term."
        )
    rows.keep()
    alike = sorted({*design.predictors, *rows.row_design.columns})
    spans = gathered(rows.parts.map(partial(_span_table, design, subject, alike)))
    if spans is None:
        raise rows.none_left()
    kept, columns = _runs(spans, subject)
    spent = {subject, *design.formula.responses[0].columns()} - design.predictors.keys()
    rows = rows.within(with_rows(rows.parts, kept, columns).map(partial(_in_order, spent)))
    rows.keep()
    rows.scale_weights(as_subjects(rows))
    return rows


def _span_table(design: Design, subject: str, alike: list[str], chunk: Chunk) -> Chunk:
    """Return each span's subject, times and event, and a hash of the columns in `alike`."""
    bounds = design.bounds(chunk)
    assert bounds is not None
    columns = {
        _LABEL: Categories.of(chunk.columns[subject], boolean=False),
        _MARK: marks_of(chunk, [name for name in alike if name in chunk.columns]),
        ENTRY: bounds["entry"],
        STOP: bounds["low"],
        EVENT: 1.0 * endings(design.formula.responses[0], chunk, design.statuses),
    }
    return Chunk(cast(Mapping[str, Vector], columns), chunk.numbers)


def _runs(spans: Chunk, subject: str) -> tuple[Mask, dict[str, Vector]]:
    """Return the spans that begin a run, and by span, what such a one needs to stand for it."""
    labels = cast(Categories, spans.columns[_LABEL])
    order = np.lexsort((np.asarray(spans.columns[ENTRY]), labels.codes))
    entry, stop, event, marks = (
        np.asarray(spans.columns[name])[order] for name in (ENTRY, STOP, EVENT, _MARK)
    )
    same, adjoining = np.diff(labels.codes[order]) == 0, adjoins(stop[:-1], entry[1:])
    if (overlapping := same & ~adjoining & (entry[1:] < stop[:-1])).any():
        at = int(overlapping.argmax())
        raise InputError(
            f"Two rows with the {subject} {quoted(labels.labels[labels.codes[order[at]]])} are at "
            f"risk at once, just before time {min(stop[at : at + 2]):.15g}. One subject's spans "
            "follow one another, as in Surv(start, stop, event). For rows that are only related, "
            f"give cluster={quoted(subject)} in place of subject, or add a group term."
        )
    goes_on = same & adjoining & (event[:-1] == 0)
    first, begins_stretch = np.append(True, ~same), np.append(True, ~goes_on)
    begins_run = begins_stretch | np.append(True, marks[1:] != marks[:-1])
    last = _last_of_each(begins_run)
    columns = {ENTRY: entry, STOP: stop[last], EVENT: event[last]}
    if begins_run.sum() > first.sum():
        last = _last_of_each(begins_stretch)
        numbers = order[first].argsort().argsort()[first.cumsum() - 1]
        columns |= {SUBJECT: numbers, FIRST: first, _UNTIL: stop[last], _ENDED: event[last]}
    back = order.argsort()
    return begins_run[back], {name: 1.0 * values[back] for name, values in columns.items()}


def _last_of_each(begins: Mask) -> Indices:
    """Return, for each place, the last place of the stretch that it is in."""
    return np.flatnonzero(np.append(begins[1:], True))[begins.cumsum() - 1]


def with_rows(parts: Parts[Chunk], kept: Mask, columns: Mapping[str, Vector]) -> Parts[Chunk]:
    """Return the `kept` rows with further columns. Both run through all the parts."""
    return parts.numbered(len, partial(_kept_rows, kept, columns)).map(_unless_empty)


def _kept_rows(kept: Mask, columns: Mapping[str, Vector], chunk: Chunk, before: int) -> Chunk:
    span = slice(before, before + len(chunk))
    further = {name: values[span] for name, values in columns.items()}
    return replace(chunk, columns={**chunk.columns, **further}).filter(kept[span])


def _unless_empty(chunk: Chunk) -> Chunk | None:
    return chunk if len(chunk) else None


def _in_order(spent: set[str], chunk: Chunk) -> Chunk:
    """Order the columns so that sorting by them is as it would be for rows never split."""
    names = dict.fromkeys([ENTRY, STOP, EVENT, *sorted(chunk.columns, key=spent.__contains__)])
    return replace(chunk, columns={name: chunk.columns[name] for name in names})


def has_spans(rows: UsableRows) -> bool:
    """Say whether any subject has several rows, once they have been joined."""
    return bool(rows.row_design.subject and rows.parts.fold(_is_spanned, operator.or_))


def _is_spanned(chunk: Chunk) -> bool:
    return SUBJECT in chunk.columns


def is_first(chunk: Chunk) -> Mask:
    return np.asarray(chunk.columns[FIRST]) > 0 if _is_spanned(chunk) else np.ones(len(chunk), bool)


def subject_numbers(chunk: Chunk) -> Indices | None:
    """Return whose each row is, or None if every subject has one row."""
    return np.asarray(chunk.columns[SUBJECT]).astype(np.intp) if _is_spanned(chunk) else None


def count_subjects(rows: UsableRows) -> int:
    return rows.parts.fold(lambda chunk: int(is_first(chunk).sum()), operator.add) or 0


def one_row_each(chunk: Chunk) -> Chunk | None:
    """Return each subject as at its first span, followed until its first event or gap."""
    if not _is_spanned(chunk):
        return chunk
    columns = {name: values for name, values in chunk.columns.items() if name != SUBJECT}
    columns |= {STOP: columns[_UNTIL], EVENT: columns[_ENDED]}
    return _unless_empty(replace(chunk, columns=columns).filter(is_first(chunk)))


def as_subjects(rows: UsableRows) -> UsableRows:
    return rows.within(rows.parts.map(one_row_each)) if rows.row_design.subject else rows


def follow_up(chunk: Chunk) -> FollowUp | None:
    """Return what became of the rows' subjects, or None if every subject has one row."""
    if not _is_spanned(chunk):
        return None
    entry, until, ended = (np.asarray(chunk.columns[name]) for name in (ENTRY, _UNTIL, _ENDED))
    return FollowUp(is_first(chunk), bounds_of(until, np.where(ended > 0, until, np.inf), entry))


def renumbered(chunk: Chunk) -> Chunk:
    """Number the subjects, all of whose rows are in this chunk, in the order of their first."""
    if (numbers := subject_numbers(chunk)) is None:
        return chunk
    places = numbers[is_first(chunk)].argsort()
    return replace(chunk, columns={**chunk.columns, SUBJECT: places[numbers].astype(np.float64)})


def as_at_first_span(rows: UsableRows, parts: Parts[Chunk], name: str) -> Parts[Chunk]:
    """Give all of a subject's rows the number that its first span has in a column."""
    if not has_spans(rows):
        return parts
    firsts = gathered(parts.map(lambda c: _only_columns(c.filter(is_first(c)), SUBJECT, name)))
    assert firsts is not None
    values = np.asarray(firsts.columns[name])[np.asarray(firsts.columns[SUBJECT]).argsort()]
    return parts.map(lambda c: replace(c, columns={**c.columns, name: values[subject_numbers(c)]}))


def _only_columns(chunk: Chunk, *names: str) -> Chunk:
    return Chunk({name: chunk.columns[name] for name in names}, chunk.numbers)


def summed_by_subject(numbers: Indices | None, values: Matrix) -> Matrix:
    """Add up the rows of each subject, given `subject_numbers`."""
    if numbers is None:
        return values
    sums = np.zeros((numbers.max() + 1, values.shape[1]))
    np.add.at(sums, numbers, values)
    return sums


def with_subjects_counted(fit: Fit, rows: UsableRows) -> Fit:
    """Add the counts of subjects and of their spans to a fit's statistics."""
    if not rows.row_design.subject or fit.regression is None:
        return fit
    stats = fit.regression.responses[0].stats
    counts = {"n_subjects": count_subjects(rows), "n_spans": rows.census().trace.n_rows}
    more: dict[str, float] = {}
    # The BIC of a partial likelihood counts events, and any other counts subjects.
    if "bic" in stats and fit.regression.outcome.baseline is None and has_spans(rows):
        size = as_subjects(rows).parts.fold(partial(_total_weight, rows.weights), operator.add)
        n_parameters = stats["aic"] / 2 + stats["log_likelihood"]
        more["bic"] = stats["aic"] + n_parameters * (math.log(size or 1.0) - 2)
    return fit.with_statistics([counts | more])


def _total_weight(weights: str | None, chunk: Chunk) -> float:
    return float(len(chunk) if weights is None else np.sum(np.asarray(chunk.columns[weights])))
