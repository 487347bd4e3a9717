"""Bayesian logistic regression, for two classes or more.

A model with groups or smooths is a latent model like any other. The rest have one Gaussian for a
posterior, which an update takes as the next prior.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from linbayes.common.notices import Notice
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.links import LOGIT
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.classes import MultivariateNormal, TwoClasses
from linbayes.core.fits.history import History
from linbayes.core.fits.logistic import (
    gaussian_posterior,
    logistic_fit,
    too_wide,
    unordered_classes,
)
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.fits.strategy import Approximation, Strategy
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.importance import OTHER_ROWS, check_posterior
from linbayes.core.latent.strategy import WIDEST_POSTERIOR, Sizes, choose_strategy
from linbayes.core.methods.aliased import aliased_columns, aliased_with_levels
from linbayes.core.methods.class_method import NominalRegression, require_two_classes
from linbayes.core.methods.class_prior import (
    ClassPrior,
    first_posterior,
    shrinks,
    updated_posterior,
)
from linbayes.core.methods.classes import class_summary, classes_fit, classes_model, needs_stacking
from linbayes.core.methods.default_rules import WIDEST_WITH_BASES, n_basis_columns
from linbayes.core.methods.latent import LatentModel
from linbayes.core.methods.latent_fit import with_level_columns
from linbayes.core.methods.method import refuse_update, scale_sentences
from linbayes.core.methods.plain_logistic import PlainModel
from linbayes.core.methods.prior_sentences import basis_sentence, class_prior_sentence, has_shrunk
from linbayes.core.methods.strategy_sentences import strategy_sentences
from linbayes.core.posterior.levels import contrast_root
from linbayes.core.priors.default import LEVEL_SD, SLOPE_SD
from linbayes.core.priors.stated import Prior, names_a_power
from linbayes.core.solvers.likelihood import GlmLikelihood, needed_shift
from linbayes.core.solvers.newton import scaled_descent
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.start import ClassTally
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.levels import summarise_levels
from linbayes.core.summaries.moments import column_moments, summarise, without_response
from linbayes.errors import InputError, counted

_TOLERANCE = 1e-9  # of the search for the mode alone
_MOST_STEPS = 10_000


@dataclass(frozen=True)
class BayesLogistic(NominalRegression):
    """The method of `bayes-logistic`."""

    prior: ClassPrior
    method: str
    predictive: str

    def __post_init__(self) -> None:
        if self.predictive == "probit" and self.link is not LOGIT:
            raise InputError(
                'predictive="probit" is a shortcut for averaging the logit link, so it can\'t go '
                f'with link="{self.link.name}". Drop predictive.'
            )

    @property
    def _stated(self) -> Prior | None:
        return self.prior if isinstance(self.prior, Prior) else None

    @property
    def _is_weak(self) -> bool:
        return self.prior in (None, "weak")

    def centres_powers(self, layout: Layout) -> bool:
        return self._stated is None or not names_a_power(self._stated, layout)

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return layout.has_scales or has_shrunk(fit) or self._has_learned_bases(fit, layout)

    def _has_learned_bases(self, fit: RegressionFit, layout: Layout) -> bool:
        """Say whether they did in this fit, which then has no Gaussian prior to keep."""
        is_fixed = fit.classes.prior is not None or fit.no_intervals is not None
        return self._stated is None and n_basis_columns(layout) > 0 and not is_fixed

    def n_predictors(self, layout: Layout) -> int:
        return len(layout.outcomes) - 1

    def takes_scales(self) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        prior = class_prior_sentence(self.prior, fit)
        has_learned = self._has_learned_bases(fit, layout)
        if (has_learned or self.prior is None) and not has_shrunk(fit):
            prior += basis_sentence(layout, learned=has_learned)
        return [
            self.scale_sentence(layout),
            prior,
            *scale_sentences(layout),
            *strategy_sentences(fit.strategy),
        ]

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        has_diagonal_prior = self._is_weak and not (layout.priors or layout.has_scales)
        if has_diagonal_prior or self._is_by_level(layout):
            return 0
        return (self.n_predictors(layout) * layout.n_slopes) ** 2

    def _is_by_level(self, layout: Layout) -> bool:
        """Say whether a large category is fitted as a grouping, whose sd is known."""
        return self._is_weak and layout.large is not None and self.n_predictors(layout) == 1

    def _learns_bases(self, layout: Layout, tally: ClassTally) -> bool:
        """Say whether the default gives each basis term a scale, and not one to all the slopes."""
        if self.prior is not None or shrinks(None, layout, tally.weights):
            return False
        if layout.large is not None or layout.n_slopes > WIDEST_WITH_BASES:
            return False
        fits_a_factor = self.n_predictors(layout) * (layout.n_slopes + 1) <= WIDEST_POSTERIOR
        return fits_a_factor and n_basis_columns(layout) > 0

    def check_classes(self, n_classes: int) -> None:
        """Refuse the options that are for two classes, if there are more."""
        if n_classes == 2:
            return
        for name, value in (("method", "ep"), ("predictive", "probit")):
            if getattr(self, name) == value:
                raise InputError(f'{name}="{value}" is for two classes, and there are {n_classes}.')
        if self._stated is not None and self._stated.mean.any():
            raise InputError(
                "With more than two classes, a prior is on the difference between any two of "
                "them, so its mean must be 0."
            )

    def check(
        self, fit: RegressionFit, source: Source, draws: int, seed: int | None
    ) -> PosteriorCheck:
        """Test the fit's approximate posterior by importance sampling on its training rows."""
        layout, source, link = source.layout, source.kept(), self.link.in_units(fit.link_unit)
        if needs_stacking(layout):
            return classes_model(link, source, self.prior, self.method).model.check(
                fit, draws, seed
            )
        if not self._has_learned_bases(fit, layout):
            return check_posterior(fit, source, draws, seed)
        tally = ClassTally.of(source)
        if not np.allclose(tally.weights, fit.class_weights, rtol=1e-9, atol=0):
            raise InputError(OTHER_ROWS)
        model = classes_model(link, source, self.prior, self.method).model
        moments = model.problem.prior.predictors[0].column_summary.moments
        return model.check(replace(fit, moments=moments), draws, seed)

    def fit(
        self, source: Source, previous: RegressionFit | None = None, *, partial: bool = False
    ) -> RegressionFit:
        """Fit the rows. With `partial`, more will follow, so these needn't hold every class."""
        layout = source.layout
        if previous is not None and needs_stacking(layout):
            raise refuse_update(self.name, "each scale is" if layout.has_scales else "it is")
        source = source.kept()
        tally = ClassTally.of(source)
        if previous is None and not (partial and self.n_predictors(layout)):
            require_two_classes(source, tally)
        self.check_classes(len(layout.outcomes))
        if previous is not None:
            return self._fit_gaussian(source, tally, previous, names_aliases=False)
        if needs_stacking(layout):
            return self._fit_latent(source, tally)
        if self._learns_bases(layout, tally):
            return _as_one_gaussian(self._fit_latent(source, tally), layout)
        if self._is_by_level(layout):
            return self._fit_by_level(source, tally)
        return self._fit_gaussian(source, tally, None, names_aliases=not partial)

    def _fit_latent(self, source: Source, tally: ClassTally) -> RegressionFit:
        stacked = classes_model(self.link, source, self.prior, self.method)
        fit = stacked.model.fit(widen=self.prior is None)
        return classes_fit(fit, stacked.stacking, tally.weights, self.predictive)

    def _fit_gaussian(
        self,
        source: Source,
        tally: ClassTally,
        previous: RegressionFit | None,
        *,
        names_aliases: bool,
    ) -> RegressionFit:
        """Fit a model that has no hyperparameters to integrate over, or update any earlier fit."""
        layout = source.layout
        family = self.family_for(layout)
        if previous is not None:  # it may code the classes in another way
            family = cast(Binomial | Softmax, previous.whole_family)
        weights, n_rows = tally.weights, int(tally.rows.sum())
        sizes = Sizes(
            weight=float(weights.sum()),
            n_rows=n_rows,
            n_coefficients=family.n_predictors * (layout.n_slopes + 1),
            has_posterior_already=previous is not None,
        )
        strategy = choose_strategy(family, sizes, self.method)
        if strategy.approximation is Approximation.MODE:
            return self._fit_mode(source, tally, strategy)

        moments = summarise(source.map(without_response))
        if previous is None:
            centre = moments.mean if layout.intercept else np.zeros(layout.n_slopes)
            model = PlainModel(family, source, moments, tally, centre, strategy)
            result = first_posterior(model, self.prior)
        else:
            centre = previous.predictors()[0].centre
            model = PlainModel(family, source, moments, tally, centre, strategy)
            result = updated_posterior(model, self.prior, previous)
            weights = weights + previous.class_weights
            n_rows += previous.n_rows
        posterior = result.posterior
        notices = posterior.notices
        if names_aliases:
            notices += aliased_columns(moments, layout)
        if weights.sum() < min(n_rows, 3):
            text = (
                f"Weights are counts, and these total {counted(weights.sum(), 'row')}, so the "
                "posterior is little more than the prior."
            )
            notices.append(Notice("data", text, "small weights"))
        outcome = unordered_classes(
            family.coding,
            class_weights=weights,
            predictive=self.predictive,
            prior=result.prior,
            history=posterior.history,
            converged=posterior.converged,
        )
        stats = {"log_evidence": posterior.log_evidence, "n_iter": posterior.history.n_iter}
        fit = logistic_fit(
            layout,
            outcome,
            centre,
            posterior.mean.reshape(family.n_predictors, -1),
            gaussian_posterior(posterior.root),
            stats | result.stats,
            link=self.link,
            method=posterior.strategy.approximation.value,
            strategy=posterior.strategy,
            n_rows=n_rows,
            notices=tuple(notices),
        )
        return fit if previous is None else _with_marginal_priors(fit, previous)

    def _fit_by_level(self, source: Source, tally: ClassTally) -> RegressionFit:
        """Fit a large category as a grouping, and report it as the design's own columns."""
        layout, large = source.layout, source.layout.large
        assert large is not None
        family = self.family_for(layout)
        summary = class_summary(family, tally.weights)
        model = LatentModel.by_level(family, source, self.method, summary, learn_bases=False)
        model, grouped = model.fit_or_widen() if self.prior is None else (model, model.fit())
        fit = with_level_columns(grouped, layout)
        (response,) = fit.responses
        plain_root = model.problem.prior.predictors[0].dense.basis
        no_loadings = np.zeros((large.n_levels, plain_root.shape[1]))
        level_sds = np.full(large.n_levels, LEVEL_SD * self.link.unit)
        root, sds = contrast_root(large.columns.start, plain_root, no_loadings, level_sds)
        prior = MultivariateNormal(np.zeros(len(response.centred)), root, sds)
        outcome = TwoClasses(
            class_weights=tally.weights,
            predictive=self.predictive,
            prior=prior,
            converged=all(notice.kind != "convergence" for notice in fit.notices),
        )
        by_level = summarise_levels(source.map(without_response), large)
        classifier = logistic_fit(
            layout,
            outcome,
            fit.centre,
            response.centred[None],
            response.posterior,
            response.stats | {"n_iter": math.nan},
            link=self.link,
            method=fit.method,
            strategy=fit.strategy,
            n_rows=fit.n_rows,
            notices=(*fit.notices, *aliased_with_levels(by_level, layout)),
        )
        return _with_marginal_priors(classifier, fit)

    def _fit_mode(self, source: Source, tally: ClassTally, strategy: Strategy) -> RegressionFit:
        """Find the mode under the weak prior by limited-memory BFGS, which needs no Hessian."""
        layout = source.layout
        if not self._is_weak or layout.priors is not None:
            raise InputError(
                'With a Prior, "shrink", categories, interactions or powers, this model takes at '
                f"most {WIDEST_POSTERIOR:,} coefficients. Use penalised logistic regression."
            )
        family = self.family_for(layout)
        mean, sd = column_moments(source)
        centre = mean if layout.intercept else np.zeros(len(mean))
        shift = needed_shift(centre, sd, everything=not source.sparse)
        likelihood = GlmLikelihood(family, layout.names, centre, shift)
        of_intercept = self.link.intercept_sd**-2 if layout.intercept else 0.0
        of_one = np.append(of_intercept, (sd / (SLOPE_SD * self.link.unit)) ** 2)
        precision = np.tile(of_one, family.n_predictors)
        free = np.flatnonzero(precision)
        objective = Objective(source, likelihood, free, precision[free])
        squares = np.tile(np.append(1.0, sd**2), family.n_predictors)[free] * tally.weights.sum()
        history = History()
        start = np.zeros(len(free))
        mode = scaled_descent(
            objective, start, history, _TOLERANCE, _MOST_STEPS, squares=squares, memory=15
        )
        why = too_wide(len(precision))
        notice = Notice("data", why + " Probabilities are those at the posterior mode.")
        outcome = unordered_classes(
            family.coding,
            class_weights=tally.weights,
            predictive="plugin",
            history=history,
            converged=mode.converged,
        )
        return logistic_fit(
            layout,
            outcome,
            centre,
            objective.coefficients(mode.point),
            None,
            {"log_evidence": math.nan, "n_iter": history.n_iter},
            link=self.link,
            method=strategy.approximation.value,
            strategy=strategy,
            n_rows=int(tally.rows.sum()),
            notices=(notice, *history.notices(mode.converged)),
            no_intervals=why,
        )


def _as_one_gaussian(latent: RegressionFit, layout: Layout) -> RegressionFit:
    """Return a latent classifier without groups as the Gaussian of its mean and covariance."""
    (response,) = latent.responses
    (predictor,) = latent.predictors()
    converged = all(notice.kind != "convergence" for notice in latent.notices)
    outcome = unordered_classes(
        cast(Binomial | Softmax, latent.whole_family).coding,
        class_weights=latent.class_weights,
        predictive=latent.classes.predictive,
        converged=converged,
    )
    fit = logistic_fit(
        layout,
        outcome,
        predictor.centre,
        predictor.centred,
        gaussian_posterior(latent.posterior.root(classical=False)),
        response.stats | {"n_iter": math.nan},
        link=latent.family.link,
        method=latent.method,
        strategy=latent.strategy,
        n_rows=latent.n_rows,
        notices=latent.notices,
    )
    return _with_marginal_priors(fit, latent)


def _with_marginal_priors(fit: RegressionFit, other: RegressionFit) -> RegressionFit:
    """Give a fit the other's record of each coefficient's prior, unless it has the whole prior."""
    if fit.classes.prior is not None:
        return fit
    return replace(fit, responses=(replace(fit.responses[0], prior=other.responses[0].prior),))
