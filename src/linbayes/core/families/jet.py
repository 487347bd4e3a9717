"""A function of a row's predictors with its first two derivatives, so that families compose."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from scipy.special import expit

from linbayes.core.linalg.arrays import Array, Mask


def _added(left: dict[Any, Any], right: dict[Any, Any]) -> dict[Any, Any]:
    return left | {key: left[key] + value if key in left else value for key, value in right.items()}


@dataclass(frozen=True)
class Jet:
    """Derivatives are by predictor, and by pair in order. Those that are left out are 0."""

    value: Array
    first: dict[int, Any] = field(default_factory=dict)
    second: dict[tuple[int, int], Any] = field(default_factory=dict)

    @staticmethod
    def of(eta: Array, at: int, derivatives: bool) -> Jet:
        return Jet(eta[at], {at: 1.0} if derivatives else {})

    def __add__(self, other: Jet) -> Jet:
        first, second = _added(self.first, other.first), _added(self.second, other.second)
        return Jet(self.value + other.value, first, second)

    def __neg__(self) -> Jet:
        first = {key: -value for key, value in self.first.items()}
        return Jet(-self.value, first, {key: -value for key, value in self.second.items()})

    def __sub__(self, other: Jet) -> Jet:
        return self + -other

    def only(self, rows: Mask) -> Jet:
        """With 0 in the other rows."""
        first = {key: np.where(rows, value, 0.0) for key, value in self.first.items()}
        second = {key: np.where(rows, value, 0.0) for key, value in self.second.items()}
        return Jet(np.where(rows, self.value, 0.0), first, second)

    def _through(self, value: Array, slope: Array, bend: Array) -> Jet:
        pairs = combinations_with_replacement(sorted(self.first), 2)
        products = {(j, k): bend * self.first[j] * self.first[k] for j, k in pairs}
        second = _added(products, {key: slope * own for key, own in self.second.items()})
        return Jet(value, {key: slope * own for key, own in self.first.items()}, second)

    def softplus(self) -> Jet:
        """log(1 + exp)."""
        small = np.exp(-np.abs(self.value))
        value = np.maximum(self.value, 0.0) + np.log1p(small)
        if not self.first:
            return Jet(value)
        return self._through(value, expit(self.value), small / (1 + small) ** 2)

    def log_rest(self, least: float) -> Jet:
        """log(1 - exp). Past -`least` it goes on as a parabola, which leads a search back."""
        inside = np.minimum(self.value, -least)
        rest, past = -np.expm1(inside), self.value - inside
        odds = np.exp(inside) / rest
        bend = -odds / rest
        return self._through(
            np.log(rest) + past * (past * bend / 2 - odds), past * bend - odds, bend
        )
