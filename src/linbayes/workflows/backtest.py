"""Backtests: forecasts from earlier origins, scored beside the seasonal naive forecast."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from linbayes.common import checks
from linbayes.common.arrays import Numbers, Vector
from linbayes.common.notices import Notice, announce, kept_notices
from linbayes.core.decision.amounts import realised_cost
from linbayes.errors import InputError, counted
from linbayes.io.open import open_table
from linbayes.io.options import Reading
from linbayes.model.data.subsample import all_rows
from linbayes.model.forecasting.histories import History, Key, Question
from linbayes.model.forecasting.prediction import Job, jobs_of, kept_key, pieces_of, table_of
from linbayes.model.forecasting.request import ForecastRequest
from linbayes.model.forecasting.series import LEAST_ROWS, Series
from linbayes.model.forecasting.state import failure_notices, fit_histories

_MOST_ORIGINS = 1000
_OWN_COLUMNS = ("origin", "ahead", "actual", "unit", "cost", "naive_cost")


def _counted_origins(series: Series, count: int, ahead: int) -> Vector:
    """Return times that are `ahead` steps apart, or nearer if half of the series is to be kept."""
    schedule, last = series.schedule, series.schedule.positions(np.array([series.end]))[0]
    times = series.known.times
    if schedule.on_grid:  # by the schedule, so that series with gaps have the same origins
        reach = min(int(last), 10 * len(times))
        times = schedule.times(schedule.after(np.floor(last) - reach - 1, 2 * reach + 1))
        times = times[schedule.positions(times) <= last]
    latest = len(times) - 1 - ahead
    earliest = max(min(len(times) // 2, latest), LEAST_ROWS - 1)
    spacing = int(np.clip((latest - earliest) // max(count - 1, 1), 1, ahead))
    return times[np.arange(latest, earliest - 1, -spacing)[:count]]


def _stated_origins(question: Question, origins: Sequence[object]) -> Vector:
    table = question.clock.reading(open_table({"origins": list(origins)}, Reading()), "origins")
    chunks = table.chunks({"origins": question.kinds[question.time]})
    times = np.asarray(all_rows(chunks, _MOST_ORIGINS, "origins").columns["origins"])
    if np.isnan(times).any():
        raise InputError("origins has a missing time. Leave it out.")
    return np.unique(times)[::-1]


def _shared(
    question: Question,
    request: ForecastRequest,
    origins: Mapping[Key, Vector],
    starts: Mapping[Key, float],
) -> dict[Key, Vector]:
    """Give the series of each total the origins of the one that ends first."""
    groups: dict[Key, list[Key]] = {}
    for key in origins:
        groups.setdefault(kept_key(question, request, key), []).append(key)
    shared: dict[Key, Vector] = {}
    for keys in groups.values():
        times, youngest = (
            min((origins[key] for key in keys), key=np.nanmax),
            max(keys, key=starts.__getitem__),
        )
        is_early = times < starts[youngest]
        name = question.name(youngest)
        if not (times >= starts[youngest]).any():
            raise InputError(
                f"A total needs every series, and {name} starts after every origin. Leave it out."
            )
        if is_early.any():
            lost = counted(int(is_early.sum()), "origin")
            text = f"{name} starts late, so its total is not scored at {lost}."
            announce([Notice("data", text)])
        shared |= dict.fromkeys(keys, np.where(is_early, np.nan, times))
    return shared


def _origins(
    question: Question, histories: Sequence[History], origins: object, request: ForecastRequest
) -> dict[Key, Vector]:
    """Return each series' origins, the latest first, and say which series have none."""
    stated = None
    if isinstance(origins, str) or not np.iterable(origins):
        count = checks.whole_number("origins", origins, high=_MOST_ORIGINS)
    else:
        stated = _stated_origins(question, origins)  # type: ignore[arg-type]
    found, starts, failures = {}, {}, {}
    for history in histories:
        try:
            series = Series.of(question, history)
        except InputError as error:
            failures[history.key] = str(error)
            continue
        times = _counted_origins(series, count, request.ahead) if stated is None else stated
        starts[history.key] = float(series.known.times[LEAST_ROWS - 1])
        is_usable = (times >= starts[history.key]) & (times < series.end)
        if is_usable.any():
            found[history.key] = np.where(is_usable, times, np.nan)
        else:
            failures[history.key] = (
                "no origin has rows both before and after it. Look less far ahead."
            )
    if set(request.summed) & set(question.by):
        for key, reason in failures.items():
            raise InputError(f"A total needs every series. For {question.name(key)}, {reason}")
        found = _shared(question, request, found, starts)
    announce(failure_notices(question, failures, len(found)))
    return found


def _actual(job: Job, history: History) -> Vector:
    """Return what a series turned out to be at the times ahead, with NaN where that is unknown."""
    known = history[~np.isnan(history.y)]
    return np.append(known.y, np.nan)[job.fitted.series.places_in(known, job.steps)]


def _from_origin(
    question: Question,
    histories: Mapping[Key, History],
    origins: Mapping[Key, float],
    request: ForecastRequest,
    later: Mapping[Key, History],
    on_dask: bool,
) -> pl.DataFrame:
    """Return the forecasts from one origin of each series, with what came to pass."""
    past = [histories[key].until(origin) for key, origin in origins.items()]
    forecasts = fit_histories(question, past, on_dask=on_dask)
    announce(failure_notices(question, forecasts.failures, len(forecasts.fitted)))
    groups = jobs_of(forecasts, request, later, origins)
    pieces = pieces_of(question, request, groups, on_dask=on_dask)
    columns: dict[str, list[Vector]] = {name: [] for name in _OWN_COLUMNS}
    for piece in pieces:
        jobs, values = groups[piece.key], dict(zip(request.names, piece.values, strict=True))
        actual = np.sum([_actual(job, histories[job.key]) for job in jobs], axis=0)
        horizons = np.arange(1.0, request.ahead + 1)
        if question.time in request.summed:
            actual, horizons = np.sum(actual, keepdims=True), horizons[-1:]
        unit = np.nan if request.summed else jobs[0].fitted.naive_error
        own: list[Numbers] = [origins[jobs[0].key], horizons, actual, unit]
        if piece.costs is not None:
            amounts = values["action"], values["naive"]
            own += [realised_cost(amount, actual, *piece.costs) for amount in amounts]
        for name, value in zip(_OWN_COLUMNS, own, strict=False):
            columns[name].append(np.broadcast_to(value, len(horizons)))
    joined = {name: np.concatenate(parts) for name, parts in columns.items() if parts}
    return (
        table_of(question, request, pieces)
        .with_columns(
            *(pl.Series(name, values, nan_to_null=True) for name, values in joined.items()),
        )
        .with_columns(pl.col("ahead").cast(pl.Int64))
    )


def backtested(
    question: Question,
    histories: Sequence[History],
    origins: object,
    request: ForecastRequest,
    later: Mapping[Key, History],
    *,
    on_dask: bool,
) -> pl.DataFrame:
    """Return every forecast whose outcome is known, with that outcome and the unit of its MASE."""
    if taken := set(_OWN_COLUMNS) & {question.time, *question.by}:
        raise InputError(f"A backtest has a column {min(taken)} of its own. Rename yours.")
    request = replace(request, naive=True)
    by_series = _origins(question, histories, origins, request)
    by_key, frames = {history.key: history for history in histories}, []
    for number in reversed(range(max(map(len, by_series.values())))):
        chosen = {
            key: float(times[number])
            for key, times in by_series.items()
            if number < len(times) and not np.isnan(times[number])
        }
        if chosen:
            with kept_notices() as notices:
                frames.append(_from_origin(question, by_key, chosen, request, later, on_dask))
            announce(Notice("data", f"At one origin: {notice.text}") for notice in notices)
    every = pl.concat(frames, how="vertical_relaxed")
    rows = every.drop_nulls("actual")
    if rows.is_empty():
        raise InputError(f"No forecast has a known {question.response} to be scored on.")
    if request.summed and len(rows) < len(every):
        text = (
            f"{len(every) - len(rows):,} of the {len(every):,} totals are not scored, since a part "
            f"of each has no known {question.response}."
        )
        announce([Notice("data", text)])
    return rows.with_columns(question.clock.column("origin", rows["origin"].to_numpy()))


def scores_by_horizon(rows: pl.DataFrame, request: ForecastRequest) -> pl.DataFrame:
    """Average the forecasts' scores over the series and the origins."""
    actual = pl.col("actual")
    error, naive_error = (actual - pl.col("median")).abs(), (actual - pl.col("naive")).abs()
    scores = {"mae": error, "naive_mae": naive_error}
    if not request.summed:
        scores = {
            "mase": error / pl.col("unit"),
            "naive_mase": naive_error / pl.col("unit"),
            **scores,
        }
    scores["coverage"] = actual.is_between(pl.col("lower"), pl.col("upper"))
    for name in request.names[4 : 4 + len(request.quantiles)]:
        scores[f"within_{name}"] = actual <= pl.nth(rows.columns.index(name))
    if request.loss is not None:
        scores |= {name: pl.col(name) for name in ("cost", "naive_cost", "risk")}
    means = (score.mean().alias(name) for name, score in scores.items())
    return rows.group_by("ahead").agg(pl.len().cast(pl.Int64).alias("n"), *means).sort("ahead")
