"""`means(None, census, by=area)`, and totals of events, against predictions and simulations."""

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats

import linbayes as lb
from linbayes.model.questions import averaging
from tests.rates import assert_covers, holds
from tests.support import (
    CENSORED,
    SEVERAL,
    close,
    formula_for,
    run,
    same_tables,
    wide_table,
)

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
ENDS = ["estimate", "lower", "upper"]
TERMS = "z + sex + (1 | age) + (1 | area)"
# By model: the survey's response, and the census's column of its true means.
ROUTES = {
    "bayes-logistic": ("yes", "share"),
    "logistic": ("yes", "share"),
    "bayes-linear": ("score", "eta"),
    "reml": ("score", "eta"),
    "bayes-poisson": ("visits", "rate"),
    "bayes-beta": ("part", "share"),
}


def world(n_areas, seed=0, n_asked=900):
    """Return a census of 12 cells an area, and a survey that saw two thirds of the areas."""
    rng = np.random.default_rng(seed)
    area, age = np.repeat(np.arange(n_areas), 12), np.tile(np.arange(12) // 2, n_areas)
    sex, z = np.tile(["f", "m"], 6 * n_areas), rng.normal(size=n_areas)[area]
    eta = 0.4 * z - 0.3 * (sex == "m") + rng.normal(0, 0.4, 6)[age]
    eta += rng.normal(0, 0.5, n_areas)[area]
    census = pl.DataFrame({"area": area, "age": age, "sex": sex, "z": z, "eta": eta}).with_columns(
        people=rng.integers(1, 300, len(eta)), share=special.expit(eta), rate=np.exp(eta)
    )
    survey = census[rng.integers(8 * n_areas, size=n_asked)].drop("people")
    share = survey["share"].to_numpy()
    return census, survey.with_columns(
        yes=rng.random(n_asked) < share,
        score=survey["eta"] + rng.normal(size=n_asked),
        visits=rng.poisson(survey["rate"].to_numpy()),
        part=rng.beta(8 * share, 8 * (1 - share)),
    )


def by_area(census, values):
    people = census["people"].to_numpy().reshape(-1, 12)
    return np.average(np.asarray(values).reshape(-1, 12), axis=1, weights=people)


def fitted(name, survey):
    return lb.fit(f"{ROUTES[name][0]} ~ {TERMS}", survey, name)


CENSUS, SURVEY = world(60)


@pytest.mark.parametrize("name", ROUTES)
def test_an_area_is_its_cells_predictions_weighted_however_the_areas_are_batched(name, monkeypatch):
    model = fitted(name, SURVEY)
    table = model.means(None, CENSUS, by="area", weights="people")
    assert table["area"].to_list() == list(range(60))
    assert table["groups"].to_list() == ["known"] * 40 + ["known and new"] * 20
    errors = table["std_error"].to_numpy()
    expected = by_area(CENSUS, model.predict(CENSUS)["p_True" if model.classes else "mean"])
    close((table["estimate"].to_numpy() - expected) / errors, np.zeros(60), 0, 0.02)
    monkeypatch.setattr(averaging, "_AREAS_AT_ONCE", 16)
    shuffled = CENSUS.sample(fraction=1, shuffle=True, seed=0)
    batched = model.means(None, shuffled, by="area", weights="people")
    assert batched["area", "groups"].equals(table["area", "groups"])
    gaps = (batched[ENDS] - table[ENDS]).to_numpy() / errors[:, None]
    close(gaps, 0 * gaps, 0, 0.08 if name.startswith("bayes") else 1e-7)
    # Setting a column to the value that it has is another route to the same answer.
    for area in 3, 55:
        rows = CENSUS.filter(area=area)
        alone = model.means("z", rows, at=rows["z"][0], groups="known", weights="people")
        gaps = (alone[ENDS] - table[area][ENDS]).to_numpy() / errors[area]
        close(gaps, 0 * gaps, 0, 0.08 if name.startswith("bayes") else 1e-7)


def test_an_areas_interval_is_that_of_the_posteriors_draws():
    model, rows = fitted("bayes-logistic", SURVEY), CENSUS.filter(pl.col("area").is_in([3, 55]))
    draws = model.sample(20_000, 0, data=rows)["mean"].to_numpy().reshape(20_000, 2, 12)
    people = rows["people"].to_numpy().reshape(2, 12)
    shares = (draws * people).sum(axis=2) / people.sum(axis=1)
    table = model.means(None, rows, by="area", weights="people")
    close(
        table["lower", "upper"].to_numpy().T, np.quantile(shares, [0.025, 0.975], axis=0), 0, 0.005
    )


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.calibration] * (name != "reml")) for name in ROUTES],
)
def test_areas_are_covered_whether_or_not_the_survey_saw_them(name):
    seen, unseen = [], []
    # A few binary rows say little of the areas' sd, so whole surveys err together and take more.
    for seed in range(200 if name == "bayes-logistic" else 40):
        census, survey = world(150, seed)
        table = fitted(name, survey).means(None, census, by="area", weights="people")
        held = holds(table, by_area(census, census[ROUTES[name][1]]))
        seen.append(held[:100])
        unseen.append(held[100:])
    assert_covers(seen)
    assert_covers(unseen)


def other_routes():
    routes = {name: (formula_for(name), name, {}) for name in ["lasso", *CENSORED]}
    for name, (response, more, model, options) in SEVERAL.items():
        routes[name] = (f"{response} ~ a + b + g{more}", model, options)
    return [pytest.param(*route, id=name) for name, route in routes.items()]


@pytest.mark.parametrize("formula, name, options", other_routes())
def test_in_every_model_it_is_the_mean_with_nothing_changed(formula, name, options):
    data = wide_table(120)
    model, rows = lb.fit(formula, data, name, **options), data[:30].with_columns(b=0.5)
    asked = {"by": "g"} | ({"time": 3} if "Surv" in formula else {})
    expected = model.means("b", rows, at=0.5, groups="known", **asked).drop("b")
    same_tables(model.means(None, rows, **asked), expected)


def test_a_weight_is_so_many_rows_from_any_source(tmp_path):
    model, census = fitted("logistic", SURVEY), CENSUS.with_columns(pl.col("people") % 3)
    table = model.means(None, census, by="area", weights="people")
    people = census[np.repeat(np.arange(len(census)), census["people"])].drop("people")
    same_tables(model.means(None, people, by="area"), table)
    lazy = dd.from_pandas(pd.DataFrame(census.to_dict(as_series=False)), npartitions=7)
    same_tables(pl.DataFrame(model.means(None, lazy, by="area", weights="people")), table)
    model.save(saved := tmp_path / "m.json")
    census.write_csv(path := tmp_path / "census.csv")
    printed = run("means", saved, path, "--by", "area", "--weights", "people").stdout
    same_tables(pl.read_csv(io.StringIO(printed)), table)
    overall = model.means(None, census, weights="people")["estimate"]
    total = model.predict(census, total=True, weights="people")
    close(overall, total["mean"] / census["people"].sum(), 1e-6)


@pytest.mark.parametrize("name", ["reml", "logistic"])
def test_by_several_columns_is_by_their_combinations(name, tmp_path):
    model, by = fitted(name, SURVEY), ["area", "sex"]
    census = CENSUS.filter((pl.col("area") % 20 < 2) & (pl.col("area") + pl.col("age") > 0))
    census = census.filter((pl.col("area") != 21) | (pl.col("sex") == "m")).with_columns(
        cell=2 * pl.col("area") + (pl.col("sex") == "m")
    )
    cells = census.select(by).unique().sort(by)
    for ask in (
        lambda by: model.means(None, census, by=by, weights="people"),
        lambda by: model.effects("z", census, by=by, groups="known"),
        lambda by: model.predict(census, total=True, by=by, level=0.5)[:, :-2],
    ):
        table = ask(by)
        assert table[by].equals(cells)
        same_tables(table.drop(by), ask("cell").drop("cell"))
    model.save(saved := tmp_path / "m.json")
    census.write_csv(path := tmp_path / "census.csv")
    printed = run("means", saved, path, "--by", "area", "--by", "sex").stdout
    same_tables(pl.read_csv(io.StringIO(printed)), model.means(None, census, by=by))
    with pytest.raises(lb.InputError, match="one column, or a list"):
        model.means(None, census, by=["area", 3])


def test_ten_thousand_areas_are_answered_and_more_are_refused():
    model = lb.fit("score ~ (1 | area)", SURVEY, "reml")
    table = model.means(None, {"area": np.arange(10_000)}, by="area")
    expected = model.predict({"area": [0, 39, 9999]})["mean", "mean_lower", "mean_upper"]
    close(table[[0, 39, 9999]][ENDS], expected, 1e-7)
    with pytest.raises(lb.InputError, match="at most 10,000"):
        model.means(None, {"area": np.arange(10_001)}, by="area")


@pytest.mark.parametrize(
    "question, options, message",
    [
        ("means", {"weights": "eta"}, r"eta is -[\d.]+ in row \d+, but a weight"),
        ("means", {"weights": "sex"}, "needs a column of numbers"),
        ("means", {"weights": "peeple"}, 'Did you mean "people"'),
        ("means", {"at": [1]}, "no column was named"),
        ("effects", {}, "An effect is of some column"),
    ],
)
def test_bad_questions_are_named(question, options, message):
    with pytest.raises(lb.InputError, match=message):
        getattr(fitted("reml", SURVEY), question)(None, CENSUS, **options)


def test_a_total_of_events_is_beta_binomial_where_the_posterior_is_a_beta():
    model = lb.fit("cbind(ill, n - ill) ~ 1", {"ill": [120], "n": [400]})
    law = stats.betabinom(50, 120, 280)
    asked = {"total": True, "quantiles": [0.9], "loss": lb.UnitLoss(under=4, over=1)}
    expected = [law.mean(), law.std(), *law.ppf([0.025, 0.975, 0.9, 0.8])]
    for rows, more in ({"n": [20, 30]}, {}), ({"n": [1] * 50}, {}), ({"k": [50]}, {"weights": "k"}):
        total = model.predict(rows, **asked, **more)
        close(total["mean", "std", "lower", "upper", "q_0.9", "action"].row(0), expected, 0.01)
    binary = lb.fit("ill ~ 1", {"ill": np.arange(400) < 120})
    total = binary.predict({"k": np.zeros(50)}, **asked)
    close(total["mean", "std", "lower", "upper", "q_0.9", "action"].row(0), expected, 0.01)
    shares = lb.fit("p ~ 1", {"p": [0.3], "n": [400]}, "bayes-logistic", weights="n")
    close(shares.predict({"n": [20, 30]}, total=True)["mean", "std"].row(0), expected[:2], 0.01)


@pytest.mark.parametrize("name", ["bayes-logistic", "logistic"])
def test_an_areas_count_of_events_is_covered_and_agrees_with_its_share(name, monkeypatch):
    monkeypatch.setattr("linbayes.core.inference.sums._WORK", 2e6)
    held = []
    for seed in range(4):
        census, survey = world(90, seed)
        model, rng = fitted(name, survey), np.random.default_rng(seed)
        totals = model.predict(census, total=True, by="area", weights="people", level=0.8)
        events = rng.binomial(census["people"], census["share"]).reshape(-1, 12).sum(axis=1)
        held.append(holds(totals, events))
    assert_covers(held, 0.8)
    shares = model.means(None, census, by="area", weights="people", level=0.8)
    people = census["people"].to_numpy().reshape(-1, 12).sum(axis=1, keepdims=True)
    close(totals["mean", "mean_lower", "mean_upper"].to_numpy() / people, shares[ENDS], 0, 0.025)


@pytest.mark.parametrize(
    "formula, name, options, message",
    [
        ("k ~ a", "logistic", {}, "of two classes or of trials"),
        ("c ~ a", "qda", {}, "of two classes or of trials"),
        ("c ~ a", "logistic", {"threshold": 0.3}, "takes no priors or threshold"),
        ("c ~ a", "logistic", {"weights": "s"}, "needs whole numbers"),
        ("cbind(m, o) ~ a", "logistic", {}, "needs each row's trials.*no m.*weights="),
    ],
)
def test_a_total_that_has_no_meaning_is_refused(formula, name, options, message):
    data = wide_table(80)
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, data, name).predict(data.drop("m"), total=True, **options)


def test_an_incomplete_row_makes_its_count_null():
    rows = {"z": [0.1, None, 0.3], "sex": ["f", "f", "m"]}
    model = lb.fit("yes ~ z", SURVEY)
    assert model.predict(rows, total=True, by="sex")["mean"].is_null().to_list() == [True, False]
    assert model.predict(rows, total=True)["mean"].is_null().all()


def test_a_small_skewed_total_is_the_same_in_a_large_table(monkeypatch):
    monkeypatch.setattr("linbayes.core.inference.sums._WORK", 3e6)
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    model = lb.fit("log(y) ~ x", {"x": x, "y": np.exp(x / 2 + rng.normal(0, 1.5, 3000))}, "ols")
    few = pl.DataFrame({"x": x[:5], "shop": 0})
    asked = {"total": True, "by": "shop", "units": "original"}
    alone = model.predict(few, **asked)
    independent = np.hypot.reduce(model.predict(few, units="original")["std"].to_numpy())
    close(alone["std"], [independent], 0.01)
    beside_large = pl.concat([few, pl.DataFrame({"x": x, "shop": 1})])
    same_tables(model.predict(beside_large, **asked)[:1], alone)
    among_small = pl.DataFrame({"x": x, "shop": np.arange(3000) // 5})
    close(model.predict(among_small, **asked)["std"][0], independent, 0.01)


@pytest.mark.parametrize("name", ["bayes-tweedie", "bayes-poisson"])
def test_with_three_groups_an_effects_error_does_not_move_with_the_number_of_rows(name):
    rng = np.random.default_rng(1)
    x, arm, g = rng.normal(size=600), rng.choice(["a", "b"], 600), np.arange(600) % 3
    mean = np.exp(1 + 0.3 * x + 0.3 * (arm == "b") + np.array([-0.4, 0, 0.5])[g])
    y = rng.poisson(mean) if "poisson" in name else rng.gamma(rng.poisson(mean**0.5), mean**0.5)
    data = pl.DataFrame({"x": x, "arm": arm, "g": g, "y": y})
    model = lb.fit("y ~ x + arm + (1 | g)", data, name)
    errors = [
        model.effects("arm", pl.concat([data[:20]] * k))["std_error"][0] for k in (1, 30, 3000)
    ]
    close(errors, [errors[0]] * 3, 0.05)
