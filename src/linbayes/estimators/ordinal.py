"""The estimators for ordered classes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from sklearn.utils import Tags

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.common.notices import Notice, announce
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Source
from linbayes.errors import InputError, listing
from linbayes.estimators import inputs
from linbayes.estimators.base import Classifier
from linbayes.estimators.inputs import Input


class OrdinalClassifier(Classifier[RegressionFit]):
    """A cumulative-link regression of ordered classes, with or without a prior."""

    order: Sequence[Hashable] | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.poor_score = True  # on classes that have no order
        return tags

    def _source(
        self, X: Input, y: Input, weight: Input, classes: inputs.Labels | None, *, reset: bool
    ) -> Source:
        """Return the rows as a source, with classes as in `order` or in y's ordered categories."""
        self._method()  # which checks the order
        dtype, order = getattr(y, "dtype", None), self.order
        if order is None and dtype is not None and getattr(dtype, "ordered", False):
            order = list(dtype.categories)
        if order is not None and len(set(order)) < len(order):
            raise InputError("order must name each class once.")
        classes = None if order is None else np.array(order)
        source = super()._source(X, y, weight, classes, reset=reset)
        if order is None and len(self.classes_) > 2 and isinstance(self.classes_[0], str):
            text = f"With no order given, the classes are taken as {listing(self.classes_)}."
            announce([Notice("data", text)])
        return replace(source, layout=replace(source.layout, relative=True))

    @property
    def _estimates(self) -> Vector:
        """The coefficients: the intercept's place, the slopes, and then the cut points."""
        estimates: Vector = self._fitted.responses[0].coefficients
        return estimates

    @property
    def coef_(self) -> Vector:
        """The change in the link of the chance of a higher class, for one unit of each column."""
        return self._estimates[1 : self._layout.n_slopes + 1]

    @property
    def cut_points_(self) -> Vector:
        """The cut points. The link of the chance of a higher class is ``X @ coef_`` less each."""
        return self._estimates[self._layout.n_slopes + 1 :]

    @property
    def covariance_(self) -> Matrix:
        """The covariance of the cut points, and then the slopes."""
        covariance: Matrix = self._fitted.covariance(self._layout)[0]
        return covariance

    def predict_proba_interval(self, X: Input, level: float = 0.95) -> Array:
        """Return an interval for each class probability, with shape (n, classes, 2)."""
        fit = self._fitted
        return inputs.predict_rows(self, X, lambda x: fit.proba_interval(x, level))


class OrdinalRegression(OrdinalClassifier):
    """Ordered classes under a cumulative link, by maximum likelihood.

    Parameters
    ----------
    order : sequence or None
        The classes, from the lowest up. By default, that of an ordered category, or sorted.
    link : {"logit", "probit", "cloglog"}
        The logit gives proportional odds.

    Examples
    --------
    >>> X, y = [[x] for x in range(9)], [1, 1, 2, 1, 2, 3, 2, 3, 3]
    >>> OrdinalRegression().fit(X, y).predict([[0], [4], [8]])
    array([1, 2, 3])
    """

    _model = "ordinal"

    def __init__(self, *, order: Sequence[Hashable] | None = None, link: str = "logit") -> None:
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
    link : {"logit", "probit", "cloglog"}
        As in `OrdinalRegression`. The default prior's sds are converted to the link's units.

    Examples
    --------
    >>> X, y = [[x] for x in range(9)], [1, 1, 2, 1, 2, 3, 2, 3, 3]
    >>> BayesianOrdinalRegression().fit(X, y).predict([[0], [4], [8]])
    array([1, 2, 3])
    """

    _model = "bayes-ordinal"

    def __init__(
        self,
        *,
        order: Sequence[Hashable] | None = None,
        prior: Prior | None = None,
        link: str = "logit",
    ) -> None:
        self.order = order
        self.prior = prior
        self.link = link

    @property
    def log_evidence_(self) -> float:
        """The log marginal likelihood of the rows."""
        return float(self._fitted.responses[0].stats["log_evidence"])
