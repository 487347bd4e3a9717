"""A generalised linear model's loss, gradient and Hessian, summed in one pass over the rows.

The loss is minus the log likelihood, up to a constant that the family chooses.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Numbers, Vector, combine_rows, shifted
from linbayes.core.families.family import Family
from linbayes.core.families.softmax import Softmax
from linbayes.core.summaries.blocks import TILE_CELLS, Block, Source, weighted_sum

_FAR_CENTRE = 20  # in sds from zero; its square, 400, is what a Hessian would lose to cancellation


@dataclass(frozen=True)
class GlmLikelihood:
    """The loss as a function of coefficients B, where η = B [1, (x - centre) @ rotation] + offset.

    B has a row for each linear predictor, which holds its value at the centre and then its slopes.
    This object holds no rows, so it is cheap to send to wherever they are.
    """

    family: Family
    names: tuple[str, ...]  # of the columns, for messages
    centre: Vector
    shift: Vector  # the part of the centre that is subtracted from the rows; algebra does the rest
    rotation: Matrix | None = None  # for ill-conditioned columns; slopes then refer to its output

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Return the shape of B: (predictors, 1 + slopes)."""
        n_slopes = len(self.centre) if self.rotation is None else self.rotation.shape[1]
        return self.family.n_predictors, n_slopes + 1

    @cached_property
    def _remaining_centre(self) -> Vector:
        """Return the centre of the columns as the pass sees them, shifted and rotated."""
        remaining = self.centre - self.shift
        return remaining if self.rotation is None else remaining @ self.rotation

    def evaluate(
        self, source: Source, coefficients: Matrix, *, hessian: bool, columns: Indices | None = None
    ) -> tuple[float, Matrix, Matrix | None]:
        """Return the loss, its gradient in the shape of B, and its Hessian if that is asked for.

        The Hessian is over B flattened by rows. If `columns` is given, it covers only each
        predictor's intercept and its slopes on those columns.
        """
        centre = self._remaining_centre
        uncentred = coefficients.copy()
        uncentred[:, 0] -= coefficients[:, 1:] @ centre
        if self.family.many_classes:  # convert the coefficients to scores once, and not every row
            family, coding = cast(Softmax, self.family).uncoded()
            sums = partial(replace(self, family=family)._sums, coding @ uncentred, hessian, columns)
            loss, gradient, grams = source.total(sums)
            gradient = coding.T @ gradient
        else:
            loss, gradient, grams = source.total(partial(self._sums, uncentred, hessian, columns))
        # The chain rule takes the derivatives back to the centred coefficients.
        gradient[:, 1:] -= gradient[:, :1] * centre
        if not hessian:
            return loss, gradient, None
        if centre.any():
            centre = centre if columns is None else centre[columns]
            grams[:, :, 1:] -= grams[:, :, :1] * centre
            grams[:, 1:] -= grams[:, :1] * centre[:, None]
        return loss, gradient, self.family.hessian(grams)

    def _sums(
        self, coefficients: Matrix, hessian: bool, columns: Indices | None, block: Block
    ) -> tuple[float, Matrix, Numbers]:
        """Return a block's loss, its gradient, and the Gram matrices that make its Hessian.

        The last are a stack of Φᵀ diag(curvature) Φ, or 0 if the Hessian is not wanted.
        """
        loss = 0.0
        gradient = np.zeros_like(coefficients)
        grams: Numbers = 0.0
        slopes = np.ascontiguousarray(coefficients[:, 1:].T)
        n_predictors = len(coefficients)
        gram_size = coefficients.shape[1] if columns is None else len(columns) + 1
        # Each tile adds to every sum, so it needs rows enough to pay its way. `width` is that of
        # the widest array, other than x, that a tile makes.
        width = 0 if n_predictors == 1 else n_predictors
        if hessian and self.family.many_classes:
            width *= gram_size
        cells = max(4 * TILE_CELLS, 2 * max(gram_size, width) ** 2 if hessian else 0)
        with np.errstate(invalid="ignore", over="ignore"):
            for rows in block.pieces(cells, width=width):
                x = shifted(rows.x, self.shift)
                if self.rotation is not None:
                    x = x @ self.rotation
                eta = (x @ slopes).T + coefficients[:, :1]
                if rows.offset is not None:
                    eta = eta + rows.offset
                losses, row_gradients, curvatures = self.family.terms(rows.y, eta, hessian)
                loss += weighted_sum(losses, rows.weight)
                row_gradients = rows.weighted(row_gradients)
                gradient[:, 0] += row_gradients.sum(axis=1)
                gradient[:, 1:] += combine_rows(row_gradients, x)
                if curvatures is not None:
                    x = x if columns is None else x[:, columns]
                    grams += self.family.grams(x, curvatures, rows.weight)
        if not np.isfinite(gradient).all():
            block.reject_non_finite(self.names)
        return float(loss), gradient, grams


def needed_shift(centre: Vector, sd: Vector, *, everything: bool) -> Vector:
    """Return what to subtract from the rows, which is the centre where that is far from zero.

    Shifting copies the rows, so it is done only to save digits. With `everything`, one far column
    has them all shifted. That suits dense rows, but would fill in sparse ones.
    """
    is_far = np.abs(centre) > _FAR_CENTRE * sd
    return centre if everything and is_far.any() else np.where(is_far, centre, 0.0)
