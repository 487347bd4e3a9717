"""What all regression estimators share."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, Self, overload

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.metaestimators import available_if

from linbayes.common import checks
from linbayes.common.arrays import Array, Vector
from linbayes.core.predictive.protocol import Predictive
from linbayes.core.summaries.blocks import Block, map_rows
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError
from linbayes.estimators import inputs, routing
from linbayes.estimators.base import Estimator
from linbayes.estimators.inputs import Input
from linbayes.io.interop import is_pandas


def _updates(estimator: Any) -> bool:
    return estimator._can_update and not isinstance(getattr(estimator, "alpha", None), str)


class Regressor(RegressorMixin, Estimator):
    fit_intercept: bool
    _can_update: ClassVar[bool] = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Input, y: Input, sample_weight: Input = None, **params: Any) -> Self:
        """Fit to the rows. `y` may have several columns.

        Where a splitter chooses the penalty, `params` may hold the `groups` for it.
        """
        self._start_over()
        return self._add(X, y, sample_weight, **params)

    @available_if(_updates)
    def partial_fit(self, X: Input, y: Input, sample_weight: Input = None) -> Self:
        """Add rows. The result is the fit to all the rows so far."""
        return self._add(X, y, sample_weight)

    def _add(self, X: Input, y: Input, weight: Any, **params: Any) -> Self:
        resume = self.__sklearn_is_fitted__()
        names = getattr(y, "columns", None)
        y, x = inputs.checked_responses(y), inputs.checked_x(self, X, reset=not resume)
        count = 1 if y.ndim == 1 else y.shape[1]
        if resume and count != len(self._layout.outcomes):
            raise InputError(
                f"y has {count} columns, but it had {len(self._layout.outcomes)} before."
            )
        if not resume:
            numbered = ["y"] if y.ndim == 1 else [f"y{at}" for at in range(count)]
            outcomes = tuple(map(str, numbered if names is None else names))
            self._layout = Layout(inputs.column_names(self), bool(self.fit_intercept), outcomes)
            self._one_response = y.ndim == 1
            self._fitted_on_pandas = is_pandas(X)
        source = inputs.make_source(x, y, weight, self._layout)
        if resume:
            return self._run(source, resume=True)
        fold_of = routing.fold_numbers(self, x, y, weight, params)
        how = self._how(x, y, weight) if fold_of is None else {"fold_of": fold_of}
        return self._run(source, resume=False, **how)

    def _how(self, x: Any, y: Input, weight: Any) -> dict[str, Any]:
        return {"loo": getattr(self, "loo", False)}

    def _first(self, values: Any) -> Any:
        """Drop the leading response axis if y was one-dimensional."""
        return values[0] if self._one_response else values

    def _by_row(self, values: Any) -> Any:
        return values[:, 0] if self._one_response else values

    def _statistic(self, name: str) -> Any:
        return self._first(np.array([r.stats.get(name, math.nan) for r in self._fitted.responses]))

    @property
    def coef_(self) -> Array:
        return self._first(
            np.array(
                [r.coefficients[1 : self._layout.n_slopes + 1] for r in self._fitted.responses]
            )
        )

    @property
    def intercept_(self) -> float | Array:
        return self._first(np.array([r.coefficients[0] for r in self._fitted.responses]))

    def predict(self, X: Input) -> Array:
        """The mean response."""
        return inputs.predict_rows(self, X, self._fitted.predict, self._by_row)


class UncertainRegressor(Regressor):
    @property
    def covariance_(self) -> Array:
        """Of the coefficients, intercept first."""
        fit = self._fitted
        if fit.no_intervals:
            raise AttributeError(fit.no_intervals)
        return self._first(fit.covariance(self._layout))

    def _of_predictives(
        self, X: Input, ask: Callable[[Predictive], tuple[Vector, Vector]], pooled: bool = False
    ) -> Array:
        fit = self._fitted
        width = fit.width
        fit.require_posteriors()

        def work(rows: Block) -> Array:
            return np.array(
                [ask(predictive) for predictive in fit.predictives(rows, pooled=pooled)]
            ).transpose(2, 0, 1)

        return inputs.predict_rows(self, X, partial(map_rows, work, width=width), self._by_row)

    @overload
    def predict(self, X: Input, return_std: Literal[False] = False) -> Array: ...

    @overload
    def predict(self, X: Input, return_std: Literal[True]) -> tuple[Array, Array]: ...

    def predict(self, X: Input, return_std: bool = False) -> Array | tuple[Array, Array]:
        """The mean response and, if asked, the sd of a new observation (NaN where infinite)."""
        if not return_std:
            return super().predict(X)
        both = self._of_predictives(
            X, lambda predictive: (predictive.mean, predictive.std()), pooled=True
        )
        return both[..., 0], both[..., 1]

    def predict_interval(self, X: Input, level: float = 0.95, *, noise: bool = True) -> Array:
        """Intervals of shape (n, 2), or (n, k, 2) for k responses.

        They are for a new observation or, with ``noise=False``, for its mean.
        """
        level = checks.interval_level(level)
        return self._of_predictives(
            X,
            lambda predictive: (predictive.interval if noise else predictive.mean_interval)(level),
        )

    def sample(self, n: int, seed: int | None = None) -> Array:
        """Draws of the coefficients, intercept first: shape (n, terms), or (n, k, terms)."""
        n, rng = checks.whole_number("n", n), np.random.default_rng(seed)
        draws: Array = self._by_row(self._fitted.draws(self._layout, n, rng)[0])
        return draws
