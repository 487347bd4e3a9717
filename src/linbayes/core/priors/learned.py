"""Gaussian priors with scales to learn: those of bases, smooths and groups.

The scales are a point θ: one for each dense term, then for each grouping the sds of its
standardised effects and their correlations.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from scipy.linalg import block_diag
from scipy.special import betaln

from linbayes.core.integration.mixture import t_log_density
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector, capped_exp, or_one
from linbayes.core.priors.default import SLOPE_SD, as_matrix, owned_root, with_stated
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.layout import INTERCEPT, Layout
from linbayes.core.summaries.moments import Moments
from linbayes.core.summaries.outline import Outline

_LKJ = 2.0


def log_half_t(log_scale: Array) -> Array:
    """The density of the log of a half-t(3) variable."""
    return math.log(2) + t_log_density(capped_exp(2 * log_scale), 3.0) + log_scale


@dataclass(frozen=True)
class Roots:
    """At each node, the coefficients are the prior's mean plus these roots times u."""

    dense: Array  # (nodes, 1 + slopes, coordinates)
    precision: Vector  # of each dense coordinate of u: 1, or 0 where it is flat
    groups: tuple[Array, ...]  # (nodes, terms, terms), the same for every level


@dataclass(frozen=True)
class DensePrior:
    """[value at a shift, slopes] = mean + (root x each column's scale) @ u."""

    mean: Vector
    root: Matrix
    precision: Vector
    owners: tuple[str | None, ...]  # of each column's scale, where it is learned

    def completed(self, layout: Layout, gap: Vector) -> DensePrior:
        """From the plain terms about their centre to all the slopes, about a point `gap` away."""
        root = block_diag(self.root, *(wiggle.root for wiggle in layout.wiggles))
        mean = np.pad(self.mean, (0, len(root) - len(self.mean)))
        root[0] += gap @ root[1:]
        mean[0] += gap @ mean[1:]
        scales = [wiggle.scale for wiggle in layout.wiggles for _ in wiggle.root.T]
        precision = np.append(self.precision, np.ones(len(scales)))
        return DensePrior(mean, root, precision, (*self.owners, *scales))


def weak_prior(
    moments: Moments,
    layout: Layout,
    stated: Prior | None,
    *,
    size: float = 1.0,
    intercept_sd: float = math.inf,
    learn_bases: bool = False,
) -> DensePrior:
    """Of the plain terms. `size` is the unit of the score."""
    unit, names = owned_root(moments, layout)
    if unit.ndim == 1:
        unit, names = as_matrix(unit), list(compress(names, unit > 0))
    bases = {owner.name for owner in layout.owners if owner.basis and learn_bases}
    owners = [name if name in bases else None for name in names or [""] * unit.shape[1]]
    root = np.pad(unit * [1.0 if name else SLOPE_SD * size for name in owners], ((1, 0), (0, 0)))
    mean, default = np.zeros(len(root)), layout.intercept
    if stated is not None:
        centre = moments.mean[: layout.n_slopes] * layout.intercept
        mean, root, unnamed = with_stated(stated, layout, centre, root)
        owners, default = [None] * root.shape[1], default and unnamed
    if not default:
        return DensePrior(mean, root, np.ones(len(owners)), tuple(owners))
    flat, first = math.isinf(intercept_sd), np.zeros((len(root), 1))
    first[0] = 1.0 if flat else intercept_sd
    precision = np.append(1.0 - flat, np.ones(len(owners)))
    return DensePrior(mean, np.hstack([first, root]), precision, (None, *owners))


@dataclass(frozen=True)
class _Set:
    """Correlated effects of one grouping, and where their scales stand in θ."""

    grouping: int
    terms: Indices
    sds: slice
    pairs: slice


@dataclass(frozen=True)
class LearnedPrior:
    dense: DensePrior
    layout: Layout
    outline: Outline

    @cached_property
    def scale_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.dense.owners)))

    @cached_property
    def _sets(self) -> list[_Set]:
        found, start = [], len(self.scale_names)
        for at, group in enumerate(self.layout.groups):
            for places in group.sets:
                # In an order of their own, since partial correlations depend on one.
                order = sorted(places, key=lambda i: (group.terms[i] != INTERCEPT, group.terms[i]))
                middle, end = start + len(order), start + len(order) * (len(order) + 1) // 2
                found.append(_Set(at, np.array(order), slice(start, middle), slice(middle, end)))
                start = end
        return found

    @cached_property
    def is_sd(self) -> Vector:
        """For each coordinate of θ: 1 for a scale, and 0 for a correlation."""
        found = np.ones(self._sets[-1].pairs.stop if self._sets else len(self.scale_names))
        for each in self._sets:
            found[each.pairs] = 0.0
        return found

    @property
    def n_flat(self) -> int:
        return int((self.dense.precision == 0).sum())

    @cached_property
    def _standardisers(self) -> list[Matrix]:
        found = []
        columns = self.outline.group_columns(self.layout)
        for group, (mean, sd) in zip(self.layout.groups, columns, strict=True):
            matrix = np.diag(1 / or_one(np.where(sd > 0, sd, np.abs(mean + group.shift))))
            for first, *slopes in group.sets:
                if group.terms[first] == INTERCEPT:
                    matrix[first, slopes] = -mean[slopes] * matrix.diagonal()[slopes]
            found.append(matrix)
        return found

    def log_density(self, theta: Matrix) -> Vector:
        """Half-t on the scales, and LKJ on the correlations."""
        total = log_half_t(theta) @ self.is_sd
        for each in self._sets:
            shape = _LKJ + (len(each.terms) - 2 - np.tril_indices(len(each.terms), -1)[1]) / 2
            log_sech = math.log(2) - np.logaddexp(theta[:, each.pairs], -theta[:, each.pairs])
            total += 2 * log_sech @ shape - betaln(shape, 0.5).sum()
        return total

    def roots(self, theta: Matrix, learned: Any = 1.0, fixed: Any = 1.0) -> Roots:
        """θ holds log sds and atanh of partial correlations. The factors multiply the two parts."""
        factors = []
        for each in self._sets:
            size = len(each.terms)
            partials = np.tile(np.eye(size), (len(theta), 1, 1))
            partials[:, *np.tril_indices(size, -1)] = np.tanh(theta[:, each.pairs])
            left = np.ones_like(partials)
            left[:, :, 1:] = np.sqrt(np.cumprod(1 - partials[:, :, :-1] ** 2, axis=2))
            factors.append(learned * np.exp(theta[:, each.sds, None]) * partials * left)
        found = self._assembled(learned * np.exp(theta[:, : len(self.scale_names)]), factors, fixed)
        for root, group in zip(found.groups, self.layout.groups, strict=True):
            root += learned * group.known_sd
        return found

    @cached_property
    def resolution(self) -> Vector:
        """For each coordinate, about the least ratio to the noise sd that the rows could show."""
        levels = np.ones(len(self.is_sd))
        for each in self._sets:
            levels[each.sds.start : each.pairs.stop] = len(self.layout.groups[each.grouping].levels)
        return np.sqrt(levels / self.outline.moments.weight) / 2

    def free_roots(self, theta: Matrix) -> Roots:
        """θ holds asinh of the entries of Cholesky factors, so that a scale can be exactly 0."""
        entries, factors = np.sinh(theta) * self.resolution, []
        for each in self._sets:
            rows, columns = np.tril_indices(len(each.terms), -1)
            factors.append(entries[:, each.sds, None] * np.eye(len(each.terms)))
            stretch = np.cosh(theta[:, each.sds])[:, rows]
            factors[-1][:, rows, columns] = entries[:, each.pairs] * stretch
        return self._assembled(entries[:, : len(self.scale_names)], factors, 1.0)

    def _assembled(self, scales: Matrix, factors: list[Array], fixed: Any) -> Roots:
        scales = np.column_stack([scales, np.broadcast_to(fixed, len(scales))])
        which = [self.scale_names.index(name) if name else -1 for name in self.dense.owners]
        groups = [np.zeros((len(scales), *matrix.shape)) for matrix in self._standardisers]
        for each, factor in zip(self._sets, factors, strict=True):
            groups[each.grouping][:, each.terms[:, None], each.terms] = factor
        standardised = tuple(map(np.matmul, self._standardisers, groups))
        dense = np.multiply(self.dense.root, scales[:, None, which], order="C")
        return Roots(dense, self.dense.precision, standardised)
