"""Numbers, intervals and the response, as the report's sentences say them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from linbayes.errors import quoted
from linbayes.model.state import State

_UNIT_IN_NAME = re.compile(r"(?i)(?<![a-z])(second|minute|hour|day|week|month|year)s?(?![a-z])")


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def chance_of(state: State, label: str) -> str:
    if state.design.has_trials:
        return f"the chance of {quoted(label) if not state.design.proportion else 'a success'}"
    return f"the chance that {state.layout.response} is {quoted(label)}"


def time_with_unit(state: State, time: float) -> str:
    """Write a time in days if it is a gap between dates, or else in the unit of its column."""
    response = state.design.formula.responses[0]
    end = response.children[-2] if response.op == "Surv" else response.children[-1]
    columns = end.columns()
    if end.bare.op == "-" and all(state.design.kinds[name] == "date" for name in columns):
        return f"{time:g} days"
    if end.bare.op == "column" and (unit := _UNIT_IN_NAME.search(end.name)):
        return f"{time:g} {unit[1].lower()}{'' if time == 1 else 's'}"
    return f"{time:g} (in the units of {end.name})"


def has_interval(row: Mapping[str, Any]) -> bool:
    return row["lower"] is not None and not math.isnan(row["lower"])


def signed_interval(row: Mapping[str, Any], factor: float, level: float) -> str:
    """Write the interval of a difference, so that no end can be read with the wrong sign."""
    if not has_interval(row):
        return ""
    lower, upper = factor * row["lower"], factor * row["upper"]
    if lower >= 0:
        ends = f"{number(lower)} to {number(upper)}"
    elif upper <= 0:
        ends = f"{number(-upper)} to {number(-lower)} lower"
    else:
        ends = f"{number(-lower)} lower to {number(upper)} higher"
    return f" ({100 * level:g}% interval: {ends})"
