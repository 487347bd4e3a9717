"""Raw cells are converted to the kind of column asked for. A cell that doesn't fit is an error."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import polars as pl

from linbayes.common.arrays import Indices, Vector
from linbayes.common.columns import OPEN_SIDES, Categories, Chunk, Column, Kind
from linbayes.common.labels import FALSE_WORDS, NO_WORDS, TRUE_WORDS, YES_WORDS, label_of
from linbayes.common.notices import Notice
from linbayes.errors import InputError, listing, quoted
from linbayes.io.columns.dates import as_text, day_first, day_formats, days, parse_dates
from linbayes.io.columns.infer import Schema, alike_codes
from linbayes.io.columns.numbers import Spelling, is_missing, unnamed, without_marks
from linbayes.io.local_clocks import LocalClocks
from linbayes.io.options import Reading

_TRUTH = dict.fromkeys([*TRUE_WORDS, *YES_WORDS, "1", "1.0"], 1.0)
_TRUTH |= dict.fromkeys([*FALSE_WORDS, *NO_WORDS, "0", "0.0"], 0.0)
_FEW_CELLS = 100  # up to which Python finds a column's levels sooner than polars starts a query


def is_stored_as(dtype: pl.DataType, kind: Kind) -> bool:
    """Say whether a column of this type converts to this kind with no need of its schema."""
    if kind == "text":
        return True
    return dtype.is_temporal() if kind == "date" else dtype.is_numeric() or dtype == pl.Boolean


def _factorised(values: pl.Series) -> tuple[list[Any], Indices]:
    """Return the distinct values in order, and each row's place among them, or -1 for a null."""
    if len(values) <= _FEW_CELLS:
        cells = values.to_list()
        present = sorted({cell for cell in cells if cell is not None and cell == cell})
        place_of = {cell: place for place, cell in enumerate(present)}
        return present, np.array([place_of.get(cell, -1) for cell in cells], np.intp)
    values = values.fill_nan(None) if values.dtype.is_float() else values
    distinct = values.unique(maintain_order=True).drop_nulls().sort()
    if distinct.is_empty():
        return [], np.full(len(values), -1)
    numbers = pl.Series(np.arange(len(distinct)))
    places = values.replace_strict(distinct, numbers, default=-1, return_dtype=pl.Int64)
    return distinct.to_list(), places.to_numpy()


@dataclass(frozen=True)
class Converter:
    """A converter turns frames of one source's raw cells into chunks of typed columns."""

    wanted: Mapping[str, tuple[str, Kind]]  # the model's name -> the source's name, and the kind
    keep: Sequence[str]  # columns that pass through to the output
    schema: Schema
    reading: Reading
    where: str = ""  # follows a row's number in messages, as in " of sales.csv"
    clocks: LocalClocks = field(default_factory=LocalClocks)

    @property
    def columns(self) -> list[str]:
        """List the source's columns that have to be read."""
        return list(dict.fromkeys([*(name for name, _ in self.wanted.values()), *self.keep]))

    @property
    def plain_numbers(self) -> set[str]:
        """Return the columns that a CSV parser may read as floats without any misreading."""
        wanted = {name for name, kind in self.wanted.values() if kind in ("number", *OPEN_SIDES)}
        return {name for name in wanted - set(self.keep) if self._mark(name, ".") == "."}

    def chunk(self, raw: pl.DataFrame, before: int) -> Chunk:
        """Convert a frame of raw cells, which has `before` rows ahead of it in its source."""
        rows = Chunk({}, np.arange(before + 1, before + raw.height + 1), self.where)
        cells = {name: raw.get_column(name) for name in self.columns}
        for name in self.schema.casts.keys() & cells.keys():
            if cells[name].dtype.is_temporal():
                cells[name] = unnamed(cells[name]).cast(self.schema.casts[name]).alias(name)
        columns = {}
        for name, (source_name, kind) in self.wanted.items():
            read_as: Kind = "number" if kind in OPEN_SIDES else kind
            convert = partial(self._column, source_name, kind=read_as, rows=rows)
            if kind == "date":
                columns[name] = self.clocks.read(name, source_name, cells[source_name], convert)
            else:
                columns[name] = convert(cells[source_name])
        return Chunk(
            columns | self._bounds(columns),
            rows.numbers,
            self.where,
            pl.DataFrame([self._kept(cells[name]) for name in self.keep]) if self.keep else None,
        )

    def notices(self) -> list[Notice]:
        """Say what becomes of value labels in the columns that are read as numbers."""
        labelled = self.schema.value_labels
        return [
            notice
            for name, kind in self.wanted.values()
            if name in labelled and kind not in ("text", "code")
            for notice in labelled[name].notices(name)
        ]

    def _kept(self, values: pl.Series) -> pl.Series:
        """Return a column that passes through, with labels for its codes if they are levels."""
        labels = self.schema.value_labels.get(values.name)
        if labels is None or not labels.are_levels:
            return values
        return labels.levels(unnamed(values)).alias(values.name)

    def _bounds(self, columns: Mapping[str, Column]) -> dict[str, Column]:
        """Return the columns of bounds, with an infinity for each empty cell.

        A row that is open on both sides says nothing, so its bounds are missing instead.
        """
        sides = {
            name: OPEN_SIDES[kind] for name, (_, kind) in self.wanted.items() if kind in OPEN_SIDES
        }
        if not sides:
            return {}
        values = {name: np.asarray(columns[name]) for name in sides}
        bounds = {
            name: np.where(np.isnan(values[name]), side, values[name])
            for name, side in sides.items()
        }
        if len(set(sides.values())) < 2:
            return {**bounds}
        both_open = np.all([bounds[name] == side for name, side in sides.items()], axis=0)
        return {name: np.where(both_open, np.nan, bound) for name, bound in bounds.items()}

    def _column(self, name: str, values: pl.Series, kind: Kind, rows: Chunk) -> Column:
        """Convert one column of any stored type to `kind`. `rows` numbers the rows for errors."""
        if not (self.reading.marks or name in self.schema.value_labels):
            stored = type(values.dtype)
            if kind == "number" and stored in (pl.Float64, pl.Int64):
                return values.to_numpy().astype(np.float64, copy=False)
            if kind == "text" and stored is pl.String and len(values) <= _FEW_CELLS:
                return self._categories(name, values, kind)
        values = without_marks(unnamed(values), self.reading.marks)
        if (labels := self.schema.value_labels.get(name)) and kind == "text":
            values = without_marks(labels.levels(values), self.reading.marks)
        elif labels and kind != "code":
            values = labels.numbers(name, values, self.reading.marks)
        dtype = values.dtype
        if kind == "date" and dtype.is_numeric() and self._date_formats(name):
            values = as_text(values.fill_nan(None) if dtype.is_float() else values)
            dtype = pl.String()
        if dtype.is_float() and kind == "number":
            return values.cast(pl.Float64).to_numpy()
        if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
            raise InputError(f"{name} holds {dtype}, which is neither numbers nor text.")
        if dtype in (pl.Categorical, pl.Enum, pl.Null):
            values, dtype = values.cast(pl.String), pl.String()
        if kind in ("text", "code"):
            return self._categories(name, values, kind)
        if dtype == pl.String:
            return self._parse(name, values, kind, rows)
        if (kind == "date") != dtype.is_temporal():
            self._reject(name, values, values.is_not_null(), kind, rows)
        numbers = (days(values) if dtype.is_temporal() else values).cast(pl.Float64).fill_nan(None)
        if kind == "boolean":
            self._reject(name, values, (numbers != 0) & (numbers != 1), kind, rows)
        return numbers.to_numpy()

    def _parse(self, name: str, text: pl.Series, kind: Kind, rows: Chunk) -> Vector:
        """Parse text as numbers, booleans or dates, and refuse the first cell that doesn't read."""
        if kind == "number" and self._mark(name, ".") == ".":
            plain = text.cast(pl.Float64, strict=False)
            if plain.null_count() == text.null_count():
                return plain.to_numpy()
        text = text.set(is_missing(text), None)
        if kind == "number":
            parsed = self._numbers(name, text, rows)
        elif kind == "boolean":
            parsed = (
                text.str.strip_chars()
                .str.to_lowercase()
                .replace_strict(_TRUTH, default=None, return_dtype=pl.Float64)
            )
        else:
            formats = self._date_formats(name)
            parsed = parse_dates(name, text, formats if len(formats) == 1 else day_formats(text))
        self._reject(name, text, parsed.is_null() & text.is_not_null(), kind, rows)
        return parsed.to_numpy()

    def _model_name(self, name: str) -> str:
        """Return the model's name for a column of the source, which may differ in case."""
        return next(
            model_name
            for model_name, (source_name, _) in self.wanted.items()
            if source_name == name
        )

    def _date_formats(self, name: str) -> list[str]:
        """List the formats that a column's dates may have.

        Where the first rows leave the order of day and month open, the format of the model's
        training data settles it.
        """
        inferred = self.schema.date_formats.get(name, [])
        if self.reading.date_format:  # which may be meant for another column
            return inferred or [self.reading.date_format]
        in_training = self.reading.parsing.date_formats.get(self._model_name(name))
        if in_training is None or len(inferred) == 1 or (inferred and in_training.startswith("%Y")):
            return inferred
        return [
            candidate for candidate in inferred if day_first(candidate) == day_first(in_training)
        ] or [in_training]

    def _mark(self, name: str, likely: str | None) -> str | None:
        """Return a column's decimal mark, or None if nothing settles it.

        The evidence, strongest first, is the user's option, the column's first rows, the other
        columns, and the training data. `likely` is the mark that the ambiguous cells hold.
        """
        schema = self.schema
        if stated := self.reading.decimal or schema.marks.get(name):
            return stated
        elsewhere = self._marks_elsewhere
        point_in_comma_file = schema.separator == "," and likely == "."
        if elsewhere == {"."} or (elsewhere == {","} and not point_in_comma_file):
            return next(iter(elsewhere))
        if elsewhere:
            return None
        habit = self.reading.parsing.decimal
        if habit and not point_in_comma_file:
            return habit
        return "." if likely == "." and schema.separator != ";" else None

    @cached_property
    def _marks_elsewhere(self) -> set[str]:
        return set(self.schema.marks.values())

    def _numbers(self, name: str, text: pl.Series, rows: Chunk | None) -> pl.Series:
        """Parse numbers as people write them, with null where a cell doesn't read.

        A cell such as 1,234 whose mark nothing settles is an error, unless `rows` is None.
        """
        spelling = Spelling.of(text)
        doubtful = text.filter(spelling.ambiguous)
        likely = "," if doubtful.str.contains(",").any() else "."
        mark = self.reading.decimal or self.schema.marks.get(name) or spelling.evidence()
        mark = mark or self._mark(name, likely)
        if mark is None and rows is not None and len(doubtful):
            first_doubtful = spelling.ambiguous.arg_true()[0]
            raise InputError(
                f"{name} has {quoted(doubtful[0])} ({rows.row(first_doubtful)}), "
                "which could be thousands or a decimal. Say which mark is the decimal one, with "
                '--decimal "." or --decimal "," (decimal in Python).'
            )
        return spelling.values(mark or likely)

    def _categories(self, name: str, values: pl.Series, kind: Kind) -> Categories:
        """Convert a column to labels and their codes.

        For the kind "code", spellings of one number such as 2 and 2.0 become one level, unless the
        column is known to tell its codes apart by their spelling.
        """
        dtype = values.dtype
        if isinstance(dtype, pl.Float32):
            values = values.cast(pl.String).cast(pl.Float64)
        distinct, places = _factorised(values)
        if isinstance(dtype, pl.Decimal):  # a long identifier keeps every digit
            distinct = [int(exact) if exact == int(exact) else float(exact) for exact in distinct]
        labels = [label_of(value) for value in distinct]
        if kind == "code" and dtype == pl.String and labels:
            labels = self._code_labels(name, pl.Series(distinct, dtype=pl.String), labels)
        code_of = {label: code for code, label in enumerate(dict.fromkeys(filter(None, labels)))}
        codes = np.array([*(code_of.get(label, -1) for label in labels), -1], np.intp)
        return Categories(codes[places], tuple(code_of))

    def _code_labels(self, name: str, distinct: pl.Series, labels: list[str]) -> list[str]:
        """Return the labels of some distinct codes in text, with "" for a missing one."""
        if name in self.schema.spelled or self._model_name(name) in self.reading.parsing.spelled:
            marked = zip(labels, is_missing(distinct), strict=True)
            return ["" if missing else label for label, missing in marked]
        if pair := alike_codes(distinct):
            raise InputError(
                f"{name} has both {listing(map(quoted, pair))}, though not in its first rows. "
                "Write them alike if they are one level, or put a letter before each code."
            )
        # Digits alone stay as they are, so that "007" and long identifiers are kept whole.
        cells = zip(labels, self._numbers(name, distinct, None), is_missing(distinct), strict=True)
        return [
            "" if missing else label if number is None or label.isdigit() else label_of(number)
            for label, number, missing in cells
        ]

    def _reject(
        self, name: str, values: pl.Series, unfit: pl.Series, kind: Kind, rows: Chunk
    ) -> None:
        """Raise an error for the first cell that `unfit` marks, if it marks any."""
        if unfit.any():
            position = int(unfit.arg_true()[0])
            _refuse_cell(name, values[position], rows.row(position), kind)


# A limit of detection, such as "<0.5".
_LIMIT = re.compile(r"[<>≤≥]=?\s*[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)


def _refuse_cell(name: str, value: object, row: str, kind: Kind) -> NoReturn:
    """Raise the error for a cell that is not of its column's kind, with a remedy."""
    written = name if name.replace(".", "_").isidentifier() else f"`{name}`"
    if kind == "number" and _LIMIT.fullmatch(str(value).strip()):
        raise InputError(
            f"{name} has {quoted(value)} ({row}), which is a limit and not a number. Leaving such "
            f"rows out would bias the fit. If {name} is the response, put its bounds in two "
            "columns, with an empty cell for an open end, and write between(lo, hi) ~ ... If it "
            f"is a predictor, give those rows a value and a flag, or write C({written})."
        )
    expected, remedy = {
        "number": ("a number", f"If {name} is a category, write C({written})."),
        "boolean": ("true or false", ""),
        "date": (
            "a date",
            "If dates have another form, give --date-format (date_format in Python).",
        ),
    }[kind]
    raise InputError(
        f"{name} has {quoted(value)} ({row}), which is not {expected}. "
        f"Correct it, or leave the cell empty. {remedy}".rstrip()
    )
