"""The migration from format 2, in which only one grouping was held level by level."""

from __future__ import annotations

from linbayes.model.storage.migrations.plain_json import Json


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
    """Keep each component's factor as it is, since its hyperparameters were not saved."""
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
    of_kind = {"kind": "mixture"} if old["kind"] == "nodes" else {"difference_step": old["nudge"]}
    return old | of_kind | {"structure": structure, "components": components}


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


def _fit(old: Json) -> Json:
    """Convert a fit of format 2: its mixtures, its sums by level, and any fit of its noise."""
    new = dict(old)
    if "responses" in old:
        new["responses"] = [
            response | {"posterior": _mixture(response["posterior"])}
            if response["posterior"] and "gaussians" in response["posterior"]
            else response
            for response in old["responses"]
        ]
    if old.get("level_sums"):
        new["level_sums"] = _level_sums(old["level_sums"])
    if old.get("noise"):
        new["noise"] = _fit(old["noise"])
    return new


def to_format_3(old: Json) -> Json:
    """Return a model of format 2 in format 3."""
    noise = old["design"].get("noise")
    design = old["design"] | {"further_formulas": {"noise": noise} if noise else {}}
    return old | {"design": design, "fit": _fit(old["fit"])}
