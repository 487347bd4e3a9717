"""A `Surv` formula beside a sample of its table, holes and all, for the checks to look at."""

from __future__ import annotations

import operator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from linbayes.common.arrays import Mask, Vector
from linbayes.common.columns import Chunk, Kind
from linbayes.common.notices import kept_notices
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node
from linbayes.formula.nulls import has_value
from linbayes.formula.responses import censoring
from linbayes.formula.rewriting import right_side
from linbayes.model.data.batches import row_hashes
from linbayes.model.data.complete_rows import UsableRows, label_kind
from linbayes.model.data.subsample import sample_rows
from linbayes.model.fitting.binding import BoundFormula
from linbayes.model.subjects.adjoining import find_adjoining
from linbayes.model.subjects.spans import gathered

_MOST_ROWS, _MOST_SPARE = 20_000, 200
_MOST_USABLE = 2000


@dataclass(frozen=True)
class Fault:
    """One way in which a formula misreads its table."""

    reason: str
    formula: str | None = None  # without the fault, where the table shows what that is


@dataclass(frozen=True)
class SurvivalTable:
    """A bound `Surv` formula, with samples of its table that are drawn when a check needs them."""

    bound: BoundFormula
    rows: UsableRows

    @property
    def response(self) -> Node:
        return self.bound.response

    @property
    def times(self) -> tuple[Node, ...]:
        return self.response.children[:-1]

    @property
    def start(self) -> Node | None:
        return self.times[0] if len(self.times) > 1 else None

    @property
    def stop(self) -> Node:
        return self.times[-1]

    @property
    def status(self) -> Node:
        return self.response.children[-1]

    @property
    def right(self) -> str:
        return right_side(self.bound.text)

    def formula(self, *parts: str) -> str:
        """Return the formula with other arguments of `Surv`."""
        return f"Surv({', '.join(parts)}) ~ {self.right}"

    def is_calendar(self, name: str) -> bool:
        """Say whether a column holds dates, and not durations."""
        schema = self.bound.table.schema
        return self.bound.kinds.get(name, schema.kinds[name]) == "date" and (
            name not in schema.durations
        )

    @cached_property
    def usable(self) -> Chunk | None:
        """Some of the rows that would be fitted."""
        self.rows.keep()
        sample = sample_rows(self.rows.parts, _MOST_USABLE)
        return sample[0] if sample else None

    @property
    def has_holes(self) -> bool:
        return self.usable is None or bool(self.rows.census().n_dropped or self.rows.optional)

    @cached_property
    def sample(self) -> Chunk:
        """Some of all the rows, in the formula's columns."""
        return self._sampled(self.bound.kinds)

    def _subject(self) -> str | None:
        """Return the column of subjects. If none is named, a dot makes it worth looking for."""
        bound = self.bound
        if bound.row_design.subject is not None or not bound.formula.swept:
            return bound.row_design.subject or None
        adjoining = find_adjoining(bound.design, bound.table)
        return adjoining.linking if adjoining else None

    @cached_property
    def last_spans(self) -> tuple[Chunk, list[str]] | None:
        """The last row of each of some subjects, and the columns that change within no subject."""
        if not (self.start and (subject := self._subject())):
            return None
        subject, kind = label_kind(self.bound.table, subject, self.bound.needed, "subject")
        parts = self.bound.table.chunks(self.bound.needed | {subject: kind}).kept()
        share = _MOST_ROWS / (parts.fold(len, operator.add) or 1)
        if (spans := gathered(parts.map(partial(_of_some_subjects, subject, share)))) is None:
            return None
        spans = spans.filter(self.bound.nullable.complete(spans, self.response.columns()))
        if not len(spans):
            return None
        subjects = row_hashes(spans, [subject])
        order = np.lexsort((evaluate.numbers(self.stop, spans, {}), subjects))
        spans = spans.take(order)
        goes_on = np.diff(subjects[order]) == 0
        steady = []
        for name in spans.columns:
            seen = spans.complete([name])
            changes = np.diff(row_hashes(spans, [name])) != 0
            if not (changes & goes_on & seen[1:] & seen[:-1]).any():
                steady.append(name)
        return spans.filter(np.append(~goes_on, True)), steady

    def spare(self, kind: Kind) -> dict[str, Vector]:
        """Return the columns of one kind that the response doesn't use, in the same rows."""
        schema = self.bound.table.schema
        used = {*self.response.columns(), self.bound.row_design.weights}
        names = [name for name in schema.kinds if schema.kinds[name] == kind and name not in used]
        with suppress(InputError), kept_notices():
            if names:
                columns = self._sampled(dict.fromkeys(names[:_MOST_SPARE], kind)).columns
                return {name: np.asarray(values) for name, values in columns.items()}
        return {}

    def _sampled(self, kinds: dict[str, Kind]) -> Chunk:
        sample = sample_rows(self.bound.table.chunks(kinds), _MOST_ROWS)
        if sample is None or not len(sample[0]):
            raise InputError("The data has no rows.")
        return sample[0]

    def values(self, node: Node) -> Vector:
        """Return an expression's values in the sample, which are NaN where it is empty."""
        present, values = has_value(node, self.sample), np.full(len(self.sample), np.nan)
        values[present] = evaluate.numbers(node, self.sample.filter(present), {})
        return values

    def events(self, rows: Chunk) -> Mask:
        """Return which of some rows with a status have an event, before any status is learned."""
        if (statuses := self.bound.statuses) is not None:
            boolean = self.bound.kinds[statuses.column] == "boolean"
            labels = censoring.status_labels(rows.columns[statuses.column], boolean=boolean)
            statuses = statuses.among(statuses.column, statuses.censored, labels.labels)
        return censoring.events(self.response, rows, statuses)

    @cached_property
    def outcomes(self) -> tuple[Mask, Mask]:
        """The rows of the sample that have an event, and those that are censored."""
        known, statuses = has_value(self.status, self.sample), self.bound.statuses
        known |= statuses is not None and censoring.EMPTY in statuses.censored
        events = np.zeros(len(known), dtype=bool)
        events[known] = self.events(self.sample.filter(known))
        return events, known & ~events


def _of_some_subjects(subject: str, share: float, chunk: Chunk) -> Chunk:
    """Keep all the rows of a share of the subjects, whom their labels alone choose."""
    chosen = row_hashes(chunk, [subject]) / 2.0**64 < share
    return chunk.filter(chosen & chunk.complete([subject]))
