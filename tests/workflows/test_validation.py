"""Scores out of sample, against refitting by hand."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy.special import logit

import linbayes as lb
from linbayes.formula import design
from linbayes.model.scoring import held_out
from tests.support import MODELS, close, formula_for, response_for, table

DATA = table(60)
# Each case takes 60 refits or more, so these are left to another model that has the same route.
REPEATS = ("negbin", "bayes-negbin", "bayes-gamma", "bayes-beta", "gaussian")
CASES = [
    *((name, "c", "a + b + g", {}) for name in MODELS if name not in ("lasso", *REPEATS)),
    ("logistic", "k", "a + b", {}),
    ("bayes-logistic", "k", "a + b", {}),
    ("reml", "", "a + (1 | h)", {}),
    ("bayes-linear", "", "a + (1 | h)", {}),
    ("bayes-poisson", "", "a + (1 | h)", {}),
    ("bayes-linear", "", "a + b", {"noise": "~ a"}),
    ("poisson", "", "a + b", {"errors": "robust"}),
]
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def log_score(scores):
    return scores["log_score"] if "log_score" in scores else -scores["log_loss"]


def by_hand(formula, data, model, held, **options):
    """The scores of each set of rows, from a fit to the others."""
    return [
        lb.fit(formula, data.filter(~rows), model, **options).evaluate(data.filter(rows))
        for rows in held
    ]


@pytest.mark.parametrize(("model", "classes", "terms", "options"), CASES)
def test_leave_one_out_against_refitting(model, classes, terms, options):
    formula, plain = (
        formula_for(model, terms, classes),
        {k: v for k, v in options.items() if k != "errors"},
    )
    data = DATA.select(response_for(model, classes), *(name for name in "abgh" if name in terms))
    each = by_hand(formula, data, model, np.eye(60, dtype=bool), **plain)
    found = lb.fit(formula, data, model, **options).validate(data)
    close(
        log_score(found), np.mean(list(map(log_score, each))), 0, 1e-9 if model == "ols" else 0.01
    )
    if "rmse" in found:
        close(found["rmse"] ** 2, np.mean([scores["rmse"] ** 2 for scores in each]), 0.04)
        close(found["coverage"], np.mean([scores["coverage"] for scores in each]), 0, 0.02)
    if model in ("ols", "bayes-linear", "poisson", "logistic", "lda") and "noise" not in options:
        compared = lb.compare([formula], data, model, **options)
        close(compared["loo_log_score"], [log_score(found)])


@pytest.mark.parametrize("model", ["negbin", "gamma", "reml"])
def test_on_more_rows_nothing_is_refitted_but_what_is_unsafe(model, monkeypatch):
    data = table(600)
    fitted = lb.fit(formula_for(model, "a + b" + " + (1 | g)" * (model == "reml")), data, model)
    quick = fitted.validate(data)
    monkeypatch.setattr(held_out, "_MOST_OPTIMISM", 0.0)
    close(quick["log_score"], fitted.validate(data)["log_score"], 0, 0.01)


def test_a_row_that_one_step_would_misjudge_is_refitted():
    wild = pl.int_range(60) == 0
    data = DATA.select(pl.col("a") + 9 * wild, pl.col("m") + 40 * wild)
    each = by_hand("m ~ a", data, "poisson", np.eye(60, dtype=bool))
    close(
        lb.fit("m ~ a", data, "poisson").validate(data)["log_score"],
        np.mean(list(map(log_score, each))),
        0,
        0.01,
    )


@pytest.mark.parametrize("model", ["ols", "bayes-poisson", "logistic", "lda"])
def test_one_count_is_left_out_and_the_source_changes_nothing(model, monkeypatch):
    formula, repeated = formula_for(model, "a + b"), DATA[np.repeat(np.arange(60), DATA["w"])]
    # A widened fit is refitted in batches, which is exact for neither table.
    own = {"errors": "classical"} if model == "bayes-poisson" else {}
    fitted = lb.fit(formula, DATA, model, weights="w", weight_type="count", **own)
    expected, folded = (
        log_score(lb.fit(formula, repeated, model, **own).validate(repeated)),
        fitted.validate(DATA, folds=4),
    )
    monkeypatch.setattr(design.Design, "block_rows", 17)
    frame = dd.from_pandas(DATA.to_pandas(), 2)
    close(log_score(fitted.validate(DATA)), expected, 1e-7)
    close(log_score(fitted.validate(frame, folds=4)), log_score(folded), 1e-7)
    assert log_score(fitted.validate(DATA, folds=4, seed=1)) != pytest.approx(log_score(folded))


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("y ~ scale(a) + gauss(b, 4)", "ridge", {"alpha": "loo"}),
        ("y ~ s(a, k=6) + (1 | h)", "bayes-linear", {}),
        ("cbind(m, o) ~ a + g", "logistic", {}),
    ],
)
def test_folds_by_a_group_learn_everything_again(formula, model, options):
    data = DATA.filter(pl.col("m") + pl.col("o") > 0)
    held = [(data["h"] == level).to_numpy() for level in data["h"].unique()]
    each = by_hand(formula, data, model, held, **options)
    sizes = [
        (data["m"] + data["o"]).filter(rows).sum() if "cbind" in formula else rows.sum()
        for rows in held
    ]
    found = lb.fit(formula, data, model, **options).validate(data, by="h")
    close(log_score(found), np.average(list(map(log_score, each)), weights=sizes), 1e-7)
    assert found["n_rows"] == len(data)


def test_no_group_is_on_both_sides():
    twins = pl.concat([DATA, DATA]).with_columns(
        pair=pl.int_range(120) % 60, y=pl.col("v") + pl.int_range(120) / 1e4
    )
    model = lb.fit("y ~ (1 | pair)", twins)
    assert model.validate(twins, folds=5, by="pair")["rmse"] > 0.95 * twins["y"].std()
    assert model.validate(twins)["rmse"] < 0.05 * twins["y"].std()


def test_the_auc_interval_and_calibration():
    data = table(400)
    model = lb.fit("c ~ a + b", data, "logistic")
    held = [(data["g"] == level).to_numpy() for level in ("east", "north", "south")]
    p = sum(
        lb.fit("c ~ a + b", data.filter(~rows), "logistic").predict(data)["p_yes"].to_numpy() * rows
        for rows in held
    )
    found, y = model.validate(data, by="g"), (data["c"] == "yes").to_numpy()
    line = sm.Logit(y, sm.add_constant(logit(p))).fit(disp=0).params
    level = sm.Logit(y, np.ones(400), offset=logit(p)).fit(disp=0).params
    close([found["calibration_slope"], found["calibration_intercept"]], [line[1], level[0]], 1e-6)
    paired = np.any([np.outer(rows[y], rows[~y]) for rows in held], axis=0)
    wins = p[y][:, None] > p[~y]
    auc = wins[paired].mean()
    sums = [(paired * (wins - auc)).sum(axis) for axis in (0, 1)]
    error = np.sqrt(sum(len(own) * own.var(ddof=1) for own in sums)) / paired.sum()
    close(found["auc"], auc)
    close(logit(found["auc_upper"]) - logit(auc), 1.959964 * error / (auc * (1 - auc)), 1e-6)
    three = lb.fit("k ~ a + b", data).validate(data)
    assert (
        three["auc_lower"] < three["auc"] < three["auc_upper"]
        and 0.8 < three["calibration_slope"] < 1.1
    )


def test_the_error_of_a_difference_in_compare():
    formulas = ["v ~ a", "log(v) ~ a + b"]
    each = [
        list(map(log_score, by_hand(f, DATA["v", "a", "b"], "ols", np.eye(60, dtype=bool))))
        for f in formulas
    ]
    gaps = np.subtract(*each) + DATA["v"].log().to_numpy()
    found = lb.compare(formulas, DATA, "ols")["loo_difference", "loo_difference_se"]
    close(found, [[gaps.mean(), gaps.std(ddof=1) / 60**0.5], [0, 0]])


@pytest.mark.parametrize("folds", ["loo", 5])
def test_a_level_that_no_other_row_has_is_counted(folds):
    data = DATA.with_columns(g=pl.when(pl.int_range(60) == 7).then(pl.lit("west")).otherwise("g"))
    with pytest.warns(lb.DataWarning, match="can't predict them: 1 row"):
        found = lb.fit("y ~ a + g", data, "ols").validate(data, folds=folds)
    assert (found["n_rows"], found["n_unpredicted"]) == (59, 1) and np.isfinite(found["log_score"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 4, "by": "k"}, "3 levels of k, too few for 4 folds"),
        ({"folds": 61}, "60 rows, too few"),
        ({"folds": 1}, "from 2"),
        ({"by": "sight"}, "no column"),
        ({"by": "g"}, "make it a group term"),
    ],
)
def test_folds_that_cannot_be_made(options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("y ~ a + g", DATA).validate(DATA, **options)


def test_later_rows_are_predicted_from_earlier_ones_alone():
    rng, day = np.random.default_rng(0), np.repeat(np.arange(20), 3)
    data = pl.DataFrame({"day": day, "x": rng.normal(size=60), "y": day / 4 + rng.normal(size=60)})
    model, misses = lb.fit("y ~ x", data, "ols"), []
    for start in range(10, 20, 2):
        earlier, later = data.filter(day < start), data.filter((day >= start) & (day < start + 2))
        misses += list(later["y"] - lb.fit("y ~ x", earlier, "ols").predict(later)["mean"])
    found = model.validate(data.sample(60, shuffle=True, seed=1), after="day")
    close(found["rmse"], np.sqrt(np.mean(np.square(misses))))
    assert (found["n_rows"], found["folds"], found["after"]) == (30, 5, "day")
    dated = model.validate(data.with_columns(pl.col("day").cast(pl.Date)), after="day")
    close(dated["rmse"], found["rmse"])
    for options, message in (
        ({"after": "name"}, "numbers or dates"),
        ({"after": "one"}, "one value"),
        ({"after": "day", "by": "name"}, "one at a time"),
        ({"after": "day", "folds": 11}, "too few for 11 folds"),
    ):
        with pytest.raises(lb.InputError, match=message):
            model.validate(data.with_columns(name=pl.lit("a"), one=1), **options)
