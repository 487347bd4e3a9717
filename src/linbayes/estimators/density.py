"""A classifier for class densities that are known."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
)

from linbayes.core.decision.loss import ClassPriors, class_priors, log_of
from linbayes.core.linalg.arrays import Array, Matrix, Vector, finite_array, log_softmax
from linbayes.errors import InputError, quoted
from linbayes.estimators import inputs
from linbayes.estimators.base import log_odds
from linbayes.estimators.inputs import Input


class DensityClassifier(ClassifierMixin, BaseEstimator):
    """Bayes's rule for class densities that are already known. It needs no fitting.

    Parameters
    ----------
    densities : mapping by class, or sequence
        Each has `logpdf`, `logpmf` or `pdf`, as frozen SciPy distributions do, or is a function
        that returns the density.
    priors : sequence, mapping by class, or None
        Equal by default.

    Examples
    --------
    >>> from scipy import stats
    >>> model = DensityClassifier({"salmon": stats.norm(4, 1), "bass": stats.norm(7, 1.5)})
    >>> model.predict([[3.0], [8.0]]).tolist()
    ['salmon', 'bass']
    """

    def __init__(self, densities: Any, priors: ClassPriors | None = None) -> None:
        self.densities = densities
        self.priors = priors

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def _by_class(self) -> dict[Any, Any]:
        given = self.densities
        found = dict(given) if isinstance(given, Mapping) else dict(enumerate(given))
        if len(found) < 2:
            raise InputError("A classifier needs a density for each of at least two classes.")
        # Sorted, as scikit-learn's metrics assume.
        return dict(sorted(found.items()))

    @property
    def classes_(self) -> inputs.Labels:
        return np.array(list(self._by_class()))

    @property
    def priors_(self) -> Vector:
        classes = list(self._by_class())
        if self.priors is None:
            return np.full(len(classes), 1 / len(classes))
        priors = self.priors
        if isinstance(self.densities, Mapping) and not hasattr(priors, "items"):
            given = list(self.densities)
            priors = dict(zip(given, class_priors(priors, given), strict=True))
        return class_priors(priors, classes)

    def fit(self, X: Input = None, y: Input = None) -> Self:
        """Check the densities and priors. Nothing is learned."""
        self.priors_  # noqa: B018
        return self

    def log_density(self, X: Input) -> Matrix:
        """Each class's log density at each row: shape (n, classes)."""
        x = finite_array("X", X)
        x = x[:, 0] if x.ndim == 2 and x.shape[1] == 1 else np.atleast_1d(x)
        columns = []
        for label, density in self._by_class().items():
            exact = getattr(density, "logpdf", None) or getattr(density, "logpmf", None)
            plain = getattr(density, "pdf", density)
            if not callable(exact or plain):
                raise InputError(f"The density of class {quoted(label)} has no logpdf or pdf.")
            values = np.ravel(exact(x) if exact else log_of(plain(x)))
            if len(values) != len(x) or np.isnan(values).any():
                raise InputError(f"The density of class {quoted(label)} must give one value a row.")
            columns.append(values)
        return np.column_stack(columns)

    def predict_log_proba(self, X: Input) -> Matrix:
        """Log probabilities, one column for each of `classes_`."""
        joint = self.log_density(X) + log_of(self.priors_)
        if (lost := np.flatnonzero(~np.isfinite(joint.max(axis=1)))).size:
            raise InputError(
                f"At row index {lost[0]} every class has zero density, or one has infinite density."
            )
        return log_softmax(joint)

    def predict_proba(self, X: Input) -> Matrix:
        """Probabilities, one column for each of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Input) -> Array:
        """The log odds of `predict_proba`; with more than two classes, its logarithm."""
        return log_odds(self.predict_log_proba(X))

    def predict(self, X: Input) -> inputs.Labels:
        """The most probable class."""
        return np.asarray(self.classes_[self.predict_log_proba(X).argmax(axis=1)])
