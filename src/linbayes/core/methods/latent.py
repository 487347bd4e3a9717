"""What the Bayesian fits of any family share: priors, the fit over the scales, and the check."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.fits.regression import ResponseFit
from linbayes.core.fits.scaled import ScaledFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.importance import OTHER_ROWS, check_integrated
from linbayes.core.integration.peak import Peak
from linbayes.core.linalg.arrays import Vector, column_norms
from linbayes.core.linalg.span import varies
from linbayes.core.posterior.levels import LevelSpread
from linbayes.core.posterior.scales import Scales
from linbayes.core.priors.default import LEVEL_SD
from linbayes.core.priors.learned import LearnedPrior, weak_prior
from linbayes.core.priors.stated import Prior, stated_sentence
from linbayes.core.solvers.family_scales import FamilyScales
from linbayes.core.solvers.integrated import Integrated, ScaleProblem, integrate_scales
from linbayes.core.solvers.likelihood import needed_shift
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import as_grouping
from linbayes.core.summaries.outline import Outline
from linbayes.errors import InputError

WAYS = {
    "ep": "expectation propagation",
    "corrected": "the Laplace approximation with a corrected mean",
    "laplace": "the Laplace approximation",
    "mode": "its mode alone",
    "prior": "the prior",
}


def prior_sentence(prior: Prior | None, of: str = "") -> str:
    default = f"Prior: the default, sd 2.5 on the slopes of standardised columns{of}."
    return stated_sentence(prior) if prior else default


def outline_of(source: Source) -> Outline:
    return source.fold(partial(Outline.of, source.layout), Outline.merge)


def response_size(outline: Outline, layout: Layout, response: int = 0) -> float:
    """With no intercept the terms must carry the response's level, so that counts too."""
    moments, at = outline.moments, layout.n_plain + response
    if not varies(moments.factor[:, at : at + 1], moments.mean[at : at + 1] * moments.weight**0.5):
        return 0.0
    return math.hypot(moments.sd[at], 0.0 if layout.intercept else moments.mean[at])


def constant_response(layout: Layout) -> InputError:
    return InputError(
        f"{layout.outcomes[0]} is constant, or has only one sample, so there is no scatter to "
        "model."
    )


@dataclass(frozen=True)
class Posed:
    """A family's problem, and the point about which its coefficients are taken."""

    problem: FamilyScales
    shift: Vector

    @staticmethod
    def of(
        family: Family,
        source: Source,
        stated: Prior | None,
        method: str,
        *,
        intercept_sd: float = math.inf,
        outline: Outline | None = None,
    ) -> Posed:
        layout, outline = source.layout, outline or outline_of(source)
        moments, in_units = outline.moments, family.dispersion_name and not family.log_link
        size = response_size(outline, layout) if in_units else 1.0
        if not size:
            raise constant_response(layout)
        centre, shift = outline.means(layout) * layout.intercept, np.zeros(layout.n_slopes)
        plain = centre[: layout.n_plain]
        far = needed_shift(plain, moments.sd[:-1], everything=False)
        shift[: layout.n_plain] = far if source.sparse else plain
        dense = weak_prior(moments, layout.plain, stated, size=size, intercept_sd=intercept_sd)
        if in_units and not dense.precision.all():  # flat, so its mean is free to save digits
            dense.mean[0] = moments.mean[-1]
        prior = LearnedPrior(dense.completed(layout, shift - centre), layout, outline)
        return Posed(FamilyScales.of(family, source, prior, shift, method, size), shift)

    @staticmethod
    def by_level(family: Family, source: Source, method: str, **options: Any) -> Posed:
        """With the large category as a grouping, under the default prior."""
        assert source.layout.large is not None
        rows = as_grouping(source, source.layout.large, LEVEL_SD).kept()
        return Posed.of(family, rows, None, method, **options)

    def fit(self, peak: Peak | None = None) -> ScaledFit:
        problem = self.problem
        found = integrate_scales(problem, peak or problem.peak())
        return scaled_fit(
            problem, found, self.shift, problem.prior.dense.mean, method=problem.method
        )

    def check(self, fit: Any, draws: int, seed: int | None) -> PosteriorCheck:
        """The fit is made again, for the nodes to sample from. It is `fit` that is judged."""
        problem = self.problem
        ours, theirs = problem.prior.outline.moments, fit.moments
        gap = np.abs(ours.gap_to(theirs))
        if not math.isclose(ours.weight, theirs.weight) or (gap > 1e-7 * ours.sd).any():
            raise InputError(OTHER_ROWS)
        nodes = integrate_scales(problem, problem.peak()).nodes
        move = np.eye(len(self.shift) + 1)
        move[0, 1:] = self.shift - fit.centre
        mean, root = move @ fit.responses[0].centred, move @ fit.posterior.root(classical=False)
        return check_integrated(problem, nodes, mean, column_norms(root.T), draws, seed)


def improper_parts(problem: ScaleProblem) -> str:
    parts = [
        "a flat intercept" + " on the log scale" * problem.family.log_link
    ] * problem.prior.n_flat
    parts += ["a 1/σ² prior on the noise"] * (
        problem.learns_dispersion and not problem.proper_dispersion
    )
    return " and ".join(parts)


def scaled_fit(
    problem: ScaleProblem, found: Integrated, shift: Vector, prior_mean: Vector, **more: Any
) -> ScaledFit:
    layout, moments, family = problem.prior.layout, problem.prior.outline.moments, problem.family
    centred = prior_mean + found.posterior.mean.border[0, : len(prior_mean)]
    stats = {"log_evidence": found.log_evidence}
    if family.dispersion_name:
        stats = {
            family.dispersion_name: float(family.reported(found.scales.estimates[-1])),
            **stats,
        }
    return ScaledFit(
        shift,
        (ResponseFit(centred, layout.raw(centred, shift), stats, found.posterior),),
        moments,
        family,
        scales=found.scales,
        n_rows=moments.n_rows,
        weight=moments.weight,
        notices=tuple(found.notices),
        improper=improper_parts(problem),
        **more,
    )


def with_level_columns(fit: ScaledFit, layout: Layout) -> ScaledFit:
    """From a fit that took the large category as a grouping, the same in the design's columns."""
    assert layout.large is not None
    (response,), columns = fit.responses, layout.large.columns
    centred, spread = LevelSpread.of(columns.start, fit.posterior)
    centred[0] += response.centred[0] - fit.posterior.mean.border[0, 0]  # the prior's mean
    centre = np.insert(fit.centre, columns.start, np.zeros(len(columns)))
    response = ResponseFit(centred, layout.raw(centred, centre), response.stats, spread)
    scales = Scales(fit.scales.estimates[-1:], fit.scales.values[-1:], fit.scales.weights, {}, {})
    return replace(fit, centre=centre, responses=(response,), scales=scales)
