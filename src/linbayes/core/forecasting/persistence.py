"""This module finds how far a total's errors persist, and what that adds to its variance.

A slow change that many series share is too slight for any one of them to follow. Each one's errors
then look independent from step to step, while their sum stays on one side of 0. So that sum is
taken for white noise plus an AR(1) process, whose share of the variance and whose memory are
averaged over a small grid.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import softmax

from linbayes.common.arrays import Matrix, Vector

# The grid, whose points are equally probable beforehand: half of them have no persistence. Where
# a year has m steps, a memory is in units of √m steps.
_SHARES, _MEMORIES = (0.0, 0.0, 0.0, 0.0, 0.05, 0.15, 0.3, 0.5), (1.0, 4.0, 16.0)


def variance_ratios(errors: Vector, responses: Vector, steps_a_year: float) -> Vector:
    """Return the mean square of Σₖ responses[j - k] u[k] for each j, over that for white noise.

    The u are the errors that will follow these, and that noise has a variance of 1. `responses` are
    what a unit error adds to that of the forecast, at once and at each later step.
    """
    shares, memories = (grid.ravel() for grid in np.meshgrid(_SHARES, _MEMORIES))
    kept = np.exp(-1 / (memories * math.sqrt(max(steps_a_year, 1.0))))
    weights, scales, last_squares = _filtered(errors, shares, kept)
    # With f[j] = Σₖ responses[k] φ^(j - k), the AR(1) process adds Σ (2 responses f - responses²)
    # if it starts as usual, and its last state's excess over that reaches the forecast as φ f.
    faded: Matrix = np.tile(responses[:, None], len(kept))
    for step in range(1, len(responses)):
        faded[step] += kept * faded[step - 1]
    squares = responses[:, None] ** 2
    usual = np.cumsum(squares + 2 * shares * (responses[:, None] * faded - squares), axis=0)
    moments = scales * usual + (last_squares - scales * shares) * (kept * faded) ** 2
    return np.asarray(moments @ weights / np.cumsum(responses**2))


def _filtered(errors: Vector, shares: Vector, kept: Vector) -> tuple[Vector, Vector, Vector]:
    """Run Kalman's filter at each point of the grid.

    Return the points' posterior weights, their estimates of the errors' variance, and the mean
    square of the last state.
    """
    mean, squares, logs = np.zeros((3, len(shares)))
    variance = shares
    for error in errors.tolist():
        mean, variance = kept * mean, shares + kept**2 * (variance - shares)
        whole, miss = variance + 1 - shares, error - mean
        squares, logs = squares + miss**2 / whole, logs + np.log(whole)
        mean, variance = mean + variance / whole * miss, variance * (1 - shares) / whole
    scales = squares / len(errors)
    weights = softmax(-(logs + len(errors) * np.log(scales)) / 2)
    return weights, scales, mean**2 + scales * variance
