"""Reading times as their own clocks showed them, as calendar terms need, and not in UTC."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from typing import Any, TypeAlias

import numpy as np
import polars as pl

from linbayes.common.arrays import Vector
from linbayes.common.columns import Column
from linbayes.common.labels import label_of
from linbayes.errors import InputError
from linbayes.io.columns.numbers import unnamed

Zones: TypeAlias = Mapping[str, tzinfo | None]
"""By column, the zone that was lost as its times went to polars. It is None if they had several."""

_OFFSET = r"(:\d\d(?:\.\d+)?\s*)[-+]\d\d(?::?\d\d)?\s*$"
_QUARTER_HOURS = 96  # of a day. Clocks change only on one.


@dataclass(frozen=True)
class LocalClocks:
    """The columns that are to be read by their local clocks."""

    # By the model's name: an expression that needs the same times in UTC, or else "".
    wanted: Mapping[str, str] = field(default_factory=dict)
    zones: Zones = field(default_factory=dict)  # by the source's name

    def read(
        self, name: str, source: str, values: pl.Series, convert: Callable[[pl.Series], Column]
    ) -> Column:
        """Convert a column of times, by its local clock if that is wanted."""
        if name not in self.wanted:
            return convert(values)
        if source in self.zones:
            days = _in_zone(name, np.asarray(convert(values)), self.zones[source])
        else:
            days = np.asarray(convert(_on_its_own_clock(values)))
        if (clash := self.wanted[name]) and (np.abs(days - np.asarray(convert(values))) > 0).any():
            raise InputError(
                f"{name} has a time zone. Calendar terms read its local clock, and {clash} needs "
                f"it in UTC. Give the calendar terms a copy of {name}, under another name."
            )
        return days


def _on_its_own_clock(values: pl.Series) -> pl.Series:
    """Return times with a zone, or text with offsets, as if their clocks had shown UTC."""
    if isinstance(values.dtype, pl.Datetime):
        return unnamed(values).dt.replace_time_zone(None)
    if values.dtype in (pl.String, pl.Categorical, pl.Enum):
        return unnamed(values).cast(pl.String).str.replace(_OFFSET, "${1}+00:00")
    return values


def _in_zone(name: str, days: Vector, zone: tzinfo | None) -> Vector:
    """Move times from UTC to a zone's clock."""
    if zone is None:
        raise InputError(
            f"{name} has times in several zones, whose local clocks a column can't keep. Give "
            'them as text, such as "2024-03-01 09:00+01:00", or without their zones.'
        )
    quarters, places = np.unique(
        np.nan_to_num(days * _QUARTER_HOURS + 1e-6) // 1, return_inverse=True
    )
    moments = (datetime.fromtimestamp(900 * quarter, zone) for quarter in quarters)
    seconds = [offset.total_seconds() if (offset := at.utcoffset()) else 0.0 for at in moments]
    return np.asarray(days + np.array(seconds)[places] / 86_400)


def offset_zones(zones: Mapping[str, object]) -> dict[str, tzinfo | None]:
    """Return those of these zones that are written as offsets, which polars lacks."""
    return {
        label_of(name): datetime.strptime(zone, "%z").tzinfo
        for name, zone in zones.items()
        if isinstance(zone, str) and zone[:1] in ("+", "-")
    }


def lost_zones(data: Any) -> Zones:
    """Find the zones of a frame of pandas, Dask or Arrow, or of Python's own times."""
    if isinstance(data, pl.DataFrame | pl.LazyFrame):
        return {}
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        dated = [name for name, cell in data[0].items() if cell is None or _is_zoned(cell)]
        data = {name: [row.get(name) for row in data] for name in dated}
    if isinstance(data, Mapping):
        return _of_columns(data)
    if hasattr(data, "index") and hasattr(data, "columns"):
        frame = getattr(data, "_meta", data)  # a Dask frame's has its types, and no rows
        levels = map(frame.index.get_level_values, range(frame.index.nlevels))
        index = {"index" if level.name is None else level.name: level for level in levels}
        return _of_columns(
            {n: v for n, v in index.items() if v.dtype.kind == "M"} | dict(frame.items())
        )
    fields = getattr(data, "schema", ())
    if not hasattr(fields, "field"):
        return {}
    return offset_zones({field.name: getattr(field.type, "tz", None) for field in fields})


def _is_zoned(cell: object) -> bool:
    return isinstance(cell, datetime) and cell.tzinfo is not None


def _of_columns(columns: Mapping[Any, Any]) -> Zones:
    zones: dict[str, tzinfo | None] = {}
    for name, values in columns.items():
        dtype = getattr(values, "dtype", np.dtype(object))
        if isinstance(values, pl.Series):
            continue
        if (zone := getattr(dtype, "tz", None)) is not None:
            zones[label_of(name)] = zone
        elif arrow_type := getattr(dtype, "pyarrow_dtype", None):
            zones |= offset_zones({name: getattr(arrow_type, "tz", None)})
        elif isinstance(dtype, np.dtype) and dtype.kind == "O":
            cells = values if np.iterable(values) else [values]
            if _is_zoned(next((cell for cell in cells if cell is not None and cell == cell), None)):
                first, *others = (cell.tzinfo for cell in cells if _is_zoned(cell))
                zones[label_of(name)] = first if all(zone == first for zone in others) else None
    return zones
