"""A repeated row is no proof that the noise is 0."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import sparse

import linbayes as lb
from linbayes.formula import design
from tests.rates import assert_covers
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore:Exact repeats")


def wide(seed=0, n=30, p=50, new=40):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n + new, p))
    y = x @ rng.normal(size=p) * (1.5 / p**0.5) + rng.normal(size=n + new)
    table = pl.DataFrame(x, [f"x{at}" for at in range(p)], orient="row").with_columns(y=y)
    return table[:n], table[n:]


def series(seed=0, n=40):
    rng = np.random.default_rng(seed)
    level = np.zeros(n + 3)
    for at in range(1, n + 3):
        level[at] = 0.8 * level[at - 1] + 0.6 * rng.normal()
    columns = {"t": np.arange(n + 3.0), "x": rng.normal(size=n + 3)}
    table = pl.DataFrame(columns | {"y": level + rng.normal(size=n + 3)})
    return table[:n], table[n:]


def positive(tables):
    return [table.with_columns((pl.col("y") / 4).exp()) for table in tables]


def assert_same_predictions(model, expected, rows, tolerance=1e-6):
    for name in ("mean", "lower", "upper"):
        close(model.predict(rows)[name], expected.predict(rows)[name], 0, tolerance)


FEW = [table[:9] for table in series()]
UPDATED = {
    "wide": ("y ~ .", "bayes-linear", {}, wide()),
    "shrink": ("y ~ .", "bayes-linear", {"prior": "shrink"}, wide()),
    "square": ("y ~ .", "bayes-linear", {}, wide(n=12, p=11)),
    "series": ("y ~ x + ar1(t)", "bayes-linear", {}, series()),
    "series by reml": ("y ~ x + ar1(t)", "reml", {}, series()),
}
REFITTED = {
    "smooths": ("y ~ s(x) + s(t)", "bayes-linear", {}, FEW),
    "student": ("y ~ .", "bayes-student", {}, wide(n=12, p=15)),
    "gamma": ("y ~ ar1(t)", "bayes-gamma", {}, positive(series(n=15))),
    "noise": ("y ~ ar1(t)", "reml", {"noise": "~ x"}, series()),
}


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("name", UPDATED | REFITTED)
def test_a_repeat_or_a_count_gives_the_fit_of_the_distinct_rows(name):
    formula, model, options, (rows, new) = (UPDATED | REFITTED)[name]
    expected = lb.fit(formula, rows, model, **options)
    # A smooth's knots follow all the rows, which only an even repeat leaves as they were.
    counts = np.full(len(rows), 2) if name == "smooths" else 1 + 2 * (np.arange(len(rows)) == 3)
    with pytest.warns(lb.DataWarning, match="count once"):
        repeated = lb.fit(formula, rows[np.repeat(np.arange(len(rows)), counts)], model, **options)
    counted = lb.fit(
        formula, rows.with_columns(w=counts), model, weights="w", weight_type="count", **options
    )
    assert repeated.stats["n_rows"] == counts.sum() and "count once" in repeated.summary()
    tolerance = 0.1 if name == "smooths" else 1e-6
    assert_same_predictions(repeated, expected, new, tolerance)
    assert_same_predictions(counted, expected, new, tolerance)


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("name", UPDATED)
def test_an_update_knows_a_row_that_comes_again_after_saving(name, tmp_path):
    formula, model, options, (rows, new) = UPDATED[name]
    fitted, path = lb.fit(formula, rows[2:], model, **options), tmp_path / "model.json"
    for batch in (rows[5:6], rows[:4], rows[1:8:3]):  # the second puts new times before the old
        fitted.save(path)
        fitted = lb.load(path).update(batch)
    assert_same_predictions(fitted, lb.fit(formula, rows, model, **options), new, 1e-3)


def test_repeats_count_again_once_the_table_is_tall():
    rows, more = wide(n=10, p=12, new=60)
    first = pl.concat([rows, rows[:3]])
    updated = lb.fit("y ~ .", first).update(rows[4:5]).update(more)
    whole = lb.fit("y ~ .", pl.concat([first, rows[4:5], more]))
    assert_same_predictions(updated, whole, more)
    assert "count once" not in updated.summary()


def test_true_replicates_and_exact_fits_are_left_as_they_are():
    ratings = {"g": list("aaabbbccc"), "y": [1.5, 1.5, 2, 3, 3, 3, 2, 2, 4]}
    assert "count once" not in lb.fit("y ~ g", ratings).summary()
    line = {"x": [1.0, 2, 3, 3], "y": [2.0, 4, 6, 6]}
    with pytest.warns(lb.DataWarning, match="fitted exactly"):
        assert lb.fit("y ~ x", line).stats["sigma"] == 0
    rows, _ = wide()
    assert "count once" not in lb.fit("y ~ .", pl.concat([rows, rows]), sigma=1).summary()


def test_a_repeat_is_no_replicate_for_a_group_or_a_stated_prior():
    rows, _ = wide(n=8, p=10)
    twice = pl.concat([rows, rows])
    with pytest.raises(lb.InputError, match="not counting exact repeats"):
        lb.fit("y ~ (1 | g)", twice.with_columns(g=pl.Series(list("abcdefgh") * 2)))
    with pytest.raises(lb.InputError, match="more rows than coefficients"):
        lb.fit("y ~ .", twice, prior=lb.Prior({"x0": (0, 1)}))


def test_a_model_with_no_record_of_its_rows_refuses_an_update_that_leaves_no_noise():
    rows, _ = wide()
    model = lb.fit("y ~ .", rows)
    model._state = replace(model._state, fit=replace(model._state.fit, repeats=None))
    with pytest.raises(lb.InputError, match="Refit"):
        model.update(rows[:1])


def test_a_tall_model_saves_nothing_about_single_rows(tmp_path):
    lb.fit("y ~ .", wide(p=3)[0]).save(tmp_path / "model.json")
    assert json.loads((tmp_path / "model.json").read_text())["model"]["fit"]["repeats"] is None


def test_repeats_are_found_across_blocks_and_storage_and_under_precisions(monkeypatch):
    rows, new = wide()
    rows = rows.with_columns(w=np.linspace(1, 5, len(rows)))
    options = {"weights": "w", "weight_type": "precision"}
    new, twice = new.with_columns(w=1.0), pl.concat([rows, rows[::-4]])
    expected = lb.fit("y ~ .", rows, **options)
    monkeypatch.setattr(design.Design, "block_rows", 7)
    assert_same_predictions(lb.fit("y ~ .", twice, **options), expected, new)
    x, y = rows.drop("y", "w").to_numpy().clip(0), rows["y"].to_numpy()
    once = lb.BayesianLinearRegression().fit(x, y)
    again = lb.BayesianLinearRegression().fit(x, y).partial_fit(sparse.csr_array(x[:2]), y[:2])
    close(again.sigma_, once.sigma_)


@pytest.mark.parametrize(("model", "alpha"), [("ridge", "loo"), ("lasso", "cv")])
def test_copies_are_held_out_together(model, alpha):
    rows, new = wide(1, n=31)
    once, twice = (lb.fit("y ~ .", pl.concat([rows] * k), model, alpha=alpha) for k in (1, 2))
    close(twice.predict(new)["mean"], once.predict(new)["mean"], 0, 1e-5)
    if model == "ridge":
        assert_same_predictions(twice, once, new, 1e-4)
        counted = lb.fit(
            "y ~ .", rows.with_columns(w=2), model, alpha=alpha, weights="w", weight_type="count"
        )
        assert_same_predictions(counted, once, new, 1e-4)


def test_copies_are_held_out_together_by_a_classifier():
    rows, _ = wide(1, n=41)
    rows = rows.with_columns(pl.col("y") > 0)
    once, twice = (lb.fit("y ~ .", pl.concat([rows] * k), "logistic", C="cv") for k in (1, 2))
    close(twice.stats["cv_log_loss"], once.stats["cv_log_loss"], 1e-3)


@pytest.mark.calibration
@pytest.mark.parametrize("copies", [1, 60])
@pytest.mark.parametrize("model", [lb.BayesianLinearRegression(), lb.Ridge(alpha="loo")])
def test_intervals_cover_new_rows_of_a_wide_table(model, copies):
    held, rows = [], np.r_[:60, :copies]
    for rng in map(np.random.default_rng, range(100)):
        x = rng.normal(size=(160, 200))
        y = x @ rng.normal(0, 0.1, 200) + rng.normal(size=160)
        lower, upper = model.fit(x[rows], y[rows]).predict_interval(x[60:]).T
        held.append((lower < y[60:]) & (y[60:] < upper))
    assert_covers(held)


@pytest.mark.calibration
@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("copies", [1, 40])
def test_forecasts_cover_after_a_repeat_in_a_series(copies):
    held = []
    for rows, new in map(series, range(150)):
        model = lb.fit("y ~ ar1(t)", pl.concat([rows, rows[:copies]]))
        held.append(model.evaluate(new)["coverage"])
    assert_covers(held)
