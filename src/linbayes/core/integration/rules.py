"""Nodes and log weights for averages over a Gaussian, as offsets from its mean."""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from scipy.special import gammaincinv, ndtr

from linbayes.core.linalg.arrays import Matrix, Vector

_REACH = 7.5  # sds


@cache
def hermite(n: int) -> tuple[Vector, Vector]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(n)
    return nodes, weights / weights.sum()


def moved_hermite(n: int, sd: Vector, centre: Vector, width: Vector) -> tuple[Matrix, Matrix]:
    """For an integrand that is close to a Gaussian of this centre and width. Nodes run by row."""
    nodes, weights = (each[:, None] for each in hermite(n))
    offsets = centre + width * nodes
    return offsets, np.log(weights) + np.log(width / sd) + (nodes**2 - (offsets / sd) ** 2) / 2


def sinh_rule(n: int, sd: Vector, centre: Vector, width: Vector) -> tuple[Matrix, Matrix]:
    """For a sharp feature under a wide Gaussian: even steps in asinh((offset - centre) / width)."""
    low = np.arcsinh(np.minimum((-_REACH * sd - centre) / width, -_REACH))
    high = np.arcsinh(np.maximum((_REACH * sd - centre) / width, _REACH))
    step = (high - low) / (n - 1)
    growth = np.exp(low + step * np.arange(n)[:, None])
    offsets = centre + width * (growth - 1 / growth) / 2
    spacing = (growth + 1 / growth) * (step * width / sd / math.sqrt(8 * math.pi))
    return offsets, np.log(spacing) - (offsets / sd) ** 2 / 2


@cache
def chi_square(dof: float) -> tuple[Vector, Vector]:
    """Five values of χ² / dof and their weights."""
    nodes, weights = hermite(5)
    return 2 * gammaincinv(dof / 2, ndtr(nodes)) / dof, weights
