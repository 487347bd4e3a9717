"""This module tests a model's residuals for patterns, and gives each a p-value and a size."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth
from scipy.special import chdtrc, fdtrc, ndtr

from linbayes.common.arrays import Indices, Matrix, Vector, column_norms, dense, or_one
from linbayes.core.summaries.timeline import as_points

_FEWEST_NEIGHBOURS = 8  # times beyond the first two of each series, for a serial correlation
# Past this ratio of a level's squared residuals to their expected sum, its variance is raised.
_SURPRISING = 4.0
_MOST_ADJUSTED_AXES = 6  # of a pattern, as allowing for a hat matrix costs their square
_LEAST_UNFITTED = 1e-3  # of what a fit leaves of an average axis, or of one row
_ROBUST_VETO = 0.1  # a robust p-value from which a pattern is put down to uneven noise


class ResidualTest(NamedTuple):
    """A test statistic, with its p-value and its name. The name is empty if there was no test."""

    statistic: float
    p_value: float
    name: str


NO_TEST = ResidualTest(0.0, 1.0, "")


def chi_square_test(statistic: float, dof: int, name: str = "Chi-square") -> ResidualTest:
    if not dof:
        return NO_TEST
    freedom = f"{dof} degree{'' if dof == 1 else 's'} of freedom"
    return ResidualTest(float(statistic), float(chdtrc(dof, statistic)), f"{name} on {freedom}")


def _f_test(statistic: float, dof: int, error_dof: float) -> ResidualTest:
    name = f"F on {dof} and {error_dof:.0f} degrees of freedom"
    return ResidualTest(float(statistic), float(fdtrc(dof, error_dof, statistic)), name)


class Pattern(NamedTuple):
    """The result of regressing the residuals on a basis."""

    test: ResidualTest
    share: float  # of the residuals' variance that it explains, less what chance would give
    fitted: Vector  # (rows,): the part of each standardised residual that it explains


def ranked(values: Vector, counts: Vector) -> Vector:
    """Return each value's mid-rank, as a share of the total count between 0 and 1."""
    places = np.unique(values, return_inverse=True)[1]
    sizes = np.bincount(places, counts)
    return ((np.cumsum(sizes) - sizes / 2) / sizes.sum())[places]


def bends(values: Vector, counts: Vector, degree: int) -> Matrix:
    """Return Legendre polynomials in the values' ranks, without the constant: (rows, degree).

    They are a basis for a missed curve, in which no far value has the test to itself.
    """
    return dense(np.polynomial.legendre.legvander(2 * ranked(values, counts) - 1, degree)[:, 1:])


@dataclass(frozen=True)
class Residuals:
    """A model's standardised residuals, with what is needed to test them. Arrays are (rows,).

    If a row's linear predictor is too low by a small δ, its residual has a mean of about
    `sharpness` × δ. So a regression of z on `sharpness` times some columns is the score test for
    adding those columns to η.
    """

    z: Vector  # each has a variance of about 1, or a common one
    sharpness: Vector  # the root of one row's information about η
    counts: Vector  # the rows that each stands for
    spent: float = 0.0  # the degrees of freedom that groups and smooths took from them
    # For classes, z has a variance of 1 however small its usual value. Where they lie far apart
    # that rests on rare surprises, so the variance of the rows that were seen is raised to this.
    least_variance: float = 0.0
    clusters: Indices | None = None  # within which the residuals may be correlated in any way
    # Whether `sharpness` depends on the response, as it does for a time. An early event then has
    # hardly any, and so a vast z, which would swamp a plain estimate of the variance.
    is_observed: bool = False
    # From orthonormal columns A to AᵀHA, for the hat matrix H of a fit with groups or smooths.
    hat: Callable[[Matrix], Matrix] | None = None

    def _sum_of_squares(self, z: Vector) -> float:
        """Return Σ z² over the rows, or an estimate of it that weighs them by their information."""
        if not self.is_observed:
            return float(self.counts @ z**2)
        return float(self.counts.sum() * np.average(z**2, weights=self.counts * self.sharpness**2))

    def _weighted(self, columns: Matrix) -> Matrix:
        return columns * (self.sharpness * np.sqrt(self.counts))[:, None]

    def span(self, columns: Matrix, *, has_level: bool = True) -> Matrix:
        """Return an orthonormal basis of a constant and these columns, weighted for `pattern`.

        Without `has_level`, the constant is left out.
        """
        if not has_level:
            return orth(self._weighted(columns / or_one(column_norms(columns))), 1e-9)
        centred = columns - columns.mean(axis=0)
        constant = np.full(len(self.z), len(self.z) ** -0.5)
        standardised = np.column_stack([constant, centred / or_one(column_norms(centred))])
        return orth(self._weighted(standardised), 1e-9)

    def pattern(self, basis: Matrix, given: Matrix, *, robust: bool = False) -> Pattern:
        """Test the residuals along the columns of `basis`, beyond those `given`, by an F test.

        `given` is from `span`. With clusters, the p-value is at least that of a cluster-robust
        score test. Otherwise `robust` adds a score test that allows for uneven noise. That too is a
        floor for the p-value of classes and times. For other responses it can only dismiss one.
        """
        root_counts = np.sqrt(self.counts)
        residual = self.z * root_counts
        residual = residual - given @ (residual @ given)
        columns = self._weighted(basis)
        columns = columns / or_one(column_norms(columns))
        beyond_given = columns - given @ (given.T @ columns)
        axes, singular_values, _ = np.linalg.svd(beyond_given, full_matrices=False)
        axes = axes[:, singular_values > 1e-6]
        rank = axes.shape[1]
        dof = self.counts.sum() - self.spent - given.shape[1] - rank
        total = self._sum_of_squares(residual / root_counts)
        hat = self.hat if rank <= _MOST_ADJUSTED_AXES else None
        if hat is None:
            has_room = dof >= 3
        else:  # where a series takes up nearly all of each row, what is left still has a shape
            has_room = dof + rank > _LEAST_UNFITTED and dof + self.spent >= 6
        if not (rank and has_room and total > 0):
            return Pattern(NO_TEST, 0.0, np.zeros(len(residual)))
        score = residual @ axes
        fitted = axes @ score / root_counts
        total = max(total, self.least_variance * self.counts.sum())
        dof_of_total = dof
        if hat is not None:
            # The fit's own effects took up part of any pattern, and the same part of the noise.
            variances, rotation = np.linalg.eigh(np.eye(rank) - hat(axes))
            axes = axes @ rotation
            dof_of_total = dof + self.spent
            unfitted = (dof + rank) / (dof_of_total + rank)  # the share, of an average axis
            score = score @ rotation / np.sqrt(np.maximum(variances, _LEAST_UNFITTED * unfitted))
            total /= unfitted
            dof = max(dof, dof_of_total / 2)  # as it rests on all the rows, though not equally
        explained = score @ score
        variance = max(total - explained, 1e-300) / dof_of_total
        test = _f_test(explained / rank / variance, rank, dof)
        if self.clusters is not None:
            by_row = axes * residual[:, None]
            by_cluster = np.column_stack([np.bincount(self.clusters, axis) for axis in by_row.T])
            test = max(test, _robust_test(score, dense(by_cluster)), key=lambda test: test.p_value)
        elif robust:
            robust_test = _robust_test(score, axes * (residual / root_counts)[:, None])
            # Among classes or times, a few surprises would make the plain test far too sure.
            if self.least_variance or self.is_observed or robust_test.p_value >= _ROBUST_VETO:
                test = max(test, robust_test, key=lambda test: test.p_value)
        return Pattern(test, (explained - rank * variance) / total, fitted)

    def in_eta(self, share: float) -> float:
        """Return the root mean square, on the scale of η, of a pattern with this share."""
        explained = max(share, 0.0) * self._sum_of_squares(self.z)
        return math.sqrt(explained / (self.counts @ self.sharpness**2))

    def slopes_within(self, codes: Indices, values: Vector) -> tuple[ResidualTest, float]:
        """Test whether the slope along some values differs by level, as a random slope would.

        The values and the residuals are centred in each level, and the results are as in `within`.
        """
        information = self.counts * self.sharpness**2
        level_information = or_one(dense(np.bincount(codes, information)))
        x = values - (np.bincount(codes, information * values) / level_information)[codes]
        x[np.abs(x) < 1e-9 * np.ptp(values)] = 0.0
        if not x.any():
            return NO_TEST, 0.0
        level_effects = (
            np.bincount(codes, self.counts * self.sharpness * self.z) / level_information
        )
        z = self.z - self.sharpness * level_effects[codes]
        spent = max(self.spent, len(np.unique(codes)))
        return replace(self, z=z, sharpness=self.sharpness * x, spent=spent).within(codes)

    def within(self, codes: Indices) -> tuple[ResidualTest, float]:
        """Test whether rows of one level are alike, by a one-way analysis of variance.

        The results are the F test, and the intraclass correlation (F - 1) / (F - 1 + m), for
        m rows in the average level.
        """
        weight = self.counts * self.sharpness
        n = self.counts.sum() - self.spent
        z = self.z - self.sharpness * (weight @ self.z) / (weight @ self.sharpness)
        variances = dense(np.bincount(codes, weight * self.sharpness))  # of each level's score
        n_levels = int(np.count_nonzero(variances))
        squares = np.bincount(codes, weight * self.sharpness * z**2)
        if self.least_variance:  # one surprise alone then says nothing of its level
            variances = np.maximum(variances, squares / _SURPRISING)
        elif self.is_observed:  # a level of early events has little information, by chance alone
            variances = (variances + squares) / 2
        between = float((np.bincount(codes, weight * z) ** 2 / or_one(variances)).sum())
        if n_levels < 2 or n - n_levels < max(3, n / 10) or not between > 0:
            return NO_TEST, 0.0
        total = max(self._sum_of_squares(z), self.least_variance * n)
        variance = max(total - between, 1e-12 * between) / (n - n_levels)
        if self.is_observed:  # the model says that it is 1, and a lower estimate is mostly noise
            variance = max(variance, 1.0)
        f = between / (n_levels - 1) / variance
        return _f_test(f, n_levels - 1, n - n_levels), (f - 1) / (f - 1 + n / n_levels)

    def kurtosis(self) -> tuple[ResidualTest, float]:
        """Return the one-sided test of heavy tails, and the excess kurtosis.

        This is Anscombe and Glynn's test (1983), which turns the sample kurtosis into a normal
        score by its first three moments under normality. It needs 20 rows.
        """
        n = float(self.counts.sum())
        gaps = self.z - self.counts @ self.z / n
        if n < 20 or not gaps.any():
            return NO_TEST, 0.0
        kurtosis = n * float(self.counts @ gaps**4) / float(self.counts @ gaps**2) ** 2
        mean = 3 * (n - 1) / (n + 1)
        variance = 24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5))
        skew = 6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9))
        skew *= math.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
        a = 6 + 8 / skew * (2 / skew + math.sqrt(1 + 4 / skew**2))
        x = (kurtosis - mean) / math.sqrt(variance)
        root = np.cbrt((1 - 2 / a) / max(1 + x * math.sqrt(2 / (a - 4)), 1e-3))
        score = (1 - 2 / (9 * a) - float(root)) / math.sqrt(2 / (9 * a))
        return ResidualTest(score, float(ndtr(-score)), "Anscombe and Glynn's z"), kurtosis - 3


def _robust_test(score: Vector, by_unit: Matrix) -> ResidualTest:
    """Return a score test whose variance is estimated from independent units.

    For U = `by_unit`, which is (units, k), scoreᵀ (UᵀU)⁺ score is chi-squared on k degrees of
    freedom.
    """
    statistic = score @ np.linalg.lstsq(by_unit.T @ by_unit, score, rcond=None)[0]
    return chi_square_test(float(statistic), len(score), "Robust chi-square")


def serial_correlation(
    scores: Vector, counts: Vector, times: Vector, series: Indices
) -> tuple[float, float]:
    """Return a z statistic for the residuals' lag-one autocorrelation, and that correlation.

    Rows at one time of a series are averaged, and each series is taken about its own mean.
    Neighbours are successive times, however far apart. Both results are 0 if there are too few.
    """
    points, point_of_row = np.unique(as_points(series, times), return_inverse=True)
    series_of_point = np.unique(points.real, return_inverse=True)[1]
    sizes = np.bincount(point_of_row, counts)
    means = np.bincount(point_of_row, counts * scores) / sizes
    series_means = np.bincount(series_of_point, sizes * means) / np.bincount(series_of_point, sizes)
    gaps = np.sqrt(sizes) * (means - series_means[series_of_point])
    products = (gaps[1:] * gaps[:-1])[np.diff(series_of_point) == 0]
    lengths = np.bincount(series_of_point)
    squares = np.bincount(series_of_point, gaps**2)
    if (lengths - 2).clip(0).sum() < _FEWEST_NEIGHBOURS or not products.any():
        return 0.0, 0.0
    # In any order at random, taking out the means would leave the products this far below zero.
    excess = products.sum() + (squares / lengths).sum()
    return excess / math.sqrt(products @ products), excess / squares.sum()


def score_statistic(gradient: Vector, information: Matrix, n: float) -> tuple[float, int]:
    """Return Rao's score statistic gᵀ I⁺ g, and its degrees of freedom, which are the rank of I.

    The information I is from n rows of standardised columns, so an eigenvalue far below n is zero.
    """
    values, axes = np.linalg.eigh(information)
    informed = values > 1e-9 * n
    statistic = ((gradient @ axes[:, informed]) ** 2 / values[informed]).sum()
    return float(statistic), int(informed.sum())
