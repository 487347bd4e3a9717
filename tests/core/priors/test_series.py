"""Paths in time, against the dense Gaussian process that they are."""

from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize

import linbayes as lb
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def path(rng, times, correlation):
    found = rng.normal(size=len(times))
    for at, kept in enumerate(correlation ** np.diff(times), 1):
        found[at] = kept * found[at - 1] + np.sqrt(1 - kept**2) * found[at]
    return found


def panel(seed=0, n_series=6, length=25, n_crossed=5):
    """Uneven times, some of them seen twice, in no order."""
    rng, parts = np.random.default_rng(seed), []
    shared, crossed = path(rng, np.arange(60.0), 0.9), rng.normal(size=n_crossed)
    for series in range(n_series):
        times = np.sort(rng.integers(0, 60, length))
        x, h = rng.normal(size=length), rng.integers(n_crossed, size=length)
        eta = 0.5 * x + path(rng, times, 0.85) + shared[times] + rng.normal() * (1 + x / 2)
        parts.append(
            pl.DataFrame(
                {"t": times * 1.0, "x": x, "h": h, "eta": eta + crossed[h] / 2}
            ).with_columns(g=pl.lit(f"s{series}"))
        )
    data = pl.concat(parts).sample(fraction=1, shuffle=True, seed=seed)
    return data.with_columns(y=pl.col("eta") + 0.5 * rng.normal(size=len(data)))


AHEAD = pl.DataFrame(
    {
        "t": [10.5, 10.7, 11.0, 63.0, 70.0, -4.0, 20.0, 21.0, 61.0, 63.0],
        "g": ["s1", "s1", "s1", "s1", "s1", "s2", "new", "new", "s3", "s1"],
        "x": np.linspace(-1, 1, 10),
        "h": [0, 1, 2, 3, 4] * 2,
    }
)


def covariance(model, scales, a, b):
    def same(name):
        return a[name].to_numpy()[:, None] == b[name].to_numpy()

    found, gaps = 0.0, np.abs(a["t"].to_numpy()[:, None] - b["t"].to_numpy())
    for (group, term), value in scales.items():
        if term == "sd":
            steps = gaps / model.stats["time_step"][group]
            within = same("g") if "|" in group else 1
            found = found + value**2 * scales[group, "correlation"] ** steps * within
        elif term != "correlation":
            z = [1.0 if term == "Intercept" else each[term].to_numpy() for each in (a, b)]
            found = found + value**2 * same(group) * np.outer(*z)
    return found


def dense_fit(model, scales, sigma, data, new):
    """The restricted log likelihood, and the mean and covariance of the new rows' means."""
    x, at = (np.column_stack([np.ones(len(each)), each["x"]]) for each in (data, new))
    inverse = np.linalg.inv(covariance(model, scales, data, data) + sigma**2 * np.eye(len(x)))
    information, y = x.T @ inverse @ x, data["y"].to_numpy()
    slopes = np.linalg.solve(information, x.T @ inverse @ y)
    left, cross = y - x @ slopes, covariance(model, scales, new, data)
    value = np.linalg.slogdet(inverse)[1] - np.linalg.slogdet(information)[1]
    value -= left @ inverse @ left + (len(x) - 2) * np.log(2 * np.pi)
    unexplained = at - cross @ inverse @ x
    spread = covariance(model, scales, new, new) - cross @ inverse @ cross.T
    spread += unexplained @ np.linalg.solve(information, unexplained.T)
    return value / 2, at @ slopes + cross @ inverse @ left, spread


def scales_of(model):
    return {(group, term): value for group, term, _, value, *_ in model.scales().rows()}


@pytest.mark.parametrize(
    "terms, shape",
    [
        ("ar1(t)", {}),
        ("ar1(t | g)", {}),
        ("(1 + x || g) + ar1(t | g) + (1 | h)", {}),
        ("ar1(t) + ar1(t | g)", {}),
        ("ar1(t) + (1 | g)", {"n_series": 70, "length": 3}),
        ("ar1(t | g) + (1 | g) + (1 | h)", {"n_crossed": 70, "length": 40}),
    ],
)
def test_reml_and_its_forecasts_are_the_dense_ones(terms, shape):
    data = panel(**shape)
    model, new = (
        lb.fit(f"y ~ x + {terms}", data, "reml"),
        pl.concat([AHEAD, data[AHEAD.columns][:3]]),
    )
    scales, sigma = scales_of(model), model.stats["sigma"]
    value, mean, spread = dense_fit(model, scales, sigma, data, new)
    close(model.stats["reml_log_likelihood"], value, 0, 1e-7)
    for key in scales:
        for factor in 0.99, 1.01:
            moved = scales | {key: min(scales[key] * factor, 1 - 1e-7)}
            assert dense_fit(model, moved, sigma, data, new)[0] < value + 1e-4
    # Errors that allow for the scales are tested beside their prior. These are at the estimates.
    state = model._state
    (response,) = state.fit.responses
    response = replace(response, posterior=replace(response.posterior, integrated=None))
    close(model.predict(new)["mean"], mean, 0, 1e-8)
    model._state = state = replace(state, fit=replace(state.fit, responses=(response,)))
    (law,) = state.fit.predictives(
        state.design.encode(state.table(new).head(state.design.predictors))
    )
    close(law.mean, mean, 0, 1e-8)
    close(law.of_mean.squares[:, 0], np.diag(spread), 1e-7)
    close(model.explain(new).sum_horizontal(), mean, 0, 1e-8)
    total = model.predict(new, total=True)
    close(total["mean"], [mean.sum()], 0, 1e-7)
    ratio = total["std"][0] / np.sqrt(spread.sum() + len(new) * sigma**2)
    assert 1 <= ratio < 1.1  # a t law is a little wider


def test_no_optimiser_finds_a_greater_likelihood():
    data = panel(1)
    model = lb.fit("y ~ x + ar1(t | g)", data, "reml")

    def loss(point):
        sd, sigma, odds = np.exp(point)
        scales = {("ar1(t | g)", "sd"): sd, ("ar1(t | g)", "correlation"): odds / (1 + odds)}
        return -dense_fit(model, scales, sigma, data, AHEAD)[0]

    close(model.stats["reml_log_likelihood"], -minimize(loss, np.zeros(3)).fun, 0, 1e-6)


@pytest.mark.parametrize("terms", ["(1 | g) + ar1(t | g)", "ar1(t) + ar1(t | g)"])
def test_predictions_draws_means_and_totals_agree(terms):
    data = panel()
    model = lb.fit(f"y ~ x + {terms}", data)
    each, total = model.predict(AHEAD), model.predict(AHEAD, total=True)
    draws = model.sample(20_000, 0, data=AHEAD)["mean"].to_numpy().reshape(-1, len(AHEAD))
    width = (each["mean_upper"] - each["mean_lower"]).to_numpy()
    assert (np.abs(draws.mean(axis=0) - each["mean"].to_numpy()) < 0.01 * width).all()
    close(np.ptp(np.quantile(draws, [0.025, 0.975], axis=0), axis=0), width, 0.03)
    ends = total["mean_lower", "mean_upper"].row(0)
    close(np.quantile(draws.sum(axis=1), [0.025, 0.975]), ends, 0, 0.02 * np.ptp(ends))
    held = model.means("t", AHEAD[3], at=[63], groups="known")
    close(
        held["estimate", "lower", "upper"].row(0),
        each["mean", "mean_lower", "mean_upper"].row(3),
        1e-8,
    )


def test_a_new_row_never_depends_on_the_others():
    model = lb.fit("y ~ x + (1 | g) + ar1(t | g)", panel())
    alone = pl.concat([model.predict(AHEAD[at]) for at in range(len(AHEAD))])
    close(model.predict(AHEAD).to_numpy(), alone.to_numpy(), 1e-10)


def test_a_forecast_widens_towards_that_of_a_new_series():
    model = lb.fit("y ~ ar1(t | g)", panel(n_series=40))  # enough to rule out a random walk
    found = model.predict({"t": [60, 62, 70, 1e5, 0], "g": ["s1"] * 4 + ["new"]})
    assert (np.diff(found["std"][:4]) > 0).all()
    close(found.row(3), found.row(4), 1e-9)


def test_dates_units_and_row_order_change_nothing():
    data = panel()
    days = [date(2020, 1, 1) + timedelta(7 * t) for t in data["t"]]
    first, *others = (
        lb.fit("y ~ x + ar1(t | g)", each)
        for each in (
            data,
            data.with_columns(t=pl.Series(days)),
            data.sort("y").with_columns(t=1e9 + pl.col("t") / 8),
        )
    )
    for other in others:
        close(other.scales()["estimate"], first.scales()["estimate"], 1e-7)
        close(other.coefficients()["upper"], first.coefficients()["upper"], 1e-7)
    assert others[0].stats["time_step"]["ar1(t | g)"] == 7 * first.stats["time_step"]["ar1(t | g)"]


@pytest.mark.parametrize("terms", ["(1 | g) + ar1(t | g)", "ar1(t) + ar1(t | g)"])
def test_an_update_with_later_times_and_new_series_is_the_whole_fit(terms):
    data = panel()
    early = pl.col("t").lt(45) & pl.col("g").ne("s2")
    updated = lb.fit(f"y ~ x + {terms}", data.filter(early), "reml").update(data.filter(~early))
    whole = lb.fit(f"y ~ x + {terms}", data, "reml")
    close(updated.predict(AHEAD).to_numpy(), whole.predict(AHEAD).to_numpy(), 2e-3)
    close(updated.explain(AHEAD).to_numpy(), whole.explain(AHEAD).to_numpy(), 0, 1e-3)


@pytest.mark.parametrize("name", ["reml", "bayes-linear"])
def test_a_random_walk_is_said_and_still_forecast(name):
    rng = np.random.default_rng(3)
    y = np.cumsum(rng.normal(0.2, size=400)) + 0.3 * rng.normal(size=400)
    with pytest.warns(lb.DataWarning, match="reaches 1"):
        model = lb.fit("y ~ ar1(t)", {"t": np.arange(400), "y": y}, name)
    found = model.predict({"t": [400, 424]})
    close(found["mean"], [y[-1]] * 2, 0, 0.7)
    close(found["std"], [1.05, 5], 0.2)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("error")
def test_errors_that_are_all_path_or_all_noise_end_the_search_cleanly(seed):
    rng, t = np.random.default_rng(seed), np.arange(150.0)
    for y in path(rng, t, 0.6), rng.normal(size=150):
        model = lb.fit("y ~ ar1(t)", {"t": t, "y": y}, "reml")
        assert model.stats["converged"]
        assert 0.6 < model.predict({"t": [150]})["std"][0] < 1.25


def test_bad_times_are_named():
    data = panel()
    with pytest.raises(lb.InputError, match="g holds labels"):
        lb.fit("y ~ ar1(g)", data)
    with pytest.raises(lb.InputError, match="only one value of t"):
        lb.fit("y ~ ar1(t)", data.with_columns(t=3))
    with pytest.raises(lb.InputError, match="each level of g has only one value"):
        lb.fit("y ~ ar1(t | g)", data.unique("g"))
    with pytest.warns(lb.DataWarning, match=r'only one time.*"late"'):
        lb.fit("y ~ ar1(t | g)", pl.concat([data, data[0].with_columns(g=pl.lit("late"))]))
    with pytest.raises(lb.InputError, match=r"takes no series\. Use reml"):
        lb.fit("y ~ ar1(t)", data, "ols")
    for formula in (
        "y ~ x:ar1(t)",
        "y ~ log(ar1(t))",
        "y ~ ar1(t | t)",
        "y ~ ar1(1)",
        "y ~ (ar1(t) | g)",
    ):
        with pytest.raises(lb.InputError):
            lb.fit(formula, data)


def test_reml_converges_on_a_smooth_wandering_series():
    """It has no noise and a correlation of 1, so the search ends on a ridge."""
    y = np.random.default_rng(0).normal(size=100).cumsum().cumsum()
    model = lb.fit("y ~ ar1(t)", {"t": np.arange(100), "y": y}, "reml")
    assert model.stats["converged"]
    close(model.predict({"t": [100]})["mean"], y[-1:], 1e-3)
