"""How a table writes its times, so that a forecast's can be written alike and joined to them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import polars as pl

from linbayes.common.arrays import Vector
from linbayes.common.labels import label_of
from linbayes.errors import InputError
from linbayes.io.columns.dates import days as days_of
from linbayes.io.interop import Data, is_pandas
from linbayes.io.tables import FrameTable, Table

_MILLISECONDS = 86_400_000  # in a day


@dataclass(frozen=True)
class Clock:
    """Times are numbers, or days since 1970. Those with a zone are in UTC unless `is_local`."""

    dated: bool
    unit: Literal["ms", "us", "ns"] | None = None  # if the table stores moments, and not days
    zone: str | None = None
    is_local: bool = False
    offset: float = 0.0  # of the local clock at the last time, for a zone that has no name

    @staticmethod
    def of(data: Data, table: Table, name: str, times: Vector, local: Vector) -> Clock:
        """Find it for a column of dates, from its times in UTC and by their own clocks.

        Rows that are all at one hour of the local day go by the local clock.
        """
        dtype = table.frame.schema[name] if isinstance(table, FrameTable) else None
        if dtype in (pl.Duration, pl.Time):
            raise InputError(
                f"{name} holds durations or times of day. Give dates with their times, or numbers."
            )
        is_known = np.isfinite(times)
        times, local, clock = times[is_known], local[is_known], Clock(dated=True)
        if isinstance(dtype, pl.Datetime):
            clock = Clock(True, dtype.time_unit, dtype.time_zone or _pandas_zone(data, name))
        if (local == times).all() and clock.zone is None:
            return clock
        is_local = len(np.unique(np.rint(local % 1 * 24) % 24)) == 1
        return replace(
            clock, is_local=is_local, offset=float((local - times)[times.argsort()[-1:]].sum())
        )

    def for_calendar(self, times: Vector) -> Vector:
        """Return the local clock's reading at some of its times."""
        if self.is_local:
            return times
        if self.zone is None:
            return times + self.offset
        moments = _moments(times).dt.replace_time_zone("UTC").dt.convert_time_zone(self.zone)
        return days_of(moments.dt.replace_time_zone(None)).to_numpy()

    def reading(self, table: Table, name: str) -> Table:
        """Return the table as it must be read, for a column to be on this clock."""
        return table.by_local_clocks({name: ""}) if self.is_local else table

    def column(self, name: str, times: Vector) -> pl.Series:
        """Return times as a column. They are whole numbers, or plain dates, if they all can be."""
        are_whole = not (times % 1).any()
        if not self.dated:
            return pl.Series(name, times.astype(np.int64) if are_whole else times)
        if self.unit is None:
            return _moments(times).cast(pl.Date if are_whole else pl.Datetime("us")).alias(name)
        moments = _moments(times).dt.cast_time_unit(self.unit).alias(name)
        if self.zone is None:
            return moments
        if self.is_local:  # an hour that summer time skips is taken an hour later
            zoned = moments.dt.replace_time_zone(
                self.zone, ambiguous="earliest", non_existent="null"
            )
            later = moments.dt.offset_by("1h").dt.replace_time_zone(
                self.zone, ambiguous="earliest", non_existent="null"
            )
            return zoned.fill_null(later)
        return moments.dt.replace_time_zone("UTC").dt.convert_time_zone(self.zone)

    def text(self, time: float) -> str:
        """Write one time for a message."""
        if not self.dated:
            return label_of(float(f"{time:.12g}"))
        moment = np.datetime64(round(self.for_calendar(np.array([time]))[0] * _MILLISECONDS), "ms")
        return str(np.datetime_as_string(moment, "auto")).replace("T", " ")


def _moments(days: Vector) -> pl.Series:
    milliseconds = pl.Series(np.rint(days * _MILLISECONDS), nan_to_null=True)
    return milliseconds.cast(pl.Int64).cast(pl.Datetime("ms"))


def _pandas_zone(data: Any, name: str) -> str | None:
    """Return the named zone of a pandas frame's column or index, which reading it drops."""
    if not is_pandas(data):
        return None
    dtypes = {label_of(column): dtype for column, dtype in data.dtypes.items()}
    zone = getattr(dtypes.get(name, data.index.dtype), "tz", None)
    return str(zone) if "/" in str(zone) or str(zone) == "UTC" else None
