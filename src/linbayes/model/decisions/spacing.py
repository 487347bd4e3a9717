"""Spacing the points of a range as the formula sees them, so that a log is searched by factors."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy.interpolate import PchipInterpolator

from linbayes.common.arrays import Vector
from linbayes.common.columns import Chunk
from linbayes.errors import InputError
from linbayes.formula import evaluate
from linbayes.formula.curves.design import Input
from linbayes.formula.design import Design
from linbayes.formula.expressions import Node
from linbayes.formula.terms.smooth import Smooth
from linbayes.model.questions.settings import FocalVariable

_GRID = 1024
_ROUNDING = 1e-9


def spacing(
    design: Design, variable: FocalVariable, low: float, high: float
) -> PchipInterpolator | None:
    """Return the value at each share of the way along a range, or None for even steps.

    The share is the mean of the monotone transforms through which the column enters the formula,
    each scaled to run from 0 to 1.
    """
    values = _grid(low, high)
    chunk = Chunk({variable.name: values}, np.arange(len(values)))
    curves: list[Vector] = []
    for curve in _curves(design, variable, chunk):
        if not any(np.allclose(curve, other, atol=_ROUNDING) for other in curves):
            curves.append(curve)
    even = (values - low) / (high - low)
    if not curves or np.allclose(shares := np.mean(curves, axis=0), even, atol=_ROUNDING):
        return None
    # A little of the even spacing keeps the shares rising where every transform is flat.
    shares = (1 - 1e-6) * shares + 1e-6 * even
    _, distinct = np.unique(shares.round(9), return_index=True)
    return PchipInterpolator(shares[distinct], values[distinct])


def _grid(low: float, high: float) -> Vector:
    """Return even points, and points that crowd by factors toward either end."""
    nearest = min(1e-9 * (high - low), *(1e-3 * abs(end) or np.inf for end in (low, high)))
    steps = np.geomspace(nearest, high - low, _GRID)[:-1]
    return np.unique(np.concatenate([np.linspace(low, high, _GRID), low + steps, high - steps]))


def _curves(design: Design, variable: FocalVariable, chunk: Chunk) -> Iterator[Vector]:
    """Yield each monotone transform through which the column enters, scaled from 0 to 1."""
    for node in variable.nodes:
        for part in design.factors[node].parts():
            if (argument := part.argument()) is None:
                continue
            if isinstance(part, Input) and part.is_dose and argument.is_column:
                yield from _if_monotone(part.in_logs(_evaluated(design, argument, chunk)))
                continue
            yield from _transforms(design, argument, chunk)
            if (
                isinstance(part, Smooth)
                and part.rank
                and set(argument.columns()) == {variable.name}
            ):
                yield from _if_monotone(part.rank(_evaluated(design, argument, chunk)))


def _transforms(design: Design, node: Node, chunk: Chunk) -> list[Vector]:
    """Return the outermost monotone transforms of the column in an expression, or the column."""
    is_scale = set(node.columns()) == set(chunk.columns) and (node.is_column or node.changes_scale)
    if is_scale and (curves := _if_monotone(_evaluated(design, node, chunk))):
        return curves
    return [curve for child in node.children for curve in _transforms(design, child, chunk)]


def _evaluated(design: Design, node: Node, chunk: Chunk) -> Vector:
    try:
        return evaluate.numbers(node, chunk, design.extents)
    except InputError:  # undefined somewhere in the range, which the search itself reports
        return np.zeros(len(chunk))


def _if_monotone(curve: Vector) -> list[Vector]:
    """Return a list of the curve scaled from 0 to 1, or an empty one if it is not monotone."""
    if not np.isfinite(curve).all() or curve[0] == curve[-1]:
        return []
    scaled = (curve - curve[0]) / (curve[-1] - curve[0])
    return [scaled] if (np.diff(scaled) > -_ROUNDING).all() else []
