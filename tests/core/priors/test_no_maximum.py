"""Likelihoods with no maximum, heavy censoring and aliased columns, under the default priors."""

import warnings

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from linbayes.core.methods import latent_prior
from tests.rates import assert_covers
from tests.support import (
    CENSORED,
    GAUSSIAN_CLASSIFIERS,
    MODELS,
    SEVERAL,
    close,
    formula_for,
    same_tables,
    wide_table,
)

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def holds(model, term, truth):
    row = model.coefficients().row(by_predicate=pl.col("term") == term, named=True)
    return row["lower"] <= truth <= row["upper"]


def below_a_limit(y, limit):
    return {"lo": np.where(y < limit, -np.inf, y), "hi": np.maximum(y, limit)}


@pytest.mark.calibration
def test_a_slope_is_covered_when_most_rows_are_below_a_limit():
    rng, held = np.random.default_rng(0), []
    for _ in range(250):
        x = rng.normal(size=120)
        data = below_a_limit(50 + 6 * x + rng.normal(0, 4, 120), 58) | {"x": x}
        held.append(holds(lb.fit("between(lo, hi) ~ x", data), "x", 6))
    assert_covers(held)


def test_the_size_of_a_censored_response_is_that_of_the_uncensored_one(monkeypatch):
    y, sizes, summarise = (
        np.random.default_rng(0).normal(7, 3, 1000),
        [],
        latent_prior.summarise_response,
    )

    def watched(*arguments):
        sizes.append((summary := summarise(*arguments)).size)
        return summary

    monkeypatch.setattr(latent_prior, "summarise_response", watched)
    lb.fit("between(lo, hi) ~ 1", below_a_limit(y, 11))
    rows = stats.CensoredData.left_censored(np.maximum(y, 11), y < 11)
    close(sizes, [stats.norm.fit(rows)[1]], 0.01)


@pytest.mark.parametrize("model", ["bayes-weibull", "bayes-lognormal"])
@pytest.mark.parametrize("n_events", [1, 2, 4])
def test_few_events_give_a_fit_that_no_unit_changes(model, n_events):
    rng = np.random.default_rng(n_events)
    time, x = rng.exponential(size=80), rng.integers(2, size=80)
    end = np.sort(time)[n_events - 1 : n_events + 1].mean()
    days, hours = (
        lb.fit(
            "Surv(t, e) ~ x", {"t": unit * np.minimum(time, end), "e": time < end, "x": x}, model
        )
        for unit in (1, 24)
    )
    same_tables(hours.coefficients()[1:], days.coefficients()[1:], 1e-4)
    alive = days.predict({"x": [0, 1]}, times=[end]).select(pl.col("^p_after_[0-9.]*$"))
    close(alive.to_numpy().mean(), 1 - n_events / 80, 0, 0.02)


@pytest.mark.parametrize("model", ["bayes-poisson", "bayes-negbin"])
@pytest.mark.parametrize("n", [100, 1000])
def test_a_hurdle_with_no_count_above_one_predicts_the_share_of_ones(model, n):
    rng = np.random.default_rng(n)
    data = {"x": rng.normal(size=n), "k": rng.binomial(1, 0.3, n)}
    means = lb.fit("k ~ x", data, model, hurdle="~ 1").predict({"x": [-1, 0, 1]})["mean"]
    close(means, [data["k"].mean()] * 3, 0.1)


@pytest.mark.parametrize("model", ["bayes-poisson", "bayes-negbin", "bayes-tweedie"])
@pytest.mark.parametrize("terms", ["flag", "C(flag)", "dose", "a * b * c"])
def test_rows_that_are_all_zero_are_predicted_to_be_nearly_so(model, terms):
    """Had the 12 rows a mean of 0.5, they would all be zero once in a hundred tries."""
    rng, flag = np.random.default_rng(0), np.arange(600) < 12
    cells = np.where(flag, 7, rng.integers(7, size=600))
    data = pl.DataFrame({name: cells >> at & 1 > 0 for at, name in enumerate("abc")}).with_columns(
        flag=flag * 1.0,
        dose=flag * rng.uniform(50, 150, 600),
        k=rng.poisson(rng.gamma(3, 1, 600)) * ~flag,
    )
    assert 0.01 < lb.fit(f"k ~ {terms}", data, model).predict(data[:12])["mean"].mean() < 0.5


@pytest.mark.parametrize("model", ["bayes-poisson", "bayes-gamma", "bayes-lognormal"])
def test_more_columns_than_rows_under_a_log_link_learn_one_scale(model, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(130, 60))
    data = pl.DataFrame(x).with_columns(y=1 + rng.poisson(3 * np.exp(x[:, 0] / 2)))
    lb.fit("y ~ .", data[:30], model).save(tmp_path / "wide.json")
    fitted = lb.load(tmp_path / "wide.json")
    new, y = fitted.predict(data[30:]), data["y"][30:]
    close(new["mean"].mean(), y.mean(), 0.3)
    assert 0.85 < ((new["lower"] <= y) & (y <= new["upper"])).mean() < 1
    assert "Prior: shrink" in fitted.summary()


DATA = wide_table().with_columns(twin=2 * pl.col("a") + 1)


def named_as_dependent(formula, data, model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lb.fit(formula, data, model, **options)
    texts = [str(own.message) for own in caught if own.category is lb.RankWarning]
    return [text.split("dependent: ")[1].split(". ")[0] for text in texts]


@pytest.mark.parametrize("model", [m for m in MODELS + CENSORED if m not in GAUSSIAN_CLASSIFIERS])
def test_every_model_names_aliased_columns(model):
    assert named_as_dependent(formula_for(model, "a + b + twin"), DATA, model) == ["a and twin"]
    assert named_as_dependent(formula_for(model, "a + b + g"), DATA, model) == []


@pytest.mark.parametrize("name", SEVERAL)
def test_models_of_several_predictors_name_aliased_columns(name):
    response, more, model, options = SEVERAL[name]
    formula = f"{response} ~ a + twin{more}"
    assert named_as_dependent(formula, DATA, model, **options) == ["a and twin"]


@pytest.mark.parametrize(
    ("formula", "model", "option"),
    [("y ~ b", "bayes-linear", "noise"), ("mz ~ b", "bayes-poisson", "hurdle")],
)
def test_a_further_formula_names_its_aliased_columns(formula, model, option):
    named = named_as_dependent(formula, DATA, model, **{option: "~ a + twin"})
    assert named == [f"{option}: a and {option}: twin"]


@pytest.mark.parametrize("model", ["bayes-linear", "bayes-poisson", "bayes-logistic"])
def test_a_number_that_a_large_category_determines_is_named(model):
    rng, shop = np.random.default_rng(0), np.arange(3000) % 600
    data = {
        "shop": shop.astype(str),
        "area": rng.normal(size=600)[shop],
        "x": rng.normal(size=3000),
    }
    data["y"] = rng.integers(2, size=3000)
    (named,) = named_as_dependent("y ~ area + shop + x", data, model)
    assert named.startswith("area") and "x" not in named
