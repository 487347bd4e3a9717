"""A latent Gaussian model of any family: how it is built, fitted and checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector, column_norms
from linbayes.core.families.family import Family
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.importance import OTHER_ROWS, check_integrated
from linbayes.core.latent.approximate import approximated, highest_mode, integrated_plainly
from linbayes.core.latent.carried import carried_or_found
from linbayes.core.latent.criterion import Bayes
from linbayes.core.latent.designs import Designs, OneDesign
from linbayes.core.latent.drafts import Slot, next_slot
from linbayes.core.latent.family_evidence import FamilyEvidence
from linbayes.core.latent.integral import Integrated
from linbayes.core.latent.problem import EXACT, can_interpolate, needs_proper_noise
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.strategy import EP_FAILED, Sizes, choose_strategy, chosen_structure
from linbayes.core.latent.thin_levels import integrated_closely
from linbayes.core.methods.default_rules import WIDENING
from linbayes.core.methods.latent_fit import latent_fit
from linbayes.core.methods.latent_prior import prior_for_rows
from linbayes.core.methods.response_summary import ResponseSummary
from linbayes.core.methods.wider_prior import PriorTrial, WeakPrior, fit_or_widen
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.gaussian_mixture import GaussianMixture
from linbayes.core.priors.default import LEVEL_SD
from linbayes.core.priors.learned import LearnedPrior, PredictorPrior
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import as_grouping
from linbayes.errors import InputError

# Where the terms can interpolate the rows, this is the least log of the noise over the response's
# size. A smaller noise would swamp the prior in rounding.
_LEAST_LOG_NOISE = -3.5


@dataclass(frozen=True)
class _Widening:
    """The factors that one table chose for the weak prior's sds, for drafts of like tables."""

    widths: Vector
    stats: dict[str, float]  # empty if the prior stayed as it was


@dataclass(frozen=True)
class LatentModel:
    """A family's rows and priors, and the strategy that approximates their posterior.

    In its constructors, `method` is "auto" or the approximation that the model must have.
    """

    problem: FamilyEvidence
    source: Source | None = None  # with a column for each plain slope; widening reads it
    n_copies: int = 1  # of one formula's coefficients, as for several classes

    @staticmethod
    def of(family: Family, source: Source, stated: Prior | None, method: str) -> LatentModel:
        """Return the model of one predictor, under the stated prior or the default."""
        prior = prior_for_rows(family, source, stated)
        return LatentModel.under(family, source, [prior], method)

    @staticmethod
    def by_level(
        family: Family,
        source: Source,
        method: str,
        response: ResponseSummary | None = None,
        *,
        learn_bases: bool = True,
    ) -> LatentModel:
        """Return the model under the default prior, with its large category as a grouping."""
        assert source.layout.large is not None
        rows = as_grouping(source, source.layout.large, LEVEL_SD).kept()
        prior = prior_for_rows(family, rows, None, response, learn_bases=learn_bases)
        return LatentModel.under(family, rows, [prior], method)

    @staticmethod
    def under(
        family: Family,
        source: Source,
        priors: Sequence[PredictorPrior],
        method: str,
        to_designs: Callable[[OneDesign], Designs] | None = None,
        *,
        free_noise_level: bool = False,
    ) -> LatentModel:
        """Return the model under one prior. `to_designs` gives several predictors from its design.

        With `free_noise_level`, a coefficient takes the place of the family's dispersion.
        """
        (prior,) = priors
        layout, moments = prior.layout, prior.column_summary.moments
        structure = chosen_structure(layout, source)
        design = OneDesign(structure, prior.shift, prior.dense.mean, family.link.linear)
        designs: Designs = design if to_designs is None else to_designs(design)
        learned = LearnedPrior((prior,))
        sizes = Sizes(
            weight=moments.weight,
            n_rows=moments.n_rows,
            n_coefficients=designs.width + structure.n_crossed,
            structure=designs.structure,
            n_prior_hyperparameters=len(learned.is_sd),
            learns_dispersion=family.dispersion_parameter is not None and not free_noise_level,
            has_scales=layout.has_scales,
            has_flexible_terms=bool(prior.dense.vanishing),
            free_noise_level=free_noise_level,
        )
        can_be_swamped = can_interpolate(layout, moments.weight) and not family.response.whole
        problem = FamilyEvidence(
            prior=learned,
            structure=designs.structure,
            family=family,
            criterion=Bayes(_has_proper_dispersion(family, layout, moments.weight)),
            strategy=choose_strategy(family, sizes, method),
            n=moments.weight,
            unit=prior.unit if family.link.linear else family.dispersion_unit,
            learns_dispersion=sizes.learns_dispersion,
            exact=_LEAST_LOG_NOISE if can_be_swamped else EXACT,
            rows=LatentRows(source, designs).kept(),
        )
        return LatentModel(problem, source)

    @property
    def _prior(self) -> PredictorPrior:
        return self.problem.prior.predictors[0]

    def integrated(self) -> Integrated:
        """Return the posterior under the strategy's approximation, with no further step."""
        return carried_or_found(self.problem, integrated_plainly)[1]

    def fit(self, *, widen: bool = False) -> RegressionFit:
        """Fit the model. With `widen`, a weak prior gives way where it would overrule the rows."""
        return self.fit_or_widen()[1] if widen else latent_fit(*approximated(self.problem))

    def fit_or_widen(
        self, for_steep: Callable[[], LatentModel] | None = None
    ) -> tuple[LatentModel, RegressionFit]:
        """Return the model under the weak prior or a wider one, and its fit.

        `for_steep` gives the model to widen, where that is another with the same weak prior.
        """
        steep = cache(for_steep or (lambda: self))
        weak, slot = self._weak_prior(), next_slot(_Widening) or Slot()
        if (known := slot.anchor) is not None and len(known.widths) == weak.size:
            model = steep()._widened(known.widths) if known.stats else self
            return model, model.fit().with_statistics([known.stats])

        def fit_under(widths: Vector) -> PriorTrial[tuple[LatentModel, RegressionFit, Vector]]:
            return steep()._widened(widths)._trial(widths)

        (model, fit, widths), stats = fit_or_widen(weak, self._trial(np.ones(weak.size)), fit_under)
        slot.anchor = _Widening(widths, stats)
        return model, fit.with_statistics([stats])

    @property
    def _is_in_formula(self) -> Mask:
        """Mark the plain coefficients, but for the level and the steps of a baseline hazard."""
        layout = self.problem.layout
        places = np.arange(layout.n_slopes + 1)
        if layout.breaks is None:
            return np.ones(len(places), dtype=bool)
        return (places > 0) & (places <= layout.constants.start)

    @cached_property
    def _is_weak(self) -> Mask:
        """Mark the prior's plain coordinates that have the weak prior's fixed sd."""
        dense = self._prior.dense
        is_fixed = np.array([owner is None for owner in dense.owners], bool)
        return is_fixed & (dense.precision > 0) & np.any(dense.basis[self._is_in_formula], axis=0)

    def _weak_prior(self) -> WeakPrior:
        assert self.source is not None
        prior = self._prior
        basis = prior.dense.basis[:, self._is_weak] * self._is_in_formula[:, None]
        return WeakPrior(
            basis, prior.layout, self.source, prior.shift, prior.dense.n_informative, self.n_copies
        )

    def _widened(self, widths: Vector) -> LatentModel:
        """Return the model with each of the weak prior's sds multiplied by its width."""
        factors = np.ones(len(self._is_weak))
        factors[self._is_weak] = np.tile(widths, self.n_copies)
        dense = replace(self._prior.dense, basis=self._prior.dense.basis * factors)
        prior = replace(self.problem.prior, predictors=(replace(self._prior, dense=dense),))
        return replace(self, problem=replace(self.problem, prior=prior))

    def _trial(self, widths: Vector) -> PriorTrial[tuple[LatentModel, RegressionFit, Vector]]:
        """Fit the model, whose prior has these widths, and return what that is judged by."""
        fit = self.fit()
        (response,) = fit.responses
        prior_mean = self._prior.dense.mean
        faults = [notice for notice in fit.notices if notice.kind == "convergence"]
        return PriorTrial(
            result=(self, fit, widths),
            log_evidence=response.stats["log_evidence"],
            converged=all(notice == EP_FAILED for notice in faults),
            move=response.centred - prior_mean,
            root=_likeliest_root(fit.posterior, len(prior_mean)),
        )

    def check(self, fit: RegressionFit, draws: int, seed: int | None) -> PosteriorCheck:
        """Judge a fit by importance sampling. The model is fitted again, for nodes to draw from."""
        moments = self._prior.column_summary.moments
        fitted_moments = fit.require_moments("can't be checked")
        has_moved = (np.abs(moments.gap_to(fitted_moments)) > 1e-7 * moments.sd).any()
        if has_moved or not math.isclose(moments.weight, fitted_moments.weight):
            raise InputError(OTHER_ROWS)
        # This takes each predictor's value at the fit's centre to that at the prior's shift.
        gaps = np.append(0.0, self._prior.shift - fit.centre)
        to_shift = np.eye(len(gaps))
        for place in fit.stacking.places:
            to_shift[place.start, place] += gaps[place]
        mean = to_shift @ fit.responses[0].centred
        sds = column_norms((to_shift @ fit.posterior.root(classical=False)).T)
        layout = self.problem.layout
        if layout.noise:  # its level is a hyperparameter, and no coefficient here
            sds[layout.further[0][1].start] = 0.0
        model = self.fit_or_widen()[0] if WIDENING in fit.responses[0].stats else self
        problem, integrated = integrated_closely(model.problem, *highest_mode(model.problem))
        return check_integrated(problem, integrated.nodes, mean, sds, draws, seed)


def _has_proper_dispersion(family: Family, layout: Layout, weight: float) -> bool:
    """Say whether the dispersion takes a half-t prior, in place of one that is flat in its log."""
    if family.flat_dispersion:
        return False
    if not family.link.linear or layout.censored:
        return True
    # Under heavy tails, the flat prior fails once half the rows can be fitted exactly.
    return needs_proper_noise(layout, weight / 2)


def _likeliest_root(posterior: GaussianMixture, n_plain: int) -> Matrix:
    """Return a root of the plain coefficients' covariance at the likeliest node."""
    likeliest = posterior.weights.argmax()
    if isinstance(posterior.nodes, Conditionals) and len(posterior.weights) > 1:
        node = posterior.nodes.take(np.array([likeliest]))  # which spares the others' factors
        return node.gaussians(posterior.structure).plain_root(n_plain)[0]
    return posterior.plain_roots[likeliest]
