"""Telling where the textbook's covariances give no usable classifier."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.core.linalg.arrays import Mask
from linbayes.core.methods.tuned_classes import Tuner
from linbayes.core.solvers.class_scatters import ClassScatters
from linbayes.errors import counted, quoted

_HANDICAP = 3.0  # in log odds, from which a class of few rows may lose its own
_NARROW = 0.03  # of the pooled sd, in some direction, below which a class may take every row


def singularity(classes: ClassScatters, covariance: str) -> str:
    """Say where a covariance is singular in a way that dropping columns wouldn't mend."""
    whole = classes.scatters("shared")[0]
    too_few = whole.weight - whole.n_means < len(classes.columns)
    if covariance == "shared" and too_few and whole.singular_columns.any():
        return classes.fault(covariance, 0, whole)
    if covariance == "full":
        for at, part in enumerate(classes.scatters("full")):
            if (part.singular_columns & (too_few | ~whole.singular_columns)).any():
                return classes.fault(covariance, at, part)
    return ""


def near_singularity(classes: ClassScatters, covariance: str, tuner: Callable[[], Tuner]) -> str:
    """Say where a class is so nearly singular that it gets nearly all new rows, or nearly none."""
    if covariance != "full" or len(classes.groups) < 2:
        return ""
    weights, size = np.array([group.weight for group in classes.groups]), len(classes.columns)
    # About what an estimated covariance takes from the log density of a new row of its class.
    handicaps = size * (size + 3) / (4 * np.maximum(weights - size - 2, 0.5))
    few, narrow = (weights < 5 * size) & (handicaps > _HANDICAP), classes.narrowness() < _NARROW
    if not (few | narrow).any():
        return ""
    confusion = tuner().textbook_confusion(0.0)
    takes_all: Mask = np.maximum(confusion, np.eye(len(weights))).min(axis=0) > 0.85
    starved = (confusion.diagonal() < 1 / 3) & few & (weights < 2 * size + 3)
    if takes_all.any() and not (starved := starved | (few & ~takes_all)).any():
        starved = narrow & takes_all
    if not starved.any():
        return ""
    at = int(np.where(starved, weights, np.inf).argmin())
    share = "nearly all" if takes_all[at] else "few of its own"
    return (
        f"The covariance of class {quoted(classes.labels[at])} ({counted(weights[at], 'row')}, "
        f"{counted(size, 'column')}) is so nearly singular that it would get {share} new rows."
    )
