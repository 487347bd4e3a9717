"""Every option of a model is declared here once, with its default, its check and its help.

The command line builds its help from this, so nothing numerical is imported until it is used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

from linbayes.common.checks import choice, number, whole_number
from linbayes.core.families.registry import PROBABILITY_LINKS
from linbayes.errors import InputError


@dataclass(frozen=True)
class Option:
    """One option of a model. `check` takes its name and a value, and raises if that is bad."""

    name: str
    default: Any
    help: str
    check: Callable[[str, Any], object] = lambda name, value: None  # given anything but the default
    typed: type = str  # on the command line; `object` is a number or a word


def _choice(name: str, default: str, *others: str, help: str) -> Option:
    """Return an option that takes one of a few words."""
    words = f"{help}: {default} (the default), {', '.join(others)}."
    return Option(name, default, words, partial(choice, choices=(default, *others)))


def _number_or(*words: str | None, high: float = math.inf) -> Callable[[str, Any], object]:
    """Return a check that passes these words, and numbers from 0 to `high`."""
    unless = " or ".join(f'"{word}"' for word in words if word)
    return lambda name, value: (
        value in words or number(f"{name} (unless {unless})", value, high=high)
    )


def _stated_prior(name: str, value: object) -> None:
    from linbayes.core.priors.stated import Prior

    if not isinstance(value, Prior):
        raise InputError("The prior of this model must be a Prior, or None.")


def _linear_prior(name: str, value: object) -> None:
    from linbayes.core.priors.stated import NormalInverseGamma, Prior

    if not isinstance(value, Prior | NormalInverseGamma):
        choice("prior, unless a Prior or a NormalInverseGamma,", value, ("weak", "shrink"))


def _class_prior(name: str, value: object) -> None:
    from linbayes.core.priors.stated import Prior

    if not isinstance(value, Prior):
        choice("prior, unless a Prior,", value, ("weak", "shrink"))


def _true_or_false(name: str, value: object) -> None:
    if value not in (True, False):
        raise InputError(f"{name} must be True or False.")


def _formula(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise InputError(f'{name} must be a formula, such as "~ x + g".')


def _labels(name: str, value: object) -> None:
    if isinstance(value, str | Mapping | Set) or not isinstance(value, Collection):
        raise InputError(f'{name} must list the classes from the lowest up, as in ["low", "high"].')


def _column(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise InputError(f"{name} must be the name of one column.")


def _column_or_false(name: str, value: object) -> None:
    if value is not False:
        _column(f"{name}, unless it is False,", value)


_SHARE = partial(number, high=1.0)

# These are about the table or the run, so every model takes them.
SHARED = (
    Option("baseline", None, "A column's baseline level. Repeatable."),
    Option("event", None, "Which of two classes is the event."),
    Option("loo", False, "Add the exact leave-one-out error.", typed=bool),
    Option("impute", False, "Keep rows that lack a predictor, and fill it in.", typed=bool),
    Option("check", False, "Test an approximate posterior by importance sampling.", typed=bool),
    Option(
        "censored",
        None,
        "In Surv(time, status), the values that mean censored. Each other is a cause.",
    ),
    Option("start", None, "A parameter of a curve, and its starting value. Repeatable."),
    Option("parameters", None, "The formula of a curve's parameter. Repeatable."),
)

WEIGHT_TYPE = Option(
    "weight_type",
    None,
    "what a weight is: count, precision or sampling.",
    partial(choice, choices=("count", "precision", "sampling")),
)


def _no_precision(name: str, value: object) -> None:
    WEIGHT_TYPE.check(name, value)
    if value == "precision":
        raise InputError(
            "A precision divides a row's variance, and this model has no dispersion to divide. For "
            "a rate, model the count with offset(log(exposure)); for a share, give "
            'cbind(successes, failures); for rows that repeat, give weight_type="count".'
        )


WEIGHT_TYPE_WITHOUT_DISPERSION = Option(
    "weight_type", None, "what a weight is: count or sampling.", _no_precision
)
RIDGE_ALPHA = Option("alpha", 1.0, "the penalty, or loo.", _number_or("loo"), object)
LASSO_ALPHA = Option("alpha", 1.0, "the penalty, or cv.", _number_or("cv"), object)
LASSO_RATIO = Option("l1_ratio", 1.0, "the L1 share of the penalty.", _SHARE, float)
FOLDS = Option("cv", 5, "the number of folds.", partial(whole_number, low=2, high=100), int)
STANDARDIZE = Option(
    "standardize",
    None,
    "put the penalty on standardised columns, as a chosen one is by default.",
    _true_or_false,
    bool,
)
LINEAR_PRIOR = Option(
    "prior", "weak", "weak (the default), shrink or one for each term.", _linear_prior
)
SIGMA = Option("sigma", None, "the noise sd, if it is known.", partial(number, strict=True), float)
SE = Option("se", None, "the column of each row's known standard error.", _column)
NOISE = Option("noise", None, 'what the log of the spread follows, as in "~ x + g".', _formula)
ZEROS = Option("zeros", None, 'what the log odds of an extra zero follow, as in "~ 1".', _formula)
HURDLE = Option("hurdle", None, 'what the log odds of a zero follow, as in "~ x".', _formula)
FORMULAS = (NOISE, ZEROS, HURDLE)
ORDER = Option("order", None, "the classes, from the lowest up.", _labels)
DF = Option(
    "df", 4.0, "the degrees of freedom of the noise; 4 by default.", partial(number, low=1), float
)
PRIOR = Option("prior", None, "one for each term.", _stated_prior)
CLASS_PRIOR = Option("prior", None, LINEAR_PRIOR.help, _class_prior)


def _positive_or_cv(name: str, value: object) -> None:
    if not (isinstance(value, str) and value == "cv"):
        number(f'{name} (unless "cv")', value, strict=True, infinite=True)


LOGISTIC = (
    Option("C", math.inf, "the inverse of the penalty, or cv.", _positive_or_cv, object),
    Option("cv", None, FOLDS.help, FOLDS.check, int),
    STANDARDIZE,
    Option("l1_ratio", 0.0, LASSO_RATIO.help, _SHARE, float),
    _choice("solver", "auto", "newton", "gd", help="the way to the optimum"),
    Option("tol", 1e-9, "the relative Newton decrement to reach.", _SHARE, float),
    Option("max_iter", None, "the most iterations.", whole_number, int),
)
# With groups, "auto" allows for how few they are, and "classical" is as in glmer or metafor.
KENWARD_ROGER = "kenward-roger"
_ERRORS = _choice("errors", "auto", "classical", "robust", help="the standard errors")
REML_ERRORS = _choice(
    "errors", "auto", "classical", "robust", KENWARD_ROGER, help="the standard errors"
)


def _errors_without_reml(name: str, value: object) -> None:
    if isinstance(value, str) and value == KENWARD_ROGER:
        raise InputError(f'errors="{KENWARD_ROGER}" are for the model reml (--model reml).')
    _ERRORS.check(name, value)


ERRORS = (
    replace(_ERRORS, check=_errors_without_reml),
    Option("cluster", None, "the column within whose levels rows may be alike.", _column),
    Option("survey_strata", None, "the column within whose levels a survey sampled.", _column),
)
SUBJECT = Option(
    "subject",
    None,
    "the column that says whose each span of Surv() is, or false if each row is its own subject.",
    _column_or_false,
)
METHOD = _choice("method", "auto", "laplace", "corrected", "ep", help="the approximation")


def _registered_link(name: str, value: object) -> None:
    choice(name, value, tuple(PROBABILITY_LINKS))


LINK = replace(
    _choice("link", *PROBABILITY_LINKS, help="the link of a probability"), check=_registered_link
)
MEAN_LINK = _choice("link", "log", "identity", help="the link of the mean")


NUMBER_LINK = _choice("link", "identity", "log", help="the link of the mean")


def _tweedie_power(name: str, value: object) -> None:
    if isinstance(value, Real) and value in (0, 1, 2):
        model = ("ols", "poisson", "gamma")[int(float(value))]
        raise InputError(f"A Tweedie of power {value} is another family. Use {model}.")
    number(name, value, low=1.01, high=1.99)


TWEEDIE = (
    MEAN_LINK,
    Option(
        "power", None, "the variance's power, if it is not to be learned.", _tweedie_power, float
    ),
)
AVERAGING = _choice("predictive", "quadrature", "probit", "plugin", help="the averaging")

_SHRINKAGE = _number_or("if-singular", "auto", None, high=1.0)
COVARIANCE = _choice(
    "covariance", "auto", "shared", "diagonal", "full", "spherical", help="its form"
)
DENSITIES = (
    Option("priors", None, "the class priors."),
    Option("shrinkage", "if-singular", "if-singular, auto, or from 0 to 1.", _SHRINKAGE, object),
    Option("ddof", 0, "1 for unbiased covariances.", number, float),
    _choice("predictive", "plugin", "student", help="the class densities"),
)


def fixed_covariance(form: str) -> Option:
    """Return the `covariance` option of a model whose name says which form it has."""

    def refuse(name: str, value: object) -> None:
        if value != form:
            raise InputError(f'This model has a {form} covariance. For another, use "gaussian".')

    return Option("covariance", form, "", refuse)
