"""How good a regression's predictions were, as sums over rows."""

from __future__ import annotations

import math

import numpy as np

from linbayes.core.arrays import Matrix
from linbayes.core.blocks import Block, weighted_sum
from linbayes.core.linear.fit import LinearFit


def score_sums(
    fit: LinearFit, level: float, precisions: bool, block: Block
) -> tuple[float, Matrix]:
    """The count, and for each response: squared and absolute error, log density, rows covered."""
    count, sums = 0.0, np.zeros((len(fit.responses), 4))
    for span, x in block.dense_tiles():
        weight, centred = block.weight_of(span), x - fit.centre
        precision = weight[:, None] if precisions and weight is not None else 1.0
        weight = None if precisions else weight
        count += weighted_sum(np.ones(len(x)), weight)
        for at, response in enumerate(fit.responses):
            error = block.y[span, at] - response.centred[0] - centred @ response.centred[1:]
            density = covered = np.full(len(x), np.nan)
            if response.spread is not None:
                mixture = response.spread.of_rows(centred).plus_noise(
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
