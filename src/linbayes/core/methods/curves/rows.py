"""The rows that a curve is fitted to: their ranges, and the likelihood that its search follows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from linbayes.common.arrays import Indices, Matrix, Vector
from linbayes.core.families.curves.function import LINKS
from linbayes.core.families.curves.tangent import Curve, CurveBlock, CurveLayout, CurvePoint
from linbayes.core.families.family import Family
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.response import CLASS
from linbayes.core.methods.method import Method
from linbayes.core.priors.exchangeable import standardiser
from linbayes.core.summaries.blocks import Block, Source
from linbayes.errors import InputError

_NEAR_END = 1e-6  # a share of exactly 0 or 1 is searched for as if it were this far inside


def link_name(family: Family) -> str:
    """Name the link that suits the range of a family's mean."""
    response = family.response
    if response is CLASS or math.isfinite(response.high):
        return "logit"
    return "log" if response.bounded else "identity"


@dataclass(frozen=True)
class Ranges:
    """The ranges and the moments of the inputs, the response, and the parameters' own columns."""

    n_rows: int
    weight: float
    lows: Vector  # of each input, and then the response
    highs: Vector
    least_positive: Vector
    means: Vector  # of the response, the columns, and then each grouping's columns
    squares: Vector  # their weighted sums of squares about those means
    is_indicator: Vector  # 1 for each column that holds only 0 and 1

    @staticmethod
    def of(block: Block) -> Ranges:
        rows = cast(CurveBlock, block)
        y = rows.y.reshape(len(rows), 1)
        ranged, columns = np.hstack([rows.inputs, y]), np.hstack([y, rows.own_x, *rows.own_z])
        weight = np.ones(len(rows)) if rows.weight is None else rows.weight
        means = weight @ columns / (total := float(weight.sum()))
        return Ranges(
            len(rows),
            total,
            ranged.min(axis=0),
            ranged.max(axis=0),
            np.where(ranged > 0, ranged, np.inf).min(axis=0),
            means,
            weight @ (columns - means) ** 2,
            1.0 * (rows.own_x == rows.own_x**2).all(axis=0),
        )

    def merge(self, other: Ranges) -> Ranges:
        weight, gaps = self.weight + other.weight, other.means - self.means
        return Ranges(
            self.n_rows + other.n_rows,
            weight,
            np.minimum(self.lows, other.lows),
            np.maximum(self.highs, other.highs),
            np.minimum(self.least_positive, other.least_positive),
            self.means + gaps * (other.weight / weight),
            self.squares + other.squares + gaps**2 * (self.weight * other.weight / weight),
            self.is_indicator * other.is_indicator,
        )

    @property
    def sds(self) -> Vector:
        """The sd that goes with each of `means`. It is 0 where only rounding would give one."""
        sds = np.sqrt(self.squares / self.weight)
        return np.where(sds > 1e-14 * np.abs(self.means), sds, 0.0)


@dataclass(frozen=True)
class Working:
    """The likelihood that a search follows, at a dispersion of 1.

    It is the method's own for least squares, Poisson counts, gamma amounts and classes. For any
    other it is the nearest of those, and the method itself then finishes the search.
    """

    family: Family
    on_link: str = ""  # the link whose values of the response are fitted by least squares, if any

    @staticmethod
    def of(family: Family) -> Working:
        link = link_name(family)
        if family.response is CLASS:
            return Working(family.at(1.0, "expected"))
        if link != "log":
            return Working(Gaussian(), "" if link == "identity" else link)
        from linbayes.core.families.gamma import Gamma
        from linbayes.core.families.poisson import Poisson

        return Working((Poisson() if family.response.whole else Gamma()).at(1.0, "expected"))

    def terms(self, rows: Block, eta: Vector) -> tuple[Vector, Vector, Vector]:
        """Return each row's loss, its score in η and its expected information, times its weight."""
        y = rows.y.reshape(len(rows))
        if self.on_link:
            y = LINKS[self.on_link](np.clip(y, _NEAR_END, 1 - _NEAR_END))
        loss, gradient, information = self.family.terms(y, eta[None], True)
        assert information is not None
        return rows.weighted(loss), rows.weighted(-gradient[0]), rows.weighted(information[0])


@dataclass(frozen=True)
class CurveRows:
    """Rows that have the parameters' own columns, and the method that is to fit them."""

    source: Source
    method: Method[Any]
    # Under Student noise: its likelihood, and the ranges that the rows have without their outliers.
    own_working: Working | None = None
    own_ranges: Ranges | None = None

    @property
    def layout(self) -> CurveLayout:
        return cast(CurveLayout, self.source.layout)

    @cached_property
    def link(self) -> str:
        return link_name(self.method.response_family)

    @cached_property
    def curve(self) -> Curve:
        return self.layout.curve.under(self.link)

    @cached_property
    def working(self) -> Working:
        return self.own_working or Working.of(self.method.response_family)

    @cached_property
    def ranges(self) -> Ranges:
        return self.own_ranges or self.source.fold(Ranges.of, Ranges.merge)

    @property
    def indicators(self) -> Indices:
        """The places of the parameters' columns that mark categories."""
        ranges = self.ranges
        return np.flatnonzero(ranges.is_indicator * ranges.sds[1 : 1 + len(self.curve.owners)])

    @property
    def n(self) -> float:
        """The number of observations."""
        return self.ranges.n_rows if self.method.precisions else self.ranges.weight

    @property
    def known_dispersion(self) -> float | None:
        """The dispersion of the working likelihood, unless the rows are to give it."""
        if self.method.known_sigma is not None:
            return self.method.known_sigma**2
        return None if self.method.response_family.dispersion_parameter else 1.0

    @cached_property
    def response_sd(self) -> float:
        """The response's sd, which is the unit of a parameter that adds to the mean."""
        if not (sd := float(self.ranges.sds[0])):
            raise InputError(f"{self.layout.response} is constant, so there is no curve to fit.")
        return sd

    def point(self, origin: Vector, units: Vector) -> CurvePoint:
        """Return the point at which each parameter has one value in every row."""
        curve, ranges, layout = self.curve, self.ranges, self.layout
        size = len(curve.owners)
        shift = np.zeros(size)
        is_centred = ~curve.constants.any(axis=0)
        shift[: curve.n_plain] = ranges.means[1 : 1 + curve.n_plain] * is_centred
        unit = self.response_sd if self.link == "identity" else 1.0
        standardisers: list[Matrix] = []
        start = 1 + size
        for group, owners in zip(layout.groups, curve.term_owners, strict=True):
            place = slice(start, start + len(owners))
            start = place.stop
            factors = np.where(owners >= 0, units[owners] / unit, 1.0)
            matrix = standardiser(group, ranges.means[place], ranges.sds[place])
            standardisers.append(factors[:, None] * matrix)
        least = np.where(np.isfinite(ranges.least_positive), ranges.least_positive, 1.0)
        return CurvePoint(
            link=self.link,
            origin=origin,
            coefficients=np.zeros(size),
            effects=tuple(np.zeros((len(g.terms), g.n_levels)) for g in layout.groups),
            shift=shift,
            units=units,
            response_unit=unit,
            standardisers=tuple(standardisers),
            input_ranges=np.column_stack([ranges.lows, least, ranges.highs])[:-1],
        )

    def tangent(self, point: CurvePoint) -> Source:
        """Return the rows of the design that touches the curve at this point."""
        blocks = self.source.map(partial(_tangent, self.curve, point))
        return replace(blocks, layout=self.layout.at(point))


def _tangent(curve: Curve, point: CurvePoint, block: Block) -> Block:
    return cast(CurveBlock, block).tangent(point, curve)


def cells_of(x: Matrix) -> tuple[list[bytes], Any]:
    """Return a key for each distinct row of some indicator columns, and each row's place."""
    if not x.shape[1]:
        return [b""], np.zeros(len(x), np.intp)
    distinct, places = np.unique(np.packbits(x != 0, axis=1), axis=0, return_inverse=True)
    return [row.tobytes() for row in distinct], places.ravel()


def greater(left: Vector, right: Vector) -> Vector:
    """Merge two blocks' maxima."""
    return np.maximum(left, right)
