"""Rows that lack a predictor: in fitting, in prediction, and what measuring one is worth."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit

import linbayes as lb
from tests.support import (
    CENSORED,
    MODELS,
    SEVERAL,
    close,
    formula_for,
    no_warnings,
    run,
    same_tables,
    wide_table,
)

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
SCREEN = lb.Loss({0: {"home": 0, "treat": 1}, 1: {"home": 4, "treat": 0}})


def holed(data, names, share=0.2, seed=0):
    rng = np.random.default_rng(seed)
    return data.with_columns(
        pl.when(pl.Series(rng.random(len(data)) > share)).then(name).alias(name) for name in names
    )


WHOLE = wide_table(120)
HOLED = holed(WHOLE, "abg")


CASES = {
    name: (formula_for(name), name, {})
    for name in MODELS + CENSORED
    if name not in ("ridge", "lasso")
} | {name: (f"{y} ~ a + b + g{more}", *how) for name, (y, more, *how) in SEVERAL.items()}
CASES |= {
    "bends": ("y ~ s(a, k=5) + b * g + (1 | h)", "reml", {}),
    "noise": ("y ~ a + g", "bayes-linear", {"noise": "~ b"}),
    "trials": ("cbind(m, o + 1) ~ a + b + g", "logistic", {"cluster": "h"}),
    "classes": ("k ~ a + b + g", "bayes-logistic", {}),
    "two": ("y + v ~ a + b + g", "ols", {}),
    "groups": ("y ~ a * b + g + offset(v) + (1 | h)", "bayes-linear", {}),
    "series": ("y ~ a + b + g + ar1(w | h)", "reml", {"se": "v"}),
}
QUICK = ("ols", "poisson", "logistic", "qda", "cox", "trials", "two", "groups")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CASES]
)
def test_every_model_fills_predicts_and_saves(case, tmp_path, few_imputations):
    formula, name, options = CASES[case]
    whole, model = (
        lb.fit(formula, WHOLE, name, **options),
        lb.fit(formula, HOLED, name, impute=True, **options),
    )
    same_tables(
        lb.fit(formula, WHOLE, name, impute=True, **options).coefficients(), whole.coefficients(), 0
    )
    ours, theirs = model.coefficients(), whole.coefficients()
    assert (model.stats["n_rows"], model.stats["n_dropped"]) == (120, 0)
    assert ((ours["estimate"] - theirs["estimate"]).abs() < 2.5 * ours["std_error"]).all()
    assert 1 < (ours["std_error"] / theirs["std_error"]).mean() < 3
    model.save(tmp_path / "m.json")
    loaded, new = lb.load(tmp_path / "m.json"), HOLED[:12]
    found = loaded.predict(new)
    assert found.equals(model.predict(new)) and loaded.summary() == model.summary()
    assert found["lower" if "lower" in found.columns else "predicted"].null_count() == 0
    assert "missing at random" in " ".join(model.summary().sentences)
    assert loaded.evaluate(new)["n_rows"] == 12


def test_row_order_source_and_weights_change_nothing(tmp_path, few_imputations):
    formula, data = "y ~ a + b + g", HOLED.filter(pl.col("w") > 0)
    copies = data[np.repeat(np.arange(len(data)), data["w"])]
    copies.sample(fraction=1, shuffle=True, seed=0).write_csv(tmp_path / "rows.csv")
    expected = lb.fit(formula, copies, impute=True).coefficients()
    same_tables(lb.fit(formula, tmp_path / "rows.csv", impute=True).coefficients(), expected)
    same_tables(
        lb.fit(formula, data, weights="w", weight_type="count", impute=True).coefficients(),
        expected,
    )


def gaussian_rows(n=20_000, seed=0):
    rng = np.random.default_rng(seed)
    a, g = rng.normal(size=n), rng.random(n) < 0.3
    b = 0.6 * a + g + 0.8 * rng.normal(size=n)
    eta = a + b - 2 * g
    return pl.DataFrame(
        {"a": a, "b": b, "g": np.where(g, "yes", "no"), "y": eta + rng.normal(0, 0.5, n)}
        | {"ill": 1 * (eta > rng.logistic(size=n)), "m": rng.poisson(np.exp(1 + eta / 3))}
    )


def test_a_model_of_complete_rows_averages_over_what_a_new_one_lacks():
    model = lb.fit("y ~ a + b + g", gaussian_rows(), impute=True)
    new = {"a": [1.0, 1, 1, None], "b": [1.0, None, 2, None], "g": ["no", "no", None, None]}
    found = model.predict(new, cuts=[2])
    same_tables(found[:1], model.predict({k: v[:1] for k, v in new.items()}, cuts=[2]))
    close(
        found["lower", "upper"].row(1), stats.norm(1.6, np.hypot(0.8, 0.5)).interval(0.95), 0, 0.04
    )
    close(found["mean_lower", "mean_upper"].row(1), stats.norm(1.6, 0.8).interval(0.95), 0, 0.06)
    odds = 0.3 * stats.norm.pdf(2, 1.6, 0.8) / (0.7 * stats.norm.pdf(2, 0.6, 0.8))
    close(found["mean"][2], 3 - 2 * odds / (1 + odds), 0, 0.03)
    close(found["mean", "std"].row(3), [-0.3, np.sqrt(1.6**2 + 0.64 + 0.21 + 0.25)], 0, 0.04)
    close(model.explain(new).sum_horizontal(), found["mean"])
    draws = model.sample(20_000, 0, data=new).group_by("row").agg(pl.col("mean").std()).sort("row")
    close(draws["mean"][1], 0.8, 0.03)
    total = model.predict(pl.DataFrame(new), total=True)
    close(total["mean", "std"].row(0), [found["mean"].sum(), np.linalg.norm(found["std"])], 0.03)


@pytest.mark.parametrize("formula, name", [("y ~ a + b + g", "ols"), ("m ~ a + b + g", "poisson")])
def test_incomplete_rows_are_covered(formula, name):
    new = holed(gaussian_rows(1200, 1), "abg", 0.3)
    found = lb.fit(formula, gaussian_rows(3000), name, impute=True).predict(new, level=0.8)
    y = new[formula[0]]
    strictly, loosely = (
        y.is_between(found["lower"], found["upper"], c).mean() for c in ("none", "both")
    )
    assert strictly < 0.83 and loosely > 0.77


def test_an_imputed_value_stays_in_the_domain_of_its_transform():
    rng = np.random.default_rng(0)
    x, z = rng.lognormal(0, 1.5, 200), rng.uniform(0, 1, 200)
    data = pl.DataFrame({"x": x, "z": z, "y": np.log(x) + np.sqrt(1 - z) + rng.normal(0, 0.3, 200)})
    with no_warnings():
        model = lb.fit("y ~ log(x) + sqrt(1 - z)", holed(data, "xz", 0.3), "ols", impute=True)
    close(model.coefficients()["estimate"][1:], [1, 1], 0, 0.25)
    assert np.isfinite(model.predict(holed(data[:9], "xz", 0.7)).to_numpy()).all()


def test_near_copies_fill_each_other():
    data = gaussian_rows(300).with_columns(copy=pl.col("a") + 0.01 * pl.col("b").sin())
    data = data.with_columns(
        a=pl.when(pl.int_range(300) % 3 > 0).then("a"),
        copy=pl.when(pl.int_range(300) % 3 < 2).then("copy"),
    )
    model, whole = (
        lb.fit("y ~ a + copy + b + g", data, impute=True),
        lb.fit("y ~ a + b + g", gaussian_rows(300)),
    )
    assert model.stats["n_imputed"] == {"a": 100, "copy": 100}
    close(model.predict(data)["mean"], whole.predict(gaussian_rows(300))["mean"], 0, 0.15)


def test_what_can_not_be_filled_is_dropped_counted_or_named(few_imputations):
    data = holed(WHOLE.with_columns(w=pl.col("w") + 1), ["a", "m", "w", "v", "h"], 0.05)
    model = lb.fit(
        "m ~ a + offset(log(v)) + (1 | h)",
        data,
        "reml",
        weights="w",
        weight_type="count",
        impute=True,
    )
    assert model.stats["n_dropped"] == 120 - len(data.drop_nulls(["m", "w", "v", "h"]))
    with pytest.warns(lb.DataWarning, match=r"a is empty in \d+ of 120 rows"):
        lb.fit("y ~ a + b", holed(WHOLE, "a", 0.8), "ols", impute=True)
    with pytest.raises(lb.InputError, match="a has a value in 0 of 120"):
        lb.fit("y ~ a + b", holed(WHOLE, "a", 1), impute=True)
    with pytest.raises(lb.InputError, match="has intervals"):
        lb.fit("y ~ a + b", HOLED, "lasso", impute=True)
    with pytest.raises(lb.InputError, match="can't be updated"):
        lb.fit("y ~ a", WHOLE, impute=True).update(WHOLE)
    assert "impute=True" in lb.fit("y ~ a", HOLED).summary()
    assert "impute=True" not in lb.fit("y ~ a", holed(WHOLE, "a", 0.04)).summary()
    assert "impute=True" not in lb.fit("y ~ a", holed(WHOLE, "y", 0.4)).summary()


def test_validation_never_fills_a_row_from_its_own_response():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    data = holed(pl.DataFrame({"x": x, "y": x + 0.1 * rng.normal(size=300)}), "x", 0.4)
    found = lb.fit("y ~ x", data, "ols", impute=True).validate(data)
    lost = data.filter(pl.col("x").is_null())["y"]
    assert (found["n_rows"], found["folds"]) == (300, 10)
    close(found["rmse"], np.sqrt((lost**2).sum() / 300), 0.05)


def two_classes(n=20_000):
    """Each class has exactly its share, its means and its covariance."""
    rng, ill = np.random.default_rng(0), np.repeat([0, 1], [7 * n // 10, 3 * n // 10])
    noise = np.empty((n, 2))
    for own in ill == 0, ill == 1:
        z = rng.normal(size=(own.sum(), 2))
        noise[own] = np.linalg.qr(z - z.mean(axis=0))[0] * np.sqrt(own.sum())
    a = ill + noise[:, 0]
    return pl.DataFrame({"a": a, "b": 1.5 * ill + 0.5 * a + noise[:, 1], "ill": ill})


def test_the_worth_of_a_gaussian_predictor_in_a_logistic_model():
    rng = np.random.default_rng(0)
    a = rng.normal(size=5000)
    b = 0.5 * a + rng.normal(size=5000)
    data = {"a": a, "b": b, "ill": a + b - 1 > rng.logistic(size=5000)}
    model = lb.fit("ill ~ a + b", data, "logistic", impute=True)
    line, (intercept, _, slope) = stats.linregress(a, b), model.coefficients()["estimate"]
    sd = np.std(b - line.slope * a)
    chances = expit(
        intercept + slope * stats.norm.ppf(np.arange(0.5, 10**4) / 10**4, line.intercept, sd)
    )
    now, later = (
        min(4 * chances.mean(), 1 - chances.mean()),
        np.minimum(4 * chances, 1 - chances).mean(),
    )
    close(model.predict({"a": [0.0]}, loss=SCREEN, worth="b")["worth_b"], [now - later], 0.01)


@pytest.mark.parametrize("name, rtol", [("lda", 1e-4), ("qda", 1e-4)])
def test_worth_is_the_fall_in_bayes_risk(name, rtol):
    def risk(chance, distance):
        edge = np.log((1 - chance) / (4 * chance)) / distance
        misses = stats.norm.cdf([edge - distance / 2, -edge - distance / 2])
        return 4 * chance * misses[0] + (1 - chance) * misses[1]

    model = lb.fit("ill ~ a + b", two_classes(), name, impute=True)
    new = {"a": [None, 0.0, 0.0], "b": [None, None, 1.0]}
    found, chance = model.predict(new, loss=SCREEN, worth=["a", "b"]), expit(np.log(3 / 7) - 0.5)
    close(found["worth_a"], [0.7 - risk(0.3, 1), 0, 0], rtol)
    close(found["worth_b"][1:], [min(4 * chance, 1 - chance) - risk(chance, 1.5), 0], rtol)
    close(model.predict({"a": [0.0]}, loss=SCREEN, worth="b")["worth_b"], found["worth_b"][1:2])


def test_worth_for_an_amount_and_for_ranges():
    model, new = lb.fit("y ~ a + b + g", gaussian_rows(), impute=True), {"a": [1.0], "g": ["no"]}
    found = model.predict(new, loss=lb.UnitLoss(3, 1), worth=["b"])
    close(
        found["worth_b"],
        [4 * stats.norm.pdf(stats.norm.ppf(0.75)) * (np.hypot(0.8, 0.5) - 0.5)],
        0.02,
    )
    loss = {"low": {"low": 0, "high": 1}, "high": {"low": 1, "high": 0}}
    found = model.predict(new, cuts=[1.6], labels=["low", "high"], loss=loss, worth=["b"])
    close(found["worth_b"], [0.5 - np.arctan(0.5 / 0.8) / np.pi], 0.03)
    for asked, message in (
        ({"worth": ["b"]}, "needs a loss"),
        ({"loss": lb.UnitLoss(1, 1), "worth": ["y"]}, "no column"),
    ):
        with pytest.raises(lb.InputError, match=message):
            model.predict(new, **asked)


def test_em_finds_the_greatest_likelihood_of_gaussian_classes():
    """With b alone missing, that is the law of a, and the regression of b on it."""
    data = two_classes(400).with_columns(b=pl.when(pl.col("a") < 1).then("b"))
    model, value = lb.fit("ill ~ a + b", data, "qda", impute=True), 0.0
    for label, found in enumerate(model.coefficients().filter(term="b").to_dicts()):
        a, seen = data.filter(ill=label)["a"].to_numpy(), data.filter(ill=label).drop_nulls()
        slope, level = np.polyfit(seen["a"], seen["b"], 1)
        left = (seen["b"] - level - slope * seen["a"]).to_numpy()
        close(
            [found["estimate"], found["sd"]],
            [level + slope * a.mean(), np.hypot(slope * a.std(), left.std())],
            1e-5,
        )
        value += stats.norm.logpdf(a, a.mean(), a.std()).sum() + len(a) * np.log(len(a) / 400)
        value += stats.norm.logpdf(left, 0, left.std()).sum()
    close(model.stats["log_likelihood"], value)
    alone = lb.fit("ill ~ a", data, "qda").predict({"a": [0.3]})
    same_tables(model.predict({"a": [0.3], "b": [None]}), alone, 1e-6)


def test_a_hazard_model_mixes_its_curves():
    data = wide_table(400)
    model = lb.fit("Surv(u, e) ~ a + g", data, "bayes-hazard", impute=True)
    new = pl.DataFrame({"a": 0.0, "g": [None, "east", "north", "south"], "age": 1.0})
    for asked in {}, {"since": "age"}:
        found = model.predict(new, times=[2], **asked)
        for column in "median", "p_after_2":
            assert found[column][1:].min() < found[column][0] < found[column][1:].max()
        assert found["lower_after_2"][0] < found["p_after_2"][0] < found["upper_after_2"][0]


def test_the_command_line_and_the_report(tmp_path, few_imputations):
    HOLED.write_csv(data := tmp_path / "rows.csv")
    run("fit", data, "y ~ a + g", "--model", "ols", "--impute", "-o", saved := tmp_path / "m.json")
    run(
        "predict",
        saved,
        data,
        "--under",
        3,
        "--over",
        1,
        "--worth",
        "a,g",
        "-o",
        out := tmp_path / "p.csv",
    )
    assert (pl.read_csv(out)["worth_a"] > 0).equals(HOLED["a"].is_null())
    run("report", saved, data, "-o", page := tmp_path / "report.html")
    text = page.read_text("utf-8")
    assert (
        "missing at random" in text
        and "other four fifths" in text
        and "refits were approximate" in text
        and "missing information" in text
    )
