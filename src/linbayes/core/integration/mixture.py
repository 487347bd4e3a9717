"""Mixtures of Student t distributions, one for each row, which share their weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special
from scipy.linalg import null_space

from linbayes.core.integration.series import moved_quantiles
from linbayes.core.linalg.arrays import (
    Array,
    Indices,
    Matrix,
    Vector,
    log_sum_exp,
    or_one,
    row_squares,
)

_ALIKE = 1e-7  # components this close (in third and fourth cumulant) act as one
_NEARLY_ALIKE = 0.01  # and these are worth trying a series for
_POOLS = np.array([0, 0.01, 0.06, 0.2, 0.4, 0.6, 0.8, 0.92, 0.97, 0.992, 0.999, 1])


def t_quantile(probability: Any, dof: Any) -> Any:
    return special.ndtri(probability) if np.isinf(dof).all() else special.stdtrit(dof, probability)


def t_variance(dof: float) -> float:
    """NaN where it is infinite."""
    return 1 / (1 - 2 / dof) if dof > 2 else math.nan


def t_cdf(z: Array, dof: Any) -> Array:
    if np.ndim(dof) == 0 and dof == 4:  # the default for outliers, in closed form
        with np.errstate(over="ignore"):
            length = np.sqrt(4 + z * z)
            gap = 4 / (length * (length + np.abs(z)))
        tail = gap * gap * (3 - gap) / 4
        return np.where(z < 0, tail, 1 - tail)
    cdf: Array = special.ndtr(z) if np.isinf(dof).all() else special.stdtr(dof, z)
    return cdf


def t_shortfall(z: Array, dof: Any) -> Array:
    """The mean of max(z - T, 0). NaN where it is infinite."""
    if np.isinf(dof).all():
        return z * special.ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(math.tau)
    logs = -special.betaln(dof / 2, 0.5) - (dof - 1) / 2 * np.log1p(z**2 / dof)
    return z * t_cdf(z, dof) + np.exp(logs) * np.sqrt(dof) / np.where(dof > 1, dof - 1, np.nan)


def t_log_density(square: Array, dof: float, dimensions: int = 1) -> Array:
    """The standard density at a squared distance. An infinite `dof` is the Gaussian."""
    if math.isinf(dof):
        return -0.5 * (square + dimensions * math.log(2 * math.pi))
    half = dimensions / 2
    constant = special.gammaln(half) - special.betaln(dof / 2, half)
    density: Array = (
        constant - half * math.log(dof * math.pi) - (dof / 2 + half) * np.log1p(square / dof)
    )
    return density


@dataclass(frozen=True)
class Mixture:
    """Each row's distribution about its own mean."""

    weights: Vector
    offsets: Matrix  # (rows, components), with weighted mean zero
    squares: Matrix  # squared scales
    dof: Any

    @staticmethod
    def single(squares: Vector, dof: float = math.inf) -> Mixture:
        return Mixture(np.ones(1), np.zeros((len(squares), 1)), squares[:, None], dof)

    def plus_noise(self, noise: Array) -> Mixture:
        return Mixture(self.weights, self.offsets, self.squares + noise, self.dof)

    def pooled(
        self, dispersions: Matrix, noise: Any, by_row: Matrix | None = None
    ) -> tuple[Mixture, Matrix]:
        """Few components, with their dispersions: for each row, those of like width are joined.

        `by_row` gives each row weights of its own.
        """
        if len(self.weights) < (len(_POOLS) if by_row is None else 2):
            return self, dispersions
        order, shares = np.argsort(self.squares + noise, axis=1), np.diff(_POOLS)
        weights = self.weights[order] if by_row is None else np.take_along_axis(by_row, order, 1)
        ends = np.cumsum(weights, axis=1)
        last = np.minimum((ends[:, None, :] < _POOLS[:, None]).sum(axis=2), len(self.weights) - 1)
        spare = np.take_along_axis(ends, last, 1) - _POOLS  # of the one that straddles an edge

        def mean(values: Matrix) -> Matrix:
            values = np.take_along_axis(values, order, 1)
            totals = np.take_along_axis(np.cumsum(weights * values, axis=1), last, 1)
            return np.diff(totals - spare * np.take_along_axis(values, last, 1)) / shares

        offsets = mean(self.offsets)
        squares = np.maximum(mean(self.squares + self.offsets**2) - offsets**2, 0.0)
        return Mixture(shares, offsets, squares, self.dof), mean(dispersions)

    def repeated(self, weights: Vector) -> Mixture:
        """Each component once for each value of some independent variable."""
        offsets, squares = (np.repeat(a, len(weights), 1) for a in (self.offsets, self.squares))
        return Mixture(np.outer(self.weights, weights).ravel(), offsets, squares, self.dof)

    def std(self) -> Vector:
        within = self.squares @ self.weights
        within = np.where(within == 0, 0.0, within * t_variance(self.dof))
        return np.sqrt(within + self.offsets**2 @ self.weights)

    def log_density(self, offset: Vector) -> Vector:
        with np.errstate(divide="ignore", invalid="ignore"):
            square = (offset[:, None] - self.offsets) ** 2 / self.squares
            each = t_log_density(square, self.dof) - 0.5 * np.log(self.squares)
        return log_sum_exp(each + np.log(self.weights))

    def _standardised(self, offset: Vector) -> tuple[Matrix, Any]:
        """By row and component, with degrees of freedom that broadcast against it."""
        with np.errstate(divide="ignore", invalid="ignore"):
            z = (offset[:, None] - self.offsets) / np.sqrt(self.squares)
        return z, self.dof[:, None] if np.ndim(self.dof) else self.dof

    def cdf_and_sf(self, offset: Vector) -> tuple[Vector, Vector]:
        """The probabilities below and above, each with its own digits."""
        z, dof = self._standardised(offset)
        below, above = (np.minimum(t_cdf(side, dof) @ self.weights, 1.0) for side in (z, -z))
        return below, above

    def shortfall(self, offset: Vector) -> Vector:
        """The mean amount by which a value falls short of `offset`, counting none above it."""
        z, dof = self._standardised(offset)
        return (np.sqrt(self.squares) * t_shortfall(z, dof)) @ self.weights

    def quantile(self, probability: Any) -> Vector:
        """At one probability, or one for each row."""
        probability = np.broadcast_to(probability, len(self.squares))
        sign, tail = (
            np.where(probability > 0.5, -1.0, 1.0),
            np.minimum(probability, 1 - probability),
        )
        found = t_quantile(tail, self.dof) * np.sqrt(
            (self.squares + self.offsets**2) @ self.weights
        )
        if len(self.weights) > 1 and len(rows := np.flatnonzero(self.squares.min(axis=1) > 0)):
            offsets, scales = (sign[:, None] * self.offsets)[rows], np.sqrt(self.squares[rows])
            found[rows] = self._lower_quantile(offsets, scales, tail[rows], found[rows])
        return sign * found

    def joint_dof(self) -> float:
        """For a test of all the rows at once, if they are uncorrelated and of one variance."""
        return float(self.dof)

    def dof_given_smoothness(self) -> float:
        """The same, if each smooth's scale is taken as known."""
        return self.joint_dof()

    def take(self, rows: Indices) -> Mixture:
        dof = self.dof[rows] if np.ndim(self.dof) else self.dof
        return Mixture(self.weights, self.offsets[rows], self.squares[rows], dof)

    def interval(self, level: float, mean: Vector) -> tuple[Vector, Vector]:
        """Equal-tailed."""
        tail = (1 - level) / 2
        standard = -t_quantile(tail, self.dof)
        if len(self.weights) == 1:
            half = standard * np.sqrt(self.squares[:, 0])
            return mean - half, mean + half
        between = self.offsets**2 @ self.weights
        square = self.squares @ self.weights + between
        sd, divisor = np.sqrt(square), or_one(square)
        lower, upper = -standard * sd, standard * sd
        means, excesses = self.offsets / or_one(sd)[:, None], self.squares / divisor[:, None]
        excesses -= 1.0
        between /= divisor
        unlike = np.abs((excesses * means) @ self.weights) + excesses**2 @ self.weights
        unlike += np.sqrt(between) * between + between / self.dof
        waiting = (unlike > _ALIKE) & (square > 0)
        if np.isinf(self.dof).all() and (near := waiting & (unlike < _NEARLY_ALIKE)).any():
            at = slice(None) if near.all() else near
            with np.errstate(all="ignore"):
                ends, exact = moved_quantiles(
                    means[at], excesses[at], self.weights, np.array([-standard, standard])
                )
            waiting[at] = ~exact
            lower[at], upper[at] = np.where(exact, ends * sd[at], [lower[at], upper[at]])
        if len(rows := np.flatnonzero(waiting)):
            offsets, scales = self.offsets[rows], np.sqrt(self.squares[rows])
            lower[rows] = self._lower_quantile(offsets, scales, tail, lower[rows])
            upper[rows] = -self._lower_quantile(-offsets, scales, tail, -upper[rows])
        return mean + lower, mean + upper

    def _lower_quantile(self, offsets: Matrix, scales: Matrix, tail: Any, at: Vector) -> Vector:
        """Halley's method, inside the bracket that the components' own quantiles give."""
        each = offsets + np.reshape(t_quantile(tail, self.dof), (-1, 1)) * scales
        tails = np.broadcast_to(tail, len(at))
        low, high = each.min(axis=1), each.max(axis=1)
        at = np.clip(at, low, high)
        rows = np.arange(len(at))
        for _ in range(200):
            here, scale, tail = at[rows], scales[rows], tails[rows]
            z = (here[:, None] - offsets[rows]) / scale
            miss = t_cdf(z, self.dof) @ self.weights - tail
            density = np.exp(t_log_density(z**2, self.dof)) / scale
            slope = density @ self.weights
            bend = (density * z * (1 + 1 / self.dof) / (1 + z**2 / self.dof) / scale) @ self.weights
            low[rows] = np.where(miss < 0, here, low[rows])
            high[rows] = np.where(miss > 0, here, high[rows])
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                proposed = here - miss / (slope + miss * bend / (2 * slope))
            inside = (proposed >= low[rows]) & (proposed <= high[rows])
            at[rows] = np.where(inside, proposed, (low[rows] + high[rows]) / 2)
            # The method is cubic, so a miss this small leaves rounding after the step.
            rows = rows[np.abs(miss) > np.where(inside, 1e-4, 1e-12) * tail]
            if not len(rows):
                break
        return at


@dataclass(frozen=True)
class Satterthwaite(Mixture):
    """One t law for each row, whose degrees of freedom say how well its variance is known."""

    changes: Matrix  # in each row's variance, as each independent scale moves by its standard error
    noise_changes: Vector  # the same for the log of the noise variance
    smooth_moves: Matrix | None = None  # and for each smooth's scale

    @staticmethod
    def of(squares: Vector, changes: Matrix, noise_changes: Vector) -> Satterthwaite:
        variance = row_squares(changes / or_one(squares)[:, None])
        dof = np.maximum(2 / np.maximum(variance, 1e-12), 1.0)
        offsets = np.zeros((len(squares), 1))
        return Satterthwaite(np.ones(1), offsets, squares[:, None], dof, changes, noise_changes)

    def plus_noise(self, noise: Array) -> Mixture:
        changes = self.changes + noise * self.noise_changes
        return self.of((self.squares + noise)[:, 0], changes, self.noise_changes)

    def joint_dof(self) -> float:
        """Those of their mean variance, which no rotation of them changes."""
        changes = self.changes.mean(axis=0, keepdims=True)
        return float(self.of(self.squares.mean(axis=0), changes, self.noise_changes).dof[0])

    def dof_given_smoothness(self) -> float:
        # A file of format 2 doesn't say which moves those are, and σ's own, the last, is none.
        moves = self.smooth_moves
        held = np.eye(self.changes.shape[1])[:-1] if moves is None else moves
        return replace(self, changes=self.changes @ null_space(held)).joint_dof()

    def std(self) -> Vector:
        return np.sqrt(self.squares[:, 0] / np.where(self.dof > 2, 1 - 2 / self.dof, np.nan))

    def log_density(self, offset: Vector) -> Vector:
        scale = self.dof * self.squares[:, 0]
        tail = (self.dof + 1) / 2 * np.log1p(offset**2 / scale)
        return -special.betaln(self.dof / 2, 0.5) - np.log(scale) / 2 - tail

    def interval(self, level: float, mean: Vector) -> tuple[Vector, Vector]:
        half = special.stdtrit(self.dof, (1 + level) / 2) * np.sqrt(self.squares[:, 0])
        return mean - half, mean + half
