"""Bayesian counts and amounts whose rows vary more than the family allows."""

from functools import cache

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import close, same_models, same_tables, shared

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
ARMS = {"arm": ["a", "b"]}


@cache
def all_spending():
    return pl.read_csv(shared("designs/spending.csv"))["dollars"].to_numpy()


def spending(rng, n):
    return rng.choice(all_spending(), n)


def paid(rng, n):
    dollars = spending(rng, 2 * n)
    return dollars[dollars > 0][:n]


def visits(rng, n):
    return rng.poisson(2 * rng.lognormal(0, 1.2, n))


HEAVY = {
    "hurdle": (spending, "bayes-gamma", {"hurdle": "~ arm"}),
    "gamma": (paid, "bayes-gamma", {}),
    "poisson": (visits, "bayes-poisson", {}),
    "negbin": (visits, "bayes-negbin", {}),
    "zeros": (visits, "bayes-poisson", {"zeros": "~ arm"}),
    "count-hurdle": (visits, "bayes-negbin", {"hurdle": "~ arm"}),
    "tweedie": (spending, "bayes-tweedie", {}),
}


def split(y):
    return pl.DataFrame({"y": y, "arm": np.resize(["a", "b"], len(y))})


@pytest.mark.calibration
@pytest.mark.parametrize("name", HEAVY)
def test_random_splits_seldom_find_a_winner(name):
    (draw, model, options), rng, held = HEAVY[name], np.random.default_rng(0), []
    # A Tweedie fit is costly, and few fits can tell 80% from 100% where they can't tell 95%.
    repeats, level = (40, 0.8) if name == "tweedie" else (110 if options else 200, 0.95)
    for _ in range(repeats):
        fit = lb.fit("y ~ arm", split(draw(rng, 1000)), model, **options)
        held.append(holds(fit.effects("arm", ARMS, level=level), 0.0))
    assert_covers(held, level)


@pytest.mark.calibration
def test_a_real_effect_is_found_about_as_often_as_by_welchs_test():
    rng, ours, welch = np.random.default_rng(1), [], []
    for _ in range(100):
        y = spending(rng, 8000) * np.resize([1.0, 1.2], 8000)
        fit = lb.fit("y ~ arm", split(y), "bayes-gamma", hurdle="~ arm")
        ours.append(fit.effects("arm", ARMS)["lower"][0] > 0)
        test = stats.ttest_ind(y[1::2], y[::2], equal_var=False, alternative="greater")
        welch.append(test.pvalue < 0.025)
    assert np.mean(ours) >= np.mean(welch) - 0.03 and np.mean(welch) > 0.3


@pytest.mark.parametrize("name", HEAVY)
def test_new_rows_follow_the_residuals_in_quantiles_decisions_and_draws(name, tmp_path):
    (draw, model, options), rng = HEAVY[name], np.random.default_rng(2)
    y = draw(rng, 1500 if name == "tweedie" else 6000)
    lb.fit("y ~ 1", {"y": y}, model, **dict.fromkeys(options, "~ 1")).save(tmp_path / "m.json")
    fit, row = lb.load(tmp_path / "m.json"), {"arm": ["a"]}
    assert "residuals' own distribution" in " ".join(fit.summary().split())
    levels = np.array([0.3, 0.5, 0.9, 0.99])
    quantiles = fit.predict(row, quantiles=levels).row(0)[-4:]
    drawn = fit.sample(20_000, seed=0, data=row, responses=True)["response"].to_numpy()
    slack = 0.12 * np.sqrt(levels * (1 - levels))
    for rows in y, drawn:
        assert ((rows[:, None] <= quantiles).mean(axis=0) >= levels - slack).all()
        assert ((rows[:, None] < quantiles).mean(axis=0) <= levels + slack).all()
    decision = fit.predict(row, loss=lb.UnitLoss(under=9, over=1))
    close(decision["mean"], y.mean(), 0.06)
    gaps = y - decision["action"][0]
    close(decision["risk"], np.maximum(9 * gaps, -gaps).mean(), 0.08)


def test_the_coefficients_take_the_sandwich_and_classical_errors_do_not():
    rng = np.random.default_rng(3)
    x = rng.normal(size=3000)
    data = {"x": x, "y": rng.poisson(np.exp(1 + x / 2) * rng.gamma(0.5, 2, 3000))}
    peer = sm.GLM(data["y"], sm.add_constant(x), sm.families.Poisson())
    fit = lb.fit("y ~ x", data, "bayes-poisson")
    close(fit.coefficients()["std_error"], peer.fit(cov_type="HC0").bse, 0.02)
    own = lb.fit("y ~ x", data, "bayes-poisson", errors="classical")
    close(own.coefficients()["std_error"], peer.fit().bse, 0.01)
    assert fit.stats["variance_ratio"] > 5 and "variance_ratio" not in own.stats
    close(fit.stats["log_evidence"], own.stats["log_evidence"])
    assert fit.check(data).reliable and not fit.diagnose(data)["passed"].all()
    estimator = lb.BayesianPoissonRegression().fit(x[:, None], data["y"])
    close(estimator.predict(x[:5, None]), fit.predict({"x": x[:5]})["mean"], 1e-6)
    # As many rows again halve the widened variance, and not the family's own.
    planned = fit.plan({"x": x}, [1], term="x")["std_error"]
    close(planned, fit.coefficients()["std_error"][1] / np.sqrt(2), 0.02)


@pytest.mark.calibration
def test_a_true_model_is_seldom_widened():
    rng, widened = np.random.default_rng(4), []
    for _ in range(150):
        x = rng.normal(size=300)
        mean = np.exp(1 + x / 2)
        for model, y in [
            ("bayes-poisson", rng.poisson(mean)),
            ("bayes-negbin", rng.poisson(mean * rng.gamma(1, 1, 300))),
            ("bayes-gamma", mean * rng.gamma(2, 0.5, 300)),
        ]:
            widened.append("variance_ratio" in lb.fit("y ~ x", {"x": x, "y": y}, model).stats)
    assert np.mean(widened) <= 0.04


def test_rates_weighted_by_their_exposure_are_not_taken_for_overdispersed():
    rng = np.random.default_rng(5)
    x, exposure = rng.normal(size=(2000, 1)), rng.uniform(0.05, 1, 2000)
    rates = rng.poisson(exposure * np.exp(x[:, 0] / 2)) / exposure
    fits = (lb.BayesianPoissonRegression(errors=errors) for errors in ("auto", "classical"))
    close(*(each.fit(x, rates, exposure).predict(x, return_std=True)[1] for each in fits))


@pytest.mark.calibration
def test_with_groups_the_likelihood_is_discounted():
    rng, group, held = np.random.default_rng(6), np.arange(600) % 30, []
    for _ in range(100):
        x, effects = rng.normal(size=(600, 3)), rng.normal(0, 0.4, 30)
        mean = np.exp(1.5 + x @ [0.2, 0.0, -0.1] + effects[group])
        data = {"g": group, "y": rng.negative_binomial(mean / 3, 1 / 4)} | dict(
            zip("abc", x.T, strict=True)
        )
        fit = lb.fit("y ~ a + b + c + (1 | g)", data, "bayes-poisson")
        held.append(holds(fit.coefficients(), [1.5, 0.2, 0.0, -0.1]))
    assert_covers(held)
    close(fit.stats["variance_ratio"], 4, 0.3)
    assert fit.stats["n_rows"] == 600 and "weights" not in fit.summary()


def test_counts_order_and_dask_change_nothing():
    rng = np.random.default_rng(7)
    data = split(visits(rng, 600)).with_columns(x=rng.normal(size=600), w=rng.integers(1, 4, 600))
    repeated = data[np.repeat(np.arange(600), data["w"])]
    expected = lb.fit("y ~ x + arm", repeated, "bayes-negbin")
    parts = dd.from_pandas(data.reverse().to_pandas(), 3)
    fit = lb.fit("y ~ x + arm", parts, "bayes-negbin", weights="w", weight_type="count")
    assert "variance_ratio" in expected.stats
    same_tables(pl.DataFrame(fit.coefficients()), expected.coefficients(), 1e-5)
    same_tables(fit.predict(data), expected.predict(data), 1e-4)


def test_updates_keep_count_of_the_variance():
    data = split(np.random.default_rng(8).negative_binomial(2, 0.25, 2000))
    whole, fit = (lb.fit("y ~ arm", rows, "bayes-poisson") for rows in (data, data[:400]))
    for start in range(400, 2000, 400):
        fit = fit.update(data[start : start + 400])
    close(fit.coefficients()["std_error"], whole.coefficients()["std_error"], 0.06)
    close(fit.stats["variance_ratio"], whole.stats["variance_ratio"], 0.03)


def test_a_model_that_passes_is_the_family_itself():
    data = split(np.random.default_rng(9).gamma(2, 1, 500))
    own = lb.fit("y ~ arm", data, "bayes-gamma", errors="classical")
    same_models(lb.fit("y ~ arm", data, "bayes-gamma"), own, data, 1e-12)


def test_sums_of_many_vary_less_for_their_size(tmp_path):
    rng, sizes = np.random.default_rng(0), np.resize([1, 10, 100], 3000)
    train, new = (
        pl.DataFrame({"n": sizes, "y": [visits(rng, n).sum() for n in sizes]}) for _ in range(2)
    )
    fit = lb.fit("y ~ 1 + offset(log(n))", train, "bayes-poisson")
    found = fit.predict(new, level=0.8)
    inside = (new["y"] >= found["lower"]) & (new["y"] <= found["upper"])
    for size in (10, 100):
        assert 0.72 < inside.filter(sizes == size).mean() < 0.9
    ratios = found["std"] / found["mean"]
    close(ratios[1] / ratios[2], 10**0.5, 0.1)
    draws = fit.sample(4000, 0, data=new[2], responses=True)["response"]
    close(draws.std(), found["std"][2], 0.15)
    fit.save(tmp_path / "model.json")
    same_tables(lb.load(tmp_path / "model.json").predict(new, level=0.8), found)


def test_with_groups_an_arm_that_varies_more_has_errors_to_match():
    rng, n = np.random.default_rng(0), 4000
    wild = rng.random(n) < 0.1
    sds, site = np.where(wild, 1.1, 0.4), rng.integers(0, 20, n)
    y = rng.lognormal(rng.normal(0, 0.1, 20)[site] - sds**2 / 2, sds)
    fit = lb.fit("y ~ wild + (1 | site)", {"y": y, "wild": wild, "site": site}, "bayes-gamma")
    welch = np.hypot(*(stats.sem(y[own]) / y[own].mean() for own in (wild, ~wild)))
    close(fit.coefficients()["std_error"][1], welch, 0.1)


@pytest.mark.slow
def test_the_evidence_of_a_denied_family_chooses_no_terms():
    rng = np.random.default_rng(0)
    data = {"y": 20 * visits(rng, 500), "noise": rng.normal(size=500)}
    table = lb.compare(["y ~ 1", "y ~ noise"], data, "bayes-poisson")
    assert table["probability"].is_null().all() and "loo_difference" in table["note"][0]
    data["y"] = rng.poisson(3, 500)
    close(lb.compare(["y ~ 1", "y ~ noise"], data, "bayes-poisson")["probability"].sum(), 1.0)
