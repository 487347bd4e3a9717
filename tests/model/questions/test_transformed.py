"""Questions where the formula transforms a range or the bounds, and plans under censoring."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close, numbers

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

SCALES = {
    "log(x)": (np.log, np.exp, 1e-9, 1e3),
    "log(1 - x)": (lambda x: np.log(1 - x), lambda u: 1 - np.exp(u), 0.0, 1 - 1e-7),
    "sqrt(x)": (np.sqrt, np.square, 0.0, 1e4),
    "I(1 / x)": (np.reciprocal, np.reciprocal, 1e-3, 1e3),
    "I(x ** 0.2)": (lambda x: x**0.2, lambda u: u**5, 0.0, 1.0),
}


@pytest.mark.parametrize("scale", SCALES)
def test_a_transformed_range_is_searched_as_its_transform_would_be(scale):
    forward, back, low, high = SCALES[scale]
    ends, rng = np.sort(forward(np.array([low, high]))), np.random.default_rng(0)
    shares = rng.uniform(size=50)
    u = ends[0] + shares * np.ptp(ends)
    data = {"u": u, "x": back(u), "y": rng.normal(0, 0.01, 50) - (shares - 0.13) ** 2}
    model, plain = lb.fit(f"y ~ poly({scale}, 2)", data), lb.fit("y ~ poly(u, 2)", data)
    _, linear, square = plain.coefficients()["estimate"]
    best = forward(model.best({"x": (low, high)})["x"][0])
    close(best, -linear / (2 * square), 0, 1e-3 * np.ptp(ends))
    ours, theirs = model.suggest({"x": (low, high)}, 6), plain.suggest({"u": tuple(ends)}, 6)
    close(ours["gain"].sum(), theirs["gain"].sum(), 0.02)


def assays(n, limit):
    rng = np.random.default_rng(3)
    g = np.resize(["a", "b"], n)
    y = np.exp(rng.normal(2, 0.6, n)) * np.where(g == "b", 3, 1)
    return pl.DataFrame({"g": g, "lo": np.where(y < limit, np.nan, y), "hi": np.maximum(y, limit)})


@pytest.mark.slow
@pytest.mark.parametrize("names", [("tobit", "lognormal"), ("bayes-linear", "bayes-lognormal")])
def test_logged_bounds_answer_as_the_lognormal_model_does(names):
    data = assays(600, 6)
    logged = lb.fit("between(log(lo), log(hi)) ~ g", data, names[0])
    direct = lb.fit("between(lo, hi) ~ g", data, names[1])
    ends, units = ["estimate", "lower", "upper"], {"units": "original"}
    for ours, theirs in [
        (logged.effects("g", data, ratio=True), direct.effects("g", data, ratio=True)),
        (logged.effects("g", data, **units), direct.effects("g", data)),
        (logged.means("g", data, **units), direct.means("g", data)),
        (logged.best({"g": ["a", "b"]}), direct.best({"g": ["a", "b"]})),
    ]:
        close(numbers(ours[ends]), numbers(theirs[ends]), 0.01)
    predicted, ends = logged.predict(data[:2], **units), ["lower", "upper"]
    close(predicted["mean"], direct.means("g", data)["estimate"], 0.01)
    close(numbers(predicted[ends]), numbers(direct.predict(data[:2])[ends]), 0.01)
    close(logged.evaluate(data, **units)["log_score"], direct.evaluate(data)["log_score"], 1e-3)
    close(logged.validate(data, **units)["log_score"], direct.validate(data)["log_score"], 1e-2)


def test_the_report_of_logged_bounds_is_in_original_units(tmp_path):
    data = assays(120, 6)
    model = lb.fit("between(log(lo), log(hi)) ~ g", data)
    model.report(data, tmp_path / "r.html", units="original")
    assert "the value from lo to hi" in (tmp_path / "r.html").read_text("utf-8")


def test_the_mean_of_a_new_group_in_original_units_against_draws():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(4), 12)
    data = {"g": g, "y": np.exp(0.4 * rng.normal(size=4)[g] + 0.15 * rng.normal(size=48))}
    model, row = lb.fit("log(y) ~ (1 | g)", data), {"g": [9]}
    sigma = model.sample(200_000, 0)["sigma"].to_numpy()
    means = np.exp(model.sample(200_000, 0, data=row)["mean"].to_numpy() + sigma**2 / 2)
    ends = model.predict(row, units="original")["mean_lower", "mean_upper"].row(0)
    close(ends, np.quantile(means, [0.025, 0.975]), 0.02)


def lives(n, watched, seed):
    rng, t = np.random.default_rng(seed), np.resize([0.0, 1.0], n)
    life = np.exp(1.2 * t) * rng.weibull(1.5, n)
    return pl.DataFrame({"t": t, "time": np.minimum(life, watched), "event": life < watched})


@pytest.mark.parametrize("name", ["weibull", "bayes-weibull"])
@pytest.mark.parametrize("term", ["t", "Intercept"])
def test_a_plan_under_heavy_censoring_gives_the_error_of_a_larger_fit(name, term):
    """Nine more copies of the same rows would divide the error by √10."""
    model = lb.fit("Surv(time, event) ~ t", lives(20_000, 0.3, 0), name)
    errors = model.plan({"t": [0, 1]}, [0, 90_000], term=term, time=0.3)["std_error"]
    now = model.coefficients().filter(term=term)["std_error"][0]
    close(errors, [now, now / np.sqrt(10)], 0.02)
