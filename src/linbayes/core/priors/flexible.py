"""The basis of a flexible term, which is any function of one, two or three margins.

Each margin has some functions of its own, which are centred over the training rows and multiplied
by their prior sds. A term of several margins takes the products that vary most. Its coefficients
are then independent and share one scale, as in a Gaussian process with a product kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from string import ascii_lowercase

import numpy as np

from linbayes.common.arrays import Array, Indices, Matrix, Vector
from linbayes.core.summaries.margin import MOST_KNOTS, MOST_LEVELS, Margin

FLEX = "flex terms"
"""The `kind` of the columns of such a term."""

DEFAULT_SIZES = {1: 16, 2: 12, 3: 24}
"""The number of functions that a term has unless it says, by the number of its margins."""

# The jth wave has the prior sd j ** -_DECAY. Brownian motion has 1, and a cubic spline 2.
_DECAY = 1.25
_MOST_CELLS = 600  # of the table of several margins, as far as fewer knots can hold it to that
_FEWEST_KNOTS = 6
_TIE = 1e-7  # a relative gap between two variances that only rounding makes


@dataclass(frozen=True)
class FlexibleBasis:
    """Some products of the margins' own functions."""

    margins: tuple[Margin, ...]
    tables: tuple[Matrix, ...]  # by margin, its functions at its slots: (functions, slots)
    factors: Indices  # (margins, columns): which of each margin's functions a column takes
    extends: bool = False  # beyond its knots a number goes on in a line, and doesn't level off

    @staticmethod
    def of(
        margins: Sequence[Margin], k: int | None, *, shrunk: bool = True, unseen: float = 1.0
    ) -> FlexibleBasis:
        """Return a basis of about k columns. One that isn't `shrunk` has a category's contrasts.

        A shrunk term of one margin ends with a column that is `unseen` in any slot without rows.
        With k = 0, that is its only one.
        """
        if len(margins) == 1:
            (margin,) = margins
            if k is None:
                k = MOST_LEVELS + 1 if margin.labels else DEFAULT_SIZES[1] if shrunk else 1
            table = _shrunk_alone(margin, k, unseen) if shrunk else _fixed_alone(margin, k)
            return FlexibleBasis((margin,), (table,), np.arange(len(table))[None], not shrunk)
        k = k or DEFAULT_SIZES[len(margins)]
        margins = _coarse(margins)
        tables = [own_functions(margin) for margin in margins]
        by_margin = [
            table**2 @ margin.shares for table, margin in zip(tables, margins, strict=True)
        ]
        tops = [_largest(variances, k) for variances in by_margin]
        variances = reduce(np.multiply.outer, map(np.take, by_margin, tops))
        chosen = np.unravel_index(_largest(variances.ravel(), k), variances.shape)
        used, factors = zip(*(np.unique(at, return_inverse=True) for at in chosen), strict=True)
        tables = [table[top[at]] for table, top, at in zip(tables, tops, used, strict=True)]
        return FlexibleBasis(tuple(margins), tuple(tables), np.array(factors), not shrunk)

    @property
    def width(self) -> int:
        return self.factors.shape[1]

    def columns(self, values: Sequence[Vector]) -> Matrix:
        """Evaluate the basis at each margin's values, in the shape (columns, rows)."""
        first, *others = (
            margin.places(x, extends=self.extends).values(table)
            for margin, table, x in zip(self.margins, self.tables, values, strict=True)
        )
        if not others:
            return first
        products = first[self.factors[0]]
        for functions, factors in zip(others, self.factors[1:], strict=True):
            products *= functions[factors]
        return products

    def table(self, coefficients: Vector) -> Array:
        """Return the sum of the columns times their coefficients, with an axis for each margin."""
        axes = ascii_lowercase[: len(self.margins)]
        by_column = (table[at] for table, at in zip(self.tables, self.factors, strict=True))
        subscripts = f"z,{','.join('z' + axis for axis in axes)}->{axes}"
        return np.asarray(np.einsum(subscripts, coefficients, *by_column))


def _largest(variances: Vector, k: int) -> Indices:
    """Return the places of the k largest, and of any that tie with the last, so no order counts."""
    if len(variances) <= k:
        return np.arange(len(variances))
    return np.flatnonzero(variances >= np.partition(variances, -k)[-k] * (1 - _TIE))


def _coarse(margins: Sequence[Margin]) -> list[Margin]:
    """Give the numbers as many knots each as leave their joint table small."""

    def n_cells(most: int) -> int:
        return math.prod(len(m.labels) or min(len(m.knots), most) for m in margins)

    fitting = (
        most for most in range(MOST_KNOTS, _FEWEST_KNOTS, -1) if n_cells(most) <= _MOST_CELLS
    )
    most = next(fitting, _FEWEST_KNOTS)
    return [margin.coarse(most) for margin in margins]


@lru_cache(maxsize=256)
def own_functions(margin: Margin) -> Matrix:
    """Return a margin's functions, with the one that marks its holes last if it has any."""
    functions = _contrasts(margin) if margin.labels else _waves(margin)
    if margin.has_holes or not len(functions):  # a constant has that one alone, which is 0
        return np.vstack([functions, _marker(margin, -1) * margin.has_holes])
    return functions


def _centred(margin: Margin, functions: Matrix) -> Matrix:
    """Centre functions over the rows. They are 0 for a hole, and for a rare or a new level."""
    shares = np.array(margin.shares[:-1])
    shares[list(margin.rare)] = 0.0
    means = functions @ shares / (shares.sum() or 1.0)
    return np.pad((functions - means[:, None]) * (shares > 0), ((0, 0), (0, 1)))


def _marker(margin: Margin, slot: int) -> Vector:
    """Return the centred indicator of one slot."""
    return (np.arange(len(margin.shares)) == slot % len(margin.shares)) - margin.shares[slot]


def _waves(margin: Margin) -> Matrix:
    """Return ever faster waves in a number's position, of which the first is a line."""
    t = np.array(margin.positions)
    orders = np.arange(1.0, len(t))[:, None]
    # Chebyshev's polynomials need few terms for a curve that is steep at its ends, and cosines
    # resolve the middle better. The first waves are the former, and later ones near the latter.
    angles = np.pi * t + (np.arccos(np.clip(1 - 2 * t, -1, 1)) - np.pi * t) * np.minimum(
        2 / orders, 1
    )
    return _centred(margin, -np.cos(orders * angles) * orders**-_DECAY)


def _contrasts(margin: Margin) -> Matrix:
    """Return an indicator of each level that is not rare. Two need only their difference."""
    levels = np.setdiff1d(np.flatnonzero(margin.shares[:-1]), margin.rare)
    indicators = np.eye(len(margin.shares) - 1)[levels]
    if len(levels) <= 2:
        indicators = np.diff(indicators, axis=0) * math.sqrt(0.5)
    return _centred(margin, indicators)


def _line(margin: Margin) -> Matrix:
    """Return a number's standardised value, or no function if it is constant."""
    if len(margin.knots) < 2:
        return np.zeros((0, len(margin.shares)))
    line = _centred(margin, (np.array([margin.knots]) - margin.knots[0]) / np.ptp(margin.knots))
    return line / np.sqrt(line**2 @ margin.shares)


def _shrunk_alone(margin: Margin, k: int, height: float) -> Matrix:
    """Return k functions of one margin, and then one for its holes or for what it has not seen.

    A slot that no row reached keeps its prior, so a new row there is as uncertain as the term is
    large.
    """
    unseen = np.array(margin.shares) == 0
    if k == 0:
        return height * unseen[None]
    if margin.labels:
        functions = _contrasts(margin)
        functions = functions[_largest(functions**2 @ margin.shares, k)]
    else:
        functions = (
            _line(margin) if k == 1 else own_functions(margin)[: min(k, margin.n_values - 1)]
        )
    last = [_marker(margin, -1)] if margin.has_holes else []
    return np.vstack([functions, *last, *([height * unseen] if unseen.any() else [])])


def _fixed_alone(margin: Margin, k: int) -> Matrix:
    """Return a number and k - 1 bends, or each level against the first, and a marker of any holes.

    An empty cell, or a new level, takes each function's mean over the training rows.
    """
    shares = np.array(margin.shares[:-1])
    if margin.labels:
        functions = np.eye(len(shares))[np.flatnonzero(shares)[1:]]
    else:
        bends = _waves(margin)[1:k, :-1]
        functions = np.vstack([margin.knots, bends])[: len(margin.knots) - 1]
    means = (functions @ shares / (shares.sum() or 1.0))[:, None]
    table = np.hstack([np.where(shares > 0, functions, means), means])
    is_empty = np.arange(len(margin.shares)) == len(shares)
    return np.vstack([table, is_empty]) if margin.has_holes and margin.varies else table
