"""The keys of format 3 that have another name in format 4, or that it lacked."""

from __future__ import annotations

from typing import Any

from linbayes.model.storage.migrations.plain_json import Json, renamed, without

_MODEL = {"missing": "dropped_by_column", "reach": "training_ranges", "reading": "parsing"}
_DESIGN = {
    "proportion": "response_is_proportion",
    "redundant_groupings": "aliased_groupings",
    "relative": "intercept_replaced",
}
_FIT = {
    "no_intervals": "why_no_intervals",
    "no_evidence": "why_no_evidence",
    "improper": "improper_prior",
    "scales": "hyperparameters",
    "unseen": "null_space",
    "own": "independent_sds",
    "observed": "observed_weights",
    "tails": "fourth_moments",
}
_BLOCKS = {"columns": "dense_block", "levels": "level_blocks"}
_MOMENTS = {"log_weights": "sum_of_log_weights", "mean_low": "mean_remainder"}

# The new keys of the records within a fit, by the new key under which each stands.
_WITHIN_FIT = {
    "fit": _FIT,
    "log_sd": _FIT,
    "responses": {"path": "penalty_path"},
    "posterior": {"unseen": "null_space", "own": "independent_sds"},
    "null_space": {"seen": "row_space"},
    "structure": {"nested_groupings": "eliminated_groupings"},
    "components": {"moves": "hyperparameter_errors"},
    "priors": {"scales": "sds"},
    "prior": {"own": "independent_sds"},
    "student": {"stretch": "inflation"},
    "information": _BLOCKS,
    "cross_products": _BLOCKS,
    "means": _BLOCKS,
    "level_blocks": {"own": "within", "with_columns": "with_dense_block"},
}


def with_keys_of_format_4(old: Json) -> Json:
    """Return a model with the new keys, given one whose records are already of the new kinds."""
    model: Json = {"batches": {}, "parsing": {}} | renamed(old, _MODEL)
    model["design"] = _design(old["design"])
    model["fit"] = _within_fit("fit", old["fit"])
    if old.get("imputation"):
        model["imputation"] = _imputation(old["imputation"])
    return model


def _design(old: Json) -> Json:
    extents = {
        argument: renamed(extent, {"distinct": "n_distinct"})
        for argument, extent in old["extents"].items()
    }
    return renamed(without(old, "noise"), _DESIGN) | {"extents": extents}


def _imputation(old: Json) -> Json:
    variables = [{"low": "-inf", "high": "inf"} | variable for variable in old["columns"]]
    return renamed(without(old, "columns"), {"law": "covariate_model"}) | {"variables": variables}


def _within_fit(key: str, old: Any) -> Any:
    """Give the new keys to whatever stands under this key of a fit, at any depth."""
    if key == "with_dense_block":
        return _matrices(old)
    if key == "level_loadings":
        return list(map(_matrices, old))
    if isinstance(old, list):
        return [_within_fit(key, entry) for entry in old]
    if not isinstance(old, dict) or isinstance(old.get("shape"), list):  # an array has no records
        return old
    if "mean_low" in old:
        return {"kind": "moments"} | renamed(old, _MOMENTS)
    new = renamed(old, _WITHIN_FIT.get(key, {}))
    if key == "structure":
        new["factor"] = "elimination"
    elif key in ("information", "cross_products"):
        new["kind"] = "cross_products"
    elif key == "level_sums":
        new["kind"] = "level_sums"
    elif key == "components":
        new = without(new, "nested_groupings")  # the structure has them too
    elif new.get("kind") == "level_spread":
        new["kind"] = "low_rank_plus_diagonal"
    return {name: _within_fit(name, entry) for name, entry in new.items()}


def _matrices(old: Json | list[Json]) -> Json:
    return {"kind": "sparse" if isinstance(old, list) else "dense", "matrices": old}
