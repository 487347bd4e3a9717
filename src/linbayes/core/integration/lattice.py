"""Integrating over a few log scales, on a lattice with heavier tails than their posterior."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from linbayes.core.integration.mixture import t_log_density
from linbayes.core.integration.mode import Batched, Mode
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, log_softmax, log_sum_exp

KNOWN = 0.03
"""The posterior sd of a log scale below which it is as good as known, and gets no nodes."""

SIZES = (13, 31, 61, 127, 251, 509, 1021)  # primes
_WIDEST, _FARTHEST = 2.5, 11.0  # an sd, and a node's distance from the centre


@dataclass(frozen=True)
class Nodes:
    points: Matrix
    weights: Vector
    log_integral: float

    @property
    def effective(self) -> float:
        return float(1 / (self.weights @ self.weights))


@cache
def lattice(n: int, dimensions: int) -> Matrix:
    """Korobov's points in the unit cube, by the generator of least worst-case error."""

    def points(generator: int) -> Matrix:
        steps = np.array([pow(generator, power, n) for power in range(dimensions)], np.intp)
        return np.outer(np.arange(n), steps) % n / n

    def error(generator: int) -> float:
        u = points(generator)
        return round(float(np.prod(1 + 6 * (u * u - u + 1 / 6), axis=1).mean()), 12)

    best = min(range(2, n // 2 + 1, 1 + n // 128), key=error)
    # This shift puts a point at the centre, and the others in opposite pairs.
    return np.mod(points(best) + 0.5, 1.0)


@dataclass(frozen=True)
class Proposal:
    """A centre, and axes one sd long, of which the first `n_free` need integrating."""

    centre: Vector
    axes: Matrix
    n_free: int
    signs: Mask  # which coordinates settle an axis's direction

    @staticmethod
    def around(mode: Mode, signs: Mask, known: float = KNOWN) -> Proposal:
        curvatures, axes = np.linalg.eigh(mode.curvature)
        sds = 1 / np.sqrt(np.maximum(curvatures, _WIDEST**-2))
        return Proposal(mode.point, _directed(axes * sds, signs), int((sds > known).sum()), signs)

    def size(self, most: float) -> int:
        wanted = {0: 1, 1: 31, 2: 127, 3: 251}.get(self.n_free, 509)
        least = min(wanted, 13 if self.n_free == 1 else 31 if self.n_free < 5 else 127)
        return max([least, *(n for n in SIZES if n <= min(most, wanted))])

    def placed(self, n: int) -> tuple[Matrix, Vector]:
        """Points, and the log of the volume that each stands for."""
        free = self.n_free
        z, log_density = _standard_points(n, free)
        moves = z @ self.axes[:, :free].T
        near = np.abs(moves).max(axis=1, initial=0.0) < _FARTHEST
        volume = (
            np.linalg.slogdet(self.axes)[1] + (len(self.centre) - free) * math.log(math.tau) / 2
        )
        return self.centre + moves[near], volume - log_density[near]

    def adapted(self, nodes: Nodes) -> Proposal | None:
        """One that fits these nodes better. None if this one will do."""
        free = self.axes[:, : self.n_free]
        z = np.linalg.lstsq(free, (nodes.points - self.centre).T, rcond=None)[0].T
        mean = nodes.weights @ z
        # Few effective nodes say little about the spread.
        trust = nodes.effective / (nodes.effective + 1 + self.n_free)
        covariance = trust * ((z - mean).T * nodes.weights) @ (z - mean)
        variances, turn = np.linalg.eigh(covariance + (1 - trust) * np.eye(self.n_free))
        if (np.abs(mean) < 0.5).all() and (np.abs(np.log(variances)) < 0.9).all():
            return None
        left, sds, _ = np.linalg.svd(free @ turn * np.sqrt(variances), full_matrices=False)
        axes = np.hstack([_directed(left * sds, self.signs), self.axes[:, self.n_free :]])
        return replace(self, centre=self.centre + free @ mean, axes=axes)

    def filled_in(self, nodes: Nodes) -> Nodes:
        """Enough points to read quantiles from, spread along the known axes too."""
        points, weights, n = nodes.points, nodes.weights, SIZES[-1]
        if self.n_free == 1 and len(points) > 3:
            axis = self.axes[:, 0]
            z = (points - self.centre) @ axis / (axis @ axis)
            order = np.argsort(z)
            z, logs = z[order], np.log(weights[order] / np.gradient(z[order]) + 1e-300)
            fine = np.linspace(z[0], z[-1], n)
            # What is left of a Gaussian's log density is nearly straight between nodes.
            bowl = np.minimum(np.abs(z), 3) * (2 * np.abs(z) - np.minimum(np.abs(z), 3)) / 2
            fine_bowl = (
                np.minimum(np.abs(fine), 3) * (2 * np.abs(fine) - np.minimum(np.abs(fine), 3)) / 2
            )
            weights = np.exp(log_softmax(np.interp(fine, z, logs + bowl) - fine_bowl))
            points = self.centre + np.outer(fine, axis)
        if n_known := len(self.centre) - self.n_free:
            chosen = np.arange(n) % len(points)
            noise = ndtri(lattice(n, n_known + 1)[:, 1:]) @ self.axes[:, self.n_free :].T
            points, weights = points[chosen] + noise, (weights / np.bincount(chosen))[chosen]
        return Nodes(points, weights, nodes.log_integral)


@cache
def _standard_points(n: int, size: int) -> tuple[Matrix, Vector]:
    """The lattice under a t law, and the log of their density, which adds up to n."""
    if not size:
        return np.zeros((1, 0)), np.zeros(1)
    dof = min(size + 0.7, 7.0) if n > 15 * size else 5.0
    z = stdtrit(dof, lattice(n, size))
    return z, t_log_density(z**2, dof).sum(axis=1) + math.log(n)


def _directed(axes: Matrix, signs: Mask) -> Matrix:
    """Directions that no reordering of the coordinates changes, so term order is immaterial."""
    return axes * np.where(signs @ axes < 0, -1.0, 1.0)


def weighed(points: Matrix, logs: Vector) -> Nodes:
    """From the log of each point's density times its volume."""
    logs = np.fmax(logs, -np.inf)
    return Nodes(points, np.exp(log_softmax(logs)), float(log_sum_exp(logs)))


def weigh(function: Batched, proposal: Proposal, n: int) -> Nodes:
    points, log_volumes = proposal.placed(n)
    return weighed(points, function(points) + log_volumes)


def weighted_quantiles(values: Vector, weights: Vector, probabilities: Any) -> Vector:
    order = np.argsort(values)
    return np.interp(probabilities, np.cumsum(weights[order]) - weights[order] / 2, values[order])
