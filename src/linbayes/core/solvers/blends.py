"""Pooled and shrunk class covariances, and each row's distances under them with itself left out.

With W_k the scatter of class k, n_k its weight, and K classes, pooling by a gives

    B_k = [(1 - a) W_k + (a / K) Σ W_j] / [(1 - a) n_k + (a / K) Σ n_j],

so a small class borrows more than a large one. Shrinking by b then gives (1 - b) B_k + b diag(sd²).
Leaving a row out takes one outer product from each B_k, which Sherman and Morrison's formula
allows for. The diagonal is held.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.linalg.factor import triangularise
from linbayes.core.solvers.covariance import Scatter, pooled
from linbayes.core.summaries.class_rows import ClassRows

_LEAST_SHRINKAGE = 1e-8  # where there is to be none, this much keeps the scores finite


@dataclass(frozen=True)
class Blends:
    """The covariances that some classes' scatters can be blended into."""

    means: Matrix
    scatters: list[Scatter]  # after any shrinkage that the user gave
    kept: Vector  # the share of each scatter that such shrinkage kept
    sd: Vector  # pooled within the classes, and never 0
    ddof: float
    n_columns: int  # of those that vary

    @cached_property
    def weights(self) -> Vector:
        return np.array([scatter.weight for scatter in self.scatters])

    @cached_property
    def _whole(self) -> Scatter:
        return pooled(self.scatters)

    def _shares(self, pooling: float) -> tuple[float, float]:
        return 1 - pooling, pooling / len(self.scatters)

    def _divisors(self, pooling: float) -> Vector:
        own, shared = self._shares(pooling)
        free = np.maximum(self.weights - self.ddof, 1e-9 * self.weights)
        return own * free + shared * free.sum()

    def _pooled(self, pooling: float) -> Iterator[Scatter]:
        """Yield each B_k, or the one that all share, with a root that is not yet triangular."""
        own, shared = self._shares(pooling)
        short = sum(len(scatter.root) for scatter in self.scatters) < len(self.sd)
        for at, divisor in enumerate(self._divisors(pooling)):
            scatter = self.scatters[at]
            pairs = [(scatter, own), (self._whole, shared)]
            if short:  # the classes' own roots then have fewer rows than those two
                pairs = [(each, shared + own * (each is scatter)) for each in self.scatters]
            parts = [part.scaled(math.sqrt(share / divisor)) for part, share in pairs if share]
            diagonal = None
            if scatter.own is not None:
                diagonal = np.linalg.norm(np.array([part.own for part in parts]), axis=0)
            root, offset = np.vstack([part.root for part in parts]), self.means[at]
            yield replace(parts[0], root=root, own=diagonal, offset=offset)
            if not own:
                return

    def covariances(self, pooling: float, shrinkage: float) -> list[Scatter]:
        """Return one for each class, or one for all. A `shrinkage` of NaN adds none."""
        blends = [replace(b, root=triangularise(b.root)) for b in self._pooled(pooling)]
        return blends if math.isnan(shrinkage) else [b.shrunk(shrinkage, self.sd) for b in blends]

    def left_out(self, rows: ClassRows, pooling: float, shrinkages: Vector) -> tuple[Array, Array]:
        """Return each row's squared distances and log determinants, with that row left out.

        Both have shape (shrinkages, classes, rows). The rows must be sorted by class.
        """
        shape = len(shrinkages), len(self.means), len(rows)
        distances, log_determinants = np.empty(shape), np.empty(shape)
        starts = np.searchsorted(rows.y, np.arange(len(self.means) + 1))
        residuals, weights = rows.x - self.means[rows.y], self.weights[rows.y]
        stretch = weights / (weights - rows.count)  # of a residual, once its mean has moved away
        (own, shared), divisors = self._shares(pooling), self._divisors(pooling)
        removed, usual_count = rows.count * stretch * self.kept[rows.y], rows.count.max()
        blends = self._pooled(pooling)
        for at, divisor in enumerate(divisors):
            if own or not at:
                axes = _Axes.of(next(blends), self.sd, shrinkages)
                projected = axes.projected(residuals)
                squared = axes.products(residuals, residuals, projected, projected)
            gaps = self.means - self.means[at]
            moved = projected + axes.projected(gaps)[rows.y]
            mine = slice(starts[at], starts[at + 1])
            # Every row as if it were of another class, and then this class's own rows.
            errors = residuals + gaps[rows.y] if axes.is_short else residuals
            mixed = axes.products(residuals, errors, projected, moved)
            apart = axes.products(errors, errors, moved, moved)
            for span, share in ((slice(None), shared), (mine, shared + own)):
                left = max(divisor - share * usual_count, 1e-9 * divisor)
                precisions, log_determinant = axes.inverse(divisor / left)
                size = axes.keeps[:, None] * (removed[span] * (share / left))
                own_squares = precisions @ squared[span].T
                slack = np.maximum(1 - size * own_squares, 1e-12)
                if span is mine:
                    found = stretch[span] ** 2 * own_squares / slack
                else:
                    found = precisions @ apart.T + size * (precisions @ mixed.T) ** 2 / slack
                distances[:, at, span] = found
                log_determinants[:, at, span] = log_determinant[:, None] + np.log(slack)
        return distances, log_determinants


@dataclass(frozen=True)
class _Axes:
    """The eigenvectors that B shares with all its shrunk forms, keep x B + add x diag(scale²)."""

    scale: Vector
    vectors: Matrix  # in units of the scale; with few rows, only those of eigenvalues above 0
    values: Vector
    keeps: Vector
    adds: Vector

    @staticmethod
    def of(blend: Scatter, sd: Vector, shrinkages: Vector) -> _Axes:
        scale, keeps, adds = sd, 1 - shrinkages, shrinkages
        if np.isnan(shrinkages).all():
            given = 0.0 if blend.own is None else blend.own
            scale = np.hypot(given, math.sqrt(_LEAST_SHRINKAGE) * sd)
            keeps = adds = np.ones(1)
        root = blend.root / scale
        if 3 * len(root) > 2 * len(scale):
            values, vectors = np.linalg.eigh(root.T @ root)
            return _Axes(scale, vectors, np.maximum(values, 0.0), keeps, adds)
        values, left = np.linalg.eigh(root @ root.T)
        live = values > 1e-12 * values.max(initial=0.0)
        vectors = root.T @ (left[:, live] / np.sqrt(values[live]))
        return _Axes(scale, vectors, values[live], keeps, adds)

    @property
    def is_short(self) -> bool:
        return len(self.values) < len(self.scale)

    def projected(self, rows: Matrix) -> Matrix:
        return rows @ (self.vectors / self.scale[:, None])

    def products(self, a: Matrix, b: Matrix, projected_a: Matrix, projected_b: Matrix) -> Matrix:
        """Return the rows' products along each axis, and last along all the other directions."""
        along = projected_a * projected_b
        if not self.is_short:
            return along
        return np.column_stack([along, (a * b) @ self.scale**-2.0 - along.sum(axis=1)])

    def inverse(self, growth: float) -> tuple[Matrix, Vector]:
        """Return each shrinkage's precisions for `products`, and its log determinant.

        B is first multiplied by `growth`.
        """
        values = np.append(self.values, [0.0] if self.is_short else [])
        variances = np.outer(self.keeps, growth * values) + self.adds[:, None]
        repeats = np.ones(len(values))
        repeats[len(self.values) :] = len(self.scale) - len(self.values)
        return 1 / variances, np.log(variances) @ repeats + 2 * np.log(self.scale).sum()
