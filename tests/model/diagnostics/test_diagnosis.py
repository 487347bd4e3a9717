"""`diagnose` finds each planted fault, its remedy mends it, and sound models pass."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from linbayes.core.inference.residual_tests import Residuals
from tests.references import false_alarms
from tests.support import (
    CENSORED,
    MODELS,
    close,
    formula_for,
    same_tables,
    shared,
    table,
    with_bounds,
)

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def faults(formula, data, model="auto", **options):
    found = lb.fit(formula, data, model, **options).diagnose(data)
    assert (found["passed"] == found["remedy"].is_null()).all()
    return dict(found.filter(~pl.col("passed"))["check", "remedy"].rows())


def test_the_remedies_for_the_motorcycle():
    data = shared("real/mcycle.csv")
    assert faults("accel ~ times", data)["curve"] == "s(times)"
    assert faults("accel ~ s(times)", data)["uneven noise"] == 'noise="~ s(times)"'
    assert faults("accel ~ s(times)", data, noise="~ s(times)") == {}


def test_overdispersion_and_groups_in_real_rows():
    quine, sleep = shared("structured/quine.csv"), shared("structured/sleepstudy.csv")
    assert (
        faults("Days ~ Eth + Sex + Age + Lrn", quine, "poisson")["overdispersion"]
        == 'model="negbin"'
    )
    assert faults("Days ~ Eth + Sex + Age + Lrn", quine, "negbin") == {}
    assert faults("Reaction ~ Days", sleep)["groups"] == "(1 | Subject)"
    assert "overdispersion" in faults("cbind(ill, well) ~ period", shared("structured/cbpp.csv"))


def test_planted_faults():
    data, rng = table(400)["a", "b", "y", "m", "g"], np.random.default_rng(9)
    heavy = data.with_columns(y=pl.col("a") + rng.standard_t(3, 400))
    assert faults("y ~ a", heavy) == {"heavy tails": 'model="bayes-student"'}
    assert faults("y ~ a", heavy, "bayes-student") == {}
    wild = data.with_columns(pl.col("a") + 12 * (pl.int_range(400) == 4))
    found = lb.fit("y ~ a + b + g", wild, "ols").diagnose(wild).filter(check="influence")
    assert "turns on row 5:" in found["finding"][0]
    bent = data.with_columns(c=pl.col("a") ** 2 + pl.col("a") + rng.logistic(size=400) > 1)
    assert faults("c ~ a", bent, "logistic")["curve"] == "s(a)"
    assert "calibration" in faults("c ~ a", bent, "lda")
    rarer = table(2000, 1).filter((pl.col("c") == "no") | (pl.col("w") == 0))["a", "b", "c"]
    found = lb.fit("c ~ a + b", table(2000)).diagnose(rarer)
    assert found.filter(~pl.col("passed"))["check"].to_list() == ["calibration"]


@pytest.mark.calibration
@pytest.mark.parametrize(
    "model",
    ["bayes-linear", "ols", "bayes-logistic", "poisson", "bayes-negbin", "gamma", "bayes-student"],
)
def test_a_sound_model_is_seldom_faulted(model):
    assert false_alarms(model, 80, 100, np.random.default_rng(0)) < 0.1


def test_a_misfit_too_small_to_matter_is_no_finding():
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=1_000_000), rng.integers(0, 20, 1_000_000)
    y = (
        x
        + 0.03 * x**2
        + 0.05 * rng.normal(size=20)[g]
        + np.exp(0.03 * x) * rng.standard_t(30, len(x))
    )
    data = pl.DataFrame({"x": x, "y": y, "g": g}).with_columns(g=pl.format("g{}", "g"))
    assert faults("y ~ x", data) == {}
    assert "curve" in faults("y ~ x", data.with_columns(pl.col("y") + 0.2 * pl.col("x") ** 2))


@pytest.mark.parametrize("model", MODELS)
def test_weights_are_counts_in_every_model(model):
    data = table()["a", "b", "y", "c", "m", "o", "v", "w", "h", "s"]
    repeated, formula = data[np.repeat(np.arange(150), data["w"])], formula_for(model, "a")
    found = lb.fit(formula, data, model, weights="w", weight_type="count").diagnose(data)
    assert found.height >= 3
    same_tables(found, lb.fit(formula, repeated, model).diagnose(repeated), 1e-4)


@pytest.mark.parametrize("model", CENSORED)
def test_weights_are_counts_with_censored_rows(model):
    data = with_bounds(table()).drop("y", "v", "m", "o", "s")
    repeated, formula = data[np.repeat(np.arange(150), data["w"])], formula_for(model, "a")
    found = lb.fit(formula, data, model, weights="w", weight_type="count").diagnose(data)
    assert found.height >= 2
    same_tables(found, lb.fit(formula, repeated, model).diagnose(repeated), 1e-4)


def test_the_kurtosis_test_is_scipys():
    z = np.random.default_rng(0).standard_t(9, 200)
    expected = *stats.kurtosistest(z, alternative="greater"), stats.kurtosis(z)
    test, excess = Residuals(z, np.ones(200), np.ones(200)).kurtosis()
    close([test.statistic, test.p_value, excess], expected)
