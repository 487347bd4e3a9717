"""Bayesian regression of a Gaussian response whose terms have scales to learn."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.fits.regression import ResponseFit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.linalg.arrays import Vector
from linbayes.core.methods.latent import constant_response, response_size, scaled_fit
from linbayes.core.methods.method import require_one_response
from linbayes.core.priors.learned import DensePrior, LearnedPrior, weak_prior
from linbayes.core.priors.stated import Prior
from linbayes.core.solvers.gaussian_scales import GaussianRows, GaussianScales, require_replicates
from linbayes.core.solvers.integrated import can_interpolate, integrate_scales
from linbayes.core.solvers.problem import Problem
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.outline import LevelSums, Outline, sum_levels


@dataclass(frozen=True)
class GaussianModel:
    """What is settled before any scale is: the rows' outline, and the user's options."""

    layout: Layout
    outline: Outline
    precisions: bool
    stated: Prior | None = None
    sigma: float | None = None
    response: int = 0

    @property
    def n(self) -> float:
        return Problem(self.outline.moments, self.layout.plain, self.precisions).n

    @cached_property
    def size(self) -> float:
        size = response_size(self.outline, self.layout, self.response) or self.sigma
        if not size:
            raise constant_response(self.layout)
        return size

    def weak(self) -> DensePrior:
        moments, plain, learn = self.outline.moments, self.layout.plain, self.stated is None
        return weak_prior(moments, plain, self.stated, size=self.size, learn_bases=learn)

    def prior(self, plain: DensePrior, shift: Vector) -> tuple[LearnedPrior, Vector]:
        """About `shift`, whose last entry is the response's. Also its mean, less that entry."""
        centre = self.outline.means(self.layout) * self.layout.intercept
        dense = plain.completed(self.layout, shift[:-1] - centre)
        if self.layout.intercept and not dense.precision[0]:  # flat, so its mean is free
            dense.mean[0] = shift[-1]
        prior = LearnedPrior(dense, self.layout, self.outline)
        return prior, np.append(dense.mean[0] - shift[-1], dense.mean[1:])

    def settings(self, prior: LearnedPrior, rows: GaussianRows) -> dict[str, Any]:
        moments = self.outline.moments
        return {
            "prior": prior,
            "arrangement": rows.arrangement,
            "rows": rows,
            "n": self.n,
            "size": self.size,
            # Precisions have units of their own, so this is for a row of average weight.
            "unit": self.sigma or self.size * math.sqrt(moments.weight / self.n),
            "learns_dispersion": self.sigma is None,
            "proper_dispersion": can_interpolate(self.layout, self.n),
            "log_jacobian": self.precisions * moments.log_weights / 2,
        }

    def problem(self, sums: LevelSums) -> GaussianScales:
        prior, mean = self.prior(self.weak(), sums.shift)
        return GaussianScales(**self.settings(prior, GaussianRows.of_sums(sums, mean)))


def sums_for(source: Source, previous: Any, precisions: bool) -> LevelSums:
    require_one_response(source.layout, "A model with groups or smooths")
    sums = sum_levels(source, previous and previous.sums)
    require_replicates(source.layout, Problem(sums.outline.moments, source.layout, precisions).n)
    return sums


def fit_multilevel(model: GaussianModel, sums: LevelSums) -> ScaledFit:
    problem = model.problem(sums)
    found = integrate_scales(problem, problem.peak())
    fit = scaled_fit(problem, found, sums.shift[:-1], problem.prior.dense.mean, sums=sums)
    return replace(fit, moments=None, precisions=model.precisions, method="exact given the scales")


def fit_bases(
    design: Problem, response: int, sigma: float | None, notices: list[Notice]
) -> ResponseFit:
    """Each `poly`, `gauss` or `sigmoid` term has its own scale, and there are no others."""
    moments, layout = design.moments, design.layout
    outline = Outline(moments, np.zeros(0))
    model = GaussianModel(layout, outline, design.precisions, None, sigma, response)
    shift = np.append(moments.mean[: layout.n_slopes], moments.mean[layout.n_slopes + response])
    prior, mean = model.prior(model.weak(), shift)
    rows = GaussianRows.of_moments(moments, layout, response, mean)
    problem = GaussianScales(**model.settings(prior, rows))
    found = integrate_scales(problem, problem.peak())
    notices += found.notices
    posterior = found.posterior
    centred = prior.dense.mean + posterior.mean.border[0]
    if not layout.intercept:  # the centre of such a fit is the origin
        root = posterior.gaussians.root
        centred[0] = root[:, 0] = posterior.gaussians.mean.border[:, 0] = 0.0
        posterior = replace(posterior)
    stats = {
        "sigma": math.sqrt(posterior.weights @ posterior.dispersions),
        "r_squared": design.r_squared(response, design.rss(response, centred[1:])),
        "log_evidence": found.log_evidence,
    }
    return design.response(centred, stats, posterior=posterior)
