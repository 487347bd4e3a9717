"""The further modes of the hyperparameters' posterior that the terms' own priors call for.

A term's hyperprior may have a second component, far from the first in θ, as that of a series which
may be a random walk has. The posterior then has a separate part for each set of terms that are in
their second components, and each part needs a search of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import FromValues, Mode, maximise
from linbayes.core.latent.problem import HyperparameterDensity

_FEW_NODES = 100  # a problem that can afford fewer is searched only where a term favours it
_NEGLIGIBLE = 9.0  # a fall in the log of a part's mass


def may_wander(problem: HyperparameterDensity, point: Vector) -> bool:
    """Say whether some term's second component may have mass, if the first has its mode here.

    The point must end with θ, whatever comes before that.
    """
    theta = point[len(point) - len(problem.prior.is_sd) :]
    return any(prior.favours_other_mode(theta[place]) for prior, place in problem.prior.groups)


def other_modes(problem: HyperparameterDensity, mode: Mode) -> Iterator[Mode]:
    """Yield the modes that have any mass, besides `mode`, where every term is in its first part."""
    (theta,) = problem.theta(mode.point[None])
    offers = [
        (place, starts)
        for prior, place in problem.prior.groups
        if (starts := prior.other_starts(theta[place]))
    ]
    if not offers:
        return
    if problem.most_nodes < _FEW_NODES and not may_wander(problem, mode.point):
        return
    least = _log_mass(problem, mode) - _NEGLIGIBLE
    spacing = min(max(1 / math.sqrt(problem.n), 0.02), 0.2)
    for count in range(1, len(offers) + 1):
        for chosen in combinations(offers, count):
            points = _starting_points(problem, mode.point, chosen)
            heights = np.fmax(problem.log_density(points), -np.inf)
            search = FromValues(problem.log_density, spacing)
            best = maximise(search, points[heights.argmax()], 0.02, spacing / 2)
            if _log_mass(problem, best) > least:
                yield best


def _starting_points(
    problem: HyperparameterDensity, point: Vector, offers: Sequence[tuple[slice, list[Vector]]]
) -> Matrix:
    """Return copies of a point, with each term's first start in the first, and so on."""
    points = np.tile(point, (max(len(starts) for _, starts in offers), 1))
    theta = problem.theta(points)  # a view
    for place, starts in offers:
        theta[:, place] = np.resize(starts, theta[:, place].shape)
    return points


def _log_mass(problem: HyperparameterDensity, mode: Mode) -> float:
    """Return the log of the integral around a mode, by Laplace's method."""
    (height,) = problem.log_density(mode.point[None])
    axes = Proposal.around(mode, problem.is_sd).axes
    return float(height + np.linalg.slogdet(math.sqrt(math.tau) * axes)[1])
