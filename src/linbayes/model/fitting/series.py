"""Learning the times of a formula's series, and what to say of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common.columns import Chunk
from linbayes.common.notices import Notice
from linbayes.core.fits.fit import Fit, grouped
from linbayes.core.priors.registry import process_of
from linbayes.core.priors.series import Estimate
from linbayes.core.summaries.timeline import Points, Timeline, gaps_between
from linbayes.errors import InputError, counted, listing, quoted
from linbayes.formula.design import Design
from linbayes.formula.terms.series import Times
from linbayes.model.data.complete_rows import UsableRows


def _terms(design: Design) -> list[Times]:
    return [term for term in design.factors.values() if isinstance(term, Times)]


def _points(design: Design, weights: str | None, chunk: Chunk) -> list[Points]:
    if design.has_trials:
        chunk = design.by_outcome(chunk, weights)
    return [np.unique(term.points(chunk)[0]) for term in _terms(design)]


def _merged(left: list[Points], right: list[Points]) -> list[Points]:
    return list(map(np.union1d, left, right))


def with_timelines(design: Design, rows: UsableRows) -> Design:
    """Add these rows' times to each series. Any that it has stay, and so does its step."""
    if not (terms := _terms(design)):
        return design
    rows.keep()
    points_by_term = rows.parts.fold(partial(_points, design, rows.weights), _merged)
    if points_by_term is None:
        raise rows.none_left()
    timelines = {}
    for term, points in zip(terms, points_by_term, strict=True):
        name, time = term.node.text, term.node.children[0].name
        if (old := design.timelines.get(name)) is not None:
            timelines[name] = Timeline.of(np.union1d(old.points, points), old.step)
        elif np.isfinite(gaps_between(points)).any():
            timelines[name] = Timeline.of(points)
        else:
            which = f"each level of {term.series.node.name}" if term.series else "the data"
            raise InputError(
                f"{name} needs a series of two or more times, and {which} has only one value of "
                f"{time}. Drop that term."
            )
    return replace(design, timelines=timelines)


def lone_times(design: Design) -> Iterator[Notice]:
    for term in _terms(design):
        alone = np.flatnonzero(np.bincount(term.timeline.series) == 1)
        if term.series and len(alone):
            named = listing((quoted(term.levels[at]) for at in alone), most=6)
            text = (
                f"In {term.node.text}, {counted(len(alone), 'level')} of {term.series.node.name} "
                f"{'has' if len(alone) == 1 else 'have'} only one time, which says nothing of "
                f"how a series moves: {named}."
            )
            yield Notice("data", text)


def series_notices(design: Design, fit: Fit) -> Iterator[Notice]:
    """Yield what each series' process has to say of its estimated hyperparameters."""
    if not design.layout.paths:
        return
    table = grouped(fit, design.layout).group_scales(fit.laid_out(design.layout), 0.95)
    for series in design.layout.paths:
        estimates = {
            table["term"][row]: Estimate(
                table["estimate"][row], table["lower"][row], table["upper"][row]
            )
            for row, group in enumerate(table["group"])
            if group == series.name
        }
        yield from process_of(series).notices(series, estimates)
