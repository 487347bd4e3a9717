"""What a censored response needs before its fit: events in each level, and a baseline's pieces."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common.columns import Chunk
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.methods.method import Method
from linbayes.core.summaries.blocks import add_each
from linbayes.core.summaries.bounds import is_exact
from linbayes.errors import InputError, SeparationError, quoted
from linbayes.formula.design import Design
from linbayes.formula.terms.term import Term
from linbayes.model.rows import UsableRows

_MOST_PIECES, _EVENTS_IN_PIECE = 20, 5
MOST_STRATA = {False: 20_000, True: 25}  # by whether the baseline is in pieces


def with_baseline(design: Design, method: Method[Any], rows: UsableRows) -> Design:
    if not (method.has_baseline and design.censored):
        return design
    count, most = (
        math.prod(len(design.levels[n.text]) for n in design.formula.strata),
        MOST_STRATA[method.has_pieces],
    )
    if count > most:
        raise InputError(
            f"There are {count:,} strata, and the limit of {method.name} is {most:,}. Use a group "
            "term in bayes-hazard, or fewer strata."
        )
    if not method.has_pieces:
        return replace(design, relative=True)
    rows.keep()
    pieces = rows.pieces(design, method.response_family)
    if (found := pieces.fold(partial(_event_times, design, rows.weights), _merged)) is None:
        raise rows.none_left()
    return replace(design, relative=True, breaks=_breaks(*found))


def _tallied(times: Vector, counts: Vector) -> Matrix:
    distinct, places = np.unique(times, return_inverse=True)
    return np.array([distinct, np.bincount(places, counts, len(distinct))])


def _event_times(design: Design, weights: str | None, chunk: Chunk) -> Matrix:
    bounds = design.bounds(chunk)
    assert bounds is not None
    counts, seen = (
        np.asarray(chunk.columns[weights]) if weights else np.ones(len(chunk)),
        is_exact(bounds),
    )
    return _tallied(bounds["low"][seen], counts[seen])


def _merged(left: Matrix, right: Matrix) -> Matrix:
    return _tallied(*np.hstack([left, right]))


def _breaks(times: Vector, counts: Vector) -> tuple[float, ...]:
    """At even quantiles of the times of the events, as NumPy has them for the rows repeated."""
    total, running = counts.sum(), counts.cumsum()
    n_pieces = int(min(_MOST_PIECES, total // _EVENTS_IN_PIECE))
    if n_pieces < 2:
        return ()
    ranks, shares = np.divmod(np.arange(1, n_pieces) * (total - 1), n_pieces)
    below, above = (
        times[np.searchsorted(running[:-1], ranks + more, side="right")] for more in (0, 1)
    )
    found = np.unique(below + (above - below) * shares / n_pieces)
    return tuple(found[found > 0].tolist())


def require_events(design: Design, method: Method[Any], rows: UsableRows) -> None:
    """A classical fit has no finite estimate for a level whose rows are all open on one side."""
    factors = [term[0] for term in design.coding.terms if len(term) == 1 and term[0].levels]
    if not (design.censored and factors):
        return
    pieces = rows.pieces(design, method.response_family)
    found = pieces.fold(partial(_closed_sides, design, factors), add_each) or ()
    for factor, (present, *closed) in zip(factors, found, strict=False):
        for side, counts in zip(("upper", "lower"), closed, strict=True):
            for at in np.flatnonzero((counts == 0) & (present > 0)) if counts.any() else ():
                lack = "no events" if design.censored == "Surv" else f"no {side} bound in any row"
                raise SeparationError(
                    f"The level {quoted(factor.levels[at])} of {factor.node.name} has {lack}, so "
                    f"{method.name} has no finite estimate for it. Join it to another level, or "
                    "use a Bayesian model."
                )


def _closed_sides(design: Design, factors: list[Term], chunk: Chunk) -> tuple[Matrix, ...]:
    bounds = design.bounds(chunk)
    assert bounds is not None
    sides = np.ones(len(chunk)), np.isfinite(bounds["high"]), np.isfinite(bounds["low"])
    codes = ((factor.entries(chunk).places[:, 0], factor.width) for factor in factors)
    return tuple(np.array([np.bincount(own, side, n) for side in sides]) for own, n in codes)
