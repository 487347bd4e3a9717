"""This module tests whether rows vary more than their family of counts or amounts allows.

Poisson, negative binomial, gamma and Tweedie rows are natural exponential families in their mean,
with or without their zeros. For a residual r with central moments m₂, m₃ and m₄, the quantity
q = (r² - r m₃ / m₂) / m₂ - 1 has mean 0, has variance (m₄ - m₃² / m₂) / m₂² - 1, and does not move
with the error of the fitted mean. Its average, weighted by leverage, is tr(H⁻¹J) / p - 1: White's
information matrix test (Econometrica, 1982), in the coefficients of the mean.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple, cast

import numpy as np

from linbayes.common.arrays import Matrix, Vector, capped_exp
from linbayes.core.families.additive import Additive, additive_part
from linbayes.core.families.family import Family
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.joint import CompoundFamily
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.univariate import UnivariateFamily
from linbayes.core.families.zeros import ExtraZeros
from linbayes.core.fits.fit import VarianceTest
from linbayes.core.inference.influence import typical_dispersion
from linbayes.core.inference.score_sums import Units
from linbayes.core.posterior.predictor import Predictor
from linbayes.core.summaries.blocks import add_each
from linbayes.parallel.parts import Parts

_STEP = 1e-2  # of finite differences, relative to the mean or to the dispersion
_MOST_LEVERAGE = 0.95  # above which a row has no residual left, and is not counted
_LEAST_LEFT = 0.25  # of the statistic's variance, once a fitted dispersion has taken its part


class _Sums(NamedTuple):
    """The test's terms, by row or summed. w is a row's weight in the test and h its leverage."""

    excess: Vector  # w (q + h), as fitting takes about h from q
    weight: Vector  # w (1 - h)
    variance: Vector  # w² var(q)
    in_dispersion: Vector  # w times the derivative of E q in the log of the true dispersion
    squares: Vector  # r² / s, where s is mean², plus the mean for counts
    shares: Vector  # mean² / s
    dof: Vector  # 1 - h


def has_variance_function(family: Family) -> bool:
    """Say whether this is a natural exponential family that the test suits."""
    return isinstance(family, Poisson | Gamma | Tweedie | Additive)


def _moments(family: UnivariateFamily, mean: Vector, *, above_zero: bool) -> Matrix:
    """Return the mean and the next three central moments: shape (4, rows).

    The cumulants are V, V V' and V (V'² + V V''), for the variance function V. With `above_zero`,
    the moments of a count are conditional on its being positive.
    """
    down, variance, up = (
        family.variance(m, m**2) for m in np.outer([1 - _STEP, 1, 1 + _STEP], mean)
    )
    slope = (up - down) / (2 * _STEP * mean)
    curvature = (up - 2 * variance + down) / (_STEP * mean) ** 2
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


def _row_family(family: Family, dispersion: Vector | float, eta: Matrix) -> UnivariateFamily:
    """Return the family of one predictor that these rows have, at this dispersion."""
    family = family.at(dispersion)
    return cast(
        UnivariateFamily, family.univariate(eta) if isinstance(family, CompoundFamily) else family
    )


def _sums(predictor: Predictor, by_leverage: bool, units: Units) -> tuple[Vector]:
    """Return the fields of `_Sums` over some units, or NaN where the test doesn't apply."""
    family = predictor.family
    totals = np.zeros(len(_Sums._fields))
    above_zero = isinstance(family, ExtraZeros)
    # The moments of counts above zero cancel at tiny means. An amount has units, so no such floor.
    least_mean = 1e-6 if above_zero and family.response.whole else 1e-75
    # Such rows are rates or shares of a row, whose variance is not that of one count.
    if (units.copies % 1).any() or (family.response.whole and (units.rows.y % 1).any()):
        return (totals * np.nan,)
    for span in units.rows.spans(width=64):
        rows = units.rows.piece(span)
        y = rows.y.reshape(len(rows))
        eta = predictor.eta(rows)
        eta_variance = predictor.first_variances(rows)
        if additive := additive_part(family):
            eta[0], eta_variance = additive.in_logs(eta[0], eta_variance)
        mean = capped_exp(eta[0] + np.minimum(eta_variance, 4.0) / 2)
        mean = np.maximum(mean, least_mean)
        dispersion = typical_dispersion(family) / predictor.precision(rows)
        fitted = _row_family(family, dispersion, eta)
        wider = _row_family(family, dispersion * (1 + _STEP), eta)
        centre, second, third, fourth = _moments(fitted, mean, above_zero=above_zero)
        wider_centre, wider_second, *_ = _moments(wider, mean, above_zero=above_zero)
        residual = y - centre
        skew = third / second
        excess = (residual**2 - skew * residual) / second - 1
        in_dispersion = (wider_second - second - skew * (wider_centre - centre)) / second / _STEP
        information = second * (mean / fitted.variance(mean, mean**2)) ** 2
        power = units.power[span]
        leverage = eta_variance * information * power
        is_counted = leverage < _MOST_LEVERAGE
        if above_zero:
            is_counted &= y > 0
        weights = power * information * (eta_variance if by_leverage else 1.0)
        size = mean**2 + mean if family.response.whole else mean**2
        by_row = _Sums(
            excess=weights * (excess + leverage),
            weight=weights * (1 - leverage),
            variance=weights**2 * np.maximum((fourth - third * skew) / second**2 - 1, 0.0),
            in_dispersion=weights * in_dispersion,
            squares=power * (y - mean) ** 2 / size,
            shares=power * mean**2 / size,
            dof=power * (1 - leverage),
        )
        totals += np.array(by_row) @ (units.copies[span] * is_counted)
    return (totals,)


def variance_test(
    predictor: Predictor, units: Parts[Units], *, by_leverage: bool
) -> tuple[VarianceTest, float]:
    """Return the test, and about the squared coefficient of variation of a row.

    Rows count by their leverage or, where most of that is their own group's, by their information.
    """
    of_units = partial(_sums, predictor.at_likeliest_scales(), by_leverage)
    (sums,) = units.fold(of_units, add_each) or ()
    excess, weight, variance, in_dispersion, squares, shares, dof = sums.tolist()
    if not (weight > 0 and np.isfinite(sums).all()):
        return VarianceTest(), 1.0
    # A fitted dispersion absorbs the part of the statistic that moves with it.
    posterior = predictor.require_posterior()
    logs = np.log(posterior.dispersions + 1e-300)
    log_variance = float(posterior.weights @ (logs - posterior.weights @ logs) ** 2)
    variance = max(variance - in_dispersion**2 * log_variance, _LEAST_LEFT * variance) / weight**2
    return VarianceTest(dof, 1 + excess / weight, variance), max(squares / shares, 1e-12)
