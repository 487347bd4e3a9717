"""A Gaussian stand-in for the likelihood, and the posterior that it gives at some nodes.

Each row's likelihood is replaced by a Gaussian site: its expansion for Newton's method, or what
matches its moments for expectation propagation. A Gaussian response is its own site.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Matrix, Vector
from linbayes.core.factors.coefficients import Coefficients
from linbayes.core.factors.protocol import Factor, Gaussians, Information, joined_information
from linbayes.core.factors.structure import Structure
from linbayes.core.fits.history import History
from linbayes.core.priors.roots import Roots

_WIDE = 48  # plain coefficients, past which their basis is best multiplied in once


@dataclass(frozen=True)
class Sites:
    """The product of the rows' Gaussian sites, as a function of the coefficients β.

    Its log is constant + naturalᵀβ - βᵀ cross β / 2, at each node.
    """

    cross: Information
    natural: Coefficients
    constant: Vector

    def __add__(self, other: Sites) -> Sites:
        return Sites(
            self.cross + other.cross, self.natural + other.natural, self.constant + other.constant
        )

    def take(self, nodes: Indices) -> Sites:
        return Sites(self.cross.take(nodes), self.natural.take(nodes), self.constant[nodes])

    def solved(self, structure: Structure, roots: Roots) -> Solution:
        """Multiply the sites by a prior, and return the Gaussian posterior and its mass."""
        factor = self.cross.factor(structure, roots)
        step = factor.solve(self.natural)
        log_mass = self.constant + (step.squared_length - factor.log_determinant) / 2
        return Solution(self, factor, step.move, log_mass)

    def in_bases(self, structure: Structure, roots: Roots) -> Sites:
        """Return the sites that go with `without_bases`, which spares each factor two products."""
        if (basis := _wide_basis(structure, roots)) is None:
            return self
        natural = self.natural.spliced(0, len(basis), self.natural.plain(len(basis)) @ basis)
        return Sites(self.cross.in_basis(structure, basis), natural, self.constant)


def in_bases(cross: Information, structure: Structure, roots: Roots) -> Information:
    """Return the information that goes with `without_bases`."""
    basis = _wide_basis(structure, roots)
    return cross if basis is None else cross.in_basis(structure, basis)


def without_bases(structure: Structure, roots: Roots) -> Roots:
    """Leave out the plain coefficients' basis, where that is best multiplied in just once."""
    if _wide_basis(structure, roots) is None:
        return roots
    return Roots((replace(roots.columns, basis=None), *roots.groups))


def _wide_basis(structure: Structure, roots: Roots) -> Matrix | None:
    """Return the plain coefficients' basis, if multiplying by it is much of a factor's cost."""
    n_plain, n_coordinates = roots.columns.shape
    n_factored = structure.width - structure.n_columns + n_coordinates
    return roots.columns.basis if n_plain > max(_WIDE, n_factored / 8) else None


@dataclass(frozen=True)
class Solution:
    """A Gaussian approximation to the coefficients' posterior, at each node."""

    sites: Sites
    factor: Factor
    point: Coefficients  # the posterior mean of u
    log_mass: Vector  # the evidence, less the saturated likelihood and any flat prior's volume
    converged: Mask = field(default_factory=lambda: np.ones(1, dtype=bool))  # by node, or for all
    history: History = field(default_factory=History)  # of Newton's method, at the first node
    row_sites: Mapping[int, Array] = field(default_factory=dict)  # EP's, by each tile's first row
    information: Information | None = None  # where the posterior is wider than the sites say
    variational: bool = False  # whether it is the closest Gaussian, whose log mass is a bound

    @cached_property
    def gaussians(self) -> Gaussians:
        return self.factor.gaussians(self.point)

    def with_nodes(self, nodes: Indices, other: Solution, structure: Structure) -> Solution:
        """Return this solution of Newton's method, with another in place of some of its nodes."""
        order = np.arange(len(self.log_mass))
        order[nodes] = len(order) + np.arange(len(nodes))
        both = self, other
        sites = Sites(
            joined_information([part.sites.cross for part in both]),
            Coefficients.joined([part.sites.natural for part in both]),
            np.concatenate([part.sites.constant for part in both]),
        ).take(order)
        return replace(
            self,
            sites=sites,
            factor=sites.cross.factor(structure, self.factor.roots),
            point=Coefficients.joined([part.point for part in both]).take(order),
            log_mass=np.concatenate([part.log_mass for part in both])[order],
            converged=np.concatenate([part.converged for part in both])[order],
        )
