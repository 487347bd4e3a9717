"""Forecasts' intervals hold the truth as often as they say, at 1 and 24 steps and for totals.

The series are made by plain recursions, whose sizes are not drawn from the forecaster's prior.
"""

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import linbayes as lb

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

PAST, AHEAD = 96, 24
MONTHS = np.arange("2010-01", "2020-01", dtype="datetime64[M]").astype("datetime64[D]")


def sizes(quick, full):
    return pytest.mark.parametrize("n", [quick, pytest.param(full, marks=pytest.mark.calibration)])


def structural(rng, n, shared=0.0, group=1):
    """Return n series of a level, a fading slope, a drift and a season, whose noise has an sd of 1.

    Within each `group` of them, the shocks have the correlation `shared`.
    """

    def shocks():
        common = np.repeat(rng.normal(size=(n // group, PAST + AHEAD)), group, axis=0)
        return shared**0.5 * common + (1 - shared) ** 0.5 * rng.normal(size=common.shape)

    step, slope = rng.uniform(0.1, 0.8, (n, 1)), rng.uniform(0, 0.04, (n, 1))
    changes = (
        step * shocks() + slope * lfilter([1], [1, -0.9], shocks()) + rng.normal(0, 0.04, (n, 1))
    )
    season = np.tile(rng.normal(size=(n, 12)) * rng.uniform(0, 3, (n, 1)), 10)
    return changes.cumsum(axis=1) + season + shocks()


def fitted(y, group=1):
    series, month = np.indices((len(y), PAST)).reshape(2, -1)
    rows = {
        "group": series // group,
        "series": series,
        "t": MONTHS[month],
        "y": y[:, :PAST].ravel(),
    }
    return lb.Forecaster(pl.DataFrame(rows), "y", time="t", by=["group", "series"])


def check(table, truth, level=0.95):
    """The share must be within three standard errors of a share within 1.5 points of the level.

    A whole number on an end of its interval is inside for one bound, and outside for the other.
    """
    lower, upper = table["lower"].to_numpy(), table["upper"].to_numpy()
    slack = 0.015 + 3 * np.sqrt(level * (1 - level) / len(truth))
    assert np.mean((lower <= truth) & (truth <= upper)) > level - slack
    assert np.mean((lower < truth) & (truth < upper)) < level + slack


def check_steps_and_totals(y):
    forecaster = fitted(y)
    for level in 0.8, 0.95:
        table = forecaster.predict(AHEAD, level=level)
        for step in 0, AHEAD - 1:
            check(table[step::AHEAD], y[:, PAST + step], level)
    check(forecaster.predict(AHEAD, total=True), y[:, PAST:].sum(axis=1))


@sizes(60, 1000)
def test_amounts_on_any_scale(n):
    y = structural(np.random.default_rng(0), n)
    y[::2] = np.exp(y[::2] / 20)
    check_steps_and_totals(y)


@sizes(20, 600)
def test_counts_both_rare_and_common(n):
    rng = np.random.default_rng(1)
    rates = np.exp(structural(rng, n) / 10 + rng.uniform(-2.5, 2, (n, 1)))
    check_steps_and_totals(1.0 * rng.poisson(rates * rng.gamma(5, 0.2, rates.shape)))


@pytest.mark.parametrize("shared", [pytest.param(0.0, marks=pytest.mark.calibration), 0.7])
@sizes(12, 200)
def test_totals_over_series_whose_errors_are_correlated(n, shared):
    y = structural(np.random.default_rng(2), 5 * n, shared, group=5)
    forecaster, sums = fitted(y, group=5), y[:, PAST:].reshape(n, 5, AHEAD).sum(axis=1)
    table = forecaster.predict(AHEAD, total="series")
    for step in 0, AHEAD - 1:
        check(table[step::AHEAD], sums[:, step])
    check(forecaster.predict(AHEAD, total=["series", "t"]), sums.sum(axis=1))


@pytest.mark.calibration
def test_totals_over_noisy_series_that_share_only_a_slow_trend():
    rng, n, size = np.random.default_rng(3), 100, 12
    slopes = lfilter([1], [1, -0.9], rng.normal(0, 0.06, (n, PAST + AHEAD)))
    y = np.repeat(slopes.cumsum(axis=1), size, axis=0)
    y += rng.normal(0, 0.1, y.shape).cumsum(axis=1) + rng.normal(size=y.shape)
    forecaster, sums = fitted(y, group=size), y[:, PAST:].reshape(n, size, AHEAD).sum(axis=1)
    for level in 0.8, 0.95:
        table = forecaster.predict(12, total="series", level=level)
        for step in 0, 11:
            check(table[step::12], sums[:, step], level)
    check(forecaster.predict(12, total=["series", "t"]), sums[:, :12].sum(axis=1))


def test_a_total_allows_for_a_turn_that_is_too_slight_for_any_one_series_to_follow():
    rise = 0.05 * np.maximum(np.arange(PAST + AHEAD) - 80, 0)
    y = rise + np.random.default_rng(3).normal(size=(40, PAST + AHEAD))
    forecaster = fitted(y, group=40)
    total = forecaster.predict(6, total=["series", "t"]).row(0, named=True)
    truth = 40 * rise[PAST : PAST + 6].sum()
    assert total["mean"] == pytest.approx(forecaster.predict(6)["mean"].sum())
    assert 0.25 < (truth - total["mean"]) / (total["upper"] - total["mean"]) < 1


def test_young_series_that_move_with_an_old_one_add_their_whole_width_to_a_total():
    y = np.random.default_rng(4).normal(size=PAST)
    parts = (
        pl.DataFrame({"g": g, "t": MONTHS[start:PAST], "y": y[start:]})
        for g, start in enumerate([0, 72, 72])
    )
    forecaster = lb.Forecaster(pl.concat(parts), "y", time="t", by="g")
    each, total = forecaster.predict(1), forecaster.predict(1, total="g")
    width = (total["upper"] - total["lower"]).item()
    assert width == pytest.approx((each["upper"] - each["lower"]).sum(), rel=0.05)


@pytest.mark.parametrize("n_sales", [1, 2])
@pytest.mark.parametrize("amounts", [False, True])
def test_the_mean_of_very_rare_sales_is_that_of_the_past(n_sales, amounts):
    # At a steady rate the sales fall anywhere alike, and the past mean is an unbiased forecast.
    rng, n = np.random.default_rng(5), 8
    y = np.zeros((n, PAST))
    for series, first in enumerate(range(PAST // n // 2, PAST, PAST // n)):
        places = (first + 41 * np.arange(n_sales)) % PAST
        y[series, places] = rng.gamma(2, 2.0, n_sales) if amounts else 1.0
    means = fitted(y).predict(6, total=True)["mean"].to_numpy()
    assert np.mean(means / 6 / y.mean(axis=1)) == pytest.approx(1.0, abs=0.13)


def test_a_lone_sale_is_not_taken_for_the_size_of_all_later_ones():
    y = np.where(np.arange(PAST) == 70, 7.5, 0.0)[None]
    assert fitted(y).predict(1, quantiles=[0.9995])["q_0.9995"].item() > 1.5 * 7.5
