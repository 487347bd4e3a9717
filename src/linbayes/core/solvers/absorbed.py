"""A Gaussian regression whose large category is taken out one level at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.mode import FromValues, maximise
from linbayes.core.integration.rules import hermite
from linbayes.core.linalg.arrays import Matrix, Vector, log_softmax, log_sum_exp
from linbayes.core.linalg.factor import invert, log_determinant, solve, triangularise
from linbayes.core.posterior.levels import LevelSpread, against_baseline, contrast_root
from linbayes.core.priors.default import LEVEL_SD, SLOPE_SD, as_matrix, unit_root
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.layout import LargeCategory, Layout
from linbayes.core.summaries.levels import LevelMoments

_MOST_CONDITION = 1e4  # beyond which least squares needs refining
_NODES = 9  # the rows outnumber the levels by hundreds, so log σ is all but Gaussian


@dataclass(frozen=True)
class Given:
    """The coefficients, with their spread and the evidence, at one value of the noise."""

    centred: Vector
    root: Matrix
    own: Vector
    log_evidence: float


@dataclass(frozen=True)
class Absorbed:
    levels: LevelMoments
    layout: Layout
    large: LargeCategory
    precisions: bool

    @cached_property
    def pooled(self) -> Problem:
        """The regression without the category."""
        return Problem(self.levels.pooled(), self.large.rest, self.precisions)

    @cached_property
    def within(self) -> Problem:
        """The regression within levels. Its rounding is that of the columns as they came."""
        size = np.abs(self.pooled.moments.mean) + 1000 * self.pooled.moments.sd
        return Problem(replace(self.levels.within, mean=size), self.large.rest, self.precisions)

    @property
    def centre(self) -> Vector:
        return np.insert(self.pooled.centre, self.levels.start, np.zeros(len(self.large.columns)))

    @cached_property
    def _gaps(self) -> Matrix:
        """From the centre and the mean response to each level's means."""
        return self.levels.means + (self.levels.shift - self.pooled.moments.mean)

    def slopes(self, response: int) -> Vector:
        return self.within.span.least_squares(self.within.root, self.within.targets[:, response])

    def is_regular(self) -> bool:
        """Whether least squares has one answer, which rounding spares, with some noise left."""
        within, span = self.within, self.within.span
        if span.directions is not None or span.condition > _MOST_CONDITION:
            return False
        noisy = (
            within.rss(at, self.slopes(at)) > 1e-14 * self.pooled.total_squares(at) > 0
            for at in range(len(self.layout.outcomes))
        )
        return bool(self.levels.weights.all() and self.dof >= 1 and all(noisy))

    @property
    def dof(self) -> float:
        return self.pooled.n - self.layout.n_slopes - 1

    def least_squares(self, response: int) -> Given:
        """For a noise of sd 1."""
        slopes, basis, start = self.slopes(response), self.within.span.basis, self.levels.start
        x, y = self._gaps[:, : len(slopes)], self._gaps[:, len(slopes) + response]
        mean = np.append(self.pooled.response_mean(response), slopes)
        others, own = np.pad(basis, ((1, 0), (0, 0))), self.levels.weights**-0.5
        root, own = contrast_root(start, others, -x @ basis, own)
        return Given(against_baseline(start, mean, y - x @ slopes), root, own, math.nan)

    def _given(self, response: int, prior: Matrix, level_sd: float, variance: float) -> Given:
        """With a flat intercept, slopes `prior` @ z, and levels' effects of this sd."""
        weights, width, size = self.levels.weights, len(prior), prior.shape[1] + 1
        kept = 1 / (1 + variance / level_sd**2 / weights)
        x = np.column_stack([np.ones(len(kept)), self._gaps[:, :width] @ prior])
        y = self._gaps[:, width + response]
        within = self.levels.within.factor / math.sqrt(variance)
        upper = triangularise(
            np.column_stack(
                [0 * within[:, 0], within[:, :width] @ prior, within[:, width + response]]
            ),
            np.column_stack([x, y]) * (np.sqrt(kept) / level_sd)[:, None],
            np.eye(size, size + 1)[1:],
        )
        factor, back = upper[:size, :size], block_diag(1.0, prior)
        z, inverse = solve(factor, upper[:size, size]), invert(factor)
        mean = back @ z + np.eye(width + 1)[0] * self.pooled.response_mean(response)
        sds, start = np.sqrt(variance * kept / weights), self.levels.start
        root, own = contrast_root(start, back @ inverse, -kept[:, None] * (x @ inverse), sds)
        volume = log_determinant(factor) + np.log1p(weights * level_sd**2 / variance).sum()
        constant = self.pooled.n * math.log(math.tau * variance) - math.log(math.tau)
        evidence = self.pooled.log_jacobian - (constant + volume + upper[size, size] ** 2) / 2
        return Given(against_baseline(start, mean, kept * (y - x @ z)), root, own, evidence)

    def weak(self, response: int, sigma: float | None) -> tuple[Vector, LevelSpread, float]:
        """The mean, the spread and the log evidence under the weak prior."""
        moments = self.pooled.moments
        size = moments.sd[self.large.rest.n_slopes + response]
        prior = SLOPE_SD * size * as_matrix(unit_root(moments, self.large.rest, self.pooled.n))
        given = partial(self._given, response, prior, LEVEL_SD * size)
        variances, logs = np.array([(sigma or 0.0) ** 2]), np.zeros(1)
        if sigma is None:
            sd = math.sqrt(2 / self.dof)
            start = math.log(self.within.rss(response, self.slopes(response)) / self.dof)

            def log_density(points: Matrix) -> Vector:
                return np.array([given(math.exp(at)).log_evidence for at in points[:, 0]])

            mode = maximise(FromValues(log_density, sd), np.array([start]), 0.01, sd / 4)
            (nodes, weights), sd = hermite(_NODES), mode.curvature[0, 0] ** -0.5
            variances = np.exp(mode.point[0] + sd * nodes)
            logs = np.log(weights * sd * math.sqrt(math.tau)) + nodes**2 / 2
        each = list(map(given, variances))
        logs = logs + [node.log_evidence for node in each]
        weights, means = np.exp(log_softmax(logs)), np.array([node.centred for node in each])
        roots, own = np.array([node.root for node in each]), np.array([node.own for node in each])
        mean = weights @ means
        return (
            mean,
            LevelSpread(weights, variances, means - mean, roots, own),
            float(log_sum_exp(logs)),
        )

    def rss(self, response: int, centred: Vector) -> float:
        columns, width = self.large.columns, self.large.rest.n_slopes
        slopes, effects = np.delete(centred[1:], columns), np.append(0.0, centred[1:][columns])
        effects += centred[0] - self.pooled.response_mean(response)
        misses = self._gaps[:, width + response] - self._gaps[:, :width] @ slopes - effects
        return self.within.rss(response, slopes) + float(self.levels.weights @ misses**2)

    def response(
        self, centred: Vector, stats: dict[str, float], spread: LevelSpread
    ) -> ResponseFit:
        return ResponseFit(centred, self.layout.raw(centred, self.centre), stats, spread)

    def result(self, responses: list[ResponseFit], **more: Any) -> RegressionFit:
        fit = self.pooled.result(responses, [], **more)
        return replace(fit, centre=self.centre, moments=None, levels=self.levels)
