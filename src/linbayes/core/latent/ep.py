"""Expectation propagation (Minka, 2001) for a family of one predictor, with parallel updates.

Each row has a Gaussian site exp(natural η - precision η² / 2). A pass replaces every site by the
one that gives η the mean and variance of the tilted distribution, which is the cavity times the
row's likelihood. Arrays are (nodes, rows).

A row of weight w is w identical sites, or one site for the likelihood to the power w if w < 1.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from linbayes.common.arrays import Array, Matrix, Vector, or_one
from linbayes.core.factors.protocol import Gaussians
from linbayes.core.families.family import Family, Tiltable
from linbayes.core.latent.designs import Designs
from linbayes.core.latent.rows import LatentRows, sites_of
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.summaries.blocks import Block
from linbayes.parallel.progress import report_step

TOLERANCE = 1e-3  # for the last change in any row's η, in its sds; what it leaves is smaller still
_MOST_GAIN = 50.0  # in log density over Laplace's, beyond what the best node gains
# Of a row's precision that is its own site's. An estimate near 1 could leave the cavity improper,
# and a site that strong hardly depends on its cavity.
_MOST_ESTIMATED_SHARE = 0.9
_MOST_PASSES = 200
_UNMEASURED = 1e100  # the change in a first pass, which has nothing to compare with


def propagate(
    rows: LatentRows,
    family: Family,
    start: Solution,
    log_prior: Vector,
    tolerance: float = TOLERANCE,
) -> Solution:
    """Refine a Laplace approximation until no row's η moves by `tolerance` of its sd.

    Nodes that `log_prior` leaves no weight needn't converge. One that diverges gets no mass.
    """
    solution, row_sites = start, start.row_sites
    n_nodes = len(log_prior)
    damping, last_change = np.ones(n_nodes), np.full(n_nodes, np.inf)
    laplace, lost = start.log_mass + log_prior, np.zeros(n_nodes, dtype=bool)
    best = np.fmax(laplace, -np.inf).argmax()
    for _ in range(_MOST_PASSES):
        report_step("Refining the posterior")
        sites, tiles = rows.total(
            n_nodes, partial(_sweep, family, solution.gaussians, row_sites, damping)
        )
        change = np.max([moved for _, _, moved in tiles], axis=0) / damping
        row_sites = {first: state for first, state, _ in tiles}
        # A pass measures what the one before it changed. Its own change is smaller in proportion.
        rate = np.where(
            last_change < _UNMEASURED, np.clip(change / or_one(last_change), 0.1, 1.0), 1.0
        )
        solution = sites.solved(rows.designs.structure, start.factor.roots)
        weighted_change = change * rate
        if n_nodes > 1:
            logs = solution.log_mass + log_prior
            # A far node can diverge, and must not then take the weight from the others.
            gain = logs - laplace - (logs - laplace)[best]
            lost |= ~(gain <= _MOST_GAIN + (laplace[best] - laplace) / 2)
            lost[best], logs[lost] = False, -np.inf
            weighted_change = np.where(lost, 0.0, weighted_change) * np.exp((logs - logs.max()) / 2)
        if weighted_change.max() < tolerance:
            break
        # Rows that share a level overshoot together, and shorter steps cure that.
        damping = np.minimum(np.where(change > last_change, 0.6, 1.1) * damping, 1.0)
        damping, last_change = np.maximum(damping, 0.02), change
    log_mass, converged = (
        np.where(lost, -np.inf, solution.log_mass),
        weighted_change < 30 * tolerance,
    )
    return replace(
        solution, log_mass=log_mass, converged=converged, history=start.history, row_sites=row_sites
    )


def _sweep(
    family: Family,
    gaussians: Gaussians,
    row_sites: Mapping[int, Array],
    damping: Vector,
    designs: Designs,
    rows: Block,
) -> tuple[Sites, list[tuple[int, Array, Vector]]]:
    """Update the sites of one tile, and return their sum.

    The list has one item: the tile's first row, its state for the next pass, and by node the most
    that any η has moved since the last pass, in its sds.
    """
    mean, variance = designs.eta(rows, gaussians.mean)[0], gaussians.variances(rows)
    power = 1.0 if rows.weight is None else np.minimum(rows.weight, 1.0)
    sd = np.sqrt(variance)
    if rows.first in row_sites:
        precision, natural, old_mean, old_sd = row_sites[rows.first]
        if designs.structure.estimates_variances:
            variance = variance / np.maximum(variance * precision / _MOST_ESTIMATED_SHARE, 1.0)
        moved = (np.hypot(mean - old_mean, sd - old_sd) / or_one(old_sd)).max(axis=1)
    else:
        precision, natural = opening_sites(family, rows.y, mean, variance, power)
        moved = np.full(len(mean), _UNMEASURED)
    precision, natural, constant = refit_sites(
        cast(Tiltable, family),
        rows.y,
        power,
        (mean, variance),
        (precision, natural),
        damping[:, None],
    )
    copies = rows if rows.weight is None else replace(rows, weight=np.maximum(rows.weight, 1.0))
    sites = sites_of(designs, copies, family, precision[None], natural[None], constant)
    return sites, [(rows.first, np.array([precision, natural, mean, sd]), moved)]


def laplace_sites(
    family: Family, y: Array, mean: Array, power: Vector | float
) -> tuple[Array, Array]:
    """Return the precision and the natural mean of the loss's expansion about `mean`."""
    _, slope, curvature = family.terms(y, mean[None], True)
    assert curvature is not None
    return power * curvature[0], power * (curvature[0] * mean - slope[0])


def cavity(marginal: tuple[Array, Array], sites: tuple[Array, Array]) -> tuple[Array, Array]:
    """Remove each row's site from the marginal of its η, and return the mean and the variance.

    This is the cavity distribution: 1 / v = 1 / variance - precision.
    """
    (mean, variance), (precision, natural) = marginal, sites
    remaining = np.maximum(1 - precision * variance, 1e-12)
    return (mean - natural * variance) / remaining, variance / remaining


def refit_sites(
    family: Tiltable,
    y: Array,
    power: Vector | float,
    marginal: tuple[Array, Array],
    sites: tuple[Array, Array],
    damping: Array | float,
) -> tuple[Array, Array, Array]:
    """Return each site's new precision and natural mean, and the log of its normalising factor.

    Let a and -b be the first two derivatives of the tilted log mass in the cavity's mean m, and v
    the cavity's variance. The matching site has the precision b / (1 - bv) and the natural mean (a
    + mb) / (1 - bv). Each site moves the share `damping` of the way there.
    """
    precision, natural = sites
    cavity_mean, cavity_variance = cavity(marginal, sites)
    log_mass, slope, curvature = family.tilted(y, cavity_mean, cavity_variance, power)
    curvature = np.maximum(curvature, 0.0)  # an outlier's site matches the mean alone
    narrowing = np.maximum(1 - curvature * cavity_variance, 1e-12)
    precision = precision + damping * (curvature / narrowing - precision)
    natural = natural + damping * ((slope + cavity_mean * curvature) / narrowing - natural)
    widening = 1 + precision * cavity_variance
    overlap = natural * (natural * cavity_variance + 2 * cavity_mean) - precision * cavity_mean**2
    return precision, natural, log_mass + (np.log(widening) - overlap / widening) / 2


def opening_sites(
    family: Family, y: Array, mean: Matrix, variance: Matrix, power: Vector | float
) -> tuple[Matrix, Matrix]:
    """Return Laplace's sites, limited so that each leaves a proper cavity near its marginal.

    The limit is needed because the sites that gave `variance` may differ from these.
    """
    precision, natural = laplace_sites(family, y, mean, power)
    slope, precision = precision * mean - natural, np.minimum(precision, 0.95 / variance)
    most = 4 * np.sqrt(1 / variance - precision)
    return precision, precision * mean - np.clip(slope, -most, most)
