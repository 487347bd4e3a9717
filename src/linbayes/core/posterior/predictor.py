"""A linear predictor, and the posterior of its coefficients as one flat vector.

That vector has [value at the centre, slopes] for each predictor, then each grouping's effects,
term by term. Every question that is a function of predictions is asked of this.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from linbayes.core.factors.kept_levels import MOST_DRAWN_CELLS, USUAL_DRAWS, KeptLevels, levels_in
from linbayes.core.factors.structure import indicator
from linbayes.core.families.family import Family
from linbayes.core.families.row_effects import RowEffects
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Rows,
    Vector,
    affine,
    is_sparse,
    or_one,
    row_squares,
    runs,
    shifted,
)
from linbayes.core.linalg.span import OUTSIDE
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.factored import Factored
from linbayes.core.posterior.levels import LevelSpread
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.posterior.scale_errors import for_new_rows
from linbayes.core.posterior.several import eta_covariances
from linbayes.core.posterior.shared_basis import NullSpace
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.timeline import NewPoints

_MOST_COPIED = 2**24  # draws times coefficients: 128 MB


def _alike(rows: Block) -> float:
    return 1.0


@dataclass(frozen=True)
class Predictor:
    family: Family  # at its typical dispersion
    centre: Vector
    centred: Matrix  # for each free predictor
    posterior: Posterior | None
    classical: bool
    contrasts: Matrix  # reported predictors from free ones
    null_space: NullSpace | None = None
    precision: Callable[[Block], Any] = _alike  # of each row, against the dispersion
    n_new: tuple[int, ...] = ()  # levels of each grouping, numbered on from the known ones
    median_of_mean: bool = field(default=False, kw_only=True)  # as a mean has too long a tail
    kept: KeptLevels | None = field(default=None, kw_only=True)  # if its vector lacks some levels
    row_effects: RowEffects | None = field(default=None, kw_only=True)

    @cached_property
    def level_means(self) -> list[Matrix]:
        if not isinstance(self.posterior, Factored):
            return []
        known, sizes = self.posterior.level_means, self.posterior.structure.n_levels
        sizes = tuple(map(operator.add, sizes, self.n_new)) or sizes
        return [
            np.pad(own, ((0, 0), (0, n - own.shape[1])))
            for own, n in zip(known, sizes, strict=True)
        ]

    def expecting(
        self,
        new: Sequence[Sized],
        levels: Sequence[Indices] | None = None,
        n_draws: int = USUAL_DRAWS,
    ) -> Self:
        """With room in its vector for each grouping's new levels, or a path's new points.

        Given the `levels` that it will be asked about, its vector may leave out the others.
        """
        posterior, kept = self.posterior, None
        if isinstance(posterior, Factored):
            ahead = {at: own for at, own in enumerate(new) if isinstance(own, NewPoints)}
            if levels is not None:
                kept = KeptLevels.of(posterior.structure, levels, new, n_draws)
            if kept is not None:
                posterior = posterior.of_levels(kept)
                ahead = {at: kept.points(at, points) for at, points in ahead.items()}
            posterior = posterior.expecting(ahead)
        return replace(self, posterior=posterior, n_new=tuple(map(len, new)), kept=kept)

    def for_rows(self, rows: Block) -> Self:
        """Return the predictor for questions about these rows alone."""
        return self.expecting([group.new for group in rows.groups], levels_in(rows))

    @cached_property
    def mean(self) -> Vector:
        return np.concatenate([self.centred.ravel(), *(own.ravel() for own in self.level_means)])

    @cached_property
    def root(self) -> Matrix:
        """Of the covariance of the coefficients that are not a group's."""
        assert self.posterior is not None
        return self.posterior.root(classical=self.classical)

    def split(self, flat: Matrix) -> list[Array]:
        """Vectors by row, as their dense part and then each grouping's by term and level."""
        edges = np.cumsum([self.centred.size, *(own.size for own in self.level_means)])
        dense, *groups, _ = np.split(flat, edges, axis=1)
        shapes = (own.shape for own in self.level_means)
        return [dense, *(g.reshape(len(flat), *s) for g, s in zip(groups, shapes, strict=True))]

    def _renumbered(self, rows: Block) -> Block:
        return rows if self.kept is None else self.kept.renumbered(rows)

    def _indicators(self, rows: Block) -> Iterator[Rows]:
        for group, own in zip(self._renumbered(rows).groups, self.level_means, strict=True):
            yield indicator(group, own.shape[1])

    def times(self, rows: Block, vectors: Matrix) -> Array:
        """The design times flat vectors, which are columns: shape (predictors, rows, vectors)."""
        start = self.centred.size
        by_predictor = vectors[:start].reshape(*self.centred.shape, -1)
        each = [affine(rows.x, self.centre, part) for part in by_predictor]
        found = each[0][None] if len(each) == 1 else np.stack(each)
        for columns in self._indicators(rows):
            stop = start + columns.shape[1]
            found[0] += columns @ vectors[start:stop]
            start = stop
        return found

    def eta(self, rows: Block) -> Matrix:
        found = self.times(rows, self.mean[:, None])[:, :, 0]
        return found if rows.offset is None else found + rows.offset

    def eta_at(self, rows: Block, offsets: Matrix) -> Array:
        """At offsets from the mean, which are columns: shape (predictors, rows, offsets)."""
        found = self.times(rows, offsets[: len(self.mean)])
        found += self.eta(rows)[:, :, None]
        return found

    def gradient_of(self, rows: Block, gradients: Array) -> Matrix:
        """The design's transpose times gradients of shape (vectors, predictors, rows)."""
        flat, totals = gradients.reshape(-1, len(rows)), gradients.sum(axis=2).reshape(-1, 1)
        if is_sparse(rows.x):
            slopes = flat @ rows.x - totals * self.centre
        else:
            slopes = flat @ shifted(rows.x, self.centre)
        dense = np.hstack([totals, slopes]).reshape(len(gradients), -1)
        return np.hstack([dense, *(flat @ columns for columns in self._indicators(rows))])

    def covariances(self, rows: Block) -> Array:
        """Of each row's predictors, where there are no groups."""
        if isinstance(self.posterior, LevelSpread):  # whose whole root would be large
            spread = self.posterior.of_rows(rows, self.centre)
            return (spread.squares if self.classical else spread.std() ** 2).reshape(-1, 1, 1)
        return eta_covariances(rows.x, self.centre, self.root)

    def first_variances(self, rows: Block) -> Vector:
        """Return the posterior variance of each row's first predictor, with its groups' effects."""
        assert self.posterior is not None
        return self.posterior.of_rows(rows, self.centre).std() ** 2

    def at_likeliest_scales(self) -> Self:
        """Return the same with a posterior that is cheaper to ask, and about as wide."""
        if not isinstance(self.posterior, Factored):
            return self
        return replace(self, posterior=self.posterior.likeliest)

    def row_terms(self, rows: Block, curvature: str = "expected") -> tuple[Matrix, Array]:
        """For one count of each row: its loss's slope in each predictor, and its Hessian."""
        family = self.family.at(getattr(self.family, "dispersion", None), curvature)
        if (censored := family.for_responses(rows.y)) is not family:
            family = censored.at(getattr(family, "dispersion", None))  # its expected one is unknown
        family = family.with_precisions(self.precision(rows))
        _, slopes, curvatures = family.terms(rows.y, self.eta(rows), True)
        assert curvatures is not None
        return slopes.T, family.row_hessians(curvatures)

    def spread(self, weights: Matrix) -> Mixture:
        """Of weighted sums of the flat coefficients. NaN where the rows leave one undetermined."""
        if self.posterior is None:
            return Mixture.single(np.full(len(weights), np.nan))
        dense, *groups = self.split(weights)
        found = self.posterior.of_sums(dense, groups)
        found.squares[self.undetermined(weights)] = np.nan
        return found

    def undetermined(self, weights: Matrix) -> Mask:
        if self.null_space is None:
            return np.zeros(len(weights), dtype=bool)
        by_predictor = weights[:, : self.centred.size].reshape(-1, self.centred.shape[1])
        whole, outside = map(row_squares, self.null_space.outside(by_predictor[:, 1:]))
        loose = outside > OUTSIDE * (whole + by_predictor[:, 0] ** 2)
        return np.asarray(loose.reshape(len(weights), -1).any(axis=1))

    def draws(self, n: int, rng: np.random.Generator) -> tuple[Matrix, VarianceComponents]:
        """Flat offsets from the mean, by column, and the variance components that go with them."""
        assert self.posterior is not None
        n_levels = [means.shape[1] for means in self.level_means]
        parts, components = for_new_rows(self.posterior).draw_with_levels(n, rng, n_levels)
        by_column = [part.reshape(n, -1).T for part in parts]
        flat = np.empty((sum(map(len, by_column)), n))
        return np.concatenate(by_column, out=flat), components

    def draws_in_batches(
        self, n: int, rng: np.random.Generator
    ) -> tuple[Matrix, VarianceComponents]:
        """Return what `draws` does, without holding a second copy where that would be large."""
        if n * len(self.mean) <= _MOST_COPIED:
            return self.draws(n, rng)
        offsets, components = np.empty((len(self.mean), n)), []
        for at in runs(np.arange(n), MOST_DRAWN_CELLS // len(self.mean)):
            offsets[:, at], drawn = self.draws(len(at), rng)
            components.append(drawn)
        return offsets, VarianceComponents.joined(components)

    def loadings(self, weights: Matrix) -> Matrix:
        """Rows whose products are the covariances of these weighted sums."""
        dense, *groups = self.split(weights)
        if not any(own.any() for own in groups):
            return dense @ self.root
        assert isinstance(self.posterior, Factored)
        covariance = self.posterior.covariance_of_sums(dense, groups)
        sds = or_one(np.sqrt(covariance.diagonal()))
        values, vectors = np.linalg.eigh(covariance / np.outer(sds, sds))
        kept = values > 1e-14 * values[-1]
        return sds[:, None] * vectors[:, kept] * np.sqrt(values[kept])

    def of_raw(self, layout: Layout, weights: Matrix) -> Matrix:
        """Flat weights, for each reported predictor in turn, from those on the raw coefficients."""
        positions, mixed = layout.mixed_rows(self.centre)
        rows = weights.copy()
        rows[:, positions] = 0.0
        rows += weights[:, positions] @ mixed
        return self.padded(np.asarray(np.kron(self.contrasts, rows)))

    def padded(self, dense: Matrix) -> Matrix:
        """Flat weights from those on the dense coefficients alone."""
        return np.pad(dense, ((0, 0), (0, len(self.mean) - dense.shape[1])))
