"""The class priors that another estimator's probabilities assume."""

from __future__ import annotations

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import Pipeline
from sklearn.utils.class_weight import compute_class_weight

from linbayes.common.arrays import Vector
from linbayes.estimators.base import Classifier
from linbayes.estimators.inputs import Labels

# The parameters by which estimators tilt their probabilities away from the class frequencies.
_TILTS = ("class_weight", "class_weights", "auto_class_weights", "priors", "class_prior")
_NEUTRAL = {"scale_pos_weight": 1, "is_unbalance": False, "fit_prior": True}


def assumed_priors(
    estimator: BaseEstimator, classes: Labels, shares: Vector | None
) -> Vector | None:
    """Find the class priors behind a fitted estimator's probabilities, or None if nothing tells.

    `shares` are the class frequencies in the rows that it was fitted on, if those are known.
    """
    if isinstance(estimator, FrozenEstimator):
        return assumed_priors(estimator.estimator, classes, None)
    if survives_cloning(estimator):
        shares = None
    if isinstance(estimator, Pipeline):
        resampled = any(hasattr(step, "fit_resample") for _, step in estimator.steps)
        return assumed_priors(estimator.steps[-1][1], classes, None if resampled else shares)
    if hasattr(estimator, "best_estimator_"):
        return assumed_priors(estimator.best_estimator_, classes, shares)
    if isinstance(estimator, StackingClassifier):
        return assumed_priors(estimator.final_estimator_, classes, shares)
    if (recorded := _recorded_priors(estimator)) is not None:
        return recorded
    # A calibrator learns the frequencies of its own rows, unless it only fits a temperature.
    if isinstance(estimator, CalibratedClassifierCV) and estimator.method != "temperature":
        return shares
    if isinstance(estimator, LogisticRegression | LogisticRegressionCV):
        if estimator.class_weight == "balanced":
            return np.full(len(classes), 1 / len(classes))
        if shares is None:
            return None
        tilted = shares * compute_class_weight(estimator.class_weight, classes=classes, y=classes)
        return tilted / tilted.sum()
    # A tree or a margin answers to class weights in a way that no change of priors undoes.
    settings = estimator.get_params(deep=True)
    if _is_tilted(settings) or any(map(_brings_its_training, settings.values())):
        return None
    return shares


def survives_cloning(estimator: BaseEstimator) -> bool:
    """Say whether an estimator keeps its earlier training, as a frozen one does."""
    return hasattr(estimator, "__sklearn_clone__") and clone(estimator) is estimator


def _brings_its_training(part: object) -> bool:
    """Say whether a part of an ensemble or wrapper is a classifier fitted on other rows."""
    return not isinstance(part, type) and hasattr(part, "classes_") and survives_cloning(part)


def _recorded_priors(estimator: BaseEstimator) -> Vector | None:
    """Return the class priors that an estimator keeps in an attribute, if it keeps any."""
    if hasattr(estimator, "class_log_prior_"):
        priors = np.exp(estimator.class_log_prior_)
    else:
        priors = getattr(estimator, "priors_", getattr(estimator, "class_prior_", None))
    if priors is None and isinstance(estimator, Classifier):
        priors = estimator._fitted.class_weights
    return None if priors is None else np.asarray(priors, dtype=np.float64) / np.sum(priors)


def _is_tilted(settings: dict[str, object]) -> bool:
    """Say whether any parameter, at any depth, weights the classes or sets their priors."""
    for path, value in settings.items():
        name = path.rpartition("__")[2]
        if value is not None and (name in _TILTS or (name in _NEUTRAL and value != _NEUTRAL[name])):
            return True
    return False
