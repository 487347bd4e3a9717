"""What the picture of a dose-response curve adds: doses in logs, and a mark at the ED50."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.core.families.curves.named import NamedCurve
from linbayes.core.families.curves.tangent import CurveBlock
from linbayes.core.fits.curves import CurveFit
from linbayes.core.summaries.blocks import Block
from linbayes.formula.curves.design import CurveDesign
from linbayes.formula.design import Design
from linbayes.model.state import State

_LEAST_FOLD = 10  # from the least dose above 0 to the greatest, for an axis in logs


@dataclass(frozen=True)
class Mark:
    """Where along the axis a named curve's position lies, with its interval."""

    name: str
    estimate: float
    lower: float
    upper: float
    height: float  # of the drawn curve there


def _curve_of(design: Design, column: str) -> NamedCurve | None:
    """Return the design's named curve, if this column itself is its input."""
    if not isinstance(design, CurveDesign) or not isinstance(design.formula.function, NamedCurve):
        return None
    x = design.formula.node.children[0]
    return design.formula.function if x.is_column and x.name == column else None


def least_in_logs(design: Design, name: str, column: Vector) -> float | None:
    """Return the least dose above 0, if this column holds doses that are best seen in logs."""
    if (curve := _curve_of(design, name)) is None or not curve.of_doses or column.max() <= 0:
        return None
    least = float(column[column > 0].min())
    return least if column.max() >= _LEAST_FOLD * least else None


def doses_between(least: float, column: Vector, n: int) -> Vector:
    """Return doses that are evenly spaced in logs, and run down to 0 if the column does."""
    below = np.linspace(0, least, n // 5 if column.min() < least else 0, endpoint=False)
    return np.concatenate([below, np.geomspace(least, column.max(), n - len(below))])


def mark_of(
    state: State, name: str, rows: Block, level: float, positions: Vector, heights: Vector
) -> Mark | None:
    """Return the mark of a curve drawn through these rows, if it has one within their range."""
    curve = _curve_of(state.design, name)
    if curve is None or (position := next(iter(curve.shapes))) not in curve.names:
        return None
    if any(name in own.moving for own in cast(CurveDesign, state.design).of_parameters.values()):
        return None
    fit, number = cast(CurveFit, state.fit), curve.names.index(position)
    estimate, lower, upper = fit.typical_parameter(cast(CurveBlock, rows), number, level)
    if not positions[0] <= estimate <= positions[-1]:
        return None
    height = float(np.interp(estimate, positions, heights))
    text = {"ed50": "ED50", "km": "Km"}.get(position, position.capitalize().replace("_", "-"))
    return Mark(text, estimate, max(lower, positions[0]), min(upper, positions[-1]), height)
