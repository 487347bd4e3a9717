"""Pooled and shrunk class covariances, and each row's distances under them with itself left out.

This is Friedman's regularised discriminant analysis, with slightly different formulas. With W_k the
scatter of class k, n_k its weight less `ddof`, and K classes, pooling by a gives

    B_k = [(1 - a) W_k + (a / K) Σ W_j] / [(1 - a) n_k + (a / K) Σ n_j],

so a small class borrows more than a large one. Shrinking by b then gives (1 - b) B_k + b diag(sd²).

Leaving out a row with residual r takes a multiple s of r rᵀ from such a covariance A, whose
diagonal target is held fixed. With q = rᵀA⁻¹r, the formula of Sherman and Morrison gives

    eᵀ(A - s r rᵀ)⁻¹e = eᵀA⁻¹e + s (rᵀA⁻¹e)² / (1 - s q),
    log det(A - s r rᵀ) = log det A + log(1 - s q).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector
from linbayes.core.linalg.factor import triangularise
from linbayes.core.solvers.covariance import Scatter, pooled
from linbayes.core.summaries.class_rows import ClassRows

_LEAST_SHRINKAGE = 1e-8  # where there is to be none, this much keeps the scores finite


@dataclass(frozen=True)
class Blends:
    """The classes' means and scatters, from which any pooling and shrinkage can be made."""

    means: Matrix  # (classes, columns)
    scatters: list[Scatter]  # after any shrinkage that the user gave
    kept: Vector  # the share of each class's scatter that the user's shrinkage left
    sd: Vector  # pooled within the classes, and never 0
    ddof: float
    n_columns: int  # of those that vary

    @cached_property
    def weights(self) -> Vector:
        """Return each class's total weight."""
        return np.array([scatter.weight for scatter in self.scatters])

    @cached_property
    def _total_scatter(self) -> Scatter:
        return pooled(self.scatters)

    def _shares(self, pooling: float) -> tuple[float, float]:
        """Return 1 - a and a / K, which multiply a class's scatter and the total scatter."""
        return 1 - pooling, pooling / len(self.scatters)

    def _divisors(self, pooling: float) -> Vector:
        """Return the denominator of each B_k."""
        class_share, total_share = self._shares(pooling)
        dof = np.maximum(self.weights - self.ddof, 1e-9 * self.weights)
        return class_share * dof + total_share * dof.sum()

    def _pooled(self, pooling: float) -> Iterator[Scatter]:
        """Yield each B_k, or the one that all share, with a root that is not yet triangular."""
        class_share, total_share = self._shares(pooling)
        has_few_rows = sum(len(scatter.root) for scatter in self.scatters) < len(self.sd)
        for k, divisor in enumerate(self._divisors(pooling)):
            scatter = self.scatters[k]
            terms = [(scatter, class_share), (self._total_scatter, total_share)]
            if has_few_rows:  # the classes' roots together then have fewer rows than those two
                terms = [
                    (other, total_share + class_share if other is scatter else total_share)
                    for other in self.scatters
                ]
            scaled = [term.scaled(math.sqrt(share / divisor)) for term, share in terms if share]
            diagonal = None
            if scatter.independent_sds is not None:
                diagonal = np.linalg.norm(
                    np.array([term.independent_sds for term in scaled]), axis=0
                )
            root = np.vstack([term.root for term in scaled])
            yield replace(scaled[0], root=root, independent_sds=diagonal, offset=self.means[k])
            if class_share == 0:
                return

    def covariances(self, pooling: float, shrinkage: float) -> list[Scatter]:
        """Return a covariance for each class, or one for all. A `shrinkage` of NaN adds none."""
        blends = [replace(b, root=triangularise(b.root)) for b in self._pooled(pooling)]
        return blends if math.isnan(shrinkage) else [b.shrunk(shrinkage, self.sd) for b in blends]

    def left_out(self, rows: ClassRows, pooling: float, shrinkages: Vector) -> tuple[Array, Array]:
        """Return the squared Mahalanobis distances and log determinants, with each row left out.

        Both have shape (shrinkages, classes, rows). The rows must be sorted by class.
        """
        shape = len(shrinkages), len(self.means), len(rows)
        distances, log_determinants = np.empty(shape), np.empty(shape)
        starts = np.searchsorted(rows.y, np.arange(len(self.means) + 1))
        residuals = rows.x - self.means[rows.y]
        class_weights = self.weights[rows.y]
        # Without a row, its class's mean moves away from it, which stretches its residual.
        stretch = class_weights / (class_weights - rows.count)
        removed = rows.count * stretch * self.kept[rows.y]  # times r rᵀ, from its class's scatter
        usual_count = rows.count.max()
        class_share, total_share = self._shares(pooling)
        blends = self._pooled(pooling)
        for k, divisor in enumerate(self._divisors(pooling)):
            if k == 0 or class_share != 0:  # otherwise every class has the first one's covariance
                axes = _Axes.of(next(blends), self.sd, shrinkages)
                r_along = axes.projected(residuals)
                r_by_r = axes.products(residuals, residuals, r_along, r_along)
            # e is a row less the mean of class k. Unless the axes are short, e_along is enough.
            mean_gaps = self.means - self.means[k]
            e_along = r_along + axes.projected(mean_gaps)[rows.y]
            e = residuals + mean_gaps[rows.y] if axes.is_short else residuals
            r_by_e = axes.products(residuals, e, r_along, e_along)
            e_by_e = axes.products(e, e, e_along, e_along)
            # Every row is first scored as if it were of another class, and then class k's again.
            members = slice(starts[k], starts[k + 1])
            for span, share in ((slice(None), total_share), (members, total_share + class_share)):
                new_divisor = max(divisor - share * usual_count, 1e-9 * divisor)
                precisions, log_determinant = axes.inverse(divisor / new_divisor)
                s = axes.blend_shares[:, None] * (removed[span] * (share / new_divisor))
                q = precisions @ r_by_r[span].T
                ratio = np.maximum(1 - s * q, 1e-12)  # of the determinants, after and before
                if span is members:  # for these, e is the stretched r
                    squares = stretch[span] ** 2 * q / ratio
                else:
                    squares = precisions @ e_by_e.T + s * (precisions @ r_by_e.T) ** 2 / ratio
                distances[:, k, span] = squares
                log_determinants[:, k, span] = log_determinant[:, None] + np.log(ratio)
        return distances, log_determinants


@dataclass(frozen=True)
class _Axes:
    """The eigenvectors that a covariance B shares with all its shrunk forms.

    Those are blend_share × B + target_share × diag(scale²), with a pair of shares for each
    shrinkage. Once the columns are divided by `scale`, shrinking changes only the eigenvalues.
    """

    scale: Vector
    vectors: Matrix  # (columns, axes); with few rows, only those of eigenvalues above 0
    values: Vector
    blend_shares: Vector
    target_shares: Vector

    @staticmethod
    def of(blend: Scatter, sd: Vector, shrinkages: Vector) -> _Axes:
        """Decompose B. With a shrinkage of NaN, the target is the diagonal that it already has."""
        if np.isnan(shrinkages).all():
            diagonal = 0.0 if blend.independent_sds is None else blend.independent_sds
            scale = np.hypot(diagonal, math.sqrt(_LEAST_SHRINKAGE) * sd)
            blend_shares = target_shares = np.ones(1)
        else:
            scale = sd
            blend_shares, target_shares = 1 - shrinkages, shrinkages
        root = blend.root / scale
        if 3 * len(root) > 2 * len(scale):
            values, vectors = np.linalg.eigh(root.T @ root)
            return _Axes(scale, vectors, np.maximum(values, 0.0), blend_shares, target_shares)
        # With few rows, the smaller matrix root @ root.T has the same positive eigenvalues.
        values, left = np.linalg.eigh(root @ root.T)
        is_positive = values > 1e-12 * values.max(initial=0.0)
        vectors = root.T @ (left[:, is_positive] / np.sqrt(values[is_positive]))
        return _Axes(scale, vectors, values[is_positive], blend_shares, target_shares)

    @property
    def is_short(self) -> bool:
        """Say whether there are fewer axes than columns. B is 0 in the other directions."""
        return len(self.values) < len(self.scale)

    def projected(self, rows: Matrix) -> Matrix:
        """Return the rows' coordinates along the axes, with shape (rows, axes)."""
        return rows @ (self.vectors / self.scale[:, None])

    def products(self, a: Matrix, b: Matrix, projected_a: Matrix, projected_b: Matrix) -> Matrix:
        """Split the inner product of each row of `a` with that of `b` into a term for each axis.

        If the axes are short, a last term holds all the other directions together.
        """
        along = projected_a * projected_b
        if not self.is_short:
            return along
        return np.column_stack([along, (a * b) @ self.scale**-2.0 - along.sum(axis=1)])

    def inverse(self, growth: float) -> tuple[Matrix, Vector]:
        """Return the precisions and the log determinant of each shrunk form A of growth × B.

        The precisions have shape (shrinkages, terms), so precisions @ products(a, b).T is aᵀA⁻¹b.
        """
        values = np.append(self.values, [0.0] if self.is_short else [])
        variances = np.outer(self.blend_shares, growth * values) + self.target_shares[:, None]
        multiplicities = np.ones(len(values))
        multiplicities[len(self.values) :] = len(self.scale) - len(self.values)
        return 1 / variances, np.log(variances) @ multiplicities + 2 * np.log(self.scale).sum()
