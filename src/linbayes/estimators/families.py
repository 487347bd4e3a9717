"""The estimators for counts, positive amounts, shares and numbers with outliers."""

from __future__ import annotations

from typing import Any, Never, Self, overload

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import column_or_1d

from linbayes.common.arrays import Vector
from linbayes.common.notices import Notice, announce
from linbayes.core.inference.check import CHECK_DRAWS, PosteriorCheck
from linbayes.core.methods.method import checkable
from linbayes.core.priors.stated import Prior
from linbayes.estimators import inputs
from linbayes.estimators.inputs import Input
from linbayes.estimators.regressor import UncertainRegressor
from linbayes.parallel.dask import is_dask


class Statistic:
    """A read-only attribute of a fitted estimator, which gives the fit's statistic of this name."""

    def __init__(self, name: str, docstring: str) -> None:
        self.name = name
        self.__doc__ = docstring

    @overload
    def __get__(self, estimator: None, owner: type) -> Self: ...

    @overload
    def __get__(self, estimator: FamilyRegressor, owner: type | None = None) -> float: ...

    def __get__(self, estimator: FamilyRegressor | None, owner: type | None = None) -> Self | float:
        if estimator is None:  # it is read from the class, as by `help`
            return self
        return float(estimator._statistic(self.name))

    def __set__(self, estimator: FamilyRegressor, value: Never) -> None:
        raise AttributeError(f"{self.name}_ comes from the fit, and can't be set.")


def _warn_of_fractions(counts: Vector) -> None:
    is_fraction = counts > np.floor(counts)
    if is_fraction.any():
        row = int(is_fraction.argmax())
        text = f"y is {counts[row]:g} in row index {row}, but the intervals are for whole counts."
        announce([Notice("data", text)])


class FamilyRegressor(UncertainRegressor):
    """A regression of one response whose distribution is not Gaussian, as in a GLM."""

    _can_update = False
    _positive_only = True

    def __init__(self, *, fit_intercept: bool = True) -> None:
        self.fit_intercept = fit_intercept

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self._positive_only
        return tags

    def _add(self, X: Input, y: Input, weight: Input, **params: Any) -> Self:
        """Add rows with a single response, and warn if what should be counts has fractions."""
        y = inputs.checked_responses(y)
        if not is_dask(y):
            with inputs.as_input_errors():
                y = column_or_1d(y, warn=True)
            # scikit-learn's users fit a rate, with its exposure as the weight.
            if self._method().response_family.response.whole and weight is None:
                _warn_of_fractions(y)
        return super()._add(X, y, weight, **params)


class BayesianFamilyRegressor(FamilyRegressor):
    """A family's regression with a prior, and an approximate posterior that can be checked."""

    log_evidence_ = Statistic("log_evidence", "The log marginal likelihood of the rows.")

    def __init__(
        self, *, prior: Prior | None = None, method: str = "auto", fit_intercept: bool = True
    ) -> None:
        self.prior = prior
        self.method = method
        self.fit_intercept = fit_intercept

    def check(
        self,
        X: Input,
        y: Input,
        sample_weight: Input = None,
        *,
        draws: int = CHECK_DRAWS,
        seed: int | None = 0,
    ) -> PosteriorCheck:
        """Test the posterior by importance sampling, given the rows that it was fitted on."""
        fit, x = self._fitted, inputs.checked_x(self, X, reset=False)
        source = inputs.make_source(x, inputs.checked_responses(y), sample_weight, self._layout)
        return checkable(self._fitted_by).check(fit, source, draws, seed)


class WidenedFamilyRegressor(BayesianFamilyRegressor):
    """A regression whose errors and intervals widen where the rows deny the family's variance."""

    def __init__(
        self,
        *,
        prior: Prior | None = None,
        method: str = "auto",
        errors: str = "auto",
        fit_intercept: bool = True,
    ) -> None:
        super().__init__(prior=prior, method=method, fit_intercept=fit_intercept)
        self.errors = errors


class PoissonRegression(FamilyRegressor):
    """Counts under the log link, by maximum likelihood, with standard errors and intervals.

    Parameters
    ----------
    fit_intercept : bool

    Examples
    --------
    >>> model = PoissonRegression().fit([[0], [1], [2], [3], [4]], [1, 2, 4, 8, 16])
    >>> model.coef_.round(1)
    array([0.7])
    """

    _model = "poisson"


class NegativeBinomialRegression(FamilyRegressor):
    """Counts with variance μ + μ²/θ, by maximum likelihood.

    Parameters
    ----------
    fit_intercept : bool

    Examples
    --------
    >>> model = NegativeBinomialRegression().fit([[0], [1], [2], [3], [4]], [1, 9, 2, 40, 16])
    >>> model.coef_.round(1)
    array([0.7])
    """

    _model = "negbin"
    theta_ = Statistic("theta", "The estimate of θ, infinite without overdispersion.")


class GammaRegression(FamilyRegressor):
    """Positive amounts with variance μ²/shape under the log link, by maximum likelihood.

    Parameters
    ----------
    fit_intercept : bool

    Examples
    --------
    >>> model = GammaRegression().fit([[0], [1], [2], [3], [4]], [1.1, 1.9, 4.4, 7.5, 16.2])
    >>> model.coef_.round(1)
    array([0.7])
    """

    _model = "gamma"
    shape_ = Statistic("shape", "The estimate of the shape.")


class BayesianPoissonRegression(WidenedFamilyRegressor):
    """Counts under the log link, with a posterior. `partial_fit` takes it as the next prior.

    Parameters
    ----------
    prior : Prior or None
        By default, sd 2.5 on the slopes of standardised columns, and a flat intercept.
    method : {"auto", "ep", "corrected", "laplace"}
        The approximation. "auto" is expectation propagation on small data.
    errors : {"auto", "classical"}
        "auto" widens the intervals where the rows vary more than the family allows.
    fit_intercept : bool

    Examples
    --------
    >>> model = BayesianPoissonRegression().fit([[0], [1], [2], [3], [4]], [1, 2, 4, 8, 16])
    >>> model.coef_.round(1)
    array([0.7])
    """

    _model = "bayes-poisson"
    _can_update = True


class BayesianNegativeBinomialRegression(WidenedFamilyRegressor):
    """Counts with variance μ + μ²/θ, with θ integrated out.

    Parameters
    ----------
    prior, method, errors, fit_intercept
        As in `BayesianPoissonRegression`.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4]], [1, 9, 2, 40, 16]
    >>> model = BayesianNegativeBinomialRegression().fit(X, y)
    >>> model.coef_.round(1)
    array([0.7])
    """

    _model = "bayes-negbin"
    theta_ = Statistic("theta", "The posterior median of θ.")


class BayesianGammaRegression(WidenedFamilyRegressor):
    """Positive amounts with variance μ²/shape, with the shape integrated out.

    Parameters
    ----------
    prior, method, errors, fit_intercept
        As in `BayesianPoissonRegression`.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4]], [1.1, 1.9, 4.4, 7.5, 16.2]
    >>> BayesianGammaRegression().fit(X, y).coef_.round(1)
    array([0.7])
    """

    _model = "bayes-gamma"
    shape_ = Statistic("shape", "The posterior median of the shape.")


class BayesianStudentRegression(BayesianFamilyRegressor):
    """Linear regression with Student t noise, which outliers barely move.

    Parameters
    ----------
    df : float
        The noise's degrees of freedom. Fewer give heavier tails.
    prior, method, fit_intercept
        As in `BayesianPoissonRegression`, with the default in sds of the response.

    Examples
    --------
    >>> X, y = [[x] for x in range(8)], [0, 2, 4, 50, 8, 10.5, 12, 14]
    >>> model = BayesianStudentRegression().fit(X, y)
    >>> model.coef_.round(1)
    array([2.])
    """

    _model = "bayes-student"
    _positive_only = False
    sigma_ = Statistic("sigma", "The posterior median of the noise's scale.")

    def __init__(
        self,
        *,
        df: float = 4.0,
        prior: Prior | None = None,
        method: str = "auto",
        fit_intercept: bool = True,
    ) -> None:
        super().__init__(prior=prior, method=method, fit_intercept=fit_intercept)
        self.df = df


class BetaRegression(FamilyRegressor):
    """Shares from 0 to 1, by maximum likelihood. Both ends may occur.

    Parameters
    ----------
    fit_intercept : bool
    link : {"logit", "probit", "cloglog", "log", "identity"}
        The link of the mean.

    Examples
    --------
    >>> model = BetaRegression().fit([[0], [1], [2], [3], [4]], [0.1, 0.3, 0.45, 0.75, 0.9])
    >>> model.coef_.round(1)
    array([1.])
    """

    _model = "beta"
    precision_ = Statistic("precision", "The estimate of the precision.")

    def __init__(self, *, fit_intercept: bool = True, link: str = "logit") -> None:
        super().__init__(fit_intercept=fit_intercept)
        self.link = link


class BayesianBetaRegression(BayesianFamilyRegressor):
    """Shares from 0 to 1, with the precision integrated out.

    Parameters
    ----------
    prior, method, fit_intercept
        As in `BayesianPoissonRegression`.
    link : {"logit", "probit", "cloglog", "log", "identity"}
        The link of the mean.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4]], [0.1, 0.3, 0.45, 0.75, 0.9]
    >>> BayesianBetaRegression().fit(X, y).coef_.round()
    array([1.])
    """

    _model = "bayes-beta"
    precision_ = Statistic("precision", "The posterior median of the precision.")

    def __init__(
        self,
        *,
        prior: Prior | None = None,
        method: str = "auto",
        fit_intercept: bool = True,
        link: str = "logit",
    ) -> None:
        super().__init__(prior=prior, method=method, fit_intercept=fit_intercept)
        self.link = link


class TweedieRegression(FamilyRegressor):
    """Amounts with exact zeros and a variance of φ μ ** p, by maximum likelihood in all three.

    Parameters
    ----------
    fit_intercept : bool
    power : float or None
        A fixed p, between 1 and 2. By default it is learned.

    Examples
    --------
    >>> X, y = [[x // 6] for x in range(12)], [0, 0, 0.2, 1.1, 0.5, 4.2, 0, 0.3, 1.7, 2, 5, 9]
    >>> TweedieRegression().fit(X, y).predict([[0], [1]]).round(1)
    array([1., 3.])
    """

    _model = "tweedie"
    dispersion_ = Statistic("dispersion", "The estimate of φ.")
    power_ = Statistic("power", "The estimate of p.")

    def __init__(self, *, fit_intercept: bool = True, power: float | None = None) -> None:
        super().__init__(fit_intercept=fit_intercept)
        self.power = power


class BayesianTweedieRegression(WidenedFamilyRegressor):
    """Amounts with exact zeros and a variance of φ μ ** p, with φ and p integrated out.

    Parameters
    ----------
    prior, method, errors, fit_intercept
        As in `BayesianPoissonRegression`, but with no expectation propagation.
    power : float or None
        As in `TweedieRegression`.

    Examples
    --------
    >>> X, y = [[x // 6] for x in range(12)], [0, 0, 0.2, 1.1, 0.5, 4.2, 0, 0.3, 1.7, 2, 5, 9]
    >>> BayesianTweedieRegression().fit(X, y).coef_.round()
    array([1.])
    """

    _model = "bayes-tweedie"
    dispersion_ = Statistic("dispersion", "The estimate of φ.")
    power_ = Statistic("power", "The estimate of p.")

    def __init__(
        self,
        *,
        prior: Prior | None = None,
        method: str = "auto",
        errors: str = "auto",
        fit_intercept: bool = True,
        power: float | None = None,
    ) -> None:
        super().__init__(prior=prior, method=method, errors=errors, fit_intercept=fit_intercept)
        self.power = power
