"""Covariance structures: estimating them, comparing them, and shrinking them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from linbayes.core.fits.densities import Tails
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, column_norms, or_one, row_squares
from linbayes.core.linalg.factor import log_determinant, triangularise
from linbayes.core.linalg.span import find_span, varies
from linbayes.core.summaries.moments import Moments

COMPARED = ("shared", "diagonal", "full")


@dataclass(frozen=True)
class Scatter:
    """A root of a scatter matrix, and the weight and degrees of freedom behind it."""

    root: Matrix
    weight: float
    n_means: int
    offset: Vector  # the size of the means, which sets the rounding in each column

    @cached_property
    def singular_columns(self) -> Mask:
        if not np.triu(self.root, 1).any() and len(self.root) == len(self.offset):
            return ~varies(self.root, self.offset)
        return find_span(self.root, self.offset).dependent

    def log_likelihood(self) -> float:
        """The maximum, for the rows behind it."""
        if self.singular_columns.any():
            return math.nan
        size = len(self.offset)
        volume = log_determinant(self.root) - size * math.log(self.weight)
        return -self.weight / 2 * (volume + size * (1 + math.log(2 * math.pi)))


def scatters(groups: list[Moments], covariance: str) -> list[Scatter]:
    """One for each class, or one for all."""
    own = [
        Scatter(g.triangular().factor, g.weight, 1, g.mean * math.sqrt(g.weight)) for g in groups
    ]
    if covariance == "full":
        return own
    if covariance == "diagonal":
        return [Scatter(np.diag(column_norms(s.root)), s.weight, 1, s.offset) for s in own]
    offset = column_norms(np.stack([scatter.offset for scatter in own]))
    root = triangularise(*(scatter.root for scatter in own))
    if covariance == "spherical":
        norms = column_norms(root) * varies(root, offset)
        root, offset = np.eye(len(offset)) * math.sqrt(np.mean(norms**2)), np.zeros_like(offset)
    return [Scatter(root, sum(scatter.weight for scatter in own), len(own), offset)]


def compare_structures(groups: list[Moments], found: dict[str, list[Scatter]]) -> dict[str, float]:
    """Each structure's log-likelihood and BIC, and Box's M. NaN where a covariance is singular."""
    weights, size = np.array([group.weight for group in groups]), len(groups[0].mean)
    n_classes, total, triangle = len(groups), weights.sum(), size * (size + 1) / 2
    counts = {"full": n_classes * triangle, "shared": triangle, "diagonal": n_classes * size}
    stats = {}
    for name, parts in found.items():
        likelihood = sum(part.log_likelihood() for part in parts) + weights @ np.log(
            weights / total
        )
        n_parameters = counts.get(name, 1) + n_classes * size + n_classes - 1
        stats[f"log_likelihood_{name}"] = float(likelihood)
        stats[f"bic_{name}"] = float(n_parameters * math.log(total) - 2 * likelihood)
    statistic = p_value = math.nan
    dof = weights - 1
    if n_classes > 1 and dof.min() > 0 and not math.isnan(stats["bic_full"]):
        own = np.array([log_determinant(part.root) for part in found["full"]]) - size * np.log(dof)
        pooled = log_determinant(found["shared"][0].root) - size * math.log(dof.sum())
        statistic = max(float(dof @ (pooled - own)), 0.0)
        bias = (2 * size**2 + 3 * size - 1) / (6 * (size + 1) * (n_classes - 1))
        bias *= np.sum(1 / dof) - 1 / dof.sum()
        p_value = float(chdtrc(triangle * (n_classes - 1), statistic * (1 - bias)))
    return stats | {"box_m": statistic, "box_m_p_value": p_value}


def shrink(root: Matrix, amount: float, target_sd: Vector) -> Matrix:
    """The factor of (1 - amount) root.T @ root + amount diag(target_sd²)."""
    return triangularise(math.sqrt(1 - amount) * root, np.diag(math.sqrt(amount) * target_sd))


def ledoit_wolf(group: Moments, tails: Tails) -> float:
    """The amount by which to shrink a class's correlations, as scikit-learn estimates it."""
    sd, size, weight = group.sd, len(group.mean), group.weight
    standardised = group.factor / or_one(sd) / math.sqrt(weight)
    correlation_squares = float(row_squares(standardised @ standardised.T).sum())
    live = np.count_nonzero(sd)
    # A row's squared length, Σ ((d - mean) / sd)², is linear in [d, d²].
    scale = (sd > 0) / or_one(sd) ** 2
    form = np.append(-2 * tails.moments.mean[:size] * scale, scale)
    fourth = float(np.sum((tails.moments.factor @ form) ** 2)) / weight + live**2
    distance = correlation_squares - live**2 / size
    if distance <= 1e-14 * size:
        return 0.0
    return float(np.clip((fourth - correlation_squares) / weight / distance, 0.0, 1.0))
