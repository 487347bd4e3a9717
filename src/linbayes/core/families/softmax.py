"""More than two classes, coded so that any two are one unit apart and so all are alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from scipy.linalg import helmert

from linbayes.common.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    dense,
    gram,
    is_sparse,
    log_softmax,
    log_sum_exp,
)
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.family import EvidenceDerivatives, Family, Responses, RowTerms
from linbayes.core.families.links import LOGIT, Link
from linbayes.core.families.probability_link import ProbabilityLink
from linbayes.core.families.response import CLASS
from linbayes.core.integration.points import normal_points

_MANY_CLASSES, FEW_POINTS_BELOW = 20, 4.0
# Up to each total variance of η, this many points give probabilities to 5e-4.
_ENOUGH_POINTS = [(0.02, 32), (0.7, 128), (1.4, 256), (FEW_POINTS_BELOW, 1024)]
_POINTS_IN_A_FIT = 256
_MANY_PAIRS = 15  # of classes, from which their Gram matrices are quicker all at once


@dataclass(frozen=True, eq=False)
class Softmax(Family):
    """The multinomial logit, in which the classes' probabilities are softmax(coding @ η).

    A row's Hessian is the sum over pairs of classes of p p' (c - c')(c - c')ᵀ, for their codes c.
    So its curvatures are the products p p'.
    """

    coding: Matrix  # the classes' η = coding @ the free predictors; if square, the identity
    link: Link = field(default=LOGIT, kw_only=True)  # of any two classes' shares

    links = (LOGIT,)
    response = CLASS

    def link_variance(self, eta: Array) -> float:
        return LOGIT.latent_variance

    def starting_eta(self, y: Responses) -> Array:
        return np.zeros((self.n_predictors, len(y)))

    def means(self, eta: Array) -> Array:
        """Return the classes' probabilities, on the first axis."""
        by_class = np.tensordot(self.coding, eta, axes=1)
        by_class -= by_class.max(axis=0)
        return np.divide(np.exp(by_class, out=by_class), by_class.sum(axis=0), out=by_class)

    def mean_derivatives(self, eta: Matrix, covariances: Array) -> tuple[Array, Matrix]:
        """Return the probabilities' gradients in η, and the second-order rise in their means.

        The shapes are (classes, predictors, rows) and (classes, rows).
        """
        p, gaps, variances = self._gaps(eta, covariances)
        rises = p * (variances - (p * variances).sum(axis=1, keepdims=True)) / 2
        return (p[:, :, None] * gaps).transpose(1, 2, 0), rises.T

    def _gaps(self, eta: Matrix, covariances: Array) -> tuple[Matrix, Array, Matrix]:
        """Return by row and class p, the code less the mean code, and the variance of that @ η."""
        p = self.means(eta).T
        gaps = self.coding - (p @ self.coding)[:, None, :]
        return p, gaps, ((gaps @ covariances) * gaps).sum(axis=2)

    @property
    def n_predictors(self) -> int:
        return self.coding.shape[1]

    @cached_property
    def _pairs(self) -> tuple[Indices, ...]:
        return np.triu_indices(len(self.coding), 1)

    @property
    def many_classes(self) -> bool:
        """Whether a row's curvatures are its probabilities, and not their products by pairs."""
        return len(self.coding) > _MANY_CLASSES

    def uncoded(self) -> tuple[Family, Matrix]:
        """Return the same family with a predictor for each class, and the map to those."""
        return replace(self, coding=np.eye(len(self.coding))), self.coding

    def by_pairs(self) -> Softmax:
        """Return the same family, with a curvature for each pair of classes however many."""
        return _ByPairs(self.coding)

    def rough(self) -> Family:
        """Return the same loss, with a cheap Hessian that is good enough to steer by."""
        return _ClassByClass(self.coding)

    def grams(self, x: Rows, curvatures: Matrix, weight: Vector | None) -> Array:
        """Return a Gram matrix for each pair of classes, so that nothing cancels in their sum."""
        first, second = self._pairs
        row_weight = 1.0 if weight is None else weight
        if not self.many_classes and (len(first) < _MANY_PAIRS or is_sparse(x)):
            return np.array([gram(x, of_pair * row_weight) for of_pair in curvatures])
        if not self.many_classes:
            return _grams_at_once(x, curvatures * row_weight)
        columns, products = _by_class_and_column(x, curvatures, weight)
        by_class = (products @ products.T).reshape(len(curvatures), len(columns), -1, len(columns))
        return by_class[first, :, second]

    def _in_predictors(self, by_pair: Matrix) -> Array:
        """Return the sum over the pairs of weight x gap x gap, for each column of weights.

        The result has shape (predictors, predictors, columns).
        """
        n_classes = len(self.coding)
        first, second = self._pairs
        by_class = np.zeros((n_classes, n_classes, by_pair.shape[1]))
        by_class[first, second] = by_class[second, first] = -by_pair
        np.einsum("iin->in", by_class)[:] = -by_class.sum(axis=0)
        halfway = self.coding.T @ by_class.reshape(n_classes, -1)
        return self.coding.T @ halfway.reshape(self.n_predictors, n_classes, -1)

    def hessian(self, grams: Array) -> Matrix:
        count, width = self.n_predictors, grams.shape[1]
        blocks = self._in_predictors(grams.reshape(len(grams), -1))
        return blocks.reshape(count, count, width, width).swapaxes(1, 2).reshape(count * width, -1)

    def row_hessians(self, curvatures: Matrix) -> Array:
        first, second = self._pairs
        by_pair = curvatures[first] * curvatures[second] if self.many_classes else curvatures
        return self._in_predictors(by_pair).transpose(2, 0, 1)

    def hessian_entries(self, curvatures: Array) -> dict[tuple[int, int], Array]:
        whole = self.row_hessians(curvatures.reshape(len(curvatures), -1))
        pairs = combinations_with_replacement(range(self.n_predictors), 2)
        return {(j, k): whole[:, j, k].reshape(curvatures.shape[1:]) for j, k in pairs}

    def terms(self, y: Indices, eta: Array, hessian: bool) -> RowTerms:
        shape = eta.shape[1:]
        loss, gradient, curvatures = self._terms(*_flat(y, eta), hessian)
        if curvatures is not None:
            curvatures = curvatures.reshape(-1, *shape)
        return loss.reshape(shape), gradient.reshape(-1, *shape), curvatures

    def _terms(self, y: Indices, eta: Matrix, hessian: bool) -> RowTerms:
        """Return `terms` for flat rows. The other classes are summed apart, to keep digits."""
        coded = self.n_predictors < len(self.coding)
        eta = self.coding @ eta if coded else eta
        eta = eta - eta.max(axis=0)
        observed = y, np.arange(len(y))
        observed_eta = eta[observed]
        p = np.exp(eta, out=eta)
        observed_p = p[observed]
        p[observed] = 0.0
        others = p.sum(axis=0)
        loss = np.log1p(others + (observed_p - 1)) - observed_eta
        inverse = 1 / (others + observed_p)
        p *= inverse
        p[observed] = -others * inverse
        if not hessian:
            return loss, self.coding.T @ p if coded else p, None
        gradients = self.coding.T @ p if coded else p.copy()
        p[observed] = observed_p * inverse
        first, second = self._pairs
        return loss, gradients, p if self.many_classes else p[first] * p[second]

    def averaged_terms(
        self, y: Indices, eta: Matrix, covariances: Array, ranked_by: Matrix
    ) -> tuple[Vector, Matrix, Matrix]:
        """Return the loss, its gradient and the curvatures by pair, averaged over Gaussian η.

        The points meet the classes in the order of `ranked_by`, another η. While that is held, the
        averages are smooth in the mean and the covariance.
        """
        first, second = self._pairs
        loss = np.empty(len(y))
        means, products = np.empty((len(y), len(self.coding))), np.empty((len(y), len(first)))
        for rows, draws in eta_draws(
            eta.T, covariances, self.coding, _POINTS_IN_A_FIT, ranked_by=ranked_by.T
        ):
            draws -= draws.max(axis=1, keepdims=True)
            observed_eta = draws[np.arange(len(rows)), y[rows]].mean(axis=1)
            p = np.exp(np.maximum(draws, -300.0, out=draws), out=draws)
            totals = p.sum(axis=1, keepdims=True)
            p /= totals
            loss[rows], means[rows] = (
                np.log(totals).mean(axis=(1, 2)) - observed_eta,
                p.mean(axis=2),
            )
            products[rows] = (p @ p.transpose(0, 2, 1))[:, first, second] / p.shape[2]
        means[np.arange(len(y)), y] -= 1.0
        return loss, (means @ self.coding).T, products.T

    def cumulants(self, eta: Matrix, loadings: Array, weight: Vector) -> tuple[Array, float]:
        """Return the loss's third derivatives, and its fourth traced twice, summed over the rows.

        `loadings` has shape (rows, predictors, coordinates).
        """
        p = self.means(eta).T
        gaps = (self.coding - (p @ self.coding)[:, None, :]) @ loadings
        inner = gaps @ gaps.swapaxes(1, 2)
        lengths = np.einsum("nkk->nk", inner)
        fourth = (p * lengths**2).sum(axis=1) - (p * lengths).sum(axis=1) ** 2
        fourth -= 2 * np.einsum("nj,njk,nk->n", p, inner**2, p)
        flat = gaps.reshape(-1, gaps.shape[2])
        weighted = flat.T * (p * weight[:, None]).ravel()
        return np.array([(weighted * column) @ flat for column in flat.T]), float(weight @ fourth)

    def skew(self, y: Indices, eta: Matrix, covariances: Array) -> Matrix:
        by_row = covariances.reshape(-1, *covariances.shape[-2:])
        p, gaps, variances = self._gaps(eta.reshape(len(eta), -1), by_row)
        return ((p * variances)[:, :, None] * gaps).sum(axis=1).T.reshape(eta.shape)

    def evidence_derivatives(self, y: Indices, eta: Array) -> EvidenceDerivatives:
        """Return minus the third central moments of the classes' codes, and no dispersion's."""
        p = np.moveaxis(self.means(eta), 0, -1)
        gaps = self.coding - (p @ self.coding)[..., None, :]
        third = -np.einsum("...c,...ci,...cj,...ck->...ijk", p, gaps, gaps, gaps)
        return EvidenceDerivatives(
            log_density_in_dispersion=np.zeros(third.shape[:-3]),
            gradient_in_dispersion=np.zeros(third.shape[:-2]),
            hessian_in_dispersion=np.zeros(third.shape[:-1]),
            hessian_in_eta=third,
        )

    def log_likelihood(self, y: Indices, eta: Array) -> Matrix:
        by_class = np.tensordot(self.coding, eta, axes=1)
        by_class -= by_class.max(axis=0)
        return by_class[y, :, np.arange(len(y))].T - np.log(np.exp(by_class).sum(axis=0))


def _flat(y: Indices, eta: Array) -> tuple[Indices, Matrix]:
    """Flatten η of shape (predictors, nodes, rows), and repeat the responses to match."""
    return y if eta[0].size == len(y) else np.tile(y, eta.shape[1]), eta.reshape(len(eta), -1)


class _ByPairs(Softmax):
    """A softmax that has a curvature for each pair of classes, however many they are."""

    many_classes = False


class _ClassByClass(Softmax):
    """A softmax whose Hessian leaves out products of two probabilities, small among many."""

    def grams(self, x: Rows, curvatures: Matrix, weight: Vector | None) -> Array:
        columns, products = _by_class_and_column(x, curvatures * (1 - curvatures), weight)
        return (products @ columns.T).reshape(len(curvatures), len(columns), -1)

    def hessian(self, grams: Array) -> Matrix:
        blocks = (self.coding.T * grams.transpose(1, 2, 0)[:, :, None]) @ self.coding
        return blocks.transpose(2, 0, 3, 1).reshape(self.n_predictors * grams.shape[1], -1)


def _grams_at_once(x: Matrix, weights: Matrix) -> Array:
    """Return `gram` for each row of weights, from one product with the columns' own products."""
    columns = np.vstack([np.ones(len(x)), x.T])
    grams = np.empty((len(weights), len(columns), len(columns)))
    for j, column in enumerate(columns):
        grams[:, j, j:] = grams[:, j:, j] = weights @ (column * columns[j:]).T
    return grams


def _by_class_and_column(x: Rows, values: Matrix, weight: Vector | None) -> tuple[Matrix, Matrix]:
    """Return the columns of √weight × [1, x] as rows, and each class's values times each."""
    columns = np.vstack([np.ones(x.shape[0]), dense(x).T])
    columns = np.ascontiguousarray(columns if weight is None else columns * np.sqrt(weight))
    return columns, (np.ascontiguousarray(values)[:, None, :] * columns).reshape(-1, x.shape[0])


def class_family(n_classes: int, link: ProbabilityLink = LOGIT) -> Binomial | Softmax:
    """Return the family of this many classes, in Helmert's coding if over two."""
    if n_classes == 2:
        return Binomial(link=link)
    return Softmax(-helmert(n_classes).T / math.sqrt(2), link=link)


def ranked_classes(
    means: Matrix, covariances: Array, coding: Matrix, ranked_by: Matrix | None = None
) -> tuple[Matrix, Indices, Array]:
    """Return each row's classes' mean η, their order from the highest down, and a covariance.

    That is of the others' η less the first's, in that order.
    """
    eta = means @ coding.T
    eta -= eta.max(axis=1, keepdims=True)
    order = np.argsort(-(eta if ranked_by is None else ranked_by @ coding.T), axis=1, kind="stable")
    gaps = coding[order[:, 1:]] - coding[order[:, :1]]
    return eta, order, gaps @ covariances @ gaps.transpose(0, 2, 1)


def eta_draws(
    means: Matrix,
    covariances: Array,
    coding: Matrix,
    n_points: int,
    *,
    few_below: float = FEW_POINTS_BELOW,
    ranked_by: Matrix | None = None,
) -> Iterator[tuple[Indices, Array]]:
    """Yield runs of rows, and their classes' η at fixed points: (rows, classes, points).

    Points meet the classes in order of mean η, or of other means that they are `ranked_by`, so a
    class's label plays no part. Rows whose η has a total variance under `few_below` get fewer
    points, enough for an average.
    """
    n_classes = len(coding)
    eta, order, covariance = ranked_classes(means, covariances, coding, ranked_by)
    size = np.trace(covariance, axis1=1, axis2=2)
    jitter = (1e-13 * size + 1e-300)[:, None, None] * np.eye(n_classes - 1)
    roots = np.zeros((len(means), n_classes, n_classes - 1))
    roots[np.arange(len(means))[:, None], order[:, 1:]] = np.linalg.cholesky(covariance + jitter)
    limits, counts = zip(*_ENOUGH_POINTS, (math.inf, n_points), strict=True)
    tiers = np.searchsorted(limits[:-1], size)
    tiers[size > few_below] = len(limits) - 1
    for tier in np.unique(tiers):
        rows = np.flatnonzero(tiers == tier)
        points = normal_points(min(counts[tier], n_points), n_classes - 1)
        step = math.ceil(2**16 / points.size)
        for start in range(0, len(rows), step):
            run = rows[start : start + step]
            moves = roots[run].reshape(-1, n_classes - 1) @ points.T
            moves += eta[run].reshape(-1, 1)
            yield run, moves.reshape(len(run), n_classes, -1)


def log_mean_softmax(draws: Array) -> Matrix:
    """Return the log of each class's mean probability over the points of `eta_draws`."""
    p = np.exp(draws if draws.max() < 300 else draws - draws.max(axis=1, keepdims=True))
    means = (p @ (1 / p.sum(axis=1))[:, :, None])[:, :, 0] / p.shape[2]
    logs, tiny = np.log(np.maximum(means, 1e-280)), means.min(axis=1) < 1e-280
    if tiny.any():
        logs[tiny] = log_sum_exp(log_softmax(draws[tiny], axis=1))
    return log_softmax(logs)
