"""The pictures of a forecaster show its own numbers, and the parts that the rows were made from."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure

import linbayes as lb

T = np.arange(210)
DAYS = np.datetime64("2023-01-02") + T.astype("m8[D]")
WEEK = 0.4 * np.array([-1, -1, 0, 0, 1, 2, -1])[T % 7]


def subplot():
    return Figure().add_subplot()


def half_bars(ax):
    return np.ptp(np.array(ax.collections[0].get_segments())[:, :, 1], axis=1) / 2


def test_the_fan_is_the_forecast_and_an_outlier_does_not_flatten_it():
    y = 50 + WEEK + np.random.default_rng(0).normal(size=210)
    y[200] = 5000
    with pytest.warns(lb.DataWarning, match="Outliers"):
        fitted = lb.Forecaster({"t": DAYS, "y": y}, "y", time="t")
    ax = lb.plot.forecast(fitted, 10, level=0.9, history=30, ax=subplot())
    past, median, crosses = ax.lines
    assert len(past.get_ydata()) == 30 and ax.get_ylim()[1] < 60
    assert crosses.get_xdata() == DAYS[200]
    for band, level in zip(ax.collections, (0.9, 0.8, 0.5), strict=True):
        table = fitted.predict(10, level=level)
        heights = np.unique(band.get_paths()[0].vertices[:, 1])
        np.testing.assert_allclose(heights, np.sort([*table["lower"], *table["upper"]]))
    np.testing.assert_allclose(median.get_ydata(), table["median"])


@pytest.mark.parametrize("counts", [False, True])
def test_the_parts_are_those_that_the_rows_were_made_from(counts):
    rng = np.random.default_rng(1)
    trend, x = 1 + T / 200, rng.normal(size=210)
    eta = trend + WEEK + 0.3 * x
    y = rng.poisson(np.exp(eta)) if counts else np.exp(eta + rng.normal(0, 0.1, 210))
    fitted = lb.Forecaster({"t": DAYS, "y": y, "x": x}, "y ~ x", time="t")
    panels = lb.plot.components(fitted, ax=subplot()).figure.axes
    assert [ax.get_title("left").split("\n")[-1] for ax in panels] == ["Trend", "Season: week", "x"]
    assert "log scale" in panels[0].get_title("left")
    assert [text.get_text() for text in panels[1].get_xticklabels()][::6] == ["Mon", "Sun"]
    truths = trend + 0.3 * x.mean(), WEEK[:7], 0.3 * (x - x.mean())
    for ax, truth in zip(panels, truths, strict=True):
        line, band = ax.lines[-1].get_ydata(), ax.collections[0].get_paths()[0].vertices[:, 1]
        half = line - band[1 : 1 + len(line)] if len(line) > 7 else half_bars(ax)
        assert np.mean(np.abs(line - truth) <= half) > 0.7
        assert np.median(half) < (0.3 if counts else 0.08)


def test_one_of_several_series_must_be_named():
    rows = pl.DataFrame(
        {"t": T % 105, "g": T // 105, "y": np.random.default_rng(2).normal(size=210)}
    )
    fitted = lb.Forecaster(rows, "y", time="t", by="g")
    assert lb.plot.forecast(fitted, 1, series=1, ax=subplot()).get_title("left") == 'g "1"'
    for draw in lb.plot.forecast, lb.plot.components:
        with pytest.raises(lb.InputError, match=r"Name one series\. Choose from 0 or 1"):
            draw(fitted)
        with pytest.raises(lb.InputError, match='no series "7"'):
            draw(fitted, series=7)


def test_future_regressors_are_read_with_the_options_given(tmp_path):
    x = np.random.default_rng(3).normal(size=60)
    fitted = lb.Forecaster({"t": T[:60], "x": x, "y": 2 * x + WEEK[:60]}, "y ~ x", time="t")
    (path := tmp_path / "headless.csv").write_text("60,1\n61,-2\n")
    ax = lb.plot.forecast(fitted, 2, data=path, names=["t", "x"], ax=subplot())
    expected = fitted.predict(2, data={"t": [60, 61], "x": [1, -2]})["median"]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), expected)
    with pytest.raises(lb.InputError, match="Without data, names can have no effect"):
        lb.plot.forecast(fitted, 2, names=["t", "x"])
