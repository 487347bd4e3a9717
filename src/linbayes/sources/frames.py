"""Other libraries' frames to polars and back, with no need for Arrow."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import polars as pl

from linbayes.core.common.labels import label_of
from linbayes.errors import InputError
from linbayes.sources.header import require_distinct
from linbayes.sources.kinds import SAMPLE_ROWS as SAMPLE_ROWS
from linbayes.sources.periods import from_ordinals

if TYPE_CHECKING:
    from pandas import DataFrame as PandasFrame
else:

    class PandasFrame:
        """Stands for pandas.DataFrame in type hints, as pandas is optional and slow to import."""


Frame: TypeAlias = pl.DataFrame | PandasFrame
"""A result: a pandas frame if the data was one, and otherwise a polars frame."""
Data: TypeAlias = object
"""A path, a pattern or a list of them; a dict of columns; a polars, pandas, Arrow or Dask frame."""


_ZONE_CHECK, _zone_lock = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR", threading.RLock()


@contextmanager
def any_time_zone() -> Iterator[None]:
    """Arrow allows an offset such as +05:30 for a zone, and polars must be told to let it pass."""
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
    """Replace periods, other extension types, and zones that are offsets, which count in UTC."""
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


def index_columns(data: Any) -> list[pl.Series]:
    """Return a pandas index of dates or periods as columns, with any named levels beside it."""
    levels = [data.index.get_level_values(at) for at in range(data.index.nlevels)]
    dated = [level.dtype.kind == "M" or level.dtype.name.startswith("period") for level in levels]
    columns, taken = [], set(map(label_of, data.columns))
    for level, is_dated in zip(levels, dated, strict=True):
        name = "index" if level.name is None else label_of(level.name)
        if any(dated) and (is_dated or level.name is not None) and name not in taken:
            columns.append(_from_pandas(name, level.to_series()))
            taken.add(name)
    return columns


def as_one_row(data: Any) -> Any:
    """A pandas Series, as a frame. Anything else stays as it is."""
    pandas = sys.modules.get("pandas")
    return pandas.DataFrame([data]) if pandas and isinstance(data, pandas.Series) else data


def is_pandas(data: object) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def to_polars(data: Any) -> pl.DataFrame:
    if is_pandas(data := as_one_row(data)):
        names = [label_of(name) for name in data.columns]
        require_distinct(names)
        return pl.DataFrame(
            [
                _from_pandas(name, values)
                for name, (_, values) in zip(names, data.items(), strict=True)
            ]
        )
    records = isinstance(data, list) and all(isinstance(row, Mapping) for row in data)
    if not (
        isinstance(data, pl.DataFrame | Mapping) or records or hasattr(data, "__arrow_c_stream__")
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


def ordered_fields(schema: Any) -> list[str]:
    """Of an Arrow schema: the dictionaries whose levels have an order, which polars drops."""
    return [
        field.name for field in schema if getattr(getattr(field, "type", None), "ordered", False)
    ]


def _from_arrow(data: Any) -> pl.DataFrame:
    arrow, columns, periods = sys.modules.get("pyarrow"), [], {}
    if arrow and isinstance(schema := getattr(data, "schema", None), arrow.Schema):
        periods = period_fields(schema.pandas_metadata or {})
        data = arrow.table(data) if ordered_fields(schema) else data
        for name in ordered_fields(schema):
            values = data[name].combine_chunks()
            codes = values.indices.cast("int64").fill_null(-1).to_numpy()
            columns.append(in_order(name, values.dictionary.to_pylist(), codes))
    with any_time_zone():
        return with_plain_types(pl.DataFrame(data), periods).with_columns(columns)


def in_order(name: str, levels: Any, codes: Any) -> pl.Series:
    """A code of -1 is missing."""
    labels = [None if level is None else label_of(level) for level in levels]
    dtype = pl.Enum([label for label in dict.fromkeys(labels) if label is not None])
    return pl.Series(name, [*labels, None], dtype=dtype).gather(codes % (len(labels) + 1))


def _plain_cells(data: Any) -> Any:
    """Polars gives a column the type of its first NumPy scalar, which would truncate the rest."""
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
        whole = data.is_finite() and data.adjusted() < 38 and data == data.to_integral_value()
        return Decimal(int(data)) if whole else float(data)
    return (
        data.item()
        if isinstance(data, np.number | np.bool_ | np.str_) and data.dtype.kind != "m"
        else data
    )


def with_tidy_names(frame: pl.DataFrame) -> pl.DataFrame:
    names = [label_of(name) for name in frame.columns]
    require_distinct(names)
    if names != frame.columns:
        frame = frame.clone()
        frame.columns = names
    return frame


def _from_pandas(name: str, values: Any) -> pl.Series:
    dtype = values.dtype
    if dtype.name == "category":
        return in_order(name, dtype.categories, values.cat.codes.to_numpy().astype(np.int64))
    if dtype.name.startswith("period"):
        ordinals = pl.Series(values.array.asi8).set(pl.Series(values.isna().to_numpy()), None)
        return from_ordinals(ordinals, values.array.freqstr).alias(name)
    if dtype.kind == "f" and not isinstance(dtype, np.dtype):
        return pl.Series(name, values.to_numpy(np.float64, na_value=np.nan))
    in_arrow = getattr(dtype, "pyarrow_dtype", None)
    if in_arrow is not None and (dtype.kind in "mM" or getattr(in_arrow, "ordered", False)):
        arrow = sys.modules["pyarrow"]
        return to_polars(arrow.table({name: arrow.array(values)})).to_series()
    if dtype.kind in "mM":
        values = values.dt.tz_convert(None) if getattr(dtype, "tz", None) else values
        return pl.Series(name, values.to_numpy(dtype=f"{dtype.kind}8[us]"))
    if isinstance(dtype, np.dtype) and dtype.kind in "fiub":
        array = values.to_numpy()
        return pl.Series(
            name,
            array if dtype.itemsize in (4, 8) or dtype.kind != "f" else array.astype(np.float64),
        )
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


def to_pandas(frame: pl.DataFrame, index: Any = None, *, nullable: bool = False) -> Any:
    """With `nullable`, columns get the types that allow nulls even if they have none."""
    import pandas as pd

    def column(values: pl.Series) -> Any:
        if (nullable or values.null_count()) and (
            values.dtype.is_integer() or values.dtype == pl.Boolean
        ):
            return pd.array(
                values.to_list(), dtype="boolean" if values.dtype == pl.Boolean else "Int64"
            )
        if nullable and values.dtype == pl.String:
            return pd.array(values.to_list(), dtype="string")
        return values.to_numpy(writable=True)

    return pd.DataFrame(
        {values.name: column(values) for values in frame.get_columns()}, index=index
    )
