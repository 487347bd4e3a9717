"""The rows of one series, as its filters take them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.core.forecasting.regression import SHIFT


@dataclass(frozen=True)
class Rows:
    """The rows of one series, in the order of their positions."""

    steps: Vector
    y: Vector
    x: Matrix
    kinds: Indices  # of the columns of x, as `regression` numbers them

    def __getitem__(self, rows: Mask | Indices) -> Rows:
        return Rows(self.steps[rows], self.y[rows], self.x[rows], self.kinds)

    def in_two_parts(self) -> tuple[Rows, Rows]:
        """Return whether each row has any amount, and the rows that have.

        A lone amount is given twice, a step apart, so that it is a series that never changes.
        """
        sizes = self[self.y > 0]
        if len(sizes.y) == 1:
            sizes = replace(sizes[np.zeros(2, np.intp)], steps=sizes.steps - [1, 0])
        return replace(self, y=(self.y > 0).astype(np.float64)), sizes

    def shifted(self, shifts: Vector) -> Rows:
        """Add a column for a shift of the level at each of these positions."""
        x = np.hstack([self.x, self.steps[:, None] >= shifts])
        return replace(self, x=x, kinds=np.append(self.kinds, np.full(len(shifts), SHIFT)))

    def marked_by(self, kind: int) -> Mask:
        """Mark the rows in which some column of this kind is not 0."""
        return np.asarray(self.x[:, self.kinds == kind].any(axis=1))
