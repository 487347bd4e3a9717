"""Decisions about a number: how much, and in which range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from linbayes.core.common import checks
from linbayes.core.common.labels import label_of
from linbayes.core.decision.loss import Cost
from linbayes.core.families.family import Law
from linbayes.core.linalg.arrays import Indices, Matrix, Vector, finite_array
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
        return ((self.under, self.over),)


def best_amount(law: Law, under: Vector, over: Vector) -> tuple[Vector, Vector]:
    """The amount of least expected cost, and that cost."""
    amount = law.quantile(under / (under + over))
    too_many, too_few = law.partial_expectations(amount)
    return amount, under * too_few + over * too_many


def realised_cost(amount: Vector, y: Vector, under: Vector, over: Vector) -> Vector:
    return np.where(y > amount, under * (y - amount), over * (amount - y))


def number_list(name: str, values: Any) -> Vector:
    found = np.atleast_1d(finite_array(name, values))
    if found.ndim != 1 or not 0 < len(found) < 200:
        raise InputError(f"{name} takes a list of 1 to 199 numbers.")
    return found


@dataclass(frozen=True)
class Ranges:
    """A cut belongs to the range below it."""

    cuts: Vector
    labels: tuple[str, ...]

    @staticmethod
    def of(cuts: Any, labels: Sequence[Any] | None) -> Ranges:
        found = number_list("cuts", cuts)
        names = list(map(label_of, found))
        if (np.diff(found) <= 0).any():
            raise InputError(f"cuts must rise from left to right, but they are {listing(names)}.")
        if labels is None:
            between = (f"{low}_to_{high}" for low, high in pairwise(names))
            return Ranges(found, (f"to_{names[0]}", *between, f"above_{names[-1]}"))
        given = tuple(
            map(label_of, labels if np.iterable(labels) and type(labels) is not str else [labels])
        )
        if not len(set(given) - {""}) == len(given) == len(found) + 1:
            raise InputError(
                f"The cuts make {len(found) + 1} ranges, so labels needs that "
                f"many different names. It has {listing(map(quoted, given)) or 'none'}."
            )
        return Ranges(found, given)

    def of_values(self, y: Vector) -> Indices:
        return np.searchsorted(self.cuts, y)

    def probabilities(self, law: Law) -> Matrix:
        n = len(law.mean)
        tails = [law.cdf_and_sf(np.full(n, cut)) for cut in self.cuts]
        below, above = np.array(
            [(np.zeros(n), np.ones(n)), *tails, (np.ones(n), np.zeros(n))]
        ).transpose(1, 2, 0)
        # Each difference is taken in the tail where it keeps its digits.
        found = np.where(below[:, 1:] < above[:, :-1], np.diff(below), -np.diff(above))
        return np.clip(found, 0.0, 1.0)
