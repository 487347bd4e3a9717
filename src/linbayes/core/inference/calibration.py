"""How sharp stated probabilities are, and whether they run high or low."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np
from scipy.special import expit, logit, ndtri

from linbayes.core.decision.ranking import Ranking
from linbayes.core.families.binomial import Binomial
from linbayes.core.fits.history import History
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.solvers.likelihood import Likelihood
from linbayes.core.solvers.newton import newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.engine.parts import LocalParts


def _logistic(x: Matrix, offset: Vector, counts: Matrix) -> Vector:
    """Maximum likelihood, or NaN if there is no maximum."""
    y, size = np.repeat([0, 1], len(x)), x.shape[1]
    rows = Block(np.vstack([x, x]), y, counts.ravel(), offset=np.tile(offset, 2))
    source = Source(LocalParts.of([rows.take(np.flatnonzero(counts))]), Layout(("score",) * size))
    likelihood = Likelihood(Binomial(), source.layout.names, np.zeros(size), np.zeros(size))
    objective = Objective(source, likelihood, np.arange(size + 1), np.zeros(size + 1))
    found = newton(objective, np.zeros(size + 1), History(), 1e-9, 30)
    return found.point if found.converged else np.full(size + 1, np.nan)


def validation_figures(rankings: Sequence[Ranking]) -> dict[str, float]:
    """With more than two classes, each is judged against the rest."""
    known = [each for each in rankings if each.weights.any(axis=1).all()]
    if not known:
        names = ("auc_lower", "auc_upper", "calibration_slope", "calibration_intercept")
        return dict.fromkeys(names, math.nan)
    # The mean of the errors is the most that the error of a mean can be.
    auc, error = np.mean([(each.auc(), each.auc_error()) for each in known], axis=0)
    half = ndtri(0.975) * error / (auc * (1 - auc)) if 0 < auc < 1 else math.nan
    pooled = reduce(operator.add, known)
    scores = pooled.scores
    if len(rankings) > 1:
        scores = logit(np.exp(np.minimum(scores, -1e-16)))
    scores, (others, events) = np.clip(scores, -36, 36), pooled.weights > 0
    overlap = (
        scores[events].min() < scores[others].max() and scores[others].min() < scores[events].max()
    )
    slope = _logistic(scores[:, None], 0 * scores, pooled.weights)[1] if overlap else math.nan
    return {
        "auc_lower": float(expit(logit(auc) - half)) if half == half else math.nan,
        "auc_upper": float(expit(logit(auc) + half)) if half == half else math.nan,
        "calibration_slope": float(slope),
        "calibration_intercept": float(
            _logistic(np.zeros((len(scores), 0)), scores, pooled.weights)[0]
        ),
    }
