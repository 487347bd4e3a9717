"""Other libraries' frames are converted to polars and back, with no need for pyarrow."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import polars as pl

from linbayes.common.arrays import Indices
from linbayes.common.labels import label_of
from linbayes.errors import InputError
from linbayes.io.columns.infer import SAMPLE_ROWS as SAMPLE_ROWS
from linbayes.io.columns.periods import from_ordinals
from linbayes.io.header import require_distinct

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
    from pandas import DataFrame as PandasFrame
else:

    class PandasFrame:
        """Stands for pandas.DataFrame in type hints, as pandas is optional and slow to import."""


Frame: TypeAlias = pl.DataFrame | PandasFrame
"""A result: a pandas frame if the data was one, and otherwise a polars frame."""
Data: TypeAlias = object
"""A path, a pattern or a list of them; a dict of columns; a polars, pandas, Arrow or Dask frame."""


_ZONE_CHECK = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR"
_zone_lock = threading.RLock()


@contextmanager
def any_time_zone() -> Iterator[None]:
    """Make polars accept, within the block, a zone such as +05:30, which Arrow allows."""
    with _zone_lock:
        unset = _ZONE_CHECK not in os.environ
        os.environ.setdefault(_ZONE_CHECK, "1")
        try:
            yield
        finally:
            if unset:
                del os.environ[_ZONE_CHECK]


def period_fields(pandas_notes: Mapping[str, Any]) -> dict[str, str]:
    """Return the frequency of each column of periods that pandas has saved in Arrow's form."""
    types = {c.get("field_name"): str(c.get("numpy_type")) for c in pandas_notes.get("columns", ())}
    return {name: text[7:-1] for name, text in types.items() if text.startswith("period[")}


def with_plain_types(frame: pl.DataFrame, periods: Mapping[str, str]) -> pl.DataFrame:
    """Replace the types of column that the rest of the reading doesn't know.

    Periods are spelled as pandas spells them, other extension types become their storage, and times
    whose zone is an offset are put in UTC. `periods` gives each such column's frequency.
    """
    changed = []
    for values in frame:
        dtype = values.dtype
        if isinstance(dtype, pl.Datetime) and (dtype.time_zone or " ")[0] in "+-":
            changed.append(values.to_physical().cast(pl.Datetime(dtype.time_unit, "UTC")))
        elif (is_extension := isinstance(dtype, pl.BaseExtension)) or values.name in periods:
            stored = values.alias("").ext.storage() if is_extension else values.alias("")
            if values.name in periods and stored.dtype == pl.Int64:
                stored = from_ordinals(stored, periods[values.name])
            changed.append(stored.alias(values.name))
    return frame.with_columns(changed) if changed else frame


def index_columns(data: pd.DataFrame) -> list[pl.Series]:
    """Return a pandas index of dates or periods as columns, with any named levels beside it."""
    if data.index.dtype.kind in "iu":  # as most are
        return []
    levels = [data.index.get_level_values(depth) for depth in range(data.index.nlevels)]
    dated = [level.dtype.kind == "M" or level.dtype.name.startswith("period") for level in levels]
    columns, used_names = [], set(map(label_of, data.columns))
    for level, is_dated in zip(levels, dated, strict=True):
        name = "index" if level.name is None else label_of(level.name)
        if any(dated) and (is_dated or level.name is not None) and name not in used_names:
            columns.append(_from_pandas(name, level.to_series()))
            used_names.add(name)
    return columns


def as_one_row(data: Data) -> Data:
    """Turn a pandas Series into a frame of one row, and return anything else as it is."""
    pandas = sys.modules.get("pandas")
    return pandas.DataFrame([data]) if pandas and isinstance(data, pandas.Series) else data


def is_pandas(data: object) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def to_polars(data: Any) -> pl.DataFrame:
    """Convert a frame, an Arrow table, a dict of columns or a list of records to polars."""
    if is_pandas(data := as_one_row(data)):
        columns = [_from_pandas(label_of(name), values) for name, values in data.items()]
        require_distinct([values.name for values in columns])
        return pl.DataFrame(columns)
    is_records = isinstance(data, list) and all(isinstance(row, Mapping) for row in data)
    if not (
        isinstance(data, pl.DataFrame | Mapping)
        or is_records
        or hasattr(data, "__arrow_c_stream__")
    ):
        raise InputError(
            "Data must be a path, a frame (polars, pandas, Arrow or Dask) or a dict of columns, "
            f"not {type(data).__name__}."
        )
    try:
        frame = data
        if hasattr(data, "__arrow_c_stream__") and not isinstance(data, pl.DataFrame | pl.Series):
            frame = _from_arrow(data)
        elif not isinstance(data, pl.DataFrame):
            frame = pl.DataFrame(_plain_cells(data), strict=False, infer_schema_length=None)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise InputError(f"The data is not a regular table: {error}") from error
    return with_tidy_names(frame)


def ordered_fields(schema: pa.Schema) -> list[str]:
    """List an Arrow schema's dictionaries whose levels have an order, which polars drops."""
    return [
        field.name for field in schema if getattr(getattr(field, "type", None), "ordered", False)
    ]


def _from_arrow(data: Any) -> pl.DataFrame:
    """Convert any object that offers an Arrow stream, keeping periods and ordered categories."""
    arrow = sys.modules.get("pyarrow")
    ordered_columns = []
    periods = {}
    if arrow and isinstance(schema := getattr(data, "schema", None), arrow.Schema):
        periods = period_fields(schema.pandas_metadata or {})
        data = arrow.table(data) if ordered_fields(schema) else data
        for name in ordered_fields(schema):
            values = data[name].combine_chunks()
            codes = values.indices.cast("int64").fill_null(-1).to_numpy()
            ordered_columns.append(in_order(name, values.dictionary.to_pylist(), codes))
    with any_time_zone():
        return with_plain_types(pl.DataFrame(data), periods).with_columns(ordered_columns)


def in_order(name: str, levels: Iterable[object], codes: Indices) -> pl.Series:
    """Make an Enum column from its levels, in order, and each row's code, with -1 for missing."""
    labels = [None if level is None else label_of(level) for level in levels]
    dtype = pl.Enum([label for label in dict.fromkeys(labels) if label is not None])
    return pl.Series(name, [*labels, None], dtype=dtype).gather(codes % (len(labels) + 1))


def _plain_cells(data: Any) -> Any:
    """Replace the NumPy scalars in nested lists and dicts by Python's, and tidy the Decimals.

    Polars gives a column the type of its first NumPy scalar, which would truncate the rest.
    """
    if isinstance(data, Mapping):
        return {name: _plain_cells(values) for name, values in data.items()}
    if isinstance(data, list | tuple) or (isinstance(data, np.ndarray) and data.dtype == object):
        if set(map(type, data)) <= {int, float, str, bool, type(None)}:
            return list(data)
        cells = [_plain_cells(cell) for cell in data]
        if {float, Decimal} <= set(map(type, cells)):
            return [float(cell) if isinstance(cell, Decimal) else cell for cell in cells]
        return cells
    if isinstance(data, Decimal):
        # Whole ones may be identifiers, which keep every digit. Polars holds 38, and no NaN.
        is_integer = data.is_finite() and data.adjusted() < 38 and data == data.to_integral_value()
        return Decimal(int(data)) if is_integer else float(data)
    if isinstance(data, np.number | np.bool_ | np.str_) and data.dtype.kind != "m":
        return data.item()
    return data


def with_tidy_names(frame: pl.DataFrame) -> pl.DataFrame:
    """Spell the columns' names as labels are spelled, and refuse two that are then alike."""
    names = [label_of(name) for name in frame.columns]
    require_distinct(names)
    if names != frame.columns:
        frame = frame.clone()
        frame.columns = names
    return frame


def _from_pandas(name: str, values: pd.Series) -> pl.Series:
    """Convert one pandas column. Categories keep their order, and mixed types become text."""
    dtype = values.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
        array = values.to_numpy()
        is_held = dtype.itemsize in (4, 8) or dtype.kind != "f"
        return pl.Series(name, array if is_held else array.astype(np.float64))
    if dtype.name == "category":
        return in_order(name, dtype.categories, values.cat.codes.to_numpy().astype(np.int64))
    if dtype.name.startswith("period"):
        ordinals = pl.Series(values.array.asi8).set(pl.Series(values.isna().to_numpy()), None)
        return from_ordinals(ordinals, values.array.freqstr).alias(name)
    if dtype.kind == "f":
        return pl.Series(name, values.to_numpy(np.float64, na_value=np.nan))
    in_arrow = getattr(dtype, "pyarrow_dtype", None)
    if in_arrow is not None and (dtype.kind in "mM" or getattr(in_arrow, "ordered", False)):
        arrow = sys.modules["pyarrow"]
        return to_polars(arrow.table({name: arrow.array(values)})).to_series()
    if dtype.kind in "mM":
        values = values.dt.tz_convert(None) if getattr(dtype, "tz", None) else values
        return pl.Series(name, values.to_numpy(dtype=f"{dtype.kind}8[us]"))
    cells = _plain_cells(values.to_numpy(dtype=object, na_value=None))
    try:
        series = pl.Series(name, cells)
        if series.dtype != pl.Object:
            return series
    except (TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
        pass
    # Mixed types, as a stray word leaves: the rules for text then apply.
    return pl.Series(
        name, [None if cell is None else label_of(cell) for cell in cells], dtype=pl.String
    )


@lru_cache(maxsize=32)
def _column_index(names: tuple[str, ...]) -> pd.Index:
    """Return pandas' index of these names, which takes longer to make than a small frame does."""
    import pandas as pd

    return pd.Index(names)


def to_pandas(
    frame: pl.DataFrame, index: pd.Index | None = None, *, nullable: bool = False
) -> pd.DataFrame:
    """Convert a polars frame to pandas.

    With `nullable`, columns of integers, booleans and text get pandas' types that allow nulls, even
    if they have none.
    """
    import pandas as pd

    def column(values: pl.Series) -> np.ndarray | pd.api.extensions.ExtensionArray:
        if (nullable or values.null_count()) and (
            values.dtype.is_integer() or values.dtype == pl.Boolean
        ):
            return pd.array(
                values.to_list(), dtype="boolean" if values.dtype == pl.Boolean else "Int64"
            )
        if nullable and values.dtype == pl.String:
            return pd.array(values.to_list(), dtype="string")
        return values.to_numpy(writable=True)

    names = _column_index(tuple(frame.columns)).view()  # each frame may then rename its own
    if set(map(type, frame.dtypes)) == {pl.Float64}:
        return pd.DataFrame(frame.to_numpy(writable=True), index, names, copy=False)
    converted = pd.DataFrame(dict(enumerate(map(column, frame.get_columns()))), index)
    converted.columns = names
    return converted
