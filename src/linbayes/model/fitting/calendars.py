"""Looking up the holidays of a formula, for the years of its rows."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.formula.holiday_calendar import holiday_calendar
from linbayes.formula.terms.holiday import Holiday
from linbayes.model.data.complete_rows import UsableRows

_SHORTEST_MONTH = 28
_MOST_GAPS = 0.8  # the share that shows a step, though weeks may start afresh each January


def with_calendars(design: Design, rows: UsableRows) -> Design:
    """Return the design with the dates of its holidays, which then stay as they are."""
    calendars = {}
    for term in (term for term in design.factors.values() if isinstance(term, Holiday)):
        days = rows.parts.fold(partial(_distinct_days, term), np.union1d)
        assert days is not None  # the survey has found rows
        if "span" not in term.node.options:
            _require_days(term, np.diff(days))
        calendars[term.node.text] = holiday_calendar(term.node.options["country"], days)
    return replace(design, calendars=calendars) if calendars else design


def _distinct_days(term: Holiday, chunk: Chunk) -> Vector:
    return np.unique(term.days(chunk))


def _require_days(term: Holiday, gaps: Vector) -> None:
    """Refuse rows that seem to be weeks or months, whose holidays their one date would miss."""
    if len(gaps) < 2:
        return
    name, date = term.node.name, term.date.text
    if np.mean(gaps >= _SHORTEST_MONTH) > _MOST_GAPS:
        raise InputError(
            f"{name} marks single days, and these dates are a month or more apart. For rows that "
            f"are months, month({date}) holds their holidays. If each row is one day, add span=1."
        )
    if np.mean(gaps % 7 == 0) > _MOST_GAPS:
        raise InputError(
            f"{name} marks single days, and these dates are whole weeks apart. Add span=7 if a "
            "row is the week that starts on its date, span=-7 if the week ends on it, or span=1 "
            "if the row is that day alone."
        )
