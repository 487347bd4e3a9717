"""A Gaussian prior and a regression's likelihood, made diagonal together by one SVD.

Let the coefficients be L u, with u ~ N(0, v I), and let X L = U diag(d) Vᵀ. Then z = Vᵀu has
independent coordinates, in the prior and in the likelihood. So after that one decomposition, the
posterior and the evidence cost O(p) for each value of the prior variance v.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from linbayes.common.arrays import EPS, Array, Matrix, Vector, column_norms, or_one
from linbayes.core.linalg.factor import singular_decomposition
from linbayes.core.posterior.shared_basis import NullSpace


@dataclass(frozen=True)
class Spectrum:
    """The diagonal model: z ~ N(0, v I), and projections ~ N(values × z, σ² I)."""

    basis: Matrix  # L V, so that the coefficients are basis @ z
    values: Vector  # d, with 0 in place of any that may be rounding
    projections: Matrix  # Uᵀy, with one column for each response
    rss: Vector  # each response's sum of squares that no z can explain
    scale: Vector | None  # the diagonal of L, where the basis leaves directions out
    axes: Matrix  # V, so that u = axes @ z

    def shrink(self, response: int, ratios: Vector) -> tuple[Matrix, Matrix, Vector, Vector]:
        """Return the posterior of z, and the two terms of the evidence, at each ratio r = v / σ².

        For the projections t, and with k = 1 / (1 + r d²), the four results are:

        - the mean of z, r k d t, with shape (ratios, coordinates);
        - its variance over σ², r k, with the same shape;
        - the penalised sum of squares less `rss`, Σ k t²;
        - the log determinant, Σ log(1 + r d²).
        """
        signal_to_noise = ratios[:, None] * self.values**2
        noise_shares = 1 / (1 + signal_to_noise)
        projection = self.projections[:, response]
        variances = ratios[:, None] * noise_shares
        means = variances * (self.values * projection)
        misfit = noise_shares @ projection**2
        return means, variances, misfit, np.log1p(signal_to_noise).sum(1)

    def null_space(self, variances: Vector) -> NullSpace | None:
        """Describe any directions that the basis leaves out, which keep these prior variances."""
        if self.scale is None:
            return None
        return NullSpace(self.scale, self.basis / or_one(self.scale)[:, None], variances)


def diagonalise(root: Matrix, targets: Matrix, prior_root: Array) -> Spectrum:
    """Decompose the regression of each column of `targets` on X = `root`.

    `prior_root` is L, or a vector for a diagonal L. With a diagonal L and fewer rows than columns,
    the basis has only one direction for each row, so no square matrix is made.
    """
    is_diagonal = prior_root.ndim == 1
    design = root * prior_root if is_diagonal else root @ prior_root
    n_rows, n_columns = design.shape
    is_dual = is_diagonal and n_rows < n_columns
    if n_rows < n_columns and not is_dual:  # rows of zeros make the SVD give every direction
        design = np.vstack([design, np.zeros((n_columns - n_rows, n_columns))])
        targets = np.vstack([targets, np.zeros((n_columns - n_rows, targets.shape[1]))])
    left, values, right = singular_decomposition(design)
    rounding = 100 * EPS * column_norms(right * column_norms(design)[:, None])
    is_spanned = values > rounding
    projections = (left * is_spanned).T @ targets
    if is_spanned.sum() < n_rows:
        rss = ((targets - left @ projections) ** 2).sum(axis=0)
    else:  # the design can fit every row, so any residual is rounding
        rss = np.zeros(targets.shape[1])
    return Spectrum(
        basis=right * prior_root[:, None] if is_diagonal else prior_root @ right,
        values=np.where(is_spanned, values, 0.0),
        projections=projections,
        rss=rss,
        scale=prior_root if is_dual else None,
        axes=right,
    )
