"""Student's t distribution, and mixtures of it that have the same weights in every row.

An infinite number of degrees of freedom, `dof`, stands for the Gaussian throughout.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
from scipy import special
from scipy.linalg import null_space

from linbayes.common.arrays import (
    Array,
    Indices,
    Mask,
    Matrix,
    Numbers,
    Vector,
    log_sum_exp,
    or_one,
    row_squares,
)
from linbayes.core.integration.series import moved_quantiles

# Bounds on how far a mixture's third and fourth cumulants are from those of a single component.
_ALIKE = 1e-7  # below this, the components act as one
_NEARLY_ALIKE = 0.01  # below this, a series for the quantiles is worth trying
_MOST_BOUNDING_DOF = 5.0  # past which `Satterthwaite.as_differences` would be no narrower

# The cumulative weights at which `Mixture.pooled` cuts the components, from narrow to wide. The
# cuts are closest among the widest, which make the tails.
_POOL_EDGES = np.array([0, 0.01, 0.06, 0.2, 0.4, 0.6, 0.8, 0.92, 0.97, 0.992, 0.999, 1])


def _is_normal(dof: Numbers) -> bool:
    return dof == math.inf if isinstance(dof, float) else bool(np.isinf(dof).all())


@overload
def t_quantile(probability: float, dof: float) -> float: ...
@overload
def t_quantile(probability: float, dof: Array) -> Array: ...
@overload
def t_quantile(probability: Array | list[float], dof: Numbers) -> Array: ...
def t_quantile(probability: Numbers | list[float], dof: Numbers) -> Numbers:
    """Return quantiles of the standard t distribution."""
    return special.ndtri(probability) if _is_normal(dof) else special.stdtrit(dof, probability)


def t_variance(dof: float) -> float:
    """Return the variance of the standard t, dof / (dof - 2), or NaN where it has no finite one."""
    return 1 / (1 - 2 / dof) if dof > 2 else math.nan


def t_cdf(z: Array, dof: Numbers) -> Array:
    """Return the distribution function of the standard t."""
    if np.ndim(dof) == 0 and dof == 4:
        # The default for outliers has a closed form, in gap = 1 - |z| / √(4 + z²).
        with np.errstate(over="ignore"):
            length = np.sqrt(4 + z * z)
            gap = 4 / (length * (length + np.abs(z)))
        tail = gap * gap * (3 - gap) / 4
        return np.where(z < 0, tail, 1 - tail)
    cdf: Array = special.ndtr(z) if _is_normal(dof) else special.stdtr(dof, z)
    return cdf


def t_shortfall(z: Array, dof: Numbers) -> Array:
    """Return E max(z - T, 0) for a standard t variable T, or NaN where that is infinite.

    With distribution function F and density f, it is z F(z) + f(z) (dof + z²) / (dof - 1).
    """
    if _is_normal(dof):
        return z * special.ndtr(z) + np.exp(-(z**2) / 2) / math.sqrt(math.tau)
    logs = -special.betaln(dof / 2, 0.5) - (dof - 1) / 2 * np.log1p(z**2 / dof)
    return z * t_cdf(z, dof) + np.exp(logs) * np.sqrt(dof) / np.where(dof > 1, dof - 1, np.nan)


def t_log_density(square: Array, dof: float, dimensions: int = 1) -> Array:
    """Return the log density of the standard multivariate t, at squared distances from 0."""
    if math.isinf(dof):
        return -0.5 * (square + dimensions * math.log(2 * math.pi))
    half = dimensions / 2
    constant = special.gammaln(half) - special.betaln(dof / 2, half)
    log_density: Array = (
        constant - half * math.log(dof * math.pi) - (dof / 2 + half) * np.log1p(square / dof)
    )
    return log_density


def _t_log_densities(square: Array, dof: Array) -> Array:
    """Return `t_log_density` in one dimension, where the degrees of freedom differ by row."""
    dof = np.minimum(dof, 1e18)  # which is Gaussian to rounding
    return -special.betaln(dof / 2, 0.5) - np.log(dof) / 2 - (dof + 1) / 2 * np.log1p(square / dof)


@dataclass(frozen=True)
class Mixture:
    """The distribution of some quantity about its mean, for each of several rows.

    With probability weights[k], row i is offsets[i, k] + √squares[i, k] T, where T is a standard t
    variable. The components usually stand for nodes of the hyperparameters. The means are kept
    elsewhere, so an `offset` that a method takes or returns is a distance from the row's mean.
    """

    weights: Vector  # (components,)
    offsets: Matrix  # (rows, components), with a weighted mean of zero in each row
    squares: Matrix  # (rows, components): the squared scales, which are variances for Gaussians
    dof: Any  # a float, or a vector with one for each row if it comes from a `Satterthwaite`

    @staticmethod
    def single(squares: Vector, dof: float = math.inf) -> Mixture:
        """Return a mixture of one component, with this squared scale in each row."""
        return Mixture(np.ones(1), np.zeros((len(squares), 1)), squares[:, None], dof)

    def plus_noise(self, noise: Array) -> Mixture:
        """Add a noise variance to each squared scale, which turns a mean into a new observation."""
        return Mixture(self.weights, self.offsets, self.squares + noise, self.dof)

    def as_wide_as(self, other: Mixture) -> Mixture:
        """Give single t distributions the degrees of freedom at which they are as wide as others.

        The 95% intervals are matched, as far as one degree of freedom allows.
        """
        if other is self:
            return self
        ratios = or_one(other.squares[:, 0]) / or_one(self.squares[:, 0])
        ends = np.minimum(t_quantile(0.975, other.dof) * np.sqrt(ratios), t_quantile(0.975, 1.0))
        dof = np.array(other.dof)
        dof[ratios > 1] = special.stdtridf(0.975, ends[ratios > 1])
        return replace(self, dof=dof)

    def pooled(
        self, dispersions: Matrix, noise: Numbers, by_row: Matrix | None = None
    ) -> tuple[Mixture, Matrix]:
        """Join components of like width into eleven pools, and return each pool's mean dispersion.

        Each row's components are sorted by squares + noise, and their cumulative weight is cut at
        fixed edges. A pool keeps the mean and the second moment of what falls in it. `by_row`
        gives each row weights of its own. It and `dispersions` have shape (rows, components).
        """
        n_components = len(self.weights)
        if n_components < (len(_POOL_EDGES) if by_row is None else 2):
            return self, dispersions
        order = np.argsort(self.squares + noise, axis=1)
        pool_weights = np.diff(_POOL_EDGES)
        weights = self.weights[order] if by_row is None else np.take_along_axis(by_row, order, 1)
        cumulative = np.cumsum(weights, axis=1)
        # For each edge: the component that straddles it, and how much of its weight lies beyond.
        n_below = (cumulative[:, None, :] < _POOL_EDGES[:, None]).sum(axis=2)
        straddling = np.minimum(n_below, n_components - 1)
        beyond = np.take_along_axis(cumulative, straddling, 1) - _POOL_EDGES

        def pool_means(values: Matrix) -> Matrix:
            values = np.take_along_axis(values, order, 1)
            totals = np.take_along_axis(np.cumsum(weights * values, axis=1), straddling, 1)
            up_to_edges = totals - beyond * np.take_along_axis(values, straddling, 1)
            return np.diff(up_to_edges) / pool_weights

        offsets = pool_means(self.offsets)
        squares = np.maximum(pool_means(self.squares + self.offsets**2) - offsets**2, 0.0)
        return Mixture(pool_weights, offsets, squares, self.dof), pool_means(dispersions)

    def repeated(self, weights: Vector) -> Mixture:
        """Split each component into copies, one for each node of an independent variable."""
        offsets = np.repeat(self.offsets, len(weights), 1)
        squares = np.repeat(self.squares, len(weights), 1)
        return Mixture(np.outer(self.weights, weights).ravel(), offsets, squares, self.dof)

    def std(self) -> Vector:
        """Return each row's standard deviation, or NaN where it has no finite one."""
        within = self.squares @ self.weights
        inflation: Numbers
        if np.ndim(self.dof):
            inflation = 1 / np.where(self.dof > 2, 1 - 2 / self.dof, np.nan)
        else:
            inflation = t_variance(self.dof)
        within = np.where(within == 0, 0.0, within * inflation)
        return np.sqrt(within + self.offsets**2 @ self.weights)

    def log_density(self, offset: Vector) -> Vector:
        """Return each row's log density at its offset."""
        with np.errstate(divide="ignore", invalid="ignore"):
            z_squared = (offset[:, None] - self.offsets) ** 2 / self.squares
            if np.ndim(self.dof):
                standard = _t_log_densities(z_squared, self.dof[:, None])
            else:
                standard = t_log_density(z_squared, self.dof)
            by_component = standard - 0.5 * np.log(self.squares)
        return log_sum_exp(by_component + np.log(self.weights))

    def _standardised(self, offset: Vector) -> tuple[Matrix, Numbers]:
        """Return z by row and component, and degrees of freedom that broadcast against it."""
        with np.errstate(divide="ignore", invalid="ignore"):
            z = (offset[:, None] - self.offsets) / np.sqrt(self.squares)
        return z, self.dof[:, None] if np.ndim(self.dof) else self.dof

    def cdf_and_sf(self, offset: Vector) -> tuple[Vector, Vector]:
        """Return the probabilities below and above each offset, both accurate when tiny."""
        z, dof = self._standardised(offset)
        below = np.minimum(t_cdf(z, dof) @ self.weights, 1.0)
        above = np.minimum(t_cdf(-z, dof) @ self.weights, 1.0)
        return below, above

    def shortfall(self, offset: Vector) -> Vector:
        """Return E max(offset - X, 0) for each row's variable X."""
        z, dof = self._standardised(offset)
        return (np.sqrt(self.squares) * t_shortfall(z, dof)) @ self.weights

    def quantile(self, probability: Numbers) -> Vector:
        """Return each row's quantile as an offset, at one probability or at one for each row."""
        probabilities = np.broadcast_to(probability, len(self.squares))
        # An upper quantile is found as a lower quantile of the mirror image.
        sign = np.where(probabilities > 0.5, -1.0, 1.0)
        tail = np.minimum(probabilities, 1 - probabilities)
        overall_scale = np.sqrt((self.squares + self.offsets**2) @ self.weights)
        quantiles = t_quantile(tail, self.dof) * overall_scale
        if len(self.weights) > 1 and len(rows := np.flatnonzero(self.squares.min(axis=1) > 0)):
            offsets = (sign[:, None] * self.offsets)[rows]
            scales = np.sqrt(self.squares[rows])
            quantiles[rows] = self._lower_quantile(offsets, scales, tail[rows], quantiles[rows])
        return sign * quantiles

    def joint_dof(self) -> float:
        """Return the denominator degrees of freedom of an F test that all the rows are zero.

        The rows must be uncorrelated, and have equal variances.
        """
        return float(self.dof)

    def dof_given_smoothness(self) -> float:
        """Return `joint_dof` as it would be if each smooth's scale were known."""
        return self.joint_dof()

    def take(self, rows: Indices) -> Mixture:
        """Return the distributions of these rows, as a plain `Mixture`."""
        dof = self.dof[rows] if np.ndim(self.dof) else self.dof
        return Mixture(self.weights, self.offsets[rows], self.squares[rows], dof)

    def interval(self, level: float, mean: Vector) -> tuple[Vector, Vector]:
        """Return each row's equal-tailed interval, given its mean.

        A row takes the cheapest route that is accurate for it: the quantiles of a single t, a
        series about the Gaussian, or a search for each end.
        """
        tail = (1 - level) / 2
        critical = -t_quantile(tail, self.dof)
        if len(self.weights) == 1:
            half_width = critical * np.sqrt(self.squares[:, 0])
            return mean - half_width, mean + half_width
        scale, means, excesses, unlikeness = self._against_one_component()
        lower, upper = -critical * scale, critical * scale
        unsolved: Mask = (unlikeness > _ALIKE) & (scale > 0)
        if _is_normal(self.dof) and (near := unsolved & (unlikeness < _NEARLY_ALIKE)).any():
            tried = slice(None) if near.all() else near  # a slice copies nothing
            with np.errstate(all="ignore"):
                ends, converged = moved_quantiles(
                    means[tried], excesses[tried], self.weights, np.array([-critical, critical])
                )
            unsolved[tried] = ~converged
            guesses = [lower[tried], upper[tried]]
            lower[tried], upper[tried] = np.where(converged, ends * scale[tried], guesses)
        if len(rows := unsolved.nonzero()[0]):
            offsets, scales = self.offsets[rows], np.sqrt(self.squares[rows])
            # The upper end is the lower end of the mirror image.
            lower[rows], mirrored = self._lower_quantile(
                np.concatenate([offsets, -offsets]),
                np.concatenate([scales, scales]),
                tail,
                np.concatenate([lower[rows], -upper[rows]]),
            ).reshape(2, -1)
            upper[rows] = -mirrored
        return mean + lower, mean + upper

    def _against_one_component(self) -> tuple[Vector, Matrix, Matrix, Vector]:
        """Compare each row with the single t whose squared scale is Σ weight (square + offset²).

        Return that scale; in its units, the components' means and their squared scales less 1; and
        a rough size of the third and fourth cumulants by which the mixture differs from that t.
        """
        between = self.offsets**2 @ self.weights
        square = self.squares @ self.weights + between
        scale, divisor = np.sqrt(square), or_one(square)
        means = self.offsets / or_one(scale)[:, None]
        excesses = self.squares / divisor[:, None]
        excesses -= 1.0
        between /= divisor
        unlikeness = np.abs((excesses * means) @ self.weights) + excesses**2 @ self.weights
        unlikeness += np.sqrt(between) * between + between / self.dof
        return scale, means, excesses, unlikeness

    def _lower_quantile(
        self, offsets: Matrix, scales: Matrix, tail: Numbers, start: Vector
    ) -> Vector:
        """Solve F(x) = tail in each row, by Halley's method with bisection as a safeguard.

        The step is -miss / (F′ - miss F″ / 2F′), where miss = F(x) - tail. The least and the
        greatest of the components' own quantiles bracket the answer.
        """
        dof = self.dof
        by_component = offsets + np.reshape(t_quantile(tail, dof), (-1, 1)) * scales
        tails = np.broadcast_to(tail, len(start))
        low, high = by_component.min(axis=1), by_component.max(axis=1)
        quantiles = np.clip(start, low, high)
        rows = np.arange(len(quantiles))  # those that are still being solved
        for _ in range(200):
            x, scale, target = quantiles[rows], scales[rows], tails[rows]
            z = (x[:, None] - offsets[rows]) / scale
            miss = t_cdf(z, dof) @ self.weights - target
            densities = np.exp(t_log_density(z**2, dof)) / scale
            density = densities @ self.weights  # F′
            decline = (densities * z * (1 + 1 / dof) / (1 + z**2 / dof) / scale) @ self.weights
            low[rows] = np.where(miss < 0, x, low[rows])
            high[rows] = np.where(miss > 0, x, high[rows])
            with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
                proposed = x - miss / (density + miss * decline / (2 * density))  # F″ = -decline
            inside = (proposed >= low[rows]) & (proposed <= high[rows])
            quantiles[rows] = np.where(inside, proposed, (low[rows] + high[rows]) / 2)
            # Halley's method cubes the error, so a step from a miss of 1e-4 leaves about 1e-12.
            rows = rows[np.abs(miss) > np.where(inside, 1e-4, 1e-12) * target]
            if not len(rows):
                break
        return quantiles


@dataclass(frozen=True)
class Satterthwaite(Mixture):
    """A single t distribution for each row, with Satterthwaite's degrees of freedom.

    A row whose variance is estimated as v has 2 v² / var(v) degrees of freedom. By the delta
    method, var(v) is the sum of the squared changes in v over some moves of the hyperparameters.
    The moves are uncorrelated, and each is one standard error long.
    """

    dof: Vector
    changes: Matrix  # (rows, moves): the change in each row's variance
    noise_changes: Vector  # (moves,): the change in the log of the noise variance
    smooth_moves: Matrix | None = None  # (smooths, moves): the change in each smooth's scale
    is_bounded: bool = False  # by `as_differences`, after which adding noise never narrows a row

    @staticmethod
    def of(squares: Vector, changes: Matrix, noise_changes: Vector) -> Satterthwaite:
        """Find the degrees of freedom of rows with these variances. None gets fewer than 1."""
        relative_variance = row_squares(changes / or_one(squares)[:, None])
        dof = np.maximum(2 / np.maximum(relative_variance, 1e-12), 1.0)
        offsets = np.zeros((len(squares), 1))
        return Satterthwaite(np.ones(1), offsets, squares[:, None], dof, changes, noise_changes)

    def plus_noise(self, noise: Array) -> Mixture:
        """Add the estimated noise variance, and find the degrees of freedom of the sum."""
        changes = self.changes + noise * self.noise_changes
        summed = self.of((self.squares + noise)[:, 0], changes, self.noise_changes)
        if not self.is_bounded:
            return summed
        # Two moments can lose the long tail of a small part, which the sum has too.
        ends = t_quantile(0.975, self.dof) * np.sqrt(self.squares / or_one(summed.squares))[:, 0]
        is_narrower = ends > (1 + 1e-9) * t_quantile(0.975, summed.dof)
        summed.dof[is_narrower] = special.stdtridf(0.975, (1 + 1e-6) * ends[is_narrower])
        return summed

    def as_differences(self, least_dof: float, chosen: Mask) -> Satterthwaite:
        """Bound the tails of rows whose variance is a difference of mean squares.

        None of those has under `least_dof` degrees of freedom, ν. A variance v with fewer, d, is at
        most a mean square on ν that has its error, which is v √(ν / d). So the row takes the
        degrees of freedom of that mean square's 95% interval, which is narrower than a t's on d.
        """
        nu = min(least_dof, _MOST_BOUNDING_DOF)
        if not (self.dof < _MOST_BOUNDING_DOF).any():
            return self
        chosen = chosen & (self.dof < nu)
        ratios = nu * row_squares(self.changes[chosen] / or_one(self.squares[chosen])) / 2
        ends = np.minimum(t_quantile(0.975, nu) * ratios**0.25, t_quantile(0.975, 1.0))
        dof = self.dof.copy()
        dof[chosen] = np.maximum(dof[chosen], special.stdtridf(0.975, ends))
        return replace(self, dof=dof, is_bounded=True)

    def raised_to_one_dof(self, chosen: Mask) -> Satterthwaite:
        """Raise each chosen variance that is so near 0 that it has under one degree of freedom."""
        least = np.sqrt(row_squares(self.changes) / 2)
        is_raised = chosen & (self.squares[:, 0] < least)
        squares = np.where(is_raised, least, self.squares[:, 0])
        return replace(self, squares=squares[:, None], dof=np.where(is_raised, 1.0, self.dof))

    def joint_dof(self) -> float:
        """Return the degrees of freedom of the rows' mean variance, which no rotation changes."""
        changes = self.changes.mean(axis=0, keepdims=True)
        return float(self.of(self.squares.mean(axis=0), changes, self.noise_changes).dof[0])

    def dof_given_smoothness(self) -> float:
        """Return `joint_dof` over the combinations of moves that change no smooth's scale."""
        smooth_moves = self.smooth_moves
        if smooth_moves is None:  # any move may then be a smooth's, except the last
            smooth_moves = np.eye(self.changes.shape[1])[:-1]
        return replace(self, changes=self.changes @ null_space(smooth_moves)).joint_dof()

    def interval(self, level: float, mean: Vector) -> tuple[Vector, Vector]:
        half_width = special.stdtrit(self.dof, (1 + level) / 2) * np.sqrt(self.squares[:, 0])
        return mean - half_width, mean + half_width
