"""Coefficients for several predictors at once, flattened one predictor after another."""

from __future__ import annotations

import numpy as np
from scipy.linalg import block_diag

from linbayes.core.linalg.arrays import Array, Matrix, Rows, Vector, affine


def for_each_predictor(root: Matrix, n_predictors: int) -> Matrix:
    """Return the root for independent predictors that each have this one."""
    return root if n_predictors == 1 else block_diag(*[root] * n_predictors)


def eta_covariances(x: Rows, centre: Vector, root: Matrix) -> Array:
    """Return each row's predictors' covariance, given a root of that of the coefficients."""
    by_predictor = root.reshape(-1, len(centre) + 1, root.shape[1])
    z = np.stack([affine(x, centre, part) for part in by_predictor], axis=1)
    if len(by_predictor) == 1:
        return np.asarray(np.einsum("nij,nij->ni", z, z))[:, :, None]
    return z @ z.transpose(0, 2, 1)
