"""`flex` and `fixed` take any column with its holes and new levels, in any model."""

import numpy as np
import polars as pl
import pytest
from scipy.interpolate import RegularGridInterpolator

import linbayes as lb
from linbayes.core.latent.strategy import forced
from tests.rates import assert_covers, holds
from tests.support import close, same_tables


def rows(n=600, seed=0):
    rng = np.random.default_rng(seed)
    x, z, idle, error = rng.normal(size=(4, n))
    g, is_empty = rng.integers(3, size=n), rng.random(n) < 0.2
    mean = np.where(is_empty, 2.0, np.sin(2 * x)) + z * (g == 1) + g / 2
    columns = {"x": np.where(is_empty, np.nan, x), "z": z, "idle": idle, "mean": mean}
    return pl.DataFrame({**columns, "g": np.array(list("abc"))[g], "y": mean + error / 2})


DATA = rows()
FORMULA = "y ~ flex(x) + flex(z, k=1) + flex(g) + flex(z, g) + flex(idle)"


def test_it_finds_curves_holes_and_pairs_and_an_idle_term_vanishes():
    model, new = lb.fit(FORMULA, DATA), rows(seed=1)
    assert model.stats["n_dropped"] == 0
    assert (model.predict(new)["mean"] - new["mean"]).std() < 0.2  # against noise of 0.5
    assert model.explain(new)["flex(idle)"].std() < 0.02
    assert model.stats["edf"]["flex(idle)"] < 1.5 < 5 < model.stats["edf"]["flex(x)"]


def test_the_mode_of_the_scales_is_close_to_their_integral():
    at_mode = lb.fit(FORMULA, DATA)
    with forced(takes_mode=False):
        integrated = lb.fit(FORMULA, DATA)
    assert "mode" in at_mode.summary() and "mode" not in integrated.summary()
    ours, theirs = at_mode.predict(DATA), integrated.predict(DATA)
    widths = theirs["mean_upper"] - theirs["mean_lower"]
    assert ((ours["mean"] - theirs["mean"]).abs() / widths).max() < 0.06
    assert 0.95 < ((ours["mean_upper"] - ours["mean_lower"]) / widths).mean() < 1.02
    close(at_mode.stats["log_evidence"], integrated.stats["log_evidence"], atol=1.0)


def test_fixed_is_the_plain_term_and_has_an_answer_for_any_row():
    data = DATA.with_columns(pl.col("x").fill_nan(0))
    plain, fixed = lb.fit("y ~ z + g", data, "ols"), lb.fit("y ~ fixed(z) + fixed(g)", data, "ols")
    same_tables(fixed.coefficients(), plain.coefficients())
    far = {"z": [-50.0, 50.0], "g": ["a", "c"]}
    with pytest.warns(lb.DataWarning):
        same_tables(fixed.predict(far), plain.predict(far))
    unknown = fixed.predict({"z": [None, data["z"].mean()], "g": ["new", None]})
    close(unknown["mean"], [data["y"].mean()] * 2)


def test_a_row_that_lacks_a_column_is_as_uncertain_as_the_term_is_large():
    data = DATA.filter(pl.col("x").is_not_nan())
    model = lb.fit("y ~ flex(x) + flex(z, k=1) + flex(g) + flex(z, g)", data)
    new = rows(4000, 2).filter(pl.col("x").is_not_nan())
    assert 0.93 < holds(model.predict(new.with_columns(x=np.nan)), new["y"]).mean() < 0.975


def test_one_wild_row_does_not_set_the_effect_of_its_rare_level():
    wild = DATA[:1].with_columns(g=pl.lit("rare"), y=pl.lit(20.0))
    model = lb.fit(FORMULA, pl.concat([DATA, wild]))
    assert abs(model.explain(wild)["flex(g)"][0]) < 0.1


def test_a_term_is_its_table_and_levels_off():
    model = lb.fit("y ~ flex(z, idle) + flex(z)", DATA)
    state = model._state
    term, *_ = state.design.factors.values()
    slopes = state.fit.responses[0].centred[1:][: term.width]
    knots = [margin.knots for margin in term.margins]
    points = np.random.default_rng(0).uniform(-6, 6, (50, 2))
    within = np.clip(points, [k[0] for k in knots], [k[-1] for k in knots])
    expected = RegularGridInterpolator(knots, term.table(slopes)[:-1, :-1])(within)
    parts = model.explain({"z": points[:, 0], "idle": points[:, 1]})["flex(z, idle)"]
    close(parts - parts[0], expected - expected[0], atol=1e-12)


def test_a_slope_is_the_difference_of_means():
    model, step = lb.fit(FORMULA, DATA), 1e-7
    new = rows(200, 3).filter(pl.col("z").abs() < 2)
    up, down = (model.predict(new.with_columns(pl.col("z") + s))["mean"] for s in (step, -step))
    close(model.effects("z", new)["estimate"], [(up - down).mean() / (2 * step)], 1e-3)


@pytest.mark.parametrize("noise", ["even", "skewed", "by a column", "by the mean"])
def test_new_rows_are_covered_on_each_side_and_in_each_half(noise):
    below, above, halves = [], [], []
    for seed in range(6):
        data, rng = rows(4500, seed), np.random.default_rng(100 + seed)
        mean, z = data["mean"].to_numpy(), data["z"].to_numpy()
        errors = rng.exponential(size=4500) - 1 if noise == "skewed" else rng.normal(size=4500)
        spread = {"by a column": z, "by the mean": mean - mean.mean()}.get(noise, 0 * z)
        data = data.with_columns(y=mean + errors * np.exp(spread / 2))
        new, predicted = data[1500:], lb.fit(FORMULA, data[:1500]).predict(data[1500:])
        below.append((new["y"] < predicted["lower"]).mean())
        above.append((new["y"] > predicted["upper"]).mean())
        held = holds(predicted, new["y"])
        if spread.any():
            halves.append([held[spread[1500:] > 0].mean(), held[spread[1500:] < 0].mean()])
    close([np.mean(below), np.mean(above)], [0.025, 0.025], atol=0.01)
    if halves:
        close(np.mean(halves, axis=0), [0.95, 0.95], atol=0.015)


def test_draws_and_saved_models_have_that_noise_too(tmp_path):
    rng = np.random.default_rng(0)
    data = DATA.with_columns(y=DATA["mean"] + rng.exponential(size=600) * np.exp(DATA["z"] / 2))
    model, new = lb.fit(FORMULA, data), data[:4]
    assert "not Gaussian" in " ".join(model.summary().split())
    drawn = model.sample(20_000, 0, data=new, responses=True).sort("row")["response"]
    quantiles = np.quantile(drawn.to_numpy().reshape(4, -1), [0.025, 0.975], axis=1)
    predicted = model.predict(new)
    gaps = (quantiles - predicted.select("lower", "upper").to_numpy().T) / predicted[
        "std"
    ].to_numpy()
    assert np.abs(gaps).max() < 0.15
    model.save(tmp_path / "m.json")
    same_tables(lb.load(tmp_path / "m.json").predict(new), predicted)


def test_curves_cover():
    held = []
    for seed in range(40):
        data = rows(400, seed)
        predicted = lb.fit(FORMULA, data).predict(data)
        held.append(holds(predicted, data["mean"], "mean_"))
    assert_covers(held)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("flex(x):z", r"write flex\(x, z\)"),
        ("fixed(x):z", r"Write fixed\(x, z\)"),
        ("flex(x, x)", "two different columns"),
        ("flex(x, z, g, idle)", "at most 3 columns"),
        ("flex(x, k=-1)", "whole number from 0"),
        ("(flex(z) | g)", "can't vary by group"),
    ],
)
def test_slips_are_refused(terms, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(f"y ~ {terms}", DATA)


def test_a_model_without_scales_refuses_it():
    with pytest.raises(lb.InputError, match=r"takes no flex terms.*bayes-linear"):
        lb.fit("y ~ flex(x)", DATA, "ols")
