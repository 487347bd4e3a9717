"""The Gaussian and sigmoid basis functions of one variable, which are called bumps here."""

from __future__ import annotations

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from linbayes.common import checks
from linbayes.common.arrays import Matrix, Vector, finite_array
from linbayes.errors import InputError

Shape = Literal["gauss", "sigmoid"]

# The largest bases that a user may ask for.
MAX_DEGREE = 30  # of a polynomial
MAX_BUMPS = 1000


def place_bumps(
    low: float, high: float, n: int, centres: ArrayLike | None = None, width: float | None = None
) -> tuple[Vector, float]:
    """Return the centres and the width of a basis, filling in whichever the user did not give.

    By default `n` centres are spread evenly from `low` to `high`, and the width is their spacing.
    """
    if centres is None:
        n = checks.whole_number("The number of basis functions", n, high=MAX_BUMPS)
        points = np.linspace(low, high, n) if n > 1 else np.array([(low + high) / 2])
    else:
        points = finite_array("centres", centres)
        if points.ndim != 1 or not 0 < len(points) <= MAX_BUMPS:
            raise InputError(f"centres must be a list of 1 to {MAX_BUMPS:,} numbers.")
    if width is not None:
        return points, checks.number("width", width, strict=True)
    spacing = float(np.ptp(points)) / max(len(points) - 1, 1)
    # One centre has no spacing, and a constant column has no range.
    fallbacks = (spacing, (high - low) / 2, abs(high), 1.0)
    return points, next(size for size in fallbacks if size != 0)


def bumps(shape: Shape, x: Vector, centres: Vector, width: float) -> Matrix:
    """Evaluate the basis at `x`, as a matrix of shape (rows, centres).

    With d = (x - centre) / width, a Gaussian bump is exp(-d² / 2) and a sigmoid 1 / (1 + exp(-d)).
    """
    distance = (x[:, None] - centres) / width
    values: Matrix = np.exp(-0.5 * distance**2) if shape == "gauss" else expit(distance)
    return values
