"""Curves through outliers, far from 0, at a bound, and against their own direction."""

import numpy as np
import polars as pl
import pytest
from scipy.optimize import least_squares
from scipy.special import expit

import linbayes as lb
from tests.model.curves.assays import BY_DRUG, BY_PLATE, DATA
from tests.support import close

DOSES, TIMES = np.repeat(np.append(0, 3.0 ** np.arange(6)), 3), np.arange(21.0)
NOISE = np.random.default_rng(3).normal(0, 3, 21)
RISE = DOSES / (DOSES + 15)
CURVES = {
    "hill": (DOSES, 100 - 90 * RISE),
    "emax": (DOSES, 10 + 90 * RISE),
    "michaelis": (DOSES, 100 * RISE),
    "logistic": (TIMES, 100 * expit((TIMES - 10) / 2)),
    "gompertz": (TIMES, 100 * np.exp(-np.exp((8 - TIMES) / 3))),
    "decay": (TIMES, 10 + 90 * 2 ** (-TIMES / 3)),
}
FALLING, DECAY = CURVES["hill"][1] + NOISE, CURVES["decay"][1] + NOISE / 2


def assert_agree(table, reference, errors, columns=("estimate",)):
    """Assert that two tables of coefficients are within some standard errors of each other."""
    for column in columns:
        close((table[column] - reference[column]) / reference["std_error"], 0, 0, errors)


def with_value(y, row, value):
    return np.where(np.arange(len(y)) == row, value, y)


@pytest.mark.parametrize(("row", "value"), [(0, 1e6), (1, -1000), (9, 200), (20, 1e30)])
@pytest.mark.parametrize("name", CURVES)
def test_under_student_noise_an_outlier_is_as_good_as_no_row(name, row, value):
    (x, mean), formula = CURVES[name], f"y ~ {name}(x)"
    rows = pl.DataFrame({"x": x, "y": with_value(mean + NOISE, row, value)})
    table = lb.fit(formula, rows, "bayes-student").coefficients()
    without = lb.fit(formula, rows.filter(pl.col("y") != value), "bayes-student").coefficients()
    assert_agree(table, without, 0.5)
    close(table["std_error"] / without["std_error"], 1.2, 0, 0.4)


def test_a_student_hill_agrees_with_robust_least_squares():
    x = np.repeat([0, 1, 3, 10, 30, 100, 300.0], 5)
    y = with_value(5 + 95 * x / (x + 20) + np.random.default_rng(1).normal(0, 5, 35), 7, 1e5)

    def misses(p):
        return y - p[0] - (p[1] - p[0]) * x ** p[3] / (x ** p[3] + p[2] ** p[3])

    peer = least_squares(misses, [5, 100, 20, 1], loss="cauchy", f_scale=10).x
    table = lb.fit("y ~ hill(x)", {"x": x, "y": y}, "bayes-student").coefficients()
    close((table["estimate"] - peer) / table["std_error"], 0, 0, 0.3)


@pytest.mark.parametrize("row", [3, 16, 19])
def test_a_written_curve_passes_an_outlier_and_keeps_to_the_side_of_its_start(row):
    mean = 10 + 90 / (1 + (DOSES / 15) ** 3)
    formula = "y ~ c + (d - c) / (1 + (x / e) ** b)"
    rows = {"x": DOSES + 0.1, "y": with_value(mean + 2 * NOISE, row, 900)}
    start = {"c": 0, "d": 80, "b": 2, "e": 10}
    table = lb.fit(formula, rows, "bayes-student", start=start).coefficients()
    close(table["lower", "upper"][:2].to_numpy(), [[10, 10], [100, 100]], 0, 12)
    assert table["lower"][2] > 0


@pytest.mark.parametrize(
    "options",
    [
        {"parameters": BY_DRUG},
        {"parameters": BY_PLATE},
        {"parameters": BY_DRUG, "noise": "~ drug"},
        {"parameters": BY_DRUG, "weights": "w", "weight_type": "count"},
        {"parameters": BY_DRUG, "weights": "w", "weight_type": "precision"},
    ],
)
def test_outliers_leave_a_ratio_of_potencies_alone(options):
    rows = DATA.with_columns(y=with_value(with_value(DATA["y"], 5, 1e5), 26, -3000))
    table, without = (
        lb.fit("y ~ hill(dose)", each, "bayes-student", **options).coefficients(part="ed50")
        for each in (rows, rows.filter(pl.col("y").abs() < 1000))
    )
    assert_agree(table, without, 0.3)
    close(table["std_error"] / without["std_error"], 1.1, 0, 0.3)


def test_a_steep_decay_is_not_taken_for_outliers():
    rows = {"x": TIMES, "y": 1000 * 4**-TIMES + NOISE / 3}
    table = lb.fit("y ~ decay(x)", rows, "bayes-student").coefficients()
    assert_agree(table, lb.fit("y ~ decay(x)", rows, "ols").coefficients(), 1)


@pytest.mark.parametrize("model", ["bayes-linear", "bayes-student"])
@pytest.mark.parametrize("first", [-30, 1, 30, 50, 100])
def test_a_decay_has_one_half_life_from_any_origin(first, model):
    near, far = (lb.fit("y ~ decay(x)", {"x": TIMES + t, "y": DECAY}, model) for t in (0, first))
    assert_agree(far.coefficients()[1:], near.coefficients()[1:], 0.2, ("lower", "upper"))
    assert_agree(far.coefficients()[1:], near.coefficients()[1:], 0.06)
    close(far.predict({"x": TIMES + first})["mean"], near.predict({"x": TIMES})["mean"], 0, 0.05)
    close(far.stats["log_evidence"], near.stats["log_evidence"], 0, 0.05)


@pytest.mark.parametrize(
    ("model", "twin", "parameters"),
    [
        ("bayes-linear", "ols", {"initial": "~ g"}),
        ("bayes-linear", "ols", {"initial": "~ g", "half_life": "~ g"}),
        ("bayes-linear", "reml", {"initial": "~ (1 | g)"}),
        ("bayes-poisson", "poisson", None),
    ],
)
def test_a_late_decay_agrees_with_its_classical_twin_from_0(model, twin, parameters):
    rng, x, g = np.random.default_rng(0), np.tile(TIMES, 5), np.repeat(range(5), 21)
    mean = 10 + (90 + 20 * g * bool(parameters)) * 2 ** (-x / 3)
    y = rng.normal(mean, 1) if parameters else rng.poisson(mean)
    rows = {"g": np.array(list("abcde"))[g], "y": y}
    ours, theirs = (
        lb.fit("y ~ decay(x)", rows | {"x": x + first}, name, parameters=parameters)
        for name, first in ((model, 30), (twin, 0))
    )
    part = {"part": "half_life"} if "half_life" in (parameters or {}) else {}
    assert_agree(ours.coefficients(**part)[-1:], theirs.coefficients(**part)[-1:], 0.3)


@pytest.mark.parametrize("model", ["ols", "bayes-linear", "bayes-student"])
@pytest.mark.parametrize(("first", "text"), [(2000, "- 2000"), (1.7e9, "- 17"), (-500, r"\+ 500")])
def test_a_decay_too_far_from_0_is_told_its_origin(first, text, model):
    with pytest.raises(lb.InputError, match=rf"Count from the first time, as in decay\(x {text}"):
        lb.fit("y ~ decay(x)", {"x": TIMES + first, "y": DECAY}, model)


@pytest.mark.parametrize("model", ["poisson", "bayes-poisson"])
@pytest.mark.parametrize("first", [8, 50])
def test_counts_that_would_be_negative_at_0_are_told_their_origin(first, model):
    y = np.random.default_rng(0).poisson(1000 - 900 * 2 ** (-TIMES / 3))
    with pytest.raises(lb.InputError, match=rf"decay\(x - {first}\)"):
        lb.fit("y ~ decay(x)", {"x": TIMES + first, "y": y}, model)


@pytest.mark.parametrize("name", ["logistic", "gompertz"])
def test_growth_is_the_same_from_any_origin(name):
    y, formula = CURVES[name][1] + NOISE, f"y ~ {name}(x)"
    near, far = (lb.fit(formula, {"x": TIMES + t, "y": y}).coefficients() for t in (0, 1.7e9))
    assert_agree(far[::2], near[::2], 0.05, ("lower", "upper"))


WITH_LATE, NARROW = np.append(TIMES, [1e4, 1e6]), np.append(1000 + TIMES, [1, 1e6])


@pytest.mark.parametrize(
    ("name", "x", "mean"),
    [
        ("logistic", WITH_LATE, 100 * expit(WITH_LATE - 10)),
        ("gompertz", WITH_LATE, 100 * np.exp(-np.exp((8 - WITH_LATE) / 3))),
        ("decay", WITH_LATE, 100 * 2 ** (-WITH_LATE / 3)),
        ("hill", NARROW, 100 * expit(300 * np.log(NARROW / 1010))),
        ("hill", NARROW[:21], 100 * expit(500 * np.log(NARROW[:21] / 1010))),
        ("emax", 100 + 40 * TIMES, 1e6 * (100 + 40 * TIMES) / (102 + 40 * TIMES)),
        ("michaelis", TIMES, 1e7 * TIMES / (TIMES + 1000)),
    ],
)
@pytest.mark.filterwarnings("ignore:The rows never reach")
def test_the_rows_decide_however_their_range_misleads_the_prior(name, x, mean):
    rows = {"x": x, "y": np.random.default_rng(0).normal(mean, 2)}
    ours, twin = (lb.fit(f"y ~ {name}(x)", rows, m).coefficients() for m in ("auto", "ols"))
    assert_agree(ours, twin, 0.5)


INSECTS = pl.DataFrame(
    {"dose": [10.2, 7.7, 5.1, 3.8, 2.6, 0], "dead": [44, 42, 24, 16, 6, 0], "n": 50}
).with_columns(alive=pl.col("n") - pl.col("dead"))


def test_a_classical_level_at_its_bound_is_refused_with_the_value_to_fix():
    with pytest.raises(lb.InputError, match=r"bound, with bottom = 0.*hill\(x, bottom=0\)"):
        lb.fit("cbind(dead, alive) ~ hill(dose)", INSECTS, "logistic")
    with pytest.raises(lb.InputError, match=r"hill\(x, top=1\)"):
        lb.fit("cbind(alive, dead) ~ hill(dose)", INSECTS, "logistic")
    with pytest.raises(lb.InputError, match=r"hill\(x, bottom=0\)"):
        lb.fit("dead ~ hill(dose)", INSECTS, "poisson")
    with pytest.raises(lb.InputError, match="bound, with a = "):
        formula = "cbind(dead, alive) ~ expit(a) + (1 - expit(a)) * dose**b / (dose**b + e**b)"
        lb.fit(formula, INSECTS, "logistic", start={"a": -3, "b": 2, "e": 4})
    fixed = lb.fit("cbind(dead, alive) ~ hill(dose, bottom=0)", INSECTS, "logistic")
    close(fixed.inverse("dose", 0.5)["lower", "upper"].row(0), [4.4, 5.6], 0.06)


@pytest.mark.parametrize("parameters", [{"bottom": "~ drug"}, BY_PLATE])
def test_a_level_at_its_bound_is_found_beside_categories_and_groups(parameters):
    is_spared = (pl.col("dose") < 2) & (pl.col("drug").eq("a") | ("ed50" in parameters))
    rows = DATA.with_columns(dead=pl.when(is_spared).then(0).otherwise("dead"))
    with pytest.raises(lb.InputError, match="bound, with bottom = 0"):
        lb.fit("cbind(dead, alive) ~ hill(dose)", rows, "logistic", parameters=parameters)


@pytest.mark.parametrize("model", ["ols", "bayes-linear", "bayes-student"])
@pytest.mark.parametrize(
    ("curve", "message"),
    [
        ("hill(x, slope=1, bottom=0)", r"y falls .* can only rise.*hill\(x, slope=-1, bottom=0\)"),
        ("michaelis(x)", r"y falls .* can only rise.*use emax\(x\)"),
        ("logistic(x, rate=1)", r"y falls .*logistic\(x, rate=-1\)"),
        ("gompertz(x, rate=1)", r"y falls .*gompertz\(x, rate=-1\)"),
        ("hill(x, bottom=0, top=1)", "a level line would fit far better.*units of bottom and top"),
        ("emax(x, e0=0)", "a level line would fit far better.*units of e0"),
        ("decay(x, initial=1, plateau=0)", "a level line would fit far better"),
    ],
)
def test_rows_that_contradict_a_curve_are_refused(curve, message, model):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(f"y ~ {curve}", {"x": DOSES, "y": FALLING}, model)


@pytest.mark.parametrize("parameters", [BY_DRUG, BY_PLATE])
def test_one_category_that_goes_the_wrong_way_is_refused(parameters):
    rows = DATA.with_columns(y=pl.when(drug="a").then("y").otherwise(110 - pl.col("y")))
    with pytest.raises(lb.InputError, match="falls as x grows in some category"):
        lb.fit("y ~ hill(dose, slope=1, bottom=0)", rows, parameters=parameters)


def test_a_missed_baseline_is_diagnosed():
    rows = {"x": DOSES, "y": 15 + 100 * RISE + NOISE}
    for name, passes in (("michaelis", False), ("emax", True)):
        checks = lb.fit(f"y ~ {name}(x)", rows, "ols").diagnose(rows)
        assert checks.filter(check="curve")["passed"].item() is passes


def test_a_search_that_is_stuck_names_the_parameter():
    with pytest.raises(lb.InputError, match=r"hardly changes with b = 100\."):
        lb.fit("y ~ a * exp(-b * x)", {"x": DOSES, "y": FALLING}, "ols", start={"a": 8, "b": 100})


def test_an_inactive_drug_is_blamed_alone():
    rows = DATA.with_columns(y=pl.when(drug="a").then("y").otherwise(10 + pl.col("dose") / 200))
    with pytest.raises(lb.InputError, match=r"bound, with \w+: drug\[T.b\].*Leave its") as caught:
        lb.fit("y ~ hill(dose)", rows, "ols", parameters={"top": "~ drug", "ed50": "~ drug"})
    assert "Intercept" not in str(caught.value)


def test_the_name_bayes_points_to_the_default_model():
    with pytest.raises(lb.InputError, match=r'no model "bayes".*"auto".*bayes-linear'):
        lb.fit("y ~ hill(dose)", DATA, "bayes")


def test_the_prior_lets_curves_be_far_from_parallel():
    x, is_b = np.tile(np.repeat([0, 4, 8, 11, 16, 22, 32, 128.0], 3), 2), np.arange(48) >= 24
    slope = np.where(is_b, 5, 1.5)
    y = 100 * x**slope / (x**slope + 16**slope) + np.random.default_rng(0).normal(0, 8, 48)
    data = {"x": x, "g": np.where(is_b, "b", "a"), "y": y}
    bayesian, classical = (
        lb.fit("y ~ hill(x)", data, name, parameters={"slope": "~ g"}).effects(
            "g", data, part="slope"
        )
        for name in ("auto", "ols")
    )
    assert 0 < (bayesian["estimate"] - classical["estimate"]).item() < classical["std_error"].item()


@pytest.mark.parametrize(
    ("response", "name", "title"),
    [
        ("y", "ols", "Nonlinear least squares"),
        ("y", "auto", "Bayesian nonlinear regression"),
        ("y", "reml", "Nonlinear regression by restricted maximum likelihood"),
        ("count", "poisson", "Nonlinear Poisson regression"),
        ("amount", "gamma", "Nonlinear gamma regression"),
        ("between(lo, hi)", "tobit", "Nonlinear censored regression"),
        ("cbind(dead, alive)", "bayes-logistic", "Bayesian nonlinear binomial regression"),
    ],
)
def test_a_curves_title_says_what_it_is(response, name, title):
    model = lb.fit(f"{response} ~ hill(dose)", DATA, name, parameters=BY_DRUG)
    assert model.summary().heading == f"{title}: {response} ~ hill(dose); ed50 ~ drug"


def test_a_group_has_an_effect_only_on_the_parameter_that_varies_by_it():
    model = lb.fit("y ~ hill(dose)", DATA, "reml", parameters=BY_PLATE)
    assert (model.effects("plate", DATA, part="ed50")["std_error"] > 0).all()
    with pytest.raises(lb.InputError, match="plate has no effect on top"):
        model.effects("plate", DATA, part="top")
