"""The names of the models, and the options that each takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from linbayes.core.gaussian.estimate import GaussianClasses
from linbayes.core.layout import Layout
from linbayes.core.linear.bayes import BayesLinear
from linbayes.core.linear.lasso import LassoPenalty
from linbayes.core.linear.least_squares import LeastSquares
from linbayes.core.linear.ridge import RidgePenalty
from linbayes.core.logistic.bayes import BayesLogistic
from linbayes.core.logistic.frequentist import Logistic
from linbayes.core.methods import Method
from linbayes.core.priors import NormalInverseGamma, Prior, prior_positions
from linbayes.errors import InputError, listing, quoted, suggestion

METHODS: dict[str, Any] = {
    "ols": LeastSquares,
    "ridge": RidgePenalty,
    "lasso": LassoPenalty,
    "bayes-linear": BayesLinear,
    "logistic": Logistic,
    "bayes-logistic": BayesLogistic,
    "gaussian": GaussianClasses,
    "lda": GaussianClasses,
    "qda": GaussianClasses,
}
CLASSIFIERS = ("logistic", "bayes-logistic", "gaussian", "lda", "qda")
_COVARIANCES = {"lda": "shared", "qda": "full"}


def check_name(name: object) -> None:
    if not isinstance(name, str) or name not in (*METHODS, "auto"):
        raise InputError(
            f"There is no model {quoted(name)}. {suggestion(str(name), [*METHODS, 'auto'])}"
        )


def _options(name: str) -> list[str]:
    return [field.name for field in fields(METHODS[name])]


def make_method(name: str, options: Mapping[str, Any]) -> Method:
    for option in options:
        if option not in _options(name):
            owners = [other for other in METHODS if option in _options(other)]
            hint = (
                f"It belongs to {listing(owners)}."
                if owners
                else suggestion(option, _options(name))
            )
            raise InputError(f"The {name} model has no option {quoted(option)}. {hint}")
    if name in _COVARIANCES and options.get("covariance", _COVARIANCES[name]) != _COVARIANCES[name]:
        raise InputError(
            f'{name} has a {_COVARIANCES[name]} covariance. For another, use the model "gaussian".'
        )
    fixed = {"covariance": _COVARIANCES[name]} if name in _COVARIANCES else {}
    if name == "bayes-linear" and options.get("prior") is None:
        fixed = {"prior": "weak"}
    method: Method = METHODS[name](**{**options, **fixed})
    return method


def can_centre_powers(method: Method, layout: Layout) -> bool:
    """Whether the fit is the same in centred powers as in raw ones."""
    if isinstance(method, Logistic):
        return not method.penalised
    if not isinstance(method, BayesLinear | BayesLogistic):
        return isinstance(method, LeastSquares)
    if isinstance(method.prior, Prior):
        powers = () if layout.recoding is None else layout.recoding.positions[1:]
        return set(prior_positions(method.prior, layout)).isdisjoint(powers)
    return not isinstance(method.prior, NormalInverseGamma)


def reads_rows_again(method: Method) -> bool:
    """Logistic models keep their own blocks, so they aren't listed here."""
    return isinstance(method, LeastSquares) or getattr(method, "alpha", None) in ("loo", 0)


def options_classify(options: Mapping[str, Any]) -> bool | None:
    """For "auto": whether these options belong only to a classifier, or only to a regression."""
    prior = options.get("prior")
    if options.get("event") is not None or options.get("check"):
        return True
    if options.get("sigma") is not None or options.get("loo"):
        return False
    if options.get("weight_type") == "precision" or isinstance(prior, NormalInverseGamma | str):
        return False
    return True if options.keys() & {"method", "predictive"} else None
