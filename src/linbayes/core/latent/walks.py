"""The modes of the scales' posterior at which some paths are random walks.

Half of a path's prior is on the random walk, which lies far from the other half in θ. So the
posterior has a separate part for each set of paths that walk, and each needs a search of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import FromValues, Mode, maximise
from linbayes.core.latent.problem import ScaleProblem
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.core.priors.groups import WALKS, PathPrior

_FEW_NODES = 100  # a problem that can afford fewer is searched only where a walk is plausible
_NEGLIGIBLE = 9.0  # a fall in the log of a part's mass
_SLOW_DECAY = 10.0  # over a whole series; stationary fits to random walks have about 1 to 5
_DECISIVE_DECAY = 200.0  # over all of them; a walk loses a quarter of it in log likelihood


def _paths(problem: ScaleProblem) -> Iterator[tuple[int, PathPrior]]:
    """Yield each path's prior, after the place of its correlation in a point."""
    end = int(problem.learns_dispersion)
    for predictor in problem.prior.predictors:
        end += len(predictor.dense.is_sd)
        for group in predictor.groups:
            end += len(group.is_sd)
            if isinstance(group, PathPrior):
                yield end - 1, group


def may_wander(problem: ScaleProblem, point: Vector) -> bool:
    """Tell whether some path forgets so slowly, at this point, that it could be a random walk.

    The point must end with θ, whatever comes before that.
    """
    shift = len(point) - len(problem.is_sd)
    for place, path in _paths(problem):
        decay = max(_SLOW_DECAY, _DECISIVE_DECAY / len(path.grouping.levels))
        if point[place + shift] > max(path.log_odds(decay), 0.0):
            return True
    return False


def with_path_sds(problem: ScaleProblem, points: Matrix) -> Matrix:
    """Put each path's own log sd in the place of its step's, since that sets intervals' widths."""
    points = points.copy()
    for place, path in _paths(problem):
        root = path.root(points[:, place - 1 : place + 1], 1.0, np.ones(len(points)))
        points[:, place - 1] = np.log(root.values[:, 0, 0])
    return points


def _log_mass(problem: ScaleProblem, mode: Mode, height: float) -> float:
    """Approximate the integral around a mode by Laplace's method, from its log density."""
    axes = Proposal.around(mode, problem.is_sd).axes
    return float(height + np.linalg.slogdet(math.sqrt(math.tau) * axes)[1])


def modes_with_walks(problem: ScaleProblem, mode: Mode) -> Iterator[Mode]:
    """Yield those that have any mass. At `mode`, every path is stationary."""
    if not (paths := list(_paths(problem))):
        return
    if problem.most_nodes < _FEW_NODES and not may_wander(problem, mode.point):
        return
    height = float(problem.log_density(mode.point[None])[0])
    least = _log_mass(problem, mode, height) - _NEGLIGIBLE
    spacing = min(max(1 / math.sqrt(problem.n), 0.02), 0.2)
    for count in range(1, len(paths) + 1):
        for chosen in combinations(paths, count):
            # A walk takes the same steps, or such small ones that it strays no farther.
            starts = np.tile(mode.point, (2, 1))
            for place, path in chosen:
                starts[:, place] = WALKS
                starts[1, place - 1] -= math.log(path.timeline.span) / 2
            heights = np.fmax(problem.log_density(starts), -np.inf)
            search = FromValues(problem.log_density, spacing)
            best = maximise(search, starts[heights.argmax()], 0.02, spacing / 2)
            if _log_mass(problem, best, float(problem.log_density(best.point[None])[0])) > least:
                yield best
