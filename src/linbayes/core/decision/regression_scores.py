"""How good a regression's predictions were, as sums over rows."""

from __future__ import annotations

import math

import numpy as np

from linbayes.core.families.family import Law
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.summaries.blocks import weighted_sum


def score_sums(
    laws: list[Law], y: Matrix, counts: Vector | None, level: float
) -> tuple[float, Matrix]:
    """The count, and for each response: squared and absolute error, log density, rows covered."""
    sums = []
    for law, seen in zip(laws, y.T, strict=True):
        error, (lower, upper) = seen - law.mean, law.interval(level)
        covered = np.where(np.isnan(lower), np.nan, (lower <= seen) & (seen <= upper))
        each = np.column_stack([error**2, abs(error), law.log_density(seen), covered])
        sums.append(weighted_sum(each, counts))
    return weighted_sum(np.ones(len(y)), counts), np.array(sums)


def score_report(count: float, sums: Matrix) -> list[dict[str, float]]:
    return [
        {"rmse": math.sqrt(squares), "mae": absolute, "log_score": density, "coverage": covered}
        for squares, absolute, density, covered in (sums / count).tolist()
    ]
