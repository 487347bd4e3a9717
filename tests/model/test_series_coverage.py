"""How often the intervals of series, totals and surfaces hold the truth."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.model.test_series import path
from tests.model.test_surfaces import field, scattered
from tests.support import quick_and_long

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def holds(table, truth, prefix=""):
    return (table[f"{prefix}lower"].to_numpy() <= truth) & (
        truth <= table[f"{prefix}upper"].to_numpy()
    )


def series_coverage(name, repeats):
    """Of the slope, forecasts 1 and 10 steps ahead, and the total of those ten."""
    found, t = [], np.arange(110.0)
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        x = path(rng, t, 0.7)
        eta = 0.5 * x + path(rng, t, 0.8)
        y = rng.poisson(np.exp(3 + eta / 2)) if "poisson" in name else eta + rng.normal(0, 0.5, 110)
        data = pl.DataFrame({"t": t, "x": x, "y": y})
        model = lb.fit("y ~ x + ar1(t)", data[:100], name)
        slope = holds(model.coefficients()[1], 0.25 if "poisson" in name else 0.5)
        ahead = holds(model.predict(data[100:]), y[100:])[[0, 9]]
        found.append([*slope, *ahead, *holds(model.predict(data[100:], total=True), y[100:].sum())])
    return np.mean(found, axis=0)


@pytest.mark.calibration
@pytest.mark.parametrize("name", ["bayes-linear", "reml", "bayes-poisson"])
def test_slopes_forecasts_and_totals_cover(name):
    found = series_coverage(name, 200 if "poisson" in name else 400)
    print(f"{name}: {found}")
    assert ((found > 0.915) & (found < 0.98)).all(), found


@quick_and_long("repeats, slack", (6, 0.04), (150, 0.015))
@pytest.mark.parametrize("name, expected", [("bayes-linear", 0.95), ("reml", 0.91)])
def test_a_surface_covers(name, expected, repeats, slack):
    """REML often takes a slight bend for none, and its fit is mgcv's, which covers no better."""
    found = []
    for data in map(scattered, range(repeats)):
        truth = field(data["x"].to_numpy(), data["z"].to_numpy())
        found.append(holds(lb.fit("y ~ te(x, z)", data, name).predict(data), truth, "mean_"))
    assert abs(np.mean(found) - expected) < slack
