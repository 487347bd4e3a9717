"""Groups of a few binary, ordinal or count rows, against quadrature that is written out here."""

import json

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logsumexp

import linbayes as lb
from linbayes.core.latent import strategy, thin_levels
from tests.references import posterior_errors, reference_rows
from tests.support import close, shared

CUTS = np.array([-1.0, 1.5])
RESPONSES = {
    "bayes-logistic": lambda eta, rng: (rng.logistic(size=len(eta)) < eta).astype(int),
    "bayes-poisson": lambda eta, rng: rng.poisson(np.exp(eta / 2 - 2)),
    "bayes-ordinal": lambda eta, rng: np.digitize(eta + rng.logistic(size=len(eta)), CUTS),
}


def grouped(model, n_levels, size, sd, seed=0, slope_sd=0.0):
    """Rows with a slope of 1 for x, which varies within levels, and of 0.5 for w, which doesn't."""
    rng, g = np.random.default_rng(seed), np.arange(n_levels * size) // size
    x, w = rng.normal(size=len(g)), rng.normal(size=n_levels)[g]
    eta = rng.normal(1, slope_sd, n_levels)[g] * x + w / 2 + rng.normal(0, sd, n_levels)[g]
    return pl.DataFrame({"y": RESPONSES[model](eta, rng), "x": x, "w": w, "g": g})


def row_log_likelihoods(model, y, eta, constants):
    if model == "bayes-logistic":
        return log_expit((2 * y - 1) * (eta + constants[0]))
    if model == "bayes-poisson":
        return y * (eta + constants[0]) - np.exp(eta + constants[0])
    edges = np.array([-np.inf, *constants, np.inf])
    return np.log(np.maximum(expit(edges[y + 1] - eta) - expit(edges[y] - eta), 1e-300))


def exact(model, data, size, start, n_effects=1):
    """Maximum likelihood by adaptive Gauss-Hermite quadrature, with its standard errors.

    The parameters are the slopes of x and w, the log sds, and the intercept or the cut points.
    """
    y, x, w = (data[name].to_numpy().reshape(-1, size) for name in "yxw")
    axis, weights = np.polynomial.hermite_e.hermegauss(31 if n_effects == 1 else 13)
    z = np.reshape(np.meshgrid(*[axis] * n_effects), (n_effects, -1, 1))
    log_weights = np.log(np.meshgrid(*[weights] * n_effects)).sum(axis=0).reshape(-1, 1)
    columns = np.array([np.ones_like(x), x])[:n_effects]

    def log_joint(parameters, centre, width):
        sds, u = np.exp(parameters[2 : 2 + n_effects]), centre + width * z
        eta = parameters[0] * x + parameters[1] * w + np.einsum("e,eql,elr->qlr", sds, u, columns)
        rows = row_log_likelihoods(model, y, eta, parameters[2 + n_effects :]).sum(axis=2)
        return rows + log_weights + ((z**2 - u**2) / 2 + np.log(width)).sum(axis=0), u

    centre, width = np.zeros((n_effects, 1, len(y))), np.ones((n_effects, 1, len(y)))
    for _ in range(6):
        logs, u = log_joint(np.array(start), centre, width)
        posterior = np.exp(logs - logsumexp(logs, axis=0))
        centre = (posterior * u).sum(axis=1, keepdims=True)
        spread = np.sqrt((posterior * (u - centre) ** 2).sum(axis=1, keepdims=True))
        width = np.maximum(spread, width / 2)

    def loss(parameters):
        return -logsumexp(log_joint(parameters, centre, width)[0], axis=0).sum()

    best = minimize(loss, start, method="L-BFGS-B", options={"ftol": 1e-7}).x
    moves = 0.01 * np.eye(len(best))
    up, down = (
        np.array(
            [[loss(best + a + sign * b) + loss(best - a - sign * b) for a in moves] for b in moves]
        )
        for sign in (1, -1)
    )
    return best, np.sqrt(np.linalg.inv((up - down) / 4e-4).diagonal())


def estimates(model):
    """The slopes of x and w and the log sds, and their posterior sds."""
    slopes = model.coefficients().filter(pl.col("term").is_in(["x", "w"]))
    middle, lower, upper = np.log(model.scales()["estimate", "lower", "upper"].to_numpy().T)
    sds = np.append(slopes["std_error"], (upper - lower) / 3.92)
    return np.append(slopes["estimate"], middle), sds


def assert_agree(found, expected):
    (values, sds), (best, errors) = found, (each[: len(found[0])] for each in expected)
    assert np.abs((values - best) / errors).max() < 0.2, (values, best, errors)
    assert np.abs(sds / errors - 1).max() < 0.06, (sds, errors)


@pytest.mark.parametrize(
    ("model", "n_levels", "size", "start"),
    [
        ("bayes-logistic", 1500, 3, [1, 0.5, 1.1, 0]),
        ("bayes-logistic", 1000, 2, [1, 0.5, 1.1, 0]),  # few enough to refit at every node
        ("bayes-poisson", 1000, 2, [0.5, 0.25, 0.4, -2]),
        ("bayes-ordinal", 700, 2, [1, 0.5, 1.1, *CUTS]),
    ],
)
def test_the_posterior_agrees_with_the_exact_likelihood(model, n_levels, size, start):
    data = grouped(model, n_levels, size, 3.0)
    fitted = lb.fit("y ~ x + w + (1 | g)", data, model)
    assert_agree(estimates(fitted), exact(model, data, size, start))


@pytest.mark.parametrize("beside", ["", " + (1 | crossed)"])
def test_sites_that_are_expanded_about_the_mode_give_what_refits_do(beside):
    data = grouped("bayes-logistic", 2500, 3, 2.5).with_columns(crossed=np.arange(7500) % 7)
    answers = []
    for sharp_scale in 0.06, 0.0:
        with strategy.forced(sharp_scale=sharp_scale):
            fitted = lb.fit(f"y ~ x + w + (1 | g){beside}", data, "bayes-logistic")
        answers.append([part[:3] for part in estimates(fitted)])
    (values, sds), (refitted, errors) = answers
    assert 0 < np.abs((values - refitted) / errors).max() < 0.06
    assert np.abs(sds / errors - 1).max() < 0.04


@pytest.mark.slow
def test_varying_slopes_agree_with_the_exact_likelihood():
    data = grouped("bayes-logistic", 400, 5, 2.5, slope_sd=1.5)
    fitted = lb.fit("y ~ x + w + (1 + x || g)", data, "bayes-logistic")
    assert_agree(estimates(fitted), exact("bayes-logistic", data, 5, [1, 0.5, 0.9, 0.4, 0], 2))


@pytest.mark.slow
@pytest.mark.parametrize("beside", ["s(t)", "(1 | crossed)", "(1 | outer)"])
def test_a_term_that_explains_nothing_leaves_the_answer(beside):
    data, rng = grouped("bayes-logistic", 800, 3, 3.0), np.random.default_rng(1)
    more = {"t": rng.random(len(data)), "crossed": rng.integers(0, 8, len(data))}
    data = data.with_columns(**more, outer=pl.col("g") // 100)
    terms = "(1 | outer/g)" if "outer" in beside else f"(1 | g) + {beside}"
    values, sds = estimates(lb.fit(f"y ~ x + w + {terms}", data, "bayes-logistic"))
    kept = [0, 1, 2 + values[2:].argmax()]
    assert_agree((values[kept], sds[kept]), exact("bayes-logistic", data, 3, [1, 0.5, 1.1, 0]))


@pytest.mark.slow
def test_the_sd_of_three_classes_is_unbiased():
    rng, g = np.random.default_rng(0), np.arange(6000) // 3
    utilities = rng.gumbel(size=(6000, 3)) + rng.normal(0, 3 / np.sqrt(2), (2000, 3))[g]
    data = {"y": np.array(list("abc"))[utilities.argmax(axis=1)], "g": g}
    _, _, _, _, lower, upper = lb.fit("y ~ (1 | g)", data, "bayes-logistic").scales().row(0)
    assert 2.6 < lower < 3 < upper < 3.4


def test_quadrature_agrees_with_nuts(monkeypatch):
    """These levels are not quite thin enough to need it."""
    monkeypatch.setattr(strategy, "_TOLERATED_BIAS", 0.0)
    every = json.loads(shared("structured/posterior.json").read_text())
    case = next(case for case in every if case["file"] == "bacteria.csv")
    model = lb.fit(case["formula"], data := reference_rows(case), case["model"])
    errors = posterior_errors(case, model, data)
    assert errors["mean"] < 0.03 and errors["sd"] < 0.02 and errors["ends"] < 0.03, errors


def test_dask_weights_and_a_saved_file_give_the_same_model(tmp_path):
    data = grouped("bayes-logistic", 150, 2, 4.0).with_columns(n=1 + (pl.col("x") > 0))
    repeated = pl.concat([data, data.filter(n=2)]).sample(fraction=1, shuffle=True, seed=0)
    formula = "y ~ x + w + (1 | g)"
    expected = lb.fit(formula, data, "bayes-logistic", weights="n", weight_type="count")
    assert "quadrature over each level" in " ".join(str(expected.summary()).split())
    expected.save(tmp_path / "model.json")
    in_parts = lb.fit(
        formula, dd.from_pandas(repeated.to_pandas(), npartitions=3), "bayes-logistic"
    )
    for model in in_parts, lb.load(tmp_path / "model.json"):
        close(estimates(model), estimates(expected), 1e-6)
        close(model.predict(data)["p_1"], expected.predict(data)["p_1"], 1e-6)


@pytest.mark.parametrize("model", RESPONSES)
def test_levels_of_many_rows_need_no_quadrature(model, monkeypatch):
    monkeypatch.setattr(thin_levels, "integrate_levels", None)
    fitted = lb.fit("y ~ x + w + (1 | g)", grouped(model, 40, 30, 1.0), model)
    assert "quadrature" not in str(fitted.summary())


def test_a_thin_grouping_outside_another_is_refused():
    data = grouped("bayes-logistic", 1500, 4, 3.0).with_columns(pair=np.arange(6000) // 2)
    with pytest.raises(lb.InputError, match=r"levels of g differ widely.*Drop g or g:pair"):
        lb.fit("y ~ x + (1 | g/pair)", data, "bayes-logistic")


def test_thin_levels_with_many_effects_are_refused():
    rng, g = np.random.default_rng(0), np.arange(500) // 5
    utilities = rng.gumbel(size=(500, 10)) + rng.normal(0, 2, (100, 10))[g]
    data = {"y": np.array(list("abcdefghij"))[utilities.argmax(axis=1)], "g": g}
    with pytest.raises(lb.InputError, match=r"g has 9 effects.*merge classes"):
        lb.fit("y ~ (1 | g)", data, "bayes-logistic")
