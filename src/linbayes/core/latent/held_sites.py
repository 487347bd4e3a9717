"""With many rows, their sites hardly change with the scales. So they are held, at the mode.

The search and the nodes then work on cross-products alone. The sites include the mean correction,
which makes their evidence agree with the true one in value and in gradient where they were found.
The dispersion does change them, so they are found at a few of its values and interpolated.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Information
from linbayes.core.factors.structure import Structure
from linbayes.core.integration.mode import FromInformation, Mode, maximise
from linbayes.core.latent.family_scales import FamilyScales
from linbayes.core.latent.problem import (
    Evaluated,
    ScaleProblem,
    average_information,
    chained,
    differenced,
)
from linbayes.core.latent.sites import Sites, Solution, without_bases
from linbayes.core.linalg.arrays import Indices, Matrix, Vector
from linbayes.core.posterior.conditionals import Conditionals

_REACH = 1.5  # how far one round may move the log of the dispersion's root
_SETTLED, _BEFORE_EP = 0.03, 1.0  # the gain in log density at which the rounds stop
_LOOSE = 0.06  # the posterior sd of that log, past which it needs more than three values
_VALUES = np.array([-7, -4.5, -2.7, -1.3, 0, 1.1, 2.2, 3.5])  # those, in its sds
_TOLERANCE = 1e-3  # of Newton's method for the coefficients
_EP_TOLERANCE = 0.05  # which is for the worst of many rows


@dataclass(frozen=True, kw_only=True)
class HeldSites(ScaleProblem):
    anchors: Matrix  # the points at which the sites were found; only their dispersions differ
    sites: Sites  # with the saturated likelihood in their constant
    information: Information
    converged: bool

    @cached_property
    def _search_sites(self) -> Sites:
        return self.sites.in_bases(self.structure, self.roots(self.anchors[:1]))

    def _neighbours(self, points: Matrix) -> list[Indices]:
        """The anchors to interpolate between: for all the points alike, or for each."""
        if len(self.anchors) <= 3:
            return list(np.arange(len(self.anchors))[:, None])
        nearest = np.abs(points[:, :1] - self.anchors[1:-1, 0]).argmin(axis=1)
        return [nearest, nearest + 1, nearest + 2]

    def _solutions(self, points: Matrix) -> list[Solution]:
        roots, sites = without_bases(self.structure, self.roots(points)), self._search_sites
        if len(self.anchors) == 1:
            return [sites.solved(self.structure, roots)]
        return [sites.take(own).solved(self.structure, roots) for own in self._neighbours(points)]

    def _lagrange(self, points: Matrix, found: list[Solution]) -> tuple[Matrix, Matrix]:
        """What multiplies each solution, and its derivative in the first coordinate."""
        if len(found) == 1:
            return np.ones((1, len(points))), np.zeros((1, len(points)))
        x, (a, b, c) = points[:, 0], (self.anchors[own, 0] for own in self._neighbours(points))
        zero = np.zeros(len(x))
        second = np.array(
            [zero + 1 / (u - v) / (u - w) for u, v, w in ((a, b, c), (b, a, c), (c, a, b))]
        )
        first = np.array([zero - 1 / (c - a), zero, zero + 1 / (c - a)]) - second * (a + c - 2 * b)
        # Beyond the anchors, a log density that curves upwards goes on as a line.
        convex = (second * [each.log_mass for each in found]).sum(axis=0) > 0
        bent = np.where(convex, np.clip(x, a, c), x) - b
        weights = (
            np.array([zero, zero + 1, zero])
            + first * (x - b)
            + second * bent * (2 * (x - b) - bent)
        )
        return weights, first + 2 * second * bent

    def _value(self, points: Matrix, found: list[Solution]) -> Vector:
        masses = (self._lagrange(points, found)[0] * [each.log_mass for each in found]).sum(axis=0)
        flat = self.criterion.flat_volume(self.prior, found[0].factor)
        return masses + flat + self.log_prior(points)

    def _wall(self, points: Matrix) -> Vector:
        """It keeps a search near the dispersions at which the sites were found."""
        if not self.learns_dispersion:
            return np.zeros(len(points))
        beyond = np.abs(points[:, 0] - np.median(self.anchors[:, 0])) - _REACH
        return -10 * self.n * np.maximum(beyond, 0.0) ** 2

    def _walled_prior(self, points: Matrix) -> Vector:
        return self.log_prior(points) + self._wall(points)

    def _gradients(self, points: Matrix, found: list[Solution]) -> tuple[Matrix, Matrix]:
        """Of the likelihood, and how its gradient in θ changes with the dispersion's coordinate."""
        gradient, mixed = np.zeros((2, *points.shape))
        for own, weight, change in zip(found, *self._lagrange(points, found), strict=True):
            gradient[:, 0] += change * own.log_mass
            if len(self.prior.is_sd):
                each = chained(self.roots, points, own.factor.evidence_gradients(own.point))
                gradient += weight[:, None] * each
                mixed += change[:, None] * each
        return gradient, mixed

    def slopes(self, points: Matrix) -> tuple[Vector, Matrix]:
        found = self._solutions(points)
        gradient = self._gradients(points, found)[0] + differenced(self._walled_prior, points)
        return self._value(points, found) + self._wall(points), gradient

    def _expansion(self, point: Vector) -> tuple[float, Vector, Matrix]:
        found = self._solutions(at := point[None])
        (gradient,), (mixed,) = self._gradients(at, found)
        middle = found[len(found) // 2]
        information = average_information(self.roots, at, middle.factor, middle.point)[0]
        if self.learns_dispersion:
            bends = differenced(lambda near: self._lagrange(near, found)[1].T, at)[0, 0]
            information[0] = information[:, 0] = -mixed
            information[0, 0] = -bends @ [own.log_mass[0] for own in found]
        value = float((self._value(at, found) + self._wall(at))[0])
        return value, *self.with_prior(at, self._walled_prior, gradient, information)

    def climbed(self, start: Vector, length: float) -> Mode:
        """Where factors are costly, only until new sites would be worth more than another step."""
        if self.cheap:
            # Finer differences would magnify rounding, and so let the rows' blocks show.
            search = replace(self.by_gradients(self.slopes), spacing=1e-3)
            return maximise(search, start, _SETTLED / 3, length)
        return maximise(FromInformation(self._expansion), start, _BEFORE_EP, length)

    def evaluate(self, points: Matrix) -> Evaluated:
        values = self.in_threads(lambda batch: self._value(batch, self._solutions(batch)), points)
        return Evaluated(
            np.concatenate(values),
            lambda chosen: self._conditionals(points[chosen]),
            self.converged,
        )

    def _conditionals(self, points: Matrix) -> Conditionals:
        means, middle = [], np.array([len(self.anchors) // 2])
        if len(self.anchors) > 3:  # far out, the rows' fit no longer follows the dispersion
            points = points.copy()
            points[:, 0] = np.clip(points[:, 0], *self.anchors[[0, -1], 0])
        logs, log_sizes = [], np.log(np.maximum(self.information.plain_diagonal(1)[:, 0], 1e-300))
        for batch in self.batches(points):
            found = self._solutions(batch)
            weights = self._lagrange(batch, found)[0]
            first, *others = (own.point.scaled(w) for own, w in zip(found, weights, strict=True))
            means.append(sum(others, first))
            logs.append((weights * log_sizes[np.array(self._neighbours(batch))]).sum(axis=0))
        roots, unit = self.roots(points), np.exp((log_sizes[middle] - np.concatenate(logs)) / 2)
        mean = self.structure.prior(roots).coefficients(Coefficients.joined(means))
        return Conditionals(self.information.take(middle), roots.scaled(1 / unit), unit, mean)


def _made_concave(found: Solution, structure: Structure) -> Solution:
    """Sites that curve upwards somewhere would promise without limit, under a looser prior.

    These are flat in those directions, and have the same mean and evidence where they were found.
    """
    sites, roots = found.sites, found.factor.roots
    mean = found.factor.prior.coefficients(found.point)
    if (flattened := sites.cross.concave_part(structure, roots, mean)) is None:
        return found
    cross, gradient = flattened
    level = Sites(cross, sites.natural + gradient, sites.constant)
    gap = sites.solved(structure, roots).log_mass - level.solved(structure, roots).log_mass
    return replace(found, sites=replace(level, constant=level.constant + gap))


def _held(problem: FamilyScales, anchors: Matrix) -> tuple[HeldSites, Solution]:
    constant = problem.constant(anchors)
    found = problem.solve(anchors, constant + problem.log_prior(anchors), _TOLERANCE, _EP_TOLERANCE)
    if not problem.family.log_concave and problem.family.n_predictors > 1:
        found = _made_concave(found, problem.structure)
    held = problem.as_kind(
        HeldSites,
        anchors=anchors,
        sites=replace(found.sites, constant=found.sites.constant + constant),
        information=found.information or found.sites.cross,
        converged=bool(np.all(found.converged)),
    )
    return held, found


def _anchors(problem: FamilyScales, point: Vector, moves: Any) -> Matrix:
    if not problem.learns_dispersion:
        return point[None]
    return point + np.outer(moves, np.eye(len(point))[0])


def searched_by_holding(problem: FamilyScales, start: Vector) -> tuple[HeldSites, Mode]:
    """In rounds: the sites at a point, and then the point that is best for those sites."""
    spacing = min(max(1 / math.sqrt(problem.n), 0.02), 0.2)
    moves, point, best = spacing * np.array([-1.0, 0.0, 1.0]), start, -math.inf
    # The dispersion's own gradient comes from the anchors, and needs no mean correction.
    method, before = "corrected" if len(problem.prior.is_sd) else "laplace", point
    if not problem.cheap:
        method = problem.method if problem.method == "ep" else method
    for _ in range(60):
        held, found = _held(replace(problem, method=method), _anchors(problem, point, moves))
        middle = len(held.anchors) // 2
        constant = held.sites.constant - found.sites.constant
        value = float((held.log_prior(held.anchors) + constant + found.log_mass)[middle])
        if not value > best - 0.5 and np.abs(point - before).max() > spacing:
            point = (2 * before + point) / 3
            continue
        problem = replace(problem, warm=found.sites, warm_rows=found.row_sites)
        del found  # its factor may be large
        mode = held.climbed(point, spacing / 10)
        step = mode.point - point
        before, point, best, gain = point, mode.point, value, abs(step @ mode.curvature @ step) / 2
        if problem.method == "ep" and method != "ep":
            if gain < _BEFORE_EP:
                method, best = "ep", -math.inf
        elif gain < _SETTLED:
            break
    else:
        mode = replace(mode, converged=False)
    if problem.learns_dispersion and mode.curvature[0, 0] < _LOOSE**-2:
        sd = max(mode.curvature[0, 0], 1.0) ** -0.5
        problem = replace(problem, warm=held.sites.take(np.array([middle])), warm_rows={})
        held = _held(problem, _anchors(problem, point, sd * _VALUES))[0]
    elif method != problem.method or not held.converged:
        held = _held(problem, _anchors(problem, point, moves))[0]
    return held, mode
