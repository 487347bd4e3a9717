"""The models by name. `fit`, the estimators, the command line and the model file all read this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from linbayes.core.methods import options as o
from linbayes.errors import InputError, listing, quoted, suggestion

if TYPE_CHECKING:
    from linbayes.core.methods.method import Method


@dataclass(frozen=True)
class Entry:
    title: str
    method: str  # "module.Class" in this package, which is imported on first use
    options: tuple[o.Option, ...]
    classifies: bool = False
    family: str = ""  # "module.Class" among the families, where the method serves any

    def takes(self, name: str, value: object) -> bool:
        try:
            {option.name: option for option in self.options}[name].check(name, value)
        except (KeyError, InputError):
            return False
        return True


_PLAIN, _JOINT = "glm.MaximumLikelihood", "glm.JointLikelihood"


def _linear(title: str, method: str, *options: o.Option) -> Entry:
    return Entry(title, method, (*options, o.WEIGHT_TYPE))


def _bayesian(title: str, family: str, *options: o.Option) -> Entry:
    every = (o.PRIOR, o.METHOD, *options)
    return Entry(f"Bayesian {title} regression", "bayes_glm.BayesFamily", every, family=family)


def _both(
    name: str, title: str, family: str, *options: o.Option, method: str = _PLAIN
) -> dict[str, Entry]:
    """A family by maximum likelihood and with a prior."""
    heading, errors = (
        f"{title[0].upper()}{title[1:]} regression",
        o.ROBUST if method == _PLAIN else (o.OWN_ERRORS,),
    )
    classical = Entry(heading, method, (*errors, *options), family=family)
    return {name: classical, f"bayes-{name}": _bayesian(title, family, *options)}


def _densities(covariance: o.Option) -> Entry:
    return Entry(
        "Gaussian classifier", "gaussian.GaussianClasses", (covariance, *o.DENSITIES), True
    )


MODELS = {
    "ols": _linear("Least squares", "ols.LeastSquares", *o.ROBUST),
    "ridge": _linear("Ridge regression", "ridge.RidgePenalty", o.RIDGE_ALPHA, o.STANDARDIZE),
    "lasso": _linear(
        "Lasso", "lasso.LassoPenalty", o.LASSO_ALPHA, o.LASSO_RATIO, o.FOLDS, o.STANDARDIZE
    ),
    "bayes-linear": _linear(
        "Bayesian linear regression",
        "bayes_linear.BayesLinear",
        o.LINEAR_PRIOR,
        o.SIGMA,
        o.NOISE,
        o.SE,
    ),
    "reml": _linear(
        "Restricted maximum likelihood", "reml.RestrictedLikelihood", o.NOISE, o.SE, o.OWN_ERRORS
    ),
    **_both("poisson", "Poisson", "poisson.Poisson", o.ZEROS, o.HURDLE),
    **_both("negbin", "negative binomial", "negbin.NegativeBinomial", *o.FORMULAS),
    **_both("gamma", "gamma", "gamma.Gamma", o.NOISE, o.HURDLE),
    **_both("beta", "beta", "beta.Beta", o.NOISE),
    **_both("tweedie", "Tweedie", "tweedie.Tweedie", o.NOISE, method=_JOINT),
    **_both("weibull", "Weibull", "weibull.Weibull", o.NOISE, method=_JOINT),
    **_both("lognormal", "log-normal", "lognormal.LogNormal", o.NOISE, o.HURDLE, method=_JOINT),
    "tobit": Entry("Censored regression", _JOINT, (o.OWN_ERRORS, o.NOISE), family="normal.Normal"),
    "cox": Entry("Cox regression", "hazards.Cox", (o.CLUSTER,)),
    "bayes-hazard": Entry("Bayesian hazard regression", "hazards.BayesHazard", (o.PRIOR,)),
    "bayes-student": _bayesian("Student t", "student.StudentT", o.DF, o.NOISE),
    "logistic": Entry("Logistic regression", "logistic.Logistic", (*o.LOGISTIC, *o.ROBUST), True),
    "bayes-logistic": Entry(
        "Bayesian logistic regression",
        "bayes_logistic.BayesLogistic",
        (o.CLASS_PRIOR, o.METHOD, o.AVERAGING),
        True,
    ),
    "ordinal": Entry(
        "Ordinal regression", "classes.OrdinalLikelihood", (o.ORDER, o.OWN_ERRORS), True
    ),
    "bayes-ordinal": Entry(
        "Bayesian ordinal regression", "classes.BayesOrdinal", (o.CLASS_PRIOR, o.ORDER), True
    ),
    "gaussian": _densities(o.COVARIANCE),
    "lda": _densities(o.fixed_covariance("shared")),
    "qda": _densities(o.fixed_covariance("full")),
}
AUTO = {False: "bayes-linear", True: "bayes-logistic"}
"""What "auto" means, by whether the response is a class."""


def automatic(*, classes: bool, censored: str) -> str:
    return "bayes-hazard" if censored == "Surv" else AUTO[classes]


def check_name(name: object) -> None:
    if not isinstance(name, str) or name not in (*MODELS, "auto"):
        known = [*MODELS, "auto"]
        raise InputError(f"There is no model {quoted(name)}. {suggestion(str(name), known)}")


def owners(option: str) -> list[str]:
    return [name for name, entry in MODELS.items() if any(x.name == option for x in entry.options)]


@cache
def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"linbayes.core.{module}"), name)


def make_method(name: str, given: Mapping[str, Any]) -> Method[Any]:
    options = {option.name: option for option in MODELS[name].options}
    values = {key: option.default for key, option in options.items()}
    for key, value in given.items():
        if key not in options:
            others = owners(key)
            hint = f"It belongs to {listing(others)}." if others else suggestion(key, options)
            raise InputError(f"The {name} model has no option {quoted(key)}. {hint}")
        if value is not values[key] and not (key == "prior" and value is None):
            options[key].check(key, value)
            values[key] = value
    if MODELS[name].family:
        family = _imported(f"families.{MODELS[name].family}")
        own = {part.name: values.pop(part.name) for part in fields(family) if part.name in values}
        values["family"] = family(**own)
    return _imported(f"methods.{MODELS[name].method}")(name, **values)


def options_of(method: Method[Any]) -> dict[str, Any]:
    values = vars(method.response_family) | vars(method)
    return {
        option.name: values.get(option.name, option.default)
        for option in MODELS[method.name].options
    }


def classifies(name: str, given: Mapping[str, Any]) -> bool | None:
    """For "auto", an option that only one of its two models takes settles it. Else None."""
    if name != "auto":
        return MODELS[name].classifies
    if given.get("event") is not None or given.get("check") or given.get("loo"):
        return not given.get("loo")
    for key, value in given.items():
        takers = [kind for kind, model in AUTO.items() if MODELS[model].takes(key, value)]
        if len(takers) == 1 and value != o.WEIGHT_TYPE.default:
            return takers[0]
    return None
