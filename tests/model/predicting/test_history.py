"""A subject's visit, predicted from the responses at their others."""

import io

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests import trials
from tests.rates import assert_covers, holds
from tests.support import close, quick_and_long, run, same_tables
from tests.trials import FORMULA, trial

DATA = trial(30, holes=0.1)
LAST = pl.col("visit") == "v04"
each_model = pytest.mark.parametrize("name", ["reml", "bayes-linear"])


def test_the_mean_matches_the_conditional_one_of_mmrm():
    found = lb.fit(FORMULA, DATA, "reml").predict(DATA.filter(LAST, id=0), history=DATA)
    close(found["mean"], 5.6893157, 1e-4)


def test_with_complete_rows_it_is_a_regression_on_the_earlier_visits():
    data, new = trial(20, dropout=0), trial(6, seed=1, dropout=0)
    model = lb.fit("y ~ arm * visit + us(visit | id)", data, "reml", errors="classical")
    wide, new_wide = (rows.pivot("visit", index=["id", "arm"], values="y") for rows in (data, new))
    expected = lb.fit("v04 ~ arm + v01 + v02 + v03", wide, "ols").predict(new_wide)
    found = model.predict(new.filter(LAST), history=new.filter(~LAST))
    close(found["mean"], expected["mean"], 1e-4)
    close(found["upper"] - found["lower"], expected["upper"] - expected["lower"], 0.02)
    close(found["mean_upper"] - found["mean"], expected["mean_upper"] - expected["mean"], 0.1)


def test_precisions_offsets_and_sites_follow_the_conditional_normal():
    formula = f"{FORMULA} + offset(w) + (1 | site)"
    data = DATA.with_columns(pl.col("y") + trials.dummies(DATA["site"]) @ [3, -2, 0, 4, -3, 1])
    model = lb.fit(formula, data, "reml", weights="w", weight_type="precision")
    v = trials.of_rows(data, trials.fitted_covariance(model)) / np.outer(*[data["w"].sqrt()] * 2)
    precision, y = np.linalg.inv(v), data["y"].to_numpy()
    expected = y - precision @ (y - model.predict(data)["mean"].to_numpy()) / precision.diagonal()
    close(model.predict(data, history=data)["mean"], expected, 1e-6)
    with pytest.raises(lb.InputError, match="needs a level of each grouping"):
        model.predict(data.with_columns(site=pl.lit("new")), history=data)


@each_model
def test_a_subject_with_no_history_is_predicted_as_a_new_one(name):
    model = lb.fit(FORMULA, DATA, name)
    new = DATA[:4].with_columns(
        id=pl.Series([999, None, 0, 0]), before=pl.Series([20.0, 20.0, None, 20.0])
    )
    found, plain = model.predict(new, history=DATA), model.predict(new)
    same_tables(found[:3], plain[:3], 1e-6)
    assert found["std"][3] < 0.9 * plain["std"][3]


def test_logs_are_answered_in_the_original_units():
    data = DATA.with_columns((pl.col("y") / 5).exp())
    model = lb.fit(FORMULA.replace("y", "log(y)", 1), data, "reml")
    logs, found = (model.predict(data, history=data, units=units) for units in (None, "original"))
    close(found["lower", "upper"], np.exp(logs["lower", "upper"].to_numpy()))


def test_the_command_line_takes_a_history(tmp_path):
    DATA.write_csv(rows := tmp_path / "trial.csv")
    (model := lb.fit(FORMULA, DATA, "reml")).save(tmp_path / "m.json")
    table = run("predict", tmp_path / "m.json", rows, "--history", rows).stdout
    same_tables(pl.read_csv(io.StringIO(table)), model.predict(DATA, history=DATA), 1e-6)


@pytest.mark.parametrize(
    ("formula", "new", "options", "message"),
    [
        ("y ~ arm + (1 | id)", DATA, {}, "is for a model with us"),
        (FORMULA, DATA.drop("id"), {}, "Add id to the rows"),
        (FORMULA, DATA, {"total": True}, "can't go with total"),
        (FORMULA, DATA, {"history": pl.concat([DATA, DATA[:1]])}, "has 2 rows at the visit"),
        (FORMULA, DATA, {"history": DATA.drop("y")}, "y"),
    ],
)
def test_refusals(formula, new, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA, "reml").predict(new, **{"history": DATA} | options)


@pytest.mark.filterwarnings("ignore:Far outside the training rows")
@each_model
@quick_and_long("repeats, level", (15, 0.8), (150, 0.95))
def test_intervals_cover_with_24_subjects_and_dropout(name, repeats, level):
    covariance = trials.covariance(4)
    slopes, rows, means = np.linalg.solve(covariance[:3, :3], covariance[3, :3]), [], []
    for seed in range(repeats):
        model = lb.fit(FORMULA, trial(24, seed=seed), name)
        new = trial(30, seed=10**6 + seed, dropout=0)
        found = model.predict(last := new.filter(LAST), history=new, level=level)
        noise = (new["y"] - new["mean"]).to_numpy().reshape(-1, 4)
        rows.append(holds(found, last["y"]))
        means.append(holds(found, last["mean"] + noise[:, :3] @ slopes, "mean_"))
    assert_covers(rows, level)
    assert_covers(means, level)
