"""Estimating, comparing and shrinking the covariances of Gaussian classes.

There are four kinds. "full" gives each class its own matrix, "diagonal" gives each its own
variances, "shared" gives all one matrix, and "spherical" gives all classes and columns one
variance.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from linbayes.common.arrays import Mask, Matrix, Vector, column_norms, or_one, row_squares
from linbayes.core.fits.densities import FourthMoments
from linbayes.core.linalg.factor import log_determinant, triangularise
from linbayes.core.linalg.low_rank import LowRankCovariance
from linbayes.core.linalg.span import find_span, varies
from linbayes.core.summaries.moments import Moments, is_wide

COMPARED = ("shared", "diagonal", "full")
"""The kinds whose BICs every fit reports."""


@dataclass(frozen=True)
class Scatter:
    """The scatter matrix W = Σ w (x - mean)(x - mean)ᵀ, held as rootᵀ root + diag(sds²).

    Once `scaled` has divided it by its degrees of freedom, it holds a covariance instead.
    """

    root: Matrix  # (any number of rows, columns)
    weight: float  # of the rows behind it
    n_means: int  # that were estimated, each of which costs a degree of freedom
    offset: Vector  # the size of the means, which sets the rounding in each column
    independent_sds: Vector | None = None  # the square root of the diagonal part, if there is one

    @property
    def norms(self) -> Vector:
        """Return the square root of W's diagonal."""
        return np.hypot(
            column_norms(self.root), 0.0 if self.independent_sds is None else self.independent_sds
        )

    def factor(self) -> Matrix:
        """Return one matrix R with RᵀR = W, which takes in any diagonal part."""
        return (
            self.root
            if self.independent_sds is None
            else triangularise(self.root, np.diag(self.independent_sds))
        )

    @property
    def low_rank(self) -> LowRankCovariance | None:
        """Return W as diagonal plus low rank, or None where that would not save much."""
        if (
            self.independent_sds is None
            or not self.independent_sds.all()
            or not is_wide(*self.root.shape)
        ):
            return None
        return LowRankCovariance(self.independent_sds, self.root)

    def shrunk(self, amount: float, target: Vector) -> Scatter:
        """Return (1 - amount) W + amount diag(target²)."""
        factor = math.sqrt(1 - amount)
        earlier_diagonal = 0.0 if self.independent_sds is None else factor * self.independent_sds
        diagonal = np.hypot(earlier_diagonal, math.sqrt(amount) * target)
        return replace(self, root=factor * self.root, independent_sds=diagonal)

    def scaled(self, factors: Vector | float) -> Scatter:
        """Return the scatter of columns that have been multiplied by these factors."""
        diagonal = None if self.independent_sds is None else self.independent_sds * factors
        return replace(self, root=self.root * factors, independent_sds=diagonal)

    @cached_property
    def singular_columns(self) -> Mask:
        """Mark the columns that make W singular, by being constant or linearly dependent."""
        if self.independent_sds is None:
            return find_span(self.root, self.offset).dependent
        # A positive diagonal rules a column out.
        singular = ~varies(self.independent_sds[None], self.offset)
        if len(self.root) and singular.any():
            singular[singular] = find_span(self.root[:, singular], self.offset[singular]).dependent
        return singular

    def log_likelihood(self) -> float:
        """Return the rows' greatest Gaussian log likelihood, or NaN if W is singular.

        For a weight of n and p columns it is -n (log det(W / n) + p (1 + log 2π)) / 2.
        """
        if self.singular_columns.any():
            return math.nan
        n_columns = len(self.offset)
        log_det = self.low_rank.log_determinant if self.low_rank else log_determinant(self.factor())
        log_det -= n_columns * math.log(self.weight)
        return -self.weight / 2 * (log_det + n_columns * (1 + math.log(2 * math.pi)))


def pooled(classes: list[Scatter]) -> Scatter:
    """Add up the scatters of several classes, each of which is about its own mean."""
    diagonals = [
        scatter.independent_sds for scatter in classes if scatter.independent_sds is not None
    ]
    return Scatter(
        root=triangularise(*(scatter.root for scatter in classes)),
        weight=sum(scatter.weight for scatter in classes),
        n_means=len(classes),
        offset=column_norms(np.stack([scatter.offset for scatter in classes])),
        independent_sds=column_norms(np.stack(diagonals)) if diagonals else None,
    )


def scatters(groups: list[Moments], covariance: str) -> list[Scatter]:
    """Return the scatters under one kind of covariance: one for each class, or one for all."""
    classes = [
        Scatter(g.triangular().factor, g.weight, 1, g.mean * math.sqrt(g.weight)) for g in groups
    ]
    if covariance == "full":
        return classes
    if covariance == "diagonal":
        return [
            replace(scatter, root=scatter.root[:0], independent_sds=scatter.norms)
            for scatter in classes
        ]
    shared = pooled(classes)
    if covariance == "shared":
        return [shared]
    norms = np.where(varies(shared.root, shared.offset), shared.norms, 0.0)
    spherical = np.full(len(norms), math.sqrt(np.mean(norms**2)))
    return [
        replace(
            shared, root=shared.root[:0], offset=np.zeros(len(norms)), independent_sds=spherical
        )
    ]


def compare_structures(groups: list[Moments], kinds: dict[str, list[Scatter]]) -> dict[str, float]:
    """Return each kind's log likelihood and BIC, and Box's M test. A singular kind gets NaN.

    The likelihood is that of the columns and the classes together, so its parameters include the
    classes' means and frequencies. `kinds` must have "full" and "shared".
    """
    weights = np.array([group.weight for group in groups])
    total = weights.sum()
    n_classes, n_columns = len(groups), len(groups[0].mean)
    triangle = n_columns * (n_columns + 1) / 2
    n_in_covariances = {
        "full": n_classes * triangle,
        "shared": triangle,
        "diagonal": n_classes * n_columns,
        "spherical": 1,
    }
    of_frequencies = weights @ np.log(weights / total)
    stats = {}
    for kind, of_kind in kinds.items():
        log_likelihood = sum(scatter.log_likelihood() for scatter in of_kind) + of_frequencies
        n_parameters = n_in_covariances[kind] + n_classes * n_columns + n_classes - 1
        stats[f"log_likelihood_{kind}"] = float(log_likelihood)
        stats[f"bic_{kind}"] = float(n_parameters * math.log(total) - 2 * log_likelihood)
    statistic = p_value = math.nan
    if n_classes > 1 and weights.min() > 1 and not math.isnan(stats["bic_full"]):
        statistic, p_value = _box_m(kinds["full"], kinds["shared"][0], weights - 1)
    return stats | {"box_m": statistic, "box_m_p_value": p_value}


def _box_m(classes: list[Scatter], shared: Scatter, dof: Vector) -> tuple[float, float]:
    """Return Box's M statistic for equal covariances, and its p-value.

    M = Σ dofₖ (log det S - log det Sₖ), for the unbiased pooled and class covariances S and Sₖ.
    With Box's correction it is about chi-square, on (K - 1) p (p + 1) / 2 degrees of freedom.
    """
    n_classes, p = len(classes), len(shared.offset)
    class_log_dets = np.array([log_determinant(c.root) for c in classes]) - p * np.log(dof)
    shared_log_det = log_determinant(shared.root) - p * math.log(dof.sum())
    statistic = max(float(dof @ (shared_log_det - class_log_dets)), 0.0)
    correction = (2 * p**2 + 3 * p - 1) / (6 * (p + 1) * (n_classes - 1))
    correction *= np.sum(1 / dof) - 1 / dof.sum()
    test_dof = p * (p + 1) / 2 * (n_classes - 1)
    return statistic, float(chdtrc(test_dof, statistic * (1 - correction)))


def ledoit_wolf(group: Moments, tails: FourthMoments) -> float:
    """Return Ledoit and Wolf's shrinkage for a class's correlations, as scikit-learn estimates it.

    For standardised rows z of total weight n, with correlation matrix C, it is
    (mean |z|⁴ - |C|²) / (n |C - μI|²), clipped to lie from 0 to 1. The norm of a matrix is
    Frobenius's, and μ is the mean of C's diagonal.
    """
    sd = group.sd
    n_columns, n_varying = len(sd), np.count_nonzero(sd)
    standardised = group.factor / or_one(sd) / math.sqrt(group.weight)
    correlation_squares = float(row_squares(standardised @ standardised.T).sum())
    # `tails` has the moments of [d, d²], where d is x less a fixed origin. |z|² is linear in those,
    # which gives its variance, and its mean is the number of columns that vary.
    precisions = np.where(sd > 0, 1 / or_one(sd) ** 2, 0.0)
    linear_form = np.append(-2 * tails.moments.mean[:n_columns] * precisions, precisions)
    variance = float(np.sum((tails.moments.factor @ linear_form) ** 2)) / group.weight
    fourth_moment = variance + n_varying**2
    distance = correlation_squares - n_varying**2 / n_columns
    if distance <= 1e-14 * n_columns:
        return 0.0
    return float(np.clip((fourth_moment - correlation_squares) / group.weight / distance, 0.0, 1.0))
