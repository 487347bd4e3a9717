"""The mixtures' quantiles, means and expected costs, against plain simulation."""

import numpy as np
import pytest

from linbayes.core.forecasting.predictive import CountForecast, ScaledForecast
from linbayes.core.forecasting.scales import restored

OPEN, N = np.ones(2, bool), 200_000


def scaled(rng):
    centres, sds = np.array([[1.0, 0.2], [1.1, 0.5], [0.1, -1]]), np.array([[0.2, 0.4]] * 3)
    scales = np.arange(3)[:, None]
    draws = 50 * restored(centres + sds * rng.standard_t(9, (N, 3, 2)), scales)
    forecast = ScaledForecast(OPEN, centres, sds, 9.0, scales, 50.0, lambda y: np.maximum(y, 0))
    return forecast, np.maximum(draws, 0).reshape(-1, 2)


def counted(rng):
    centres, sds = np.array([[-1.5, 2.0], [-2.0, 2.4]]), np.array([[0.7, 0.2], [0.4, 0.3]])
    sizes = np.array([[0.8], [20.0]])
    rates = np.exp(rng.normal(centres, sds, (N, 2, 2))) * rng.gamma(sizes, 1 / sizes, (N, 2, 2))
    return CountForecast(OPEN, centres, sds, sizes), rng.poisson(rates).reshape(-1, 2)


@pytest.mark.parametrize("case", [scaled, counted])
def test_a_mixture_agrees_with_its_draws(case):
    forecast, draws = case(np.random.default_rng(0))
    np.testing.assert_allclose(forecast.mean, draws.mean(axis=0), rtol=0.01)
    for probability in 0.025, 0.5, 0.9, 0.975:
        amount = forecast.quantile(probability)
        assert ((draws < amount).mean(axis=0) < probability + 0.002).all()
        assert ((draws <= amount).mean(axis=0) > probability - 0.002).all()
    amount = forecast.quantile(0.8)
    expected = [np.maximum(gap, 0).mean(axis=0) for gap in (amount - draws, draws - amount)]
    np.testing.assert_allclose(forecast.partial_expectations(amount), expected, rtol=0.03)


def test_a_mean_on_the_log_scale_stays_within_the_interval_however_wide_that_is():
    centres, sds, log = np.zeros((1, 2)), np.array([[0.5, 4.0]]), np.array([[2]])
    forecast = ScaledForecast(OPEN, centres, sds, 2.0, log, 1.0, lambda y: y)
    assert (forecast.quantile(0.5) < forecast.mean).all()
    assert (forecast.mean < forecast.quantile(0.975)).all()
