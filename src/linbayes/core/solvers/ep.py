"""Expectation propagation for a family of one score, all sites updated at once in each pass.

A row of weight w is w identical sites, or one site for the likelihood to the power w if w < 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.fits.logistic import Normal
from linbayes.core.linalg.arrays import Array, Matrix, Vector, affine, dense, row_squares
from linbayes.core.linalg.factor import damped_cholesky, invert, log_determinant
from linbayes.core.summaries.blocks import Block, Source

_TOLERANCE = 1e-3  # for the last change, in posterior sds; what it leaves is smaller still
_MOST_PASSES = 300

_Sites = dict[int, Matrix]
"""For each block, by its first row: the precision and the pull of each row's site."""


@dataclass(frozen=True)
class _Sweep:
    precision: Matrix
    pull: Vector
    log_scale: float
    sites: _Sites

    def merge(self, other: _Sweep) -> _Sweep:
        return _Sweep(
            self.precision + other.precision,
            self.pull + other.pull,
            self.log_scale + other.log_scale,
            self.sites | other.sites,
        )


def propagate(
    family: Family, source: Source, centre: Vector, prior: Normal, mode: Vector, factor: Matrix
) -> tuple[Vector, Matrix, float] | None:
    """From the Laplace fit to the mean, Hessian factor and log evidence. None if it won't settle.

    Coordinates are those in which the prior is standard normal.
    """
    rows = source.numbered().map(partial(_in_prior_coordinates, centre, prior)).kept()
    mean, damping, last = mode, 1.0, math.inf
    sites: _Sites = {}
    inverse = invert(factor)
    for _ in range(_MOST_PASSES):
        sweep = rows.fold(partial(_sweep, family, mean, inverse, sites, damping), _Sweep.merge)
        sites = sweep.sites
        sweep.precision.flat[:: len(mean) + 1] += 1.0
        stretch = inverse.T @ sweep.precision @ inverse - np.eye(len(mean))
        factor = damped_cholesky(sweep.precision)
        inverse = invert(factor)
        before, mean = mean, inverse @ (sweep.pull @ inverse)
        move = factor @ (mean - before)
        change = math.sqrt(move @ move + np.vdot(stretch, stretch)) / damping
        if change < _TOLERANCE:
            return (
                mean,
                factor,
                sweep.log_scale + (float(sweep.pull @ mean) - log_determinant(factor)) / 2,
            )
        # Rows that share a rare column overshoot together, and shorter steps cure that.
        damping = max(damping / 2, 0.02) if change > last else min(damping * 1.1, 1.0)
        last = change
    return None


def _in_prior_coordinates(centre: Vector, prior: Normal, block: Block) -> Block:
    """Each row's score is x[0] + x[1:] @ point."""
    rows = affine(dense(block.read()), centre, np.column_stack([prior.mean, prior.root]))
    rows[:, 0] = block.plus_offset(rows[:, 0])
    return Block(np.asfortranarray(rows), block.y, block.weight, first=block.first)


def _sweep(
    family: Family, point: Vector, inverse: Matrix, sites: _Sites, damping: float, block: Block
) -> _Sweep:
    offset, z = block.x[:, 0], block.x[:, 1:]
    mean, variance = z @ point + offset, row_squares(z @ inverse)
    power, copies = powers_and_copies(block)
    if block.first in sites:
        precision, pull = sites[block.first]
    else:
        precision, pull = laplace_sites(family, block.y, mean, power)
    precision, pull, log_scale = refit_sites(
        family, block.y, power, (mean, variance), (precision, pull), damping
    )
    return _Sweep(
        (z.T * (copies * precision)) @ z,
        (copies * (pull - precision * offset)) @ z,
        float(copies @ (log_scale + offset * (pull - precision * offset / 2))),
        {block.first: np.array([precision, pull])},
    )


def powers_and_copies(block: Block) -> tuple[Vector | float, Vector]:
    if block.weight is None:
        return 1.0, np.ones(len(block))
    return np.minimum(block.weight, 1.0), np.maximum(block.weight, 1.0)


def laplace_sites(family: Family, y: Any, mean: Array, power: Any) -> tuple[Array, Array]:
    """The precision and the pull that an expansion about `mean` implies."""
    _, slope, curvature = family.terms(y, mean[None], True)
    assert curvature is not None
    return power * curvature[0], power * (curvature[0] * mean - slope[0])


def cavity(marginal: tuple[Array, Array], sites: tuple[Array, Array]) -> tuple[Array, Array]:
    """The mean and variance of a score without its row's site."""
    (mean, variance), (precision, pull) = marginal, sites
    remaining = np.maximum(1 - precision * variance, 1e-12)
    return (mean - pull * variance) / remaining, variance / remaining


def refit_sites(
    family: Family,
    y: Any,
    power: Any,
    marginal: tuple[Array, Array],
    sites: tuple[Array, Array],
    damping: Any,
) -> tuple[Array, Array, Array]:
    """Each site's new precision and pull, and the log of the factor that gives it its true mass."""
    (precision, pull), (cavity_mean, cavity_variance) = sites, cavity(marginal, sites)
    log_mass, slope, bend = family.tilted(y, cavity_mean, cavity_variance, power)
    bend = np.maximum(bend, 0.0)  # an outlier's site matches the mean alone
    narrowing = np.maximum(1 - bend * cavity_variance, 1e-12)
    precision = precision + damping * (bend / narrowing - precision)
    pull = pull + damping * ((slope + cavity_mean * bend) / narrowing - pull)
    widening = 1 + precision * cavity_variance
    overlap = pull * (pull * cavity_variance + 2 * cavity_mean) - precision * cavity_mean**2
    return precision, pull, log_mass + (np.log(widening) - overlap / widening) / 2


def opening_sites(
    family: Family, y: Any, mean: Matrix, variance: Matrix, power: Any
) -> tuple[Matrix, Matrix]:
    """Laplace's, held to leave a cavity: those that gave `variance` may differ."""
    precision, pull = laplace_sites(family, y, mean, power)
    slope, precision = precision * mean - pull, np.minimum(precision, 0.95 / variance)
    most = 4 * np.sqrt(1 / variance - precision)
    return precision, precision * mean - np.clip(slope, -most, most)
