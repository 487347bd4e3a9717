"""One pass over the rows: a family's loss, its gradient and, when asked, its Hessian."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.families.softmax import Softmax
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    combine_rows,
    shifted,
)
from linbayes.core.summaries.blocks import TILE_CELLS, Block, Source, weighted_sum


@dataclass(frozen=True)
class Likelihood:
    """Coefficients have one row for each predictor: its value at the centre, then its slopes.

    It holds no rows, so that it alone travels to them.
    """

    family: Family
    names: tuple[str, ...]
    centre: Vector
    shift: Vector  # taken from the rows themselves; the rest of the centre is handled by algebra
    rotation: Matrix | None = None  # of ill-conditioned columns; slopes then refer to its output

    @cached_property
    def shape(self) -> tuple[int, int]:
        n_slopes = len(self.centre) if self.rotation is None else self.rotation.shape[1]
        return self.family.n_predictors, n_slopes + 1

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
        if self.family.many_classes:  # convert the coefficients, not every row
            family, coding = cast(Softmax, self.family).uncoded()
            sums = partial(replace(self, family=family)._sums, coding @ moved, hessian, columns)
            loss, gradient, grams = source.total(sums)
            gradient = coding.T @ gradient
        else:
            loss, gradient, grams = source.total(partial(self._sums, moved, hessian, columns))
        gradient[:, 1:] -= gradient[:, :1] * offset
        if not hessian:
            return loss, gradient, None
        if offset.any():
            offset = offset if columns is None else offset[columns]
            grams[:, :, 1:] -= grams[:, :, :1] * offset
            grams[:, 1:] -= grams[:, :1] * offset[:, None]
        return loss, gradient, self.family.hessian(grams)

    def _sums(
        self, coefficients: Matrix, hessian: bool, columns: Indices | None, block: Block
    ) -> tuple[float, Matrix, Array]:
        loss, gradient = 0.0, np.zeros_like(coefficients)
        size = coefficients.shape[1] if columns is None else len(columns) + 1
        grams: Any = 0.0
        slopes = np.ascontiguousarray(coefficients[:, 1:].T)
        # Each tile adds to every sum, so it needs rows enough to pay its way.
        n_predictors = len(coefficients)
        width = 0 if n_predictors == 1 else n_predictors
        if hessian and self.family.many_classes:
            width *= size
        cells = max(4 * TILE_CELLS, 2 * max(size, width) ** 2 if hessian else 0)
        with np.errstate(invalid="ignore", over="ignore"):
            for rows in block.pieces(cells, width=width):
                x, weight = shifted(rows.x, self.shift), rows.weight
                x = x if self.rotation is None else x @ self.rotation
                eta = (x @ slopes).T + coefficients[:, :1]
                eta = eta if rows.offset is None else eta + rows.offset
                losses, gradients, curvatures = self.family.terms(rows.y, eta, hessian)
                loss += weighted_sum(losses, weight)
                gradients = gradients if weight is None else gradients * weight
                gradient[:, 0] += gradients.sum(axis=1)
                gradient[:, 1:] += combine_rows(gradients, x)
                if curvatures is not None:
                    x = x if columns is None else x[:, columns]
                    grams += self.family.grams(x, curvatures, weight)
        if not np.isfinite(gradient).all():
            block.reject_non_finite(self.names)
        return float(loss), gradient, grams


def needed_shift(centre: Vector, sd: Vector, *, everything: bool) -> Vector:
    """Rows are shifted only where an offset would cost digits, since shifting copies them."""
    large = np.abs(centre) > 20 * sd
    return centre if everything and large.any() else np.where(large, centre, 0.0)
