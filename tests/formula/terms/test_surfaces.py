"""`te` and `s(x):z`."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close, no_warnings, same_tables, wide_table


def field(x, z):
    return np.sin(5 * x) * np.cos(3 * z) + x * z


def scattered(seed=0, n=300):
    rng = np.random.default_rng(seed)
    x, z, noise = *rng.uniform(size=(2, n)), rng.normal(size=n)
    slope = (1 + np.sin(5 * x)) * 4 * (z - 0.3)
    return pl.DataFrame({"x": x, "z": z, "y": field(x, z) + 0.3 * noise, "v": slope + 0.3 * noise})


def test_a_surface_ignores_units_offsets_and_the_order_of_its_columns():
    data = scattered()
    moved = data.with_columns(x=1e6 + 300 * pl.col("x"), z=-pl.col("z") / 1000)
    expected = lb.fit("y ~ te(x, z)", data, "reml").predict(data)
    same_tables(lb.fit("y ~ te(z, x)", moved, "reml").predict(moved), expected, 1e-4)
    with no_warnings():
        same_tables(lb.fit("y ~ x * z + te(x, z)", data, "reml").predict(data), expected, 1e-4)


def test_each_direction_has_its_own_smoothness():
    data = scattered(n=1000)
    data = data.with_columns(y=pl.col("y") - field(data["x"].to_numpy(), data["z"].to_numpy()))
    data = data.with_columns(y=pl.col("y") + (9 * pl.col("x")).sin() + pl.col("z"))
    model = lb.fit("y ~ te(x, z, k=10)", data, "reml")
    along_z = model.predict({"x": [0.4] * 9, "z": np.linspace(0, 1, 9)})["mean"]
    assert np.abs(np.diff(along_z, 2)).max() < 0.01
    assert model.stats["edf"]["te(x, z, k=10)"] > 12


def test_the_knots_of_a_surface_follow_a_crowded_column():
    data = scattered(n=1000)
    skewed = data.with_columns(x=(9 * pl.col("x")).exp())
    found = lb.fit("y ~ te(x, z)", skewed).predict(skewed)["mean"].to_numpy()
    assert np.std(found - field(data["x"].to_numpy(), data["z"].to_numpy())) < 0.08


@pytest.mark.parametrize("formula", ["y ~ te(x, z)", "v ~ s(x) * z"])
@pytest.mark.parametrize("column", ["x", "z"])
def test_slopes_and_explanations_agree_with_predictions(formula, column):
    data = scattered()
    model = lb.fit(formula, data, "reml")
    rows = data.filter(pl.col(column).is_between(0.05, 0.95))
    up, down = (model.predict(rows.with_columns(pl.col(column) + h))["mean"] for h in (1e-5, -1e-5))
    close(model.effects(column, rows)["estimate"], [(up - down).mean() / 2e-5], 1e-5)
    close(model.explain(rows).sum_horizontal(), model.predict(rows)["mean"])
    assert model.anova()["p_value"][-1] < 1e-10


def test_a_varying_slope_is_a_smooth_where_its_column_is_constant():
    data = scattered().with_columns(z=pl.lit(-3.0))
    expected = lb.fit("y ~ s(x)", data, "reml").predict(data)
    same_tables(lb.fit("y ~ 0 + s(x):z", data, "reml").predict(data), expected, 1e-5)


def test_a_varying_slope_is_recovered_in_any_units():
    data, at = scattered(), np.linspace(0.1, 0.9, 5)
    model, scaled = lb.fit("v ~ s(x) + z:s(x)", data), data.with_columns(pl.col("z") * 1000)
    slopes = [model.effects("z", data[:1], given={"x": x})["estimate"][0] for x in at]
    close(slopes, 4 * (1 + np.sin(5 * at)), 0, 0.35)
    same_tables(lb.fit("v ~ s(x) * z", scaled).predict(scaled), model.predict(data), 1e-6)


@pytest.mark.parametrize(
    "formula, message",
    [
        ("y ~ s(a):g", r"write s\(a, by=g\)"),
        ("y ~ te(a, g)", r"write s\(a, by=g\)"),
        ("y ~ te(a, I(1 * (b > 0)))", "at least three values"),
        ("y ~ te(a)", "a second column"),
        ("y ~ te(a, a)", "two different columns"),
        ("y ~ te(a, b, k=2)", "from 4 to 50"),
        ("y ~ te(a, b):g", "can't be in an interaction"),
        ("y ~ s(a, by=b)", r"s\(a\):b"),
    ],
)
def test_what_is_no_surface_is_named(formula, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, wide_table(60))


def test_a_likelihood_that_is_not_concave_takes_a_surface():
    data = wide_table(200).with_columns(pl.col("a") + (pl.int_range(200) // 2 / 8).sin())
    with no_warnings():
        model = lb.fit("y ~ te(a, b)", data, "bayes-student", noise="~ b")
    assert abs(model.stats["noise"]["b"]) < 0.2
