"""What a default prior reads from the response: its size, and how many rows tell of the slopes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.families.additive import Positive
from linbayes.core.families.family import Family
from linbayes.core.families.normal import Normal
from linbayes.core.families.response import NUMBER
from linbayes.core.integration.mode import FromValues, maximise
from linbayes.core.linalg.span import varies
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.level_sums import ColumnSummary

_FEW_EVENTS = 20  # from this many on, the rows bound the intercept on both sides by themselves
_LEVEL_SD = 10.0  # of a centred intercept in logs, where a flat prior would be improper
_STEADYING = 0.1  # the weight of one imagined exact row, which gives the censored fit a maximum


@dataclass(frozen=True)
class ResponseSummary:
    """The facts about a response from which a default prior is built."""

    n_informative: float  # the rows, the events, the counts above zero or the rarer class
    size: float = 1.0  # the unit of η, which multiplies the default prior's sds
    # Where the likelihood may have no maximum: the mean and the sd of the centred intercept.
    level: tuple[float, float] | None = None
    # Under a log link, where some rows bound η on one side only: it marks the others.
    informative: Callable[[Block], Mask] | None = None


def response_size(column_summary: ColumnSummary, layout: Layout, response: int = 0) -> float:
    """Return the response's sd. With no intercept the terms carry its level, so that counts too."""
    if layout.response_unit:
        return layout.response_unit
    moments = column_summary.moments
    column = layout.n_plain + response
    if not varies(moments.factor[:, [column]], moments.mean[[column]] * moments.weight**0.5):
        return 0.0
    return math.hypot(moments.sd[column], 0.0 if layout.intercept else moments.mean[column])


def summarise_response(family: Family, source: Source, columns: ColumnSummary) -> ResponseSummary:
    """Summarise a response of numbers, which may be censored."""
    layout = source.layout
    weight = columns.moments.weight
    size = response_size(columns, layout) if family.link.linear else family.link.unit
    if layout.censored:
        above, below, log_times = source.total(_censored_sums)
        events = min(above, below)
        if layout.response_unit:
            return ResponseSummary(events, size)
        if family.link.linear:
            return ResponseSummary(events, _uncensored_size(source, columns) if size else 0.0)
        loose = events < _FEW_EVENTS and family.dispersion_parameter is not None
        level = (log_times / weight, _LEVEL_SD) if loose else None
        return ResponseSummary(events, 1.0, level, _is_closed_above if above < weight else None)
    if isinstance(family.link, Positive):
        return ResponseSummary(weight, size, (size, math.inf))
    if not family.link.mean_can_diverge:
        return ResponseSummary(weight, size)
    positive, above_one, log_rates = source.total(_positive_sums)
    if family.response is NUMBER:  # its likelihood stays above 0 as the mean falls to nothing
        return ResponseSummary(weight, 1.0, (log_rates / positive, _LEVEL_SD))
    if family.response.whole and "hurdle" in layout.formulas and positive:
        # Past a hurdle, a count of 1 is likeliest at a rate of 0, as a plain count of 0 is.
        level = log_rates / positive, SLOPE_SD if above_one < _FEW_EVENTS else _LEVEL_SD
        return ResponseSummary(above_one, 1.0, level, partial(_is_above, 1.0))
    has_zeros = positive < weight * (1 - 1e-12)
    return ResponseSummary(positive, informative=partial(_is_above, 0.0) if has_zeros else None)


def _is_closed_above(block: Block) -> Mask:
    assert block.bounds is not None
    return np.isfinite(block.bounds["high"])


def _is_above(least: float, block: Block) -> Mask:
    return block.y.reshape(len(block)) > least


def _censored_sums(block: Block) -> tuple[float, ...]:
    """Sum the rows that are closed above, those closed below, and log times less offsets."""
    assert block.bounds is not None
    log_times = np.log(np.maximum(block.y.reshape(len(block)), 1e-300))
    terms = [
        np.isfinite(block.bounds["high"]),
        np.isfinite(block.bounds["low"]),
        log_times - block.plus_offset(np.zeros(len(block))),
    ]
    return tuple(block.weighted(np.array(terms, float)).sum(axis=1).tolist())


def _positive_sums(block: Block) -> tuple[float, ...]:
    """Sum the rows above 0, those above 1, and the logs less the offsets of the former."""
    y = block.y.reshape(len(block))
    log_rates = np.log(np.where(y > 0, y, 1.0)) - block.plus_offset(np.zeros(len(y)))
    return tuple(block.weighted(np.array([y > 0, y > 1, log_rates * (y > 0)])).sum(axis=1).tolist())


def _uncensored_size(source: Source, columns: ColumnSummary) -> float:
    """Estimate the uncensored response's size by a Gaussian fit with only an intercept.

    The search is over mean / sd, in which the likelihood is concave, and log sd. Both are in the
    units of the rows' finite ends.
    """
    moments = columns.moments
    centre, unit = moments.mean[-1], moments.sd[-1]

    def log_density(points: Matrix) -> Vector:
        sds = np.exp(points[:, 1])
        work = partial(_log_likelihoods, centre + unit * sds * points[:, 0], unit * sds)
        total: Vector = source.total(work)[0] - _STEADYING * (points[:, 1] + sds**-2 / 2)
        return total / moments.weight

    ratio, log_sd = maximise(FromValues(log_density, 0.01), np.zeros(2), 0.0, 0.01).point
    sd = unit * math.exp(log_sd)
    return math.hypot(sd, 0.0 if source.layout.intercept else centre + sd * ratio)


def _log_likelihoods(means: Vector, sds: Vector, block: Block) -> tuple[Vector]:
    """Return a block's censored Gaussian log likelihood at each pair of a mean and an sd."""
    family = Normal().censored().at(sds[:, None] ** 2)
    total = np.zeros(len(means))
    for rows in block.pieces(width=len(means)):
        assert rows.bounds is not None
        eta = np.broadcast_to(means[:, None], (len(means), len(rows)))
        by_row = family.log_saturated(rows.bounds) - family.loss(rows.bounds, eta)
        total += rows.weighted(by_row).sum(axis=1)
    return (total,)
