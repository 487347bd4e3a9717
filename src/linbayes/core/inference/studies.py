"""This module gives a meta-analysis its pooled mean, a new study and a test of heterogeneity."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from linbayes.common.arrays import Matrix, Vector, column_norms, or_one
from linbayes.core.fits.fit import Columns
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.summaries.average import Average
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout


def at_average(layout: Layout, average: Average, n: int = 1) -> Block:
    """Return n copies of the average row, with no effect of any group and no known error."""
    groups = (LevelRows(np.zeros(n, np.intp), np.zeros((n, len(g.terms)))) for g in layout.groups)
    rows = Block.of(np.tile(average.slopes, (n, 1)))
    return replace(rows, offset=np.full(n, average.offset), groups=tuple(groups))


def pooled_and_new(fit: RegressionFit, layout: Layout, average: Average, level: float) -> Columns:
    """Tabulate the mean over studies, and the true value in a new one, at the average row."""
    rows = at_average(layout, average, 2)
    groups = []
    for group, typical in zip(layout.groups, average.groups, strict=True):
        # The first row has no effect of any group. The second is of a new level.
        z = np.outer([0.0, 0.0 if group.timeline else 1.0], typical.sum(axis=1))
        groups.append(LevelRows(np.array([0, group.n_levels]), z, ("",)))
    (predictive,) = fit.predictives(replace(rows, groups=tuple(groups)))
    lower, upper = predictive.interval(level)
    names = ["the mean over studies", "a new study's true value"]
    return {"": names, "estimate": predictive.mean, "lower": lower, "upper": upper}


def heterogeneity(x: Matrix, y: Vector, precisions: Vector) -> tuple[float, int, float]:
    """Return Cochran's Q, its degrees of freedom and its chi-square p-value.

    Q is Σ precision × residual², about the weighted least squares fit of y on x.
    """
    roots = np.sqrt(precisions)
    columns = x * roots[:, None]
    columns /= or_one(column_norms(columns))
    solved, _, rank, _ = np.linalg.lstsq(columns, y * roots, rcond=1e-10)
    q = float(((y * roots - columns @ solved) ** 2).sum())
    dof = len(y) - int(rank)
    return q, dof, float(chdtrc(dof, q)) if dof else 1.0
