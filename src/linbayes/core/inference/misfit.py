"""Tests of what is left in a model's residuals. Each says how sure a pattern is, and how large."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.special import chdtrc, fdtrc, ndtr

from linbayes.core.linalg.arrays import Indices, Matrix, Vector, column_norms, dense, or_one
from linbayes.core.summaries.timeline import as_points

_FEWEST_NEIGHBOURS = 8
_SURPRISING = 4.0  # a level's squared residuals over their expected sum


class Pattern(NamedTuple):
    p_value: float
    share: float  # of the residuals' variance, less what chance would give
    fitted: Vector


def ranked(values: Vector, counts: Vector) -> Vector:
    """Mid-ranks, between 0 and 1."""
    places = np.unique(values, return_inverse=True)[1]
    sizes = np.bincount(places, counts)
    return ((np.cumsum(sizes) - sizes / 2) / sizes.sum())[places]


def bends(values: Vector, counts: Vector, degree: int) -> Matrix:
    """Polynomials in the ranks, so that no far value has the test to itself."""
    return dense(np.polynomial.legendre.legvander(2 * ranked(values, counts) - 1, degree)[:, 1:])


@dataclass(frozen=True)
class Residuals:
    """Standardised, each with the root of its information about η, and its count."""

    z: Vector
    sharpness: Vector
    counts: Vector
    spent: float = 0.0  # the degrees of freedom that groups and smooths took from them
    # Of classes, z has a variance of 1 however small its usual value. Where they lie far apart that
    # rests on rare surprises, and the spread of the rows that were seen is no yardstick.
    least_variance: float = 0.0
    clusters: Indices | None = None  # within which they may be alike in any way

    def _scaled(self, columns: Matrix) -> Matrix:
        return columns * (self.sharpness * np.sqrt(self.counts))[:, None]

    def span(self, columns: Matrix) -> Matrix:
        """Of the constant and some columns."""
        centred = columns - columns.mean(axis=0)
        standard = centred / or_one(column_norms(centred))
        return orth(
            self._scaled(np.column_stack([np.full(len(self.z), len(self.z) ** -0.5), standard])),
            1e-9,
        )

    def pattern(self, basis: Matrix, given: Matrix, *, robust: bool = False) -> Pattern:
        """Along a basis, beyond the span that is `given`. If `robust`, despite uneven noise."""
        roots = np.sqrt(self.counts)
        own, residual = self._scaled(basis), self.z * roots
        residual = residual - given @ (residual @ given)
        own = own / or_one(column_norms(own))
        left, values, _ = np.linalg.svd(own - given @ (given.T @ own), full_matrices=False)
        left = left[:, values > 1e-6]
        size, along = left.shape[1], residual @ left
        dof, total = self.counts.sum() - self.spent - given.shape[1] - size, residual @ residual
        if not size or dof < 3 or not total > 0:
            return Pattern(1.0, 0.0, 0 * residual)
        total = max(total, self.least_variance * self.counts.sum())
        rest = max(total - along @ along, 1e-300) / dof
        p_value = float(fdtrc(size, dof, along @ along / size / rest))
        if self.clusters is not None:
            scores = left * residual[:, None]
            each = np.column_stack([np.bincount(self.clusters, own) for own in scores.T])
            statistic = along @ np.linalg.lstsq(each.T @ each, along, rcond=None)[0]
            p_value = max(p_value, float(chdtrc(size, statistic)))
        elif robust:
            each = left * (residual / roots)[:, None]
            statistic = along @ np.linalg.lstsq(each.T @ each, along, rcond=None)[0]
            robust_p = float(chdtrc(size, statistic))
            if self.least_variance:  # a few surprises would make the plain test far too sure
                p_value = max(p_value, robust_p)
            elif robust_p >= 0.1:
                p_value = 1.0
        return Pattern(p_value, (along @ along - size * rest) / total, left @ along / roots)

    def in_eta(self, share: float) -> float:
        """The root mean square, on the scale of η, of a pattern with this share."""
        return math.sqrt(
            max(share, 0.0) * (self.counts @ self.z**2) / (self.counts @ self.sharpness**2)
        )

    def slopes_within(self, codes: Indices, values: Vector) -> tuple[float, float]:
        """Whether the slope along some values differs by level: the p-value, and its share."""
        precision = self.counts * self.sharpness**2
        sizes = or_one(dense(np.bincount(codes, precision)))
        x = values - (np.bincount(codes, precision * values) / sizes)[codes]
        x[np.abs(x) < 1e-9 * np.ptp(values)] = 0.0
        if not x.any():
            return 1.0, 0.0
        means = np.bincount(codes, self.counts * self.sharpness * self.z) / sizes
        z, spent = self.z - self.sharpness * means[codes], max(self.spent, len(np.unique(codes)))
        return replace(self, z=z, sharpness=self.sharpness * x, spent=spent).within(codes)

    def within(self, codes: Indices) -> tuple[float, float]:
        """Whether rows of one level are alike: the p-value, and their correlation."""
        weight, n = self.counts * self.sharpness, self.counts.sum() - self.spent
        z = self.z - self.sharpness * (weight @ self.z) / (weight @ self.sharpness)
        sizes = dense(np.bincount(codes, weight * self.sharpness))
        levels = int(np.count_nonzero(sizes))
        variances = sizes
        if self.least_variance:  # one surprise alone then says nothing of its level
            squares = np.bincount(codes, weight * self.sharpness * z**2)
            variances = np.maximum(sizes, squares / _SURPRISING)
        between = float((np.bincount(codes, weight * z) ** 2 / or_one(variances)).sum())
        if levels < 2 or n - levels < max(3, n / 10) or not between > 0:
            return 1.0, 0.0
        total = max(float(self.counts @ z**2), self.least_variance * n)
        ratio = between / (levels - 1) / (max(total - between, 1e-12 * between) / (n - levels))
        return float(fdtrc(levels - 1, n - levels, ratio)), (ratio - 1) / (ratio - 1 + n / levels)

    def kurtosis(self) -> tuple[float, float]:
        """The p-value of heavy tails, by Anscombe and Glynn's test, and the excess kurtosis."""
        n = float(self.counts.sum())
        gaps = self.z - self.counts @ self.z / n
        if n < 20 or not gaps.any():
            return 1.0, 0.0
        found = n * float(self.counts @ gaps**4) / float(self.counts @ gaps**2) ** 2
        variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
        skew = 6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9))
        skew *= math.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
        a = 6 + 8 / skew * (2 / skew + math.sqrt(1 + 4 / skew**2))
        x = max(found - 3 * (n - 1) / (n + 1), 0.0) / math.sqrt(variance)
        root = np.cbrt((1 - 2 / a) / (1 + x * math.sqrt(2 / (a - 4))))
        return float(ndtr((root - 1 + 2 / (9 * a)) / math.sqrt(2 / (9 * a)))), found - 3


def serial_correlation(
    scores: Vector, counts: Vector, times: Vector, series: Indices
) -> tuple[float, float]:
    """Between neighbouring times in each series, about its own mean. First, its normal score."""
    points, places = np.unique(as_points(series, times), return_inverse=True)
    sizes, own = np.bincount(places, counts), np.unique(points.real, return_inverse=True)[1]
    means = np.bincount(places, counts * scores) / sizes
    gaps = np.sqrt(sizes) * (
        means - (np.bincount(own, sizes * means) / np.bincount(own, sizes))[own]
    )
    products, lengths = (gaps[1:] * gaps[:-1])[np.diff(own) == 0], np.bincount(own)
    squares = np.bincount(own, gaps**2)
    if (lengths - 2).clip(0).sum() < _FEWEST_NEIGHBOURS or not products.any():
        return 0.0, 0.0
    # In any order at random, taking out the means would leave the products this far below zero.
    excess = products.sum() + (squares / lengths).sum()
    return excess / math.sqrt(products @ products), excess / squares.sum()


def score_statistic(gradient: Vector, information: Matrix, n: float) -> tuple[float, int]:
    """And its degrees of freedom: the directions that n rows of standardised columns inform."""
    values, axes = np.linalg.eigh(information)
    known = values > 1e-9 * n
    return float(((gradient @ axes[:, known]) ** 2 / values[known]).sum()), int(known.sum())
