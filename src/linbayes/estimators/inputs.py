"""This module checks what scikit-learn users pass, and makes blocks of it without copying X."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import assert_all_finite, check_array, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from linbayes.common.arrays import Array, Indices, Rows, Vector, is_sparse
from linbayes.core.summaries.blocks import Block, Source, array_source, weighted_block
from linbayes.core.summaries.layout import Layout
from linbayes.errors import InputError, listing, quoted
from linbayes.io.interop import is_pandas
from linbayes.parallel.dask import DaskParts, import_dask, is_dask, task

_SHORT_FRAME = 1000  # rows

Labels = NDArray[Any]
Input: TypeAlias = Any
"""Whatever scikit-learn takes, or a Dask collection, for which results are lazy Dask arrays."""


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Raise any `ValueError` from within the block, such as scikit-learn's, as an `InputError`."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from error


def _rows(x: Input) -> Rows:
    """Return rows as a CSR array if they are sparse, and otherwise as an array of numbers."""
    if sparse.issparse(x):
        return sparse.csr_array(x)
    x = np.asarray(x)
    return _as_floats(x) if x.dtype.kind == "O" else x


def _as_floats(cells: NDArray[np.object_]) -> Array:
    """Convert objects, such as decimals, to numbers. A missing one becomes NaN."""
    if pandas := sys.modules.get("pandas"):
        cells = np.where(pandas.isna(cells), np.nan, cells)
    with as_input_errors():
        return np.asarray(cells, dtype=np.float64)


def with_decimals_as_floats(data: Input) -> Input:
    """Convert a pandas frame's or series's Arrow decimals, whose nulls NumPy can't convert."""
    if not hasattr(data, "iloc"):
        return data
    if data.ndim == 1:
        return data.astype(np.float64) if data.dtype.type is Decimal else data
    decimals = {name: np.float64 for name, dtype in data.dtypes.items() if dtype.type is Decimal}
    return data.astype(decimals) if decimals else data


def _as_array(frame: Input) -> Input:
    """Convert a Dask frame or series to an array, with nullable numbers as floats, not objects."""
    kinds = frame.dtypes if frame.ndim == 2 else [frame.dtype]
    nullable = any(not isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in kinds)
    return (frame.astype(np.float64) if nullable else frame).to_dask_array(lengths=True)


def _short_frame_of_numbers(estimator: BaseEstimator, X: Input) -> Rows | None:
    """Return the array of a short frame that has just the estimator's columns, all of numbers.

    For so few rows, scikit-learn's validation takes several times as long as a prediction.
    """
    names = getattr(estimator, "feature_names_in_", None)
    if names is None or not (is_pandas(X) or isinstance(X, pl.DataFrame)):
        return None
    if not 0 < len(X) <= _SHORT_FRAME or list(X.columns) != names.tolist():
        return None
    x = X.to_numpy()
    return x if x.dtype.kind in "fiub" else None


def checked_x(estimator: BaseEstimator, X: Input, *, reset: bool) -> Rows:
    """Return X as an array of its own number type, which is sparse or lazy if X is.

    With `reset`, the estimator notes X's columns, and otherwise they must match its own. Whether X
    is finite is not checked here, as that shows later at no cost.
    """
    if not reset and (x := _short_frame_of_numbers(estimator, X)) is not None:
        return x
    X = with_decimals_as_floats(X)
    if is_dask(X):
        names = getattr(X, "columns", None)
        X = X if hasattr(X, "rechunk") else _as_array(X)
        example = np.zeros((1, *X.shape[1:]), X.dtype)
        if names is not None:
            example = sys.modules["pandas"].DataFrame(example, columns=names)
        # One row of zeros lets scikit-learn check the columns without computing any.
        checked_x(estimator, example, reset=reset)
        return X.rechunk({1: -1}) if X.numblocks[1] > 1 else X
    # A plain array of numbers is spared scikit-learn's validation, which is slow.
    ordinary = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "fiub"
    if ordinary and not hasattr(estimator, "feature_names_in_"):
        if reset:
            estimator.n_features_in_ = X.shape[1]
        if X.shape[1] == estimator.n_features_in_:
            return X
    accepted = "csr" if get_tags(estimator).input_tags.sparse else False
    with as_input_errors():
        x = validate_data(
            estimator, X, reset=reset, accept_sparse=accepted, ensure_all_finite=False
        )
        return _rows(x)


def column_names(estimator: BaseEstimator) -> tuple[str, ...]:
    """Return the names of the columns that an estimator was fitted on, or else x0, x1 and so on."""
    names = getattr(estimator, "feature_names_in_", None)
    return _numbered_names(estimator.n_features_in_) if names is None else tuple(names)


@lru_cache(maxsize=4)
def _numbered_names(n_columns: int) -> tuple[str, ...]:
    return tuple(f"x{at}" for at in range(n_columns))


def _require_y(y: object) -> None:
    if y is None:
        raise InputError("This estimator requires y to be passed, but the target y is None.")


def checked_responses(y: Input) -> Input:
    """Return a regression's y as floats in one or two dimensions. A Dask collection stays lazy."""
    _require_y(y)
    y = with_decimals_as_floats(y)
    if is_dask(y):
        return y
    if type(y) is np.ndarray and y.dtype == np.float64 and y.ndim in (1, 2) and y.size:
        return y
    with as_input_errors():
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")


def checked_labels(y: Input) -> Input:
    """Return a classifier's y as an array with no missing label. A Dask collection stays lazy."""
    _require_y(y)
    if is_dask(y) or (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iub"):
        return y
    if isinstance(y, list | tuple):  # NumPy would turn a NaN among words into the word "nan"
        _without_empty_labels(np.array(y, dtype=object))
    with as_input_errors():
        y = _without_empty_labels(column_or_1d(y, warn=True))
        if y.dtype.kind == "O" and len(y) and isinstance(y[0], Decimal):
            y = y.astype(np.float64)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
    return y


def _is_empty(label: object) -> bool:
    """Say whether a label is missing or blank."""
    if label is None:
        return True
    if isinstance(label, str | bytes):
        return not label.strip()
    # This is False for NaN and NaT, and neither true nor false for pandas's NA.
    equals_itself: Any = label == label
    is_true = equals_itself is True or equals_itself is np.True_
    return np.ndim(equals_itself) == 0 and not is_true


def _without_empty_labels(y: Labels, *, numbered: bool = True) -> Labels:
    """Pass labels through, unless one is missing or blank. `numbered` errors name its row."""
    labels = y.ravel()
    if y.dtype.kind in "OUS":
        cells: Collection[object] = labels.tolist()
        with suppress(TypeError):  # what can't be hashed is no label, as scikit-learn will say
            cells = set(cells)
        if not any(map(_is_empty, cells)):
            return y
        empty = np.array([_is_empty(label) for label in labels])
    else:
        empty = labels != labels
    if empty.any():
        at = int(empty.argmax())
        shown = repr(labels[at : at + 1].tolist()[0]).replace("nan", "NaN")
        where = f" (row index {at})" if numbered else ""
        raise InputError(
            f"y has a missing or empty label, {shown}{where}. Drop such rows, or name their class."
        )
    return y


def checked_weights(sample_weight: Input, n_rows: int) -> Vector | None:
    """Return a finite weight, not negative, for each row. One number serves for them all."""
    if sample_weight is None:
        return None
    with as_input_errors():
        weights = np.asarray(with_decimals_as_floats(sample_weight), dtype=np.float64)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise InputError(f"sample_weight has shape {weights.shape}, and there are {n_rows} rows.")
    if (bad_rows := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        row = bad_rows[0]
        raise InputError(
            f"Weights must be finite and not negative, but row index {row} has {weights[row]}."
        )
    return weights


def present_classes(y: Input, weight: Input) -> Labels:
    """Return the distinct labels of the rows that have any weight, in sorted order."""
    if is_dask(y) or is_dask(weight):
        da = import_dask("dask.array")
        y = da.asarray(y)
        y = y.map_blocks(partial(_without_empty_labels, numbered=False), meta=y._meta)
        labels = da.unique(y if weight is None else y[da.asarray(weight) > 0]).compute()
        return np.asarray(checked_labels(labels))
    weight = checked_weights(weight, len(y))
    y = y if weight is None else y[weight > 0]
    # Small integers are quicker to count than to sort.
    small = y.dtype.kind == "i" and len(y) and 0 <= y.min() <= y.max() < 1000
    classes: Labels = np.flatnonzero(np.bincount(y)).astype(y.dtype) if small else np.unique(y)
    if not len(classes):
        raise InputError("No rows are left: every weight is zero.")
    return classes


def class_numbers(classes: Labels, y: Labels, weight: Vector | None) -> Indices:
    """Return each label's place among the classes. An unknown label must have no weight."""
    order = np.argsort(classes)
    try:
        ranks = np.minimum(classes.searchsorted(y, sorter=order), len(classes) - 1)
        numbers: Indices = order[ranks]
        unseen = classes[numbers] != y
    except TypeError:  # the labels can't be compared with the classes
        numbers, unseen = np.zeros(len(y), np.intp), np.ones(len(y), dtype=bool)
    if weight is not None:
        unseen = unseen & (weight > 0)
    if unseen.any():
        raise InputError(
            f"y has a class {quoted(y[unseen][0])} that the model doesn't know. "
            f"It knows {listing(classes)}."
        )
    return numbers


def _aligned(
    classes: Labels | None, x: Rows, y: Input, weight: Input
) -> tuple[Array | Indices, Vector | None]:
    """Check that y and the weights have x's length, and return them as a block holds them.

    That is with y as class numbers or, without `classes`, as a column for each response.
    """
    y = np.asarray(y)
    if len(y) != x.shape[0]:
        raise InputError(
            f"X and y have inconsistent numbers of samples: {x.shape[0]} and {len(y)}."
        )
    weight = checked_weights(weight, len(y))
    if classes is None:
        return (y[:, None] if y.ndim == 1 else y).astype(np.float64, copy=False), weight
    return class_numbers(classes, y, weight), weight


def _dask_block(classes: Labels | None, x: Input, y: Input, weight: Input = None) -> Block | None:
    """Make a block from one chunk of each Dask array, without its rows of zero weight."""
    x = _rows(x)
    return weighted_block(Block(x, *_aligned(classes, x, y, weight)))


def make_source(
    x: Rows, y: Input, weight: Input, layout: Layout, classes: Labels | None = None
) -> Source:
    """Return checked rows as a source of blocks, which for a Dask array are its chunks."""
    if not is_dask(x):
        return array_source(x, *_aligned(classes, x, y, weight), layout)
    da = import_dask("dask.array")
    arrays = [x, da.asarray(y)]
    if weight is not None:
        arrays.append(da.asarray(weight))
    if any(np.isnan(array.shape[0]) for array in arrays):
        arrays = [array.copy().compute_chunk_sizes() for array in arrays]
    lengths = {array.shape[0] for array in arrays}
    if len(lengths) > 1:
        raise InputError(
            f"X, y and the weights have inconsistent numbers of samples: {listing(lengths)}."
        )
    pieces = [
        array.rechunk((arrays[0].chunks[0], *array.shape[1:])).to_delayed().ravel()
        for array in arrays
    ]
    blocks = [task(partial(_dask_block, classes), *piece) for piece in zip(*pieces, strict=True)]
    return Source(DaskParts(blocks), layout, sparse.issparse(x._meta))


def _on_finite_rows(work: Callable[[Block], Array], x: Input) -> Array:
    """Return `work` of the rows. If any of that isn't finite, refuse rows that aren't either."""
    x = _rows(x)
    with np.errstate(invalid="ignore"):
        result = work(Block.of(x))
    if not np.isfinite(result).all():
        with as_input_errors():
            assert_all_finite(x.data if is_sparse(x) else x, input_name="X")
    return result


def predict_rows(
    estimator: BaseEstimator,
    X: Input,
    work: Callable[[Block], Array],
    finish: Callable[[Array], NDArray[Any]] = np.asarray,
) -> NDArray[Any]:
    """Check X against a fitted estimator, and return ``finish(work(X))``: lazily, for Dask."""
    if not estimator.__sklearn_is_fitted__():
        check_is_fitted(estimator)
    x = checked_x(estimator, X, reset=False)
    if not is_dask(x):
        return finish(_on_finite_rows(work, x))
    example = finish(work(Block.of(np.zeros((1, x.shape[1])))))
    da = import_dask("dask.array")

    def of_block(block: Rows) -> NDArray[Any]:
        return finish(_on_finite_rows(work, block)) if block.shape[0] else example[:0]

    return da.concatenate(
        [
            da.from_delayed(task(of_block, block), (size, *example.shape[1:]), example.dtype)
            for block, size in zip(x.to_delayed().ravel(), x.chunks[0], strict=True)
        ],
        allow_unknown_chunksizes=True,
    )
