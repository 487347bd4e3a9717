"""A model's posterior density in its scales, with the coefficients integrated out."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor
from linbayes.core.factors.structure import Structure
from linbayes.core.families.family import Family
from linbayes.core.integration.mode import Batched, FromGradients
from linbayes.core.latent.criterion import Criterion
from linbayes.core.linalg.arrays import Array, Indices, Mask, Matrix, Vector, runs
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.priors.learned import LearnedPrior
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.layout import Layout
from linbayes.engine.progress import report_step
from linbayes.engine.threads import ordered_map, threaded_pass

T = TypeVar("T")
P = TypeVar("P", bound="ScaleProblem")

CELLS = 2**21  # of all the nodes that are worked on at once
_CHEAP_CELLS = 2**16  # and of those that cost little more than one
_DIFFERENCE = 1e-5
EXACT = -17.0


@dataclass(frozen=True)
class Evaluated:
    """The density at some points, and the way to the coefficients at any of them."""

    log_density: Vector
    conditionals: Callable[[Indices], Conditionals]
    converged: Any = True  # by point


@dataclass(frozen=True, kw_only=True)
class ScaleProblem(ABC):
    """A point is the log of the dispersion's root over `unit`, if that is learned, and then θ."""

    prior: LearnedPrior
    structure: Structure
    family: Family
    criterion: Criterion
    n: float
    unit: float = 1.0
    learns_dispersion: bool = True
    typical_weight: float = 1.0  # of the row whose noise a share of the variance is beside
    exact: float = EXACT  # the first coordinate, below which the rows count as fitted exactly

    @abstractmethod
    def evaluate(self, points: Matrix) -> Evaluated: ...

    def as_kind(self, kind: type[P], **changed: Any) -> P:
        """Return a problem of another class, with the fields that it shares with this one."""
        shared = {part.name for part in fields(self)} & {part.name for part in fields(kind)}
        return kind(**{name: getattr(self, name) for name in shared} | changed)

    def log_density(self, points: Matrix) -> Vector:
        return self.evaluate(points).log_density

    def roots(self, points: Matrix) -> Roots:
        return self.criterion.roots(self.prior, self.theta(points), 1.0, np.ones(len(points)))

    def group_roots(self, points: Matrix) -> tuple[Array, ...]:
        return tuple(root.values for root in self.roots(points).groups)

    @property
    def layout(self) -> Layout:
        return self.prior.predictors[0].layout

    @cached_property
    def is_sd(self) -> Mask:
        return np.append(True, self.prior.is_sd) if self.learns_dispersion else self.prior.is_sd

    def theta(self, points: Matrix) -> Matrix:
        return points[:, 1:] if self.learns_dispersion else points

    def dispersions(self, points: Matrix) -> Vector:
        logs = points[:, 0] if self.learns_dispersion else np.zeros(len(points))
        return (self.unit * np.exp(logs)) ** 2

    def log_prior(self, points: Matrix) -> Vector:
        if not self.learns_dispersion:
            return self.criterion.log_prior(self.prior, points, None)
        # Where the fit is exact the posterior has no mode, and this wall gives it one.
        wall = self.n * np.maximum(self.exact - points[:, 0], 0.0) ** 2
        return self.criterion.log_prior(self.prior, self.log_scales(points), points[:, 0]) - wall

    def log_scales(self, points: Matrix) -> Matrix:
        """θ as its prior takes it."""
        return self.theta(points)

    @cached_property
    def cells(self) -> int:
        """About how many numbers one node's factor holds."""
        return self.structure.cells

    @property
    def most_nodes(self) -> float:
        """That it can afford to integrate over."""
        return CELLS / self.cells

    @property
    def moves_coefficients(self) -> bool:
        """Whether the coefficients move with a scale by much of their sd, however well it is known.

        They do with σ under censoring.
        """
        return bool(self.layout.censored) and self.learns_dispersion

    def batches(self, points: Matrix) -> Iterator[Matrix]:
        done = 0
        for batch in runs(points, CELLS // self.cells):
            if done:
                report_step("Trying values of the scales", done / len(points))
            yield batch
            done += len(batch)

    def in_threads(self, work: Callable[[Any], T], points: Any) -> list[T]:
        """By batch. A factor too large to share the memory has BLAS's threads instead."""
        if self.cells > CELLS:
            return list(map(work, self.batches(points)))
        with threaded_pass():
            return list(ordered_map(work, self.batches(points)))

    def by_gradients(self, slopes: Callable[[Matrix], tuple[Vector, Matrix]]) -> FromGradients:
        """For a search, given the values and the gradients at one batch of points."""

        def of_any(points: Matrix) -> tuple[Vector, Matrix]:
            values, gradients = zip(*map(slopes, self.batches(points)), strict=True)
            return np.concatenate(values), np.vstack(gradients)

        return FromGradients(of_any, self.cheap)

    @property
    def cheap(self) -> bool:
        """Whether a point for each coordinate costs little more than one point."""
        return self.cells * (len(self.is_sd) + 1) <= _CHEAP_CELLS

    def with_prior(
        self, at: Matrix, log_prior: Batched, gradient: Vector, information: Matrix
    ) -> tuple[Vector, Matrix]:
        """From a likelihood's gradient and information at one point, the posterior's."""
        # A small sd has no information, but the likelihood falls with its square.
        learned = np.append(np.zeros(int(self.learns_dispersion)), self.prior.is_sd)
        falling: Matrix = np.diag(learned * np.maximum(-2 * gradient, 0.0))
        slopes = partial(differenced, log_prior)
        return gradient + slopes(at)[0], information + falling - differenced(slopes, at)[0]


def differenced(function: Callable[[Matrix], Array], points: Matrix) -> Array:
    """Of a cheap function with a value for each point: shape (points, coordinates, ...)."""
    n_points, size = points.shape
    moves = _DIFFERENCE * np.array([np.eye(size), -np.eye(size)])
    values = function((points[:, None] + moves[:, None]).reshape(-1, size))
    up, down = values.reshape(2, n_points, size, *values.shape[1:])
    return (up - down) / (2 * _DIFFERENCE)


def chained(roots_at: Callable[[Matrix], Roots], points: Matrix, gradients: list[Array]) -> Matrix:
    """From gradients in the values of the prior's roots, those in the coordinates of the points."""

    jacobian = differenced(lambda at: _flat_values(roots_at(at)), points)
    return (jacobian @ _flat(gradients)[:, :, None])[:, :, 0]


def average_information(
    roots_at: Callable[[Matrix], Roots], at: Matrix, factor: Factor, u: Coefficients
) -> tuple[Matrix, Vector]:
    """`Factor.average_information`, in the coordinates of one point."""
    jacobian = differenced(lambda points: _flat_values(roots_at(points)), at)[0]
    shapes = [block.parameters.shape[1:] for block in factor.roots.blocks]
    parts = np.split(jacobian, np.cumsum(list(map(math.prod, shapes[:-1])), dtype=np.intp), axis=1)
    changes = [part.reshape(len(part), *shape) for part, shape in zip(parts, shapes, strict=True)]
    return factor.average_information(u, changes)


def _flat(parts: list[Array]) -> Matrix:
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def _flat_values(roots: Roots) -> Matrix:
    return _flat([block.parameters for block in roots.blocks])


def needs_proper_noise(layout: Layout, n: float) -> bool:
    return bool(layout.paths) or can_interpolate(layout, n)


def can_interpolate(layout: Layout, n: float) -> bool:
    effects = sum(group.n_levels * len(group.terms) for group in layout.groups)
    return len(layout.terms) + effects + sum(s.root.shape[1] for s in layout.smooths) >= n
