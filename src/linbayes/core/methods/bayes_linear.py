"""Bayesian linear regression: which prior a model has, and which fit serves it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from linbayes.common.notices import Notice
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.methods.conjugate import fit_conjugate
from linbayes.core.methods.default_rules import FLAT_NOISE, WIDEST_WITH_BASES, n_basis_columns
from linbayes.core.methods.linear_method import LinearMethod
from linbayes.core.methods.linear_posterior import fit_fixed, fit_shrinking
from linbayes.core.methods.method import Method, refuse_update, scale_sentences
from linbayes.core.methods.ols import fit_least_squares
from linbayes.core.methods.prior_sentences import SHRINK, basis_sentence, noise_sentence
from linbayes.core.methods.strategy_sentences import strategy_sentences
from linbayes.core.priors.default import unit_root
from linbayes.core.priors.stated import (
    NormalInverseGamma,
    Prior,
    names_a_power,
    prior_positions,
    stated_sentence,
)
from linbayes.core.solvers.absorbed import Absorbed
from linbayes.core.solvers.problem import LeastSquaresProblem
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.fingerprints import with_fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing


@dataclass(frozen=True)
class BayesLinear(LinearMethod):
    """The method of `bayes-linear`. Latent models load when needed, which keeps start-up quick."""

    prior: Prior | NormalInverseGamma | str
    sigma: float | None
    noise: str | None

    takes_visits: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.require_one_noise(sigma=self.sigma, noise=self.noise)
        if self.noise is not None and self.sigma is not None:
            raise InputError(
                "sigma fixes the noise, and noise asks to model it. Give one or the other."
            )

    @property
    def known_sigma(self) -> float | None:
        return self.sigma or super().known_sigma

    def takes_scales(self) -> bool:
        return True

    def require_terms(self, layout: Layout) -> None:
        self.require_beside_visits(layout)
        super().require_terms(layout)
        if (layout.has_scales or layout.noise) and not (self.prior == "weak" or self._stated):
            raise InputError(
                "With groups, smooths, us() or a model of the noise, the prior is the default or "
                "a Prior."
            )

    @property
    def _stated(self) -> Prior | None:
        return self.prior if isinstance(self.prior, Prior) else None

    def for_censored(self, written: str) -> Method[Any]:
        return self._as_a_family(f"{written}()")

    def for_terms(self, layout: Layout) -> Method[Any]:
        grouped = any("noise" in group.labels for group in layout.groups)
        return self._as_a_family("groups in the noise") if grouped else self

    def _as_a_family(self, what: str) -> Method[Any]:
        """Return the method that treats the Gaussian as any other family, which `what` needs."""
        from linbayes.core.families.normal import Normal
        from linbayes.core.methods.bayes_glm import BayesFamily

        given: dict[str, object] = {"sigma": self.sigma, "se": self.se}
        given["this prior"] = self.prior != "weak" and self._stated is None
        if refused := [name for name, value in given.items() if value]:
            raise InputError(f"With {what}, bayes-linear doesn't take {listing(refused)}.")
        return BayesFamily(
            self.name,
            Normal(),
            self._stated,
            "auto",
            noise=self.noise,
            errors=self.errors,
            row_design=self.row_design,
        )

    def uses_cross_products(self, layout: Layout) -> bool:
        return layout.has_scales or layout.noise is not None

    def has_leave_one_out(self) -> bool:
        return self.noise is None

    def _learns_bases(self, layout: Layout) -> bool:
        is_narrow = layout.n_slopes <= WIDEST_WITH_BASES or layout.has_scales or bool(layout.noise)
        return self.prior == "weak" and is_narrow and n_basis_columns(layout) > 0

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return layout.has_scales or self._has_shrunk(fit, layout) or self._learns_bases(layout)

    def centres_powers(self, layout: Layout) -> bool:
        if isinstance(self.prior, Prior):
            return not names_a_power(self.prior, layout)
        return isinstance(self.prior, str)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        prior = self._prior_sentence(fit, layout)
        if layout.visits:
            prior += " Each correlation between visits is uniform, and their sds are all but flat."
        elif self.uses_cross_products(layout) and self.known_sigma is None:
            prior += noise_sentence(fit, layout)
        sentences = [prior, *scale_sentences(layout)]
        if self.sigma:
            sentences.append("The noise is taken as known.")
        if self.noise:
            sentences.append(f"The log of the noise sd follows {self.noise}.")
        sentences += fit.outcome.sentences
        return [*sentences, *super().describe(fit, layout), *strategy_sentences(fit.strategy)]

    def _prior_sentence(self, fit: RegressionFit, layout: Layout) -> str:
        """Say which prior the fit used, and why if it shrank without being asked to."""
        if self._stated is not None:
            return stated_sentence(self._stated)
        if isinstance(self.prior, NormalInverseGamma):
            return "Prior: normal-inverse-gamma."
        if not self._has_shrunk(fit, layout) and self.prior == "weak":
            weak = "Prior: weak, sd 2.5 on the slopes of standardised columns and response."
            return weak + basis_sentence(layout, learned=self._learns_bases(layout))
        if self.prior == "shrink":
            return SHRINK
        return (
            f"{SHRINK} It was chosen as the columns outnumber half the rows. Any slope that stands "
            "far out from the rest has a wider prior."
        )

    def shrinks(self, n: float, layout: Layout) -> bool:
        """Say whether the slopes share one learned scale: as asked, or because the rows are few."""
        if layout.has_scales or layout.noise:
            return False
        too_few = 2 * (layout.n_slopes - n_basis_columns(layout)) > n or n <= len(layout.terms)
        return self.prior == "shrink" or (self.prior == "weak" and too_few)

    def _has_shrunk(self, fit: RegressionFit, layout: Layout) -> bool:
        if fit.repeats and fit.moments:  # they count once, so there are fewer than the fit reports
            return self.shrinks(LeastSquaresProblem(fit.moments, layout, self.precisions).n, layout)
        return self.shrinks(fit.n, layout)

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        if layout.large and self.prior == "weak" and not self.shrinks(n_rows or 0, layout):
            return 0
        is_latent = layout.has_scales or layout.noise
        if is_latent or layout.priors or not isinstance(self.prior, str):
            return layout.n_slopes**2
        return layout.n_slopes * min(n_rows or 0, layout.n_slopes)

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        """Fit or update a Gaussian regression, by the simplest route that suits its formula.

        A formula for the noise makes it heteroscedastic, and groups or smooths make it multilevel.
        Any other model is fitted from the rows' moments.
        """
        layout, stated = source.layout, self._stated
        if layout.visits:
            from linbayes.core.methods.visits import fit_visits

            return fit_visits(self, source, previous, stated)
        if layout.noise:
            from linbayes.core.methods.heteroscedastic import fit_uneven

            if previous is not None:
                raise refuse_update(self.name, "the model of the noise is")
            return fit_uneven(self.name, source.kept(), stated, self.precisions)
        if layout.has_scales:
            from linbayes.core.methods.multilevel import (
                GaussianModel,
                fit_multilevel,
                sums_for,
                with_repeats_said,
            )

            sums, repeats = sums_for(source, previous, self.row_design, self.known_sigma)
            model = GaussianModel(
                layout, sums.column_summary, self.precisions, stated, self.known_sigma
            )
            return with_repeats_said(fit_multilevel(model, sums), repeats)
        if isinstance(self.prior, NormalInverseGamma):
            return fit_conjugate(self.summarised(source, previous), self.prior, self.known_sigma)
        if self.known_sigma is not None:  # then a repeat says nothing of the noise
            return self._fit_summary(self._summary(previous, source))
        summary, distinct = with_fingerprints(source, partial(self._summary, previous))
        repeats = self.with_repeats(source, previous, distinct, lambda: _expanded(summary).moments)
        if repeats and (problem := self.interpolated(repeats, layout)):
            fit = replace(self._fit_summary(problem), repeats=repeats)
            return fit.counting_repeats_once(repeats.fingerprints)
        fit = replace(self._fit_summary(summary), repeats=repeats)
        if previous is not None:
            _require_known_repeats(previous, fit, layout)
        return fit

    def check(
        self, fit: RegressionFit, source: Source, draws: int, seed: int | None
    ) -> PosteriorCheck:
        """Test the posterior by importance sampling, if a formula for the noise made it inexact."""
        if visits := source.layout.visits:
            raise InputError(
                f"check tests a posterior by importance sampling, and that with {visits.name} was "
                "found so already. The fit warns if too few of its draws count. To test the model "
                "itself, use diagnose."
            )
        if not source.layout.noise:
            raise InputError(
                "check tests an approximate posterior, and this bayes-linear model has an exact "
                "one. To test the model itself, use diagnose."
            )
        from linbayes.core.methods.heteroscedastic import check_uneven

        return check_uneven(self.name, fit, source, self._stated, draws, seed)

    def _summary(
        self, previous: RegressionFit | None, source: Source
    ) -> Absorbed | LeastSquaresProblem:
        absorbed = self.absorbed(source, previous) if self.prior == "weak" else None
        return absorbed or self.summarised(source, previous)

    def _fit_summary(self, summary: Absorbed | LeastSquaresProblem) -> RegressionFit:
        """Fit a model without groups or smooths, from the moments of its rows."""
        layout = summary.layout
        improper = self._improper_parts(layout)
        responses = range(len(layout.outcomes))
        is_absorbed = isinstance(summary, Absorbed) and not self.shrinks(summary.pooled.n, layout)
        if isinstance(summary, Absorbed) and is_absorbed and summary.is_regular():
            fits = [_fit_absorbed(summary, response, self.known_sigma) for response in responses]
            return summary.result(fits, improper=improper)
        problem = _expanded(summary)
        fits, warnings = self._fit_responses(problem)
        notices = [
            _why_improper(problem, response)
            for response in responses
            if not fits[response].stats["sigma"] > 0
        ]
        why = notices[0].text if notices else None
        if not notices and problem.n < min(problem.moments.n_rows, 3):
            notices.append(problem.too_few_rows(1))
        return problem.result(
            fits, notices + warnings, no_intervals=why, no_evidence=why, improper=improper
        )

    def _fit_responses(
        self, problem: LeastSquaresProblem
    ) -> tuple[list[ResponseFit], list[Notice]]:
        """Fit each response under a shrinking prior, learned basis scales, or a fixed prior."""
        layout, sigma = problem.layout, self.known_sigma
        root = unit_root(problem.moments, layout, problem.n)
        if self.shrinks(problem.n, layout):
            return fit_shrinking(problem, root, sigma, by_default=self.prior == "weak"), []
        fits, warnings = [], []
        for response in range(len(layout.outcomes)):
            if self._learns_bases(layout) and (sigma is not None or _has_noise(problem, response)):
                from linbayes.core.methods.multilevel import fit_bases

                fit, notices = fit_bases(problem, response, sigma)
                warnings += notices
            else:
                fit = fit_fixed(problem, response, self._stated, root, sigma)
            fits.append(fit)
        return fits, warnings

    def _improper_parts(self, layout: Layout) -> str:
        """Name the prior's improper parts, which two models must share to compare evidence."""
        names = []
        if layout.intercept and (
            not self._stated or 0 not in prior_positions(self._stated, layout)
        ):
            names.append("a flat intercept")
        if self.known_sigma is None:
            names.append(FLAT_NOISE)
        return " and ".join(names)


def _expanded(summary: Absorbed | LeastSquaresProblem) -> LeastSquaresProblem:
    """Return the summary with a column for each level of any category that it absorbed."""
    if isinstance(summary, LeastSquaresProblem):
        return summary
    return LeastSquaresProblem(summary.levels.expanded(), summary.layout, summary.precisions)


def _require_known_repeats(previous: RegressionFit, fit: RegressionFit, layout: Layout) -> None:
    """Refuse an update whose noise vanished, where nothing tells whether a row came again."""
    unmarked = previous.repeats is None and previous.n_rows <= len(layout.terms)
    pairs = zip(previous.responses, fit.responses, strict=True)
    if unmarked and any(old.stats["sigma"] > 0 and new.stats["sigma"] == 0 for old, new in pairs):
        raise InputError(
            "These rows leave no noise, as a repeat of an earlier row would, and this model was "
            "saved with no record of which rows it has seen. Refit on all the rows."
        )


def _fit_absorbed(absorbed: Absorbed, response: int, sigma: float | None) -> ResponseFit:
    """Fit one response under the weak prior, with a large category's levels eliminated."""
    centred, posterior, evidence = absorbed.weak(response, sigma)
    stats = {
        "sigma": math.sqrt(posterior.weights @ posterior.dispersions),
        "r_squared": absorbed.pooled.r_squared(response, absorbed.rss(response, centred)),
        "log_evidence": evidence,
    }
    fit = absorbed.response(centred, stats, posterior)
    return replace(fit, prior=absorbed.weak_marginals(response))


def _has_noise(problem: LeastSquaresProblem, response: int) -> bool:
    """Say whether there is enough noise to search for log σ. An exact fit has a limit instead."""
    rss = fit_least_squares(problem, response, None).stats["rss"]
    return rss > 1e-14 * problem.total_squares(response)


def _why_improper(problem: LeastSquaresProblem, response: int) -> Notice:
    if not problem.dimensions:
        return problem.too_few_rows(1)
    name = problem.layout.outcomes[response]
    cause = "is fitted exactly" if problem.targets[:, response].any() else "is constant"
    text = (
        f"{name} {cause}, so the noise can't be estimated: sigma is 0 and the evidence is "
        "undefined. If the noise is known, give it as sigma."
    )
    return Notice("data", text)
