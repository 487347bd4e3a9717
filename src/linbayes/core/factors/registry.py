"""The kinds of factor, and the choice of one for a model."""

from __future__ import annotations

from dataclasses import replace

from linbayes.core.factors.cholesky.kinds import DenseKind, EliminationKind
from linbayes.core.factors.iterative.kind import IterativeKind
from linbayes.core.factors.kalman.kind import KalmanKind
from linbayes.core.factors.protocol import FactorKind, UnitInformation
from linbayes.core.factors.structure import Structure
from linbayes.core.summaries.layout import Layout

# The first that suits a layout is chosen. The last suits all.
KINDS: dict[str, FactorKind] = {
    "dense": DenseKind(),
    "kalman": KalmanKind(),
    "iterative": IterativeKind(),
    "elimination": EliminationKind(),
}


def structure_for(
    layout: Layout, sparse: bool, *, like: Structure | None = None, kind: str | None = None
) -> Structure:
    """Choose the kind of factor for a layout, and return how it arranges the coefficients.

    `sparse` says whether the design's own columns are. `like` is the structure of an earlier fit
    that new rows must merge with, and `kind` forces the choice.
    """
    if like is not None:
        kind = like.kind
    elif kind is None:
        kind = next(name for name, candidate in KINDS.items() if candidate.suits(layout))
    return replace(KINDS[kind].structure(layout, sparse, like), kind=kind)


def settled_structure(
    structure: Structure, layout: Layout, sparse: bool, information: UnitInformation, is_fixed: bool
) -> Structure:
    """Finish a structure from the rows. Unless its kind `is_fixed`, they may call for another."""
    settled = kind_of(structure).settled(structure, layout, information, not is_fixed)
    return settled or structure_for(layout, sparse, kind="elimination")


def kind_of(structure: Structure) -> FactorKind:
    return KINDS[structure.kind]
