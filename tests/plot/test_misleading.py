"""Plots show the rows as they are, and all that they draw."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot as plt
from scipy import stats
from sklearn.linear_model import LogisticRegression
from statsmodels.duration.hazard_regression import PHReg

import linbayes as lb
from linbayes import plot
from tests.support import close, no_warnings, table, wide_table


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def dots_of(ax):
    return np.asarray(ax.collections[0].get_offsets()).T


def test_adjusted_counts_scatter_as_counts_at_the_curve_would():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 1500))
    data = {"x": x, "z": z, "y": rng.poisson(np.exp(2 + 1.5 * z))}
    heights = dots_of(plot.curve(lb.fit("y ~ x + z", data, "poisson"), data, "x"))[1]
    close(heights.std(), np.sqrt(np.exp(2 + 1.5 * np.median(z))), 0.1)


def test_a_series_leaves_the_dots_their_scatter():
    rng = np.random.default_rng(0)
    x, walk = rng.normal(size=150), rng.normal(size=150).cumsum()
    data = {"x": x, "t": np.arange(150), "y": x + walk}
    across, heights = dots_of(plot.curve(lb.fit("y ~ x + ar1(t)", data), data, "x"))
    close((heights - across).std(), walk.std(), 0.1)


def test_ratings_have_a_curve_for_each_level():
    data = wide_table()["r", "a", "g"]
    model = lb.fit("r ~ a + g", data, "bayes-ordinal")
    ax = plot.curve(model, data, "a", by="g")
    least = int(ax.get_ylabel().split()[2])
    line = next(line for line in ax.lines if line.get_label() == "g = north")
    chances = model.predict({"a": line.get_xdata(), "g": ["north"] * len(line.get_xdata())})
    expected = sum(chances[f"p_{rating}"] for rating in range(least, 3))
    close(line.get_ydata(), expected, atol=0.005)


@pytest.mark.parametrize("estimator", [lb.LogisticRegression(), LogisticRegression()])
def test_regions_take_a_frame_with_an_estimator(estimator):
    frame = pd.DataFrame(table()["c", "b", "a"].to_dict(as_series=False))
    estimator.fit(frame[["a", "b"]], frame["c"])
    for data in frame, (frame[["b", "a"]], frame["c"]), frame[["a", "b"]]:
        with no_warnings():
            points = np.vstack([line.get_xydata() for line in plot.regions(estimator, data).lines])
        close(np.sort(points[:, 0]), np.sort(frame["a"]))


def test_densities_list_every_threshold():
    classes = {name: stats.norm(2 * name, 1) for name in range(6)}
    legend = plot.densities(lb.DensityClassifier(classes)).get_legend().get_texts()
    assert legend[-1].get_text() == "Least error: 1, 3, 5, 7, 9"


def test_schoenfeld_residuals_are_those_of_statsmodels_scaled():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2)) * [10, 0.1]
    times, died = rng.weibull(np.exp(x[:, 0] / 30)), rng.random(200) < 0.8
    data = pl.DataFrame({"t": times, "died": died, "a": x[:, 0], "b": x[:, 1]})
    ax = plot.schoenfeld(lb.fit("Surv(t, died) ~ b + a", data, "cox"), data)
    peer = PHReg(times, x, died).fit()
    scaled = peer.params + died.sum() * peer.schoenfeld_residuals @ peer.cov_params()
    assert ax.get_ylabel() == "Log hazard ratio of a"
    close(dots_of(ax)[1], scaled[died][np.argsort(times[died]), 0], atol=1e-5)
    with pytest.raises(lb.InputError, match="cox or bayes-hazard"):
        plot.schoenfeld(lb.fit("t ~ a", data), data)


def test_a_posterior_is_drawn_in_the_sds_of_its_prior():
    data = table()["y", "a", "b"]
    model = lb.fit("y ~ a + b", data, prior=lb.Prior({"a": (1.0, 0.5), "b": (0.0, 4.0)}))
    prior, posterior = (lines.get_segments() for lines in plot.prior(model).collections)
    ends = model.coefficients()[1:]["lower", "upper"].to_numpy()
    close(np.array(posterior)[:, :, 0], (ends - [[1.0], [0.0]]) / [[0.5], [4.0]])
    close(np.array(prior)[:, :, 0], [stats.norm.interval(0.95)] * 2)
    with pytest.raises(lb.InputError, match="Bayesian"):
        plot.prior(lb.fit("y ~ a", data, "ols"))
