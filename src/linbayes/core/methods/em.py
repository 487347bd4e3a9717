"""This module fits Gaussian classes to rows with missing values, by the EM algorithm.

The E step replaces each incomplete row by a few weighted points that have its conditional mean and
covariance. The M step is the ordinary fit to those points.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector, dense
from linbayes.common.notices import Notice
from linbayes.core.families.covariate_model import CovariateModel
from linbayes.core.fits.densities import GaussianFit
from linbayes.core.fits.tuning import Tuning
from linbayes.core.methods.gaussian import GaussianClasses
from linbayes.core.solvers.tuning import calibrated
from linbayes.core.summaries.blocks import Block, array_source
from linbayes.core.summaries.class_rows import ClassRows
from linbayes.core.summaries.layout import Layout

# EM stops once a step moves every mean and sd by less than this many sds.
_TOLERANCE = 1e-7
_FOLD_TOLERANCE = 1e-3  # the same in a fold of the cross-validation
_MOST_STEPS = 500
_FOLDS = 5
_UNSETTLED = Notice("convergence", "EM did not settle: some column is nearly all empty in a class.")


def by_em(
    method: GaussianClasses, layout: Layout, rows: Block, lacking: Mask, start: GaussianFit
) -> GaussianFit:
    """Fit the classes to rows whose values are missing where `lacking`, (rows, columns), is true.

    `rows` holds any stand-in values there, and `start` is the fit to those. Any pooling and
    shrinkage that it chose are kept. The power and the offsets are found again, in folds.
    """
    method = replace(method, tuning=start.tuning, as_named=True)
    fit = _run_em(method, layout, rows, lacking, _TOLERANCE)
    if fit.tuning is not None:
        fit = replace(fit, tuning=_calibrated(method, layout, rows, lacking, fit.tuning))
    in_class = rows.y == np.arange(len(fit.means))[:, None]
    observed = rows.weighted(in_class.astype(np.float64)) @ ~lacking
    notices = tuple(dict.fromkeys(start.notices + fit.notices))
    return replace(fit, observed=observed, notices=notices)


def _calibrated(
    method: GaussianClasses, layout: Layout, rows: Block, lacking: Mask, tuning: Tuning
) -> Tuning:
    """Fit the power and the offsets to held-out densities, each in the columns that its row has.

    The folds are stratified by class. The only row of a class is never held out.
    """
    n_classes = len(layout.outcomes)
    all_rows = ClassRows.of(rows)
    plain = replace(tuning, power=1.0, offsets=np.zeros(n_classes), scorecard=None)
    folds = np.full(len(rows), -1)
    for k in range(n_classes):
        if len(members := np.flatnonzero(rows.y == k)) > 1:
            folds[members] = np.random.default_rng(0).permutation(len(members)) % _FOLDS
    # Under equal priors, a row's log probabilities are its log densities less a constant.
    equal_priors = np.full(n_classes, 1 / n_classes)
    log_densities = np.zeros((len(rows), n_classes))
    for fold in np.unique(folds[folds >= 0]):
        held_out = folds == fold
        training = np.flatnonzero(folds != fold)
        others = rows.take(training).piece(slice(None))
        fit = _run_em(
            replace(method, tuning=plain), layout, others, lacking[training], _FOLD_TOLERANCE
        )
        log_densities[held_out] = fit.log_proba_without(
            all_rows.x[held_out], lacking[held_out], equal_priors
        )
    scored = np.flatnonzero(folds >= 0)
    class_shares = np.bincount(rows.y, all_rows.weight) / rows.total_weight
    observed_shares = (~lacking[scored]).mean(axis=1)
    return calibrated(
        plain, log_densities[scored], all_rows.take(scored), class_shares, observed_shares
    )


def _run_em(
    method: GaussianClasses, layout: Layout, rows: Block, lacking: Mask, tolerance: float
) -> GaussianFit:
    """Alternate the E and M steps, starting from the fit to the rows as they are filled.

    The fit's log likelihood and BIC are those of the observed values, or NaN if it is tuned.
    """
    x = dense(rows.x)
    weight = rows.weighted(np.ones(len(rows)))
    fit = method.run(array_source(x, rows.y, weight, layout))
    moved = math.inf
    for _ in range(_MOST_STEPS):
        by_class = [
            _expectation(fit, k, x[members], weight[members], lacking[members])
            for k in range(len(fit.means))
            if (members := rows.y == k).any()
        ]
        points, classes, weights, by_row = map(np.concatenate, zip(*by_class, strict=True))
        if moved < tolerance:
            break
        before = fit
        fit = method.run(array_source(points, classes, weights, layout))
        moved = np.max(np.abs([fit.means - before.means, fit.sds() - before.sds()]) / fit.sds())
    else:
        fit = replace(fit, notices=(*fit.notices, _UNSETTLED))
    if fit.tuning is not None:
        return replace(fit, stats={"log_likelihood": math.nan, "bic": math.nan})
    log_likelihood = float(by_row.sum())
    bic = fit.stats["bic"] + 2 * (fit.stats["log_likelihood"] - log_likelihood)
    stats = {"log_likelihood": log_likelihood, "bic": bic, f"bic_{fit.covariance}": bic}
    return replace(fit, stats=stats)


def _expectation(
    fit: GaussianFit, k: int, x: Matrix, weight: Vector, lacking: Mask
) -> tuple[Matrix, Indices, Vector, Vector]:
    """Take the E step for the rows of class k.

    A row that lacks m values becomes 2m points, at its conditional mean ± sqrt(m) times each column
    of a root of its conditional covariance. These are the sigma points of the unscented transform,
    and have those two moments exactly. The results are the points, their classes, their weights,
    and each row's weighted log likelihood of its class and its observed values.
    """
    sd = fit.sds()[k]
    factor = fit.factor(k) / sd  # of the correlations
    standardised = CovariateModel((), np.zeros((1, len(sd))), factor.T @ factor)
    z = (x - fit.means[k]) / sd
    # These are the class's share, and the constants that a conditional's density leaves out.
    log_likelihood = np.log(weight.sum() / fit.weight) - ~lacking @ np.log(math.sqrt(math.tau) * sd)
    log_likelihood -= np.log(np.abs(factor.diagonal())).sum()
    points, weights = [], []
    for conditional in standardised.conditionals(np.zeros((len(x), 0), np.intp), z, lacking):
        log_likelihood[conditional.rows] += conditional.log_density
        if m := conditional.columns.shape[1]:
            steps = math.sqrt(m) * np.vstack([np.eye(m), -np.eye(m)])
        else:
            steps = np.zeros((1, 0))  # a complete row is its own point
        for step in steps:
            filled = z[conditional.rows]
            values = conditional.mean + conditional.root @ step
            np.put_along_axis(filled, conditional.columns, values, axis=1)
            points.append(fit.means[k] + sd * filled)
            weights.append(weight[conditional.rows] / len(steps))
    stacked = np.vstack(points)
    return stacked, np.full(len(stacked), k), np.concatenate(weights), weight * log_likelihood
