"""A covariance that is a diagonal plus a few directions, as that of few rows becomes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.linalg.factor import singular_decomposition


@dataclass(frozen=True)
class Thin:
    """diag(own²) + root.T @ root, with `own` positive. No square matrix is made."""

    own: Vector
    root: Matrix

    @cached_property
    def _axes(self) -> tuple[Matrix, Vector]:
        """Where the own sds are 1: the directions of the root, and the variance it adds to each."""
        _, values, right = singular_decomposition(self.root / self.own)
        return right, values**2

    def _shrunk(self, rows: Matrix) -> Matrix:
        axes, added = self._axes
        return rows + (rows @ axes * np.expm1(-np.log1p(added) / 2)) @ axes.T

    def whitened(self, rows: Matrix) -> Matrix:
        """rows @ W, where W @ W.T is the inverse."""
        return self._shrunk(rows / self.own)

    def slopes(self, columns: Matrix) -> Matrix:
        """W @ columns."""
        return (self._shrunk(columns.T) / self.own).T

    @property
    def log_determinant(self) -> float:
        return float(2 * np.log(self.own).sum() + np.log1p(self._axes[1]).sum())
