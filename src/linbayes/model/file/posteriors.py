"""The records of a posterior with learned scales, and of the sums that it is found from."""

from __future__ import annotations

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from linbayes.core.linalg.arrays import Array
from linbayes.core.posterior.classical import Estimated, KnappHartung, Maximised
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals, StoredFactors
from linbayes.core.posterior.factored import Factored, Stretch
from linbayes.core.posterior.imputations import Imputations
from linbayes.core.priors.paths import Dynamics, PathRoot
from linbayes.core.priors.roots import ColumnRoot, LevelRoot, Roots
from linbayes.model.file.factors import COEFFICIENTS, CROSS_PRODUCTS, STORED_FACTORS, STRUCTURE
from linbayes.model.file.shapes import (
    ARRAY,
    COUNT,
    FLAG,
    INDICES,
    NUMBER,
    Key,
    Shape,
    listed,
    one_of,
    optional,
    record,
    viewed,
)


def _path_root(values: Array, n_levels: int, gaps: Array, rates: Array, **sds: Array) -> PathRoot:
    return PathRoot(values, n_levels, replace(Dynamics.stationary(rates), **sds), gaps)


def _of_path_root(root: PathRoot) -> SimpleNamespace:
    return SimpleNamespace(**vars(root), **vars(root.dynamics))


_PATH_PRIOR = record(
    "path_prior",
    _path_root,
    roots=Key("values", ARRAY),
    n_levels=COUNT,
    rates=ARRAY,
    gaps=ARRAY,
    first_sds=Key("first_sds", ARRAY, False),
    limiting_sds=Key("limiting_sds", ARRAY, False),
)
_PRIOR_ROOTS = {
    ColumnRoot: record(
        "column_prior", ColumnRoot, basis=ARRAY, scales=Key("values", ARRAY), precision=ARRAY
    ),
    LevelRoot: record("group_prior", LevelRoot, roots=Key("values", ARRAY), n_levels=COUNT),
    PathRoot: viewed(_PATH_PRIOR, _of_path_root),
}


def _conditionals(cross: Any, rows: Any, priors: Any, **parts: Any) -> Conditionals:
    return Conditionals(cross if rows is None else rows, Roots(priors), **parts)


def _of_conditionals(nodes: Conditionals) -> SimpleNamespace:
    summed = not isinstance(nodes.information, np.ndarray)
    return SimpleNamespace(
        cross=nodes.information if summed else None,
        rows=None if summed else nodes.information,
        priors=nodes.roots.blocks,
        unit=nodes.unit,
        mean=nodes.mean,
        shared=nodes.shared,
        moves=nodes.moves,
    )


_FROM_INFORMATION = record(
    "from_information",
    _conditionals,
    information=Key("cross", optional(CROSS_PRODUCTS)),
    information_factor=Key("rows", optional(ARRAY)),
    information_of=Key("shared", optional(INDICES)),
    priors=listed(one_of(_PRIOR_ROOTS)),
    units=Key("unit", ARRAY),
    moves=Key("moves", optional(ARRAY), False),
    means=Key("mean", COEFFICIENTS),
)
_COMPONENTS = {
    Conditionals: viewed(_FROM_INFORMATION, _of_conditionals),
    StoredFactors: STORED_FACTORS,
}
IMPUTATIONS = Key(
    "imputations",
    optional(
        record(
            "imputations",
            Imputations,
            root=ARRAY,
            complete_degrees_of_freedom=Key("complete_dof", NUMBER),
        )
    ),
    False,
)
_STRETCH = record("stretch", Stretch, matrix=ARRAY, degrees_of_freedom=Key("dof", NUMBER))
_MIXTURE: dict[str, Shape | Key] = {
    "structure": STRUCTURE,
    "weights": ARRAY,
    "dispersions": ARRAY,
    "components": Key("nodes", one_of(_COMPONENTS)),
    "between_imputations": Key("further", optional(ARRAY), False),
    "level_factors": Key("level_factors", listed(NUMBER), False),
    "imputations": IMPUTATIONS,
    "stretch": Key("stretch", optional(_STRETCH), False),
}
_INTEGRATED = record("mixture", Factored, **_MIXTURE)
_CLASSICAL = _MIXTURE | {"integrated_scales": Key("integrated", optional(_INTEGRATED), False)}
_STUDIES = record(
    "studies", KnappHartung, q=NUMBER, new_study_degrees_of_freedom=Key("new_study_dof", NUMBER)
)
_ESTIMATED = record(
    "estimated_scales",
    Estimated,
    **_CLASSICAL,
    difference_step=NUMBER,
    noise_changes=ARRAY,
    degrees_of_freedom=Key("degrees", ARRAY),
    smooth_moves=Key("smooth_moves", optional(ARRAY), False),
    axes=Key("axes", optional(ARRAY), False),
    studies=Key("studies", optional(_STUDIES), False),
    tests_by_axis=Key("tests_by_axis", FLAG, False),
)
MIXTURES: dict[type, Shape] = {
    Factored: _INTEGRATED,
    Maximised: record(
        "maximised_scales",
        Maximised,
        **_CLASSICAL,
        variances=Key(
            "components",
            record("variances", VarianceComponents, dispersions=ARRAY, groups=listed(ARRAY)),
        ),
        undetermined=Key("unknown", INDICES),
        restricted=Key("restricted", optional(_ESTIMATED), False),
    ),
    Estimated: _ESTIMATED,
}
