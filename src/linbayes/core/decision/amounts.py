"""This module makes decisions about a number: how much to choose, and which range it falls in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from linbayes.common import checks
from linbayes.common.arrays import Indices, Matrix, Vector, finite_array
from linbayes.common.labels import label_of
from linbayes.core.decision.loss import Cost
from linbayes.core.predictive.protocol import Predictive
from linbayes.errors import InputError, listing, quoted


@dataclass(frozen=True)
class UnitLoss:
    """The cost of each unit by which a chosen amount misses the response.

    The best amount is the quantile under / (under + over) of a new row.

    Parameters
    ----------
    under, over : float or str
        For each unit too few, and each unit too many. Either may be a column's name, or arithmetic
        of columns such as ``"price - cost"``.

    Examples
    --------
    >>> UnitLoss(under=5, over=1)
    UnitLoss(under=5, over=1)
    """

    under: Cost
    over: Cost

    def __post_init__(self) -> None:
        for name, cost in (("under", self.under), ("over", self.over)):
            if not (isinstance(cost, str) and cost):
                checks.number(f"The unit cost {name}", cost, strict=True)

    @property
    def costs(self) -> tuple[tuple[Cost, Cost]]:
        """Return the two costs as a table of one row, in the form of `Loss.costs`."""
        return ((self.under, self.over),)


def best_amount(predictive: Predictive, under: Vector, over: Vector) -> tuple[Vector, Vector]:
    """Return each row's amount of least expected cost, and that cost.

    This is the newsvendor problem. The amount q is the quantile under / (under + over) of the
    predictive distribution, and it costs under E(y - q)₊ + over E(q - y)₊. All arrays are (rows,).
    """
    amount = predictive.quantile(under / (under + over))
    too_many, too_few = predictive.partial_expectations(amount)
    return amount, under * too_few + over * too_many


def realised_cost(amount: Vector, y: Vector, under: Vector, over: Vector) -> Vector:
    """Return what each row's amount cost, once its response y is known."""
    return np.where(y > amount, under * (y - amount), over * (amount - y))


def number_list(name: str, values: ArrayLike) -> Vector:
    """Return the argument called `name` as a vector of 1 to 199 finite numbers, or refuse it."""
    numbers = np.atleast_1d(finite_array(name, values))
    if numbers.ndim != 1 or not 0 < len(numbers) < 200:
        raise InputError(f"{name} takes a list of 1 to 199 numbers.")
    return numbers


def range_names(cuts: Sequence[str]) -> tuple[str, ...]:
    """Name the ranges between some cuts for their ends, as in to_18, 18_to_65 and above_65."""
    between = (f"{low}_to_{high}" for low, high in pairwise(cuts))
    return (f"to_{cuts[0]}", *between, f"above_{cuts[-1]}")


@dataclass(frozen=True)
class Ranges:
    """The labelled intervals into which some cuts divide a response. A cut is in the one below."""

    cuts: Vector  # in rising order
    labels: tuple[str, ...]  # one more than the cuts

    @staticmethod
    def of(cuts: ArrayLike, labels: Sequence[object] | None) -> Ranges:
        """Check a user's cuts and labels. Without labels, a range is named for its ends."""
        cut_values = number_list("cuts", cuts)
        names = list(map(label_of, cut_values))
        if (np.diff(cut_values) <= 0).any():
            raise InputError(f"cuts must rise from left to right, but they are {listing(names)}.")
        if labels is None:
            return Ranges(cut_values, range_names(names))
        if not np.iterable(labels) or type(labels) is str:
            labels = [labels]
        given = tuple(map(label_of, labels))
        if not len(set(given) - {""}) == len(given) == len(cut_values) + 1:
            raise InputError(
                f"The cuts make {len(cut_values) + 1} ranges, so labels needs that "
                f"many different names. It has {listing(map(quoted, given)) or 'none'}."
            )
        return Ranges(cut_values, given)

    def of_values(self, y: Vector) -> Indices:
        """Return the number of the range that each value falls in."""
        return np.searchsorted(self.cuts, y)

    def probabilities(self, predictive: Predictive) -> Matrix:
        """Return F(upper cut) - F(lower cut) under the predictive distribution: (rows, ranges)."""
        n = len(predictive.mean)
        at_cuts = [predictive.cdf_and_sf(np.full(n, cut)) for cut in self.cuts]
        at_edges = [(np.zeros(n), np.ones(n)), *at_cuts, (np.ones(n), np.zeros(n))]
        below, above = np.array(at_edges).transpose(1, 2, 0)
        # Each difference is taken in the tail where it keeps its digits.
        masses = np.where(below[:, 1:] < above[:, :-1], np.diff(below), -np.diff(above))
        return np.clip(masses, 0.0, 1.0)
