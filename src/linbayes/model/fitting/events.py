"""What a censored response needs before its fit: events in each level, and a baseline's pieces."""

from __future__ import annotations

import math
import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import Categories, Chunk
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.hazards import piecewise_baseline
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.methods.method import Method
from linbayes.core.summaries.blocks import Block, add_each
from linbayes.core.summaries.bounds import is_exact
from linbayes.core.summaries.coarseness import finer_breaks, risk_tallies
from linbayes.core.summaries.event_times import (
    breaks_for,
    merged_by_stratum,
    pooled_and_apart,
    tallied,
    with_breaks_of_strata,
)
from linbayes.errors import InputError, SeparationError, quoted
from linbayes.formula.design import Design
from linbayes.formula.terms.term import Term
from linbayes.model.data.complete_rows import UsableRows

_MOST_PIECES, _MOST_CONSTANTS = 64, 400  # in one baseline, and in all the strata's
_MOST_NEEDED = 600  # constants, where single strata or strong ratios show a need for more
_STRONG_DRIFT = 1.0  # below it, the first pieces weaken a ratio by well under 1%
_MOST_CUTS = 24  # breaks at the times when many spans begin
MOST_STRATA = {False: 20_000, True: 25}  # by whether the baseline is in pieces


def with_baseline(design: Design, method: Method[Any], rows: UsableRows) -> Design:
    """Give a hazard model's design a baseline in place of its intercept, and any pieces of it."""
    if not (method.has_baseline and design.censored):
        return design
    n_strata = math.prod(len(design.levels[node.text]) for node in design.formula.strata)
    most = MOST_STRATA[method.has_pieces]
    if n_strata > most:
        raise InputError(
            f"There are {n_strata:,} strata, and the limit of {method.name} is {most:,}. Use a "
            "group term in bayes-hazard, or fewer strata."
        )
    if not method.has_pieces:
        return replace(design, relative=True)
    rows.keep()
    pooled, strata = _tallies(design, method, rows)
    breaks = _breaks(pooled, min(_MOST_PIECES, _MOST_CONSTANTS // n_strata))
    breaks = with_breaks_of_strata(breaks, pooled, strata, _MOST_NEEDED // n_strata)
    return replace(design, relative=True, breaks=tuple(breaks.tolist()))


def with_finer_baseline(
    design: Design, method: Method[Any], rows: UsableRows, fit: Fit
) -> Design | None:
    """Return the design with more pieces, if the fit's ratios are too strong for those it has."""
    baseline = piecewise_baseline(linear(fit)) if method.has_pieces else None
    if baseline is None or baseline.risk_drift < _STRONG_DRIFT:
        return None
    source = rows.source(design, method.response_family)
    tallies = source.fold(
        partial(_risk_tallies, linear(fit), len(baseline.last_times)), merged_by_stratum
    )
    breaks = finer_breaks(baseline.breaks, tallies, baseline.clock, _MOST_NEEDED // len(tallies))
    if len(breaks) <= len(baseline.breaks):
        return None
    return replace(design, breaks=tuple(breaks.tolist()))


def _risk_tallies(fit: RegressionFit, n_strata: int, block: Block) -> list[Matrix]:
    eta = fit.linear_predictor(block, 0) - fit.responses[0].centred[0]
    return risk_tallies(n_strata, block, eta)


def _tallies(design: Design, method: Method[Any], rows: UsableRows) -> tuple[Matrix, list[Matrix]]:
    """Tally the times of all the rows together, and of each stratum."""
    pieces = rows.pieces(design, method.response_family)
    # A large sampling weight is one row, and no heap of events or change in their rate.
    counts = None if rows.row_design.sampled else rows.weights
    tallies = pieces.fold(partial(_comings_and_goings, design, counts), merged_by_stratum)
    if tallies is None:
        raise rows.none_left()
    return pooled_and_apart(tallies)


def _comings_and_goings(design: Design, weights: str | None, chunk: Chunk) -> list[Matrix]:
    """Tally each stratum's events, spans that end, spans that begin, and change in columns.

    The last is 0 where each span that ends without an event goes on with the same predictors.
    """
    bounds = design.bounds(chunk)
    assert bounds is not None
    counts = np.asarray(chunk.columns[weights]) if weights else np.ones(len(chunk))
    has_event, enters_late = is_exact(bounds), np.isfinite(bounds["entry"])
    zeros = np.zeros(len(chunk))
    marks = counts * _fingerprints(design, chunk) if enters_late.any() else zeros
    ends = np.array([bounds["low"], counts * has_event, counts, zeros, -marks * ~has_event])
    starts = np.array([bounds["entry"], zeros, zeros, counts, marks])
    if (strata := design.strata_of(chunk)) is None:
        return [tallied(*np.hstack([ends, starts[:, enters_late]]))]
    members = (strata == stratum for stratum in range(len(design.strata)))
    return [tallied(*np.hstack([ends[:, rows], starts[:, rows & enters_late]])) for rows in members]


def _fingerprints(design: Design, chunk: Chunk) -> Vector:
    """Return a number from 0 to 1 for each row, which rows share if their predictors are equal."""
    hashes = np.zeros(len(chunk), np.uint64)
    for name in sorted(design.predictors):
        values = chunk.columns[name]
        if isinstance(values, Categories):
            labels = [zlib.crc32(label.encode()) for label in values.labels]
            bits = np.array([*labels, 0], np.uint64)[values.codes]
        else:
            bits = (np.nan_to_num(values) + 0.0).view(np.uint64)
        # The multiplier is 2⁶⁴ over the golden ratio, as in Fibonacci hashing.
        hashes = (hashes ^ bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return hashes / 2.0**64


def _breaks(tally: Matrix, most: int) -> Vector:
    """Return the breaks, with one wherever many spans begin that change who is at risk."""
    times, events, ending, beginning, change = tally
    if not events.any():
        return np.zeros(0)
    at_risk_after = np.append((ending - beginning)[:0:-1].cumsum()[::-1], 0.0)
    many = (beginning >= np.maximum(0.1 * at_risk_after, 10)) & (times > 0)
    cuts = np.flatnonzero(many & (np.abs(change) > 1e-9 * beginning))
    cuts = cuts[np.argsort(-beginning[cuts], kind="stable")[: min(_MOST_CUTS, most // 2)]]
    return breaks_for(times, events, ending - beginning, times[cuts], most)


def require_events(design: Design, method: Method[Any], rows: UsableRows) -> None:
    """Refuse a level whose rows are all open on one side, as its estimate is then infinite."""
    factors = [term[0] for term in design.coding.terms if len(term) == 1 and term[0].levels]
    if not (design.censored and factors):
        return
    pieces = rows.pieces(design, method.response_family)
    tallies = pieces.fold(partial(_closed_sides, design, factors), add_each) or ()
    for factor, (present, *closed) in zip(factors, tallies, strict=False):
        for side, counts in zip(("upper", "lower"), closed, strict=True):
            for level in np.flatnonzero((counts == 0) & (present > 0)) if counts.any() else ():
                lack = "no events" if design.censored == "Surv" else f"no {side} bound in any row"
                raise SeparationError(
                    f"The level {quoted(factor.levels[level])} of {factor.node.name} has {lack}, "
                    f"so {method.name} has no finite estimate for it. Join it to another level, "
                    "or use a Bayesian model."
                )


def _closed_sides(design: Design, factors: list[Term], chunk: Chunk) -> tuple[Matrix, ...]:
    """Count each factor's rows, finite upper bounds and finite lower bounds: (3, levels)."""
    bounds = design.bounds(chunk)
    assert bounds is not None
    sides = np.ones(len(chunk)), np.isfinite(bounds["high"]), np.isfinite(bounds["low"])
    tallies: list[Matrix] = []
    for factor in factors:
        levels = factor.entries(chunk).places[:, 0]
        tallies.append(np.array([np.bincount(levels, side, factor.width) for side in sides]))
    return tuple(tallies)
