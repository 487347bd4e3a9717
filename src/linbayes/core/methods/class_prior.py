"""A classifier's prior on its slopes: weak, stated, or with one scale that the rows decide.

Priors and posteriors here are Gaussians over each predictor's [value at the centre, slopes]. The
slopes' sd is in logits, and the link's unit converts it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector, column_norms, or_one
from linbayes.core.fits.classes import MultivariateNormal, gaussian_root
from linbayes.core.fits.regression import RegressionFit
from linbayes.core.latent.slope_scale import SlopeScale
from linbayes.core.linalg.factor import singular_decomposition, triangularise
from linbayes.core.methods.default_rules import WIDENING
from linbayes.core.methods.plain_logistic import PlainModel, PlainPosterior
from linbayes.core.methods.wider_prior import PriorTrial, WeakPrior, fit_or_widen, kept_apart
from linbayes.core.posterior.several import for_each_predictor
from linbayes.core.priors.default import (
    SLOPE_SD,
    as_matrix,
    owned_root,
    require_digits,
    with_stated,
)
from linbayes.core.priors.stated import Prior
from linbayes.core.summaries.layout import Layout

ClassPrior: TypeAlias = Prior | str | None

_FEWEST_COLUMNS = 10  # from which the default may learn a scale
_SETTLED = 0.05  # a change in the log of that scale, at which the refits stop
_MOST_FITS = 20


@dataclass(frozen=True)
class PriorAndPosterior:
    """A posterior, with the prior of the first rows and the statistics that describe that prior."""

    prior: MultivariateNormal | None  # None where basis terms learn their scales
    posterior: PlainPosterior
    stats: dict[str, float] = field(default_factory=dict)


def outside_commonest(class_weights: Vector) -> float:
    """Count the rows outside the commonest class, which are what tells of the slopes."""
    return float(class_weights.sum() - class_weights.max())


def shrinks(prior: ClassPrior, layout: Layout, class_weights: Vector) -> bool:
    """Say whether the slopes share one learned scale: as asked, or because the rows are few.

    Under the weak prior, such rows are fitted exactly and new ones get false confidence.
    """
    if prior is not None:
        return prior == "shrink" and layout.n_plain > 0
    if layout.has_scales or layout.large or layout.n_plain < _FEWEST_COLUMNS:
        return False
    return 2 * layout.n_plain > outside_commonest(class_weights)


def first_posterior(model: PlainModel, asked: ClassPrior) -> PriorAndPosterior:
    """Fit a model's first rows under the prior that was asked for. The default may widen."""
    n_informative = outside_commonest(model.tally.weights) / model.family.n_predictors
    weak = _weak_prior(model, asked if isinstance(asked, Prior) else None, n_informative)
    if shrinks(asked, model.source.layout, model.tally.weights):
        if asked is None:
            return _with_skewed_apart(model, weak, n_informative)
        return _with_learned_sd(model, _compact(weak))
    if asked is not None:
        return _under(model, weak)
    return _widened(
        model, weak.root, n_informative, lambda root: _under(model, replace(weak, root=root))
    )


def _weak_prior(
    model: PlainModel, stated: Prior | None, n_informative: float
) -> MultivariateNormal:
    """Return the weak prior, with any stated terms in their places. Its root is one predictor's."""
    layout = model.source.layout
    unit, terms = owned_root(model.moments, layout, n_informative)
    if stated is None:
        require_digits(unit, terms, model.moments, layout)
    slopes = SLOPE_SD * model.family.link.unit * as_matrix(unit)
    n_intercepts = int(layout.intercept)
    root = np.zeros((len(slopes) + 1, slopes.shape[1] + n_intercepts))
    root[0, :n_intercepts] = model.family.link.intercept_sd
    root[1:, n_intercepts:] = slopes
    mean = np.zeros(len(root))
    if stated is not None:
        mean, root, _ = with_stated(stated, layout, model.centre, root)
    return MultivariateNormal(np.tile(mean, model.family.n_predictors), root)


def _compact(prior: MultivariateNormal) -> MultivariateNormal:
    """Return the same prior, with no more coordinates than its root has rows."""
    if prior.root.shape[1] <= len(prior.root):
        return prior
    root = triangularise(prior.root.T).T
    return replace(prior, root=root[:, root.any(axis=0)])


def _for_all(prior: MultivariateNormal) -> MultivariateNormal:
    """Return a prior whose root is one predictor's, with that root repeated for each."""
    return replace(prior, root=for_each_predictor(prior.root, len(prior.mean) // len(prior.root)))


def _under(model: PlainModel, prior: MultivariateNormal) -> PriorAndPosterior:
    prior = _compact(prior)
    return PriorAndPosterior(_for_all(prior), model.posterior(prior))


def _widened(
    model: PlainModel,
    root: Matrix,
    n_informative: float,
    fit_under: Callable[[Matrix], PriorAndPosterior],
) -> PriorAndPosterior:
    """Fit under one predictor's weak root, or a wider one where it would overrule the rows."""

    def trial(widths: Vector | float) -> PriorTrial[PriorAndPosterior]:
        result = fit_under(root * widths)
        posterior = result.posterior  # whose mean is its move, as the default's is 0
        return PriorTrial(
            result, posterior.log_evidence, posterior.converged, posterior.mean, posterior.root
        )

    source, n_copies = model.source, model.family.n_predictors
    basis = for_each_predictor(root, n_copies)
    weak = WeakPrior(basis, source.layout, source, model.centre, n_informative, n_copies)
    result, stats = fit_or_widen(weak, trial(1.0), trial)
    return replace(result, stats=result.stats | stats)


def _with_skewed_apart(
    model: PlainModel, weak: MultivariateNormal, n_informative: float
) -> PriorAndPosterior:
    """Learn one sd for the slopes, but for skewed columns, which have the weak prior or a wider."""
    is_slope = _slope_coordinates(weak.root, 1)
    intercept, slopes = weak.root[:, ~is_slope], weak.root[:, is_slope]
    is_skewed = kept_apart(model.source, model.centre, slopes[1:], n_informative)
    is_apart = np.any(slopes[:, is_skewed], axis=1)[:, None]  # by coefficient
    apart, shared = (root[:, root.any(axis=0)] for root in (slopes * is_apart, slopes * ~is_apart))
    if not apart.size:
        return _with_learned_sd(model, _compact(weak))

    def fit_under(unshared: Matrix) -> PriorAndPosterior:
        wider_intercept, wider_apart = np.hsplit(unshared, [intercept.shape[1]])
        rest = _compact(replace(weak, root=np.hstack([wider_intercept, shared])))
        return _with_learned_sd(model, rest, _of_full_rank(wider_apart))

    return _widened(model, np.hstack([intercept, apart]), n_informative, fit_under)


def _with_learned_sd(
    model: PlainModel, weak: MultivariateNormal, apart: Matrix | None = None
) -> PriorAndPosterior:
    """Return the posterior averaged over the slopes' sd, and the prior at a typical sd.

    The secant method finds the sd whose fit implies that same sd. The weak prior's root is that of
    one predictor, and `apart` has further columns of it, which don't share the sd.
    """
    n_predictors = model.family.n_predictors
    weak_root = _of_full_rank(weak.root)
    is_slope = _slope_coordinates(weak_root, 1)
    apart = weak_root[:, :0] if apart is None else apart
    is_shared = np.tile(np.pad(is_slope, (0, apart.shape[1])), n_predictors)
    log_sd = math.log(2 / math.sqrt(max(is_slope.sum(), 1)))  # which gives η an sd of 2
    last_log_sd = last_change = None
    for _ in range(_MOST_FITS):
        sd = math.exp(log_sd)
        # Steep slopes need a wide intercept too, as the classes may part far from the centre.
        factors = np.where(is_slope, sd / SLOPE_SD, max(sd / SLOPE_SD, 1.0))
        of_one = MultivariateNormal(weak.mean, np.hstack([weak_root * factors, apart]))
        prior = _for_all(of_one)
        posterior = model.posterior(of_one)
        scale = _scale_of(posterior.mean, posterior.root, prior, n_predictors, sd)
        scale = replace(scale, is_slope=is_shared)
        change = math.log(scale.learned_sd) - log_sd
        rate = 1.0
        if last_log_sd is not None and last_change is not None:
            rate = np.clip((last_change - change) / (log_sd - last_log_sd), 0.25, 1.5)
        if abs(change) < _SETTLED * rate:
            break
        last_log_sd, last_change = log_sd, change
        log_sd += float(np.clip(change / rate, -2.0, 1.0))
    move, root = (prior.root @ whitened for whitened in scale.integrated())
    evidence = posterior.log_evidence + scale.log_gain
    posterior = replace(posterior, mean=prior.mean + move, root=root, log_evidence=evidence)
    return PriorAndPosterior(prior, posterior, {"slope_sd": sd})


def updated_posterior(
    model: PlainModel, asked: ClassPrior, previous: RegressionFit
) -> PriorAndPosterior:
    """Fit more rows, with the Gaussian that has an earlier posterior's moments as their prior.

    The evidence is that of all the rows.
    """
    (earlier,) = previous.responses
    root = gaussian_root(previous)
    slope_sd = earlier.stats.get("slope_sd", SLOPE_SD)
    woken = _woken_root(model, root, slope_sd * model.family.link.unit)
    prior = MultivariateNormal(earlier.centred, np.hstack([root, woken]))
    first = previous.classes.prior
    if first is None:  # the earlier posterior may be a mixture, whose root has many columns
        prior = _compact(prior)
    else:
        first = MultivariateNormal(first.mean, np.hstack([first.whole().root, woken]))
    result = PriorAndPosterior(first, model.posterior(prior))
    if "slope_sd" in earlier.stats:
        learns = shrinks(asked, model.source.layout, model.tally.weights + previous.class_weights)
        result = _with_sd_learned_again(result, previous, learns=learns)
    evidence = result.posterior.log_evidence + earlier.stats["log_evidence"]
    widening = {WIDENING: earlier.stats[WIDENING]} if WIDENING in earlier.stats else {}
    posterior = replace(result.posterior, log_evidence=evidence)
    return PriorAndPosterior(result.prior, posterior, result.stats | widening)


def _woken_root(model: PlainModel, root: Matrix, sd: float) -> Matrix:
    """Return the default prior of the columns that have had none, being constant until now."""
    sizes = model.column_sizes
    has_no_prior = column_norms(root[1 : len(sizes) + 1].T) == 0
    is_woken = has_no_prior & (sizes > 1e-14 * np.abs(model.centre))
    unit = np.append(0.0, np.where(is_woken, 1 / or_one(sizes), 0.0))
    return for_each_predictor(sd * as_matrix(unit), model.family.n_predictors)


def _with_sd_learned_again(
    updated: PriorAndPosterior, previous: RegressionFit, *, learns: bool
) -> PriorAndPosterior:
    """Learn the slopes' sd again, from all the rows.

    Once the rows are so many that the default no longer `learns` it, the prior is the weak one,
    unless the slopes have outgrown that.
    """
    prior, posterior = updated.prior, updated.posterior
    assert prior is not None and previous.classes.prior is not None
    (earlier,) = previous.responses
    n_predictors = previous.n_predictors
    old_sd = earlier.stats["slope_sd"]
    old_scale = _scale_of(
        earlier.centred, gaussian_root(previous), previous.classes.prior, n_predictors, old_sd
    )
    scale = _scale_of(posterior.mean, posterior.root, prior, n_predictors, old_sd)
    if learns or scale.outgrows(SLOPE_SD):
        sd = scale.learned_sd
        gain = scale.log_gain
        stats = {"slope_sd": sd}
    else:
        sd = SLOPE_SD
        gain = scale.log_gain_at(sd)
        stats = {}
    evidence = posterior.log_evidence + gain - old_scale.log_gain
    move, root = (prior.root @ whitened for whitened in scale.under(sd))
    return PriorAndPosterior(
        replace(prior, root=prior.root * np.where(scale.is_slope, sd / old_sd, 1.0)),
        replace(posterior, mean=prior.mean + move, root=root, log_evidence=evidence),
        stats,
    )


def _of_full_rank(root: Matrix) -> Matrix:
    """Return an equal root with independent columns, so that coefficients tell its coordinates."""
    is_slope = _slope_coordinates(root, 1)
    units = or_one(column_norms(root[1:].T))[:, None]
    axes, sds, _ = singular_decomposition(root[1:, is_slope] / units)
    if (live := sds > 1e-8).sum() == is_slope.sum():
        return root
    slopes = np.pad(units * axes[:, live] * sds[live], ((1, 0), (0, 0)))
    return np.hstack([root[:, ~is_slope], slopes])


def _slope_coordinates(root: Matrix, n_predictors: int) -> Mask:
    """Mark the columns of a prior's root that move no intercept."""
    return column_norms(root[:: len(root) // n_predictors]) == 0


def _scale_of(
    mean: Vector, root: Matrix, prior: MultivariateNormal, n_predictors: int, sd: float
) -> SlopeScale:
    """Return a posterior in the coordinates in which its prior is standard normal."""
    units = or_one(column_norms(prior.root.T))[:, None]
    moves = np.column_stack([mean - prior.mean, root]) / units
    basis = prior.root / units
    whitened = np.linalg.solve(basis.T @ basis, basis.T @ moves)
    is_slope = _slope_coordinates(prior.root, n_predictors)
    return SlopeScale(whitened[:, 0], whitened[:, 1:], is_slope, sd)
