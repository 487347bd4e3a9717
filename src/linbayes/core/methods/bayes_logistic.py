"""Bayesian logistic regression: a Gaussian posterior, found from the mode."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, cast

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.softmax import class_family
from linbayes.core.fits.history import History
from linbayes.core.fits.logistic import LogisticFit, Normal, too_wide
from linbayes.core.fits.scaled import EventFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.importance import check_posterior, sampled_evidence
from linbayes.core.linalg.arrays import Matrix, Vector, column_norms, or_one
from linbayes.core.linalg.factor import invert, log_determinant, triangularise
from linbayes.core.methods.latent import (
    WAYS,
    Posed,
    prior_sentence,
    with_level_columns,
)
from linbayes.core.methods.logistic import odds_sentence, require_two_classes
from linbayes.core.methods.method import (
    Method,
    refuse_update,
    require_two_for_terms,
    scale_sentences,
)
from linbayes.core.posterior.levels import LevelSpread, contrast_root
from linbayes.core.posterior.scores import for_each_score
from linbayes.core.priors.default import LEVEL_SD, SLOPE_SD, as_matrix, unit_root, with_stated
from linbayes.core.priors.stated import Prior, names_a_power
from linbayes.core.solvers.correction import corrected_mean, evidence_correction
from linbayes.core.solvers.ep import propagate
from linbayes.core.solvers.family_scales import MOST_EP_COEFFICIENTS, MOST_EP_WEIGHT
from linbayes.core.solvers.likelihood import Likelihood, needed_shift
from linbayes.core.solvers.newton import Optimum, newton, scaled_descent
from linbayes.core.solvers.objective import Objective
from linbayes.core.solvers.start import Tally, draw_sample, sampled_start
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import LargeCategory, Layout
from linbayes.core.summaries.moments import Moments, column_moments, summarise, without_response
from linbayes.errors import InputError, counted

INTERCEPT_SD = 10.0
_WIDEST_POSTERIOR = 6000
_TOLERANCE = 1e-9
_MOST_SERIES_WORK = 1e10  # rows x classes x coefficients³, which is about half a second


@dataclass(frozen=True)
class BayesLogistic(Method[LogisticFit | EventFit]):
    prior: Prior | None
    method: str
    predictive: str

    def centres_powers(self, layout: Layout) -> bool:
        return self.prior is None or not names_a_power(self.prior, layout)

    def takes_scales(self) -> bool:
        return True

    def require_terms(self, layout: Layout) -> None:
        require_two_for_terms(layout)
        super().require_terms(layout)

    def describe(self, fit: LogisticFit | EventFit, layout: Layout) -> list[str]:
        return [
            odds_sentence(layout),
            prior_sentence(self.prior),
            *scale_sentences(layout),
            f"The posterior is given by {WAYS[fit.method]}.",
        ]

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        n_scores = len(layout.outcomes) - 1
        if self.prior is None and (
            (layout.large and n_scores == 1) or not (layout.priors or layout.has_scales)
        ):
            return 0
        return (n_scores * layout.n_slopes) ** 2

    def check(self, fit: Any, source: Source, draws: int, seed: int | None) -> PosteriorCheck:
        if source.layout.has_scales:
            return self._posed(source.kept()).check(fit, draws, seed)
        return check_posterior(class_family(len(fit.coding)), fit, source, draws, seed)

    def _posed(self, source: Source) -> Posed:
        return Posed.of(Binomial(), source, self.prior, self.method, intercept_sd=INTERCEPT_SD)

    def fit(self, source: Source, previous: Any = None, *, partial: bool = False) -> Any:
        """With `partial`, more rows will follow, so these needn't hold every class."""
        if not source.layout.has_scales:
            return self._fit_plain(source, previous, partial)
        if previous is not None:
            raise refuse_update(self.name, "each scale is")
        tally = Tally.of(source := source.kept())
        require_two_classes(source, tally)
        fit = self._posed(source).fit()
        parts = {part.name: getattr(fit, part.name) for part in fields(fit)}
        return EventFit(**parts, predictive=self.predictive, class_weights=tally.weights)

    def _fit_plain(
        self, source: Source, previous: LogisticFit | None, partial: bool
    ) -> LogisticFit:
        layout, source = source.layout, source.kept()
        n_scores, tally = len(layout.outcomes) - 1, Tally.of(source)
        if previous is None and not (partial and n_scores):
            require_two_classes(source, tally)
        self.check_classes(n_scores + 1)
        if previous is None and layout.large and n_scores == 1 and self.prior is None:
            return self._fit_by_level(source, layout.large, tally)
        if previous is None and n_scores * (layout.n_slopes + 1) > _WIDEST_POSTERIOR:
            return self._mode_only(source, tally)
        moments = summarise(source.map(without_response))
        if previous is None:
            centre = moments.mean * layout.intercept
            first = prior = self._first_prior(moments, layout, centre)
        else:
            centre = previous.centre
            first, prior = _carry_forward(previous, moments, layout)
        spread = np.hypot(moments.sd, moments.mean - centre)
        shift = needed_shift(centre, spread, everything=not source.sparse)
        family = class_family(n_scores + 1)
        likelihood = Likelihood(family, layout.names, centre, shift)
        objective = Objective(
            source, likelihood, prior.root, np.ones(prior.root.shape[1]), prior.mean
        )

        point, history, tol = np.zeros(prior.root.shape[1]), History(), _TOLERANCE
        if (sample := draw_sample(source, tally)) is not None:
            none = np.zeros_like(point)  # the prior already steadies the sample
            point, tol = sampled_start(objective, point, sample, none, tally, history, tol, 200)
        method = self._choose_method(tally, len(point))
        # Expectation propagation only needs to start within about an sd of the mode.
        tol = 1 / math.sqrt(1 + tally.weights.sum()) if method == "ep" else tol
        mode = newton(objective, point, history, tol, 200)
        point, factor, evidence = _laplace(mode)
        notices = history.notices(mode.converged)
        if method == "ep":
            settled = propagate(family, source, centre, prior, point, factor)
            if settled is None:
                point, factor, evidence = _laplace(
                    newton(objective, point, history, _TOLERANCE, 200)
                )
                text = 'Expectation propagation did not settle, so method="corrected" was used.'
                method, notices = "corrected", [*notices, Notice("convergence", text)]
            else:
                point, factor, evidence = settled
        inverse = invert(factor)
        if method == "corrected":
            mode_point, point = point, corrected_mean(objective, point, inverse)
            if n_scores > 1:
                evidence = _closer_evidence(objective, tally, evidence, mode_point, point, inverse)
        weights, n_rows = tally.weights, int(tally.rows.sum())
        if previous is not None:
            notices += _order_notices(previous.class_weights, weights)
            weights, n_rows = weights + previous.class_weights, n_rows + previous.n_rows
            evidence += previous.stats["log_evidence"]
        if weights.sum() < min(n_rows, 3):
            text = (
                f"Weights are counts, and these total {counted(weights.sum(), 'row')}, so the "
                "posterior is little more than the prior."
            )
            notices.append(Notice("data", text))
        return LogisticFit(
            centre,
            family.coding,
            objective.coefficients(point),
            objective.push(inverse),
            weights,
            {"log_evidence": float(evidence), "n_iter": history.n_iter},
            history,
            mode.converged,
            method,
            self.predictive,
            prior=first,
            n_rows=n_rows,
            weight=float(weights.sum()),
            notices=tuple(notices),
        )

    def _fit_by_level(self, source: Source, large: LargeCategory, tally: Tally) -> LogisticFit:
        posed = Posed.by_level(Binomial(), source, self.method, intercept_sd=INTERCEPT_SD)
        fit, first = with_level_columns(posed.fit(), source.layout), posed.problem.prior.dense.root
        (response,), spread = fit.responses, cast(LevelSpread, fit.posterior)
        levels = np.zeros((large.n_levels, first.shape[1])), np.full(large.n_levels, LEVEL_SD)
        return LogisticFit(
            fit.centre,
            Binomial().coding,
            response.centred[None],
            spread.roots[0],
            tally.weights,
            response.stats | {"n_iter": math.nan},
            History(),
            all(notice.kind != "convergence" for notice in fit.notices),
            fit.method,
            self.predictive,
            prior=Normal(0 * response.centred, *contrast_root(large.columns.start, first, *levels)),
            own=spread.own[0],
            n_rows=fit.n_rows,
            weight=fit.weight,
            notices=fit.notices,
        )

    def check_classes(self, n_classes: int) -> None:
        if n_classes == 2:
            return
        for name, value in (("method", "ep"), ("predictive", "probit")):
            if getattr(self, name) == value:
                raise InputError(f'{name}="{value}" is for two classes, and there are {n_classes}.')
        if self.prior is not None and self.prior.mean.any():
            raise InputError(
                "With more than two classes, a prior is on the difference between any two of "
                "them, so its mean must be 0."
            )

    def _choose_method(self, tally: Tally, size: int) -> str:
        if self.method != "auto":
            return self.method
        small = tally.weights.sum() <= MOST_EP_WEIGHT and size <= MOST_EP_COEFFICIENTS
        return "ep" if len(tally.weights) == 2 and small else "corrected"

    def _first_prior(self, moments: Moments, layout: Layout, centre: Vector) -> Normal:
        slopes, lead = SLOPE_SD * as_matrix(unit_root(moments, layout)), int(layout.intercept)
        root = np.zeros((len(slopes) + 1, slopes.shape[1] + lead))
        root[0, :lead], root[1:, lead:] = INTERCEPT_SD, slopes
        mean = np.zeros(len(root))
        if self.prior is not None:
            mean, root, _ = with_stated(self.prior, layout, centre, root)
        if root.shape[1] > len(root):
            root = triangularise(root.T).T
            root = root[:, root.any(axis=0)]
        n_scores = len(layout.outcomes) - 1
        return Normal(np.tile(mean, n_scores), for_each_score(root, n_scores))

    def _mode_only(self, source: Source, tally: Tally) -> LogisticFit:
        layout, n_scores = source.layout, len(tally.rows) - 1
        why = too_wide(n_scores * (layout.n_slopes + 1))
        if self.prior is not None or layout.priors is not None:
            raise InputError(
                "With a Prior, categories or powers, this model takes at most "
                f"{_WIDEST_POSTERIOR:,} coefficients. Use penalised logistic regression."
            )
        mean, sd = column_moments(source)
        centre = mean * layout.intercept
        shift = needed_shift(centre, sd, everything=not source.sparse)
        family = class_family(n_scores + 1)
        likelihood = Likelihood(family, layout.names, centre, shift)
        precision = np.append(layout.intercept / INTERCEPT_SD**2, (sd / SLOPE_SD) ** 2)
        free = np.flatnonzero(np.tile(precision, n_scores))
        objective = Objective(source, likelihood, free, np.tile(precision, n_scores)[free])
        squares = np.tile(np.append(1.0, sd**2), n_scores)[free] * tally.weights.sum()
        history, start = History(), np.zeros(len(free))
        mode = scaled_descent(
            objective, start, history, _TOLERANCE, 10_000, squares=squares, memory=15
        )
        notice = Notice("data", why + " Probabilities are those at the posterior mode.")
        return LogisticFit(
            centre,
            family.coding,
            objective.coefficients(mode.point),
            None,
            tally.weights,
            {"log_evidence": math.nan, "n_iter": history.n_iter},
            history,
            mode.converged,
            "mode",
            n_rows=int(tally.rows.sum()),
            weight=float(tally.weights.sum()),
            notices=(notice, *history.notices(mode.converged)),
            no_intervals=why,
        )


def _order_notices(before: Vector, now: Vector) -> list[Notice]:
    """A batch that lacks a class leaves a skewed posterior, which a Gaussian can't carry on."""
    batches = np.array([before, now])
    expected = np.outer(batches.sum(axis=1), batches.sum(axis=0)) / batches.sum()
    if not (expected[batches == 0] >= 10).any():
        return []
    text = (
        "The rows seem to come sorted by class, so this update may be far from a fit to all of "
        "them. Refit, or shuffle the rows."
    )
    return [Notice("data", text)]


def _closer_evidence(
    objective: Objective, tally: Tally, laplace: float, mode: Vector, mean: Vector, inverse: Matrix
) -> float:
    """With more than two classes and few rows, where Laplace's is too low."""
    cells = max(tally.weights.sum(), tally.rows.sum()) * len(tally.rows)
    if tally.weights.sum() > MOST_EP_WEIGHT or cells * len(mode) ** 3 > _MOST_SERIES_WORK:
        return laplace
    correction = evidence_correction(objective, mode, inverse)
    # A large term overshoots. Sampling does better there, but only in few dimensions.
    if abs(correction) > 0.3 and len(mode) <= 30 and cells <= 3000:
        return sampled_evidence(objective, mean, inverse)
    return laplace + correction


def _laplace(mode: Optimum) -> tuple[Vector, Matrix, float]:
    assert mode.factor is not None
    return mode.point, mode.factor, -mode.found.value - log_determinant(mode.factor) / 2


def _carry_forward(
    previous: LogisticFit, moments: Moments, layout: Layout
) -> tuple[Normal, Normal]:
    """The first prior, and the posterior as the next one.

    A column that was constant until now has had no prior, so it gets its default here.
    """
    assert previous.prior is not None
    root, first = previous.require_root(), previous.prior.whole()
    spread = np.hypot(moments.sd, moments.mean - previous.centre)
    asleep = column_norms(root[1 : layout.n_slopes + 1].T) == 0
    waking = np.append(0.0, asleep * (spread > 1e-14 * np.abs(previous.centre)) / or_one(spread))
    added = for_each_score(SLOPE_SD * as_matrix(waking), len(previous.centred))
    return (
        Normal(first.mean, np.hstack([first.root, added])),
        Normal(previous.centred.ravel(), np.hstack([root, added])),
    )
