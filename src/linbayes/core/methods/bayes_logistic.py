"""Bayesian logistic regression: a Gaussian posterior, found from the mode."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.links import LOGIT
from linbayes.core.families.softmax import class_family
from linbayes.core.fits.classes import Normal, TwoClasses, gaussian_root
from linbayes.core.fits.history import History
from linbayes.core.fits.logistic import (
    gaussian_posterior,
    logistic_fit,
    too_wide,
    unordered_classes,
)
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.importance import check_posterior
from linbayes.core.linalg.arrays import Vector, column_norms, or_one
from linbayes.core.methods.aliased import aliased_columns, aliased_with_levels
from linbayes.core.methods.class_prior import (
    ClassPrior,
    class_prior_sentence,
    compact,
    outside_commonest,
    shrinks,
    under_default_prior,
    under_default_scale,
    with_learned_sd,
    with_sd_learned_again,
)
from linbayes.core.methods.classes import class_summary, classes_fit, classes_model, needs_stacking
from linbayes.core.methods.latent import (
    WAYS,
    LatentModel,
    with_level_columns,
)
from linbayes.core.methods.logistic import odds_sentence
from linbayes.core.methods.method import (
    ClassMethod,
    refuse_update,
    require_two_classes,
    scale_sentences,
)
from linbayes.core.methods.no_scales import plain_posterior
from linbayes.core.methods.wider_prior import WIDENING
from linbayes.core.posterior.levels import LevelSpread, contrast_root
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.priors.default import (
    LEVEL_SD,
    SLOPE_SD,
    as_matrix,
    owned_root,
    require_digits,
    with_stated,
)
from linbayes.core.priors.stated import Prior, names_a_power
from linbayes.core.solvers.likelihood import Likelihood, needed_shift
from linbayes.core.solvers.newton import scaled_descent
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.start import Tally
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import LargeCategory, Layout
from linbayes.core.summaries.levels import summarise_levels
from linbayes.core.summaries.moments import Moments, column_moments, summarise, without_response
from linbayes.errors import InputError, counted

INTERCEPT_SD = LOGIT.intercept_sd
_WIDEST_POSTERIOR = 6000
_TOLERANCE = 1e-9


@dataclass(frozen=True)
class BayesLogistic(ClassMethod[RegressionFit]):
    prior: ClassPrior
    method: str
    predictive: str

    @property
    def _stated(self) -> Prior | None:
        return self.prior if isinstance(self.prior, Prior) else None

    def centres_powers(self, layout: Layout) -> bool:
        return self._stated is None or not names_a_power(self._stated, layout)

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return layout.has_scales or self._has_shrunk(fit, layout)

    def _has_shrunk(self, fit: RegressionFit, layout: Layout) -> bool:
        return "slope_sd" in fit.statistics(layout)[0]

    def n_predictors(self, layout: Layout) -> int:
        return len(layout.outcomes) - 1

    def takes_scales(self) -> bool:
        return True

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        return [
            odds_sentence(layout),
            class_prior_sentence(self.prior, fit.statistics(layout)[0]),
            *scale_sentences(layout),
            f"The posterior is given by {WAYS[fit.method]}.",
        ]

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        n_predictors = len(layout.outcomes) - 1
        if self.prior in (None, "weak") and (
            (layout.large and n_predictors == 1) or not (layout.priors or layout.has_scales)
        ):
            return 0
        return (n_predictors * layout.n_slopes) ** 2

    def check(self, fit: Any, source: Source, draws: int, seed: int | None) -> PosteriorCheck:
        if needs_stacking(source.layout):
            stacked = classes_model(source.kept(), self.prior, self.method)
            return stacked.model.check(fit, draws, seed)
        return check_posterior(fit, source, draws, seed)

    def fit(self, source: Source, previous: Any = None, *, partial: bool = False) -> Any:
        """With `partial`, more rows will follow, so these needn't hold every class."""
        if not needs_stacking(source.layout):
            return self._fit_plain(source, previous, partial)
        if previous is not None:
            raise refuse_update(self.name, "each scale is" if source.layout.has_scales else "it is")
        tally = Tally.of(source := source.kept())
        require_two_classes(source, tally)
        self.check_classes(len(source.layout.outcomes))
        stacked = classes_model(source, self.prior, self.method)
        fit = stacked.model.fit(widen=self.prior is None)
        return classes_fit(fit, stacked.stacking, tally.weights, self.predictive)

    def _fit_plain(
        self, source: Source, previous: RegressionFit | None, more_follow: bool
    ) -> RegressionFit:
        layout, source = source.layout, source.kept()
        n_predictors, tally = len(layout.outcomes) - 1, Tally.of(source)
        if previous is None and not (more_follow and n_predictors):
            require_two_classes(source, tally)
        self.check_classes(n_predictors + 1)
        by_level = layout.large and n_predictors == 1 and self.prior in (None, "weak")
        if previous is None and layout.large and by_level:
            return self._fit_by_level(source, layout.large, tally)
        if previous is None and n_predictors * (layout.n_slopes + 1) > _WIDEST_POSTERIOR:
            return self._mode_only(source, tally)
        moments = summarise(source.map(without_response))
        family = class_family(n_predictors + 1)
        solve = partial(plain_posterior, family, source, moments, tally, method=self.method)
        seen = tally.weights + (0.0 if previous is None else previous.class_weights)
        learns, sd = shrinks(self.prior, layout, seen), None
        widening: dict[str, float] = {}
        if previous is None:
            centre = moments.mean if layout.intercept else np.zeros(layout.n_slopes)
            rarer = outside_commonest(seen) / n_predictors
            first = self._first_prior(moments, layout, centre, rarer)
            if learns and self.prior is None:
                (found, first, sd), widening = under_default_scale(
                    partial(solve, centre), first, source, centre, rarer
                )
            elif learns:
                found, first, sd = with_learned_sd(partial(solve, centre), compact(first))
            elif self.prior is None:
                (found, first), widening = under_default_prior(
                    partial(solve, centre), first, source, centre, rarer
                )
            else:
                found = solve(centre, first := compact(first))
            first = Normal(first.mean, for_each_predictor(first.root, n_predictors))
        else:
            centre = previous.predictors()[0].centre
            earlier_stats = previous.responses[0].stats
            first, prior = _carry_forward(previous, moments, layout)
            found = solve(centre, prior)
            if WIDENING in earlier_stats:
                widening = {WIDENING: earlier_stats[WIDENING]}
            if "slope_sd" in earlier_stats:
                found, first, sd = with_sd_learned_again(found, first, previous, learns=learns)
        weights, n_rows, evidence = tally.weights, int(tally.rows.sum()), found.log_evidence
        notices = list(found.notices)
        if previous is None and not more_follow:
            notices += aliased_columns(moments, layout)
        if previous is not None:
            weights, n_rows = weights + previous.class_weights, n_rows + previous.n_rows
            evidence += previous.responses[0].stats["log_evidence"]
        if weights.sum() < min(n_rows, 3):
            text = (
                f"Weights are counts, and these total {counted(weights.sum(), 'row')}, so the "
                "posterior is little more than the prior."
            )
            notices.append(Notice("data", text))
        outcome = unordered_classes(
            family.coding,
            class_weights=weights,
            predictive=self.predictive,
            prior=first,
            history=found.history,
            converged=found.converged,
        )
        stats = {"log_evidence": evidence, "n_iter": found.history.n_iter}
        if sd is not None:
            stats["slope_sd"] = sd
        return logistic_fit(
            layout,
            outcome,
            centre,
            found.mean.reshape(n_predictors, -1),
            gaussian_posterior(found.root),
            stats | widening,
            method=found.method,
            n_rows=n_rows,
            notices=tuple(notices),
        )

    def _fit_by_level(self, source: Source, large: LargeCategory, tally: Tally) -> RegressionFit:
        model = LatentModel.by_level(Binomial(), source, self.method, class_summary(tally.weights))
        model, grouped = model.fit_or_widen() if self.prior is None else (model, model.fit())
        fit = with_level_columns(grouped, source.layout)
        first = model.problem.prior.predictors[0].dense.basis
        (response,), spread = fit.responses, cast(LevelSpread, fit.posterior)
        by_level = summarise_levels(source.map(without_response), large)
        levels = np.zeros((large.n_levels, first.shape[1])), np.full(large.n_levels, LEVEL_SD)
        outcome = TwoClasses(
            class_weights=tally.weights,
            predictive=self.predictive,
            prior=Normal(0 * response.centred, *contrast_root(large.columns.start, first, *levels)),
            converged=all(notice.kind != "convergence" for notice in fit.notices),
        )
        return logistic_fit(
            source.layout,
            outcome,
            fit.centre,
            response.centred[None],
            LevelSpread.single(spread.roots[0], spread.own[0]),
            response.stats | {"n_iter": math.nan},
            method=fit.method,
            n_rows=fit.n_rows,
            notices=(*fit.notices, *aliased_with_levels(by_level, source.layout)),
        )

    def check_classes(self, n_classes: int) -> None:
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

    def _first_prior(
        self, moments: Moments, layout: Layout, centre: Vector, rarer: float
    ) -> Normal:
        """Return the prior, with the root of just one predictor."""
        unit, terms = owned_root(moments, layout, rarer)
        if self._stated is None:
            require_digits(unit, terms, moments, layout)
        slopes, n_intercepts = SLOPE_SD * as_matrix(unit), int(layout.intercept)
        root = np.zeros((len(slopes) + 1, slopes.shape[1] + n_intercepts))
        root[0, :n_intercepts], root[1:, n_intercepts:] = INTERCEPT_SD, slopes
        mean = np.zeros(len(root))
        if self._stated is not None:
            mean, root, _ = with_stated(self._stated, layout, centre, root)
        return Normal(np.tile(mean, len(layout.outcomes) - 1), root)

    def _mode_only(self, source: Source, tally: Tally) -> RegressionFit:
        layout, n_predictors = source.layout, len(tally.rows) - 1
        why = too_wide(n_predictors * (layout.n_slopes + 1))
        if self.prior not in (None, "weak") or layout.priors is not None:
            raise InputError(
                'With a Prior, "shrink", categories, interactions or powers, this model takes at '
                f"most {_WIDEST_POSTERIOR:,} coefficients. Use penalised logistic regression."
            )
        mean, sd = column_moments(source)
        centre = mean if layout.intercept else np.zeros(len(mean))
        shift = needed_shift(centre, sd, everything=not source.sparse)
        family = class_family(n_predictors + 1)
        likelihood = Likelihood(family, layout.names, centre, shift)
        precision = np.append(INTERCEPT_SD**-2 if layout.intercept else 0.0, (sd / SLOPE_SD) ** 2)
        free = np.flatnonzero(np.tile(precision, n_predictors))
        objective = Objective(source, likelihood, free, np.tile(precision, n_predictors)[free])
        squares = np.tile(np.append(1.0, sd**2), n_predictors)[free] * tally.weights.sum()
        history, start = History(), np.zeros(len(free))
        mode = scaled_descent(
            objective, start, history, _TOLERANCE, 10_000, squares=squares, memory=15
        )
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
            method="mode",
            n_rows=int(tally.rows.sum()),
            notices=(notice, *history.notices(mode.converged)),
            no_intervals=why,
        )


def _carry_forward(
    previous: RegressionFit, moments: Moments, layout: Layout
) -> tuple[Normal, Normal]:
    """Return the first prior, and the posterior as the next one.

    A column that was constant until now has had no prior, so it gets its default here.
    """
    assert previous.classes.prior is not None
    root, first = gaussian_root(previous), previous.classes.prior.whole()
    (response,), centre = previous.responses, previous.predictors()[0].centre
    spread = np.hypot(moments.sd, moments.mean - centre)
    asleep = column_norms(root[1 : layout.n_slopes + 1].T) == 0
    woken = asleep & (spread > 1e-14 * np.abs(centre))
    waking = np.append(0.0, np.where(woken, 1 / or_one(spread), 0.0))
    sd = response.stats.get("slope_sd", SLOPE_SD)
    added = for_each_predictor(sd * as_matrix(waking), previous.n_predictors)
    return (
        Normal(first.mean, np.hstack([first.root, added])),
        Normal(response.centred, np.hstack([root, added])),
    )
