"""Bayesian regression of a Gaussian response whose terms have scales to learn."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from linbayes.common.arrays import Vector
from linbayes.common.notices import Notice
from linbayes.common.row_design import RowDesign
from linbayes.core.factors.level_sums import LevelSums
from linbayes.core.fits.coefficient_priors import of_latent_model
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.repeats import Repeats, recovered_repeats, track_repeats
from linbayes.core.latent.criterion import Bayes
from linbayes.core.latent.gaussian_evidence import (
    GaussianEvidence,
    GaussianRows,
    require_replicates,
)
from linbayes.core.latent.integral import Integrated, integrate_scales
from linbayes.core.latent.problem import needs_proper_noise
from linbayes.core.latent.strategy import Sizes, choose_strategy, chosen_sums
from linbayes.core.methods.latent_fit import latent_fit
from linbayes.core.methods.latent_prior import constant_response
from linbayes.core.methods.method import require_one_response
from linbayes.core.methods.response_summary import response_size
from linbayes.core.priors.learned import DensePrior, LearnedPrior, PredictorPrior, weak_prior
from linbayes.core.priors.stated import Prior
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Block, Source
from linbayes.core.summaries.fingerprints import with_fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.moments import Moments

# The least known errors, as shares of the median one. Hyperparameters need more digits, for their
# derivatives.
_LEAST_ERROR, _LEAST_ERROR_WITHOUT_SCALES = 1e-4, 1e-6
_OCTAVES = 2200  # enough for every float


@dataclass(frozen=True)
class GaussianModel:
    """A model of a Gaussian response, as far as the columns' moments and the options settle it."""

    layout: Layout
    column_summary: ColumnSummary
    precisions: bool
    stated: Prior | None = None
    sigma: float | None = None
    response: int = 0
    unweighted: Moments | None = None  # with known errors, or one exact row would set the size

    @property
    def n(self) -> float:
        """The number of observations."""
        return LeastSquaresProblem(
            self.column_summary.moments, self.layout.plain, self.precisions
        ).n

    @cached_property
    def size(self) -> float:
        """The response's sd, which is the unit of the default prior."""
        columns = replace(
            self.column_summary, moments=self.unweighted or self.column_summary.moments
        )
        size = response_size(columns, self.layout, self.response) or self.sigma
        if not size:
            raise constant_response(self.layout)
        return size

    def weak(self) -> DensePrior:
        """Return the prior of the plain terms: the weak one, with any stated terms in place."""
        return weak_prior(
            self.column_summary.moments,
            self.layout.plain,
            self.stated,
            size=self.size,
            learn_bases=self.stated is None,
            n_informative=self.n,
        )

    def prior(self, plain: DensePrior, shift: Vector) -> tuple[PredictorPrior, Vector]:
        """Return the whole prior about a shift, and its mean less the response's own shift.

        That is the last entry of `shift`.
        """
        layout, columns = self.layout, self.column_summary
        gap = shift[:-1] - columns.means(layout) if layout.intercept else shift[:-1]
        dense = plain.completed(layout, gap)
        if layout.intercept and not dense.precision[0]:  # flat, so its mean is free
            dense = replace(dense, mean=np.append(shift[-1], dense.mean[1:]))
        prior = PredictorPrior(dense, layout, columns, shift[:-1], self.size)
        return prior, np.append(dense.mean[0] - shift[-1], dense.mean[1:])

    def problem(
        self, prior: PredictorPrior, rows: GaussianRows, typical_weight: float = 1.0
    ) -> GaussianEvidence:
        """Return the density of the hyperparameters, with the coefficients integrated out."""
        moments = self.column_summary.moments
        learned = LearnedPrior((prior,))
        sizes = Sizes(
            weight=self.n,
            n_rows=moments.n_rows,
            n_coefficients=rows.structure.width + rows.structure.n_crossed,
            structure=rows.structure,
            n_prior_hyperparameters=len(learned.is_sd),
            learns_dispersion=self.sigma is None,
            has_scales=self.layout.has_scales,
            has_flexible_terms=bool(prior.dense.vanishing),
        )
        return GaussianEvidence(
            prior=learned,
            strategy=choose_strategy(None, sizes),
            structure=rows.structure,
            criterion=Bayes(needs_proper_noise(self.layout, self.n)),
            rows=rows,
            n=self.n,
            # Precisions have units of their own, so this is for a row of average weight.
            unit=self.sigma or self.size * math.sqrt(moments.weight / self.n),
            learns_dispersion=self.sigma is None,
            typical_weight=typical_weight,
            log_jacobian=moments.log_weights / 2 if self.precisions else 0.0,
        )


def _integrated(problem: GaussianEvidence) -> Integrated:
    mode = problem.mode()
    integrated = integrate_scales(problem, mode)
    return replace(integrated, notices=problem.unresolved(mode) or integrated.notices)


def _count_by_octave(block: Block) -> tuple[Vector]:
    """Count the rows whose weights lie between each two powers of 2."""
    weight = np.ones(len(block)) if block.weight is None else block.weight
    return (np.bincount(np.frexp(weight)[1] + _OCTAVES // 2, minlength=_OCTAVES).astype(float),)


def _capped(most: float, block: Block) -> Block:
    return block if block.weight is None else replace(block, weight=np.minimum(block.weight, most))


def _with_precisions_capped(source: Source, earlier: LevelSums | None) -> Source:
    """Keep a row with a tiny known error from taking the others' digits in the cross-products."""
    counts = np.cumsum(source.total(_count_by_octave)[0])
    median = math.ldexp(1.0, int(np.searchsorted(counts, counts[-1] / 2)) - _OCTAVES // 2)
    if earlier is not None and earlier.column_summary.moments.n_rows > counts[-1]:
        median = earlier.typical_weight(source.layout)
    least_error = _LEAST_ERROR if source.layout.has_scales else _LEAST_ERROR_WITHOUT_SCALES
    return source.map(partial(_capped, median / least_error**2))


def sums_for(
    source: Source, previous: RegressionFit | None, row_design: RowDesign, sigma: float | None
) -> tuple[LevelSums, Repeats | None]:
    """Sum the rows to fit. Repeats count once where they would show that there is no noise."""
    layout, precisions = source.layout, row_design.precisions
    require_one_response(layout, "A model with groups or smooths")
    earlier = None if previous is None else previous.repeats
    earlier_sums = None if previous is None else previous.sums
    if earlier is not None and isinstance(earlier.all_rows, LevelSums):
        earlier_sums = earlier.all_rows
    if sigma is not None:
        source = _with_precisions_capped(source.kept(), earlier_sums) if precisions else source
        return chosen_sums(source, earlier_sums, known=precisions), None
    if earlier_sums is not None and earlier is None:
        source = source.kept()
        earlier = recovered_repeats(source, earlier_sums)
    all_rows, distinct = with_fingerprints(source, lambda rows: chosen_sums(rows, earlier_sums))
    has_lost_track = previous is not None and earlier is None
    repeats = track_repeats(
        source,
        None if has_lost_track else distinct,
        chosen_sums,
        precisions=not row_design.copies,
        all_rows=lambda: all_rows,
        earlier=earlier,
        earlier_summary=lambda: earlier_sums,
    )
    distinct_rows = repeats.distinct_rows if repeats else None
    sums = distinct_rows if isinstance(distinct_rows, LevelSums) else all_rows
    n = LeastSquaresProblem(sums.column_summary.moments, layout, precisions).n
    require_replicates(layout, n, repeats_left_out=sums is not all_rows)
    return sums, repeats


def with_repeats_said(fit: RegressionFit, repeats: Repeats | None) -> RegressionFit:
    """Finish a fit to the sums that `sums_for` gave."""
    fit = replace(fit, repeats=repeats)
    if repeats is None or repeats.distinct_rows is None:
        return fit
    return fit.counting_repeats_once(repeats.fingerprints)


def fit_multilevel(model: GaussianModel, sums: LevelSums) -> RegressionFit:
    """Fit a model with groups, series or smooths. It keeps the sums, for an update."""
    model = replace(model, unweighted=next(iter(sums.reweighted), None))
    prior, mean = model.prior(model.weak(), sums.shift)
    problem = model.problem(
        prior, GaussianRows.of_sums(sums, mean), sums.typical_weight(model.layout)
    )
    fit = latent_fit(problem, _integrated(problem))
    return replace(
        fit, moments=None, sums=sums, precisions=model.precisions, method="exact given the scales"
    )


def fit_bases(
    design: LeastSquaresProblem, response: int, sigma: float | None
) -> tuple[ResponseFit, list[Notice]]:
    """Fit one response of a model whose only learned scales are those of its basis terms."""
    moments, layout = design.moments, design.layout
    column_summary = ColumnSummary(moments, np.zeros(0))
    model = GaussianModel(layout, column_summary, design.precisions, None, sigma, response)
    shift = np.append(moments.mean[: layout.n_slopes], moments.mean[layout.n_slopes + response])
    prior, mean = model.prior(model.weak(), shift if layout.intercept else 0 * shift)
    integrated = _integrated(
        model.problem(prior, GaussianRows.of_moments(moments, layout, response, mean))
    )
    posterior = integrated.posterior
    centred = prior.dense.mean + posterior.mean.flat[0]
    stats = {
        "sigma": math.sqrt(posterior.weights @ posterior.dispersions),
        "r_squared": design.r_squared(response, design.rss(response, centred[1:])),
        "log_evidence": integrated.log_evidence,
    }
    marginals = of_latent_model(prior, posterior)
    return design.response(centred, stats, posterior=posterior, prior=marginals), integrated.notices
