"""This module gives the forecasts of fitted series, and their totals."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.notices import Notice, announce
from linbayes.core.decision.amounts import UnitLoss
from linbayes.core.decision.loss import cost_columns
from linbayes.core.forecasting.nodes import N_KEPT
from linbayes.core.forecasting.outlook import DRAWS_A_NODE, Outlook
from linbayes.core.forecasting.totals import Dependence, SeriesDraws
from linbayes.core.inference.sums import DrawnPredictive
from linbayes.errors import InputError
from linbayes.io.tables import Table
from linbayes.model.forecasting.histories import History, Key, Question, read_later
from linbayes.model.forecasting.remarks import by_series
from linbayes.model.forecasting.request import ForecastRequest
from linbayes.model.forecasting.series import FittedSeries, Series
from linbayes.model.forecasting.state import UNSOLVED, Forecasts, failure_notices, in_batches
from linbayes.model.predicting.costs import kinds_of_costs, unit_costs
from linbayes.parallel.processes import spread

_ROWS_IN_A_BATCH, _DRAWN_IN_A_BATCH = 10_000, 400  # the second counts rows of draws
_LONGEST_LAG = 0.25  # of its own span. A series that has been silent for longer may have stopped.
_MOST_DRAWN = 5000  # times ahead, at each of which a total over series holds its draws


class Job(NamedTuple):
    """A series, the positions to forecast, and any rows that give its regressors and costs."""

    fitted: FittedSeries
    steps: Vector
    later: History | None

    @property
    def key(self) -> Key:
        return self.fitted.series.history.key


class Piece(NamedTuple):
    """The rows of the answer that one series has, or one total."""

    key: Key  # without the columns that are summed over
    times: Vector  # empty if they are summed over
    values: Matrix  # (the request's names, rows)
    costs: Matrix | None


@dataclass(frozen=True)
class _Draws:
    """One series' part in a total. Each array has a row for each time, or one for their sum."""

    drawn: SeriesDraws
    mean: Vector
    naive: Vector
    costs: Matrix | None


def later_rows(
    question: Question, table: Table | None, loss: UnitLoss | None
) -> Mapping[Key, History]:
    """Read the regressors and the costs that a table gives, by series."""
    texts = cost_columns(loss) if loss else []
    if table is None:
        if texts:
            raise InputError(f"The cost {texts[0]} comes from columns, so give predict the data.")
        return {}
    if not texts and not question.regressors:
        raise InputError("With no regressors and no costs in columns, data can have no effect.")
    return read_later(table, question, kinds_of_costs(texts, question.kinds, table))


def _later_of(later: Mapping[Key, History], series: Series) -> History | None:
    """Find a series' later rows, whose key is blank in the columns that their table lacks."""
    if not later:
        return None
    pairs = zip(series.history.key, next(iter(later)), strict=True)
    found = later.get(tuple(label if is_given else "" for label, is_given in pairs))
    return found or series.history[np.zeros(len(series.history.y), bool)]


def _costs(job: Job, loss: UnitLoss | None) -> Matrix | None:
    """Return the unit costs at each time ahead. A series that has one value of them keeps it."""
    if loss is None:
        return None
    if not cost_columns(loss):
        return np.outer(np.array(loss.costs[0]), np.ones(len(job.steps)))
    assert job.later is not None
    series, known = job.fitted.series, np.zeros((2, 0))
    if len(job.later.y):
        known = unit_costs(loss, job.later.others)
    distinct = np.unique(known[:, ~np.isnan(known[0])], axis=1)
    usual = distinct if distinct.shape[1] == 1 else np.full((2, 1), np.nan)
    costs = np.hstack([known, usual])[:, series.places_in(job.later, job.steps)]
    costs = np.where(np.isnan(costs), usual, costs)
    if (is_lacking := np.isnan(costs[0])).any():
        time = series.question.clock.text(series.schedule.times(job.steps[is_lacking])[0])
        raise InputError(f"it has no costs at {time}. Give a row for each time ahead.")
    return costs


def _of_series(request: ForecastRequest, job: Job) -> Piece | _Draws:
    series, costs = job.fitted.series, _costs(job, request.loss)
    ahead, naive = series.ahead(job.steps, job.later), job.fitted.naive(job.steps)
    outlook = Outlook.of(job.fitted.fit, series.rows())
    forecast = outlook.forecast(*ahead)
    if not request.summed:
        values = request.summaries(forecast, costs, naive)
        return Piece(job.key, series.schedule.times(job.steps), values, costs)
    past, over_time = (
        series.schedule.times(outlook.rows.steps),
        series.question.time in request.summed,
    )
    drawn = SeriesDraws.of(outlook.paths(*ahead, forecast), past, outlook.surprises, over_time)
    if over_time:
        return _Draws(drawn, forecast.mean.sum()[None], naive.sum()[None], costs)
    return _Draws(drawn, forecast.mean, naive, costs)


def _of_batch(request: ForecastRequest, jobs: list[Job]) -> list[Piece | _Draws | str]:
    """Answer for each series, or say why there is no answer."""
    results: list[Piece | _Draws | str] = []
    for job in jobs:
        try:
            results.append(_of_series(request, job))
        except InputError as error:
            results.append(str(error))
        except np.linalg.LinAlgError:
            results.append(UNSOLVED)
    return results


def _total(
    request: ForecastRequest, key: Key, jobs: Sequence[Job], parts: Iterator[Piece | _Draws | str]
) -> Piece | str:
    """Add up the next of the parts, one for each of these jobs."""
    series = [job.fitted.series for job in jobs]
    question = series[0].question
    means, naives, costs = [], [], []

    def drawn(some: Iterable[Piece | _Draws | str]) -> Iterator[SeriesDraws]:
        for job, part in zip(jobs, some, strict=False):
            if isinstance(part, str):
                name = question.name(job.key)
                raise InputError(f"A total needs every series. For {name}, {part}")
            assert isinstance(part, _Draws)
            means.append(part.mean)
            naives.append(part.naive)
            if part.costs is not None:
                costs.append(part.costs)
            yield part.drawn

    if len(jobs) > 1:
        past = np.unique(np.concatenate([one.schedule.times(one.steps) for one in series]))
        year = float(np.median([job.fitted.fit.structure.steps_a_year for job in jobs]))
        draws = Dependence(past, request.ahead, N_KEPT * DRAWS_A_NODE, year).total(drawn(parts))
    elif isinstance(part := next(parts), str):
        return part
    else:
        draws = np.sort(next(drawn([part])).draws)
    mean, naive = np.sum(means, axis=0), np.sum(naives, axis=0)
    shared = costs[0][:, : len(mean)] if costs else None
    if any((own != shared).any() for own in costs):
        raise InputError("A total takes one value of each cost, and these rows differ in it.")
    times = (
        np.zeros(0) if question.time in request.summed else series[0].schedule.times(jobs[0].steps)
    )
    values = request.summaries(DrawnPredictive(mean, draws, draws), shared, naive)
    return Piece(key, times, values, shared)


def kept_key(question: Question, request: ForecastRequest, key: Key) -> Key:
    """Return a series' labels in the columns that are not summed over."""
    return tuple(
        label for name, label in zip(question.by, key, strict=True) if name not in request.summed
    )


def _aligned(request: ForecastRequest, jobs: list[Job]) -> list[Job]:
    """Give the series of one total the same times, which follow the latest of their ends."""
    if len(jobs) == 1:
        return jobs
    leader = max(jobs, key=lambda job: job.fitted.series.schedule.times(job.steps[:1])[0])
    question, times = (
        leader.fitted.series.question,
        leader.fitted.series.schedule.times(leader.steps),
    )
    aligned, early = [], {}
    for job in jobs:
        schedule = job.fitted.series.schedule
        steps = schedule.positions(times)
        is_on_time = schedule.on_grid and np.array_equal(steps % 1, leader.steps % 1)
        if not is_on_time or not np.isclose(schedule.days, leader.fitted.series.schedule.days):
            raise InputError(
                f"A total needs series on one grid of times, and {question.name(job.key)} is not "
                f"on that of {question.name(leader.key)}. Round the times, or leave it out."
            )
        lag, end = steps[0] - job.steps[0], question.clock.text(job.fitted.series.end)
        if lag > _LONGEST_LAG * np.ptp(job.fitted.series.steps) + schedule.cycle:
            raise InputError(
                f"A total needs series that are still going, and {question.name(job.key)} ended at "
                f"{end}, too long before the others. Leave it out, or add later rows."
            )
        if lag > schedule.cycle:
            early[job.key] = f"the last row is at {end}."
        own = np.append(job.steps[0], schedule.after(job.steps[0], 2 * math.ceil(lag) + len(steps)))
        if not np.array_equal(own[own >= steps[0]][: len(steps)], steps):
            raise InputError(
                f"A total needs series at the same times, and {question.name(job.key)} has other "
                f"days or hours than {question.name(leader.key)}. Add rows of 0 for those it lacks."
            )
        aligned.append(job._replace(steps=steps))
    if early:
        text = "A series that ends early is taken to go on, and counts in the total."
        announce([Notice("data", f"{text} {by_series(question, early)}")])
    return aligned


def job_of(
    fitted: FittedSeries,
    request: ForecastRequest,
    later: Mapping[Key, History],
    origin: float | None = None,
) -> Job:
    steps = fitted.series.later_steps(request.ahead, origin)
    return Job(fitted, steps, _later_of(later, fitted.series))


def jobs_of(
    forecasts: Forecasts,
    request: ForecastRequest,
    later: Mapping[Key, History],
    origins: Mapping[Key, float] | None = None,
) -> dict[Key, list[Job]]:
    """Return the series behind each piece of the answer. By default each goes on from its end."""
    question = forecasts.question
    if set(request.summed) & set(question.by):
        for key, reason in forecasts.failures.items():
            raise InputError(f"A total needs every series. For {question.name(key)}, {reason}")
        if question.time not in request.summed and request.ahead > _MOST_DRAWN:
            raise InputError(f"A total over series reaches at most {_MOST_DRAWN:,} steps ahead.")
    groups: dict[Key, list[Job]] = {}
    for fitted in forecasts.fitted:
        key = fitted.series.history.key
        job = job_of(fitted, request, later, origins[key] if origins else None)
        groups.setdefault(kept_key(question, request, key), []).append(job)
    return {key: _aligned(request, jobs) for key, jobs in groups.items()}


def pieces_of(
    question: Question, request: ForecastRequest, groups: Mapping[Key, list[Job]], *, on_dask: bool
) -> list[Piece]:
    """Forecast each group, and warn of any series that has no answer."""
    n_drawn = request.ahead if request.summed and question.time not in request.summed else 0

    def share(job: Job) -> float:
        return len(job.fitted.series.history.y) / _ROWS_IN_A_BATCH + n_drawn / _DRAWN_IN_A_BATCH

    batches = list(in_batches([job for jobs in groups.values() for job in jobs], share))
    results = spread(partial(_of_batch, request), batches, "Forecasting", on_dask=on_dask)
    parts = (part for batch in results for part in batch)
    pieces, failures = [], {}
    for key, jobs in groups.items():
        piece = _total(request, key, jobs, parts) if request.summed else next(parts)
        if isinstance(piece, Piece):
            pieces.append(piece)
        else:
            failures[jobs[0].key] = str(piece)
    next(parts, None)  # which lets the workers finish
    announce(failure_notices(question, failures, len(pieces)))
    return pieces


def labels_of(
    question: Question, request: ForecastRequest, pieces: Sequence[Piece]
) -> list[pl.Series]:
    """Return the columns of `by` and the time, without those that are summed over."""
    by = [name for name in question.by if name not in request.summed]
    piece_of_row = np.repeat(np.arange(len(pieces)), [piece.values.shape[1] for piece in pieces])
    labels = [one.gather(piece_of_row) for one in question.labels([p.key for p in pieces], by)]
    if question.time in request.summed:
        return labels
    times = np.concatenate([piece.times for piece in pieces])
    return [*labels, question.clock.column(question.time, times)]


def table_of(question: Question, request: ForecastRequest, pieces: Sequence[Piece]) -> pl.DataFrame:
    values = np.hstack([piece.values for piece in pieces])
    numbers = map(pl.Series, request.names, values)
    return pl.DataFrame([*labels_of(question, request, pieces), *numbers])
