"""Covariance structures: estimating them, comparing them, and shrinking them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import chdtrc

from linbayes.core.fits.densities import FourthMoments
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, column_norms, or_one, row_squares
from linbayes.core.linalg.factor import log_determinant, triangularise
from linbayes.core.linalg.span import find_span, varies
from linbayes.core.linalg.thin import Thin
from linbayes.core.summaries.moments import Moments, is_wide

COMPARED = ("shared", "diagonal", "full")


@dataclass(frozen=True)
class Scatter:
    """A root of a scatter matrix, and the weight and degrees of freedom behind it."""

    root: Matrix
    weight: float
    n_means: int
    offset: Vector  # the size of the means, which sets the rounding in each column
    own: Vector | None = None  # a diagonal that stands for further rows of the root

    @property
    def norms(self) -> Vector:
        return np.hypot(column_norms(self.root), 0.0 if self.own is None else self.own)

    def factor(self) -> Matrix:
        return self.root if self.own is None else triangularise(self.root, np.diag(self.own))

    @property
    def thin(self) -> Thin | None:
        """The same with no square matrix, where that saves much."""
        if self.own is None or not self.own.all() or not is_wide(*self.root.shape):
            return None
        return Thin(self.own, self.root)

    def shrunk(self, amount: float, target: Vector) -> Scatter:
        """(1 - amount) times this, plus amount diag(target²)."""
        kept = math.sqrt(1 - amount)
        own = np.hypot(0.0 if self.own is None else kept * self.own, math.sqrt(amount) * target)
        return replace(self, root=kept * self.root, own=own)

    def scaled(self, factors: Vector | float) -> Scatter:
        own = None if self.own is None else self.own * factors
        return replace(self, root=self.root * factors, own=own)

    @cached_property
    def singular_columns(self) -> Mask:
        if self.own is None:
            return find_span(self.root, self.offset).dependent
        loose = ~varies(self.own[None], self.offset)
        if len(self.root) and loose.any():
            loose[loose] = find_span(self.root[:, loose], self.offset[loose]).dependent
        return loose

    def log_likelihood(self) -> float:
        """The maximum, for the rows behind it."""
        if self.singular_columns.any():
            return math.nan
        size = len(self.offset)
        volume = self.thin.log_determinant if self.thin else log_determinant(self.factor())
        volume -= size * math.log(self.weight)
        return -self.weight / 2 * (volume + size * (1 + math.log(2 * math.pi)))


def pooled(parts: list[Scatter]) -> Scatter:
    owns = [part.own for part in parts if part.own is not None]
    return Scatter(
        triangularise(*(part.root for part in parts)),
        sum(part.weight for part in parts),
        len(parts),
        column_norms(np.stack([part.offset for part in parts])),
        column_norms(np.stack(owns)) if owns else None,
    )


def scatters(groups: list[Moments], covariance: str) -> list[Scatter]:
    """One for each class, or one for all."""
    parts = [
        Scatter(g.triangular().factor, g.weight, 1, g.mean * math.sqrt(g.weight)) for g in groups
    ]
    if covariance == "full":
        return parts
    if covariance == "diagonal":
        return [replace(part, root=part.root[:0], own=part.norms) for part in parts]
    whole = pooled(parts)
    if covariance == "shared":
        return [whole]
    norms = whole.norms * varies(whole.root, whole.offset)
    own = np.full(len(norms), math.sqrt(np.mean(norms**2)))
    return [replace(whole, root=whole.root[:0], offset=0 * norms, own=own)]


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
        shared = log_determinant(found["shared"][0].root) - size * math.log(dof.sum())
        statistic = max(float(dof @ (shared - own)), 0.0)
        bias = (2 * size**2 + 3 * size - 1) / (6 * (size + 1) * (n_classes - 1))
        bias *= np.sum(1 / dof) - 1 / dof.sum()
        p_value = float(chdtrc(triangle * (n_classes - 1), statistic * (1 - bias)))
    return stats | {"box_m": statistic, "box_m_p_value": p_value}


def ledoit_wolf(group: Moments, tails: FourthMoments) -> float:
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
