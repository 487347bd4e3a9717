"""Which part of a plane to show, and in what proportions.

Limits are a matrix of two rows: the lower left corner, and the upper right one.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.errors import InputError

_SAME_UNITS = 3.0  # the greatest ratio of two sds that are taken to be in one unit
_FLATTEST = 0.6  # the least ratio of the sides of a view in equal units
_STEPS = 120


def share_units(sds: Vector) -> bool:
    """Say whether columns with these sds seem to be measured in one unit."""
    return bool(sds.max() <= _SAME_UNITS * (1 + 1e-9) * sds.min())


def nearly_square(limits: Matrix) -> Matrix:
    """Widen the shorter side, so that equal units don't leave a sliver."""
    low, high = limits
    margin = np.maximum(_FLATTEST * (high - low).max() - (high - low), 0) / 2
    return np.array([low - margin, high + margin])


def around_closed_regions(
    action_at: Callable[[Matrix], Indices], limits: Matrix, farthest: float, *, anywhere: bool
) -> Matrix:
    """Widen the limits to hold each bounded region of one action that they cut.

    The search ends `farthest` widths of the view beyond each edge. With `anywhere`, the limits
    also take in such regions that lie wholly outside them.
    """
    low, high = limits
    widened = limits.copy()
    searched = np.array([high, low])  # which holds nothing
    for reach in (1.0, farthest):
        window = np.array([low - reach * (high - low), high + reach * (high - low)])
        ticks = np.linspace(window[0], window[1], _STEPS)
        grid = np.stack(np.meshgrid(*ticks.T, indexing="ij"), axis=-1).reshape(-1, 2)
        try:
            with np.errstate(all="ignore"):
                actions = action_at(grid).reshape(_STEPS, _STEPS)
        except InputError:  # the model is undefined out there, as under a logarithm
            break
        for box in _closed_boxes(actions, ticks):
            in_view = (box[0] < high).all() and (box[1] > low).all()
            known = (box[0] > searched[0]).all() and (box[1] < searched[1]).all()
            if (anywhere or in_view) and not known:
                widened = np.array([np.minimum(widened[0], box[0]), np.maximum(widened[1], box[1])])
        searched = window
    return widened


def _closed_boxes(actions: Indices, ticks: Matrix) -> list[Matrix]:
    """Give the corners around each patch of one action that doesn't reach the grid's edge."""
    step = ticks[1] - ticks[0]
    boxes = []
    for action in np.unique(actions):
        patches, _ = ndimage.label(actions == action, np.ones((3, 3)))
        for number, spans in enumerate(ndimage.find_objects(patches), 1):
            first, last = np.array([(span.start, span.stop - 1) for span in spans]).T
            # The tip of a thin open wedge breaks into specks, which have no interior.
            solid = ndimage.binary_erosion(patches[spans] == number).any()
            if solid and first.min() > 0 and last.max() < len(ticks) - 1:
                boxes.append(ticks[0] + step * np.array([first - 2, last + 2]))
    return boxes
