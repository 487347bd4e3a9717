"""Bayesian regression in any family, with its dispersion and other scales integrated out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.common.notices import Notice
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.fits.fit import with_constant
from linbayes.core.fits.regression import RegressionFit, in_periods
from linbayes.core.fits.strategy import Approximation, Reason
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.excess_variance import has_variance_function
from linbayes.core.latent.gaussian_evidence import require_replicates
from linbayes.core.linalg.span import varies
from linbayes.core.methods.default_rules import n_basis_columns
from linbayes.core.methods.event_counts import as_seen, count_events
from linbayes.core.methods.family_method import FamilyMethod
from linbayes.core.methods.latent import LatentModel
from linbayes.core.methods.latent_fit import with_level_columns
from linbayes.core.methods.latent_prior import summarise_columns
from linbayes.core.methods.lifetimes import (
    has_long_tail,
    lifetime_sentences,
    whole_periods,
    with_periods,
)
from linbayes.core.methods.method import refuse_update, scale_sentences
from linbayes.core.methods.prior_sentences import (
    basis_sentence,
    has_shrunk,
    noise_sentence,
    prior_sentence,
)
from linbayes.core.methods.strategy_sentences import strategy_sentences
from linbayes.core.methods.widened import widened_if_denied, widening_sentences
from linbayes.core.priors.learned import DensePrior, PredictorPrior
from linbayes.core.priors.stated import Prior, names_a_power, prior_positions
from linbayes.core.summaries.blocks import (
    Block,
    Source,
    weighted_sum,
    with_flat_response,
)
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import summarise_levels
from linbayes.errors import InputError, counted, listing

_LOOSE = 6.0  # the variance of a training row's log mean, past which a Gaussian describes it badly


@dataclass(frozen=True)
class BayesFamily(FamilyMethod):
    """The Bayesian method of any family of numbers or times."""

    prior: Prior | None
    method: str

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return layout.has_scales or self._learns_bases(layout) or has_shrunk(fit)

    def _learns_bases(self, layout: Layout) -> bool:
        return self.prior is None and n_basis_columns(layout) > 0

    def centres_powers(self, layout: Layout) -> bool:
        return self.prior is None or not names_a_power(self.prior, layout)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            *super().describe(fit, layout),
            self._prior_sentence(fit, layout),
            *widening_sentences(fit, self),
            *lifetime_sentences(fit),
            *scale_sentences(layout),
            *strategy_sentences(fit.strategy),
        ]

    def _prior_sentence(self, fit: RegressionFit, layout: Layout) -> str:
        is_linear = self.family.link.linear
        text = prior_sentence(self.prior, fit, " and response" if is_linear else "")
        # A posterior of one component has a fixed prior.
        if self._learns_bases(layout) and len(fit.require_posteriors()[0].weights) > 1:
            text += basis_sentence(layout, learned=True)
        if is_linear:
            text += noise_sentence(fit, layout)
        # Among times, the default's one improper part is its flat intercept.
        if self.family.of_times and self.prior is None and layout.intercept and not fit.improper:
            text += " The events are few, so the intercept has sd 10 about the mean log time."
        return text

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        return 0 if layout.large and self.prior is None else layout.n_slopes**2

    def _tests_variance(self, layout: Layout) -> bool:
        """Say whether the fit is widened where the rows vary more than the family allows."""
        plain = has_variance_function(self.family) and not layout.censored
        return plain and self.errors != "classical"

    def run(
        self,
        source: Source,
        previous: RegressionFit | None = None,
        *,
        loo: bool = False,
        **how: Any,
    ) -> RegressionFit:
        """Fit the model, and widen it if the rows vary more than the family allows."""
        if not self._tests_variance(source.layout):
            return super().run(source, previous, loo=loo, **how)
        if previous is not None and previous.is_widened and previous.levels is not None:
            raise refuse_update(self.name, "the rows' own variance is")
        source = source.kept()
        unwidened = None if previous is None else previous.with_family_variance()
        fit = super().run(source, unwidened, loo=loo, **how)
        with source.blas_threads():
            return widened_if_denied(fit, self, source, previous, partial(self._discounted, fit))

    def _discounted(self, first: RegressionFit, source: Source) -> RegressionFit:
        """Fit the rows of a first fit again, now that their weights are discounted."""
        if first.strategy is None or first.strategy.approximation is not Approximation.EP:
            return self.fit(source)
        # EP would take a discounted count of 2 otherwise than the same row twice.
        fit = replace(self, method=Approximation.CORRECTED).fit(source)
        if fit.strategy is None or fit.strategy.reason is not Reason.ASKED:
            return fit
        return replace(fit, strategy=replace(fit.strategy, reason=Reason.DISCOUNTED_ROWS))

    def check(
        self, fit: RegressionFit, source: Source, draws: int, seed: int | None
    ) -> PosteriorCheck:
        """Rebuild the fit's latent model, and test its posterior by importance sampling."""
        return self.in_units(fit.link_unit)._check(fit, source, draws, seed)

    def _check(
        self, fit: RegressionFit, source: Source, draws: int, seed: int | None
    ) -> PosteriorCheck:
        if fit.is_widened:  # it is the approximation that is tested, and not the family
            fit = replace(self.fit(source), moments=fit.moments, levels=fit.levels)
        rows = self.rows(source.map(fit.as_fitted) if fit.periods else source)
        method = self.method
        if fit.strategy is not None and fit.strategy.approximation is not Approximation.QUADRATURE:
            method = fit.strategy.approximation  # quadrature is never asked for, but found again
        if fit.n_predictors > 1:
            return self.compound(rows).model(self.prior, method).model.check(fit, draws, seed)
        family = self.likelihood_family(source.layout)
        if fit.levels is None:
            return LatentModel.of(family, rows, self.prior, method).check(fit, draws, seed)
        model = LatentModel.by_level(family, rows, method)
        grouped = replace(model.fit(widen=True), moments=fit.levels.pooled())
        return model.check(grouped, draws, seed)

    def fit_family(self, source: Source, previous: RegressionFit | None) -> RegressionFit:
        """Fit the rows, or update `previous` unless the model has hyperparameters to learn."""
        layout = source.layout
        if previous is not None and (
            layout.has_scales or layout.formulas or self.family.dispersion_parameter
        ):
            learned = (
                self.family.dispersion_parameter.name
                if self.family.dispersion_parameter
                else "each part"
            )
            raise refuse_update(self.name, f"{learned} is")
        # A posterior of one component has a fixed prior, which an update can carry forward.
        is_mixture = previous is not None and len(previous.require_posteriors()[0].weights) > 1
        if is_mixture and self._learns_bases(layout):
            raise refuse_update(self.name, "each basis term's scale is")
        source = self.rows(source)
        names_intercept = self.prior is not None and 0 in prior_positions(self.prior, layout)
        weight = self.checked_sums(source, zeros=previous is not None or names_intercept)[1]
        if previous is not None:
            return self._updated(source, previous)
        counts = count_events(source)
        if not self.family.of_times:
            return self._first_fit(source, weight).with_statistics([counts])
        if (periods := whole_periods(as_seen(source, self.row_design))) is None:
            fit = self._first_fit(source, weight)
        else:
            fit = self._first_fit(source.map(partial(in_periods, periods)), weight)
            fit = with_periods(fit, source, periods)
        return replace(fit.with_statistics([counts]), median_of_mean=has_long_tail(fit, source))

    def _first_fit(self, source: Source, weight: float) -> RegressionFit:
        """Fit rows of this total weight: with further formulas, a large category, or neither."""
        layout = source.layout
        if (compound := self.compound(source)).stacking.names:
            if self.method == Approximation.EP:
                raise InputError('method="ep" is for a model of one linear predictor.')
            if self.family.link.linear:
                require_replicates(layout, weight)
            return compound.posterior(self.prior, self.method)
        family = self.likelihood_family(layout)
        if layout.large and self.prior is None:
            fit = LatentModel.by_level(family, source, self.method).fit(widen=True)
            fit = replace(with_level_columns(fit, layout), family=self.family)
            levels = summarise_levels(source, layout.large)
            return self._with_warnings(replace(fit, moments=None, levels=levels), source)
        model = LatentModel.of(family, source, self.prior, self.method)
        if self.family.link.linear:
            require_replicates(layout, model.problem.n)
        fit = model.fit(widen=self.prior is None)
        return self._with_warnings(replace(fit, family=self.family), source)

    def _updated(self, source: Source, previous: RegressionFit) -> RegressionFit:
        """Fit more rows, with the posterior so far as their prior."""
        layout = source.layout
        column_summary = summarise_columns(source)
        root = previous.require_posteriors()[0].root(classical=False)
        moments = previous.require_moments("can't be updated").merge(column_summary.moments)
        is_varying = varies(moments.factor, moments.mean * moments.weight**0.5)[:-1]
        woken = is_varying & ~root[1:].any(axis=1)
        if woken.any():
            raise InputError(
                f"{listing(np.array(layout.names)[woken])} didn't vary in the earlier rows, and so "
                "has no prior to update. Refit on all the rows."
            )
        size = root.shape[1]
        dense = DensePrior(previous.responses[0].centred, root, np.ones(size), (None,) * size)
        prior = PredictorPrior(dense, layout, column_summary, previous.centre)
        model = LatentModel.under(self.family, source, [prior], self.method)
        fit = self._with_warnings(model.fit(), source)
        response = replace(fit.responses[0], prior=previous.responses[0].prior)
        earlier = previous.responses[0].stats["log_evidence"]
        return replace(
            fit,
            responses=(replace(response, stats=with_constant(response.stats, earlier)),),
            moments=moments,
            n_rows=moments.n_rows,
            weight=moments.weight,
            improper=previous.improper,
        )

    def _with_warnings(self, fit: RegressionFit, source: Source) -> RegressionFit:
        """Warn of counts whose dispersion doesn't suit the family, or that are left loose."""
        if not self.family.response.whole:
            return fit
        *sums, loose = source.total(partial(_warning_sums, self.family, fit))
        texts = []
        if not self._tests_variance(source.layout):
            texts.append(self.family.dispersion_warning(*sums))
        limit = self.family.limit()
        if limit and sums[0] <= 0 and not source.layout.groups:
            texts.append("The counts show no overdispersion, so this is close to the Poisson fit.")
        if loose and self.prior is not None:  # the default is narrowed where that would happen
            texts.append(
                f"The terms single out {counted(loose, 'row')} whose counts are all zero. The "
                "Prior leaves their posterior far from Gaussian, so their means and upper ends are "
                "too high. State a tighter one for those terms, or take the default."
            )
        return replace(
            fit, notices=(*fit.notices, *(Notice("data", text) for text in texts if text))
        )


def _warning_sums(family: UnivariateFamily, fit: RegressionFit, block: Block) -> tuple[float, ...]:
    """Sum the family's two measures of excess variance and the means, and count the loose zeros."""
    totals = np.zeros(4)
    for rows in with_flat_response(block).pieces(width=fit.width):
        mean = family.link.inverse(fit.linear_predictor(rows, 0))
        terms = np.column_stack([*family.excess(rows.y, mean), mean])
        totals[:3] += weighted_sum(terms, rows.weight)
        if not rows.groups and len(suspects := np.flatnonzero((rows.y == 0) & (mean < 0.05))):
            errors = fit.posterior.of_rows(rows.take(suspects), fit.centre)
            totals[3] += (errors.std() ** 2 > _LOOSE).sum()
    return tuple(totals.tolist())
