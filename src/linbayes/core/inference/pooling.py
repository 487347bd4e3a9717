"""This module makes one fit from the fits to several imputations, by Rubin's rules.

With m imputations, the estimate is the mean of theirs and its covariance is W + (1 + 1 / m) B. W is
the mean of their covariances, and B is the covariance of their estimates. One fit is kept: that
with the most typical variances. It is moved to that mean, and widened to that covariance.

The fits may be drafts. The kept one is then made again as a whole fit, which is moved and widened
by as much as its draft would have been. That takes out the error that all drafts share.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector, or_one, row_squares
from linbayes.common.notices import Notice
from linbayes.core.fits.fit import Fit, linear
from linbayes.core.fits.hazards import cox_baseline
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.separate_noise import SeparateNoise
from linbayes.core.posterior.hyperparameters import Hyperparameters
from linbayes.core.posterior.imputations import RubinsRules
from linbayes.core.predictive.cox import StepBaseline
from linbayes.core.summaries.layout import Layout, labelled

NO_EVIDENCE = "Rows that were filled in have no likelihood or evidence. Compare models by validate."
_OF_LIKELIHOOD = {  # the statistics that rows which were filled in don't have
    "log_likelihood",
    "null_log_likelihood",
    "reml_log_likelihood",
    "log_evidence",
    "aic",
    "bic",
    "deviance",
    "df_residual",
    "f_statistic",
    "f_p_value",
    "lr_statistic",
    "lr_p_value",
}


def _by_coefficient(fits: Sequence[Fit], layout: Layout) -> tuple[list[str], Matrix, Vector]:
    """Return the coefficients' names, their estimates by fit, and their missing information.

    That last is the share of the pooled variance that (1 + 1 / m) B makes up.
    """
    by_fit = [{"": fit.coefficients(layout, 0.5)} | fit.parts(layout, 0.5) for fit in fits]
    names: list[str] = []
    for part, table in by_fit[0].items():
        labels = table.get("class") or table.get("response") or [part] * len(table["term"])
        names += map(labelled, labels, table["term"])
    estimates, errors = (
        np.array([np.concatenate([table[key] for table in tables.values()]) for tables in by_fit])
        for key in ("estimate", "std_error")
    )
    between = estimates.var(axis=0, ddof=1) * (1 + 1 / len(fits))
    return names, estimates, between / or_one((errors**2).mean(axis=0) + between)


def missing_information(fits: Sequence[Fit], layout: Layout) -> dict[str, float]:
    """Return, by coefficient, the share of its variance that is due to the missing values."""
    names, _, shares = _by_coefficient(fits, layout)
    return dict(zip(names, shares.tolist(), strict=True))


def autocorrelation_penalty(fits: Sequence[Fit], layout: Layout, spacing: int) -> float:
    """Return what autocorrelation costs, where the fits are `spacing` sweeps apart in one chain.

    It is γ × 2ρ / (1 - ρ), for the largest share γ of missing information and the correlation ρ of
    successive estimates. Divided by the number of fits, that is what ρ adds to the variance of
    their mean, as a share of a coefficient's pooled variance.
    """
    _, estimates, shares = _by_coefficient(fits, layout)
    if not (moving := shares > 1e-6).any():
        return 0.0
    shares = shares[moving]
    gaps = estimates[:, moving] - estimates[:, moving].mean(axis=0)
    correlations = (gaps[1:] * gaps[:-1]).sum(axis=0) / (gaps**2).sum(axis=0)
    # Each is noisy, so they are averaged. A short run understates them, so theory sets a floor:
    # the correlation over one sweep is at least the share of the information that is missing.
    average = np.average(correlations, weights=shares**2)
    correlation = np.clip(average, shares.max() ** spacing, 0.99)
    return float(shares.max() * 2 * correlation / (1 - correlation))


def _recentred(fit: RegressionFit, other: RegressionFit, coefficients: Matrix) -> Matrix:
    """Return some columns of one fit's dense coefficients, about the centre of another."""
    return fit.outcome.recentred(fit, other.centre - fit.centre, coefficients)


def estimates_about(fit: Fit, other: Fit, estimates: Matrix | None = None) -> Matrix:
    """Move a fit's dense coefficients, or these in their place, to the centre of another fit.

    They have a column for each response.
    """
    regression = linear(fit)
    if estimates is None:
        estimates = np.column_stack([response.centred for response in regression.responses])
    return _recentred(regression, linear(other), estimates)


def pooled(
    fits: Sequence[Fit],
    layout: Layout,
    estimates: Matrix | None = None,
    chosen: tuple[int, Fit] | None = None,
) -> RegressionFit:
    """Pool these fits of the formula whose `layout` this is.

    `estimates`, about the centre of the last fit, are a mean over more imputations than these.
    `chosen` is the place of the one to keep, and a whole fit to the same rows.
    """
    regressions = list(map(linear, fits))
    place = by_typicality(fits)[0] if chosen is None else chosen[0]
    kept = regressions[place] if chosen is None else linear(chosen[1])
    whole = kept.stacking.whole(layout)
    numbers = range(len(kept.responses))
    rules = [
        _rubins_rules(regressions, place, kept, number, whole, estimates) for number in numbers
    ]
    responses = (_response(regressions, kept, number, rules[number], whole) for number in numbers)
    result = replace(
        kept,
        responses=tuple(responses),
        notices=_common_notices(regressions, kept),
        no_evidence=NO_EVIDENCE,
    )
    if (cox := cox_baseline(kept)) is not None:
        baselines = _baselines(regressions, kept, rules[0])
        by_fit = [fit.scales for fit in regressions if fit.scales]
        of_smooths = _hyperparameters(by_fit, classical=True) if by_fit else None
        return replace(result, outcome=replace(cox, baselines=baselines), scales=of_smooths)
    if kept.scales is None:
        return result
    if kept.dispersion_root is not None:  # the covariance's root has gained its first columns
        assert result.posterior.further is not None
        root = np.pad(kept.dispersion_root, (result.posterior.further.shape[1], 0))
        result = replace(result, dispersion_root=root)
    if kept.outcome.noise and layout.noise:
        noise_fits = [fit.outcome.noise for fit in regressions if fit.outcome.noise]
        noise = pooled(noise_fits, layout.noise, chosen=(place, kept.outcome.noise))
        result = replace(result, outcome=SeparateNoise(noise))
    scales = [fit.scales for fit in regressions if fit.scales]
    mixed = _hyperparameters(scales, kept.classical)
    return replace(result, scales=_corrected(mixed, regressions[place].scales, kept.scales))


def by_typicality(fits: Sequence[Fit]) -> list[int]:
    """Order the fits by how near their coefficients' log variances are to the means over them."""
    variances = [
        np.concatenate([row_squares(p.root) for p in linear(fit).predictors()]) for fit in fits
    ]
    logs = np.log(np.array(variances) + 1e-300)
    distances = row_squares(np.nan_to_num(logs - logs.mean(axis=0)))
    return list(map(int, np.argsort(distances, kind="stable")))


def _common_notices(fits: Sequence[Fit], kept: Fit) -> tuple[Notice, ...]:
    """Return the kept fit's notices, of the kinds that over half of the fits have."""
    counts = Counter(kind for fit in fits for kind in {notice.kind for notice in fit.notices})
    return tuple(notice for notice in kept.notices if 2 * counts[notice.kind] > len(fits))


def _rubins_rules(
    fits: Sequence[RegressionFit],
    place: int,
    kept: RegressionFit,
    response: int,
    layout: Layout,
    estimates: Matrix | None,
) -> RubinsRules:
    """Apply Rubin's rules to one response's dense coefficients, about the kept fit's centre."""
    count = len(fits)
    predictor = fits[place].predictors()[response]
    kept_mean = predictor.centred.ravel()
    means = np.hstack(
        [_recentred(fit, kept, fit.responses[response].centred[:, None]) for fit in fits]
    )
    roots = (_recentred(fit, kept, fit.predictors()[response].root) for fit in fits)
    between = (means - means.mean(axis=1, keepdims=True)) * math.sqrt((1 + 1 / count) / (count - 1))
    covariance = sum(root @ root.T for root in roots) / count + between @ between.T
    pooled_root, further = _root_and_shortfall(covariance, predictor.root)
    raw_between, raw_pooled = (layout.raw(root, kept.centre) for root in (between, pooled_root))
    missing_shares = row_squares(raw_between) / or_one(row_squares(raw_pooled))
    moves = means.T - kept_mean
    if estimates is None:
        shift = moves.mean(axis=0)
    else:
        shift = _recentred(fits[-1], kept, estimates)[:, response] - kept_mean
    posteriors = [fit.require_posteriors()[response] for fit in (kept, *fits)]
    of_kept, *by_fit = (float(p.weights @ p.dispersions) for p in posteriors)
    dispersion = max(np.mean(by_fit) + (of_kept - by_fit[place]), min(of_kept, *by_fit))
    return RubinsRules(
        place=place,
        moves=moves,
        shift=shift,
        further=further,
        between=between,
        missing_shares=missing_shares[layout.reported],
        dispersions=posteriors[0].dispersions * dispersion / (of_kept or 1.0),
        classical=kept.classical,
    )


def _root_and_shortfall(covariance: Matrix, other_root: Matrix) -> tuple[Matrix, Matrix]:
    """Return a root of a covariance, and a root of the positive part of its excess over another.

    That part is taken where the first covariance is the identity, so that units don't matter.
    """
    sds = or_one(np.sqrt(covariance.diagonal()))
    values, axes = np.linalg.eigh(covariance / np.outer(sds, sds))
    values, axes = values[spanned := values > 1e-13], axes[:, spanned]
    whitened = (axes / np.sqrt(values)).T @ (other_root / sds[:, None])
    excess, rotation = np.linalg.eigh(np.eye(len(values)) - whitened @ whitened.T)
    root = sds[:, None] * axes * np.sqrt(values)
    return root, np.ascontiguousarray(root @ rotation[:, excess > 0] * np.sqrt(excess[excess > 0]))


def _response(
    fits: Sequence[RegressionFit],
    kept: RegressionFit,
    response: int,
    rubin: RubinsRules,
    layout: Layout,
) -> ResponseFit:
    """Return one response's pooled coefficients, statistics and posterior."""
    posteriors = [fit.require_posteriors()[response] for fit in fits]
    centred = kept.responses[response].centred + rubin.shift
    stats = [fit.responses[response].stats for fit in fits]
    return ResponseFit(
        centred,
        layout.raw(centred, kept.centre),
        _statistics(kept.responses[response].stats, stats, stats[rubin.place]),
        kept.require_posteriors()[response].with_imputations(posteriors, rubin),
        prior=kept.responses[response].prior,
    )


def _statistics(
    kept: dict[str, float], by_fit: Sequence[dict[str, float]], draft: dict[str, float]
) -> dict[str, float]:
    """Return each statistic's median over the fits, or NaN for one that needs a likelihood."""
    statistics = dict(kept)
    for name, of_kept in kept.items():
        values = [stats[name] for stats in by_fit if name in stats]
        if name in _OF_LIKELIHOOD:
            statistics[name] = math.nan
        elif any(value != of_kept for value in values):
            of_draft = draft.get(name, of_kept)
            correction = of_kept / of_draft if 0 < of_kept * of_draft < math.inf else 1.0
            statistics[name] = float(np.median(values)) * correction
    return statistics


def _corrected(
    mixed: Hyperparameters, draft: Hyperparameters | None, whole: Hyperparameters
) -> Hyperparameters:
    """Move each pooled quantile by as much as the kept table's whole fit differs from its draft."""
    if draft is None:
        return mixed
    places = np.cumsum(mixed.weights) - mixed.weights / 2
    rows = range(len(mixed.values))
    of_draft, of_whole = (
        np.column_stack([scales.estimates, [scales.quantiles(row, places) for row in rows]])
        for scales in (draft, whole)
    )
    of_mixed = np.column_stack([mixed.estimates, mixed.values])
    # No sd may pass 0, nor any correlation 1.
    seen = np.hstack([of_mixed, of_whole])
    least, most = (end.reduce(seen, axis=1, keepdims=True) for end in (np.fmin, np.fmax))
    with np.errstate(all="ignore"):  # a ratio keeps an sd's lump at 0, which a draft lacks
        ratios = of_whole / of_draft
    by_ratio = (least >= 0) & (ratios >= 0) & (ratios < 1)
    moves = np.where(by_ratio, of_mixed * (np.nan_to_num(ratios) - 1), of_whole - of_draft)
    values = np.clip(of_mixed + np.nan_to_num(moves), least, most)
    return replace(mixed, estimates=values[:, 0], values=np.sort(values[:, 1:], axis=1))


def _hyperparameters(by_fit: Sequence[Hyperparameters], classical: bool) -> Hyperparameters:
    """Mix the fits' distributions of the hyperparameters. Classical estimates are averaged."""

    def averaged(tables: list[dict[str, float]]) -> dict[str, float]:
        return {name: float(np.mean([table[name] for table in tables])) for name in tables[0]}

    if not len(by_fit[0].values):  # Cox's smooths keep only their degrees of freedom
        return replace(
            by_fit[0],
            edf=averaged([scales.edf for scales in by_fit]),
            test_ranks=averaged([scales.test_ranks for scales in by_fit]),
        )
    mixed = Hyperparameters.of_sample(
        np.hstack([scales.values for scales in by_fit]),
        np.hstack([scales.weights for scales in by_fit]) / len(by_fit),
        averaged([scales.edf for scales in by_fit]),
        averaged([scales.shares for scales in by_fit]),
    )
    if classical:
        estimates = np.ma.masked_invalid([scales.estimates for scales in by_fit])
        mixed = replace(mixed, estimates=estimates.mean(axis=0).filled(np.nan))
    return replace(mixed, test_ranks=averaged([scales.test_ranks for scales in by_fit]))


def _steps(fit: RegressionFit) -> tuple[StepBaseline, ...]:
    cox = cox_baseline(fit)
    assert cox is not None
    return cox.baselines


def _baselines(
    fits: Sequence[RegressionFit], kept: RegressionFit, rubin: RubinsRules
) -> tuple[StepBaseline, ...]:
    """Return each stratum's mean Cox baseline, at the kept fit's centre and the pooled slopes.

    Each fit's cumulative hazards are moved to those slopes to first order. Their variance between
    the fits is added to the kept baseline's.
    """
    gaps = rubin.shift[1:] - rubin.moves[:, 1:]
    factors = [math.exp((kept.centre - fit.centre) @ fit.responses[0].centred[1:]) for fit in fits]
    baselines = []
    for stratum, baseline in enumerate(_steps(kept)):
        by_fit = np.array(
            [
                _steps(fit)[stratum].hazards * factor - baseline.slopes @ gap
                for fit, factor, gap in zip(fits, factors, gaps, strict=True)
            ]
        )
        hazards = np.maximum.accumulate(by_fit.mean(axis=0))
        variances = baseline.variances + by_fit.var(axis=0, ddof=1)
        baselines.append(replace(baseline, hazards=hazards, variances=variances))
    return tuple(baselines)
