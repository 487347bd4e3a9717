"""What the plots are given: data with the options for reading it, or an earlier answer."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeAlias

import polars as pl
from matplotlib.axes import Axes

from linbayes.common import checks
from linbayes.errors import InputError, listing
from linbayes.io.declared_options import ReadingOptions
from linbayes.io.interop import Data, Frame, to_polars
from linbayes.io.options import READING_OPTIONS, Reading
from linbayes.model.fitted import Fitted, state_of

Estimator: TypeAlias = object
"""A fitted estimator or transformer in scikit-learn's manner, which the plots don't import."""

_Arguments = ParamSpec("_Arguments")


def takes_reading_options(plot: Callable[_Arguments, Axes]) -> Callable[_Arguments, Axes]:
    """Name the reading options in a plot's help, and refuse any option that it doesn't have."""
    parameters = inspect.signature(plot).parameters.values()
    known = [
        parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD
    ]
    known += READING_OPTIONS

    @wraps(plot)
    def checked(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Axes:
        checks.known_options(f"plot.{plot.__name__}", options, known)
        return plot(*arguments, **options)

    text, heading, examples = inspect.cleandoc(plot.__doc__ or "").partition("\n\nExamples\n")
    note = f"These say how a file is read, as in `fit`:\n{', '.join(READING_OPTIONS)}."
    checked.__doc__ = f"{text}\n\n{note}{heading}{examples}"
    return checked


def opened(model: object, data: Data, options: ReadingOptions) -> Data:
    """Return the data as a table that is read with these options, or as it is if there are none."""
    if not (given := [name for name, value in options.items() if value is not None]):
        return data
    if data is None or not isinstance(model, Fitted):
        case = "Without data" if data is None else "With an estimator"
        raise InputError(f"{case}, {listing(given)} can have no effect. Leave it out.")
    return state_of(model).table(data, Reading.split(options)[0])


def answer_of(table: Frame, call: str, *needed: str) -> pl.DataFrame:
    """Return the table that a call such as `best` gave, which must have rows and these columns."""
    frame = to_polars(table)
    if frame.is_empty() or not set(needed) <= set(frame.columns):
        raise InputError(f"This plot takes the table that {call} gives, with {listing(needed)}.")
    return frame
