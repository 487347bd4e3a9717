"""The density of the hyperparameters of any family, with the coefficients refitted at each node.

The coefficients are integrated out by Laplace's approximation or by expectation propagation.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.families.joint import has_noise
from linbayes.core.fits.strategy import Approximation
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.mode import Mode, climb
from linbayes.core.latent import ep
from linbayes.core.latent.correction import corrected
from linbayes.core.latent.laplace_gradient import RowDerivatives, evidence_gradient
from linbayes.core.latent.newton import find_mode
from linbayes.core.latent.problem import Evaluated, HyperparameterDensity, differenced
from linbayes.core.latent.rows import LatentRows
from linbayes.core.latent.sites import Sites, Solution
from linbayes.core.latent.warm_starts import ByGradients, ByValues
from linbayes.core.posterior.conditionals import Conditionals

_TIGHT, _BEFORE_EP = 1e-7, 0.05  # gains in log density, at which Newton's method stops
_ROUGH = 1e-3, 0.03  # Newton's and EP's tolerances, which leave about 0.01 in a log density
_SEARCH_GAIN = 0.02  # which is 0.2 posterior sds; the mode only centres the nodes
_FINE_SPACING = 1e-3  # of differences in an exact gradient that is smooth


@dataclass(frozen=True, kw_only=True)
class FamilyEvidence(HyperparameterDensity):
    """A problem that fits the rows again at every node."""

    rows: LatentRows
    first_dispersion: float | None = None  # to search from, where the usual one may be far off
    warm: Sites | None = None  # of a fit nearby, to start from
    warm_rows: Mapping[int, Array] = field(default_factory=dict)  # and EP's own, for as many nodes
    is_rough: bool = False  # whether its values only weigh nodes, and are never differenced

    @property
    def most_nodes(self) -> float:
        return min(super().most_nodes, self.strategy.most_refits)

    @property
    def start(self) -> Vector:
        return self._at_first_dispersion(np.where(self.is_sd, math.log(0.5), 0.0))

    def _at_first_dispersion(self, point: Vector) -> Vector:
        if self.first_dispersion is None or not self.learns_dispersion:
            return point
        return np.append(math.log(math.sqrt(self.first_dispersion) / self.unit), point[1:])

    @cached_property
    def _sites(self) -> Sites:
        if self.warm is not None:
            return self.warm
        return self.rows.first_sites(self.family.at(self.dispersions(self.start[None])[0], "irls"))

    def constant(self, points: Matrix) -> Vector:
        """Return the saturated log likelihood, which a solution's log mass leaves out."""
        family = self.family.at(self.dispersions(points)[:, None])
        return self.rows.log_saturated(family, len(points)) + np.zeros(len(points))

    def first_guess(self, points: Matrix) -> Solution:
        """Return the posterior under the sites that fits start from, with no pass over the rows."""
        return self._sites.solved(self.structure, self.roots(points))

    def solve(
        self,
        points: Matrix,
        rest: Vector,
        tolerance: float = _TIGHT,
        ep_tolerance: float = ep.TOLERANCE,
    ) -> Solution:
        """Fit the coefficients at one batch of points.

        `rest` is the remainder of the log density there, which tells the points that matter.
        """
        solution, dispersions = self.first_guess(points), self.dispersions(points)
        propagates = self.strategy.approximation is Approximation.EP
        if propagates and self.warm_rows:
            solution = replace(solution, row_sites=self.warm_rows)
        else:
            tolerance = _BEFORE_EP if propagates else tolerance
            solution = find_mode(
                self.rows, self.family, dispersions, solution.factor.roots, solution, tolerance
            )
        if propagates:
            at_nodes = self.family.at(dispersions[:, None])
            return ep.propagate(self.rows, at_nodes, solution, rest, ep_tolerance)
        if self.strategy.approximation is Approximation.CORRECTED:
            return corrected(self.rows, self.family, dispersions, solution, self.strategy)
        return solution

    def solved(self, points: Matrix) -> Iterator[tuple[Vector, Solution]]:
        """Yield the log density and the coefficients' posterior, for each batch of the points."""
        return map(self._solved_batch, self.batches(points))

    def _solved_batch(self, batch: Matrix) -> tuple[Vector, Solution]:
        rest = self.constant(batch) + self.log_prior(batch)
        solution = self.solve(batch, rest, *(_ROUGH if self.is_rough else ()))
        flat_volume = self.criterion.flat_volume(self.prior, solution.factor)
        return solution.log_mass + rest + flat_volume, solution

    def evaluate(self, points: Matrix) -> Evaluated:
        values, conditionals, converged = [], [], []
        for of_batch, solution in self.solved(points):
            # Only a fit that has run away can have an infinite density.
            values.append(np.where(np.isposinf(of_batch), -np.inf, of_batch))
            conditionals.append(conditionals_of(solution))
            converged.append(np.broadcast_to(solution.converged, len(of_batch)))
        chosen = partial(_chosen, conditionals)
        return Evaluated(np.concatenate(values), chosen, np.concatenate(converged))

    def starting_from(self, solution: Solution) -> Self:
        """Return a copy whose fits start from the first node of a solution."""
        return replace(self, warm=solution.sites.take(np.zeros(1, np.intp)))

    def on_rows_of(self, other: FamilyEvidence) -> Self:
        """Return another table's problem, with this one's method and its sites to start from."""
        of_table = (part.name for part in fields(HyperparameterDensity) if part.name != "strategy")
        return replace(self, rows=other.rows, **{name: getattr(other, name) for name in of_table})

    def warmed(self, points: Matrix) -> tuple[Vector, Self]:
        """Return the log density, and a copy that starts from the fit at the first point."""
        values: list[Vector] = []
        warm = self
        for of_batch, solution in self.solved(points):
            if not values and np.isfinite(of_batch[0]):
                warm = self.starting_from(solution)
            values.append(of_batch)
        return np.concatenate(values), warm

    @property
    def uses_gradient(self) -> bool:
        """Whether the log density is Laplace's approximation at a mode, as `gradients` takes it.

        A posterior's formula for the noise is expanded about another point, with another Hessian.
        """
        return self.strategy.approximation is Approximation.LAPLACE and not has_noise(self.family)

    def gradients(self, points: Matrix) -> tuple[Vector, Matrix, Self]:
        """Return the log density, its exact gradient, and a copy that starts from the first fit."""
        values: list[Vector] = []
        gradients, warm = [], self
        for batch in self.batches(points):
            of_batch, solution = self._solved_batch(batch)
            if not values and np.isfinite(of_batch[0]):
                warm = self.starting_from(solution)
            values.append(of_batch)
            gradients.append(self.gradient_at(batch, solution))
        return np.concatenate(values), np.vstack(gradients), warm

    def gradient_at(self, points: Matrix, solution: Solution) -> Matrix:
        """Return the log density's gradient at one batch of points, given the solution there."""
        return self.likelihood_gradient(points, solution) + differenced(self.log_prior, points)

    def likelihood_gradient(self, points: Matrix, solution: Solution) -> Matrix:
        """Return the same without the hyperparameters' prior."""
        family = self.family.at(self.dispersions(points)[:, None])
        derivatives = RowDerivatives.of(
            self.rows, family, solution.gaussians, in_dispersion=self.learns_dispersion
        )
        return evidence_gradient(self, points, solution, derivatives)

    def searched(self, start: Vector) -> tuple[FamilyEvidence, Mode]:
        """Return a copy that starts from near the posterior mode, and that mode."""
        spacing = min(max(1 / math.sqrt(self.n), 0.02), 0.2)  # about the least posterior sd
        laplace = self.using(Approximation.LAPLACE)
        search: ByGradients[FamilyEvidence] | ByValues[FamilyEvidence] = ByValues(laplace, spacing)
        if laplace.uses_gradient:
            # Where rows can curve the wrong way the gradient has jumps, which wide steps average.
            search = ByGradients(laplace, _FINE_SPACING if self.family.log_concave else spacing / 2)
        search, mode = climb(search, start, _SEARCH_GAIN, spacing / 2)
        problem = replace(search.problem, strategy=self.strategy)
        # Along the axes that get nodes, these follow any shift from Laplace's mode by themselves.
        propagates = self.strategy.approximation is Approximation.EP
        if propagates and Proposal.around(mode, self.is_sd).n_free < len(mode.point):
            by_ep, mode = climb(ByValues(problem, spacing), mode.point, _SEARCH_GAIN, spacing / 2)
            problem = by_ep.problem
        return problem, rounded(mode)


def rounded(mode: Mode) -> Mode:
    """Round a mode to 0.001 sd, so that noise from the order of the rows moves no node."""
    step = 2.0 ** np.floor(-np.log2(np.maximum(np.abs(mode.curvature.diagonal()), 1.0)) / 2)
    sizes = 2.0**-12 / np.outer(step, step)
    point = np.rint(mode.point / step * 2**10) * step / 2**10
    return replace(mode, point=point, curvature=np.rint(mode.curvature / sizes) * sizes)


def conditionals_of(solution: Solution) -> Conditionals:
    """Return a solution's Gaussians in the form that a fit keeps."""
    roots = solution.factor.roots
    information = solution.information or solution.sites.cross
    mean = solution.factor.prior.coefficients(solution.point)
    return Conditionals(information, roots, np.ones(len(roots)), mean)


def _chosen(batches: list[Conditionals], nodes: Indices) -> Conditionals:
    return (batches[0] if len(batches) == 1 else Conditionals.joined(batches)).take(nodes)
