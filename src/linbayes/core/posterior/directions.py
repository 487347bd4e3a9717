"""This module finds coordinates that whiten a posterior, and changes its covariance in them.

A sandwich covariance is worked out in these coordinates. A root R of a covariance gives the
coefficients' offsets from their mean as R z, and "normals" are the standard normal z.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, or_one, row_squares
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.posterior.gaussian_mixture import GaussianMixture, Stretch
from linbayes.core.posterior.predictor import Predictor

_NEGLIGIBLE = 1e-9  # a singular value that counts as 0, in a root whose rows have length 1


def dispersion_loadings(
    predictor: Predictor, estimated: Vector | None, root: Matrix
) -> Vector | None:
    """Return the row that the log dispersion adds to this root of the coefficients' covariance.

    It has one more entry than the root has columns, for the part that is independent of them.
    `estimated` is a classical fit's own such row. The result is None where no single dispersion
    is learned.
    """
    posterior = predictor.as_mixture
    size = predictor.centred.size
    if estimated is not None:
        covariance = predictor.root[:, : len(estimated)] @ estimated
        variance = estimated @ estimated
    elif predictor.classical or posterior is None:
        return None
    else:
        logs = np.log(posterior.dispersions)
        logs -= posterior.weights @ logs
        covariance = (posterior.weights * logs) @ posterior.offsets.plain(size)
        variance = posterior.weights @ logs**2
    if not variance > 1e-20:
        return None
    shared = normals_for(root[:size], covariance)
    return np.append(shared, np.sqrt(max(float(variance - shared @ shared), 0.0)))


def normals_for(root: Matrix, offsets: Array) -> Array:
    """Return the shortest z with root @ z = offsets, whatever the units of the root's rows."""
    sds = or_one(np.sqrt(row_squares(root)))
    normals = np.linalg.lstsq(root / sds[:, None], (offsets.T / sds).T, rcond=_NEGLIGIBLE)[0]
    return np.asarray(normals, np.float64)


def _row_space(rows: Matrix, sizes: Vector) -> Matrix:
    """Return an orthonormal basis, by column, of the rows' span. `sizes` are their units."""
    _, values, axes = np.linalg.svd(rows / or_one(sizes)[:, None], full_matrices=False)
    return np.asarray(axes[values > _NEGLIGIBLE].T)


def symmetric_root(covariance: Matrix) -> Matrix:
    """Return the symmetric square root, which no rotation of the coordinates changes."""
    values, axes = np.linalg.eigh(covariance)
    values = np.where(values > 1e-13 * values.max(initial=0.0), values, 0.0)
    return np.asarray((axes * np.sqrt(values)) @ axes.T)


@dataclass(frozen=True)
class Directions:
    """Coordinates in which the dense coefficients and the log dispersion have unit covariance.

    A posterior's dispersion is fixed at each of its nodes, so there the first coordinate alone
    moves it. In a classical fit the last coordinate moves nothing else. `n_leading` counts the
    coordinates that a change of covariance must therefore keep apart from the rest.
    """

    predictor: Predictor
    root: Matrix  # (dense coefficients and then the log dispersion, coordinates)
    n_leading: int

    @staticmethod
    def of(predictor: Predictor, dispersion: Vector | None = None) -> Directions:
        """Return the directions of a predictor's posterior.

        `dispersion` is from `dispersion_loadings`, where it is to be a coordinate too.
        """
        root = np.pad(predictor.root, ((0, 1), (0, 0 if dispersion is None else 1)))
        if dispersion is None and predictor.as_mixture is None:
            return Directions(predictor, root, 0)
        root[-1] = 0.0 if dispersion is None else dispersion
        sizes = np.sqrt(row_squares(root))
        is_dispersion = np.arange(len(root)) == len(root) - 1
        leads = ~is_dispersion if predictor.classical or dispersion is None else is_dispersion
        leading = _row_space(root[leads], sizes[leads])
        remainder = root[~leads] - root[~leads] @ leading @ leading.T
        axes = np.hstack([leading, _row_space(remainder, sizes[~leads])])
        return Directions(predictor, root @ axes, leading.shape[1])

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.root.shape[1]

    @cached_property
    def effects(self) -> Coefficients:
        """The move of every coefficient along each direction.

        Group effects move by their conditional mean, given the dense coefficients' move.
        """
        posterior = self.predictor.as_mixture
        assert posterior is not None
        dense = self.root[:-1]
        if not posterior.structure.n_levels:
            return Coefficients.of_plain(dense.T)
        nodes = posterior.gaussians
        by_node = []
        for node, weight in enumerate(posterior.weights):
            normals = normals_for(nodes.plain_root(len(dense))[node], dense)
            moves = nodes.along(node, normals, dense.T)
            by_node.append(moves.scaled(np.full(self.size, weight)))
        return sum(by_node[1:], by_node[0])

    def flat(self, factors: Sequence[Array | float] | None = None) -> Matrix:
        """Return the directions as `Influence` takes them, one to a column.

        `factors` multiply each grouping's effects, by level.
        """
        posterior = self.predictor.as_mixture
        if posterior is None or not posterior.structure.n_levels:
            return self.root
        groups = posterior.by_grouping(self.effects)
        pairs = zip(groups, factors or [1.0] * len(groups), strict=True)
        levels = ((effects * factor).reshape(self.size, -1).T for effects, factor in pairs)
        return np.vstack([self.root[:-1], *levels, self.root[-1:]])

    def coordinates(self, offsets: Matrix) -> Matrix:
        """Return where some offsets, by column, lie in these coordinates."""
        return np.asarray(normals_for(self.root, offsets))

    def change_to(self, covariance: Matrix) -> Matrix:
        """Return a root of a covariance in these coordinates, which is block lower triangular.

        The blocks are the leading coordinates and the others, so the others never move the first.
        """
        head, tail = slice(self.n_leading), slice(self.n_leading, None)
        change = np.zeros_like(covariance)
        if self.n_leading:
            change[head, head] = symmetric_root(covariance[head, head])
            change[tail, head] = covariance[tail, head] @ np.linalg.pinv(change[head, head])
        conditional = covariance[tail, tail] - change[tail, head] @ change[tail, head].T
        change[tail, tail] = symmetric_root(conditional)
        return change

    def moved(self, posterior: GaussianMixture, steps: Matrix) -> GaussianMixture:
        """Move each node's mean, or all of them, by a row of steps in these coordinates."""
        mean = posterior.nodes.mean + self.effects.combined(steps)
        return replace(posterior, nodes=posterior.nodes.with_mean(mean))

    def stretched(self, posterior: GaussianMixture, change: Matrix, dof: float) -> GaussianMixture:
        """Return the posterior whose offsets are `change` times its own, in these coordinates."""
        size = len(self.root) - 1
        growth = change - np.eye(self.size)
        steps = growth @ self.coordinates(np.eye(size + 1))
        columns = posterior.structure.root_columns(self.effects)
        if self.predictor.classical:  # the dense coefficients are whole without the last coordinate
            head = slice(self.n_leading)
            by_dense = growth[head, head] @ normals_for(self.root[:-1, head], np.eye(size))
            stretch = Stretch(columns[:, head] @ by_dense, dof)
            return replace(posterior, stretch=stretch)
        logs = np.log(posterior.dispersions)
        offsets = np.column_stack([posterior.offsets.plain(size), logs - posterior.weights @ logs])
        dispersions = np.exp(logs + offsets @ steps.T @ self.root[-1])
        stretch = Stretch(columns @ steps[:, :-1], dof)
        moved = self.moved(posterior, offsets @ steps.T)
        return replace(moved, stretch=stretch, dispersions=dispersions)
