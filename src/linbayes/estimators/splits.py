"""Scikit-learn's splitters, read as a fold for each row."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.model_selection import check_cv

from linbayes.core.linalg.arrays import Indices
from linbayes.errors import InputError
from linbayes.estimators import inputs
from linbayes.estimators.inputs import Input


def has_splits(cv: Any) -> bool:
    """Whether `cv` is a splitter or a list of splits, and not a number of folds."""
    return isinstance(cv, list) or hasattr(cv, "get_n_splits")


def fold_of_rows(cv: Any, x: Any, y: Input, weight: Any) -> Indices:
    """Return the fold of each row that has a positive weight."""
    splits, fold_of = list(check_cv(cv).split(x, y)), np.full(len(y), -1)
    for fold, (_, test) in enumerate(splits):
        fold_of[test] = fold
    whole = all(len(train) + len(test) == len(y) for train, test in splits)
    if not whole or fold_of.min() < 0 or sum(len(test) for _, test in splits) > len(y):
        raise InputError("cv must hold each row out once and train on all the rest, as KFold does.")
    weight = inputs.checked_weights(weight, len(y))
    return fold_of if weight is None else fold_of[weight > 0]
