"""What a question needs of a table, so that each subject in it counts once."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Mask
from linbayes.common.columns import Categories, Chunk, Kind, match_name
from linbayes.errors import InputError, counted, listing, quoted, visible
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.responses.censoring import ENTRY
from linbayes.io.tables import Table
from linbayes.model.data.complete_rows import UsableRows, label_kind
from linbayes.model.data.subsample import SampledTable
from linbayes.model.state import State
from linbayes.model.subjects.adjoining import find_adjoining
from linbayes.model.subjects.spans import gathered, marks_of, with_rows
from linbayes.model.subjects.visits import at_every_visit

_MOST_SPANS = 10  # in a sample, for each subject that it may hold
_MARK = " mark"


def _has(table: Table, names: Iterable[str]) -> bool:
    filled = {name: None for name in table.schema.kinds if name not in table.schema.empty}
    return all(match_name(name, filled) for name in names)


def _start(design: Design) -> Node | None:
    """Return the start of Surv(start, stop, event), or None for any other response."""
    response = design.formula.responses[0]
    return response.children[0] if response.is_survival and len(response.children) == 3 else None


def label_of_subjects(state: State, table: Table) -> dict[str, Kind]:
    """Return how to read the model's column of subjects, which the table must have."""
    subject = state.row_design.subject
    return (
        {subject: label_kind(table, subject, state.design.kinds, "subject")[1]} if subject else {}
    )


def subject_kinds(state: State, table: Table) -> dict[str, Kind]:
    """Return how to read the table's labels of subjects. Spans that need some are refused."""
    subject, design = state.row_design.subject, state.design
    if subject and _has(table, [subject]):
        return label_of_subjects(state, table)
    # A sample's table was looked at whole.
    if subject is False or _start(design) is None or isinstance(table, SampledTable):
        return {}
    start, stop, _ = design.formula.responses[0].children
    if not _has(table, [*start.columns(), *stop.columns()]):
        return {}
    if (adjoining := find_adjoining(design, table)) is None:
        return {}
    finding = (
        "These rows look like spans of the same subjects, as another row ends at the "
        f"{start.name} of {counted(adjoining.n_rows, 'row')}. A subject must count once, however "
        "many spans it has."
    )
    if subject:
        raise InputError(f"{finding} Add the subject's column, {subject}, to these rows.")
    label = adjoining.label or "id"
    raise InputError(
        f"{finding} Fit with the column that says whose they are, as in subject={quoted(label)} "
        f"(--subject {visible(shlex.quote(label))}). If each row is a subject of its own, fit with "
        "subject=False (--subject false)."
    )


def _first_span_kinds(state: State, table: Table) -> dict[str, Kind]:
    """Return how to read the columns that say which row is each subject's first."""
    kinds, start = subject_kinds(state, table), _start(state.design)
    if kinds and start is not None and _has(table, start.columns()):
        kinds |= {name: state.design.kinds[name] for name in start.columns()}
    return kinds


def one_row_for_each_subject(
    state: State,
    table: Table,
    kinds: Mapping[str, Kind],
    optional: Sequence[str],
    needed: Sequence[str] = (),
    set_columns: Sequence[str] = (),
) -> UsableRows:
    """Return the usable rows to average over, which are each subject's first, or all its visits.

    They may lack the `optional` columns and those that the formula fills, but never `needed`.
    The caller is to give the `set_columns` values of its own.
    """
    design, kinds = state.design, _first_span_kinds(state, table) | dict(kinds)
    row_design, nullable = state.row_design.within(kinds), design.nullable.without(needed)
    rows = UsableRows(table, kinds, row_design, optional=optional, nullable=nullable)
    if design.visits:
        return at_every_visit(design.visits, rows, set_columns)
    if not (subject := row_design.subject):
        return rows
    rows.keep()
    if (starts := gathered(rows.parts.map(partial(_starts, design, subject)))) is None:
        return rows
    return rows.within(with_rows(rows.parts, _earliest(design, starts, subject), {}))


def _starts(design: Design, subject: str, chunk: Chunk) -> Chunk:
    """Return each row's subject, its entry time, and a hash of its predictors."""
    start, entry = _start(design), np.zeros(len(chunk))
    if start is not None and chunk.columns.keys() >= set(start.columns()):
        entry = evaluate.numbers(start, chunk, {})
    marks = marks_of(chunk, [name for name in design.predictors if name in chunk.columns])
    labels = Categories.of(chunk.columns[subject], boolean=False)
    return Chunk({subject: labels, ENTRY: entry, _MARK: marks}, chunk.numbers)


def _earliest(design: Design, starts: Chunk, subject: str) -> Mask:
    """Say which rows are their subject's first. Rows that tie for that must be alike."""
    labels = cast(Categories, starts.columns[subject])
    order = np.lexsort((np.asarray(starts.columns[ENTRY]), labels.codes))
    entry, marks = (np.asarray(starts.columns[name])[order] for name in (ENTRY, _MARK))
    first = np.diff(labels.codes[order], prepend=-1) != 0
    of_first = np.flatnonzero(first)[first.cumsum() - 1]
    if (rivals := (entry == entry[of_first]) & (marks != marks[of_first])).any():
        label, start = labels.labels[labels.codes[order[rivals.argmax()]]], _start(design)
        remedy = f", or each of its spans its own {listing(start.columns())}" if start else ""
        raise InputError(
            f"The rows with the {subject} {quoted(label)} differ, and nothing says which is the "
            f"first. Give each subject one row{remedy}."
        )
    return first[order.argsort()]


def sample_of_subjects(
    state: State, table: Table, kinds: Mapping[str, Kind], most: int
) -> SampledTable:
    """Return a sample that holds all of a subject's spans or none, for up to `most` subjects."""
    sample, subject = SampledTable(table, kinds, most), state.row_design.subject
    names = [subject] if subject else []
    if visits := state.design.visits:
        names = visits.subject_columns
    if not names or not kinds.keys() >= set(names) or sample.n_read <= most:
        return sample
    named = cast(Chunk, gathered(table.chunks({name: kinds[name] for name in names})))
    labelled = np.flatnonzero(named.complete())
    # The marks are hashes, so their order is a random one that the labels alone decide.
    marks = marks_of(named.take(labelled), names)
    _, places, sizes = np.unique(marks, return_inverse=True, return_counts=True)
    order = np.arange(min(len(sizes), most))
    chosen = order[sizes[order].cumsum() - sizes[order] < _MOST_SPANS * most]
    kept = np.zeros(len(named), dtype=bool)
    kept[labelled] = np.isin(places, chosen)
    sample.rows = gathered(with_rows(table.chunks(kinds), kept, {})) or sample.rows
    return sample


def first_spans_of(state: State, sample: SampledTable) -> SampledTable:
    """Return a sample with only each subject's first row."""
    if not (kinds := _first_span_kinds(state, sample)):
        return sample
    design, subject, fewer = state.design, cast(str, state.row_design.subject), copy(sample)
    needed = (design.predictors.keys() - set(state.fillable) | kinds.keys()) & {
        *sample.rows.columns
    }
    rows = sample.rows.filter(design.nullable.complete(sample.rows, needed))
    fewer.rows = rows.filter(_earliest(design, _starts(design, subject, rows), subject))
    return fewer
