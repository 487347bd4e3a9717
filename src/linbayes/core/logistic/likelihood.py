"""One pass over the rows: the cross-entropy, its gradient and, when asked, its Hessian."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from linbayes.core.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    dense,
    is_sparse,
    log_softmax,
    scale_rows,
    shifted,
)
from linbayes.core.blocks import TILE_CELLS, Block, Source, weighted_sum
from linbayes.core.logistic.quadrature import log_mean_sigmoid, mean_log_loss
from linbayes.core.logistic.scores import score_covariances, score_draws

RowTerms = tuple[Vector, Matrix, Matrix | None]
"""By row: the loss, its derivative in each free score, and the curvature for each class pair."""


@dataclass(frozen=True)
class Likelihood:
    """Coefficients have one row for each free score: its value at the centre, then its slopes.

    The Hessian is a sum over pairs of classes, each a weighted Gram matrix, so nothing cancels.
    """

    source: Source
    coding: Matrix
    centre: Vector
    shift: Vector  # taken from the rows themselves; the rest of the centre is handled by algebra
    rotation: Matrix | None = None  # of ill-conditioned columns; slopes then refer to its output
    root: Matrix | None = None  # if given, the loss is averaged over N(coefficients, root root.T)

    @property
    def shape(self) -> tuple[int, int]:
        n_slopes = len(self.centre) if self.rotation is None else self.rotation.shape[1]
        return self.coding.shape[1], n_slopes + 1

    @cached_property
    def _offset(self) -> Vector:
        offset = self.centre - self.shift
        return offset if self.rotation is None else offset @ self.rotation

    @cached_property
    def _pair_products(self) -> Array:
        first, second = np.triu_indices(len(self.coding), 1)
        gaps = self.coding[first] - self.coding[second]
        return gaps[:, :, None] * gaps[:, None, :]

    def evaluate(
        self, coefficients: Matrix, *, hessian: bool, columns: Indices | None = None
    ) -> tuple[float, Matrix, Matrix | None]:
        """The Hessian covers the intercept and the slopes in `columns`, or all of them."""
        offset = self._offset
        moved = coefficients.copy()
        moved[:, 0] -= coefficients[:, 1:] @ offset
        # The source stays behind: only this small part of the model travels to the rows.
        rows = _Pass(
            self.source.layout.names, self.coding, self.centre, self.shift, self.rotation, self.root
        )
        loss, gradient, grams = self.source.total(partial(rows.sums, moved, hessian, columns))
        gradient[:, 1:] -= gradient[:, :1] * offset
        if not hessian:
            return loss, gradient, None
        if offset.any():
            offset = offset if columns is None else offset[columns]
            grams[:, :, 1:] -= grams[:, :, :1] * offset
            grams[:, 1:] -= grams[:, :1] * offset[:, None]
        if len(self.coding) == 2:
            return loss, gradient, grams[0]
        blocks = np.tensordot(self._pair_products, grams, axes=(0, 0))
        size = blocks.shape[0] * blocks.shape[2]
        return loss, gradient, blocks.transpose(0, 2, 1, 3).reshape(size, size)


@dataclass(frozen=True)
class _Pass:
    names: tuple[str, ...]
    coding: Matrix
    centre: Vector
    shift: Vector
    rotation: Matrix | None
    root: Matrix | None

    def sums(
        self, coefficients: Matrix, hessian: bool, columns: Indices | None, block: Block
    ) -> tuple[float, Matrix, Array]:
        loss, gradient = 0.0, np.zeros_like(coefficients)
        size = coefficients.shape[1] if columns is None else len(columns) + 1
        n_pairs = len(self.coding) * (len(self.coding) - 1) // 2
        grams = np.zeros((n_pairs * hessian, size, size))
        slopes = np.ascontiguousarray(coefficients[:, 1:].T)
        cells = max(2 * TILE_CELLS, 2 * size**2 * hessian)
        width = 0 if self.root is None else self.root.shape[1] * len(coefficients)
        with np.errstate(invalid="ignore", over="ignore"):
            for span, tile in block.tiles(cells, width=width):
                x = shifted(tile, self.shift)
                x = x if self.rotation is None else x @ self.rotation
                scores = (x @ slopes).T + coefficients[:, :1]
                losses, pulls, curvatures = self._terms(scores, block.y[span], tile, hessian)
                weight = block.weight_of(span)
                loss += weighted_sum(losses, weight)
                pulls = pulls if weight is None else pulls * weight
                gradient[:, 0] += pulls.sum(axis=1)
                gradient[:, 1:] += pulls @ x
                if curvatures is not None:
                    curvatures = curvatures if weight is None else curvatures * weight
                    _add_grams(grams, x if columns is None else x[:, columns], curvatures)
        if not np.isfinite(gradient).all():
            block.reject_non_finite(self.names)
        return float(loss), gradient, grams

    def _terms(self, scores: Matrix, y: Indices, tile: Rows, hessian: bool) -> RowTerms:
        binary = len(self.coding) == 2
        if self.root is None:
            return (
                _binary(scores[0], y, hessian)
                if binary
                else _softmax(self.coding, scores, y, hessian)
            )
        covariances = score_covariances(tile, self.centre, self.root)
        if binary:
            return _mean_binary(scores[0], covariances[:, 0, 0], y, hessian)
        return _mean_softmax(self.coding, scores, covariances, y, hessian)


def _add_grams(grams: Array, x: Rows, curvatures: Matrix) -> None:
    edges = curvatures @ x
    grams[:, 0, 0] += curvatures.sum(axis=1)
    grams[:, 0, 1:] += edges
    grams[:, 1:, 0] += edges
    buffer = None if is_sparse(x) else np.empty_like(x)
    for gram, roots in zip(grams, np.sqrt(curvatures), strict=True):
        scaled = scale_rows(x, roots) if buffer is None else np.multiply(x, roots[:, None], buffer)
        gram[1:, 1:] += dense(scaled.T @ scaled)


def _binary(score: Vector, y: Indices, hessian: bool) -> RowTerms:
    sign = 1.0 - 2.0 * y
    against = score * sign
    small = np.exp(-np.abs(against))
    large = 1 / (1 + small)
    wrong = np.where(against > 0, large, small * large)
    loss = np.log1p(small) + np.maximum(against, 0.0)
    return loss, (wrong * sign)[None], (small * large * large)[None] if hessian else None


def _softmax(coding: Matrix, free_scores: Matrix, y: Indices, hessian: bool) -> RowTerms:
    scores = coding @ free_scores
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
    pulls = coding.T @ p
    if not hessian:
        return loss, pulls, None
    p[own] = own_p * inverse
    first, second = np.triu_indices(len(coding), 1)
    return loss, pulls, p[first] * p[second]


def _mean_binary(score: Vector, variance: Vector, y: Indices, hessian: bool) -> RowTerms:
    sign = 1.0 - 2.0 * y
    log_wrong, rate, _ = log_mean_sigmoid(score * sign, variance)
    wrong = np.exp(log_wrong)
    curvature = (wrong * np.maximum(rate, 0.0))[None] if hessian else None
    return mean_log_loss(-score * sign, variance), (wrong * sign)[None], curvature


def _mean_softmax(
    coding: Matrix, scores: Matrix, covariances: Array, y: Indices, hessian: bool
) -> RowTerms:
    first, second = np.triu_indices(len(coding), 1)
    loss, pulls = np.empty(len(y)), np.empty((len(y), len(coding)))
    curvatures = np.empty((len(y), len(first)))
    for rows, draws in score_draws(scores.T, covariances, coding, 512):
        log_p = log_softmax(draws, axis=1)
        loss[rows] = -log_p[np.arange(len(rows)), y[rows]].mean(axis=1)
        p = np.exp(log_p)
        pulls[rows] = p.mean(axis=2)
        curvatures[rows] = (p @ p.transpose(0, 2, 1))[:, first, second] / p.shape[2]
    pulls[np.arange(len(y)), y] -= 1.0
    return loss, (pulls @ coding).T, curvatures.T if hessian else None


def needed_shift(centre: Vector, sd: Vector, *, everything: bool) -> Vector:
    """Rows are shifted only where an offset would cost digits, since shifting copies them."""
    large = np.abs(centre) > 20 * sd
    return centre if everything and large.any() else np.where(large, centre, 0.0)
