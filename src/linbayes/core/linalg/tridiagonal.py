"""Positive definite tridiagonal matrices, such as the precision of an autoregression."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dpttrf, dpttrs

from linbayes.common.arrays import Array, Mask, Vector


@dataclass(frozen=True)
class Tridiagonal:
    """A symmetric matrix. `links[i]` is the entry at (i, i - 1), so the first is 0."""

    diagonal: Vector
    links: Vector

    @cached_property
    def _is_diagonal(self) -> bool:
        return not self.links.any()

    @cached_property
    def _factors(self) -> tuple[Vector, Vector]:
        """The diagonal of D and the subdiagonal of the unit triangular L, in L D Lᵀ."""
        if self._is_diagonal:
            return self.diagonal, self.links[1:]
        pivots, multipliers, _ = dpttrf(self.diagonal, self.links[1:])
        return pivots, multipliers

    @property
    def log_pivots(self) -> Vector:
        """The terms whose sum is the log determinant."""
        return np.log(self._factors[0])

    def times(self, values: Array) -> Array:
        """Multiply a vector, or the columns of a matrix."""
        product = self.diagonal * values.T
        if not self._is_diagonal:
            product[..., 1:] += self.links[1:] * values.T[..., :-1]
            product[..., :-1] += self.links[1:] * values.T[..., 1:]
        return product.T

    def solve(self, values: Array) -> Array:
        """Multiply a vector, or the columns of a matrix, by the inverse."""
        if self._is_diagonal:
            return (values.T / self.diagonal).T
        return dpttrs(*self._factors, values)[0]

    def noise(self, rng: np.random.Generator) -> Vector:
        """Draw from the Gaussian of mean 0 that has this precision A, as A⁻¹ L √D z."""
        pivots, multipliers = self._factors
        scaled = np.sqrt(pivots) * rng.standard_normal(len(pivots))
        scaled[1:] += multipliers * scaled[:-1]
        return self.solve(scaled)

    def among(self, chosen: Mask) -> Tridiagonal:
        """Keep the chosen rows and columns, and put the identity in place of the others."""
        linked = chosen & np.roll(chosen, 1)
        return Tridiagonal(np.where(chosen, self.diagonal, 1.0), self.links * linked)
