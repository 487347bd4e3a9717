"""What a user must be told of a series: which rows were left out, and what it can't show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from linbayes.core.forecasting.seasons import LEAST_CYCLES, are_counts, calendar_periods
from linbayes.errors import counted, listing
from linbayes.model.forecasting.histories import History, Key, Question
from linbayes.model.forecasting.series import FittedSeries

_MOST_TOLD = 5  # series whose remark is written out. The others are only named.
_MANY_GAPS = 0.1

_OUTLIERS = "Outliers were left out, and the forecast doesn't expect them again."
_STRAY = "A time far from all the others was taken for a typing error, and its row was left out."
_MISTYPED = (
    "A regressor was far from its other values while the response was as usual. That was taken for "
    "a typing error, and its row was left out."
)
_INCOMPLETE = "Incomplete rows were left out."
_SHORT = f"A season needs {LEAST_CYCLES} cycles, so this forecast has none."
_CONSTANT = "A series that never changes is forecast to stay as it is, with no uncertainty."
_UNWRITTEN_ZEROS = "A time with no row counts as unknown. If nothing happened then, add a row of 0."


def by_series(question: Question, texts: Mapping[Key, str]) -> str:
    """Write a remark on each of some series, after its name."""
    names = [question.name(key) for key in texts]
    told = [f"For {name}, {text}" for name, text in zip(names, texts.values(), strict=True)]
    if len(told) > _MOST_TOLD:
        told[_MOST_TOLD:] = [f"So too for {listing(names[_MOST_TOLD:])}. The summary lists them."]
    return " ".join(told)


def outlier_times(fitted: FittedSeries) -> list[str]:
    """List the times of a series' outliers, with a run of them as one entry."""
    rows, clock = fitted.fit.outliers, fitted.series.question.clock
    runs = np.split(fitted.series.fitted_rows.times[rows], np.flatnonzero(np.diff(rows) > 1) + 1)
    return [" to ".join(dict.fromkeys(map(clock.text, run[[0, -1]]))) for run in runs if len(run)]


def remarks_on(fitted: FittedSeries, history: History) -> Iterator[tuple[str, str]]:
    """Yield each topic that concerns a series, with what it has to say of this one."""
    series, fit = fitted.series, fitted.fit
    question, y = series.question, series.fitted_rows.y
    if len(fit.outliers):
        latest = ""
        if fit.outliers[-1] == len(y) - 1:
            latest = (
                " That includes its latest row: if the level has changed, the next will show it."
            )
        yield _OUTLIERS, f"that was at {listing(outlier_times(fitted), most=4)}.{latest}"
    dated = history.times[np.isfinite(history.times) & ~np.isnan(history.y)]
    if len(strays := dated[~np.isin(dated, series.history.times)]):
        yield _STRAY, f"that was {listing(map(question.clock.text, strays), most=4)}."
    if series.mistyped:
        times = {name: series.open_rows.times[rows] for name, rows in series.mistyped.items()}
        told = (f"{name} at {question.clock.text(time)}" for name in times for time in times[name])
        yield _MISTYPED, f"that was {listing(told, most=4)}."
    if n_lost := int(np.sum(~np.isnan(history.y)) - series.is_known.sum() - len(strays)):
        lacking = [question.time, *(node.name for node in question.regressors)]
        yield _INCOMPLETE, f"{listing(lacking, last='or')} is missing in {counted(n_lost, 'row')}."
    periods = calendar_periods(series.schedule)
    span = series.steps[-1] - series.steps[0] + 1
    if periods and span < LEAST_CYCLES * min(periods.values()):
        name, period = next(iter(periods.items()))
        yield _SHORT, f"it spans {counted(span, 'step')}, and a {name} has {period:.4g}."
    if fitted.is_constant:
        yield _CONSTANT, f"it is {y[fit.kept(len(y))][0]:g}."
    n_missing = series.schedule.n_missing(series.steps)
    if are_counts(y) and y.min() == 1 and n_missing > _MANY_GAPS * len(y):
        yield _UNWRITTEN_ZEROS, f"it has no zeros, and no row at {counted(n_missing, 'time')}."
