"""Pictures along time agree with `predict`, and their parts add up to it."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from matplotlib import pyplot as plt

import linbayes as lb
from linbayes.model.fitted import state_of
from linbayes.model.views.components import components_of

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def monthly(n=48):
    rng, t = np.random.default_rng(0), np.arange(n)
    day = pl.date_range(date(2020, 1, 1), date(2029, 1, 1), "1mo", eager=True).dt.month_end()[:n]
    columns = {"t": t, "day": day, "month": t % 12 + 1, "year": 2020 + t // 12}
    y = t / 10 + 2 * np.sin(t * np.pi / 6) + rng.normal(0, 0.4, n)
    return pl.DataFrame(columns | {"price": rng.normal(size=n), "strike": 1 * (t == 20), "y": y})


def daily():
    day = pl.date_range(date(2023, 1, 2), date(2023, 12, 31), eager=True)
    rng, t = np.random.default_rng(0), np.arange(len(day))
    y = t / 100 + day.dt.weekday().to_numpy() / 3 + np.sin(t / 9) - 4 * (t == 357)
    return pl.DataFrame(
        {"day": day, "x": rng.normal(size=len(t)), "y": y + rng.normal(0, 0.3, len(t))}
    )


def fit_line(ax):
    return next(line for line in ax.lines if line.get_label() == "Fit").get_data()


@pytest.mark.parametrize(
    ("terms", "time"),
    [
        ("C(month) + year + ar1(day)", "day"),
        ("month(day) + year(day) + ar1(day)", "day"),
        ("C(month) + ar1(t)", "t"),
        ("C(month) + t", "t"),
    ],
)
def test_the_month_follows_the_time_into_the_forecast(terms, time):
    data = monthly(60)
    model = lb.fit(f"y ~ {terms}", data.head(48))
    ax = lb.plot.curve(model, data.head(48), time)
    times, heights = fit_line(ax)
    assert len(times) == (57 if "ar1" in terms else 48)
    np.testing.assert_allclose(heights, model.predict(data.head(len(times)))["mean"], rtol=1e-6)
    assert not ax.get_title("left")


def test_a_column_that_only_happens_to_have_one_value_at_each_time_is_held():
    data = monthly()
    title = lb.plot.curve(lb.fit("y ~ C(month) + price + strike + ar1(t)", data), data).get_title(
        "left"
    )
    assert "price" in title and "strike" in title and "month" not in title


def test_a_model_of_working_days_is_drawn_on_those():
    data = daily().filter(pl.col("day").dt.weekday() < 6)
    times, _ = fit_line(lb.plot.curve(lb.fit("y ~ weekday(day) + ar1(day)", data), data))
    assert np.is_busday(times.astype("datetime64[D]")).all()
    assert len(times) > len(data) + 40


def test_a_calendar_term_can_be_the_axis():
    data = daily()
    model = lb.fit("y ~ weekday(day)", data, "ols")
    ax = lb.plot.curve(model, data, "weekday(day)")
    by_day = data.group_by(pl.col("day").dt.weekday()).agg(pl.mean("y")).sort("day")["y"]
    np.testing.assert_allclose(fit_line(ax)[1], by_day)
    assert ax.get_xticklabels()[0].get_text() == "Mon"


def test_the_parts_add_up_to_the_prediction_for_an_average_row():
    data = daily()
    model = lb.fit('y ~ day + x + weekday(day) + ar1(day) + holiday(day, "US")', data)
    trend, path, week, holidays = components_of(state_of(model), None, None, 0.95).panels
    total = trend.mean + path.mean + np.tile(week.mean, 52) + holidays.mean
    expected = model.predict(data.with_columns(pl.mean("x")))["mean"]
    np.testing.assert_allclose(total, expected, rtol=1e-8)
    assert holidays.mean.argmin() == 357 and holidays.upper[357] < 0 == holidays.upper[220]


def test_a_band_is_that_of_the_contrast_with_the_mean_over_a_cycle():
    data = daily()
    model = lb.fit("y ~ weekday(day)", data, "ols")
    (week,) = components_of(state_of(model), None, None, 0.95).panels
    error = model.stats["sigma"] * np.sqrt(6 / 7 / 52)
    np.testing.assert_allclose(week.upper - week.mean, 1.9666 * error, rtol=1e-4)


def test_each_series_has_its_own_parts():
    first = daily().head(70)
    data = pl.concat(
        [first.with_columns(shop=pl.lit("a")), first.with_columns(-pl.col("y"), shop=pl.lit("b"))]
    )
    model = lb.fit("y ~ shop * (day + weekday(day)) + ar1(day | shop)", data)
    for shop in "ab":
        view = components_of(state_of(model), None, shop, 0.95)
        trend, path, week = view.panels
        expected = model.predict(data.filter(shop=shop))["mean"]
        np.testing.assert_allclose(
            trend.mean + path.mean + np.tile(week.mean, 10), expected, atol=1e-8
        )
        assert view.note.endswith(shop)
    with pytest.raises(lb.InputError, match='no series "c"'):
        lb.plot.components(model, series="c")


def test_the_panels_take_the_place_of_the_axes():
    figure, (left, _) = plt.subplots(1, 2)
    model = lb.fit("y ~ s(t) + s(t, period=12)", monthly())
    assert lb.plot.components(model, ax=left) is left
    assert len(figure.axes) == 3
    with pytest.raises(lb.InputError, match="needs the column of times"):
        lb.plot.components(lb.fit("y ~ price", monthly()))
