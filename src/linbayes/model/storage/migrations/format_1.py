"""The migration from format 1, whose keys were the attributes of that release's classes."""

from __future__ import annotations

from typing import Any

from linbayes.model.storage.migrations.plain_json import Json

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
    """Give every record its new keys. Format 1 marked a record by the key "type"."""
    if isinstance(value, list):
        return list(map(_renamed, value))
    if not isinstance(value, dict) or "type" not in value:
        return value
    names = _RENAMED | _RENAMED_IN.get(value["type"], {})
    renamed = {
        names.get(key, key): entry if key in _BY_COLUMN else _renamed(entry)
        for key, entry in value.items()
        if key != "type"
    }
    return renamed | ({"kind": _KINDS[value["type"]]} if value["type"] in _KINDS else {})


def to_format_2(old: Json) -> Json:
    """Return a model of format 1 in format 2."""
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
