"""The precision of the other groupings' effects, once the innermost grouping's are integrated out.

It is A = I + LᵀSL, for their prior's root L and the Schur complement S = N - BᵀB. N has their
cross-products with each other, and B their links with the innermost levels. S is nearly dense, so
it is only ever multiplied by.

The preconditioner is a sparse root G of an approximation to A⁻¹. In the coordinates z, where
u = G z, the precision K = GᵀAG has a unit diagonal and is close to the identity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from linbayes.common.arrays import Array, Indices, Matrix, Rows, Vector, or_one, row_squares
from linbayes.core.factors.cholesky.level_blocks import inverse_cholesky
from linbayes.core.factors.iterative.sparse_blocks import (
    diagonal_matrix,
    gram_within_clusters,
    inverse_root,
    level_matrix,
    multiplied,
    within_clusters,
)
from linbayes.core.factors.structure import Crossing
from linbayes.core.linalg.chains import product, transposed
from linbayes.core.linalg.krylov import Krylov, NotConverged, conjugate_gradients
from linbayes.core.linalg.stacks import by_level
from linbayes.core.priors.roots import LevelRoot
from linbayes.errors import InputError

_PROBE_TOLERANCE = 1e-4  # a quadratic form's error is its square
_N_ROW_PROBES = 16  # which estimate each row's sum of squares to about a third
# A sum of squares off K's diagonal that is worth a look. Each member of a cluster of 64 has 1 / 64.
LINKED = 0.008
_DRAW_TOLERANCE = 1e-3
_DRAWS_AT_ONCE = 32  # each keeps a vector for each step


@dataclass(frozen=True)
class Spikes:
    """A covariance that is the identity, but for its variances along some orthonormal axes."""

    axes: Matrix
    variances: Vector

    def times_root(self, z: Matrix) -> Matrix:
        """Multiply by its symmetric root."""
        return z + (self.axes * (np.sqrt(self.variances) - 1)) @ (self.axes.T @ z)


class Probes(NamedTuple):
    """Columns y and x whose product x yᵀ is an unbiased estimate of K⁻¹."""

    y: Matrix
    excess: Matrix  # (I - K) x, so that its product with yᵀ estimates K⁻¹ - I
    log_determinants: Vector  # of K, as each of the random columns estimates it


def random_signs(size: int, count: int, seed: int = 0) -> Matrix:
    """Return columns of ±1, which are the same in every run."""
    return np.where(np.random.default_rng(seed).random((size, count)) < 0.5, -1.0, 1.0)


@dataclass(frozen=True)
class OtherLevels:
    """That precision at one node. Vectors are the columns of a matrix."""

    among: Rows  # N
    links: Rows  # B
    prior_root: Rows  # L
    root: Rows  # G
    cluster_root: Rows  # its part within the clusters, which is all of it if none has a parent
    log_preconditioner: float  # the log determinant of (G Gᵀ)⁻¹
    constant_z: Matrix  # for each term of each grouping, the z that moves all its levels alike
    n_probes: int

    @staticmethod
    def of(
        among: Rows,
        links: Rows,
        withins: Sequence[Array],
        priors: Sequence[LevelRoot],
        crossing: Crossing,
    ) -> OtherLevels:
        """Find the preconditioner. `withins` has each grouping's blocks of N, level by level.

        It has two parts. Children are measured from what their parents' effects lead them to, and
        in those coordinates each cluster's block of the precision is then factored.
        """
        prior_root = level_matrix(
            [np.repeat(prior.values[0][:, :, None], prior.n_levels, axis=2) for prior in priors]
        )
        to_u, new_among, new_links = _apart_from_parents(
            among, links, prior_root, withins, priors, crossing
        )
        clusters = crossing.clusters
        schur = within_clusters(new_among, clusters) - gram_within_clusters(new_links, clusters)
        information = multiplied(multiplied(prior_root.T, schur), prior_root)
        root, log_determinant = inverse_root(information, clusters)
        n_levels = [prior.n_levels for prior in priors for _ in range(prior.values.shape[1])]
        ones = np.repeat(np.eye(len(n_levels)), n_levels, axis=0)
        constant_z = root.T @ (ones + information @ ones)
        whole_root = root if to_u is None else multiplied(to_u, root)
        return OtherLevels(
            among,
            links,
            prior_root,
            whole_root,
            root,
            log_determinant,
            constant_z,
            crossing.n_probes,
        )

    @property
    def size(self) -> int:
        return int(self.root.shape[0])

    @cached_property
    def _transposes(self) -> tuple[Rows, Rows, Rows]:
        return self.links.T, self.prior_root.T, self.root.T

    def precision_times(self, u: Matrix) -> Matrix:
        """Return A u."""
        links, prior_root, _ = self._transposes
        effects = self.prior_root @ u
        return np.asarray(u + prior_root @ (self.among @ effects - links @ (self.links @ effects)))

    def times(self, z: Matrix) -> Matrix:
        """Return K z."""
        return np.asarray(self._transposes[2] @ self.precision_times(self.root @ z))

    @cached_property
    def constants(self) -> Spikes:
        """The approximation to K⁻¹ that is the identity but where a term's levels move alike.

        The innermost levels can offset such a move, so only the priors resist it. Its variance may
        be hundreds of times what a diagonal would say. These are K's Ritz values in that space.
        """
        basis = np.linalg.qr(self.constant_z)[0]
        values, axes = np.linalg.eigh(basis.T @ self.times(basis))
        return Spikes(basis @ axes, 1 / np.where(values > 0, values, 1.0))

    def deflated_times(self, z: Matrix) -> Matrix:
        """Return J K J z, for the root J of the `constants`. Its eigenvalues are near 1."""
        return self.constants.times_root(self.times(self.constants.times_root(z)))

    def off_diagonal_squares(self) -> Vector:
        """Estimate the sum of the squares of each row of K - I, apart from the constants."""
        signs = random_signs(self.size, _N_ROW_PROBES)
        return row_squares(self.deflated_times(signs) - signs) / _N_ROW_PROBES

    def entries(self, chosen: Indices, most_links: float = math.inf) -> Rows:
        """Return K among some effects, without any innermost level that links more of them."""
        in_u = self.root[:, chosen]
        effects = multiplied(self.prior_root, in_u)
        passed = self.links @ effects
        passed = passed[np.flatnonzero(np.diff(passed.indptr) <= most_links)]
        return csr_array(in_u.T @ in_u + effects.T @ (self.among @ effects) - passed.T @ passed)

    def iterated(self, right: Matrix, tolerance: float, keeps_residuals: bool = False) -> Krylov:
        """Run conjugate gradients on J K J."""
        try:
            return conjugate_gradients(
                self.deflated_times, right, tolerance, keeps_residuals=keeps_residuals
            )
        except NotConverged:
            raise InputError(
                "The crossed groupings' effects can't be told apart, as too few rows link their "
                "levels and the noise is too small beside them. Drop one of the groupings, or "
                "merge its levels into larger ones."
            ) from None

    def solve(self, right: Matrix, tolerance: float) -> Matrix:
        """Return K⁻¹ right."""
        deflated = self.constants.times_root(right)
        return self.constants.times_root(self.iterated(deflated, tolerance).solution)

    def drawn(self, normals: Matrix) -> Matrix:
        """Turn standard normals into exact draws of z, whose covariance is K⁻¹."""
        by_batch = (
            self.iterated(normals[:, start : start + _DRAWS_AT_ONCE], _DRAW_TOLERANCE, True)
            for start in range(0, normals.shape[1], _DRAWS_AT_ONCE)
        )
        whitened = np.hstack([krylov.applied(lambda values: values**-0.5) for krylov in by_batch])
        return self.constants.times_root(whitened)

    @cached_property
    def probes(self) -> Probes:
        """Hutchinson's estimates, with Lanczos quadrature for the log (Ubaru, Chen and Saad, 2017).

        With M = J K J, the log determinant of K is trace(log M) - 2 log|J|. Most of log M is M - I,
        whose trace is known since K's diagonal is 1. So the probes estimate only what is left.
        The constants' axes are probes too, and the random ones are taken across them.
        """
        constants, n_exact = self.constants, len(self.constants.variances)
        signs = random_signs(self.size, self.n_probes)
        right = np.hstack([constants.axes, signs - constants.axes @ (constants.axes.T @ signs)])
        krylov = self.iterated(right, _PROBE_TOLERANCE)
        forms = krylov.quadratic_forms(lambda values: np.log(values) - values + 1)
        known = (1 - 1 / constants.variances - np.log(constants.variances) + forms[:n_exact]).sum()
        # K x is J⁻¹ times the right side less the residual, which needs no further product.
        narrowed = Spikes(constants.axes, 1 / constants.variances)
        excess = constants.times_root(krylov.solution) - narrowed.times_root(
            right - krylov.residual
        )
        weights = np.append(np.ones(n_exact), np.full(self.n_probes, 1 / self.n_probes))
        return Probes(constants.times_root(right) * weights, excess, known + forms[n_exact:])

    @property
    def log_determinant(self) -> float:
        """The log determinant of A."""
        return self.log_preconditioner + float(self.probes.log_determinants.mean())


def _apart_from_parents(
    among: Rows,
    links: Rows,
    prior_root: Rows,
    withins: Sequence[Array],
    priors: Sequence[LevelRoot],
    crossing: Crossing,
) -> tuple[Rows | None, Rows, Rows]:
    """Change to coordinates in which a parent's move brings its children's response with it.

    A school's effect is far less sure than its rows say, since its teachers' effects can offset it.
    With F from `_responses` and the prior covariance V = L Lᵀ, the effects are (I - V F) times the
    new ones, and u is (I - LᵀF L) times its new coordinates. That keeps the form of A, with another
    N and B, and its determinant. The results are the second map, if there is one, and N and B.
    """
    to_u, identity = None, diagonal_matrix(np.ones(among.shape[0]))
    original, start = among, 0
    for within, prior in zip(withins, priors, strict=True):
        span = range(start, start + math.prod(within.shape[1:]))
        start = span.stop
        is_chosen = (span.start <= crossing.children) & (crossing.children < span.stop)
        if not is_chosen.any():
            continue
        pairs = crossing.children[is_chosen], crossing.parents[is_chosen]
        responses = _responses(original, among, links, within, prior, span, pairs)
        in_u = prior_root.T @ responses
        change = identity - prior_root @ in_u
        among = change.T @ among @ change - responses - responses.T + in_u.T @ in_u
        among, links = among.tocsr(), links @ change
        step = identity - in_u @ prior_root
        to_u = step if to_u is None else to_u @ step
    return to_u, among, links


def _responses(
    original: Rows,
    among: Rows,
    links: Rows,
    within: Array,
    prior: LevelRoot,
    span: range,
    pairs: tuple[Indices, Indices],
) -> Rows:
    """Return the F for which one grouping's effects, in `span`, respond to their parents' by -V F.

    A level's block is (I + H V)⁻¹H times the share of its rows that the parent has. H is the
    information that it has left when its siblings move with it: its own block of N, times the
    part of its link with the parent that remains in S.
    """
    children, parents = pairs
    direct = original[children, parents]
    through_innermost = links[:, span.start : span.stop].T @ links[:, span.stop :]
    left = among[children, parents] - through_innermost[children - span.start, parents - span.stop]
    levels = (children - span.start) % prior.n_levels
    remaining, whole = by_level(levels, prior.n_levels, np.array([left, direct]))
    information = within[None] * np.clip(remaining / or_one(whole), 0.0, 1.0)
    values = prior.values[..., None]
    explained = product(information, product(values, inverse_cholesky(values, information)))
    blocks = level_matrix([(information - product(explained, transposed(explained)))[0]])
    shares = direct / or_one(original.diagonal()[children])
    shape = len(span), among.shape[1]
    entries = (blocks @ csr_array((shares, (children - span.start, parents)), shape=shape)).tocoo()
    return csr_array((entries.data, (entries.row + span.start, entries.col)), shape=among.shape)
