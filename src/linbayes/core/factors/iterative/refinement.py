"""Finding a covariance of the other effects that is right for any question, and checking it.

The preconditioner alone would say that z has unit covariance. That is too narrow for a level whose
few rows tie it to a few others, and for a region of levels that few rows link with the rest. A
sparse change of coordinates mends the first, and a matrix of low rank the second. Both grow until
exact solves agree with them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import csr_array

from linbayes.common.arrays import Indices, Matrix, Rows, or_one
from linbayes.core.factors.iterative.covariance import EXACT_ENOUGH, LevelCovariance
from linbayes.core.factors.iterative.levels import CrossedLevels
from linbayes.core.factors.iterative.schur import LINKED, OtherLevels, Spikes, random_signs
from linbayes.core.factors.iterative.sparse_blocks import (
    diagonal_matrix,
    off_diagonal,
    product_work,
    row_products,
)
from linbayes.errors import InputError

# A sum of squares off the diagonal, in one row of K. Under it, sds are within about 1%.
_NEARLY_DIAGONAL = 0.03
_LEAST_ENTRY = 0.01  # of K, for the change of coordinates to take it in
_MOST_SHARPENINGS = 3
_MOST_WORK = 2**27  # multiplications in one sparse product, which take about a second
# The numbers of slow directions and of draws that are tried in turn.
_RANKS = ((0, 32), (64, 64), (192, 128), (512, 256), (1024, 512))
_MOST_CELLS = 2**25  # of one array: 256 MB
_WANTED_ERROR, _MOST_ERROR = 0.02, 0.05  # in the sd of any effect that is checked
_N_SCREENING = 24  # probes, which say whose sds seem worst
_N_CHECKED = 8  # of each grouping's effects that seem worst, and as many that are evenly spread
_ROUGH_TOLERANCE = 1e-2  # of a solve that needs to be right only in its square
_NEGLIGIBLE = 1e-3  # a change in the variance along an axis


@dataclass(frozen=True)
class Refinement:
    """The covariance C S Cᵀ of z, for a sparse C and a covariance S that has spikes."""

    change: Rows | None  # None for the identity
    spikes: Spikes

    @staticmethod
    def checked(levels: CrossedLevels) -> Refinement:
        """Return the first under which the effects' sds agree with exact solves, or refuse."""
        rough = LevelCovariance(levels, levels.others.constants)
        change = _sharpening(levels)
        levels, n_effects = _changed(levels, change), levels.spans[-1].stop
        affordable = [rank for rank in _RANKS[1:] if n_effects * sum(rank) <= _MOST_CELLS]
        tried = []
        for n_slow, n_draws in (_RANKS[0], *affordable):
            spikes = _spikes(levels.others, n_slow, n_draws)
            tried.append((_worst_error(LevelCovariance(levels, spikes), rough), spikes))
            if tried[-1][0] <= _WANTED_ERROR:
                break
        error, spikes = min(tried, key=lambda attempt: attempt[0])
        if error > _MOST_ERROR:
            raise InputError(
                "So few rows link the crossed groupings' levels that their sds would be up to "
                f"{error:.0%} off. The coefficients and the scales are not affected. For intervals "
                "of levels and of predictions, fit each region of linked levels by itself, or "
                "merge the levels of one grouping into larger ones."
            )
        return Refinement(change, spikes)

    def of(self, levels: CrossedLevels) -> LevelCovariance:
        return LevelCovariance(_changed(levels, self.change), self.spikes)


def _changed(levels: CrossedLevels, change: Rows | None) -> CrossedLevels:
    """Return the same posterior in the coordinates v, where z = change @ v."""
    if change is None:
        return levels
    others = levels.others
    root, constants = others.root @ change, change.T @ others.constant_z
    return replace(levels, others=replace(others, root=root, constant_z=constants))


def _sharpening(levels: CrossedLevels) -> Rows | None:
    """Return a sparse C for which CᵀK C is nearer the identity than K, with a unit diagonal.

    It takes Newton and Schulz's steps towards K^(-1/2). With E = I - K, each multiplies by
    I + E / 2, which leaves about 3E² / 4. Small entries are dropped, to keep it sparse.
    """
    others = levels.others
    squares = others.off_diagonal_squares()
    chosen = np.flatnonzero(squares > LINKED)
    passed = levels.passed[:, chosen]
    if squares.max() < _NEARLY_DIAGONAL or product_work(passed.T, passed) > _MOST_WORK:
        return None
    original = precision = others.entries(chosen)
    change = identity = diagonal_matrix(np.ones(len(chosen)))
    for _ in range(_MOST_SHARPENINGS):
        excess = off_diagonal(precision, _LEAST_ENTRY)
        if row_products(excess, excess).max() < _NEARLY_DIAGONAL:
            break
        step = change @ (identity - excess / 2)
        step = off_diagonal(step, _LEAST_ENTRY / 2) + diagonal_matrix(step.diagonal())
        if product_work(passed, step) > _MOST_CELLS or product_work(original, step) > _MOST_WORK:
            break
        moved = original @ step
        scaling = diagonal_matrix(row_products(step.T, moved.T) ** -0.5)
        change, moved = step @ scaling, moved @ scaling
        if product_work(change.T, moved) > _MOST_WORK:
            break
        precision = change.T @ moved
    return None if change is identity else _among_all(change, chosen, others.size)


def _among_all(matrix: Rows, chosen: Indices, size: int) -> Rows:
    """Return the identity of this size, with a matrix in the chosen rows and columns."""
    entries, rest = matrix.tocoo(), np.setdiff1d(np.arange(size), chosen)
    places = np.append(chosen[entries.row], rest), np.append(chosen[entries.col], rest)
    return csr_array((np.append(entries.data, np.ones(len(rest))), places), shape=(size, size))


def _orthonormal(vectors: Matrix) -> Matrix:
    return np.asarray(np.linalg.qr(vectors)[0])


def _spikes(others: OtherLevels, n_slow: int, n_draws: int) -> Spikes:
    """Approximate K⁻¹ exactly in the constants and some slow directions, and by draws in the rest.

    Let the columns of V solve for those directions, with VᵀKV = I, and let P = I - V VᵀK. Then
    K⁻¹ = V Vᵀ + P K⁻¹Pᵀ, which is deflation. With E = I - K, the middle K⁻¹ is I + E + E K⁻¹E. Its
    last term is the covariance of E z, which the draws estimate. The term E is left out, as its
    diagonal is 0 and the sparse coordinates have taken in its large entries.
    """
    targets = others.constants.axes
    if others.size <= 2 * (n_slow + n_draws):
        targets = np.eye(others.size)
    elif n_slow:
        slow = random_signs(others.size, n_slow, seed=1)
        for _ in range(2):  # subspace iteration on K⁻¹ - I
            slow = _orthonormal(others.solve(slow, _ROUGH_TOLERANCE) - slow)
        targets = _orthonormal(np.hstack([targets, slow]))
    solved = _orthonormal(others.solve(targets, EXACT_ENOUGH))
    moved = others.times(solved)
    values, axes = np.linalg.eigh(solved.T @ moved)
    whitening = axes[:, values > 0] / np.sqrt(values[values > 0])
    solved, moved = solved @ whitening, moved @ whitening

    drawn = others.drawn(random_signs(others.size, n_draws, seed=2))
    rest = (drawn - others.times(drawn)) / math.sqrt(n_draws)
    rest -= solved @ (moved.T @ rest)

    basis = _orthonormal(np.hstack([solved, moved, rest]))
    v, u, t = (basis.T @ vectors for vectors in (solved, moved, rest))
    projection = np.eye(len(v)) - v @ u.T
    variances, axes = np.linalg.eigh(v @ v.T + projection @ projection.T + t @ t.T)
    matters = np.abs(variances - 1) > _NEGLIGIBLE
    return Spikes(basis @ axes[:, matters], np.maximum(variances[matters], 0.0))


def _worst_error(covariance: LevelCovariance, rough: LevelCovariance) -> float:
    """Return the largest relative error in the sds of some effects, by exact solves.

    Probes first give a rough estimate of every effect's error, so that the worst are among them.
    An error is taken beside the sd without the constants' part, which the `rough` covariance gives,
    since that part cancels in a prediction.
    """
    levels, spikes, variances = covariance.levels, covariance.spikes, covariance.variances
    signs = random_signs(levels.others.size, _N_SCREENING, seed=3)
    gaps = levels.others.solve(signs, _ROUGH_TOLERANCE) - spikes.times_root(
        spikes.times_root(signs)
    )
    left, right = (levels.effects(levels.coordinates(z)) for z in (signs, gaps))
    sizes = or_one(rough.levels.local_variances + np.maximum(variances - rough.variances, 0.0))
    errors = np.abs(np.einsum("ep,ep->e", left, right)) / sizes
    chosen = []
    for span in levels.spans:
        chosen.append(span.start + np.argsort(-errors[span])[:_N_CHECKED])
        chosen.append(np.linspace(span.start, span.stop - 1, _N_CHECKED).astype(np.intp))
    checked = np.unique(np.concatenate(chosen))
    units = np.zeros((len(variances), len(checked)))
    units[checked, np.arange(len(checked))] = 1.0
    exact = levels.solve(levels.in_coordinates(units), EXACT_ENOUGH).squares
    return float((np.abs(variances[checked] - exact) / sizes[checked]).max()) / 2
