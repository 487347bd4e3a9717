"""Polynomials are fitted in centred powers, which stay independent, and reported in raw ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from linbayes.common.arrays import Matrix, Vector
from linbayes.core.linalg import doubled
from linbayes.core.summaries.layout import Recoding
from linbayes.errors import InputError
from linbayes.formula.evaluate import Extent


@dataclass(frozen=True)
class Powers:
    """These are the columns ((x - centre) / 2 ** exponent) ** j, for j from 1 to `degree`."""

    start: int  # the first one's place among the design's columns
    degree: int
    centre: float = 0.0
    exponent: int = 0

    @staticmethod
    def centred(start: int, degree: int, extent: Extent) -> Powers:
        """Return powers about the mean, scaled by a power of two so that scaling rounds nothing."""
        return Powers(start, degree, extent.mean, math.frexp(extent.high - extent.low)[1] - 1)

    def columns(self, x: Vector) -> tuple[Matrix, Matrix]:
        """Return the powers, and what rounding took from them. Both are (rows, degree)."""
        high, low = doubled.add(x, -self.centre)
        with np.errstate(over="ignore", invalid="ignore"):
            return doubled.powers(
                np.ldexp(high, -self.exponent), np.ldexp(low, -self.exponent), self.degree
            )


def recoding(polynomials: Sequence[Powers]) -> Recoding | None:
    """Return the map from fitted coefficients to those of raw powers, or None if there are none.

    It is the binomial expansion ((x - c) / s) ** j = Σᵢ C(j, i) (-c) ** (j - i) x ** i / s ** j,
    worked out in exact fractions. The terms with i = 0 go to the intercept.
    """
    if not polynomials:
        return None
    positions = [0]
    for polynomial in polynomials:
        positions += range(polynomial.start + 1, polynomial.start + polynomial.degree + 1)
    high, low = np.zeros((2, len(positions), len(positions)))
    high[0, 0] = 1.0
    n_earlier = 0
    for polynomial in polynomials:
        for power in range(1, polynomial.degree + 1):
            for raw_power in range(power + 1):
                exact = (
                    math.comb(power, raw_power)
                    * Fraction(-polynomial.centre) ** (power - raw_power)
                    / Fraction(2) ** (polynomial.exponent * power)
                )
                if abs(exact) > 1e300:
                    raise InputError(
                        "The raw coefficients of this poly() would overflow. "
                        "Use scale(x) inside it."
                    )
                row = n_earlier + raw_power if raw_power else 0
                cell = (row, n_earlier + power)
                high[cell] = float(exact)
                low[cell] = float(exact - Fraction(high[cell]))
        n_earlier += polynomial.degree
    return Recoding(np.array(positions), high, low)
