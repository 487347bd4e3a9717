"""A covariance that is diagonal plus low rank, as a shrunk estimate from few rows is."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.linalg.factor import singular_decomposition


@dataclass(frozen=True)
class LowRankCovariance:
    """The covariance Σ = D² + rootᵀ root, with `independent_sds` on the diagonal of D.

    With the singular value decomposition root D⁻¹ = U S Vᵀ, it is Σ = D (I + V S² Vᵀ) D. So
    W = D⁻¹ (I + V S² Vᵀ)^(-1/2) is a whitening matrix: W Wᵀ = Σ⁻¹.
    """

    independent_sds: Vector  # the sd of each column's independent part, which must be positive
    root: Matrix  # (rank, columns)

    @cached_property
    def _axes(self) -> tuple[Matrix, Vector]:
        """Return V, and the diagonal of S²."""
        _, values, right = singular_decomposition(self.root / self.independent_sds)
        return right, values**2

    def _decorrelated(self, rows: Matrix) -> Matrix:
        """Return rows @ (I + V S² Vᵀ)^(-1/2), which changes the rows only along V."""
        axes, added_variances = self._axes
        return rows + (rows @ axes * np.expm1(-np.log1p(added_variances) / 2)) @ axes.T

    def whitened(self, rows: Matrix) -> Matrix:
        """Return rows @ W, whose squared lengths are the rows' squared Mahalanobis distances."""
        return self._decorrelated(rows / self.independent_sds)

    def slopes(self, columns: Matrix) -> Matrix:
        """Return W @ columns, which turns slopes on whitened rows into slopes on the raw ones."""
        return (self._decorrelated(columns.T) / self.independent_sds).T

    @property
    def log_determinant(self) -> float:
        """Return log det Σ."""
        _, added_variances = self._axes
        return float(2 * np.log(self.independent_sds).sum() + np.log1p(added_variances).sum())
