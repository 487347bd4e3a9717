"""A data frame that R has saved is parsed by the rdata library, which runs no code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from linbayes.common.labels import label_of
from linbayes.errors import InputError, listing, quoted
from linbayes.io.columns.dates import from_days, from_seconds
from linbayes.io.formats.archives import Content
from linbayes.io.formats.detect import import_reader
from linbayes.io.formats.whole import WholeFile
from linbayes.io.header import ROW_NAMES, require_distinct
from linbayes.io.interop import in_order
from linbayes.io.options import Reading

_NA_INTEGER64 = -(2**63)


@dataclass(frozen=True)
class _Object:
    """An R value with its attributes, which the library drops for the classes that it lacks."""

    value: Any
    attributes: Mapping[str, Any]

    def inherits(self, name: str) -> bool:
        return name in list(self.attributes.get("class", ()))


class _EveryClass(dict[str, Any]):
    """This table of constructors makes the library build an `_Object` for every class of R."""

    def get(self, key: str, default: Any = None) -> Any:
        return _Object


def read_r_file(content: Content, reading: Reading) -> WholeFile:
    """Read the one data frame of an RDS or RData file."""
    library = import_reader("rdata", content.name, "a file of R")
    data = content.read()
    try:
        parsed = library.parser.parse_data(data, extension=None if data[:2] == b"RD" else ".rds")
        encoding = reading.encoding or parsed.extra.encoding or "utf-8"
        saved = library.conversion.convert(parsed, _EveryClass(), default_encoding=encoding)
    except Exception as error:  # the library raises whatever its parsing runs into
        raise InputError(
            f"{content.name} can't be read as a file of R. It may be damaged or incomplete. "
            "Save a plain data frame with saveRDS."
        ) from error
    try:
        return _table(_only_frame(saved, content.name))
    except UnicodeError as error:
        raise InputError(
            f"{content.name} has text that is not {encoding}. Give its encoding with --encoding "
            "(encoding= in Python)."
        ) from error


def _only_frame(saved: object, name: str) -> _Object:
    """Return the data frame among the saved objects, and refuse none or several."""
    objects = saved if isinstance(saved, dict) else {"": saved}
    frames = {
        key: value
        for key, value in objects.items()
        if isinstance(value, _Object) and value.inherits("data.frame")
    }
    if len(frames) != 1:
        contents = f"the data frames {listing(map(quoted, frames))}" if frames else "no data frame"
        raise InputError(f"{name} holds {contents}. Save one data frame with saveRDS.")
    return next(iter(frames.values()))


def _table(frame: _Object) -> WholeFile:
    """Convert a data frame, with its factors, its value labels and any row names that are text."""
    names = [label_of(name) for name in _cells(frame.attributes.get("names", ()))]
    require_distinct(names)
    row_names = frame.attributes["row.names"]
    # R stores the row names 1 to n as NA and -n.
    n_rows = abs(int(row_names[1])) if np.ma.is_masked(row_names) else len(row_names)
    columns = []
    labels = {}
    unordered = set()
    for name, saved in zip(names, frame.value.values() if names else (), strict=True):
        column = saved if isinstance(saved, _Object) else _Object(saved, {})
        columns.append(_column(column, n_rows).alias(name))
        if column.inherits("factor") and not column.inherits("ordered"):
            unordered.add(name)
        if column.inherits("haven_labelled"):
            labels[name] = _labels(column.attributes.get("labels"))
    named_rows = np.asarray(row_names).dtype.kind == "U" and n_rows > 0 and ROW_NAMES not in names
    if named_rows:
        columns.insert(0, pl.Series(ROW_NAMES, _cells(row_names)))
    return WholeFile(
        pl.DataFrame(columns),
        ("encoding",),
        labels=labels,
        unordered=unordered,
        row_labels={ROW_NAMES} if named_rows else set(),
    )


def _cells(vector: ArrayLike) -> list[Any]:
    """List a vector's values. The library leaves as bytes any text that it couldn't decode."""
    cells: list[Any] = np.asarray(vector).ravel().tolist()
    if any(isinstance(cell, bytes) for cell in cells):
        raise UnicodeError
    return cells


def _column(column: _Object, n_rows: int) -> pl.Series:
    """Convert one vector of R by its class, with null for each missing value."""
    attributes = column.attributes
    array = np.ma.asarray(column.value).ravel() if hasattr(column.value, "dtype") else None
    if array is None or len(array) != n_rows or array.dtype.kind == "c":
        # A list or a matrix is an error only for a model that uses it.
        return pl.Series([None] * n_rows, dtype=pl.List(pl.Float64))
    if array.dtype.kind in "USO":
        values = pl.Series(_cells(array), dtype=pl.String)
    elif column.inherits("integer64"):  # whose bits are kept in doubles
        values = pl.Series(array.data.astype(np.float64).view(np.int64)).replace(
            _NA_INTEGER64, None
        )
    else:
        values = pl.Series(array.data.astype(array.dtype.newbyteorder("=")))
        values = values.set(pl.Series(np.ma.getmaskarray(array) | (array.data != array.data)), None)
    if column.inherits("factor"):
        codes = values.fill_null(0).cast(pl.Int64).to_numpy() - 1
        return in_order("", _cells(attributes["levels"]), codes)
    if column.inherits("Date"):
        return from_days(values.cast(pl.Float64))
    if column.inherits("POSIXct"):
        return from_seconds(values.cast(pl.Float64))
    # haven keeps SPSS's codes for missing values beside the column, if it is asked to.
    if "na_values" in attributes:
        codes = pl.Series(_cells(attributes["na_values"])).cast(values.dtype).implode()
        values = values.set(values.is_in(codes).fill_null(False), None)
    if "na_range" in attributes:
        low, high = _cells(attributes["na_range"])
        values = values.set(values.is_between(low, high).fill_null(False), None)
    return values


def _labels(named_codes: Any) -> dict[float | str, str]:
    """Return haven's value labels by their codes, from R's vector of named codes."""
    if not hasattr(named_codes, "coords"):  # the library keeps the names of numbers alone
        return {}
    return dict(zip(_cells(named_codes), _cells(named_codes[named_codes.dims[0]]), strict=True))
