"""Faults of the response: dates in place of durations, and cells that only one outcome fills."""

from __future__ import annotations

import re

import numpy as np

from linbayes.common.arrays import Mask, Vector
from linbayes.errors import counted
from linbayes.formula.expressions import Node, column_node
from linbayes.formula.nulls import has_value, needed_parts
from linbayes.formula.responses.follow_up import count_dates, date_within
from linbayes.formula.rewriting import replaced
from linbayes.model.fitting.survival_tables.reading import Fault, SurvivalTable
from linbayes.model.subjects.adjoining import find_adjoining

# Names only choose among columns whose values suit, for a remedy that the user will read.
_ENDS = re.compile(r"(?i)last|seen|contact|follow|censor|exit|lost|stop|death|died|(^|\W|_)end")
_BEGINS = re.compile(r"(?i)enrol|entry|enter|start|begin|random|diagnos|baseline|admi[st]|index")


def _is_date(table: SurvivalTable, node: Node) -> bool:
    return bool(count_dates(node, table.is_calendar))


def _written_date(days: float) -> str:
    return f'"{np.datetime64(int(days), "D")}"'


def status_is_a_date(table: SurvivalTable) -> Fault | None:
    """Find a date of the event that stands in the place of the status."""
    status = table.status
    if not _is_date(table, status):
        return None
    earlier = (n for node in table.times for n in node.columns() if n not in status.columns())
    origins = [name for name in earlier if _is_before(table, column_node(name), status)]
    since = column_node(origins[-1]).text if origins else status.text
    return Fault(
        f"{status.name} is a date, and a status says only whether the event came.",
        table.formula(*(t.text for t in table.times), f"coalesce({status.text} >= {since}, 0)"),
    )


def _is_before(table: SurvivalTable, first: Node, second: Node) -> bool:
    earlier, later = table.values(first), table.values(second)
    return bool(_is_date(table, first) and (earlier <= later)[~np.isnan(later)].all())


def status_is_empty(table: SurvivalTable) -> Fault | None:
    """Find a status that is empty for those without an event, as a cause of death often is."""
    if not table.has_holes:
        return None
    events, censored = table.outcomes
    watched = has_value(table.stop, table.sample)
    watched |= bool(set(table.stop.columns()) & set(table.status.columns()))
    if (n_empty := int((~events & ~censored & watched).sum())) <= censored.sum():
        return None
    reason = (
        f"{table.status.name} is empty in {_share(table, n_empty)}, which is more than are "
        "censored, and those rows would be dropped. Remove them if their fate is unknown."
    )
    if table.bound.statuses is not None:
        return Fault(f'{reason} If they had no event, add "" to censored (--censored "").')
    times = (node.text for node in table.times)
    return Fault(reason, table.formula(*times, f"coalesce({table.status.text}, 0)"))


def _share(table: SurvivalTable, count: int) -> str:
    return f"{count:,} of {counted(len(table.sample), 'row')}"


def end_is_empty(table: SurvivalTable) -> Fault | None:
    """Find an end time that one outcome lacks, as the living lack a date of death."""
    if not table.has_holes:
        return None
    events, censored = table.outcomes
    if not (events.any() and censored.any()):
        return None
    for part in needed_parts(table.stop):
        empty = ~has_value(part, table.sample)
        if abs(gap := empty[censored].mean() - empty[events].mean()) <= 0.5:
            continue
        outcome = "that are censored" if gap > 0 else "with an event"
        lacking = censored if gap > 0 else events
        reason = (
            f"{part.name} is empty in {empty[lacking].mean():.0%} of the rows {outcome}, and "
            "dropping those would make survival look "
            f"{'shorter' if gap > 0 else 'longer'} than it is."
        )
        if (other := _other_end(table, part, empty & lacking)) is not None:
            reason += f" Their follow-up seems to end at {other}."
        elif gap > 0 and _is_date(table, part) and not empty.all():
            other = _written_date(np.ceil(_latest_date(table)))
            reason += f" If all were followed until one day, put that in place of {other}."
        else:
            return Fault(
                f"{reason} Give the time at which their follow-up ended, as in "
                f"coalesce({part.text}, last_seen)."
            )
        stop = replaced(table.stop, part, f"coalesce({part.text}, {other})")
        starts = (node.text for node in table.times[:-1])
        return Fault(reason, table.formula(*starts, stop, table.status.text))
    return None


def _latest_date(table: SurvivalTable) -> float:
    dates = (name for name in table.response.columns() if table.is_calendar(name))
    return float(np.nanmax([np.asarray(table.sample.columns[name]) for name in dates]))


def _other_end(table: SurvivalTable, part: Node, lacking: Mask) -> str | None:
    """Return the column that has the end of follow-up for the rows that lack it in `part`."""
    ends = table.values(part)
    dated, filled = _is_date(table, part), ~np.isnan(ends)
    scores = {}
    for name, values in table.spare(table.bound.kinds[part.columns()[0]]).items():
        if np.isnan(values[lacking]).mean() > 0.5 or table.is_calendar(name) != dated:
            continue
        agreeing = (values == ends) | np.isnan(values) | (dated & (values > ends))
        signs = 2 * agreeing[filled].sum() > filled.sum(), bool(_ENDS.search(name))
        if any(signs) and len(np.unique(values[~np.isnan(values)])) > (0 if dated else 2):
            scores[name] = (*signs, np.nanmean(values[lacking]))
    return column_node(max(scores, key=scores.__getitem__)).text if scores else None


def times_are_dates(table: SurvivalTable) -> Fault | None:
    """Find dates in the place of durations, and look for the date to count them from."""
    dated = [node for node in table.times if _is_date(table, node)]
    if not dated:
        return None
    reason = f"{dated[-1].name} is a date, and as a time it would count the days since 1970."
    dates = [date_within(node, table.is_calendar) for node in dated]
    earliest = table.values(dates[0])
    if np.isnan(earliest).all():
        return Fault(f"{reason} Subtract the date on which follow-up began.")
    origin = _origin(table, earliest, at_entry=len(dated) > 1)
    if origin is None and len(dated) > 1 and not _are_spans(table):
        stop = _counted_from(table.stop, dates[1], dates[0].text)
        reason += f" Count from {dates[0].name} or, for ages, subtract the date of birth."
        return Fault(reason, table.formula(stop, table.status.text))
    if origin is None:
        origin = _written_date(np.floor(np.nanmin(earliest)) - 1)
        reason += (
            f" Count from the date on which each subject's follow-up began. A fixed one, such as "
            f"{origin}, makes the calendar the scale of time."
        )
    else:
        reason += f" Count from the date on which follow-up began, which seems to be {origin}."
    since = {n: _counted_from(n, date, origin) for n, date in zip(dated, dates, strict=True)}
    times = (since.get(node, node.text) for node in table.times)
    return Fault(reason, table.formula(*times, table.status.text))


def _counted_from(node: Node, date: Node, origin: str) -> str:
    duration = f"{date.text} - {origin}"
    return duration if node == date else replaced(node, date, f"({duration})")


def _are_spans(table: SurvivalTable) -> bool:
    bound = table.bound
    if bound.row_design.subject is not None:
        return bool(bound.row_design.subject)
    return find_adjoining(bound.design, bound.table) is not None


def _origin(table: SurvivalTable, dates: Vector, *, at_entry: bool) -> str | None:
    """Return the column of dates that these follow. Spans must begin at it, if `at_entry`."""
    known = ~np.isnan(dates)
    scores = {}
    for name, values in table.spare("date").items():
        gaps = (dates - values)[known]
        suits = table.is_calendar(name) and (gaps >= 0).mean() > 0.95 and not _ENDS.search(name)
        if suits and ((gaps == 0).any() if at_entry else (gaps > 0).mean() > 0.5):
            scores[name] = bool(_BEGINS.search(name)), -np.nanmean(gaps)
    return column_node(max(scores, key=scores.__getitem__)).text if scores else None
