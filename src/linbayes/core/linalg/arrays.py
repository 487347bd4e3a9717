"""Names for the arrays that the mathematics passes around, and small operations on them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from linbayes.errors import InputError

Array: TypeAlias = NDArray[np.float64]
Vector: TypeAlias = Array
Matrix: TypeAlias = Array
Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]
Rows: TypeAlias = Any
"""A two-dimensional array of any number type, or a SciPy CSR matrix."""

EPS = float(np.finfo(np.float64).eps)


def is_sparse(rows: Rows) -> bool:
    return not isinstance(rows, np.ndarray)


def dense(rows: Rows) -> Matrix:
    return np.asarray(rows.toarray() if is_sparse(rows) else rows, dtype=np.float64)


def row_squares(matrix: Array) -> Array:
    squares: Array = np.einsum("...j,...j->...", matrix, matrix)
    return squares


def column_norms(matrix: Matrix) -> Vector:
    return np.sqrt(row_squares(matrix.T))


def or_one(values: Array) -> Array:
    """A divisor that leaves zeros as they are."""
    return np.where(values > 0, values, 1.0)


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    """As SciPy's, less its overhead, and exact to rounding when one term dwarfs the rest."""
    top = values.max(axis=axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        below = np.exp(values - top)
    at_top = values == top
    rest = np.where(at_top, 0.0, below).sum(axis=axis) + (at_top.sum(axis=axis) - 1)
    total: Array = top.squeeze(axis) + np.log1p(rest)
    return total


def log_softmax(scores: Array, axis: int = -1) -> Array:
    shifted = scores - scores.max(axis=axis, keepdims=True)
    return shifted - np.expand_dims(log_sum_exp(shifted, axis), axis)


def scale_rows(rows: Rows, factors: Vector | None) -> Rows:
    if factors is None:
        return rows
    if not is_sparse(rows):
        return rows * factors[:, None]
    data = rows.data * np.repeat(factors, np.diff(rows.indptr))
    return type(rows)((data, rows.indices, rows.indptr), shape=rows.shape)


def with_zero_columns(rows: Rows, count: int) -> Rows:
    if not count:
        return rows
    shape = rows.shape[0], rows.shape[1] + count
    if is_sparse(rows):
        return type(rows)((rows.data, rows.indices, rows.indptr), shape=shape)
    found = np.zeros(shape, order="F")
    found[:, : rows.shape[1]] = rows
    return found


def padded_entries(rows: Rows) -> tuple[Indices, Matrix]:
    """Each sparse row's columns and values, filled with zeros to the length of the longest."""
    counts = np.diff(rows.indptr)
    present = np.arange(counts.max(initial=0)) < counts[:, None]
    places, values = np.zeros(present.shape, np.intp), np.zeros(present.shape)
    places[present], values[present] = rows.indices, rows.data
    return places, values


def combine_rows(weights: Array, rows: Rows) -> Array:
    """`weights @ rows`. With a short result that operator stops other threads; `dot` doesn't."""
    whole = not is_sparse(rows) and rows.flags.forc  # `dot` would copy any other
    combined: Array = np.dot(weights, rows) if whole else weights @ rows
    return combined


def gram(x: Rows, weights: Vector) -> Matrix:
    """The weighted cross-products of [1, x]."""
    found, roots = np.zeros((x.shape[1] + 1,) * 2), np.sqrt(weights)
    # Dense runs stay in the cache between being scaled and being multiplied.
    step = max(len(roots) if is_sparse(x) else 2**16 // len(found), 4 * len(found))
    for at in range(0, len(roots), step):
        own = roots[at : at + step]
        scaled = scale_rows(x if step >= len(roots) else x[at : at + step], own)
        found[1:, 1:] += dense(scaled.T @ scaled)
        found[0, 1:] += combine_rows(own, scaled)
    found[0, 0], found[1:, 0] = weights.sum(), found[0, 1:]
    return found


def shifted(rows: Rows, shift: Vector) -> Rows:
    """`rows - shift` in float64. Sparse rows stay sparse where the shift is zero."""
    if not shift.any():
        return rows.astype(np.float64, copy=False)
    if not is_sparse(rows):
        return np.subtract(rows, shift, dtype=np.float64)
    sparse = type(rows)
    return rows - sparse(np.ones((rows.shape[0], 1))) @ sparse(shift[None, :])


def affine(x: Rows, centre: Vector, coefficients: Array) -> Array:
    """[1, x - centre] @ coefficients."""
    slopes = coefficients[1:]
    if is_sparse(x):
        return np.asarray(x @ slopes + (coefficients[0] - centre @ slopes))
    product: Array = shifted(x, centre) @ slopes
    product += coefficients[0]
    return product


def finite_array(name: str, values: object) -> Array:
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a regular array of numbers.") from error
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds a missing or infinite value.")
    return array


def capped_exp(values: Array) -> Array:
    """One whose square is still finite, so that a wild trial step can be judged and shortened."""
    return np.exp(np.minimum(values, 300.0))


def runs(values: Any, size: int) -> Iterator[Any]:
    """Consecutive slices, none longer than `size` or shorter than one."""
    return (values[at : at + max(size, 1)] for at in range(0, len(values), max(size, 1)))


def kronecker(matrices: list[Matrix]) -> Matrix:
    """Return the Kronecker product of any number of matrices, which is [[1]] for none."""
    product: Any = np.eye(1)
    for matrix in matrices:
        product = np.kron(product, matrix)
    return np.asarray(product)
