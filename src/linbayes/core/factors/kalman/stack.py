"""Several series on the same points as one process, and its posterior given the dense block.

The rows see only the readings f = Z x of the stacked states x = L u: one sum at each level, or one
for each class. So with S Sᵀ for the readings' information, the series' precision is

    A = I + BᵀB,    B = SᵀZ L,

and Woodbury's identity solves it by M = I + B Bᵀ, which Kalman's filter factors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from linbayes.common.arrays import EPS, Array, Indices, Mask, Matrix, Vector, or_one
from linbayes.core.factors.kalman.filter import KalmanFilter, Moves
from linbayes.core.factors.readings import Readings, States
from linbayes.core.linalg.chains import lagged
from linbayes.core.linalg.shared_blocks import outer_products
from linbayes.core.linalg.span_stack import block_product
from linbayes.core.linalg.stacks import Stack
from linbayes.core.priors.roots import LevelRoot
from linbayes.core.priors.series import SeriesRoot

# A level that curves upwards keeps this share of its curvature, but downwards. With none, its
# products with the dense block could not be written as S times a column.
_OF_UPWARD = 1e-6
_WEAK = 1e-7  # a share of the mean information, which would magnify rounding if it were divided by


class Pull(NamedTuple):
    """A gradient in u, written as Bᵀh + b.

    Woodbury's identity keeps all its digits for the first part, however precise the rows are.
    """

    on_readings: Array  # h: (nodes, levels, readings, 1)
    on_states: States | None = None  # b


class Solved(NamedTuple):
    """The solution of A move = a `Pull`."""

    move: States
    fitted: Array  # B move, in the shape of h

    @property
    def loadings(self) -> list[Matrix]:
        """Matrices with a row for each node, whose squares add up to moveᵀ A move."""
        return [part.reshape(len(part), -1) for part in (*self.move, self.fitted)]


@dataclass(frozen=True)
class SeriesStack:
    """The series' priors and the rows' information about them. One node of that serves for all."""

    roots: tuple[SeriesRoot, ...]
    readings: Readings
    scales: Array  # S: (nodes, levels, readings, readings)
    inverse_scales: Array  # which is 0 where nothing is seen
    columns: Array  # the dense block's products with the readings are S times these, by level

    @staticmethod
    def of(
        roots: Sequence[LevelRoot], readings: Readings, within: Array, coupling: Stack
    ) -> SeriesStack:
        """Make it from the readings' cross-products, with themselves and with the dense block."""
        blocks = np.moveaxis(within, 3, 1)
        if readings.count == 1:
            values, axes = blocks[..., 0], np.ones_like(blocks)
        else:
            values, axes = np.linalg.eigh(blocks)
        sds = np.sqrt(np.maximum(np.maximum(values, -_OF_UPWARD * values), EPS * values[..., -1:]))
        inverses = axes.swapaxes(2, 3) * ((sds > 0) / or_one(sds))[..., None]
        products = coupling.filled()
        products = products.reshape(*products.shape[:2], readings.count, -1).transpose(0, 3, 2, 1)
        series = cast("tuple[SeriesRoot, ...]", tuple(roots))
        scales = axes * sds[:, :, None]
        return SeriesStack(series, readings, scales, inverses, block_product(inverses, products))

    def take(self, nodes: Indices) -> SeriesStack:
        chosen = nodes if len(self.scales) > 1 else slice(None)
        of_rows = (part[chosen] for part in (self.scales, self.inverse_scales, self.columns))
        return SeriesStack(tuple(root.take(nodes) for root in self.roots), self.readings, *of_rows)

    @property
    def n_levels(self) -> int:
        return self.scales.shape[1]

    @cached_property
    def is_informed(self) -> Mask:
        """Which levels have enough information to divide by, in every reading and node."""
        values = (self.scales**2).sum(axis=2)
        return np.asarray(
            (values > _WEAK * values.mean(axis=(1, 2), keepdims=True)).all(axis=(0, 2))
        )

    @cached_property
    def _moves(self) -> Moves:
        gaps, gap_of = self.roots[0].distinct_gaps
        size = self.readings.matrix.shape[1]
        steps, noise = np.zeros((2, len(self.roots[0].values), len(gaps), size, size))
        for root, place in zip(self.roots, self.readings.places, strict=True):
            steps[:, :, place, place], innovations = root.by_gap
            noise[:, :, place, place] = innovations @ innovations.swapaxes(2, 3)
        return Moves(steps, noise, gap_of)

    def filter_through(self, levels: Indices) -> KalmanFilter:
        """Return the filter whose runs end at these sorted levels, and then at the last."""
        ends = np.union1d(levels, [self.n_levels - 1])
        return KalmanFilter.of(self._moves, self.readings.matrix, self.scales, ends)

    @cached_property
    def filter(self) -> KalmanFilter:
        return self.filter_through(np.zeros(0, np.intp))

    def schur(self, dense_block: Array) -> Array:
        """Return what the series leave of the dense block's information."""

        def gram(columns: Array) -> Array:
            flat = columns.reshape(len(columns), -1, columns.shape[3])
            return flat.swapaxes(1, 2) @ flat

        within_levels = dense_block - gram(self.columns)
        # The two cancel where each level has one row, and rounding must not go below 0.
        np.einsum("nii->ni", within_levels)[:] += 16 * EPS * np.einsum("nii->ni", dense_block)
        return within_levels + gram(self.filter.filtered(self.columns)[0])

    def effects(self, u: Sequence[Array]) -> States:
        """Return L u."""
        return tuple(root.effects(part) for root, part in zip(self.roots, u, strict=True))

    def in_coordinates(self, weights: Sequence[Array]) -> States:
        """Return Lᵀw."""
        return tuple(
            root.transposed_times(part.reshape(len(part), -1, 1)).reshape(-1, *part.shape[1:])
            for root, part in zip(self.roots, weights, strict=True)
        )

    def pull(self, gradient: Sequence[Array], at: Sequence[Array] | None = None) -> Pull:
        """Return Lᵀg - u, for a gradient g in the states. `at` is u, and None means 0."""
        on_readings = gradient[0][:, self.readings.firsts] * self.is_informed
        rest = list(map(np.subtract, gradient, self.readings.spread(on_readings)))
        on_states = self.in_coordinates(rest) if any(map(np.any, rest)) else None
        if at is not None:
            on_states = tuple(map(np.subtract, on_states or [0.0] * len(at), at))
        return Pull(block_product(self.inverse_scales, _by_level(on_readings)), on_states)

    def given(self, pull: Pull, dense_block: Matrix) -> Pull:
        """Return what is left of a pull once the dense block of β has made these moves."""
        count, n_levels, n_readings, width = self.columns.shape
        taken = self.columns.reshape(count, -1, width) @ dense_block[:, :, None]
        return Pull(pull.on_readings - taken.reshape(-1, n_levels, n_readings, 1), pull.on_states)

    def on_dense_block(self, fitted: Array) -> Matrix:
        """Return the gradient that the dense block loses to a move, given B times that move."""
        count, _, _, width = self.columns.shape
        return (fitted.reshape(len(fitted), 1, -1) @ self.columns.reshape(count, -1, width))[:, 0]

    def fitted(self, on_readings: Array) -> Array:
        """Return B A⁻¹Bᵀh, which needs none of the states."""
        return on_readings - self.filter.residuals(on_readings)

    def solved(self, pull: Pull) -> Solved:
        """Return the move A⁻¹(Bᵀh + b), which is b + BᵀM⁻¹(h - B b)."""
        misses, start = pull
        if start is not None:
            read = _by_level(self.readings.of(self.effects(start)))
            misses = misses - block_product(self.scales.swapaxes(2, 3), read)
        residuals = self.filter.residuals(misses)
        weights = block_product(self.scales, residuals)[..., 0].swapaxes(1, 2)
        move = self.in_coordinates(self.readings.spread(weights))
        move = move if start is None else tuple(map(np.add, move, start))
        return Solved(move, pull.on_readings - residuals)

    def random_pull(self, n: int, rng: np.random.Generator) -> Pull:
        """Draw pulls whose covariance is A, so that their solutions have the covariance A⁻¹."""
        shapes = ((n, z.shape[1], self.n_levels) for z in self.readings.matrices)
        on_states = tuple(map(rng.standard_normal, shapes))
        return Pull(rng.standard_normal((n, self.n_levels, self.readings.count, 1)), on_states)

    @cached_property
    def reading_moments(self) -> tuple[Array, Array]:
        """The regression of informed levels' readings on the dense block, and their covariance.

        Their mean falls by the first as that block rises.
        """
        inverses = self.inverse_scales.swapaxes(2, 3)
        left = np.eye(self.readings.count) - self.filter.level_precisions()
        covariances = block_product(inverses, block_product(left, self.inverse_scales))
        return block_product(inverses, self.fitted(self.columns)), covariances

    def evidence_gradients(self, means: Sequence[Array], dense_root: Array) -> list[Array]:
        """Return the log evidence's gradient in each root's parameters, by Fisher's identity.

        The posterior moments of each series' u are those of its mean, plus its covariance. The
        filter's own gradient in T and V gives the second part.
        """
        count, n_levels, n_readings, width = self.columns.shape
        columns = self.columns.reshape(count, -1, width) @ dense_root
        in_steps, in_noise = self.filter.gradients(
            columns.reshape(len(columns), n_levels, n_readings, dense_root.shape[2])
        )
        gaps, gap_of = self.roots[0].distinct_gaps
        gradients = []
        for root, place, u in zip(self.roots, self.readings.places, means, strict=True):
            innovations = root.by_gap[1].swapaxes(2, 3)
            excess = 2 * innovations @ in_noise[:, :, place, place] @ root.by_gap[1]
            excess += outer_products(gap_of, len(gaps), u, u)
            with_earlier = innovations @ in_steps[:, :, place, place]
            with_earlier += outer_products(gap_of, len(gaps), u, lagged(root.effects(u)))
            gradients.append(root.gradient_by_gap(excess, with_earlier))
        return gradients


def squared_lengths(parts: Sequence[Matrix]) -> Vector:
    return np.asarray(sum(np.einsum("ni,ni->n", part, part) for part in parts))


def _by_level(values: Array) -> Array:
    """Reshape (nodes, readings, levels) to (nodes, levels, readings, 1)."""
    return values.swapaxes(1, 2)[..., None]
