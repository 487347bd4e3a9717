"""The migration from format 3, which had ten kinds of fit where format 4 has two."""

from __future__ import annotations

from typing import Any

import numpy as np

from linbayes.model.storage.migrations.format_3_keys import with_keys_of_format_4
from linbayes.model.storage.migrations.plain_json import Json, array, values_of, without

_OUTCOMES = {
    "regression": ("numbers",),
    "scaled_regression": ("numbers",),
    "compound": ("distributional", "response_unit"),
    "scaled_logistic": ("two_classes", "class_weights", "predictive"),
    "scaled_classes": ("many_classes", "class_weights", "predictive"),
    "ordinal": ("ordered_classes", "class_weights"),
    "piecewise_hazard": ("piecewise_hazard", "breaks", "last_times"),
    "cox": ("cox", "baselines"),
}
"""By each kind of fit in format 3: the kind of its outcome, and the keys that move there."""


_NO_INTEGERS = {"shape": [0], "values": []}
_PLAIN_TIME = {
    "steps": array(np.zeros(0)),
    "lengths": array(np.zeros(0)),
    "continuous": True,
    "unwatched": array(np.zeros((0, 3))),
}
_FULL_RULE_VARIANCE = 4.0  # what the release took, where a file didn't say


def _logistic_posterior(old: Json) -> Json | None:
    """Return the posterior of one component that a logistic fit's root stands for."""
    if old["root"] is None:
        return None
    n_coefficients, n_coordinates = old["root"]["shape"]
    single = {
        "weights": array(np.ones(1)),
        "dispersions": array(np.ones(1)),
        "degrees_of_freedom": old.get("degrees_of_freedom", "inf"),
    }
    if old.get("own") is not None:
        return single | {
            "kind": "low_rank_plus_diagonal",
            "offsets": array(np.zeros((1, n_coefficients))),
            "roots": old["root"] | {"shape": [1, n_coefficients, n_coordinates]},
            "own": old["own"] | {"shape": [1, n_coefficients]},
        }
    return single | {
        "kind": "shared_basis",
        "basis": old["root"],
        "offsets": array(np.zeros((1, int(n_coordinates)))),
        "variances": array(np.ones((1, int(n_coordinates)))),
        "unseen": None,
    }


def _logistic_null_space(old: Json, n_slopes: int) -> Json | None:
    """Return the unseen directions. Format 1 kept only which coefficients are undetermined."""
    undetermined = [int(place) for place in old["undetermined"]["values"]]
    if old.get("unseen") is not None or not undetermined:
        return old.get("unseen")
    seen = np.delete(np.eye(n_slopes + 1), [0, *undetermined], 1)[1:]
    return {"scale": array(np.ones(n_slopes)), "seen": array(seen), "variances": None}


def _logistic_as_regression(old: Json, classes: list[str]) -> Json:
    """Return a logistic fit as a regression, whose outcome is two classes or many."""
    centred, centre = values_of(old["centred"]), values_of(old["centre"])
    count = len(centred)
    moved = ("class_weights", "predictive", "prior", "history", "converged", "undetermined")
    outcome = {"kind": "two_classes"} | {key: old[key] for key in moved}
    predictors = None
    if count > 1:
        outcome |= {"kind": "many_classes", "coding": old["coding"]}
        outcome |= {"n_points": 4096, "quantile_rule": "linear"}
        outcome["full_rule_variance"] = old.get("few_points_below", _FULL_RULE_VARIANCE)
        predictors = {
            "further": classes[1 - count :],
            "n_slopes": [len(centre)] * count,
            "of_group_terms": [],
            "one_formula": True,
            "n_cut_points": 0,
        }
    response = {
        "centred": array(centred.ravel()),
        "coefficients": None,
        "statistics": old["statistics"],
        "posterior": _logistic_posterior(old),
        "path": None,
        "conjugate": None,
    }
    spent = ("centred", "coding", "root", "own", "degrees_of_freedom", "few_points_below")
    return without(old, *moved, *spent, "statistics") | {
        "kind": "regression",
        "centre": array(np.tile(np.append(0.0, centre), count)[1:]),
        "responses": [response],
        "moments": None,
        "outcome": outcome,
        "predictors": predictors,
        "unseen": _logistic_null_space(old, len(centre)),
    }


def _satterthwaite(old: Json) -> Json:
    """Gather what a REML result has for Satterthwaite's degrees of freedom."""
    smooth_changes = old.get("smooth_moves")
    if smooth_changes is None:  # any axis but the last, which is the noise's, may be a smooth's
        smooth_changes = array(np.eye(len(values_of(old["noise_changes"])))[:-1])
    return {
        "difference_step": old["difference_step"],
        "noise_changes": old["noise_changes"],
        "degrees_of_freedom": old["degrees_of_freedom"],
        "smooth_changes": smooth_changes,
        "tests_by_axis": False,  # an F test took its mean variance's degrees
    }


def _with_one_classical_result(response: Json) -> Json:
    """Return a response whose result by ML or REML is of the kind that serves for both."""
    old = response["posterior"]
    if not old or old["kind"] not in ("maximised_scales", "estimated_scales"):
        return response
    moved = ("difference_step", "nudge", "noise_changes", "degrees_of_freedom", "smooth_moves")
    new = without(old, *moved, "variances") | {"kind": "at_estimate", "integral": "laplace"}
    if old["kind"] == "estimated_scales":
        new |= {"satterthwaite": _satterthwaite(old), "undetermined": _NO_INTEGERS}
    else:
        new["variance_components"] = old["variances"]
    return response | {"posterior": new}


def _outcome(old: Json, classes: list[str]) -> Json:
    """Return the outcome of any fit but a plain logistic one or a Gaussian classifier."""
    if old.get("noise"):
        # The components of format 2 hold a factor of the noise that all rows share.
        components = old["responses"][0]["posterior"]["components"]
        return {
            "kind": "separate_noise",
            "log_sd": _fit(old["noise"] | {"kind": "regression"}, classes),
            "error_in_components": components["kind"] == "stored_factors",
        }
    kind, *moved = _OUTCOMES[old["kind"]]
    outcome: Json = {"kind": kind} | {key: old[key] for key in moved}
    if kind in ("two_classes", "many_classes"):
        outcome |= {"prior": None, "converged": None, "undetermined": _NO_INTEGERS}
        outcome["history"] = {"objective": [], "decrement": []}
    if kind == "many_classes":
        outcome["coding"] = array(np.eye(len(classes))[:, 1:])
        outcome |= {"n_points": 2048, "quantile_rule": "hazen"}
        outcome["full_rule_variance"] = _FULL_RULE_VARIANCE
    elif kind == "ordered_classes":
        outcome["predictive"] = "quadrature"
    elif kind == "piecewise_hazard":
        outcome["clock"] = _PLAIN_TIME
    return outcome


def _fit(old: Json, classes: list[str]) -> Json:
    """Return any fit that has linear predictors as a regression with an outcome."""
    if old["kind"] == "class_densities":
        return old
    if old["kind"] == "logistic":
        return _logistic_as_regression(old, classes)
    _, *moved = _OUTCOMES[old["kind"]]
    return without(old, *moved, "noise") | {
        "kind": "regression",
        "outcome": _outcome(old, classes),
        "responses": list(map(_with_one_classical_result, old["responses"])),
    }


def _with_series_priors(old: Any) -> Any:
    """Name the process in every prior of a series, at any depth. Format 3 had only the AR(1)."""
    if isinstance(old, list):
        return list(map(_with_series_priors, old))
    if not isinstance(old, dict) or "shape" in old:  # an array holds no prior
        return old
    if old.get("kind") != "path_prior":
        return {key: _with_series_priors(value) for key, value in old.items()}
    ones = array(np.ones(len(values_of(old["rates"]))))
    parameters = [old["rates"], ones, ones]
    new = {"kind": "series_prior", "process": "ar1", "options": {}, "parameters": parameters}
    return without(old, "rates", "n_levels") | new


def _strategy(fit: Json, asked: str | None) -> Json | None:
    """Return the strategy that a fit's `method` implies, or None if it is no latent model."""
    method = fit.get("method")
    if method in ("exact given the scales", "restricted maximum likelihood"):
        return {"approximation": "exact", "reason": "gaussian_response"}
    if method == "maximum likelihood" and fit.get("scales"):
        return {"approximation": "laplace", "reason": "asked"}
    if method not in ("ep", "corrected", "laplace", "mode"):
        return None
    reason = "unrecorded"
    if method == asked:
        reason = "asked"
    elif method == "mode":
        reason = "too_wide"
    elif method == "corrected" and fit["kind"] in ("scaled_classes", "ordinal", "piecewise_hazard"):
        reason = "no_ep"
    elif method == "corrected" and len(fit.get("coding", {}).get("values", ())) > 2:
        reason = "no_ep"  # as there are more than two classes
    elif method == "ep" and fit["total_weight"] <= 10_000 and not fit.get("scales"):
        reason = "small_model"
    return {"approximation": method, "reason": reason}


def _options(old: Json) -> Json:
    """Return the options that ask today for what a model's options then meant."""
    options = dict(old["options"])
    if options.get("covariance") == "auto":  # it then stood for the named kind of lowest BIC
        options["covariance"] = old["fit"]["covariance"]
    if old["name"] in ("ridge", "lasso", "logistic"):
        options["standardize"] = False  # even a chosen penalty had the columns' units
    if old["name"] in ("bayes-logistic", "bayes-ordinal") and options.get("prior") is None:
        options["prior"] = "weak"  # however few the rows
    if options.get("cluster") is not None:
        options["errors"] = "auto"  # a cluster then overruled this option
    elif old["name"] in ("bayes-poisson", "bayes-negbin", "bayes-gamma", "bayes-tweedie"):
        options["errors"] = "classical"  # none was then widened
    return options


def _spec(old: Json, options: Json) -> Json:
    """Write a specification that asks for this very model, as the one that was asked is lost."""
    design, classes = old["design"], old["design"]["classes"]
    given = {name: value for name, value in options.items() if value is not None}
    if old["name"] == "lasso" and given["alpha"] != "cv":
        given.pop("cv", None)
    if old["weights"] is None or "se" in given:
        given.pop("weight_type", None)
    else:
        given.setdefault("weight_type", "count")
    baseline = {
        factor.strip("`"): levels[0]
        for factor, levels in design["levels"].items()
        if levels and not factor.startswith("|")  # a grouping has none
    }
    response = design["formula"].partition("~")[0].strip().removeprefix("C(").strip("`)")
    is_ordinal = old["name"] in ("ordinal", "bayes-ordinal")
    if is_ordinal:
        given["order"] = classes
    elif len(classes) > 2 and response in design["column_kinds"]:
        baseline[response] = classes[0]
    return {
        "formula": design["formula"],
        "model": old["name"],
        "weights": None if "se" in given else old["weights"],
        "options": given,
        "priors_by_class": None,
        "fit_intercept": True,  # the formula says so if there is none
        "baseline": baseline,
        "event": classes[1] if len(classes) == 2 and not is_ordinal else None,
        "censored": None,
        "impute": old.get("imputation") is not None,
        "loo": False,
        "check": False,
    }


def _clustered_rows(cluster: str, design: Json) -> Json:
    """Say whether folds can hold out whole clusters, as they can unless those are a category."""
    categories = {factor.removeprefix("C(").strip("`)") for factor in design["levels"]}
    unknown = {"root": None, "cluster_sd": 0.0, "share": 1.0, "largest_cluster": 0.0}
    return unknown | {"new_clusters": cluster not in categories}


def to_format_4(old: Json) -> Json:
    """Return a model of format 3 in format 4."""
    options = _options(old)
    fit = _fit(_with_series_priors(old["fit"]), old["design"]["classes"])
    if strategy := _strategy(old["fit"], options.get("method")):
        fit["strategy"] = strategy
    if (cluster := options.get("cluster")) is not None:
        fit["new_rows"] = _clustered_rows(cluster, old["design"])
    new = old | {"spec": _spec(old, options), "options": options, "fit": fit}
    return with_keys_of_format_4(new)
