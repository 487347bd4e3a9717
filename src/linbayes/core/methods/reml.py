"""Restricted maximum likelihood for groups and smooths, with Satterthwaite's degrees of freedom."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.common.notices import dependent_columns
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.separate_noise import SeparateNoise
from linbayes.core.latent.criterion import Reml
from linbayes.core.latent.gaussian_scales import GaussianRows
from linbayes.core.latent.reml_estimate import RemlEstimate
from linbayes.core.latent.restricted import NoiseColumns, Restricted
from linbayes.core.methods.latent import summarise_columns
from linbayes.core.methods.method import LinearMethod, Method, refuse_update, scale_sentences
from linbayes.core.methods.multilevel import GaussianModel, sums_for, with_repeats_said
from linbayes.core.methods.scale_errors import with_reml_scale_errors
from linbayes.core.methods.uneven import require_rows
from linbayes.core.priors.learned import DensePrior
from linbayes.core.solvers.problem import Problem, undetermined
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_FINEST = 0.01  # of the estimates' sd: the least unit in which a spread of studies is sought


@dataclass(frozen=True)
class RestrictedLikelihood(LinearMethod):
    noise: str | None

    def __post_init__(self) -> None:
        self.require_one_noise(noise=self.noise)

    def takes_scales(self) -> bool:
        return True

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def has_leave_one_out(self) -> bool:
        return False

    def for_terms(self, layout: Layout) -> Method[Any]:
        grouped = any("noise" in group.labels for group in layout.groups)
        if not (layout.noise and (grouped or layout.noise.smooths or self.sandwiched)):
            return self
        from linbayes.core.families.normal import Normal
        from linbayes.core.methods.glm import JointRestricted

        return JointRestricted(
            self.name, Normal(), noise=self.noise, errors=self.errors, row_design=self.row_design
        )

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *scale_sentences(layout, "maximise the restricted likelihood"),
            *([f"The log of the noise sd follows {self.noise}."] if self.noise else []),
            _errors_sentence(fit),
            *super().describe(fit, layout),
        ]

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        layout = source.layout
        if layout.noise and previous is not None:
            raise refuse_update(self.name, "the model of the noise is")
        source = source.kept() if layout.noise else source
        sums, repeats = sums_for(source, previous, self.precisions, self.known_sigma)
        design = Problem(sums.column_summary.moments, layout.plain, self.precisions)
        basis = design.with_intercept(design.span.basis) * math.sqrt(design.moments.weight)
        rank = basis.shape[1]
        if design.n - rank < 1:
            raise InputError(design.too_few_rows(rank).text)
        model = GaussianModel(layout, sums.column_summary, self.precisions, None, self.known_sigma)
        model = replace(model, unweighted=next(iter(sums.reweighted), None))
        flat = DensePrior(np.zeros(len(basis)), basis, np.zeros(rank), (None,) * rank)
        prior, mean = model.prior(flat, sums.shift)
        prior = replace(prior, over_noise=self.se is None)
        problem = model.problem(
            prior, GaussianRows.of_sums(sums, mean), sums.typical_weight(layout)
        )
        weight = design.moments.weight
        if self.se is not None:  # the most precise rows alone don't say what spread could show
            weight = design.n * min(problem.typical_weight, (_FINEST * model.size) ** -2)
        problem = replace(problem, criterion=Reml(weight))
        noise = None if layout.noise is None else _noise_design(source, self.precisions)
        found = RemlEstimate.of(
            Restricted(problem, source, _noise_columns(noise) if noise else None)
        )

        degrees, notices = found.degrees_of_freedom(), []
        for each in filter(None, (design, noise)):
            if each.span.directions is not None:
                notices.append(dependent_columns(np.array(each.layout.names)[each.span.dependent]))
        if design.span.directions is not None:
            degrees[undetermined(design)] = np.nan
        if self.se is not None and layout.plain_groups and self.errors != "classical":
            posterior = found.posterior_of_studies(degrees)
        else:
            posterior = found.posterior(degrees)
        posterior = with_reml_scale_errors(posterior, found)
        centred = prior.dense.mean + posterior.mean.plain(len(mean))[0]
        # The criterion is in the measure of the raw coefficients, as R has it.
        raw = layout.plain.raw(basis, design.centre)[layout.reported]
        volume = np.linalg.slogdet(raw)[1] if len(raw) == rank else math.nan
        stats = {"sigma": float(found.sigmas[0]), "reml_log_likelihood": found.value + volume}
        outcome = Numbers()
        if noise is not None:
            outcome = SeparateNoise(found.noise_fit(noise.layout, noise.null_space))
        fit = RegressionFit(
            prior.shift,
            (ResponseFit(centred, layout.raw(centred, prior.shift), stats, posterior),),
            None,
            method="restricted maximum likelihood",
            scales=found.scales(),
            sums=None if noise else sums,
            outcome=outcome,
            null_space=design.null_space,
            n_rows=design.moments.n_rows,
            weight=design.moments.weight,
            notices=(*notices, *found.notices()),
            no_evidence=(
                "A restricted likelihood is no evidence. To compare models, use bayes-linear."
            ),
            classical=True,
            precisions=self.precisions,
        )
        return with_repeats_said(fit, repeats)


def _errors_sentence(fit: RegressionFit) -> str:
    if getattr(fit.responses[0].posterior, "studies", None):
        return "Tests and intervals are Knapp and Hartung's, and never below a common effect's."
    return "Tests and intervals take Satterthwaite's degrees of freedom."


def _noise_design(source: Source, precisions: bool) -> Problem:
    assert source.layout.noise is not None
    rows = source.map(partial(_noise_rows, precisions))
    columns = summarise_columns(replace(rows, layout=source.layout.noise, sparse=False))
    require_rows(source.layout, columns.moments.weight)
    return Problem(columns.moments, source.layout.noise)


def _noise_rows(precisions: bool, block: Block) -> Block:
    """Return the rows in the design of log σ, each with its count."""
    assert block.noise is not None
    return replace(block.noise, y=np.zeros(len(block)), weight=None if precisions else block.weight)


def _noise_columns(design: Problem) -> NoiseColumns:
    return NoiseColumns(design.centre, design.span.basis * math.sqrt(design.moments.weight))
