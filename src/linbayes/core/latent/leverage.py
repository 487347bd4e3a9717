"""The rows' terms where the noise has a formula, with the mean integrated out.

At the joint mode, rows that the mean can follow would seem to have no noise. Integrating the mean
out adds half the log determinant of its precision to the loss. In a row's log noise scale ζ that
has the slope -κh, where h is the row's leverage and its information about the mean goes as
exp(-2κζ). For a Gaussian response κ is 1, and this is the score of the restricted likelihood (Smyth
2002).
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Array, Vector, capped_exp, or_one
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians, Information
from linbayes.core.families.family import SIGMA
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.latent.designs import Designs, damped_where_loose
from linbayes.core.latent.rows import summed_terms
from linbayes.core.predictive.gaussian import TAILS
from linbayes.core.summaries.blocks import Block

_LEAST_NOISE = 1e-6  # of the response's own size
_MOST_VARIANCE = 0.5  # of κζ, which it has on one degree of freedom
_STEP = 0.01  # of the difference in ζ that finds κ


def _exponents(family: CompoundFamily, eta: Array) -> Array | float:
    """Return each row's κ, which is 1 where the noise is the scale of a location family."""
    if family.dispersion_parameter is SIGMA:
        return 1.0
    moved = eta.copy()
    moved[1] += _STEP
    here, there = (
        family.univariate(predictors).information(eta[0]) + 1e-300 for predictors in (eta, moved)
    )
    return np.log(here / there) / (2 * _STEP)


def _leverages(covariances: Array, curvatures: Array) -> Array:
    """Return each row's leverage in the mean: its curvature times var(η | ζ)."""
    explained = covariances[..., 0, 1] ** 2 / or_one(covariances[..., 1, 1])
    return np.clip((covariances[..., 0, 0] - explained) * curvatures, -1.0, 1.0)


def _adjust(
    family: CompoundFamily,
    eta: Array,
    curvatures: Array,
    leverages: Array,
    exponents: Array | float,
) -> Array:
    """Adjust the curvatures in place, and return the loss that keeps ζ above a floor.

    A level whose rows are all alike would otherwise have no noise at all.
    """
    # The determinant's own curvature offsets part of what joins the mean to the noise.
    # It is about 2κ²h(1 - h), and takes the place of as much of a row's own, on average.
    slack = 1 - np.maximum(leverages, 0.0)
    curvatures[family.n_predictors] *= slack
    curvatures[1] = slack * (curvatures[1] + 2 * exponents**2 * (1 - slack))
    least = (_LEAST_NOISE * family.noise_unit) ** 2 / family.base.dispersion
    floor: Array = least / 2 * capped_exp(-2 * eta[1])
    curvatures[1] += 4 * floor
    return floor


def restricted_expansion(
    family: CompoundFamily,
    before: Gaussians | None,
    coefficients: Coefficients,
    designs: Designs,
    rows: Block,
) -> tuple[Vector, Coefficients, Information, Vector]:
    """Return the loss, its expansion with the determinant's, and that one's change since `before`.

    The leverages are those of the Gaussian `before`, whose mean is where it was expanded.
    """
    eta = designs.eta(rows, coefficients)
    loss, gradient, curvatures = replace(family, curvature="observed").terms(rows.y, eta, True)
    assert curvatures is not None
    leverages = change = np.zeros_like(loss)
    exponents = _exponents(family, eta)
    if before is not None:
        rise = eta[1] - designs.eta(rows, before.mean)[1]
        earlier = curvatures[0] * capped_exp(2 * exponents * rise)
        leverages = _leverages(designs.covariances(rows, before), earlier)
        gradient[1] -= exponents * leverages
        change = -exponents * leverages * rise
    floor = _adjust(family, eta, curvatures, leverages, exponents)
    gradient[1] -= 2 * floor
    if family.curvature == "irls":
        family.make_positive(eta, gradient, curvatures)
    sums = summed_terms(designs, rows, family, (loss + floor, gradient, curvatures))
    return *sums, rows.weighted(change).sum(axis=-1)


def towards_mean(
    family: CompoundFamily, mode: Gaussians, designs: Designs, rows: Block
) -> Coefficients:
    """Return the gradient that leads from that mode to the mean, to first order."""
    eta, covariances = designs.eta(rows, mode.mean), designs.covariances(rows, mode)
    curvatures = family.terms(rows.y, eta, True)[2]
    assert curvatures is not None
    exponents = _exponents(family, eta)
    # The first order overshoots where a row is loose, so such a row counts for less.
    if not family.link.linear:
        covariances = damped_where_loose(covariances)
    in_mode = exponents * _leverages(covariances, curvatures[0])
    excess = np.maximum(exponents**2 * covariances[..., 1, 1] / _MOST_VARIANCE, 1.0)
    covariances[..., 1, :] /= np.sqrt(excess)[..., None]
    covariances[..., :, 1] /= np.sqrt(excess)[..., None]
    uphill = family.skew(rows.y, eta, covariances) / -2
    uphill[1] -= in_mode
    return designs.summed(rows, rows.weighted(uphill))


def information_at_mean(
    family: CompoundFamily, mode: Gaussians, shift: Coefficients, designs: Designs, rows: Block
) -> tuple[Information]:
    """Return the rows' information, allowing for the error of their noise.

    If κζ has the variance v, and its mean is δ past its mode, the mean's variance grows by
    exp(2δ + 2v), and its tails are a t's. For those, z² - 1 takes the place of the second 2, which
    gives a Gaussian the same 95% interval to first order.
    """
    eta, covariances = designs.eta(rows, mode.mean), designs.covariances(rows, mode)
    curvatures = family.terms(rows.y, eta, True)[2]
    assert curvatures is not None
    exponents = _exponents(family, eta)
    _adjust(family, eta, curvatures, _leverages(covariances, curvatures[0]), exponents)
    rise = exponents * (designs.eta(rows, mode.mean + shift)[1] - eta[1])
    variances = np.minimum(exponents**2 * covariances[..., 1, 1], 2 * _MOST_VARIANCE)
    factors = np.exp(-np.clip(rise, -1.0, 1.0) - TAILS * variances / 2)
    for (j, k), entry in family.hessian_entries(curvatures).items():
        entry *= factors ** ((j == 0) + (k == 0))
    return (designs.cross(rows, family, curvatures),)
