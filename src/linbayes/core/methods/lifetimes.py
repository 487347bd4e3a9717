"""Two checks that a Bayesian Weibull or lognormal fit makes of its times.

One is whether they were rounded up to whole periods, so that events should count as interval
censored. The other is whether so few events leave the posterior of the mean time a long tail.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.core.fits.fit import with_constant
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.predictive.lifetimes import MedianOfMean
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.clock import Clock
from linbayes.core.summaries.event_times import (
    clock_for,
    merged_tallies,
    tallied,
    with_ties_joined,
)

_MOST_BIAS = 0.5  # that rounding up may give the mean log time, in its standard errors
_MANY_EVENTS = 300  # past which the posterior of the mean time has no long tail
_MOST_OVER_MEDIAN = 1.5  # the posterior mean of the mean time, over its posterior median


def whole_periods(source: Source) -> Clock | None:
    """Return the periods that events were recorded in, if taking them as exact would mislead.

    It would if the mean log time lies well above that of the periods' midpoints.
    """
    if source.layout.censored != "Surv":
        return None
    times, counts = with_ties_joined(source.fold(_event_tally, merged_tallies))
    if len(times) < 2 or (clock := clock_for(times, counts, times[-1])).continuous:
        return None
    shares = counts / counts.sum()
    logs = np.log(times)
    midpoints = times - np.minimum(clock.periods(times)[1], times) / 2
    bias = shares @ (logs - np.log(midpoints))
    standard_error = math.sqrt(shares @ (logs - shares @ logs) ** 2 / counts.sum())
    return clock if bias > _MOST_BIAS * standard_error else None


def _event_tally(block: Block) -> Matrix:
    """Return the distinct times of events, and below them the weight of the events at each."""
    assert block.bounds is not None
    is_event = is_exact(block.bounds)
    return tallied(block.bounds["low"][is_event], block.weighted(np.ones(len(block)))[is_event])


def with_periods(fit: RegressionFit, source: Source, clock: Clock) -> RegressionFit:
    """Record the periods in a fit whose events were censored to them.

    Each event's probability is divided by its period's length, so that the evidence is a density
    of the times, and can be compared with that of other models.
    """
    (log_lengths,) = source.total(partial(_log_lengths, clock))
    fit = fit.with_statistics([with_constant(fit.responses[0].stats, -log_lengths)])
    return replace(fit, periods=clock)


def _log_lengths(clock: Clock, block: Block) -> tuple[float]:
    """Return the weighted sum of the log lengths of the events' periods."""
    assert block.bounds is not None
    return (float(block.weighted(clock.within_periods(block.bounds)[1]).sum()),)


def has_long_tail(fit: RegressionFit, source: Source) -> bool:
    """Say whether the far tail of the posterior would decide the mean time of a typical event.

    It would if the posterior mean of the mean time is far above its posterior median, as a
    geometric mean over the rows with events, or if that ratio is undefined.
    """
    (n_events,) = source.total(_count_events)
    if n_events > _MANY_EVENTS:
        return False
    (log_ratios,) = source.total(partial(_log_means_over_medians, fit))
    return not log_ratios / n_events < math.log(_MOST_OVER_MEDIAN)


def _events(block: Block) -> Block:
    """Return the rows that are not right-censored."""
    if block.bounds is None:
        return block
    return block.take(np.flatnonzero(np.isfinite(block.bounds["high"])))


def _count_events(block: Block) -> tuple[float]:
    return (_events(block).total_weight,)


def _log_means_over_medians(fit: RegressionFit, block: Block) -> tuple[float]:
    """Return the weighted sum, over events, of the log of the ratio that `has_long_tail` tests."""
    events = _events(block)
    total = 0.0
    for rows in events.pieces(width=fit.width) if len(events) else ():
        (predictive,) = fit.predictives(rows)
        total += float(rows.weighted(np.log(predictive.mean / MedianOfMean(predictive).mean)).sum())
    return (total,)


def lifetime_sentences(fit: RegressionFit) -> list[str]:
    """Return the summary's sentences on what the two checks changed in a fit."""
    sentences = []
    if fit.periods is not None:
        sentences.append(
            "The times are whole periods, so an event is taken to have come within its period."
        )
    if fit.median_of_mean:
        sentences.append(
            "So few events leave the mean a long tail. A predicted mean is therefore its posterior "
            "median, and std and risk are null."
        )
    return sentences
