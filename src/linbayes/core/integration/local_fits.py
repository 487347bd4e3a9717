"""A costly smooth function of many rows, from its values in a few of them.

The rows are sorted by the one variable that matters much. In each run of neighbours, the function
is a polynomial in that, plus a plane in some features that matter little. The fit takes three times
as many rows as it has coefficients, so its residuals show whether it holds. Where they don't, every
row of the run is evaluated.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev
from scipy.linalg import qr

from linbayes.common.arrays import Indices, Matrix, Vector, or_one

_RUN = 600  # rows, of which a few dozen are evaluated
_DEGREE = 4
_ROWS_FOR_EACH = 3  # coefficient
_RANK = 1e-7  # the least singular value that counts, over the greatest


def by_local_fits(
    function: Callable[[Indices], Vector], key: Vector, features: Matrix, tolerances: Vector
) -> Vector:
    """Return the function of each row, to about its tolerance. `features` are (rows, features)."""
    if len(key) < 2 * _RUN:
        return function(np.arange(len(key)))
    runs = np.array_split(np.argsort(key, kind="stable"), len(key) // _RUN)
    bases = [_basis(key[rows], features[rows]) for rows in runs]
    chosen = list(map(_spanning_rows, bases))
    values, is_known = np.empty(len(key)), np.zeros(len(key), dtype=bool)
    first = np.concatenate([rows[places] for rows, places in zip(runs, chosen, strict=True)])
    values[first], is_known[first] = function(first), True
    for rows, basis, places in zip(runs, bases, chosen, strict=True):
        if not np.isfinite(known := values[rows[places]]).all():
            continue
        fitted = basis @ np.linalg.lstsq(basis[places], known, rcond=None)[0]
        if (np.abs(fitted[places] - known) <= tolerances[rows[places]]).all():
            values[rows], is_known[rows] = fitted, True
    if len(rest := np.flatnonzero(~is_known)):
        values[rest] = function(rest)
    return values


def _basis(key: Vector, features: Matrix) -> Matrix:
    """Return orthonormal columns that span the polynomials, and the features with slopes in key."""
    x = (2 * key - key.min() - key.max()) / (np.ptp(key) or 1.0)
    ranges = np.ptp(features, axis=0)
    varies = ranges > _RANK * np.abs(features).max(axis=0)
    scaled = ((features - features.mean(axis=0)) / or_one(ranges))[:, varies]
    columns = np.hstack([chebyshev.chebvander(x, _DEGREE), scaled, scaled * x[:, None]])
    basis, sizes, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(basis[:, sizes > _RANK * sizes[0]])


def _spanning_rows(basis: Matrix) -> Indices:
    """Choose the outermost rows by pivoting, so that the rest lie among them, and some between.

    The outermost are taken twice over, as a row that alone sets a coefficient has no residual.
    """
    size = basis.shape[1]
    order = qr(basis.T, mode="r", pivoting=True)[1]
    others = order[size:]
    second = others[qr(basis[others].T, mode="r", pivoting=True)[1][:size]]
    even = np.linspace(0, len(basis) - 1, (_ROWS_FOR_EACH - 2) * size).astype(np.intp)
    return np.unique(np.concatenate([order[:size], second, even]))
