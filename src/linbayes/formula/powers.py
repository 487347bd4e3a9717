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
    """The columns ((x - centre) / 2 ** exponent) ** j, from design column `start` on."""

    start: int
    degree: int
    centre: float = 0.0
    exponent: int = 0

    @staticmethod
    def centred(start: int, degree: int, extent: Extent) -> Powers:
        return Powers(start, degree, extent.mean, math.frexp(extent.high - extent.low)[1] - 1)

    def columns(self, x: Vector) -> tuple[Matrix, Matrix]:
        """The powers, and what rounding took from them."""
        high, low = doubled.add(x, -self.centre)
        with np.errstate(over="ignore", invalid="ignore"):
            return doubled.powers(
                np.ldexp(high, -self.exponent), np.ldexp(low, -self.exponent), self.degree
            )


def recoding(polynomials: Sequence[Powers]) -> Recoding | None:
    """The binomial expansion of each power, worked out exactly."""
    if not polynomials:
        return None
    positions = [0, *(p.start + power for p in polynomials for power in range(1, p.degree + 1))]
    high, low = np.zeros((2, len(positions), len(positions)))
    high[0, 0], before = 1.0, 0
    for p in polynomials:
        for power in range(1, p.degree + 1):
            for raw in range(power + 1):
                exact = (
                    math.comb(power, raw)
                    * Fraction(-p.centre) ** (power - raw)
                    / Fraction(2) ** (p.exponent * power)
                )
                if abs(exact) > 1e300:
                    raise InputError(
                        "The raw coefficients of this poly() would overflow. "
                        "Use scale(x) inside it."
                    )
                cell = before + raw if raw else 0, before + power
                high[cell] = float(exact)
                low[cell] = float(exact - Fraction(high[cell]))
        before += p.degree
    return Recoding(np.array(positions), high, low)
