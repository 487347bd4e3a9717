"""Typed columns of some rows: what a source hands to a formula."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from linbayes.core.common.labels import as_number, label_of
from linbayes.core.linalg.arrays import Indices, Mask, Vector
from linbayes.errors import InputError, listing, quoted, suggestion

Kind = Literal["number", "boolean", "date", "text", "code", "lower_bound", "upper_bound"]
"""A "code" is a category that may be spelled as a number: 2 and 2.0 are then one level."""

OPEN_SIDES: Mapping[str, float] = {"lower_bound": -np.inf, "upper_bound": np.inf}
"""A bound is a number, and this is what its empty cells stand for."""


@dataclass(frozen=True)
class Categories:
    codes: Indices  # -1 where missing
    labels: tuple[str, ...]

    def __getitem__(self, rows: Any) -> Categories:
        return Categories(self.codes[rows], self.labels)

    @staticmethod
    def of(values: Column, *, boolean: bool) -> Categories:
        """Complete values as categories."""
        if isinstance(values, Categories):
            return values
        if boolean:
            return Categories(values.astype(np.intp), ("False", "True"))
        distinct, codes = np.unique(values, return_inverse=True)
        return Categories(codes, tuple(map(label_of, distinct.tolist())))

    def present(self) -> set[str]:
        used = np.flatnonzero(np.bincount(self.codes + 1, minlength=len(self.labels) + 1)[1:])
        return {self.labels[at] for at in used}


Column = Vector | Categories
"""Numbers, booleans and dates are float64, with NaN where missing."""


@dataclass(frozen=True)
class Chunk:
    columns: Mapping[str, Column]
    numbers: Indices  # of the rows, from 1, for messages
    where: str = ""  # the file or partition, if there are several
    kept: Any = None  # columns that pass through to the output untouched

    def __len__(self) -> int:
        return len(self.numbers)

    def row(self, at: Any) -> str:
        return f"row {self.numbers[at]}{self.where}"

    def take(self, rows: Any) -> Chunk:
        columns = {name: values[rows] for name, values in self.columns.items()}
        kept = self.kept[rows] if self.kept is not None and isinstance(rows, slice) else None
        return replace(self, columns=columns, numbers=self.numbers[rows], kept=kept)

    def filter(self, wanted: Mask) -> Chunk:
        return self if wanted.all() else self.take(np.flatnonzero(wanted))

    def pieces(self, most_rows: int) -> Iterator[Chunk]:
        if len(self) <= most_rows:
            yield self
            return
        size = -(-len(self) // -(-len(self) // most_rows))
        yield from (self.take(slice(at, at + size)) for at in range(0, len(self), size))

    def complete(self, names: Any = None) -> Mask:
        complete = np.ones(len(self), dtype=bool)
        for name in self.columns if names is None else names:
            values = self.columns[name]
            complete &= values.codes >= 0 if isinstance(values, Categories) else values == values
        return complete


def match_name(name: str, known: Mapping[str, Any]) -> list[str]:
    """The columns that a typed name may mean: itself, or else those that differ only in case."""
    if name in known:
        return [name]
    folded = label_of(name).casefold()
    return [candidate for candidate in known if candidate.casefold() == folded]


def resolve_name(name: str, known: Mapping[str, Any], role: str = "") -> str:
    fits = match_name(name, known)
    if len(fits) > 1:
        raise InputError(
            f"{quoted(name)} could be {listing(map(quoted, fits), last='or')}. Type one exactly."
        )
    if not fits:
        raise InputError(f"The data has no column {quoted(name)}{role}. {suggestion(name, known)}")
    return fits[0]


def typed_labels(labels: Sequence[str], kind: Kind) -> list[Any]:
    """As the column had them."""
    if kind == "boolean":
        return [label == "True" for label in labels]
    numbers = [as_number(label) for label in labels]
    if kind == "text" or list(map(label_of, numbers)) != list(labels):
        return list(labels)
    whole = all(label.removeprefix("-").isdecimal() for label in labels)
    return list(map(int, labels)) if whole else numbers
