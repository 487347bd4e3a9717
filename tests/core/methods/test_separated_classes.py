"""Several classes that are nearly separated, and one learned scale for the slopes."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.linalg import helmert
from scipy.special import log_expit, log_softmax, logsumexp, softmax

import linbayes as lb
from linbayes.formula import design
from tests.rates import assert_covers, holds
from tests.support import classification, close, numbers, quick_and_long, same_tables, table


def blobs(n, seed=0, width=2, count=4, spread=3.0):
    rng, y = np.random.default_rng(seed), np.arange(n) % count
    return rng.normal(size=(n, width)) + spread * np.random.default_rng(7).normal(
        size=(count, width)
    )[y], y


def by_metropolis(x, y, new):
    """The predictive probabilities under the weak prior, from 400 chains side by side."""
    count, rng = y.max() + 1, np.random.default_rng(0)
    coding = helmert(count) / np.sqrt(2)
    design, asked = (
        np.column_stack([np.full(len(own), 10), 2.5 * (own - x.mean(0)) / x.std(0)])
        for own in (x, new)
    )

    def log_density(u):
        logs = log_softmax(design @ u @ coding, axis=2)[:, np.arange(len(y)), y]
        return logs.sum(axis=1) - (u**2).sum(axis=(1, 2)) / 2

    u, total = rng.normal(size=(400, design.shape[1], count - 1)), 0.0
    current = log_density(u)
    for step in range(1200):  # differential evolution, whose steps follow the posterior's shape
        pairs = rng.integers(400, size=(2, 400))
        tried = u + 0.45 * (u[pairs[0]] - u[pairs[1]])
        value = log_density(tried)
        taken = np.log(rng.random(400)) < value - current
        u[taken], current[taken] = tried[taken], value[taken]
        if step >= 600 and step % 30 == 0:
            total += softmax(asked @ u @ coding, axis=2).mean(axis=0) / 20
    return total


@pytest.mark.slow
def test_the_closest_gaussian_predicts_as_mcmc_does():
    (x, y), (new, _) = blobs(40, width=3), blobs(200, seed=1, width=3)
    expected, model = (
        by_metropolis(x, y, new),
        lb.BayesianLogisticRegression(prior="weak").fit(x, y),
    )
    laplace = lb.BayesianLogisticRegression(prior="weak", method="laplace").fit(x, y)
    ours, theirs = (np.abs(own.predict_proba(new) - expected).max() for own in (model, laplace))
    assert model.stats_["method"] == "variational" and model.converged_
    assert ours < 0.04 < theirs / 2


def test_it_is_not_paid_for_where_the_classes_overlap():
    assert (
        lb.BayesianLogisticRegression().fit(*classification(600, 4, 5)).stats_["method"]
        == "corrected"
    )


def test_labels_units_order_and_source_change_nothing(monkeypatch):
    x, y = blobs(90, width=4, count=6)
    data = pl.DataFrame(x).with_columns(y=pl.Series(y).cast(pl.String))
    model = lb.fit("y ~ .", data)
    expected = numbers(model.predict(data))
    assert model.stats["method"] == "variational"
    changed = data.with_columns(pl.col("column_0") * 1e4 + 2000, y=pl.Series(5 - y).cast(pl.String))
    close(numbers(lb.fit("y ~ .", changed).predict(changed))[:, ::-1], expected, 0, 1e-7)
    monkeypatch.setattr(design.Design, "block_rows", 25)
    frame = dd.from_pandas(data.reverse().to_pandas(), 2)
    close(numbers(lb.fit("y ~ .", frame).predict(data)), expected, 0, 1e-7)


@pytest.mark.parametrize("terms", [". - g + (1 | g)", "s(column_0, k=5) + . - g"])
def test_an_idle_group_or_smooth_costs_them_little(terms):
    def rows(n, seed):
        x, y = blobs(n, seed, width=6, count=5, spread=2.0)
        return pl.DataFrame(x).with_columns(
            y=pl.Series(y).cast(pl.String), g=pl.int_range(n) // 5 % 6
        )

    data, new = rows(90, 0), rows(500, 1)
    plain, found = (
        lb.fit(f"y ~ {own}", data).evaluate(new)["log_loss"] for own in (". - g", terms)
    )
    close(found, plain, 0.1)


@pytest.mark.slow
def test_one_scale_against_importance_sampling_over_it():
    x, y = classification(120, 5, 2, seed=3)
    model, z = lb.BayesianLogisticRegression(prior="shrink").fit(x, y), (x - x.mean(0)) / x.std(0)
    weak = lb.BayesianLogisticRegression().fit(z, y)
    proposal = stats.multivariate_t(
        np.r_[weak.intercept_, weak.coef_[0]], weak.covariance_, 5, seed=0
    )
    draws, sds = proposal.rvs(100_000), np.geomspace(0.01, 30, 200)
    logs = log_expit((2 * y - 1) * (draws[:, :1] + draws[:, 1:] @ z.T)).sum(axis=1)
    by_sd = -(draws[:, 1:] ** 2).sum(axis=1)[:, None] / (2 * sds**2) - 5 * np.log(
        sds * np.sqrt(2 * np.pi)
    )
    prior = stats.t.pdf(sds, 3) * sds * np.pi / np.sqrt(3)
    logs += logsumexp(by_sd, axis=1, b=prior * sds * np.log(sds[1] / sds[0]))
    logs += stats.norm.logpdf(draws[:, 0], 0, 10) - proposal.logpdf(draws)
    mean = softmax(logs) @ draws[:, 1:]
    sd = np.sqrt(softmax(logs) @ (draws[:, 1:] - mean) ** 2)
    assert np.abs((model.coef_[0] * x.std(0) - mean) / sd).max() < 0.2
    close(np.sqrt(model.covariance_.diagonal()[1:]) * x.std(0), sd, 0.06)
    close(model.log_evidence_, logsumexp(logs) - np.log(len(logs)), 0, 0.1)


@quick_and_long("repeats", (60,), (600,))
def test_intervals_under_one_scale_cover(repeats):
    covered = []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        x, slopes = rng.normal(size=(150, 20)), rng.normal(0, rng.choice([0.15, 0.4, 0.8]), 20)
        model = lb.BayesianLogisticRegression(prior="shrink").fit(
            x, rng.logistic(size=150) < x @ slopes
        )
        covered.append(holds(model.coefficients()[1:], slopes))
    assert_covers(covered)


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("c ~ a + b + g + h", "auto"),
        ("k ~ a + b + g", "auto"),
        ("c ~ a + b + (1 | g)", "auto"),
        ("m ~ a + b", "bayes-ordinal"),
    ],
)
def test_one_scale_is_free_of_units_and_saves(formula, model, tmp_path):
    data = table().with_columns(pl.col("m").clip(0, 4))
    changed = data.with_columns(pl.col("a") * 1e5 + 3e6)
    found = lb.fit(formula, data, model, prior="shrink")
    same_tables(
        lb.fit(formula, changed, model, prior="shrink").predict(changed), found.predict(data), 1e-5
    )
    found.save(tmp_path / "m.json")
    assert "learns one scale" in lb.load(tmp_path / "m.json").summary()
    assert not found.predict(data).equals(lb.fit(formula, data, model).predict(data))


@pytest.mark.parametrize("prior", [None, "shrink"])
def test_an_update_learns_the_scale_again(prior):
    x, y = classification(1000, 12, 2, seed=1)
    model = lb.BayesianLogisticRegression(prior=prior).fit(x[:30], y[:30])
    assert "slope_sd" in model.stats_
    for rows in np.array_split(np.arange(30, 1000), 5):
        model.partial_fit(x[rows], y[rows])
    whole = lb.BayesianLogisticRegression(prior=prior).fit(x, y)
    assert ("slope_sd" in model.stats_) == ("slope_sd" in whole.stats_) == (prior == "shrink")
    assert (
        np.abs((model.coef_ - whole.coef_) / np.sqrt(whole.covariance_.diagonal()[1:])).max() < 0.4
    )
    close(model.log_evidence_, whole.log_evidence_, 0, 3.0)


@pytest.mark.slow
def test_the_default_prior_widens_for_classes_that_lie_far_apart():
    rng = np.random.default_rng(0)

    def rows(n, gap):
        y = rng.integers(4, size=n)
        return pl.DataFrame({"x": rng.normal(gap * y), "z": rng.normal(size=n), "y": y})

    far, new = rows(1000, 5), rows(20_000, 5)
    default, weak = (lb.fit("C(y) ~ .", far, prior=prior) for prior in (None, "weak"))
    assert (
        "steeper slopes" in " ".join(default.summary().split())
        and "prior_widening" not in weak.stats
    )
    truth = -((new["x"].to_numpy()[:, None] - 5 * np.arange(4)) ** 2) / 2
    least = -log_softmax(truth, axis=1)[np.arange(len(new)), new["y"]].mean()
    assert default.evaluate(new)["log_loss"] < 1.25 * least < weak.evaluate(new)["log_loss"]
    assert "prior_widening" not in lb.fit("C(y) ~ .", rows(1000, 1)).stats


def test_the_prior_of_separated_classes_stops_widening_once_that_gains_nothing(monkeypatch):
    x, new = np.random.default_rng(0).normal(size=200), {"x": np.linspace(-0.1, 0.1, 21)}
    data = {"x": x, "y": (x > 0) * 1}
    stopped = lb.fit("y ~ x", data, "bayes-logistic")
    monkeypatch.setattr("linbayes.core.methods.wider_prior._NO_GAIN", 0.0)
    widest = lb.fit("y ~ x", data, "bayes-logistic")
    assert 100 * stopped.stats["prior_widening"] < widest.stats["prior_widening"]
    close(stopped.predict(new)["p_1"], widest.predict(new)["p_1"], 0, 0.02)
