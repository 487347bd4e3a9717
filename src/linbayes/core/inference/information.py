"""The information that a row not yet measured is expected to give about its predictors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from linbayes.core.families.scalar import OnePredictor
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import Block

_RANGES, _DRAWS_IN_EACH = 48, 6
_STEP = 1e-4
_BEFORE_THE_END = np.linspace(0, 2.5, 26) ** 2  # in sds of a response on the scale of its link


def information_roots(
    predictor: Predictor, rows: Block, variances: Vector, dispersion: float, watched: float | None
) -> Array:
    """By row, a matrix R whose R'R is that information.

    `variances` are those of the first predictor. A time is censored at `watched`.
    """
    family: Any = predictor.family.at(dispersion)
    eta, precision = predictor.eta(rows), np.reshape(predictor.precision(rows), (-1, 1, 1))
    stacked = predictor.n_predictors > 1
    if not stacked and watched is None:
        nodes, weights = hermite(9)
        each = _of_one(family, eta[0] + nodes[:, None] * np.sqrt(variances))
        return np.sqrt(precision * (weights @ each)[:, None, None])
    family, steps = family.with_precisions(predictor.precision(rows)), np.full(eta.shape, _STEP)
    if family.link.linear:
        steps[0] *= family.reach(eta)
    if hasattr(family, "cdf"):
        chances = _of_ranges(family, eta, watched, lambda own: own if stacked else own[0])
        return _from_chances(chances, eta, steps)
    return _from_chances(lambda own: _of_classes(family.means(own)), eta, steps)


def roots_with_scale(predictor: Predictor, rows: Block, dispersion: float, watched: float) -> Array:
    """Return the same roots for the linear predictor and the log of the dispersion together."""
    family: Any = predictor.family.at(dispersion).with_precisions(predictor.precision(rows))
    eta = predictor.eta(rows)
    cuts = _cuts(family, eta, watched, lambda each: each[0])

    def chances(moved: Matrix) -> Matrix:
        moved_family = family.at(family.dispersion * np.exp(moved[1, 0]))
        below = moved_family.cdf(cuts, np.repeat(moved[:1], len(cuts), axis=0))
        return np.diff(below, axis=0, prepend=0.0, append=1.0)

    steps = np.full((2, len(rows)), _STEP)
    if family.link.linear:
        steps[0] *= family.reach(eta)
    return _from_chances(chances, np.vstack([eta, np.zeros(len(rows))]), steps)


def _of_one(family: Any, eta: Matrix) -> Matrix:
    if isinstance(family, OnePredictor):
        return np.broadcast_to(family.information(eta), eta.shape)
    # Under a canonical link, the curvature is free of the response.
    return family.terms(np.zeros(eta.size), eta.reshape(1, -1), True)[2].reshape(eta.shape)


def _of_classes(means: Matrix) -> Matrix:
    return np.vstack([1 - means, means]) if len(means) == 1 else means


def _cuts(family: Any, eta: Matrix, watched: float | None, own: Callable[[Array], Array]) -> Matrix:
    """Return, for each row, the cuts between many ranges of its response."""
    repeated = np.repeat(eta[:, None], _RANGES * _DRAWS_IN_EACH, axis=1)
    drawn = np.sort(family.simulated(own(repeated), np.random.default_rng(0)), axis=0)
    cuts = drawn[np.r_[0, 2, _DRAWS_IN_EACH : len(drawn) - 3 : _DRAWS_IN_EACH, -3, -1]]
    if family.response.high == 1:  # a share of exactly 1 is an outcome of its own
        cuts = np.minimum(cuts, 1 - 1e-12)
    if watched is not None:
        # Under heavy censoring few draws come so early, yet the events' times tell of the scale.
        low, high = family.link(drawn[[len(drawn) // 6, -len(drawn) // 6]])
        last = family.link(np.full(cuts.shape[1], watched))
        early = family.link.inverse(last - _BEFORE_THE_END[:, None] * (high - low) / 2)
        cuts = np.sort(np.minimum(np.vstack([cuts, early]), watched), axis=0)
    return np.asarray(cuts)


def _of_ranges(
    family: Any, eta: Matrix, watched: float | None, own: Callable[[Array], Array]
) -> Callable[[Matrix], Matrix]:
    """A response tells almost all by which of many ranges it falls in, censored or not."""
    cuts = _cuts(family, eta, watched, own)

    def chances(moved: Matrix) -> Matrix:
        below = family.cdf(cuts, own(np.repeat(moved[:, None], len(cuts), axis=1)))
        return np.diff(below, axis=0, prepend=0.0, append=1.0)

    return chances


def _from_chances(chances: Callable[[Matrix], Matrix], eta: Matrix, steps: Matrix) -> Array:
    """The information is Σ ∇p ∇p' / p over the outcomes, which is 4 Σ ∇√p ∇√p'."""
    now = np.sqrt(np.maximum(chances(eta), 0.0))
    slopes = np.empty((eta.shape[1], len(now), len(eta)))
    for at, axis in enumerate(np.eye(len(eta))[:, :, None]):
        moved = np.sqrt(np.maximum(chances(eta + axis * steps), 0.0))
        slopes[:, :, at] = np.where(now > 1e-6, 2 * (moved - now) / steps[at], 0.0).T
    return np.asarray(np.linalg.qr(slopes, "r"))
