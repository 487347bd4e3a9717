"""`Surv` and `between` write a censored response, which is known only to lie within bounds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.common.columns import Categories, Chunk, Column, Kind
from linbayes.common.labels import find_label, label_of
from linbayes.core.families.response import Response
from linbayes.core.summaries.bounds import Bounds, bounds_of
from linbayes.errors import InputError, listing, quoted
from linbayes.formula import evaluate
from linbayes.formula.expressions import COMPARISONS, Node
from linbayes.formula.nulls import Nullable, has_value

# A row that stands for several joined spans has its times and its ending in these columns.
ENTRY, STOP, EVENT = " entry", " stop", " event"
EMPTY = ""  # the label of an empty status
NO_LENGTH = (
    "Such a row has no time at risk. Drop it if it is censored. If it has an event, add a little "
    "to its end, such as half the unit in which times were recorded."
)


@dataclass(frozen=True)
class Statuses:
    """These are the labels in a column that mean censored, and those that have meant an event."""

    column: str
    censored: tuple[str, ...]
    events: tuple[str, ...] = ()
    cause: str | None = None  # of events that compete, the one for which the others are censoring

    @staticmethod
    def among(column: str, listed: Sequence[str], labels: Sequence[str]) -> Statuses:
        """Find the listed values among a column's labels. Every other label is an event."""
        censored = []
        for value in listed:
            place = find_label(value, labels)
            censored.append(value if place is None else labels[place])
        event_labels = tuple(label for label in labels if label not in censored)
        return Statuses(column, tuple(dict.fromkeys(censored)), event_labels)


def status_column(response: Node, kinds: Mapping[str, Kind]) -> str | None:
    """Return the column that is the status of `Surv`, or that the status compares with a value."""
    if response.op != "Surv":
        return None
    *times, status = response.children
    if status.bare.op == "column":
        return str(status.bare.value)
    time_columns = {name for node in times for name in node.columns()}
    comparisons = (part for part in status.walk() if part.op in COMPARISONS)
    for part in sorted(comparisons, key=lambda part: part.op not in ("==", "!=")):
        names = part.columns()
        if len(names) == 1 and names[0] not in time_columns and kinds[names[0]] != "date":
            return names[0]
    return None


def causes(response: Node, statuses: Statuses | None) -> tuple[str, ...]:
    """Return the labels of the causes that compete, or nothing if there is one kind of event."""
    if statuses is None or len(statuses.events) < 2 or not response.children[-1].bare.is_column:
        return ()
    return statuses.events


def labels_listed(censored: Iterable[object] | str | None) -> tuple[str, ...] | None:
    """Return the labels that the option `censored` gives, as a list or as one value."""
    if censored is None:
        return None
    values = censored if np.iterable(censored) and not isinstance(censored, str) else [censored]
    # None and NaN both stand for an empty cell.
    return tuple(EMPTY if x is None or x != x else label_of(x) for x in values)


def listed_statuses(
    response: Node, kinds: Mapping[str, Kind], censored: tuple[str, ...] | None
) -> Statuses | None:
    """Return what the option `censored` says. Without it, a status of words is refused."""
    column = status_column(response, kinds)
    if censored is None:
        if column and response.children[-1].bare.op == "column" and kinds[column] == "text":
            raise InputError(
                f"{column} holds words, and which of them is the event is never guessed. Write "
                f"{response.children[-1].text} == {quoted('its word')} in Surv(), or list the "
                "words that mean censored in censored (--censored). Each other word is then a "
                "cause, and several are competing risks."
            )
        return None
    if column is None:
        raise InputError(
            "censored lists the values of a status that mean censored, so it needs a response "
            "such as Surv(time, status)."
        )
    return Statuses(column, censored)


def nullable(nodes: Iterable[Node], statuses: Statuses | None) -> Nullable:
    """Return what a row may lack: what `coalesce` fills, and a status that is censored if empty."""
    filled = Nullable.of(nodes)
    if statuses is None or EMPTY not in statuses.censored:
        return filled
    return replace(filled, columns=filled.columns | {statuses.column})


def status_labels(values: Column, *, boolean: bool) -> Categories:
    """Return a status as categories, one of which is `EMPTY`."""
    present = values.codes >= 0 if isinstance(values, Categories) else ~np.isnan(values)
    known = Categories.of(values[present], boolean=boolean)
    codes = np.full(len(present), len(known.labels))
    codes[present] = known.codes
    return Categories(codes, (*known.labels, EMPTY))


def bound_kinds(response: Node, needed: set[str]) -> dict[str, Kind]:
    """Return the columns of `between` that may be empty: those on one side, and nowhere else."""
    if response.op != "between":
        return {}
    low, high = (set(side.columns()) for side in response.children)
    lower: dict[str, Kind] = dict.fromkeys(low - high - needed, "lower_bound")
    return lower | dict.fromkeys(high - low - needed, "upper_bound")


def bounds(response: Node, chunk: Chunk, statuses: Statuses | None = None) -> Bounds:
    """Return the bounds of complete rows."""
    if response.op == "between":
        return _between(response, chunk)
    if STOP in chunk.columns:
        entry, stop = (np.asarray(chunk.columns[name]) for name in (ENTRY, STOP))
        return bounds_of(stop, np.where(events(response, chunk, statuses), stop, np.inf), entry)
    *times, _ = response.children
    *start, stop = (evaluate.numbers(node, chunk, {}) for node in times)
    has_event = events(response, chunk, statuses)
    if start:
        rule = f"it must come after {times[0].name}"
        _refuse(start[0] > stop, times[1], stop, chunk, rule)
        _refuse(start[0] == stop, times[1], stop, chunk, f"{rule}. {NO_LENGTH}")
    return bounds_of(stop, np.where(has_event, stop, np.inf), *start)


def events(response: Node, chunk: Chunk, statuses: Statuses | None) -> Mask:
    """Return the rows that end in an event, or in one of the cause that the statuses are for."""
    numbers = endings(response, chunk, statuses)
    if statuses is None or statuses.cause is None:
        return numbers > 0
    return np.equal(numbers, 1 + statuses.events.index(statuses.cause))


def endings(response: Node, chunk: Chunk, statuses: Statuses | None) -> Indices:
    """Return 0 for each censored row and 1 for an event or, of several `causes`, its number from 1.

    A status that the fit never saw is refused.
    """
    status = response.children[-1]
    if EVENT in chunk.columns:
        return np.asarray(chunk.columns[EVENT]).astype(np.intp)
    if statuses is None:
        return _true_or_false(status, chunk).astype(np.intp)
    known = (*statuses.censored, *statuses.events)
    boolean = bool({"True", "False"} & set(known))
    labels = status_labels(chunk.columns[statuses.column], boolean=boolean)
    numbered = {label: place for place, label in enumerate(known)}
    places = evaluate.label_places(labels.labels, numbered)[labels.codes]
    if status.bare.op == "column":
        has_event = places >= len(statuses.censored)
    else:
        present = has_value(status, chunk)
        has_event = np.zeros(len(chunk), dtype=bool)
        has_event[present] = _true_or_false(status, chunk.filter(present))
    if (unknown := ~has_event & (places < 0)).any():
        first = int(unknown.argmax())
        raise InputError(
            f"{statuses.column} is {quoted(labels.labels[labels.codes[first]])} in "
            f"{chunk.row(first)}, and the model knows only {listing(map(quoted, known))}. Correct "
            "it or, if it means censored, fit again with it in censored (--censored)."
        )
    return has_event * (places - len(statuses.censored) + 1 if causes(response, statuses) else 1)


def _true_or_false(status: Node, chunk: Chunk) -> Mask:
    """Evaluate a status that must be 0 or 1 in every row."""
    seen = evaluate.numbers(status, chunk, {})
    if (bad := (seen != 0) & (seen != 1)).any():
        first = int(bad.argmax())
        written = status.text if status.op == "column" else "status"
        raise InputError(
            f"{status.name} is {seen[first]:g} in {evaluate.row_of(status, chunk, first)}, but an "
            "event is 0 or 1, or true or false. Say which value is the event, as in "
            f"{written} == 2, or list those that mean censored in censored (--censored). With "
            "censored=[0], each other value is a cause, and several are competing risks."
        )
    return seen > 0


def _between(response: Node, chunk: Chunk) -> Bounds:
    """Return the bounds of `between`, and refuse any that enclose nothing or everything."""
    lower, upper = response.children
    low, high = _side(lower, chunk, -np.inf), _side(upper, chunk, np.inf)
    _refuse(low > high, lower, low, chunk, f"it can't be above {upper.name}")
    _refuse(low == np.inf, lower, low, chunk, "a lower bound can't be infinitely high")
    _refuse(high == -np.inf, upper, high, chunk, "an upper bound can't be infinitely low")
    _refuse(np.isinf(low) & np.isinf(high), lower, low, chunk, f"{upper.name} is open too")
    return bounds_of(low, high)


def _side(node: Node, chunk: Chunk, open_: float) -> Vector:
    """Evaluate one bound. It is `open_` where it is empty, or is a lower bound of log(0)."""
    if node.bare.op == "column":
        return np.asarray(chunk.columns[node.bare.value])
    cells = {name: np.asarray(chunk.columns[name]) for name in node.columns()}
    finite = {name: np.where(np.isinf(column), np.nan, column) for name, column in cells.items()}
    chunk = replace(chunk, columns=finite)
    known = has_value(node, chunk)
    values = np.full(len(chunk), open_)
    if node.bare.op == "log" and open_ < 0:
        known[known] = evaluate.numbers(node.bare.children[0], chunk.filter(known), {}) != 0
    values[known] = evaluate.numbers(node, chunk.filter(known), {})
    return values


def require_valid(node: Node, response: Response, chunk: Chunk, statuses: Statuses | None) -> None:
    """Refuse bounds outside a family of positive values, in which a lower bound of 0 is open."""
    limits = bounds(node, chunk, statuses)
    first, last = node.children[:2]
    if node.op == "Surv":
        last = node.children[-2]
        earliest = limits["entry" if len(node.children) > 2 else "low"]
    else:
        earliest = limits["low"]
    negative = np.isfinite(earliest) & (earliest < 0)
    _refuse(negative, first, earliest, chunk, f"a {response.noun} can't be negative")
    _refuse(limits["high"] <= response.low, last, limits["high"], chunk, response.requirement)


def _refuse(bad: Mask, node: Node, values: Vector, chunk: Chunk, rule: str) -> None:
    """Raise an error that names the first bad row and the rule that it breaks, if there is one."""
    if bad.any():
        first = int(bad.argmax())
        where = evaluate.row_of(node, chunk, first)
        raise InputError(f"{node.name} is {values[first]:.15g} in {where}, but {rule.rstrip('.')}.")
