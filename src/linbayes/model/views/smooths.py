"""One smooth's part of the linear predictor, with its band."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector
from linbayes.common.columns import resolve_name
from linbayes.core.fits.fit import linear
from linbayes.display.figure_text import label
from linbayes.errors import InputError
from linbayes.formula.describing import flexible_curves
from linbayes.formula.design import Design
from linbayes.formula.terms.flex import Flex
from linbayes.formula.terms.smooth import Smooth
from linbayes.formula.terms.surface import Smoothing
from linbayes.model.state import State
from linbayes.model.views.axis import Axis, on_axis
from linbayes.model.views.sample import MOST_CURVES, Values

_STEPS = 200


@dataclass(frozen=True)
class SmoothCurve:
    """A smooth at one level of its `by`, or the whole smooth if `level_name` is None."""

    level_name: str | None
    mean: Vector
    lower: Vector
    upper: Vector


@dataclass(frozen=True)
class SmoothCurves:
    """A smooth's curves, for the first few of its `n_levels` levels."""

    axis: Axis
    positions: Values
    curves: list[SmoothCurve]
    n_levels: int
    height_name: str


def _columns(design: Design, term: Smoothing | Flex, grid: Vector, level: int) -> Matrix:
    """Return design rows on a grid that hold only this term."""
    if not isinstance(term, Flex):
        return design.smooth_columns(term, grid, level)
    (piece,) = (piece for piece in design.coding.pieces if piece.owner == (term,))
    after = design.layout.n_slopes - piece.start - piece.size
    return np.pad(term.functions.columns([grid]).T, ((0, 0), (piece.start, after)))


def smooth_curves(state: State, x: str | None, level: float) -> SmoothCurves:
    """Return the smooth that `x` names, centred over its range. A varying slope isn't centred."""
    design = state.design
    smooths: list[Smoothing | Flex] = [term for term in design.smooths if not term.node.is_surface]
    smooths += flexible_curves(design)
    if not smooths:
        raise InputError(
            "The formula has no smooth of one column, such as s(x) or flex(x). For te(), use "
            "plot.surface, and for tv(), plot.hazard_ratio."
        )
    by_name = {
        name: term
        for term in smooths[::-1]
        for name in (term.node.name, term.node.children[0].name)
    }
    term = smooths[0] if x is None else by_name[resolve_name(x, by_name, " among the smooths")]
    node = term.node
    grid = term.grid(_STEPS)
    by = term.by if isinstance(term, Smooth) else None
    level_names = by.levels if by else (None,)
    predictor = linear(state.fit).predictors()[0]
    level = checks.interval_level(level)
    curves = []
    for index, level_name in enumerate(level_names[:MOST_CURVES]):
        columns = _columns(design, term, grid, index)
        if not node.is_varying_slope:
            columns = columns - columns.mean(axis=0)
        weights = predictor.padded(np.pad(columns, ((0, 0), (1, 0))))  # none on the intercept
        mean = weights @ predictor.mean
        lower, upper = predictor.error_distribution(weights).interval(level, mean)
        curves.append(SmoothCurve(level_name, mean, lower, upper))

    argument = node.children[0]
    is_date = argument.is_column and design.kinds[argument.name] == "date"
    name = f"Slope of {label(node.children[1].name)}" if node.is_varying_slope else label(node.name)
    if not (link := state.method.response_family.link).linear:
        name += f" ({link.scale} scale)"
    positions = on_axis(design, argument.name, grid) if is_date else grid
    return SmoothCurves(Axis(argument.name, is_date), positions, curves, len(level_names), name)
