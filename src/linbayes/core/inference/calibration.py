"""This module measures the discrimination and the calibration of a classifier's probabilities."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, entr, expit, log_expit, logit, ndtri

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.decision.ranking import Ranking, auc_within
from linbayes.core.decision.scores import ClassScores
from linbayes.core.families.binomial import Binomial
from linbayes.core.fits.history import History
from linbayes.core.solvers.likelihood import GlmLikelihood
from linbayes.core.solvers.newton import newton
from linbayes.core.solvers.objective import Objective
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.parallel.parts import LocalParts

# Probabilities are kept this many rows' worth from 0 and 1, so that one mislabelled row condemns no
# model.
_SURPRISES = 0.25
_MOST_LOG_ODDS = 36  # about -log(EPS), past which a probability rounds to 1


def _logistic(x: Matrix, offset: Vector, counts: Matrix, precision: float = 0.0) -> Vector:
    """Fit a logistic regression, and return its intercept and slopes, or NaNs if it diverges.

    `counts` is (2, rows): the non-events and the events at each row of x. `precision` is that of a
    Gaussian prior about 0 on every coefficient, the intercept included.
    """
    n_slopes = x.shape[1]
    y = np.repeat([0, 1], len(x))
    rows = Block(np.vstack([x, x]), y, counts.ravel(), offset=np.tile(offset, 2))
    layout = Layout(("score",) * n_slopes)
    source = Source(LocalParts.of([rows.take(np.flatnonzero(counts))]), layout)
    likelihood = GlmLikelihood(Binomial(), layout.names, np.zeros(n_slopes), np.zeros(n_slopes))
    size = n_slopes + 1
    objective = Objective(source, likelihood, np.arange(size), np.full(size, precision))
    solution = newton(objective, np.zeros(size), History(), 1e-9, 30)
    return solution.point if solution.converged else np.full(size, np.nan)


def ranking_figures(fits: Sequence[ClassScores], level: float = 0.95) -> dict[str, float]:
    """Return the AUC with its interval, comparing only rows that one and the same fit scored.

    With more than two classes, it is the mean of each one's against the rest. The interval is from
    DeLong's standard error, by the delta method on the logit scale.
    """
    estimates = []
    if fits:
        by_class = zip(*(fit.rankings for fit in fits), strict=True)
        counts = reduce(ClassScores.merge, fits).effective_counts()
        estimates = [pair for pair in map(auc_within, by_class, counts) if not math.isnan(pair[0])]
    # The mean of the errors is the most that the error of a mean can be.
    auc, error = np.mean(estimates, axis=0) if estimates else (math.nan, math.nan)
    half = ndtri((1 + level) / 2) * error / (auc * (1 - auc)) if 0 < auc < 1 else math.nan
    lower, upper = expit(logit(auc) + np.array([-half, half]))
    return {"auc": float(auc), "auc_lower": float(lower), "auc_upper": float(upper)}


def calibration_figures(rankings: Sequence[Ranking]) -> dict[str, float]:
    """Return the calibration slope and intercept, which are 1 and 0 if the probabilities hold.

    The slope is that of a logistic regression of the event on its stated log odds. The intercept is
    fitted with the slope held at 1 (calibration in the large). The rankings are from
    `class_rankings`. With more than two classes, each is set against the rest, and all are pooled.
    """
    with_both = [ranking for ranking in rankings if ranking.weights.any(axis=1).all()]
    if not with_both:
        return dict.fromkeys(("calibration_slope", "calibration_intercept"), math.nan)
    pooled = reduce(operator.add, with_both)
    log_odds = pooled.scores
    if len(rankings) > 1:  # the scores are then log probabilities
        log_odds = logit(np.exp(np.minimum(pooled.scores, -1e-16)))
    log_odds = np.clip(log_odds, -_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    others, events = log_odds[pooled.weights[0] > 0], log_odds[pooled.weights[1] > 0]
    slope = math.nan
    if events.min() < others.max() and others.min() < events.max():  # or else it is infinite
        slope = _logistic(log_odds[:, None], np.zeros(len(log_odds)), pooled.weights)[1]
    intercept = _logistic(np.zeros((len(log_odds), 0)), log_odds, pooled.weights)[0]
    return {"calibration_slope": float(slope), "calibration_intercept": float(intercept)}


class Miscalibration(NamedTuple):
    """The result of a penalised likelihood-ratio test of stated probabilities."""

    deviance: float  # at most chi-squared on 4 degrees of freedom, if the probabilities hold
    share: float  # what recalibrating would save, of the log loss of the event's frequency alone
    too_sure: bool  # whether the rows' log loss is more than the probabilities promise

    def p_value(self, dispersion: float = 1.0) -> float:
        """Return the p-value, where the trials vary `dispersion` times as much as binomial ones."""
        return float(chdtrc(4, self.deviance / dispersion))


def miscalibration(ranking: Ranking) -> Miscalibration:
    """Test a ranking of probabilities, by how much a smooth correction of their log odds gains.

    The correction is a logistic regression on 1, u, t² and t³, with the log odds as its offset.
    Here u is half the centred log odds, and t = tanh(u / 1.5).

    The likelihood is the model's own, so a surprise counts for what the model said of it, and rows
    that are certain and right count for nothing. The correction's terms have fixed units and a
    ridge. So it can't exploit the tiny steps by which leaving a row out tells on its class.
    """
    counts = ranking.weights
    total = counts.sum()
    floor = _SURPRISES / max(total, 1.0)
    p = (ranking.scores + floor) / (1 + 2 * floor)
    log_odds = logit(p)
    information = counts.sum(axis=0) * p * (1 - p)
    u = (log_odds - information @ log_odds / information.sum()) / 2
    t = np.tanh(u / 1.5)
    x = np.column_stack([u, t**2, t**3])
    correction = _logistic(x, log_odds, counts, 1.0)

    def log_loss(eta: Vector) -> float:
        return float(-counts[0] @ log_expit(-eta) - counts[1] @ log_expit(eta))

    loss = log_loss(log_odds)
    gain = loss - log_loss(log_odds + correction[0] + x @ correction[1:])
    gain = float(np.nan_to_num(gain - correction @ correction / 2))
    promised = counts.sum(axis=0) @ (entr(p) + entr(1 - p))
    frequency = (counts[1].sum() + 0.5) / (total + 1)
    share = (gain - 1) / (total * (entr(frequency) + entr(1 - frequency)))
    return Miscalibration(2 * gain, float(share), bool(loss > promised))
