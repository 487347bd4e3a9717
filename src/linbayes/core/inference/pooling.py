"""One fit from those to several imputations, by Rubin's rules.

It is the most typical of them, moved to their mean and widened to their whole covariance.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from linbayes.core.fits.fit import Fit
from linbayes.core.fits.hazards import CoxBaseline, cox_baseline
from linbayes.core.fits.regression import RegressionFit, ResponseFit
from linbayes.core.fits.separate_noise import SeparateNoise
from linbayes.core.integration.mixture import t_variance
from linbayes.core.linalg.arrays import Matrix, Vector, or_one, row_squares
from linbayes.core.posterior.imputations import Imputations
from linbayes.core.posterior.levels import LevelSpread
from linbayes.core.posterior.scales import Scales
from linbayes.core.posterior.shared_basis import SharedBasis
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
    """Their names, their estimates by fit, and their shares of missing information."""
    tables = [{"": fit.coefficients(layout, 0.5)} | fit.parts(layout, 0.5) for fit in fits]
    names: list[str] = []
    for part, first in tables[0].items():
        labels = first.get("class") or first.get("response") or [part] * len(first["term"])
        names += map(labelled, labels, first["term"])
    estimates, errors = (
        np.array([np.concatenate([part[key] for part in each.values()]) for each in tables])
        for key in ("estimate", "std_error")
    )
    between = estimates.var(axis=0, ddof=1) * (1 + 1 / len(fits))
    return names, estimates, between / or_one((errors**2).mean(axis=0) + between)


def missing_information(fits: Sequence[Fit], layout: Layout) -> dict[str, float]:
    """By coefficient: the share of its variance that is due to what the rows lack."""
    names, _, shares = _by_coefficient(fits, layout)
    return dict(zip(names, shares.tolist(), strict=True))


def cost_of_memory(fits: Sequence[Fit], layout: Layout, spacing: int) -> float:
    """For the fits of a chain, so many sweeps apart: what their likeness adds to the variance of
    their mean, as a share of a coefficient's whole variance, times their number.
    """
    _, estimates, shares = _by_coefficient(fits, layout)
    if not (moving := shares > 1e-6).any():
        return 0.0
    gaps, shares = estimates[:, moving] - estimates[:, moving].mean(axis=0), shares[moving]
    correlations = (gaps[1:] * gaps[:-1]).sum(axis=0) / (gaps**2).sum(axis=0)
    # Each is noisy, so they are averaged. A short run understates them, so theory sets a floor:
    # a sweep remembers at least the share of the information that is missing.
    memory = np.clip(np.average(correlations, weights=shares**2), shares.max() ** spacing, 0.99)
    return float(shares.max() * 2 * memory / (1 - memory))


@dataclass(frozen=True)
class _Rubin:
    """Of one response's dense coefficients, about the centre of the fit that is kept."""

    moves: Matrix  # of each fit's estimates, from that one's
    further: Matrix  # columns for the root of its covariance
    between: Matrix  # the root of what the fits' differences add to it
    shares: Vector  # of missing information, by raw coefficient
    shift: Vector  # from that fit's estimates to the pooled ones

    def degrees(self, complete: Any) -> Vector:
        """Barnard and Rubin's, from those that complete rows would have."""
        observed = (1 + 2 / (complete + 1)) / (complete * (1 - np.minimum(self.shares, 0.999)))
        return 1 / np.maximum(self.shares**2 / (len(self.moves) - 1) + observed, 1e-12)


def _about(fit: Any, kept: Any, coefficients: Matrix) -> Matrix:
    """Return some columns of one fit's dense coefficients, about the centre of another."""
    moved: Matrix = fit.outcome.recentred(fit, kept.centre - fit.centre, coefficients)
    return moved


def estimates_about(fit: Any, other: Any, estimates: Matrix | None = None) -> Matrix:
    """Move a fit's dense coefficients, or these in their place, to the centre of another fit.

    They have a column for each response.
    """
    if estimates is None:
        estimates = np.column_stack([each.centred.ravel() for each in fit.predictors()])
    return _about(fit, other, estimates)


def _rubin(
    fits: Sequence[Any], kept: Any, at: int, layout: Layout, estimates: Matrix | None
) -> _Rubin:
    predictors, own = [fit.predictors()[at] for fit in fits], kept.predictors()[at]
    pairs = list(zip(fits, predictors, strict=True))
    means = np.hstack([_about(fit, kept, each.centred.reshape(-1, 1)) for fit, each in pairs])
    roots = (_about(fit, kept, each.root) for fit, each in pairs)
    between = (means - means.mean(axis=1, keepdims=True)) * math.sqrt(
        (1 + 1 / len(fits)) / (len(fits) - 1)
    )
    whole = sum(root @ root.T for root in roots) / len(fits) + between @ between.T
    sds = or_one(np.sqrt(whole.diagonal()))
    values, axes = np.linalg.eigh(whole / np.outer(sds, sds))
    values, axes = values[seen := values > 1e-13], axes[:, seen]
    whitened = (axes / np.sqrt(values)).T @ (own.root / sds[:, None])
    lacking, turn = np.linalg.eigh(np.eye(len(values)) - whitened @ whitened.T)
    whole_root = sds[:, None] * axes * np.sqrt(values)
    further = whole_root @ turn[:, lacking > 0] * np.sqrt(lacking[lacking > 0])
    raw = [layout.raw(root, kept.centre) for root in (between, whole_root)]
    shares = row_squares(raw[0]) / or_one(row_squares(raw[1]))
    moves = means.T - own.centred.ravel()
    shift = moves.mean(axis=0)
    if estimates is not None:
        shift = _about(fits[-1], kept, estimates)[:, at] - own.centred.ravel()
    return _Rubin(moves, np.ascontiguousarray(further), between, shares, shift)


def _statistics(each: Sequence[dict[str, float]]) -> dict[str, float]:
    found = dict(each[0])
    for name, first in each[0].items():
        if name in _OF_LIKELIHOOD:
            found[name] = math.nan
        elif any(own[name] != first for own in each):
            found[name] = float(np.median([own[name] for own in each]))
    return found


def _most_typical(fits: Sequence[Any]) -> Any:
    logs = np.log(
        [np.concatenate([row_squares(p.root) for p in f.predictors()]) + 1e-300 for f in fits]
    )
    return fits[int(np.nanargmin(row_squares(np.nan_to_num(logs - logs.mean(axis=0)))))]


def pooled(fits: Sequence[Any], layout: Layout, estimates: Matrix | None = None) -> Any:
    """Pool these fits of the formula whose `layout` this is.

    `estimates`, about the centre of the last fit, are a mean over more imputations than these.
    """
    kept = _most_typical(fits)
    common = (
        n
        for n in kept.notices
        if 2 * sum(n.kind in {o.kind for o in f.notices} for f in fits) > len(fits)
    )
    found = replace(kept, notices=tuple(common), no_evidence=NO_EVIDENCE)
    whole = kept.stacking.whole(layout)
    rubins = [_rubin(fits, kept, at, whole, estimates) for at in range(len(kept.responses))]
    responses = (_response(fits, kept, at, rubin, whole) for at, rubin in enumerate(rubins))
    found = replace(found, responses=tuple(responses))
    if (baseline := cox_baseline(kept)) is not None:
        baselines = _baselines(fits, kept, baseline, rubins[0])
        return replace(found, outcome=replace(baseline, baselines=baselines))
    if kept.scales is None:
        return found
    if kept.dispersion_root is not None:
        root = np.pad(kept.dispersion_root, (found.posterior.further.shape[1], 0))
        found = replace(found, dispersion_root=root)
    if kept.outcome.noise and layout.noise:
        log_sd = pooled([fit.outcome.noise for fit in fits], layout.noise)
        found = replace(found, outcome=SeparateNoise(log_sd))
    return replace(found, scales=_scales([fit.scales for fit in fits], kept.classical))


def _response(
    fits: Sequence[RegressionFit], kept: RegressionFit, at: int, rubin: _Rubin, layout: Layout
) -> ResponseFit:
    each: list[Any] = [fit.responses[at].posterior for fit in fits]
    own: Any = kept.responses[at].posterior
    sizes = [float(one.weights @ one.dispersions) for one in (own, *each)]
    dispersions = own.dispersions * np.mean(sizes[1:]) / (sizes[0] or 1.0)
    if isinstance(own, LevelSpread) and len(own.weights) == 1:
        # The imputations correlate the levels, which then need one whole root.
        own = SharedBasis.single(own.root(classical=True), 1.0, own.dof)
    if isinstance(own, SharedBasis):
        stretch = 1.0 if kept.classical else t_variance(own.dof)
        posterior: Any = own.with_columns(rubin.further, 1 / stretch)
        if kept.classical:
            least = float(rubin.degrees(own.dof)[layout.reported].min())
            imputations = Imputations(rubin.between, own.dof)
            posterior = replace(posterior, dof=least, imputations=imputations)
    else:
        posterior = own.with_imputations(each, rubin.moves, rubin.shift, rubin.further)
        if kept.classical:
            posterior = replace(posterior, imputations=Imputations(rubin.between))
    centred, stats = kept.responses[at].centred + rubin.shift, [f.responses[at].stats for f in fits]
    posterior = replace(posterior, dispersions=dispersions)
    return ResponseFit(centred, layout.raw(centred, kept.centre), _statistics(stats), posterior)


def _scales(each: Sequence[Scales], classical: bool) -> Scales:
    def mean(tables: list[dict[str, float]]) -> dict[str, float]:
        return {name: float(np.mean([own[name] for own in tables])) for name in tables[0]}

    values, weights = (
        np.hstack([own.values for own in each]),
        np.hstack([own.weights for own in each]),
    )
    found = Scales.of_sample(
        values,
        weights / len(each),
        mean([own.edf for own in each]),
        mean([own.shares for own in each]),
    )
    if classical:
        found = replace(
            found,
            estimates=np.ma.masked_invalid([own.estimates for own in each])
            .mean(axis=0)
            .filled(np.nan),
        )
    return replace(found, test_ranks=mean([own.test_ranks for own in each]))


def _baselines(
    fits: Sequence[Any], kept: RegressionFit, baseline: CoxBaseline, rubin: _Rubin
) -> tuple[Any, ...]:
    """Return the mean baselines, at the kept fit's centre and at the pooled slopes."""
    found, gaps = [], rubin.shift[1:] - rubin.moves[:, 1:]
    factors = [math.exp((kept.centre - f.centre) @ f.responses[0].centred[1:]) for f in fits]
    for at, own in enumerate(baseline.baselines):
        parts = zip(fits, factors, gaps, strict=True)
        each = np.array(
            [
                f.outcome.baselines[at].hazards * factor - own.slopes @ gap
                for f, factor, gap in parts
            ]
        )
        variances = own.variances + each.var(axis=0, ddof=1)
        found.append(
            replace(own, hazards=np.maximum.accumulate(each.mean(axis=0)), variances=variances)
        )
    return tuple(found)
