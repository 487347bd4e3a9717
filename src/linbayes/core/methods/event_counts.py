"""Counting the events of a censored response."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.common.row_design import RowDesign
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.bounds import is_exact
from linbayes.errors import InputError


def count_events(source: Source) -> dict[str, float]:
    """Return the statistic that counts events or censored rows, if the response is censored.

    A response that is open on one and the same side in every row is refused.
    """
    if not source.layout.censored:
        return {}
    weight, exact, closed_above, closed_below = source.total(_closed_sides)
    name = source.layout.outcomes[0]
    is_time = source.layout.censored == "Surv"
    if is_time and not closed_above:
        raise InputError(
            f"{name} has no events: every row is censored, so there is nothing to fit."
        )
    if not (closed_above and closed_below):
        raise InputError(
            f"{name} is open on the same side in every row, so there is nothing to fit."
        )
    count = exact if is_time else weight - exact
    return {"n_events" if is_time else "n_censored": int(count) if count.is_integer() else count}


def as_seen(source: Source, row_design: RowDesign) -> Source:
    """Return the rows without any sampling weights, to judge how their times were recorded.

    A large sampling weight is one row, and not many events at one time.
    """
    return source.map(_unweighted) if row_design.sampled else source


def _unweighted(block: Block) -> Block:
    return replace(block, weight=None)


def _closed_sides(block: Block) -> tuple[float, ...]:
    """Sum the weights of all rows, the exact ones, those closed above and those closed below."""
    assert block.bounds is not None
    bounds = block.bounds
    indicators = [
        np.ones(len(block)),
        is_exact(bounds),
        np.isfinite(bounds["high"]),
        np.isfinite(bounds["low"]),
    ]
    return tuple(block.weighted(np.array(indicators, float)).sum(axis=1).tolist())
