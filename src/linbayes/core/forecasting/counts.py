"""The filter for counts, which are negative binomial about exp(η).

After each row the state is replaced by the Gaussian of the same mean and covariance, which is
assumed density filtering. A row touches the state through η alone, so those follow from an
integral in one dimension. The filter turns with the seasons: their states then stand still, and
their loadings change instead, as those of regressors do.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import betaln, digamma, polygamma

from linbayes.common.arrays import Array, Matrix, Numbers, Vector
from linbayes.core.forecasting.regression import SHIFT
from linbayes.core.forecasting.rows import Rows
from linbayes.core.forecasting.structure import SeriesStructure, System

LEVEL_SD = 1.5  # at the start, about the log of the series' mean
_NEWTON_STEPS, _STEPS_IF_WIDE, _WIDE = 2, 7, 9.0  # the last is a variance of η, as after a shift
_LARGEST_LOG = 50.0
_NONE_YET = 0.5  # stands for a total of 0, and gives a mean of about a fifth of a count in all
_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
_LOG_WEIGHTS = (np.log(_WEIGHTS / _WEIGHTS.sum()) + _POINTS**2 / 2)[:, None]


class Filtered(NamedTuple):
    """What the filter makes of some counts. Its last state is followed by the coefficients."""

    log_densities: Matrix  # of each row given the earlier ones: (nodes, rows)
    predicted: Array  # the mean and variance of η before each row: (2, nodes, rows)
    updated: Array  # and after it
    means: Matrix
    covariance: Array


def _first_level(structure: SeriesStructure, y: Vector, offsets: Vector) -> float:
    """Return the prior mean of the first level, which is about the log of the rows' mean or odds.

    It is the mean that a flat prior would give a steady level. Centred there, the prior leaves the
    rate's own mean at that of the rows, however few their counts are.
    """
    level = digamma(max(y.sum(), _NONE_YET)) - np.log(np.exp(offsets).sum())
    if structure.intermittent:
        level -= digamma(max(len(y) - y.sum(), _NONE_YET)) - np.log(len(y))
    return float(level)


def first_level(structure: SeriesStructure, rows: Rows) -> float:
    """Return that for rows whose columns may have shifts, from those before the first."""
    y = rows.y[: max(np.count_nonzero(~rows.marked_by(SHIFT)), 1)]
    return _first_level(structure, y, np.zeros(len(y)))


def steady_variance(structure: SeriesStructure, y: Vector, values: Matrix) -> Matrix:
    """Return about the posterior variance of a level that never moved: (nodes, 1)."""
    variances = np.full((len(values), 1), polygamma(1, max(y.sum(), _NONE_YET)))
    if structure.intermittent:
        variances += polygamma(1, max(len(y) - y.sum(), _NONE_YET))
    else:
        variances += values[:, :1] ** 2 / max(len(y), 1)
    return 1 / (1 / variances + LEVEL_SD**-2)


def _tilted(y: float, total: Numbers, mean: Vector, variance: Vector) -> tuple[Vector, ...]:
    """Return log ∫ p(y | η) N(η) dη but for its binomial coefficient, and η's new two moments.

    This is Gauss-Hermite quadrature about the mode. The likelihood is exp(yη) / (1 + exp η)^total.
    That is Bernoulli's for a total of 1, and the negative binomial's for y + θ, with η less log θ.
    """
    precision = 1 / variance
    mode = mean
    if y > 1:
        weight = y * (1 - y / total)
        mode = (precision * mean + weight * np.log(y / (total - y))) / (precision + weight)
    for _ in range(_NEWTON_STEPS if variance[0] < _WIDE else _STEPS_IF_WIDE):
        share = 1 / (1 + np.exp(np.minimum(-mode, _LARGEST_LOG)))
        expected = total * share
        curvature = precision + expected * (1 - share)
        step = (y - expected - precision * (mode - mean)) / curvature
        mode = mode + step / np.sqrt(1 + step**2 / 4)  # which is never over 2
    sd = curvature**-0.5
    eta = mode + sd * _POINTS[:, None]
    logs = y * eta - total * np.logaddexp(0, eta) - precision / 2 * (eta - mean) ** 2 + _LOG_WEIGHTS
    top = logs.max(axis=0)
    masses = np.exp(logs - top)
    mass = masses.sum(axis=0)
    first, second = _POINTS @ masses / mass, _POINTS**2 @ masses / mass
    log_mass = top + np.log(mass * sd * np.sqrt(precision))
    return log_mass, mode + sd * first, np.minimum((second - first**2) / curvature, variance)


def _turned_loadings(system: System, ages: Vector) -> tuple[Matrix, Matrix]:
    """Return each row's loading in the turning frame, and the whole turn by the last row."""
    structure = system.structure
    loadings, turn = np.tile(structure.loading, (len(ages), 1)), np.eye(system.n_states)
    for part, season in zip(structure.season_parts, structure.seasons, strict=True):
        angles = season.angles(ages)
        loadings[:, part.states] = np.dstack([np.cos(angles), np.sin(angles)]).reshape(
            len(ages), -1
        )
        turn[part.states, part.states] = season.turns(ages[-1:])[0]
    return loadings, turn


def filtered_rows(system: System, rows: Rows, sds: Vector) -> Filtered:
    """Filter rows whose coefficients are all unknown, with these prior sds."""
    level = first_level(system.structure, rows)
    return filtered_counts(system, rows.steps, rows.y, np.zeros(len(rows.y)), rows.x, sds, level)


def filtered_counts(
    system: System,
    steps: Vector,
    y: Vector,
    offsets: Vector,
    x: Matrix,
    sds: Vector,
    level: float | None = None,
) -> Filtered:
    """Filter counts whose η has these offsets, and these columns with these prior sds."""
    structure, n_states = system.structure, system.n_states
    moving = structure.parts[structure.has_swings].states.stop  # the trend's and the swings'
    loadings, turn = _turned_loadings(system, steps - steps[0])
    loadings = np.hstack([loadings, x])
    width = loadings.shape[1]

    gaps, gap_of = np.unique(np.diff(steps, prepend=steps[0]), return_inverse=True)
    advances = np.zeros((len(gaps), len(system), moving, moving))
    noises, wander = np.zeros_like(advances), np.zeros((len(gaps), len(system), width))
    for states, transitions, variances in system.moves(gaps):
        if states.stop <= moving:
            advances[..., states, states] = transitions.swapaxes(0, 1)
            noises[..., states, states] = variances.swapaxes(0, 1)
        else:
            wander[..., states] = np.einsum("ngii->gni", variances)

    means, covariance = np.zeros((len(system), width)), np.zeros((len(system), width, width))
    covariance[:, :n_states, :n_states] = system.start()
    diagonal = np.einsum("nii->ni", covariance)
    diagonal[:, n_states:] = sds**2
    diagonal[:, 0] = LEVEL_SD**2
    means[:, 0] = _first_level(structure, y, offsets) if level is None else level

    size = system.values[:, 0] ** -2
    log_size = np.log(size)
    if structure.intermittent:
        log_size = np.zeros(len(system))
    by_row = np.empty((5, len(y), len(system)))
    for row, (count, loading, gap) in enumerate(zip(y.tolist(), loadings, gap_of, strict=True)):
        advance = advances[gap]
        means[:, :moving, None] = advance @ means[:, :moving, None]
        covariance[:, :moving] = advance @ covariance[:, :moving]
        corner = covariance[:, :moving, :moving] @ advance.swapaxes(1, 2) + noises[gap]
        covariance[:, :moving, :moving] = (corner + corner.swapaxes(1, 2)) / 2
        covariance[:, moving:, :moving] = covariance[:, :moving, moving:].swapaxes(1, 2)
        diagonal += wander[gap]

        with_eta = (covariance.reshape(-1, width) @ loading).reshape(-1, width)
        mean, variance = means @ loading + offsets[row], with_eta @ loading
        total = 1.0 if structure.intermittent else count + size
        log_mass, new_mean, new_variance = _tilted(count, total, mean - log_size, variance)
        new_mean += log_size
        with_eta /= variance[:, None]
        means += with_eta * (new_mean - mean)[:, None]
        with_eta *= np.sqrt(variance - new_variance)[:, None]
        covariance -= np.einsum("ni,nj->nij", with_eta, with_eta)
        by_row[:, row] = log_mass, mean, variance, new_mean, new_variance

    means[:, :n_states] = means[:, :n_states] @ turn.T
    covariance[:, :n_states] = turn @ covariance[:, :n_states]
    covariance[:, :, :n_states] = covariance[:, :, :n_states] @ turn.T
    values, value_of = np.unique(y, return_inverse=True)
    binomials = -betaln(size[:, None], values + 1) - np.log(size[:, None] + values)
    binomials *= not structure.intermittent
    by_node = by_row.swapaxes(1, 2)
    return Filtered(
        by_node[0] + binomials[:, value_of], by_node[1:3], by_node[3:], means, covariance
    )
