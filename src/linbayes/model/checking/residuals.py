"""Quantile residuals (Dunn and Smyth, 1996): standard normal in any family, if the model is right.

A row's response takes up a span of its law's cumulative probability. The span is a point for a
measurement, and wider for a count, a class or a censored value.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import bdtr, ndtri

from linbayes.core.common.columns import Chunk
from linbayes.core.families.response import Response
from linbayes.core.fits.fit import of_classes
from linbayes.core.inference.leave_one_out import fixed_parameters, left_out
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.predictive.protocol import Law
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.bounds import is_exact
from linbayes.errors import InputError
from linbayes.model.checking import scoring
from linbayes.model.predicting.draws import trials_of
from linbayes.model.predicting.request import Request
from linbayes.model.state import State

_EDGE = 1e-12


@dataclass(frozen=True)
class Spans:
    low: Vector
    high: Vector

    def drawn(self, rng: np.random.Generator) -> Vector:
        """A point in each, which is uniform from 0 to 1 if the model is right."""
        points = self.low + rng.random(len(self.low)) * (self.high - self.low)
        return np.clip(points, _EDGE, 1 - _EDGE)

    def mean_scores(self) -> Vector:
        """The mean of each one's residual over those points, so that a check needs no seed."""
        low, high = ndtri(np.clip([self.low, self.high], _EDGE, 1 - _EDGE))
        width, gap = self.high - self.low, np.exp(-(low**2) / 2) - np.exp(-(high**2) / 2)
        means = gap / np.sqrt(2 * np.pi) / np.maximum(width, 1e-9)
        return np.where(width > 1e-9, means, (low + high) / 2)


def observed(state: State, rows: Chunk) -> Vector:
    """As a simulated response would be. A censored one is NaN."""
    design = state.design
    if (size := trials_of(state, rows)) is not None:
        share = design.observed_share(rows)
        return share if design.proportion else np.rint(share * size)
    if (bounds := design.bounds(rows)) is not None:
        return np.where(is_exact(bounds), bounds["low"], np.nan)
    return design.response(rows).reshape(len(rows), -1)[:, 0].astype(float)


def at_most(law: Law, values: Vector, response: Response) -> Vector:
    """The chance of that or less, for values that may lie outside the law's range."""
    last = getattr(law, "last", response.high)
    inside = np.isfinite(values) & ~response.invalid(values) & (values < response.high)
    found = law.cdf_and_sf(
        np.minimum(np.where(inside, values, 0.0 if response.whole else 0.5), last)
    )[0]
    return np.where(inside, found, values > response.low)


def _of_classes(proba: Matrix, rows: Block) -> Matrix:
    at = np.arange(len(rows)), rows.y
    return proba.cumsum(axis=1)[at] - np.array([[1.0], [0.0]]) * proba[at]


def _of_numbers(law: Law, rows: Block, which: int, response: Response) -> Matrix:
    bounds, y = rows.bounds, rows.y[:, which]
    low, high = (y, y) if bounds is None else (bounds["low"], bounds["high"])
    just_under = low - 1 if response.whole else np.nextafter(low, -np.inf)
    ends = np.where(low == high, just_under, low), high
    found = np.array([at_most(law, end, response) for end in ends])
    if bounds is None:
        return found
    entry = np.where(bounds["entry"] > max(response.low, 0), bounds["entry"], -np.inf)
    before = at_most(law, entry, response)
    return (found - before) / np.maximum(1 - before, _EDGE)


def spans_of(state: State, rows: Chunk, which: int = 0, *, held_out: bool = False) -> Spans:
    """Of complete rows. Training rows can be `held_out` in turn, where a formula gives that."""
    design, fit = state.design, state.fit
    if fit.no_intervals and not design.classes:
        raise InputError(f"That needs the law of a row, and this fit has none. {fit.no_intervals}")
    block = state.with_precisions(design.encode(rows, labelled=not design.has_trials), rows)
    if (size := trials_of(state, rows)) is not None:
        chance = np.exp(of_classes(fit).log_proba(block)[:, 1])
        wins, size = np.rint(design.observed_share(rows) * size), np.rint(size).astype(int)
        below = np.where(wins > 0, bdtr(np.maximum(wins - 1, 0), size, chance), 0.0)
        return Spans(below, bdtr(wins, size, chance))
    response = state.method.response_family.response.under(design.further)

    def spans(piece: Block, forecast: Any) -> Matrix:
        if design.classes:
            return _of_classes(np.exp(forecast), piece)
        return _of_numbers(forecast[which], fit.as_fitted(piece), which, response)

    found = []
    for piece in block.pieces(width=fit.width):
        found.append(spans(piece, scoring.forecast(Request(state), piece)))
        if held_out and np.isfinite(fixed_parameters(fit)) and not state.method.sandwiched:
            without = spans(piece, left_out(fit, piece).forecast)
            found[-1] = np.where(np.isfinite(without).all(axis=0), without, found[-1])
    return Spans(*np.clip(np.hstack(found), 0.0, 1.0))
