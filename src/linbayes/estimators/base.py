"""What all estimators share, and what all classifiers share."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import numpy as np
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import check_cv
from sklearn.utils.validation import check_is_fitted

from linbayes import errors
from linbayes.api.frames import answered
from linbayes.common import checks
from linbayes.common.arrays import Array, Matrix
from linbayes.common.labels import label_of
from linbayes.common.notices import CATEGORIES, announce
from linbayes.core.inference.drift import is_approximate
from linbayes.core.methods import registry
from linbayes.core.methods.method import Method
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.display.describe import describe
from linbayes.display.results import as_frame, statistics
from linbayes.display.summary import Summary
from linbayes.estimators import inputs, routing
from linbayes.estimators.inputs import Input
from linbayes.estimators.updating import Stream
from linbayes.io.interop import Frame, is_pandas


class ConvergenceWarning(errors.ConvergenceWarning, exceptions.ConvergenceWarning):
    """Ours and scikit-learn's at once, so that a filter for either catches it."""


class Estimator(BaseEstimator):
    _fit: Any
    _layout: Layout
    _fitted_by: Any
    _fitted_on_pandas = False
    _stream = Stream()
    _model: ClassVar[str]  # its name in the registry

    def _method(self, **changed: Any) -> Method[Any]:
        options = registry.MODELS[self._model].options
        given = {
            option.name: getattr(self, option.name)
            for option in options
            if hasattr(self, option.name)
        }
        checks.choice("weight_type", given.get("weight_type", "count"), ("count", "precision"))
        checks.choice("errors", given.get("errors", "auto"), ("auto", "classical"))
        return registry.make_method(self._model, given | changed)

    def get_metadata_routing(self) -> Any:
        """Tell scikit-learn which metadata this estimator, and any splitter of its own, takes."""
        if (splitter := routing.splitter_of(self)) is None:
            return super().get_metadata_routing()
        return routing.router(self, "split", splitter=check_cv(splitter))

    def __sklearn_is_fitted__(self) -> bool:
        return "_fit" in self.__dict__

    def _run(self, source: Source, *, resume: bool, **how: Any) -> Self:
        method = self._method()
        if resume and is_approximate(self._fit):
            self._fit, self._stream = self._stream.continued(method, self._fit, source, **how)
        else:
            self._fit = method.run(source, self._fit if resume else None, **how)
            if hasattr(self, "partial_fit") and is_approximate(self._fit):
                self._stream = Stream.of(source)
        self._layout, self._fitted_by = source.layout, method
        announce(self._fit.notices, {**CATEGORIES, "convergence": ConvergenceWarning})
        return self

    def _start_over(self) -> None:
        """So that a fit that fails leaves no earlier model under the new column names."""
        self.__dict__.pop("_fit", None)

    @property
    def _fitted(self) -> Any:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._fit

    @property
    def stats_(self) -> dict[str, Any]:
        """The fit's statistics by name. One that is undefined is None."""
        return statistics(self._fitted, self._layout)

    def coefficients(self, level: float = 0.95) -> Frame:
        """Return a table of the coefficients, with intervals of probability `level`.

        Its columns are ``term, estimate, std_error, lower, upper``, and then what suits the model.
        It is a pandas frame if X was one in `fit`, and otherwise a polars frame.
        """
        frame = as_frame(self._fitted.coefficients(self._layout, level))
        return answered(frame, fitted_on_pandas=self._fitted_on_pandas)

    def summary(self, level: float = 0.95) -> Summary:
        """The fit in words and tables."""
        fit = self._fitted
        return describe(self._fitted_by, fit, self._layout, level)


class Classifier(ClassifierMixin, Estimator):
    classes_: inputs.Labels

    def fit(self, X: Input, y: Input, sample_weight: Input = None) -> Self:
        """Fit to the rows. Weights are counts."""
        self._start_over()
        return self._run(self._source(X, y, sample_weight, None, reset=True), resume=False)

    def _continue(self, X: Input, y: Input, classes: Any, sample_weight: Input) -> Self:
        resume = self.__sklearn_is_fitted__()
        if resume and classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise errors.InputError("classes must stay as they were in the first call.")
        known = self.classes_ if resume else None if classes is None else np.unique(classes)
        source = self._source(X, y, sample_weight, known, reset=not resume)
        return self._run(source, resume=resume, partial=True)

    def _source(self, X: Input, y: Input, weight: Any, classes: Any, *, reset: bool) -> Source:
        y, x = inputs.checked_labels(y), inputs.checked_x(self, X, reset=reset)
        if reset:
            self._fitted_on_pandas = is_pandas(X)
        self.classes_ = inputs.present_classes(y, weight) if classes is None else classes
        labels = tuple(map(label_of, self.classes_))
        layout = Layout(inputs.column_names(self), getattr(self, "fit_intercept", True), labels)
        return inputs.make_source(x, y, weight, layout, self.classes_)

    def _log_proba(self, rows: Block) -> Matrix:
        return self._fit.predict(rows)

    def predict_log_proba(self, X: Input) -> Array:
        """Log probabilities by class, exact far into both tails."""
        return inputs.predict_rows(self, X, self._log_proba)

    def predict_proba(self, X: Input) -> Array:
        """Probabilities, one column for each of `classes_`."""
        return inputs.predict_rows(self, X, self._log_proba, np.exp)

    def predict(self, X: Input) -> inputs.Labels:
        """The most probable class. In a tie, the first."""
        return inputs.predict_rows(
            self, X, self._log_proba, lambda p: self.classes_[p.argmax(axis=1)]
        )

    def decision_function(self, X: Input) -> Array:
        """The log odds of `predict_proba`; with more than two classes, its logarithm."""
        return inputs.predict_rows(self, X, self._log_proba, log_odds)


def log_odds(log_proba: Matrix) -> Matrix:
    return log_proba[:, 1] - log_proba[:, 0] if log_proba.shape[1] == 2 else log_proba
