"""A score out of sample is what refits would give, and ranks only rows that one fit scored."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import linbayes as lb
from linbayes.formula import design
from tests.rates import assert_covers
from tests.support import CLASSIFIERS, close, table, wide_table

DATA = table(120)
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def refit_errors(formula, data, model):
    rows = np.arange(len(data))
    fits = (lb.fit(formula, data.filter(rows != at), model) for at in rows)
    return [data["y"][at] - fit.predict(data[at])["mean"][0] for at, fit in enumerate(fits)]


@pytest.mark.parametrize(
    ("terms", "model"),
    [("poly(x, 8)", "bayes-linear"), ("gauss(x, 7)", "ols"), ("s(x)", "bayes-linear")],
)
def test_rows_that_shape_a_basis_are_refitted(terms, model):
    rng, x = np.random.default_rng(1), np.append(np.linspace(0, 1, 11), 1.4)
    data, formula = (
        pl.DataFrame({"x": x, "y": np.cos(6 * x) + rng.normal(0, 0.2, 12)}),
        f"y ~ {terms}",
    )
    expected = np.sqrt(np.mean(np.square(refit_errors(formula, data, model))))
    close(lb.fit(formula, data, model).validate(data)["rmse"], expected, 0.03)
    close(lb.compare([formula], data, model)["loo_rmse"], [expected], 0.03)
    close(lb.fit(formula, data, model, loo=True).stats["loo_rmse"], expected, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("model", [*CLASSIFIERS, "bayes-ordinal"])
def test_leaving_rows_out_breaks_no_tie(model):
    rng = np.random.default_rng(0)
    x = (rng.random(1500) < 0.2) * 1
    data = pl.DataFrame({"x": x, "y": (rng.logistic(size=1500) < x) * 1})
    found = lb.fit("y ~ x", data, model).validate(data)
    close(found["auc"], roc_auc_score(data["y"], x), 0, 0.003)
    assert found["auc_lower"] > 0.5
    if model != "qda":  # which is too sure of a flag
        assert 0.7 < found["calibration_slope"] < 1.2


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cox", "weibull"])
def test_nor_does_it_for_the_concordance(model):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=250)
    data = pl.DataFrame({"x": x, "t": rng.exponential(np.exp(-x)), "e": rng.random(250) < 0.8})
    fitted = lb.fit("Surv(t, e) ~ x", data, model)
    expected = fitted.evaluate(data)["concordance"]
    close(fitted.validate(data)["concordance"], expected, 0, 0.02)
    close(lb.compare(["Surv(t, e) ~ x"], data, model)["loo_concordance"], [expected], 0, 0.02)


@pytest.mark.calibration
@pytest.mark.parametrize(("width", "slope"), [(1, 0.0), (25, 0.0), (3, 1.0)])
def test_the_auc_is_that_of_new_rows_and_its_interval_covers(width, slope):
    def rows(n, rng):
        x = rng.normal(size=(n, width))
        return pl.DataFrame(x).with_columns(y=rng.logistic(size=n) < slope * x[:, 0])

    new, gaps, covered = rows(4000, np.random.default_rng(10**6)), [], []
    for seed in range(200):
        model = lb.fit("y ~ .", data := rows(100, np.random.default_rng(seed)), "lda")
        found = model.validate(data, folds=5)
        truth = model.evaluate(new)["auc"] if slope else 0.5
        gaps.append(found["auc"] - truth)
        covered.append(found["auc_lower"] <= truth <= found["auc_upper"])
    assert abs(np.mean(gaps)) < 0.01 + 3 * stats.sem(gaps)
    if slope:
        assert_covers(covered)


@pytest.mark.slow
def test_the_dealt_folds_follow_neither_order_nor_source_nor_counts(monkeypatch):
    repeated = DATA[np.repeat(np.arange(120), DATA["w"])]
    expected = lb.fit("k ~ a + b", repeated, "lda").validate(repeated)
    model = lb.fit("k ~ a + b", DATA, "lda", weights="w", weight_type="count")
    monkeypatch.setattr(design.Design, "block_rows", 50)
    for rows in DATA.reverse(), dd.from_pandas(DATA.to_pandas(), 2):
        found = model.validate(rows)
        close([found["auc"], found["auc_lower"]], [expected["auc"], expected["auc_lower"]])


def test_rows_of_many_trials_are_ranked_by_their_trials():
    doses = {"dose": [1, 2, 3, 4], "dead": [10, 35, 60, 90], "alive": [90, 65, 40, 10]}
    model = lb.fit("cbind(dead, alive) ~ dose", doses)
    close(model.validate(doses)["auc"], model.evaluate(doses)["auc"], 0, 0.01)


def test_folds_of_one_class_each_are_joined_for_the_auc():
    data = DATA.with_columns(patient=pl.int_range(120).cast(pl.String))
    model = lb.fit("c ~ a + b", data, "lda")
    close(model.validate(data, by="patient")["auc"], model.validate(data)["auc"], 0, 0.06)


@pytest.mark.parametrize("model", CLASSIFIERS)
@pytest.mark.parametrize("priors", [None, [0.4, 0.1, 0.5]])
def test_a_class_of_one_fold_is_counted_and_the_rest_are_scored(model, priors):
    rare = (pl.col("g") == "east") & (pl.int_range(120) % 3 == 0)
    data = DATA.with_columns(c=pl.when(rare).then(pl.lit("odd")).otherwise("c"))
    with pytest.warns(lb.DataWarning, match="can't predict them"):
        found = lb.fit("c ~ a + b", data, model).validate(data, by="g", priors=priors)
    n_odd = (data["c"] == "odd").sum()
    assert (found["n_rows"], found["n_unpredicted"]) == (120 - n_odd, n_odd)
    if priors is None:
        losses = []
        for level in "east", "north", "south":
            fit = lb.fit("c ~ a + b", data.filter(pl.col("g") != level), model)
            held = data.filter((pl.col("g") == level) & (pl.col("c") != "odd"))
            losses.append(fit.evaluate(held)["log_loss"] * len(held))
        close(found["log_loss"], sum(losses) / (120 - n_odd), 1e-6)


@pytest.mark.filterwarnings("ignore::linbayes.RankWarning")
@pytest.mark.parametrize("model", ["gaussian", "lda"])
def test_a_class_of_one_row_is_counted(model):
    data = DATA[:40].with_columns(
        c=pl.when(pl.int_range(40) == 3).then(pl.lit("odd")).otherwise("c")
    )
    found = lb.fit("c ~ a + b", data, model).validate(data)
    assert found["n_unpredicted"] == 1 and found["log_loss"] < 1


@pytest.mark.slow
def test_compare_shows_no_criterion_that_cannot_be_compared():
    differing = lb.compare(["c ~ a", "c ~ a + b"], DATA, "lda")
    assert differing["bic"].null_count() == 2 and "of the columns" in differing["note"][0]
    assert differing["loo_log_score"].null_count() == 0
    assert lb.compare(["c ~ a + b"], DATA, ["lda", "qda"])["bic"].null_count() == 0
    mixed = lb.compare(["c ~ a + b"], DATA, ["lda", "logistic"])
    assert mixed["bic"].is_null().to_list() == [True, False]
    times = ["Surv(u, e) ~ a", "Surv(u, e) ~ a + strata(g)"]
    assert lb.compare(times, wide_table(60), "cox")["aic"].null_count() == 2


def admissions():
    """Each cell of a table of counts has both classes, and a strong effect of department."""
    cells = pl.DataFrame({"dept": list("aabbccdd"), "y": ["in", "out"] * 4})
    return cells.with_columns(n=pl.Series([160, 40, 120, 80, 60, 140, 20, 180]))


@pytest.mark.parametrize("model", ["lda", "gaussian", "bayes-logistic", "logistic"])
def test_folds_share_the_counts_of_a_row(model):
    cells = admissions()
    single = cells[np.repeat(np.arange(8), cells["n"])]
    weighted = lb.fit("y ~ dept", cells, model, weights="n", weight_type="count").validate(
        cells, folds=10
    )
    expected = lb.fit("y ~ dept", single, model).validate(single, folds=10)
    for score in "accuracy", "log_loss", "auc", "calibration_slope":
        close(weighted[score], expected[score], 1e-5)
    assert weighted["n_rows"] == 8 and weighted["accuracy"] == pytest.approx(0.75)


def test_folds_share_the_trials_of_a_row():
    cells = admissions().pivot("y", index="dept", values="n").rename({"in": "won"})
    model = lb.fit("cbind(won, out) ~ dept", cells)
    scores = model.validate(cells, folds=10)
    assert (scores["n_rows"], scores["n_unpredicted"]) == (4, 0)
    close(scores["log_loss"], model.validate(cells)["log_loss"], 0.01)


def test_the_report_of_a_table_of_counts_scores_its_counts(tmp_path):
    cells = admissions()
    lb.fit("y ~ dept", cells, "lda", weights="n", weight_type="count").report(
        cells, tmp_path / "r.html"
    )
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "8 rows, whose weights count as 800" in page and "75.0% of the time" in page


@pytest.mark.parametrize("folds", [10, "loo"])
def test_sorted_rows_do_not_flatter_a_model_of_noise(folds):
    """Folds that each mirrored the sorted table would give back the score in sample."""
    rng, cell = np.random.default_rng(0), np.repeat(np.arange(20), 300)
    rows = pl.DataFrame({"cell": cell, "y": rng.random(6000) < 0.5}).sort("cell", "y")
    model = lb.fit("y ~ C(cell)", rows, "lda")
    optimism = model.validate(rows, folds=folds)["log_loss"] - model.evaluate(rows)["log_loss"]
    assert 0.6 < optimism / (20 / 6000) < 1.7


def test_a_small_classical_model_with_a_noise_formula_is_refitted_for_each_row():
    rng, x = np.random.default_rng(0), np.random.default_rng(1).lognormal(0, 0.5, 45)
    data = pl.DataFrame({"x": x, "y": np.exp(x) * rng.gamma(8, 1 / 8, 45)})
    fits = (lb.fit("y ~ x", data.filter(x != own), "gamma", noise="~ x") for own in x)
    errors = [data["y"][at] - fit.predict(data[at])["mean"][0] for at, fit in enumerate(fits)]
    scores = lb.fit("y ~ x", data, "gamma", noise="~ x").validate(data)
    assert scores["folds"] == "loo"
    close(scores["rmse"], np.sqrt(np.mean(np.square(errors))), 1e-4)


def test_rows_that_were_left_out_in_batches_are_not_said_to_be_left_out_alone(monkeypatch):
    monkeypatch.setattr("linbayes.model.scoring.held_out._MOST_REFITS", 50)
    fitted = lb.fit("y ~ x", data := DATA.select(x="a", y=pl.col("b").exp()), "gamma")
    assert fitted.validate(data)["folds"] == 30
    assert fitted.validate(data[:40])["folds"] == "loo"
