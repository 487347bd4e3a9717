"""This module fits every series of a table. One that fails is named, and costs no other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from linbayes.common.notices import Notice
from linbayes.core.forecasting.fitting import fit_series, shares_prior
from linbayes.core.forecasting.seasons import structure_of
from linbayes.core.forecasting.structure import SeriesStructure
from linbayes.errors import InputError
from linbayes.formula.holiday_calendar import holiday_calendar
from linbayes.model.forecasting.histories import History, Key, Question
from linbayes.model.forecasting.remarks import by_series, remarks_on
from linbayes.model.forecasting.series import FittedSeries, Series
from linbayes.parallel.processes import spread

T = TypeVar("T")

UNSOLVED = "its values or times span too many orders of magnitude. Look for a typing error."

_SHARING, _ROWS_IN_A_BATCH = 50, 4000  # series that share a filter, and the rows of others


@dataclass(frozen=True)
class Forecasts:
    """All that a `Forecaster` knows, and its file holds."""

    question: Question
    fitted: tuple[FittedSeries, ...]
    failures: dict[Key, str]  # why each of the others has no forecast
    notices: tuple[Notice, ...]
    fitted_on_pandas: bool = False


def in_batches(items: Sequence[T], share: Callable[[T], float]) -> Iterator[list[T]]:
    """Split items into runs, each of which ends once their shares of a batch add up to 1."""
    batch, filled = [], 0.0
    for item in items:
        batch.append(item)
        if (filled := filled + share(item)) > 1 - 1e-9:
            yield batch
            batch, filled = [], 0.0
    if batch:
        yield batch


def failure_notices(question: Question, failures: Mapping[Key, str], n_left: int) -> list[Notice]:
    """Say which series have no forecast and why, or raise that as an error if none has one."""
    if not failures:
        return []
    text = by_series(question, failures)
    if not n_left:
        raise InputError(f"There is no forecast. {text}")
    return [Notice("data", f"There is no forecast for {len(failures):,} series. {text}")]


def _share_of_batch(history: History) -> float:
    is_short = shares_prior(SeriesStructure(1.0, ()), len(history.y))
    return 1 / _SHARING if is_short else len(history.y) / _ROWS_IN_A_BATCH


def _fitted(
    question: Question, histories: list[History]
) -> list[tuple[FittedSeries | str, dict[str, str]]]:
    """Fit a batch of series. Each gives its fit or why it has none, and remarks by their topic."""
    laid_out, problems = list[Series | str](), []
    for history in histories:
        try:
            series = Series.of(question, history)
            rows = series.rows()
        except InputError as error:
            laid_out.append(str(error))
        else:
            laid_out.append(series)
            problems.append((structure_of(series.schedule, rows.steps, rows.y), rows))
    try:
        fits = iter(fit_series(problems))
    except np.linalg.LinAlgError:  # which must cost only the series that caused it
        if len(histories) == 1:
            return [(UNSOLVED, {})]
        return [result for history in histories for result in _fitted(question, [history])]
    results = [one if isinstance(one, str) else FittedSeries(one, next(fits)) for one in laid_out]
    return [
        (one, {} if isinstance(one, str) else dict(remarks_on(one, history)))
        for one, history in zip(results, histories, strict=True)
    ]


def fit_histories(question: Question, histories: Sequence[History], *, on_dask: bool) -> Forecasts:
    """Fit each history. The notices of the result are for the caller to announce."""
    if question.holidays is not None:  # an unknown country is no one series' fault
        holiday_calendar(question.holidays, np.array([20_000.0]))
    batches = list(in_batches(histories, _share_of_batch))
    results = spread(partial(_fitted, question), batches, "Fitting the series", on_dask=on_dask)
    fitted, failures = [], {}
    remarks: dict[str, dict[Key, str]] = {}
    pairs = zip(histories, (pair for batch in results for pair in batch), strict=True)
    for history, (result, own_remarks) in pairs:
        if isinstance(result, str):
            failures[history.key] = result
        else:
            fitted.append(result)
        for topic, text in own_remarks.items():
            remarks.setdefault(topic, {})[history.key] = text
    notices = failure_notices(question, failures, len(fitted))
    for topic, texts in remarks.items():
        notices.append(Notice("data", f"{topic} {by_series(question, texts)}"))
    return Forecasts(question, tuple(fitted), failures, tuple(notices))
