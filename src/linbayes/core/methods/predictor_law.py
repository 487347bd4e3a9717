"""Learning the joint law of some predictors, from rows whose holes have been filled."""

from __future__ import annotations

import numpy as np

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
) -> PredictorLaw:
    """With `rng` a draw from its posterior, and otherwise the estimate."""
    logits = tuple(
        _logits(dummies(codes[:, :at], n_levels[:at]), codes[:, at], count, weight, rng)
        for at, count in enumerate(n_levels)
    )
    return PredictorLaw(logits, *numbers_given(dummies(codes, n_levels), values, weight, rng))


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
