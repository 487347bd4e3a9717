import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import linbayes as lb


def table(n=120):
    rng = np.random.default_rng(0)
    x, z = 50 + 10 * rng.normal(size=n), 0.01 * rng.normal(size=n)
    eta = 0.05 * (x - 50)
    return {
        "x": x,
        "z": z,
        "g": np.char.add("g", (np.arange(n) % 6).astype(str)),
        "y": 300 * (eta + rng.normal(size=n)),
        "y2": eta + rng.normal(size=n),
        "count": rng.poisson(np.exp(eta)),
        "event": eta + rng.logistic(size=n) > 0,
        "rating": np.digitize(eta + rng.logistic(size=n), [-0.7, 0.7]),
    }


DATA = table()


def priors(model):
    state = model._state
    columns = state.fit.coefficient_priors(state.layout)
    if columns is not None:
        coefficients = state.fit.coefficients(state.layout, 0.9)
        for label in "term", "class", "response":
            assert columns.get(label) == coefficients.get(label)
    return columns


def of_terms(columns, key, *terms):
    return columns[key][np.isin(columns["term"], terms)]


@pytest.mark.parametrize(
    ("formula", "model", "options", "unit", "repeats"),
    [
        ("y ~ x + z", "bayes-linear", {}, DATA["y"].std(), 1),
        ("y ~ x + z + (1 | g)", "bayes-linear", {}, DATA["y"].std(), 1),
        ("count ~ x + z", "bayes-poisson", {}, 1, 1),
        ("count ~ x + z", "bayes-poisson", {"zeros": "~ 1"}, 1, 1),
        ("event ~ x + z", "bayes-logistic", {}, 1, 1),
        ("event ~ x + z + (1 | g)", "bayes-logistic", {}, 1, 1),
        ("rating ~ x + z", "bayes-logistic", {}, 1, 2),
        ("rating ~ x + z + (1 | g)", "bayes-logistic", {}, 1, 2),
        ("rating ~ x + z", "bayes-ordinal", {}, 1, 1),
    ],
)
def test_the_default_is_the_documented_one(formula, model, options, unit, repeats, tmp_path):
    fitted = lb.fit(formula, DATA, model, **options)
    fitted.save(tmp_path / "model.json")
    expected = np.tile(2.5 * unit / np.array([DATA["x"].std(), DATA["z"].std()]), repeats)
    for columns in priors(fitted), priors(lb.load(tmp_path / "model.json")):
        assert_allclose(of_terms(columns, "sd", "x", "z"), expected, rtol=1e-9)
        assert not of_terms(columns, "mean", "x", "z").any()
        is_flat = np.isinf(of_terms(columns, "sd", "Intercept"))
        assert (is_flat == (model != "bayes-logistic")).all()


def test_each_response_has_its_own():
    columns = priors(lb.fit("y + y2 ~ x", DATA, "bayes-linear"))
    expected = 2.5 * np.array([DATA["y"].std(), DATA["y2"].std()]) / DATA["x"].std()
    assert_allclose(of_terms(columns, "sd", "x"), expected)


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("y2 ~ x + z", "bayes-linear"),
        ("y2 ~ x + z + (1 | g)", "bayes-linear"),
        ("count ~ x + z", "bayes-poisson"),
        ("event ~ x + z", "bayes-logistic"),
    ],
)
def test_a_stated_prior_comes_back(formula, model):
    prior = lb.Prior({"Intercept": (-2.0, 3.0), "x": (0.04, 0.02)})
    columns = priors(lb.fit(formula, DATA, model, prior=prior))
    assert_allclose(columns["mean"], [-2.0, 0.04, 0.0], atol=1e-12)
    assert_allclose(columns["sd"][:2], [3.0, 0.02], rtol=1e-9)


def test_a_prior_alone_comes_back():
    prior = lb.Prior({"Intercept": (-2.0, 3.0), "x": (0.04, 0.02)})
    columns = priors(lb.fit("y ~ x", {"x": [], "y": []}, "bayes-linear", prior=prior, sigma=2))
    assert_allclose([columns["mean"], columns["sd"]], [[-2.0, 0.04], [3.0, 0.02]])


def test_a_conjugate_prior_is_at_the_fitted_noise():
    precision = np.array([[0.0, 0.0, 0.0], [0.0, 4.0, 1.0], [0.0, 1.0, 2.0]])
    prior = lb.NormalInverseGamma([0.0, 1.0, 2.0], precision, 1.0, 1.0)
    model = lb.fit("y2 ~ x + z", DATA, "bayes-linear", prior=prior)
    sds = model.stats["sigma"] * np.sqrt(np.linalg.inv(precision[1:, 1:]).diagonal())
    assert_allclose(priors(model)["sd"], [math.inf, *sds])
    assert_allclose(priors(model)["mean"], [0.0, 1.0, 2.0])


@pytest.mark.parametrize("model", ["bayes-linear", "bayes-logistic"])
def test_a_learned_scale_is_near_the_slopes_own(model):
    rng = np.random.default_rng(1)
    x, slopes = rng.normal(size=(1500, 20)), 0.3 * rng.choice([-1, 1], 20)
    y = x @ slopes + rng.logistic(size=1500)
    data = {f"x{k}": 7 * x[:, k] for k in range(20)}
    data["y"] = y if model == "bayes-linear" else y > 0
    assert_allclose(priors(lb.fit("y ~ .", data, model, prior="shrink"))["sd"][1:], 0.3 / 7, 0.2)


def test_a_basis_has_the_scale_that_it_learned():
    rng = np.random.default_rng(2)
    x = rng.uniform(-1, 1, 300)
    data = {"x": x, "y": 40 * np.sin(9 * x) + 4 * rng.normal(size=300)}
    model = lb.fit("y ~ gauss(x, 15)", data, "bayes-linear")
    standardised = model.coefficients()["estimate"].to_numpy()[1:] / priors(model)["sd"][1:]
    assert 0.7 < np.sqrt(np.mean(standardised**2)) < 1.3


@pytest.mark.parametrize("name", ["linear", "poisson", "logistic"])
def test_the_levels_of_a_large_category_differ_by_the_default_sd(name):
    data = table(2400) | {"level": np.char.add("l", (np.arange(2400) % 520).astype(str))}
    response = {"linear": "y", "poisson": "count", "logistic": "event"}[name]
    model = lb.fit(f"{response} ~ x + level + z", data, f"bayes-{name}")
    assert model._state.layout.large is not None
    unit = data["y"].std() if name == "linear" else 1.0
    expected = [1 / data["x"].std(), *np.ones(519), 1 / data["z"].std()]
    assert_allclose(priors(model)["sd"][1:], 2.5 * unit * np.array(expected), rtol=1e-9)


@pytest.mark.parametrize("name", ["bayes-logistic", "bayes-ordinal"])
def test_a_widened_prior_is_reported_as_widened(name):
    data = table(600)
    data["event"] = 3 * (data["x"] - 50) + np.random.default_rng(3).logistic(size=600) > 0
    model = lb.fit("event ~ x", data, name)
    assert model.stats["prior_widening"] > 2
    assert_allclose(priors(model)["sd"][-1], model.stats["prior_widening"] * 2.5 / data["x"].std())


def test_an_update_keeps_the_first_prior():
    model = lb.fit("count ~ x", DATA, "bayes-poisson")
    first = priors(model)["sd"]
    assert_allclose(priors(model.update(table(60)))["sd"], first)


def test_there_is_none_without_a_prior_or_its_record():
    assert priors(lb.fit("y ~ x", DATA, "ols")) is None
    assert priors(lb.fit("event ~ x", DATA, "lda")) is None
    state = lb.fit("y ~ x", DATA, "bayes-linear")._state
    older = replace(state.fit, responses=(replace(state.fit.responses[0], prior=None),))
    assert older.coefficient_priors(state.layout) is None
