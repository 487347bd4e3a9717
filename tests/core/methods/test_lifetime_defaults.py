"""Bayesian Weibull and lognormal fits to whole periods, and to few events."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close

MODELS = ["bayes-weibull", "bayes-lognormal"]


def months(model, n=2000):
    """Lives with a log time ratio of -0.7 and a sigma of 1, rounded up and watched for 8 months."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, n)
    noise = rng.exponential(size=n) if model.endswith("weibull") else rng.lognormal(size=n)
    month = np.ceil(3 * np.exp(-0.7 * x) * noise)
    return pl.DataFrame({"month": np.minimum(month, 8), "ended": month <= 8, "x": x}).with_columns(
        lo=pl.col("month") - pl.col("ended"), hi=pl.when("ended").then("month")
    )


def few_events(count):
    rng = np.random.default_rng(count)
    x = rng.normal(size=200)
    life = 100 * np.exp(0.3 * x) * rng.weibull(1.5, 200)
    end = 1.001 * np.sort(life)[count - 1]
    return {"hours": np.minimum(life, end), "failed": life < end, "x": x}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"noise": "~ x"}])
@pytest.mark.parametrize("model", MODELS)
def test_whole_months_give_the_true_ratio_and_spread(model, options):
    rows = months(model)
    fit = lb.fit("Surv(month, ended) ~ x", rows, model, **options)
    table = fit.coefficients()
    assert (np.abs(table["estimate"] - np.array([np.log(3), -0.7])) < 3 * table["std_error"]).all()
    assert abs(fit.stats["sigma"] - 1) < 0.06
    assert fit.stats["n_events"] == rows["ended"].sum()
    assert "whole periods" in str(fit.summary())
    spelled_out = lb.fit("between(lo, hi) ~ x", rows, model, **options)
    close(table["estimate"], spelled_out.coefficients()["estimate"], 1e-3)
    close(fit.evaluate(rows)["log_score"], spelled_out.evaluate(rows)["log_score"], 1e-3)


def test_scores_of_periods_are_densities_in_the_unit_of_time():
    rows = months("weibull", 500)
    in_days = rows.with_columns(pl.col("month") * 30)
    first, second = (lb.fit("Surv(month, ended) ~ x", d, "bayes-weibull") for d in (rows, in_days))
    change = rows["ended"].sum() * np.log(30)
    close(first.stats["log_evidence"] - second.stats["log_evidence"], change, 1e-4)
    gap = first.evaluate(rows)["log_score"] - second.evaluate(in_days)["log_score"]
    close(gap * len(rows), change, 1e-4)
    assert first.check(rows, seed=0).reliable


def test_an_event_comes_after_its_entry_within_a_period():
    rows = months("weibull", 500).with_columns(start=0.0)
    last = rows.with_columns(start=pl.col("month") - 1)
    before = rows.filter(pl.col("month") > 1).with_columns(pl.col("month") - 1, ended=False)
    whole, split = (
        lb.fit("Surv(start, month, ended) ~ x", each, "bayes-weibull").coefficients()["estimate"]
        for each in (rows, pl.concat([before, last]))
    )
    close(whole, split, 0.01)


@pytest.mark.parametrize("count", [2, 5, 9])
@pytest.mark.parametrize("model", MODELS)
def test_few_events_give_the_median_of_the_mean_life(model, count):
    fit, new = lb.fit("Surv(hours, failed) ~ x", few_events(count), model), {"x": [0.0]}
    row = fit.predict(new, loss=lb.UnitLoss(under=1, over=3)).row(0, named=True)
    assert row["std"] is None and row["risk"] is None and row["action"] > 0
    assert row["mean_lower"] < row["mean"] < row["mean_upper"]
    draws = fit.sample(20_000, seed=0, data=new)["mean"]
    assert abs((draws < row["mean"]).mean() - 0.5) < 0.03
    average = fit.means("x", new, at=[0.0])["estimate"][0]
    assert abs((draws < average).mean() - 0.5) < 0.03
    total = fit.predict(new, total=True).row(0, named=True)
    assert total["std"] is None and abs((draws < total["mean"]).mean() - 0.5) < 0.03
    assert "posterior median" in str(fit.summary())


def test_many_events_keep_the_posterior_mean():
    fit = lb.fit("Surv(hours, failed) ~ x", few_events(100), "bayes-weibull")
    row = fit.predict({"x": [0.0]}).row(0, named=True)
    close(row["mean"], fit.sample(20_000, seed=0, data={"x": [0.0]})["mean"].mean(), 0.01)
    assert row["std"] > 0
