"""How a table writes its times, so that a forecast's can be written alike and joined to them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal
from zoneinfo import available_timezones

import numpy as np
import polars as pl

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.common.labels import label_of
from linbayes.core.forecasting.local_schedule import Offsets
from linbayes.errors import InputError
from linbayes.io.columns.dates import days as days_of
from linbayes.io.interop import Data, is_pandas
from linbayes.io.tables import FrameTable, Table

_MILLISECONDS = 86_400_000  # in a day
_MINUTES = 1440  # likewise
_DAYS_AHEAD = 20 * 366  # for which the changes of a named zone are kept
_LEAST_SEASON = (
    7  # days between changes. Rows whose offsets change more often are of several zones.
)


@dataclass(frozen=True)
class Clock:
    """Times are numbers, or days since 1970. Those with a zone are in UTC unless `is_local`."""

    dated: bool
    unit: Literal["ms", "us", "ns"] | None = None  # if the table stores moments, and not days
    zone: str | None = None
    is_local: bool = False
    offsets: Offsets = field(default_factory=Offsets)  # of the local clock from UTC

    @staticmethod
    def of(data: Data, table: Table, name: str, times: Vector, local: Vector) -> Clock:
        """Find it for a column of dates, from its times in UTC and by their own clocks.

        Rows that are over an hour apart, at the same hours of each local day, go by that clock.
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
        if not len(times) or ((local == times).all() and clock.zone is None):
            return clock
        hours, in_utc = (np.unique(np.rint(each % 1 * 24) % 24) for each in (local, times))
        if len(hours) <= len(in_utc) and np.diff(hours, append=hours[0] + 24).min() > 1:
            minutes = np.unique(np.rint(local % 1 * _MINUTES))
            if len(hours) == 1 or len(minutes) == len(hours):
                return replace(clock, is_local=True)
        zone = clock.zone or _stored_zone(table, name)
        offsets = _zone_offsets(zone, times) if zone else _offsets(times, local - times)
        return replace(clock, offsets=offsets)

    def for_calendar(self, times: Vector) -> Vector:
        """Return the local clock's reading at some of its times."""
        if self.is_local:
            return times
        return times + self.offsets.at(times)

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


def _offsets_in(zone: str, times: Vector) -> Vector:
    moments = _moments(times).dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    return days_of(moments.dt.replace_time_zone(None)).to_numpy() - times


def _offsets(times: Vector, offsets: Vector) -> Offsets:
    """Find the changes from the offsets at some times. Each came a step after the row before it."""
    order = np.argsort(times, kind="stable")
    times, offsets = times[order], np.rint(offsets[order] * _MINUTES) / _MINUTES
    gaps, before = np.diff(times), np.flatnonzero(np.diff(offsets))
    if (np.diff(times[before]) < _LEAST_SEASON).any() or not gaps[before].all():
        return Offsets(values=(float(offsets[-1]),))
    changes = times[before] + gaps[gaps > 0].min(initial=np.inf)
    return Offsets(tuple(changes.tolist()), tuple(offsets[[*before, -1]].tolist()))


def _zone_offsets(zone: str, times: Vector) -> Offsets:
    """Find the days on which a named zone changes its clocks, and then the quarter of an hour."""
    days = np.arange(np.floor(times.min()) - 1, times.max() + _DAYS_AHEAD)
    changing = days[:-1][np.diff(np.rint(_offsets_in(zone, days) * _MINUTES)) != 0]
    moments = np.append(days[0], changing[:, None] + np.arange(97) / 96)
    return _offsets(moments, _offsets_in(zone, moments))


def _stored_zone(table: Table, name: str) -> str | None:
    """Return the name of a column's zone, if its file or its frame has one."""
    zone: object = table.by_local_clocks({name: ""}).clocks.zones.get(name)
    if zone is None:
        chunks = table.chunks({}, keep=[name])
        zone = chunks.fold(_kept_zone, lambda first, _: first)
    return str(zone) if str(zone) in available_timezones() else None


def _kept_zone(chunk: Chunk) -> str | None:
    return getattr(chunk.kept.dtypes[0], "time_zone", None)


def _pandas_zone(data: Any, name: str) -> str | None:
    """Return the named zone of a pandas frame's column or index, which reading it drops."""
    if not is_pandas(data):
        return None
    dtypes = {label_of(column): dtype for column, dtype in data.dtypes.items()}
    zone = getattr(dtypes.get(name, data.index.dtype), "tz", None)
    return str(zone) if "/" in str(zone) or str(zone) == "UTC" else None
