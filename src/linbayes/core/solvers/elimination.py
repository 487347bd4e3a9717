"""From cross-products and a prior to a Gaussian, taking out the lead grouping's levels first."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linbayes.core.linalg.arrays import (
    EPS,
    Array,
    Indices,
    Matrix,
    Rows,
    Vector,
    dense,
    row_squares,
)
from linbayes.core.linalg.factor import damped_choleskys, invert, solve, solve_each
from linbayes.core.posterior.factored import Gaussians
from linbayes.core.priors.learned import Roots
from linbayes.core.summaries.cross import Arrangement, Cross, Effects, Stack, at_nodes, times


@dataclass(frozen=True)
class Eliminated:
    """The lead's effects given the border, and the border's cross-products without them."""

    inverses: Array  # of each level's Cholesky factor, in the prior's coordinates
    level_roots: Array
    links: Stack
    border: Array
    log_determinant: Vector


def eliminate(cross: Cross, root: Array) -> Eliminated:
    """`root` is the lead's prior. One node's cross-products serve for all."""
    n_nodes, (_, size, _, n_levels) = len(root), cross.lead.shape
    half = np.einsum("nja,njkl->nakl", root, cross.lead)
    precision = np.einsum("nakl,nkb->nabl", half, root) + np.eye(size)[:, :, None]
    # Gram-Schmidt for every level at once; LAPACK's overhead on a 2 x 2 matrix is most of its time.
    inverses = np.zeros_like(precision)
    for at in range(size):
        column, earlier = inverses[:, :, at], inverses[:, :, :at]
        overlaps = np.einsum("njil,njl->nil", earlier, precision[:, :, at])
        column -= np.einsum("njil,nil->njl", earlier, overlaps)
        column[:, at] = 1.0
        column /= np.sqrt(np.maximum(precision[:, at, at] - (overlaps**2).sum(axis=1), 1.0))[
            :, None
        ]
    level_roots = np.einsum("nja,nail->njil", root, inverses)
    log_determinant = -2 * np.log(np.einsum("niil->nil", inverses)).sum(axis=(1, 2))
    if isinstance(cross.coupling, list):
        couplings = cross.coupling * (n_nodes // len(cross.coupling))
        links: Stack = list(map(_sparse_links, couplings, level_roots))
        taken = np.stack([dense(each @ each.T) for each in links])
    else:
        coupling = cross.coupling.reshape(*cross.border.shape[:2], size, n_levels)
        links = np.einsum("nmjl,njil->nmil", coupling, level_roots)
        links = links.reshape(n_nodes, coupling.shape[1], size * n_levels)
        taken = links @ links.swapaxes(-1, -2)
    border = np.subtract(cross.border, taken, out=taken)
    # Under a huge scale the two nearly cancel, and rounding must not leave less than nothing.
    np.einsum("nii->ni", border)[:] += 16 * EPS * np.einsum("nii->ni", cross.border)
    return Eliminated(inverses, level_roots, links, border, log_determinant)


def _sparse_links(coupling: Rows, level_roots: Array) -> Rows:
    from scipy.sparse import block_array, diags_array

    if len(level_roots) == 1:
        data = coupling.data * level_roots[0, 0, coupling.indices]
        return type(coupling)((data, coupling.indices, coupling.indptr), shape=coupling.shape)
    return coupling @ block_array(
        [list(map(diags_array, row)) for row in level_roots], format="csr"
    )


def lead_root(arrangement: Arrangement, roots: Roots) -> Array:
    return roots.groups[arrangement.lead] if roots.groups else roots.dense[:, :0, :0]


def _through(arrangement: Arrangement, roots: Roots, matrix: Array, *, back: bool) -> Array:
    """The border's prior root times `matrix` or, going `back`, its transpose."""
    first = roots.dense.swapaxes(-1, -2) if back else roots.dense
    start, end = first.shape[2], first.shape[1]
    found = np.empty((len(first), matrix.shape[1] - start + end, matrix.shape[2]))
    np.matmul(first, matrix[:, :start], out=found[:, :end])
    for at, place in arrangement.places.items():
        root, size = (
            roots.groups[at].swapaxes(-1, -2) if back else roots.groups[at],
            place.stop - place.start,
        )
        own, target = matrix[:, start : start + size], found[:, end : end + size]
        if root.shape[1] == 1:
            np.multiply(root, own, out=target)
        else:
            target[:] = (root @ own.reshape(len(own), root.shape[1], -1)).reshape(target.shape)
        start, end = start + size, end + size
    return found


@dataclass(frozen=True)
class Factor:
    """Of the posterior precision, in the coordinates u in which the prior is standard normal."""

    arrangement: Arrangement
    roots: Roots
    lead: Eliminated
    border: list[Matrix]

    @staticmethod
    def of(arrangement: Arrangement, roots: Roots, lead: Eliminated) -> Factor:
        half = _through(arrangement, roots, lead.border, back=True)
        precision = _through(arrangement, roots, half.swapaxes(-1, -2), back=True)
        np.einsum("nii->ni", precision)[:] += _prior_precision(roots, precision.shape[1])
        return Factor(arrangement, roots, lead, damped_choleskys(precision))

    def take(self, nodes: Indices) -> Factor:
        lead, roots = self.lead, self.roots
        return Factor(
            self.arrangement,
            Roots(roots.dense[nodes], roots.precision, tuple(root[nodes] for root in roots.groups)),
            Eliminated(
                lead.inverses[nodes],
                lead.level_roots[nodes],
                at_nodes(lead.links, nodes),
                lead.border[:0],  # the factor has taken its place
                lead.log_determinant[nodes],
            ),
            [self.border[node] for node in nodes],
        )

    @cached_property
    def log_determinant(self) -> Vector:
        diagonals = np.array([factor.diagonal() for factor in self.border])
        return self.lead.log_determinant + 2 * np.log(np.abs(diagonals)).sum(axis=1)

    @cached_property
    def inverse(self) -> Array:
        return np.array([invert(factor) for factor in self.border])

    def whitened(self, pull: Effects) -> Effects:
        """Its squares add up to twice what the pull adds to the log evidence."""
        lead = np.einsum("njil,njl->nil", self.lead.level_roots, pull.lead)
        left = pull.border - times(self.lead.links, lead.reshape(len(lead), lead[0].size))
        pulled = _through(self.arrangement, self.roots, left[:, :, None], back=True)[:, :, 0]
        return Effects(solve_each(self.border, pulled, transposed=True), lead)

    def point(self, whitened: Effects) -> Effects:
        border = solve_each(self.border, whitened.border)
        moved = _through(self.arrangement, self.roots, border[:, :, None], back=False)[:, :, 0]
        taken = times(self.lead.links, moved, transposed=True).reshape(whitened.lead.shape)
        return Effects(
            border, np.einsum("nail,nil->nal", self.lead.inverses, whitened.lead - taken)
        )

    def coefficients(self, point: Effects) -> Effects:
        """Less the prior's mean."""
        border = _through(self.arrangement, self.roots, point.border[:, :, None], back=False)
        return Effects(border[:, :, 0], lead_root(self.arrangement, self.roots) @ point.lead)

    def penalty(self, point: Effects) -> Vector:
        precision = _prior_precision(self.roots, point.border.shape[1])
        return (point.border**2 @ precision + (point.lead**2).sum(axis=(1, 2))) / 2

    def gaussians(self, point: Effects) -> Gaussians:
        root = _through(self.arrangement, self.roots, self.inverse, back=False)
        lead = self.lead
        return Gaussians(
            self.coefficients(point), root, lead.level_roots, lead.links, self.roots.groups
        )

    def dense_root(self) -> Array:
        """Of the covariance of [1, slopes] alone, which needs no whole inverse."""
        missing = len(self.border[0]) - self.roots.dense.shape[2]
        rows = np.pad(self.roots.dense.swapaxes(-1, -2), ((0, 0), (0, missing), (0, 0)))
        return np.array(
            [solve(f, v, transposed=True).T for f, v in zip(self.border, rows, strict=True)]
        )

    def learned_shares(self) -> Matrix:
        """For each dense coordinate, the share of its precision that the rows gave it."""
        precision = self.roots.precision
        return 1 - precision * row_squares(self.inverse[:, : len(precision)])

    def test_shares(self) -> Matrix:
        """The diagonal of 2F - F², where F takes the unpenalised fit to this one."""
        precision, whole = self.roots.precision, _prior_precision(self.roots, len(self.border[0]))
        covariance = self.inverse[:, : len(precision)] @ self.inverse.swapaxes(-1, -2)
        return 1 - precision * (covariance**2 @ whole)


def _prior_precision(roots: Roots, size: int) -> Vector:
    return np.append(roots.precision, np.ones(size - len(roots.precision)))


def factorise(arrangement: Arrangement, roots: Roots, cross: Cross) -> Factor:
    return Factor.of(arrangement, roots, eliminate(cross, lead_root(arrangement, roots)))


def squared_length(effects: Effects) -> Vector:
    return row_squares(effects.border) + (effects.lead**2).sum(axis=(1, 2))
