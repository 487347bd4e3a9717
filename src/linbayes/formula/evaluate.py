"""The values of an expression on complete rows, in float64."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import repeat
from typing import Any

import numpy as np

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.common.columns import Categories, Chunk, Column, Kind
from linbayes.common.labels import as_number, label_of
from linbayes.errors import InputError, listing, quoted
from linbayes.formula.dates import as_days
from linbayes.formula.expressions import COMPARISONS, LABELLERS, STANDARDISERS, Node
from linbayes.formula.functions import FUNCTIONS
from linbayes.formula.nulls import has_value

_SEPARATOR = re.compile(r"(?<!\\):")


@dataclass(frozen=True)
class Extent:
    """What a transform learned about its argument, frozen at the first fit."""

    mean: float
    sd: float
    low: float
    high: float
    distinct: int = 0  # its values, counted up to the most that a smooth can use
    quantiles: tuple[float, ...] = ()  # where a smooth's rows crowd together


def is_boolean(node: Node, kinds: Mapping[str, Kind]) -> bool:
    bare = (node.children[0] if node.op in LABELLERS else node).bare
    return bare.op in COMPARISONS or (bare.op == "column" and kinds[bare.value] == "boolean")


def is_categorical(node: Node, kinds: Mapping[str, Kind]) -> bool:
    return (
        node.op in (*LABELLERS, "cbind")
        or is_boolean(node, kinds)
        or (node.op == "column" and kinds[node.value] in ("text", "code"))
    )


def compared_with_text(node: Node) -> tuple[Node, str] | None:
    if node.op in ("==", "!="):
        for side, other in (node.children, node.children[::-1]):
            if other.op == "text":
                return side.bare, other.value
    return None


def shifted_name(node: Node) -> str:
    """Of a column that stands in for an expression, in a slope. No table's name starts so."""
    return f" shifted {node.text}"


def term_values(node: Node, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    """Of the number that a term's columns are made from."""
    shifted = chunk.columns.get(shifted_name(node))
    return numbers(node, chunk, extents) if shifted is None else np.asarray(shifted)


def numbers(node: Node, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    with np.errstate(all="ignore"):
        values = _values(node, chunk, extents)
    assert not isinstance(values, Categories)
    return values if np.ndim(values) else np.full(len(chunk), values)


def categories(
    node: Node, chunk: Chunk, extents: Mapping[str, Extent], kinds: Mapping[str, Kind]
) -> Categories:
    if node.op == "|":
        return reduce(_combined, (categories(c, chunk, extents, kinds) for c in node.children))
    inner = (node.children[0] if node.op in LABELLERS else node).bare
    found = chunk.columns[inner.value] if inner.op == "column" else None
    values = found if isinstance(found, Categories) else numbers(inner, chunk, extents)
    return Categories.of(values, boolean=is_boolean(node, kinds))


def _combined(left: Categories, right: Categories) -> Categories:
    pairs, codes = np.unique(left.codes * len(right.labels) + right.codes, return_inverse=True)
    # A colon of the right label's own is marked, so that no two pairs read alike.
    marked = [label.replace(":", "\\:") for label in right.labels]
    places = zip(*np.divmod(pairs, max(len(marked), 1)), strict=True)
    return Categories(codes, tuple(f"{left.labels[a]}:{marked[b]}" for a, b in places))


def parts_of_labels(labels: Sequence[str], n_columns: int, places: Sequence[int]) -> list[str]:
    """From the labels of several columns combined, those of the columns at these places."""

    def chosen(label: str) -> str:
        pieces = _SEPARATOR.split(label) if "\\" in label else label.split(":")
        if len(pieces) < n_columns:
            return label
        # Only the first column's own colons are unmarked.
        first = ":".join(pieces[: 1 - n_columns])
        parts = [first, *(piece.replace("\\:", ":") for piece in pieces[1 - n_columns :])]
        return ":".join([parts[places[0]], *(parts[at].replace(":", "\\:") for at in places[1:])])

    if list(places) == list(range(len(places))) and not any("\\" in label for label in labels):
        return [label.rsplit(":", n_columns - len(places))[0] for label in labels]
    return list(map(chosen, labels))


def defined(nodes: Sequence[Node], chunk: Chunk, extents: Mapping[str, Extent]) -> Mask:
    """The rows in which all these expressions are finite."""
    found = np.ones(len(chunk), dtype=bool)

    def note(node: Node, values: Any, chunk: Chunk) -> None:
        np.logical_and(found, np.isfinite(values), out=found)

    with np.errstate(all="ignore"):
        for node in nodes:
            _values(node, chunk, extents, note)
    return found


def _values(
    node: Node,
    chunk: Chunk,
    extents: Mapping[str, Extent],
    check: Callable[[Node, Any, Chunk], None] | None = None,
) -> Column:
    node = node.bare
    if node.op == "number":
        return np.float64(node.value)  # type: ignore[return-value]
    if node.op == "text":
        return np.float64(as_days(node.value))  # type: ignore[return-value]
    if (pair := compared_with_text(node)) is not None and not _is_date(*pair, chunk):
        return _equals_text(*pair, chunk) if node.op == "==" else 1 - _equals_text(*pair, chunk)
    if node.op == "column":
        values = chunk.columns[node.value]
        if isinstance(values, Categories):
            raise InputError(f"{node.name} holds text, so it can't be used as a number.")
    elif node.op in STANDARDISERS:
        extent = extents[node.children[0].text]
        values = np.asarray(_values(node.children[0], chunk, extents, check)) - extent.mean
        values = values / (extent.sd or 1.0) if node.op == "scale" else values
    else:
        function = FUNCTIONS[node.op]
        if function.accepts_nulls:
            inner: Sequence[Column] = arguments(node, chunk, extents)
        else:
            inner = [_values(child, chunk, extents, check) for child in node.children]
        values = function.value(*inner).astype(np.float64, copy=False)
    (check or require_finite)(node, values, chunk)
    return values


def arguments(node: Node, chunk: Chunk, extents: Mapping[str, Extent]) -> list[Vector]:
    """Return the values that a function is given. Only one that accepts nulls gets NaN."""
    if not FUNCTIONS[node.op].accepts_nulls:
        return [numbers(child, chunk, extents) for child in node.children]
    return [_with_nulls(child, chunk, extents) for child in node.children]


def _with_nulls(node: Node, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    """Return NaN where an expression is empty, and infinity where it is undefined.

    So the log of a negative number is never taken for a hole, and is an error only if it is used.
    """
    present, values = has_value(node, chunk), np.full(len(chunk), np.nan)
    rows = chunk.filter(present)
    usable = defined([node], rows, extents)
    places = np.flatnonzero(present)
    values[places[~usable]] = np.inf
    values[places[usable]] = numbers(node, rows.filter(usable), extents)
    return values


def require_finite(node: Node, values: Any, chunk: Chunk) -> None:
    finite = np.isfinite(values)
    if finite.all() or not len(chunk):
        return
    at = int(np.argmin(finite.all(axis=1) if finite.ndim == 2 else finite))
    if node.op == "column":
        raise InputError(
            f"{node.name} is infinite in {chunk.row(at)}. Correct the value, or leave it empty."
        )
    raise InputError(
        f"{node.name} is infinite or undefined in {row_of(node, chunk, at)}. "
        "Drop such rows, or change the formula."
    )


def row_of(node: Node, chunk: Chunk, at: int) -> str:
    """A row's number and, for an expression, the values of its columns there."""
    given = {} if node.op == "column" else {name: chunk.columns[name] for name in node.columns()}
    where = listing(
        f"{name} is {v[at]:g}" for name, v in given.items() if isinstance(v, np.ndarray)
    )
    return f"{chunk.row(at)}, where {where}" if where else chunk.row(at)


def _is_date(side: Node, text: str, chunk: Chunk) -> bool:
    columns = [chunk.columns[name] for name in side.columns()]
    numeric = bool(columns) and not any(isinstance(values, Categories) for values in columns)
    return numeric and as_days(text) is not None


def _equals_text(side: Node, text: str, chunk: Chunk) -> Vector:
    values = chunk.columns[side.value] if side.op == "column" else None
    if not isinstance(values, Categories):
        raise InputError(f"{side.name} is not a column of text, so it can't equal {quoted(text)}.")
    equal = np.array([label == label_of(text) for label in values.labels], dtype=np.float64)
    return equal[values.codes]


def label_places(labels: Sequence[str], places: Mapping[str, int]) -> Indices:
    """Where each label stands among the known levels, or -1."""
    found = np.fromiter(map(places.get, labels, repeat(-1)), np.intp, len(labels))
    if (unknown := np.flatnonzero(found < 0)).size and all(
        as_number(x) is not None for x in places
    ):
        by_value = {as_number(level): at for level, at in places.items()}
        # 7 finds "007", so long as no two levels are the same number.
        if len(by_value) == len(places):
            found[unknown] = [by_value.get(as_number(labels[at]), -1) for at in unknown.tolist()]
    return found


def level_numbers(
    name: str, values: Categories, levels: tuple[str, ...], chunk: Chunk, noun: str = "level"
) -> Indices:
    """Each row's place among the known levels."""
    places = {level: at for at, level in enumerate(levels)}
    found: Indices = label_places(values.labels, places)[values.codes]
    if len(found) and found.min() < 0:
        at = int(found.argmin())
        raise InputError(
            f"{name} has a {noun} {quoted(values.labels[values.codes[at]])} ({chunk.row(at)}) that "
            f"the model never saw. It knows {listing(levels)}."
        )
    return found
