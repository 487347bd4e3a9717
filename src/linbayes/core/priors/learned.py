"""Gaussian priors with scales to learn: those of bases, smooths and groups.

Each term's prior owns some coordinates of θ, and gives their density and its block of the root.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.linalg import block_diag

from linbayes.core.linalg.arrays import (
    Indices,
    Mask,
    Matrix,
    Vector,
)
from linbayes.core.priors.default import (
    SLOPE_SD,
    as_matrix,
    owned_root,
    require_digits,
    with_stated,
)
from linbayes.core.priors.groups import GroupPrior, PathPrior
from linbayes.core.priors.roots import ColumnRoot, Roots
from linbayes.core.priors.scale import ScalePrior, log_half_t
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.layout import Layout, SmoothColumns, labelled
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.moments import Moments

SHARED_SCALE = "slopes"


class Blend(NamedTuple):
    """Of a coordinate whose precision is the sum of share / scale², over these scales."""

    names: tuple[str, ...]
    shares: tuple[float, ...]


Owner: TypeAlias = str | Blend | None


def relabelled(label: str, owner: Owner) -> Owner:
    if isinstance(owner, Blend):
        return Blend(tuple(labelled(label, name) for name in owner.names), owner.shares)
    return owner and labelled(label, owner)


@dataclass(frozen=True)
class DensePrior:
    """[value at a shift, slopes] = mean + (basis x each column's scale) @ u."""

    mean: Vector
    basis: Matrix
    precision: Vector
    owners: tuple[Owner, ...]  # of each column's scale, where it is learned
    n_informative: float = 0.0  # the rows that tell of a weak prior's slopes, where that is known

    @cached_property
    def scale_names(self) -> list[str]:
        each = (own.names if isinstance(own, Blend) else [own] for own in self.owners if own)
        return list(dict.fromkeys(name for names in each for name in names))

    @property
    def is_sd(self) -> Mask:
        return np.ones(len(self.scale_names), dtype=bool)

    @cached_property
    def _scale_of(self) -> Indices:
        places = [
            self.scale_names.index(own) if own in self.scale_names else -1 for own in self.owners
        ]
        return np.array(places, np.intp)

    @cached_property
    def _blends(self) -> tuple[list[int], Matrix]:
        """The coordinates that have one, and their shares by scale."""
        blends = {at: own for at, own in enumerate(self.owners) if isinstance(own, Blend)}
        shares = np.zeros((len(self.scale_names), len(blends)))
        for at, blend in enumerate(blends.values()):
            shares[list(map(self.scale_names.index, blend.names)), at] = blend.shares
        return list(blends), shares

    def log_density(self, theta: Matrix) -> Vector:
        return log_half_t(theta).sum(axis=1)

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> ColumnRoot:
        return self._with(unit * np.exp(theta), fixed)

    def resolution(self, weight: float) -> float:
        return 0.5 / math.sqrt(weight)

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> ColumnRoot:
        return self._with(resolution * np.sinh(theta), fixed)

    def _with(self, scales: Matrix, fixed: Vector) -> ColumnRoot:
        values = np.column_stack([scales, fixed]).take(self._scale_of, axis=1)
        places, shares = self._blends
        if places:
            values[:, places] = (np.maximum(scales**2, 1e-150) ** -1 @ shares) ** -0.5
        return ColumnRoot(values, self.precision, self.basis)

    def after(self, basis: Matrix, precision: float, owner: str | None = None) -> DensePrior:
        """With these further coordinates before its own."""
        size = basis.shape[1]
        precisions = np.append(np.full(size, precision), self.precision)
        whole, owners = np.hstack([basis, self.basis]), (owner,) * size + self.owners
        return replace(self, basis=whole, precision=precisions, owners=owners)

    def without_level(self) -> DensePrior:
        """Without its first coordinate, the intercept, where another parameter has that role."""
        return replace(
            self, basis=self.basis[:, 1:], precision=self.precision[1:], owners=self.owners[1:]
        )

    def completed(self, layout: Layout, gap: Vector) -> DensePrior:
        """From the plain terms about their centre to all the slopes, about a point `gap` away."""
        if not (layout.smooths or layout.constants or gap.any()):
            return self
        root = block_diag(self.basis, *(smooth.root for smooth in layout.smooths))
        root = np.pad(root, ((0, layout.n_slopes + 1 - len(root)), (0, 0)))
        mean = np.pad(self.mean, (0, len(root) - len(self.mean)))
        root[0] += gap @ root[1:]
        mean[0] += gap @ mean[1:]
        scales = [owner for smooth in layout.smooths for owner in _owners(smooth)]
        precision = np.append(self.precision, np.ones(len(scales)))
        return DensePrior(mean, root, precision, (*self.owners, *scales), self.n_informative)


def _owners(smooth: SmoothColumns) -> list[Owner]:
    if smooth.shares is None:
        return [smooth.scales[0]] * smooth.root.shape[1]
    return [Blend(smooth.scales, tuple(shares)) for shares in smooth.shares]


def weak_prior(
    moments: Moments,
    layout: Layout,
    stated: Prior | None,
    *,
    size: float = 1.0,
    intercept_sd: float = math.inf,
    learn_bases: bool = False,
    n_informative: float | None = None,
) -> DensePrior:
    """Of the plain terms. `size` is the unit of η."""
    unit, names = owned_root(moments, layout, n_informative)
    if stated is None:
        require_digits(unit, names, moments, layout)
    if unit.ndim == 1:
        unit, names = as_matrix(unit), list(compress(names, unit > 0))
    bases = {owner.name for owner in layout.owners if owner.basis and learn_bases}
    owners = [name if name in bases else None for name in names]
    root = np.pad(unit * [1.0 if name else SLOPE_SD * size for name in owners], ((1, 0), (0, 0)))
    mean, default = np.zeros(len(root)), layout.intercept
    if stated is not None:
        centre = moments.mean[: layout.n_slopes] if layout.intercept else np.zeros(layout.n_slopes)
        mean, root, unnamed = with_stated(stated, layout, centre, root)
        owners, default = [None] * root.shape[1], default and unnamed
    n = moments.weight if n_informative is None else n_informative
    if not default:
        return DensePrior(mean, root, np.ones(len(owners)), tuple(owners), n)
    flat, first = math.isinf(intercept_sd), np.zeros((len(root), 1))
    first[0] = 1.0 if flat else intercept_sd
    precision = np.append(0.0 if flat else 1.0, np.ones(len(owners)))
    return DensePrior(mean, np.hstack([first, root]), precision, (None, *owners), n)


def with_one_scale(prior: DensePrior, *, level: bool) -> DensePrior:
    """Give one learned scale to every slope that has the weak prior. `level` comes first."""
    weak = np.array([owner is None for owner in prior.owners])
    weak[: int(level)] = False
    owners = tuple(
        SHARED_SCALE if own else name for own, name in zip(weak, prior.owners, strict=True)
    )
    return replace(prior, basis=prior.basis / np.where(weak, SLOPE_SD, 1.0), owners=owners)


@dataclass(frozen=True)
class PredictorPrior:
    """Of one linear predictor's coefficients, which are taken about `shift`."""

    dense: DensePrior
    layout: Layout
    column_summary: ColumnSummary
    shift: Vector
    unit: float = 1.0  # of η, and so of its learned scales
    over_noise: bool = False  # its scales are ratios to a σ that is at its best

    @cached_property
    def groups(self) -> tuple[GroupPrior, ...]:
        columns, n_rows = (
            self.column_summary.group_columns(self.layout),
            self.column_summary.moments.n_rows,
        )
        return tuple(
            PathPrior(group, *own, self.over_noise and n_rows <= group.n_levels)
            if group.timeline
            else GroupPrior(group, *own)
            for group, own in zip(self.layout.groups, columns, strict=True)
        )


@dataclass(frozen=True)
class LearnedPrior:
    """Of every linear predictor's coefficients, the mean's first."""

    predictors: tuple[PredictorPrior, ...]

    @cached_property
    def _terms(self) -> list[tuple[ScalePrior, slice, float]]:
        """Each term's prior, its place in θ and its unit."""
        found, start = [], 0
        for predictor in self.predictors:
            terms: list[ScalePrior] = [predictor.dense, *predictor.groups]
            for term in terms:
                found.append((term, slice(start, start + len(term.is_sd)), predictor.unit))
                start += len(term.is_sd)
        return found

    @cached_property
    def is_sd(self) -> Mask:
        return np.concatenate([term.is_sd for term, _, _ in self._terms])

    @cached_property
    def of_groups(self) -> Mask:
        """Which coordinates of θ belong to groupings."""
        each = (np.full(len(t.is_sd), isinstance(t, GroupPrior)) for t, _, _ in self._terms)
        return np.concatenate(list(each))

    @cached_property
    def n_flat(self) -> int:
        return sum(int((each.dense.precision == 0).sum()) for each in self.predictors)

    def log_density(self, theta: Matrix) -> Vector:
        learned = (t.log_density(theta[:, own]) for t, own, _ in self._terms if len(t.is_sd))
        return sum(learned, np.zeros(len(theta)))

    def roots(self, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        each = (term.root(theta[:, own], learned * unit, fixed) for term, own, unit in self._terms)
        return Roots(tuple(each))

    def resolutions(self, weight: float) -> Vector:
        return np.concatenate(
            [np.full(len(t.is_sd), t.resolution(weight)) for t, _, _ in self._terms]
        )

    def free_roots(self, theta: Matrix, weight: float, fixed: Vector) -> Roots:
        each = (
            t.free_root(theta[:, own], t.resolution(weight), fixed) for t, own, _ in self._terms
        )
        return Roots(tuple(each))
