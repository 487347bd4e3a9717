"""A Gaussian prior and a likelihood, made diagonal together so that a variance costs O(p)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.core.linalg.arrays import EPS, Array, Matrix, Vector, column_norms, or_one
from linbayes.core.linalg.factor import singular_decomposition
from linbayes.core.posterior.shared_basis import NullSpace


@dataclass(frozen=True)
class Spectrum:
    """Coefficients = basis @ z with z ~ N(0, v I), and projections ~ N(values * z, σ² I)."""

    basis: Matrix
    values: Vector
    projections: Matrix  # one column for each response
    rss: Vector  # what no z can explain
    scale: Vector | None  # a diagonal prior root, where the basis leaves directions out
    axes: Matrix  # the prior's own coordinates are axes @ z

    def shrink(self, response: int, ratios: Vector) -> tuple[Matrix, Matrix, Vector, Vector]:
        """For each ratio v / σ²: the mean of z, its variance over σ², the misfit beyond `rss`, and
        log |I + signal|.
        """
        signal = ratios[:, None] * self.values**2
        kept = 1 / (1 + signal)
        projection = self.projections[:, response]
        variances = ratios[:, None] * kept
        misfit = kept @ projection**2
        return variances * (self.values * projection), variances, misfit, np.log1p(signal).sum(1)

    def null_space(self, variances: Vector) -> NullSpace | None:
        if self.scale is None:
            return None
        return NullSpace(self.scale, self.basis / or_one(self.scale)[:, None], variances)


def diagonalise(root: Matrix, targets: Matrix, prior_root: Array) -> Spectrum:
    """`prior_root` is a matrix, or a vector for a diagonal one. Wide data stays in dual form."""
    diagonal = prior_root.ndim == 1
    design = root * prior_root if diagonal else root @ prior_root
    n_rows, n_columns = design.shape
    dual = diagonal and n_rows < n_columns
    if n_rows < n_columns and not dual:
        design = np.vstack([design, np.zeros((n_columns - n_rows, n_columns))])
        targets = np.vstack([targets, np.zeros((n_columns - n_rows, targets.shape[1]))])
    left, values, right = singular_decomposition(design)
    rounding = 100 * EPS * column_norms(right * column_norms(design)[:, None])
    seen = values > rounding
    projections = (left * seen).T @ targets
    residual = targets - left @ projections
    rss = (residual**2).sum(axis=0) * (seen.sum() < n_rows)
    basis = right * prior_root[:, None] if diagonal else prior_root @ right
    return Spectrum(basis, values * seen, projections, rss, prior_root if dual else None, right)
