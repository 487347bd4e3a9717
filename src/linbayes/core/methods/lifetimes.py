"""What a Bayesian Weibull or lognormal fit reads from its times: their periods, and their tail."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.core.families.lifetime_laws import MedianOfMean
from linbayes.core.fits.fit import with_constant
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.linalg.arrays import Matrix
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.clock import Clock
from linbayes.core.summaries.event_times import (
    clock_for,
    merged_tallies,
    tallied,
    with_ties_joined,
)

_MATTERS = 0.5  # standard errors of the mean log time, by which rounding up must move it
_MANY_EVENTS = 300  # past which the posterior of the mean time has no long tail
_MOST_OVER_MEDIAN = 1.5  # the posterior mean of the mean time, over its posterior median


def whole_periods(source: Source) -> Clock | None:
    """Return the periods that events were recorded in, if taking them as exact would mislead."""
    if source.layout.censored != "Surv":
        return None
    times, counts = with_ties_joined(source.fold(_event_tally, merged_tallies))
    if len(times) < 2 or (clock := clock_for(times, counts, times[-1])).continuous:
        return None
    shares, logs = counts / counts.sum(), np.log(times)
    middles = times - np.minimum(clock.periods(times)[1], times) / 2
    error = math.sqrt(shares @ (logs - shares @ logs) ** 2 / counts.sum())
    return clock if shares @ (logs - np.log(middles)) > _MATTERS * error else None


def _event_tally(block: Block) -> Matrix:
    assert block.bounds is not None
    seen = is_exact(block.bounds)
    return tallied(block.bounds["low"][seen], block.weighted(np.ones(len(block)))[seen])


def with_periods(fit: RegressionFit, source: Source, clock: Clock) -> RegressionFit:
    """Record the periods, and make the evidence a density of the times, as other models' is."""
    (log_lengths,) = source.total(partial(_log_lengths, clock))
    fit = fit.with_statistics([with_constant(fit.responses[0].stats, -log_lengths)])
    return replace(fit, periods=clock)


def _log_lengths(clock: Clock, block: Block) -> tuple[float]:
    assert block.bounds is not None
    return (float(block.weighted(clock.within_periods(block.bounds)[1]).sum()),)


def has_long_tail(fit: RegressionFit, source: Source) -> bool:
    """Say whether the far tail of the posterior would decide the mean time of a typical event."""
    (n_events,) = source.total(_count_events)
    if n_events > _MANY_EVENTS:
        return False
    (log_ratios,) = source.total(partial(_log_means_over_medians, fit))
    return not log_ratios / n_events < math.log(_MOST_OVER_MEDIAN)


def _events(block: Block) -> Block:
    if block.bounds is None:
        return block
    return block.take(np.flatnonzero(np.isfinite(block.bounds["high"])))


def _count_events(block: Block) -> tuple[float]:
    return (_events(block).total_weight,)


def _log_means_over_medians(fit: RegressionFit, block: Block) -> tuple[float]:
    events, total = _events(block), 0.0
    for rows in events.pieces(width=fit.width) if len(events) else ():
        (law,) = fit.laws(rows)
        total += float(rows.weighted(np.log(law.mean / MedianOfMean(law).mean)).sum())
    return (total,)


def lifetime_sentences(fit: RegressionFit) -> list[str]:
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
