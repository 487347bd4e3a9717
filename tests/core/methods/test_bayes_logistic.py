"""Basis terms in `bayes-logistic` learn their scales, and the fit can still be updated."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit, log_expit, logsumexp

import linbayes as lb

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def curved(n, n_levels=2):
    rng = np.random.default_rng(1)
    x, level = rng.uniform(-2, 2, n), rng.integers(n_levels, size=n)
    eta = 0.5 * x - 0.3 * x**2 + 0.3 * rng.normal(size=n_levels)[level]
    scores = np.column_stack([0 * x, eta, -eta]) + rng.gumbel(size=(n, 3))
    columns = {"x": x, "level": np.char.add("l", level.astype(str))}
    responses = {"event": rng.random(n) < expit(eta), "kind": scores.argmax(axis=1).astype(str)}
    return pl.DataFrame(columns | responses)


def words(model):
    return " ".join(str(model.summary()).split())


def test_the_evidence_is_that_of_a_half_t_scale_on_whitened_powers():
    data = curved(120)
    x, signs = data["x"].to_numpy(), 2.0 * data["event"].to_numpy() - 1
    powers = np.column_stack([x - x.mean(), x**2 - (x**2).mean()])
    white = np.linalg.qr(powers)[0] * np.sqrt(len(x))
    axis = np.linspace(-1.6, 1.6, 40)  # which misses the prior's pole at 0
    grid = np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3)
    log_likelihood = log_expit(signs * (grid[:, :1] + grid[:, 1:] @ white.T)).sum(axis=1)
    taus = np.exp(np.linspace(-5, 4, 60))
    log_taus = np.log(2 * stats.t(3).pdf(taus) * taus * 9 / 59)
    squares = (grid[:, 1:] ** 2).sum(axis=1, keepdims=True)
    log_prior = logsumexp(log_taus - squares / (2 * taus**2) - np.log(2 * np.pi * taus**2), axis=1)
    log_prior += stats.norm(0, 10).logpdf(grid[:, 0])
    expected = logsumexp(log_likelihood + log_prior) + 3 * np.log(axis[1] - axis[0])
    model = lb.fit("event ~ poly(x, 2)", data)
    assert model.stats["log_evidence"] == pytest.approx(expected, abs=0.03)
    assert "Each basis term learns its own scale." in words(model)


@pytest.mark.parametrize(
    ("formula", "n_levels"),
    [("event ~ poly(x, 3)", 2), ("kind ~ gauss(x, 5)", 2), ("event ~ poly(x, 2) + level", 300)],
)
def test_an_update_is_near_one_fit_and_can_be_saved_and_checked(formula, n_levels, tmp_path):
    data = curved(1200 + 16 * n_levels, n_levels)
    n_first = len(data) - 400
    whole = lb.fit(formula, data)
    lb.fit(formula, data[:n_first]).save(tmp_path / "first.json")
    updated = lb.load(tmp_path / "first.json").update(data[n_first:])
    ours, expected = updated.coefficients(), whole.coefficients()
    assert ((ours["estimate"] - expected["estimate"]) / expected["std_error"]).abs().max() < 0.2
    assert (ours["std_error"] / expected["std_error"] - 1).abs().max() < 0.1
    assert updated.stats["log_evidence"] == pytest.approx(whole.stats["log_evidence"], abs=0.5)
    assert "learns its own scale" in words(updated)
    if n_levels == 2:
        assert whole.check(data, draws=2000).mean_shift < 0.15
        assert updated.check(data, draws=2000).mean_shift < 0.25


def test_a_large_category_is_fitted_as_its_columns_would_be(monkeypatch):
    data, formula = curved(3000, 300), "event ~ poly(x, 2) + level"
    by_level = lb.fit(formula, data).coefficients()
    monkeypatch.setattr("linbayes.formula.terms.coding._SPARSE_FROM", 10**6)
    by_column = lb.fit(formula, data).coefficients()
    gaps = (by_level["estimate"] - by_column["estimate"]) / by_column["std_error"]
    assert gaps.abs().max() < 0.05
    assert (by_level["std_error"] / by_column["std_error"] - 1).abs().max() < 0.05


@pytest.mark.parametrize("prior", ["weak", lb.Prior({"Intercept": (0, 10)})])
def test_a_named_or_stated_prior_leaves_the_basis_fixed(prior):
    assert "learns" not in words(lb.fit("event ~ poly(x, 2)", curved(120), prior=prior))
