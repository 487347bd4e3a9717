"""Censoring and late entry, around any family whose η is a location on the link's scale."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from linbayes.common.arrays import Array, Indices, Mask, Vector
from linbayes.core.families.family import LOG_DISPERSION, AroundBase, Family, Responses
from linbayes.core.families.jet import Jet, Values, partials
from linbayes.core.families.univariate import ETA, OnePredictor, UnivariateFamily
from linbayes.core.summaries.bounds import Bounds, are_bounds, is_exact, midpoints


class LocationFamily(UnivariateFamily):
    """A family in which link(Y) - η is free of η, so a tail's derivative in η is the density.

    A band is the event low < Y ≤ high, in which an end of None is open.
    """

    def for_responses(self, y: Responses) -> Family:
        return self.censored() if are_bounds(y) else self

    def censored(self) -> Censored:
        return Censored(self.dispersion, self.curvature, base=self)

    def log_tail(self, y: Array, eta: Array, *, upper: bool) -> Array:
        """Return log P(Y > y) if `upper`, and otherwise log P(Y ≤ y)."""
        return np.log(np.maximum((self.survival if upper else self.cdf)(y, eta), 1e-300))

    def log_band(self, low: Vector | None, high: Vector | None, eta: Array) -> Array:
        """Return the log probability of a band."""
        if low is None or high is None:
            end = high if low is None else low
            assert end is not None
            return self.log_tail(end, eta, upper=high is None)
        # The difference is taken in the tail that the band lies in, where its digits are.
        is_upper = self.link(low) > eta
        above = [self.log_tail(end, eta, upper=True) for end in (low, high)]
        below = [self.log_tail(end, eta, upper=False) for end in (low, high)]
        outer = np.where(is_upper, above[0], below[1])
        inner = np.where(is_upper, above[1], below[0])
        return outer + np.log(-np.expm1(np.minimum(inner - outer, -1e-300)))

    def band_terms(self, low: Vector | None, high: Vector | None, eta: Array, order: int) -> Array:
        """Return minus `log_band`, and then its first `order` derivatives in η.

        With P the band's probability, each end adds ± density / P to -P'/P. The derivatives of
        that density are those of the loss.
        """
        log_mass = self.log_band(low, high, eta)
        if not order:
            return -log_mass[None]
        first, second, third = np.zeros((3, *log_mass.shape))
        for end, share in self._densities_at_ends(low, high, eta, log_mass):
            gradient, hessian = self.derivatives(end, eta)
            first += share
            second -= share * gradient
            if order > 2:
                third += share * (gradient**2 - hessian)
        terms = [-log_mass, first, second + first**2]
        if order > 2:
            terms.append(third + first * (3 * second + 2 * first**2))
        return np.array(terms[: order + 1])

    @abstractmethod
    def log_band_jet(self, low: Vector | None, high: Vector | None, eta: Array, order: int) -> Jet:
        """Return `log_band`, with its derivatives in η and the log dispersion."""

    def _densities_at_ends(
        self, low: Vector | None, high: Vector | None, eta: Array, log_mass: Array
    ) -> Iterator[tuple[Vector, Array]]:
        """Yield each closed end, and ± the density of link(Y) there over the band's probability."""
        for end, sign in (low, -1.0), (high, 1.0):
            if end is not None:
                log_density = self.log_saturated(end) - self.loss(end, eta)
                log_density += np.log(self.link.derivatives(self.link(end))[0])
                yield end, sign * np.exp(np.minimum(log_density - log_mass, 300.0))


class LocationScale(LocationFamily):
    """A family in which link(Y) = η + σ z for standard noise z. The dispersion is σ².

    Its probabilities depend on η and σ through z alone, so derivatives in η give those in σ.
    """

    def _shift(self, y: Array, eta: Array, order: int) -> Jet:
        """Return the η that gives the same z at the present σ, as η and the log dispersion move.

        That is link(y) - (link(y) - η) exp(-Δ / 2), where Δ is the change in the log dispersion.
        """
        residual = self.link(y) - eta
        derivatives: dict[tuple[int, ...], Values] = {(ETA,): 1.0}
        for count in range(1, order + 1):
            derivatives[(LOG_DISPERSION,) * count] = -((-0.5) ** count) * residual
            derivatives[(LOG_DISPERSION,) * count + (ETA,)] = (-0.5) ** count
        return Jet.up_to(order, eta, derivatives)

    def log_density_jet(self, y: Array, eta: Array, order: int) -> Jet:
        derivatives = [*self.derivatives(y, eta)]
        if order > 2:
            derivatives.append(self.third(y, eta))
        loss = self._shift(y, eta, order).chain(self.loss(y, eta), *derivatives)
        return Jet(self.log_saturated(y), {(LOG_DISPERSION,): -0.5}, order) - loss

    def log_band_jet(self, low: Vector | None, high: Vector | None, eta: Array, order: int) -> Jet:
        """Differentiate the band's log probability by moving η at each end, as `_shift` does."""
        if low is None or high is None:
            end = high if low is None else low
            assert end is not None
            return self._shift(end, eta, order).chain(*-self.band_terms(low, high, eta, order))
        log_mass = self.log_band(low, high, eta)
        relative_mass = Jet(np.ones_like(log_mass))
        for end, share in self._densities_at_ends(low, high, eta, log_mass):
            gradient, hessian = self.derivatives(end, eta)
            relative_mass += self._shift(end, eta, order).chain(
                np.zeros_like(share), -share, share * gradient, share * (hessian - gradient**2)
            )
        return relative_mass.log() + log_mass


@dataclass(frozen=True)
class Censored(AroundBase, OnePredictor):
    """The likelihood of `Bounds`, which run along the last axis.

    A row contributes its density or its band's probability, over that of lasting until its entry.
    """

    base: LocationFamily = field(kw_only=True)

    def at(self, dispersion: Values, curvature: str = "observed") -> Self:
        return replace(
            self, dispersion=dispersion, curvature=curvature, base=self.base.at(dispersion)
        )

    def starting_eta(self, y: Responses) -> Vector:
        return self.base.starting_eta(midpoints(y) if are_bounds(y) else y)

    def information(self, eta: Array) -> Array:
        """Return the information of a row that is seen exactly, which no other row exceeds."""
        return self.base.information(eta)

    def link_variance(self, eta: Array) -> Values:
        return self.base.link_variance(eta)

    def log_saturated(self, y: Bounds) -> Array:
        exact = is_exact(y)
        return np.where(exact, self.base.log_saturated(np.where(exact, y["low"], 1.0)), 0.0)

    def loss(self, y: Bounds, eta: Array) -> Array:
        return self._loss_terms(y, eta, 0)[0]

    def derivatives(self, y: Bounds, eta: Array) -> tuple[Array, Array]:
        _, first, second = self._loss_terms(y, eta, 2)
        return first, second

    def third(self, y: Bounds, eta: Array) -> Array:
        return self._loss_terms(y, eta, 3)[3]

    def _loss_terms(self, y: Bounds, eta: Array, order: int) -> Array:
        """Return the loss and then its derivatives in η, up to an order of 0, 2 or 3."""
        eta = np.broadcast_to(eta, np.broadcast_shapes(eta.shape, np.shape(self.dispersion)))
        terms = np.zeros((order + 1, *eta.shape))
        exact = is_exact(y)
        if len(rows := np.flatnonzero(exact)):
            base, values, at_rows = self._base_of(rows, len(y)), y["low"][rows], eta.take(rows, -1)
            terms[0][..., rows] = base.loss(values, at_rows)
            if order:
                terms[1:3][..., rows] = base.derivatives(values, at_rows)
            if order > 2:
                terms[3][..., rows] = base.third(values, at_rows)
        for rows, low, high, is_entry in self._bands(y, exact):
            band = self._base_of(rows, len(y)).band_terms(low, high, eta.take(rows, -1), order)
            if is_entry:
                terms[..., rows] -= band
            else:
                terms[..., rows] = band
        return terms

    def log_density_jet(self, y: Bounds, eta: Array, order: int) -> Jet:
        """Add the jets of each row's density or band, and subtract that of its late entry."""
        eta = np.broadcast_to(eta, np.broadcast_shapes(eta.shape, np.shape(self.dispersion)))
        value = np.zeros(eta.shape)
        derivatives = {key: np.zeros(eta.shape) for key in partials((LOG_DISPERSION, ETA), order)}

        def add(rows: Indices, jet: Jet) -> None:
            value[..., rows] += jet.value
            for key, derivative in jet.derivatives.items():
                derivatives[key][..., rows] += derivative

        exact = is_exact(y)
        if len(rows := np.flatnonzero(exact)):
            base = self._base_of(rows, len(y))
            add(rows, base.log_density_jet(y["low"][rows], eta.take(rows, -1), order))
        for rows, low, high, is_entry in self._bands(y, exact):
            band = self._base_of(rows, len(y)).log_band_jet(low, high, eta.take(rows, -1), order)
            add(rows, -band if is_entry else band)
        return Jet(value, derivatives, order)

    def _bands(
        self, y: Bounds, exact: Mask
    ) -> Iterator[tuple[Indices, Vector | None, Vector | None, bool]]:
        """Yield the rows with each kind of band, its two ends, and whether it is a late entry."""
        low, high, entry = y["low"], y["high"], y["entry"]
        has_low = low > self.response.low
        has_high = np.isfinite(high) & ~exact
        if len(rows := np.flatnonzero(has_low & ~has_high & ~exact)):
            yield rows, low[rows], None, False
        if len(rows := np.flatnonzero(~has_low & has_high)):
            yield rows, None, high[rows], False
        if len(rows := np.flatnonzero(has_low & has_high)):
            yield rows, low[rows], high[rows], False
        if len(rows := np.flatnonzero(entry > self.response.low)):
            yield rows, entry[rows], None, True

    def _base_of(self, rows: Indices, n_rows: int) -> LocationFamily:
        """Return the base family with the dispersions of these rows."""
        if np.shape(self.dispersion)[-1:] == (n_rows,):
            return self.base.at(np.take(self.dispersion, rows, axis=-1))
        return self.base.at(self.dispersion)
