"""This module evaluates an expression on complete rows, in float64."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from itertools import repeat

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Vector
from linbayes.common.columns import Categories, Chunk, Column, Kind
from linbayes.common.labels import as_number, label_of
from linbayes.errors import InputError, listing, quoted
from linbayes.formula.calendar_parts import PARTS
from linbayes.formula.dates import as_days
from linbayes.formula.expressions import COMPARISONS, LABELLERS, STANDARDISERS, Node
from linbayes.formula.functions import FUNCTIONS
from linbayes.formula.nulls import has_value

_SEPARATOR = re.compile(r"(?<!\\):")
_FOR_UNSEEN = ' Drop such rows or, in predict, give unseen="null" or unseen="average" (--unseen).'


@dataclass(frozen=True)
class Extent:
    """An extent is what a transform learned about its argument, frozen at the first fit."""

    mean: float
    sd: float
    low: float
    high: float
    distinct: int = 0  # its values, counted up to the most that a smooth can use
    quantiles: tuple[float, ...] = ()  # where a smooth's rows crowd together


def is_boolean(node: Node, kinds: Mapping[str, Kind]) -> bool:
    """Say whether an expression is a test or a column of booleans, even within C()."""
    bare = node.labelled_part
    is_test = bare.op in (*COMPARISONS, "isna")
    return is_test or (bare.op == "column" and kinds.get(bare.value) == "boolean")


def is_categorical(node: Node, kinds: Mapping[str, Kind]) -> bool:
    """Say whether an expression's values are labels, and not numbers."""
    return (
        node.op in (*LABELLERS, "cbind")
        or bool(node.labels)
        or node.bare.gives_labels
        or is_boolean(node, kinds)
        or (node.op == "column" and kinds[node.value] in ("text", "code"))
    )


def compared_with_text(node: Node) -> tuple[Node, str] | None:
    """Return x and the text, for x == "text" or x != "text" in either order. Else return None."""
    if node.op in ("==", "!="):
        for side, other in (node.children, node.children[::-1]):
            if other.op == "text":
                return side.bare, other.value
    return None


def shifted_name(node: Node) -> str:
    """Name the column that stands in for an expression while a question moves or sets it.

    The name starts with a space, as no name in a table does.
    """
    return f" shifted {node.text}"


def level_name(node: Node) -> str:
    """Name the column whose labels, where it has any, stand in for those of a category."""
    return f" level of {node.labelled_part.text}"


def term_values(node: Node, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    """Return the number that a term's columns are made from, or its shifted stand-in if any."""
    shifted = chunk.columns.get(shifted_name(node))
    return numbers(node, chunk, extents) if shifted is None else np.asarray(shifted)


def numbers(node: Node, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    """Evaluate an expression as one number for each row, and refuse any that is not finite."""
    with nullcontext() if node.op == "column" else np.errstate(all="ignore"):
        values = _values(node, chunk, extents)
    assert not isinstance(values, Categories)
    return values if values.ndim else np.full(len(chunk), values)


def numbers_where(wanted: Mask, node: Node, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    """Evaluate an expression in some rows alone, without a copy of the table's other columns."""
    used = {name: chunk.columns[name] for name in node.columns()}
    return numbers(node, replace(chunk, columns=used).filter(wanted), extents)


def categories(
    node: Node, chunk: Chunk, extents: Mapping[str, Extent], kinds: Mapping[str, Kind]
) -> Categories:
    """Evaluate an expression as labels. A grouping by several columns joins them with colons."""
    if node.op == "|":
        return reduce(
            _combined, (categories(child, chunk, extents, kinds) for child in node.children)
        )
    own = _own_labels(node, chunk, extents, kinds)
    if not isinstance(chosen := chunk.columns.get(level_name(node)), Categories):
        return own
    codes = np.where(chosen.codes < 0, own.codes, len(own.labels) + chosen.codes)
    return Categories(codes, own.labels + chosen.labels)


def _own_labels(
    node: Node, chunk: Chunk, extents: Mapping[str, Extent], kinds: Mapping[str, Kind]
) -> Categories:
    inner = node.labelled_part
    if inner.fills_with_label:
        return _with_label_in_holes(inner, chunk, extents, kinds)
    if inner.bands:
        x = numbers(inner.children[0], chunk, extents)
        return Categories(np.searchsorted(inner.options["cuts"], x), inner.bands)
    if inner.labels:
        codes = numbers(inner, chunk, extents).astype(np.intp) - PARTS[inner.op].first
        return Categories(codes, inner.labels)
    column = chunk.columns[inner.value] if inner.op == "column" else None
    values = column if isinstance(column, Categories) else numbers(inner, chunk, extents)
    return Categories.of(values, boolean=is_boolean(node, kinds))


def _with_label_in_holes(
    node: Node, chunk: Chunk, extents: Mapping[str, Extent], kinds: Mapping[str, Kind]
) -> Categories:
    """Evaluate fill(g, "a label"). If g has that label too, the two are one level."""
    argument, label = node.children[0], node.options["label"]
    present = has_value(argument, chunk)
    known = Categories(np.zeros(0, np.intp), ())
    if present.any():
        known = categories(argument, chunk.filter(present), extents, kinds)
    labels = known.labels if label in known.labels else (*known.labels, label)
    codes = np.full(len(chunk), labels.index(label), np.intp)
    codes[present] = known.codes
    return Categories(codes, labels)


def _combined(left: Categories, right: Categories) -> Categories:
    """Cross two categories. Each pair of labels that occurs becomes the label "left:right"."""
    pairs, codes = np.unique(left.codes * len(right.labels) + right.codes, return_inverse=True)
    # A colon of the right label's own is marked, so that no two pairs read alike.
    marked = [label.replace(":", "\\:") for label in right.labels]
    places = zip(*np.divmod(pairs, max(len(marked), 1)), strict=True)
    return Categories(codes, tuple(f"{left.labels[a]}:{marked[b]}" for a, b in places))


def parts_of_labels(labels: Sequence[str], n_columns: int, places: Sequence[int]) -> list[str]:
    """Cut labels that join `n_columns` columns down to the columns at these places.

    For example, the places [0, 2] turn "a:b:c" into "a:c".
    """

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
    """Mark the rows in which all these expressions, and all their parts, are finite."""
    finite = np.ones(len(chunk), dtype=bool)

    def note(node: Node, values: Array, chunk: Chunk) -> None:
        np.logical_and(finite, np.isfinite(values), out=finite)

    with np.errstate(all="ignore"):
        for node in nodes:
            _values(node, chunk, extents, note)
    return finite


def _values(
    node: Node,
    chunk: Chunk,
    extents: Mapping[str, Extent],
    check: Callable[[Node, Array, Chunk], None] | None = None,
) -> Column:
    """Evaluate an expression recursively. A constant gives one number, and not one for each row.

    `check` sees the values of each part. By default it refuses those that are not finite.
    """
    node = node.bare
    if node.op == "number":
        return np.float64(node.value)  # type: ignore[return-value]
    if node.op == "text":
        return np.float64(as_days(node.value))  # type: ignore[return-value]
    if node.op == "median":
        return np.float64(extents[node.text].mean)  # type: ignore[return-value]
    if node.op == "isna":
        return np.where(has_value(node.children[0], chunk), 0.0, 1.0)
    if node.op in PARTS and (chosen := chunk.columns.get(shifted_name(node))) is not None:
        return chosen
    compared = compared_with_text(node)
    if compared is not None and not _is_date(*compared, chunk):
        equal = _equals_text(*compared, chunk, extents)
        return equal if node.op == "==" else 1 - equal
    if node.op == "column":
        values = chunk.columns[node.value]
        if isinstance(values, Categories):
            raise InputError(f"{node.name} holds text, so it can't be used as a number.")
    elif node.gives_labels:
        raise InputError(f"{node.name} is a category, so it can't be used as a number.")
    elif node.op in STANDARDISERS:
        extent = extents[node.children[0].text]
        values = np.asarray(_values(node.children[0], chunk, extents, check)) - extent.mean
        if node.op == "scale":
            values = values / (extent.sd or 1.0)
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

    So the log of a negative number is not taken as missing, and is an error only if it is used.
    """
    present = has_value(node, chunk)
    values = np.full(len(chunk), np.nan)
    if node.bare.is_column and isinstance(column := chunk.columns.get(node.bare.value), np.ndarray):
        return np.where(present, column, values)
    rows = chunk.filter(present)
    usable = defined([node], rows, extents)
    places = np.flatnonzero(present)
    values[places[~usable]] = np.inf
    values[places[usable]] = numbers(node, rows.filter(usable), extents)
    return values


def require_finite(node: Node, values: Array, chunk: Chunk) -> None:
    """Raise an `InputError` that names the first row whose value is infinite or undefined."""
    finite = np.isfinite(values)
    if np.count_nonzero(finite) == finite.size or not len(chunk):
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
    """Name a row for a message. For an expression, add the values of its columns in that row."""
    inputs = {} if node.op == "column" else {name: chunk.columns[name] for name in node.columns()}
    where = listing(
        f"{name} is {values[at]:g}"
        for name, values in inputs.items()
        if isinstance(values, np.ndarray)
    )
    return f"{chunk.row(at)}, where {where}" if where else chunk.row(at)


def _is_date(side: Node, text: str, chunk: Chunk) -> bool:
    """Say whether text is to be read as a date: it spells one, and is compared with numbers."""
    columns = [chunk.columns[name] for name in side.columns()]
    numeric = bool(columns) and not any(isinstance(values, Categories) for values in columns)
    return numeric and not side.gives_labels and as_days(text) is not None


def _equals_text(side: Node, text: str, chunk: Chunk, extents: Mapping[str, Extent]) -> Vector:
    """Return 1 in the rows where a column of labels equals the text, and 0 in the others."""
    values = chunk.columns[side.value] if side.op == "column" else None
    if side.labels or side.gives_labels:
        values = categories(side, chunk, extents, {})
    if not isinstance(values, Categories):
        raise InputError(f"{side.name} is not a column of text, so it can't equal {quoted(text)}.")
    equal = np.array([label == label_of(text) for label in values.labels], dtype=np.float64)
    return equal[values.codes]


def label_places(labels: Sequence[str], places: Mapping[str, int]) -> Indices:
    """Return each label's place among the known levels, or -1 if it is not one of them."""
    codes = np.fromiter(map(places.get, labels, repeat(-1)), np.intp, len(labels))
    (unknown,) = (codes < 0).nonzero()
    if unknown.size and all(as_number(level) is not None for level in places):
        by_value = {as_number(level): at for level, at in places.items()}
        # 7 finds "007", so long as no two levels are the same number.
        if len(by_value) == len(places):
            codes[unknown] = [by_value.get(as_number(labels[at]), -1) for at in unknown.tolist()]
    return codes


def level_numbers(
    name: str, values: Categories, levels: tuple[str, ...], chunk: Chunk, noun: str = "level"
) -> Indices:
    """Return each row's place among the known levels, and refuse a level that is new."""
    places = {level: at for at, level in enumerate(levels)}
    codes: Indices = label_places(values.labels, places)[values.codes]
    if len(codes) and codes.min() < 0:
        at = int(codes.argmin())
        remedy = _FOR_UNSEEN if noun == "level" else ""
        raise InputError(
            f"{name} has a {noun} {quoted(values.labels[values.codes[at]])} ({chunk.row(at)}) that "
            f"the model never saw. It knows {listing(levels)}.{remedy}"
        )
    return codes
