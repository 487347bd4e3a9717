"""Gaussian regression with one category of very many levels, which is absorbed.

Given the other coefficients, the levels' effects are independent. So the other slopes come from a
small regression, each effect comes from its level's mean residual, and no matrix has a row and a
column for every level. For least squares this is the within, or fixed-effects, estimator.

Coefficient vectors hold the value at the centre and then the slopes, among which each level after
the first is a contrast with the first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from linbayes.common.arrays import Matrix, Vector, log_softmax, log_sum_exp
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.factor import invert, log_determinant, solve, triangularise
from linbayes.core.posterior.levels import LevelCovariance, against_baseline, contrast_root
from linbayes.core.priors.default import LEVEL_SD, SLOPE_SD, as_matrix, unit_root
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.layout import LargeCategory, Layout
from linbayes.core.summaries.levels import LevelMoments

_MOST_CONDITION = 1e4  # the condition number beyond which least squares needs refining
_NODES = 9  # the rows outnumber the levels by hundreds, so log σ is all but Gaussian


@dataclass(frozen=True)
class GivenNoise:
    """The coefficients' Gaussian distribution, and the log evidence, at one value of σ.

    The covariance is root @ root.T + diag(level_sds²).
    """

    centred: Vector  # the mean
    root: Matrix
    level_sds: Vector  # of each coefficient's independent part, which only the contrasts have
    log_evidence: float


@dataclass(frozen=True)
class Absorbed:
    """A regression problem, given by each level's means and the scatter about those means."""

    levels: LevelMoments
    layout: Layout
    large: LargeCategory
    precisions: bool  # whether weights are precisions, and not counts

    @cached_property
    def pooled(self) -> LeastSquaresProblem:
        """Return the regression that leaves the category out."""
        return LeastSquaresProblem(self.levels.pooled(), self.large.rest, self.precisions)

    @cached_property
    def within(self) -> LeastSquaresProblem:
        """Return the regression on the rows' deviations from their levels' means."""
        # The deviations have the rounding errors of the raw columns. `LeastSquaresProblem` judges
        # rounding by the mean, so the raw columns' size is put in its place.
        size = np.abs(self.pooled.moments.mean) + 1000 * self.pooled.moments.sd
        return LeastSquaresProblem(
            replace(self.levels.within, mean=size), self.large.rest, self.precisions
        )

    @property
    def centre(self) -> Vector:
        """Return the centre of every column, which is 0 for those of the category."""
        return np.insert(self.pooled.centre, self.levels.start, np.zeros(len(self.large.columns)))

    @cached_property
    def _level_means(self) -> Matrix:
        """Return each level's means less the overall ones, shaped (levels, columns + responses)."""
        return self.levels.means + (self.levels.shift - self.pooled.moments.mean)

    def slopes(self, response: int) -> Vector:
        """Return the least-squares slopes of the columns outside the category."""
        return self.within.span.least_squares(self.within.root, self.within.targets[:, response])

    def is_regular(self) -> bool:
        """Say whether least squares has one well-conditioned answer, with some noise left over."""
        within = self.within
        if within.span.directions is not None or within.span.condition > _MOST_CONDITION:
            return False
        has_noise = (
            within.rss(response, self.slopes(response))
            > 1e-14 * self.pooled.total_squares(response)
            > 0
            for response in range(len(self.layout.outcomes))
        )
        return bool(self.levels.weights.all() and self.dof >= 1 and all(has_noise))

    @property
    def dof(self) -> float:
        """Return the residual degrees of freedom."""
        return self.pooled.n - self.layout.n_slopes - 1

    def least_squares(self, response: int) -> GivenNoise:
        """Return the least-squares estimate, with the covariance that it has if σ = 1.

        A level of weight w has the effect ȳ - x̄ᵀβ. Its error is that of ȳ, with variance 1 / w,
        plus the independent error of x̄ᵀβ.
        """
        slopes = self.slopes(response)
        basis = self.within.span.basis
        x = self._level_means[:, : len(slopes)]
        y = self._level_means[:, len(slopes) + response]
        mean = np.append(self.pooled.response_mean(response), slopes)
        start = self.levels.start
        root, level_sds = contrast_root(
            start, np.pad(basis, ((1, 0), (0, 0))), -x @ basis, self.levels.weights**-0.5
        )
        return GivenNoise(against_baseline(start, mean, y - x @ slopes), root, level_sds, math.nan)

    def _posterior(
        self, response: int, prior_root: Matrix, level_sd: float, variance: float
    ) -> GivenNoise:
        """Return the posterior given the noise variance σ².

        The intercept is flat, the slopes are prior_root @ z with z ~ N(0, I), and the effects are
        N(0, τ²), where τ is `level_sd`. With the effects integrated out, the mean of a level of
        weight w is one observation of variance τ² + σ² / w. Its effect is then the share
        w / (w + σ² / τ²) of its mean residual.
        """
        weights = self.levels.weights
        n_slopes = len(prior_root)
        size = prior_root.shape[1] + 1  # the intercept, and then z
        shares = 1 / (1 + variance / level_sd**2 / weights)
        x = np.column_stack([np.ones(len(shares)), self._level_means[:, :n_slopes] @ prior_root])
        y = self._level_means[:, n_slopes + response]

        # One QR factorisation joins three kinds of rows, each of them [intercept, z, response].
        within = self.levels.within.factor / math.sqrt(variance)
        within_rows = np.column_stack(
            [0 * within[:, 0], within[:, :n_slopes] @ prior_root, within[:, n_slopes + response]]
        )
        between_rows = np.column_stack([x, y]) * (np.sqrt(shares) / level_sd)[:, None]
        prior_rows = np.eye(size, size + 1)[1:]
        augmented = triangularise(within_rows, between_rows, prior_rows)
        factor = augmented[:size, :size]
        solution = solve(factor, augmented[:size, size])
        inverse = invert(factor)

        to_coefficients = block_diag(1.0, prior_root)
        mean = to_coefficients @ solution
        mean[0] += self.pooled.response_mean(response)
        centred = against_baseline(self.levels.start, mean, shares * (y - x @ solution))
        root, level_sds = contrast_root(
            self.levels.start,
            to_coefficients @ inverse,
            -shares[:, None] * (x @ inverse),
            np.sqrt(variance * shares / weights),
        )

        log_det = log_determinant(factor) + np.log1p(weights * level_sd**2 / variance).sum()
        constant = self.pooled.n * math.log(math.tau * variance) - math.log(math.tau)
        misfit = augmented[size, size] ** 2
        log_evidence = self.pooled.log_jacobian - (constant + log_det + misfit) / 2
        return GivenNoise(centred, root, level_sds, log_evidence)

    def _noise_rule(
        self, response: int, posterior_at: Callable[[float], GivenNoise]
    ) -> tuple[Vector, Vector]:
        """Return values of σ², and log weights that integrate the evidence over log σ².

        This is the Gauss-Hermite rule, moved to the mode of log σ² and scaled by its curvature.
        """
        from linbayes.core.integration.mode import FromValues, maximise

        def log_evidence(points: Matrix) -> Vector:
            return np.array([posterior_at(math.exp(point)).log_evidence for point in points[:, 0]])

        start = math.log(self.within.rss(response, self.slopes(response)) / self.dof)
        rough_sd = math.sqrt(2 / self.dof)  # of the log of a chi-square variable
        mode = maximise(FromValues(log_evidence, rough_sd), np.array([start]), 0.01, rough_sd / 4)
        sd = mode.curvature[0, 0] ** -0.5
        nodes, weights = hermite(_NODES)
        log_weights = np.log(weights * sd * math.sqrt(math.tau)) + nodes**2 / 2
        return np.exp(mode.point[0] + sd * nodes), log_weights

    def weak(self, response: int, sigma: float | None) -> tuple[Vector, LevelCovariance, float]:
        """Return the weak prior's posterior mean, the posterior about it, and the log evidence.

        Unless `sigma` is given, the noise is integrated out under a flat prior on log σ².
        """
        moments, other_terms = self.pooled.moments, self.large.rest
        response_sd = moments.sd[other_terms.n_slopes + response]
        standard_root = as_matrix(unit_root(moments, other_terms, self.pooled.n))
        posterior_at = partial(
            self._posterior,
            response,
            SLOPE_SD * response_sd * standard_root,
            LEVEL_SD * response_sd,
        )
        if sigma is None:
            variances, log_weights = self._noise_rule(response, posterior_at)
        else:
            variances, log_weights = np.array([sigma**2], np.float64), np.zeros(1)
        nodes = list(map(posterior_at, variances))
        log_masses = log_weights + [node.log_evidence for node in nodes]
        weights = np.exp(log_softmax(log_masses))
        means = np.array([node.centred for node in nodes])
        roots = np.array([node.root for node in nodes])
        level_sds = np.array([node.level_sds for node in nodes])
        mean = weights @ means
        posterior = LevelCovariance(weights, variances, means - mean, roots, level_sds)
        return mean, posterior, float(log_sum_exp(log_masses))

    def weak_marginals(self, response: int) -> MarginalPriors:
        """Return each raw coefficient's prior in `weak`."""
        moments, other_terms = self.pooled.moments, self.large.rest
        response_sd = moments.sd[other_terms.n_slopes + response]
        root = SLOPE_SD * response_sd * unit_root(moments, other_terms, self.pooled.n)
        priors = MarginalPriors.of_slopes(other_terms, self.pooled.centre, root)
        return priors.with_levels(self.large.columns, LEVEL_SD * response_sd)

    def rss(self, response: int, centred: Vector) -> float:
        """Return the residual sum of squares at these coefficients, within and between levels."""
        n_slopes = self.large.rest.n_slopes
        slopes = np.delete(centred[1:], self.large.columns)
        effects = np.append(0.0, centred[1:][self.large.columns])
        effects += centred[0] - self.pooled.response_mean(response)
        means = self._level_means
        residuals = means[:, n_slopes + response] - means[:, :n_slopes] @ slopes - effects
        return self.within.rss(response, slopes) + float(self.levels.weights @ residuals**2)

    def response(
        self, centred: Vector, stats: dict[str, float], posterior: LevelCovariance
    ) -> ResponseFit:
        """Return one response's result, with its raw coefficients worked out."""
        return ResponseFit(centred, self.layout.raw(centred, self.centre), stats, posterior)

    def result(self, responses: list[ResponseFit], **fields: Any) -> RegressionFit:
        """Return the fit, which keeps the levels' summary. `fields` go to `RegressionFit`."""
        fit = self.pooled.result(responses, [], **fields)
        return replace(fit, centre=self.centre, moments=None, levels=self.levels)
