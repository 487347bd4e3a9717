"""Which values of a status mean censored. A third value is never taken to, unless it is listed."""

from __future__ import annotations

import difflib
import json
import operator
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.columns import Chunk, Kind
from linbayes.common.labels import as_number, label_of, sorted_labels
from linbayes.errors import InputError, counted, listing, quoted, visible
from linbayes.formula.expressions import Node, column_node
from linbayes.formula.responses import censoring
from linbayes.formula.responses.censoring import EMPTY, Statuses
from linbayes.formula.responses.follow_up import tests_equality
from linbayes.model.data.complete_rows import UsableRows
from linbayes.model.fitting.binding import BoundFormula

_MOST_VALUES = 200  # past which a column is a measurement, and no status
_MOST_STATUSES = 12  # whole numbers that an inequality may still be telling apart as statuses
_MOST_CAUSES = 20
_ALIKE = 0.75  # difflib's ratio, from which a status that never occurs may be another, misspelt

_Tally = Counter[tuple[str, bool]]  # rows, by their status and whether the formula made it an event


def with_statuses_learned(
    bound: BoundFormula, rows: UsableRows, *, takes_causes: bool
) -> BoundFormula:
    """Find the values of the status of `Surv` that mean censored, and those that mean an event.

    Several of those are competing risks, which are refused unless the model `takes_causes`.
    """
    response = bound.response
    if (column := censoring.status_column(response, bound.kinds)) is None:
        return bound
    is_compared = not response.children[-1].bare.is_column
    if bound.statuses is None and not is_compared:  # it is plainly 0 or 1
        return bound
    kind = bound.kinds[column]
    rows.keep()
    if (tally := rows.parts.fold(partial(_tally, response, column, kind), operator.add)) is None:
        raise rows.none_left()
    counts: Counter[str] = Counter()
    for (label, _), count in tally.items():
        counts[label] += count
    if bound.statuses is None and _is_cut_measurement(response, kind, list(counts)):
        return bound
    listed = bound.statuses.censored if bound.statuses else ()
    statuses = Statuses.among(column, listed, sorted_labels(counts))
    wording = _Wording(response, column, kind, counts)
    if absent := [label for label in statuses.censored if label not in counts]:
        text = f"censored lists {listing(map(quoted, absent))}, which {column} never is."
        bound = bound.with_notice(text)
    if is_compared:
        events = sorted_labels({label for label, is_event in tally if is_event})
        filled = column in bound.nullable.columns
        learned = _of_comparison(wording, statuses.censored, events, filled=filled)
        return replace(bound, statuses=learned)
    if len(statuses.events) > 1:
        if not takes_causes:
            raise wording.several_causes(statuses, bound.spec.model)
        wording.require_distinct(statuses)
    if lacking := _without_events(rows, statuses, kind):
        bound = bound.with_notice(
            f"No usable row has the {column} {listing(map(quoted, lacking), last='or')}. A cause "
            "with no events has no hazard, so the model gives it no chance."
        )
    return replace(bound, statuses=statuses)


def _without_events(rows: UsableRows, statuses: Statuses, kind: Kind) -> list[str]:
    """Return the statuses that the table declares, or has only in rows that can't be used."""
    column, table = statuses.column, rows.table
    labels = set() if kind == "number" else set(map(label_of, table.schema.orders.get(column, ())))
    if rows.census().n_dropped or rows.weights:
        present = partial(_labels_in, column, kind)
        labels |= table.chunks({column: kind}).fold(present, operator.or_) or set()
    return sorted_labels(labels - {EMPTY, *statuses.censored, *statuses.events})


def _labels_in(column: str, kind: Kind, chunk: Chunk) -> set[str]:
    return censoring.status_labels(chunk.columns[column], boolean=kind == "boolean").present()


def _tally(response: Node, column: str, kind: Kind, chunk: Chunk) -> _Tally:
    """Count the rows of each status. Of a measurement's many values, only some are counted."""
    values = chunk.columns[column]
    if isinstance(values, np.ndarray) and len(distinct := np.unique(values)) > _MOST_VALUES:
        chunk = chunk.filter(np.isin(values, distinct[:: len(distinct) // _MOST_VALUES]))
    labels = censoring.status_labels(chunk.columns[column], boolean=kind == "boolean")
    is_event = np.zeros(len(chunk), bool)
    if not response.children[-1].bare.is_column:
        is_event = censoring.events(response, chunk, None)
    keys, counts = np.unique(2 * labels.codes + is_event, return_counts=True)
    pairs = ((labels.labels[key // 2], bool(key % 2)) for key in keys.tolist())
    return Counter(dict(zip(pairs, counts.tolist(), strict=True)))


def _is_cut_measurement(response: Node, kind: Kind, labels: list[str]) -> bool:
    """Say whether the event is a measurement's passing a limit, as in wear > 0.8."""
    if kind != "number" or tests_equality(response.children[-1]):
        return False
    return len(labels) > _MOST_STATUSES or any((as_number(label) or 0.0) % 1 for label in labels)


def _of_comparison(
    wording: _Wording, listed: Sequence[str], events: list[str], *, filled: bool
) -> Statuses | None:
    """Return the statuses of a comparison, and refuse one that censors several unlisted values.

    An empty status needs no listing if the formula has `filled` it.
    """
    if wrong := [label for label in listed if label in events]:
        raise InputError(
            f"censored lists {listing(map(quoted, wrong))}, but "
            f"{wording.response.children[-1].text} makes that an event. Take it out of one."
        )
    side = [label for label in sorted_labels(wording.counts) if label not in events]
    unlisted = [label for label in side if label not in listed and not (filled and label == EMPTY)]
    if events and len(unlisted) > (0 if listed else 1):
        raise wording.third_status(side, events)
    censored = tuple(dict.fromkeys([*listed, *side]))
    return Statuses(wording.column, censored, tuple(events)) if censored else None


@dataclass(frozen=True)
class _Wording:
    """The refusals of one status column, whose remedies can be pasted."""

    response: Node
    column: str
    kind: Kind
    counts: Counter[str]  # of the rows, by status

    def _counted(self, labels: Iterable[str]) -> str:
        return listing(
            f"{'empty' if label == EMPTY else self._literal(label)} in "
            f"{counted(self.counts[label], 'row')}"
            for label in labels
        )

    def _literal(self, label: str) -> str:
        is_number = self.kind == "number" and as_number(label) is not None
        return label if is_number else visible(json.dumps(label, ensure_ascii=False))

    def _option(self, labels: Sequence[str]) -> str:
        if len(labels) > 30 or any("," in label for label in labels):
            return f"censored=[{', '.join(map(self._literal, labels[:30]))}]"
        flag = visible(shlex.quote(",".join(labels)))
        return f"censored=[{', '.join(map(self._literal, labels))}] (--censored {flag})"

    def _with_status(self, status: str) -> str:
        times = (node.text for node in self.response.children[:-1])
        return f"Surv({', '.join([*times, status])})"

    def third_status(self, side: list[str], events: list[str]) -> InputError:
        """Refuse a comparison whose censored `side` holds several values."""
        status, written = self.response.children[-1], self.response.text
        plain = self._with_status(column_node(self.column).text)
        if len(events) == 1 and set(status.columns()) == {self.column}:
            written = plain
        return InputError(
            f"{status.text} would censor the rows where {self.column} is {self._counted(side)}. "
            "One of those may be a misspelling. If one is a competing event, give cox or "
            f"bayes-hazard {plain}, and list only the others in censored: each cause then has its "
            f"own hazard and incidence. If all do mean censored, write {written} with "
            f"{self._option(side)}."
        )

    def require_distinct(self, statuses: Statuses) -> None:
        """Refuse causes that are too many, or of which one looks like another status, misspelt."""
        if len(statuses.events) > _MOST_CAUSES:
            raise InputError(
                f"Apart from the values in censored, {self.column} has over {_MOST_CAUSES} values, "
                "and each would be a cause with a hazard of its own. Join them into fewer."
            )
        absent = [label for label in statuses.censored if label not in self.counts]
        by_spelling = {label.casefold().strip(): label for label in statuses.censored}
        for label in statuses.events:
            other = by_spelling.setdefault(label.casefold().strip(), label)
            if other == label and as_number(label) is None:
                other = next(iter(difflib.get_close_matches(label, absent, 1, _ALIKE)), label)
            if other != label:
                raise InputError(
                    f"{self.column} is {self._counted([label])}, which would be a cause of its "
                    f"own, but looks like {self._literal(other)}. Spell them alike or, if it means "
                    "censored, list it in censored (--censored)."
                )

    def several_causes(self, statuses: Statuses, model: str) -> InputError:
        """Refuse several causes, in a model that takes one kind of event."""
        causes = sorted(statuses.events, key=lambda label: -self.counts[label])
        text = (
            f"Apart from the values in censored, {self.column} is {self._counted(causes)}, and "
            f"{model} takes one kind of event. Correct any misspelling. For competing risks, with "
            "each cause's incidence, use bayes-hazard or cox. For the hazard of "
            f"{self._literal(causes[0])} alone, give "
            f"{self._option([*statuses.censored, *causes[1:]])}: its chances are then those of a "
            "world without the other events."
        )
        name = column_node(self.column).text
        present = [label for label in statuses.censored if label in self.counts]
        tests = [f"{name} != {self._literal(label)}" for label in present if label != EMPTY]
        if not tests:
            return InputError(text)
        any_event = tests[0] if len(tests) == 1 else " * ".join(f"({test})" for test in tests)
        if EMPTY in present:
            any_event = f"coalesce({any_event}, 0)"
        return InputError(
            f"{text} For the first event of any kind, keep censored and write "
            f"{self._with_status(any_event)}."
        )
