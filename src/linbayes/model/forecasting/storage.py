"""The file of a forecaster. It holds each series' rows and nodes, and the filter makes the rest."""

from __future__ import annotations

import msgspec
import numpy as np
from msgspec import Struct

from linbayes.common.columns import Categories, Chunk, Column
from linbayes.common.notices import Notice
from linbayes.core.forecasting import scales
from linbayes.core.forecasting.fitting import SeriesFit
from linbayes.core.forecasting.nodes import N_KEPT
from linbayes.core.forecasting.structure import Response, SeriesStructure
from linbayes.core.priors.season import Season
from linbayes.formula.holiday_calendar import HolidayCalendar
from linbayes.model.forecasting.histories import History, Question
from linbayes.model.forecasting.series import FittedSeries, Series
from linbayes.model.forecasting.state import Forecasts
from linbayes.model.storage import files
from linbayes.model.storage.records import Floats, Integers
from linbayes.model.storage.schema import Json

VERSION = 1


class _Labels(Struct, tag=True):
    codes: Integers
    labels: tuple[str, ...]


class _Numbers(Struct, tag=True):
    values: Floats


class _Fit(Struct):
    steps_a_year: float
    seasons: list[tuple[float, int]]  # the period and harmonics of each
    response: Response
    nodes: Floats
    scales: Integers
    column_sds: Floats
    outliers: Integers
    sizes: _Fit | None
    shifts: Floats


class _Series(Struct):
    key: tuple[str, ...]
    times: Floats
    y: Floats
    columns: dict[str, _Labels | _Numbers]
    calendar: int | None  # its place in the file's list
    fit: _Fit


class _File(Struct):
    question: Question
    calendars: list[HolidayCalendar]
    series: list[_Series]
    failures: list[tuple[tuple[str, ...], str]]
    warnings: list[str]
    fitted_on_pandas: bool


def _saved_column(values: Column) -> _Labels | _Numbers:
    if isinstance(values, Categories):
        return _Labels(Integers.of(values.codes), values.labels)
    return _Numbers(Floats.of(values))


def _column(saved: _Labels | _Numbers) -> Column:
    return (
        saved.values.value()
        if isinstance(saved, _Numbers)
        else Categories(saved.codes.value(), saved.labels)
    )


def _saved_fit(fit: SeriesFit) -> _Fit:
    return _Fit(
        fit.structure.steps_a_year,
        [(float(season.period), season.harmonics) for season in fit.structure.seasons],
        fit.structure.response,
        Floats.of(fit.values),
        Integers.of(fit.scales),
        Floats.of(fit.column_sds),
        Integers.of(fit.outliers),
        None if fit.sizes is None else _saved_fit(fit.sizes),
        Floats.of(fit.shifts),
    )


def _fit(saved: _Fit, n_columns: int) -> SeriesFit:
    """Return a fit from its record, if its parts fit together."""
    year, sizes = saved.steps_a_year, None if saved.sizes is None else _fit(saved.sizes, n_columns)
    seasons = tuple(Season(period, harmonics, year) for period, harmonics in saved.seasons)
    structure = SeriesStructure(year, seasons, saved.response)
    arrays = saved.nodes.value(), saved.scales.value(), saved.column_sds.value()
    fit = SeriesFit(structure, *arrays, saved.outliers.value(), sizes, saved.shifts.value())
    consistent = (
        fit.values.shape == (N_KEPT, structure.n_hyperparameters)
        and (fit.values >= 0).all()
        and structure.intermittent == (sizes is not None)
        and fit.scales.shape == (N_KEPT,)
        and set(fit.scales.tolist()) <= set(range(len(scales.NAMES)))
        and fit.column_sds.shape == (n_columns + len(fit.shifts),)
    )
    if not consistent:
        raise ValueError("inconsistent parts")
    return fit


def _saved(fitted: FittedSeries, calendars: list[HolidayCalendar]) -> _Series:
    history, calendar = fitted.series.history, fitted.series.calendar
    if calendar is not None and calendar not in calendars:
        calendars.append(calendar)
    return _Series(
        history.key,
        Floats.of(history.times),
        Floats.of(history.y),
        {name: _saved_column(values) for name, values in history.others.columns.items()},
        None if calendar is None else calendars.index(calendar),
        _saved_fit(fitted.fit),
    )


def _opened(saved: _Series, file: _File) -> FittedSeries:
    times = saved.times.value()
    columns = {name: _column(values) for name, values in saved.columns.items()}
    history = History(saved.key, times, saved.y.value(), Chunk(columns, 1 + np.arange(len(times))))
    calendar = None if saved.calendar is None else file.calendars[saved.calendar]
    series = Series(file.question, history, calendar)
    fit = _fit(saved.fit, len(series.kinds))
    if (np.diff(series.steps) <= 0).any() or fit.kept(len(series.fitted_rows.y)).sum() < 2:
        raise ValueError("inconsistent rows")
    return FittedSeries(series, fit)


def write(forecasts: Forecasts, path: files.Path) -> None:
    calendars: list[HolidayCalendar] = []
    series = [_saved(fitted, calendars) for fitted in forecasts.fitted]
    failures = list(forecasts.failures.items())
    warnings = [notice.text for notice in forecasts.notices]
    file = _File(
        forecasts.question, calendars, series, failures, warnings, forecasts.fitted_on_pandas
    )
    files.write_document(msgspec.to_builtins(file), path, files.FORECASTER, VERSION)


def forecasts_in(document: Json, path: files.Path) -> Forecasts:
    """Return what a parsed file holds."""
    files.version_of(document, path, VERSION)
    content = files.checked(document, path)
    with files.damage_reported(path):
        file = msgspec.convert(content, _File, strict=False)
        fitted = tuple(_opened(saved, file) for saved in file.series)
    notices = tuple(Notice("data", text) for text in file.warnings)
    return Forecasts(file.question, fitted, dict(file.failures), notices, file.fitted_on_pandas)
