"""The posterior Gaussians of a dense block and a stack of series."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, row_squares, runs
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.dense_block import DenseBlockGaussians
from linbayes.core.factors.kalman.filter import SPAN
from linbayes.core.factors.kalman.stack import Pull, SeriesStack
from linbayes.core.factors.kalman.states import KeptStates
from linbayes.core.factors.kept_levels import KeptLevels
from linbayes.core.factors.owners import Owners
from linbayes.core.factors.readings import States
from linbayes.core.factors.structure import Structure
from linbayes.core.summaries.blocks import Block

_MOST_CELLS = 2**21  # in one array of the states' covariances, unless the filter itself has more


@dataclass(frozen=True)
class StackGaussians(DenseBlockGaussians):
    """The `Gaussians` of a Kalman factor. That protocol says what the public methods return."""

    series: SeriesStack
    sigma: Vector  # multiplies the states' sds given the dense block, by node
    kept: tuple[Indices, ...]  # by series: the levels of the stack that its own stand for
    # The states that were last asked about. Forecasts ask about the same ones again and again.
    _latest: list[KeptStates] = field(default_factory=list, compare=False)

    @staticmethod
    def of(mean: Coefficients, root: Array, series: SeriesStack) -> StackGaussians:
        every = (np.arange(series.n_levels),) * len(series.roots)
        return StackGaussians(mean, root, series, np.ones(len(root)), every)

    def widened(self, sigma: Vector) -> StackGaussians:
        return replace(self, root=self.root * sigma[:, None, None], sigma=self.sigma * sigma)

    def further_root_for(
        self, gaps: Coefficients, weights: Vector, n_plain: int
    ) -> tuple[Matrix, tuple[float, ...]]:
        """Return exact columns for the dense block's effects, and one factor for all the series."""
        by_node = np.einsum("nlii->n", self.series.reading_moments[1]) * self.sigma**2
        within = float(weights @ by_node[: len(weights)])
        between = (self.series.readings.of(gaps.level_blocks) ** 2).sum()
        factor = math.sqrt(1 + between / within) if within > 0 else 1.0
        return self._further_columns(gaps, n_plain), (factor,)

    def with_further(self, columns: Matrix, level_factors: tuple[float, ...]) -> StackGaussians:
        return replace(self, root=self._root_after(columns), sigma=self.sigma * level_factors[0])

    def of_levels(self, kept: KeptLevels) -> StackGaussians:
        levels = tuple(map(np.take, self.kept, kept.levels.values()))
        return replace(self, mean=kept.coefficients(self.mean), kept=levels)

    @property
    def _n_states(self) -> int:
        return self.series.readings.matrix.shape[1]

    @property
    def _most_levels(self) -> int:
        """The number of levels whose states' covariances may be held at once."""
        by_memory = _MOST_CELLS // (self.n_nodes * self._n_states**2)
        return max(by_memory, self.series.n_levels // SPAN, 4)

    def _states(self, levels: Indices) -> KeptStates:
        """Return the states at these sorted levels, and at no others."""
        for states in list(self._latest):
            if np.array_equal(states.levels, levels):
                return states
        states = KeptStates.of(self.series, levels)
        self._latest[:] = [states]
        return states

    def variances(self, rows: Block) -> Matrix:
        def of_piece(piece: Block) -> Matrix:
            shared, independent = self.loadings(piece, slice(None))
            return row_squares(shared) + independent

        pieces = rows.pieces(2**21, width=self.n_nodes * (self.root.shape[2] + 1))
        return np.hstack([np.zeros((self.n_nodes, 0)), *map(of_piece, pieces)])

    def loadings(self, rows: Block, columns: slice | Indices) -> tuple[Array, Matrix | float]:
        regressions, covariances = self._moments([rows])
        shared = self._dense_loadings(rows, columns) - regressions[:, :, 0] @ self.root
        return shared, np.maximum(covariances[:, :, 0, 0], 0.0)

    def covariances(self, rows: Block, owners: Owners) -> Array:
        by_predictor = [owners.rows_of(rows, predictor) for predictor in range(len(owners.columns))]
        regressions, covariances = self._moments(by_predictor)
        shared = np.stack(list(map(self._dense_loadings, by_predictor, owners.columns)), axis=2)
        flat = regressions.reshape(self.n_nodes, -1, regressions.shape[3])
        shared -= (flat @ self.root).reshape(shared.shape)
        return shared @ shared.swapaxes(2, 3) + covariances

    def _moments(self, by_predictor: Sequence[Block]) -> tuple[Array, Array]:
        """Return how the series' part of each predictor falls as the dense block rises.

        Its shape is (nodes, rows, predictors, dense block). The second result is the covariance of
        those parts, given that block.
        """
        readings, count = self.series.readings, len(by_predictor)
        levels, weights, is_new = self._seen_levels(by_predictor)
        on_readings = weights[:, :, readings.firsts]
        is_plain = (weights == on_readings @ readings.matrix).all(axis=(1, 2)) & ~is_new
        is_plain &= self.series.is_informed[levels] | ~on_readings.any(axis=(1, 2))
        regressions = np.empty((self.n_nodes, len(levels), count, self.root.shape[1]))
        covariances = np.empty((self.n_nodes, len(levels), count, count))
        if is_plain.any():  # the rows of a fit read their levels as the filter does
            regression, covariance = (part.take(levels, 1) for part in self.series.reading_moments)
            regressions = np.einsum("rja,nrac->nrjc", on_readings, regression)
            covariances = np.einsum("rja,nrab,rkb->nrjk", on_readings, covariance, on_readings)
        others = np.flatnonzero(~is_plain)
        for chosen in runs(others[np.argsort(levels[others], kind="stable")], self._most_levels):
            pairs, by_side = self._both_sides(by_predictor, chosen, levels[chosen], weights[chosen])
            states = self._states(np.unique(pairs))
            regressions[:, chosen], covariances[:, chosen] = states.of_rows(pairs, by_side)
        return regressions, covariances * self.sigma[:, None, None, None] ** 2

    def _seen_levels(self, by_predictor: Sequence[Block]) -> tuple[Indices, Array, Mask]:
        """Return each row's level, its weights (rows, predictors, states), and whether it is new.

        A row is at one point in all the series that it reads. A new row's level is the one before.
        """
        n_rows = len(by_predictor[0])
        levels, is_new = np.zeros(n_rows, np.intp), np.zeros(n_rows, dtype=bool)
        weights = np.zeros((n_rows, len(by_predictor), self._n_states))
        for predictor, rows in enumerate(by_predictor):
            series = zip(rows.groups, self.kept, self.series.readings.places, strict=False)
            for group, kept, place in series:
                weights[:, predictor, place] = group.z
                levels = np.where(group.z.any(axis=1), kept[group.codes], levels)
            for near in (near for near in rows.between if near.starts is None):
                follows = near.weights.any(axis=(0, 1, 2))
                levels = np.where(follows, self.kept[near.block][near.levels[0]], levels)
                is_new |= follows
        return levels, weights, is_new

    def _both_sides(
        self, by_predictor: Sequence[Block], chosen: Indices, levels: Indices, weights: Array
    ) -> tuple[Indices, Array]:
        """Add the seen points around any new ones, for the arguments of `KeptStates.of_rows`."""
        pairs = np.array([levels, levels])
        by_side = np.zeros((2, self.n_nodes, *weights.shape))
        by_side[0] = weights
        for predictor, rows in enumerate(by_predictor):
            for near in (near[chosen] for near in rows.between if near.starts is None):
                follows = near.weights.any(axis=(0, 1, 2))
                pairs[1] = np.where(follows, self.kept[near.block][near.levels[1]], pairs[1])
                place = self.series.readings.places[near.block]
                by_side[:, :, :, predictor, place] += near.weights.swapaxes(2, 3)
        return pairs, by_side

    @cached_property
    def _few_states(self) -> KeptStates | None:
        """The states at its own levels, if they are so few that a shorter chain saves work."""
        levels = reduce(np.union1d, self.kept)
        is_few = len(levels) <= min(self._most_levels, self.series.n_levels // 4)
        return self._states(levels) if is_few else None

    def _stacked(self, weights: Sequence[Array], levels: Indices) -> Array:
        """Lay each series' values out at some sorted levels, which include its own."""
        stacked = np.zeros((len(weights[0]), self._n_states, len(levels)))
        for part, kept, place in zip(weights, self.kept, self.series.readings.places, strict=True):
            stacked[:, place, np.searchsorted(levels, kept)] = part
        return stacked

    def sum_loadings(self, node: int, weights: Coefficients) -> list[Matrix]:
        on_levels: list[Matrix] = []
        lost: Matrix | float = 0.0
        if not any(map(np.any, weights.level_blocks)):
            pass
        elif (states := self._few_states) is not None:
            lost, *on_levels = states.loadings(
                node, self._stacked(weights.level_blocks, states.levels)
            )
        else:
            series = self.series.take(np.array([node]))
            stacked = self._stacked(weights.level_blocks, np.arange(series.n_levels))
            solved = series.solved(series.pull(series.readings.split(stacked)))
            lost, on_levels = series.on_dense_block(solved.fitted), solved.loadings
        on_dense = (weights.dense_block - lost) @ self.root[node]
        return [on_dense, *(self.sigma[node] * part for part in on_levels)]

    def _offsets(self, node: int, dense_block: Matrix, rng: np.random.Generator | None) -> States:
        """Draw the states' offsets given the dense block's, or without `rng` give their mean."""
        n, sigma, readings = len(dense_block), self.sigma[node], self.series.readings
        if (states := self._few_states) is not None:
            levels, shape = states.levels, (n, self._n_states, len(states.levels))
            normals = np.zeros(shape) if rng is None else sigma * rng.standard_normal(shape)
            offsets = readings.split(states.offsets(node, dense_block, normals))
        else:
            series = self.series.take(np.array([node]))
            levels, pull = np.arange(series.n_levels), Pull(np.zeros(1))
            if rng is not None:
                on_readings, on_states = series.random_pull(n, rng)
                pull = Pull(sigma * on_readings, tuple(sigma * part for part in on_states or ()))
            offsets = series.effects(series.solved(series.given(pull, dense_block)).move)
        return tuple(
            part if len(kept) == len(levels) else part[..., np.searchsorted(levels, kept)]
            for part, kept in zip(offsets, self.kept, strict=True)
        )

    def draws(self, node: int, n: int, rng: np.random.Generator) -> Coefficients:
        dense_block = rng.standard_normal((n, self.root.shape[2])) @ self.root[node].T
        offsets = Coefficients(dense_block, self._offsets(node, dense_block, rng))
        return offsets + self.mean.take(np.array([node]))

    def along(self, node: int, normals: Matrix, plain: Matrix) -> Coefficients:
        dense_block = (self.root[node] @ normals).T
        dense_block[:, : plain.shape[1]] = plain
        return Coefficients(dense_block, self._offsets(node, dense_block, None))

    def level_loadings(self) -> tuple[Array, Matrix]:
        raise TypeError("a series is no random intercept")

    def rough_variances(self, structure: Structure, grouping: int) -> Matrix:
        variances = row_squares(self.root[0, structure.dense_places[grouping]])
        return variances.reshape(-1, structure.n_levels[grouping])
