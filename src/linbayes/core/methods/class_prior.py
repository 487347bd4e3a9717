"""A classifier's prior on its slopes: weak, stated, or with one scale that the rows decide."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from linbayes.core.fits.classes import Normal, gaussian_root
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.latent.slope_scale import SlopeScale
from linbayes.core.linalg.arrays import Mask, Matrix, Vector, column_norms, or_one
from linbayes.core.linalg.factor import singular_decomposition, triangularise
from linbayes.core.methods.latent import prior_sentence
from linbayes.core.methods.no_scales import PlainPosterior
from linbayes.core.methods.wider_prior import (
    Trial,
    WeakPrior,
    fit_or_widen,
    kept_apart,
    wider_prior_sentence,
)
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.priors.default import SLOPE_SD
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.blocks import Source
from linbayes.core.summaries.layout import Layout

ClassPrior: TypeAlias = Prior | str | None

_FEWEST_COLUMNS = 10  # from which the default may learn a scale
_SETTLED, _MOST_FITS = 0.05, 20  # a change in the log of the sd


def outside_commonest(class_weights: Vector) -> float:
    """Count the rows outside the commonest class, which are what tells of the slopes."""
    return float(class_weights.sum() - class_weights.max())


def shrinks(prior: ClassPrior, layout: Layout, class_weights: Vector) -> bool:
    """Say whether the slopes share one learned scale: as asked, or because the rows are few.

    Under the weak prior, such rows are fitted exactly and new ones get false confidence.
    """
    if prior is not None:
        return prior == "shrink" and layout.n_plain > 0
    rarer, plain = outside_commonest(class_weights), not (layout.has_scales or layout.large)
    return plain and layout.n_plain >= _FEWEST_COLUMNS and 2 * layout.n_plain > rarer


def class_prior_sentence(prior: ClassPrior, stats: Mapping[str, Any]) -> str:
    if "slope_sd" not in stats:
        stated = prior if isinstance(prior, Prior) else None
        return prior_sentence(stated) + wider_prior_sentence(stats)
    sentence = "Prior: shrink, which learns one scale for all the slopes."
    if prior is not None:
        return sentence
    why = "the columns outnumber half the rows outside the commonest class"
    return f"{sentence} It was chosen as {why}.{wider_prior_sentence(stats)}"


def compact(prior: Normal) -> Normal:
    """Return the same prior, with no more coordinates than one predictor has coefficients."""
    if prior.root.shape[1] <= len(prior.root):
        return prior
    root = triangularise(prior.root.T).T
    return replace(prior, root=root[:, root.any(axis=0)])


def under_default_prior(
    solve: Callable[[Normal], PlainPosterior],
    weak: Normal,
    source: Source,
    centre: Vector,
    n_informative: float,
) -> tuple[tuple[PlainPosterior, Normal], dict[str, float]]:
    """Return the posterior and its prior, which is the weak one or wider, and any statistic."""
    n_predictors = len(weak.mean) // len(weak.root)

    def fit_under(widths: Vector | float) -> Trial[tuple[PlainPosterior, Normal]]:
        prior = compact(replace(weak, root=weak.root * widths))
        posterior = solve(prior)
        evidence, move = posterior.log_evidence, posterior.mean - weak.mean
        return Trial((posterior, prior), evidence, posterior.converged, move, posterior.root)

    basis = for_each_predictor(weak.root, n_predictors)
    whole = WeakPrior(basis, source.layout, source, centre, n_informative, n_predictors)
    return fit_or_widen(whole, fit_under(1.0), fit_under)


def under_default_scale(
    solve: Callable[[Normal], PlainPosterior],
    weak: Normal,
    source: Source,
    centre: Vector,
    n_informative: float,
) -> tuple[tuple[PlainPosterior, Normal, float], dict[str, float]]:
    """Return what `with_learned_sd` does, and any statistic, with skewed columns kept apart.

    Those have the weak prior, or a wider one.
    """
    n_predictors, is_slope = len(weak.mean) // len(weak.root), _slope_coordinates(weak.root, 1)
    slopes = weak.root[:, is_slope]
    is_skewed = kept_apart(source, centre, slopes[1:], n_informative)
    is_apart = np.any(slopes[:, is_skewed], axis=1)[:, None]  # by coefficient
    apart, shared = (part[:, part.any(axis=0)] for part in (slopes * is_apart, slopes * ~is_apart))
    if not apart.size:
        return with_learned_sd(solve, compact(weak)), {}
    intercept = weak.root[:, ~is_slope]
    unshared = np.hstack([intercept, apart])

    def fit_under(widths: Vector | float) -> Trial[tuple[PlainPosterior, Normal, float]]:
        level, wider = np.hsplit(unshared * widths, [intercept.shape[1]])
        rest = compact(replace(weak, root=np.hstack([level, shared])))
        posterior, *_ = result = with_learned_sd(solve, rest, _of_full_rank(wider))
        evidence, move = posterior.log_evidence, posterior.mean - weak.mean
        return Trial(result, evidence, posterior.converged, move, posterior.root)

    basis = for_each_predictor(unshared, n_predictors)
    whole = WeakPrior(basis, source.layout, source, centre, n_informative, n_predictors)
    return fit_or_widen(whole, fit_under(1.0), fit_under)


def with_learned_sd(
    solve: Callable[[Normal], PlainPosterior], weak: Normal, apart: Matrix | None = None
) -> tuple[PlainPosterior, Normal, float]:
    """Return the posterior over the slopes' sd, the prior at a typical sd, and that sd.

    The prior's root is that of one predictor. The secant method finds the sd which implies itself.
    `apart` has further columns of that root, which don't share the sd.
    """
    n_predictors = len(weak.mean) // len(weak.root)
    weak = replace(weak, root=_of_full_rank(weak.root))
    is_slope = _slope_coordinates(weak.root, 1)
    apart = weak.root[:, :0] if apart is None else apart
    is_shared = np.tile(np.pad(is_slope, (0, apart.shape[1])), n_predictors)
    log_sd, last = math.log(2 / math.sqrt(max(is_slope.sum(), 1))), None
    for _ in range(_MOST_FITS):
        sd = math.exp(log_sd)
        # Steep slopes need a wide intercept too, as the classes may part far from the centre.
        factors = np.where(is_slope, sd / SLOPE_SD, max(sd / SLOPE_SD, 1.0))
        prior = replace(weak, root=np.hstack([weak.root * factors, apart]))
        whole = Normal(prior.mean, for_each_predictor(prior.root, n_predictors))
        posterior = solve(prior)
        scale = _scale_of(posterior.mean, posterior.root, whole, n_predictors, sd)
        scale = replace(scale, is_slope=is_shared)
        change = math.log(scale.learned_sd) - log_sd
        rate = 1.0 if last is None else np.clip((last[1] - change) / (log_sd - last[0]), 0.25, 1.5)
        if abs(change) < _SETTLED * rate:
            break
        last, log_sd = (log_sd, change), log_sd + float(np.clip(change / rate, -2.0, 1.0))
    mean, root = (whole.root @ part for part in scale.integrated())
    evidence = posterior.log_evidence + scale.log_gain
    return replace(posterior, mean=whole.mean + mean, root=root, log_evidence=evidence), prior, sd


def with_sd_learned_again(
    posterior: PlainPosterior, first: Normal, previous: RegressionFit, *, learns: bool
) -> tuple[PlainPosterior, Normal, float | None]:
    """Return an updated posterior, its first prior and its sd, with that sd learned from all rows.

    Once the rows are so many that the default no longer `learns` it, the prior is the weak one,
    unless the slopes have outgrown that.
    """
    (response,) = previous.responses
    n_predictors = previous.n_predictors
    old_sd = response.stats["slope_sd"]
    assert previous.classes.prior is not None
    before = response.centred, gaussian_root(previous), previous.classes.prior
    scale = _scale_of(posterior.mean, posterior.root, first, n_predictors, old_sd)
    learns = learns or scale.outgrows(SLOPE_SD)
    sd = scale.learned_sd if learns else SLOPE_SD
    gain = scale.log_gain if learns else scale.log_gain_at(sd)
    evidence = posterior.log_evidence + gain - _scale_of(*before, n_predictors, old_sd).log_gain
    mean, root = (first.root @ part for part in scale.under(sd))
    posterior = replace(posterior, mean=first.mean + mean, root=root, log_evidence=evidence)
    prior = replace(first, root=first.root * np.where(scale.is_slope, sd / old_sd, 1.0))
    return posterior, prior, sd if learns else None


def _of_full_rank(root: Matrix) -> Matrix:
    """Return an equal root with independent columns, so that coefficients tell its coordinates."""
    is_slope, units = _slope_coordinates(root, 1), or_one(column_norms(root[1:].T))[:, None]
    axes, sds, _ = singular_decomposition(root[1:, is_slope] / units)
    if (live := sds > 1e-8).sum() == is_slope.sum():
        return root
    slopes = np.pad(units * axes[:, live] * sds[live], ((1, 0), (0, 0)))
    return np.hstack([root[:, ~is_slope], slopes])


def _slope_coordinates(root: Matrix, n_predictors: int) -> Mask:
    """Mark the columns of a prior's root that move no intercept."""
    return column_norms(root[:: len(root) // n_predictors]) == 0


def _scale_of(
    mean: Vector, root: Matrix, prior: Normal, n_predictors: int, sd: float
) -> SlopeScale:
    units = or_one(column_norms(prior.root.T))[:, None]
    moves = np.column_stack([mean - prior.mean, root]) / units
    basis = prior.root / units
    whitened = np.linalg.solve(basis.T @ basis, basis.T @ moves)
    is_slope = _slope_coordinates(prior.root, n_predictors)
    return SlopeScale(whitened[:, 0], whitened[:, 1:], is_slope, sd)
