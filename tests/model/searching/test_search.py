"""`search` finds what is in a raw table, leaves out what is not, and is honest about both."""

import datetime
import json

import dask
import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import linbayes as lb
from linbayes.model.searching import examples
from tests.rates import assert_covers, holds
from tests.support import close, quick_and_long, run, same_tables


def raw(n=1500, seed=0):
    """A table with each kind of column, and the true linear predictor of its rows."""
    rng = np.random.default_rng(seed)
    x, z, junk = rng.normal(size=(3, n))
    g, shop, day = rng.integers(4, size=n), rng.integers(60, size=n), rng.integers(900, size=n)
    is_empty = rng.random(n) < 0.3
    eta = (
        np.where(is_empty, 1.5, np.sin(2 * x)) + z * (g == 1) + np.sin(shop) * 0.7 + (day % 7 == 2)
    )
    columns = {
        "id": np.arange(n),
        "name": [f"row {number}" for number in range(n)],
        "one": 1.0,
        "x": np.where(is_empty, np.nan, x),
        "z": z,
        "junk": junk,
        "g": np.array(list("abcd"))[g],
        "shop": [f"shop {number}" for number in shop],
        "day": np.datetime64("2021-01-01") + day.astype("m8[D]"),
        "y": eta + rng.normal(size=n) / 2,
    }
    return pl.DataFrame(columns).fill_nan(None), eta


def of_matrix(x, **more):
    return pl.DataFrame({**{f"x{at}": column for at, column in enumerate(x.T)}, **more})


DATA, ETA = raw()


@pytest.fixture(scope="module")
def model():
    return lb.search("y ~ .", DATA)


def test_it_finds_the_terms_and_says_why_the_rest_are_out(model):
    for term in "flex(x", "flex(z, g)", "(1 | fill(shop,", "flex(weekday(day))":
        assert term in model.formula
    assert model.stats["left_out"] == {
        "id": "identifier",
        "name": "identifier",
        "one": "constant",
        "junk": "no evidence",
    }
    new, eta = raw(seed=1)
    assert np.std(model.predict(new)["mean"].to_numpy() - eta) < 0.16


def test_the_summary_ranks_the_terms_by_their_parts(model):
    sds, parts = model.stats["term_sd"], model.explain(DATA)
    close(list(sds.values()), [parts[name].std(ddof=0) for name in sds], 1e-6)
    assert list(sds.values()) == sorted(sds.values(), reverse=True)
    assert next(iter(sds)).startswith("flex(x")
    assert model.summary().tables[0].columns["term"] == list(sds)


def test_its_formula_is_the_model(model):
    same_tables(lb.fit(model.formula, DATA).predict(DATA), model.predict(DATA), 1e-12)


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_it_predicts_every_row(model):
    new = {
        "x": [None, 1e9, 0.0],
        "z": [None, -1e9, 0.0],
        "g": [None, "new", "a"],
        "shop": [None, "new", "shop 1"],
        "day": [None, datetime.date(2050, 1, 1), datetime.date(2021, 6, 1)],
    }
    predicted = model.predict(new)
    assert np.abs(predicted.to_numpy()).max() < 20
    assert predicted["std"][0] > 1.3 * predicted["std"][2]


def test_the_effect_of_a_column_that_is_out_is_refused(model):
    with pytest.raises(lb.InputError, match=r'left out junk.*need not be 0.*focus=\["junk"\]'):
        model.effects("junk", DATA)
    effect = lb.search("y ~ .", DATA, focus="junk").effects("junk", DATA)
    assert 0.01 < effect["std_error"][0] < 0.016  # which is σ / √n


def test_it_is_saved_with_its_search(model, tmp_path):
    model.save(tmp_path / "m.json")
    loaded = lb.load(tmp_path / "m.json")
    assert loaded.summary() == model.summary()
    same_tables(loaded.predict(DATA), model.predict(DATA), 0)
    assert (
        json.loads((tmp_path / "m.json").read_text())["model"]["spec"]["search"]["formula"]
        == "y ~ ."
    )
    assert loaded.validate(DATA, folds=2) == pytest.approx(model.validate(DATA, folds=2))


def test_validate_repeats_the_search_in_each_fold():
    rng = np.random.default_rng(0)
    x, half = rng.normal(size=(400, 30)), np.arange(400) % 2
    # Each half follows a column of its own, so a search of one half is no use for the other.
    data = of_matrix(x, half=half, y=np.where(half, x[:, 0], x[:, 1] * x[:, 2]) + x[:, 3] / 9)
    data = data.with_columns(pl.col("y") + rng.normal(size=400) / 2)
    model, squares = lb.search("y ~ . - half", data), []
    for side in 0, 1:
        refit = lb.search("y ~ . - half", data.filter(half=side))
        assert refit.formula != model.formula
        squares.append(refit.evaluate(data.filter(half=1 - side))["rmse"] ** 2)
    close(model.validate(data, by="half")["rmse"], np.sqrt(np.mean(squares)), 1e-6)
    with pytest.warns(lb.DataWarning, match="Each fold repeats the search"):
        assert model.validate(data)["folds"] == 5
    with pytest.raises(lb.InputError, match=r"x29.*each fold's search needs"):
        model.validate(data.drop("x29"))


def test_units_order_names_and_sources_change_nothing(model, tmp_path):
    expected = model.predict(DATA)["mean"]
    moved = DATA.with_columns(pl.col("x") * -1e6 + 3e7, pl.col("z") / 1e9, pl.col("y") * 1e5 - 8)
    moved = moved.rename({"x": "an x", "junk": "id2"}).select(pl.nth(range(9, -1, -1)))
    found = lb.search("y ~ .", moved.sample(fraction=1, shuffle=True, seed=0))
    close((found.predict(moved)["mean"] + 8) / 1e5, expected, atol=1e-6)
    for number, part in enumerate(DATA.iter_slices(400)):
        part.write_csv(tmp_path / f"{number}.csv")
    with dask.config.set(scheduler="synchronous"):
        for source in str(tmp_path / "*.csv"), dd.from_pandas(DATA.to_pandas(), npartitions=3):
            found = lb.search("y ~ .", source)
            assert found.formula == model.formula
            same_tables(found.predict(DATA), model.predict(DATA), 1e-6)


def test_a_count_of_two_is_the_row_twice():
    data = DATA[:500].drop("id", "name", "day", "shop").with_columns(n=1 + np.arange(500) % 2)
    weighted = lb.search("y ~ .", data, weights="n", weight_type="count")
    repeated = lb.search("y ~ .", pl.concat([data, data.filter(n=2)]).drop("n"))
    assert weighted.formula == repeated.formula
    same_tables(weighted.predict(data), repeated.predict(data), 1e-5)


def test_a_sample_is_searched_whatever_the_order_and_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr(examples, "_MOST_ROWS", 600)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 4))
    data = of_matrix(x, y=rng.random(20_000) < expit(x[:, 0] / 2 - 4.6))
    first, second = lb.search("y ~ .", data), lb.search("y ~ .", data.reverse())
    assert first.formula == second.formula and list(first.columns) == ["y", "x0"]
    close(first.predict(data)["p_True"].mean(), data["y"].mean(), 0.02)


@pytest.mark.parametrize("name", ["auto", "bayes-poisson", "bayes-negbin", "bayes-gamma"])
def test_classes_counts_and_amounts(name):
    rng, years = np.random.default_rng(0), np.linspace(1, 4, len(ETA))
    mean = years * np.exp(ETA / 2)
    y = {
        "auto": rng.random(len(ETA)) < expit(1.5 * ETA - 1),
        "bayes-poisson": rng.poisson(mean),
        "bayes-negbin": rng.poisson(rng.gamma(4, mean / 4)),
        "bayes-gamma": rng.gamma(3, mean / 3),
    }[name]
    data = DATA.with_columns(y=y, years=years)
    found = lb.search(
        "y ~ . - years" if name == "auto" else "y ~ . + offset(log(years))", data, name
    )
    assert set(found.columns) - {"years", "y"} == {"x", "z", "g", "shop", "day"}
    predicted = found.predict(data)
    if name == "auto":
        assert np.std(predicted["p_True"].to_numpy() - expit(1.5 * ETA - 1)) < 0.1
    else:
        assert np.std(np.log(predicted["mean"].to_numpy() / mean)) < 0.4 * np.std(ETA / 2)


def test_three_classes_each_bring_their_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 5))
    scores = np.column_stack([2 * x[:, 0], 0 * x[:, 0], 2 * x[:, 1] ** 2 - 2])
    data = of_matrix(
        x, y=np.array(list("abc"))[(scores + rng.gumbel(size=(600, 3))).argmax(axis=1)]
    )
    assert set(lb.search("y ~ .", data).columns) == {"y", "x0", "x1"}


def test_a_pair_is_found_though_neither_column_matters_alone():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 25))
    data = of_matrix(x, y=np.sign(x[:, 3] * x[:, 7]) + rng.normal(size=500))
    assert "flex(x3, x7" in lb.search("y ~ .", data).formula
    assert lb.search("y ~ .", data, pairs=False).formula == "y ~ 1"


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("as_class", [False, True])
def test_a_shape_holds_in_every_prediction(as_class):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 3))
    y = np.tanh(3 * x[:, 0]) * (2 + x[:, 1]) + x[:, 1] ** 2 + rng.exponential(size=800)
    x[rng.random(800) < 0.1, 0] = np.nan
    data, grid = of_matrix(x, y=y > 2 if as_class else y), np.linspace(-9, 9, 60)
    found = lb.search("y ~ .", data, shapes={"x0": "increasing"})
    assert found.stats["n_dropped"] == 0 and "flex(x0" not in found.formula
    for other in -3.0, 0.0, 3.0:  # at the first, the rows themselves fall
        predicted = found.predict({"x0": grid, "x1": 0 * grid + other, "x2": 0 * grid})
        assert np.diff(predicted["p_True" if as_class else "mean"]).min() >= -1e-12


def test_words_among_numbers_make_labels():
    rng = np.random.default_rng(0)
    rain = rng.integers(30, size=600)
    words = np.where(rng.random(600) < 0.03, "trace", (rain / 10).astype(str))
    data = pl.DataFrame({"rain": words, "y": rain / 5 + rng.normal(size=600)})
    with pytest.warns(lb.DataWarning, match="words among the numbers of rain"):
        found = lb.search("y ~ .", data)
    assert found.predict({"rain": ["0.1", "2.9", "trace", None, "7"]})["mean"].count() == 5
    assert found.validate(data, folds=3)["rmse"] < 1.2
    assert "flex(rain, k=1)" in lb.search("y ~ .", data, missing="trace").formula


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_columns_with_next_to_nothing_in_them_do_no_harm():
    first = np.arange(400) == 0
    data = DATA[:400].select(
        "z",
        "g",
        "y",
        once=pl.Series(first),
        lone=pl.when(pl.Series(first)).then(1.5),
        word=pl.when(pl.Series(first)).then(pl.lit("a")),
        copy="z",
        void=pl.lit(None, pl.Float64),
    )
    assert set(lb.search("y ~ . + void", data).columns) == {"y", "z", "g"}
    written = lb.fit("y ~ flex(once, z) + flex(lone, word) + flex(void) + flex(once)", data)
    assert written.predict(data)["mean"].is_finite().all()


def test_written_terms_stay():
    formula = lb.search("y ~ . + junk:z + (1 | shop)", DATA).formula
    assert formula.startswith("y ~ z + junk + junk:z + (1 | shop) + flex(x")
    assert formula.count("shop") == 1 and "flex(z" not in formula


def test_a_column_that_only_the_noise_follows_is_kept_for_the_intervals():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 5))
    data = of_matrix(x, y=x[:, 0] + np.exp(0.6 * x[:, 1]) * rng.normal(size=6000))
    held = holds(lb.search("y ~ .", data[:2000]).predict(data[2000:]), data["y"][2000:])
    close([held[x[2000:, 1] > 0].mean(), held[x[2000:, 1] < 0].mean()], [0.95, 0.95], atol=0.02)


@pytest.mark.parametrize("as_class", [False, True])
def test_a_column_that_gives_the_answer_away_is_named(as_class):
    y = DATA["y"] > 1 if as_class else DATA["y"]
    leak = pl.when(y).then(pl.col("z")) if as_class else (y / 3).exp().round(2)
    with pytest.warns(lb.DataWarning, match='^paid gives the answer away.*"- paid"'):
        lb.search("y ~ x + z + paid", DATA.with_columns(y=y, paid=leak))


@quick_and_long("n_tables", [40], [600])
@pytest.mark.parametrize("noise", ["normal", "lognormal", "classes"])
def test_noise_is_seldom_taken_for_an_effect(n_tables, noise):
    rng, n_found = np.random.default_rng(0), 0
    for _ in range(n_tables):
        y = rng.normal(size=300)
        y = {"normal": y, "lognormal": np.exp(y), "classes": y > 0.8}[noise]
        n_found += lb.search("y ~ .", of_matrix(rng.normal(size=(300, 12)), y=y)).formula != "y ~ 1"
    assert n_found <= 0.05 * n_tables


@quick_and_long("n_tables", [120], [1000])
def test_a_kept_column_is_no_surer_for_the_loss_of_its_twin(n_tables):
    rng, held = np.random.default_rng(0), []
    for _ in range(n_tables):
        x = rng.normal(size=(300, 5))
        x[:, 1] = 0.9 * x[:, 0] + 0.44 * x[:, 1]
        data = of_matrix(x, y=x[:, 0] + 0.2 * x[:, 1] + rng.normal(size=300))
        held.append(holds(lb.search("y ~ .", data).effects("x0", data, at=[-1, 1]), 2.0))
    assert_covers(held)


@quick_and_long("n_tables", [110], [1000])
def test_a_column_in_focus_covers_under_confounding(n_tables):
    rng, held = np.random.default_rng(0), []
    for _ in range(n_tables):
        x = rng.normal(size=(300, 5))
        # These sway the treatment much, and the response too little for a search to notice.
        hidden = x[:, 0] + x[:, 1] ** 2
        treated = hidden + rng.normal(size=300) / 2
        data = of_matrix(
            x, t=treated, y=0.3 * treated + 0.12 * hidden + x[:, 2] + rng.normal(size=300)
        )
        found = lb.search("y ~ .", data, focus=["t"], pairs=False)
        held.append(holds(found.effects("t", data), 0.3))
    assert_covers(held)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ .", {"focus": "nothing"}, 'no column "nothing" for focus'),
        ("y ~ . - z", {"focus": "z"}, "focus names z"),
        ("y ~ .", {"focus": "one"}, "one has only one value"),
        ("y ~ .", {"focus": 3}, "focus takes the names"),
        ("y ~ .", {"shapes": {"g": "increasing"}}, "g is a category"),
        ("y ~ .", {"shapes": {"x": "up"}}, '"increasing" or "decreasing"'),
        ("y ~ .", {"pairs": "no"}, "pairs must be True or False"),
        ("y ~ .", {"model": "ols"}, "starts with bayes-"),
        ("y ~ .", {"impute": True}, "no use for impute"),
        ("y ~ .", {"loo": True}, "Use validate"),
        ("y ~ . - 1", {}, "always has an intercept"),
        ("y + z ~ .", {}, "takes one response"),
    ],
)
def test_what_can_not_be_searched_is_refused(formula, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.search(formula, DATA, **options)


def test_the_command_saves_the_model_and_its_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA[:500].drop("shop", "day").rename({"y": "the <y>"}).write_csv("data.csv")
    shown = run("search", "data.csv", "the <y>", "-o", "m.json", "--report", "page.html").stdout
    assert "Terms, by how much they matter" in shown
    assert lb.load("m.json").formula == lb.search("`the <y>` ~ .", "data.csv").formula
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "a new search of the other four fifths" in page and "<y>" not in page
    flags = "--focus", "z,junk", "--no-pairs", "--json"
    formula = json.loads(run("search", "data.csv", "x ~ . - g", *flags).stdout)["formula"]
    assert "fixed(z) + fixed(junk)" in formula
    for flags in ["--report", "data.csv"], ["--shapes", "z"], ["-o", "a", "--report", "a"]:
        run("search", "data.csv", "z", *flags, status=2)


def test_amounts_keep_a_category_whose_few_large_levels_leave_wild_residuals():
    rng = np.random.default_rng(0)
    city, x = rng.integers(46, size=1500), rng.normal(size=1500)
    level = np.where(np.arange(46) == 0, 4.0, rng.normal(size=46) / 2)
    y = np.exp(level[city] + x / 4) * rng.gamma(20, 1 / 20, 1500)
    data = {"city": [f"c{number}" for number in city], "x": x, "y": y}
    assert lb.search("y ~ .", data, "bayes-gamma").stats["left_out"] == {}


def test_a_confounder_whose_term_would_adjust_only_in_part_is_refused():
    rng = np.random.default_rng(0)
    site, (x, e, noise) = rng.integers(60, size=900), rng.normal(size=(3, 900))
    u, arm = rng.normal(size=60)[site], rng.normal(size=60)[site]
    data = {
        "site": site,
        "x": x,
        "t": u + x + e,
        "arm": arm,
        "e": e,
        "y": 3 * u + 2 * x + e + noise,
    }
    with pytest.raises(lb.InputError, match=r"Write C\(site\)"):
        lb.search("y ~ t + x + (1 | site)", data, focus="t")
    with pytest.raises(lb.InputError, match="without that shape"):
        lb.search("y ~ t + x", data, focus="t", shapes={"x": "increasing"})
    slope = lb.search("y ~ t + x + C(site)", data, focus="t").effects("t", data)
    assert slope["lower"][0] < 1 < slope["upper"][0]
    for name in ("arm", "e"):  # constant within the groups, and unrelated to them
        formula = lb.search(f"y ~ {name} + (1 | site)", data, focus=name).formula
        assert formula == f"y ~ fixed({name}) + (1 | site) + flex({name}, k=0)"


def test_a_number_that_never_repeats_is_searched_if_it_is_named():
    year = np.arange(1950, 2020)
    data = {"year": year, "y": year / 10 + np.random.default_rng(0).normal(size=70)}
    assert lb.search("y ~ .", data).stats["left_out"] == {"year": "identifier"}
    assert lb.search("y ~ .", data).validate(data, folds=3)["rmse"] > 2
    assert lb.search("y ~ year", data).validate(data, folds=3)["rmse"] < 1.2


def test_a_name_may_hold_a_backtick():
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    model = lb.search("y ~ .", {"driver`s age": x, "y": x + noise})
    assert model.formula == "y ~ flex(`driver``s age`, k=1)"


@pytest.mark.parametrize("options", [{"focus": "x"}, {"shapes": {"x": "increasing"}}], ids=str)
def test_a_new_hole_or_level_has_its_doubt_in_a_term_that_is_not_flexible(options, tmp_path):
    rng = np.random.default_rng(0)
    site, (x, noise) = rng.integers(35, size=1500), rng.normal(size=(2, 1500))
    level = rng.normal(size=35)[site]
    labels, x = [f"s{number}" for number in site], x + level / 4
    data = pl.DataFrame({"site": labels, "x": x, "y": 2 * x + 2 * level + noise / 2})
    lb.search("y ~ .", data, **options).save(tmp_path / "model.json")
    model = lb.load(tmp_path / "model.json")
    for rows in data, data.with_columns(x=None), data.with_columns(site=pl.lit("new")):
        lower, upper = model.predict(rows)["lower", "upper"].get_columns()
        assert 0.92 < data["y"].is_between(lower, upper).mean() < 0.985


def test_only_a_flex_term_of_one_input_may_have_no_functions():
    data = raw(200)[0]
    for term in "fixed(z, k=0)", "flex(z, junk, k=0)":
        with pytest.raises(lb.InputError, match="k of 1 or more"):
            lb.fit(f"y ~ {term}", data)
