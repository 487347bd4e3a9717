"""Learning the joint law of some predictors, from rows whose holes have been filled."""

from __future__ import annotations

import numpy as np

from linbayes.core.families.predictor_levels import within_limits
from linbayes.core.families.predictors import MOST_LEVELS, PredictorLaw, dummies, numbers_given
from linbayes.core.fits.fit import linear
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, dense
from linbayes.core.methods.registry import make_method
from linbayes.core.summaries.blocks import array_source
from linbayes.core.summaries.layout import Layout


def learn_law(
    codes: Indices,
    n_levels: tuple[int, ...],
    values: Matrix,
    weight: Vector,
    rng: np.random.Generator | None = None,
    settled: tuple[Matrix, ...] = (),
) -> PredictorLaw:
    """Draw the law from its posterior, or without `rng` estimate it.

    A number is NaN where its row is at a heap. The first categories keep any `settled` logits.
    """
    logits = tuple(
        _logits(dummies(codes[:, :at], n_levels[:at]), codes[:, at], n_levels[at], weight, rng)
        for at in range(len(settled), len(n_levels))
    )
    numbers = _numbers(dummies(codes, n_levels), values, weight, rng)
    return PredictorLaw(settled + logits, *numbers)


def _numbers(
    x: Matrix, values: Matrix, weight: Vector, rng: np.random.Generator | None
) -> tuple[Matrix, Matrix]:
    """A number with a heap is regressed on those without one, in the rows where it is off it."""
    seen = ~np.isnan(values)
    if seen.all():
        return numbers_given(x, values, weight, rng)
    plain, heaped = np.flatnonzero(seen.all(axis=0)), np.flatnonzero(~seen.all(axis=0))
    slopes, covariance = np.zeros((x.shape[1], len(seen.T))), np.zeros((len(seen.T),) * 2)
    slopes[:, plain], covariance[np.ix_(plain, plain)] = numbers_given(
        x, values[:, plain], weight, rng
    )
    given, loadings = np.hstack([x, values[:, plain]]), np.eye(len(seen.T))
    residuals, sds = np.zeros((len(x), len(heaped))), np.empty(len(heaped))
    for at, column in enumerate(heaped):
        rows = seen[:, column]
        own, variance = numbers_given(given[rows], values[rows][:, [column]], weight[rows], rng)
        slopes[:, column], loadings[plain, column] = np.split(own[:, 0], [x.shape[1]])
        sds[at] = np.sqrt(variance[0, 0])
        residuals[rows, at] = (values[rows, column] - given[rows] @ own[:, 0]) / sds[at]
    shared = (seen[:, heaped].T * weight) @ seen[:, heaped]
    correlations = (residuals.T * weight) @ residuals / (shared + 2)
    np.fill_diagonal(correlations, 1.0)
    correlations = within_limits(correlations, np.eye(len(heaped)), 0.01, np.inf)
    covariance[np.ix_(heaped, heaped)] = correlations * np.outer(sds, sds)
    return slopes @ loadings, loadings.T @ covariance @ loadings


def _logits(
    x: Matrix, codes: Indices, n_levels: int, weight: Vector, rng: np.random.Generator | None
) -> Matrix:
    if x.shape[1] == 1 or not 1 < n_levels <= MOST_LEVELS:
        counts = np.bincount(codes, weight, n_levels) + 0.5
        return np.log(counts if rng is None else rng.gamma(counts))[:, None]
    # Rows of one cell are one row.
    cells, places = np.unique(np.column_stack([x[:, 1:], codes]), axis=0, return_inverse=True)
    names, classes = (tuple(map(str, range(n))) for n in (x.shape[1] - 1, n_levels))
    rows = (
        np.ascontiguousarray(cells[:, :-1]),
        cells[:, -1].astype(np.intp),
        dense(np.bincount(places.ravel(), weight)),
    )
    method = make_method("bayes-logistic", {"method": "laplace"})
    (predictor,) = linear(
        method.run(array_source(*rows, Layout(names, True, classes)))
    ).predictors()
    centred = predictor.mean if rng is None else predictor.mean + predictor.draws(1, rng)[0][:, 0]
    found = predictor.contrasts @ centred.reshape(predictor.centred.shape)
    found[:, 0] -= found[:, 1:] @ predictor.centre
    return np.pad(found, ((1, 0), (0, 0)))
