"""The rows that a model of repeated visits is averaged over: every subject, at every visit.

Those who stay in a trial differ from those who leave. An average over the rows that were seen would
be of other people at each visit, and would bring back the bias that the model takes out.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Indices
from linbayes.common.columns import Categories, Chunk, Column, match_name
from linbayes.common.notices import Notice, announce
from linbayes.errors import counted, listing, quoted
from linbayes.formula.terms.visits import VisitTerm
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.data.subsample import in_own_order
from linbayes.model.subjects.spans import gathered
from linbayes.parallel.parts import LocalParts

_FEWEST_ALIKE = 2  # subjects for each value of a column, on average, if it is to say who is alike


def at_every_visit(term: VisitTerm, rows: UsableRows, set_columns: Sequence[str]) -> UsableRows:
    """Give each subject a row at each visit that any of these rows has.

    Rows that name no subject, or that repeat a subject's visit, are a grid and stand as they are.
    """
    if not rows.kinds.keys() >= set(term.subject_columns):
        return rows
    rows.keep()
    if (table := gathered(rows.parts)) is None:
        return rows
    table = _without_visits_to_come(term, table, rows)
    subjects = term.subjects_of(table).codes
    subjects = _numbered(np.where(subjects < 0, -1.0 - np.arange(len(table)), subjects))
    if term.column in table.columns:
        visits = _numbered(table.columns[term.column])
    else:  # the question sets it
        visits = _turns(table, subjects)
    n_visits = visits.max() + 1
    counts = np.bincount(subjects * n_visits + visits, minlength=(subjects.max() + 1) * n_visits)
    if counts.max() == 1:
        table = _completed(table, subjects, visits, term.column, set_columns)
    elif counts.min() == 0:
        repeat = int(counts[subjects * n_visits + visits].argmax())
        text = (
            f"A subject has several rows at one {term.column}, as in {table.row(repeat)}, so these "
            "rows are averaged as they stand, and a subject counts for nothing at a missed visit. "
            "To average over every subject at every visit, drop the repeats."
        )
        announce([Notice("data", text)])
    return rows.within(LocalParts.of([table]))


def _without_visits_to_come(term: VisitTerm, table: Chunk, rows: UsableRows) -> Chunk:
    """Leave out the visits that the model lacks for want of responses, as at an interim look."""
    if term.column not in table.columns:
        return table
    is_new = term.visit.entries(table).places[:, 0] < 0
    has_responses = all(match_name(name, rows.table.names) for name in term.responses)
    if is_new.all() or not (is_new.any() and has_responses):
        return table
    kinds = {name: term.visit.learned.kinds[name] for name in [term.column, *term.responses]}
    whole = gathered(rows.table.chunks(kinds))
    assert whole is not None
    if (term.visit.entries(whole.filter(whole.complete())).places < 0).any():
        return table
    names = listing(map(quoted, sorted(term.visit.labels(table.filter(is_new)).present())))
    text = f"Left out of the average, as it has no responses: the {term.column} {names}."
    announce([Notice("data", text)])
    return table.filter(~is_new)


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


def _completed(
    table: Chunk, subjects: Indices, visits: Indices, of_visits: str, set_columns: Sequence[str]
) -> Chunk:
    """Add a row for each visit that a subject missed.

    It has the subject's own value in a column that never changes within a subject. In any other,
    the visit among them, it has the value of a like subject who was seen at that visit.
    """
    order = in_own_order(table)
    table, subjects, visits = table.take(order), subjects[order], visits[order]
    firsts = np.unique(subjects, return_index=True)[1]
    is_missed = np.ones((visits.max() + 1, len(firsts)), dtype=bool)
    is_missed[visits, subjects] = False
    if not is_missed.any():
        return table
    changing, traits = {}, []
    for name, column in table.columns.items():
        numbers = _numbered(column)
        if name == of_visits or (numbers != numbers[firsts][subjects]).any():
            changing[name] = column
        elif _FEWEST_ALIKE * numbers.max() < len(firsts):
            traits.append(numbers)
    traits.sort(key=lambda numbers: (numbers.max(), numbers.tobytes()))
    missed, absent = np.nonzero(is_missed[:, firsts.argsort()])
    gaps = _Gaps(
        visits, missed, np.sort(firsts)[absent], in_own_order(replace(table, columns=changing))
    )

    every, columns, guessed = np.arange(len(table)), {}, []
    like = gaps.nearest_lenders(traits)
    for name, column in changing.items():
        lenders = gaps.certain_lenders(_numbered(column), traits)
        if lenders is None and name not in set_columns:
            guessed.append(name)
        columns[name] = column[np.append(every, like if lenders is None else lenders)]
    if guessed:
        text = (
            f"Nothing says what {listing(guessed)} would have been at "
            f"{counted(len(missed), 'missed visit')}, so the average borrows from like subjects "
            "who were seen there. To set such values, give each missed visit a row."
        )
        announce([Notice("data", text)])
    whole = table.take(np.append(every, gaps.own))
    return replace(whole, columns={**whole.columns, **columns})


@dataclass(frozen=True)
class _Gaps:
    """The visits that were missed, and the rows that may lend them values.

    A trait is a column of few values that never changes within a subject, such as the arm.
    """

    visits: Indices  # of the rows that were seen
    missed: Indices  # the visit of each gap
    own: Indices  # a row of each gap's subject
    by_value: Indices  # the seen rows, in an order that their changing values decide

    def _cells(self, traits: Sequence[Indices]) -> tuple[Indices, Indices]:
        """Number the combinations of the visit and these traits, in the rows and in the gaps."""
        cells = np.append(self.visits, self.missed)
        for trait in traits:
            cells = _numbered(cells * (trait.max() + 1) + np.append(trait, trait[self.own]))
        return cells[: len(self.visits)], cells[len(self.visits) :]

    def _lenders(self, traits: Sequence[Indices]) -> Indices:
        """Return a row of each gap's visit and traits, or -1. They are spread over the values."""
        of_rows, of_gaps = self._cells(traits)
        rows = self.by_value[np.argsort(of_rows[self.by_value], kind="stable")]
        starts, stops = (of_rows[rows].searchsorted(of_gaps, side) for side in ("left", "right"))
        order = np.argsort(of_gaps, kind="stable")
        ranks = order.argsort() - of_gaps[order].searchsorted(of_gaps)
        steps = (2 * ranks + 1) * (stops - starts) // (2 * np.bincount(of_gaps)[of_gaps])
        return np.where(stops > starts, rows.take(starts + steps, mode="clip"), -1)

    def certain_lenders(self, values: Indices, traits: Sequence[Indices]) -> Indices | None:
        """Return lenders for a column that the visit decides, alone or with some traits."""
        for chosen in [[], *([trait] for trait in traits), traits]:
            cells = self._cells(chosen)[0]
            is_decided = len(np.unique(cells * (values.max() + 1) + values)) == len(set(cells))
            if is_decided and (lenders := self._lenders(chosen)).min() >= 0:
                return lenders
        return None

    def nearest_lenders(self, traits: Sequence[Indices]) -> Indices:
        """Return for each gap a row of its visit, with as many of the first traits as any has."""
        lenders = self._lenders([])
        for count in range(1, len(traits) + 1):
            nearer = self._lenders(traits[:count])
            lenders = np.where(nearer < 0, lenders, nearer)
        return lenders
