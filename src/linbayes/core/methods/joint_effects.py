"""An exact joint draw of a predictor's missing values and of the effects that are tied to them.

A predictor and a Gaussian response each have an effect at every level of one grouping or series:

    x = m + a[level] + ε        for each unit, with ε of sd s
    y = c + slope x + b[level] + e        for each row of that unit

Drawn one at a time, x, a and b would pin each other wherever s or the sd of e is small, as in a
series with one row at each time. But they are jointly Gaussian, and once ε is integrated out the
precision of (a₁, b₁, a₂, b₂, ...) has only two bands beside its diagonal.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.linalg.tridiagonal import Tridiagonal
from linbayes.core.methods.level_index import LevelIndex

_DAMPING = 1e-13  # a share of the diagonal that outweighs its rounding, where both noises are tiny


@dataclass(frozen=True)
class CovariateRegression:
    """The predictor's regression, by unit: a row, or a group whose rows share one value."""

    deviations: Vector  # x - m, as it now stands
    missing: Mask
    noise_sd: float
    effects_precision: Tridiagonal | None  # of a, or None if the predictor has no such effects


@dataclass(frozen=True)
class ResponseRegression:
    """The response's regression, by row."""

    residuals: Vector  # y - c - slope x, at the present x and without b
    slopes: Vector
    precisions: Vector  # of e
    effects_precision: Tridiagonal  # of b


class JointDraw(NamedTuple):
    """New values of x - m by unit, which stay as they were where x is known, and of a and b."""

    deviations: Vector
    predictor_effects: Vector
    response_effects: Vector


def draw_with_effects(
    predictor: CovariateRegression,
    response: ResponseRegression,
    units: LevelIndex,
    levels: LevelIndex,
    rng: np.random.Generator,
) -> JointDraw:
    """Draw a and b with the missing values integrated out, and then those values.

    `units` gives each row's unit, and `levels` each unit's level.
    """
    # A unit's rows give a Gaussian likelihood of (d, b), where d = x - m if that is missing.
    slopes = np.where(predictor.missing[units.codes], response.slopes, 0.0)
    residuals = response.residuals + slopes * predictor.deviations[units.codes]
    information_dd = units.sums(response.precisions * slopes**2)
    information_db = units.sums(response.precisions * slopes)
    score_d = units.sums(response.precisions * slopes * residuals)

    # With d = a + ε, integrating over ε leaves a likelihood of (a, b). A known x measures a.
    variance = predictor.noise_sd**2
    shrinkage = 1 / (1 + variance * information_dd)
    leak = variance * shrinkage * information_db
    measured = np.where(predictor.missing, 0.0, 1 / variance)
    information_aa = levels.sums(shrinkage * information_dd + measured)
    information_ab = levels.sums(shrinkage * information_db)
    information_bb = levels.sums(units.sums(response.precisions) - leak * information_db)
    score_a = levels.sums(shrinkage * score_d + measured * predictor.deviations)
    score_b = levels.sums(units.sums(response.precisions * residuals) - leak * score_d)

    prior_b = response.effects_precision
    precision_b = Tridiagonal(prior_b.diagonal + np.maximum(information_bb, 0.0), prior_b.links)
    if (prior_a := predictor.effects_precision) is None:
        a = np.zeros(len(levels))
        b = precision_b.solve(score_b) + precision_b.noise(rng)
    else:
        precision_a = Tridiagonal(prior_a.diagonal + information_aa, prior_a.links)
        scores = np.column_stack([score_a, score_b])
        a, b = _draw_coupled(precision_a, precision_b, information_ab, scores, rng).T

    a_by_unit, b_by_unit = a[levels.codes], b[levels.codes]
    score = score_d - information_dd * a_by_unit - information_db * b_by_unit
    posterior_variance = variance * shrinkage
    noise = posterior_variance * score
    noise += np.sqrt(posterior_variance) * rng.standard_normal(len(noise))
    return JointDraw(np.where(predictor.missing, a_by_unit + noise, predictor.deviations), a, b)


def _draw_coupled(
    first: Tridiagonal,
    second: Tridiagonal,
    coupling: Vector,
    scores: Matrix,
    rng: np.random.Generator,
) -> Matrix:
    """Draw from N(P⁻¹ scores, P⁻¹), where P = [[first, diag(coupling)], [diag(coupling), second]].

    The scores and the draw are (levels, 2). With P = L Lᵀ, the draw is P⁻¹ (scores + L z).
    """
    bands = np.zeros((3, len(coupling), 2))
    for side, block in enumerate((first, second)):
        bands[0, :, side] = block.diagonal * (1 + _DAMPING)
        bands[2, :-1, side] = block.links[1:]
    bands[1, :, 0] = coupling
    lower = cholesky_banded(bands.reshape(3, -1), lower=True, check_finite=False)
    products = lower * rng.standard_normal(lower.shape[1])
    perturbed = scores.ravel() + products[0]
    perturbed[1:] += products[1, :-1]
    perturbed[2:] += products[2, :-2]
    draw: Vector = cho_solve_banded((lower, True), perturbed, check_finite=False)
    return draw.reshape(-1, 2)
