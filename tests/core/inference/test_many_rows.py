"""The short cuts that questions take on many rows, each beside the long way round."""

from dataclasses import astuple, replace
from functools import cache

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.inference import few_draws, large_sums, remainders, sums, thinned_rows
from linbayes.model.questions import passes
from linbayes.model.scoring import held_out
from tests.support import close, numbers, same_tables, wide_table


@cache
def rows(n_rows=6000):
    data = wide_table(n_rows)
    # Twelve rows have a flag of their own, so its coefficient is far from Gaussian.
    return data.with_columns(rare=pl.int_range(n_rows) < 12, site=pl.int_range(n_rows) % 40)


def largest_gap(quick, whole):
    """In standard errors, between two tables of effects."""
    names = "estimate", "std_error", "lower", "upper"
    gaps = numbers(quick.select(names)) - numbers(whole.select(names))
    return np.abs(gaps / whole["std_error"].to_numpy()[:, None]).max()


def recorded(monkeypatch, owner, name):
    """Keep the results of a function that the product calls."""
    results, function = [], getattr(owner, name)

    def recording(*arguments):
        results.append(function(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, name, recording)
    return results


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("c ~ a + rare", "bayes-logistic", {}),
        ("k ~ a + rare", "bayes-logistic", {}),
        ("c ~ a + (1 | h)", "bayes-logistic", {"weights": "w", "weight_type": "count"}),
        ("c ~ a + (1 | site)", "bayes-logistic", {}),
        ("y ~ a + rare", "bayes-student", {}),
        ("r ~ a + rare", "bayes-ordinal", {}),
        ("vz ~ a", "bayes-gamma", {"hurdle": "~ b + rare"}),
        ("Surv(u, e) ~ a + rare", "bayes-hazard", {}),
    ],
)
def test_a_check_on_a_sample_of_the_rows_is_that_on_all(monkeypatch, formula, model, options):
    fitted = lb.fit(formula, rows(), model, **options)
    thinned = recorded(monkeypatch, thinned_rows.ThinnedRows, "of")
    functions = recorded(monkeypatch, thinned_rows.ThinnedRows, "log_likelihood")
    sampled = fitted.check(rows(), draws=600)
    assert thinned[0].sample is not None
    assert not any(hasattr(function, "func") for function in functions)  # none fell back
    backwards = fitted.check(rows().reverse(), draws=600)
    close(astuple(backwards)[2:], astuple(sampled)[2:], 0, 2e-4)
    monkeypatch.setattr(thinned_rows, "_FEW_ROWS", np.inf)
    whole = fitted.check(rows(), draws=600)
    for name in "log_evidence", "mean_shift", "sd_error":
        assert getattr(sampled, name) == pytest.approx(getattr(whole, name), abs=0.01)
    assert sampled.effective_draws == pytest.approx(whole.effective_draws, rel=0.02)


def test_a_sample_that_misses_at_the_trial_moves_is_not_used(monkeypatch):
    fitted = lb.fit("c ~ a + rare", rows(), "bayes-logistic")
    monkeypatch.setattr(thinned_rows, "_quadratic", lambda *_: lambda offsets: 0.0)
    checked = fitted.check(rows(), draws=200)
    monkeypatch.setattr(thinned_rows, "_FEW_ROWS", np.inf)
    assert checked == fitted.check(rows(), draws=200)


@pytest.mark.parametrize(
    ("formula", "model", "options", "asked"),
    [
        ("k ~ a + rare + (1 | site)", "bayes-logistic", {}, {}),
        ("r ~ a + rare", "bayes-ordinal", {}, {}),
        ("vz ~ a + (1 | site)", "bayes-gamma", {"hurdle": "~ b"}, {}),
        ("Surv(u, e) ~ a + rare", "bayes-weibull", {}, {"time": 3}),
        ("Surv(u, e) ~ a + rare", "bayes-hazard", {}, {"time": 3}),
    ],
)
def test_effects_from_few_draws_are_those_from_all(monkeypatch, formula, model, options, asked):
    fitted, data = lb.fit(formula, rows(), model, **options), rows()[:2500]
    thinned = recorded(monkeypatch, few_draws.DrawnMeans, "_loose_rows")
    quick = fitted.effects("a", data, **asked)
    assert not np.concatenate(thinned).all()
    same_tables(fitted.effects("a", data.reverse(), **asked), quick, 1e-7)
    monkeypatch.setattr(few_draws, "_FEW_ROWS", np.inf)
    assert largest_gap(quick, fitted.effects("a", data, **asked)) < 0.05


@pytest.mark.parametrize(
    ("formula", "model", "options", "asked"),
    [
        ("o ~ a + (1 | h)", "bayes-negbin", {}, {}),
        ("vz ~ a", "gamma", {"hurdle": "~ b"}, {}),
        ("log(v) ~ a + b", "bayes-linear", {}, {"units": "original"}),
        ("Surv(u, e) ~ a + b", "bayes-weibull", {}, {}),
    ],
)
def test_large_totals_are_those_of_simulating_every_row(
    monkeypatch, formula, model, options, asked
):
    fitted = lb.fit(formula, rows(), model, **options)
    monkeypatch.setattr(sums, "_FEW_ROWS", 0)
    monkeypatch.setattr(sums, "_WORK", 6e6)
    learned = recorded(monkeypatch, large_sums.LargeSums, "of")
    data = rows()[:1000].with_columns(shop=pl.int_range(1000) < 3)
    quick = fitted.predict(data, total=True, by="shop", **asked)
    assert [each.holds.tolist() for each in learned] == [
        [True]
    ]  # the shop of three rows is not tried
    monkeypatch.setattr(sums, "_FEW_ROWS", np.inf)
    whole = fitted.predict(data, total=True, by="shop", **asked)
    sd, of_mean = whole["std"][0], (whole["mean_upper"] - whole["mean_lower"])[0] / 4
    close(quick["mean"], whole["mean"])
    close(quick["std"], whole["std"], 0.06)
    for name in "lower", "upper":
        assert quick[name][0] == pytest.approx(whole[name][0], abs=0.15 * sd)
        name = f"mean_{name}"
        assert quick[name][0] == pytest.approx(whole[name][0], abs=0.15 * of_mean)


@pytest.mark.parametrize(
    ("formula", "model", "options", "column", "asked"),
    [
        ("c ~ a + g + (1 | h)", "bayes-logistic", {}, "g", {}),
        ("c ~ a + g + (1 | h)", "bayes-logistic", {}, "a", {"groups": "known"}),
        ("k ~ a + rare", "bayes-logistic", {}, "rare", {"by": "c"}),
        (
            "o ~ log(v) + g + rare",
            "bayes-negbin",
            {"weights": "w", "weight_type": "count"},
            "v",
            {},
        ),
        ("log(v) ~ a + (1 | h)", "bayes-linear", {}, "a", {"units": "original"}),
        ("r ~ a + (1 | h)", "bayes-ordinal", {}, "a", {}),
        ("vz ~ a + (1 | h)", "bayes-gamma", {"hurdle": "~ b"}, "b", {}),
        ("Surv(u, e) ~ a + g + (1 | h)", "bayes-weibull", {}, "g", {"ratio": True}),
    ],
)
def test_a_sampled_remainder_is_that_of_all(monkeypatch, formula, model, options, column, asked):
    fitted, data = lb.fit(formula, rows(), model, **options), rows()[:3000]
    monkeypatch.setattr(passes, "_FEW_ROWS", 0)
    monkeypatch.setattr("linbayes.core.inference.averages._DRAWS", ((np.inf, 512),))
    factors = recorded(monkeypatch, remainders.Bending, "factors")
    quick = fitted.effects(column, data, **asked)
    assert np.count_nonzero(np.concatenate(factors)) < len(data) / 2
    same_tables(fitted.effects(column, data.reverse(), **asked), quick, 1e-7)
    monkeypatch.setattr(passes, "_FEW_ROWS", np.inf)
    assert largest_gap(quick, fitted.effects(column, data, **asked)) < 0.04


def test_many_settings_sample_their_remainder_from_fewer_rows(monkeypatch):
    data = rows()[:1500].with_columns(m=pl.format("m{}", pl.int_range(1500) % 24))
    fitted = lb.fit("k ~ a + m", data, "bayes-logistic")
    monkeypatch.setattr("linbayes.core.inference.averages._DRAWS", ((np.inf, 512),))
    factors = recorded(monkeypatch, remainders.Bending, "factors")
    quick = fitted.effects("m", data)
    assert np.count_nonzero(np.concatenate(factors)) < len(data) / 2
    monkeypatch.setattr(passes, "_FEW_ROWS", np.inf)
    assert largest_gap(quick, fitted.effects("m", data)) < 0.04


def test_a_sampled_slope_is_the_same_in_blocks_of_any_size(monkeypatch):
    fitted = lb.fit("k ~ a + b", rows(), "bayes-logistic")
    whole = fitted.effects("a", rows())
    monkeypatch.setattr("linbayes.formula.design._BLOCK_CELLS", 8000)
    same_tables(fitted.effects("a", rows()), whole, 1e-8)


def test_the_small_grid_gives_the_probabilities_of_the_whole_one():
    formula = "vz ~ a + b + g + (1 | site)"
    state = lb.fit(formula, rows(), "bayes-gamma", hurdle="~ b", errors="classical")._state
    (chunk,) = state.table(rows()[:200]).chunks(state.design.predictors)
    (quick,) = state.fit.predictives(state.design.encode(chunk))
    whole = replace(quick, is_well_known=False)
    assert quick._fits_small_grid.any()
    for probability in 0.5, 0.975, 1 - 1e-6:
        ends = quick.quantile(probability)
        close(ends, whole.quantile(probability), 2e-4)
        close(quick.cdf_and_sf(ends), whole.cdf_and_sf(ends), 1e-3)
        close(quick.partial_expectations(ends)[0], whole.partial_expectations(ends)[0], 1e-4)


@pytest.mark.parametrize(
    ("model", "options"),
    [("bayes-gamma", {}), ("bayes-gamma", {"hurdle": "~ 1"}), ("bayes-poisson", {"zeros": "~ 1"})],
)
def test_rows_that_deny_their_family_are_drawn_about_the_models_mean(model, options):
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    y = np.exp(3 + 0.7 * x + 0.5 * rng.standard_t(8, 4000))
    y = rng.poisson(y) if "zeros" in options else y
    data = pl.DataFrame({"x": x, "y": y * (rng.random(4000) > 0.2 * bool(options))})
    fitted = lb.fit("y ~ x", data, model, **options)
    assert fitted._state.fit.is_widened
    draws = fitted.sample(400, 0, data=data, responses=True)
    assert draws["response"].mean() == pytest.approx(draws["mean"].mean(), rel=0.004)


def test_a_total_that_is_far_from_gaussian_is_simulated_row_by_row(monkeypatch):
    monkeypatch.setattr(sums, "_FEW_ROWS", 0)
    monkeypatch.setattr(sums, "_WORK", 1e6)
    learned = recorded(monkeypatch, large_sums.LargeSums, "of")
    data = rows()[:1000]
    lb.fit("m ~ b + (1 | h)", data, "bayes-poisson").predict(data.drop("h"), total=True)
    lb.fit("y ~ a", data, "bayes-student", df=2.1).predict(data, total=True)
    lb.fit("m ~ a", data, "poisson").predict(data.with_columns(a=-18.0), total=True)
    assert [sums.holds.any() for sums in learned] == [False] * 3


def test_a_few_folds_of_many_rows_score_as_thirty_do(monkeypatch):
    monkeypatch.setattr(held_out, "_MOST_SORTED", 1000)
    fitted = lb.fit("r ~ a + b", rows(), "ordinal")
    fits = recorded(monkeypatch, held_out, "refitted")
    few = fitted.validate(rows())
    assert len(fits) == 5
    monkeypatch.setattr(held_out, "_MOST_PESSIMISM", 0.0)
    many = fitted.validate(rows())
    assert len(fits) == 5 + 30 + 10
    for name in "log_loss", "auc":
        assert few[name] == pytest.approx(many[name], abs=0.002)


def test_best_draws_the_baselines_of_its_own_options_strata():
    data = rows(600).with_columns(ward=pl.int_range(600) % 30)
    fitted = lb.fit("Surv(u, e) ~ a + strata(ward)", data, "cox")
    pair = fitted.best({"a": [0.0], "ward": [7, 21]}, time=2).sort("ward")
    logs = np.log(-np.log(pair.select("estimate", "lower", "upper").to_numpy()))
    gap, sds = logs[0, 0] - logs[1, 0], (logs[:, 1] - logs[:, 2]) / (2 * 1.96)
    draws = np.random.default_rng(0).normal(gap, np.hypot(*sds), 10**5)
    assert 0.02 < pair["p_best"][0] < 0.98
    assert pair["p_best"][0] == pytest.approx((draws < 0).mean(), abs=0.03)
