"""The assembly of a family of several predictors from one of one."""

from __future__ import annotations

from collections.abc import Sequence

from linbayes.core.families.distributional import DistributionalFamily
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT, WithEnds
from linbayes.core.families.univariate import OnePredictor
from linbayes.core.families.zeros import ExtraZeros


def composed(family: OnePredictor, names: Sequence[str]) -> CompoundFamily:
    """Wrap a family so that it has a predictor for each name, with the zeros or the ends last."""
    varying = DistributionalFamily(
        family, tuple(name for name in names if name in ("noise", "power"))
    )
    if "zeros" in names or "hurdle" in names:
        return ExtraZeros(varying, "hurdle" in names)
    if LOWER_CUT in names or UPPER_CUT in names:
        return WithEnds(varying, LOWER_CUT in names, UPPER_CUT in names)
    return varying
