"""A posterior whose components share one basis, as those of all the closed forms do."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, affine, dense, row_squares
from linbayes.core.integration.mixture import Mixture, t_variance
from linbayes.core.linalg.span import OUTSIDE, Span
from linbayes.core.posterior.components import VarianceComponents, of_estimated_noise
from linbayes.core.posterior.imputations import Imputations, RubinsRules, allowing_for_imputations
from linbayes.core.summaries.blocks import Block
from linbayes.core.summaries.layout import Layout

if TYPE_CHECKING:
    from linbayes.core.posterior.posterior import Posterior

_MOST_POOLED = 1000  # coordinates, past which pooling's Cholesky factor costs more than it saves


@dataclass(frozen=True)
class NullSpace:
    """The directions among the slopes that the data says nothing about."""

    scale: Vector  # slopes = scale * standardised slopes
    seen: Matrix  # orthonormal columns that span the other directions, in standardised slopes
    variances: Vector | None  # the prior's, in each component; None where there is no prior

    @staticmethod
    def beyond(span: Span, weight: float) -> NullSpace | None:
        """Return the directions outside a design's span, with no prior. It is None at full rank."""
        if span.directions is None:
            return None
        return NullSpace(math.sqrt(weight) / span.scale, span.directions, None)

    def outside(self, slopes: Matrix) -> tuple[Matrix, Matrix]:
        """Standardise weights on the slopes, and return those and their part outside the span."""
        whole = slopes[:, : len(self.scale)] * self.scale
        return whole, whole - whole @ self.seen @ self.seen.T


@dataclass(frozen=True)
class SharedBasis:
    """A `Posterior` with [value at the centre, slopes] = mean + basis @ z, for a t mixture z.

    In each component the coordinates of z are independent, given the noise. Components are the
    nodes of the one variance that is integrated numerically; least squares and conjugate models
    have one. `offsets` and `variances` are the means and the squared scales of z.
    """

    basis: Matrix
    weights: Vector
    offsets: Matrix  # (components, coordinates)
    variances: Matrix
    dispersions: Vector
    dof: float
    null_space: NullSpace | None = None
    imputations: Imputations | None = None  # with them, `dof` is the least of any coefficient's

    as_mixture = None
    has_large_root = False

    @staticmethod
    def single(
        basis: Matrix, noise: float, dof: float, null_space: NullSpace | None = None
    ) -> SharedBasis:
        """Return one t distribution, whose scale matrix is noise * basis @ basis.T."""
        size = (1, basis.shape[1])
        return SharedBasis(
            basis,
            np.ones(1),
            np.zeros(size),
            np.full(size, noise),
            np.array([noise]),
            dof,
            null_space,
        )

    def with_columns(self, columns: Matrix, variance: float = 1.0) -> SharedBasis:
        """Return the same with more coordinates, which every component gives this variance."""
        padding = (0, 0), (0, columns.shape[1])
        return replace(
            self,
            basis=np.hstack([self.basis, columns]),
            offsets=np.pad(self.offsets, padding),
            variances=np.pad(self.variances, padding, constant_values=variance),
        )

    @cached_property
    def imputed_pair(self) -> tuple[SharedBasis, SharedBasis]:
        """The posterior without `imputations`, and the same with their covariance added again."""
        assert self.imputations is not None
        pooled = replace(self, imputations=None, dof=self.imputations.complete_dof)
        return pooled, pooled.with_columns(self.imputations.root)

    def with_imputations(self, posteriors: Sequence[Posterior], rubin: RubinsRules) -> SharedBasis:
        """Widen this imputation's posterior to the covariance of Rubin's rules."""
        if not rubin.classical:  # there the covariance is the t's, which exceeds its scale matrix
            widened = self.with_columns(rubin.further, 1 / t_variance(self.dof))
            return replace(widened, dispersions=rubin.dispersions)
        return replace(
            self.with_columns(rubin.further),
            dispersions=rubin.dispersions,
            dof=rubin.least_dof(self.dof),
            imputations=Imputations(rubin.between, self.dof),
        )

    @property
    def sigma(self) -> float:
        """The root of the mean dispersion."""
        return math.sqrt(self.weights @ self.dispersions)

    @cached_property
    def pooled(self) -> SharedBasis:
        """A single component with the same covariance, which is all that an sd needs."""
        if len(self.weights) == 1 or self.basis.shape[1] > _MOST_POOLED or self.dof <= 2:
            return self
        between = (self.offsets.T * self.weights) @ self.offsets / t_variance(self.dof)
        root = np.linalg.cholesky(np.diag(self.weights @ self.variances) + between)
        null_space = self.null_space
        if null_space is not None and null_space.variances is not None:
            null_space = NullSpace(
                null_space.scale, null_space.seen, np.array([self.weights @ null_space.variances])
            )
        return SharedBasis.single(
            self.basis @ root / self.sigma, self.sigma**2, self.dof, null_space
        )

    def root(self, *, classical: bool) -> Matrix:
        """Return a root of the mixture's covariance, or with `classical`, of a t's scale matrix."""
        inflation = 1.0 if classical else t_variance(self.dof)
        within = self.basis * np.sqrt(inflation * (self.weights @ self.variances))
        pieces = [within, self.basis @ (self.offsets.T * np.sqrt(self.weights))]
        if (null_space := self.null_space) is not None and null_space.variances is not None:
            outside = np.eye(len(null_space.scale)) - null_space.seen @ null_space.seen.T
            sd = null_space.scale * np.sqrt(inflation * (self.weights @ null_space.variances))
            pieces.append(np.pad(sd[:, None] * outside, ((1, 0), (0, 0))))
        return np.hstack(pieces)

    def group_eta(self, rows: Block) -> float:
        return 0.0

    @allowing_for_imputations
    def of_rows(self, rows: Block, centre: Vector) -> Mixture:
        """Return the distribution of each row's linear predictor about its mean."""
        if self.null_space is None:
            return self._mixture(affine(rows.x, centre, self.basis))
        return self._of_sums(np.ones(len(rows)), dense(rows.x) - centre)

    @property
    def level_means(self) -> list[Matrix]:
        return []

    @allowing_for_imputations
    def of_sums(self, dense: Matrix, groups: Sequence[Array]) -> Mixture:
        """Return the distribution of each weighted sum of the coefficients about its mean."""
        return self._of_sums(dense[:, 0], dense[:, 1:])

    def draw_with_levels(
        self, n: int, rng: np.random.Generator, n_levels: Sequence[int]
    ) -> tuple[list[Array], VarianceComponents]:
        """Draw offsets from the mean, one draw to a row. There are no groups to draw."""
        offsets, dispersions = self.draw(n, rng)
        return [offsets.T], VarianceComponents(dispersions)

    def estimated_components(self) -> VarianceComponents:
        """Return the estimate of the dispersion, and that plus its standard error."""
        return of_estimated_noise(self.dispersions[0], self.dof)

    def _of_sums(self, constant: Vector, centred: Matrix) -> Mixture:
        """Return the distribution of constant * (value at the centre) + centred @ slopes."""
        z = centred @ self.basis[1:] + np.outer(constant, self.basis[0])
        if self.null_space is None:
            return self._mixture(z)
        standardised = centred * self.null_space.scale
        whole = row_squares(standardised)
        outside = whole - row_squares(standardised @ self.null_space.seen)
        return self._mixture(z, outside, whole + constant**2)

    @allowing_for_imputations
    def of_coefficients(self, layout: Layout, centre: Vector) -> Mixture:
        """Return the distribution of each raw coefficient about its mean."""
        if self.null_space is None:
            mixture = self._mixture(self.basis)
        else:
            whole = np.append(0.0, self.null_space.scale**2)
            outside = whole * np.append(0.0, 1 - row_squares(self.null_space.seen))
            mixture = self._mixture(self.basis, outside, whole)
        positions, rows = layout.mixed_rows(centre)
        mixed = self._of_sums(rows[:, 0], rows[:, 1:])
        mixture.offsets[positions], mixture.squares[positions] = mixed.offsets, mixed.squares
        return mixture

    def _mixture(
        self, z: Matrix, outside: Vector | None = None, whole: Vector | None = None
    ) -> Mixture:
        """Return the distribution of sums whose loadings on the coordinates are the rows of z.

        `outside` and `whole` are each sum's squared length in the null space, and in all. A sum
        that reaches the null space takes the prior's variance there, or NaN if there is no prior.
        """
        if len(self.weights) == 1:
            squares = (np.square(z) @ self.variances[0])[:, None]
            offsets = np.zeros_like(squares)
        else:
            # By component in memory, so that sums over them run along the rows.
            offsets, squares = (self.offsets @ z.T).T, (self.variances @ np.square(z).T).T
        if self.null_space is not None and outside is not None and whole is not None:
            if self.null_space.variances is None:
                squares[outside > OUTSIDE * whole] = np.nan
            else:
                squares += np.outer(
                    np.where(outside > 1e-13 * whole, outside, 0.0), self.null_space.variances
                )
        return Mixture(self.weights, offsets, squares, self.dof)

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Array, Vector]:
        """Draw offsets of the coefficients, one draw to a column, and their dispersions."""
        nodes = rng.choice(len(self.weights), size=n, p=self.weights)
        t_factor = np.ones(n)
        if math.isfinite(self.dof):
            t_factor = np.sqrt(self.dof / rng.chisquare(self.dof, n))
        z = rng.standard_normal((n, self.basis.shape[1])) * np.sqrt(self.variances[nodes])
        draws = self.basis @ (self.offsets[nodes] + z * t_factor[:, None]).T
        if self.null_space is not None and self.null_space.variances is not None:
            in_null_space = rng.standard_normal((len(self.null_space.scale), n))
            in_null_space -= self.null_space.seen @ (self.null_space.seen.T @ in_null_space)
            sd = t_factor * np.sqrt(self.null_space.variances[nodes])
            draws[1:] += self.null_space.scale[:, None] * in_null_space * sd
        return draws, t_factor**2 * self.dispersions[nodes]
