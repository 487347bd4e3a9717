"""What kind of values each column holds, judged from the first rows."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
import polars as pl

from linbayes.core.common.columns import Kind
from linbayes.core.common.labels import (
    FALSE_WORDS,
    NO_WORDS,
    TRUE_WORDS,
    YES_WORDS,
    as_number,
    label_of,
)
from linbayes.sources.dates import DATE_PATTERN, day_formats
from linbayes.sources.numbers import Spelling, is_missing, unnamed
from linbayes.sources.reading import Reading

_WITH_UNIT = r"^[<>≤≥~≈]?\s*[-+−]?[0-9][0-9.,]*\s*[^0-9\s]{0,8}[23]?$"
_IDENTIFIER = re.compile(r"(?i:(^|[_. ])(id|index|row|no|nr)\.?$|^unnamed)|[a-z]I[Dd]$|编号|序号")
_MOST_CODES = 12  # "10mg", "20mg" are levels; many such values are numbers with a unit


@dataclass
class Schema:
    kinds: dict[str, Kind] = field(default_factory=dict)
    empty: set[str] = field(default_factory=set)
    orders: dict[str, list[str]] = field(default_factory=dict)  # as a frame declares them
    marks: dict[str, str] = field(default_factory=dict)
    date_formats: dict[str, list[str]] = field(default_factory=dict)
    row_numbers: set[str] = field(default_factory=set)  # columns that count the rows
    digits_as_text: set[str] = field(default_factory=set)
    separator: str | None = None  # of a delimited file


def infer_schema(
    sample: pl.DataFrame, reading: Reading, *, typed: bool, separator: str | None = None
) -> Schema:
    """`typed` is for a source that has number types, and so could have used one."""
    schema = Schema(separator=separator)
    for values in sample.get_columns():
        name, dtype, values = values.name, values.dtype, unnamed(values)
        if dtype == pl.String:
            schema.kinds[name] = _kind_of_text(name, values, schema, reading, typed)
        elif dtype.is_numeric() or dtype == pl.Null:
            schema.kinds[name] = "number"
            _note_counting(name, values, schema)
        else:
            schema.kinds[name] = (
                "boolean" if dtype == pl.Boolean else "date" if dtype.is_temporal() else "text"
            )
        if isinstance(dtype, pl.Enum):
            order = schema.orders[name] = dtype.categories.to_list()
            if order and all(label_of(as_number(label)) == label != "None" for label in order):
                schema.kinds[name] = "code"
            elif order == ["False", "True"]:
                schema.kinds[name] = "boolean"
        if len(values) and values.null_count() == len(values):
            schema.empty.add(name)
    return schema


def _note_counting(name: str, values: pl.Series, schema: Schema) -> None:
    """Distinct whole numbers under a name like "id", or the row numbers under any name."""
    if len(values) < 5:
        return
    numbers = values.cast(pl.Float64).to_numpy()
    if _IDENTIFIER.search(name):
        counts = (
            np.isfinite(numbers).all()
            and not (numbers % 1).any()
            and values.n_unique() == len(values)
        )
    else:
        counts = len(numbers) >= 30 and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    if counts:
        schema.row_numbers.add(name)


def _kind_of_text(
    name: str, text: pl.Series, schema: Schema, reading: Reading, typed: bool
) -> Kind:
    if typed and text.is_empty():
        return "text"
    plain = text.cast(pl.Float64, strict=False)
    clean = plain.null_count() == text.null_count() < len(text)
    if clean and typed and not text.str.contains(r"[^-0-9]").any():
        schema.digits_as_text.add(name)
        return "text"
    if clean and not text.str.contains(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$").any():
        schema.marks |= {name: "."} if text.str.contains(".", literal=True).any() else {}
        _note_counting(name, plain, schema)
        return "number"
    filled = text.filter(~is_missing(text)).str.strip_chars()
    if filled.is_empty():
        if text.fill_null("").str.strip_chars().n_unique() == 1:
            schema.empty.add(name)
        return "number"
    spelling = Spelling.of(filled)
    if 2 * filled.str.contains(DATE_PATTERN).sum() > len(filled) or _has_format(filled, reading):
        schema.date_formats[name] = (
            [reading.date_format] if reading.date_format else day_formats(filled)
        )
        return "date"
    # One word, such as "ND", may fill most of a column whose other values are all numbers.
    distinct_numbers = filled.filter(spelling.readable).n_unique()
    if 2 * spelling.readable.sum() >= len(filled) or 2 * distinct_numbers > max(
        filled.n_unique(), 6
    ):
        schema.marks |= {name: mark} if (mark := spelling.evidence()) else {}
        return "number"
    if 2 * filled.str.contains(_WITH_UNIT).sum() > len(filled) and filled.n_unique() > _MOST_CODES:
        return "number"
    return "boolean" if _is_boolean(filled) else "text"


def _has_format(text: pl.Series, reading: Reading) -> bool:
    if not reading.date_format:
        return False
    try:
        datetime.strptime(text[0], reading.date_format)
    except (ValueError, re.error):
        return False
    return True


def _is_boolean(filled: pl.Series) -> bool:
    spellings = set(filled.unique().head(40))
    words = {word.casefold() for word in spellings}
    if words <= {*TRUE_WORDS, *FALSE_WORDS}:
        return words not in ({"f"}, {"t"})
    # One spelling each of yes and no keeps its own labels; a mixture can only mean true and false.
    positive = sum(word.casefold() in (*TRUE_WORDS, *YES_WORDS) for word in spellings)
    mixed = max(positive, len(spellings) - positive) > 1 and not words & {"t", "f"}
    return mixed and words <= {*TRUE_WORDS, *FALSE_WORDS, *YES_WORDS, *NO_WORDS}
