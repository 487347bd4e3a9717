"""The marginal likelihood of any other family, by Laplace or by expectation propagation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.integration.lattice import Proposal
from linbayes.core.integration.peak import Peak
from linbayes.core.linalg.arrays import Array, Matrix, Vector
from linbayes.core.priors.learned import LearnedPrior
from linbayes.core.solvers.integrated import AtNodes, ScaleProblem, can_interpolate
from linbayes.core.solvers.sites import Approximation, Sites
from linbayes.core.summaries.blocks import Block, Source, with_flat_response
from linbayes.core.summaries.cross import Arrangement

MOST_EP_WEIGHT, MOST_EP_COEFFICIENTS = 10_000, 500
_SMALL_GROUPS, _MOST_IN_SMALL_GROUPS = 30, 500_000  # rows for each effect, and in all


@dataclass(kw_only=True)
class FamilyScales(ScaleProblem):
    rows: Approximation
    method: str
    size: float = 1.0  # the unit of the score
    _warm: tuple[float, Sites] | None = None  # from the best node so far

    @staticmethod
    def of(
        family: Family, source: Source, prior: LearnedPrior, shift: Vector, method: str, size: float
    ) -> FamilyScales:
        layout, weight = source.layout, prior.outline.moments.weight
        arrangement = Arrangement.of(layout, source.sparse)
        if method == "auto":
            small = weight <= MOST_EP_WEIGHT and arrangement.width <= MOST_EP_COEFFICIENTS
            # Laplace's approximation shrinks the sd of groups that have few small counts.
            thin = min(_SMALL_GROUPS * math.prod(arrangement.lead_shape), _MOST_IN_SMALL_GROUPS)
            method = "ep" if small or (family.counts and weight < thin) else "corrected"
        prepare = partial(_prepared, family, arrangement, shift, prior.dense.mean)
        return FamilyScales(
            prior=prior,
            arrangement=arrangement,
            family=family,
            n=weight,
            unit=size,
            size=size,
            learns_dispersion=bool(family.dispersion_name),
            # Under heavy tails, it is enough that half the rows can be fitted exactly.
            proper_dispersion=family.log_link or can_interpolate(layout, weight / 2),
            rows=Approximation(source.numbered().map(prepare).kept(), arrangement),
            method=method,
        )

    @property
    def most_nodes(self) -> float:
        by_rows = 2**19 / self.n if self.method == "ep" else 31
        return min(super().most_nodes, max(by_rows, 3), 251)

    @property
    def exact(self) -> float:
        """Where the terms can interpolate, a smaller noise would swamp the prior in rounding."""
        interpolates = can_interpolate(self.prior.layout, self.n) and not self.family.counts
        return -3.5 if interpolates else super().exact

    def group_roots(self, points: Matrix) -> tuple[Array, ...]:
        return self.prior.roots(self.theta(points), self.size).groups

    def start(self) -> Vector:
        return math.log(0.5) * self.signs

    def peak(self, start: Vector | None = None) -> Peak:
        final, self.method = self.method, "laplace"
        found = super().peak(start)
        self.method = final
        # Along the axes that get nodes, these follow any shift from the Laplace peak by themselves.
        moved = final == "ep" and Proposal.around(found, self.signs).n_free < len(found.point)
        return super().peak(found.point) if moved else found

    def solve(self, points: Matrix) -> AtNodes:
        roots, dispersions = (
            self.prior.roots(self.theta(points), self.size),
            self.dispersions(points),
        )
        family, ep = self.family.at(dispersions[:, None]), self.method == "ep"
        if self._warm is None:
            self._warm = -math.inf, self.rows.first_sites(self.family.at(dispersions[0], "steady"))
        constant = (
            self.rows.log_peaks(family, len(points)) + self.prior.n_flat * math.log(math.tau) / 2
        )
        rest = constant + self.log_prior(points)
        found = self.rows.newton(
            self.family, dispersions, roots, self._warm[1], 0.05 if ep else 1e-7
        )
        if (values := found.log_mass + rest).max() > self._warm[0]:
            self._warm = values.max(), found.sites.take(values.argmax(axis=0, keepdims=True))
        if ep:
            found = self.rows.propagate(family, found, rest)
        elif self.method == "corrected":
            found = self.rows.corrected(family, found)
        ones = np.ones(len(points))
        return AtNodes(found.factor, found.point, ones, found.log_mass + constant, found.settled)


def _prepared(
    family: Family, arrangement: Arrangement, shift: Vector, mean: Vector, block: Block
) -> Block:
    rows = arrangement.arranged(with_flat_response(block), shift)
    if not mean.any():
        return rows
    offset = rows.plus_offset(rows.x @ np.pad(mean, (0, arrangement.width - len(mean))))
    if family.ratio:
        return replace(rows, offset=offset)
    return replace(rows, y=rows.y - offset, offset=None)  # so that a far origin costs no digits
