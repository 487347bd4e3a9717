"""This module scores a regression's predictions, by sums over rows that can be added."""

from __future__ import annotations

import math

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import weighted_sum


def score_sums(
    predictives: list[Predictive], y: Matrix, counts: Vector | None, level: float
) -> tuple[float, Matrix]:
    """Return the total count of the rows, and four sums over them for each response.

    There is a predictive distribution for each column of y. The sums, (responses, 4), are of the
    squared error, the absolute error, the log density and whether the interval covers y.
    """
    sums = []
    for predictive, observed in zip(predictives, y.T, strict=True):
        error = observed - predictive.mean
        lower, upper = predictive.interval(level)
        covered = np.where(np.isnan(lower), np.nan, (lower <= observed) & (observed <= upper))
        by_row = np.column_stack([error**2, abs(error), predictive.log_density(observed), covered])
        sums.append(weighted_sum(by_row, counts))
    return weighted_sum(np.ones(len(y)), counts), np.array(sums)


def score_report(count: float, sums: Matrix) -> list[dict[str, float]]:
    """Turn the result of `score_sums` into named scores for each response."""
    return [
        {"rmse": math.sqrt(squares), "mae": absolute, "log_score": density, "coverage": covered}
        for squares, absolute, density, covered in (sums / count).tolist()
    ]
