"""The class priors that another estimator's probabilities assume."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import Pipeline
from sklearn.utils.class_weight import compute_class_weight

from linbayes.core.linalg.arrays import Vector

# The parameters by which estimators tilt their probabilities away from the class frequencies.
_TILTS = ("class_weight", "class_weights", "auto_class_weights", "priors", "class_prior")
_NEUTRAL = {"scale_pos_weight": 1, "is_unbalance": False, "fit_prior": True}


def assumed_priors(estimator: Any, classes: Any, shares: Vector) -> Vector | None:
    """`shares` are the class frequencies in the training rows. None where there is no telling."""
    if isinstance(estimator, FrozenEstimator):
        return assumed_priors(estimator.estimator, classes, shares)
    if isinstance(estimator, Pipeline):
        resampled = any(hasattr(step, "fit_resample") for _, step in estimator.steps)
        last = estimator.steps[-1][1]
        return _own_priors(last) if resampled else assumed_priors(last, classes, shares)
    if hasattr(estimator, "best_estimator_"):
        return assumed_priors(estimator.best_estimator_, classes, shares)
    if (own := _own_priors(estimator)) is not None:
        return own
    if isinstance(estimator, CalibratedClassifierCV) or not _is_tilted(estimator):
        return shares
    if isinstance(estimator, LogisticRegression | LogisticRegressionCV):
        if estimator.class_weight == "balanced":
            return np.full(len(shares), 1 / len(shares))
        tilted = shares * compute_class_weight(estimator.class_weight, classes=classes, y=classes)
        return tilted / tilted.sum()
    # A tree or a margin answers to class weights in a way that no change of priors undoes.
    return None


def _own_priors(estimator: Any) -> Vector | None:
    if hasattr(estimator, "class_log_prior_"):
        found = np.exp(estimator.class_log_prior_)
    else:
        found = getattr(estimator, "priors_", getattr(estimator, "class_prior_", None))
    return None if found is None else np.asarray(found, dtype=np.float64) / np.sum(found)


def _is_tilted(estimator: Any) -> bool:
    for path, value in estimator.get_params(deep=True).items():
        name = path.rpartition("__")[2]
        if value is not None and (name in _TILTS or (name in _NEUTRAL and value != _NEUTRAL[name])):
            return True
    return False
