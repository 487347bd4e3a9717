"""More than two classes, coded so that any two are one unit apart and so all are alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import helmert

from linbayes.core.families.binomial import Binomial
from linbayes.core.families.family import Family, RowTerms
from linbayes.core.integration.points import normal_points
from linbayes.core.linalg.arrays import Array, Indices, Matrix, log_softmax

_SETTLED = 0.02  # below this score variance, a few points integrate to 1e-5


@dataclass(frozen=True, eq=False)
class Softmax(Family):
    coding: Matrix  # class scores = coding @ free scores

    counts = True
    ratio = "odds_ratio"

    def means(self, scores: Array) -> Array:
        return np.exp(log_softmax(np.tensordot(self.coding, scores, axes=1), axis=0))

    def mean_derivatives(self, scores: Matrix, covariances: Array) -> tuple[Array, Matrix]:
        p, gaps, variances = self._gaps(scores, covariances)
        rises = p * (variances - (p * variances).sum(axis=1, keepdims=True)) / 2
        return (p[:, :, None] * gaps).transpose(1, 2, 0), rises.T

    def _gaps(self, scores: Matrix, covariances: Array) -> tuple[Matrix, Array, Matrix]:
        """By row and class: the probability, the score less the average one, and its variance."""
        p = self.means(scores).T
        gaps = self.coding - (p @ self.coding)[:, None, :]
        return p, gaps, ((gaps @ covariances) * gaps).sum(axis=2)

    @cached_property
    def couplings(self) -> Array:
        """One for each pair of classes, so that the Hessian is a sum in which nothing cancels."""
        first, second = np.triu_indices(len(self.coding), 1)
        gaps = self.coding[first] - self.coding[second]
        return gaps[:, :, None] * gaps[:, None, :]

    def terms(self, y: Indices, scores: Matrix, hessian: bool) -> RowTerms:
        scores = self.coding @ scores
        scores -= scores.max(axis=0)
        own = y, np.arange(len(y))
        own_score = scores[own]
        p = np.exp(scores, out=scores)
        own_p = p[own]
        p[own] = 0.0
        others = p.sum(axis=0)
        loss = np.log1p(others + (own_p - 1)) - own_score
        inverse = 1 / (others + own_p)
        p *= inverse
        p[own] = -others * inverse
        pulls = self.coding.T @ p
        if not hessian:
            return loss, pulls, None
        p[own] = own_p * inverse
        first, second = np.triu_indices(len(self.coding), 1)
        return loss, pulls, p[first] * p[second]

    def mean_terms(self, y: Indices, scores: Matrix, covariances: Array, hessian: bool) -> RowTerms:
        first, second = np.triu_indices(len(self.coding), 1)
        loss, pulls = np.empty(len(y)), np.empty((len(y), len(self.coding)))
        curvatures = np.empty((len(y), len(first)))
        for rows, draws in score_draws(scores.T, covariances, self.coding, 512):
            log_p = log_softmax(draws, axis=1)
            loss[rows] = -log_p[np.arange(len(rows)), y[rows]].mean(axis=1)
            p = np.exp(log_p)
            pulls[rows] = p.mean(axis=2)
            curvatures[rows] = (p @ p.transpose(0, 2, 1))[:, first, second] / p.shape[2]
        pulls[np.arange(len(y)), y] -= 1.0
        return loss, (pulls @ self.coding).T, curvatures.T if hessian else None

    def skew(self, y: Indices, scores: Matrix, covariances: Array) -> Matrix:
        p, gaps, variances = self._gaps(scores, covariances)
        return ((p * variances)[:, :, None] * gaps).sum(axis=1).T

    def log_likelihood(self, y: Indices, scores: Array) -> Matrix:
        by_class = np.tensordot(self.coding, scores, axes=1)
        by_class -= by_class.max(axis=0)
        return by_class[y, np.arange(len(y))] - np.log(np.exp(by_class).sum(axis=0))


def class_family(n_classes: int) -> Binomial | Softmax:
    return Binomial() if n_classes == 2 else Softmax(-helmert(n_classes).T / math.sqrt(2))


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
