"""What was chosen for each series, as a table and in words."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress

import polars as pl

from linbayes.common.labels import label_of
from linbayes.core.forecasting import scales
from linbayes.core.forecasting.schedule import Schedule
from linbayes.core.forecasting.seasons import are_counts, calendar_periods
from linbayes.core.priors.season import Season
from linbayes.display.summary import Summary, Table
from linbayes.errors import counted, listing
from linbayes.model.forecasting.series import FittedSeries
from linbayes.model.forecasting.state import Forecasts

_UNITS = {"week": 7.0, "day": 1.0, "hour": 1 / 24, "minute": 1 / 1440, "second": 1 / 86400}
_MONTHS = {1: "month", 3: "quarter", 12: "year"}
_LEAST_SHARE = 0.1  # of a scale that is worth naming


def step_name(schedule: Schedule) -> str:
    """Name a step, as in "month", "15 minutes" or "day, 5 of every 7"."""
    if not schedule.dated:
        name = f"{schedule.step:.6g}"
    elif schedule.month_day is not None:
        name = _MONTHS.get(int(schedule.step), counted(schedule.step, "month"))
    else:
        counts = {unit: schedule.step / days for unit, days in _UNITS.items()}
        counts = counts if schedule.on_grid else {unit: round(n, 1) for unit, n in counts.items()}
        whole = (
            unit for unit, count in counts.items() if count and math.isclose(count, round(count))
        )
        unit = next(whole, "day" if schedule.step > 1 else "second")
        name = counted(counts[unit], unit).removeprefix("1 ")
    if schedule.skipped:
        name += f", {schedule.cycle - len(schedule.skipped)} of every {schedule.cycle}"
    return name if schedule.on_grid else f"about {name}"


def seasons_of(fitted: FittedSeries) -> dict[str, Season]:
    """Return by name the seasons whose probability the rows have raised, in either of two parts."""
    fit = fitted.fit
    names = {period: name for name, period in calendar_periods(fitted.series.schedule).items()}
    is_shown = fit.shown_seasons & (not fitted.is_constant)
    if fit.sizes is not None and fit.sizes.structure.seasons:
        is_shown |= fit.sizes.shown_seasons
    return {
        names.get(season.period, counted(season.period, "step")): season
        for season in compress(fit.structure.seasons, is_shown)
    }


def scale_name(fitted: FittedSeries) -> str:
    """Name the scale that has the most weight."""
    if fitted.is_constant:
        return "constant"
    if fitted.fit.structure.intermittent:
        return "intermittent"
    return "counts" if fitted.fit.structure.counts else scales.NAMES[fitted.fit.main_scale]


def _scale_shares(fitted: FittedSeries) -> str:
    if (name := scale_name(fitted)) not in scales.NAMES:
        return name
    shares = Counter(scales.NAMES[scale] for scale in fitted.fit.scales)
    weights = ((name, count / shares.total()) for name, count in shares.most_common())
    return ", ".join(f"{name} {share:.0%}" for name, share in weights if share >= _LEAST_SHARE)


def choices(forecasts: Forecasts) -> pl.DataFrame:
    """Return a row for each series, those without a forecast last."""
    question, fitted = forecasts.question, forecasts.fitted
    rows: list[dict[str, object]] = [
        {
            "rows": len(one.series.steps),
            "missing": one.series.schedule.n_missing(one.series.steps),
            "outliers": len(one.fit.outliers)
            + len(one.series.open_rows.y)
            - len(one.series.fitted_rows.y),
            "step": step_name(one.series.schedule),
            "seasons": ", ".join(seasons_of(one)) or "none",
            "scale": _scale_shares(one),
        }
        for one in fitted
    ]
    rows += [{"failure": reason} for reason in forecasts.failures.values()]
    schema = dict.fromkeys(("rows", "missing", "outliers"), pl.Int64) | dict.fromkeys(
        ("step", "seasons", "scale", "failure"), pl.String
    )
    keys = [*(one.series.history.key for one in fitted), *forecasts.failures]
    labels = question.labels(keys, question.by)
    table = pl.DataFrame(rows, schema)
    return pl.DataFrame([*labels, *table.rename(lambda n: f"{n}_" if n in question.by else n)])


def _tally(values: Iterable[str]) -> str:
    """List values, each with the number of series that have it if they differ."""
    counts = Counter(values)
    if len(counts) == 1:
        return next(iter(counts))
    return "; ".join(f"{value} ({count:,})" for value, count in counts.most_common(5))


def in_brief(forecasts: Forecasts) -> str:
    """Say in one line what was chosen."""
    fitted = forecasts.fitted
    steps = _tally(step_name(one.series.schedule) for one in fitted)
    seasons = _tally(listing(seasons_of(one)) or "none" for one in fitted)
    kinds = _tally(map(scale_name, fitted))
    return f"{len(fitted):,} series. Step: {steps}. Seasons: {seasons}. Scale: {kinds}."


def _sentences(forecasts: Forecasts) -> Iterator[str]:
    question, fitted = forecasts.question, forecasts.fitted
    yield in_brief(forecasts)
    parts = ["a trend", "its seasons"]
    if any(one.fit.structure.has_swings for one in fitted):
        parts.append("swings that pass")
    parts += [node.name for node in question.regressors]
    if question.holidays:
        parts.append(f"the holidays of {question.holidays}")
    yield f"Each series is fitted by itself, with {listing(parts)}."
    kinds = set(map(scale_name, fitted))
    if kinds.intersection(scales.NAMES):
        yield "A forecast averages over the scales of the response, by the weights that are shown."
    if "counts" in kinds:
        yield "Small counts are negative binomial."
    if "intermittent" in kinds:
        yield "An intermittent series has one model of whether it is 0, and one of its size if not."
    responses = [one.series.known.y for one in fitted]
    if any(map(are_counts, responses)):
        yield "A series of counts is forecast in whole numbers, and never below 0."
    if any(y.min() >= 0 and not are_counts(y) for y in responses):
        yield "A series that was never negative is not forecast to be."
    if closed := [question.name(one.series.history.key) for one in fitted if one.series.closed[1]]:
        yield (
            f"For {listing(closed, most=5)}, some times of the day, week or year are always 0. "
            "Those are taken as closed, and forecast as 0."
        )
    yield from _findings(forecasts)


def _findings(forecasts: Forecasts) -> Iterator[str]:
    """Tell of the regressors that close a series, the dates that recur, and the shifts."""
    question = forecasts.question
    named = {question.name(one.series.history.key): one for one in forecasts.fitted}
    shut = [
        f"{name} where {node.name} is {label_of(value)}"
        for name, one in named.items()
        for node, value in one.series.closures
    ]
    if shut:
        yield f"These were always 0, and are forecast as 0: {listing(shut, most=5)}."
    if spiky := [name for name, one in named.items() if one.series.recurring.keys]:
        yield (
            f"For {listing(spiky, most=5)}, some dates stand out every year or month. Each has an "
            "effect of its own."
        )
    shifts = [
        f"{name} at {question.clock.text(time)}"
        for name, one in named.items()
        for time in one.shift_times
    ]
    if shifts:
        yield f"The level shifted, which is not taken for growth: {listing(shifts, most=5)}."


def summary_of(forecasts: Forecasts) -> Summary:
    question, table = forecasts.question, choices(forecasts)
    n, failure = len(forecasts.fitted), table.columns[-1]
    tables = [Table("What was chosen", table.head(n).drop(failure).to_dict(as_series=False))]
    if forecasts.failures:
        failed = table.slice(n).select(pl.nth([*range(len(question.by)), -1]))
        tables.append(Table("No forecast", failed.to_dict(as_series=False)))
    title = f"Forecasts of {question.response} along {question.time}"
    title += f", by {listing(question.by)}" if question.by else ""
    warnings = [notice.text for notice in forecasts.notices]
    return Summary(title, list(_sentences(forecasts)), tables, warnings)
