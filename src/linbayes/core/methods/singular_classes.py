"""This module detects where the textbook's covariances give no usable classifier.

Each function returns a sentence that describes the fault, or "" if there is none.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from linbayes.common.arrays import Mask
from linbayes.core.methods.tuned_classes import Tuner
from linbayes.core.solvers.class_scatters import ClassScatters
from linbayes.errors import counted, quoted

# A class is suspect if estimating its covariance costs its new rows this much log density, or if in
# some direction its sd is under this share of the pooled one.
_HANDICAP = 3.0
_NARROW = 0.03
_NEARLY_ALL = 0.85  # a class takes all if it gets over this share of every other class's rows


def singularity(classes: ClassScatters, covariance: str) -> str:
    """Describe a covariance that is singular in a way that dropping columns wouldn't mend.

    Either the rows are too few for the columns, or a column is degenerate in some classes only.
    """
    shared = classes.scatters("shared")[0]
    too_few = shared.weight - shared.n_means < len(classes.columns)
    if covariance == "shared" and too_few and shared.singular_columns.any():
        return classes.fault(covariance, 0, shared)
    if covariance == "full":
        for k, scatter in enumerate(classes.scatters("full")):
            if (scatter.singular_columns & (too_few | ~shared.singular_columns)).any():
                return classes.fault(covariance, k, scatter)
    return ""


def near_singularity(classes: ClassScatters, covariance: str, tuner: Callable[[], Tuner]) -> str:
    """Describe a class so nearly singular that it gets nearly all new rows, or nearly none.

    Cheap signs mark the suspects, and the leave-one-out confusion then decides. The smallest class
    at fault is named.
    """
    if covariance != "full" or len(classes.groups) < 2:
        return ""
    n = np.array([group.weight for group in classes.groups])
    p = len(classes.columns)
    # About what an estimated covariance takes from the log density of a new row of its class.
    handicaps = p * (p + 3) / (4 * np.maximum(n - p - 2, 0.5))
    few = (n < 5 * p) & (handicaps > _HANDICAP)
    narrow = classes.narrowness() < _NARROW
    if not (few | narrow).any():
        return ""
    confusion = tuner().textbook_confusion(0.0)
    takes_all: Mask = np.maximum(confusion, np.eye(len(n))).min(axis=0) > _NEARLY_ALL
    at_fault = (confusion.diagonal() < 1 / 3) & few & (n < 2 * p + 3)
    if takes_all.any():
        # Either other classes are too small to hold their rows, or the taker is too narrow.
        at_fault |= few & ~takes_all
        if not at_fault.any():
            at_fault = narrow & takes_all
    if not at_fault.any():
        return ""
    k = int(np.where(at_fault, n, np.inf).argmin())
    share = "nearly all" if takes_all[k] else "few of its own"
    return (
        f"The covariance of class {quoted(classes.labels[k])} ({counted(n[k], 'row')}, "
        f"{counted(p, 'column')}) is so nearly singular that it would get {share} new rows."
    )
