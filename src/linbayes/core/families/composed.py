"""From a family and the names of its further predictors, the family of them all."""

from __future__ import annotations

from collections.abc import Sequence

from linbayes.core.families.joint import Compound
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT, WithEnds
from linbayes.core.families.scalar import OnePredictor
from linbayes.core.families.varying import Varying
from linbayes.core.families.zeros import ExtraZeros


def composed(family: OnePredictor, names: Sequence[str]) -> Compound:
    found = Varying(family, tuple(name for name in names if name in ("noise", "power")))
    if "zeros" in names or "hurdle" in names:
        return ExtraZeros(found, "hurdle" in names)
    if LOWER_CUT in names or UPPER_CUT in names:
        return WithEnds(found, LOWER_CUT in names, UPPER_CUT in names)
    return found
