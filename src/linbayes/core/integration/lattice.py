"""Importance sampling of a few hyperparameters, at the points of a lattice rule.

The proposal is centred on the posterior's mode and has Student t tails, so that they are heavier
than the posterior's. Its points are fixed, so the same data always gives the same answer. The
hyperparameters are on an unbounded scale, such as the log of an sd.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from linbayes.common.arrays import Mask, Matrix, Vector, log_softmax, log_sum_exp
from linbayes.core.integration.mixture import t_log_density

if TYPE_CHECKING:
    from linbayes.core.integration.mode import Batched, Mode

KNOWN = 0.03
"""A direction whose posterior sd is below this is as good as known, and gets no nodes."""

SIZES = (13, 31, 61, 127, 251, 509, 1021)
"""The numbers of points in a lattice. Each is the last prime below a power of two."""

_WIDEST_SD = 2.5  # of a proposal's first axes, however flat the posterior is at its mode
_FARTHEST = 11.0  # from the centre in any coordinate; nodes beyond this are dropped


@dataclass(frozen=True)
class Nodes:
    """A weighted sample from a density, with an estimate of the log of that density's integral."""

    points: Matrix  # (nodes, hyperparameters)
    weights: Vector  # they add up to 1
    log_integral: float

    @property
    def effective(self) -> float:
        """Return the effective sample size, 1 / Σ weight²."""
        return float(1 / (self.weights @ self.weights))


@cache
def lattice(n: int, dimensions: int) -> Matrix:
    """Return the points of a Korobov lattice in the unit cube, with shape (n, dimensions).

    Point i is i (1, g, g², ...) / n + 1/2, modulo 1. Among the generators g that are tried, the one
    with the least worst-case error of integration is used.
    """

    def points(generator: int) -> Matrix:
        steps = np.array([pow(generator, power, n) for power in range(dimensions)], np.intp)
        return np.outer(np.arange(n), steps) % n / n

    def error(generator: int) -> float:
        """Return 1 plus the squared worst-case error, from the Bernoulli polynomial B₂."""
        u = points(generator)
        # Rounding makes generators that are equally good tie on every machine.
        return round(float(np.prod(1 + 6 * (u * u - u + 1 / 6), axis=1).mean()), 12)

    best = min(range(2, n // 2 + 1, 1 + n // 128), key=error)
    # This shift puts a point at the centre, and the others in opposite pairs.
    return np.mod(points(best) + 0.5, 1.0)


@dataclass(frozen=True)
class Proposal:
    """The proposal θ = centre + axes @ z, where the z are independent Student t variables.

    Each column of `axes` is about one posterior sd long. Only the first `n_free` get nodes. Along
    the others, the known axes, z stays 0 and the posterior is integrated as a Gaussian.
    """

    centre: Vector
    axes: Matrix
    n_free: int
    signs: Mask  # each axis points so that its entries in these coordinates sum to 0 or more

    @staticmethod
    def around(mode: Mode, signs: Mask, known: float = KNOWN) -> Proposal:
        """Take the principal axes of Laplace's approximation at a mode, with the widest first."""
        curvatures, directions = np.linalg.eigh(mode.curvature)
        sds = 1 / np.sqrt(np.maximum(curvatures, _WIDEST_SD**-2))
        n_free = int((sds > known).sum())
        return Proposal(mode.point, _oriented(directions * sds, signs), n_free, signs)

    def size(self, most: float) -> int:
        """Choose the number of nodes. It passes `most` only to reach the least that will do."""
        wanted = {0: 1, 1: 31, 2: 127, 3: 251}.get(self.n_free, 509)
        least = {0: 1, 1: 13, 2: 31, 3: 31, 4: 31}.get(self.n_free, 127)
        return max([least, *(n for n in SIZES if n <= min(most, wanted))])

    def placed(self, n: int) -> tuple[Matrix, Vector]:
        """Return up to n points, and the log of the volume that each stands for.

        The volume is 1 / (n q(θ)) for the proposal's density q, so Σ volume × p(θ) estimates ∫ p.
        """
        z, log_point_density = _standard_points(n, self.n_free)
        moves = z @ self.axes[:, : self.n_free].T
        is_near = np.abs(moves).max(axis=1, initial=0.0) < _FARTHEST
        n_known = len(self.centre) - self.n_free
        log_volume = np.linalg.slogdet(self.axes)[1] + n_known * math.log(math.tau) / 2
        return self.centre + moves[is_near], log_volume - log_point_density[is_near]

    def adapted(self, nodes: Nodes) -> Proposal | None:
        """Return a proposal with the nodes' weighted mean and covariance, or None if this will do.

        It will do if the mean is within half an sd along each axis, and each principal variance
        within a factor of exp(0.9), which is about 2.5.
        """
        free_axes = self.axes[:, : self.n_free]
        z = np.linalg.lstsq(free_axes, (nodes.points - self.centre).T, rcond=None)[0].T
        mean = nodes.weights @ z
        # Few effective nodes say little about the covariance, so it shrinks to the present one.
        trust = nodes.effective / (nodes.effective + 1 + self.n_free)
        covariance = trust * ((z - mean).T * nodes.weights) @ (z - mean)
        variances, rotation = np.linalg.eigh(covariance + (1 - trust) * np.eye(self.n_free))
        if (np.abs(mean) < 0.5).all() and (np.abs(np.log(variances)) < 0.9).all():
            return None
        root = free_axes @ rotation * np.sqrt(variances)
        directions, sds, _ = np.linalg.svd(root, full_matrices=False)
        axes = np.hstack([_oriented(directions * sds, self.signs), self.axes[:, self.n_free :]])
        return replace(self, centre=self.centre + free_axes @ mean, axes=axes)

    def filled_in(self, nodes: Nodes) -> Nodes:
        """Return a sample that is fine enough to read quantiles from, with no new evaluations.

        A single free axis is interpolated, and Gaussian scatter is added along the known axes.
        """
        if self.n_free == 1 and len(nodes.points) > 3:
            nodes = self._interpolated(nodes, SIZES[-1])
        if self.n_free < len(self.centre):
            nodes = self._scattered_along_known_axes(nodes, SIZES[-1])
        return nodes

    def _interpolated(self, nodes: Nodes, n: int) -> Nodes:
        """Interpolate the log density along the one free axis, at n evenly spaced points."""
        axis = self.axes[:, 0]
        z = (nodes.points - self.centre) @ axis / (axis @ axis)
        order = np.argsort(z)
        z = z[order]
        log_densities = np.log(nodes.weights[order] / np.gradient(z) + 1e-300)
        fine_z = np.linspace(z[0], z[-1], n)
        # With a Gaussian's curvature taken out, the log density is nearly straight between nodes.
        fine_log_densities = np.interp(fine_z, z, log_densities + _huber(z)) - _huber(fine_z)
        weights = np.exp(log_softmax(fine_log_densities))
        return Nodes(self.centre + np.outer(fine_z, axis), weights, nodes.log_integral)

    def _scattered_along_known_axes(self, nodes: Nodes, n: int) -> Nodes:
        """Copy the nodes in turn to make n, and add a Gaussian move along the known axes."""
        n_known = len(self.centre) - self.n_free
        original = np.arange(n) % len(nodes.points)
        moves = ndtri(lattice(n, n_known + 1)[:, 1:]) @ self.axes[:, self.n_free :].T
        weights = (nodes.weights / np.bincount(original))[original]
        return Nodes(nodes.points[original] + moves, weights, nodes.log_integral)


def _huber(z: Vector) -> Vector:
    """Return Huber's loss, which is z² / 2 up to |z| = 3 and goes on from there as a line."""
    clipped = np.minimum(np.abs(z), 3)
    return clipped * (2 * np.abs(z) - clipped) / 2


@cache
def _standard_points(n: int, dimensions: int) -> tuple[Matrix, Vector]:
    """Map the lattice to independent Student t variables z, and return z and log(n × density)."""
    if not dimensions:
        return np.zeros((1, 0)), np.zeros(1)
    dof = min(dimensions + 0.7, 7.0) if n > 15 * dimensions else 5.0
    z = stdtrit(dof, lattice(n, dimensions))
    return z, t_log_density(z**2, dof).sum(axis=1) + math.log(n)


def _oriented(axes: Matrix, signs: Mask) -> Matrix:
    """Fix the arbitrary sign of each axis, by a rule that the order of the terms can't change."""
    return axes * np.where(signs @ axes < 0, -1.0, 1.0)


def weighed(points: Matrix, logs: Vector) -> Nodes:
    """Weight the points, given the log of each one's density times its volume. NaN gets none."""
    logs = np.fmax(logs, -np.inf)
    return Nodes(points, np.exp(log_softmax(logs)), float(log_sum_exp(logs)))


def weigh(function: Batched, proposal: Proposal, n: int) -> Nodes:
    """Importance-sample the density whose log is `function`, at up to n points of the proposal."""
    points, log_volumes = proposal.placed(n)
    return weighed(points, function(points) + log_volumes)


def weighted_quantiles(values: Vector, weights: Vector, probabilities: ArrayLike) -> Vector:
    """Return quantiles of a sample whose weights add up to 1.

    Each value stands at the middle of its share of the cumulative weight, with lines between.
    """
    order = np.argsort(values)
    midpoints = np.cumsum(weights[order]) - weights[order] / 2
    return np.interp(np.asarray(probabilities), midpoints, values[order])
