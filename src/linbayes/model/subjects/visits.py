"""The rows that a model of repeated visits is averaged over: every subject, at every visit.

Those who stay in a trial differ from those who leave. An average over the rows that were seen would
be of other people at each visit, and would bring back the bias that the model takes out.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.common.columns import Categories, Chunk, Column
from linbayes.formula.terms.visits import VisitTerm
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import in_own_order
from linbayes.model.subjects.spans import gathered
from linbayes.parallel.parts import LocalParts


def at_every_visit(term: VisitTerm, rows: UsableRows) -> UsableRows:
    """Give each subject a row at each visit that any of these rows has.

    Rows that name no subject, or that repeat a subject's visit, are a grid and stand as they are.
    """
    if not rows.kinds.keys() >= set(term.subject_columns):
        return rows
    rows.keep()
    if (table := gathered(rows.parts)) is None:
        return rows
    subjects = term.subjects_of(table).codes
    subjects = _numbered(np.where(subjects < 0, -1.0 - np.arange(len(table)), subjects))
    if term.column in table.columns:
        visits = _numbered(table.columns[term.column])
    else:  # the question sets it
        visits = _turns(table, subjects)
    if np.bincount(subjects * (visits.max() + 1) + visits).max() > 1:
        return rows
    return rows.within(LocalParts.of([_completed(table, subjects, visits, term.column)]))


def _numbered(values: Column) -> Indices:
    """Number a column's distinct values from 0."""
    codes = values.codes if isinstance(values, Categories) else values
    return np.unique(codes, return_inverse=True)[1]


def _turns(table: Chunk, subjects: Indices) -> Indices:
    """Number each subject's rows from 0, in an order that their values decide."""
    order = in_own_order(table)
    order = order[np.argsort(subjects[order], kind="stable")]
    turns = np.arange(len(order)) - np.searchsorted(subjects[order], subjects[order])
    return turns[order.argsort()]


def _completed(table: Chunk, subjects: Indices, visits: Indices, of_visits: str) -> Chunk:
    """Add a row for each visit that a subject missed.

    It has the subject's own value in a column that never changes within a subject. In any other,
    the visit among them, it has the value of a row that was seen at that visit. Those rows are
    spread evenly over the visit's values.
    """
    order = in_own_order(table)
    table, subjects, visits = table.take(order), subjects[order], visits[order]
    firsts = np.unique(subjects, return_index=True)[1]
    is_missed = np.ones((visits.max() + 1, len(firsts)), dtype=bool)
    is_missed[visits, subjects] = False
    changing = {}
    for name, column in table.columns.items():
        numbers = _numbered(column)
        if name == of_visits or (numbers != numbers[firsts][subjects]).any():
            changing[name] = column
    by_value = in_own_order(replace(table, columns=changing))
    own, lent = [np.arange(len(table))], [np.arange(len(table))]
    for visit, missed in enumerate(is_missed):
        seen, count = by_value[visits[by_value] == visit], int(missed.sum())
        own.append(np.sort(firsts[missed]))
        lent.append(seen[(2 * np.arange(count) + 1) * len(seen) // max(2 * count, 1)])
    whole, lenders = table.take(np.concatenate(own)), np.concatenate(lent)
    columns = {name: column[lenders] for name, column in changing.items()}
    return replace(whole, columns={**whole.columns, **columns})
