import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm

import linbayes as lb
from tests.references import digits, nist_formula
from tests.support import (
    BAMBOO,
    cases,
    close,
    r_cases,
    regression,
    shared,
    table,
)


@pytest.mark.parametrize("case", cases("nist/certified.json", lambda sets: list(sets.values())))
def test_nist_certified_values(case):
    model = lb.fit(nist_formula(case), shared("nist") / case["file"], "ols")
    found = model.coefficients()
    assert digits(found["estimate"], case["coef"]) >= 13
    assert digits(found["std_error"], case["stderr"]) >= 12.5
    assert digits([model.stats["sigma"]], [case["residual_sd"]]) >= 13
    assert digits([model.stats["r_squared"]], [case["r_squared"]]) >= 12


@pytest.mark.parametrize(
    "case", cases("nist/certified.json", lambda sets: [sets["filip"], sets["wampler5"]])
)
def test_hard_problems_keep_their_digits_on_many_rows(case):
    data = pl.concat(
        [pl.read_csv(shared("nist") / case["file"], schema={"y": pl.Float64, "x": pl.Float64})]
        * 3000
    )
    assert (
        digits(lb.fit(nist_formula(case), data, "ols").coefficients()["estimate"], case["coef"])
        >= 13
    )


@pytest.mark.parametrize("case", r_cases("lm"))
def test_r_lm(case):
    path, expected = shared("real") / case["file"], case["result"]
    model = lb.fit(case["formula"], path, "ols", loo=True)
    close(model.coefficients()["estimate"], list(expected["coef"].values()), 1e-10)
    close(model.coefficients()["std_error"], list(expected["stderr"].values()), 1e-10)
    for ours, theirs in [
        ("sigma",) * 2,
        ("df_residual",) * 2,
        ("r_squared",) * 2,
        ("log_likelihood", "loglik"),
        ("press",) * 2,
    ]:
        close(model.stats[ours], expected[theirs], 1e-11)
    predicted = model.predict(path).head(5)
    for ours, theirs in [("mean", "fit"), ("lower",) * 2, ("upper",) * 2]:
        close(predicted[ours], expected["prediction"][theirs], 1e-10)


def test_bamboo_by_season():
    data = pl.read_csv(BAMBOO)
    expected = {
        False: [
            10.1611827957,
            -0.3122311828,
            0.1607526882,
            -0.0954301075,
            0.3521428571,
            0.6967850447,
        ],
        True: [
            8.4975652842,
            -0.6939516129,
            0.2586021505,
            -0.1180107527,
            0.3192857143,
            0.4014642685,
        ],
    }
    joint = lb.fit("intake ~ (sex + age + weight + month) * I(month > 6)", data, "ols")
    for late, values in expected.items():
        half = data.filter((pl.col("month") > 6) == late)
        model = lb.fit("intake ~ sex + age + weight + month", half, "ols")
        close([*model.coefficients()["estimate"], model.stats["sigma"]], values, 0, 1e-10)
        close(joint.predict(half)["mean"], model.predict(half)["mean"], 1e-12)


@pytest.mark.parametrize("intercept", [True, False])
def test_precision_weights_match_statsmodels(intercept):
    x, y = regression(40, 3)
    weight = np.random.default_rng(1).uniform(0.01, 0.2, 40)
    ours = lb.LinearRegression(weight_type="precision", fit_intercept=intercept).fit(x, y, weight)
    design = sm.add_constant(x) if intercept else x
    theirs = sm.WLS(y, design, weight).fit()
    found, stats = ours.coefficients(0.9), ours.stats_
    close(found["p_value"], theirs.pvalues, 1e-8)
    close(found["lower", "upper"], theirs.conf_int(0.1))
    close(ours.covariance_, theirs.cov_params())
    close(ours.predict_interval(x, noise=False), theirs.get_prediction().conf_int())
    names = [
        "r_squared",
        "adj_r_squared",
        "f_statistic",
        "f_p_value",
        "log_likelihood",
        "aic",
        "bic",
    ]
    extra = [2, np.log(40)]  # statsmodels doesn't count the noise as a parameter
    expected = [
        theirs.rsquared,
        theirs.rsquared_adj,
        theirs.fvalue,
        theirs.f_pvalue,
        theirs.llf,
        theirs.aic + extra[0],
        theirs.bic + extra[1],
    ]
    close([stats[name] for name in names], expected, 1e-8)


def test_dependent_columns_keep_inference_for_the_others():
    x, y = regression(30, 3)
    with pytest.warns(lb.RankWarning, match="x0 and x3"):
        model = lb.LinearRegression().fit(np.column_stack([x, x[:, 0]]), y)
    plain = lb.LinearRegression().fit(x, y)
    close(model.coef_[[0, 3]], [plain.coef_[0] / 2] * 2)
    close(
        model.coefficients()["std_error"],
        plain.coefficients()["std_error"].to_numpy()[[0, 1, 2, 3, 1]] * [1, np.nan, 1, 1, np.nan],
    )
    close(model.predict_interval([[1, 0, 0, 1]]), plain.predict_interval([[1, 0, 0]]))
    assert np.isnan(model.predict_interval([[1, 0, 0, 2]])).all()


@pytest.mark.parametrize(
    "make",
    [
        lb.LinearRegression,
        lb.Ridge,
        lambda: lb.Lasso(alpha=0.1),
        lambda: lb.Lasso(alpha="cv"),
        lb.BayesianLinearRegression,
    ],
)
def test_several_responses_equal_separate_fits(make):
    x, y = regression(40, 3)
    both = np.column_stack([y, 100 * regression(40, 3, 1)[1] + y])
    joint = make().fit(x, both)
    for at in range(2):
        alone = make().fit(x, both[:, at])
        close(joint.predict(x)[:, at], alone.predict(x))
        if hasattr(alone, "predict_interval"):
            close(joint.predict_interval(x)[:, at], alone.predict_interval(x), 1e-8)


@pytest.mark.parametrize("model", ["ols", "ridge", "lasso", "bayes-linear"])
def test_r_squared_is_centred_where_the_terms_span_a_constant(model):
    data = table().with_columns(pl.col("y") + 50)
    for terms, centred in (("0 + g + a", True), ("0 + a", False)):
        found = lb.fit(f"y ~ {terms}", data, model)
        misses = (found.predict(data)["mean"] - data["y"]) ** 2
        total = ((data["y"] - centred * data["y"].mean()) ** 2).sum()
        close(found.stats["r_squared"], 1 - misses.sum() / total)
        assert ("uncentred" not in found.summary()) == found.stats["r_squared_centred"] == centred


@pytest.mark.parametrize(
    ("formula", "model", "names"),
    [
        ("y ~ g + a", "ols", ["adj_r_squared", "f_statistic", "f_p_value"]),
        ("c ~ g + a", "logistic", ["pseudo_r_squared", "lr_df", "lr_p_value"]),
    ],
)
def test_tests_against_a_constant_do_not_depend_on_how_it_is_coded(formula, model, names):
    found, expected = (lb.fit(f, table(), model).stats for f in (f"{formula} - 1", formula))
    close([found[name] for name in names], [expected[name] for name in names], 1e-7)


def test_columns_in_very_different_units():
    close(
        lb.fit("y ~ x1 + x2", shared("faults/column_units.csv"), "ols")
        .coefficients()["estimate"]
        .to_numpy()[1:],
        [1.002598e-5, 200.1272],
        1e-6,
    )


def test_a_column_of_timestamps():
    close(
        lb.fit("y ~ x1", shared("faults/timestamps.csv"), "ols")
        .coefficients()["estimate"]
        .to_numpy()[1],
        8.335497e-4,
        1e-6,
    )


def test_a_row_of_weight_zero_gives_no_degree_of_freedom():
    model = lb.fit(
        "y ~ x1", shared("faults/zero_weights.csv"), "ols", weights="w", weight_type="count"
    )
    close(model.coefficients()["std_error"][1], 0.278135, 1e-5)
    assert model.stats["df_residual"] == 18


@pytest.mark.parametrize("model", ["ols", "bayes-linear"])
def test_weights_that_total_one_are_too_few_counts_and_good_precisions(model):
    with pytest.warns(lb.DataWarning, match="total 1 row"):
        counted = lb.fit(
            "y ~ x1 + x2",
            shared("faults/unit_total_weights.csv"),
            model,
            weights="w",
            weight_type="count",
        )
    assert counted.coefficients()["std_error"].is_null().all()
    precise = lb.fit(
        "y ~ x1 + x2",
        shared("faults/unit_total_weights.csv"),
        model,
        weights="w",
        weight_type="precision",
    )
    close(
        precise.coefficients()["estimate"].to_numpy()[1:],
        [0.9588, -1.0622],
        1e-4 if model == "ols" else 0.02,
    )


def test_a_dummy_for_every_level_is_named():
    with pytest.warns(lb.RankWarning, match="x1, x2 and x3"):
        model = lb.fit("y ~ x1 + x2 + x3", shared("faults/all_dummies.csv"), "ols")
    assert model.coefficients()["p_value"].is_null().all()


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("name", ["ols", "bayes-linear"])
def test_a_constant_response_is_fitted_exactly(name):
    model = lb.fit("y ~ x1 + x2", shared("faults/constant_response.csv"), name)
    assert model.coefficients()["estimate"].to_numpy().tolist() == [0.1, 0, 0]
    assert (model.predict(shared("faults/constant_response.csv"))["mean"] == 0.1).all()
    assert model.stats["r_squared"] is None
    assert name != "ols" or model.coefficients()["p_value"].is_null().all()
