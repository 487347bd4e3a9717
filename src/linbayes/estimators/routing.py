"""How weights and groups reach an inner estimator or a splitter, with routing on or off."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import BaseCrossValidator, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    process_routing,
)

from linbayes.common.arrays import Indices
from linbayes.errors import ArgumentError, InputError, listing
from linbayes.estimators import inputs
from linbayes.estimators.inputs import Input

Splitter: TypeAlias = BaseCrossValidator | list[tuple[Indices, Indices]]
"""One of scikit-learn's splitters, or a list of the training and test rows of each split."""
Folds: TypeAlias = int | Splitter
"""A number of folds, or a splitter."""


def _routing_is_on() -> bool:
    return bool(get_config()["enable_metadata_routing"])


def router(owner: BaseEstimator, callee: str, **child: object) -> MetadataRouter:
    """Build the router of an estimator whose `fit` calls one method of one child."""
    mapping = MethodMapping().add(caller="fit", callee=callee)
    routes = MetadataRouter(owner=type(owner).__name__).add_self_request(owner)
    return routes.add(method_mapping=mapping, **child)


def _innermost(estimator: BaseEstimator, *, in_searches: bool = True) -> tuple[BaseEstimator, str]:
    """Find the last step within pipelines and searches, and the prefix of its fit parameters."""
    if isinstance(estimator, Pipeline):
        name, last = estimator.steps[-1]
        inner, prefix = _innermost(last, in_searches=in_searches)
        return inner, f"{name}__{prefix}"
    is_search = hasattr(estimator, "refit") and hasattr(estimator, "estimator")
    if in_searches and is_search and not isinstance(estimator, FrozenEstimator):
        return _innermost(estimator.estimator)
    return estimator, ""


def inner_fit_params(
    owner: BaseEstimator, sample_weight: Input, params: dict[str, Any]
) -> dict[str, Any]:
    """Work out what a wrapper's `fit` passes on to that of its `estimator`."""
    # A search takes the weights under their own name, or its scores would go without them.
    inner, prefix = _innermost(owner.estimator, in_searches=False)
    if sample_weight is not None and not isinstance(inner, FrozenEstimator):
        name = "sample_weight" if _routing_is_on() else f"{prefix}sample_weight"
        params = {name: sample_weight, **params}
    if not _routing_is_on():
        return params
    return dict(process_routing(owner, "fit", **params).estimator.fit)


def training_weight(estimator: BaseEstimator, params: dict[str, Any]) -> Input:
    """Pick out of an estimator's fit parameters the weights that its last step is trained with."""
    inner, prefix = _innermost(estimator)
    if not _routing_is_on():
        return params.get(f"{prefix}sample_weight")
    if inner is estimator:
        return params.get("sample_weight")
    mapping = MethodMapping().add(caller="fit", callee="fit")
    routes = MetadataRouter(owner=type(estimator).__name__).add(method_mapping=mapping, last=inner)
    return routes.route_params(caller="fit", params=params).last.fit.get("sample_weight")


def has_splits(cv: object) -> bool:
    """Say whether `cv` is a splitter or a list of splits, and not a number of folds."""
    return isinstance(cv, list) or hasattr(cv, "get_n_splits")


def splitter_of(estimator: BaseEstimator) -> Splitter | None:
    """Give the splitter, or list of splits, by which an estimator chooses its penalty, if any."""
    cv = getattr(estimator, "cv", None)
    chooses = "cv" in (getattr(estimator, "alpha", None), getattr(estimator, "C", None))
    return cv if chooses and has_splits(cv) else None


def fold_numbers(
    estimator: BaseEstimator, x: Input, y: Input, weight: Input, params: dict[str, Any]
) -> Indices | None:
    """Give the fold of each row that has weight, or None where the estimator has no splitter."""
    splitter = splitter_of(estimator)
    if splitter is not None and _routing_is_on():
        params = process_routing(estimator, "fit", **params).splitter.split
    elif unknown := [name for name in params if splitter is None or name != "groups"]:
        raise ArgumentError(
            f"{type(estimator).__name__}.fit has no use for {listing(unknown)}. It takes groups "
            "only where a splitter such as GroupKFold, given as cv, chooses the penalty."
        )
    if splitter is None:
        return None
    with inputs.as_input_errors():
        splits = list(check_cv(splitter).split(x, y, **params))
    fold_of = np.full(len(y), -1)
    for fold, (_, test) in enumerate(splits):
        fold_of[test] = fold
    trains_on_rest = all(len(train) + len(test) == len(y) for train, test in splits)
    n_held_out = sum(len(test) for _, test in splits)
    if not trains_on_rest or fold_of.min() < 0 or n_held_out > len(y):
        raise InputError("cv must hold each row out once and train on all the rest, as KFold does.")
    weight = inputs.checked_weights(weight, len(y))
    return fold_of if weight is None else fold_of[weight > 0]
