"""How sharp stated probabilities are, and whether they run high or low."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, entr, expit, log_expit, logit, ndtri

from linbayes.core.decision.ranking import Ranking, auc_within
from linbayes.core.decision.scores import ClassScores
from linbayes.core.families.binomial import Binomial
from linbayes.core.fits.history import History
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.solvers.likelihood import Likelihood
from linbayes.core.solvers.newton import newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.engine.parts import LocalParts

_SURPRISES = 0.25  # that any table may hold, so that one mislabelled row condemns no model


def _logistic(x: Matrix, offset: Vector, counts: Matrix, precision: float = 0.0) -> Vector:
    """Return the intercept and slopes under a ridge, or NaN if the likelihood has no maximum."""
    y, size = np.repeat([0, 1], len(x)), x.shape[1]
    rows = Block(np.vstack([x, x]), y, counts.ravel(), offset=np.tile(offset, 2))
    source = Source(LocalParts.of([rows.take(np.flatnonzero(counts))]), Layout(("score",) * size))
    likelihood = Likelihood(Binomial(), source.layout.names, np.zeros(size), np.zeros(size))
    objective = Objective(source, likelihood, np.arange(size + 1), np.full(size + 1, precision))
    found = newton(objective, np.zeros(size + 1), History(), 1e-9, 30)
    return found.point if found.converged else np.full(size + 1, np.nan)


def ranking_figures(fits: Sequence[ClassScores], level: float = 0.95) -> dict[str, float]:
    """Return the AUC with its interval, comparing only rows that one and the same fit scored.

    With more than two classes, it is the mean of each one's against the rest.
    """
    each = []
    if fits:
        by_class = zip(*(fit.rankings for fit in fits), strict=True)
        counts = reduce(ClassScores.merge, fits).effective_counts()
        each = [pair for pair in map(auc_within, by_class, counts) if not math.isnan(pair[0])]
    # The mean of the errors is the most that the error of a mean can be.
    auc, error = np.mean(each, axis=0) if each else (math.nan, math.nan)
    half = ndtri((1 + level) / 2) * error / (auc * (1 - auc)) if 0 < auc < 1 else math.nan
    lower, upper = expit(logit(auc) + np.array([-half, half]))
    return {"auc": float(auc), "auc_lower": float(lower), "auc_upper": float(upper)}


def calibration_figures(rankings: Sequence[Ranking]) -> dict[str, float]:
    """With more than two classes, each is judged against the rest."""
    known = [each for each in rankings if each.weights.any(axis=1).all()]
    if not known:
        return dict.fromkeys(("calibration_slope", "calibration_intercept"), math.nan)
    pooled = reduce(operator.add, known)
    scores = pooled.scores
    if len(rankings) > 1:
        scores = logit(np.exp(np.minimum(scores, -1e-16)))
    scores, (others, events) = np.clip(scores, -36, 36), pooled.weights > 0
    overlap = (
        scores[events].min() < scores[others].max() and scores[others].min() < scores[events].max()
    )
    slope = _logistic(scores[:, None], 0 * scores, pooled.weights)[1] if overlap else math.nan
    level = _logistic(np.zeros((len(scores), 0)), scores, pooled.weights)[0]
    return {"calibration_slope": float(slope), "calibration_intercept": float(level)}


class Miscalibration(NamedTuple):
    deviance: float  # at most chi-squared on 4 degrees of freedom, if the probabilities hold
    share: float  # what recalibrating would save, of the log loss of the event's frequency alone
    too_sure: bool  # whether the rows' log loss is more than the probabilities promise

    def p_value(self, dispersion: float = 1.0) -> float:
        return float(chdtrc(4, self.deviance / dispersion))


def miscalibration(ranking: Ranking) -> Miscalibration:
    """Test the probabilities of a ranking, by how much a smooth correction of their log odds gains.

    The likelihood is the model's own, so a surprise counts for what the model said of it, and rows
    that are certain and right count for nothing. The correction's terms have fixed units and a
    ridge. So it can't exploit the tiny steps by which leaving a row out tells on its class.
    """
    counts = ranking.weights
    total, floor = counts.sum(), _SURPRISES / max(counts.sum(), 1.0)
    p = (ranking.scores + floor) / (1 + 2 * floor)
    log_odds, information = logit(p), counts.sum(axis=0) * p * (1 - p)
    spread = (log_odds - information @ log_odds / information.sum()) / 2
    bent = np.tanh(spread / 1.5)
    x = np.column_stack([spread, bent**2, bent**3])
    correction = _logistic(x, log_odds, counts, 1.0)

    def log_loss(eta: Vector) -> float:
        return float(-counts[0] @ log_expit(-eta) - counts[1] @ log_expit(eta))

    loss, frequency = log_loss(log_odds), (counts[1].sum() + 0.5) / (total + 1)
    gain = loss - log_loss(log_odds + correction[0] + x @ correction[1:])
    gain = float(np.nan_to_num(gain - correction @ correction / 2))
    promised = counts.sum(axis=0) @ (entr(p) + entr(1 - p))
    share = (gain - 1) / (total * (entr(frequency) + entr(1 - frequency)))
    return Miscalibration(2 * gain, float(share), bool(loss > promised))
