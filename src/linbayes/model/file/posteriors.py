"""The records of a posterior with learned scales, and of the sums that it is found from."""

from __future__ import annotations

from dataclasses import asdict
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from linbayes.core.linalg.arrays import Array
from linbayes.core.posterior.classical import Estimated, KnappHartung, SatterthwaiteNodes
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.conditionals import Conditionals, StoredFactors
from linbayes.core.posterior.factored import Factored, Stretch
from linbayes.core.posterior.imputations import Imputations
from linbayes.core.priors.groups import Parameters
from linbayes.core.priors.registry import PROCESSES
from linbayes.core.priors.roots import ColumnRoot, LevelRoot, Root, Roots
from linbayes.core.priors.series import SeriesRoot
from linbayes.model.file.factors import COEFFICIENTS, CROSS_PRODUCTS, STORED_FACTORS, STRUCTURE
from linbayes.model.file.shapes import (
    ARRAY,
    COUNT,
    FLAG,
    INDICES,
    NUMBER,
    TEXT,
    Key,
    Shape,
    by_name,
    listed,
    one_of,
    optional,
    record,
    viewed,
)


class _SavedSeries(NamedTuple):
    """The root of any process in time, as a file holds it."""

    process: str
    options: dict[str, float]
    roots: Array
    parameters: Parameters
    gaps: Array


def _series_root(
    process: str, options: dict[str, float], roots: Array, parameters: Parameters, gaps: Array
) -> SeriesRoot:
    return PROCESSES[process](**options).root(roots, parameters, gaps)


def _as_saved(root: Root) -> Root | _SavedSeries:
    if not isinstance(root, SeriesRoot):
        return root
    process = root.process
    return _SavedSeries(process.name, asdict(process), root.values, root.dynamics, root.gaps)


_PRIOR_ROOTS = {
    ColumnRoot: record(
        "column_prior", ColumnRoot, basis=ARRAY, scales=Key("values", ARRAY), precision=ARRAY
    ),
    LevelRoot: record("group_prior", LevelRoot, roots=Key("values", ARRAY), n_levels=COUNT),
    _SavedSeries: record(
        "series_prior",
        _series_root,
        process=TEXT,
        options=by_name(NUMBER),
        roots=ARRAY,
        parameters=listed(ARRAY),
        gaps=ARRAY,
    ),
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
    priors=listed(viewed(one_of(_PRIOR_ROOTS), _as_saved)),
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
_SATTERTHWAITE = record(
    "satterthwaite",
    SatterthwaiteNodes,
    difference_step=Key("step", NUMBER),
    noise_changes=ARRAY,
    degrees_of_freedom=Key("degrees", ARRAY),
    smooth_moves=Key("smooth_moves", optional(ARRAY), False),
    axes=Key("axes", optional(ARRAY), False),
    tests_by_axis=FLAG,
)
_WITH_T = _CLASSICAL | {"satterthwaite": Key("satterthwaite", optional(_SATTERTHWAITE), False)}
_VARIANCES = record("variances", VarianceComponents, dispersions=ARRAY, groups=listed(ARRAY))
MIXTURES: dict[type, Shape] = {
    Factored: _INTEGRATED,
    Estimated: record(
        "estimated_scales",
        Estimated,
        **_WITH_T,
        studies=Key("studies", optional(_STUDIES), False),
        variances=Key("components", optional(_VARIANCES), False),
        undetermined=Key("unknown", INDICES, False),
        restricted=Key("restricted", optional(record("restricted", Estimated, **_WITH_T)), False),
        integral=Key("integral", TEXT, False),
    ),
}
