"""Restricted maximum likelihood for groups and smooths, with Satterthwaite's degrees of freedom."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.common.notices import Notice, dependent_columns
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.fits.numbers import Numbers
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.repeats import Repeats
from linbayes.core.fits.separate_noise import SeparateNoise
from linbayes.core.latent.criterion import Reml
from linbayes.core.latent.gaussian_evidence import GaussianEvidence, GaussianRows
from linbayes.core.latent.heteroscedastic import Heteroscedastic, NoiseColumns
from linbayes.core.latent.integral import scale_notices
from linbayes.core.latent.kenward_roger import with_kenward_roger
from linbayes.core.latent.maximum import Maximum, highest_maximum
from linbayes.core.latent.meta_analysis import of_studies
from linbayes.core.latent.reml_estimate import Perturbations
from linbayes.core.latent.restricted import Restricted, Unrestricted
from linbayes.core.latent.sd_intervals import (
    confidence_scales,
    likelihood_sample,
    with_estimates,
)
from linbayes.core.latent.unstructured import Unstructured
from linbayes.core.methods.heteroscedastic import require_rows
from linbayes.core.methods.latent_prior import summarise_columns
from linbayes.core.methods.linear_method import LinearMethod
from linbayes.core.methods.method import Method, refuse_update, scale_sentences
from linbayes.core.methods.multilevel import GaussianModel, sums_for, with_repeats_said
from linbayes.core.methods.options import KENWARD_ROGER
from linbayes.core.methods.scale_errors import averaged_sentences, with_reml_scale_errors
from linbayes.core.methods.visits import estimated_visits, maximum_of_visits, sums_of_visits
from linbayes.core.posterior.classical import ClassicalEstimate, satterthwaite_of
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.learned import DensePrior
from linbayes.core.solvers.problem import LeastSquaresProblem, undetermined
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError

_FINEST = 0.01  # of the estimates' sd: the least unit in which the studies' heterogeneity is sought
# With fewer degrees of freedom, Satterthwaite's tests of an MMRM reject too often.
_DEGREES_FOR_EACH_VISIT = 12


@dataclass(frozen=True)
class RestrictedLikelihood(LinearMethod):
    """The `reml` model: a Gaussian response, fitted exactly from its sums by level."""

    noise: str | None

    takes_visits: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.require_one_noise(noise=self.noise)

    def takes_scales(self) -> bool:
        return True

    def require_terms(self, layout: Layout) -> None:
        self.require_beside_visits(layout)
        super().require_terms(layout)

    def centres_powers(self, layout: Layout) -> bool:
        return True

    def has_leave_one_out(self) -> bool:
        return False

    def for_terms(self, layout: Layout) -> Method[Any]:
        grouped = any("noise" in group.labels for group in layout.groups)
        if not (layout.noise and (grouped or layout.noise.smooths or self.sandwiched)):
            return self
        if self.errors == KENWARD_ROGER:
            self._require_errors(layout)
            raise InputError(
                "With groups or smooths in noise, the restricted likelihood is approximate, and "
                f'has no errors="{KENWARD_ROGER}". Give noise plain terms, or leave errors out.'
            )
        from linbayes.core.families.normal import Normal
        from linbayes.core.methods.glm import JointRestricted

        return JointRestricted(
            self.name, Normal(), noise=self.noise, errors=self.errors, row_design=self.row_design
        )

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *scale_sentences(layout, "maximise the restricted likelihood"),
            *([f"The log of the noise sd follows {self.noise}."] if self.noise else []),
            *([] if self.sandwiched else [_errors_sentence(fit, self.errors)]),
            *averaged_sentences(fit.responses[0].posterior, layout),
            *super().describe(fit, layout),
        ]

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        """Estimate the variance components by REML, and the coefficients given them.

        With `previous`, the new rows' sums by level are merged with its own.
        """
        layout = source.layout
        if layout.noise and previous is not None:
            raise refuse_update(self.name, "the model of the noise is")
        source = source.kept() if layout.noise or layout.visits else source
        sums, repeats = self._sums(source, previous)
        design = LeastSquaresProblem(sums.column_summary.moments, layout.plain, self.precisions)
        problem = self._problem(layout, sums, design)
        noise_design = None if layout.noise is None else _noise_design(source, self.precisions)
        nodes = Perturbations.around(_maximum(Restricted(problem), source, noise_design))
        joint, joint_mode = nodes.with_sigma
        sample = likelihood_sample(joint, joint_mode)

        degrees = nodes.degrees_of_freedom()
        if design.span.directions is not None:
            degrees[undetermined(design)] = np.nan
        if self._adjusts(layout, degrees):
            posterior = with_kenward_roger(nodes.posterior(degrees), nodes)
        elif self.se is not None and layout.plain_groups and self.errors != "classical":
            theta, unknown = nodes.points[0], np.isnan(degrees)
            posterior = of_studies(problem, theta, sample, nodes.conditionals(1), unknown)
        else:
            posterior = nodes.posterior(degrees)
        # Studies and visits have corrections of their own.
        for_groups = self.errors != "classical" and self.se is None and not layout.visits
        posterior = with_reml_scale_errors(posterior, nodes, for_groups=for_groups)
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
            sums=None if noise_design or layout.visits else sums,
            outcome=_outcome(nodes, noise_design, design),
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

    def unrestricted(self, source: Source) -> tuple[float, int]:
        """Return the greatest likelihood itself, and the number of parameters that it has."""
        source = source.kept()
        sums, _ = self._sums(source, None)
        design = LeastSquaresProblem(
            sums.column_summary.moments, source.layout.plain, self.precisions
        )
        problem = self._problem(source.layout, sums, design)
        maximum = _maximum(Unrestricted(problem), source, None)
        return maximum.height(), problem.prior.n_flat + len(maximum.mode.point) + 1

    def _sums(
        self, source: Source, previous: RegressionFit | None
    ) -> tuple[LevelSums, Repeats | None]:
        if source.layout.visits:
            return sums_of_visits(self, source, previous), None
        return sums_for(source, previous, self.row_design, self.known_sigma)

    def _adjusts(self, layout: Layout, degrees: Vector) -> bool:
        """Say whether its errors are Kenward and Roger's: as asked, or for a small MMRM."""
        if self.errors != "auto" or layout.visits is None or self.sandwiched:
            return self.errors == KENWARD_ROGER
        least = np.nanmin(degrees[layout.reported], initial=np.inf)
        return bool(least < _DEGREES_FOR_EACH_VISIT * len(layout.visits.labels))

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


def _maximum(
    even: Restricted, source: Source, noise_design: LeastSquaresProblem | None
) -> Maximum[Restricted]:
    """Maximise a likelihood, once it has any model of the noise in place of an even one."""
    problem = even.problem
    if source.layout.visits:
        return maximum_of_visits(even, source)
    if noise_design is None:
        return highest_maximum(replace(even, stops_early=problem.strategy.stops_early))
    basis = noise_design.span.basis * math.sqrt(noise_design.moments.weight)
    noise = Heteroscedastic(source, NoiseColumns(noise_design.centre, basis))
    maximum = highest_maximum(replace(even, noise=noise))
    noise.require_determined(maximum.mode)
    return maximum


def _outcome(
    nodes: Perturbations, noise_design: LeastSquaresProblem | None, design: LeastSquaresProblem
) -> Numbers:
    if isinstance(noise := nodes.maximum.likelihood.noise, Unstructured):
        return estimated_visits(nodes, noise)
    return _separate_noise(nodes, noise_design, design) if noise_design else Numbers()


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


def _errors_sentence(fit: RegressionFit, errors: str) -> str:
    posterior = fit.responses[0].posterior
    if (nodes := satterthwaite_of(posterior)) and nodes.kenward_roger is not None:
        why = "" if errors == KENWARD_ROGER else ", as the subjects are few for so many visits"
        return f"Standard errors, tests and intervals are Kenward and Roger's{why}."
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
