"""The whole prior of a latent Gaussian model, put together from its terms' priors.

The plain coefficients and the smooths share one dense prior, and each grouping brings its own. Each
of these owns some coordinates of θ, and gives their hyperprior and its block of the root.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Indices, Mask, Matrix, Vector
from linbayes.core.priors.default import (
    SLOPE_SD,
    as_matrix,
    owned_root,
    require_digits,
    with_stated,
)
from linbayes.core.priors.flexible import FLEX
from linbayes.core.priors.groups import GroupColumns, GroupPrior
from linbayes.core.priors.hyperparameters import Sd, VanishingSd
from linbayes.core.priors.registry import kind_of
from linbayes.core.priors.roots import ColumnRoot, Roots
from linbayes.core.priors.scale import HierarchicalPrior
from linbayes.core.priors.stated import Prior
from linbayes.core.priors.ties import with_ties
from linbayes.core.summaries.layout import Layout, SmoothColumns, labelled
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.moments import Moments

SHARED_SCALE = "slopes"
_LEAST_VARIANCE = 1e-150  # stands for 0 in a blend, so that its reciprocal is finite


class Blend(NamedTuple):
    """The sd of a coordinate whose precision is Σ share / sd², over several learned sds.

    A surface's coordinates have such a precision, with an sd for each direction.
    """

    names: tuple[str, ...]
    shares: tuple[float, ...]


Owner: TypeAlias = str | Blend | None
"""The name of a coordinate's learned sd, a blend of several, or None if its sd is fixed."""


def relabelled(label: str, owner: Owner) -> Owner:
    """Put the label of a further predictor before an owner's names."""
    if owner is None:
        return None
    if isinstance(owner, Blend):
        return Blend(tuple(labelled(label, name) for name in owner.names), owner.shares)
    return labelled(label, owner)


def scale_names_of(owner: Owner) -> tuple[str, ...]:
    """Return the names of the learned sds that a coordinate depends on."""
    if owner is None:
        return ()
    return owner.names if isinstance(owner, Blend) else (owner,)


@dataclass(frozen=True)
class DensePrior(HierarchicalPrior):
    """The prior of the coefficients that are in no grouping: β = mean + basis @ (sds * u).

    β is [the linear predictor at some shift of the columns, slopes]. Each coordinate of u is
    standard normal or flat, and its sd is fixed or learned.
    """

    mean: Vector
    basis: Matrix  # (coefficients, coordinates)
    precision: Vector  # of each coordinate: 1, or 0 where it is flat
    owners: tuple[Owner, ...]  # of each coordinate's sd
    n_informative: float = 0.0  # the rows that tell of a weak prior's slopes, where that is known
    vanishing: frozenset[str] = frozenset()  # the learned sds of terms that may well be idle

    @cached_property
    def scale_names(self) -> list[str]:
        return list(dict.fromkeys(name for owner in self.owners for name in scale_names_of(owner)))

    @cached_property
    def hyperparameters(self) -> list[Sd]:
        return [(VanishingSd if name in self.vanishing else Sd)(name) for name in self.scale_names]

    @cached_property
    def _scale_of(self) -> Indices:
        """The place in θ of each coordinate's sd, or -1 if it is fixed or a blend."""
        places: dict[Owner, int] = {name: place for place, name in enumerate(self.scale_names)}
        return np.array([places.get(owner, -1) for owner in self.owners], np.intp)

    @cached_property
    def _blends(self) -> tuple[list[int], Matrix]:
        """The coordinates that have a blend, and their shares: (learned sds, those coordinates)."""
        numbered = enumerate(self.owners)
        blends = {place: owner for place, owner in numbered if isinstance(owner, Blend)}
        shares = np.zeros((len(self.scale_names), len(blends)))
        for column, blend in enumerate(blends.values()):
            shares[list(map(self.scale_names.index, blend.names)), column] = blend.shares
        return list(blends), shares

    def root(self, theta: Matrix, unit: float, fixed: Vector) -> ColumnRoot:
        return self._root(unit * np.exp(theta), fixed)

    def resolution(self, weight: float) -> float:
        return 0.5 / math.sqrt(weight)

    def free_root(self, theta: Matrix, resolution: float, fixed: Vector) -> ColumnRoot:
        return self._root(resolution * np.sinh(theta), fixed)

    def _root(self, learned: Matrix, fixed: Vector) -> ColumnRoot:
        sds = np.column_stack([learned, fixed]).take(self._scale_of, axis=1)
        blended, shares = self._blends
        if blended:
            sds[:, blended] = (np.maximum(learned**2, _LEAST_VARIANCE) ** -1 @ shares) ** -0.5
        return ColumnRoot(sds, self.precision, self.basis)

    def after(self, basis: Matrix, precision: float, owner: str | None = None) -> DensePrior:
        """Return the prior with these further coordinates before its own."""
        size = basis.shape[1]
        return replace(
            self,
            basis=np.hstack([basis, self.basis]),
            precision=np.append(np.full(size, precision), self.precision),
            owners=(owner,) * size + self.owners,
        )

    def without_level(self) -> DensePrior:
        """Drop the first coordinate, the intercept, where another parameter has that role."""
        return replace(
            self, basis=self.basis[:, 1:], precision=self.precision[1:], owners=self.owners[1:]
        )

    def completed(self, layout: Layout, gap: Vector) -> DensePrior:
        """Extend the plain terms' prior with the smooths', and move its shift by `gap`."""
        if not (layout.smooths or layout.constants or gap.any()):
            return self
        basis = block_diag(self.basis, *(smooth.root for smooth in layout.smooths))
        basis = np.pad(basis, ((0, layout.n_slopes + 1 - len(basis)), (0, 0)))
        mean = np.pad(self.mean, (0, len(basis) - len(self.mean)))
        basis, mean = with_ties(layout, basis), with_ties(layout, mean)
        basis[0] += gap @ basis[1:]
        mean[0] += gap @ mean[1:]
        owners = [owner for smooth in layout.smooths for owner in _owners(smooth)]
        precision = np.append(self.precision, np.ones(len(owners)))
        vanishing = frozenset(smooth.scales[0] for smooth in layout.smooths if smooth.kind == FLEX)
        return DensePrior(
            mean, basis, precision, (*self.owners, *owners), self.n_informative, vanishing
        )


def _owners(smooth: SmoothColumns) -> list[Owner]:
    if smooth.shares is None:
        weak: list[Owner] = [None] * smooth.n_weak
        return [*weak, *[smooth.scales[0]] * (smooth.root.shape[1] - smooth.n_weak)]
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
    """Return the default prior of the plain terms, with a stated one in its place where given.

    `size` is the unit of η. With `learn_bases`, the columns of each basis share a learned sd.
    """
    unit_root, names = owned_root(moments, layout, n_informative)
    if stated is None:
        require_digits(unit_root, names, moments, layout)
    if unit_root.ndim == 1:
        names = list(compress(names, unit_root > 0))
        unit_root = as_matrix(unit_root)
    bases = {owner.name for owner in layout.owners if owner.basis and learn_bases}
    owners = [name if name in bases else None for name in names]
    sds = [1.0 if owner else SLOPE_SD * size for owner in owners]
    basis = np.pad(unit_root * sds, ((1, 0), (0, 0)))
    mean = np.zeros(len(basis))
    needs_intercept = layout.intercept
    if stated is not None:
        centre = moments.mean[: layout.n_slopes] if layout.intercept else np.zeros(layout.n_slopes)
        mean, basis, is_intercept_unstated = with_stated(stated, layout, centre, basis)
        owners = [None] * basis.shape[1]
        needs_intercept = layout.intercept and is_intercept_unstated
    n = moments.weight if n_informative is None else n_informative
    if not needs_intercept:
        return DensePrior(mean, basis, np.ones(len(owners)), tuple(owners), n)
    is_flat = math.isinf(intercept_sd)
    of_intercept = np.zeros((len(basis), 1))
    of_intercept[0] = 1.0 if is_flat else intercept_sd
    precision = np.append(0.0 if is_flat else 1.0, np.ones(len(owners)))
    return DensePrior(mean, np.hstack([of_intercept, basis]), precision, (None, *owners), n)


def with_one_scale(prior: DensePrior, *, level: bool) -> DensePrior:
    """Give one learned sd to every slope that has the weak prior.

    `level` says that the first coordinate is the intercept, which keeps its prior.
    """
    is_weak = np.array([owner is None for owner in prior.owners])
    if level:
        is_weak[:1] = False
    pairs = zip(is_weak, prior.owners, strict=True)
    owners = tuple(SHARED_SCALE if weak else owner for weak, owner in pairs)
    return replace(prior, basis=prior.basis / np.where(is_weak, SLOPE_SD, 1.0), owners=owners)


@dataclass(frozen=True)
class PredictorPrior:
    """The prior of one design's coefficients, which are taken about the columns' values `shift`."""

    dense: DensePrior
    layout: Layout
    column_summary: ColumnSummary
    shift: Vector
    unit: float = 1.0  # of η, and so of its learned sds
    over_noise: bool = False  # its sds are ratios to a σ that is maximised out

    @cached_property
    def groups(self) -> tuple[GroupPrior, ...]:
        """The prior of each grouping, which that grouping's kind makes."""
        moments = self.column_summary.group_columns(self.layout)
        priors = []
        for grouping, (mean, sd) in zip(self.layout.groups, moments, strict=True):
            has_level_for_each_row = self.column_summary.moments.n_rows <= grouping.n_levels
            columns = GroupColumns(mean, sd, self.over_noise and has_level_for_each_row)
            priors.append(kind_of(grouping).prior(grouping, columns))
        return tuple(priors)


class _PlacedPrior(NamedTuple):
    """One term's prior within the whole."""

    prior: HierarchicalPrior
    place: slice  # of its hyperparameters in θ
    unit: float


@dataclass(frozen=True)
class LearnedPrior:
    """The prior of all a model's coefficients, given θ. It joins each `HierarchicalPrior`."""

    predictors: tuple[PredictorPrior, ...]

    @cached_property
    def _terms(self) -> list[_PlacedPrior]:
        terms, start = [], 0
        for predictor in self.predictors:
            for prior in (predictor.dense, *predictor.groups):
                stop = start + len(prior.hyperparameters)
                terms.append(_PlacedPrior(prior, slice(start, stop), predictor.unit))
                start = stop
        return terms

    @cached_property
    def groups(self) -> list[tuple[GroupPrior, slice]]:
        """Each grouping's prior, and the place of its hyperparameters in θ."""
        return [(prior, place) for prior, place, _ in self._terms if isinstance(prior, GroupPrior)]

    @cached_property
    def is_sd(self) -> Mask:
        return np.concatenate([term.prior.is_sd for term in self._terms])

    @cached_property
    def of_groups(self) -> Mask:
        """Which coordinates of θ belong to groupings."""
        mask = np.zeros(len(self.is_sd), dtype=bool)
        for _, place in self.groups:
            mask[place] = True
        return mask

    @cached_property
    def n_flat(self) -> int:
        """The number of coordinates of u that have no prior."""
        return sum(int((predictor.dense.precision == 0).sum()) for predictor in self.predictors)

    def log_density(self, theta: Matrix) -> Vector:
        by_term = (prior.log_density(theta[:, place]) for prior, place, _ in self._terms)
        return sum(by_term, np.zeros(len(theta)))

    def roots(self, theta: Matrix, learned: float, fixed: Vector) -> Roots:
        """Return the whole root. These factors multiply the learned sds, and the others."""
        blocks = (
            prior.root(theta[:, place], learned * unit, fixed) for prior, place, unit in self._terms
        )
        return Roots(tuple(blocks))

    def resolutions(self, weight: float) -> Vector:
        """Return the `resolution` of the term that each coordinate of θ belongs to."""
        return np.concatenate(
            [np.full(len(prior.is_sd), prior.resolution(weight)) for prior, _, _ in self._terms]
        )

    def free_roots(self, theta: Matrix, weight: float, fixed: Vector) -> Roots:
        blocks = (
            prior.free_root(theta[:, place], prior.resolution(weight), fixed)
            for prior, place, _ in self._terms
        )
        return Roots(tuple(blocks))

    def for_thinning(self, theta: Matrix) -> Matrix:
        """Return the coordinates whose moments a few nodes must keep."""
        coordinates = theta.copy()
        for prior, place in self.groups:
            coordinates[:, place] = prior.for_thinning(theta[:, place])
        return coordinates
