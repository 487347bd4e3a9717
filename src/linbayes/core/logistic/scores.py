"""Class scores: how coefficients code them, and how uncertain each row's are."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from scipy.linalg import block_diag

from linbayes.core.arrays import Array, Indices, Matrix, Rows, Vector, affine
from linbayes.core.points import normal_points

_SETTLED = 0.02  # below this score variance, a few points integrate to 1e-5


def class_coding(n_classes: int) -> Matrix:
    """Scores = coding @ free scores. Any two classes are one unit apart, so all are alike."""
    if n_classes == 2:
        return np.array([[0.0], [1.0]])
    steps = np.arange(1, n_classes)
    helmert = np.triu(np.full((n_classes, n_classes - 1), -1.0))
    helmert[steps, steps - 1] = steps
    coding: Matrix = helmert / np.sqrt(2 * steps * (steps + 1))
    return coding


def for_each_score(root: Matrix, n_scores: int) -> Matrix:
    return root if n_scores == 1 else block_diag(*[root] * n_scores)


def score_covariances(x: Rows, centre: Vector, root: Matrix) -> Array:
    """The covariance of each row's free scores, given a root of the coefficients' covariance."""
    by_score = root.reshape(-1, len(centre) + 1, root.shape[1])
    z = np.stack([affine(x, centre, part) for part in by_score], axis=1)
    if len(by_score) == 1:
        return np.asarray(np.einsum("nij,nij->ni", z, z))[:, :, None]
    return z @ z.transpose(0, 2, 1)


def score_draws(
    means: Matrix, covariances: Array, coding: Matrix, n_points: int, *, few: bool = True
) -> Iterator[tuple[Indices, Array]]:
    """Runs of rows, and their class scores at fixed points: shape (rows, classes, points).

    Points meet the classes in order of mean score, so a class's label plays no part. With `few`,
    rows whose scores are nearly certain get fewer points, which is enough for an average.
    """
    n_classes = len(coding)
    scores = means @ coding.T
    order = np.argsort(-scores, axis=1, kind="stable")
    gaps = coding[order[:, 1:]] - coding[order[:, :1]]
    covariance = gaps @ covariances @ gaps.transpose(0, 2, 1)
    size = np.trace(covariance, axis1=1, axis2=2)
    jitter = (1e-13 * size + 1e-300)[:, None, None] * np.eye(n_classes - 1)
    roots = np.zeros((len(means), n_classes, n_classes - 1))
    roots[np.arange(len(means))[:, None], order[:, 1:]] = np.linalg.cholesky(covariance + jitter)
    for chosen, count in ((size <= _SETTLED, 32 if few else n_points), (size > _SETTLED, n_points)):
        rows, points = np.flatnonzero(chosen), normal_points(count, n_classes - 1)
        step = math.ceil(2**17 / points.size)
        for start in range(0, len(rows), step):
            run = rows[start : start + step]
            yield run, scores[run, :, None] + roots[run] @ points.T
