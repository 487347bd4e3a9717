"""The kind of values that each column holds is inferred from the first rows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from linbayes.common.columns import Kind
from linbayes.common.labels import (
    FALSE_WORDS,
    NO_WORDS,
    TRUE_WORDS,
    YES_WORDS,
    as_number,
    label_of,
)
from linbayes.errors import quoted
from linbayes.io.columns.dates import DATE_PATTERN, day_formats, has_format
from linbayes.io.columns.numbers import Spelling, is_missing, unnamed, without_marks
from linbayes.io.columns.periods import (
    could_be_dates,
    digits_format,
    dotted_months,
    named_unit,
    period_format,
)
from linbayes.io.header import UNNAMED, is_value
from linbayes.io.options import Reading

if TYPE_CHECKING:
    from linbayes.io.columns.value_labels import ValueLabels

_WITH_UNIT = r"^[<>≤≥~≈]?\s*[-+−]?[0-9][0-9.,]*\s*[^0-9\s]{0,8}[23]?$"
_IDENTIFIER = re.compile(r"(?i:(^|[_. ])(id|index|row|no|nr)\.?$|^unnamed)|[a-z]I[Dd]$|编号|序号")
_WORD_START = r"^[a-hj-mo-zA-HJ-MO-Z]"  # no number starts so, though "inf" and "nan" do
SAMPLE_ROWS = 20_000  # how many rows the kinds are inferred from
_MOST_CODES = 12  # "10mg", "20mg" are levels; many such values are numbers with a unit


@dataclass
class Schema:
    """A schema holds what is known of a table's columns, with each field keyed by their names."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    empty: set[str] = field(default_factory=set)  # columns whose sampled cells are all empty
    orders: dict[str, list[str]] = field(default_factory=dict)  # levels, as a frame declares them
    unordered: set[str] = field(default_factory=set)  # columns whose `orders` imply no ranking
    marks: dict[str, str] = field(default_factory=dict)  # decimal marks
    date_formats: dict[str, list[str]] = field(default_factory=dict)
    row_numbers: set[str] = field(default_factory=set)  # columns that count the rows
    digits_as_text: set[str] = field(default_factory=set)  # integers stored as text on purpose
    maybe_dates: set[str] = field(default_factory=set)  # which only all the rows can settle
    row_labels: set[str] = field(default_factory=set)  # an index, which "." leaves out
    spelled: set[str] = field(default_factory=set)  # columns with codes such as 2.1 and 2.10
    durations: set[str] = field(default_factory=set)  # read as dates are, but not of the calendar
    separator: str | None = None  # of a delimited file
    hint: str = ""  # for a column that isn't found, where the header may be the wrong line
    undecided: set[str] = field(default_factory=set)  # columns in which no value has been seen
    value_labels: dict[str, ValueLabels] = field(default_factory=dict)
    dtypes: dict[str, pl.DataType] = field(default_factory=dict)  # as stored
    casts: dict[str, pl.DataType] = field(default_factory=dict)  # to the type that files share
    conflicts: dict[str, str] = field(default_factory=dict)  # why a column's files can't be joined

    def adopt(self, name: str, other: Schema) -> None:
        """Copy a column's description from the schema of other rows, which have values in it."""
        self.undecided.discard(name)
        self.empty.discard(name)
        if name in self.value_labels or self.kinds[name] == "code":  # the file has said what it is
            return
        self.kinds[name] = other.kinds[name]
        if name in other.marks:
            self.marks[name] = other.marks[name]
        if name in other.date_formats:
            self.date_formats[name] = other.date_formats[name]
        self.digits_as_text |= other.digits_as_text & {name}
        self.maybe_dates |= other.maybe_dates & {name}
        self.spelled |= other.spelled & {name}


@dataclass(frozen=True)
class _Column:
    """This holds what the first rows say of one column."""

    kind: Kind
    date_formats: list[str] | None = None
    decimal_mark: str | None = None
    counts_rows: bool = False
    digits_as_text: bool = False
    empty: bool = False
    undecided: bool = False


def infer_schema(
    sample: pl.DataFrame, reading: Reading, *, typed: bool, separator: str | None = None
) -> Schema:
    """Infer each column's kind, and how it is written, from a table's first rows.

    `typed` says that the source has types for numbers, so that digits stored as text were meant as
    text.
    """
    schema = Schema(separator=separator)
    for values in sample.get_columns():
        name = values.name
        dtype = values.dtype
        values = without_marks(unnamed(values), reading.marks)
        is_null = values.null_count() == len(values)
        column = _judge(name, dtype, values, reading, typed)
        schema.kinds[name], schema.dtypes[name] = column.kind, dtype
        if column.undecided or is_null or (dtype.is_float() and _is_nan(values)):
            schema.undecided.add(name)
        if column.date_formats is not None:
            schema.date_formats[name] = column.date_formats
        if column.decimal_mark:
            schema.marks[name] = column.decimal_mark
        if column.kind in ("number", "text") and _could_be_dates(values):
            schema.maybe_dates.add(name)
        if column.counts_rows:
            schema.row_numbers.add(name)
        if column.digits_as_text:
            schema.digits_as_text.add(name)
        if column.empty or (is_null and len(values)):
            schema.empty.add(name)
        if dtype == pl.String and column.kind == "number" and alike_codes(values):
            schema.spelled.add(name)
        if dtype in (pl.Duration, pl.Time):
            schema.durations.add(name)
        if isinstance(dtype, pl.Enum):
            schema.orders[name] = dtype.categories.to_list()
    if sample.width > 1 and _is_row_names(sample.to_series(0), schema):
        schema.row_labels.add(sample.columns[0])
    if not typed and sample.height > 2 and _is_words(sample.row(0), schema):
        schema.hint = (
            f"The header was taken to be {quoted(', '.join(sample.columns))}, but the line under "
            "it has words where there should be numbers. If that line is the header, give "
            "--skip-rows (skip_rows in Python) to pass the title."
        )
    return schema


def _could_be_dates(values: pl.Series) -> bool:
    """Say whether a column's values, or its first 200 if text, all look like 202312 or Jan-19."""
    if values.dtype != pl.String:
        return values.dtype.is_numeric() and could_be_dates(values)
    first = values.drop_nulls().head(200).str.strip_chars()
    if not first.str.contains(r"^(\d{6}|[A-Za-z]{3,9}[-/ ]?\d\d$)").any():
        return False
    return could_be_dates(first.filter(~is_missing(first)))


def _is_nan(floats: pl.Series) -> bool:
    """Say whether a column has only NaN, which is how pandas leaves a number out."""
    highest = floats.max()
    return highest != highest


def awaited(schema: Schema) -> list[str]:
    """List the columns whose first values lie past the sample, if they have any."""
    return [
        name for name in schema.kinds if name in schema.undecided and not name.startswith(UNNAMED)
    ]


def judge_late_columns(
    schema: Schema, frames: Iterable[pl.DataFrame], reading: Reading, *, typed: bool
) -> None:
    """Judge each awaited column by its first values, reading no more frames than that takes."""
    for frame in frames:
        for name in set(awaited(schema)) & set(frame.columns):
            values = unnamed(frame.get_column(name)).drop_nulls()
            values = without_marks(values, reading.marks).drop_nulls()
            if values.dtype == pl.String:
                distinct = values.unique()
                values = values.filter(
                    ~values.is_in(distinct.filter(is_missing(distinct)).implode())
                )
            if len(values) and not (values.dtype.is_float() and _is_nan(values)):
                first = values.head(SAMPLE_ROWS).alias(name).to_frame()
                schema.adopt(name, infer_schema(first, reading, typed=typed))
        if not awaited(schema):
            return


def _is_row_names(first: pl.Series, schema: Schema) -> bool:
    """Say whether the first column is an unnamed index, as R's write.csv and pandas' to_csv leave.

    It must hold whole numbers, or else values that are all distinct.
    """
    if first.name not in (f"{UNNAMED}1", "Unnamed: 0", ""):
        return False
    values = unnamed(first)
    if schema.kinds[first.name] != "number":
        return values.n_unique() == len(values)
    return bool((values.cast(pl.Float64, strict=False) % 1 == 0).fill_null(False).all())


def _judge(
    name: str, dtype: pl.DataType, values: pl.Series, reading: Reading, typed: bool
) -> _Column:
    """Infer the kind of one column of any stored type."""
    if (dtype == pl.String or dtype.is_numeric()) and has_format(values, reading.date_format):
        return _Column("date", date_formats=[str(reading.date_format)])
    if dtype == pl.String:
        return _judge_text(name, values, reading, typed)
    if dtype.is_numeric() or dtype == pl.Null:
        return _judge_numbers(name, values)
    if isinstance(dtype, pl.Enum):
        order = dtype.categories.to_list()
        if order and all(label_of(as_number(label)) == label != "None" for label in order):
            return _Column("code")
        if order == ["False", "True"]:
            return _Column("boolean")
    if dtype == pl.Boolean:
        return _Column("boolean")
    return _Column("date" if dtype.is_temporal() else "text")


def _digits_format(name: str, values: pl.Series) -> str | None:
    """Return the format of dates such as 20231201, unless the name is that of an identifier."""
    date_format = digits_format(name, values)
    return None if date_format is None or _IDENTIFIER.search(name) else date_format


def _judge_numbers(name: str, numbers: pl.Series, decimal_mark: str | None = None) -> _Column:
    """Describe a column of numbers, which may be dates in digits or may count the rows."""
    if date_format := _digits_format(name, numbers):
        return _Column("date", date_formats=[date_format])
    return _Column("number", decimal_mark=decimal_mark, counts_rows=_counts_rows(name, numbers))


def _is_words(row: Sequence[object], schema: Schema) -> bool:
    """Say whether a row has words in all the columns of numbers, as a header would."""
    cells = [
        cell for cell, kind in zip(row, schema.kinds.values(), strict=True) if kind == "number"
    ]
    return bool(cells) and all(
        isinstance(cell, str) and not is_value(cell.strip()) for cell in cells
    )


def alike_codes(text: pl.Series) -> list[str]:
    """Return two spellings of one number that may be two codes, such as 2.1 and 2.10, if any."""
    padded = (
        text.filter(text.str.contains(r"^\s*\d+\.\d*[1-9]0+\s*$")).str.strip_chars().unique().sort()
    )
    if padded.is_empty():
        return []
    twice = padded.filter(padded.str.strip_chars_end("0").is_in(text.str.strip_chars().implode()))
    return [twice[0].rstrip("0"), twice[0]] if len(twice) else []


def _counts_rows(name: str, values: pl.Series) -> bool:
    """Say whether a column only numbers the rows.

    It does if it has distinct whole numbers under a name like "id", or under any other name counts
    up from 0 or 1 through at least 30 rows.
    """
    if len(values) < 5:
        return False
    numbers = values.cast(pl.Float64).to_numpy()
    if _IDENTIFIER.search(name):
        are_integers = np.isfinite(numbers).all() and not (numbers % 1).any()
        return bool(are_integers and values.n_unique() == len(values))
    return bool(len(numbers) >= 30 and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all())


def _judge_text(name: str, text: pl.Series, reading: Reading, typed: bool) -> _Column:
    """Infer whether a column of text holds numbers, dates, booleans or labels.

    Most of the cells decide. A stray cell is then an error in the conversion, which names its row.
    """
    if typed and text.is_empty():
        return _Column("text")
    plain = text.cast(pl.Float64, strict=False)
    all_numbers = plain.null_count() == text.null_count() < len(text)
    if all_numbers and (date_format := dotted_months(text)):
        return _Column("date", date_formats=[date_format])
    if all_numbers and typed and not text.str.contains(r"[^-0-9]").any():
        return _Column("text", digits_as_text=True)
    if all_numbers and _is_point_decimal(text):
        mark = "." if text.str.contains(".", literal=True).any() else None
        return _judge_numbers(name, plain, mark)
    filled = text.filter(~is_missing(text)).str.strip_chars()
    if filled.is_empty():
        empty = text.fill_null("").str.strip_chars().n_unique() == 1
        return _Column("text" if typed else "number", empty=empty, undecided=True)
    if not filled.str.contains(r"\d|∞|(?i:inf)").any():  # which spares words the slow patterns
        return _Column("boolean" if _is_boolean(filled) else "text")
    if 2 * filled.str.contains(DATE_PATTERN).sum() > len(filled):
        formats = [reading.date_format] if reading.date_format else day_formats(filled)
        return _Column("date", date_formats=formats)
    if date_format := period_format(filled, named_unit(name)) or _digits_format(name, filled):
        return _Column("date", date_formats=[date_format])
    if len(unlike_words := filled.filter(~filled.str.contains(_WORD_START))):
        spelling = Spelling.of(unlike_words)
        # One word, such as "ND", may fill most of a column whose other values are all numbers.
        distinct_numbers = unlike_words.filter(spelling.readable).n_unique()
        mostly_numbers = 2 * spelling.readable.sum() >= len(filled)
        if mostly_numbers or 2 * distinct_numbers > max(filled.n_unique(), 6):
            return _Column("number", decimal_mark=spelling.evidence())
    if 2 * filled.str.contains(_WITH_UNIT).sum() > len(filled) and filled.n_unique() > _MOST_CODES:
        return _Column("number")
    return _Column("boolean" if _is_boolean(filled) else "text")


def _is_point_decimal(numbers: pl.Series) -> bool:
    """Say whether a point must be decimal: no cell is like 1.234, or another cell settles it."""
    doubtful = numbers.str.contains(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$").sum()
    return not doubtful or numbers.str.contains(r"^[-+]?[0-9]+\.[0-9]+$").sum() > doubtful


def _is_boolean(filled: pl.Series) -> bool:
    """Say whether cells, none of them missing, are spellings of true and false."""
    spellings = set(filled.unique().head(40))
    words = {word.casefold() for word in spellings}
    if words <= {*TRUE_WORDS, *FALSE_WORDS}:
        return words not in ({"f"}, {"t"})
    # One spelling each of yes and no keeps its own labels; a mixture can only mean true and false.
    positive = sum(word.casefold() in (*TRUE_WORDS, *YES_WORDS) for word in spellings)
    mixed = max(positive, len(spellings) - positive) > 1 and not words & {"t", "f"}
    return mixed and words <= {*TRUE_WORDS, *FALSE_WORDS, *YES_WORDS, *NO_WORDS}
