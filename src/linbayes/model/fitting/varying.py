"""What a hazard ratio that varies with time needs before its fit: the times of the events."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.common.columns import Chunk
from linbayes.core.methods.method import Method
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.event_spread import EventSpread
from linbayes.core.summaries.event_times import merged_tallies, tallied
from linbayes.errors import InputError
from linbayes.formula.design import Design
from linbayes.model.data.complete_rows import UsableRows

_MOST_CURVES = 30


def with_event_spread(design: Design, method: Method[Any], rows: UsableRows) -> Design:
    """Give a design that has tv() the spread of the events, or refuse that term."""
    if not design.over_time:
        return design
    name = design.over_time[0].node.name
    if not (method.has_baseline and design.censored == "Surv"):
        raise InputError(
            f"{name} is a hazard ratio that varies with time, so it needs a Surv() response and "
            "the model cox or bayes-hazard. For a slope that varies with a column t, write s(t):x."
        )
    _require_each_apart(design)
    pieces = rows.pieces(design, method.response_family)
    tally = pieces.fold(partial(_events_by_time, design, rows.weights), merged_tallies)
    if tally is None:
        raise rows.none_left()
    if not tally.size or len((events := EventSpread.of(tally)).times) < 2:
        raise InputError(
            f"{name} needs events at two or more different times, to see a ratio change. Write "
            f"{design.over_time[0].node.children[0].text} in its place."
        )
    design = replace(design, events=events)
    if (n_curves := sum(term.n_curves for term in design.over_time)) > _MOST_CURVES:
        raise InputError(
            f"The tv() terms have {n_curves:,} curves, one for each number and each level but a "
            f"baseline, and the limit is {_MOST_CURVES}. For many levels, use strata()."
        )
    return design


def _require_each_apart(design: Design) -> None:
    """Refuse a ratio that another term already lets vary."""
    counts = Counter(term.node.children[0] for term in design.over_time)
    strata = {node.labelled_part for node in design.formula.strata}
    for x, count in counts.items():
        if count > 1:
            raise InputError(f"{x.text} is in {count} tv() terms. Keep one of them.")
        if x.labelled_part in strata:
            raise InputError(
                f"{x.text} is in both tv() and strata(). Strata have baselines of their own, and "
                "so no ratio between them. Keep one of the two."
            )


def _events_by_time(design: Design, weights: str | None, chunk: Chunk) -> Matrix:
    bounds = design.bounds(chunk)
    assert bounds is not None
    counts = np.asarray(chunk.columns[weights]) if weights else np.ones(len(chunk))
    seen = is_exact(bounds) & (counts > 0)
    return tallied(bounds["low"][seen], counts[seen])
