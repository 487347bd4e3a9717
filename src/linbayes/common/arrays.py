"""Names for the arrays that the mathematics passes around, and small operations on them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from linbayes.errors import InputError

Array: TypeAlias = NDArray[np.float64]
Vector: TypeAlias = Array
Matrix: TypeAlias = Array
Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]
Numbers: TypeAlias = Array | float
"""One number, or an array of them that broadcasts against the other arguments."""
Rows: TypeAlias = Any
"""A two-dimensional array of any number type, or a CSR matrix, for which SciPy ships no type."""

EPS = float(np.finfo(np.float64).eps)

_LARGEST_EXPONENT = 300.0  # float64 ends near exp(709), so the square of exp(300) is finite
_CACHED_CELLS = 2**16  # half a megabyte, which stays in the processor's cache

Piece_co = TypeVar("Piece_co", covariant=True)


class Sliceable(Protocol[Piece_co]):
    """Anything that has a length and can be sliced, such as a list or an array."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Piece_co: ...


def is_sparse(rows: Rows) -> bool:
    return not isinstance(rows, np.ndarray)


def dense(rows: Rows) -> Matrix:
    """Return the rows as an ordinary float64 array."""
    return np.asarray(rows.toarray() if is_sparse(rows) else rows, dtype=np.float64)


def row_squares(matrix: Array) -> Array:
    """Return the sums of squares along the last axis, which are the rows' squared lengths."""
    squares: Array = np.einsum("...j,...j->...", matrix, matrix)
    return squares


def column_norms(matrix: Matrix) -> Vector:
    """Return the Euclidean length of each column."""
    return np.sqrt(row_squares(matrix.T))


def or_one(values: Array) -> Array:
    """Replace every value that is not positive by 1, to make a safe divisor."""
    return np.where(values > 0, values, 1.0)


def with_ties(values: ArrayLike) -> Array:
    """Round to single precision, so that values tie if only rounding tells them apart."""
    return np.asarray(values, np.float32).astype(np.float64)


def log_sum_exp(values: Array, axis: int = -1) -> Array:
    """Return log Σ exp(values) along an axis, without overflow.

    It is computed as max + log1p(the other terms over the largest), which keeps its digits when one
    term dwarfs the others. SciPy's function has more overhead in each call.
    """
    largest = values.max(axis=axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        ratios = np.exp(values - largest)
    is_largest = values == largest
    n_ties = is_largest.sum(axis=axis) - 1
    others = np.where(is_largest, 0.0, ratios).sum(axis=axis) + n_ties
    total: Array = largest.squeeze(axis) + np.log1p(others)
    return total


def log_softmax(scores: Array, axis: int = -1) -> Array:
    """Return the logs of probabilities that are proportional to exp(scores) along an axis."""
    relative = scores - scores.max(axis=axis, keepdims=True)
    return relative - np.expand_dims(log_sum_exp(relative, axis), axis)


def scale_rows(rows: Rows, factors: Vector | None) -> Rows:
    """Multiply each row by its factor, if there are any. Sparse rows stay sparse."""
    if factors is None:
        return rows
    if not is_sparse(rows):
        return rows * factors[:, None]
    data = rows.data * np.repeat(factors, np.diff(rows.indptr))
    return type(rows)((data, rows.indices, rows.indptr), shape=rows.shape)


def with_zero_columns(rows: Rows, count: int) -> Rows:
    """Append `count` columns of zeros. Sparse rows stay sparse."""
    if not count:
        return rows
    shape = rows.shape[0], rows.shape[1] + count
    if is_sparse(rows):
        return type(rows)((rows.data, rows.indices, rows.indptr), shape=shape)
    padded = np.zeros(shape, order="F")
    padded[:, : rows.shape[1]] = rows
    return padded


def padded_entries(rows: Rows) -> tuple[Indices, Matrix]:
    """Return the column numbers and the values of each sparse row's stored entries.

    Both have shape (rows, the most entries in any row), and shorter rows are filled with zeros.
    """
    counts = np.diff(rows.indptr)
    present = np.arange(counts.max(initial=0)) < counts[:, None]
    columns, values = np.zeros(present.shape, np.intp), np.zeros(present.shape)
    columns[present], values[present] = rows.indices, rows.data
    return columns, values


def combine_rows(weights: Array, rows: Rows) -> Array:
    """Return `weights @ rows`, letting other threads run meanwhile where that is possible.

    With a short result the operator holds the interpreter's lock, and `numpy.dot` does not.
    """
    is_contiguous = not is_sparse(rows) and rows.flags.forc  # `dot` would copy any other array
    combined: Array = np.dot(weights, rows) if is_contiguous else weights @ rows
    return combined


def gram(x: Rows, weights: Vector) -> Matrix:
    """Return the Gram matrix Φᵀ diag(weights) Φ of Φ = [1, x], for weights that aren't negative."""
    products = np.zeros((x.shape[1] + 1,) * 2)
    roots = np.sqrt(weights)
    # Dense runs of rows stay in the cache between being scaled and being multiplied.
    run = max(len(roots) if is_sparse(x) else _CACHED_CELLS // len(products), 4 * len(products))
    for start in range(0, len(roots), run):
        run_roots = roots[start : start + run]
        scaled = scale_rows(x if run >= len(roots) else x[start : start + run], run_roots)
        products[1:, 1:] += dense(scaled.T @ scaled)
        products[0, 1:] += combine_rows(run_roots, scaled)
    products[0, 0] = weights.sum()
    products[1:, 0] = products[0, 1:]
    return products


def shifted(rows: Rows, shift: Vector) -> Rows:
    """Return `rows - shift` in float64. Sparse columns stay sparse where the shift is zero."""
    if not shift.any():
        return rows.astype(np.float64, copy=False)
    if not is_sparse(rows):
        return np.subtract(rows, shift, dtype=np.float64)
    sparse = type(rows)
    return rows - sparse(np.ones((rows.shape[0], 1))) @ sparse(shift[None, :])


def affine(x: Rows, centre: Vector, coefficients: Array) -> Array:
    """Return the linear predictor [1, x - centre] @ coefficients.

    The first axis of `coefficients` holds the value at the centre and then the slopes.
    """
    slopes = coefficients[1:]
    if is_sparse(x):
        return np.asarray(x @ slopes + (coefficients[0] - centre @ slopes))
    product: Array = shifted(x, centre) @ slopes
    product += coefficients[0]
    return product


def finite_array(name: str, values: object) -> Array:
    """Copy a user's values to a float64 array, or raise an `InputError` unless all are finite."""
    try:
        array = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a regular array of numbers.") from error
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds a missing or infinite value.")
    return array


def capped_exp(values: Array) -> Array:
    """Return exp(min(values, 300)), so that a solver's wild trial step still has a finite loss."""
    return np.exp(np.minimum(values, _LARGEST_EXPONENT))


def runs(values: Sliceable[Piece_co], size: int) -> Iterator[Piece_co]:
    """Split the values into consecutive slices of length `size`, or of 1 if that is more."""
    length = max(size, 1)
    return (values[start : start + length] for start in range(0, len(values), length))


def kronecker(matrices: list[Matrix]) -> Matrix:
    """Return the Kronecker product of any number of matrices, which is [[1]] for none."""
    product: Matrix = np.eye(1)
    for matrix in matrices:
        product = np.asarray(np.kron(product, matrix))
    return product
