"""One fitted series as the formula, rows and family of an ordinary model."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from linbayes.common.columns import Categories, Column, Kind
from linbayes.common.notices import Notice
from linbayes.core.forecasting.scales import LOG, PLAIN, ROOT
from linbayes.core.forecasting.seasons import CALENDAR, are_counts
from linbayes.core.priors.season import Season
from linbayes.formula.expressions import column_node
from linbayes.io.columns.dates import days
from linbayes.model.forecasting.clock import Clock
from linbayes.model.forecasting.series import FittedSeries
from linbayes.model.forecasting.summary import seasons_of
from linbayes.model.state import State

_FUNCTIONS = {PLAIN: "{}", ROOT: "sqrt({})", LOG: "log({})"}
_NARROW = 1.5  # a ratio of high values to low ones, within which the scales hardly differ


class Recipe(NamedTuple):
    """The arguments of `fit`, and what its summary must say of the result."""

    formula: str
    rows: pl.DataFrame
    model: str
    notice: Notice
    unfitted: float  # the time from the last of these rows to the series' end

    def confined(self, state: State) -> State:
        """Return the fitted model with its notice, and refusing any time after the series' end.

        Its forecasts would be a second answer, with intervals that lack the forecaster's hedges.
        """
        timelines = {
            name: replace(line, end=float(line.times[-1] + self.unfitted + line.step / 4))
            for name, line in state.design.timelines.items()
        }
        design = replace(state.design, timelines=timelines)
        return replace(state, design=design, notices=(*state.notices, self.notice))


def _scale(fitted: FittedSeries, y: pl.Series) -> int:
    """Return the main scale, unless the plain one is about as good: its answers need no undoing."""
    low, high = np.quantile(y, [0.05, 0.95])
    return PLAIN if high < _NARROW * low else fitted.fit.main_scale


def _terms(fitted: FittedSeries) -> list[str]:
    series, question = fitted.series, fitted.series.question
    time = column_node(question.time).text
    terms = [f"trend({time})", *[f"ar1({time})"] * fitted.fit.structure.has_swings]
    for name, season in seasons_of(fitted).items():
        period = f'"{name}"' if name in CALENDAR else repr(season.period * series.schedule.step)
        is_usual = len(season.orders) == len(Season(season.period).orders)
        terms.append(f"season({time}, {period}{'' if is_usual else f', k={season.harmonics}'})")
    terms += [regressor.node.text for regressor in series.regressors if regressor.spread]
    if (holidays := series.holiday_columns) is not None:
        weekly = f", before=0, after=0, span={holidays.span}" if holidays.span != 1 else ""
        terms.append(f'holiday({time}, "{holidays.calendar.place}"{weekly})')
    return terms + [f"I({time} >= {start})" for start in _shift_literals(fitted)]


def _shift_literals(fitted: FittedSeries) -> list[str]:
    """Write the shifts' times as a formula reads them: by the local clock only beside a season."""
    clock, times = fitted.series.question.clock, fitted.shift_times
    if not clock.dated:
        return [repr(time) for time in times.tolist()]
    if not seasons_of(fitted) and fitted.series.calendar is None:
        clock, times = Clock(dated=True), days(clock.column("", times)).to_numpy()
    elif clock.zone is None and not clock.is_local:  # whose rows are given in UTC
        clock = Clock(dated=True)
    return [f'"{clock.text(time)}"' for time in times.tolist()]


def _column(name: str, values: Column, kind: Kind) -> pl.Series:
    if isinstance(values, Categories):
        return pl.Series(name, [*values.labels, None], pl.String).gather(
            values.codes % (len(values.labels) + 1)
        )
    column = pl.Series(name, values, nan_to_null=True)
    if kind == "date":
        return (column * 86_400e3).round().cast(pl.Int64).cast(pl.Datetime("ms"))
    return column.cast(pl.Boolean) if kind == "boolean" else column


def recipe_of(fitted: FittedSeries) -> Recipe:
    """Return the model that is nearest to a series' own, on the rows that that was fitted to."""
    series, question = fitted.series, fitted.series.question
    kept = series.fitted_rows[fitted.fit.kept(len(series.fitted_rows.y))]
    kept = kept[series.recurring.at(question.clock.for_calendar(kept.times)).sum(axis=1) == 0]
    y = pl.Series(question.response, kept.y)
    others = (
        _column(name, values, question.kinds[name])
        for name, values in kept.others.columns.items()
        if name != question.time
    )
    rows = pl.DataFrame([question.clock.column(question.time, kept.times), y, *others])
    response, model = column_node(question.response).text, "bayes-linear"
    if fitted.fit.structure.intermittent and set(kept.y.tolist()) == {0, 1}:
        model = "bayes-logistic"
    elif fitted.fit.structure.counts:
        model = "bayes-negbin" if are_counts(kept.y) else "bayes-tweedie"
    else:
        response = _FUNCTIONS[_scale(fitted, y)].format(response)
    text = (
        f"This model describes the past of {question.name(series.history.key)}, with the terms of "
        "its forecast on one scale and with one size of noise. Later times are for the "
        "forecaster's predict, which averages over scales and weighs recent noise more."
    )
    if n_left_out := len(series.known.y) - len(kept.y):
        text += " Its outliers, closed times and recurring spikes are left out: "
        text += f"{n_left_out:,} of the rows."
    formula = f"{response} ~ {' + '.join(_terms(fitted))}"
    return Recipe(formula, rows, model, Notice("data", text), series.end - kept.times[-1])
