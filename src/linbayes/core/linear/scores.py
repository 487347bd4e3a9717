"""How good a regression's predictions were, as sums over rows."""

from __future__ import annotations

import math

import numpy as np

from linbayes.core.arrays import Matrix, affine
from linbayes.core.blocks import Block, weighted_sum
from linbayes.core.linear.fit import LinearFit


def score_sums(
    fit: LinearFit, level: float, precisions: bool, block: Block
) -> tuple[float, Matrix]:
    """The count, and for each response: squared and absolute error, log density, rows covered."""
    count, sums = 0.0, np.zeros((len(fit.responses), 4))
    for span, x in block.tiles(width=len(fit.centre) + 1):
        weight, n_rows = block.weight_of(span), x.shape[0]
        precision = weight[:, None] if precisions and weight is not None else 1.0
        weight = None if precisions else weight
        count += weighted_sum(np.ones(n_rows), weight)
        for at, response in enumerate(fit.responses):
            error = block.y[span, at] - affine(x, fit.centre, response.centred)
            density = covered = np.full(n_rows, np.nan)
            if response.spread is not None:
                mixture = response.spread.of_rows(x, fit.centre).plus_noise(
                    response.spread.noise / precision
                )
                lower, upper = mixture.interval(level)
                density = mixture.log_density(error)
                covered = np.where(np.isnan(lower), np.nan, (lower <= error) & (error <= upper))
            sums[at] += weighted_sum(
                np.column_stack([error**2, abs(error), density, covered]), weight
            )
    return count, sums


def score_report(count: float, sums: Matrix) -> list[dict[str, float]]:
    return [
        {"rmse": math.sqrt(squares), "mae": absolute, "log_score": density, "coverage": covered}
        for squares, absolute, density, covered in (sums / count).tolist()
    ]
