"""Learning the covariate model from rows whose holes have been filled."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, dense
from linbayes.core.families.covariate_levels import within_limits
from linbayes.core.families.covariate_model import (
    MOST_LEVELS,
    CovariateModel,
    dummies,
    numbers_given,
)
from linbayes.core.fits.fit import linear
from linbayes.core.methods.registry import make_method
from linbayes.core.summaries.blocks import array_source
from linbayes.core.summaries.layout import Layout

_LEAST_EIGENVALUE = 0.01  # of a matrix of pairwise correlations, which need not be definite


def learn_covariate_model(
    codes: Indices,
    n_levels: tuple[int, ...],
    values: Matrix,
    weight: Vector,
    rng: np.random.Generator | None = None,
    settled: tuple[Matrix, ...] = (),
) -> CovariateModel:
    """Draw the covariate model from its posterior or, without `rng`, estimate it.

    A number is NaN where its row is at a heap, such as an amount's zero. The first categories
    keep any `settled` logits.
    """
    logits = list(settled)
    for category in range(len(settled), len(n_levels)):
        earlier = dummies(codes[:, :category], n_levels[:category])
        logits.append(_logits(earlier, codes[:, category], n_levels[category], weight, rng))
    slopes, covariance = _numbers(dummies(codes, n_levels), values, weight, rng)
    return CovariateModel(tuple(logits), slopes, covariance)


def _numbers(
    x: Matrix, values: Matrix, weight: Vector, rng: np.random.Generator | None
) -> tuple[Matrix, Matrix]:
    """Return the numbers' slopes on x, and their covariance.

    A number with a heap is regressed on x and on the numbers without one, in the rows where it is
    off its heap. The residuals of two such numbers are correlated over the rows that have both.
    The loadings then take those regressions to one joint Gaussian.
    """
    off_heap = ~np.isnan(values)
    if off_heap.all():
        return numbers_given(x, values, weight, rng)
    n_numbers = values.shape[1]
    plain = np.flatnonzero(off_heap.all(axis=0))
    heaped = np.flatnonzero(~off_heap.all(axis=0))
    slopes = np.zeros((x.shape[1], n_numbers))
    covariance = np.zeros((n_numbers, n_numbers))
    slopes[:, plain], covariance[np.ix_(plain, plain)] = numbers_given(
        x, values[:, plain], weight, rng
    )
    regressors = np.hstack([x, values[:, plain]])
    loadings = np.eye(n_numbers)
    residuals = np.zeros((len(x), len(heaped)))
    sds = np.empty(len(heaped))
    for place, column in enumerate(heaped):
        rows = off_heap[:, column]
        response = values[rows][:, [column]]
        coefficients, variance = numbers_given(regressors[rows], response, weight[rows], rng)
        slopes[:, column], loadings[plain, column] = np.split(coefficients[:, 0], [x.shape[1]])
        sds[place] = np.sqrt(variance[0, 0])
        residuals[rows, place] = (response - regressors[rows] @ coefficients)[:, 0] / sds[place]
    n_shared = (off_heap[:, heaped].T * weight) @ off_heap[:, heaped]
    correlations = (residuals.T * weight) @ residuals / (n_shared + 2)  # shrunk, if rows are few
    np.fill_diagonal(correlations, 1.0)
    correlations = within_limits(correlations, np.eye(len(heaped)), _LEAST_EIGENVALUE, np.inf)
    covariance[np.ix_(heaped, heaped)] = correlations * np.outer(sds, sds)
    return slopes @ loadings, loadings.T @ covariance @ loadings


def _logits(
    x: Matrix, codes: Indices, n_levels: int, weight: Vector, rng: np.random.Generator | None
) -> Matrix:
    """Return one category's logits on x, whose first column is the constant: (levels, columns).

    A category that follows nothing has only that column, and Jeffreys' Dirichlet prior.
    """
    if x.shape[1] == 1 or not 1 < n_levels <= MOST_LEVELS:
        counts = np.bincount(codes, weight, n_levels) + 0.5
        return np.log(counts if rng is None else rng.gamma(counts))[:, None]
    # The rows of one cell of the contingency table are fitted as one weighted row.
    cells, cell_of_row = np.unique(np.column_stack([x[:, 1:], codes]), axis=0, return_inverse=True)
    names = tuple(map(str, range(x.shape[1] - 1)))
    classes = tuple(map(str, range(n_levels)))
    source = array_source(
        np.ascontiguousarray(cells[:, :-1]),
        cells[:, -1].astype(np.intp),
        dense(np.bincount(cell_of_row.ravel(), weight)),
        Layout(names, True, classes),
    )
    fit = make_method("bayes-logistic", {"method": "laplace"}).run(source)
    (predictor,) = linear(fit).predictors()
    centred = predictor.mean
    if rng is not None:
        centred = centred + predictor.draws(1, rng)[0][:, 0]
    logits = predictor.contrasts @ centred.reshape(predictor.centred.shape)
    logits[:, 0] -= logits[:, 1:] @ predictor.centre
    return np.pad(logits, ((1, 0), (0, 0)))
