"""Expectation propagation for a family of one predictor, all sites updated at once in each pass.

A row of weight w is w identical sites, or one site for the likelihood to the power w if w < 1.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.families.family import Family, Tiltable
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.rows import LatentRows, sites_of
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.linalg.arrays import Array, Matrix, Vector, or_one
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.summaries.blocks import Block
from linbayes.engine.progress import report_step

TOLERANCE = 1e-3  # for the last change in any row's η, in its sds; what it leaves is smaller still
_MOST_GAIN = 50.0  # in log density over Laplace's, beyond what the best node gains
_MOST_PASSES, _UNMEASURED = 200, 1e100


def propagate(
    rows: LatentRows,
    family: Family,
    start: Solution,
    log_prior: Vector,
    tolerance: float = TOLERANCE,
) -> Solution:
    """Nodes that `log_prior` leaves no weight needn't converge."""
    found, kept, n_nodes = start, start.row_sites, len(log_prior)
    damping, last = np.ones(n_nodes), np.full(n_nodes, np.inf)
    laplace, lost = start.log_mass + log_prior, np.zeros(n_nodes, dtype=bool)
    best = np.fmax(laplace, -np.inf).argmax()
    for _ in range(_MOST_PASSES):
        report_step("Refining the posterior")
        sites, tiles = rows.total(n_nodes, partial(_sweep, family, found.gaussians, kept, damping))
        change = np.max([moved for _, _, moved in tiles], axis=0) / damping
        kept = {first: state for first, state, _ in tiles}
        # A pass measures what the one before it changed. Its own change is smaller in proportion.
        rate = np.where(last < _UNMEASURED, np.clip(change / or_one(last), 0.1, 1.0), 1.0)
        found, weighted = sites.solved(rows.designs.structure, start.factor.roots), change * rate
        if n_nodes > 1:
            logs = found.log_mass + log_prior
            # A far node can diverge, and must not then take the weight from the others.
            gain = logs - laplace - (logs - laplace)[best]
            lost |= ~(gain <= _MOST_GAIN + (laplace[best] - laplace) / 2)
            lost[best], logs[lost] = False, -np.inf
            weighted = np.where(lost, 0.0, weighted) * np.exp((logs - logs.max()) / 2)
        if weighted.max() < tolerance:
            break
        # Rows that share a level overshoot together, and shorter steps cure that.
        damping = np.minimum(np.where(change > last, 0.6, 1.1) * damping, 1.0)
        damping, last = np.maximum(damping, 0.02), change
    log_mass, converged = np.where(lost, -np.inf, found.log_mass), weighted < 30 * tolerance
    return replace(
        found, log_mass=log_mass, converged=converged, history=start.history, row_sites=kept
    )


def _sweep(
    family: Any,
    gaussians: Gaussians,
    kept: Mapping[int, Array],
    damping: Vector,
    designs: Designs,
    rows: Block,
) -> tuple[Sites, list[tuple[int, Array, Vector]]]:
    mean, variance = designs.eta(rows, gaussians.mean)[0], gaussians.variances(rows)
    power, sd = 1.0 if rows.weight is None else np.minimum(rows.weight, 1.0), np.sqrt(variance)
    if rows.first in kept:
        precision, natural, old_mean, old_sd = kept[rows.first]
        moved = (np.hypot(mean - old_mean, sd - old_sd) / or_one(old_sd)).max(axis=1)
    else:
        precision, natural = opening_sites(family, rows.y, mean, variance, power)
        moved = np.full(len(mean), _UNMEASURED)
    precision, natural, constant = refit_sites(
        family, rows.y, power, (mean, variance), (precision, natural), damping[:, None]
    )
    copies = rows if rows.weight is None else replace(rows, weight=np.maximum(rows.weight, 1.0))
    sites = sites_of(designs, copies, family, precision[None], natural[None], constant)
    return sites, [(rows.first, np.array([precision, natural, mean, sd]), moved)]


def laplace_sites(family: Family, y: Any, mean: Array, power: Any) -> tuple[Array, Array]:
    """The precision and the natural mean that an expansion about `mean` implies."""
    _, slope, curvature = family.terms(y, mean[None], True)
    assert curvature is not None
    return power * curvature[0], power * (curvature[0] * mean - slope[0])


def cavity(marginal: tuple[Array, Array], sites: tuple[Array, Array]) -> tuple[Array, Array]:
    """The mean and variance of η without its row's site."""
    (mean, variance), (precision, natural) = marginal, sites
    remaining = np.maximum(1 - precision * variance, 1e-12)
    return (mean - natural * variance) / remaining, variance / remaining


def refit_sites(
    family: Tiltable,
    y: Any,
    power: Any,
    marginal: tuple[Array, Array],
    sites: tuple[Array, Array],
    damping: Any,
) -> tuple[Array, Array, Array]:
    """Each site's new natural parameters, and the log of the factor that gives it its true mass."""
    (precision, natural), (cavity_mean, cavity_variance) = sites, cavity(marginal, sites)
    log_mass, slope, curvature = family.tilted(y, cavity_mean, cavity_variance, power)
    curvature = np.maximum(curvature, 0.0)  # an outlier's site matches the mean alone
    narrowing = np.maximum(1 - curvature * cavity_variance, 1e-12)
    precision = precision + damping * (curvature / narrowing - precision)
    natural = natural + damping * ((slope + cavity_mean * curvature) / narrowing - natural)
    widening = 1 + precision * cavity_variance
    overlap = natural * (natural * cavity_variance + 2 * cavity_mean) - precision * cavity_mean**2
    return precision, natural, log_mass + (np.log(widening) - overlap / widening) / 2


def opening_sites(
    family: Family, y: Any, mean: Matrix, variance: Matrix, power: Any
) -> tuple[Matrix, Matrix]:
    """Laplace's, held to leave a cavity: those that gave `variance` may differ."""
    precision, natural = laplace_sites(family, y, mean, power)
    slope, precision = precision * mean - natural, np.minimum(precision, 0.95 / variance)
    most = 4 * np.sqrt(1 / variance - precision)
    return precision, precision * mean - np.clip(slope, -most, most)
