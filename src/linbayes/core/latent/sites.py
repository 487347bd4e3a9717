"""A Gaussian stand-in for the likelihood, and the posterior that it gives at some nodes.

Each row's likelihood is replaced by a Gaussian site: its expansion for Newton's method, or what
matches its moments for expectation propagation. A Gaussian response is its own site.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from linbayes.core.fits.history import History
from linbayes.core.linalg.arrays import Array, Indices, Vector
from linbayes.core.posterior.factor import Factor
from linbayes.core.posterior.gaussians import Gaussians
from linbayes.core.priors.roots import ColumnRoot, Root, Roots
from linbayes.core.summaries.cross import Coefficients, CrossProducts
from linbayes.core.summaries.structure import BlockStructure

_WIDE = 48  # dense columns, past which their basis is best multiplied in once


@dataclass(frozen=True)
class Sites:
    """Their log density is constant + natural·β - β·cross·β / 2, for the coefficients β."""

    cross: CrossProducts
    natural: Coefficients
    constant: Vector

    def __add__(self, other: Sites) -> Sites:
        return Sites(
            self.cross + other.cross, self.natural + other.natural, self.constant + other.constant
        )

    def take(self, nodes: Indices) -> Sites:
        return Sites(self.cross.take(nodes), self.natural.take(nodes), self.constant[nodes])

    def solved(self, structure: BlockStructure, roots: Roots) -> Solution:
        factor = Factor.of(structure, roots, self.cross)
        whitened = factor.whitened(self.natural)
        log_mass = self.constant + (whitened.squared_length - factor.log_determinant) / 2
        return Solution(self, factor, factor.step(whitened), log_mass)

    def in_bases(self, structure: BlockStructure, roots: Roots) -> Sites:
        """The same for `without_bases(roots)`, which spares each later factor two products."""
        if not _is_wide(roots):
            return self
        natural = replace(self.natural, border=self.natural.border @ _bases(roots))
        return Sites(in_bases(self.cross, structure, roots), natural, self.constant)


def in_bases(cross: CrossProducts, structure: BlockStructure, roots: Roots) -> CrossProducts:
    if not _is_wide(roots):
        return cross
    from scipy.sparse import csr_array

    change = csr_array(_bases(roots).T)
    nodes = np.arange(len(cross.border))[:, None]
    each = [cross.take(node).mapped(change, sparse=structure.sparse) for node in nodes]
    return CrossProducts.joined(each)


def _bases(roots: Roots) -> Array:
    return np.asarray(block_diag(*(_basis(block) for block, _, _ in roots.border)))


def _is_wide(roots: Roots) -> bool:
    dense = sum(block.shape[0] for block in roots.blocks if isinstance(block, ColumnRoot))
    return dense > max(_WIDE, len(roots.precision) / 8)


def _basis(block: Root) -> Array:
    return np.asarray(block.basis) if isinstance(block, ColumnRoot) else np.eye(block.shape[0])


def without_bases(roots: Roots) -> Roots:
    if not _is_wide(roots):
        return roots
    blocks = (replace(b, basis=None) if isinstance(b, ColumnRoot) else b for b in roots.blocks)
    return Roots(tuple(blocks), roots.nest)


@dataclass(frozen=True)
class Solution:
    sites: Sites
    factor: Factor
    point: Coefficients  # the posterior mean of u
    log_mass: Vector  # the evidence, less the saturated likelihood and any flat prior's volume
    converged: Any = True  # by node
    history: History = field(default_factory=History)  # of Newton's method, at the first node
    row_sites: Mapping[int, Array] = field(default_factory=dict)  # EP's, by each tile's first row
    information: CrossProducts | None = None  # where the posterior is wider than the sites say
    variational: bool = False  # whether it is the closest Gaussian, whose log mass is a bound

    @cached_property
    def gaussians(self) -> Gaussians:
        return self.factor.gaussians(self.point)
