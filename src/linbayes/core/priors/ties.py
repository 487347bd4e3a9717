"""A smooth's prior with some of its rises tied to zero, which makes the curve flat there."""

from __future__ import annotations

from dataclasses import dataclass

from linbayes.common.arrays import Array, Matrix
from linbayes.core.summaries.layout import Layout, SmoothColumns


@dataclass(frozen=True, kw_only=True)
class TiedColumns(SmoothColumns):
    """A smooth whose coefficients, with those of its straight part, have `rises` @ β = 0.

    The prior of every other rise stays as it was. Both matrices cover the first entries of β.
    """

    rises: Matrix  # (ties, coefficients)
    steps: Matrix  # (coefficients, ties): the move that adds 1 to that rise and nothing to another


def with_ties(layout: Layout, coefficients: Array) -> Array:
    """Take the tied rises out of a vector of coefficients, or out of each column of a matrix."""
    tied = coefficients.copy()
    for smooth in layout.smooths:
        if isinstance(smooth, TiedColumns):
            covered = tied[: len(smooth.steps)]
            covered -= smooth.steps @ (smooth.rises @ covered)
    return tied
