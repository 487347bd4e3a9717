"""What the plots and the page know of a `Forecaster`, which is defined above them."""

from __future__ import annotations

from linbayes.common.labels import find_label
from linbayes.errors import InputError, listing, quoted
from linbayes.model.forecasting.series import FittedSeries
from linbayes.model.forecasting.state import Forecasts


class FittedForecasts:
    """The base of `Forecaster`. It keeps the state out of the public interface."""

    _forecasts: Forecasts


class UnknownSeriesError(InputError, KeyError):
    """No fitted series has this name. It is also what Python raises for that."""

    __str__ = InputError.__str__


def forecasts_of(forecaster: object) -> Forecasts:
    if not isinstance(forecaster, FittedForecasts):
        raise InputError("This needs a linbayes.Forecaster.")
    return forecaster._forecasts


def series_named(forecasts: Forecasts, name: object) -> FittedSeries:
    """Find a series by its value of `by`, or a tuple of those. A lone one needs no name."""
    question = forecasts.question
    by_key = {fitted.series.history.key: fitted for fitted in forecasts.fitted}
    if len(by_key) == 1 and (name is None or (not question.by and name == question.response)):
        return forecasts.fitted[0]
    values = name if isinstance(name, tuple) else (name,)
    if name is not None and len(values) == len(question.by):
        key = []
        for value, labels in zip(
            values, zip(*by_key, *forecasts.failures, strict=True), strict=True
        ):
            distinct = list(dict.fromkeys(labels))
            place = find_label(value, distinct)
            key.append("" if place is None else distinct[place])
        if reason := forecasts.failures.get(tuple(key)):
            raise UnknownSeriesError(
                f"There is no forecast for {question.name(tuple(key))}: {reason}"
            )
        if tuple(key) in by_key:
            return by_key[tuple(key)]
    known = listing((", ".join(key) or question.response for key in by_key), last="or")
    problem = "Name one series" if name is None else f"There is no series {quoted(name)}"
    raise UnknownSeriesError(f"{problem}. Choose from {known}.")
