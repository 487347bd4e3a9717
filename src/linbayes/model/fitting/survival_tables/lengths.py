"""Refusing rows that have no time at risk, with their number and a remedy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from linbayes.common.arrays import Mask
from linbayes.common.columns import Chunk
from linbayes.core.families.response import Response
from linbayes.errors import InputError, counted
from linbayes.formula import evaluate
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.responses import censoring
from linbayes.model.data.complete_rows import UsableRows


def _rows_where(rows: UsableRows, holds: Callable[[Chunk], Mask]) -> str | None:
    """Say in how many rows something holds, and which is the first."""

    def tally(chunk: Chunk) -> tuple[int, str] | None:
        bad = holds(chunk)
        return (int(bad.sum()), chunk.row(bad.argmax())) if bad.any() else None

    if (total := rows.parts.fold(tally, lambda a, b: (a[0] + b[0], a[1]))) is None:
        return None
    count, first = total
    return first if count == 1 else f"{counted(count, 'row')}, of which the first is {first}"


def _ends_at_entry(start: Node, stop: Node, chunk: Chunk) -> Mask:
    same: Mask = evaluate.numbers(start, chunk, {}) == evaluate.numbers(stop, chunk, {})
    return same


def require_lengths(response: Node, rows: UsableRows) -> None:
    """Refuse spans that end when they begin."""
    if len(response.children) < 3:
        return
    start, stop, _ = response.children
    if where := _rows_where(rows, partial(_ends_at_entry, start, stop)):
        raise InputError(
            f"{stop.name} equals {start.name} in {where}, but it must come after {start.name}. "
            f"{censoring.NO_LENGTH}"
        )


def _has_event_at_zero(design: Design, chunk: Chunk) -> Mask:
    bounds = censoring.bounds(design.formula.responses[0], chunk, design.statuses)
    at_zero: Mask = bounds["high"] == 0
    return at_zero


def require_events_after_zero(design: Design, response: Response, rows: UsableRows) -> None:
    """Refuse an event at time 0, in a family whose times are positive."""
    if design.censored != "Surv" or response.low != 0:
        return
    rows.keep()
    if where := _rows_where(rows, partial(_has_event_at_zero, design)):
        raise InputError(
            f"{design.formula.responses[0].children[-2].name} is 0 at an event in {where}, but "
            f"{response.requirement} Give each such event a small time, such as half the unit in "
            "which times were recorded, or use cox or bayes-hazard, which take a time of 0."
        )
