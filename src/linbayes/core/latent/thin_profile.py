"""Maximum likelihood where each level, or each point of a path, has a few binary or count rows.

Laplace's approximation makes the sd of such levels too small, and the slopes with it. Its maximum
is lme4's estimate, so that stays unless a better integral moves it by much of a standard error.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.core.families.family import Tiltable
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import Mode
from linbayes.core.latent import ep
from linbayes.core.latent.family_scales import FamilyScales, conditionals_of
from linbayes.core.latent.level_quadrature import Rule, integrate_levels
from linbayes.core.latent.profile import Profile
from linbayes.core.latent.sites import Solution
from linbayes.core.latent.thin_levels import (
    QUADRATURE,
    ByQuadrature,
    InnermostLevels,
    innermost_of,
    innermost_variances,
    needs_averaging,
    refuse_other_thin_groupings,
)
from linbayes.core.latent.thin_paths import require_rows_along_paths
from linbayes.core.linalg.arrays import Matrix, Vector
from linbayes.errors import InputError

# Biases, in standard errors: the estimate that calls for a closer look, and the most that may stay.
_SUSPECT, _TOLERATED = 0.2, 0.75
_MOST_EFFECTS = 2  # of a level, for which a product of Hermite rules is small
_MOST_ROUNDS = 40
_FEWEST_POINTS = 100  # of a path, below which its scales' errors dwarf the bias
_STEP = 0.25  # of differences, in standard errors


@dataclass(frozen=True, kw_only=True)
class ThinProfile(Profile, ByQuadrature):
    """The likelihood of the scales, with the innermost levels integrated by quadrature."""

    averages: bool  # over the effects of a second thin grouping, in place of their mode

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = 0.0,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        family = self.family.at(self.dispersions(points)[:, None])
        solution, settled = self.first_guess(points), math.sqrt(self.gain * (1 + self.n / 100))
        for _ in range(_MOST_ROUNDS):
            before = solution.log_mass
            solution = integrate_levels(
                self.rows, family, self.rule, solution, rest, averages=self.averages
            )
            if not (np.abs(solution.log_mass - before) > settled)[solution.converged].any():
                break
        return solution


@dataclass(frozen=True, kw_only=True)
class PathProfile(Profile):
    """The likelihood of the scales by expectation propagation, as a path's points are linked."""

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = 0.0,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        tight = min(ep.TOLERANCE, self.gain**0.25)
        return FamilyScales.solve(self, points, rest, ep_tolerance=tight)


def closer_maximum(problem: Profile, mode: Mode) -> tuple[Profile, Mode]:
    """Return the maximum of a better integral, or this one of Laplace's if it is close enough."""
    innermost = problem.structure.innermost
    if innermost is None or not problem.family.response.whole:
        return problem, mode
    require_rows_along_paths(problem, mode)
    along_path = problem.layout.groups[innermost].timeline is not None
    closer = _by_propagation(problem) if along_path else _by_quadrature(problem, mode)
    if closer is None:
        return problem, mode
    # Along axes of one standard error each, the gradient is Newton's step.
    moves = _STEP * Proposal.around(mode, problem.is_sd).axes.T
    rough = replace(closer, gain=1e-6)
    up, down = np.split(rough.log_density(mode.point + np.vstack([moves, -moves])), 2)
    if np.linalg.norm(up - down) / (2 * _STEP) > _TOLERATED:
        problem, mode = closer.maximum(mode.point)
        node = conditionals_of(problem.solve(mode.point[None], np.zeros(1)))
        refuse_other_thin_groupings(problem, node)
    return problem, mode


def _by_propagation(problem: Profile) -> Profile | None:
    if (
        not isinstance(problem.family, Tiltable)
        or problem.structure.n_innermost_levels < _FEWEST_POINTS
    ):
        return None
    return problem.as_kind(PathProfile, method="ep")


def _by_quadrature(problem: Profile, mode: Mode) -> Profile | None:
    innermost = innermost_of(problem)
    grouping = problem.layout.groups[innermost]
    node = conditionals_of(problem.solve(mode.point[None], np.zeros(1)))
    levels = InnermostLevels.of(problem, node, innermost, innermost_variances(node, innermost))
    if len(grouping.terms) > _MOST_EFFECTS and levels.misleads("corrected"):
        raise InputError(
            f"Each level of {grouping.name} has {len(grouping.terms)} effects and too few rows "
            "for them, so Laplace's approximation would make their sds and the slopes too small. "
            'Use the Bayesian model, or fewer varying slopes. errors="classical" gives that '
            "approximation all the same."
        )
    averages = needs_averaging(problem, node)
    if len(grouping.terms) > _MOST_EFFECTS or not (averages or levels.bias("corrected") > _SUSPECT):
        return None
    rule = Rule.of(len(grouping.terms), 1.3 * math.sqrt(np.quantile(levels.variances, 0.9)))
    return problem.as_kind(ThinProfile, method=QUADRATURE, rule=rule, averages=averages)
