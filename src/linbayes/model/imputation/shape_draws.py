"""Drawing how skewed a column is, and where its whole numbers lie on their Gaussian scale.

Rows that lack a column are often those in its tail, so the values that are left understate its
skew. The origin of its log scale is therefore one more unknown of the chain. So are both ends of a
flat column, which is Gaussian on the probit scale between them. A whole number is a
rounded Gaussian one (Kowal and Canale 2020), and so stands for an interval on that scale.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import log_ndtr, ndtri, ndtri_exp

from linbayes.common.arrays import Vector
from linbayes.core.methods.mixed_draws import slice_sample
from linbayes.formula.fillable import Fillable

_PRESSED = 2.5  # sds from a column's mean to a bound that may bend it
_COARSE = 3.0  # an sd of whole numbers under which their rounding matters
_WIDEST_ROUNDED = 1e6  # the range past which they are as good as continuous
# A column is flat if its excess kurtosis is below a triangle's (a uniform has -1.2), and is so many
# standard errors below a Gaussian's.
_FLAT_KURTOSIS, _CLEARLY = -0.6, 2.5
_STRAIGHT = 50.0  # sds from a column's end to an origin that makes its log all but a line


@dataclass(frozen=True)
class Shaping:
    """What is unknown of one number's shape."""

    first: Fillable
    seen: Vector  # the values that it has, but for those at a heap
    is_independent: bool  # so that its kurtosis can be judged by the number of its values

    @cached_property
    def is_flat(self) -> bool:
        """Whether the column seems to lie between two ends that nothing has named."""
        shape, x = self.first, self.seen
        is_logged = bool(shape.side) and shape.origin == 0
        if shape.width or shape.whole or is_logged or not self.is_independent:
            return False
        kurtosis = (((x - x.mean()) / x.std()) ** 4).mean() - 3
        return bool(kurtosis < min(_FLAT_KURTOSIS, -_CLEARLY * math.sqrt(24 / len(x))))

    @cached_property
    def side(self) -> float:
        """The direction of its log scale (±1) if the origin is to be drawn, and otherwise 0.

        The formula's own log stays as it is.
        """
        shape, x = self.first, self.seen
        if shape.width or self.is_flat or (shape.side and shape.origin == 0):
            return 0.0
        rooms = {1.0: x.mean() - shape.low, -1.0: shape.high - x.mean()}
        nearer = min(rooms, key=rooms.__getitem__)
        is_pressed = bool(rooms[nearer] < _PRESSED * x.std())
        return shape.side or nearer * is_pressed

    @cached_property
    def is_rounded(self) -> bool:
        return self.first.whole and bool(np.ptp(self.seen) < _WIDEST_ROUNDED)

    @property
    def is_curved(self) -> bool:
        """Whether the column's scale is to be drawn."""
        return bool(self.side) or self.is_flat

    @property
    def matters(self) -> bool:
        """Whether a fixed scale would misstate the column."""
        return self.is_curved or (self.is_rounded and bool(self.seen.std() < _COARSE))

    @cached_property
    def _end(self) -> float:
        return float((self.side * self.seen).min())

    @cached_property
    def _log_distances(self) -> tuple[float, float]:
        """The range of the log of the origin's distance from the nearest value."""
        gaps = self.side * self.seen - self._end
        nearest = 0.1 if self.is_rounded else 1e-3 * float(np.median(gaps[gaps > 0]))
        return math.log(nearest), math.log(max(_STRAIGHT * self.seen.std(), 2 * nearest))

    def _at(self, log_distance: float) -> Fillable:
        """Return the log scale whose origin lies exp(log_distance) from the nearest value."""
        origin = self._end - math.exp(log_distance)
        logs = np.log(self.side * self.seen - origin)
        mean, sd = float(logs.mean()), float(logs.std())
        return replace(self.first, side=self.side, origin=self.side * origin, mean=mean, sd=sd)

    def _log_distance(self, shape: Fillable) -> float:
        """Return the log of the distance to a shape's origin, kept within its range."""
        distance = self._end - shape.side * shape.origin if shape.side else 3 * self.seen.std()
        low, high = self._log_distances
        return min(max(math.log(distance), low), high)

    def _between_ends(self, log_margins: Vector) -> Fillable:
        """Return the probit scale whose ends lie so far below and above the values."""
        below, above = np.exp(log_margins).tolist()
        origin, width = float(self.seen.min()) - below, float(np.ptp(self.seen)) + below + above
        probits = ndtri((self.seen - origin) / width)
        mean, sd = float(probits.mean()), float(probits.std())
        return replace(self.first, side=0.0, origin=origin, width=width, mean=mean, sd=sd)

    def _with_ends_redrawn(
        self,
        shape: Fillable,
        x: Vector,
        means: Vector,
        sd: float,
        weight: Vector,
        rng: np.random.Generator,
    ) -> Fillable:
        """Draw both ends of a flat column, under a prior that is flat in each margin's log."""
        least = math.log(0.1 * np.ptp(self.seen) / len(self.seen))
        most = math.log(_STRAIGHT * self.seen.std())

        def log_likelihood(log_margins: Vector) -> float:
            if log_margins.min() < least or log_margins.max() > most:
                return -math.inf
            tried = self._between_ends(log_margins)
            shares = (x - tried.origin) / tried.width
            if shares.min() <= 0 or shares.max() >= 1:
                return -math.inf
            probits = ndtri(shares)
            squares = (((probits - tried.mean) / tried.sd - means) / sd) ** 2
            return float(weight @ ((probits**2 - squares) / 2 - math.log(tried.sd * tried.width)))

        margins = self.seen.min() - shape.origin, shape.origin + shape.width - self.seen.max()
        return self._between_ends(slice_sample(log_likelihood, np.log(margins), [0, 1], rng))

    @property
    def start(self) -> Fillable:
        """The shape from which the chain starts."""
        if self.is_flat:  # with room, since holes close in faster than they push an end out
            return self._between_ends(np.full(2, math.log(self.seen.std())))
        return self._at(self._log_distance(self.first)) if self.side else self.first

    def redrawn(
        self,
        shape: Fillable,
        x: Vector,
        means: Vector,
        sd: float,
        weight: Vector,
        rng: np.random.Generator,
    ) -> tuple[Fillable, Vector]:
        """Draw the shape, and x standardised on it, given the means and sd of its regression."""

        def log_likelihood(point: Vector) -> float:
            if not self._log_distances[0] <= point[0] <= self._log_distances[1]:
                return -math.inf
            tried = self._at(point[0])
            distances = self.side * (x - tried.origin)
            if distances.min() + 0.5 * self.is_rounded <= 0:
                return -math.inf
            if self.is_rounded:
                return float(weight @ _log_chances(*_intervals(tried, x, means, sd)[:2]))
            logs = np.log(distances)
            squares = (((logs - tried.mean) / tried.sd - means) / sd) ** 2
            return -float(weight @ (squares / 2 + logs + math.log(tried.sd)))

        if self.is_flat:
            shape = self._with_ends_redrawn(shape, x, means, sd, weight, rng)
        elif self.side:
            point = slice_sample(log_likelihood, np.array([self._log_distance(shape)]), [0], rng)
            shape = self._at(point[0])
        if not self.is_rounded:
            return shape, shape.scaled(x)
        low, high, signs = _intervals(shape, x, means, sd)
        within = _log_chances(low, high) - rng.exponential(size=len(x))
        z = np.clip(ndtri_exp(np.minimum(np.logaddexp(log_ndtr(low), within), -1e-16)), low, high)
        return shape, means + sd * signs * z


def _intervals(
    shape: Fillable, x: Vector, means: Vector, sd: float
) -> tuple[Vector, Vector, Vector]:
    """Return the ends of the standardised residuals that round to x, and a sign for each.

    A range that lies mostly above 0 is mirrored and has the sign -1, as the lower tail is accurate.
    """
    direction = shape.side or 1.0
    below = np.where(x <= shape.low, -direction * np.inf, shape.scaled(x - 0.5))
    above = np.where(x >= shape.high, direction * np.inf, shape.scaled(x + 0.5))
    if direction < 0:  # the scale runs against x
        below, above = above, below
    low, high = (below - means) / sd, (above - means) / sd
    mirrored = low > -high
    return np.where(mirrored, -high, low), np.where(mirrored, -low, high), 1.0 - 2 * mirrored


def _log_chances(low: Vector, high: Vector) -> Vector:
    """Return log(Φ(high) - Φ(low))."""
    top = log_ndtr(high)
    return top + np.log(np.maximum(-np.expm1(log_ndtr(low) - top), 1e-300))
