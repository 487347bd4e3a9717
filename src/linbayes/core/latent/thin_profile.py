"""Maximum likelihood where each level, or each time of a series, has a few binary or count rows.

Laplace's approximation makes the sd of such levels too small, and the slopes with it. Its maximum
is lme4's estimate, so that stays unless a better integral moves it by much of a standard error.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.families.family import Tiltable
from linbayes.core.fits.strategy import Approximation, Reason
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import Mode
from linbayes.core.latent import ep
from linbayes.core.latent.family_evidence import FamilyEvidence, conditionals_of
from linbayes.core.latent.level_quadrature import NormalRule, integrate_levels
from linbayes.core.latent.maximum import Maximum, find_maximum
from linbayes.core.latent.profile import Profile
from linbayes.core.latent.sites import Solution
from linbayes.core.latent.thin_levels import (
    ByQuadrature,
    InnermostLevels,
    innermost_of,
    innermost_variances,
    needs_averaging,
    refuse_other_thin_groupings,
)
from linbayes.core.latent.thin_series import require_rows_along_paths
from linbayes.errors import InputError

# Biases, in standard errors: the estimate that calls for a closer look, and the most that may stay.
_SUSPECT, _TOLERATED = 0.2, 0.75
_MOST_EFFECTS = 2  # of a level, for which a product of Hermite rules is small
_MOST_ROUNDS = 40
_FEWEST_POINTS = 100  # of a series, below which the standard errors dwarf the bias
_STEP = 0.25  # of differences, in standard errors


@dataclass(frozen=True, kw_only=True)
class ThinProfile(Profile, ByQuadrature):
    """The profile likelihood, with the innermost levels integrated by quadrature."""

    averages: bool  # over the effects of a second thin grouping, in place of their mode

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = 0.0,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        """Move the rule and the coefficients in turn, until the likelihood has settled."""
        family = self.family.at(self.dispersions(points)[:, None])
        solution = self.first_guess(points)
        settled = math.sqrt(self.gain * (1 + self.n / 100))
        for _ in range(_MOST_ROUNDS):
            before = solution.log_mass
            solution = integrate_levels(
                self.rows, family, self.rule, solution, rest, averages=self.averages
            )
            if not (np.abs(solution.log_mass - before) > settled)[solution.converged].any():
                break
        return solution


@dataclass(frozen=True, kw_only=True)
class SeriesProfile(Profile):
    """The profile likelihood by expectation propagation, as a series' times are linked."""

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = 0.0,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        tight = min(ep.TOLERANCE, self.gain**0.25)
        return FamilyEvidence.solve(self, points, rest, ep_tolerance=tight)


def closer_maximum(laplace: Maximum[Profile], integral: str = "auto") -> Maximum[Profile] | None:
    """Return the maximum of a better integral, or None if Laplace's is to stay.

    `integral` is "laplace", "quadrature" or "ep" to force one. With "auto", a better one is taken
    where it would move the estimates by much of a standard error.
    """
    problem, mode = laplace.likelihood, laplace.mode
    innermost = problem.structure.innermost
    if integral == "laplace" or innermost is None or not problem.family.response.whole:
        return None
    require_rows_along_paths(problem, mode)
    is_forced = integral != "auto"
    is_series = problem.layout.groups[innermost].timeline is not None
    if integral == "ep" or (is_series and not is_forced):
        closer = _by_propagation(problem, is_forced)
    else:
        closer = None if is_series else _by_quadrature(problem, mode, is_forced)
    if closer is None or not (is_forced or _bias(closer, mode) > _TOLERATED):
        return None
    maximum = find_maximum(closer, mode.point)
    node = conditionals_of(maximum.likelihood.solve(maximum.points, np.zeros(1)))
    refuse_other_thin_groupings(maximum.likelihood, node)
    return maximum


def _bias(closer: Profile, mode: Mode) -> float:
    """Return the length of Newton's step from Laplace's maximum, in standard errors."""
    # Along axes of one standard error each, that step is the gradient.
    moves = _STEP * Proposal.around(mode, closer.is_sd).axes.T
    rough = replace(closer, gain=1e-6)
    up, down = np.split(rough.log_density(mode.point + np.vstack([moves, -moves])), 2)
    return float(np.linalg.norm(up - down)) / (2 * _STEP)


def _by_propagation(problem: Profile, is_forced: bool) -> Profile | None:
    is_short = problem.structure.n_innermost_levels < _FEWEST_POINTS
    if not isinstance(problem.family, Tiltable) or (is_short and not is_forced):
        return None
    strategy = problem.strategy.using(Approximation.EP, Reason.THIN_LEVELS)
    return problem.as_kind(SeriesProfile, strategy=strategy)


def _by_quadrature(problem: Profile, mode: Mode, is_forced: bool) -> Profile | None:
    """Return the likelihood by quadrature, if the innermost levels may need it and can have it."""
    innermost = innermost_of(problem)
    grouping = problem.layout.groups[innermost]
    node = conditionals_of(problem.first_guess(mode.point[None]))
    levels = InnermostLevels.of(problem, node, innermost, innermost_variances(node, innermost))
    if len(grouping.terms) > _MOST_EFFECTS and levels.misleads(Approximation.CORRECTED):
        raise InputError(
            f"Each level of {grouping.name} has {len(grouping.terms)} effects and too few rows "
            "for them, so Laplace's approximation would make their sds and the slopes too small. "
            'Use the Bayesian model, or fewer varying slopes. errors="classical" gives that '
            "approximation all the same."
        )
    averages = needs_averaging(problem, node)
    is_wanted = is_forced or averages or levels.bias(Approximation.CORRECTED) > _SUSPECT
    if len(grouping.terms) > _MOST_EFFECTS or not is_wanted:
        return None
    # Laplace's approximation makes the levels seem narrower than they are.
    rule = NormalRule.of(len(grouping.terms), 1.3 * math.sqrt(np.quantile(levels.variances, 0.9)))
    strategy = problem.strategy.using(Approximation.QUADRATURE, Reason.THIN_LEVELS)
    return problem.as_kind(ThinProfile, strategy=strategy, rule=rule, averages=averages)
