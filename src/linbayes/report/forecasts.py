"""One self-contained page about a forecaster's series and their forecasts."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from linbayes import plot
from linbayes.common.notices import Notice, kept_notices
from linbayes.display.figure_text import percent
from linbayes.display.summary import Table
from linbayes.errors import InputError
from linbayes.io.interop import Data
from linbayes.model.forecasting.fitted import FittedForecasts, forecasts_of
from linbayes.model.forecasting.request import ForecastRequest
from linbayes.model.forecasting.summary import seasons_of, summary_of
from linbayes.report.rendering import write_page
from linbayes.report.svg import as_image

_MOST_DRAWN = 12
_WIDTH, _HEIGHT, _PANEL_HEIGHT = 4.7, 3.8, 1.5  # inches


def _pictures(
    forecaster: FittedForecasts, request: ForecastRequest, data: Data
) -> Iterator[tuple[str, str]]:
    """Yield the title and image of each of the largest series' fans, and of a lone one's parts."""
    forecasts = forecasts_of(forecaster)
    question = forecasts.question
    by_size = sorted(forecasts.fitted, key=lambda one: -np.abs(one.series.known.y).mean())
    for fitted in by_size[:_MOST_DRAWN]:
        key = fitted.series.history.key
        options: dict[str, Any] = {"series": key or None, "level": request.level}
        draw = partial(plot.forecast, forecaster, request.ahead, data=data, **options)
        try:
            yield f"The forecast for {question.name(key)}", as_image(draw, _WIDTH, _HEIGHT)
        except InputError:  # it has no forecast, which a warning on the page says
            continue
    if len(by_size) == 1:
        n_panels = 1 + len(seasons_of(fitted)) + bool(question.regressors) + bool(question.holidays)
        draw = partial(plot.components, forecaster, **options)
        yield "Its parts", as_image(draw, _WIDTH, 0.6 + _PANEL_HEIGHT * n_panels)


def _key(request: ForecastRequest) -> str:
    text = (
        f"The outcome lies between lower and upper with a probability of {percent(request.level)}."
    )
    if request.loss is not None:
        text += " The action is the amount of least expected cost, and the risk is that cost."
    return text


def write_forecasts(
    forecaster: FittedForecasts,
    request: ForecastRequest,
    answer: pl.DataFrame,
    notices: Sequence[Notice],
    data: Data,
    output: str | os.PathLike[str],
) -> None:
    """Write the answer to a request with its notices. `data` has any future regressors."""
    forecasts = forecasts_of(forecaster)
    summary = summary_of(forecasts)
    with kept_notices():  # each was given with the answer
        pictures = list(_pictures(forecaster, request, data))
    forecast = Table("Totals" if request.summed else "Forecasts", answer.to_dict(as_series=False))
    write_page(
        "forecasts.html",
        output,
        summary=summary,
        warnings=[*summary.warnings, *(notice.text for notice in notices)],
        pictures=pictures,
        n_undrawn=max(len(forecasts.fitted) - _MOST_DRAWN, 0),
        key=_key(request),
        tables=[forecast, *summary.tables],
    )
