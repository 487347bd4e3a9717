"""A hazard ratio that varies with time, with its band."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Vector
from linbayes.common.columns import resolve_name
from linbayes.formula.terms.varying import curves_of
from linbayes.model.responses.over_time import log_ratios, varying_columns
from linbayes.model.state import State
from linbayes.model.views.sample import MOST_CURVES
from linbayes.model.views.survival import time_name

_STEPS = 100  # even in time, and as many again at quantiles of the events
_SHARES_OF_BULK = np.array([0.05, 0.95])


@dataclass(frozen=True)
class RatioCurve:
    """One coefficient's hazard ratio at each time."""

    name: str
    estimate: Vector
    lower: Vector
    upper: Vector


@dataclass(frozen=True)
class RatioCurves:
    """The first few of one term's `n_curves` curves, from the first event to the last."""

    term: str
    time_name: str
    times: Vector
    curves: list[RatioCurve]
    n_curves: int
    event_times: Vector  # or their quantiles, if they are many
    bulk: Vector  # the two times between which most of the events came
    of_change: bool  # the column has a smooth, so the curves are factors on the smooth's own ratios


def ratio_curves(state: State, name: str | None, level: float) -> RatioCurves:
    """Return the curves of the tv() term that has this name or this column, or of the first."""
    varying_columns(state)
    level, design = checks.interval_level(level), state.design
    by_name = {
        text: term
        for term in design.over_time
        for text in (term.node.name, term.node.children[0].name)
        if term.n_curves
    }
    name = next(iter(by_name)) if name is None else name
    term = by_name[resolve_name(name, by_name, " among the tv() terms")]
    columns = [column for of, column, _ in curves_of(design.coding.pieces) if of == term]
    events = design.events
    assert events is not None
    even = np.linspace(events.times[0], events.times[-1], _STEPS)
    times = np.union1d(even, events.quantiles(np.linspace(0, 1, _STEPS)))
    curves, of_change = [], state.layout.names[columns[0]] in state.layout.in_bases
    for column in columns[:MOST_CURVES]:
        table = log_ratios(state, np.array([column]), times, level, of_change=of_change)
        ratios = (table[f"hazard_ratio{end}"] for end in ("", "_lower", "_upper"))
        curves.append(RatioCurve(state.layout.names[column], *ratios))
    return RatioCurves(
        term.node.children[0].name,
        time_name(state),
        times,
        curves,
        len(columns),
        np.array(events.times),
        events.quantiles(_SHARES_OF_BULK),
        of_change,
    )
