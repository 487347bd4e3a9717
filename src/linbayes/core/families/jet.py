"""Functions of a row's predictors that carry their partial derivatives, up to the third.

This is forward-mode automatic differentiation. A family states the derivatives of its own density,
and whatever is built around it gets exact derivatives from the chain and product rules.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, combinations_with_replacement, product
from typing import TypeAlias

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, capped_exp

Values: TypeAlias = Array | float
"""One number for all rows, or an array that broadcasts against them."""

Partial: TypeAlias = tuple[int, ...]
"""The variables of a partial derivative, in rising order: (0, 0, 1) is ∂³ / ∂x₀² ∂x₁."""

_Products: TypeAlias = list[tuple[int, tuple[Partial, ...]]]  # a count and the factors of each


@cache
def partials(variables: tuple[int, ...], order: int) -> list[Partial]:
    """Return every partial derivative in these variables, from the first order to `order`."""
    ordered, sizes = sorted(set(variables)), range(1, order + 1)
    return [key for size in sizes for key in combinations_with_replacement(ordered, size)]


def _partitions(key: Partial) -> list[tuple[Partial, ...]]:
    """Return every way to split at most three variables into groups."""
    if len(key) == 1:
        return [(key,)]
    if len(key) == 2:
        return [(key,), (key[:1], key[1:])]
    i, j, k = key
    return [(key,), ((i, j), (k,)), ((i, k), (j,)), ((j, k), (i,)), ((i,), (j,), (k,))]


@cache
def _chain_rule(nonzero: tuple[Partial, ...], order: int) -> dict[Partial, _Products]:
    """Return the terms of Faà di Bruno's formula in which no factor is 0."""
    rule = {}
    for key in partials(sum(nonzero, ()), order):
        counts = Counter(groups for groups in _partitions(key) if set(groups) <= set(nonzero))
        if counts:
            rule[key] = [(count, groups) for groups, count in counts.items()]
    return rule


@cache
def _product_rule(
    left: tuple[Partial, ...], right: tuple[Partial, ...], order: int
) -> dict[Partial, _Products]:
    """Return the terms of Leibniz's rule in which no factor is 0. The value's key is ()."""
    rule = {}
    for key in partials(sum(left + right, ()), order):
        counts: Counter[tuple[Partial, ...]] = Counter()
        for size in range(len(key) + 1):
            for chosen in combinations(range(len(key)), size):
                of_left = tuple(key[place] for place in chosen)
                of_right = tuple(key[place] for place in range(len(key)) if place not in chosen)
                if of_left in left and of_right in right:
                    counts[of_left, of_right] += 1
        if counts:
            rule[key] = [(count, pair) for pair, count in counts.items()]
    return rule


def _times(left: Values, right: Values) -> Values:
    """Multiply, without a pass over the rows where the left factor is the number 1."""
    return right if isinstance(left, float) and left == 1.0 else left * right


@dataclass(frozen=True)
class Jet:
    """A function's value and its partial derivatives up to `order`. Those left out are 0."""

    value: Array
    derivatives: Mapping[Partial, Values] = field(default_factory=dict)
    order: int = 0

    @staticmethod
    def variable(value: Values, index: int, order: int) -> Jet:
        """Return the independent variable with this index."""
        return Jet(np.asarray(value), {(index,): 1.0} if order else {}, order)

    @staticmethod
    def up_to(order: int, value: Array, derivatives: Mapping[Partial, Values]) -> Jet:
        """Return a jet of those derivatives that are of at most this order."""
        return Jet(value, {key: d for key, d in derivatives.items() if len(key) <= order}, order)

    def derivative(self, *variables: int) -> Values:
        return self.derivatives.get(tuple(sorted(variables)), 0.0)

    def with_value(self, value: Array) -> Jet:
        """Return the same derivatives with a value that was computed in a more accurate way."""
        return Jet(value, self.derivatives, self.order)

    def mapped(self, linear: Callable[[Values], Array]) -> Jet:
        """Apply a linear map, such as a sum or a choice of rows, to the value and derivatives."""
        derivatives = {key: linear(d) for key, d in self.derivatives.items()}
        return Jet(linear(self.value), derivatives, self.order)

    def only(self, rows: Mask) -> Jet:
        """Return the function in these rows, and 0 in the others."""
        return self.mapped(lambda values: np.where(rows, values, 0.0))

    def beside(self, other: Jet, places: Indices) -> Jet:
        """Join two jets' rows, which are on the last axis, and take them from these `places`."""

        def joined(*parts: Values) -> Array:
            shapes = self.value.shape, other.value.shape
            return np.concatenate([*map(np.broadcast_to, parts, shapes)], -1).take(places, -1)

        derivatives = {
            key: joined(self.derivative(*key), other.derivative(*key))
            for key in {**self.derivatives, **other.derivatives}
        }
        return Jet(joined(self.value, other.value), derivatives, self.order)

    def in_terms_of(self, moves: Mapping[int, tuple[int, float]]) -> Jet:
        """Change variables. Each new one moves one old one, given with its rate."""
        derivatives = {}
        for key in partials(tuple(moves), self.order):
            old_key = tuple(sorted(moves[variable][0] for variable in key))
            if old_key in self.derivatives:
                rate = 1.0
                for variable in key:
                    rate *= moves[variable][1]
                derivatives[key] = _times(rate, self.derivatives[old_key])
        return Jet(self.value, derivatives, self.order)

    def __add__(self, other: Jet | Values) -> Jet:
        if not isinstance(other, Jet):
            return self.with_value(self.value + other)
        sums = dict(self.derivatives)
        for key, derivative in other.derivatives.items():
            sums[key] = sums[key] + derivative if key in sums else derivative
        return Jet(self.value + other.value, sums, max(self.order, other.order))

    def __neg__(self) -> Jet:
        return Jet(-self.value, {key: -d for key, d in self.derivatives.items()}, self.order)

    def __sub__(self, other: Jet | Values) -> Jet:
        if not isinstance(other, Jet):
            return self.with_value(self.value - other)
        gaps = dict(self.derivatives)
        for key, derivative in other.derivatives.items():
            gaps[key] = gaps[key] - derivative if key in gaps else -derivative
        return Jet(self.value - other.value, gaps, max(self.order, other.order))

    def __mul__(self, other: Jet | Values) -> Jet:
        if not isinstance(other, Jet):
            scaled = {key: d * other for key, d in self.derivatives.items()}
            return Jet(self.value * other, scaled, self.order)
        left: dict[Partial, Values] = {(): self.value, **self.derivatives}
        right: dict[Partial, Values] = {(): other.value, **other.derivatives}
        order = max(self.order, other.order)
        derivatives = {}
        for key, products in _product_rule(tuple(left), tuple(right), order).items():
            terms = [_times(_times(float(n), left[a]), right[b]) for n, (a, b) in products]
            derivatives[key] = sum(terms[1:], terms[0])
        return Jet(self.value * other.value, derivatives, order)

    def chain(self, value: Array, *outer: Values) -> Jet:
        """Return f of this function, given f and its first `order` derivatives at `self.value`."""
        derivatives = {}
        for key, products in _chain_rule(tuple(self.derivatives), self.order).items():
            terms = []
            for count, groups in products:
                inner: Values = float(count)
                for group in groups:
                    inner = _times(inner, self.derivatives[group])
                terms.append(_times(inner, outer[len(groups) - 1]))
            derivatives[key] = sum(terms[1:], terms[0])
        return Jet(value, derivatives, self.order)

    def of(self, *inner: Jet) -> Jet:
        """Return this function of the variables 0, 1, ..., with a jet in place of each."""
        derivatives = {}
        for key in partials(sum((key for jet in inner for key in jet.derivatives), ()), self.order):
            terms = []
            for groups in _partitions(key):
                choices = (
                    [i for i, jet in enumerate(inner) if g in jet.derivatives] for g in groups
                )
                for chosen in product(*choices):
                    factor: Values = 1.0
                    for index, group in zip(chosen, groups, strict=True):
                        factor = _times(factor, inner[index].derivatives[group])
                    terms.append(_times(factor, self.derivative(*chosen)))
            derivatives[key] = sum(terms[1:], terms[0])
        return Jet(self.value, derivatives, self.order)

    def exp(self) -> Jet:
        value = capped_exp(self.value)
        return self.chain(value, value, value, value)

    def expm1(self) -> Jet:
        return self.exp().with_value(np.expm1(np.minimum(self.value, 300.0)))

    def log(self) -> Jet:
        inverse = 1 / self.value
        return self.chain(np.log(self.value), inverse, -(inverse**2), 2 * inverse**3)

    def softplus(self, only: Mask | None = None) -> Jet:
        """Return log(1 + exp(x)). If that is `only` for some rows, the others keep x itself."""
        small = np.exp(-np.abs(self.value))
        outer = [np.maximum(self.value, 0.0) + np.log1p(small)]
        if self.order:
            larger = 1 / (1 + small)
            smaller = small * larger
            outer += [np.where(self.value > 0, larger, smaller), larger * smaller]
        if self.order > 2:
            outer.append(-outer[2] * np.tanh(self.value / 2))
        if only is not None:
            unchanged: list[Values] = [self.value, 1.0, 0.0, 0.0]
            outer = [np.where(only, *pair) for pair in zip(outer, unchanged, strict=False)]
        return self.chain(*outer)

    def log_one_minus_exp(self, margin: float) -> Jet:
        """Return log(1 - exp(x)).

        Above x = -`margin` it goes on as a parabola, which leads a search back to where x < 0.
        """
        inside = np.minimum(self.value, -margin)
        rest = -np.expm1(inside)
        overshoot = self.value - inside
        odds = np.exp(inside) / rest
        second = -odds / rest
        third = np.where(overshoot > 0, 0.0, second * (1 + 2 * odds)) if self.order > 2 else 0.0
        value = np.log(rest) + overshoot * (overshoot * second / 2 - odds)
        return self.chain(value, overshoot * second - odds, second, third)
