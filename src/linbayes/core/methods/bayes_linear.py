"""Bayesian regression under a weak, a shrinking or a stated prior. One variance is integrated."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import gammaln

from linbayes.core.common.notices import Notice
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.integration.grid import integrate
from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.methods.conjugate import fit_conjugate
from linbayes.core.methods.method import LinearMethod, Method, refuse_update, scale_sentences
from linbayes.core.methods.ols import fit_least_squares
from linbayes.core.methods.outstanding import with_outstanding_apart
from linbayes.core.posterior.shared_basis import SharedBasis
from linbayes.core.priors.default import SLOPE_SD, as_matrix, unit_root, with_stated
from linbayes.core.priors.marginals import MarginalPriors
from linbayes.core.priors.stated import (
    NormalInverseGamma,
    Prior,
    names_a_power,
    prior_positions,
    stated_sentence,
)
from linbayes.core.solvers.absorbed import Absorbed
from linbayes.core.solvers.problem import Problem
from linbayes.core.solvers.spectrum import Spectrum, diagonalise
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.fingerprints import with_fingerprints
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing

_WIDEST_WITH_BASES = 500  # columns; each node of a learned scale has a factor of its own


@dataclass(frozen=True)
class BayesLinear(LinearMethod):
    prior: Prior | NormalInverseGamma | str
    sigma: float | None
    noise: str | None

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
        super().require_terms(layout)
        if (layout.has_scales or layout.noise) and not (self.prior == "weak" or self._stated):
            raise InputError(
                "With groups, smooths or a model of the noise, the prior is the default or a Prior."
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
        narrow = layout.n_slopes <= _WIDEST_WITH_BASES or layout.has_scales
        bases = any(owner.basis for owner in layout.owners if owner.columns.start < layout.n_plain)
        return self.prior == "weak" and bases and narrow

    def learns_scales(self, fit: RegressionFit, layout: Layout) -> bool:
        return layout.has_scales or self._has_shrunk(fit, layout) or self._learns_bases(layout)

    def centres_powers(self, layout: Layout) -> bool:
        if isinstance(self.prior, Prior):
            return not names_a_power(self.prior, layout)
        return isinstance(self.prior, str)

    def describe(self, fit: RegressionFit, layout: Layout) -> list[str]:
        if self._has_shrunk(fit, layout):
            prior = "Prior: shrink, which learns one scale for all the slopes."
            if self.prior == "weak":
                prior += " It was chosen as the columns outnumber half the rows."
                prior += " Any slope that stands far out from the rest has a wider prior."
        elif self.prior == "weak":
            prior = "Prior: weak, sd 2.5 on the slopes of standardised columns and response."
            if self._learns_bases(layout):
                prior += " Each basis term learns its own scale."
        else:
            prior = (
                stated_sentence(self._stated) if self._stated else "Prior: normal-inverse-gamma."
            )
        known = ["The noise is taken as known."] if self.sigma else []
        noise = [f"The log of the noise sd follows {self.noise}."] if self.noise else []
        return [prior, *scale_sentences(layout), *known, *noise, *super().describe(fit, layout)]

    def shrinks(self, n: float, layout: Layout) -> bool:
        """Whether the slopes share one learned scale: as asked, or because the rows are few."""
        if layout.has_scales or layout.noise:
            return False
        in_bases = sum(len(owner.columns) for owner in layout.owners if owner.basis)
        too_few = 2 * (layout.n_slopes - in_bases) > n or n <= len(layout.terms)
        return self.prior == "shrink" or (self.prior == "weak" and too_few)

    def _has_shrunk(self, fit: RegressionFit, layout: Layout) -> bool:
        # Where repeats count once, the moments are of fewer rows than the fit reports.
        n = (
            Problem(fit.moments, layout, self.precisions).n
            if fit.repeats and fit.moments
            else fit.n
        )
        return self.shrinks(n, layout)

    def largest_array(self, layout: Layout, n_rows: int | None) -> int:
        if layout.large and self.prior == "weak" and not self.shrinks(n_rows or 0, layout):
            return 0
        square = (
            layout.priors or layout.has_scales or layout.noise or not isinstance(self.prior, str)
        )
        return layout.n_slopes * (layout.n_slopes if square else min(n_rows or 0, layout.n_slopes))

    def fit(self, source: Source, previous: RegressionFit | None = None) -> RegressionFit:
        layout, stated = source.layout, self._stated
        if layout.noise:
            from linbayes.core.methods.uneven import fit_uneven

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

            sums, repeats = sums_for(source, previous, self.precisions, self.known_sigma)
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

    def _summary(self, previous: RegressionFit | None, source: Source) -> Absorbed | Problem:
        absorbed = self.absorbed(source, previous) if self.prior == "weak" else None
        return absorbed or self.summarised(source, previous)

    def _fit_summary(self, summary: Absorbed | Problem) -> RegressionFit:
        layout, stated = summary.layout, self._stated
        flat = layout.intercept
        if isinstance(self.prior, Prior):
            flat &= 0 not in prior_positions(self.prior, layout)
        parts = {"a flat intercept": flat, "a 1/σ² prior on the noise": self.known_sigma is None}
        improper = " and ".join(part for part, present in parts.items() if present)
        absorbed = summary if isinstance(summary, Absorbed) else None
        if absorbed and not self.shrinks(absorbed.pooled.n, layout) and absorbed.is_regular():
            each = [
                _fit_absorbed(absorbed, at, self.known_sigma) for at in range(len(layout.outcomes))
            ]
            return absorbed.result(each, improper=improper)
        problem = _expanded(summary)
        root = unit_root(problem.moments, layout, problem.n)
        warnings: list[Notice] = []
        if self.shrinks(problem.n, layout):
            responses = _fit_shrinking(problem, root, self.known_sigma, self.prior == "weak")
        else:
            responses = []
            for at in range(len(layout.outcomes)):
                if self._learns_bases(layout) and _has_noise(problem, at, self.known_sigma):
                    from linbayes.core.methods.multilevel import fit_bases

                    response, own = fit_bases(problem, at, self.known_sigma)
                    warnings += own
                else:
                    response = _fit_fixed(problem, at, stated, root, self.known_sigma)
                responses.append(response)
        notices = [
            _why_improper(problem, at)
            for at, response in enumerate(responses)
            if not response.stats["sigma"] > 0
        ]
        why = notices[0].text if notices else None
        if not notices and problem.n < min(problem.moments.n_rows, 3):
            notices.append(problem.too_few_rows(1))
        return problem.result(
            responses, notices + warnings, no_intervals=why, no_evidence=why, improper=improper
        )


def _expanded(summary: Absorbed | Problem) -> Problem:
    if isinstance(summary, Problem):
        return summary
    return Problem(summary.levels.expanded(), summary.layout, summary.precisions)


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
    centred, spread, evidence = absorbed.weak(response, sigma)
    stats = {
        "sigma": math.sqrt(spread.weights @ spread.dispersions),
        "r_squared": absorbed.pooled.r_squared(response, absorbed.rss(response, centred)),
        "log_evidence": evidence,
    }
    return replace(
        absorbed.response(centred, stats, spread), prior=absorbed.weak_marginals(response)
    )


def _has_noise(problem: Problem, response: int, sigma: float | None) -> bool:
    """Enough that log σ can be searched for. An exact fit has a limit of its own."""
    rss = fit_least_squares(problem, response, None).stats["rss"]
    return sigma is not None or rss > 1e-14 * problem.total_squares(response)


def _fit_shrinking(
    problem: Problem, root: Array, sigma: float | None, by_default: bool
) -> list[ResponseFit]:
    """Standardised slopes ~ N(0, τ²σ²), with τ half-Cauchy. By default, some may stand apart."""
    # Precisions have units of their own, so σ here is that of a row of average weight.
    root = root * math.sqrt(problem.n / problem.moments.weight)
    spectrum = diagonalise(problem.root, problem.targets, root)

    def spectrum_of(response: int) -> Spectrum:
        if by_default:
            return with_outstanding_apart(problem, root, spectrum, response, sigma)
        return spectrum

    return [
        (None if sigma else _limit(problem, response, spectrum, response))
        or _integrate_tau(problem, response, spectrum_of(response), sigma)
        for response in range(problem.targets.shape[1])
    ]


def _integrate_tau(
    problem: Problem, response: int, spectrum: Spectrum, sigma: float | None
) -> ResponseFit:
    dof, rss = problem.dimensions, spectrum.rss[response]
    # What doesn't depend on τ stays out of the integrand, where heavy weights would swamp the rest.
    if sigma is None:
        constant = gammaln(dof / 2) - dof / 2 * math.log(math.pi * (rss or 1.0))
    else:
        constant = _gaussian(rss, sigma**2, dof)

    def log_density(log_tau: Vector) -> Vector:
        _, _, excess, log_determinant = spectrum.shrink(response, np.exp(2 * log_tau))
        if sigma is None:
            likelihood = -dof / 2 * (np.log1p(excess / rss) if rss else np.log(excess))
        else:
            likelihood = -excess / (2 * sigma**2)
        prior = log_tau - np.logaddexp(0, 2 * log_tau) + math.log(2 / math.pi)
        density: Vector = likelihood - log_determinant / 2 + prior
        return density

    log_tau, weights, evidence = integrate(log_density, -60.0, 80.0)
    ratios = np.exp(2 * log_tau)
    misfit = rss + spectrum.shrink(response, ratios)[2]
    noise = misfit / dof if sigma is None else np.full_like(misfit, sigma**2)
    z, spread = mixture_spread(
        problem, spectrum, response, ratios, weights, noise, dof if sigma is None else math.inf
    )
    slopes = spectrum.basis @ z
    evidence += constant + _constant(problem, True)
    stats = _statistics(problem, response, slopes, spread, evidence)
    unit = np.exp(weights @ np.log(ratios * noise) / 2)  # the geometric mean of τσ
    root = spectrum.basis if spectrum.scale is None else spectrum.scale
    prior = MarginalPriors.of_slopes(problem.layout, problem.centre, unit * root)
    return problem.response(problem.centred(response, slopes), stats, posterior=spread, prior=prior)


def _gaussian(misfit: float, variance: float, dimensions: float) -> float:
    return -0.5 * (dimensions * math.log(2 * math.pi * variance) + misfit / variance)


def _constant(problem: Problem, flat: bool) -> float:
    if flat and problem.layout.intercept:
        return problem.log_jacobian - math.log(problem.moments.weight) / 2
    return problem.log_jacobian


def _statistics(
    problem: Problem, response: int, slopes: Vector, spread: SharedBasis, evidence: float
) -> dict[str, float]:
    r_squared = problem.r_squared(response, problem.rss(response, slopes))
    return {"sigma": spread.sigma, "r_squared": r_squared, "log_evidence": evidence}


def mixture_spread(
    problem: Problem,
    spectrum: Spectrum,
    response: int,
    ratios: Vector,
    weights: Vector,
    noise: Vector,
    dof: float,
) -> tuple[Vector, SharedBasis]:
    """The mean of z and the spread about it. A basis over the slopes alone gains an intercept."""
    means, variances, _, _ = spectrum.shrink(response, ratios)
    mean = weights @ means
    offsets, basis = means - mean, spectrum.basis
    if len(basis) == problem.layout.n_slopes:
        basis = problem.with_intercept(basis)
        padding = ((0, 0), (int(problem.layout.intercept), 0))
        offsets, variances = (
            np.pad(offsets, padding),
            np.pad(variances, padding, constant_values=1.0),
        )
    null_space = spectrum.null_space(ratios * noise)
    return mean, SharedBasis(
        basis, weights, offsets, variances * noise[:, None], noise, dof, null_space
    )


def _limit(problem: Problem, response: int, spectrum: Spectrum, at: int) -> ResponseFit | None:
    """Where the posterior is improper, its limit: least squares. `at` is the spectrum's column."""
    seen = spectrum.values > 0
    slopes = spectrum.basis[:, seen] @ (spectrum.projections[seen, at] / spectrum.values[seen])
    exact = problem.fits_exactly(response, slopes, spectrum.rss[at], 100.0)
    constant = not problem.targets[:, response].any()
    if problem.dimensions and not constant and not (exact and seen.sum() < problem.dimensions):
        return None
    return _improper(problem, response)


def _improper(problem: Problem, response: int) -> ResponseFit:
    """Its sigma is 0, or undefined."""
    fit = fit_least_squares(problem, response, None)
    stats = {"sigma": 0.0, "r_squared": fit.stats["r_squared"], "log_evidence": math.nan}
    if not problem.dimensions:
        return replace(fit, stats=stats | {"sigma": math.nan})
    spread = SharedBasis.single(np.zeros((len(fit.centred), 0)), 0.0, math.inf)
    return replace(fit, stats=stats, posterior=spread)


def _why_improper(problem: Problem, response: int) -> Notice:
    if not problem.dimensions:
        return problem.too_few_rows(1)
    name = problem.layout.outcomes[response]
    cause = "is fitted exactly" if problem.targets[:, response].any() else "is constant"
    text = (
        f"{name} {cause}, so the noise can't be estimated: sigma is 0 and the evidence is "
        "undefined. If the noise is known, give it as sigma."
    )
    return Notice("data", text)


def _fit_fixed(
    problem: Problem,
    response: int,
    prior: Prior | None,
    unit: Array,
    sigma: float | None,
) -> ResponseFit:
    """A prior that doesn't scale with σ, so σ is the variable that is integrated."""
    layout, weight = problem.layout, problem.moments.weight
    design: Matrix = problem.root
    target, flat = problem.targets[:, response], True
    if prior is None:
        # With no intercept the slopes must carry the response's level, so its size sets the scale.
        size = float(np.linalg.norm(target)) / math.sqrt(weight) or sigma or 0.0
        mean, root = np.zeros(layout.n_slopes), SLOPE_SD * size * unit
        marginals = MarginalPriors.of_slopes(layout, problem.centre, root)
    else:
        size = problem.moments.sd[layout.n_slopes + response] or sigma or 0.0
        default = np.pad(SLOPE_SD * size * as_matrix(unit), ((1, 0), (0, 0)))
        mean, root, flat = with_stated(prior, layout, problem.centre, default)
        level = np.eye(len(mean), 1) if flat and layout.intercept else None
        marginals = MarginalPriors.of(layout, problem.centre, mean, root, level)
        if flat:
            mean, root = mean[1:], root[1:]
        else:  # the first coefficient is the value at the centre, less the mean response
            mean[0] -= problem.response_mean(response)
            design, target = np.pad(design, ((1, 0), (1, 0))), np.append(0.0, target)
            design[0, 0] = math.sqrt(weight)
    spectrum = diagonalise(design, (target - design @ mean)[:, None], root)
    dimensions = problem.dimensions if flat else problem.n
    if sigma is not None:
        _, _, excess, log_determinant = spectrum.shrink(0, np.array([sigma**-2]))
        noise, weights = np.array([sigma**2]), np.ones(1)
        evidence = _gaussian(spectrum.rss[0] + excess[0], sigma**2, dimensions)
        evidence -= log_determinant[0] / 2
    else:
        if prior is None:
            limit, least = _limit(problem, response, spectrum, 0), spectrum.rss[0]
        elif problem.dimensions <= problem.span.rank:
            raise InputError(
                "With a Prior, the noise needs more rows than coefficients, and there are "
                f"{problem.n:g} for {len(layout.terms)}. Give sigma, or use "
                "the default prior or a NormalInverseGamma."
            )
        else:
            limit, least = None, fit_least_squares(problem, response, None).stats["rss"]
        if limit or not least:
            return limit or _improper(problem, response)
        noise, weights, evidence = _integrate_sigma(spectrum, dimensions, least)
    z, spread = mixture_spread(problem, spectrum, 0, 1 / noise, weights, noise, math.inf)
    found = mean + spectrum.basis @ z
    slopes, extra = (found, 0.0) if flat else (found[1:], found[0])
    stats = _statistics(problem, response, slopes, spread, evidence + _constant(problem, flat))
    centred = problem.centred(response, slopes, extra)
    return problem.response(centred, stats, posterior=spread, prior=marginals)


def _integrate_sigma(
    spectrum: Spectrum, dimensions: float, least: float
) -> tuple[Vector, Vector, float]:
    """Nodes for σ², their weights and the log evidence. `least` is the least RSS of any fit."""
    rss = max(float(spectrum.rss[0]), least)
    typical = rss / dimensions

    def log_density(step: Vector) -> Vector:
        """In log(σ² / typical), so that heavy weights leave no large terms to cancel."""
        variance = typical * np.exp(step)
        _, _, excess, log_determinant = spectrum.shrink(0, 1 / variance)
        return -(dimensions * (step + np.expm1(-step)) + excess / variance + log_determinant) / 2

    most = math.log((rss + np.sum(spectrum.projections**2)) / typical)
    nodes, weights, evidence = integrate(
        lambda log_sigma: log_density(2 * log_sigma), -5, most / 2 + 40
    )
    evidence += _gaussian(rss, typical, dimensions) + math.log(2)  # dσ²/σ² = 2 d log σ
    return typical * np.exp(2 * nodes), weights, evidence
