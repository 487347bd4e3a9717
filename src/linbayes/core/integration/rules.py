"""Quadrature rules for the mean of a function of a Gaussian or a chi-square variable."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise, product

import numpy as np
from scipy.special import gammaincinv, ndtr

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.integration.points import normal_points

_REACH = 7.5  # in sds; a Gaussian has 6e-14 of its mass further out

_NODES_BY_DIMENSION = (1, 11, 7, 5)  # on each axis of a Gauss-Hermite product rule


@cache
def hermite(n: int) -> tuple[Vector, Vector]:
    """Return the n Gauss-Hermite nodes and weights for a mean over N(0, 1)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(n)
    return nodes, weights / weights.sum()


def moved_hermite(n: int, sd: Vector, centre: Vector, width: Vector) -> tuple[Matrix, Matrix]:
    """Return nodes u and log weights for E f(u), with u ~ N(0, sd²), by adaptive Gauss-Hermite.

    The rule suits an f whose product with that density is close to a Gaussian of mean `centre` and
    sd `width`. The arguments have one value for each row, and the results have shape (n, rows).
    """
    nodes, weights = (values[:, None] for values in hermite(n))
    offsets = centre + width * nodes
    return offsets, np.log(weights) + np.log(width / sd) + (nodes**2 - (offsets / sd) ** 2) / 2


def sinh_rule(n: int, sd: Vector, centre: Vector, width: Vector) -> tuple[Matrix, Matrix]:
    """Return nodes u and log weights for E f(u), with u ~ N(0, sd²), where f has a sharp feature.

    This is the trapezium rule in t, where u = centre + width sinh(t). Its nodes are close together
    at the feature, and spread out to cover the Gaussian. The results have shape (n, rows).
    """
    low = np.arcsinh(np.minimum((-_REACH * sd - centre) / width, -_REACH))
    high = np.arcsinh(np.maximum((_REACH * sd - centre) / width, _REACH))
    step = (high - low) / (n - 1)
    exp_t = np.exp(low + step * np.arange(n)[:, None])
    offsets = centre + width * (exp_t - 1 / exp_t) / 2
    # This is du = width cosh(t) dt, times the Gaussian's constant.
    spacing = (exp_t + 1 / exp_t) * (step * width / sd / math.sqrt(8 * math.pi))
    return offsets, np.log(spacing) - (offsets / sd) ** 2 / 2


@cache
def _legendre(n: int) -> tuple[Matrix, Matrix]:
    """Return columns of the n Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(n)
    return (nodes[:, None] + 1) / 2, weights[:, None] / 2


def split_rule(
    n: int, sd: Vector, centre: Vector, width: Vector, cuts: Sequence[Vector]
) -> tuple[Matrix, Matrix]:
    """Return what `sinh_rule` does, for an f that has corners at the rising `cuts`.

    Each stretch of t between them has a Gauss-Legendre rule of n nodes.
    """
    first = np.arcsinh((-_REACH * sd - np.maximum(centre, 0.0)) / width)
    last = np.arcsinh((_REACH * sd - np.minimum(centre, 0.0)) / width)
    corners = (np.clip(np.arcsinh((cut - centre) / width), first, last) for cut in cuts)
    nodes, weights = _legendre(n)
    stretches = list(pairwise([first, *corners, last]))
    t = np.vstack([low + (high - low) * nodes for low, high in stretches])
    steps = np.vstack([(high - low) * weights for low, high in stretches])
    offsets = centre + width * np.sinh(t)
    spacing = steps * np.cosh(t) * (width / sd / math.sqrt(math.tau))
    return offsets, np.log(spacing + 1e-300) - (offsets / sd) ** 2 / 2


@cache
def chi_square(dof: float) -> tuple[Vector, Vector]:
    """Return a few nodes and weights for χ² / dof: its quantiles at the Gauss-Hermite nodes.

    The more degrees of freedom, the narrower it is. Each rule holds a tail of 1e-9 to about 1e-4.
    """
    nodes, weights = hermite(2 if dof > 20_000 else 3 if dof > 3000 else 5)
    return 2 * gammaincinv(dof / 2, ndtr(nodes)) / dof, weights


@cache
def normal_rule(size: int) -> tuple[Matrix, Vector]:
    """Return points, by row, and weights for an average over this many standard normals.

    It is a Gauss-Hermite product rule in a few dimensions, and quasi-random points in more.
    """
    if size >= len(_NODES_BY_DIMENSION):
        points = normal_points(128, size)
        return points, np.full(len(points), 1 / len(points))
    nodes, axis_weights = hermite(_NODES_BY_DIMENSION[size])
    points = np.array(list(product(nodes, repeat=size))).reshape(len(nodes) ** size, size)
    weights = np.array(list(map(math.prod, product(axis_weights, repeat=size))), float)
    matters = weights > (1e-4 if size > 1 else 0)  # which drops the corners
    return points[matters], weights[matters] / weights[matters].sum()
