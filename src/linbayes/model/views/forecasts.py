"""The pictures of one series of a forecaster: its fan, and its parts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from linbayes.common import checks
from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.forecasting.regression import RECURRING, REGRESSOR
from linbayes.core.forecasting.smoothing import parts_of
from linbayes.display.figure_text import label, percent
from linbayes.errors import InputError
from linbayes.formula.calendar_parts import PARTS
from linbayes.io.tables import Table
from linbayes.model.forecasting import prediction
from linbayes.model.forecasting.fitted import FittedForecasts as FittedForecasts
from linbayes.model.forecasting.fitted import forecasts_of, series_named
from linbayes.model.forecasting.request import ForecastRequest
from linbayes.model.forecasting.series import FittedSeries, Series
from linbayes.model.forecasting.summary import scale_name, seasons_of
from linbayes.model.views.axis import Axis, as_moments
from linbayes.model.views.components import Component, Components
from linbayes.model.views.sample import Values

_INNER_LEVELS = (0.8, 0.5)
_LEAST_HISTORY, _HISTORY_A_STEP, _MOST_POINTS = 120, 5, 2000  # rows that are drawn
_MOST_CYCLES, _CYCLES_SHOWN = 12, 4  # more would be a blur, so only the last few are drawn
_SCALES = {
    "plain": "",
    "constant": "",
    "square root": " on the square root scale",
    "log": " on the log scale",
    "counts": " on the log scale",
    "intermittent": ", as the log odds of any amount",
}


@dataclass(frozen=True)
class Fan:
    """A series' latest rows, and its forecast with an interval at each of some falling levels."""

    name: str
    response: str
    axis: Axis
    times: Values
    y: Vector
    is_outlier: Mask
    later: Values
    median: Vector
    bands: dict[float, Matrix]  # the lower and the upper ends


def _axis(series: Series) -> Axis:
    return Axis(series.question.time, is_date=series.question.clock.dated)


def _on_axis(series: Series, times: Vector) -> Values:
    clock = series.question.clock
    return as_moments(clock.for_calendar(times)) if clock.dated else times


def _usual_horizon(fitted: FittedSeries) -> int:
    """Return the rows ahead that have regressors, or else about two seasons."""
    series = fitted.series
    if series.question.regressors:
        return max(int(np.sum(series.history.times > series.end)), 1)
    return max(min(max(2 * fitted.naive_period, 12), len(series.steps) // 3), 1)


def fan_of(
    forecaster: object,
    ahead: int | None,
    name: object,
    table: Table | None,
    level: float,
    history: object,
) -> Fan:
    """Return the forecast of the series with this name, after `history` of its rows."""
    fitted = series_named(forecasts_of(forecaster), name)
    series, question = fitted.series, fitted.series.question
    level = checks.interval_level(level)
    levels = [level, *(inner for inner in _INNER_LEVELS if inner < level)]
    ends = [(1 + sign * each) / 2 for each in levels for sign in (-1, 1)]
    ahead = _usual_horizon(fitted) if ahead is None else ahead
    request = ForecastRequest.checked(question, ahead, quantiles=ends)
    later = prediction.later_rows(question, table, None)
    jobs = {series.history.key: [prediction.job_of(fitted, request, later)]}
    (piece,) = prediction.pieces_of(question, request, jobs, on_dask=False)

    n_rows = max(_LEAST_HISTORY, _HISTORY_A_STEP * ahead)
    n_rows = n_rows if history is None else checks.whole_number("history", history)
    shown = series.known[slice(-min(n_rows, _MOST_POINTS), None)]
    return Fan(
        question.name(series.history.key) if question.by else "",
        question.response,
        _axis(series),
        _on_axis(series, shown.times),
        shown.y,
        np.isin(shown.times, series.fitted_rows.times[fitted.fit.outliers]),
        _on_axis(series, piece.times),
        piece.values[request.names.index("median")],
        dict(zip(levels, piece.values[-len(ends) :].reshape(len(levels), 2, -1), strict=True)),
    )


def parts_of_series(forecaster: object, time: str | None, name: object, level: float) -> Components:
    """Return the trend, seasons, regressors and holidays of the series with this name."""
    if time is not None:
        raise InputError("A Forecaster knows its time. To choose one of its series, give series.")
    fitted, level = series_named(forecasts_of(forecaster), name), checks.interval_level(level)
    series, fit, question = fitted.series, fitted.fit, fitted.series.question
    rows = series.rows()
    kept = fit.kept(len(rows.y))
    parts, steps = parts_of(fit, rows[kept]), rows.steps[kept]
    times, reach = _on_axis(series, series.fitted_rows.times[kept]), ndtri((1 + level) / 2)

    def panel(title: str, column: int, span: float = np.inf) -> Component:
        shown = np.flatnonzero(steps > steps[-1] - span)
        shown = shown[:: -(-len(shown) // _MOST_POINTS)] if column == 0 else shown[-_MOST_POINTS:]
        mean, half = parts.means[shown, column], reach * parts.sds[shown, column]
        return Component(
            title, _axis(series), times[shown], mean, mean - half, mean + half, column > 0
        )

    def week(title: str, column: int, period: float) -> Component:
        """Show the latest row at each place in the week, from Monday on."""
        days = question.clock.for_calendar(series.fitted_rows.times[kept])[::-1]
        minutes = np.rint((days + 3) % 7 * 1440).astype(np.intp) % (7 * 1440)
        minutes, latest = np.unique(
            minutes if period > 7 else minutes // 1440 * 1440, return_index=True
        )
        names = [PARTS["weekday"].labels[minute // 1440] for minute in minutes]
        if period > 7:
            names = [
                f"{name} {at // 60 % 24:02}:{at % 60:02}"
                for name, at in zip(names, minutes, strict=True)
            ]
        mean, half = parts.means[-1 - latest, column], reach * parts.sds[-1 - latest, column]
        axis = Axis("", levels=tuple(names))
        return Component(title, axis, np.arange(len(names)), mean, mean - half, mean + half)

    processes = [part.process for part in fit.structure.parts]
    panels = [panel("Trend", 0)]
    for title, season in seasons_of(fitted).items():
        if title == "week" and series.schedule.on_grid:
            panels.append(week("Season: week", processes.index(season), season.period))
            continue
        is_blurred = np.ptp(steps) > _MOST_CYCLES * season.period
        span = _CYCLES_SHOWN * season.period if is_blurred else np.inf
        panels.append(panel(f"Season: {title}", processes.index(season), span))
    if (rows.kinds == REGRESSOR).any():
        panels.append(panel(" + ".join(node.name for node in question.regressors), -2))
    dates = [f"Holidays ({question.holidays})"] if question.holidays else []
    if (rows.kinds == RECURRING).any():
        dates.append("recurring dates" if dates else "Recurring dates")
    if dates:
        panels.append(panel(" and ".join(dates), -1))
    note = f"Parts of {label(question.response)}{_SCALES[scale_name(fitted)]}"
    note += f", with {percent(level)} bands"
    return Components(
        panels, f"{note}, for {label(question.name(series.history.key))}" if question.by else note
    )
