"""The typed columns that a source of data hands to a formula, a chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from linbayes.common.arrays import Indices, Mask, Vector
from linbayes.common.labels import as_number, label_of
from linbayes.errors import InputError, UnknownColumnError, listing, quoted, suggestion

Kind = Literal["number", "boolean", "date", "text", "code", "lower_bound", "upper_bound"]
"""A "code" is a category that may be spelled as a number: 2 and 2.0 are then one level."""

OPEN_SIDES: Mapping[str, float] = {"lower_bound": -np.inf, "upper_bound": np.inf}
"""An empty cell in a column of bounds means that the range is open on that side."""

Selection: TypeAlias = slice | Indices | Mask | list[int]
"""Some rows, chosen in any of the ways that index a NumPy array."""


@dataclass(frozen=True)
class Categories:
    """A categorical column, in which each row's code is the position of its label."""

    codes: Indices  # -1 where missing
    labels: tuple[str, ...]

    def __getitem__(self, rows: Selection) -> Categories:
        return Categories(self.codes[rows], self.labels)

    @staticmethod
    def of(values: Column, *, boolean: bool) -> Categories:
        """Convert a column with no missing values to categories, one for each distinct value."""
        if isinstance(values, Categories):
            return values
        if boolean:
            return Categories(values.astype(np.intp), ("False", "True"))
        distinct, codes = np.unique(values, return_inverse=True)
        return Categories(codes, tuple(map(label_of, distinct.tolist())))

    def present(self) -> set[str]:
        """Return the labels that at least one row has."""
        used = np.flatnonzero(np.bincount(self.codes + 1, minlength=len(self.labels) + 1)[1:])
        return {self.labels[code] for code in used}


Column = Vector | Categories
"""Numbers, booleans and dates are float64, with NaN where missing."""


@dataclass(frozen=True)
class Chunk:
    """Some rows of a table, held as named columns of equal length."""

    columns: Mapping[str, Column]
    numbers: Indices  # each row's number in its file, from 1, for messages
    where: str = ""  # the file or partition, if there are several
    # A data frame of the columns that pass to the output untouched. The core can't name its type.
    kept: Any = None

    def __len__(self) -> int:
        return len(self.numbers)

    def row(self, position: int | np.intp) -> str:
        """Name one of these rows for a message, as in "row 17"."""
        return f"row {self.numbers[position]}{self.where}"

    def take(self, rows: Selection) -> Chunk:
        """Return the selected rows. The columns in `kept` survive only a selection by a slice."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        passed_through = None
        if self.kept is not None and isinstance(rows, slice):
            passed_through = self.kept[rows]
        return replace(self, columns=columns, numbers=self.numbers[rows], kept=passed_through)

    def filter(self, wanted: Mask) -> Chunk:
        """Return the rows that the mask marks, without a copy if it marks them all."""
        return (
            self if np.count_nonzero(wanted) == len(wanted) else self.take(np.flatnonzero(wanted))
        )

    def pieces(self, most_rows: int) -> Iterator[Chunk]:
        """Split the rows into the fewest runs of at most `most_rows`, of about equal length."""
        if len(self) <= most_rows:
            yield self
            return
        n_pieces = math.ceil(len(self) / most_rows)
        size = math.ceil(len(self) / n_pieces)
        for start in range(0, len(self), size):
            yield self.take(slice(start, start + size))

    def complete(self, names: Iterable[str] | None = None) -> Mask:
        """Mark the rows that have a value in every named column, or by default in every column."""
        complete = np.ones(len(self), dtype=bool)
        for name in self.columns if names is None else names:
            values = self.columns[name]
            if isinstance(values, Categories):
                complete &= values.codes >= 0
            else:
                complete &= values == values  # only NaN differs from itself
        return complete


def match_name(name: str, known: Collection[str]) -> list[str]:
    """List the columns that a user's name may mean: itself, or else those equal but for case."""
    if name in known:
        return [name]
    folded = label_of(name).casefold()
    return [candidate for candidate in known if candidate.casefold() == folded]


def resolve_name(name: str, known: Collection[str], role: str = "") -> str:
    """Return the one column that a user's name means, or raise an `InputError`.

    `role` follows the name in the message, to say what the column was wanted for.
    """
    matches = match_name(name, known)
    if len(matches) > 1:
        raise InputError(
            f"{quoted(name)} could be {listing(map(quoted, matches), last='or')}. Type one exactly."
        )
    if not matches:
        hint = suggestion(name, known)
        if "," in name and all(match_name(part.strip(), known) for part in name.split(",")):
            hint = (
                "A name is not split at its commas. Where several columns are allowed, give a "
                "list, or repeat the flag for each."
            )
        raise UnknownColumnError(f"The data has no column {quoted(name)}{role}. {hint}")
    return matches[0]


def typed_labels(labels: Sequence[str], kind: Kind) -> list[bool | float | str | None]:
    """Convert labels back to the values that their column had: booleans, numbers or text.

    Labels become numbers only if each would be spelled the same again, so "007" stays text.
    """
    if kind == "boolean" and set(labels) <= {"False", "True"}:
        return [label == "True" for label in labels]
    numbers = [as_number(label) for label in labels]
    if kind == "text" or list(map(label_of, numbers)) != list(labels):
        return list(labels)
    are_integers = all(label.removeprefix("-").isdecimal() for label in labels)
    return list(map(int, labels)) if are_integers else list(numbers)
