"""Directions of the coefficients that whiten a posterior, and its stretch along them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.linalg.arrays import Array, Matrix, Vector, or_one, row_squares
from linbayes.core.posterior.factored import Factored, Stretch
from linbayes.core.posterior.predictor import Predictor

_NEGLIGIBLE = 1e-9  # a singular value of a root whose rows have length 1


def dispersion_loadings(
    predictor: Predictor, estimated: Vector | None, root: Matrix
) -> Vector | None:
    """Return how the log dispersion loads on the normals of this root, and then on one more.

    `estimated` is a classical fit's own such row. The result is None where no single dispersion
    is learned.
    """
    posterior, size = predictor.posterior, predictor.centred.size
    if estimated is not None:
        covariance = predictor.root[:, : len(estimated)] @ estimated
        variance = estimated @ estimated
    elif predictor.classical or not isinstance(posterior, Factored):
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
    """Return the shortest normals that a root takes to these offsets, in any units."""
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
        if dispersion is None and not isinstance(predictor.posterior, Factored):
            return Directions(predictor, root, 0)
        root[-1] = 0.0 if dispersion is None else dispersion
        sizes, last = np.sqrt(row_squares(root)), np.arange(len(root)) == len(root) - 1
        first = ~last if predictor.classical or dispersion is None else last
        leading = _row_space(root[first], sizes[first])
        rest = root[~first] - root[~first] @ leading @ leading.T
        axes = np.hstack([leading, _row_space(rest, sizes[~first])])
        return Directions(predictor, root @ axes, leading.shape[1])

    @property
    def size(self) -> int:
        return self.root.shape[1]

    @cached_property
    def effects(self) -> Coefficients:
        """The mean move of every coefficient, group effects included, along each direction."""
        posterior, dense = self.predictor.posterior, self.root[:-1]
        assert isinstance(posterior, Factored)
        if not posterior.structure.n_levels:
            return Coefficients.of_plain(dense.T)
        nodes, by_node = posterior.gaussians, []
        for node, weight in enumerate(posterior.weights):
            normals = normals_for(nodes.plain_root(len(dense))[node], dense)
            moves = nodes.along(node, normals, dense.T)
            by_node.append(moves.scaled(np.full(self.size, weight)))
        return sum(by_node[1:], by_node[0])

    def flat(self, factors: Sequence[Array | float] | None = None) -> Matrix:
        """Return the directions as `Influence` takes them, one to a column.

        `factors` multiply each grouping's effects, by level.
        """
        posterior = self.predictor.posterior
        if not isinstance(posterior, Factored) or not posterior.structure.n_levels:
            return self.root
        groups = posterior.by_grouping(self.effects)
        pairs = zip(groups, factors or [1.0] * len(groups), strict=True)
        levels = ((effects * factor).reshape(self.size, -1).T for effects, factor in pairs)
        return np.vstack([self.root[:-1], *levels, self.root[-1:]])

    def coordinates(self, offsets: Matrix) -> Matrix:
        """Return where some offsets, by column, lie in these coordinates."""
        return np.asarray(normals_for(self.root, offsets))

    def change_to(self, covariance: Matrix) -> Matrix:
        """Return the root of a covariance that keeps the leading coordinates apart."""
        head, tail = slice(self.n_leading), slice(self.n_leading, None)
        change = np.zeros_like(covariance)
        if self.n_leading:
            change[head, head] = symmetric_root(covariance[head, head])
            change[tail, head] = covariance[tail, head] @ np.linalg.pinv(change[head, head])
        rest = covariance[tail, tail] - change[tail, head] @ change[tail, head].T
        change[tail, tail] = symmetric_root(rest)
        return change

    def moved(self, posterior: Factored, steps: Matrix) -> Factored:
        """Move each node's mean, or all of them, by a row of steps in these coordinates."""
        mean = posterior.nodes.mean + self.effects.combined(steps)
        return replace(posterior, nodes=posterior.nodes.with_mean(mean))

    def stretched(self, posterior: Factored, change: Matrix, dof: float) -> Factored:
        """Return the posterior whose offsets are `change` times its own, in these coordinates."""
        size, growth = len(self.root) - 1, change - np.eye(self.size)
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
