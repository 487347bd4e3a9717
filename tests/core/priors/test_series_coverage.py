"""How often the intervals of series, totals and surfaces hold the truth."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.core.priors.test_series_prior import series
from tests.formula.terms.test_surfaces import field, scattered
from tests.rates import assert_covers, holds

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

LENGTH = 60


def series_trial(name, correlation, n_series, length, seed):
    """Fit all but the last 60 times. The questions are about the first series."""
    rng = np.random.default_rng(seed)
    g, t = np.indices((n_series, length + 60)).reshape(2, -1)
    x = series(rng, length + 60, 0.7, n_series).ravel()
    eta = 0.5 * x + series(rng, length + 60, correlation, n_series).ravel()
    if "poisson" in name:
        slope, (y, again) = 0.15, rng.poisson(np.exp(3 + 0.3 * eta), (2, len(t)))
    else:
        slope, (y, again) = 0.5, rng.normal(eta, 0.6, (2, len(t)))
    data = pl.DataFrame({"g": g, "t": t, "x": x, "y": y})
    model = lb.fit("y ~ x + ar1(t | g)", data.filter(t < length), name)
    seen = seed % length
    held = holds(model.predict(data[: length + 60]), again[: length + 60])
    ten = slice(length, length + 10)
    return {
        "slope": holds(model.coefficients()[1], slope)[0],
        "a seen time": held[seen],
        "1 ahead": held[length],
        "10 ahead": held[length + 9],
        "60 ahead": held[-1],
        "total of 10": holds(model.predict(data[ten], total=True), y[ten].sum())[0],
    }


@pytest.mark.calibration
@pytest.mark.parametrize(
    ("name", "correlation", "n_series", "length"),
    [
        ("bayes-linear", 0.8, 1, 300),
        ("reml", 1, 6, 60),
        ("bayes-poisson", 1, 1, 60),
        ("poisson", -0.8, 1, 60),
    ],
)
def test_slopes_forecasts_and_totals_cover(name, correlation, n_series, length):
    """The stationary series is long enough to rule out a walk, for which intervals are wider."""
    trials = [series_trial(name, correlation, n_series, length, seed) for seed in range(150)]
    for question in trials[0]:
        print(question)
        # Among 24 such checks, one would often fail by chance at the usual confidence.
        assert_covers([trial[question] for trial in trials], confidence=0.999)


@pytest.mark.calibration
def test_reml_covers_new_rows_at_seen_times_where_it_finds_no_noise():
    shares, sigmas, t = [], [], np.arange(LENGTH)
    for rng in map(np.random.default_rng, range(60)):
        y, again = rng.normal(series(rng, LENGTH, 0.5), 0.7, (2, LENGTH))
        model = lb.fit("y ~ ar1(t)", {"t": t, "y": y}, "reml")
        shares.append(holds(model.predict({"t": t}), again).mean())
        sigmas.append(model.stats["sigma"])
    assert np.mean(np.array(sigmas) < 0.05) > 0.1
    assert_covers(shares)


@pytest.mark.calibration
@pytest.mark.parametrize("name", ["bayes-linear", "reml"])
def test_a_surface_covers(name):
    shares = []
    for data in map(scattered, range(50)):
        truth = field(data["x"].to_numpy(), data["z"].to_numpy())
        table = lb.fit("y ~ te(x, z)", data, name).predict(data)
        shares.append(holds(table, truth, "mean_").mean())
    assert_covers(shares)
