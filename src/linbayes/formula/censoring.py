"""`Surv` and `between`: a response that is known only to lie within bounds."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from linbayes.core.common.columns import Chunk, Kind
from linbayes.core.families.response import Response
from linbayes.core.linalg.arrays import Mask, Vector
from linbayes.core.summaries.bounds import Bounds, bounds_of
from linbayes.errors import InputError, quoted
from linbayes.formula import evaluate
from linbayes.formula.expressions import Node


def bound_kinds(response: Node, needed: set[str]) -> dict[str, Kind]:
    """The columns of `between` that may be empty: those on one side, and used nowhere else."""
    if response.op != "between":
        return {}
    low, high = (set(side.columns()) for side in response.children)
    lower: dict[str, Kind] = dict.fromkeys(low - high - needed, "lower_bound")
    return lower | dict.fromkeys(high - low - needed, "upper_bound")


def require_status(response: Node, kinds: Mapping[str, Kind]) -> None:
    """Before any rows are read, as the column would otherwise be read as numbers."""
    status = response.children[-1].bare if response.op == "Surv" else None
    if status is not None and status.op == "column" and kinds[status.value] == "text":
        raise InputError(
            f"{status.name} holds words, and which of them is the event is never guessed. Write "
            f"{status.text} == {quoted('its word')} in Surv()."
        )


def bounds(response: Node, chunk: Chunk) -> Bounds:
    """Of complete rows."""
    if response.op == "between":
        return _between(response, chunk)
    *times, status = response.children
    *start, stop = (evaluate.numbers(node, chunk, {}) for node in times)
    seen = evaluate.numbers(status, chunk, {})
    if (bad := (seen != 0) & (seen != 1)).any():
        at, written = int(bad.argmax()), status.text if status.op == "column" else "status"
        raise InputError(
            f"{status.name} is {seen[at]:g} in {evaluate.row_of(status, chunk, at)}, but an event "
            f"is 0 or 1, or true or false. Say which value is the event, as in {written} == 2."
        )
    if start:
        _refuse(start[0] >= stop, times[1], stop, chunk, f"it must come after {times[0].name}")
    return bounds_of(stop, np.where(seen > 0, stop, np.inf), *start)


def _between(response: Node, chunk: Chunk) -> Bounds:
    lower, upper = response.children
    low, high = _side(lower, chunk, -np.inf), _side(upper, chunk, np.inf)
    _refuse(low > high, lower, low, chunk, f"it can't be above {upper.name}")
    _refuse(low == np.inf, lower, low, chunk, "a lower bound can't be infinitely high")
    _refuse(high == -np.inf, upper, high, chunk, "an upper bound can't be infinitely low")
    _refuse(np.isinf(low) & np.isinf(high), lower, low, chunk, f"{upper.name} is open too")
    return bounds_of(low, high)


def _side(node: Node, chunk: Chunk, open_: float) -> Vector:
    if node.bare.op == "column":
        return np.asarray(chunk.columns[node.bare.value])
    known, found = np.ones(len(chunk), dtype=bool), np.full(len(chunk), open_)
    for name in node.columns():
        known &= np.isfinite(np.asarray(chunk.columns[name]))
    if node.bare.op == "log" and open_ < 0:
        known[known] = evaluate.numbers(node.bare.children[0], chunk.filter(known), {}) != 0
    found[known] = evaluate.numbers(node, chunk.filter(known), {})
    return found


def require_valid(node: Node, response: Response, chunk: Chunk) -> None:
    """For a family of positive values, in which a lower bound of 0 is an open one."""
    found, first, last = bounds(node, chunk), node.children[0], node.children[1]
    if node.op == "Surv":
        last = node.children[-2]
        earliest = found["entry" if len(node.children) > 2 else "low"]
    else:
        earliest = found["low"]
    negative = np.isfinite(earliest) & (earliest < 0)
    _refuse(negative, first, earliest, chunk, f"a {response.noun} can't be negative")
    _refuse(found["high"] <= response.low, last, found["high"], chunk, response.requirement)


def _refuse(bad: Mask, node: Node, values: Vector, chunk: Chunk, rule: str) -> None:
    if bad.any():
        at = int(bad.argmax())
        where = evaluate.row_of(node, chunk, at)
        raise InputError(f"{node.name} is {values[at]:.15g} in {where}, but {rule.rstrip('.')}.")
