"""A model's posterior density in its hyperparameters, with the coefficients integrated out."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector, runs
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor
from linbayes.core.factors.structure import Structure
from linbayes.core.families.family import Family
from linbayes.core.fits.strategy import Approximation, Strategy
from linbayes.core.integration.mode import Batched, FromGradients
from linbayes.core.latent.criterion import Criterion
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.priors.learned import LearnedPrior
from linbayes.core.priors.registry import kind_of
from linbayes.core.priors.roots import Roots
from linbayes.core.summaries.layout import Layout
from linbayes.parallel.progress import report_step
from linbayes.parallel.threads import ordered_map, threaded_pass

T = TypeVar("T")
P = TypeVar("P", bound="HyperparameterDensity")

CELLS = 2**21  # of all the nodes that are worked on at once
_DIFFERENCE = 1e-5  # the step of central differences, about the cube root of a double's precision
EXACT = -17.0  # a log of σ over the response's size, at which σ² is near rounding error


@dataclass(frozen=True)
class Evaluated:
    """The log density at some points, and a function that gives the coefficients at any of them."""

    log_density: Vector
    conditionals: Callable[[Indices], Conditionals]
    converged: Mask | bool = True  # by point


@dataclass(frozen=True, kw_only=True)
class HyperparameterDensity(ABC):
    """The density of a model's hyperparameters, by some criterion, as a function of points.

    A point is log(√dispersion / unit), if the dispersion is learned, and then the prior's θ.
    Several points are the rows of a matrix.
    """

    prior: LearnedPrior
    structure: Structure
    family: Family
    criterion: Criterion
    strategy: Strategy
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

    def using(self, approximation: Approximation) -> Self:
        """Return the problem under another approximation, for one step of its strategy."""
        return replace(self, strategy=self.strategy.using(approximation))

    def log_density(self, points: Matrix) -> Vector:
        return self.evaluate(points).log_density

    def log_density_about_first(self, points: Matrix) -> Vector:
        """Return the log density at points that each differ from the first in one coordinate."""
        return self.log_density(points)

    def roots(self, points: Matrix) -> Roots:
        return self.criterion.roots(self.prior, self.theta(points), 1.0, np.ones(len(points)))

    def group_roots(self, points: Matrix) -> tuple[Array, ...]:
        """Return a root of a typical level's covariance in the unit of η, by grouping."""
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
        """Return θ as its hyperprior takes it."""
        return self.theta(points)

    @cached_property
    def cells(self) -> int:
        """The rough count of the numbers that one node's factor holds."""
        return self.structure.cells

    @property
    def most_nodes(self) -> float:
        """The number of nodes that it can afford to integrate over."""
        return self.strategy.most_nodes

    @property
    def moves_coefficients(self) -> bool:
        """Whether the coefficients move with σ by much of their sd, however well it is known.

        They do under censoring.
        """
        return bool(self.layout.censored) and self.learns_dispersion

    def batches(self, points: Matrix) -> Iterator[Matrix]:
        """Yield the points in runs whose factors fit in memory together, and report progress."""
        done = 0
        for batch in runs(points, CELLS // self.cells):
            if done:
                report_step("Trying values of the scales", done / len(points))
            yield batch
            done += len(batch)

    def in_threads(self, work: Callable[[Any], T], points: Any) -> list[T]:
        """Work on each batch. A factor too large to share the memory uses BLAS's threads.

        `points` is a matrix of points, or a vector of the numbers of nodes.
        """
        if self.cells > CELLS:
            return list(map(work, self.batches(points)))
        with threaded_pass():
            return list(ordered_map(work, self.batches(points)))

    def by_gradients(self, slopes: Callable[[Matrix], tuple[Vector, Matrix]]) -> FromGradients:
        """Return a search's objective, given the values and gradients at one batch of points."""

        def of_any(points: Matrix) -> tuple[Vector, Matrix]:
            values, gradients = zip(*map(slopes, self.batches(points)), strict=True)
            return np.concatenate(values), np.vstack(gradients)

        return FromGradients(of_any, self.cheap)

    @property
    def cheap(self) -> bool:
        """Whether a point for each coordinate costs little more than one point."""
        return self.strategy.cheap_factors

    def with_prior(
        self, point: Matrix, log_prior: Batched, gradient: Vector, information: Matrix
    ) -> tuple[Vector, Matrix]:
        """Add the hyperprior's part to a likelihood's gradient and information at one point."""
        # A small sd has no information, but the likelihood falls with its square.
        learned = np.append(np.zeros(int(self.learns_dispersion)), self.prior.is_sd)
        falling: Matrix = np.diag(learned * np.maximum(-2 * gradient, 0.0))
        slopes = partial(differenced, log_prior)
        return gradient + slopes(point)[0], information + falling - differenced(slopes, point)[0]


def differenced(function: Callable[[Matrix], Array], points: Matrix) -> Array:
    """Return a cheap function's derivatives by central differences: (points, coordinates, ...)."""
    n_points, size = points.shape
    moves = _DIFFERENCE * np.array([np.eye(size), -np.eye(size)])
    values = function((points[:, None] + moves[:, None]).reshape(-1, size))
    up, down = values.reshape(2, n_points, size, *values.shape[1:])
    return (up - down) / (2 * _DIFFERENCE)


def chained(roots_at: Callable[[Matrix], Roots], points: Matrix, gradients: list[Array]) -> Matrix:
    """Turn gradients in the roots' parameters into those in the points, by the chain rule."""
    jacobian = differenced(lambda moved: _flat_values(roots_at(moved)), points)
    return (jacobian @ _flat(gradients)[:, :, None])[:, :, 0]


def average_information(
    roots_at: Callable[[Matrix], Roots], point: Matrix, factor: Factor, u: Coefficients
) -> tuple[Matrix, Vector]:
    """Return `Factor.average_information` in the coordinates of one point."""
    jacobian = differenced(lambda points: _flat_values(roots_at(points)), point)[0]
    shapes = [block.parameters.shape[1:] for block in factor.roots.blocks]
    parts = np.split(jacobian, np.cumsum(list(map(math.prod, shapes[:-1])), dtype=np.intp), axis=1)
    changes = [part.reshape(len(part), *shape) for part, shape in zip(parts, shapes, strict=True)]
    return factor.average_information(u, changes)


def _flat(parts: list[Array]) -> Matrix:
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def _flat_values(roots: Roots) -> Matrix:
    return _flat([block.parameters for block in roots.blocks])


def mimics_noise(layout: Layout) -> bool:
    """Say whether some term's effects can pass for noise."""
    return any(kind_of(group).mimics_noise for group in layout.groups)


def needs_proper_noise(layout: Layout, n: float) -> bool:
    """Say whether the likelihood may stay high as σ falls to 0, so that σ needs a proper prior."""
    return mimics_noise(layout) or can_interpolate(layout, n)


def can_interpolate(layout: Layout, n: float) -> bool:
    """Say whether there are as many coefficients as rows."""
    effects = sum(group.n_levels * len(group.terms) for group in layout.groups)
    return len(layout.terms) + effects + sum(s.root.shape[1] for s in layout.smooths) >= n
