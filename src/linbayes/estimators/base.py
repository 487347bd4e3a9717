"""What all estimators share, and what all classifiers share."""

from __future__ import annotations

from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn import exceptions
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRequest, MetadataRouter
from sklearn.utils.validation import check_is_fitted

from linbayes import errors
from linbayes.api.frames import answered
from linbayes.common import checks
from linbayes.common.arrays import Array, Matrix
from linbayes.common.labels import label_of
from linbayes.common.notices import CATEGORIES, announce
from linbayes.core.fits.fit import Fit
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

F = TypeVar("F", bound=Fit)


class ConvergenceWarning(errors.ConvergenceWarning, exceptions.ConvergenceWarning):
    """This warning is both ours and scikit-learn's, so that a filter for either catches it."""


class Estimator(BaseEstimator, Generic[F]):
    """An estimator that runs one of the registry's models, and keeps its fit, of type F."""

    _fit: F
    _layout: Layout
    _fitted_by: Method[F]
    _fitted_on_pandas = False
    _stream = Stream()
    _model: ClassVar[str]  # its name in the registry

    def _method(self) -> Method[F]:
        """Build the registry's method from those parameters that are its options."""
        options = {
            option.name: getattr(self, option.name)
            for option in registry.MODELS[self._model].options
            if hasattr(self, option.name)
        }
        # Sampling weights and robust errors are for formulas only.
        checks.choice("weight_type", options.get("weight_type", "count"), ("count", "precision"))
        checks.choice("errors", options.get("errors", "auto"), ("auto", "classical"))
        return registry.make_method(self._model, options | self._overridden_options())

    def _overridden_options(self) -> dict[str, object]:
        """Return the method's options that aren't simply the parameters of the same name."""
        return {}

    def get_metadata_routing(self) -> MetadataRequest | MetadataRouter:
        """Tell scikit-learn which metadata this estimator, and any splitter of its own, takes."""
        if (splitter := routing.splitter_of(self)) is None:
            return super().get_metadata_routing()
        return routing.router(self, "split", splitter=check_cv(splitter))

    def __sklearn_is_fitted__(self) -> bool:
        return "_fit" in self.__dict__

    def _run(self, source: Source, *, resume: bool, **how: Any) -> Self:
        """Fit the source or, with `resume`, update the fit, and warn of its notices.

        `how` is passed on to the method's `run`.
        """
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
        """Forget the fit, so that one that fails leaves no earlier model under new column names."""
        self.__dict__.pop("_fit", None)

    @property
    def _fitted(self) -> F:
        """The fit. Before there is one, this raises scikit-learn's `NotFittedError`."""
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
        """Describe the fit in words and tables, with intervals of probability `level`."""
        fit = self._fitted
        return describe(self._fitted_by, fit, self._layout, level)


class Classifier(ClassifierMixin, Estimator[F]):
    """An estimator whose fit gives the log probability of each class."""

    classes_: inputs.Labels

    def fit(self, X: Input, y: Input, sample_weight: Input = None) -> Self:
        """Fit to the rows. Weights are counts."""
        self._start_over()
        return self._run(self._source(X, y, sample_weight, None, reset=True), resume=False)

    def _partial_fit(
        self, X: Input, y: Input, classes: ArrayLike | None, sample_weight: Input
    ) -> Self:
        """Add rows to the fit, or start one. The first call fixes the classes."""
        resume = self.__sklearn_is_fitted__()
        labels = None if classes is None else np.unique(classes)
        if resume:
            if labels is not None and not np.array_equal(labels, self.classes_):
                raise errors.InputError("classes must stay as they were in the first call.")
            labels = self.classes_
        source = self._source(X, y, sample_weight, labels, reset=not resume)
        return self._run(source, resume=resume, partial=True)

    def _source(
        self, X: Input, y: Input, weight: Input, classes: inputs.Labels | None, *, reset: bool
    ) -> Source:
        """Check the rows, set `classes_`, and return the rows as a source of blocks.

        Without `classes`, they are those in y. With `reset`, X's columns become the estimator's,
        and otherwise they must match them.
        """
        y, x = inputs.checked_labels(y), inputs.checked_x(self, X, reset=reset)
        if reset:
            self._fitted_on_pandas = is_pandas(X)
        self.classes_ = inputs.present_classes(y, weight) if classes is None else classes
        labels = tuple(map(label_of, self.classes_))
        layout = Layout(inputs.column_names(self), getattr(self, "fit_intercept", True), labels)
        return inputs.make_source(x, y, weight, layout, self.classes_)

    def _log_proba(self, rows: Block) -> Matrix:
        return self._fit.predict(rows)

    def _most_probable(self, log_proba: Matrix) -> inputs.Labels:
        return self.classes_[log_proba.argmax(axis=1)]

    def predict_log_proba(self, X: Input) -> Array:
        """Return the log probability of each class, which is exact far into both tails."""
        return inputs.predict_rows(self, X, self._log_proba)

    def predict_proba(self, X: Input) -> Array:
        """Return the probabilities, with one column for each of `classes_`."""
        return inputs.predict_rows(self, X, self._log_proba, np.exp)

    def predict(self, X: Input) -> inputs.Labels:
        """Return each row's most probable class. In a tie, that is the first."""
        return inputs.predict_rows(self, X, self._log_proba, self._most_probable)

    def decision_function(self, X: Input) -> Array:
        """Return the log odds of `predict_proba` or, with more than two classes, its logarithm."""
        return inputs.predict_rows(self, X, self._log_proba, log_odds)


def log_odds(log_proba: Matrix) -> Matrix:
    """Return the log odds of the second of two classes, or more classes' log probabilities."""
    return log_proba[:, 1] - log_proba[:, 0] if log_proba.shape[1] == 2 else log_proba
