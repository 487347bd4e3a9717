"""The marginal likelihood of any other family, by Laplace or by expectation propagation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import FromValues, Mode, maximise
from linbayes.core.latent import ep
from linbayes.core.latent.correction import corrected
from linbayes.core.latent.newton import find_mode
from linbayes.core.latent.problem import Evaluated, ScaleProblem
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.linalg.arrays import Array, Indices, Matrix, Vector
from linbayes.core.posterior.conditionals import Conditionals

_TIGHT, _BEFORE_EP = 1e-7, 0.05  # gains in log density, at which Newton's method stops


@dataclass(frozen=True, kw_only=True)
class FamilyScales(ScaleProblem):
    """It fits the rows again at every node."""

    rows: LatentRows
    method: str  # "laplace", "corrected" or "ep"
    warm: Sites | None = None  # of a fit nearby, to start from
    warm_rows: Mapping[int, Array] = field(default_factory=dict)  # and EP's own, for as many nodes

    @property
    def most_nodes(self) -> float:
        return min(super().most_nodes, max(2**19 / self.n, 3), 251)

    @property
    def start(self) -> Vector:
        return np.where(self.is_sd, math.log(0.5), 0.0)

    @cached_property
    def _sites(self) -> Sites:
        if self.warm is not None:
            return self.warm
        return self.rows.first_sites(self.family.at(self.dispersions(self.start[None])[0], "irls"))

    def constant(self, points: Matrix) -> Vector:
        """What a solution's log mass lacks of the log likelihood."""
        family = self.family.at(self.dispersions(points)[:, None])
        return self.rows.log_saturated(family, len(points)) + np.zeros(len(points))

    def first_guess(self, points: Matrix) -> Solution:
        """From the sites that it starts with."""
        return self._sites.solved(self.structure, self.roots(points))

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = _TIGHT,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        """`rest` is what else the log density at the points has, for telling which ones matter."""
        found, dispersions = self.first_guess(points), self.dispersions(points)
        if self.method == "ep" and self.warm_rows:
            found = replace(found, row_sites=self.warm_rows)
        else:
            tolerance = _BEFORE_EP if self.method == "ep" else tolerance
            found = find_mode(
                self.rows, self.family, dispersions, found.factor.roots, found, tolerance
            )
        if self.method == "ep":
            at_nodes = self.family.at(dispersions[:, None])
            return ep.propagate(self.rows, at_nodes, found, rest, ep_tolerance)
        if self.method == "corrected":
            return corrected(self.rows, self.family, dispersions, found)
        return found

    def solved(self, points: Matrix) -> Iterator[tuple[Vector, Solution]]:
        """By batch: the log density, and the coefficients."""
        for batch in self.batches(points):
            rest = self.constant(batch) + self.log_prior(batch)
            found = self.solve(batch, rest)
            yield (
                found.log_mass + rest + self.criterion.flat_volume(self.prior, found.factor),
                found,
            )

    def evaluate(self, points: Matrix) -> Evaluated:
        values, parts, converged = [], [], []
        for own, found in self.solved(points):
            values.append(own)
            parts.append(conditionals_of(found))
            converged.append(np.broadcast_to(found.converged, len(own)))
        return Evaluated(np.concatenate(values), partial(_chosen, parts), np.concatenate(converged))

    def warmed(self, points: Matrix) -> tuple[Vector, Self]:
        """The log density, and itself with the sites of the first point to start from."""
        values, solutions = zip(*self.solved(points), strict=True)
        sites = solutions[0].sites.take(np.zeros(1, np.intp))
        return np.concatenate(values), replace(self, warm=sites) if np.isfinite(
            values[0][0]
        ) else self

    def searched(self, start: Vector) -> tuple[FamilyScales, Mode]:
        """Its mode, and itself with the sites near there to start from."""
        spacing, problem = (
            min(max(1 / math.sqrt(self.n), 0.02), 0.2),
            replace(self, method="laplace"),
        )

        def log_density(points: Matrix) -> Vector:
            nonlocal problem  # each step starts from the sites of the last
            values, problem = problem.warmed(points)
            return values

        mode = maximise(FromValues(log_density, spacing), start, 0.02, spacing / 2)
        problem = replace(problem, method=self.method)
        # Along the axes that get nodes, these follow any shift from Laplace's mode by themselves.
        if self.method == "ep" and Proposal.around(mode, self.is_sd).n_free < len(mode.point):
            mode = maximise(FromValues(log_density, spacing), mode.point, 0.02, spacing / 2)
        return problem, rounded(mode)


def rounded(mode: Mode) -> Mode:
    """So that the noise of differences, which depends on the order of the rows, moves no node."""
    step = 2.0 ** np.floor(-np.log2(np.maximum(np.abs(mode.curvature.diagonal()), 1.0)) / 2)
    sizes = 2.0**-12 / np.outer(step, step)
    point = np.rint(mode.point / step * 2**10) * step / 2**10
    return replace(mode, point=point, curvature=np.rint(mode.curvature / sizes) * sizes)


def conditionals_of(found: Solution) -> Conditionals:
    roots = found.factor.roots
    information = found.information or found.sites.cross
    mean = found.factor.prior.coefficients(found.point)
    return Conditionals(information, roots, np.ones(len(roots)), mean)


def _chosen(parts: list[Conditionals], chosen: Indices) -> Conditionals:
    return (parts[0] if len(parts) == 1 else Conditionals.joined(parts)).take(chosen)
