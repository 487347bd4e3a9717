"""`inverse`: an LD50 or a calibration, against Fieller's formula, R and simulations."""

import json
import math
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from linbayes.core.integration.roots import narrowed_brackets
from linbayes.model.questions import effects
from tests.rates import assert_covers, holds
from tests.support import (
    CENSORED,
    GAUSSIAN_CLASSIFIERS,
    MODELS,
    SEVERAL,
    close,
    formula_for,
    no_warnings,
    quick_and_long,
    run,
    same_tables,
    shared,
    wide_table,
)

pytestmark = pytest.mark.filterwarnings("ignore:Far outside:linbayes.DataWarning")
BUDWORM = "cbind(dead, n - dead) ~ sex + log(dose)"
ENDS = ["estimate", "lower", "upper"]
DATA = wide_table(120)


def line(n=12, noise=0.6, seed=0):
    x = np.linspace(1, 10, n)
    return pl.DataFrame(
        {"x": x, "y": 2 + 0.8 * x + np.random.default_rng(seed).normal(0, noise, n)}
    )


def fieller(model, slope, height, t, extra=0.0):
    """Solve (a + b x - height)² = t² (var(a + b x) + extra), which is a quadratic in x."""
    table = model.coefficients()
    places = [table["term"].to_list().index(term) for term in ("Intercept", slope)]
    a, b = table["estimate"].to_numpy()[places] - [height, 0]
    v = model.covariance().drop("term").to_numpy()[np.ix_(places, places)] * t**2
    roots = np.roots([b * b - v[1, 1], 2 * (a * b - v[0, 1]), a * a - v[0, 0] - t**2 * extra])
    return [-a / b, *np.sort(roots)]


@pytest.mark.parametrize(
    "link, inverse, of_mass",
    [
        ("logit", stats.logistic.ppf, [1.54659480599, 2.26214640740, 3.69324961022]),
        ("probit", stats.norm.ppf, [1.51884473283, 2.25806769002, 3.66261436815]),
        ("cloglog", stats.gumbel_l.ppf, [1.60528181506, 2.44104311362, 3.58203113704]),
    ],
)
def test_lethal_doses_are_those_of_dose_p_with_fiellers_limits(link, inverse, of_mass):
    model = lb.fit(BUDWORM, shared("designs/budworm.csv"), "logistic", link=link)
    chances = [0.25, 0.5, 0.9]
    table = model.inverse("dose", chances, given={"sex": "female"})
    assert table.columns == ["value", *ENDS]
    close(np.log(table["estimate"]), of_mass, 1e-7)
    expected = [fieller(model, "log(dose)", inverse(p), stats.norm.ppf(0.975)) for p in chances]
    close(np.log(table[ENDS]), expected, 1e-7)
    by_sex = model.inverse("dose", chances, by="sex")
    same_tables(by_sex.filter(sex="female").drop("sex"), table)


@pytest.mark.parametrize("readings", [None, 1, 3])
@pytest.mark.parametrize("unit, origin", [(1, 0), (1e-9, 0), (1e6, -3e9)])
def test_a_straight_line_gives_the_textbook_calibration_interval(readings, unit, origin):
    plain, values = lb.fit("y ~ x", line(), "ols"), [-4.0, 3.0, 6.5, 10.0, 400.0]
    extra = plain.stats["sigma"] ** 2 / readings if readings else 0.0
    expected = [fieller(plain, "x", value, stats.t.ppf(0.95, 10), extra) for value in values]
    model = lb.fit("y ~ x", line().with_columns(pl.col("x") * unit + origin), "ols")
    table = model.inverse("x", values, readings=readings, level=0.9)
    close((table[ENDS].to_numpy() - origin) / unit, expected, 1e-7)


def test_a_bayesian_interval_is_the_posteriors_own():
    """The ends are the quantiles of -a / b over draws of the coefficients."""
    model = lb.fit("y ~ x", line(8, 1.0))
    draws = model.sample(200_000, 0)
    crossings = (9.0 - draws["Intercept"].to_numpy()) / draws["x"].to_numpy()
    table = model.inverse("x", 9.0)
    close(table["lower", "upper"].row(0), np.quantile(crossings, [0.025, 0.975]), 0.01)


def cases():
    plain = [name for name in MODELS + CENSORED if name not in GAUSSIAN_CLASSIFIERS]
    yield from (pytest.param(formula_for(name), name, {}, id=name) for name in plain)
    for name, (response, more, model, options) in SEVERAL.items():
        yield pytest.param(f"{response} ~ a + b + g{more}", model, options, id=name)
    yield pytest.param("y ~ s(a) + a:g + b + (1 | h)", "reml", {}, id="smooth")
    yield pytest.param("c ~ exp(a / 2) * g + b", "logistic", {"cluster": "h"}, id="transform")


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("formula, name, options", list(cases()))
def test_in_every_model_it_undoes_means(formula, name, options):
    if name == "lasso":
        options = {"alpha": 0.01}
    model, rows = lb.fit(formula, DATA, name, **options), DATA[:5]
    asked = {"given": {"g": "north"}, "level": 0.8} | ({"time": 3} if "Surv" in formula else {})
    value = model.means("a", rows, at=0.3, **asked)["estimate"][-1]
    found = model.inverse("a", value, rows, **asked).row(-1, named=True)
    # The two take different numbers of posterior draws.
    slack = 0.02 if name.startswith("bayes-") else 1e-7
    close(found["estimate"], 0.3, 0, slack)
    if name in ("ridge", "lasso") and found["lower"] is None:
        return
    assert found["lower"] < 0.3 < found["upper"]
    at_ends = model.means("a", rows, at=[found["lower"], found["upper"]], **asked)[-2:]
    gaps = np.abs(at_ends["lower", "upper"].to_numpy() - value).min(axis=1)
    assert (gaps < slack * (at_ends["upper"] - at_ends["lower"]).to_numpy()).all()


@pytest.mark.parametrize("name", GAUSSIAN_CLASSIFIERS)
def test_a_gaussian_classifier_has_an_estimate_and_no_interval(name):
    model = lb.fit("c ~ a + b", DATA, name)
    table = model.inverse("a", 0.6, given={"b": 0.2})
    close(model.predict({"a": table["estimate"], "b": [0.2]})["p_yes"], [0.6], 1e-7)
    assert table["lower"].is_null().all()


def test_without_data_groups_stand_for_their_population():
    model = lb.fit("c ~ a + (1 | h)", DATA, "logistic")
    same_tables(model.inverse("a", 0.6), model.inverse("a", 0.6, DATA))
    known = model.inverse("a", 0.6, given={"h": "h9"})
    assert known["groups"][0] == "known"
    close(model.predict({"a": known["estimate"], "h": ["h9"]})["p_yes"], [0.6], 1e-6)


def test_no_crossing_and_several_are_named():
    x = np.linspace(0, 10, 30)
    rows = {"x": x, "y": 25 - (x - 5.1) ** 2 + np.random.default_rng(0).normal(0, 0.3, 30)}
    model = lb.fit("y ~ x + I(x ** 2)", rows, "ols")
    c, b, a = model.coefficients()["estimate"]
    with pytest.raises(lb.InputError, match="No crossing: the mean is never 40"):
        model.inverse("x", 40)
    for value in 16, c - b * b / (4 * a) - 1e-5:  # the second is just under the peak
        with pytest.raises(lb.InputError, match=r"Several crossings.* and .*between="):
            model.inverse("x", value)
    with pytest.warns(lb.DataWarning, match="No crossing"):
        table = model.inverse("x", [16, 40], between=(5, 10))
    close(table["estimate"][0], np.roots([a, b, c - 16]).max(), 1e-8)
    assert table.row(1) == (40, None, None, None)
    with pytest.raises(lb.InputError, match=r"No crossing.*jump"):
        lb.fit("y ~ I(x > 5)", line(), "ols").inverse("x", 6.5, between=(0, 10))


def test_a_curve_is_not_followed_across_a_pole():
    rows = line().with_columns(y=10 - 8 / pl.col("x") + pl.col("y") / 100)
    model = lb.fit("y ~ I(1 / x)", rows, "ols")
    a, b = model.coefficients()["estimate"]
    close(model.inverse("x", -500)["estimate"], [b / (-500 - a)], 1e-8)
    with pytest.raises(lb.InputError, match="No crossing"):
        model.inverse("x", 12)


@pytest.mark.parametrize("term, least", [("x", -math.inf), ("log(x)", 0), ("log(x + 3)", -3)])
@pytest.mark.parametrize("name", ["logistic", "bayes-logistic"])
def test_a_slope_that_may_be_zero_leaves_the_interval_unbounded(term, least, name):
    rows = {"x": [1, 2, 4, 8], "dead": [4, 5, 4, 6]}
    model = lb.fit(f"cbind(dead, 10 - dead) ~ {term}", rows, name)
    with pytest.warns(lb.DataWarning, match="Unbounded.*on either side"):
        table = model.inverse("x", [0.5, 0.53])
    close(table["lower"], [least] * 2)
    assert (table["upper"] == math.inf).all()


def test_a_steep_curve_has_bounds_though_its_chances_round_to_one():
    rows = {"x": [0, 499, 500, 501, 502, 1000], "dead": [0, 3, 20, 38, 49, 50]}
    model = lb.fit("cbind(dead, 50 - dead) ~ x", rows, "logistic")
    with no_warnings():
        table = model.inverse("x", 0.5)
    close(table[ENDS].row(0), fieller(model, "x", 0.0, stats.norm.ppf(0.975)), 1e-8)


def test_a_counts_interval_ends_where_predict_stops_holding_it():
    rows = line(30).with_columns(y=pl.col("x").round() + 1)
    model = lb.fit("y ~ x", rows, "poisson")
    table = model.inverse("x", 6, readings=1)
    nudged = np.add.outer(table["lower", "upper"].row(0), [-1e-5, 1e-5]).ravel()
    assert holds(model.predict({"x": nudged}), 6).tolist() == [False, True, True, False]


def test_a_date_is_answered_with_dates():
    rows = line().with_columns(day=pl.Series([date(2024, 1, 1) + timedelta(i) for i in range(12)]))
    days = lb.fit("y ~ i", rows.with_columns(i=pl.int_range(12)), "ols").inverse("i", 7.0)
    table = lb.fit("y ~ day", rows, "ols").inverse("day", 7.0, between=("2024-01-01", "2024-02-01"))
    for end in ENDS:
        assert abs(table[end][0] - datetime(2024, 1, 1) - timedelta(days[end][0])).seconds < 1


@pytest.mark.parametrize(
    "column, values, options, message",
    [
        ("g", 0.5, {}, "g is a category"),
        ("z", 0.5, {}, "not a predictor"),
        ("a", 0.5, {}, "depends on g.*given.*data"),
        ("a", 50, {"by": "g"}, "strictly between 0 and 1"),
        ("a", [], {"by": "g"}, "values takes"),
        ("a", math.nan, {"by": "g"}, "values"),
        ("a", 0.5, {"given": {"a": 1}}, "leave a out of given"),
        ("a", 0.5, {"by": "g", "between": (2, 1)}, "between takes a low value"),
        ("a", 0.5, {"by": "g", "sheet": 2}, "without data"),
        ("a", 0.5, {"given": {"g": "east"}, "readings": 1}, "readings is for a measured number"),
        ("a", 0.5, {"readings": 1}, "is of one row.*Set g with given"),
    ],
)
def test_bad_questions_are_named(column, values, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("c ~ a + g", DATA, "logistic").inverse(column, values, **options)


def test_the_command_gives_the_same_table(tmp_path):
    model, saved, rows = lb.fit("y ~ a + g", DATA), tmp_path / "m.json", tmp_path / "rows.csv"
    model.save(saved)
    DATA.write_csv(rows)
    flags = "--given", "g=east", "--readings", 2, "--between", "-50,50", "--json"
    printed = run("inverse", saved, "a", *flags, "--", "-1,2").stdout
    expected = model.inverse("a", [-1, 2], given={"g": "east"}, readings=2)
    same_tables(pl.DataFrame(json.loads(printed)), expected)
    printed = run("inverse", saved, "a", 1, "--data", rows).stdout
    same_tables(pl.read_csv(printed.encode()), model.inverse("a", 1, DATA))


def test_brackets_narrow_onto_roots_jumps_and_poles():
    def miss(x, active):
        return np.choose(active, [np.expm1(50 * x) - 1, np.sign(x - 0.3), x**3])

    ends = np.array([[-1.0, 4.0]] * 3)
    misses = np.transpose([miss(side, np.arange(3)) for side in ends.T])
    ends, misses = narrowed_brackets(miss, ends, misses)
    close(ends[range(3), np.abs(misses).argmin(axis=1)], [math.log(2) / 50, 0.3, 0], 1e-9, 1e-12)


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@quick_and_long("n_fits", [12], [120])
@pytest.mark.parametrize("name", ["gamma", "bayes-gamma"])
def test_the_average_of_skewed_readings_is_covered(name, n_fits):
    rng, x, held = np.random.default_rng(0), np.tile(2.0 ** np.arange(8), 5), []
    for _ in range(n_fits):
        model = lb.fit("y ~ log(x)", {"x": x, "y": rng.gamma(6, x**0.8 / 6)}, name)
        truth = 2 ** rng.uniform(1, 6, 40)
        values = rng.gamma(6, truth**0.8 / 6, (3, 40)).mean(axis=0)
        held.append(holds(model.inverse("x", values, readings=3, level=0.9), truth))
    assert_covers(held, 0.9)


@pytest.mark.calibration
@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_a_bayesian_ld90_is_covered_in_a_small_assay():
    rng, dose, held = np.random.default_rng(0), 2.0 ** np.arange(5), []
    for _ in range(150):
        rows = {"dose": dose, "dead": rng.binomial(10, 1 / (1 + (4 / dose) ** 1.5))}
        model = lb.fit("cbind(dead, 10 - dead) ~ log(dose)", rows, "bayes-logistic")
        try:
            held.append(holds(model.inverse("dose", 0.9), 4 * 9 ** (1 / 1.5)))
        except lb.InputError:  # which is right only if the slope's sign is in doubt
            assert model.coefficients()["lower"][1] < 0
            held.append([False])
    assert_covers(held)


def test_a_reading_has_its_own_precision_whatever_the_weights_unit():
    rng = np.random.default_rng(0)
    x = np.linspace(4, 25, 50)
    rows = pl.DataFrame({"x": x, "y": 3 * x + x * rng.normal(size=50)})
    for unit in 1.0, 1e6:
        weighted = rows.with_columns(w=unit / x**2)
        model = lb.fit("y ~ x", weighted, "ols", weights="w", weight_type="precision")
        found = model.inverse("x", 40, readings=1, given={"w": unit / 225})
        at_ends = model.predict({"x": found["lower", "upper"].row(0), "w": [unit / 225] * 2})
        close([at_ends["upper"][0], at_ends["lower"][1]], [40, 40], 1e-6)
    with pytest.raises(lb.InputError, match=r'precisions.*given=\{"w"'):
        model.inverse("x", 40, readings=1)


def test_a_crossing_near_the_rows_hides_one_that_only_a_doubt_of_the_slope_makes():
    x = np.array([0.0, 1.0])
    model = lb.fit("cbind(k, 400 - k) ~ x", {"x": x, "k": [360, 353]}, link="log")
    with pytest.warns(lb.DataWarning, match="Unbounded"):
        found = model.inverse("x", 0.86)["estimate"][0]
    close(model.means("x", {"x": x}, at=found)["estimate"], [0.86], 0, 2e-3)
    assert 1 < found < 5


def test_by_several_categories_needs_no_rows():
    data = wide_table(120)
    model = lb.fit("y ~ a + g + c", data, "ols")
    table = model.inverse("a", 1.0, by=["g", "c"])
    for row in table.iter_rows(named=True):
        alone = model.inverse("a", 1.0, given={"g": row["g"], "c": row["c"]})
        close(alone["estimate"], [row["estimate"]], 1e-6)
    assert len(table) == data["g"].n_unique() * data["c"].n_unique()


def subjects(count):
    rng, x, k = np.random.default_rng(0), np.tile(np.arange(8.0), count), np.arange(8 * count) // 8
    y = rng.normal(size=count)[k] + rng.normal(1, 0.7, count)[k] * x + rng.normal(0, 0.3, len(x))
    return pl.DataFrame({"x": x, "k": k, "y": y, "w": (k != 2) * 1.0})


def test_each_value_of_by_is_asked_only_at_its_own_points(monkeypatch):
    data, sizes, along = subjects(12), [], effects._along
    model = lb.fit("y ~ x + (1 | k)", data, "reml")

    def counting(asked, points):
        table = along(asked, points)
        sizes.append(len(table["estimate"]))
        return table

    monkeypatch.setattr(effects, "_along", counting)
    alone = model.inverse("x", [3, 4], given={"k": 5})
    of_one = sum(sizes)
    table = model.inverse("x", [3, 4], data, by="k", weights="w")
    assert sum(sizes) < 2 * 12 * of_one  # as some look past the range
    assert table["k"].unique().to_list() == [0, 1, *range(3, 12)]
    close(table.filter(k=5)[ENDS], alone[ENDS], 1e-6)
    with pytest.raises(lb.InputError, match="not split at its commas"):
        model.inverse("x", 3, data, by="k,w")


def test_a_reading_of_a_new_group_is_unbounded_by_the_groups_own_slopes():
    model = lb.fit("y ~ x + (x | k)", subjects(20), "reml")
    with pytest.warns(lb.DataWarning) as caught:
        model.inverse("x", 3, readings=1)
    assert any("of a new k, whose own curve" in str(warning.message) for warning in caught)
    assert np.isfinite(model.inverse("x", 3)[ENDS].to_numpy()).all()
