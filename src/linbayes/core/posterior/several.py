"""This module handles K predictors that share one formula, with their coefficients end to end."""

from __future__ import annotations

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Array, Matrix, Rows, Vector, affine


def for_each_predictor(root: Matrix, n_predictors: int) -> Matrix:
    """Return the block-diagonal covariance root of independent predictors with this root each."""
    return root if n_predictors == 1 else block_diag(*[root] * n_predictors)


def eta_covariances(x: Rows, centre: Vector, root: Matrix) -> Array:
    """Return the covariance of each row's linear predictors: shape (rows, K, K).

    `root` is a root of the coefficients' covariance, with shape (K × (1 + slopes), any).
    """
    by_predictor = root.reshape(-1, len(centre) + 1, root.shape[1])
    loadings = np.stack([affine(x, centre, part) for part in by_predictor], axis=1)
    if len(by_predictor) == 1:
        return np.asarray(np.einsum("nij,nij->ni", loadings, loadings))[:, :, None]
    return loadings @ loadings.transpose(0, 2, 1)
