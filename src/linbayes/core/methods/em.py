"""Gaussian classes from rows that lack some coordinates, by expectation and maximisation."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.predictors import PredictorLaw
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.fits.tuning import Tuning
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, dense
from linbayes.core.methods.gaussian import GaussianClasses
from linbayes.core.solvers.tuning import calibrated
from linbayes.core.summaries.blocks import Block, array_source
from linbayes.core.summaries.class_rows import ClassRows
from linbayes.core.summaries.layout import Layout

_SETTLED, _MOST_STEPS = 1e-7, 500  # a move of the means and the sds, in those sds
_ROUGHLY, _FOLDS = 1e-3, 5  # that move in a fold, and their number
_UNSETTLED = Notice("convergence", "EM did not settle: some column is nearly all empty in a class.")


def by_em(
    method: GaussianClasses, layout: Layout, rows: Block, lacking: Mask, start: GaussianFit
) -> GaussianFit:
    """`rows` have any values where they are `lacking`, and `start` is the fit to those.

    It keeps any pooling and shrinkage that `start` chose. Their power is found again, in folds.
    """
    method = replace(method, tuning=start.tuning, as_named=True)
    fit = _fitted(method, layout, rows, lacking, _SETTLED)
    if fit.tuning is not None:
        fit = replace(fit, tuning=_calibrated(method, layout, rows, lacking, fit.tuning))
    seen = rows.weighted(1.0 * (rows.y == np.arange(len(fit.means))[:, None])) @ ~lacking
    return replace(fit, observed=seen, notices=tuple(dict.fromkeys(start.notices + fit.notices)))


def _calibrated(
    method: GaussianClasses, layout: Layout, rows: Block, lacking: Mask, tuning: Tuning
) -> Tuning:
    """Fit the power and the offsets to each row's densities in the columns that it has."""
    size, every = len(layout.outcomes), ClassRows.of(rows)
    plain = replace(tuning, power=1.0, offsets=np.zeros(size), scorecard=None)
    folds, logs = np.full(len(rows), -1), np.zeros((len(rows), size))
    for at in range(size):
        if len(own := np.flatnonzero(rows.y == at)) > 1:
            folds[own] = np.random.default_rng(0).permutation(len(own)) % _FOLDS
    for fold in np.unique(folds[folds >= 0]):
        held, kept = folds == fold, np.flatnonzero(folds != fold)
        others = rows.take(kept).piece(slice(None))
        fit = _fitted(replace(method, tuning=plain), layout, others, lacking[kept], _ROUGHLY)
        logs[held] = fit.log_proba_without(every.x[held], lacking[held], np.full(size, 1 / size))
    scored, shares = (
        np.flatnonzero(folds >= 0),
        np.bincount(rows.y, every.weight) / rows.total_weight,
    )
    seen = (~lacking[scored]).mean(axis=1)
    return calibrated(plain, logs[scored], every.take(scored), shares, seen)


def _fitted(
    method: GaussianClasses, layout: Layout, rows: Block, lacking: Mask, tolerance: float
) -> GaussianFit:
    x, weight = dense(rows.x), rows.weighted(np.ones(len(rows)))
    fit, moved = method.run(array_source(x, rows.y, weight, layout)), math.inf
    for _ in range(_MOST_STEPS):
        parts = [
            _expected(fit, at, x[own], weight[own], lacking[own])
            for at in range(len(fit.means))
            if (own := rows.y == at).any()
        ]
        points, classes, weights, logs = map(np.concatenate, zip(*parts, strict=True))
        if moved < tolerance:
            break
        before, fit = fit, method.run(array_source(points, classes, weights, layout))
        moved = np.max(np.abs([fit.means - before.means, fit.sds() - before.sds()]) / fit.sds())
    else:
        fit = replace(fit, notices=(*fit.notices, _UNSETTLED))
    if fit.tuning is not None:
        return replace(fit, stats={"log_likelihood": math.nan, "bic": math.nan})
    value = float(logs.sum())
    bic = fit.stats["bic"] + 2 * (fit.stats["log_likelihood"] - value)
    return replace(fit, stats={"log_likelihood": value, "bic": bic, f"bic_{fit.covariance}": bic})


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
