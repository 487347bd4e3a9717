"""Lowering each level's information until it has the covariance that quadrature found.

A skewed posterior is wider than its expected curvature says. The information is taken along each
level's own effects, so contrasts between the rows of a level keep theirs. Arrays have the shape
(nodes, terms, terms, levels).
"""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Array, Vector, or_one
from linbayes.core.linalg.chains import congruent, identity, product, transposed

_MOST_LOST = 0.95  # of a level's expected information; a bimodal posterior would lose it all
_NEGLIGIBLE = 1e-9  # a variance or an information, beside the prior's 1


def lost_directions(within: Array, prior_root: Array, covariances: Array) -> Array:
    """Return the V for which H - H V VᵀH gives each level's u these covariances.

    `within` is each level's block of H, which may have outer groupings' terms after its own.
    """
    size = prior_root.shape[1]
    information = congruent(prior_root, within[:, :size, :size])
    variances, axes = _eigen(covariances)
    precision = product(axes / np.maximum(variances, _NEGLIGIBLE)[:, None], transposed(axes))
    values, axes = _eigen(information)
    is_seen = values > 1e3 * _NEGLIGIBLE
    whitening = axes * (is_seen / np.sqrt(or_one(np.abs(values))))[:, None]
    lost, axes = _eigen(congruent(whitening, information + identity(size) - precision))
    directions = np.zeros((len(within), within.shape[1], size, within.shape[3]))
    directions[:, :size] = product(
        product(prior_root, whitening), axes * np.sqrt(np.clip(lost, 0.0, _MOST_LOST))[:, None]
    )
    return directions


def log_precision(within: Array, prior_root: Array) -> Vector:
    """Return the sum over the levels of log det(I + LᵀHL), by node."""
    size = prior_root.shape[1]
    precision = congruent(prior_root, within[:, :size, :size]) + identity(size)
    return np.asarray(np.log(_eigen(precision)[0]).sum(axis=(1, 2)))


def _eigen(matrices: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors of each level's symmetric matrix."""
    if matrices.shape[1] == 1:
        return matrices[:, 0], np.ones_like(matrices)
    values, axes = np.linalg.eigh(np.moveaxis(matrices, 3, 1))
    return np.moveaxis(values, 1, 2), np.moveaxis(axes, 1, 3)
