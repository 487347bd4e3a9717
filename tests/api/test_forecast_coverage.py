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
