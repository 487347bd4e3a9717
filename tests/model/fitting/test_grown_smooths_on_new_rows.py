"""What a basis that may grow does beyond its range, at repeated values, and in an update."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.model.fitted import state_of
from tests.support import same_tables

pytestmark = pytest.mark.filterwarnings("ignore:Far outside the training rows")


def seasons(seed):
    """Return 200 rows of a trend and a cycle, and the 24 rows before and after them."""
    rng, t = np.random.default_rng(seed), np.arange(-24, 224)
    trend = 5 + t / 100
    y = trend + np.sin(2 * np.pi * (t / 12 + rng.random())) + rng.normal(0, 0.3, len(t))
    data = pl.DataFrame({"t": t, "y": y, "z": rng.random(len(t))})
    data = data.with_columns(g=pl.Series(rng.choice(["a", "b"], len(t))), one=1 + pl.col("z") / 50)
    return data[24:-24], pl.concat([data[:24], data[-24:]])


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("y ~ s(t)", "bayes-linear"),
        ("y ~ s(t)", "reml"),
        ("y ~ s(t)", "bayes-gamma"),
        ("y ~ s(t, by=g)", "reml"),
        ("y ~ s(t):one", "reml"),
    ],
)
def test_forecasts_follow_the_trend_and_their_intervals_allow_for_the_cycle(formula, model):
    covered, errors = [], []
    for seed in range(3):
        seen, beyond = seasons(seed)
        fitted = lb.fit(formula, seen, model)
        assert state_of(fitted).design.basis_sizes
        forecast, y = fitted.predict(beyond), beyond["y"]
        errors.append(((forecast["mean"] - y) ** 2).mean())
        assert (forecast["upper"] - forecast["lower"]).median() < 4.5
        covered.append(((forecast["lower"] < y) & (y < forecast["upper"])).mean())
    assert np.mean(errors) ** 0.5 < 0.95  # the true trend's is 0.77
    assert np.mean(covered) > 0.9


def test_a_season_that_swells_stays_in_the_forecast_beside_a_periodic_term():
    t = np.arange(108)
    y = 5 + t / 20 + t / 30 * np.cos(np.pi * t / 2) + np.random.default_rng(0).normal(0, 0.3, 108)
    data = pl.DataFrame({"t": t, "y": y})
    grown, fixed = (
        lb.fit(f"y ~ {trend} + s(t, period=4)", data[:100]).evaluate(data[100:])["rmse"]
        for trend in ("s(t)", "s(t, k=20)")
    )
    assert grown < fixed


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["y ~ te(x, z)", "y ~ te(z, x)"])
def test_a_grown_surface_does_not_follow_its_last_wiggle(formula):
    rng = np.random.default_rng(0)
    x, z = rng.random((2, 600))
    data = {"x": x, "z": z, "y": np.sin(16 * np.pi * x) + z + rng.normal(0, 0.3, 600)}
    forecast = lb.fit(formula, data, "reml").predict({"x": [-0.1, 1.1], "z": [0.5, 0.5]})
    assert np.abs(forecast["mean"].to_numpy() - 0.5).max() < 1  # the tangent is 5 away
    assert 2 < (forecast["upper"] - forecast["lower"]).min() < 6


def test_a_continued_curve_has_no_jump_and_is_saved(tmp_path):
    seen, beyond = seasons(0)
    model = lb.fit("y ~ s(t)", seen)
    means = model.predict({"t": [0, -1e-6, 199, 199 + 1e-6]})["mean"].to_numpy()
    assert means[::2] == pytest.approx(means[1::2], abs=1e-5)
    model.save(tmp_path / "model.json")
    same_tables(lb.load(tmp_path / "model.json").predict(beyond), model.predict(beyond), 1e-12)


@pytest.mark.parametrize("frequency", [5, 70])
def test_noise_that_rows_at_one_value_share_is_no_bend(frequency):
    def grows(seed):
        rng = np.random.default_rng(seed)
        x, rows = rng.random(150), np.repeat(np.arange(150), rng.integers(1, 20, 150))
        y = (np.sin(frequency * x) + rng.normal(0, 0.3, 150))[rows] + rng.normal(0, 0.3, len(rows))
        return bool(state_of(lb.fit("y ~ s(x)", {"x": x[rows], "y": y}, "reml")).design.basis_sizes)

    n_grown = sum(map(grows, range(8)))
    assert n_grown <= 1 if frequency == 5 else n_grown == 8


@pytest.mark.parametrize("seed", range(3))
def test_an_update_refuses_a_cycle_that_the_first_rows_did_not_show(seed):
    rng, t = np.random.default_rng(seed), np.arange(300)
    noise = pl.DataFrame({"t": t, "y": rng.normal(0, 1, 300)})[
        [0, 299, *rng.permutation(t[1:-1]).tolist()]
    ]
    weekly = noise.with_columns(y=pl.col("y") + (2 * np.pi * pl.col("t") / 7).sin())
    with pytest.raises(lb.InputError, match="Refit on all the rows"):
        lb.fit("y ~ s(t)", weekly[:30], "reml").update(weekly[30:])
    assert lb.fit("y ~ s(t)", noise[:30], "reml").update(noise[30:]).stats["edf"]["s(t)"] < 5


def test_an_update_refuses_a_second_cycle_too():
    rng, t = np.random.default_rng(0), np.arange(480)
    t = np.concatenate([[0, 479], rng.permutation(t[1:-1])])
    rows = pl.DataFrame({"t": t, "y": np.sin(2 * np.pi * t / 16) + rng.normal(0, 1, 480)})
    first = lb.fit("y ~ s(t)", rows[:160], "reml")
    assert any(state_of(first).design.rough_smooths.values())
    first.update(rows[160:])
    with pytest.raises(lb.InputError, match="Refit on all the rows"):
        first.update(rows[160:].with_columns(y=pl.col("y") + (2 * np.pi * pl.col("t") / 7).sin()))
