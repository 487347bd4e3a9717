"""Giving a small posterior its skew, by splitting each node's Gaussian into a few.

Where z is standard normal under a node's Gaussian, the posterior's third cumulants T are about
minus the loss's mean third derivatives. Components at ξ = ± a step on each axis, with Cov ξ = b I
and a covariance of (1 - b) I + T[ξ] / 3b, have those cumulants and the node's first two.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Array, Vector, or_one, row_squares
from linbayes.core.factors.dense import plain_gaussians
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.families.family import Family
from linbayes.core.integration.rules import hermite
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.rows import LatentRows
from linbayes.core.posterior.conditionals import StoredFactors
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.summaries.blocks import Block

SLIGHT = 0.12  # a skewness, which moves the ends of an interval by 1.5% of its width
_BETWEEN = 0.3  # b: the share of an axis's variance that lies between the components
_MOST_AXES = 4  # each adds two components


def with_skew(
    rows: LatentRows, family: Family, posterior: GaussianMixture
) -> GaussianMixture | None:
    """Split each node along its most skewed axes, or return None if the skew is slight.

    The model has one predictor, and no groups or smooths.
    """
    nodes, weights = posterior.gaussians, posterior.weights
    at_nodes = family.at(posterior.dispersions[:, None])
    size = posterior.plain_roots.shape[2]
    (cumulants,) = rows.total(nodes.n_nodes * size, partial(_cumulants, at_nodes, nodes))
    flat = cumulants.reshape(len(weights), size, -1)
    squares, axes = np.linalg.eigh(flat @ flat.swapaxes(1, 2))
    if weights @ np.sqrt(np.abs(squares[:, -1])) < SLIGHT:
        return None
    axes = axes[:, :, -_MOST_AXES:].swapaxes(1, 2)
    steps = np.concatenate([axes, -axes], axis=1) * math.sqrt(_BETWEEN * axes.shape[1])
    within = np.eye(size) - _BETWEEN * axes.swapaxes(1, 2) @ axes
    changes, turns = np.linalg.eigh((steps @ flat).reshape(*steps.shape, size) / (3 * _BETWEEN))
    # This keeps each component's covariance positive definite.
    changes = np.clip(changes, -0.8 * (1 - _BETWEEN), 0.8 * (1 - _BETWEEN))
    covariances = within[:, None] + (turns * changes[:, :, None]) @ turns.swapaxes(2, 3)
    shares = np.full(steps.shape[1], 1 / steps.shape[1])
    return split(posterior, posterior.plain_roots, shares, steps, np.linalg.cholesky(covariances))


def split(
    posterior: GaussianMixture, node_roots: Array, shares: Vector, steps: Array, roots: Array
) -> GaussianMixture:
    """Put several components in place of each node's Gaussian, mean + node_root @ z.

    In z, they have the means `steps` and the covariance roots `roots`, and `shares` of the weight.
    """
    means = posterior.gaussians.mean.flat[:, None] + steps @ node_roots.swapaxes(1, 2)
    components = plain_gaussians(np.concatenate(means), np.concatenate(node_roots[:, None] @ roots))
    return replace(
        posterior,
        weights=(posterior.weights[:, None] * shares).ravel(),
        dispersions=np.repeat(posterior.dispersions, len(shares)),
        nodes=StoredFactors(components, ()),
    )


def _cumulants(family: Family, nodes: Gaussians, designs: Designs, rows: Block) -> tuple[Array]:
    """Return T, of shape (nodes, z, z, z), from some rows.

    By Stein's lemma, the mean third derivative of a row's loss is E[(Z² - 1) slope(η + sZ)] / s²,
    so only the slope is needed.
    """
    eta = designs.eta(rows, nodes.mean)
    loadings = rows.x @ nodes.plain_root(designs.width)
    variances = row_squares(loadings)
    points, weights = hermite(9)
    moved = eta[:, None] + points[:, None, None] * np.sqrt(variances)
    slopes = family.terms(rows.y, moved, False)[1][0]
    third = np.tensordot(weights * (points**2 - 1), slopes, 1) / or_one(variances)
    weighted = loadings * rows.weighted(-third)[:, :, None]
    return (np.einsum("nra,nrb,nrc->nabc", weighted, loadings, loadings, optimize=len(rows) > 50),)
