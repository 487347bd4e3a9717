"""Held sites, with a Taylor expansion of what holding them misses.

Sites from quadrature change with the hyperparameters, which makes the slopes grow with a grouping's
sd. But thousands of levels pin that sd to a few per cent, and over so short a range the change is
linear. So a fit at the mode, and one a step each way along each such coordinate, serve for all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from linbayes.common.arrays import Mask, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.integration.mode import Mode, Taylor, maximise
from linbayes.core.latent.family_evidence import FamilyEvidence, rounded
from linbayes.core.latent.sites import Sites
from linbayes.core.latent.working_likelihood import FixedWorkingLikelihood
from linbayes.core.posterior.conditionals import Conditionals

_STEP = 2.0  # of the differences, in posterior sds
_REACH = 1.5  # how far the mode may lie from the centre, in those sds
_MOST_ROUNDS = 8
_SEARCH_GAIN = 0.005


class Refitted(NamedTuple):
    """Fits to the rows at some points."""

    values: Vector  # of the log density
    gradients: Matrix
    means: Coefficients
    sites: Sites  # at the first point
    converged: bool


Refit = Callable[[Matrix, Sites | None], Refitted]
"""A function that fits the rows at some points, starting from any sites that it is given."""


@dataclass(frozen=True, kw_only=True)
class ExpandedSites(FixedWorkingLikelihood):
    """The density under the sites of one anchor, mended by an expansion about it."""

    missed: Taylor  # the true log density, less that under the held sites
    missed_third: Vector  # its third derivative along each coordinate
    drift: Coefficients  # the first derivatives of what they miss of the coefficients' mean
    reach: Vector  # the moves within which the third derivatives count

    @property
    def moves_coefficients(self) -> bool:
        return True

    def log_prior(self, points: Matrix) -> Vector:
        """Return the hyperprior's log density, plus all else that doesn't come from the sites."""
        value, gradient, curvature = self.missed
        assert curvature is not None
        moves = points - self.anchors
        missed = value + moves @ gradient - ((moves @ curvature) * moves).sum(axis=1) / 2
        missed += np.clip(moves, -self.reach, self.reach) * moves**2 @ self.missed_third / 6
        return np.asarray(super().log_prior(points) + missed)

    def _conditionals(self, points: Matrix) -> Conditionals:
        nodes = super()._conditionals(points)
        return nodes.with_mean(nodes.mean + self.drift.combined(points - self.anchors))


def _expanded(
    problem: FamilyEvidence, refit: Refit, point: Vector, centre: Refitted, steps: Vector
) -> ExpandedSites:
    """Expand about the fit at a point, by central differences along each step that is not 0.

    Other coordinates are too loose for an expansion, and the sites hardly change with them.
    """
    held = problem.as_kind(
        FixedWorkingLikelihood,
        anchors=point[None],
        sites=centre.sites,
        information=centre.sites.cross,
        converged=centre.converged,
        source=replace(problem, warm=None, warm_rows={}),
    )
    (value,), (gradient,) = held.slopes(point[None])
    missed = centre.gradients[0] - gradient
    curvature, third = np.zeros((len(point), len(point))), np.zeros(len(point))
    drifts = [centre.means.scaled(np.zeros(1))] * len(point)
    for coordinate in np.flatnonzero(steps):
        step = steps[coordinate]
        points = point + np.outer([step, -step], np.eye(len(point))[coordinate])
        around = refit(points, centre.sites)
        up, down = around.gradients - [held.slopes(one)[1][0] for one in points[:, None]]
        curvature[coordinate] = np.where(steps > 0, (down - up) / (2 * step), 0.0)
        third[coordinate] = (up + down - 2 * missed)[coordinate] / step**2
        means = Coefficients.joined(
            [held.first_guess(one).gaussians.mean for one in points[:, None]]
        )
        drifts[coordinate] = (around.means - means).averaged(np.array([0.5, -0.5]) / step)
    return held.as_kind(
        ExpandedSites,
        missed=Taylor(centre.values[0] - value, missed, (curvature + curvature.T) / 2),
        missed_third=third,
        drift=Coefficients.joined(drifts),
        reach=2 * steps,
    )


def _climbed(density: ExpandedSites, sds: Vector) -> Mode:
    search = replace(density.by_gradients(density.slopes), spacing=1e-3)
    return rounded(maximise(search, density.anchors[0], _SEARCH_GAIN, float(sds.min()) / 10))


def expanded_at_mode(
    problem: FamilyEvidence, refit: Refit, start: Vector, sds: Vector, is_sharp: Mask
) -> tuple[ExpandedSites, Mode]:
    """Return the expansion near the mode, and that mode. `sds` are the posterior's, roughly.

    The sites at the start alone lead most of the way to it.
    """
    centre, steps = refit(start[None], problem.warm), np.where(is_sharp, _STEP * sds, 0.0)
    # They know nothing of a dispersion, which needs its differences.
    first_steps = steps * (np.arange(len(start)) < problem.learns_dispersion)
    mode = _climbed(_expanded(problem, refit, start, centre, first_steps), sds)
    for _ in range(_MOST_ROUNDS):
        point, centre = mode.point, refit(mode.point[None], centre.sites)
        density = _expanded(problem, refit, point, centre, steps)
        mode = _climbed(density, sds)
        if (np.abs(mode.point - point) <= _REACH * sds).all():
            return density, mode
    return density, replace(mode, converged=False)
