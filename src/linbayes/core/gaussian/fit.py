"""Gaussian classes: each a mean and a triangular factor of its covariance."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from linbayes.core.arrays import (
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    column_norms,
    dense,
    log_softmax,
    row_squares,
)
from linbayes.core.blocks import map_rows
from linbayes.core.decision.loss import log_of
from linbayes.core.factor import invert, log_determinant, singular_decomposition, triangularise
from linbayes.core.linear.mixture import t_log_density
from linbayes.core.moments import Moments
from linbayes.core.notices import Notice

_PANEL = 8


@dataclass(frozen=True)
class Student:
    """The predictive distribution that allows for estimated means and covariances."""

    dof: Vector
    stretch: Vector  # of each class's covariance


@dataclass(frozen=True)
class Tails:
    """What Ledoit-Wolf needs: the moments of [d, d²], with d = x - origin."""

    origin: Vector
    moments: Moments


@dataclass(frozen=True)
class GaussianFit:
    covariance: str
    means: Matrix
    factors: Array  # R with R.T @ R the covariance: one for each class, or one for all
    class_priors: Vector
    student: Student | None = None
    groups: tuple[Moments | None, ...] = ()
    tails: tuple[Tails | None, ...] = ()
    stats: dict[str, float] = field(default_factory=dict)
    notices: tuple[Notice, ...] = ()

    @property
    def n_rows(self) -> int:
        return sum(group.n_rows for group in self.groups if group)

    @property
    def class_weights(self) -> Vector:
        return np.array([group.weight if group else 0.0 for group in self.groups])

    @property
    def shared(self) -> bool:
        return len(self.factors) == 1

    def factor(self, at: int) -> Matrix:
        factor: Matrix = self.factors[0 if self.shared else at]
        return factor

    @cached_property
    def inverses(self) -> Array:
        return np.stack([invert(factor) for factor in self.factors])

    @cached_property
    def _log_volumes(self) -> Vector:
        return np.array([log_determinant(self.factor(at)) / 2 for at in range(len(self.means))])

    def _whitened(self, x: Matrix, at: int) -> Matrix:
        inverse = self.inverses[0 if self.shared else at]
        if self.covariance in ("diagonal", "spherical"):
            return (x - self.means[at]) * inverse.diagonal()
        whitened: Matrix = (x - self.means[at]) @ inverse
        return whitened

    def _distances(self, tile: Rows) -> Matrix:
        x, n_columns = dense(tile), self.means.shape[1]
        classes = range(len(self.means))
        if self.covariance != "full" or n_columns < 4 * _PANEL or not len(x):
            return np.column_stack([row_squares(self._whitened(x, at)) for at in classes])
        centred = np.ones((len(x), n_columns + 1))
        np.subtract(x, self.means[0], out=centred[:, 1:])
        distances = np.zeros((len(self.means), len(x)))
        for panel in self._panels:
            z = (panel @ centred[:, : panel.shape[1]].T).reshape(len(self.means), -1, len(x))
            distances += np.einsum("kjn,kjn->kn", z, z)
        return distances.T

    @cached_property
    def _panels(self) -> list[Matrix]:
        """Maps from [1, x - first mean] to a few whitened coordinates of every class at once.

        Inverse factors are triangular, so each panel leaves out the columns that it doesn't need.
        """
        offsets = (self.means[0] - self.means)[:, None, :] @ self.inverses
        maps = np.concatenate([offsets, self.inverses], axis=1).transpose(0, 2, 1)
        edges = [*range(0, maps.shape[1] - _PANEL // 2, _PANEL), maps.shape[1]]
        return [np.concatenate(maps[:, start:stop, : stop + 1]) for start, stop in pairwise(edges)]

    def squared_distances(self, x: Rows) -> Matrix:
        return map_rows(self._distances, x, width=x.shape[1])

    def _scores(self, tile: Rows) -> Matrix:
        """The log densities, up to a term that all classes share."""
        if self.student is not None or not self.shared:
            return self.class_log_densities(tile)
        centre, slopes, levels = self.linear_scores
        return (dense(tile) - centre) @ slopes + levels

    def class_log_densities(self, tile: Rows) -> Matrix:
        n_columns = self.means.shape[1]
        if self.student is None:
            return (
                -(self._distances(tile) + n_columns * math.log(2 * math.pi)) / 2 - self._log_volumes
            )
        x, columns = dense(tile), []
        for at, (dof, stretch) in enumerate(
            zip(self.student.dof, self.student.stretch, strict=True)
        ):
            squares = self._whitened(x, at) ** 2 / stretch
            if self.covariance == "diagonal":
                columns.append(t_log_density(squares, dof).sum(axis=1))
            else:
                columns.append(t_log_density(squares.sum(axis=1), dof, n_columns))
        volumes = self._log_volumes + n_columns * np.log(self.student.stretch) / 2
        densities: Matrix = np.column_stack(columns) - volumes
        return densities

    @cached_property
    def linear_scores(self) -> tuple[Vector, Matrix, Vector]:
        """With one covariance, log densities are (x - centre) @ slopes + levels."""
        centre = self.class_priors @ self.means
        whitened = (self.means - centre) @ self.inverses[0]
        return centre, self.inverses[0] @ whitened.T, -row_squares(whitened) / 2

    def log_proba(self, x: Rows, priors: Vector | None = None) -> Matrix:
        log_priors = log_of(self.class_priors if priors is None else priors)
        if self.groups:
            log_priors[self.class_weights == 0] = -math.inf

        def of_tile(tile: Rows) -> Matrix:
            with np.errstate(invalid="ignore", over="ignore"):
                by_class = np.ascontiguousarray((self._scores(tile) + log_priors).T)
                return log_softmax(by_class, axis=0).T

        return map_rows(of_tile, x, width=x.shape[1])

    @cached_property
    def projection(self) -> tuple[Vector, Matrix, Vector]:
        """Fisher's directions: the centre, the scalings, and each one's share of the separation."""
        counts = self.class_weights if self.groups else self.class_priors
        shares = np.sqrt(counts / counts.sum())
        pooled = self.factors[0]
        if not self.shared:
            pooled = triangularise(*(shares[:, None, None] * self.factors))
        whiten, centre = invert(pooled), self.class_priors @ self.means
        between = np.sqrt(self.class_priors)[:, None] * (self.means - centre) @ whiten
        left, values, right = singular_decomposition(between)
        kept = slice(min(len(self.means) - 1, len(centre)))
        # Signs are fixed by the classes, so that they don't depend on units.
        signs = np.where(left[-1, kept] < 0, -1.0, 1.0)
        return centre, whiten @ right[:, kept] * signs, values[kept] ** 2 / (values @ values or 1.0)

    def reordered(self, order: list[int]) -> GaussianFit:
        factors = np.stack([triangularise(factor[:, order]) for factor in self.factors])
        return replace(self, means=self.means[:, order], factors=factors)

    def sds(self) -> Matrix:
        return np.stack([column_norms(self.factor(at)) for at in range(len(self.means))])

    def sample(self, n: int, rng: np.random.Generator) -> tuple[Matrix, Indices]:
        labels = rng.choice(len(self.means), size=n, p=self.class_priors)
        x = rng.standard_normal((n, self.means.shape[1]))
        if self.student is not None:
            dof = self.student.dof[labels, None]
            shape = x.shape if self.covariance == "diagonal" else (n, 1)
            x *= np.sqrt(self.student.stretch[labels, None] * dof / rng.chisquare(dof, shape))
        for at, mean in enumerate(self.means):
            x[labels == at] = mean + x[labels == at] @ self.factor(at)
        return x, labels
