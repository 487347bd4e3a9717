"""Ordinary calls that could give a wrong number in silence, each with its right value."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import stats

import linbayes as lb
from tests.support import close, no_warnings, run, same_tables, shared, table

DATA = table()
DAYS = DATA.with_columns(day=pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(150)))


def test_prediction_uses_the_rows_precisions():
    cars = pl.read_csv(shared("real/mtcars.csv")).with_columns(w=1 / pl.col("wt") ** 2)
    model = lb.fit("mpg ~ wt", cars, "ols", weights="w", weight_type="precision")
    with no_warnings():
        found = model.predict({"wt": [4, 4, 4], "w": [1 / 16, None, 0]})
    close(found["lower", "upper"].row(0), [5.9518, 23.8613], 1e-5)
    assert found["lower"].null_count() == 2 and found["mean_lower"].null_count() == 0
    for method in (model.predict, model.evaluate):
        with pytest.warns(lb.DataWarning, match="no column w.*weight 1"):
            method(cars.drop("w"))
    inside = model.predict(cars, level=0.5).select(
        (pl.col("lower") < cars["mpg"]) & (cars["mpg"] < pl.col("upper"))
    )
    close(inside.mean().item(), model.evaluate(cars, level=0.5)["coverage"])


@pytest.mark.parametrize(
    ("values", "options", "kind"),
    [
        ((1.2, 3.4), {}, "bayes-linear"),
        ((1, 2.5), {}, "bayes-linear"),
        ((1.0, 3.0), {}, "bayes-logistic"),
        ((0, 1), {"sigma": 1}, "bayes-linear"),
        ((0, 1), {"prior": "shrink"}, "bayes-logistic"),
        ((0, 1), {"prior": lb.Prior({"a": (0, 1)})}, "bayes-logistic"),
        ((1.2, 3.4), {"event": 1.2}, "bayes-logistic"),
        ((1.2, 3.4), {"method": "ep"}, "bayes-logistic"),
    ],
)
def test_auto_with_two_values(values, options, kind):
    data = DATA.with_columns(z=np.where(DATA["y"] > 0, *values))
    assert lb.fit("z ~ a", data, **options).kind == kind


@pytest.mark.parametrize("named", ["polyps", "Intercept"])
@pytest.mark.parametrize("response", ["y", "c"])
def test_a_prior_leaves_powers_centred(named, response):
    data = DATA.with_columns(year=2000 + 8 * pl.col("a"), polyps="b")
    # A raw intercept, at the year 0, is pinned only by a prior that is as vague as this.
    prior = lb.Prior({named: (0, 1e22 if named == "Intercept" else 1e3)})
    found = lb.fit(f"{response} ~ poly(year, 6) + polyps", data, prior=prior).predict(data)
    expected = lb.fit(f"{response} ~ poly(a, 6) + b", data, prior=lb.Prior({"b": (0, 1e3)}))
    same_tables(found, expected.predict(data), 1e-8 if named == "polyps" else 0.01)


def test_an_argument_given_twice(tmp_path):
    model = lb.fit("y ~ a", DATA)
    model.save(tmp_path / "m.json")
    assert (
        "--level was given twice"
        in run("summary", tmp_path / "m.json", "--level", 0.5, "--level", 0.9).stderr
    )


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ('I(day >= "2024-03-01")', pl.col("day") >= date(2024, 3, 1)),
        ("I('2024-03-01T12:00' < day)", pl.col("day") > date(2024, 3, 1)),
        ('I(day == "2024-03-01")', pl.col("day") == date(2024, 3, 1)),
        ('I(day - "2024-03-01")', pl.int_range(150) - 60),
    ],
)
@pytest.mark.parametrize("from_file", [False, True])
def test_a_date_column_meets_a_quoted_date(term, expected, from_file, tmp_path):
    DAYS.write_csv(path := tmp_path / "days.csv")
    found = lb.fit(f"y ~ {term}", path if from_file else DAYS, "ols").coefficients()
    plain = lb.fit("y ~ z", DAYS.with_columns(z=expected), "ols").coefficients()
    close(found["estimate"], plain["estimate"])


@pytest.mark.parametrize(
    "term",
    [
        "I(day >= 2024-03-01)",
        "I(2024/3/1 < day)",
        "I(day > 01/03/2024)",
        "I(day >= 2024-03)",
        "I(day - 2024-03-01)",
        'I(day >= "01/03/2024")',
        'I(a >= "2024-03-01")',
    ],
)
def test_a_date_that_would_be_misread_is_refused(term):
    with pytest.raises(lb.InputError, match='"2024-03-01"'):
        lb.fit(f"y ~ {term}", DAYS)


def test_a_year_beside_a_date_gets_a_warning_and_a_count_of_days_does_not():
    with pytest.warns(lb.DataWarning, match="2024 counts days"):
        lb.fit("y ~ I(day >= 2024)", DAYS)
    with no_warnings():
        lb.fit("y ~ I(day >= 19783) + I((day - 19783) / 7)", DAYS)


def test_compare_adds_the_jacobian():
    data = DATA.with_columns(y=(pl.col("y") / 6).exp()).filter(pl.col("w") > 0)
    formulas = ["y ~ a", "log(y) ~ a", "I(-3 * y + 1) ~ a", "I(y ** 0.5) ~ a"]
    found = lb.compare(formulas, data, "ols", weights="w", weight_type="count")
    logs = lb.fit("log(y) ~ a", data, "ols", weights="w", weight_type="count")
    median, sd = logs.predict(data)["mean"].exp(), np.sqrt(logs.stats["ml_variance"])
    close(
        found["aic"][1],
        6 - 2 * data["w"].to_numpy() @ stats.lognorm.logpdf(data["y"], sd, 0, median),
    )
    close(found["aic", "bic", "loo_log_score"].row(2), found["aic", "bic", "loo_log_score"].row(0))
    assert found["loo_rmse"].is_null().all() and found["aic"].arg_min() == 1

    found = lb.compare(formulas, data)
    alone = lb.fit("log(y) ~ a", data).stats["log_evidence"]
    close(found["log_evidence"][1], alone - data["y"].log().sum())
    close(found["probability"][2], found["probability"][0])
    close(
        lb.compare(formulas, data.with_columns(pl.col("y") * 1e6))["probability"],
        found["probability"],
        1e-7,
    )


@pytest.mark.parametrize("other", ["w ~ a", "abs(y) ~ a", "I(y * (y > 0)) ~ a"])
def test_responses_that_no_jacobian_joins_get_no_scores(other):
    found = lb.compare(["y ~ a", other], DATA, "ols")
    assert found["aic", "bic", "loo_log_score"].null_count().row(0) == (2, 2, 2)
    assert "responses differ" in found["note"][0]


@pytest.mark.parametrize("model", ["ols", "ridge", "lasso", "bayes-linear"])
def test_r_squared_is_centred_where_the_terms_span_a_constant(model):
    data = DATA.with_columns(pl.col("y") + 50)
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
    found, expected = (lb.fit(f, DATA, model).stats for f in (f"{formula} - 1", formula))
    close([found[name] for name in names], [expected[name] for name in names], 1e-7)


@pytest.mark.parametrize("model", ["lda", "qda", "gaussian"])
@pytest.mark.parametrize("tiny", [1e-200, 1e-160, 5e-324])
def test_a_column_that_is_constant_but_for_a_speck(model, tiny):
    data = DATA.with_columns(z=pl.when(pl.int_range(150) == 3).then(tiny).otherwise(0.0))
    with pytest.warns(lb.RankWarning, match="no use to the classifier: z"):
        found = lb.fit(
            "c ~ a + z", data, model, **({"covariance": "diagonal"} if model == "gaussian" else {})
        )
    expected = lb.fit("c ~ a", data, "qda" if model == "gaussian" else model).predict(data)
    same_tables(found.predict(data), expected)


@pytest.mark.parametrize("wild", [1e12, -1e12, 1e8, -1e14])
@pytest.mark.parametrize("options", [{}, {"C": 1e6}, {"C": 1e6, "l1_ratio": 1.0}])
def test_one_wild_value_is_no_separation(wild, options):
    x, y = DATA["a", "b"].to_numpy().copy(), (DATA["c"] == "yes").to_numpy()
    x[0, 0] = wild
    # On its class's side the row says nothing. On the other, it holds the slope at nil.
    agrees = (wild > 0) == y[0]
    peer = sm.Logit(y[1:], sm.add_constant(x[1:, 1 - agrees :])).fit(disp=0)
    found = lb.fit("y ~ a + b", {"a": x[:, 0], "b": x[:, 1], "y": y}, "logistic", **options)
    close(
        found.coefficients()["estimate"],
        peer.params if agrees else np.insert(peer.params, 1, 0),
        0,
        1e-5,
    )


def test_separation_is_still_found_beside_a_wild_value():
    data = DATA.with_columns(a=pl.when(pl.int_range(150) == 0).then(1e12).otherwise("a"))
    with pytest.raises(lb.SeparationError, match="by a,"):
        lb.fit("I(a > 0) ~ a + b", data, "logistic")


@pytest.mark.parametrize("first", [np.int64(1), np.uint8(1), np.float32(1), np.True_, 1])
@pytest.mark.parametrize("form", [list, tuple, lambda cells: np.array(cells, dtype=object)])
def test_mixed_number_types_in_a_column(first, form):
    x, y = [first, 2.5, np.int8(4), np.float64(5.1)], [3, 6, 9, 11.2]
    for data in ({"x": form(x), "y": y}, [{"x": a, "y": b} for a, b in zip(x, y, strict=True)]):
        close(lb.fit("y ~ x", data, "ols").coefficients()["estimate"], [1, 2])


def test_estimators_read_the_names_of_a_dask_frame():
    import dask.dataframe as dd

    frame = dd.from_pandas(DATA["a", "b", "y"].to_pandas(), 3)
    model = lb.LinearRegression().fit(frame[["a", "b"]], frame["y"].to_dask_array(lengths=True))
    assert list(model.feature_names_in_) == ["a", "b"]
    with pytest.raises(lb.InputError, match="same order"):
        model.predict(frame[["b", "a"]])


@pytest.mark.parametrize("law", ["normal", "uniform", "exponential", "lognormal", "logistic"])
@pytest.mark.parametrize(("n_train", "n_new"), [(30, 30), (200, 1), (200, 200), (200, 20_000)])
def test_rows_like_the_training_rows_get_no_warning(law, n_train, n_new):
    rng = np.random.default_rng(0)
    for _ in range(10):
        x = getattr(rng, law)(size=n_train + n_new)
        model = lb.fit("y ~ x", {"x": x[:n_train], "y": rng.normal(size=n_train)}, "ols")
        with no_warnings():
            model.predict({"x": x[n_train:]})


def test_far_dates_are_named_as_dates_and_an_update_widens_the_range():
    model = lb.fit("y ~ day", DAYS)
    later = DAYS.with_columns(pl.col("day") + timedelta(1000))
    with pytest.warns(lb.DataWarning, match="day ran from 2024-01-01 to 2024-05-29: 1 row of 1"):
        model.predict({"day": [datetime(2026, 10, 1)]})
    with no_warnings():
        model.update(later).predict(later)


@pytest.mark.parametrize(
    ("options", "idle"),
    [({"cv": 3}, "cv"), ({"weight_type": "precision"}, "weight_type"), ({"sheet": 2}, "sheet")],
)
def test_an_option_with_no_effect_is_named(options, idle):
    with pytest.warns(lb.DataWarning, match=f"{idle} .*no effect"):
        lb.fit("y ~ a", DATA, "lasso", **options)
