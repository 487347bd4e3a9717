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

from linbayes.core.families.family import Family
from linbayes.core.integration.rules import hermite
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.rows import LatentRows
from linbayes.core.linalg.arrays import Array, Vector, or_one, row_squares
from linbayes.core.posterior.conditionals import StoredFactors
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.cross import Coefficients

MOST_COEFFICIENTS = 12
SLIGHT = 0.12  # a skewness, which moves the ends of an interval by 1.5% of its width
_BETWEEN, _MOST_AXES = 0.3, 4


def with_skew(rows: LatentRows, family: Family, posterior: Factored) -> Factored:
    """For a model of one predictor, with no groups or smooths."""
    nodes, weights = posterior.gaussians, posterior.weights
    at_nodes, size = family.at(posterior.dispersions[:, None]), nodes.root.shape[2]
    (cumulants,) = rows.total(len(nodes.root) * size, partial(_cumulants, at_nodes, nodes))
    flat = cumulants.reshape(len(weights), size, -1)
    squares, axes = np.linalg.eigh(flat @ flat.swapaxes(1, 2))
    if weights @ np.sqrt(np.abs(squares[:, -1])) < SLIGHT:
        return posterior
    axes = axes[:, :, -_MOST_AXES:].swapaxes(1, 2)
    steps = np.concatenate([axes, -axes], axis=1) * math.sqrt(_BETWEEN * axes.shape[1])
    within = np.eye(size) - _BETWEEN * axes.swapaxes(1, 2) @ axes
    changes, turns = np.linalg.eigh((steps @ flat).reshape(*steps.shape, size) / (3 * _BETWEEN))
    changes = np.clip(changes, -0.8 * (1 - _BETWEEN), 0.8 * (1 - _BETWEEN))
    covariances = within[:, None] + (turns * changes[:, :, None]) @ turns.swapaxes(2, 3)
    shares = np.full(steps.shape[1], 1 / steps.shape[1])
    return split(posterior, nodes, shares, steps, np.linalg.cholesky(covariances))


def split(
    posterior: Factored, nodes: Gaussians, shares: Vector, steps: Array, roots: Array
) -> Factored:
    """With these components in place of each node's Gaussian, in its standard coordinates."""
    mean = Coefficients(
        np.concatenate(nodes.mean.border[:, None] + steps @ nodes.root.swapaxes(1, 2))
    )
    found = Gaussians(mean, np.concatenate(nodes.root[:, None] @ roots), nodes.nest)
    return replace(
        posterior,
        weights=(posterior.weights[:, None] * shares).ravel(),
        dispersions=np.repeat(posterior.dispersions, len(shares)),
        nodes=StoredFactors(found, ()),
    )


def _cumulants(family: Family, nodes: Gaussians, designs: Designs, rows: Block) -> tuple[Array]:
    """By Stein's lemma, which needs only the loss's slope."""
    eta, loadings = designs.eta(rows, nodes.mean), rows.x @ nodes.root
    variances, (points, weights) = row_squares(loadings), hermite(9)
    moved = eta[:, None] + points[:, None, None] * np.sqrt(variances)
    slopes = family.terms(rows.y, moved, False)[1][0]
    third = np.tensordot(weights * (points**2 - 1), slopes, 1) / or_one(variances)
    weighted = loadings * rows.weighted(-third)[:, :, None]
    return (np.einsum("nra,nrb,nrc->nabc", weighted, loadings, loadings, optimize=len(rows) > 50),)
