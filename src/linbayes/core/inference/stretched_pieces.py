"""Keeping a piecewise baseline's curves in place, when a sandwich widens its posterior."""

from __future__ import annotations

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector, row_squares
from linbayes.core.posterior.directions import normals_for


def shift_of_pieces(places: Indices, root: Matrix, change: Matrix) -> Vector:
    """Return the move, in whitened coordinates, that goes with turning `root` into root @ change.

    A cumulative hazard sums the exponentials of the log hazards at `places`, and the mean of each
    has half its variance in the exponent. So each is lowered by half the gain in its variance about
    its stratum's level, which would otherwise raise the sum. The slopes stay where they are.
    """
    pieces = root[0] + root[places]
    precisions = 1 / row_squares(pieces)
    shares = precisions / precisions.sum(axis=1, keepdims=True)
    about_level = (pieces - shares[:, None] @ pieces).reshape(places.size, -1)
    gains = row_squares(about_level @ change) - row_squares(about_level)
    slopes = root[1 : places.min()]
    moved = np.vstack([slopes, pieces.reshape(places.size, -1)])
    return normals_for(moved, np.append(np.zeros(len(slopes)), -gains / 2))
