"""K linear predictors, where K may be 1, and their coefficients' posterior as one flat vector.

That vector has [value at the centre, slopes] for each predictor, then each grouping's effects,
term by term. Every question that is a function of predictions is asked of this.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self, TypeAlias

import numpy as np
from scipy.special import expit, logit

from linbayes.common.arrays import (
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
from linbayes.core.factors.kept_levels import MOST_DRAWN_CELLS, USUAL_DRAWS, KeptLevels, levels_in
from linbayes.core.factors.structure import indicator
from linbayes.core.families.family import Family
from linbayes.core.integration.mixture import Mixture
from linbayes.core.linalg.span import OUTSIDE
from linbayes.core.posterior.components import VarianceComponents
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.posterior.posterior import Posterior
from linbayes.core.posterior.scale_errors import for_new_rows, for_sums
from linbayes.core.posterior.several import eta_covariances
from linbayes.core.posterior.shared_basis import NullSpace
from linbayes.core.summaries.blocks import Block, LevelRows
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.stacking import Stacking
from linbayes.core.summaries.timeline import NewPoints

if TYPE_CHECKING:
    from linbayes.core.posterior.visit_covariance import VisitCovariance
    from linbayes.core.predictive.noise_shape import NoiseShape
    from linbayes.core.predictive.row_effects import RowEffects

Precision: TypeAlias = Vector | float
"""What each row, or every row, divides the dispersion by."""

_MOST_COPIED = 2**24  # draws times coefficients: 128 MB
_LEAST_RATE = 1e-12  # of extra zeros, which keeps its log odds finite


@dataclass(frozen=True, kw_only=True)
class Predictor:
    """One response's linear predictors, as linear functions of the flat vector."""

    family: Family  # of all the predictors, at its typical dispersion
    centre: Vector  # of the columns behind a row of `centred`
    centred: Matrix  # a row for each predictor if they share one formula, and otherwise one row
    posterior: Posterior | None
    classical: bool
    contrasts: Matrix  # reported predictors from the rows of `centred`
    stacking: Stacking
    shift: Vector  # the centre of every column in the one design
    precision: Callable[[Block], Precision]
    null_space: NullSpace | None = None  # the directions that neither rows nor a prior determine
    n_new: tuple[int, ...] = ()  # levels of each grouping, numbered on from the known ones
    median_of_mean: bool = False  # report a mean's posterior median, as its tail is too long
    kept: KeptLevels | None = None  # the levels that the flat vector holds, if it lacks some
    row_effects: RowEffects | None = None  # of new rows, where the rows denied the family
    noise_shape: NoiseShape | None = None  # likewise, of Gaussian noise
    visits: VisitCovariance | None = None  # where a subject's rows are correlated

    is_curved: ClassVar[bool] = False  # whether its design is the tangent of a curve

    def is_linear_in(self, rows: Block) -> bool:
        """Say whether these rows' predictors may be taken as linear in the flat vector."""
        return True

    @property
    def n_predictors(self) -> int:
        return len(self.stacking.widths)

    @property
    def as_mixture(self) -> GaussianMixture | None:
        """The posterior, if it is a latent model's."""
        return None if self.posterior is None else self.posterior.as_mixture

    def require_posterior(self) -> Posterior:
        """Return the posterior, where the caller has made sure that the fit has intervals."""
        assert self.posterior is not None
        return self.posterior

    @cached_property
    def level_means(self) -> list[Matrix]:
        """The mean effects of each grouping, by term and level, with zeros for new levels."""
        if (posterior := self.as_mixture) is None:
            return []
        sizes = posterior.structure.n_levels
        if self.n_new:
            sizes = tuple(map(operator.add, sizes, self.n_new))
        return [
            np.pad(means, ((0, 0), (0, size - means.shape[1])))
            for means, size in zip(posterior.level_means, sizes, strict=True)
        ]

    def expecting(
        self,
        new: Sequence[Sized],
        levels: Sequence[Indices] | None = None,
        n_draws: int = USUAL_DRAWS,
    ) -> Self:
        """Make room in the vector for each grouping's new levels, or a series' new points.

        Given the `levels` that it will be asked about, its vector may leave out the others.
        """
        n_new = tuple(map(len, new))
        if (posterior := self.as_mixture) is None:
            return replace(self, n_new=n_new, kept=None)
        ahead = {
            number: points for number, points in enumerate(new) if isinstance(points, NewPoints)
        }
        kept = None if levels is None else KeptLevels.of(posterior.structure, levels, new, n_draws)
        if kept is not None:
            posterior = posterior.of_levels(kept)
            ahead = {number: kept.points(number, points) for number, points in ahead.items()}
        return replace(self, posterior=posterior.expecting(ahead), n_new=n_new, kept=kept)

    def for_rows(self, rows: Block) -> Self:
        """Return the predictor for questions about these rows alone."""
        return self.expecting([group.new for group in rows.groups], levels_in(rows))

    @cached_property
    def mean(self) -> Vector:
        """The posterior mean of the flat vector."""
        return np.concatenate(
            [self.centred.ravel(), *(means.ravel() for means in self.level_means)]
        )

    @cached_property
    def root(self) -> Matrix:
        """The root of the covariance of the coefficients that are not a group's."""
        return self.require_posterior().root(classical=self.classical)

    def split(self, flat: Matrix) -> list[Array]:
        """Split rows of flat vectors into the dense part and each grouping's, by term and level."""
        edges = np.cumsum([self.centred.size, *(means.size for means in self.level_means)])
        dense, *groups, _ = np.split(flat, edges, axis=1)
        shapes = (means.shape for means in self.level_means)
        return [
            dense,
            *(
                effects.reshape(len(flat), *shape)
                for effects, shape in zip(groups, shapes, strict=True)
            ),
        ]

    def _dense_columns(self, rows: Block) -> Iterator[tuple[Rows, Vector, slice]]:
        """Yield each predictor's columns, their centre, and their coefficients' place."""
        columns = [rows.x] if self.n_predictors == 1 else self.stacking.columns(rows)
        for x, place in zip(columns, self.stacking.places, strict=True):
            yield x, self.shift[place.start : place.stop - 1], place

    def _group_columns(self, rows: Block) -> Iterator[tuple[int, Rows, slice]]:
        """Yield a predictor, its sparse columns in one grouping, and that grouping's place."""
        for owner, group, n_levels, place in self._group_rows(rows):
            yield owner, indicator(group, n_levels), place

    def _group_rows(self, rows: Block) -> Iterator[tuple[int, LevelRows, int, slice]]:
        """Yield the same, with the rows' levels and the number of levels in place of columns."""
        if not self.level_means:
            return
        start = self.centred.size
        groups = self.stacking.groups(rows if self.kept is None else self.kept.renumbered(rows))
        for group, owners, means in zip(
            groups, self.stacking.of_terms, self.level_means, strict=True
        ):
            place = slice(start, start + means.size)
            start = place.stop
            known = group.codes < means.shape[1]  # any other level has no effect here
            if self.n_predictors == 1 and known.all():  # there is nothing to mask
                yield 0, group, means.shape[1], place
                continue
            for owner in np.unique(owners):
                masked = LevelRows(group.codes * known, group.z * np.outer(known, owners == owner))
                yield int(owner), masked, means.shape[1], place

    def times(self, rows: Block, vectors: Matrix) -> Array:
        """Multiply the design by columns of flat vectors: shape (predictors, rows, vectors)."""
        dense = [
            affine(x, centre, vectors[place]) for x, centre, place in self._dense_columns(rows)
        ]
        products = dense[0][None] if len(dense) == 1 else np.stack(dense)
        for owner, group, n_levels, place in self._group_rows(rows):
            if vectors.shape[1] == 1:  # which is gathered sooner than a sparse matrix is made
                effects = vectors[place].reshape(group.z.shape[1], n_levels)
                products[owner, :, 0] += (effects.take(group.codes, axis=1) * group.z.T).sum(axis=0)
            else:
                products[owner] += indicator(group, n_levels) @ vectors[place]
        return products

    def eta(self, rows: Block) -> Matrix:
        """Return the predictors' means, with any offset: shape (predictors, rows)."""
        eta = self.times(rows, self.mean[:, None])[:, :, 0]
        if rows.offset is not None:
            eta[: len(self.centred) if rows.offset.ndim == 1 else None] += rows.offset.T
        return eta

    def eta_at(self, rows: Block, offsets: Matrix) -> Array:
        """Return the predictors at columns of offsets from the mean: (predictors, rows, offsets).

        In a classical fit, a rate of extra zeros moves in a straight line with its errors, as in
        the delta method. Near a rate of 0 the error of its log odds grows without bound, and
        Gaussian draws of those would make every row a zero half of the time.
        """
        eta = self.eta(rows)[:, :, None]
        moved = self.times(rows, offsets[: len(self.mean)])
        moved += eta
        if not self.classical or self.stacking.shared or "zeros" not in self.stacking.names:
            return moved
        zeros = 1 + self.stacking.names.index("zeros")
        x, centre, place = list(self._dense_columns(rows))[zeros]
        errors = affine(x, centre, offsets[place])
        rates = expit(eta[zeros]) * (1 + expit(-eta[zeros]) * errors)
        moved[zeros] += logit(np.clip(rates, _LEAST_RATE, 1 - _LEAST_RATE)) - eta[zeros] - errors
        # What a rate can't take below 0 goes to the mean, whose error was drawn to offset it.
        moved[0] += np.log1p(np.maximum(-rates, 0.0))
        return moved

    def gradient_of(self, rows: Block, gradients: Array) -> Matrix:
        """Multiply the design's transpose by gradients of shape (vectors, predictors, rows)."""
        flat = np.zeros((len(gradients), len(self.mean)))
        for by_row, (x, centre, place) in zip(
            gradients.swapaxes(0, 1), self._dense_columns(rows), strict=True
        ):
            totals = by_row.sum(axis=1, keepdims=True)
            slopes = by_row @ x - totals * centre if is_sparse(x) else by_row @ shifted(x, centre)
            flat[:, place] = np.hstack([totals, slopes])
        for owner, columns, place in self._group_columns(rows):
            flat[:, place] += gradients[:, owner] @ columns
        return flat

    def covariances(self, rows: Block) -> Array:
        """Return the covariance of each row's predictors, without groups: shape (rows, K, K)."""
        if not (posterior := self.require_posterior()).has_large_root:
            return eta_covariances(rows.x, self.centre, self.root)
        errors = posterior.of_rows(rows, self.centre)
        return (errors.squares if self.classical else errors.std() ** 2).reshape(-1, 1, 1)

    def first_variances(self, rows: Block) -> Vector:
        """Return the posterior variance of each row's first predictor, with its groups' effects."""
        if self.n_predictors == 1:
            return self.require_posterior().of_rows(rows, self.centre).std() ** 2
        posterior = self.as_mixture
        assert posterior is not None
        owners = posterior.structure.owners(self.stacking)
        first = owners.rows_of(posterior.arranged(self.stacking.joined(rows), self.shift), 0)
        shared, unshared = posterior.gaussians.loadings(first, owners.columns[0])
        offsets = posterior.offsets_of(first, owners.columns[0])
        return posterior.weights @ (row_squares(shared) + unshared + offsets**2)

    def at_likeliest_scales(self) -> Self:
        """Return the predictor with the covariance of the likeliest hyperparameters, for speed."""
        if self.as_mixture is None:
            return self
        return replace(self, posterior=self.as_mixture.likeliest)

    def row_terms(self, rows: Block, curvature: str = "expected") -> tuple[Matrix, Array]:
        """Return the gradient and Hessian of one count of each row's loss, in its predictors.

        They are at the posterior mean, with shapes (rows, K) and (rows, K, K).
        """
        family = self.family.at(getattr(self.family, "dispersion", None), curvature)
        if (censored := family.for_responses(rows.y)) is not family:
            family = censored.at(getattr(family, "dispersion", None))  # its expected one is unknown
        family = family.with_precisions(self.precision(rows))
        _, gradients, curvatures = family.terms(rows.y, self.eta(rows), True)
        assert curvatures is not None
        return gradients.T, family.row_hessians(curvatures)

    def error_distribution(self, weights: Matrix) -> Mixture:
        """Return the distribution of weighted sums about their means, NaN where undetermined."""
        if self.posterior is None:
            return Mixture.single(np.full(len(weights), np.nan))
        dense, *groups = self.split(weights)
        errors = self.posterior.of_sums(dense, groups)
        errors.squares[self.undetermined(weights)] = np.nan
        return errors

    def for_sums(self, weights: Matrix, *, curved: bool = False) -> Self:
        """Return the predictor whose posterior says how far these weighted sums err."""
        dense, *groups = self.split(weights)
        return replace(self, posterior=for_sums(self.posterior, dense, groups, curved=curved))

    def undetermined(self, weights: Matrix) -> Mask:
        """Mark the weighted sums that reach into a direction which the rows don't span."""
        if self.null_space is None:
            return np.zeros(len(weights), dtype=bool)
        by_predictor = weights[:, : self.centred.size].reshape(-1, self.centred.shape[1])
        whole, outside = map(row_squares, self.null_space.outside(by_predictor[:, 1:]))
        is_outside = outside > OUTSIDE * (whole + by_predictor[:, 0] ** 2)
        return np.asarray(is_outside.reshape(len(weights), -1).any(axis=1))

    def draws(self, n: int, rng: np.random.Generator) -> tuple[Matrix, VarianceComponents]:
        """Return flat offsets from the mean, by column, and the variance components of each."""
        n_levels = [means.shape[1] for means in self.level_means]
        drawn, components = for_new_rows(self.require_posterior()).draw_with_levels(
            n, rng, n_levels
        )
        by_column = [part.reshape(n, -1).T for part in drawn]
        flat = np.empty((sum(map(len, by_column)), n))
        return np.concatenate(by_column, out=flat), components

    def draws_in_batches(
        self, n: int, rng: np.random.Generator
    ) -> tuple[Matrix, VarianceComponents]:
        """Return what `draws` does, without holding a second copy where that would be large."""
        if n * len(self.mean) <= _MOST_COPIED:
            return self.draws(n, rng)
        offsets, components = np.empty((len(self.mean), n)), []
        for batch in runs(np.arange(n), MOST_DRAWN_CELLS // len(self.mean)):
            offsets[:, batch], drawn = self.draws(len(batch), rng)
            components.append(drawn)
        return offsets, VarianceComponents.joined(components)

    def loadings(self, weights: Matrix) -> Matrix:
        """Return a root L of the covariance L Lᵀ of some weighted sums of the flat vector."""
        dense, *groups = self.split(weights)
        if not any(of_group.any() for of_group in groups):
            return dense @ self.root
        assert self.as_mixture is not None
        covariance = for_sums(self.as_mixture, dense, groups).covariance_of_sums(dense, groups)
        sds = or_one(np.sqrt(covariance.diagonal()))
        values, vectors = np.linalg.eigh(covariance / np.outer(sds, sds))
        positive = values > 1e-14 * values[-1]
        return sds[:, None] * vectors[:, positive] * np.sqrt(values[positive])

    def of_raw(self, layout: Layout, weights: Matrix) -> Matrix:
        """Turn weights on the raw coefficients into flat ones, for each reported predictor."""
        positions, mixed = layout.mixed_rows(self.centre)
        rows = weights.copy()
        rows[:, positions] = 0.0
        rows += weights[:, positions] @ mixed
        return self.padded(np.asarray(np.kron(self.contrasts, rows)))

    def padded(self, dense: Matrix) -> Matrix:
        """Return flat weights from those on the dense coefficients alone."""
        return np.pad(dense, ((0, 0), (0, len(self.mean) - dense.shape[1])))
