"""What the Bayesian fits of any family share: priors, the fit over the scales, and the check."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from linbayes.core.common.notices import Notice
from linbayes.core.factors.registry import structure_for
from linbayes.core.factors.structure import MOST_DENSE_COLUMNS, Structure
from linbayes.core.families.family import Family, Tiltable
from linbayes.core.families.joint import Joint
from linbayes.core.families.softmax import Softmax
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.inference.check import PosteriorCheck
from linbayes.core.inference.importance import OTHER_ROWS, check_integrated
from linbayes.core.integration.mode import Mode
from linbayes.core.latent import sampled
from linbayes.core.latent.correction import closest_if_separated
from linbayes.core.latent.criterion import Bayes
from linbayes.core.latent.designs import Designs, OneDesign
from linbayes.core.latent.family_scales import FamilyScales, conditionals_of
from linbayes.core.latent.held_sites import HeldSites, searched_by_holding
from linbayes.core.latent.integral import Integrated, integrate_scales, pools_of
from linbayes.core.latent.problem import EXACT, ScaleProblem, can_interpolate, needs_proper_noise
from linbayes.core.latent.rough_modes import rougher_by
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.sites import Solution
from linbayes.core.latent.skew import MOST_COEFFICIENTS, with_skew
from linbayes.core.latent.thin_levels import QUADRATURE, refined
from linbayes.core.latent.variational import closest_gaussian
from linbayes.core.linalg.arrays import Mask, Vector, column_norms
from linbayes.core.methods.response_summary import ResponseSummary, summarise_response
from linbayes.core.methods.response_summary import response_size as response_size
from linbayes.core.methods.wider_prior import (
    WIDENING,
    Trial,
    WeakPrior,
    fit_or_widen,
    kept_apart,
    wider_prior_sentence,
)
from linbayes.core.posterior.conditionals import Conditionals
from linbayes.core.posterior.levels import LevelSpread
from linbayes.core.posterior.scales import Scales
from linbayes.core.priors.default import LEVEL_SD, SLOPE_SD
from linbayes.core.priors.learned import (
    SHARED_SCALE,
    DensePrior,
    LearnedPrior,
    PredictorPrior,
    weak_prior,
    with_one_scale,
)
from linbayes.core.priors.stated import Prior, prior_positions, stated_sentence
from linbayes.core.priors.unbounded import narrowed
from linbayes.core.solvers.likelihood import needed_shift
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.level_sums import ColumnSummary
from linbayes.core.summaries.levels import as_grouping
from linbayes.errors import InputError

MOST_EP_WEIGHT, _MOST_EP_COEFFICIENTS = 10_000, 500
_SMALL_GROUPS, _MOST_IN_SMALL_GROUPS = 30, 500_000  # rows for each effect, and in all
_FEWEST_SHARING = 3  # columns, from which the default may learn one scale for them all
_MOST_REFITTING = 2e7  # rows x (columns x scales)², up to which every node fits the rows again

EP_FAILED = Notice(
    "convergence", 'Expectation propagation did not settle, so method="corrected" was used.'
)
WAYS = {
    "ep": "expectation propagation",
    "corrected": "the Laplace approximation with a corrected mean",
    "variational": "the closest Gaussian, since the classes are nearly separated",
    QUADRATURE: "quadrature over each level's effects, since the levels have little data",
    "laplace": "the Laplace approximation",
    "mode": "its mode alone",
    "prior": "the prior",
}


def has_shrunk(fit: RegressionFit) -> bool:
    return "slope_sd" in fit.responses[0].stats


def prior_sentence(prior: Prior | None, of: str = "", fit: RegressionFit | None = None) -> str:
    if fit is not None and has_shrunk(fit):
        return (
            "Prior: shrink, which learns one scale for all the slopes. The default does so "
            "where the rows say little for so many columns."
        ) + wider_prior_sentence(fit.responses[0].stats)
    default = f"Prior: the default, sd 2.5 on the slopes of standardised columns{of}."
    if fit is not None:
        default += wider_prior_sentence(fit.responses[0].stats)
    return stated_sentence(prior) if prior else default


def summarise_columns(source: Source) -> ColumnSummary:
    return source.fold(partial(ColumnSummary.of, source.layout), ColumnSummary.merge)


def constant_response(layout: Layout) -> InputError:
    return InputError(
        f"{layout.outcomes[0]} is constant, or has only one sample, so there is no scatter to "
        "model."
    )


def prior_for_rows(
    family: Family,
    source: Source,
    stated: Prior | None,
    response: ResponseSummary | None = None,
) -> PredictorPrior:
    """Return the prior of the mean's predictor. A response of classes brings its own summary."""
    layout, columns = source.layout, summarise_columns(source)
    response = response or summarise_response(family, source, columns)
    plain = _plain_prior(family, layout, columns, stated, response)
    if stated is None and _shares_one_scale(family, layout, response.n_informative):
        plain = with_one_scale(plain, level=layout.intercept)
        shared = placed(plain, layout, columns, source.sparse, response.size)
        return with_skewed_apart(shared, source, response.n_informative)
    if stated is None and response.informative is not None:
        plain = narrowed(plain, source, columns.moments, response.informative)
    return placed(plain, layout, columns, source.sparse, response.size)


def with_skewed_apart(
    prior: PredictorPrior, source: Source, n_informative: float
) -> PredictorPrior:
    """Return skewed columns from the shared scale to the weak prior, which can be widened."""
    dense = prior.dense
    is_shared = np.array([owner == SHARED_SCALE for owner in dense.owners], bool)
    if not is_shared.any():
        return prior
    is_apart = is_shared.copy()
    is_apart[is_shared] = kept_apart(source, prior.shift, dense.basis[1:, is_shared], n_informative)
    owners = tuple(None if is_apart[at] else owner for at, owner in enumerate(dense.owners))
    basis = dense.basis * np.where(is_apart, SLOPE_SD, 1.0)
    return replace(prior, dense=replace(dense, basis=basis, owners=owners))


def _plain_prior(
    family: Family,
    layout: Layout,
    columns: ColumnSummary,
    stated: Prior | None,
    response: ResponseSummary,
) -> DensePrior:
    if not response.size:
        raise constant_response(layout)
    level, level_sd = response.level or (0.0, family.link.intercept_sd)
    prior = weak_prior(
        columns.moments,
        layout.plain,
        stated,
        size=response.size,
        intercept_sd=level_sd,
        learn_bases=stated is None,
        n_informative=response.n_informative,
    )
    if family.link.linear and not prior.precision.all():  # flat, so its mean is free to save digits
        prior.mean[0] = columns.moments.mean[-1]
    elif level and layout.intercept and not (stated and 0 in prior_positions(stated, layout.plain)):
        prior.mean[0] = level
    return prior


def _shares_one_scale(family: Family, layout: Layout, n_informative: float) -> bool:
    """Say whether the slopes under a log link learn one scale, because the rows are few.

    Each direction that the rows leave to the weak prior multiplies a new row's mean by about 20.
    """
    bases = (own for own in layout.owners if own.basis and own.columns.start < layout.n_plain)
    n_weak = layout.n_plain - sum(len(own.columns) for own in bases)
    return family.link.mean_can_diverge and n_weak >= _FEWEST_SHARING and 2 * n_weak > n_informative


def placed(
    plain: DensePrior, layout: Layout, columns: ColumnSummary, sparse: bool, unit: float = 1.0
) -> PredictorPrior:
    """With the smooths' priors, about a shift that leaves sparse columns sparse."""
    shift = np.zeros(layout.n_slopes)
    centre = columns.means(layout) if layout.intercept else shift.copy()
    shift[: layout.n_plain] = centre[: layout.n_plain]
    if sparse and layout.n_slopes > MOST_DENSE_COLUMNS:
        sd = columns.moments.sd[: layout.n_plain]
        shift[: layout.n_plain] = needed_shift(centre[: layout.n_plain], sd, everything=False)
    return PredictorPrior(plain.completed(layout, shift - centre), layout, columns, shift, unit)


def chosen_method(asked: str, family: Family, weight: float, structure: Structure) -> str:
    """By the rows' total weight, and never their source."""
    if asked not in ("auto", QUADRATURE):
        return asked
    small = weight <= MOST_EP_WEIGHT and structure.width <= _MOST_EP_COEFFICIENTS
    # Laplace's approximation shrinks the sd of groups that have few small counts.
    thin = weight < min(_SMALL_GROUPS * structure.n_innermost_effects, _MOST_IN_SMALL_GROUPS)
    suits = small or (thin and family.response.whole)
    return "ep" if suits and isinstance(family, Tiltable) else "corrected"


@dataclass(frozen=True)
class LatentModel:
    """A family's rows and priors, and the way to approximate their posterior."""

    problem: FamilyScales
    source: Source | None = None  # with a column for each dense slope; widening reads it
    n_copies: int = 1  # of one formula's coefficients, as for several classes

    @staticmethod
    def of(
        family: Family,
        source: Source,
        stated: Prior | None,
        method: str,
        response: ResponseSummary | None = None,
    ) -> LatentModel:
        prior = prior_for_rows(family, source, stated, response)
        return LatentModel.under(family, source, [prior], method)

    @staticmethod
    def under(
        family: Family,
        source: Source,
        priors: Sequence[PredictorPrior],
        method: str,
        widened: Callable[[OneDesign], Designs] | None = None,
    ) -> LatentModel:
        """Return the model under one prior. `widened` gives several predictors from its design."""
        (first,) = priors
        structure = structure_for(first.layout, source.sparse)
        plain = OneDesign(structure, first.shift, first.dense.mean, family.link.linear)
        designs: Designs = plain if widened is None else widened(plain)
        weight, structure = first.column_summary.moments.weight, designs.structure
        # Under heavy tails, it is enough that half the rows can be fitted exactly.
        proper = not family.link.linear or needs_proper_noise(first.layout, weight / 2)
        proper = (proper or bool(first.layout.censored)) and not family.flat_spread
        # Where the terms can interpolate, a smaller noise would swamp the prior in rounding.
        swamped = can_interpolate(first.layout, weight) and not family.response.whole
        problem = FamilyScales(
            prior=LearnedPrior(tuple(priors)),
            structure=structure,
            family=family,
            criterion=Bayes(proper),
            n=weight,
            unit=first.unit,
            learns_dispersion=family.spread is not None,
            exact=-3.5 if swamped else EXACT,
            rows=LatentRows(source, designs).kept(),
            method=chosen_method(method, family, weight, structure),
        )
        return LatentModel(problem, source)

    @staticmethod
    def by_level(
        family: Family, source: Source, method: str, response: ResponseSummary | None = None
    ) -> LatentModel:
        """With the large category as a grouping, under the default prior."""
        assert source.layout.large is not None
        rows = as_grouping(source, source.layout.large, LEVEL_SD).kept()
        return LatentModel.of(family, rows, None, method, response)

    def integrated(self) -> Integrated:
        return integrate_scales(*self._searched())

    def _searched(self) -> tuple[ScaleProblem, Mode]:
        """Find the scales' mode, or the higher of two where a smooth has a rougher one."""
        first = problem, mode = self._climbed(self.problem.start)
        if not problem.layout.smooths:
            return first
        at = mode.point[None]
        if isinstance(problem, HeldSites):
            sites = problem.sites.take(np.array([len(problem.anchors) // 2]))
            solution = sites.solved(problem.structure, problem.roots(at))
        else:
            solution = problem.first_guess(at)
        n = problem.n if problem.learns_dispersion else None
        moves = rougher_by(problem.prior, solution.factor, solution.point.flat[0], n)
        if not moves.any():
            return first
        second = self._climbed(mode.point + np.pad(moves, (int(problem.learns_dispersion), 0)))
        heights = [own.log_density(top.point[None])[0] for own, top in (first, second)]
        return second if second[1].converged and heights[1] > heights[0] else first

    def _climbed(self, start: Vector) -> tuple[FamilyScales | HeldSites, Mode]:
        problem, size = self.problem, len(self.problem.is_sd)
        work = problem.n * ((problem.rows.designs.width + 30) * (size + 1)) ** 2
        if not size:
            return problem, Mode(np.zeros(0), np.zeros((0, 0)), True)
        if work <= _MOST_REFITTING:
            return problem.searched(start)
        return searched_by_holding(problem, start)

    def fit(self, *, widen: bool = False) -> RegressionFit:
        """Fit the model. With `widen`, a weak prior gives way where it would overrule the rows."""
        return self.fit_or_widen()[1] if widen else self._fit()

    def fit_or_widen(
        self, for_steep: Callable[[], LatentModel] | None = None
    ) -> tuple[LatentModel, RegressionFit]:
        """Return the model under the weak prior or a wider one, and its fit.

        `for_steep` gives the model to widen, where that is another with the same weak prior.
        """
        steep = cache(for_steep or (lambda: self))
        (model, fit), stats = fit_or_widen(
            self._weak_prior(), self._trial(), lambda widths: steep()._stretched(widths)._trial()
        )
        return model, fit.with_statistics([stats])

    @cached_property
    def _is_weak(self) -> Mask:
        """Mark the dense coordinates that have the weak prior, which a baseline's steps don't."""
        first = self.problem.prior.predictors[0]
        is_fixed = np.array([owner is None for owner in first.dense.owners], bool)
        in_formulas = np.any(first.dense.basis[self._weak_rows], axis=0)
        return is_fixed & (first.dense.precision > 0) & in_formulas

    @property
    def _weak_rows(self) -> Mask:
        layout = self.problem.layout
        places = np.arange(layout.n_slopes + 1)
        return (layout.breaks is None) | ((places > 0) & (places <= layout.constants.start))

    def _weak_prior(self) -> WeakPrior:
        first, layout = self.problem.prior.predictors[0], self.problem.layout
        basis = first.dense.basis[:, self._is_weak] * self._weak_rows[:, None]
        assert self.source is not None
        n_informative = first.dense.n_informative
        return WeakPrior(basis, layout, self.source, first.shift, n_informative, self.n_copies)

    def _stretched(self, widths: Vector) -> LatentModel:
        (first,), factors = self.problem.prior.predictors, np.ones(len(self._is_weak))
        factors[self._is_weak] = np.tile(widths, self.n_copies)
        first = replace(first, dense=replace(first.dense, basis=first.dense.basis * factors))
        prior = replace(self.problem.prior, predictors=(first,))
        return replace(self, problem=replace(self.problem, prior=prior))

    def _trial(self) -> Trial[tuple[LatentModel, RegressionFit]]:
        fit, mean = self._fit(), self.problem.prior.predictors[0].dense.mean
        (response,), posterior = fit.responses, fit.posterior
        nodes, likeliest = posterior.nodes, np.array([posterior.weights.argmax()])
        if isinstance(nodes, Conditionals) and len(posterior.weights) > 1:
            root = nodes.take(likeliest).gaussians(posterior.structure).plain_root(len(mean))[0]
        else:
            root = posterior.plain_roots[likeliest[0]]
        return Trial(
            (self, fit),
            response.stats["log_evidence"],
            all(notice.kind != "convergence" or notice == EP_FAILED for notice in fit.notices),
            response.centred - mean,
            root,
        )

    def _fit(self) -> RegressionFit:
        problem, found = refined(self.problem, *self._searched())
        if problem.method == QUADRATURE:
            return scaled_fit(problem, found, method=QUADRATURE)
        if self.problem.method == "ep" and not found.converged:
            fit = replace(self, problem=replace(self.problem, method="corrected")).fit()
            return replace(fit, notices=(*fit.notices, EP_FAILED))
        if self._is_skewed:
            skewed = with_skew(self.problem.rows, self.problem.family, found.posterior)
            found = replace(found, posterior=skewed)
        elif self._is_sampled:
            found = replace(found, posterior=sampled.resampled(self.problem, found))
        elif (closest := self._if_separated(found)) is not None:
            return scaled_fit(self.problem, closest, method="variational")
        return scaled_fit(self.problem, found, method=self.problem.method)

    def _if_separated(self, found: Integrated) -> Integrated | None:
        """Give each node its closest Gaussian, if several classes are nearly separated."""
        problem, weights = self.problem, found.nodes.weights
        family, laplace = problem.family, replace(problem, method="laplace")
        if not isinstance(family, Softmax) or problem.method != "corrected" or problem.layout.paths:
            return None

        def mode_at(node: int) -> Solution:
            return laplace.solve(found.nodes.points[node : node + 1], np.zeros(1))

        if (
            first := closest_if_separated(problem.rows, family, mode_at(int(weights.argmax())))
        ) is None:
            return None
        # Each node starts from the Gaussian that the likeliest one's averaged rows give it.
        each = (problem.roots(point[None]) for point in found.nodes.points)
        starts = (first.sites.solved(problem.structure, roots) for roots in each)
        nodes = [conditionals_of(closest_gaussian(problem.rows, family, own)) for own in starts]
        pooled = Conditionals.joined(nodes).pooled(weights, pools_of(problem, found.nodes.points))
        return replace(found, posterior=replace(found.posterior, nodes=pooled))

    @property
    def _is_sampled(self) -> bool:
        """A Tweedie density is too costly, and its power says little of the mean."""
        problem = self.problem
        small = (
            problem.rows.designs.width <= sampled.MOST_COEFFICIENTS
            and problem.n <= sampled.MOST_WEIGHT
        )
        suits = isinstance(problem.family, Joint) and not problem.family.costly_density
        return small and suits and problem.method == "corrected" and not len(problem.prior.is_sd)

    @property
    def _is_skewed(self) -> bool:
        """Where EP has its mean and covariance right, and that still leaves much."""
        problem = self.problem
        small = problem.rows.designs.width <= MOST_COEFFICIENTS and not len(problem.prior.is_sd)
        return small and problem.method == "ep" and not problem.family.log_concave

    def check(self, fit: Any, draws: int, seed: int | None) -> PosteriorCheck:
        """The fit is made again, for the nodes to sample from. It is `fit` that is judged."""
        first = self.problem.prior.predictors[0]
        ours, theirs = first.column_summary.moments, fit.moments
        gap = np.abs(ours.gap_to(theirs))
        if not math.isclose(ours.weight, theirs.weight) or (gap > 1e-7 * ours.sd).any():
            raise InputError(OTHER_ROWS)
        move = np.eye(len(first.shift) + 1)
        move[0, 1:] = first.shift - fit.centre
        mean, root = move @ fit.responses[0].centred, move @ fit.posterior.root(classical=False)
        model = self.fit_or_widen()[0] if WIDENING in fit.responses[0].stats else self
        problem, found = refined(model.problem, *model._searched())
        sds = column_norms(root.T)
        if first.layout.noise:  # its level is a scale, and no coefficient here
            sds[first.layout.further[0][1].start] = 0.0
        return check_integrated(problem, found.nodes, mean, sds, draws, seed)


def improper_parts(problem: ScaleProblem) -> str:
    parts, scale = [], problem.family.link.scale
    if not problem.prior.predictors[0].dense.precision.all():
        parts.append(f"a flat intercept on the {scale} scale" if scale else "a flat intercept")
    flat_spread = problem.learns_dispersion and problem.criterion == Bayes(proper_spread=False)
    if flat_spread:
        parts.append("a 1/σ² prior on the noise")
    return " and ".join(parts)


def scaled_fit(problem: ScaleProblem, found: Integrated, **more: Any) -> RegressionFit:
    first, spread = problem.prior.predictors[0], problem.family.spread
    moments, mean = first.column_summary.moments, first.dense.mean
    centred = mean + found.posterior.mean.plain(len(mean))[0]
    stats = {spread.name: float(spread.value(found.scales.estimates[-1]))} if spread else {}
    stats["log_evidence"] = found.log_evidence
    if SHARED_SCALE in first.dense.scale_names:
        log_sds = problem.theta(found.sample.points)[:, first.dense.scale_names.index(SHARED_SCALE)]
        stats["slope_sd"] = math.exp(found.sample.weights @ log_sds)
    return RegressionFit(
        first.shift,
        (ResponseFit(centred, first.layout.raw(centred, first.shift), stats, found.posterior),),
        moments,
        problem.family,
        scales=found.scales,
        n_rows=moments.n_rows,
        weight=moments.weight,
        notices=tuple(found.notices),
        improper=improper_parts(problem),
        **more,
    )


def with_level_columns(fit: RegressionFit, layout: Layout) -> RegressionFit:
    """From a fit that took the large category as a grouping, the same in the design's columns."""
    assert layout.large is not None and fit.scales is not None
    (response,), columns = fit.responses, layout.large.columns
    centred, spread = LevelSpread.of(columns.start, fit.posterior)
    centred[0] += response.centred[0] - fit.posterior.mean.plain(1)[0, 0]  # the prior's mean
    centre = np.insert(fit.centre, columns.start, np.zeros(len(columns)))
    response = ResponseFit(centred, layout.raw(centred, centre), response.stats, spread)
    scales = Scales(fit.scales.estimates[-1:], fit.scales.values[-1:], fit.scales.weights, {}, {})
    return replace(fit, centre=centre, responses=(response,), scales=scales)
