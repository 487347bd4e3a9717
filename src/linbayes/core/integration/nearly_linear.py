"""Quantiles of a smooth function of a few well-known variables, from a dozen evaluations.

This is the second-order reliability method. The function is followed along its direction of
steepest ascent, as far as that direction's own quantile. Small corrections then allow for its slope
and curvature across that line.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from linbayes.common.arrays import Array, Mask, Matrix, Vector, or_one
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.several import RowGaussians, lower_roots

_STEP = 1e-4  # of the gradient's forward differences, in sds
# Limits on the function's bending, as shares of its slope along the line. Within them, a quantile
# is right to about 0.01 sd, which is better than thousands of quasi-random points give.
_MOST_ALONG = 0.5
_MOST_ACROSS = 0.2


def nearly_linear_interval(
    function: Callable[[Array], Matrix], variables: RowGaussians, tail: float
) -> tuple[Matrix, Mask]:
    """Return a function's quantiles at `tail` and 1 - `tail`, and the rows in which they hold.

    The function takes (variables, points, rows) to (points, rows). The quantiles are (2, rows).
    """
    merged = variables.merged()
    centre, covariances = np.ascontiguousarray(merged.means[0].T), merged.covariances[0]
    roots = np.ascontiguousarray(lower_roots(covariances).transpose(1, 2, 0))
    size = len(centre)
    with np.errstate(all="ignore"):  # a row that overflows is not trusted
        steps = _STEP * np.sqrt(np.einsum("rvv->vr", covariances))
        near = function(centre[:, None] + np.eye(size, size + 1, 1)[:, :, None] * steps[:, None])
        gradient = (near[1:] - near[0]) / or_one(steps)
        direction = np.einsum("vr,vjr->jr", gradient, roots)
        slope = np.sqrt((direction**2).sum(axis=0))
        direction /= slope
        along = np.einsum("vjr,jr->vr", roots, direction)
        # Householder's reflection completes the direction to an orthonormal basis.
        mirror = (along + np.copysign(1.0, direction[0]) * roots[:, 0]) / (1 + np.abs(direction[0]))
        across = roots[:, 1:] - mirror[:, None] * direction[1:]
        probes = np.concatenate([np.zeros_like(along)[:, None], across, -across], axis=1)

        ends, unlikeness = _along_line(variables, centre, gradient / slope, tail)
        is_trusted = np.ones(len(slope), dtype=bool)
        for z in ends:
            values = function((centre + z * along)[:, None] + probes)
            at_end, up, down = values[0], values[1:size], values[size:]
            bend = 2 * ((at_end - near[0]) / z - slope)  # the change in the slope on the way there
            end_slope = slope + bend
            tilt, curvatures = (((up - down) / 2) ** 2).sum(axis=0), up + down - 2 * at_end
            is_trusted &= np.abs(bend) * np.maximum(2 / np.abs(z), 1.0) <= _MOST_ALONG * slope
            # In the tails of a mixture, the spread across the line is not the usual one.
            most = _MOST_ACROSS * end_slope / (1 + 6 * unlikeness)
            is_trusted &= (tilt <= most**2) & (np.abs(curvatures).sum(axis=0) <= most)
            is_trusted &= np.abs(z) > 0.1
            # The tilt grows in proportion to z, which takes 2 / z from its factor.
            spread = (z - 2 / z) * tilt + z * (curvatures**2).sum(axis=0) / 2
            z[:] = at_end + curvatures.sum(axis=0) / 2 + spread / (2 * end_slope)
    return ends, is_trusted


def _along_line(
    variables: RowGaussians, centre: Matrix, weights: Matrix, tail: float
) -> tuple[Matrix, Vector | float]:
    """Return the two quantiles of a weighted sum of the variables, which has a variance of 1.

    With them comes the mean distance of its components' second moments from 1.
    """
    n_rows = centre.shape[1]
    if len(variables.weights) == 1:
        return np.outer([1.0, -1.0], np.full(n_rows, ndtri(tail))), 0.0
    offsets = np.einsum("crv,vr->rc", variables.means - centre.T, weights)
    squares = np.einsum("vr,crvw,wr->rc", weights, variables.covariances, weights)
    mixture = Mixture(variables.weights, offsets, squares, np.inf)
    ends = np.array(mixture.interval(1 - 2 * tail, np.zeros(n_rows)))
    return ends, np.abs(squares + offsets**2 - 1) @ variables.weights
