"""This module measures how far updates have strayed from one fit to all the rows.

An update that takes the posterior as the next prior replaces the earlier rows' log likelihood by a
quadratic, which holds only near the coefficients at which it was made. Two things break it. One
update may move to where that likelihood falls far faster than the quadratic, as after rows of one
class, separated classes or counts that are all zero. Or many small updates may add up to a long
move, as when the rows are sorted by their response, or the first fit had very few.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Matrix, Vector, column_norms, or_one
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.integration.rules import hermite
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import InputError

_MOST_ERROR = 0.5  # in posterior sds, of any combination of the coefficients
_MOST_COEFFICIENT_ERROR = 0.35  # the same, of a single one
_FEW_COEFFICIENTS = 4  # past which an error is spread over them
# The error is half the third derivative times the squared move. That derivative is at most the
# second, and the rows' signs partly cancel: simulations of sorted rows give about this share.
_CUBIC_SHARE = 0.15
# Shuffled rows move the coefficients too. Up to factor × its expected value + slack, the strain is
# put down to that.
_CHANCE_FACTOR, _CHANCE_SLACK = 3.0, 15.0


@dataclass(frozen=True)
class Drift:
    """Sums over the batches b, each of which added the precision H_b at the coefficients θ_b."""

    gradient: Vector  # Σ H_b (θ - θ_b), at the present coefficients θ
    strain: float = 0.0  # Σ (θ - θ_b)' H_b (θ - θ_b)
    by_chance: float = 0.0  # the strain that shuffled rows would be expected to have


@dataclass(frozen=True)
class UpdateAccuracy:
    """One update: the drift after it, and estimates of its error in posterior sds."""

    drift: Drift
    error: float  # of the worst combination of the coefficients
    beyond_chance: bool  # whether they moved further than shuffled rows would take them
    coefficient_error: float = 0.0  # of a single coefficient

    def require_right(self) -> None:
        """Refuse an update whose error is too large."""
        if self.beyond_chance and self.error > _MOST_ERROR:
            raise InputError(
                "These rows are so unlike the earlier ones that an update would be far from one "
                "fit to them all. That happens where rows are sorted by their response, or where "
                "the earlier ones had one class, separated classes or only zeros. Refit on all "
                "the rows, or shuffle them before they are split into batches."
            )
        if not self.coefficient_error <= _MOST_COEFFICIENT_ERROR:
            raise InputError(
                "The earliest rows were too few to pin the coefficients down, and later ones have "
                "moved them so far that an update would differ from one fit to them all. Refit on "
                "all the rows. A larger first fit updates more safely."
            )


def is_approximate(fit: Fit) -> bool:
    """Say whether an update of this fit takes a Gaussian for a posterior that isn't one."""
    if not fit.n_rows or fit.no_intervals or fit.regression is None:
        return False
    return not linear(fit).predictors()[0].family.link.linear


def measure_step(drift: Drift | None, before: Fit, after: Fit, new_rows: Source) -> UpdateAccuracy:
    """Estimate the error of the update that led from one fit to the other.

    It is the larger of two. This step's is the part of the loss's slope along the move that a
    quadratic misses. That of all the steps is the loss's cubic term, which grows as the strain.
    """
    before, after = before.with_family_variance(), after.with_family_variance()
    (old,), (new,) = linear(before).predictors(), linear(after).predictors()
    move = new.mean - old.mean
    drift = drift or Drift(np.zeros(len(move)))
    gradient_change = _precision_times(old.root, move)
    old_squares = move @ gradient_change
    new_squares = move @ _precision_times(new.root, move)
    drift = Drift(
        drift.gradient + gradient_change,
        float(drift.strain + 2 * drift.gradient @ move + old_squares),
        drift.by_chance + len(move) * math.log(after.weight / before.weight),
    )
    if _slope_sd(after) < _slope_sd(before) / 2 or _has_flattened(before, old, new):
        # The earlier classes were separated, and these aren't.
        return UpdateAccuracy(drift, math.inf, True)
    if not min(old_squares, new_squares) > 0:
        return UpdateAccuracy(drift, 0.0, False)
    weight, *sums = new_rows.total(partial(_sums_along, old, new, float(old_squares) ** -0.5))
    old_slope, old_curvature, new_slope, new_curvature = before.weight / weight * np.array(sums)
    # The new rows stand in for the earlier ones, as far as those can have held their information.
    share = min(1.0, old_squares / old_curvature) if old_curvature > 0 else 0.0
    missed = share * abs(new_slope - old_slope - old_curvature)
    of_this_step = missed / math.sqrt(new_squares + share * max(new_curvature - old_curvature, 0.0))
    eta_sd = np.linalg.norm(new.root[:: new.centred.shape[1]]) / math.sqrt(len(new.centred))
    of_all_steps = _CUBIC_SHARE * drift.strain * eta_sd
    unusual = drift.strain + missed > _CHANCE_FACTOR * drift.by_chance + _CHANCE_SLACK
    error = float(max(of_this_step, of_all_steps))
    coefficient_error = error * math.sqrt(min(1.0, _FEW_COEFFICIENTS / len(move)))
    if new.family.link.mean_can_diverge:  # under a log link no signs cancel
        coefficient_error = max(
            coefficient_error, (drift.strain - drift.by_chance) * float(eta_sd) / 2
        )
    return UpdateAccuracy(drift, error, bool(unusual), coefficient_error)


def _has_flattened(before: Fit, old: Predictor, new: Predictor) -> bool:
    """Say whether slopes that needed a wider prior have halved, as when separation ends."""
    if not (before.classifies and "prior_widening" in linear(before).responses[0].stats):
        return False
    old_slopes, new_slopes = (predictor.centred[:, 1:] for predictor in (old, new))
    sds = or_one(column_norms(old.root.T)).reshape(old.centred.shape)[:, 1:]
    return bool(np.linalg.norm(new_slopes / sds) < np.linalg.norm(old_slopes / sds) / 2)


def _slope_sd(fit: Fit) -> float:
    """Return the slopes' learned prior sd, or the weak prior's if that is larger."""
    stats = linear(fit).responses[0].stats
    return float(max(stats.get("slope_sd", SLOPE_SD), SLOPE_SD))


def _precision_times(root: Matrix, move: Vector) -> Vector:
    """Multiply by the inverse of root @ root.T, in the directions that this root spans."""
    sds = or_one(column_norms(root.T))
    scaled = root / sds[:, None]
    return np.linalg.lstsq(scaled @ scaled.T, move / sds, rcond=1e-13)[0] / sds


def _sums_along(old: Predictor, new: Predictor, sd: float, rows: Block) -> tuple[float, ...]:
    """Sum the rows' weight, and their loss's first two derivatives at both ends of the move.

    The move runs from t = 0 to 1. At 0 the derivatives are averaged over the old posterior of t,
    which has this sd, since those averages are what its Gaussian holds.
    """
    nodes, weights = hermite(5)
    totals = np.zeros(4)
    for piece in rows.pieces(width=new.centred.size):
        start = old.eta(piece)
        change = new.eta(piece) - start
        slope = partial(_slope_along, new, replace(piece, y=piece.y.ravel()), start, change)
        near = np.array([slope(sd * node) for node in nodes])
        end = slope(1.0)
        curvature = (slope(1.0 + 1e-4) - end) / 1e-4
        totals += weights @ near, (weights * nodes) @ near / sd, end, curvature
    return rows.total_weight, *totals


def _slope_along(
    predictor: Predictor, rows: Block, start: Matrix, change: Matrix, t: float
) -> float:
    """Return the derivative in t of the rows' total loss, at η = start + t × change."""
    gradients = predictor.family.terms(rows.y, start + t * change, False)[1]
    return float(rows.weighted((gradients * change).sum(axis=0)).sum())
