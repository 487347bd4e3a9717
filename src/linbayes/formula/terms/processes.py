"""This module turns the arguments of a series term, as they are written, into its process.

A process counts time in steps, which are known only once the rows have been seen.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

import numpy as np

from linbayes.core.priors.registry import PROCESSES
from linbayes.core.priors.series import Process
from linbayes.core.summaries.months import MEAN_MONTH
from linbayes.core.summaries.timeline import in_whole_steps
from linbayes.errors import InputError, quoted
from linbayes.formula.expressions import Node

_DAYS = {
    "minute": 1 / 1440,
    "hour": 1 / 24,
    "day": 1.0,
    "week": 7.0,
    "month": MEAN_MONTH,
    "quarter": 3 * MEAN_MONTH,
    "year": 12 * MEAN_MONTH,
}
_UNITS = ", ".join(map(quoted, _DAYS))
_DURATION = re.compile(rf"\s*(\d+(?:\.\d+)?)?\s*({'|'.join(_DAYS)})s?\s*", re.IGNORECASE)
_WRITTEN_AS = {"harmonics": "k"}
_FROM_DATES = "steps_a_year"
_MOST_HARMONICS = 50  # as the work grows with the square of the states


def argument_names(function: str) -> list[str]:
    """Return the names of the arguments that may follow a process's times."""
    declared = (field.name for field in fields(PROCESSES[function]) if field.name != _FROM_DATES)
    return [_WRITTEN_AS.get(name, name) for name in declared]


def check_arguments(function: str, options: Mapping[str, Any]) -> None:
    """Refuse the arguments that would be wrong for any rows."""
    for field in fields(PROCESSES[function]):
        name = _WRITTEN_AS.get(field.name, field.name)
        value = options.get(name, field.default)
        if name == "period":
            if value is MISSING or isinstance(value, list) or not _length(value) > 0:
                raise InputError(
                    f"{function}() needs a period: a positive number, as in {function}(t, 12), or "
                    f'for dates {_UNITS}, or a multiple such as "2 weeks".'
                )
        elif not isinstance(value, int | float):
            raise InputError(f"{function}() needs a number as its {name}.")
    if options.get("k", 1) not in range(1, _MOST_HARMONICS + 1):
        raise InputError(f"k counts harmonics, and is a whole number from 1 to {_MOST_HARMONICS}.")


def _length(period: str | float) -> float:
    """Return a period as a number, which counts days if it is in words, or 0 for other text."""
    if not isinstance(period, str):
        return period
    match = _DURATION.fullmatch(period)
    return float(match[1] or 1) * _DAYS[match[2].lower()] if match else 0.0


def process_for(node: Node, step: float, *, is_date: bool) -> Process:
    """Return the process of a series term, given its step in the time's units or in days."""
    kind, options = PROCESSES[node.value], {}
    for name in (field.name for field in fields(kind)):
        written = node.options.get(_WRITTEN_AS.get(name, name))
        if name == _FROM_DATES and is_date:
            options[name] = _DAYS["year"] / step
        elif written is not None:
            options[name] = _in_steps(node, step, is_date) if name == "period" else written
    try:
        return kind(**options)
    except InputError as error:
        unit = " days" if is_date else ""
        raise InputError(f"In {node.text}, where a step is {step:.4g}{unit}, {error}") from None


def _in_steps(node: Node, step: float, is_date: bool) -> float:
    """Return its period in steps, and refuse one whose unit is in doubt."""
    period, time = node.options["period"], node.children[0].name
    if isinstance(period, str) and not is_date:
        raise InputError(
            f"In {node.text}, a period of {quoted(period)} needs a column of dates, and {time} is "
            "not one. Give the period as a number in its units. If it does hold dates, give "
            "--date-format (date_format in Python)."
        )
    if is_date and not isinstance(period, str) and step != 1:
        raise InputError(
            f"In {node.text}, {period:g} could count days or steps, as {time} holds dates that are "
            f'{step:.4g} days apart. Give the period in words, such as "year" or "2 weeks".'
        )
    return float(in_whole_steps(np.array(_length(period) / step)))
