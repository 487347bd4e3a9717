"""Restricted maximum likelihood for groups and smooths, with Satterthwaite's degrees of freedom."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.common.arrays import Matrix
from linbayes.common.notices import Notice, dependent_columns
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.separate_noise import SeparateNoise
from linbayes.core.latent.criterion import Reml
from linbayes.core.latent.gaussian_evidence import GaussianEvidence, GaussianRows
from linbayes.core.latent.heteroscedastic import Heteroscedastic, NoiseColumns
from linbayes.core.latent.integral import scale_notices
from linbayes.core.latent.maximum import highest_maximum
from linbayes.core.latent.meta_analysis import of_studies
from linbayes.core.latent.reml_estimate import Perturbations
from linbayes.core.latent.restricted import Restricted
from linbayes.core.latent.sd_intervals import (
    confidence_scales,
    likelihood_sample,
    with_estimates,
)
from linbayes.core.methods.heteroscedastic import require_rows
from linbayes.core.methods.latent_prior import summarise_columns
from linbayes.core.methods.linear_method import LinearMethod
from linbayes.core.methods.method import Method, refuse_update, scale_sentences
from linbayes.core.methods.multilevel import GaussianModel, sums_for, with_repeats_said
from linbayes.core.methods.scale_errors import with_reml_scale_errors
from linbayes.core.posterior.classical import ClassicalEstimate
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.learned import DensePrior
from linbayes.core.solvers.problem import LeastSquaresProblem, undetermined
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_FINEST = 0.01  # of the estimates' sd: the least unit in which the studies' heterogeneity is sought


@dataclass(frozen=True)
class RestrictedLikelihood(LinearMethod):
    """The `reml` model: a Gaussian response, fitted exactly from its sums by level."""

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
        """Estimate the variance components by REML, and the coefficients given them.

        With `previous`, the new rows' sums by level are merged with its own.
        """
        layout = source.layout
        if layout.noise and previous is not None:
            raise refuse_update(self.name, "the model of the noise is")
        source = source.kept() if layout.noise else source
        sums, repeats = sums_for(source, previous, self.row_design, self.known_sigma)
        design = LeastSquaresProblem(sums.column_summary.moments, layout.plain, self.precisions)
        problem = self._problem(layout, sums, design)
        noise_design = None if layout.noise is None else _noise_design(source, self.precisions)
        nodes = _estimated(problem, source, noise_design)
        joint, joint_mode = nodes.with_sigma
        sample = likelihood_sample(joint, joint_mode)

        degrees = nodes.degrees_of_freedom()
        if design.span.directions is not None:
            degrees[undetermined(design)] = np.nan
        if self.se is not None and layout.plain_groups and self.errors != "classical":
            theta, unknown = nodes.points[0], np.isnan(degrees)
            posterior = of_studies(problem, theta, sample, nodes.conditionals(1), unknown)
        else:
            posterior = nodes.posterior(degrees)
        posterior = with_reml_scale_errors(posterior, nodes)
        theta = joint.theta(joint_mode.point[None])[0]
        scales = confidence_scales(joint, sample, Restricted(joint), theta)
        notices = _dependent(design) + (_dependent(noise_design) if noise_design else [])
        notices += joint.unresolved(joint_mode) or scale_notices(joint, joint_mode)

        prior = problem.prior.predictors[0]
        centred = prior.dense.mean + posterior.mean.plain(len(prior.dense.mean))[0]
        log_likelihood = float(nodes.estimate.value[0]) + _log_volume(layout, design)
        stats = {"sigma": float(nodes.sigmas[0]), "reml_log_likelihood": log_likelihood}
        fit = RegressionFit(
            prior.shift,
            (ResponseFit(centred, layout.raw(centred, prior.shift), stats, posterior),),
            None,
            method="restricted maximum likelihood",
            strategy=problem.strategy,
            scales=with_estimates(scales, joint, joint_mode.point, nodes.estimate.factor),
            sums=None if noise_design else sums,
            outcome=_separate_noise(nodes, noise_design, design) if noise_design else Numbers(),
            null_space=design.null_space,
            n_rows=design.moments.n_rows,
            weight=design.moments.weight,
            notices=tuple(notices),
            no_evidence=(
                "A restricted likelihood is no evidence. To compare models, use bayes-linear."
            ),
            classical=True,
            precisions=self.precisions,
        )
        return with_repeats_said(fit, repeats)

    def _problem(
        self, layout: Layout, sums: LevelSums, design: LeastSquaresProblem
    ) -> GaussianEvidence:
        """Return the rows' sums under a flat prior on the plain coefficients that they span."""
        basis = _flat_basis(design)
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
        if self.se is not None:  # the most precise rows alone don't say what variance could show
            weight = design.n * min(problem.typical_weight, (_FINEST * model.size) ** -2)
        return replace(problem, criterion=Reml(weight))


def _estimated(
    problem: GaussianEvidence, source: Source, noise_design: LeastSquaresProblem | None
) -> Perturbations:
    """Maximise the restricted likelihood, and return the fits at its maximum and beside it."""
    if noise_design is None:
        likelihood = Restricted(problem, stops_early=problem.strategy.stops_early)
        return Perturbations.around(highest_maximum(likelihood))
    basis = noise_design.span.basis * math.sqrt(noise_design.moments.weight)
    noise = Heteroscedastic(source, NoiseColumns(noise_design.centre, basis))
    maximum = highest_maximum(Restricted(problem, noise))
    noise.require_scatter(maximum.mode.point[: noise.n_slopes])
    return Perturbations.around(maximum)


def _flat_basis(design: LeastSquaresProblem) -> Matrix:
    return design.with_intercept(design.span.basis) * math.sqrt(design.moments.weight)


def _log_volume(layout: Layout, design: LeastSquaresProblem) -> float:
    """Return what puts the restricted likelihood in the raw coefficients' measure, as R has it."""
    raw = layout.plain.raw(_flat_basis(design), design.centre)[layout.reported]
    return float(np.linalg.slogdet(raw)[1]) if len(raw) == raw.shape[1] else math.nan


def _dependent(design: LeastSquaresProblem) -> list[Notice]:
    if design.span.directions is None:
        return []
    return [dependent_columns(np.array(design.layout.names)[design.span.dependent])]


def _errors_sentence(fit: RegressionFit) -> str:
    posterior = fit.responses[0].posterior
    if isinstance(posterior, ClassicalEstimate) and posterior.studies is not None:
        return "Tests and intervals are Knapp and Hartung's, and never below a common effect's."
    return "Tests and intervals take Satterthwaite's degrees of freedom."


def _separate_noise(
    nodes: Perturbations, noise: LeastSquaresProblem, design: LeastSquaresProblem
) -> SeparateNoise:
    """Return the regression of log σ. The columns of its root are the mean's own axes of error."""
    centred, root = nodes.noise_slopes()
    posterior = SharedBasis.single(root, 1.0, nodes.maximum.likelihood.dof, noise.null_space)
    log_sd = RegressionFit(
        noise.centre,
        (ResponseFit(centred, noise.layout.raw(centred, noise.centre), {}, posterior),),
        None,
        scales=Hyperparameters(np.ones(1), np.ones((1, 1)), np.ones(1), {}, {}),
        n_rows=design.moments.n_rows,
        weight=design.moments.weight,
        classical=True,
    )
    return SeparateNoise(log_sd)


def _noise_design(source: Source, precisions: bool) -> LeastSquaresProblem:
    assert source.layout.noise is not None
    rows = source.map(partial(_noise_rows, precisions))
    columns = summarise_columns(replace(rows, layout=source.layout.noise, sparse=False))
    require_rows(source.layout, columns.moments.weight)
    return LeastSquaresProblem(columns.moments, source.layout.noise)


def _noise_rows(precisions: bool, block: Block) -> Block:
    """Return the rows in the design of log σ, each with its count."""
    assert block.noise is not None
    return replace(block.noise, y=np.zeros(len(block)), weight=None if precisions else block.weight)
