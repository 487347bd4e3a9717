"""The regression estimators."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin

from linbayes.common.arrays import Array
from linbayes.core.priors.stated import NormalInverseGamma, Prior
from linbayes.estimators import routing
from linbayes.estimators.regressor import Regressor, UncertainRegressor

if TYPE_CHECKING:
    from linbayes.core.methods.lasso import LassoPenalty


class GaussianRegressor(MultiOutputMixin, UncertainRegressor):
    """A linear regression with Gaussian noise, of one response or several."""

    @property
    def sigma_(self) -> float | Array:
        """The noise sd."""
        return self._statistic("sigma")


class LinearRegression(GaussianRegressor):
    """Least squares, with standard errors, tests and intervals.

    Parameters
    ----------
    fit_intercept : bool
    weight_type : {"count", "precision"}
        Whether weight 2 is the row twice, or a row with half the noise variance.
    loo : bool
        Also compute the exact leave-one-out error, in `stats_`.

    Examples
    --------
    >>> model = LinearRegression().fit([[0], [1], [2], [3]], [1.0, 3.1, 4.9, 7.0])
    >>> model.coef_.round(2), model.predict_interval([[4]]).round(2)
    (array([1.98]), array([[8.3, 9.6]]))
    """

    _model = "ols"

    def __init__(
        self, *, fit_intercept: bool = True, weight_type: str = "count", loo: bool = False
    ) -> None:
        self.fit_intercept = fit_intercept
        self.weight_type = weight_type
        self.loo = loo


class Ridge(GaussianRegressor):
    """Least squares plus ``alpha * |slopes|²``. Intervals are those of the matching posterior.

    Parameters
    ----------
    alpha : float or "loo"
        The penalty. "loo" chooses it by exact leave-one-out; read the choice in `alpha_`.
    fit_intercept, weight_type, loo
        As in `LinearRegression`.

    Examples
    --------
    >>> Ridge(alpha=5.0).fit([[0], [1], [2], [3]], [1, 3, 5, 7]).coef_
    array([1.])
    """

    _model = "ridge"

    def __init__(
        self,
        *,
        alpha: float | str = 1.0,
        fit_intercept: bool = True,
        weight_type: str = "count",
        loo: bool = False,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.weight_type = weight_type
        self.loo = loo

    def _overridden_options(self) -> dict[str, object]:
        return {"standardize": False}

    @property
    def alpha_(self) -> float:
        """The penalty that was used."""
        return float(self._fitted.responses[0].stats["alpha"])


class Lasso(MultiOutputMixin, Regressor):
    """RSS / (2N) plus ``alpha * (l1_ratio * |slopes|₁ + (1 - l1_ratio) * |slopes|² / 2)``.

    Parameters
    ----------
    alpha : float or "cv"
        The penalty. "cv" chooses it along the path; read the choice in `alpha_`.
    l1_ratio : float
        Below 1, this is the elastic net.
    cv : int or splitter
        The number of folds, row i being in fold ``i % cv``; or a splitter such as `KFold`.
    fit_intercept, weight_type
        As in `LinearRegression`.

    Examples
    --------
    >>> Lasso(alpha=0.5).fit([[0, 1], [1, 0], [2, 0], [3, 1]], [1, 3, 5, 7]).coef_
    array([1.6, 0. ])
    """

    _model = "lasso"

    def __init__(
        self,
        *,
        alpha: float | str = 1.0,
        l1_ratio: float = 1.0,
        cv: routing.Folds = 5,
        fit_intercept: bool = True,
        weight_type: str = "count",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.cv = cv
        self.fit_intercept = fit_intercept
        self.weight_type = weight_type

    def _overridden_options(self) -> dict[str, object]:
        # A splitter's folds reach the method through `fit`, so any valid number serves here.
        return {"cv": 2 if routing.has_splits(self.cv) else self.cv, "standardize": False}

    @property
    def alpha_(self) -> float | Array:
        """The penalty that was used, for each response."""
        return self._statistic("alpha")

    def path(self, alphas: ArrayLike | None = None) -> tuple[Array, Array]:
        """Return the alphas, falling, and the slopes at each: (alphas, p), or (k, alphas, p).

        It comes from the fit's summary, so it needs no rows.
        """
        fit = self._fitted
        paths = cast("LassoPenalty", self._fitted_by).paths(fit, self._layout, alphas)
        penalties = np.array([path.alphas for path in paths])
        slopes = np.array([path.slopes for path in paths])
        return self._by_response(penalties), self._by_response(slopes)


class BayesianLinearRegression(GaussianRegressor):
    """Linear regression with a posterior. It also works with more columns than rows.

    Parameters
    ----------
    prior : "shrink", "weak", Prior, NormalInverseGamma or None
        With "shrink", standardised slopes share a scale that is integrated out. "weak" suits
        reading the slopes as effects. None is "weak" unless the rows are few, as in `linbayes.fit`.
    sigma : float or None
        The noise sd, if it is known.
    fit_intercept, weight_type, loo
        As in `LinearRegression`.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4], [5]], [1.2, 2.8, 5.1, 7.0, 8.8, 11.1]
    >>> model = BayesianLinearRegression().fit(X, y)
    >>> model.predict_interval([[6]]).round(1)
    array([[12.2, 13.6]])
    """

    _model = "bayes-linear"

    def __init__(
        self,
        *,
        prior: Prior | NormalInverseGamma | str | None = None,
        sigma: float | None = None,
        fit_intercept: bool = True,
        weight_type: str = "count",
        loo: bool = False,
    ) -> None:
        self.prior = prior
        self.sigma = sigma
        self.fit_intercept = fit_intercept
        self.weight_type = weight_type
        self.loo = loo

    @property
    def log_evidence_(self) -> float | None:
        """The log marginal likelihood, summed over the responses.

        It is None where it is undefined, and the summary then says why.
        """
        total = float(np.sum(self._statistic("log_evidence")))
        return None if math.isnan(total) else total

    @property
    def posterior_(self) -> NormalInverseGamma | list[NormalInverseGamma]:
        """The posterior as another `NormalInverseGamma`, where the prior was one."""
        if not (posteriors := self._fitted.conjugates()):
            raise AttributeError("posterior_ needs a NormalInverseGamma prior.")
        return posteriors[0] if self._one_response else posteriors
