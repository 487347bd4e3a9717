"""From each released format to the next, on plain JSON, so that no class is involved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from linbayes.model.file.shapes import ARRAY

Json = dict[str, Any]

_RENAMED = {
    "notices": "warnings",
    "stats": "statistics",
    "weight": "total_weight",
    "dof": "degrees_of_freedom",
    "spread": "posterior",
    "noise": "dispersions",
    "unknown": "undetermined",
    "groups": "class_moments",
    "kinds": "column_kinds",
    "centre_powers": "centred_powers",
}
_RENAMED_IN = {"Design": {"text": "formula"}, "NormalInverseGamma": {"root": "precision_factor"}}
_KINDS = {
    "LinearFit": "regression",
    "LogisticFit": "logistic",
    "GaussianFit": "class_densities",
    "Spread": "shared_basis",
    "Prior": "prior",
    "NormalInverseGamma": "normal_inverse_gamma",
}
_BY_COLUMN = ("kinds", "levels", "extents")  # their keys are the user's names, even "type"


def _renamed(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_renamed, value))
    if not isinstance(value, dict) or "type" not in value:
        return value
    names = _RENAMED | _RENAMED_IN.get(value["type"], {})
    found = {
        names.get(key, key): part if key in _BY_COLUMN else _renamed(part)
        for key, part in value.items()
        if key != "type"
    }
    return found | ({"kind": _KINDS[value["type"]]} if value["type"] in _KINDS else {})


def _from_format_1(old: Json) -> Json:
    model = _renamed(old)
    name, fit, options = model["name"], model["fit"], model.pop("method")
    if name == "bayes-linear" and options["prior"] is None:
        options["prior"] = "shrink"  # the default of that release
    if fit["kind"] == "logistic":
        fit["total_weight"] = sum(fit["class_weights"]["values"])
        fit["few_points_below"] = 0.02
    elif fit["kind"] == "class_densities":
        for key in ("n_rows", "total_weight"):
            fit[key] = sum(moments[key] for moments in fit["class_moments"] if moments)
    fit["classical"] = name in ("ols", "logistic", "gaussian", "lda", "qda")
    fit["weights_are_precisions"] = options.get("weight_type") == "precision"
    return {**model, "options": options}


def _structure(old: Json) -> Json:
    return {
        "n_columns": old["n_dense"],
        "n_levels": old["n_levels"],
        "n_terms": old["n_terms"],
        "nested_groupings": [old["lead"]] if old["n_levels"] else [],
        "outer_levels": [],
        "sparse": old["sparse"],
    }


def _mixture(old: Json) -> Json:
    """Its nodes don't say what their scales were, so their factors are kept as they are."""
    gaussians, structure = old["gaussians"], _structure(old["arrangement"])
    by_level = {"levels": gaussians["mean"]["lead"], **gaussians}
    levels, roots, loadings = (
        [by_level[key]] if structure["n_levels"] else []
        for key in ("levels", "level_roots", "links")
    )
    components = {
        "kind": "stored_factors",
        "means": {"columns": gaussians["mean"]["border"], "levels": levels},
        "root": gaussians["root"],
        "level_roots": roots,
        "level_loadings": loadings,
        "group_roots": gaussians["group_roots"],
    }
    own = {"kind": "mixture"} if old["kind"] == "nodes" else {"difference_step": old["nudge"]}
    return old | own | {"structure": structure, "components": components}


def _level_sums(old: Json) -> Json:
    structure, cross = _structure(old["arrangement"]), old["cross_products"]
    levels = {"own": cross["lead"], "with_columns": cross["coupling"]}
    return {
        "column_summary": old["outline"],
        "shift": old["shift"],
        "structure": structure,
        "cross_products": {
            "columns": cross["border"],
            "levels": levels if structure["n_levels"] else None,
        },
    }


def _fit_of_format_2(old: Json) -> Json:
    new = dict(old)
    if "responses" in old:
        new["responses"] = [
            each | {"posterior": _mixture(each["posterior"])}
            if each["posterior"] and "gaussians" in each["posterior"]
            else each
            for each in old["responses"]
        ]
    if old.get("level_sums"):
        new["level_sums"] = _level_sums(old["level_sums"])
    if old.get("noise"):
        new["noise"] = _fit_of_format_2(old["noise"])
    return new


def _from_format_2(old: Json) -> Json:
    noise = old["design"].get("noise")
    design = old["design"] | {"further_formulas": {"noise": noise} if noise else {}}
    return old | {"design": design, "fit": _fit_of_format_2(old["fit"])}


_OUTCOMES = {
    "regression": ("numbers",),
    "scaled_regression": ("numbers",),
    "compound": ("distributional", "response_unit"),
    "scaled_logistic": ("two_classes", "class_weights", "predictive"),
    "scaled_classes": ("many_classes", "class_weights", "predictive"),
    "ordinal": ("ordered_classes", "class_weights"),
    "piecewise_hazard": ("piecewise_hazard", "breaks", "last_times", "clock"),
    "cox": ("cox", "baselines"),
}
"""By each kind of fit in format 3: the kind of its outcome, and the keys that move there."""


def _logistic_posterior(old: Json) -> Json | None:
    if old["root"] is None:
        return None
    n_coefficients, n_coordinates = old["root"]["shape"]
    single = {
        "weights": ARRAY.write(np.ones(1)),
        "dispersions": ARRAY.write(np.ones(1)),
        "degrees_of_freedom": old.get("degrees_of_freedom", "inf"),
    }
    if old.get("own") is not None:
        return single | {
            "kind": "level_spread",
            "offsets": ARRAY.write(np.zeros((1, n_coefficients))),
            "roots": old["root"] | {"shape": [1, n_coefficients, n_coordinates]},
            "own": old["own"] | {"shape": [1, n_coefficients]},
        }
    return single | {
        "kind": "shared_basis",
        "basis": old["root"],
        "offsets": ARRAY.write(np.zeros((1, int(n_coordinates)))),
        "variances": ARRAY.write(np.ones((1, int(n_coordinates)))),
        "unseen": None,
        "imputations": old.get("imputations"),
    }


def _logistic_null_space(old: Json, n_slopes: int) -> Json | None:
    """Return the unseen directions. Format 1 kept only which coefficients are undetermined."""
    undetermined = [int(place) for place in old["undetermined"]["values"]]
    if old.get("unseen") is not None or not undetermined:
        return old.get("unseen")
    seen = np.delete(np.eye(n_slopes + 1), [0, *undetermined], 1)[1:]
    return {"scale": ARRAY.write(np.ones(n_slopes)), "seen": ARRAY.write(seen), "variances": None}


def _logistic_as_regression(old: Json, classes: list[str]) -> Json:
    centred, centre = ARRAY.read(old["centred"]), ARRAY.read(old["centre"])
    count = len(centred)
    moved = ("class_weights", "predictive", "prior", "history", "converged", "undetermined")
    outcome = {"kind": "two_classes"} | {key: old[key] for key in moved}
    predictors = None
    if count > 1:
        outcome |= {"kind": "many_classes", "coding": old["coding"]}
        outcome |= {"n_points": 4096, "quantile_rule": "linear"}
        if "few_points_below" in old:
            outcome["full_rule_variance"] = old["few_points_below"]
        predictors = {
            "further": classes[1 - count :],
            "n_slopes": [len(centre)] * count,
            "of_group_terms": [],
            "one_formula": True,
            "n_cut_points": 0,
        }
    response = {
        "centred": ARRAY.write(centred.ravel()),
        "coefficients": None,
        "statistics": old["statistics"],
        "posterior": _logistic_posterior(old),
        "path": None,
        "conjugate": None,
    }
    return old | {
        "kind": "regression",
        "centre": ARRAY.write(np.tile(np.append(0.0, centre), count)[1:]),
        "responses": [response],
        "moments": None,
        "outcome": outcome,
        "predictors": predictors,
        "unseen": _logistic_null_space(old, len(centre)),
    }


def _with_one_classical_result(response: Json) -> Json:
    """Return a response whose result by ML or REML is of the kind that serves for both."""
    old = response["posterior"]
    if not old or old["kind"] not in ("maximised_scales", "estimated_scales"):
        return response
    new = old | {"kind": "estimated_scales"}
    if old["kind"] == "estimated_scales":
        moved = ("difference_step", "noise_changes", "degrees_of_freedom", "smooth_moves")
        new["satterthwaite"] = {key: old[key] for key in moved if key in old}
        new["satterthwaite"]["tests_by_axis"] = False  # an F test took its mean variance's degrees
    return response | {"posterior": new}


def _fit_of_format_3(old: Json, classes: list[str]) -> Json:
    """Return any fit that has linear predictors as a regression with an outcome."""
    if old["kind"] == "class_densities":
        return old
    if old["kind"] == "logistic":
        return _logistic_as_regression(old, classes)
    old = old | {"responses": list(map(_with_one_classical_result, old["responses"]))}
    kind, *moved = _OUTCOMES[old["kind"]]
    outcome = {"kind": kind} | {key: old[key] for key in moved if key in old}
    if kind == "ordered_classes":
        outcome["predictive"] = "quadrature"
    elif kind == "many_classes":
        outcome["coding"] = ARRAY.write(np.eye(len(classes))[:, 1:])
        outcome |= {"n_points": 2048, "quantile_rule": "hazen"}
    elif old.get("noise"):
        # The nodes of format 2 hold a factor of the noise that all rows share.
        in_nodes = old["responses"][0]["posterior"]["components"]["kind"] == "stored_factors"
        outcome = {"kind": "separate_noise", "log_sd": old["noise"], "in_nodes": in_nodes}
    return old | {"kind": "regression", "outcome": outcome}


def _with_series_priors(old: Any) -> Any:
    """Name the process in every prior of a series, at any depth. Format 3 had only the AR(1)."""
    if isinstance(old, list):
        return list(map(_with_series_priors, old))
    if not isinstance(old, dict) or "shape" in old:  # an array holds no prior
        return old
    if old.get("kind") != "path_prior":
        return {key: _with_series_priors(value) for key, value in old.items()}
    ones = ARRAY.write(np.ones(len(ARRAY.read(old["rates"]))))
    parameters = [old["rates"], old.get("first_sds", ones), old.get("limiting_sds", ones)]
    return old | {"kind": "series_prior", "process": "ar1", "options": {}, "parameters": parameters}


def _spec_of_format_3(old: Json, options: Json) -> Json:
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


def _strategy_of_format_3(fit: Json, asked: str | None) -> Json | None:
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


def _from_format_3(old: Json) -> Json:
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
    fit = _fit_of_format_3(_with_series_priors(old["fit"]), old["design"]["classes"])
    if strategy := _strategy_of_format_3(old["fit"], options.get("method")):
        fit["strategy"] = strategy
    return old | {"spec": _spec_of_format_3(old, options), "options": options, "fit": fit}


MIGRATIONS: dict[int, Callable[[Json], Json]] = {
    1: _from_format_1,
    2: _from_format_2,
    3: _from_format_3,
}
"""By the version that each starts from."""
