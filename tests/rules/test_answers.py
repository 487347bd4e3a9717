"""What is said of a right fit is right too: populations, trials, logs, slopes and smooths."""

import html
import io
import re

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit

import linbayes as lb
from linbayes.formula import design
from tests.rates import assert_covers, holds
from tests.support import (
    MODELS,
    WITH_SCALES,
    close,
    formula_for,
    no_warnings,
    quick_and_long,
    response_for,
    run,
    same_models,
    same_tables,
    shared,
    table,
)

DATA = table()
OATS = "yield ~ Variety + nitro + (1 | Block/Variety)"
WITH_INTERVALS = [name for name in MODELS if name not in ("lasso", "gaussian", "lda", "qda")]
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def read(name):
    return pl.read_csv(shared(f"{name}.csv"), infer_schema_length=None)


def test_a_whole_plot_effect_has_its_coefficients_error():
    model = lb.fit(OATS, oats := read("structured/oats"), "reml")
    found = model.effects("Variety", oats)
    close(found["std_error", "df"], [[7.0789, 10]] * 2, 1e-4)
    assert found.columns[-2:] == ["df", "groups"] and found["groups"][0] == "population"
    known = model.effects("Variety", oats, groups="known")
    close(known["std_error"], [3.7144] * 2, 1e-4)
    assert known["groups"][0] == "known"
    assert set(model.effects("Variety", oats, by="Block")["groups"]) == {"known"}
    assert model.means("Block", oats)["groups"][0] == "population and known"


def test_a_new_block_has_new_plots():
    model = lb.fit(OATS, oats := read("structured/oats"), "reml")
    with pytest.warns(lb.DataWarning) as caught:
        found = model.effects("Variety", oats.drop("Block"))
    assert "lack a column of Block:Variety, so they are taken as 3 new" in str(caught[-1].message)
    close(found["std_error"], [16.3706] * 2, 1e-4)
    same_tables(found, model.effects("Variety", oats.with_columns(Block=pl.lit("new"))))
    model, rows = lb.fit(OATS, oats), {"Variety": ["Victory", "Victory", "Marvellous"]}
    draws = model.sample(2000, 0, data=rows | {"nitro": [0] * 3})["mean"].to_numpy().reshape(-1, 3)
    close(draws[:, 0], draws[:, 1])
    assert np.std(draws[:, 2] - draws[:, 0]) > 12


def test_a_plot_that_had_one_treatment_stands_for_the_population_under_both():
    rows = DATA.with_columns(t=pl.col("h") > "h4")
    model = lb.fit("y ~ t + (1 | t:h)", rows, "reml")
    with no_warnings():
        found = [model.effects("t", each) for each in (rows, rows.drop("t"))]
    for each in found:
        close(each["estimate", "std_error", "df"], model.coefficients()[1, [1, 2, -1]], 1e-4)


def test_a_slope_by_group_has_its_coefficients_error():
    rows = read("structured/sleepstudy")
    model = lb.fit("Reaction ~ Days + (1 + Days | Subject)", rows, "reml")
    close(model.effects("Days", rows)["std_error", "df"], [[1.5458, 17]], 1e-4)
    close(model.means("Days", rows, at=[0])["std_error"], [6.8246], 1e-4)
    close(model.effects("Days", rows, groups="known")["std_error"], [0.6641], 1e-3)


@pytest.mark.parametrize("model", ["bayes-poisson", "bayes-logistic"])
def test_the_population_mean_is_the_average_over_new_groups(model):
    found = lb.fit(formula_for(model, "b + (1 + b | h)"), DATA, model)
    draws, rng = found.sample(20_000, 0), np.random.default_rng(0)
    first, slope, rho = (draws[name].to_numpy() for name in draws.columns[2:5])
    assert draws.columns[4] == "cor(Intercept, b | h)"
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    for b in rng.uniform(-1, 2, 2):
        sd = np.sqrt(first**2 + 2 * rho * first * slope * b + (slope * b) ** 2)
        eta = (draws["Intercept"] + b * draws["b"]).to_numpy()[:, None] + np.outer(sd, nodes)
        each = (expit if found.classes else np.exp)(eta) @ weights / weights.sum()
        lower, median, upper = np.quantile(each, [0.025, 0.5, 0.975])
        expected = [each.mean() if found.classes else median, lower, upper]
        row = found.means("b", DATA[:1], at=[b])
        close(row["estimate", "lower", "upper"].row(0), expected, 0, 0.03 * (upper - lower))
        close(row["std_error"], [each.std() if found.classes else (upper - lower) / 3.92], 0.04)


def test_predict_and_means_give_one_number_for_a_new_group():
    model = lb.fit("m ~ b + (1 | g)", DATA, "bayes-poisson")
    predicted = model.predict({"b": [0.0, 1.0]})
    found = model.means("b", {"b": [5.0]}, at=[0, 1])
    close(found["estimate"], predicted["mean"])
    close(found["lower", "upper"], predicted["mean_lower", "mean_upper"], 0.02)
    close(model.effects("b", {"b": [5.0]}, at=[0, 1])["estimate"], np.diff(predicted["mean"]))
    population = model.means("b", DATA, at=[0]).row(0, named=True)
    assert population["lower"] < population["estimate"] < predicted["mean"][0]


@pytest.mark.parametrize("model", ["logistic", "bayes-logistic"])
def test_trials_count_however_they_are_written(model, tmp_path):
    rows = read("answers/trials").with_columns(n=pl.col("bought") + pl.col("left"))
    rows = rows.with_columns(p=pl.col("bought") / pl.col("n"), x=pl.int_range(rows.height) % 5)
    each = rows[np.repeat(np.arange(rows.height), rows["n"])]
    each = each.with_columns(y=pl.int_range(pl.len()).over(rows.columns) < pl.col("bought"))
    spellings = [
        ("y", each, {}),
        ("cbind(bought, left)", rows, {}),
        ("cbind(bought, n - bought)", rows, {}),
        ("p", rows, {"weights": "n"}),
    ]
    fits = [lb.fit(f"{y} ~ page * region", data, model, **how) for y, data, how in spellings]
    found = [fit.effects("page", each[1]) for fit, each in zip(fits, spellings, strict=True)]
    found.append(fits[2].effects("page", rows.drop("bought", "left")))
    for each in found:
        close(each["estimate"], [-0.015647], 1e-4 if model == "logistic" else 0.05)
        close(each["std_error"], found[0]["std_error"], 0.01)
    centred = [lb.fit(f"{y} ~ page + scale(x)", data, model, **how) for y, data, how in spellings]
    for each in centred:
        same_tables(each.coefficients(), centred[0].coefficients(), 1e-5)
    fits[1].report(rows, tmp_path / "page.html")
    assert re.search(r"is 1\.[56]\d percentage points lower", (tmp_path / "page.html").read_text())


def test_a_ratio_of_a_logged_response_is_of_the_response():
    cars = read("real/mtcars")
    model = lb.fit("log(mpg) ~ C(am)", cars, "ols")
    found, slope = model.effects("am", cars, ratio=True), model.coefficients()[1]
    close(found["estimate"], [1.41431], 1e-5)
    close(found["lower", "upper"], np.exp(slope["lower", "upper"].to_numpy()))
    close(found["p_value", "df"], slope["p_value", "df"])
    lasso = lb.fit("log(mpg) ~ C(am)", cars, "lasso", alpha=1e-9)
    close(lasso.effects("am", cars, ratio=True)["estimate"], [1.41431], 1e-5)


@pytest.mark.parametrize("response", ["log(v)", "log(v + 1)"])
@pytest.mark.parametrize(
    ("model", "terms", "options"),
    [
        ("ols", "", {}),
        ("bayes-linear", "", {}),
        ("bayes-linear", "", {"noise": "~ a"}),
        ("bayes-student", "", {}),
        ("reml", " + (1 | h)", {}),
        ("bayes-linear", " + (1 | h)", {}),
    ],
)
def test_means_in_the_original_units_are_those_of_predict(response, model, terms, options):
    found = lb.fit(f"{response} ~ a + g{terms}", DATA, model, **options)
    asked = {"units": "original", "groups": "known"}

    def mean(**changes):
        return found.predict(DATA.with_columns(**changes), units="original")["mean"].mean()

    expected = np.array([mean(g=pl.lit(level)) for level in ("east", "north", "south")])
    means = found.means("g", DATA, **asked)
    close(means["estimate"], expected)
    assert (means["lower"] < means["estimate"]).all() and (means["estimate"] < means["upper"]).all()
    close(found.effects("g", DATA, **asked)["estimate"], expected[1:] - expected[0])
    ratios = found.effects("g", DATA, groups="known", ratio=True)["estimate"]
    close(ratios, expected[1:] / expected[0], 0.005)
    slope = (mean(a=pl.col("a") + 1e-4) - mean(a=pl.col("a") - 1e-4)) / 2e-4
    close(found.effects("a", DATA, **asked)["estimate"], [slope], 1e-5)


@pytest.mark.calibration
@pytest.mark.parametrize("model", ["ols", "bayes-linear", "reml"])
def test_a_mean_in_the_original_units_is_covered(model):
    rng, covered, group = np.random.default_rng(0), [], np.arange(120) // 4
    sd, terms = (0.7, " + (1 | h)") if model == "reml" else (0.0, "")
    n_refused = 0
    for _ in range(300):
        x = rng.normal(size=120)
        logs = 0.5 * x + sd * rng.normal(size=30)[group] + rng.normal(size=120)
        rows = {"x": x, "h": group, "y": np.exp(logs)}
        fit = lb.fit(f"log(y) ~ x{terms}", rows, model)
        try:
            mean = fit.means("x", rows, at=[1], units="original")
        except lb.InputError as error:  # a false alarm, which counts as a miss too
            assert "The rows deny this model's mean" in str(error)
            n_refused += 1
            covered.append(False)
        else:
            covered.append(mean["lower"][0] < np.exp(0.5 + (1 + sd**2) / 2) < mean["upper"][0])
    assert n_refused <= 3
    assert_covers(covered)


def test_units_reach_the_plots_and_the_report(tmp_path):
    model = lb.fit("log(v) ~ a", DATA)
    ax = lb.plot.curve(model, DATA, units="original")
    x, y = next(line for line in ax.lines if line.get_label() == "Fit").get_data()
    close(y, model.predict({"a": x}, units="original")["mean"])
    close(np.sort(ax.collections[0].get_offsets()[:, 1]), DATA["v"].sort())
    assert ax.get_ylabel() == "v"
    model.report(DATA, tmp_path / "page.html", units="original")
    high, low, size = re.search(
        r"Where a is (\S+) rather than (\S+), v is (\S+) h", (tmp_path / "page.html").read_text()
    ).groups()
    expected = model.effects("a", DATA, at=[low, high], units="original")["estimate"]
    close([float(size)], expected, 5e-3)


def test_an_amount_on_the_log_scale_gets_a_warning():
    model, loss = lb.fit("log(v) ~ a", DATA), lb.UnitLoss(3, 1)
    for call in (model.predict, model.evaluate, model.validate):
        with pytest.warns(lb.DataWarning, match='log scale.* give units="original"'):
            call(DATA, loss=loss)
        with no_warnings():
            call(DATA, loss=loss, units="original")
    with pytest.raises(lb.InputError, match="written as log"):
        lb.fit("v ~ a", DATA).means("a", DATA, at=[0], units="original")


def test_a_slope_at_the_edge_of_a_domain():
    rows = read("answers/zeros_in_log")
    close(lb.fit("y ~ log(x + 1)", rows, "ols").effects("x", rows)["estimate"], [0.189147], 1e-5)
    with pytest.raises(
        lb.InputError, match=r"sqrt\(x\) has no finite slope in row \d+, where x is 0,"
    ):
        lb.fit("y ~ sqrt(x)", rows, "ols").effects("x", rows)
    with pytest.raises(lb.InputError, match=r"^log\(x \+ 1\) is .* once x is set to -3\."):
        lb.fit("y ~ log(x + 1)", rows, "ols").means("x", rows, at=[-3])


@pytest.mark.parametrize("model", ["ols", "logistic", "poisson"])
@pytest.mark.parametrize(
    ("term", "derivative"),
    [
        ("log(x + 1)", lambda x: 1 / (x + 1)),
        ("I(x ** 1.5 / (1 + x ** 1.5))", lambda x: 1.5 * x**0.5 / (1 + x**1.5) ** 2),
        ("I(x * sqrt(x) / 1e9)", lambda x: 1.5e-9 * x**0.5),
        ("sin(x)", np.cos),
        ("exp(-x)", lambda x: -np.exp(-x)),
    ],
)
def test_slopes_over_any_range(model, term, derivative):
    x = np.append([0, 0], np.exp(np.linspace(-9, 14, 148)))
    found = lb.fit(formula_for(model, term), rows := DATA.with_columns(x=x), model)
    mean = found.predict(rows)["p_yes" if found.classes else "mean"].to_numpy()
    slopes = {"ols": 1, "poisson": mean, "logistic": mean * (1 - mean)}[model] * derivative(x)
    expected = found.coefficients()["estimate"][1] * slopes.mean()
    close(found.effects("x", rows)["estimate"], [expected], 1e-6)
    small = found.coefficients()["estimate"][1] * slopes[2:20].mean()
    close(found.effects("x", rows[2:20])["estimate"], [small], 1e-6)


def test_a_slope_beside_one_far_value():
    rows = DATA.with_columns(DATA["a"].clone().scatter(0, 1e7))
    rows = rows.with_columns(c=rows["c"].clone().scatter(0, "yes"))
    model = lb.fit("c ~ a", rows, "logistic")
    p = model.predict(rows)["p_yes"]
    expected = model.coefficients()["estimate"][1] * (p * (1 - p)).mean()
    close(model.effects("a", rows)["estimate"], [expected], 1e-6)


def held_by_band(model, rows):
    found = lb.fit("y ~ s(x)", rows, model).predict(rows)
    return ((found["mean_lower"] <= rows["truth"]) & (rows["truth"] <= found["mean_upper"])).mean()


@pytest.mark.parametrize("model", ["bayes-linear", "reml"])
@pytest.mark.parametrize("name", ["skewed_x", "far_x"])
def test_a_band_holds_the_curve_of_a_skewed_column(model, name):
    assert held_by_band(model, read(f"answers/{name}")) > 0.9


SKEWED = {
    "log": (lambda rng: np.exp(2 * rng.normal(size=300)), np.log),
    "saturating": (lambda rng: np.exp(1.5 * rng.normal(size=300)), lambda x: 3 * x / (1 + x)),
    "far": (lambda rng: np.append(rng.uniform(0, 10, 299), 1e4), lambda x: np.sin(x.clip(0, 10))),
    "tails": (lambda rng: rng.standard_t(1.5, 300), lambda x: 2 * np.tanh(x)),
    "zeros": (lambda rng: rng.exponential(size=300) * (rng.random(300) > 0.45), np.sin),
}


@pytest.mark.calibration
@pytest.mark.parametrize("name", SKEWED)
def test_bands_cover_on_skewed_columns(name):
    rng, (column, curve), found = np.random.default_rng(0), SKEWED[name], []
    for _ in range(80):
        truth = curve(x := column(rng))
        rows = pl.DataFrame({"x": x, "truth": truth, "y": truth + rng.normal(0, 0.3, 300)})
        found.append(held_by_band("bayes-linear", rows))
    assert 0.92 <= np.mean(found) <= 0.99


def test_knots_follow_the_rows_from_any_source_in_any_order(tmp_path, monkeypatch):
    rows = DATA.with_columns(x=(3 * pl.col("a")).exp().round(2))
    repeated = rows[np.repeat(np.arange(150), rows["w"])]
    expected = lb.fit("y ~ s(x)", repeated)
    same_models(
        lb.fit("y ~ s(x)", rows, weights="w", weight_type="count"), expected, repeated, 1e-6
    )
    moved = repeated.with_columns(x=5e6 - 1e3 * pl.col("x"))
    same_tables(lb.fit("y ~ s(x)", moved).predict(moved), expected.predict(repeated), 1e-6)
    repeated.sort("x").write_csv(tmp_path / "rows.csv")
    monkeypatch.setattr(design.Design, "block_rows", 31)
    for source in (tmp_path / "rows.csv", dd.from_pandas(repeated.reverse().to_pandas(), 3)):
        same_models(lb.fit("y ~ s(x)", source), expected, repeated, 1e-6)
    expected.save(tmp_path / "m.json")
    assert lb.load(tmp_path / "m.json").predict(rows).equals(expected.predict(rows))
    beyond = expected.predict({"x": repeated["x"].max() * np.array([1, 2, 3])})["mean"]
    close(np.diff(beyond, 2), [0], 0, 1e-7)
    up, down = (expected.predict(rows.with_columns(pl.col("x") + h))["mean"] for h in (1e-8, -1e-8))
    slope = expected.effects("x", rows.drop("w"))["estimate"]
    close(slope, [(up - down).mean() / 2e-8], 1e-4)


def test_the_test_of_a_straight_smooth():
    found = lb.fit("y ~ s(x)", read("answers/straight"), "reml").anova()
    assert 0.6e-6 < found["p_value"].item() < 2.4e-6  # mgcv has 1.2e-6
    close(found["p_value"], stats.f.sf(found["statistic"], found["df"], found["df_error"]))


@pytest.mark.calibration
@pytest.mark.parametrize("grouped", [False, True])
def test_the_test_of_a_smooth_keeps_its_size(grouped):
    repeats = 600
    low, high = np.array(stats.binom.interval(0.99, repeats, 0.05)) / repeats
    if grouped:
        high = max(high, 0.087)  # mgcv's size on 2,000 such tables
    rng, group, found = np.random.default_rng(0), np.arange(120) // 4, []
    for _ in range(repeats):
        rows = {"x": rng.random(120), "y": rng.normal(size=120), "h": group}
        if grouped:  # x varies between the groups alone
            rows |= {"x": rows["x"][group], "y": rows["y"] + rng.normal(size=30)[group]}
        model = lb.fit("y ~ s(x) + (1 | h)" if grouped else "y ~ s(x)", rows, "reml")
        found.append(model.anova()["p_value"].item() < 0.05)
    assert low <= np.mean(found) <= high


def test_a_measurement_as_by_is_refused():
    with pytest.raises(lb.InputError, match="by takes labels, and z is a measurement"):
        lb.fit("y ~ s(x, by=z)", read("answers/varying_slope"))
    with pytest.raises(lb.InputError, match="by takes labels, and b is a measurement"):
        lb.fit("y ~ s(a, by=b)", table(30_000))
    for z in (pl.int_range(150) % 9, pl.int_range(150) % 3 + 0.5):
        rows = DATA.with_columns(z=z)
        edf = lb.fit("y ~ s(a, by=z, k=4)", rows, "reml").stats["edf"]
        assert len(edf) == rows["z"].n_unique()


@pytest.mark.parametrize("model", ["reml", "bayes-linear"])
def test_two_names_for_one_grouping(model, tmp_path):
    rows = read("answers/two_labels")
    with pytest.warns(lb.DataWarning, match="code and name are one grouping"):
        found = lb.fit("y ~ x + (1 | code) + (1 | name)", rows, model)
    found.save(tmp_path / "m.json")
    same_models(lb.load(tmp_path / "m.json"), lb.fit("y ~ x + (1 | code)", rows, model), rows)
    if model == "reml":
        close(found.scales()["estimate"], [1.7898], 1e-4)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("h + (1 | h)", "h is a grouping, and the category h"),
        ("g * c + (1 | g:c)", "g:c is a grouping, and the category g:c"),
        ("C(number) + (1 | h)", r"h is a grouping, and the category C\(number\)"),
        ("a * g + (0 + a | g)", "g is a grouping, and the category a:g"),
        ("(1 | h/number)", "h and h:number are one grouping"),
        ("(1 + a | h) + (1 + b | number)", "h and number are one grouping"),
        ("a + (1 + a | pair)", "pair has 2 correlated effects for each of its 75 levels"),
        ("g + (1 | h/g)", None),
        ("g + (0 + a | g)", None),
        ("(1 | h) + (0 + a | number)", None),
    ],
)
def test_what_the_design_cannot_tell_apart_is_named(terms, message):
    rows = DATA.with_columns(number=pl.col("h").str.slice(1).cast(int), pair=pl.int_range(150) // 2)
    with pytest.warns(lb.DataWarning, match=message) if message else no_warnings():
        lb.fit(f"y ~ {terms}", rows)


@pytest.mark.parametrize("model", ["ols", "poisson"])
def test_dummies_nested_in_the_clusters(model):
    rng, firm = np.random.default_rng(0), np.repeat(np.arange(40), 10)
    rows = pl.DataFrame({"firm": firm, "x": rng.normal(size=400), "y": rng.poisson(9, 400)})
    with pytest.warns(lb.DataWarning, match=r"C\(firm\) is nested in the clusters of firm"):
        found = lb.fit("y ~ x + C(firm)", rows, model, cluster="firm").coefficients()
    plain = lb.fit("y ~ x + C(firm)", rows, model).coefficients()
    close(found["std_error"][2:], plain["std_error"][2:], 0.01)
    assert (found["p_value"][2:] < 0.05).sum() <= 6
    if model == "ols":
        within = rows.select(pl.col("x", "y") - pl.col("x", "y").mean().over("firm"))
        x, y = within.to_numpy().T
        sums = np.bincount(firm, x * (y - found["estimate"][1] * x))
        close(found["std_error"][1], np.sqrt(sums @ sums * 40 / 39 * 399 / 359) / (x @ x))
    for treated in (firm == 3, firm != 3):
        with pytest.warns(lb.DataWarning, match="t is nested in the clusters"):
            lb.fit("y ~ x + t", rows.with_columns(t=treated * 1), model, cluster="firm")
    with no_warnings():
        lb.fit("y ~ x + t", rows.with_columns(t=firm % 2), model, cluster="firm")


@quick_and_long("repeats", (60,), (200,))
def test_gamma_says_when_the_noise_is_not_gamma(repeats):
    rng, warned = np.random.default_rng(0), []
    for _ in range(repeats):
        x = rng.normal(size=300)
        for noise in (rng.lognormal(0, 1, 300), rng.gamma(1, 1, 300), rng.gamma(8, 1, 300)):
            model = lb.fit("y ~ x", {"x": x, "y": np.exp(x / 2) * noise}, "gamma")
            warned.append('errors="robust"' in model.summary())
    lognormal, *gamma = np.reshape(warned, (-1, 3)).mean(axis=0)
    assert lognormal > 0.8 and max(gamma) < 0.07
    rows = {"x": x, "y": rng.lognormal(0, 1.5, 300)}
    with pytest.warns(lb.DataWarning, match="Pearson's dispersion is .* too narrow"):
        lb.fit("y ~ x", rows, "gamma")
    with no_warnings():
        lb.fit("y ~ x", rows, "gamma", errors="robust")


def test_given_and_several_columns():
    model = lb.fit("y ~ a * g + b * c", DATA, "ols")
    fixed = DATA.with_columns(a=1.5, c=pl.lit("no"))
    given = {"a": 1.5, "c": "no"}
    same_tables(model.effects("g", DATA.drop("a"), given=given), model.effects("g", fixed))
    same_tables(model.effects("b", DATA, given=given), model.effects("b", fixed))
    grid = model.means(["g", "a"], DATA, at={"a": [0, 1.5]})
    assert grid.columns == ["g", "a", "estimate", "std_error", "lower", "upper", "df"]
    same_tables(grid[3:].drop("a"), model.means("g", DATA, given={"a": 1.5}))
    pairs = model.effects(["g", "c"], DATA)
    assert pairs["contrast"][-1] == "south, yes - east, no"
    cells = model.means(["g", "c"], DATA)["estimate"]
    close(pairs["estimate"], cells[1:] - cells[0])
    for options, message in [
        ({"given": {"g": "east"}}, "only once"),
        ({"given": {"c": "maybe"}}, 'no level "maybe"'),
        ({"given": {"a": "x"}}, 'given has "x"'),
        ({"given": {"c": "no"}, "by": "c"}, "both given"),
        ({"given": 3}, "by column"),
        ({"at": {"a": [1]}}, "use given"),
        ({"groups": "all"}, "population"),
    ]:
        with pytest.raises(lb.InputError, match=message):
            model.means("g", DATA, **options)


@pytest.mark.slow
def test_simultaneous_answers_are_tukeys_and_dunnetts():
    model = lb.fit("y ~ h", rows := DATA[:90], "ols")
    samples = [part["y"].to_numpy() for part in rows.sort("h").partition_by("h")]
    found, tukey = (
        model.effects("h", rows, pairs=True, simultaneous=True),
        stats.tukey_hsd(*samples),
    )
    first, second = np.triu_indices(10, 1)
    close(found["p_value"], tukey.pvalue[second, first], 1e-5, 1e-6)
    close(found["lower"], tukey.confidence_interval().low[second, first], 1e-6)
    np.random.seed(0)
    dunnett = stats.dunnett(*samples[1:], control=samples[0])
    found = model.effects("h", rows, simultaneous=True)
    close(found["p_value"], dunnett.pvalue, 0, 3e-3)
    close(
        (found["upper"] - dunnett.confidence_interval().high) / found["std_error"], [0] * 9, 0, 0.02
    )


@pytest.mark.parametrize("model", ["bayes-linear", "bayes-poisson"])
def test_simultaneous_credible_intervals_hold_together(model):
    found = lb.fit(formula_for(model, "g * c + (1 | h)"), DATA, model)
    cells = found.means("g", DATA.filter(h="h3"), by="c", groups="known", simultaneous=True)
    draws = found.sample(40_000, 0, data=cells["g", "c"].with_columns(h=pl.lit("h3")))
    draws = draws["mean"].to_numpy().reshape(-1, cells.height)
    inside = (cells["lower"].to_numpy() < draws) & (draws < cells["upper"].to_numpy())
    close(inside.all(axis=1).mean(), 0.95, 0, 0.006)


def test_tables_that_use_t_or_f_give_their_degrees_of_freedom():
    for model, options, df in [
        ("ols", {}, 146),
        ("gamma", {}, 146),
        ("poisson", {"cluster": "h"}, 9),
    ]:
        found = lb.fit(formula_for(model, "a + g"), DATA, model, **options)
        tables = [found.coefficients(), found.means("g", DATA, by="c"), found.contrast({"a": 1})]
        assert all((each["df"] == df).all() for each in tables)
        assert found.anova()[:, -1].to_list() == [df] * 2
    for model in ("poisson", "bayes-linear"):
        found = lb.fit(formula_for(model, "a + g"), DATA, model)
        assert "df" not in found.coefficients() and "df" not in found.effects("g", DATA)


def test_the_new_arguments_on_the_command_line(tmp_path):
    DATA.write_csv(data := tmp_path / "rows.csv")
    (model := lb.fit("log(v) ~ a * g + c + (1 | h)", DATA, "reml")).save(
        saved := tmp_path / "m.json"
    )
    flags = ["--at", "a=0,1", "--given", "c=yes", "--groups", "known", "--units", "original"]
    options = {"at": {"a": [0, 1]}, "given": {"c": "yes"}, "groups": "known", "units": "original"}
    for name in ("means", "effects"):
        shown = run(name, saved, data, "g", "a", *flags, "--simultaneous").stdout
        expected = getattr(model, name)(["g", "a"], DATA, simultaneous=True, **options)
        same_tables(pl.read_csv(io.StringIO(shown)), expected)
    assert "as in week=19" in run("means", saved, data, "g", "--given", "c", status=2).stderr


def test_means_along_a_number_are_lines_and_no_row_is_cut_off():
    model = lb.fit("y ~ a * g + h", DATA, "ols")
    found = model.means(["g", "a"], DATA, at={"a": np.linspace(-2, 2, 50)})
    ax = lb.plot.effects(found)
    assert [line.get_label() for line in ax.lines] == ["g east", "g north", "g south"]
    close(ax.lines[1].get_xydata(), found.filter(g="north")["a", "estimate"])
    for found in (model.effects("h", DATA, pairs=True), model.effects("g", DATA, by="h")):
        marks = [line for line in lb.plot.effects(found).lines if line.get_marker() != "None"]
        close(np.sort(np.concatenate([m.get_xdata() for m in marks])), found["estimate"].sort())


def test_the_curve_of_a_population_is_its_means():
    model = lb.fit("m ~ a + (1 | g)", DATA, "bayes-poisson")

    def drawn(**options):
        ax = lb.plot.curve(model, DATA, **options)
        return next(line for line in ax.lines if line.get_label() == "Fit").get_xydata()[::60].T

    (x, y), (_, average) = drawn(), drawn(groups="known")
    means = model.means("a", DATA, at=x)
    close((y - means["estimate"]) / means["std_error"], 0 * y, 0, 0.02)
    assert not np.allclose(y, average, rtol=1e-3)


def split_plot(rng):
    plot = np.repeat(np.arange(12), 4)
    y = rng.normal(size=6)[plot // 2] + rng.normal(size=12)[plot] + rng.normal(size=48)
    return "y ~ x + (1 | block/x)", {
        "block": plot // 2,
        "x": np.array(["a", "b"])[plot % 2],
        "y": y,
    }


def varying_slopes(rng):
    g, x = np.repeat(np.arange(15), 6), np.tile(np.arange(6.0), 15)
    y = rng.normal(size=15)[g] + rng.normal(0, 0.5, 15)[g] * x + rng.normal(size=90)
    return "y ~ x + (1 + x | g)", {"g": g, "x": x, "y": y}


@pytest.mark.calibration
@pytest.mark.parametrize("model", ["reml", "bayes-linear"])
@pytest.mark.parametrize("study", [split_plot, varying_slopes])
def test_effects_cover_in_grouped_designs(model, study):
    rng, covered = np.random.default_rng(0), []
    for _ in range(250):
        formula, rows = study(rng)
        covered.append(holds(lb.fit(formula, rows, model).effects("x", rows), 0))
    assert_covers(covered)


@pytest.mark.parametrize(
    ("model", "terms"),
    [(name, "") for name in WITH_INTERVALS] + [(name, " + (1 | h/t)") for name in WITH_SCALES],
)
def test_one_question_has_one_answer(model, terms, tmp_path):
    """Rule 10, for the effect of a two-level category."""
    rows = table(400).select(
        "h",
        response_for(model),
        t=pl.when(pl.col("g") == "north").then(pl.lit("b")).otherwise(pl.lit("a")),
    )
    found = lb.fit(formula_for(model, f"t{terms}"), rows, model)
    if terms:  # a report of its own rows would refit the model twenty times
        rows = rows[1:]
    coefficient, means = found.coefficients().row(1, named=True), found.means("t", rows)
    effect = found.effects("t", rows).row(0, named=True)
    error, slack = coefficient["std_error"], 0.03 if "p_positive" in effect else 1e-4
    ends = [coefficient[key] for key in ("estimate", "lower", "upper")]

    def agrees(row, link=np.asarray):
        close(link([row[key] for key in ("estimate", "lower", "upper")]), ends, 0, slack * error)

    agrees(found.contrast({"t[T.b]": 1}).row(0, named=True))
    close(np.diff(means["estimate"]), [effect["estimate"]], 0, 3 * slack * effect["std_error"])
    if "ratio" in coefficient:
        ratio = found.effects("t", rows, ratio=True).row(0, named=True)
        agrees(ratio | {"estimate": coefficient["ratio"]}, np.log)
        close(ratio["estimate"], coefficient["ratio"], error**2)  # a mean, against a median
    elif "odds_ratio" not in coefficient:
        agrees(effect)
    if "p_positive" in effect:
        draws = found.sample(100_000, 0)["t[T.b]"].to_numpy()
        close([draws.mean(), *np.quantile(draws, [0.025, 0.975])], ends, 0, 0.05 * error)
        close(effect["p_positive"], np.mean(draws > 0), 0, 0.005)
    elif not found.classes:
        close(found.anova()["p_value"], [coefficient["p_value"]], 1e-3)
    if not terms:
        predicted = found.predict({"t": ["a", "b"]})["p_yes" if found.classes else "mean"]
        close(means["estimate"], predicted, 0, slack * means["std_error"].max())
    found.report(rows, tmp_path / "page.html")
    page = html.unescape((tmp_path / "page.html").read_text())
    interval = r"\(95% interval: (\S+)( lower)? to (\S+)(?: higher)?\)"
    pattern = rf"is b rather than a, .*? is (\S+) [a-z ]*higher {interval}"
    estimate, lower, is_below_zero, upper = re.search(pattern, page).groups()
    said = np.array([estimate, f"-{lower}" if is_below_zero else lower, upper], float)
    said /= 100 if found.classes else 1
    close(said, [effect[key] for key in ("estimate", "lower", "upper")], 5e-3)
