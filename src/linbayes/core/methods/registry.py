"""The models by name. `fit`, the estimators, the command line and the model file all read this."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from linbayes.core.families.registry import PROBABILITY_LINKS, probability_link
from linbayes.core.methods import options as o
from linbayes.errors import InputError, listing, quoted, suggestion

if TYPE_CHECKING:
    from linbayes.common.row_design import RowDesign
    from linbayes.core.methods.method import Method


@dataclass(frozen=True)
class Entry:
    """A model: the method that fits it, its options, and what other code may ask about it."""

    title: str
    method: str  # "module.Class" in this package, which is imported on first use
    options: tuple[o.Option, ...]
    classifies: bool = False
    family: str = ""  # "module.Class" among the families, where the method serves any
    likelihood: str = ""  # the name of that family in a model file
    bayesian: bool = False
    logistic: bool = False  # it is a regression of unordered classes, under any link
    ordinal: bool = False
    restricted: bool = False  # its likelihood is REML's, which changes with the plain terms
    special_case_of: tuple[str, ...] = ()  # other models, given the same terms
    dispersion_can_vanish: bool = False  # and that limit is another model

    @property
    def title_of_curve(self) -> str:
        """The model's title when its mean is a nonlinear curve, which has no link."""
        if self.likelihood == "gaussian" and not (self.bayesian or self.family):
            how = "regression by restricted maximum likelihood"
            return f"Nonlinear {how if self.restricted else 'least squares'}"
        words = self.title.removeprefix("Bayesian ").removeprefix("linear ")
        if self.logistic:
            words = "binomial regression"
        elif not words.startswith(("Poisson", "Student")):  # which are people's names
            words = words.lower()
        return f"{'Bayesian nonlinear' if self.bayesian else 'Nonlinear'} {words}"

    def takes(self, name: str, value: object) -> bool:
        """Say whether the model has an option of this name, and accepts this value for it."""
        try:
            {option.name: option for option in self.options}[name].check(name, value)
        except (KeyError, InputError):
            return False
        return True


_PLAIN, _JOINT = "glm.MaximumLikelihood", "glm.JointLikelihood"


def _entry(
    title: str,
    method: str,
    *options: o.Option,
    classifies: bool = False,
    family: str = "",
    precisions: bool = False,
    intervals: bool = True,
    **traits: Any,
) -> Entry:
    """Add the options about rows that follow from having a dispersion, and having intervals."""
    # Each family but Poisson's has a dispersion, and says itself what it can't take beside one.
    precisions = precisions or family not in ("", "poisson.Poisson")
    weight_type = o.WEIGHT_TYPE if precisions else o.WEIGHT_TYPE_WITHOUT_DISPERSION
    errors: tuple[o.Option, ...] = o.ERRORS if intervals else ()
    if traits.get("restricted"):
        errors = (o.REML_ERRORS, *errors[1:])
    return Entry(title, method, (*options, weight_type, *errors), classifies, family, **traits)


def _linear(title: str, method: str, *options: o.Option, **traits: Any) -> Entry:
    return _entry(title, method, *options, precisions=True, likelihood="gaussian", **traits)


def _bayesian(name: str, title: str, family: str, *options: o.Option) -> Entry:
    """Return the Bayesian model of the family that is called `name`."""
    return _entry(
        f"Bayesian {title} regression",
        "bayes_glm.BayesFamily",
        o.PRIOR,
        o.METHOD,
        *options,
        family=family,
        likelihood=name,
        bayesian=True,
    )


def _both(
    name: str,
    title: str,
    family: str,
    *options: o.Option,
    method: str = _PLAIN,
    **traits: Any,
) -> dict[str, Entry]:
    """Return a family's two models: by maximum likelihood, and with a prior."""
    heading = f"{title[0].upper()}{title[1:]} regression"
    return {
        name: _entry(heading, method, *options, family=family, likelihood=name, **traits),
        f"bayes-{name}": _bayesian(name, title, family, *options),
    }


def _densities(covariance: o.Option) -> Entry:
    options = (covariance, *o.DENSITIES)
    return _entry(
        "Gaussian classifier",
        "gaussian.GaussianClasses",
        *options,
        classifies=True,
        intervals=False,
    )


MODELS = {
    "ols": _linear("Least squares", "ols.LeastSquares", o.NUMBER_LINK, special_case_of=("reml",)),
    "ridge": _linear(
        "Ridge regression", "ridge.RidgePenalty", o.RIDGE_ALPHA, o.STANDARDIZE, intervals=False
    ),
    "lasso": _linear(
        "Lasso",
        "lasso.LassoPenalty",
        o.LASSO_ALPHA,
        o.LASSO_RATIO,
        o.FOLDS,
        o.STANDARDIZE,
        intervals=False,
    ),
    "bayes-linear": _linear(
        "Bayesian linear regression",
        "bayes_linear.BayesLinear",
        o.LINEAR_PRIOR,
        o.SIGMA,
        o.NOISE,
        o.SE,
        o.SUBJECT,
        o.NUMBER_LINK,
        bayesian=True,
    ),
    "reml": _linear(
        "Restricted maximum likelihood",
        "reml.RestrictedLikelihood",
        o.NOISE,
        o.SE,
        o.NUMBER_LINK,
        restricted=True,
        special_case_of=("ols",),
    ),
    **_both(
        "poisson",
        "Poisson",
        "poisson.Poisson",
        o.ZEROS,
        o.HURDLE,
        o.MEAN_LINK,
        special_case_of=("negbin",),
    ),
    **_both(
        "negbin",
        "negative binomial",
        "negbin.NegativeBinomial",
        *o.FORMULAS,
        o.MEAN_LINK,
        dispersion_can_vanish=True,
    ),
    **_both("gamma", "gamma", "gamma.Gamma", o.NOISE, o.HURDLE, o.MEAN_LINK),
    **_both("beta", "beta", "beta.Beta", o.NOISE, o.LINK),
    **_both("tweedie", "Tweedie", "tweedie.Tweedie", o.NOISE, *o.TWEEDIE, method=_JOINT),
    **_both("weibull", "Weibull", "weibull.Weibull", o.NOISE, o.SUBJECT, method=_JOINT),
    **_both(
        "lognormal",
        "log-normal",
        "lognormal.LogNormal",
        o.NOISE,
        o.HURDLE,
        o.SUBJECT,
        method=_JOINT,
    ),
    "tobit": _entry(
        "Censored regression",
        _JOINT,
        o.NOISE,
        o.SUBJECT,
        family="normal.Normal",
        likelihood="gaussian",
    ),
    "cox": _entry("Cox regression", "cox.Cox", o.SUBJECT, likelihood="hazard"),
    "bayes-hazard": _entry(
        "Bayesian hazard regression",
        "bayes_hazard.BayesHazard",
        o.PRIOR,
        o.SUBJECT,
        likelihood="hazard",
        bayesian=True,
    ),
    "bayes-student": _bayesian(
        "student", "Student t", "student.StudentT", o.DF, o.NOISE, o.SUBJECT, o.NUMBER_LINK
    ),
    "logistic": _entry(
        "Logistic regression",
        "logistic.Logistic",
        *o.LOGISTIC,
        o.LINK,
        likelihood="binomial",
        classifies=True,
        logistic=True,
    ),
    "bayes-logistic": _entry(
        "Bayesian logistic regression",
        "bayes_logistic.BayesLogistic",
        o.CLASS_PRIOR,
        o.METHOD,
        o.AVERAGING,
        o.LINK,
        likelihood="binomial",
        bayesian=True,
        logistic=True,
        classifies=True,
    ),
    "ordinal": _entry(
        "Ordinal regression",
        "classes.OrdinalLikelihood",
        o.ORDER,
        o.LINK,
        likelihood="ordinal",
        classifies=True,
        ordinal=True,
    ),
    "bayes-ordinal": _entry(
        "Bayesian ordinal regression",
        "classes.BayesOrdinal",
        o.CLASS_PRIOR,
        o.ORDER,
        o.LINK,
        likelihood="ordinal",
        bayesian=True,
        ordinal=True,
        classifies=True,
    ),
    "gaussian": _densities(o.COVARIANCE),
    "lda": _densities(o.fixed_covariance("shared")),
    "qda": _densities(o.fixed_covariance("full")),
}
AUTO = {False: "bayes-linear", True: "bayes-logistic"}
"""What "auto" means, by whether the response is a class."""


def automatic(*, classes: bool, censored: str) -> str:
    """Return the model that "auto" stands for, given the kind of response."""
    return "bayes-hazard" if censored == "Surv" else AUTO[classes]


def check_name(name: object) -> None:
    """Refuse a name that is no model's."""
    if isinstance(name, str) and name in PROBABILITY_LINKS:
        raise InputError(
            f'{name} is a link, and not a model. Give link="{name}" to logistic or bayes-logistic.'
        )
    if isinstance(name, str) and name.casefold() in ("bayes", "bayesian"):
        raise InputError(
            f'There is no model {quoted(name)}. The default, "auto", is Bayesian: it is '
            "bayes-linear for a number, and bayes-logistic for classes."
        )
    if not isinstance(name, str) or name not in (*MODELS, "auto"):
        known = [*MODELS, "auto"]
        raise InputError(f"There is no model {quoted(name)}. {suggestion(str(name), known)}")


def is_logistic(name: str) -> bool:
    """Say whether a model is a regression of unordered classes. "auto" may not be."""
    return name in MODELS and MODELS[name].logistic


def owners(option: str) -> list[str]:
    """Name the models that have an option."""
    return [name for name, entry in MODELS.items() if any(x.name == option for x in entry.options)]


@cache
def _imported(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"linbayes.core.{module}"), name)


def make_method(
    name: str, given: Mapping[str, Any], row_design: RowDesign | None = None
) -> Method[Any]:
    """Check the options, and build the method. A `row_design` stands for the options about rows."""
    from linbayes.common.row_design import ROW_OPTIONS, RowDesign

    options = {option.name: option for option in MODELS[name].options}
    values = {key: option.default for key, option in options.items()}
    for key, value in given.items():
        if key not in options:
            others = owners(key)
            hint = f"It belongs to {listing(others)}." if others else suggestion(key, options)
            if key == o.LINK.name and MODELS[name].likelihood == "gaussian":
                hint += " This one's is the identity. For a log link, use ols or bayes-linear."
            raise InputError(f"The {name} model has no option {quoted(key)}. {hint}")
        if value is not values[key] and not (key == "prior" and value is None):
            options[key].check(key, value)
            values[key] = value
    entry, link = MODELS[name], values.pop(o.LINK.name, None)
    if o.NUMBER_LINK in entry.options and not entry.family:
        if link == o.NUMBER_LINK.default:
            link = None
        else:
            entry, values = with_log_link(entry), _for_log_link(entry, values)
    method = _imported(f"methods.{entry.method}")
    if entry.family:
        kind = _imported(f"families.{entry.family}")
        of_family = _field_names(kind) & values.keys() - _field_names(method)
        family = kind(**{key: values.pop(key) for key in of_family})
        if (power := values.get("power")) is not None:
            family = family.with_power(power)
        values["family"] = family if link is None else family.with_link(link)
    elif link is not None:
        values[o.LINK.name] = probability_link(link)
    row_design = row_design or RowDesign.of(None, values)
    values = {key: value for key, value in values.items() if key not in ROW_OPTIONS}
    fitting: Method[Any] = method(name, row_design=row_design, **values)
    return fitting


def with_log_link(entry: Entry) -> Entry:
    """Return what a model of a measurement becomes under the log link, which has no closed form."""
    if entry.family:
        return entry
    return replace(
        entry,
        title=f"{'Bayesian ' if entry.bayesian else ''}Gaussian regression with a log link",
        method="bayes_glm.BayesFamily" if entry.bayesian else _PLAIN,
        family="normal.Normal",
        restricted=False,
    )


def _for_log_link(entry: Entry, values: dict[str, Any]) -> dict[str, Any]:
    """Return the options of that model, and refuse those that need the closed form."""
    from linbayes.core.priors.stated import Prior

    values = values | {"prior": None} if values.get("prior") == "weak" else dict(values)
    refused = [key for key in ("sigma", "se") if values.pop(key, None) is not None]
    if not isinstance(values.get("prior"), Prior | None):
        refused.append("prior but the default or a Prior")
    if values["errors"] == o.KENWARD_ROGER:
        refused.append(f'errors="{o.KENWARD_ROGER}"')
    if refused:
        raise InputError(f'link="log" takes no {listing(refused)}. Drop one or the other.')
    return values | {o.METHOD.name: o.METHOD.default} if entry.bayesian else values


def _field_names(kind: Any) -> set[str]:
    return {field.name for field in fields(kind)}


def options_of(method: Method[Any]) -> dict[str, Any]:
    """Return the options from which `make_method` would build this method again."""
    family = method.response_family
    values = vars(family) | vars(method) | method.row_design.options
    values[o.LINK.name] = family.link.name
    return {
        option.name: values.get(option.name, option.default)
        for option in MODELS[method.name].options
    }


def classifies(name: str, given: Mapping[str, Any]) -> bool | None:
    """Say whether a model's response is a class, or return None if only the rows can tell.

    For "auto", an option that only one of its two models takes settles it.
    """
    if name != "auto":
        return MODELS[name].classifies
    if given.get("event") is not None or given.get("loo"):
        return not given.get("loo")
    for key, value in given.items():
        takers = [kind for kind, model in AUTO.items() if MODELS[model].takes(key, value)]
        if len(takers) == 1:
            return takers[0]
    return True if given.get("check") else None  # without noise=, bayes-linear has nothing to check
