"""Gibbs steps for a regression with random intercepts and autoregressive paths.

An imputation needs one posterior draw of such a regression for every column at every sweep, and
each is close to the last. So these steps carry on from the last draw, where a fit would start
afresh. The response and the covariates should have sds of about 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from linbayes.core.linalg.arrays import (
    Indices,
    Mask,
    Matrix,
    Vector,
    log_softmax,
    log_sum_exp,
    or_one,
)
from linbayes.core.linalg.factor import damped_cholesky
from linbayes.core.linalg.tridiagonal import Tridiagonal

_LOG_SDS = -9.0, 3.0  # the range of a log sd
_MOST_FISHER_Z = 7.0  # atanh of a correlation, at which a path is all but a random walk
_BRACKET = 3.0  # the width in which a slice sampler looks for a log sd or a Fisher z


@dataclass(frozen=True)
class LevelIndex:
    """Each row's level of a grouping, or its point on a path."""

    codes: Indices
    gaps: Vector  # in steps back to the level before; infinite for a group or a series' start
    whole_steps: bool = False  # so that the correlation may be negative

    @staticmethod
    def of_groups(codes: Indices, n_levels: int | None = None) -> LevelIndex:
        return LevelIndex(codes, np.full(n_levels or codes.max() + 1, np.inf))

    def __len__(self) -> int:
        return len(self.gaps)

    @cached_property
    def linked(self) -> Mask:
        """Which levels follow another on a path."""
        return np.isfinite(self.gaps)

    @cached_property
    def is_path(self) -> bool:
        return bool(self.linked.any())

    @cached_property
    def sizes(self) -> Indices:
        return np.bincount(self.codes, minlength=len(self))

    @cached_property
    def _steps(self) -> Vector:
        gaps = np.where(self.linked, self.gaps, 1.0)
        return np.rint(gaps) if self.whole_steps else gaps

    def take(self, rows: Indices) -> LevelIndex:
        return replace(self, codes=self.codes[rows])

    def sums(self, values: Vector | Mask) -> Vector:
        return np.bincount(self.codes, values, len(self)).astype(float)

    def means(self, columns: Matrix, weight: Vector | None = None) -> Matrix:
        """Average each column within each level. A level with no weight gets 0."""
        totals = or_one(self.sizes.astype(float) if weight is None else self.sums(weight))
        means = np.empty((len(self), columns.shape[1]))
        for at, column in enumerate(columns.T):
            means[:, at] = self.sums(column if weight is None else column * weight) / totals
        return means

    def is_constant(self, values: Vector | Indices) -> bool:
        """Whether the rows of each level all have the same value."""
        last = np.empty(len(self), values.dtype)
        last[self.codes] = values
        return bool((last[self.codes] == values).all())

    def precision(self, log_step: float, fisher_z: float = 0.0) -> Tridiagonal:
        """Return the prior precision of effects whose correlation over a step is tanh(z).

        `log_step` is the log sd of what one step adds, which for a group is its whole effect.
        """
        variance = (math.exp(log_step) * math.cosh(fisher_z)) ** 2
        if not self.is_path:
            return Tridiagonal(np.full(len(self), 1 / variance), np.zeros(len(self)))
        kept = self.linked * math.tanh(fisher_z) ** self._steps
        of_innovations = 1 / (variance * np.maximum(1 - kept**2, 1e-9))
        diagonal = of_innovations.copy()
        diagonal[:-1] += (kept**2 * of_innovations)[1:]
        return Tridiagonal(diagonal, -kept * of_innovations)

    def log_prior(self, log_step: float, fisher_z: float) -> float:
        """An effect's sd is half-Cauchy, and the correlation has the arcsine law."""
        lowest = -_MOST_FISHER_Z if self.whole_steps else 0.0
        if not lowest <= fisher_z <= _MOST_FISHER_Z:
            return -math.inf
        log_cosh = math.log(math.cosh(fisher_z))
        return _half_cauchy(log_step + log_cosh) - log_cosh

    def precision_behind(self, effects: Vector, rng: np.random.Generator) -> Tridiagonal:
        """Draw a path's scale and correlation given its values, and return their precision."""
        grid = np.arange(-3.0 if self.whole_steps else 0.0, _MOST_FISHER_Z, 0.1)
        squares, logs = np.empty((2, len(grid)))
        for at, fisher_z in enumerate(grid):
            unit = self.precision(0.0, fisher_z)
            squares[at] = max(float(effects @ unit.times(effects)), 1e-200)
            logs[at] = (unit.log_pivots.sum() - len(self) * math.log(squares[at])) / 2
        at = int(np.argmax(logs - np.log(np.cosh(grid)) + rng.gumbel(size=len(grid))))
        return self.precision(math.log(squares[at] / rng.chisquare(len(self))) / 2, grid[at])


def _half_cauchy(log_sd: float) -> float:
    """The log density of the log of an sd whose prior is half-Cauchy."""
    if not _LOG_SDS[0] <= log_sd <= _LOG_SDS[1]:
        return -math.inf
    return log_sd - math.log1p(math.exp(2 * log_sd))


@dataclass(frozen=True)
class Covariates:
    """What a column is regressed on."""

    x: Matrix
    prior: Vector  # the precision of each coefficient
    terms: Sequence[LevelIndex]
    weight: Vector  # the power of each row's likelihood


@dataclass(frozen=True)
class _Collapsed:
    """One term's share of a regression, with its effects and the coefficients integrated out."""

    index: LevelIndex
    prior: Vector
    count: float
    totals: Vector  # of each level's precisions, at a noise sd of 1
    powers: Vector  # of each level's whole likelihood, which is its mean sampling weight
    means: Matrix  # by level, of the covariates and then the response
    scatter: Matrix  # within levels

    @staticmethod
    def of(index: LevelIndex, given: Covariates, y: Vector, precision: Vector) -> _Collapsed:
        columns, weight = np.column_stack([given.x, y]), given.weight * precision
        means = index.means(columns, weight)
        within = columns - means[index.codes]
        powers = np.ones(len(index))
        if not index.is_path:
            powers = or_one(index.sums(given.weight) / or_one(index.sums(weight > 0)))
        scatter = (within.T * weight) @ within
        count = float(given.weight.sum())
        return _Collapsed(index, given.prior, count, index.sums(weight), powers, means, scatter)

    def _factors(self, scales: Vector) -> tuple[Tridiagonal, Tridiagonal, Matrix]:
        """The effects' prior and posterior precisions, and the root of what they leave."""
        log_noise, log_step, fisher_z = scales
        noise_precision = math.exp(-2 * log_noise)
        information, prior = self.totals * noise_precision, self.index.precision(log_step, fisher_z)
        prior = Tridiagonal(prior.diagonal * self.powers, prior.links)
        posterior = Tridiagonal(prior.diagonal + information, prior.links)
        # (Q⁻¹ + D⁻¹)⁻¹ = D (D + Q)⁻¹ Q, which takes no differences.
        between = (self.means.T * information) @ posterior.solve(prior.times(self.means))
        whole = self.scatter * noise_precision + between + np.diag(np.append(self.prior, 1e-12))
        return prior, posterior, damped_cholesky(whole)

    def log_posterior(self, scales: Vector) -> float:
        """Of the log noise sd, the log sd of a step and the Fisher z, but for a constant."""
        log_prior = _half_cauchy(scales[0]) + self.index.log_prior(scales[1], scales[2])
        if log_prior == -math.inf:
            return log_prior
        prior, posterior, root = self._factors(scales)
        volume = self.powers @ (posterior.log_pivots - prior.log_pivots) / 2
        volume += np.log(root.diagonal()[:-1]).sum() + self.count * scales[0]
        return float(log_prior - volume - root[-1, -1] ** 2 / 2)

    def drawn(self, scales: Vector, rng: np.random.Generator) -> tuple[Vector, Vector]:
        """Draw the coefficients, and then the effects."""
        _, posterior, root = self._factors(scales)
        slopes = root[:-1, -1] + rng.standard_normal(len(self.prior))
        if len(slopes):
            slopes = solve_triangular(root[:-1, :-1], slopes, check_finite=False)
        pull = self.totals * math.exp(-2 * scales[0]) * (self.means @ np.append(-slopes, 1.0))
        return slopes, posterior.solve(pull) + np.sqrt(self.powers) * posterior.noise(rng)


def sliced(
    log_density: Callable[[Vector], float],
    point: Vector,
    coordinates: Sequence[int],
    rng: np.random.Generator,
) -> Vector:
    """Move each of these coordinates by slice sampling (Neal 2003), without stepping out."""
    current = log_density(point) if coordinates else 0.0
    for at in coordinates:
        height, low = current - rng.exponential(), point[at] - _BRACKET * rng.random()
        high, tried = low + _BRACKET, point.copy()
        while high - low > 1e-9:
            tried[at] = rng.uniform(low, high)
            if (value := log_density(tried)) > height:
                point, current = tried, value
                break
            low, high = (tried[at], high) if tried[at] < point[at] else (low, tried[at])
    return point


@dataclass(frozen=True)
class MixedDraw:
    """One draw of a regression: y = fixed part + an effect for each term + noise."""

    fixed: Vector  # by row
    effects: tuple[Vector, ...]  # by term and level
    scales: tuple[tuple[float, float], ...]  # by term: the log sd of a step, and the Fisher z
    log_noise: float = 0.0

    @staticmethod
    def first(terms: Sequence[LevelIndex], n_rows: int, level: float = 0.0) -> MixedDraw:
        scales = tuple((-1.0, 1.0 if term.is_path else 0.0) for term in terms)
        return MixedDraw(np.full(n_rows, level), tuple(np.zeros(len(t)) for t in terms), scales)

    def mean(self, terms: Sequence[LevelIndex]) -> Vector:
        pairs = zip(self.effects, terms, strict=True)
        return sum((effects[term.codes] for effects, term in pairs), self.fixed)

    def redrawn(
        self,
        given: Covariates,
        y: Vector,
        rng: np.random.Generator,
        precision: Vector | None = None,
        *,
        known_noise: bool = False,
    ) -> MixedDraw:
        """Draw each term in turn, together with its scales, the coefficients and the noise."""
        precision = np.ones(len(y)) if precision is None else precision
        effects, scales, log_noise = list(self.effects), list(self.scales), self.log_noise
        noise = [] if known_noise else [0]
        if not given.terms:
            # One level that holds every row, at the least sd there is, is no term at all.
            alone = _Collapsed.of(LevelIndex.of_groups(np.zeros(len(y), int)), given, y, precision)
            point = sliced(alone.log_posterior, np.array([log_noise, _LOG_SDS[0], 0]), noise, rng)
            return MixedDraw(given.x @ alone.drawn(point, rng)[0], (), (), point[0])
        left = y - self.mean(given.terms) + self.fixed
        for at, term in enumerate(given.terms):
            left = left + effects[at][term.codes]
            collapsed = _Collapsed.of(term, given, left, precision)
            free = [*noise, 1, 2] if term.is_path else [*noise, 1]
            point = sliced(collapsed.log_posterior, np.array([log_noise, *scales[at]]), free, rng)
            log_noise, scales[at] = point[0], (point[1], point[2])
            slopes, effects[at] = collapsed.drawn(point, rng)
            left = left - effects[at][term.codes]
        return MixedDraw(given.x @ slopes, tuple(effects), tuple(scales), log_noise)


@dataclass(frozen=True)
class ClassDraw:
    """One draw of a multinomial regression: a `MixedDraw` of log odds for each later class."""

    log_odds: tuple[MixedDraw, ...]

    @staticmethod
    def first(given: Covariates, codes: Indices, n_classes: int) -> ClassDraw:
        logs = np.log(np.bincount(codes, given.weight, n_classes) + 0.5)
        return ClassDraw(
            tuple(MixedDraw.first(given.terms, len(codes), log - logs[0]) for log in logs[1:])
        )

    def _logits(self, terms: Sequence[LevelIndex]) -> Matrix:
        return np.pad(np.column_stack([own.mean(terms) for own in self.log_odds]), ((0, 0), (1, 0)))

    def log_chances(self, terms: Sequence[LevelIndex]) -> Matrix:
        return log_softmax(self._logits(terms))

    def redrawn(self, given: Covariates, codes: Indices, rng: np.random.Generator) -> ClassDraw:
        """Draw each class against the rest, as Polson, Scott and Windle (2013) do."""
        logits, draws = self._logits(given.terms), []
        for label, draw in enumerate(self.log_odds, start=1):
            rest = log_sum_exp(np.delete(logits, label, axis=1))
            precision = _polya_gamma(logits[:, label] - rest, rng)
            working = rest + ((codes == label) - 0.5) / precision
            draws.append(draw.redrawn(given, working, rng, precision, known_noise=True))
            logits[:, label] = draws[-1].mean(given.terms)
        return ClassDraw(tuple(draws))


def _polya_gamma(z: Vector, rng: np.random.Generator) -> Vector:
    """Draw PG(1, z): the first term of its series, and a gamma with the moments of the rest."""
    z = np.maximum(np.abs(z), 0.01)
    tanh = np.tanh(z / 2)
    first = 2 / (math.pi**2 + z**2)
    mean = tanh / (2 * z) - first
    variance = (2 * tanh - z * (1 - tanh**2)) / (4 * z**3) - first**2
    return first * rng.exponential(size=len(z)) + rng.gamma(mean**2 / variance, variance / mean)
