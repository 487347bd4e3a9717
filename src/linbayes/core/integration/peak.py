"""The peak of a function of a few log scales, which is cheapest to ask at many points at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import Matrix, Vector

Batched = Callable[[Matrix], Vector]
"""From points, by row, to values."""

_LONGEST_STEP = 2.0


@dataclass(frozen=True)
class Peak:
    point: Vector
    curvature: Matrix  # minus the Hessian, one short step before the point
    converged: bool


def expansion(function: Batched, point: Vector, step: float) -> tuple[float, Vector, Matrix]:
    """The value, the gradient and minus the Hessian, by central differences."""
    size, moves = len(point), np.eye(len(point))
    first, second = np.triu_indices(size, 1)
    moves = np.vstack([moves, moves[first] + moves[second]])
    values = function(point + step * np.vstack([np.zeros(size), moves, -moves]))
    with np.errstate(invalid="ignore"):
        up, down = (values[1:] - values[0]).reshape(2, -1)
        bends = -(up + down) / step**2
        curvature = np.diag(bends[:size])
        mixed = (bends[size:] - bends[first] - bends[second]) / 2
        curvature[first, second] = curvature[second, first] = mixed
        return float(values[0]), (up - down)[:size] / (2 * step), curvature


def maximise(function: Batched, start: Vector, spacing: float, gain: float, length: float) -> Peak:
    """Newton's method, whose last step is within `length` or promises less than `gain`."""
    point, best, step = start, -math.inf, np.zeros(len(start))
    curvature = np.eye(len(start))
    for _ in range(100 * bool(len(start))):
        value, gradient, found = expansion(function, point + step, spacing)
        short = np.abs(step).max() < spacing  # differences can't judge a step shorter than theirs
        if not (np.isfinite(found).all() and (value >= best or short)):
            if short:
                break
            step = step / 3
            continue
        point, best, curvature = point + step, value, found
        bends, axes = np.linalg.eigh(curvature)
        slopes = gradient @ axes
        lengths = slopes / np.maximum(np.abs(bends), np.abs(slopes) / _LONGEST_STEP + 1e-4)
        step = axes @ lengths
        if slopes @ lengths < 2 * gain or np.abs(step).max() < length:
            return Peak(point + step, curvature, True)
    return Peak(point, curvature, not len(start))
