"""Gaussian classes from rows that lack some coordinates, by expectation and maximisation."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.predictors import PredictorLaw
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, dense
from linbayes.core.methods.gaussian import GaussianClasses
from linbayes.core.solvers.covariance import COMPARED
from linbayes.core.summaries.blocks import Block, array_source
from linbayes.core.summaries.layout import Layout

_SETTLED, _MOST_STEPS = 1e-7, 500  # a move of the means and the sds, in those sds
_UNSETTLED = Notice("convergence", "EM did not settle: some column is nearly all empty in a class.")


def by_em(method: GaussianClasses, layout: Layout, rows: Block, lacking: Mask) -> GaussianFit:
    """`rows` have any values where they are `lacking`."""
    names = COMPARED if method.covariance == "auto" else [method.covariance]
    each = {
        name: _fitted(replace(method, covariance=name), layout, rows, lacking) for name in names
    }
    bics = {f"bic_{name}": fit.stats["bic"] for name, fit in each.items()}
    best = min(each.values(), key=lambda fit: np.nan_to_num(fit.stats["bic"], nan=np.inf))
    seen = rows.weighted(1.0 * (rows.y == np.arange(len(best.means))[:, None])) @ ~lacking
    return replace(best, stats=best.stats | bics, observed=seen)


def _fitted(method: GaussianClasses, layout: Layout, rows: Block, lacking: Mask) -> GaussianFit:
    x, weight = dense(rows.x), rows.weighted(np.ones(len(rows)))
    fit, moved = method.run(array_source(x, rows.y, weight, layout)), math.inf
    for _ in range(_MOST_STEPS):
        parts = [
            _expected(fit, at, x[own], weight[own], lacking[own])
            for at in range(len(fit.means))
            if (own := rows.y == at).any()
        ]
        points, classes, weights, logs = map(np.concatenate, zip(*parts, strict=True))
        if moved < _SETTLED:
            break
        before, fit = fit, method.run(array_source(points, classes, weights, layout))
        moved = np.max(np.abs([fit.means - before.means, fit.sds() - before.sds()]) / fit.sds())
    else:
        fit = replace(fit, notices=(*fit.notices, _UNSETTLED))
    value = float(logs.sum())
    bic = fit.stats["bic"] + 2 * (fit.stats["log_likelihood"] - value)
    return replace(fit, stats={"log_likelihood": value, "bic": bic})


def _expected(
    fit: GaussianFit, at: int, x: Matrix, weight: Vector, lacking: Mask
) -> tuple[Matrix, np.ndarray, Vector, Vector]:
    """Weighted points that have one class's expected moments. Also its log likelihood."""
    sd, points, weights = fit.sds()[at], [], []
    factor = fit.factor(at) / sd
    law, z = PredictorLaw((), np.zeros((1, len(sd))), factor.T @ factor), (x - fit.means[at]) / sd
    logs = np.log(weight.sum() / fit.weight) - ~lacking @ np.log(math.sqrt(math.tau) * sd)
    logs -= np.log(np.abs(factor.diagonal())).sum()
    for each in law.conditionals(np.zeros((len(x), 0), np.intp), z, lacking):
        logs[each.rows] += each.log_density
        size = each.columns.shape[1]
        steps = (
            math.sqrt(size) * np.vstack([np.eye(size), -np.eye(size)]) if size else np.zeros((1, 0))
        )
        for step in steps:
            found = z[each.rows]
            np.put_along_axis(found, each.columns, each.mean + each.root @ step, axis=1)
            points.append(fit.means[at] + sd * found)
            weights.append(weight[each.rows] / len(steps))
    every = np.vstack(points)
    return every, np.full(len(every), at), np.concatenate(weights), weight * logs
