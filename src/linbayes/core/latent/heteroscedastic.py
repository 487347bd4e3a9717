"""A formula for the log of a Gaussian response's sd, whose slopes REML takes as hyperparameters.

Given the slopes, it only weights the rows. So the restricted likelihood stays exact, as in nlme.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.common.arrays import Matrix, Vector, affine, capped_exp, row_squares
from linbayes.core.factors.level_sums import sum_levels_in
from linbayes.core.factors.protocol import Gaussians, Information
from linbayes.core.factors.structure import Structure
from linbayes.core.integration.mode import Mode
from linbayes.core.latent.gaussian_evidence import GaussianRows
from linbayes.core.priors.learned import PredictorPrior
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import SeparationError

_MOST_UNEVEN = 1e6  # a ratio of two rows' σ, past which sums of squares lose the noisier


@dataclass(frozen=True)
class NoiseColumns:
    """The columns z = (x - centre) @ basis, which are uncorrelated and of unit variance.

    A row's log σ, less the mean over the rows, is z @ slopes.
    """

    centre: Vector
    basis: Matrix

    def of(self, rows: Block) -> Matrix:
        assert rows.noise is not None
        return affine(rows.noise.read(), self.centre, np.pad(self.basis, ((1, 0), (0, 0))))

    def reaches(self, slopes: Vector, block: Block) -> Vector:
        """Return how far log σ goes below its mean in these rows, and how far above."""
        logs = np.concatenate([self.of(rows) @ slopes for rows in block.pieces()])
        return np.array([-logs.min(), logs.max()])

    def reweighted(self, slopes: Vector, rows: Block) -> Block:
        return replace(rows, weight=rows.weighted(capped_exp(-2 * self.of(rows) @ slopes)))

    def by_squared_changes(self, axes: Matrix, rows: Block) -> Block:
        """Weight each row by the squared changes in its log σ² along these columns of moves."""
        squares = row_squares(2 * self.of(rows) @ axes)
        return replace(rows, weight=rows.weighted(np.maximum(squares, 1e-100)))


@dataclass(frozen=True)
class Heteroscedastic:
    """The `Noise` of a formula, which passes over the rows at each value of the slopes."""

    source: Source
    columns: NoiseColumns

    @property
    def n_slopes(self) -> int:
        return self.columns.basis.shape[1]

    def summed(self, slopes: Vector, prior: PredictorPrior, structure: Structure) -> GaussianRows:
        """Return the rows' sums under the weights that these slopes give."""
        sums = sum_levels_in(self.source.map(partial(self.columns.reweighted, slopes)), structure)
        sums = sums.about(np.append(prior.shift, prior.dense.mean[0]), sums.structure)
        return GaussianRows.of_sums(sums, np.append(0.0, prior.dense.mean[1:]))

    def log_determinant(self, slopes: Vector) -> float:
        return 0.0  # as the columns have a mean of 0

    def information(self, slopes: Vector, dof: float) -> Matrix:
        return 2 * dof * np.eye(len(slopes))  # as is expected where leverages are even

    def second_order(
        self, slopes: Vector, axes: Matrix, prior: PredictorPrior, structure: Structure
    ) -> Information:
        source = self.source.map(partial(self.columns.by_squared_changes, axes))
        return replace(self, source=source).summed(slopes, prior, structure).sites.cross

    def gradient(
        self,
        slopes: Vector,
        prior: PredictorPrior,
        structure: Structure,
        gaussians: Gaussians,
        sigma: float,
    ) -> Vector:
        """Return the restricted likelihood's gradient in the slopes, which is Σ z (r² + h - 1).

        Here r is a row's residual over its own σ, and h its leverage. `gaussians` are for a σ of 1.
        """
        fitted = _Fitted(structure, prior.shift, prior.dense.mean, gaussians, sigma)
        return self.source.total(partial(_gradient, self.columns, slopes, fitted))[0]

    def require_determined(self, mode: Mode) -> None:
        """Refuse a noise that has run to zero in some rows, whose weight then swamps the rest."""
        slopes = mode.point[: self.n_slopes]
        reaches = self.source.fold(partial(self.columns.reaches, slopes), _farther)
        if reaches.sum() > math.log(_MOST_UNEVEN):
            raise SeparationError(
                f"The formula fits {self.source.layout.outcomes[0]} exactly, or nearly so, in "
                "some rows that noise= gives a spread of their own, so reml has no finite estimate "
                "for its log. Leave those rows out, shorten noise=, or use bayes-linear."
            )


@dataclass(frozen=True)
class _Fitted:
    """A fit of the mean, in the form that travels to the rows."""

    structure: Structure
    shift: Vector
    prior_mean: Vector
    gaussians: Gaussians
    sigma: float

    def mean_squares(self, rows: Block) -> Vector:
        """Return the posterior mean of each row's squared error, over σ²."""
        arranged = self.structure.arranged(rows, self.shift)
        eta = self.gaussians.mean.eta(arranged)[0]
        eta += arranged.x[:, : len(self.prior_mean)] @ self.prior_mean
        return ((rows.y[:, 0] - eta) / self.sigma) ** 2 + self.gaussians.variances(arranged)[0]


def _gradient(
    columns: NoiseColumns, slopes: Vector, fitted: _Fitted, block: Block
) -> tuple[Vector]:
    """Return one block's part of `Heteroscedastic.gradient`."""
    total = np.zeros(len(slopes))
    for rows in block.pieces():
        # The columns have a mean of 0, so the ones add up to nothing.
        squares = columns.reweighted(slopes, rows).weighted(fitted.mean_squares(rows))
        total += squares @ columns.of(rows)
    return (total,)


def _farther(first: Vector, second: Vector) -> Vector:
    return np.maximum(first, second)
