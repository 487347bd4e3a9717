"""The posterior of a stack's states at some of its levels, given the dense block.

It is a Markov chain over those levels. Once a pass of the filter has found it, a question costs
nothing for the other levels.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix
from linbayes.core.factors.kalman.stack import SeriesStack
from linbayes.core.linalg.chains import backwards, forwards, product, roots_and_inverses, transposed

_DETERMINED = 1e-11  # an eigenvalue of the states' correlations that is only the filter's rounding


@dataclass(frozen=True)
class KeptStates:
    """The states' moments, with the nodes first and the levels second."""

    levels: Indices  # sorted
    regressions: Array  # (nodes, levels, states, dense block): their mean falls as that rises
    covariances: Array  # (nodes, levels, states, states)
    with_earlier: Array  # their covariance with the states at the kept level before

    @staticmethod
    def of(series: SeriesStack, levels: Indices) -> KeptStates:
        through, count = series.filter_through(levels), len(levels)
        regressions = through.last_states(through.smoothed(series.columns))
        covariances, with_earlier = through.state_covariances()
        return KeptStates(
            levels,
            regressions[:, through.division.lasts[:count]],
            covariances[:, :count],
            with_earlier[:, :count],
        )

    def of_rows(self, levels: Indices, weights: Array) -> tuple[Array, Array]:
        """Return the regressions and the covariances of rows that each read two levels.

        `levels` is (2, rows), and the second is the first or the next. `weights` is
        (2, nodes, rows, predictors, states).
        """
        before, after = np.searchsorted(self.levels, levels)
        apart = np.flatnonzero(before != after)
        weights = np.broadcast_to(weights, (2, len(self.covariances), *weights.shape[2:]))
        first, second = weights[0] + weights[1], weights[1][:, apart]
        first[:, apart] = weights[0][:, apart]
        regressions = first @ self.regressions[:, before]
        covariances = first @ self.covariances[:, before] @ first.swapaxes(2, 3)
        after = after[apart]
        regressions[:, apart] += second @ self.regressions[:, after]
        mixed = second @ self.with_earlier[:, after] @ first[:, apart].swapaxes(2, 3)
        alone = second @ self.covariances[:, after] @ second.swapaxes(2, 3)
        covariances[:, apart] += alone + mixed + mixed.swapaxes(2, 3)
        return regressions, covariances

    @cached_property
    def _chain(self) -> tuple[Array, Array]:
        """The chain's transitions and its innovations' roots, as `linalg.chains` has them."""
        covariances, with_earlier = (
            np.moveaxis(part, 1, 3) for part in (self.covariances, self.with_earlier)
        )
        whiteners = np.roll(roots_and_inverses(covariances, _DETERMINED)[1], 1, axis=3)
        explained = product(with_earlier, transposed(whiteners))
        # Rounding in what is left is beside the whole variance, so that sets the scale.
        sds = np.sqrt(np.maximum(np.einsum("niil->nil", covariances), 0.0))
        left = covariances - product(explained, transposed(explained))
        return product(explained, whiteners), roots_and_inverses(left, sds=sds)[0]

    def offsets(self, node: int, dense_block: Matrix, normals: Array) -> Array:
        """Return the states for offsets of the dense block, and normals (any, states, levels)."""
        steps, roots = (part[node : node + 1] for part in self._chain)
        (deviations,) = forwards(steps, product(roots, normals.swapaxes(0, 1)[None]))
        return deviations.swapaxes(0, 1) - (self.regressions[node] @ dense_block.T).T

    def loadings(self, node: int, weights: Array) -> tuple[Matrix, Matrix]:
        """Apply the transpose of `offsets`. The first result is what the dense block loses."""
        steps, roots = (part[node : node + 1] for part in self._chain)
        (on_normals,) = product(transposed(roots), backwards(steps, weights.swapaxes(0, 1)[None]))
        lost = np.tensordot(weights, self.regressions[node], ((2, 1), (0, 1)))
        return lost, on_normals.swapaxes(0, 1).reshape(len(weights), -1)
