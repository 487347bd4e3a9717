"""Estimators over frames, which fit a formula or search for one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    assert_all_finite,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
)
from sklearn.utils.validation import validate_data as validated

from linbayes.api.fitting import fit
from linbayes.api.searching import search
from linbayes.common.arrays import Matrix, Vector
from linbayes.common.labels import label_of
from linbayes.core.methods import registry
from linbayes.errors import InputError
from linbayes.estimators import inputs
from linbayes.estimators.inputs import Input
from linbayes.io.interop import is_pandas


class _FormulaEstimator(BaseEstimator):
    """What the regressor and the classifier share."""

    def __init__(
        self,
        formula: str | None = None,
        model: str = "auto",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula = formula
        self.model = model
        self.options = options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.formula is None
        return tags

    def _frame(self, X: Input, *, reset: bool) -> Any:
        """Return a frame as it is, and an array as a frame with the fit's names, or x0, x1, ..."""
        is_frame = is_pandas(X) or isinstance(X, pl.DataFrame)
        if is_frame and all(isinstance(name, str) for name in X.columns):
            if reset:  # later frames are matched by name, as any model's are
                validated(self, X, skip_check_array=True)
            if reset or hasattr(self, "feature_names_in_"):
                return X
        if is_pandas(X):  # whose columns may differ in type
            validated(self, X, reset=reset, skip_check_array=True)
            return X.set_axis(self._names(), axis=1)
        finite = "allow-nan" if self.formula is None else True
        array = validated(self, X, reset=reset, ensure_all_finite=finite, dtype=np.float64)
        return pl.from_numpy(array, self._names(), orient="row")

    def _response(self, y: Input) -> Any:
        """Return y as a vector, and refuse one that is absent or not finite."""
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        vector = column_or_1d(y, warn=True)
        assert_all_finite(vector, input_name="y")
        return vector

    def _names(self) -> list[str]:
        numbered = (f"x{number}" for number in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", numbered))

    def _fit(self, frame: Any, y: Any, sample_weight: Input, *, classifies: bool) -> None:
        """Put the response and any weights beside the frame's columns, and fit or search."""
        check_consistent_length(frame, y)
        if self.formula is not None and (
            not isinstance(self.formula, str) or "~" in self.formula[1:]
        ):
            raise InputError('formula is a right side alone, such as "s(age) + region", or None.')
        registry.check_name(self.model)
        options = dict(self.options or {})
        model = self.model
        if model == "auto":
            model = "bayes-ordinal" if "order" in options else registry.AUTO[classifies]
        if registry.MODELS[model].classifies != classifies:
            other = "FormulaRegressor" if classifies else "FormulaClassifier"
            raise InputError(f"{model} is a model for {other}.")
        added = {_unused("y", frame): y}
        if (weights := inputs.checked_weights(sample_weight, len(y))) is not None:
            # scikit-learn's weights are repeats, and a search counts copies once. Fractions are
            # no repeats.
            kind = "sampling" if self.formula is None and (weights % 1).any() else "count"
            options = {"weight_type": kind, **options, "weights": _unused("weight", frame)}
            added[options["weights"]] = weights
        if is_pandas(frame):
            frame = frame.assign(**added)
        else:
            frame = frame.with_columns(pl.Series(name, v.tolist()) for name, v in added.items())
        right = "." if self.formula is None else self.formula.removeprefix("~").strip()
        route = search if self.formula is None else fit
        self.model_ = route(f"{next(iter(added))} ~ {right}", frame, model, **options)
        self.formula_ = self.model_.formula.partition("~")[2].strip()

    def _predicted(self, X: Input, names: list[str]) -> Matrix:
        """Return some columns of the model's predictions, and refuse a row that has none."""
        table = self.model_.predict(self._frame(X, reset=False))
        values = np.column_stack([np.asarray(table[name], np.float64) for name in names])
        if (is_empty := np.isnan(values).any(axis=1)).any():
            raise InputError(
                f"Row {is_empty.argmax() + 1} lacks a value that the formula needs. Write fill(x) "
                'or flex(x) for a column with empty cells, or give options={"impute": True}.'
            )
        return values


def _unused(name: str, frame: Any) -> str:
    """Return the name with enough underscores that no column has it, in any case."""
    taken = {column.strip().casefold() for column in frame.columns}
    while name in taken:
        name += "_"
    return name


class FormulaRegressor(RegressorMixin, _FormulaEstimator):
    """A regression on a frame's columns, by a formula or by a search for one.

    Parameters
    ----------
    formula : str or None
        A right side, such as ``"s(age) + region + (1 | site)"``. None searches all the columns.
        An array's columns are x0, x1 and so on.
    model : str
        As in `fit`. "auto" is "bayes-linear".
    options : dict or None
        Further arguments of `fit` or `search`, such as ``{"pairs": False}``.

    Attributes
    ----------
    model_ : Model
        The fitted model, for intervals, effects and saving.
    formula_ : str
        The right side that was fitted.

    Examples
    --------
    >>> import polars as pl
    >>> frame = pl.DataFrame({"dose": [1, 2, 3, 4], "site": ["a", "b", "a", "b"]})
    >>> regressor = FormulaRegressor("dose + site", "ols").fit(frame, [2.0, 5.1, 6.1, 9.0])
    >>> regressor.predict(frame).round(2).tolist()
    [2.05, 5.05, 6.05, 9.05]
    """

    def fit(self, X: Input, y: Input, sample_weight: Input = None) -> Self:
        """Fit the formula, or search for one. Weights are counts, unless `options` says not."""
        frame = self._frame(X, reset=True)
        self._fit(frame, self._response(y).astype(np.float64), sample_weight, classifies=False)
        return self

    def predict(self, X: Input) -> Vector:
        """Return each row's predicted mean."""
        check_is_fitted(self)
        return self._predicted(X, ["mean"])[:, 0]


class FormulaClassifier(ClassifierMixin, _FormulaEstimator):
    """A classifier on a frame's columns, by a formula or by a search for one.

    Parameters
    ----------
    formula : str or None
        A right side, such as ``"s(age) + region + (1 | site)"``. None searches all the columns.
        An array's columns are x0, x1 and so on.
    model : str
        As in `fit`. "auto" is "bayes-logistic".
    options : dict or None
        Further arguments of `fit` or `search`, such as ``{"shapes": {"debt": "increasing"}}``.

    Attributes
    ----------
    classes_ : array
        The labels, sorted.
    model_ : Model
        The fitted model, for intervals, effects and saving.
    formula_ : str
        The right side that was fitted.

    Examples
    --------
    >>> import polars as pl
    >>> frame = pl.DataFrame({"dose": [1, 2, 3, 4, 5, 6]})
    >>> classifier = FormulaClassifier("dose").fit(frame, ["no", "no", "yes", "no", "yes", "yes"])
    >>> classifier.predict(frame[[0, 5]]).tolist()
    ['no', 'yes']
    """

    def fit(self, X: Input, y: Input, sample_weight: Input = None) -> Self:
        """Fit the formula, or search for one. Weights are counts, unless `options` says not."""
        frame = self._frame(X, reset=True)
        y = self._response(y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._fit(frame, np.array(self._labels)[codes], sample_weight, classifies=True)
        return self

    @property
    def _labels(self) -> list[str]:
        return list(map(label_of, self.classes_.tolist()))

    def predict_proba(self, X: Input) -> Matrix:
        """Return each row's probability of each of `classes_`. One that had no rows gets 0."""
        check_is_fitted(self)
        fitted = [label_of(label) for label in self.model_.classes or ()]
        is_fitted = np.isin(self._labels, fitted)
        values = self._predicted(X, [f"p_{label}" for label in self._labels if label in fitted])
        proba = np.zeros((len(values), len(is_fitted)))
        proba[:, is_fitted] = values
        return proba

    def predict(self, X: Input) -> inputs.Labels:
        """Return each row's most probable class."""
        most_probable = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[most_probable])
