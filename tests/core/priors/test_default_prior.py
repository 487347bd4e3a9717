"""The weak prior of `lb.fit`, and the shrinking one beside it."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import logsumexp, softmax

import linbayes as lb
from tests.rates import assert_covers
from tests.references import as_table, default_coverage, treatment_coverage
from tests.support import ROOT, close, regression, same_models, table

DATA = table()


@pytest.mark.calibration
@pytest.mark.parametrize("n_unrelated", [0, 5, 15])
def test_a_real_effect_is_not_pulled_towards_the_null_ones(n_unrelated):
    estimates, held = treatment_coverage(n_unrelated, 800, np.random.default_rng(n_unrelated))
    assert abs(estimates.mean() - 0.6) < 0.025
    assert_covers(held)


@pytest.mark.calibration
@pytest.mark.parametrize(("n", "p", "repeats"), [(6, 2, 600), (30, 5, 200), (30, 60, 200)])
def test_prediction_intervals_cover(n, p, repeats):
    assert_covers(default_coverage(n, p, repeats, np.random.default_rng(n + p)))


def test_the_weak_posterior_against_dense_algebra():
    x, y = regression(14, 3, noise=3.0)
    centred, prior = x - x.mean(axis=0), np.diag((2.5 * y.std() / x.std(axis=0)) ** 2)
    contrasts = np.linalg.svd(np.ones((14, 1)))[0][:, 1:].T
    signal, log_sigmas = contrasts @ centred @ prior, np.linspace(-2, 5, 400)
    covariances = [
        signal @ (contrasts @ centred).T + np.exp(2 * s) * np.eye(13) for s in log_sigmas
    ]
    logs = np.array([stats.multivariate_normal.logpdf(contrasts @ y, cov=c) for c in covariances])
    means = [signal.T @ np.linalg.solve(c, contrasts @ y) for c in covariances]
    model = lb.fit("y ~ .", as_table(x, y))
    close(model.coefficients()["estimate"][1:], softmax(logs) @ means, 1e-8)
    close(model.stats["log_evidence"], logsumexp(logs) + np.log(2 * 7 / 399 / np.sqrt(14)), 1e-8)
    assert "Prior: weak" in model.summary()


@pytest.mark.parametrize(("n", "options"), [(40, {"prior": "shrink"}), (9, {})])
def test_shrink_is_asked_for_or_chosen_where_columns_are_many(n, options):
    x, y = regression(n, 5)
    model, expected = (
        lb.fit("y ~ .", as_table(x, y), **options),
        lb.BayesianLinearRegression(**options),
    )
    close(model.predict(as_table(x, y))["lower"], expected.fit(x, y).predict_interval(x)[:, 0])
    assert "Prior: shrink" in model.summary()
    assert ("half the rows" in model.summary()) == (not options)


@pytest.mark.parametrize("n_columns", [25, 60])
def test_a_slope_that_stands_out_of_many_columns_is_not_shrunk(n_columns):
    rng, estimates = np.random.default_rng(0), []
    for _ in range(12):
        x = rng.normal(size=(40, n_columns))
        data = as_table(x, 1.5 * x[:, 0] + rng.normal(size=40))
        fits = (lb.fit("y ~ .", data, **options) for options in ({}, {"prior": "shrink"}))
        estimates.append([fit.coefficients()["estimate"][1] for fit in fits])
    by_default, shrunk = np.mean(estimates, axis=0)
    assert abs(by_default - 1.5) < 0.12
    assert shrunk < 1.25


def test_with_no_intercept_a_large_mean_is_not_shrunk():
    data = DATA.with_columns(pl.col("y") + 1e4)
    expected = lb.fit("y ~ 0 + g", data, "ols").coefficients()["estimate"]
    close(lb.fit("y ~ 0 + g", data).coefficients()["estimate"], expected, 0, 1e-3)


def test_a_file_of_format_1_goes_on_under_the_prior_that_it_had():
    old = lb.load(ROOT / "tests/model/storage/golden/1/bayes-linear.json")
    same = lb.fit(old.formula, DATA, prior="shrink")
    same_models(old, same, DATA)
    same_models(old.update(table(seed=1)), same.update(table(seed=1)), DATA)


@pytest.mark.parametrize("prior", ["weak", "shrink"])
@pytest.mark.parametrize("weight", [1e16, 1e20])
def test_huge_weights_give_least_squares(prior, weight):
    data = DATA.with_columns(w=weight)
    found = lb.fit("y ~ a + b", data, weights="w", weight_type="count", prior=prior).coefficients()
    expected = lb.fit("y ~ a + b", data, "ols", weights="w", weight_type="count").coefficients()
    close(found["estimate", "std_error"], expected["estimate", "std_error"], 1e-7)


def known_noise_posterior(x, y, covariance):
    """The slopes' mean for σ = 1, under a flat intercept."""
    x = x - x.mean(axis=0)
    return np.linalg.solve(x.T @ x + np.linalg.inv(covariance), x.T @ y)


def test_an_interaction_has_the_prior_of_its_centred_product():
    x, y = regression(12, 2)
    x += [30, -8]
    centred = np.column_stack([x, (x - x.mean(axis=0)).prod(axis=1)])
    sds = 2.5 * y.std() / centred.std(axis=0)
    first, second, both = known_noise_posterior(centred, y, np.diag(sds**2))
    expected = [first - both * x[:, 1].mean(), second - both * x[:, 0].mean(), both]
    model = lb.fit("y ~ a * b", {"a": x[:, 0], "b": x[:, 1], "y": y}, sigma=1)
    close(model.coefficients()["estimate"][1:], expected)


@pytest.mark.parametrize("n", [40, 400])
def test_the_floor_on_columns_that_nearly_agree_against_dense_algebra(n):
    x, y = regression(n, 3)
    x[:, 1] = x[:, 0] + x[:, 1] / 50
    values, axes = np.linalg.eigh(np.corrcoef(x.T))
    root = axes * 2.5 * y.std() / x.std(axis=0)[:, None]
    covariance = root * np.maximum(1, 0.16 * min(1, (n / 150) ** 2) / values) @ root.T
    model = lb.fit("y ~ .", as_table(x, y), sigma=1)
    close(model.coefficients()["estimate"][1:], known_noise_posterior(x, y, covariance))


def test_two_spellings_of_a_parabola_and_an_update_agree():
    data = DATA.with_columns(pl.col("a") + 2000)
    by_hand = lb.fit("y ~ a + I(a**2)", data[:60], prior="shrink").update(data[60:])
    by_poly = lb.fit("y ~ poly(a, 2)", data, prior="shrink")
    close(by_hand.predict(data)["lower"], by_poly.predict(data)["lower"], 0, 1e-6)
