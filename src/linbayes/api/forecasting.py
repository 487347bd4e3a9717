"""`forecast`, `backtest`, and the `Forecaster` behind them."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import polars as pl

from linbayes.api.frames import answered
from linbayes.api.model import Model
from linbayes.api.options import Numbers, Path
from linbayes.common import checks
from linbayes.common.notices import announce, kept_notices
from linbayes.core.decision.amounts import UnitLoss
from linbayes.core.decision.loss import cost_columns
from linbayes.display.progress import is_watched, progress_bar
from linbayes.display.summary import Summary
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data, Frame, is_pandas
from linbayes.io.open import open_table, optional_table
from linbayes.io.options import READING_OPTIONS, Reading
from linbayes.io.paths import find_files, is_path
from linbayes.io.tables import Table
from linbayes.io.write import check_output
from linbayes.model.forecasting import prediction, summary
from linbayes.model.forecasting.fitted import FittedForecasts, series_named
from linbayes.model.forecasting.histories import Question, read_histories
from linbayes.model.forecasting.request import ForecastRequest
from linbayes.model.forecasting.state import Forecasts, fit_histories

Names = str | Sequence[str] | None

_OF_A_FIT = ("time", "by", "holidays")
_OF_A_FORECAST = ("ahead", "level", "quantiles", "loss", "total", "naive")


def _opened(call: str, data: Data, reading: Mapping[str, Any], own: Sequence[str]) -> Table:
    checks.known_options(call, reading, [*own, *READING_OPTIONS])
    return open_table(data, Reading(**reading))


def _with_zones(answer: Frame, frame: pl.DataFrame) -> Frame:
    """Give a pandas answer's times the zones that they have in its polars frame."""
    if isinstance(answer, pl.DataFrame):
        return answer
    zones = {name: getattr(dtype, "time_zone", None) for name, dtype in frame.schema.items()}
    zoned = {
        name: answer[name].dt.tz_localize("UTC").dt.tz_convert(zone)
        for name, zone in zones.items()
        if zone
    }
    return answer.assign(**zoned)


def _of_costs(table: Table, loss: UnitLoss | None) -> Table | None:
    """Return the table of a fit if it must be read again, for costs that are columns."""
    return table if loss and cost_columns(loss) else None


class Forecaster(FittedForecasts):
    """Series that are fitted, each by itself, and ready to be forecast.

    Each has a trend and seasons. It finds the step and the seasons, averages over the response's
    scale, treats counts as counts, and leaves out a strike or a typing error. A series that can't
    be fitted is named in a warning, and the others go on.

    Parameters
    ----------
    data : path, glob, frame or dict of columns
        As in `fit`, with one row for each time of each series, in any order.
    response : str
        The column to forecast, or a formula with regressors such as ``"sold ~ price + promotion"``.
        Their future values are in further rows of `data`, whose response is empty.
    time : str
        The column of dates or numbers.
    by : str, list of str or None
        The columns that tell the series apart.
    holidays : str or None
        The country whose public holidays matter, such as "US" or "DE-BY".
    **reading
        How a file is read, as in `fit`.

    Examples
    --------
    >>> data = {"year": range(2015, 2025), "sold": [52, 55, 61, 60, 66, 71, 70, 77, 80, 84]}
    >>> forecaster = Forecaster(data, "sold", time="year")
    >>> forecaster.predict(2)["year"].to_list()
    [2025, 2026]
    """

    def __init__(
        self,
        data: Data,
        response: str,
        *,
        time: str,
        by: Names = None,
        holidays: str | None = None,
        **reading: Unpack[ReadingOptions],
    ) -> None:
        table = _opened("Forecaster", data, reading, _OF_A_FIT)
        self._fit(data, table, Question.of(table, response, time, by, holidays))

    def _fit(self, data: Data, table: Table, question: Question) -> None:
        with progress_bar():
            forecasts = fit_histories(*read_histories(data, table, question), on_dask=table.remote)
        announce(forecasts.notices)
        self._hold(replace(forecasts, fitted_on_pandas=is_pandas(data)), table)

    def _hold(self, forecasts: Forecasts, table: Table | None = None) -> None:
        self._forecasts = forecasts
        self._inputs, self._on_dask = (table.paths, table.remote) if table else ((), False)

    def __repr__(self) -> str:
        question = self._forecasts.question
        return f"Forecaster({question.response!r} along {question.time!r}: {len(self):,} series)"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __len__(self) -> int:
        return len(self._forecasts.fitted)

    def __iter__(self) -> Iterator[Hashable]:
        """Yield the name of each fitted series: its value of `by`, or a tuple of those."""
        question = self._forecasts.question
        keys = [fitted.series.history.key for fitted in self._forecasts.fitted]
        columns = [column.to_list() for column in question.labels(keys, question.by)]
        if len(columns) > 1:
            return zip(*columns, strict=True)
        return iter(columns[0] if columns else [question.response])

    def predict(
        self,
        ahead: int,
        *,
        data: Data = None,
        level: float = 0.95,
        quantiles: Numbers = None,
        loss: UnitLoss | None = None,
        total: bool | Names = False,
        naive: bool = False,
        **reading: Unpack[ReadingOptions],
    ) -> Frame:
        """Forecast the next `ahead` steps of each series. The options are those of `forecast`.

        `data` gives the regressors at those times, in place of the fit's own later rows, and any
        costs that are columns. Without the columns of `by`, its rows serve every series.
        """
        options = {"level": level, "quantiles": quantiles, "loss": loss, "total": total}
        return forecast_of(self, data, None, {"ahead": ahead, "naive": naive, **options, **reading})

    def report(self, path: Path, ahead: int, *, data: Data = None, **options: Any) -> None:
        """Write one self-contained HTML page, with plots. The options are those of `predict`."""
        check_output(path, [*self._inputs, *(find_files(data) if is_path(data) else ())])
        forecast_of(self, data, path, {"ahead": ahead, **options})

    def _answer(
        self, request: ForecastRequest, table: Table | None, data: Data, page: Path | None
    ) -> Frame:
        """Forecast with any regressors and costs that the table has, and write any page."""
        forecasts, question = self._forecasts, self._forecasts.question
        later = prediction.later_rows(question, table, request.loss)
        with progress_bar(), kept_notices() as notices:
            jobs = prediction.jobs_of(forecasts, request, later)
            pieces = prediction.pieces_of(question, request, jobs, on_dask=self._on_dask)
        announce(notices)
        frame = prediction.table_of(question, request, pieces)
        if page is not None:
            from linbayes.report.forecasts import write_forecasts

            regressors = table if question.regressors else None
            write_forecasts(self, request, frame, notices, regressors, page)
        answer = answered(frame, data, fitted_on_pandas=forecasts.fitted_on_pandas)
        return _with_zones(answer, frame)

    def __getitem__(self, name: Hashable) -> Model:
        """Fit one series as an ordinary `Model`, to plot or diagnose.

        `name` is its value of `by`, a tuple of those, or for a lone series the response. The model
        has the same terms on one scale. It refuses times after the series' end, which are for
        `predict`.
        """
        from linbayes.api.fitting import fit
        from linbayes.model.fitted import state_of
        from linbayes.model.forecasting.as_model import recipe_of

        recipe = recipe_of(series_named(self._forecasts, name))
        state = recipe.confined(state_of(fit(recipe.formula, recipe.rows, recipe.model)))
        state = replace(state, fitted_on_pandas=self._forecasts.fitted_on_pandas)
        return Model(state, inputs=self._inputs)

    def summary(self) -> Summary:
        """Say what was chosen for each series, and what was left out."""
        return summary.summary_of(self._forecasts)

    def choices(self) -> Frame:
        """Return that as a table, with a row for every series.

        Its columns are `by`, ``rows, missing, outliers, step, seasons, scale`` and ``failure``,
        which says why a series has no forecast.
        """
        frame = summary.choices(self._forecasts)
        return answered(frame, fitted_on_pandas=self._forecasts.fitted_on_pandas)

    def save(self, path: Path) -> None:
        """Write it as JSON, which `load` opens. Unlike a model's file, this one holds the rows."""
        from linbayes.model.forecasting import storage

        check_output(path, self._inputs)
        storage.write(self._forecasts, path)


def load_forecaster(document: dict[str, Any], path: Path) -> Forecaster:
    """Return the forecaster that a parsed file holds."""
    from linbayes.model.forecasting import storage

    forecaster = Forecaster.__new__(Forecaster)
    forecaster._hold(storage.forecasts_in(document, path))
    return forecaster


def _split(options: Mapping[str, Any], *groups: Sequence[str]) -> list[dict[str, Any]]:
    """Return the options that are in each group of names, and then all the others."""
    named = [{name: options[name] for name in names if name in options} for names in groups]
    rest = {name: options[name] for name in options if not any(name in part for part in named)}
    return [*named, rest]


def forecast_of(
    forecaster: Forecaster, data: Data, page: Path | None, options: Mapping[str, Any]
) -> Frame:
    """Do the work of `predict`, and write any page."""
    asked, reading = _split(options, _OF_A_FORECAST)
    checks.known_options("predict", reading, ["data", *_OF_A_FORECAST, *READING_OPTIONS])
    request = ForecastRequest.checked(forecaster._forecasts.question, **asked)
    return forecaster._answer(request, optional_table(data, reading), data, page)


def fit_and_forecast(
    data: Data, response: str, page: Path | None, options: Mapping[str, Any]
) -> tuple[Forecaster, Frame]:
    """Do the work of `forecast`, and write any page. Every option is checked before the fit."""
    of_fit, asked, reading = _split(options, _OF_A_FIT, _OF_A_FORECAST)
    table = _opened("forecast", data, reading, (*_OF_A_FIT, *_OF_A_FORECAST))
    question = Question.of(table, response, *map(of_fit.get, _OF_A_FIT))
    request = ForecastRequest.checked(question, **asked)
    forecaster = Forecaster.__new__(Forecaster)
    forecaster._fit(data, table, question)
    return forecaster, forecaster._answer(request, _of_costs(table, request.loss), data, page)


def forecast(
    data: Data,
    response: str,
    *,
    time: str,
    ahead: int,
    by: Names = None,
    holidays: str | None = None,
    level: float = 0.95,
    quantiles: Numbers = None,
    loss: UnitLoss | None = None,
    total: bool | Names = False,
    naive: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Frame:
    """Forecast one series or thousands. This is ``Forecaster(...).predict(...)`` in one call.

    The table has `by`, `time`, ``mean, median, lower`` and ``upper``, with a row for each of the
    next steps of each series. In a terminal or a notebook, one line says what was chosen.

    Parameters
    ----------
    data, response, time, by, holidays, **reading
        As in `Forecaster`.
    ahead : int
        The number of steps to forecast.
    level : float
        The probability of each interval.
    quantiles : list of float or None
        Each adds a column, such as ``q_0.9``.
    loss : UnitLoss or None
        Adds ``action``, the amount of least expected cost, and ``risk``, which is that cost.
    total : bool, str or list of str
        True gives one row for each series, for its sum over the steps ahead. Names of columns, of
        `by` or the time, give the sums over those: ``total="shop"`` has a row for each time.
    naive : bool
        Adds ``naive``, the value one season earlier.

    Examples
    --------
    >>> data = {"year": range(2015, 2025), "sold": [52, 55, 61, 60, 66, 71, 70, 77, 80, 84]}
    >>> forecast(data, "sold", time="year", ahead=2).columns
    ['year', 'mean', 'median', 'lower', 'upper']
    """
    of_fit = {"time": time, "by": by, "holidays": holidays}
    asked = {"level": level, "quantiles": quantiles, "loss": loss, "total": total, "naive": naive}
    options = {"ahead": ahead, **of_fit, **asked, **reading}
    forecaster, frame = fit_and_forecast(data, response, None, options)
    if is_watched():
        print(summary.in_brief(forecaster._forecasts), file=sys.stderr)
    return frame


def backtest(
    data: Data,
    response: str,
    *,
    time: str,
    ahead: int,
    origins: int | Sequence[object] = 5,
    by: Names = None,
    holidays: str | None = None,
    level: float = 0.95,
    quantiles: Numbers = None,
    loss: UnitLoss | None = None,
    total: bool | Names = False,
    naive: bool = True,
    detail: bool = False,
    **reading: Unpack[ReadingOptions],
) -> Frame:
    """Score forecasts from earlier origins, each fitted to the rows up to then and no others.

    The table has a row for each step ``ahead``, with means over its ``n`` forecasts: ``mase`` and
    ``mae`` of the median beside the seasonal naive forecast's, and the interval's ``coverage``. A
    loss adds ``cost, naive_cost`` and the ``risk`` that was expected. A quantile adds the share of
    outcomes within it. Regressors take the values that they turned out to have.

    Parameters
    ----------
    origins : int or list of times
        The last times that each fit may see, or how many of those to take. They are then `ahead`
        steps apart, or nearer in a short series.
    detail : bool
        Gives every forecast instead, with its ``origin`` and the ``actual`` value.
    data, response, time, ahead, by, holidays, level, quantiles, loss, total, naive, **reading
        As in `forecast`.

    Examples
    --------
    >>> data = {"year": range(2015, 2025), "sold": [52, 55, 61, 60, 66, 71, 70, 77, 80, 84]}
    >>> backtest(data, "sold", time="year", ahead=2, origins=3)["n"].to_list()
    [3, 3]
    """
    from linbayes.workflows.backtest import backtested, scores_by_horizon

    own = (*_OF_A_FIT, *_OF_A_FORECAST, "origins", "detail")
    table = _opened("backtest", data, reading, own)
    question = Question.of(table, response, time, by, holidays)
    request = ForecastRequest.checked(
        question, ahead, level=level, quantiles=quantiles, loss=loss, total=total, naive=naive
    )
    with progress_bar():
        question, histories = read_histories(data, table, question)
        later = prediction.later_rows(question, _of_costs(table, loss), loss)
        rows = backtested(question, histories, origins, request, later, on_dask=table.remote)
    frame = rows.drop("unit") if detail else scores_by_horizon(rows, request)
    unwanted = () if naive else ("naive", "naive_mase", "naive_mae", "naive_cost")
    frame = frame.drop(unwanted, strict=False)
    return _with_zones(answered(frame, data), frame)
