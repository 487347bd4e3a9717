"""Expectation propagation for two classes, all sites updated at once in each pass.

A row of weight w is w identical sites, or one site for the likelihood to the power w if w < 1.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit

from linbayes.core.arrays import Matrix, Vector, dense, row_squares
from linbayes.core.blocks import Block, Source
from linbayes.core.factor import damped_cholesky, invert, log_determinant
from linbayes.core.logistic.fit import Gaussian
from linbayes.core.logistic.quadrature import log_mean_power, log_mean_sigmoid

_TOLERANCE = 1e-3  # for the last change, in posterior sds; what it leaves is smaller still
_MOST_PASSES = 300

Sites = dict[int, Matrix]
"""For each block, by its first row: the precision and the pull of each row's site."""


@dataclass(frozen=True)
class _Sweep:
    precision: Matrix
    pull: Vector
    log_scale: float
    sites: Sites

    def merge(self, other: _Sweep) -> _Sweep:
        return _Sweep(
            self.precision + other.precision,
            self.pull + other.pull,
            self.log_scale + other.log_scale,
            self.sites | other.sites,
        )


def propagate(
    source: Source, centre: Vector, prior: Gaussian, mode: Vector, factor: Matrix
) -> tuple[Vector, Matrix, float] | None:
    """From the Laplace fit to the mean, Hessian factor and log evidence. None if it won't settle.

    Coordinates are those in which the prior is standard normal.
    """
    signed = source.numbered().map(partial(_signed_rows, centre, prior)).kept()
    mean, damping, last = mode, 1.0, math.inf
    sites: Sites = {}
    inverse = invert(factor)
    for _ in range(_MOST_PASSES):
        sweep = signed.fold(partial(_sweep, mean, inverse, sites, damping), _Sweep.merge)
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


def _signed_rows(centre: Vector, prior: Gaussian, block: Block) -> Block:
    """Rows z and offsets y such that each row's likelihood is σ(z @ point + y)."""
    sign = 2.0 * block.y - 1.0
    coefficients = np.column_stack([prior.mean, prior.root])
    rows = ((dense(block.read()) - centre) @ coefficients[1:] + coefficients[0]) * sign[:, None]
    return Block(np.ascontiguousarray(rows[:, 1:]), rows[:, 0], block.weight, first=block.first)


def _sweep(point: Vector, inverse: Matrix, sites: Sites, damping: float, block: Block) -> _Sweep:
    z, offset = block.x, block.y
    mean, variance = z @ point + offset, row_squares(z @ inverse)
    power = 1.0 if block.weight is None else np.minimum(block.weight, 1.0)
    copies = np.ones(len(z)) if block.weight is None else np.maximum(block.weight, 1.0)
    if block.first in sites:
        precision, pull = sites[block.first]
    else:  # the sites that the Laplace approximation implies
        wrong = power * expit(-mean)
        precision = wrong * expit(mean)
        pull = wrong + precision * mean
    remaining = np.maximum(1 - precision * variance, 1e-12)
    cavity_mean, cavity_variance = (mean - pull * variance) / remaining, variance / remaining
    tilted = log_mean_sigmoid(cavity_mean, cavity_variance, rough=True)
    if isinstance(power, np.ndarray) and (part := power < 1).any():
        tilted[:, part] = log_mean_power(cavity_mean[part], cavity_variance[part], power[part])
    log_mass, slope, bend = tilted
    narrowing = np.maximum(1 - bend * cavity_variance, 1e-12)
    precision_step = np.maximum(bend, 0.0) / narrowing - precision
    pull_step = (slope + cavity_mean * bend) / narrowing - pull
    precision, pull = precision + damping * precision_step, pull + damping * pull_step

    widening = 1 + precision * cavity_variance
    overlap = (
        pull * (pull * cavity_variance + 2 * cavity_mean) - precision * cavity_mean**2
    ) / widening
    at_offset = offset * (pull - precision * offset / 2)
    log_scale = copies @ (log_mass + (np.log(widening) - overlap) / 2 + at_offset)
    return _Sweep(
        (z.T * (copies * precision)) @ z,
        (copies * (pull - precision * offset)) @ z,
        float(log_scale),
        {block.first: np.array([precision, pull])},
    )
