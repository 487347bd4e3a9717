"""Sparse matrices that are block-diagonal, by level or by cluster of levels.

A grouping's effects are numbered term by term, so a level's block is spread along the diagonal.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import combinations_with_replacement

import numpy as np
from scipy.sparse import csr_array

from linbayes.common.arrays import Array, Indices, Rows, Vector

_LEAST_PRECISION = 0.5  # the share of the prior's precision that a likelihood must leave


def level_matrix(by_grouping: Iterable[Array]) -> Rows:
    """Return the matrix of each level's block, from arrays of shape (terms, terms, levels)."""
    values, columns, counts, start = [], [], [], 0
    for blocks in by_grouping:
        n_terms, _, n_levels = blocks.shape
        places = start + np.arange(n_levels)[:, None] + n_levels * np.arange(n_terms)
        values.append(blocks.transpose(0, 2, 1).ravel())
        columns.append(np.tile(places.ravel(), n_terms))
        counts.append(np.full(n_terms * n_levels, n_terms))
        start += n_terms * n_levels
    row_starts = np.cumsum(np.concatenate([[0], *counts]), dtype=np.int32)
    entries = np.concatenate(values), np.concatenate(columns).astype(np.int32), row_starts
    return csr_array(entries, shape=(start, start))


def diagonal_matrix(values: Vector) -> Rows:
    return level_matrix([values[None, None]])


def _diagonal_of(matrix: Rows) -> Vector | None:
    """Return the diagonal of a matrix that has no other entries, or else None."""
    size = matrix.shape[0]
    if matrix.shape[1] != size or matrix.nnz > size:
        return None
    diagonal: Vector = matrix.diagonal()
    return diagonal if np.count_nonzero(diagonal) == np.count_nonzero(matrix.data) else None


def _with_values(matrix: Rows, values: Vector) -> Rows:
    """Give a pattern other values. SciPy sorts in place, so one out of order is copied."""
    entries = values, matrix.indices, matrix.indptr
    return csr_array(entries, shape=matrix.shape, copy=not matrix.has_canonical_format)


def multiplied(left: Rows, right: Rows) -> Rows:
    """Multiply two sparse matrices. Where one is diagonal, that only scales the other's entries."""
    left, right = left.tocsr(), right.tocsr()
    if (factors := _diagonal_of(right)) is not None:
        return _with_values(left, left.data * factors.take(left.indices))
    if (factors := _diagonal_of(left)) is not None:
        return _with_values(right, right.data * np.repeat(factors, np.diff(right.indptr)))
    return left @ right


def product_work(left: Rows, right: Rows) -> float:
    """Return the number of multiplications in the product of two sparse matrices."""
    in_columns = np.bincount(left.tocsr().indices, minlength=left.shape[1])
    return float(in_columns @ np.diff(right.tocsr().indptr).astype(float))


def off_diagonal(matrix: Rows, least: float = 0.0) -> Rows:
    """Keep the entries off the diagonal whose size is over `least`."""
    entries = matrix.tocoo()
    is_kept = (entries.row != entries.col) & (np.abs(entries.data) > least)
    places = entries.row[is_kept], entries.col[is_kept]
    return csr_array((entries.data[is_kept], places), shape=matrix.shape)


def row_products(left: Rows, right: Rows) -> Vector:
    """Return the inner product of each row of one sparse matrix with the same row of another."""
    products = _with_values(left, left.data**2) if left is right else left.multiply(right)
    return np.asarray(products @ np.ones(left.shape[1]))


def level_grams(matrix: Rows, n_terms: int) -> Array:
    """Return each level's block of M Mᵀ, where M has a row for each effect of one grouping."""
    n_levels = matrix.shape[0] // n_terms
    by_term = [matrix[start : start + n_levels] for start in n_levels * np.arange(n_terms)[1:]]
    by_term.insert(0, matrix[:n_levels] if by_term else matrix)
    grams = np.empty((n_terms, n_terms, n_levels))
    for j, k in combinations_with_replacement(range(n_terms), 2):
        grams[j, k] = grams[k, j] = row_products(by_term[j], by_term[k])
    return grams


def _are_alone(clusters: Indices) -> bool:
    return int(clusters.max()) + 1 == len(clusters)


def within_clusters(matrix: Rows, clusters: Indices) -> Rows:
    """Keep the entries of a square matrix that join two effects of one cluster."""
    if _are_alone(clusters):
        return diagonal_matrix(matrix.diagonal())
    entries = matrix.tocoo()
    is_kept = clusters[entries.row] == clusters[entries.col]
    places = entries.row[is_kept], entries.col[is_kept]
    return csr_array((entries.data[is_kept], places), shape=matrix.shape)


def gram_within_clusters(matrix: Rows, clusters: Indices) -> Rows:
    """Return `within_clusters` of MᵀM, without forming the rest of it.

    Each row of M is cut into one for each cluster that it reaches, so no other product arises.
    """
    if _are_alone(clusters):
        return diagonal_matrix(_with_values(matrix, matrix.data**2).sum(axis=0))
    order = np.argsort(clusters, kind="stable")
    by_cluster = matrix[:, order]
    by_cluster.sort_indices()
    starts_row = np.diff(clusters[order].take(by_cluster.indices), prepend=-1, append=-1) != 0
    starts_row[by_cluster.indptr] = True
    row_starts = np.flatnonzero(starts_row)
    entries = by_cluster.data, order.take(by_cluster.indices), row_starts
    cut = csr_array(entries, shape=(len(row_starts) - 1, len(clusters)))
    return cut.T.tocsr() @ cut


def inverse_root(information: Rows, clusters: Indices) -> tuple[Rows, float]:
    """Return G and log|P|, where G Gᵀ = P⁻¹ for P = I + an information that is within clusters.

    Clusters of one size are factored together.
    """
    if _are_alone(clusters):
        precisions = np.maximum(1 + information.diagonal(), _LEAST_PRECISION)
        return diagonal_matrix(precisions**-0.5), float(np.log(precisions).sum())
    sizes = np.bincount(clusters)[clusters]
    order = np.lexsort((clusters, sizes))
    rows, columns, values, log_determinant = [], [], [], 0.0
    for size in np.unique(sizes):
        members = order[sizes[order] == size].reshape(-1, size)
        across, down = np.tile(members, size).ravel(), np.repeat(members, size)
        blocks = information[down, across].reshape(-1, size, size) + np.eye(size)
        lower = _choleskys(blocks)
        log_determinant += 2 * np.log(np.einsum("cii->ci", lower)).sum()
        first, second = np.tril_indices(size)
        rows.append(members[:, second].ravel())
        columns.append(members[:, first].ravel())
        values.append(np.linalg.inv(lower)[:, first, second].ravel())
    places = np.concatenate(rows).astype(np.int32), np.concatenate(columns).astype(np.int32)
    root = csr_array((np.concatenate(values), places), shape=information.shape)
    return root, float(log_determinant)


def _choleskys(blocks: Array) -> Array:
    """Return lower Cholesky factors. Where a likelihood curves upwards, eigenvalues are raised."""
    try:
        return np.asarray(np.linalg.cholesky(blocks), np.float64)
    except np.linalg.LinAlgError:
        values, axes = np.linalg.eigh(blocks)
        raised = (axes * np.maximum(values, _LEAST_PRECISION)[:, None]) @ axes.swapaxes(1, 2)
        return np.asarray(np.linalg.cholesky(raised), np.float64)
