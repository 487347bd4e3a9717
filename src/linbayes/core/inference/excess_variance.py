"""Whether the rows deny the variance that a family of counts or amounts gives them.

Poisson, negative binomial, gamma and Tweedie rows are natural exponential families in their mean,
with or without their zeros. For a residual r with central moments m₂, m₃ and m₄, the quantity
q = (r² - r m₃ / m₂) / m₂ - 1 has mean 0, has variance (m₄ - m₃² / m₂) / m₂² - 1, and does not move
with the error of the fitted mean. Its average, weighted by leverage, is tr(H⁻¹J) / p - 1: White's
information matrix test (Econometrica, 1982), in the coefficients of the mean.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from linbayes.core.families.family import Family
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.joint import Compound
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.zeros import ExtraZeros
from linbayes.core.fits.fit import VarianceTest
from linbayes.core.inference.influence import typical_dispersion
from linbayes.core.inference.score_sums import Units
from linbayes.core.linalg.arrays import Matrix, Vector, capped_exp
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import add_each
from linbayes.engine.parts import Parts

_STEP = 1e-2  # in the log of the mean, and of the dispersion
_MOST_LEVERAGE = 0.95
_LEAST_LEFT = 0.25  # of the statistic's variance, once a fitted dispersion has taken its part


def has_variance_function(family: Family) -> bool:
    return isinstance(family, Poisson | Gamma | Tweedie)


def _moments(family: Any, mean: Vector, *, above_zero: bool) -> Matrix:
    """Return the mean and the next three central moments, by row.

    The cumulants are V, V V' and V (V'² + V V''), for the variance function V.
    """
    down, variance, up = (
        family.variance(m, m**2) for m in np.outer([1 - _STEP, 1, 1 + _STEP], mean)
    )
    slope, curvature = (
        (up - down) / (2 * _STEP * mean),
        (up - 2 * variance + down) / (_STEP * mean) ** 2,
    )
    fourth = variance * (slope**2 + variance * curvature) + 3 * variance**2
    about_mean = np.array([0 * mean, variance, variance * slope, fourth])
    if not (above_zero and family.response.whole):
        return np.array([mean, *about_mean[1:]])
    log_zero = -family.loss(0 * mean, np.log(mean))
    of_zero = np.exp(log_zero) * (-mean) ** np.arange(1, 5)[:, None]
    gap, second, third, fourth = (about_mean - of_zero) / -np.expm1(log_zero)
    return np.array(
        [
            mean + gap,
            np.maximum(second - gap**2, 1e-12),
            third - 3 * gap * second + 2 * gap**3,
            fourth - 4 * gap * third + 6 * gap**2 * second - 3 * gap**4,
        ]
    )


def _sums(predictor: Predictor, by_leverage: bool, units: Units) -> tuple[Any, ...]:
    totals, family = np.zeros(7), predictor.family
    above_zero = isinstance(family, ExtraZeros)
    # Such rows are rates or shares of a row, whose variance is not that of one count.
    if (units.copies % 1).any() or (family.response.whole and (units.rows.y % 1).any()):
        return (totals * np.nan,)
    for span in units.rows.spans(width=64):
        rows = units.rows.piece(span)
        y, eta = rows.y.reshape(len(rows)), predictor.eta(rows)
        spread = predictor.first_variances(rows)
        mean = np.maximum(
            capped_exp(eta[0] + np.minimum(spread, 4.0) / 2), 1e-6 * above_zero + 1e-75
        )
        dispersion = typical_dispersion(family) / predictor.precision(rows)
        own, wider = (family.at(dispersion * factor) for factor in (1.0, 1 + _STEP))
        if isinstance(own, Compound) and isinstance(wider, Compound):
            own, wider = own.scalar(eta), wider.scalar(eta)
        centre, second, third, fourth = _moments(own, mean, above_zero=above_zero)
        moved = _moments(wider, mean, above_zero=above_zero)
        residual, skew = y - centre, third / second
        excess = (residual**2 - skew * residual) / second - 1
        by_dispersion = (moved[1] - second - skew * (moved[0] - centre)) / second / _STEP
        information = second * (mean / own.variance(mean, mean**2)) ** 2  # type: ignore[attr-defined]
        copies, power = units.copies[span] * (y > 0 if above_zero else 1), units.power[span]
        leverage = spread * information * power
        copies = copies * (leverage < _MOST_LEVERAGE)  # the others have no residual left
        weights = power * information * (spread if by_leverage else 1.0)
        variance = np.maximum((fourth - third * skew) / second**2 - 1, 0.0)
        each = [
            weights * (excess + leverage),
            weights * (1 - leverage),
            weights**2 * variance,
            weights * by_dispersion,
            power * (y - mean) ** 2 / (mean**2 + family.response.whole * mean),
            power * mean**2 / (mean**2 + family.response.whole * mean),
            power * (1 - leverage),
        ]
        totals += np.array(each) @ copies
    return (totals,)


def variance_test(
    predictor: Predictor, units: Parts[Units], *, by_leverage: bool
) -> tuple[VarianceTest, float]:
    """Return the test, and about the squared coefficient of variation of a row.

    Rows count by their leverage or, where most of that is their own group's, by their information.
    """
    assert predictor.posterior is not None
    (sums,) = (
        units.fold(partial(_sums, predictor.at_likeliest_scales(), by_leverage), add_each) or ()
    )
    excess, total, variance, by_dispersion, squares, shares, count = sums.tolist()
    if not (total > 0 and np.isfinite(sums).all()):
        return VarianceTest(), 1.0
    weights, logs = predictor.posterior.weights, np.log(predictor.posterior.dispersions + 1e-300)
    fitted = by_dispersion**2 * float(weights @ (logs - weights @ logs) ** 2)
    variance = max(variance - fitted, _LEAST_LEFT * variance) / total**2
    return VarianceTest(count, 1 + excess / total, variance), max(squares / shares, 1e-12)
