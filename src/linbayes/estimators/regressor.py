"""What all regression estimators share."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from linbayes.common import checks
from linbayes.common.arrays import Array, Vector
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError
from linbayes.estimators import inputs, routing
from linbayes.estimators.base import Estimator
from linbayes.estimators.inputs import Input
from linbayes.io.interop import is_pandas


def _has_partial_fit(estimator: Regressor) -> bool:
    """Say whether a regressor can add rows, which it can't if it chooses its penalty from them."""
    return estimator._can_update and not isinstance(getattr(estimator, "alpha", None), str)


class Regressor(RegressorMixin, Estimator[RegressionFit]):
    """An estimator of a numeric response, with slopes and an intercept."""

    fit_intercept: bool
    _can_update: ClassVar[bool] = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Input, y: Input, sample_weight: Input = None, **params: Any) -> Self:
        """Fit to the rows. `y` may have several columns.

        Where a splitter chooses the penalty, `params` may hold the `groups` for it.
        """
        self._start_over()
        return self._add(X, y, sample_weight, **params)

    @available_if(_has_partial_fit)
    def partial_fit(self, X: Input, y: Input, sample_weight: Input = None) -> Self:
        """Add rows. The result is the fit to all the rows so far."""
        return self._add(X, y, sample_weight)

    def _add(self, X: Input, y: Input, weight: Input, **params: Any) -> Self:
        """Fit the rows or, if there is a fit already, update it. `params` go to any splitter."""
        resume = self.__sklearn_is_fitted__()
        names = getattr(y, "columns", None)
        y, x = inputs.checked_responses(y), inputs.checked_x(self, X, reset=not resume)
        n_responses = 1 if y.ndim == 1 else y.shape[1]
        if resume and n_responses != len(self._layout.outcomes):
            raise InputError(
                f"y has {n_responses} columns, but it had {len(self._layout.outcomes)} before."
            )
        if not resume:
            numbered = ["y"] if y.ndim == 1 else [f"y{at}" for at in range(n_responses)]
            outcomes = tuple(map(str, numbered if names is None else names))
            self._layout = Layout(inputs.column_names(self), bool(self.fit_intercept), outcomes)
            self._one_response = y.ndim == 1
            self._fitted_on_pandas = is_pandas(X)
        source = inputs.make_source(x, y, weight, self._layout)
        if resume:
            return self._run(source, resume=True)
        fold_of = routing.fold_numbers(self, x, y, weight, params)
        if fold_of is None:
            return self._run(source, resume=False, loo=getattr(self, "loo", False))
        return self._run(source, resume=False, fold_of=fold_of)

    def _by_response(self, values: Array) -> Array:
        """Drop the first axis, which is of responses, if y was one-dimensional."""
        return values[0] if self._one_response else values

    def _by_row(self, values: Array) -> Array:
        """Drop the second axis, which is of responses, if y was one-dimensional."""
        return values[:, 0] if self._one_response else values

    def _statistic(self, name: str) -> float | Array:
        """Return the statistic of this name for each response, or NaN where there is none."""
        values = [response.stats.get(name, math.nan) for response in self._fitted.responses]
        return self._by_response(np.array(values))

    @property
    def coef_(self) -> Array:
        """The slopes, with shape (p,), or (k, p) for k responses."""
        responses = self._fitted.responses
        slopes = [response.coefficients[1 : self._layout.n_slopes + 1] for response in responses]
        return self._by_response(np.array(slopes))

    @property
    def intercept_(self) -> float | Array:
        """The intercept of each response."""
        intercepts = [response.coefficients[0] for response in self._fitted.responses]
        return self._by_response(np.array(intercepts))

    def predict(self, X: Input) -> Array:
        """Return the mean response of each row."""
        return inputs.predict_rows(self, X, self._fitted.predict, self._by_row)


class UncertainRegressor(Regressor):
    """A regressor that also has a covariance, intervals and draws of its coefficients."""

    @property
    def covariance_(self) -> Array:
        """The covariance of the coefficients, intercept first."""
        fit = self._fitted
        if fit.no_intervals:
            raise AttributeError(fit.no_intervals)
        return self._by_response(fit.covariance(self._layout))

    def _of_predictives(
        self, X: Input, ask: Callable[[Predictive], tuple[Vector, Vector]], pooled: bool = False
    ) -> Array:
        """Return the two numbers that `ask` takes from each row's predictive distribution.

        The shape is (n, 2), or (n, k, 2) for k responses.
        """
        fit = self._fitted
        width = fit.width
        fit.require_posteriors()

        def work(rows: Block) -> Array:
            pairs = [ask(predictive) for predictive in fit.predictives(rows, pooled=pooled)]
            return np.array(pairs).transpose(2, 0, 1)

        return inputs.predict_rows(self, X, partial(map_rows, work, width=width), self._by_row)

    @overload
    def predict(self, X: Input, return_std: Literal[False] = False) -> Array: ...

    @overload
    def predict(self, X: Input, return_std: Literal[True]) -> tuple[Array, Array]: ...

    def predict(self, X: Input, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Return the mean response and, if asked, a new observation's sd (NaN where infinite)."""
        if not return_std:
            return super().predict(X)
        mean_and_sd = self._of_predictives(
            X, lambda predictive: (predictive.mean, predictive.std()), pooled=True
        )
        return mean_and_sd[..., 0], mean_and_sd[..., 1]

    def predict_interval(self, X: Input, level: float = 0.95, *, noise: bool = True) -> Array:
        """Return intervals of shape (n, 2), or (n, k, 2) for k responses.

        They are for a new observation or, with ``noise=False``, for its mean.
        """
        level = checks.interval_level(level)
        if noise:
            return self._of_predictives(X, lambda predictive: predictive.interval(level))
        return self._of_predictives(X, lambda predictive: predictive.mean_interval(level))

    def sample(self, n: int, seed: int | None = None) -> Array:
        """Draw the coefficients, intercept first: shape (n, terms), or (n, k, terms)."""
        n, rng = checks.whole_number("n", n), np.random.default_rng(seed)
        draws: Array = self._by_row(self._fitted.draws(self._layout, n, rng)[0])
        return draws
