"""Censoring and late entry, around any family whose η is a location on the link's scale."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.families.scalar import OnePredictor, Scalar
from linbayes.core.linalg.arrays import Array, Indices, Mask, Vector
from linbayes.core.summaries.bounds import Bounds, are_bounds, is_exact, midpoints


class Location(Scalar):
    """Moving η moves link(y) by as much, so its density is the slope of its tails."""

    def log_tail(self, y: Array, eta: Array, *, upper: bool) -> Array:
        """Of the probability above y, or of that at or below it."""
        return np.log(np.maximum((self.survival if upper else self.cdf)(y, eta), 1e-300))

    def tail_terms(self, y: Array, eta: Array) -> Array:
        """Minus the log probability above y, and two derivatives. A closed form keeps digits."""
        return _from_densities(self, eta, self.log_tail(y, eta, upper=True), y, None)

    def for_responses(self, y: Any) -> Family:
        return self.censored() if are_bounds(y) else self

    def censored(self) -> Censored:
        return Censored(self.dispersion, self.curvature, base=self)


@dataclass(frozen=True)
class Censored(OnePredictor):
    """Its responses are `Bounds`, along the last axis."""

    base: Location = field(kw_only=True)

    def __post_init__(self) -> None:
        for name in ("response", "link", "spread", "log_concave", "of_times", "learns_bases"):
            object.__setattr__(self, name, getattr(self.base, name))

    def at(self, dispersion: Any, curvature: str = "observed") -> Self:
        return replace(
            self, dispersion=dispersion, curvature=curvature, base=self.base.at(dispersion)
        )

    def starting_eta(self, y: Any) -> Vector:
        return self.base.starting_eta(midpoints(y) if are_bounds(y) else y)

    def information(self, eta: Array) -> Array:
        """That of a row that is seen exactly, which no other passes."""
        return self.base.information(eta)

    def link_variance(self, eta: Array) -> Any:
        return self.base.link_variance(eta)

    def log_saturated(self, y: Bounds) -> Array:
        exact = is_exact(y)
        return np.where(exact, self.base.log_saturated(np.where(exact, y["low"], 1.0)), 0.0)

    def loss(self, y: Bounds, eta: Array) -> Array:
        return self._loss_terms(y, eta, 1)[0]

    def derivatives(self, y: Bounds, eta: Array) -> tuple[Array, Array]:
        _, first, second = self._loss_terms(y, eta, 3)
        return first, second

    def _loss_terms(self, y: Bounds, eta: Array, count: int) -> Array:
        """The loss and, if `count` is 3, its two derivatives."""
        eta = np.broadcast_to(eta, np.broadcast_shapes(eta.shape, np.shape(self.dispersion)))
        found, exact = np.zeros((count, *eta.shape)), is_exact(y)
        low, high, entry = y["low"], y["high"], y["entry"]
        has_low, has_high = low > self.response.low, np.isfinite(high) & ~exact
        for rows, base, own in self._parts(exact, eta):
            found[0][..., rows] = base.loss(low[rows], own)
            if count > 1:
                found[1:][..., rows] = base.derivatives(low[rows], own)
        for wanted, ends in [
            (has_low & ~has_high & ~exact, (low, None)),
            (~has_low & has_high, (None, high)),
            (has_low & has_high, (low, high)),
        ]:
            for rows, base, own in self._parts(wanted, eta):
                own_ends = (None if end is None else end[rows] for end in ends)
                found[..., rows] = _band(base, own, count, *own_ends)
        for rows, base, own in self._parts(entry > self.response.low, eta):
            found[..., rows] -= _band(base, own, count, entry[rows], None)
        return found

    def _parts(self, wanted: Mask, eta: Array) -> list[tuple[Indices, Location, Array]]:
        """The wanted rows, with their family and η. Empty if there are none."""
        rows, dispersion = np.flatnonzero(wanted), self.dispersion
        if not len(rows):
            return []
        if np.shape(dispersion)[-1:] == wanted.shape:
            dispersion = dispersion.take(rows, axis=-1)
        return [(rows, self.base.at(dispersion), eta.take(rows, axis=-1))]


def _band(base: Location, eta: Array, count: int, low: Vector | None, high: Vector | None) -> Array:
    """Minus the log probability between two ends, and its derivatives. None is an open end."""
    if low is not None and high is None and count > 1:
        return base.tail_terms(low, eta)
    if low is None or high is None:
        end = high if low is None else low
        assert end is not None
        log_mass = base.log_tail(end, eta, upper=high is None)
    else:
        # In the tail that the band lies in, where its digits are.
        upper = base.link(low) > eta
        above, below = (
            [base.log_tail(end, eta, upper=side) for end in (low, high)] for side in (True, False)
        )
        outer, inner = np.where(upper, above[0], below[1]), np.where(upper, above[1], below[0])
        log_mass = outer + np.log(-np.expm1(np.minimum(inner - outer, -1e-300)))
    return -log_mass[None] if count == 1 else _from_densities(base, eta, log_mass, low, high)


def _from_densities(
    base: Location, eta: Array, log_mass: Array, low: Array | None, high: Array | None
) -> Array:
    first, second = np.zeros((2, *log_mass.shape))
    for end, sign in (low, -1.0), (high, 1.0):
        if end is not None:
            log_density = base.log_saturated(end) - base.loss(end, eta)
            log_density += np.log(base.link.derivatives(base.link(end))[0])
            share = sign * np.exp(np.minimum(log_density - log_mass, 300.0))
            first += share
            second -= share * base.derivatives(end, eta)[0]
    return np.array([-log_mass, first, second + first**2])
