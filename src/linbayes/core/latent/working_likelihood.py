"""The density of the hyperparameters under a fixed working likelihood.

With many rows, their Gaussian sites hardly change with the hyperparameters θ, so they are found at
the mode and held. The search and the nodes then work on cross-products alone. The sites include the
mean correction, which makes their evidence agree with the true one in value and in gradient where
they were found. The dispersion does change them, so they are found at a few of its values, the
anchors, and their log evidence is interpolated between those.

The first coordinate of a point is the log of the dispersion's root, if that is learned.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Information
from linbayes.core.factors.structure import Structure
from linbayes.core.fits.strategy import Approximation
from linbayes.core.integration.lattice import Nodes
from linbayes.core.integration.mode import FromInformation, Mode, maximise
from linbayes.core.latent.family_evidence import FamilyEvidence, rounded
from linbayes.core.latent.problem import (
    Evaluated,
    HyperparameterDensity,
    average_information,
    chained,
    differenced,
)
from linbayes.core.latent.rescaling import Held, log_density_about_first
from linbayes.core.latent.sites import Sites, Solution, without_bases
from linbayes.core.posterior.conditionals import Conditionals

_MOST_ROUNDS = 60
_REACH = 1.5  # how far one round may move the first coordinate
_LOOSEST = 2.5  # and how far it may raise a log sd, if the family isn't log-concave
_AFFORDABLE_REFITS = 100  # nodes, with which a model whose sites can't be held does without
_SETTLED = 0.03  # the gain in log density at which the rounds stop, which is a quarter of an sd
_BEFORE_EP = 1.0  # and that at which expectation propagation takes over
_COSTLY_PASS = 20  # the work of a pass over the rows, beside that of a dense factor
_LOOSE = 0.06  # the first coordinate's posterior sd, past which it needs more than three anchors
_WIDE_ANCHORS = np.array([-7, -4.5, -2.7, -1.3, 0, 1.1, 2.2, 3.5])  # those, in its sds
_NEAR_ANCHORS = np.array([-1.7, 0.0, 1.7])  # and those of Gauss and Hermite's rule of three points
_TOLERANCE = 1e-3  # of Newton's method for the coefficients
_EP_TOLERANCE = 0.05  # which is for the worst of many rows
# A node is refitted if some log sd has risen this far, and the coefficients' squared length too.
_FAR_LOOSER, _RUNAWAY = 1.5, 10.0
_NEGLIGIBLE, _MISLEADING = 15.0, 2.0  # a fall in log density, and an error in it


@dataclass(frozen=True, kw_only=True)
class FixedWorkingLikelihood(HyperparameterDensity):
    """A problem whose rows are replaced by their sites at some anchors."""

    anchors: Matrix  # the points at which the sites were found; only their dispersions differ
    sites: Sites  # with the saturated likelihood in their constant
    information: Information
    converged: bool
    source: FamilyEvidence  # whose rows these sites stand for

    @property
    def middle(self) -> Indices:
        """The number of the anchor at the mode, as an index that keeps the axis of the nodes."""
        return np.array([len(self.anchors) // 2])

    def first_guess(self, points: Matrix) -> Solution:
        """Return the coefficients' posterior under the sites of the middle anchor."""
        return self.sites.take(self.middle).solved(self.structure, self.roots(points))

    @cached_property
    def _search_sites(self) -> Sites:
        return self.sites.in_bases(self.structure, self.roots(self.anchors[:1]))

    def _neighbours(self, points: Matrix) -> list[Indices]:
        """Return the anchors to interpolate between, for all the points alike or for each."""
        if len(self.anchors) <= 3:
            return list(np.arange(len(self.anchors))[:, None])
        nearest = np.abs(points[:, :1] - self.anchors[1:-1, 0]).argmin(axis=1)
        return [nearest, nearest + 1, nearest + 2]

    def _solutions(self, points: Matrix) -> list[Solution]:
        """Return the posterior at the points under the sites of each of their neighbours."""
        roots = without_bases(self.structure, self.roots(points))
        if len(self.anchors) == 1:
            return [self._search_sites.solved(self.structure, roots)]
        return [
            self._search_sites.take(anchors).solved(self.structure, roots)
            for anchors in self._neighbours(points)
        ]

    def _lagrange(self, points: Matrix, solutions: list[Solution]) -> tuple[Matrix, Matrix]:
        """Return each solution's weight in Lagrange's parabola, and that weight's derivative.

        For the first coordinate x and anchors a < b < c, the weights are (0, 1, 0) + linear (x - b)
        + quadratic (x - b)². Arrays are (solutions, points).
        """
        if len(solutions) == 1:
            return np.ones((1, len(points))), np.zeros((1, len(points)))
        x = points[:, 0]
        a, b, c = (self.anchors[anchors, 0] for anchors in self._neighbours(points))
        zero = np.zeros(len(x))
        quadratic = np.array(
            [zero + 1 / (u - v) / (u - w) for u, v, w in ((a, b, c), (b, a, c), (c, a, b))]
        )
        chord = np.array([zero - 1 / (c - a), zero, zero + 1 / (c - a)])
        linear = chord - quadratic * (a + c - 2 * b)
        # Beyond the anchors, a log density that curves upwards goes on as its tangent.
        is_convex = (quadratic * [solution.log_mass for solution in solutions]).sum(axis=0) > 0
        curved = np.where(is_convex, np.clip(x, a, c), x) - b
        weights = (
            np.array([zero, zero + 1, zero])
            + linear * (x - b)
            + quadratic * curved * (2 * (x - b) - curved)
        )
        return weights, linear + 2 * quadratic * curved

    def _log_density(self, points: Matrix, solutions: list[Solution]) -> Vector:
        weights, _ = self._lagrange(points, solutions)
        log_mass = (weights * [solution.log_mass for solution in solutions]).sum(axis=0)
        flat_volume = self.criterion.flat_volume(self.prior, solutions[0].factor)
        return log_mass + flat_volume + self.log_prior(points)

    def _wall(self, points: Matrix) -> Vector:
        """Return a penalty that keeps a search near the dispersions where the sites were found.

        Where the sites may lack curvature, it also keeps the sds from growing without limit.
        """
        squares = np.zeros(len(points))
        if self.learns_dispersion:
            beyond = np.abs(points[:, 0] - np.median(self.anchors[:, 0])) - _REACH
            squares += np.maximum(beyond, 0.0) ** 2
        if not self.family.log_concave:
            squares += np.maximum(self.loosening(points) - _LOOSEST, 0.0) ** 2
        return -10 * self.n * squares

    def loosening(self, points: Matrix) -> Vector:
        """Return the most that any log sd of the prior lies above its value at the anchors."""
        rises = self.theta(points) - self.theta(self.anchors[:1])
        return np.asarray(rises[:, self.prior.is_sd].max(axis=1, initial=0.0))

    def _walled_prior(self, points: Matrix) -> Vector:
        return self.log_prior(points) + self._wall(points)

    def _gradients(self, points: Matrix, solutions: list[Solution]) -> tuple[Matrix, Matrix]:
        """Return the log evidence's gradient, and its second derivatives in θ and the dispersion.

        Both have the shape of the points.
        """
        gradient, mixed = np.zeros((2, *points.shape))
        weights, derivatives = self._lagrange(points, solutions)
        for solution, weight, derivative in zip(solutions, weights, derivatives, strict=True):
            gradient[:, 0] += derivative * solution.log_mass
            if len(self.prior.is_sd):
                in_roots = solution.factor.evidence_gradients(solution.point)
                in_theta = chained(self.roots, points, in_roots)
                gradient += weight[:, None] * in_theta
                mixed += derivative[:, None] * in_theta
        return gradient, mixed

    def slopes(self, points: Matrix) -> tuple[Vector, Matrix]:
        """Return the log density that a search climbs, and its gradient."""
        solutions = self._solutions(points)
        gradient = self._gradients(points, solutions)[0] + differenced(self._walled_prior, points)
        return self._log_density(points, solutions) + self._wall(points), gradient

    def _expansion(self, point: Vector) -> tuple[float, Vector, Matrix]:
        """Return the same at one point, and the average information in place of the Hessian."""
        points = point[None]
        solutions = self._solutions(points)
        (gradient,), (mixed,) = self._gradients(points, solutions)
        middle = solutions[len(solutions) // 2]
        information = average_information(self.roots, points, middle.factor, middle.point)[0]
        if self.learns_dispersion:
            second = differenced(lambda near: self._lagrange(near, solutions)[1].T, points)[0, 0]
            information[0] = information[:, 0] = -mixed
            information[0, 0] = -second @ [solution.log_mass[0] for solution in solutions]
        value = float((self._log_density(points, solutions) + self._wall(points))[0])
        return value, *self.with_prior(points, self._walled_prior, gradient, information)

    def climbed(self, start: Vector, length: float) -> Mode:
        """Find the mode under these sites.

        Where factors are costly, it stops once new sites would be worth more than another step.
        """
        if self.strategy.cheap_factors:
            # Finer differences would magnify rounding, and so let the rows' blocks show.
            search = replace(self.by_gradients(self.slopes), spacing=1e-3)
            return maximise(search, start, _SETTLED / 3, length)
        structure = self.structure
        is_pass_costly = (
            not structure.sparse and self.n * structure.width**2 > _COSTLY_PASS * self.cells**1.5
        )
        gain = _SETTLED / 3 if is_pass_costly else _BEFORE_EP
        return maximise(FromInformation(self._expansion), start, gain, length)

    def log_density_about_first(self, points: Matrix) -> Vector:
        def held_at(point: Matrix) -> tuple[float, list[Held]]:
            solutions = self._solutions(point)
            pairs = zip(solutions, self._lagrange(point, solutions)[0][:, 0], strict=True)
            held = [Held(solution.factor, solution.point, weight) for solution, weight in pairs]
            return self._log_density(point, solutions)[0], held

        return log_density_about_first(self, held_at, points)

    def evaluate(self, points: Matrix) -> Evaluated:
        values, lengths = np.hstack(self.in_threads(self._with_lengths, points))
        if not self.family.log_concave:
            values = self._checked(points, values, lengths)
        return Evaluated(values, lambda chosen: self._conditionals(points[chosen]), self.converged)

    def _with_lengths(self, points: Matrix) -> Matrix:
        """Return the log density, and the coefficients' greatest squared length in prior sds."""
        solutions = self._solutions(points)
        lengths = [2 * solution.factor.prior.penalty(solution.point) for solution in solutions]
        return np.array([self._log_density(points, solutions), np.max(lengths, axis=0)])

    def _checked(self, points: Matrix, values: Vector, lengths: Vector) -> Vector:
        """Refit the rows at any node where the coefficients have run away, and correct its value.

        An outlier's site has a slope and no curvature. If a coefficient has no other rows, it and
        the evidence grow without limit with its prior's sd, and a far node takes all the weight.
        """
        middle = self.anchors[self.middle]
        if not (is_loose := self.loosening(points) > _FAR_LOOSER).any():
            return values
        (height,), (length,) = self._with_lengths(middle)
        matters = values > height - _NEGLIGIBLE
        if not len(suspects := np.flatnonzero(is_loose & matters & (lengths > length + _RUNAWAY))):
            return values
        laplace = replace(self.source, warm=self.sites.take(self.middle), warm_rows={})
        refitted = laplace.using(Approximation.LAPLACE).log_density(
            np.vstack([middle, points[suspects]])
        )
        refitted = np.fmax(refitted[1:] - refitted[0] + height, -np.inf)
        is_wrong = values[suspects] > refitted + _MISLEADING
        values[suspects[is_wrong]] = refitted[is_wrong]
        return values

    def _conditionals(self, points: Matrix) -> Conditionals:
        """Return the coefficients' posterior at each point.

        The means are interpolated. All share the middle anchor's information, times a factor that
        follows the intercept's information from anchor to anchor.
        """
        if len(self.anchors) > 3:  # far out, the rows' fit no longer follows the dispersion
            points = points.copy()
            points[:, 0] = np.clip(points[:, 0], *self.anchors[[0, -1], 0])
        anchor_logs = np.log(np.maximum(self.information.plain_diagonal(1)[:, 0], 1e-300))
        means, point_logs = [], []
        for batch in self.batches(points):
            solutions = self._solutions(batch)
            weights, _ = self._lagrange(batch, solutions)
            first, *others = (
                solution.point.scaled(weight)
                for solution, weight in zip(solutions, weights, strict=True)
            )
            means.append(sum(others, first))
            neighbours = np.array(self._neighbours(batch))
            point_logs.append((weights * anchor_logs[neighbours]).sum(axis=0))
        roots = self.roots(points)
        unit = np.exp((anchor_logs[self.middle] - np.concatenate(point_logs)) / 2)
        mean = self.structure.prior(roots).coefficients(Coefficients.joined(means))
        return Conditionals(self.information.take(self.middle), roots.scaled(1 / unit), unit, mean)


def _made_concave(solution: Solution, structure: Structure) -> Solution:
    """Flatten the sites in the directions in which they curve upwards.

    Under a looser prior their evidence would grow without limit. The new sites give the same mean
    and evidence where they were found.
    """
    sites, roots = solution.sites, solution.factor.roots
    mean = solution.factor.prior.coefficients(solution.point)
    if (flattened := sites.cross.concave_part(structure, roots, mean)) is None:
        return solution
    cross, gradient = flattened
    concave = Sites(cross, sites.natural + gradient, sites.constant)
    gap = sites.solved(structure, roots).log_mass - concave.solved(structure, roots).log_mass
    return replace(solution, sites=replace(concave, constant=concave.constant + gap))


def _fixed_about(
    problem: FamilyEvidence, point: Vector, moves: Vector
) -> tuple[FixedWorkingLikelihood, Solution]:
    """Fit the rows at anchors about a point, which are `moves` away in the dispersion."""
    anchors = point[None]
    if problem.learns_dispersion:
        anchors = point + np.outer(moves, np.eye(len(point))[0])
    constant = problem.constant(anchors)
    rest = constant + problem.log_prior(anchors)
    solution = problem.solve(anchors, rest, _TOLERANCE, _EP_TOLERANCE)
    if not problem.family.log_concave and problem.family.n_predictors > 1:
        solution = _made_concave(solution, problem.structure)
    working = problem.as_kind(
        FixedWorkingLikelihood,
        anchors=anchors,
        sites=replace(solution.sites, constant=solution.sites.constant + constant),
        information=solution.information or solution.sites.cross,
        converged=bool(np.all(solution.converged)),
        source=replace(problem, warm=None, warm_rows={}),
    )
    return working, solution


def held_across(problem: FamilyEvidence, nodes: Nodes) -> FixedWorkingLikelihood:
    """Fit the rows about the mean of some nodes, with anchors that span their dispersions."""
    centre = nodes.weights @ nodes.points
    sd = math.sqrt(nodes.weights @ (nodes.points[:, 0] - centre[0]) ** 2)
    return _fixed_about(problem, centre, sd * _NEAR_ANCHORS)[0]


def _first_approximation(problem: FamilyEvidence) -> Approximation:
    """Choose the approximation of the first rounds, which only bring the search near the mode."""
    strategy = problem.strategy
    if strategy.approximation is Approximation.EP and not strategy.cheap_factors:
        return Approximation.EP
    # The dispersion's own gradient comes from the anchors, and needs no mean correction.
    return Approximation.CORRECTED if len(problem.prior.is_sd) else Approximation.LAPLACE


def searched_by_holding(
    problem: FamilyEvidence, start: Vector
) -> tuple[FixedWorkingLikelihood, Mode] | None:
    """Find the mode in rounds: the sites at a point, and then the best point for those sites.

    Return None if the sites' evidence has no mode, and the rows are few enough to refit instead.
    """
    spacing = min(max(1 / math.sqrt(problem.n), 0.02), 0.2)  # about the least posterior sd
    moves = spacing * np.array([-1.0, 0.0, 1.0])
    wanted = problem.strategy.approximation
    approximation = _first_approximation(problem)
    point = last_point = start
    last_value = -math.inf
    can_refit = problem.most_nodes >= _AFFORDABLE_REFITS
    for _ in range(_MOST_ROUNDS):
        working, solution = _fixed_about(problem.using(approximation), point, moves)
        saturated = working.sites.constant - solution.sites.constant
        by_anchor = working.log_prior(working.anchors) + saturated + solution.log_mass
        (value,) = by_anchor[working.middle]
        if not value > last_value - 0.5 and np.abs(point - last_point).max() > spacing:
            point = (2 * last_point + point) / 3  # the last sites promised too much there
            continue
        problem = replace(problem, warm=solution.sites, warm_rows=solution.row_sites)
        del solution  # its factor may be large
        mode = rounded(working.climbed(point, spacing / 10))
        has_run_away = working.loosening(mode.point[None])[0] >= _LOOSEST
        if has_run_away and not problem.family.log_concave and can_refit:
            return None
        step = mode.point - point
        gain = abs(step @ mode.curvature @ step) / 2
        last_point, last_value = point, value
        point = mode.point
        if wanted is Approximation.EP and approximation is not wanted:
            if gain < _BEFORE_EP:
                approximation = wanted
                last_value = -math.inf
        elif gain < _SETTLED:
            break
    else:
        mode = replace(mode, converged=False)
    if problem.learns_dispersion and mode.curvature[0, 0] < _LOOSE**-2:
        sd = max(mode.curvature[0, 0], 1.0) ** -0.5
        problem = replace(problem, warm=working.sites.take(working.middle), warm_rows={})
        working, _ = _fixed_about(problem, point, sd * _WIDE_ANCHORS)
    elif approximation is not wanted or not working.converged:
        working, _ = _fixed_about(problem, point, moves)
    return working, mode
