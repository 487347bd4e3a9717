"""The log probabilities of two classes, under a link whose predictor η may be uncertain.

Each function returns a column for each class, the event last. The rarer class is computed in log
space and the other from it, so that both keep their digits far in a tail.
"""

from __future__ import annotations

import math

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.families.probability_link import ProbabilityLink


def log_proba_at(link: ProbabilityLink, eta: Vector) -> Matrix:
    """Return the log probabilities at known values of η."""
    return np.column_stack([link.log_complement(eta), link.log_inverse(eta)])


def averaged_log_proba(
    link: ProbabilityLink, mean: Vector, variance: Vector, predictive: str
) -> Matrix:
    """Return the logs of the probabilities averaged over Gaussian η, as `predictive` says."""
    if predictive == "plugin":
        return log_proba_at(link, mean)
    if predictive == "probit":  # MacKay's approximation, which is for the logit link
        return log_proba_at(link, mean / np.sqrt(1 + math.pi * variance / 8))
    logs = np.full((2, len(mean)), np.nan)
    for rare, rows, log_mean in (
        (1, np.flatnonzero(mean <= 0), link.log_mean),
        (0, np.flatnonzero(mean > 0), link.log_mean_complement),
    ):
        if len(rows):
            logs[rare, rows] = of_rare = log_mean(mean[rows], variance[rows])
            logs[1 - rare, rows] = np.log1p(-np.exp(of_rare))
    if not mean.all():  # under a symmetric link, rounding must not break a tie
        even = mean == 0
        logs[0, even] = link.log_mean_complement(mean[even], variance[even])
        logs[:, even] -= np.logaddexp(*logs[:, even])
    return logs.T


def mixed_log_proba(
    link: ProbabilityLink, means: Matrix, variances: Matrix, weights: Vector, predictive: str
) -> Matrix:
    """Return `averaged_log_proba` over a mixture, whose components are on the last axis."""
    logs = averaged_log_proba(link, means.ravel(), variances.ravel(), predictive)
    if len(weights) == 1:
        return logs
    event_is_rare = (means @ weights < 0)[:, None]
    of_other, of_event = logs.T.reshape(2, *means.shape)
    by_component = np.where(event_is_rare, of_event, of_other)
    top = by_component.max(axis=1)
    rare = top + np.log(np.exp(by_component - top[:, None]) @ weights)
    both = np.column_stack([np.log1p(-np.exp(rare)), rare])
    return np.where(event_is_rare, both, both[:, ::-1])
