"""The curves that have names. Each runs from one level to another, along a shape s from 0 to 1.

A level L adds L (a + b s) to the mean, for constants a and b of its own. So the mean is linear in
the levels, and only the one or two parameters of the shape need a search.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from linbayes.common.arrays import Array, Vector
from linbayes.core.families.curves.function import CurveFunction
from linbayes.core.families.jet import Values
from linbayes.core.families.links import IDENTITY, LOG, Link

_LOG_OF_ZERO = -1e100  # which a slope can multiply, where an infinity would give NaN
_USUAL_SPAN = math.log(100.0)  # of the log doses. Over a narrower one, a curve may be steeper.
_STEEPNESS = np.array([0.3, 0.55, 1.0, 1.8, 3.2])  # to start from, in units of a usual one
_POSITIONS = np.linspace(-0.7, 0.7, 22)  # to start from, in spans about the middle of the inputs


class Level(NamedTuple):
    """A parameter in the response's units, which adds itself times `at_start + rise * s`."""

    at_start: float
    rise: float
    is_mean: bool = True  # it is a value of the mean, and not a difference of two
    is_plateau: bool = True  # the curve only nears it, so the rows may never show it


class Plausible(NamedTuple):
    """What the inputs' range suggests of a shape's parameter, on the scale that it is fitted on."""

    grid: Vector  # of values to start from
    centre: float  # of the default prior
    sd: float
    unit: float  # a usual difference between two groups


@dataclass(frozen=True)
class NamedCurve(CurveFunction):
    """A curve of one input, whose parameters may be `fixed` at values in their own units."""

    fixed: Mapping[str, float] = field(default_factory=dict)

    name: ClassVar[str]
    equation: ClassVar[str]  # with {x} for the input
    levels: ClassVar[Mapping[str, Level]]
    shapes: ClassVar[Mapping[str, Link]]  # each with its scale. The first is the curve's position.
    of_doses: ClassVar[bool] = False  # the input is never negative, and is best seen in logs

    @abstractmethod
    def shape(self, x: Array, *theta: Values, slopes: bool) -> tuple[Array, Sequence[Array]]:
        """Return s and, if `slopes` are wanted, its derivative in each of `shapes`."""

    @abstractmethod
    def plausible(self, low: float, high: float) -> list[Plausible]:
        """Describe each of `shapes`, for inputs over this range. For doses it is of their logs."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in (*self.levels, *self.shapes) if name not in self.fixed)

    def scale_of(self, name: str) -> Link:
        """Return a parameter's scale. A level has the link's, which keeps it within its range."""
        if name in self.shapes:
            return self.shapes[name]
        return self.link if self.levels[name].is_mean else IDENTITY

    @cached_property
    def scales(self) -> tuple[Link, ...]:
        return tuple(map(self.scale_of, self.names))

    @cached_property
    def linear(self) -> tuple[int, ...]:
        numbered = enumerate(zip(self.names, self.scales, strict=True))
        return tuple(at for at, (name, scale) in numbered if name in self.levels and scale.linear)

    @cached_property
    def fixed_shapes(self) -> dict[str, float]:
        """The fixed parameters of the shape, on their scales."""
        given = self.fixed.keys() & self.shapes.keys()
        return {name: float(self.shapes[name](np.array(self.fixed[name]))) for name in given}

    def progress(
        self, theta: Array, inputs: Sequence[Array], *, slopes: bool = False
    ) -> tuple[Array, Sequence[Array]]:
        """Return what `shape` does, from all the parameters that are not fixed."""
        values: dict[str, Values] = {
            **self.fixed_shapes,
            **dict(zip(self.names, theta, strict=True)),
        }
        return self.shape(inputs[0], *(values[name] for name in self.shapes), slopes=slopes)

    def mean(
        self, theta: Array, inputs: Sequence[Array], *, slopes: bool
    ) -> tuple[Array, Sequence[Values]]:
        s, of_shapes = self.progress(theta, inputs, slopes=slopes)
        first: Values = 0.0
        rise: Values = 0.0
        derivatives: list[Values] = []
        free = iter(theta)
        for name, level in self.levels.items():
            value: Values
            if name in self.fixed:
                value = self.fixed[name]
            else:
                fitted, scale = next(free), self.scale_of(name)
                value = scale.inverse(fitted)
                if slopes:
                    slope = level.at_start + level.rise * s
                    derivatives.append(
                        slope if scale.linear else slope * scale.derivatives(fitted)[0]
                    )
            first = first + value if level.at_start else first
            rise = rise + level.rise * value
        pairs = zip(self.shapes, of_shapes, strict=False)
        derivatives += (rise * slope for name, slope in pairs if name not in self.fixed)
        return first + rise * s, derivatives


def _position(low: float, high: float, unit: float, least_sd: float = 0.0) -> Plausible:
    """Describe a place along the inputs, which may lie some way beyond them."""
    middle, span = (low + high) / 2, high - low
    return Plausible(middle + span * _POSITIONS, middle, max(span, least_sd), unit)


def _half_dose(low: float, high: float) -> Plausible:
    """Describe the log of the dose at which a curve is halfway."""
    plausible = _position(low - 0.5, high + 0.5, 1.0, least_sd=math.log(10.0))
    if high - low < 1:  # that grid would step over so narrow a range of doses
        return plausible._replace(grid=np.append(plausible.grid, _position(low, high, 1.0).grid))
    return plausible


def _steepness(usual: float) -> Plausible:
    """Describe a slope or a rate, which may have either sign."""
    return Plausible(usual * np.append(_STEEPNESS, -_STEEPNESS), 0.0, 5 * usual, usual / 2)


class Hill(NamedCurve):
    """The four-parameter log-logistic curve, also called the sigmoid Emax model."""

    name = "hill"
    equation = "bottom + (top - bottom) / (1 + (ed50 / {x}) ** slope)"
    levels: ClassVar = {"bottom": Level(1.0, -1.0), "top": Level(0.0, 1.0)}
    shapes: ClassVar = {"ed50": LOG, "slope": IDENTITY}
    of_doses = True

    @property
    def mirrored(self) -> int | None:
        is_free = self.fixed.keys().isdisjoint(("bottom", "top", "slope"))
        return self.names.index("slope") if is_free else None

    def shape(self, x: Array, *theta: Values, slopes: bool) -> tuple[Array, Sequence[Array]]:
        log_ed50, slope = theta
        gap = log_ed50 - np.maximum(np.log(x), _LOG_OF_ZERO)
        s = 1 / (1 + np.exp(slope * gap))
        if not slopes:
            return s, ()
        fall = s * (s - 1)
        return s, (fall * slope, fall * gap)

    def plausible(self, low: float, high: float) -> list[Plausible]:
        return [_half_dose(low, high), _steepness(max(1.0, _USUAL_SPAN / (high - low)))]


class Emax(NamedCurve):
    """The hyperbola that starts from a baseline."""

    name = "emax"
    equation = "e0 + emax * {x} / (ed50 + {x})"
    levels: ClassVar[Mapping[str, Level]] = {
        "e0": Level(1.0, 0.0, is_plateau=False),
        "emax": Level(0.0, 1.0, is_mean=False),
    }
    shapes: ClassVar[Mapping[str, Link]] = {"ed50": LOG}
    of_doses = True

    def shape(self, x: Array, *theta: Values, slopes: bool) -> tuple[Array, Sequence[Array]]:
        s = x / (x + np.exp(theta[0]))
        return s, (s * (s - 1),) if slopes else ()

    def plausible(self, low: float, high: float) -> list[Plausible]:
        return [_half_dose(low, high)]


class Michaelis(Emax):
    """The Michaelis-Menten curve, which is that hyperbola from 0."""

    name = "michaelis"
    equation = "vmax * {x} / (km + {x})"
    levels: ClassVar = {"vmax": Level(0.0, 1.0)}
    shapes: ClassVar = {"km": LOG}


class Logistic(NamedCurve):
    """Logistic growth, which is symmetric about its midpoint."""

    name = "logistic"
    equation = "capacity / (1 + exp(-rate * ({x} - midpoint)))"
    levels: ClassVar = {"capacity": Level(0.0, 1.0)}
    shapes: ClassVar[Mapping[str, Link]] = {"midpoint": IDENTITY, "rate": IDENTITY}

    def shape(self, x: Array, *theta: Values, slopes: bool) -> tuple[Array, Sequence[Array]]:
        midpoint, rate = theta
        gap = midpoint - x
        s = 1 / (1 + np.exp(rate * gap))
        if not slopes:
            return s, ()
        fall = s * (s - 1)
        return s, (fall * rate, fall * gap)

    def plausible(self, low: float, high: float) -> list[Plausible]:
        return [_position(low, high, (high - low) / 4), _steepness(8 / (high - low))]


class Gompertz(Logistic):
    """Gompertz growth, which is quickest at 1 / e of its capacity."""

    name = "gompertz"
    equation = "capacity * exp(-exp(-rate * ({x} - inflection)))"
    shapes: ClassVar = {"inflection": IDENTITY, "rate": IDENTITY}

    def shape(self, x: Array, *theta: Values, slopes: bool) -> tuple[Array, Sequence[Array]]:
        inflection, rate = theta
        gap = inflection - x
        inner = np.exp(np.minimum(rate * gap, 300.0))
        s = np.exp(-inner)
        if not slopes:
            return s, ()
        fall = -s * inner
        return s, (fall * rate, fall * gap)


class Decay(NamedCurve):
    """An exponential approach to a plateau, from above or from below."""

    name = "decay"
    equation = "plateau + (initial - plateau) * 2 ** (-{x} / half_life)"
    levels: ClassVar = {"initial": Level(0.0, 1.0, is_plateau=False), "plateau": Level(1.0, -1.0)}
    shapes: ClassVar = {"half_life": LOG}

    def shape(self, x: Array, *theta: Values, slopes: bool) -> tuple[Array, Sequence[Array]]:
        elapsed = x * (math.log(2) * np.exp(-theta[0]))
        s = np.exp(-elapsed)
        return s, (s * elapsed,) if slopes else ()

    def plausible(self, low: float, high: float) -> list[Plausible]:
        centre = math.log((high - low) / 4)
        return [Plausible(centre + np.linspace(-6.0, 3.0, 37), centre, 2.5, 1.0)]


NAMED_CURVES: Mapping[str, type[NamedCurve]] = {
    curve.name: curve for curve in (Hill, Emax, Michaelis, Logistic, Gompertz, Decay)
}
