"""Moving the Laplace approximation from the posterior's mode towards its mean.

With S for Laplace's covariance and H(β) for the loss's Hessian, to first order

    mean = mode - S ∇ trace(H(β) S) / 2,

where S is held fixed in the gradient. That is one Newton step on the loss averaged over N(β, S).
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Vector, or_one
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Gaussians, Step
from linbayes.core.families.family import Averageable, Family, RowTerms
from linbayes.core.families.joint import has_noise
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.strategy import Strategy
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.leverage import information_at_mean, towards_mean
from linbayes.core.latent.newton import find_mode
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.latent.variational import closest_gaussian
from linbayes.core.summaries.blocks import Block

_NEAR = 5e-7  # a gain in log density, which is 0.001 sd; the last step leaves about its square


def corrected(
    rows: LatentRows, family: Family, dispersions: Vector, mode: Solution, strategy: Strategy
) -> Solution:
    """Return the mode plus the first-order effect of the likelihood's skew.

    That overshoots where rows' predictors are loose. If the strategy mends that, a model of several
    classes then takes the closest Gaussian, and any other the least expected loss under N(mean, S).
    If it doesn't, rows are `damped_where_loose`.
    """
    factor = mode.factor
    at_nodes = family.at(dispersions[:, None])
    work = partial(skew_gradient, at_nodes, mode.gaussians, strategy.mends_overshoot)
    (gradient,) = rows.total(len(dispersions), work)
    step = factor.solve(gradient)
    overshoots = strategy.mends_overshoot and step.squared_length[0] > strategy.longest_correction
    if overshoots and isinstance(family, Softmax):
        return closest_gaussian(rows, family, mode, _growth(mode, step))
    point = mode.point + step.move
    if overshoots:
        terms = partial(_averaged, cast(Averageable, family), mode.gaussians)
        point = find_mode(rows, family, dispersions, factor.roots, point, _NEAR, terms=terms).point
    # These sites have that mean, and the evidence that the mode's had.
    moved = gradient.dot(mode.gaussians.mean) + step.squared_length / 2
    sites = Sites(mode.sites.cross, mode.sites.natural + gradient, mode.sites.constant - moved)
    information = None
    if has_noise(at_nodes):
        shift = factor.prior.coefficients(step.move)
        at_mean = partial(information_at_mean, at_nodes, mode.gaussians, shift)
        (information,) = rows.total(len(dispersions), at_mean)
    return replace(mode, sites=sites, point=point, information=information)


def _growth(mode: Solution, step: Step) -> float:
    """Return the multiple of the mode that a correction comes nearest to, from 1 to 2."""
    along = step.move.dot(mode.point) / or_one(mode.point.squared_length)
    return 1 + float(np.clip(along[0], 0.0, 1.0))


def closest_if_separated(
    rows: LatentRows, family: Softmax, mode: Solution, strategy: Strategy
) -> Solution | None:
    """Return the closest Gaussian at one node, if the columns nearly separate the classes."""
    (gradient,) = rows.total(1, partial(skew_gradient, family, mode.gaussians, True))
    step = mode.factor.solve(gradient)
    if mode.factor.marginal_distance(step.move)[0] <= strategy.longest_correction:
        return None
    return closest_gaussian(rows, family, mode, _growth(mode, step))


def skew_gradient(
    family: Family, gaussians: Gaussians, whole: bool, designs: Designs, rows: Block
) -> tuple[Coefficients]:
    """Return minus half the gradient of trace(Hessian @ S), with the covariance S held fixed.

    Unless it is to be `whole`, a row whose predictor is loose counts for less.
    """
    if has_noise(family):
        return (towards_mean(family, gaussians, designs, rows),)
    return (designs.skew_gradient(rows, family, gaussians, whole),)


def _averaged(
    family: Averageable, gaussians: Gaussians, designs: Designs, rows: Block, eta: Array
) -> RowTerms:
    """Return the loss's derivatives averaged over each row's Gaussian, and zeros for the loss."""
    gradient, curvatures = family.mean_terms(rows.y, eta, designs.covariances(rows, gaussians))
    return np.zeros(eta.shape[1:]), gradient, curvatures
