"""The estimators for ordered classes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.common.notices import Notice, announce
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Source
from linbayes.errors import InputError, listing
from linbayes.estimators import inputs
from linbayes.estimators.base import Classifier
from linbayes.estimators.inputs import Input


class OrdinalClassifier(Classifier):
    order: Sequence[Any] | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.poor_score = True  # on classes that have no order
        return tags

    def _source(self, X: Input, y: Input, weight: Any, classes: Any, *, reset: bool) -> Source:
        self._method()  # which checks the order
        dtype, order = getattr(y, "dtype", None), self.order
        if order is None and dtype is not None and getattr(dtype, "ordered", False):
            order = list(dtype.categories)
        if order is not None and len(set(order)) < len(order):
            raise InputError("order must name each class once.")
        found = super()._source(
            X, y, weight, None if order is None else np.array(order), reset=reset
        )
        if order is None and len(self.classes_) > 2 and isinstance(self.classes_[0], str):
            text = f"With no order given, the classes are taken as {listing(self.classes_)}."
            announce([Notice("data", text)])
        return replace(found, layout=replace(found.layout, relative=True))

    @property
    def _estimates(self) -> Vector:
        estimates: Vector = self._fitted.responses[0].coefficients
        return estimates

    @property
    def coef_(self) -> Vector:
        """For one unit of each column, the change in the link of the chance of a higher class."""
        return self._estimates[1 : self._layout.n_slopes + 1]

    @property
    def cut_points_(self) -> Vector:
        """The link of the chance of a higher class is ``X @ coef_`` less each cut point."""
        return self._estimates[self._layout.n_slopes + 1 :]

    @property
    def covariance_(self) -> Matrix:
        """Of the cut points, and then the slopes."""
        covariance: Matrix = self._fitted.covariance(self._layout)[0]
        return covariance

    def predict_proba_interval(self, X: Input, level: float = 0.95) -> Array:
        """An interval for each class probability: shape (n, classes, 2)."""
        fit = self._fitted
        return inputs.predict_rows(self, X, lambda x: fit.proba_interval(x, level))


class OrdinalRegression(OrdinalClassifier):
    """Ordered classes under a cumulative link, by maximum likelihood.

    Parameters
    ----------
    order : sequence or None
        The classes, from the lowest up. By default, that of an ordered category, or sorted.
    link : {"logit", "probit"}
        The logit gives proportional odds.

    Examples
    --------
    >>> X, y = [[x] for x in range(9)], [1, 1, 2, 1, 2, 3, 2, 3, 3]
    >>> OrdinalRegression().fit(X, y).predict([[0], [4], [8]])
    array([1, 2, 3])
    """

    _model = "ordinal"

    def __init__(self, *, order: Sequence[Any] | None = None, link: str = "logit") -> None:
        self.order = order
        self.link = link


class BayesianOrdinalRegression(OrdinalClassifier):
    """Ordered classes under a cumulative link, with a posterior.

    Parameters
    ----------
    order : sequence or None
        As in `OrdinalRegression`.
    prior : Prior or None
        By default, sd 2.5 on the slopes of standardised columns.
    link : {"logit", "probit"}
        As in `OrdinalRegression`. The default prior's sds are converted to the link's units.

    Examples
    --------
    >>> X, y = [[x] for x in range(9)], [1, 1, 2, 1, 2, 3, 2, 3, 3]
    >>> BayesianOrdinalRegression().fit(X, y).predict([[0], [4], [8]])
    array([1, 2, 3])
    """

    _model = "bayes-ordinal"

    def __init__(
        self, *, order: Sequence[Any] | None = None, prior: Prior | None = None, link: str = "logit"
    ) -> None:
        self.order = order
        self.prior = prior
        self.link = link

    @property
    def log_evidence_(self) -> float:
        return float(self._fitted.responses[0].stats["log_evidence"])
