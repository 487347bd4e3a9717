"""One pass over the rows: a family's loss, its gradient and, when asked, its Hessian."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from linbayes.core.families.family import Family, RowTerms
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    dense,
    is_sparse,
    scale_rows,
    shifted,
)
from linbayes.core.posterior.scores import score_covariances
from linbayes.core.summaries.blocks import TILE_CELLS, Block, Source, weighted_sum


@dataclass(frozen=True)
class Likelihood:
    """Coefficients have one row for each score: its value at the centre, then its slopes.

    It holds no rows, so that it alone travels to them.
    """

    family: Family
    names: tuple[str, ...]
    centre: Vector
    shift: Vector  # taken from the rows themselves; the rest of the centre is handled by algebra
    rotation: Matrix | None = None  # of ill-conditioned columns; slopes then refer to its output
    root: Matrix | None = None  # if given, the loss is averaged over N(coefficients, root root.T)

    @cached_property
    def shape(self) -> tuple[int, int]:
        n_slopes = len(self.centre) if self.rotation is None else self.rotation.shape[1]
        return self.family.couplings.shape[1], n_slopes + 1

    @cached_property
    def _offset(self) -> Vector:
        offset = self.centre - self.shift
        return offset if self.rotation is None else offset @ self.rotation

    def evaluate(
        self, source: Source, coefficients: Matrix, *, hessian: bool, columns: Indices | None = None
    ) -> tuple[float, Matrix, Matrix | None]:
        """The Hessian covers the intercept and the slopes in `columns`, or all of them."""
        offset = self._offset
        moved = coefficients.copy()
        moved[:, 0] -= coefficients[:, 1:] @ offset
        loss, gradient, grams = source.total(partial(self._sums, moved, hessian, columns))
        gradient[:, 1:] -= gradient[:, :1] * offset
        if not hessian:
            return loss, gradient, None
        if offset.any():
            offset = offset if columns is None else offset[columns]
            grams[:, :, 1:] -= grams[:, :, :1] * offset
            grams[:, 1:] -= grams[:, :1] * offset[:, None]
        if len(coefficients) == 1:
            return loss, gradient, grams[0]
        blocks = np.tensordot(self.family.couplings, grams, axes=(0, 0))
        size = blocks.shape[0] * blocks.shape[2]
        return loss, gradient, blocks.transpose(0, 2, 1, 3).reshape(size, size)

    def _sums(
        self, coefficients: Matrix, hessian: bool, columns: Indices | None, block: Block
    ) -> tuple[float, Matrix, Array]:
        loss, gradient = 0.0, np.zeros_like(coefficients)
        size = coefficients.shape[1] if columns is None else len(columns) + 1
        grams = np.zeros((len(self.family.couplings) * hessian, size, size))
        slopes = np.ascontiguousarray(coefficients[:, 1:].T)
        cells = max(4 * TILE_CELLS, 2 * size**2 * hessian)
        width = 0 if self.root is None else self.root.shape[1] * len(coefficients)
        with np.errstate(invalid="ignore", over="ignore"):
            for rows in block.pieces(cells, width=width):
                x, weight = shifted(rows.x, self.shift), rows.weight
                x = x if self.rotation is None else x @ self.rotation
                scores = (x @ slopes).T + coefficients[:, :1]
                scores = scores if rows.offset is None else scores + rows.offset
                losses, pulls, curvatures = self._terms(rows, scores, hessian)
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

    def _terms(self, rows: Block, scores: Matrix, hessian: bool) -> RowTerms:
        if self.root is None:
            return self.family.terms(rows.y, scores, hessian)
        covariances = score_covariances(rows.x, self.centre, self.root)
        return self.family.mean_terms(rows.y, scores, covariances, hessian)


def _add_grams(grams: Array, x: Rows, curvatures: Matrix) -> None:
    edges = curvatures @ x
    grams[:, 0, 0] += curvatures.sum(axis=1)
    grams[:, 0, 1:] += edges
    grams[:, 1:, 0] += edges
    buffer = None if is_sparse(x) else np.empty_like(x)
    for gram, roots in zip(grams, np.sqrt(curvatures), strict=True):
        scaled = scale_rows(x, roots) if buffer is None else np.multiply(x, roots[:, None], buffer)
        gram[1:, 1:] += dense(scaled.T @ scaled)


def needed_shift(centre: Vector, sd: Vector, *, everything: bool) -> Vector:
    """Rows are shifted only where an offset would cost digits, since shifting copies them."""
    large = np.abs(centre) > 20 * sd
    return centre if everything and large.any() else np.where(large, centre, 0.0)
