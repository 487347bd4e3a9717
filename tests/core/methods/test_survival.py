"""Times to an event and bounded responses, against brute force, invariances and simulation."""

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
from scipy import integrate, stats

import linbayes as lb
from linbayes.core.methods import cox
from tests.rates import assert_covers
from tests.support import (
    HAZARDS,
    TIMES,
    close,
    quick_and_long,
    run,
    same_tables,
    table,
    with_bounds,
)

DATA = with_bounds(table())
FORMULA = "Surv(u, e) ~ a + b + g"
SHAPE, LOG_RATIO, FRAILTY = 1.5, 0.6, 0.5
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def cohort(seed, n=300, *, late=False, groups=False):
    """The cumulative hazard is t ** SHAPE times exp(LOG_RATIO x + the group's effect)."""
    rng = np.random.default_rng(seed)
    x, g = rng.integers(2, size=n), np.arange(n) % 25
    eta = LOG_RATIO * x + groups * rng.normal(0, FRAILTY, 25)[g]
    time = (rng.exponential(size=n) / np.exp(eta)) ** (1 / SHAPE)
    start = late * rng.uniform(-0.3, 0.7, n).clip(0)
    watched = start + rng.uniform(0, 3, n)
    rows = {"start": start, "stop": np.minimum(time, watched), "e": time < watched, "x": x}
    return pl.DataFrame(rows | {"g": g.astype(str)}).filter(time > start)


@pytest.mark.calibration
@pytest.mark.parametrize(
    ("model", "groups", "repeats", "level"),
    [
        ("cox", False, 400, 0.95),
        ("bayes-hazard", False, 200, 0.95),
        ("bayes-hazard", True, 50, 0.8),
        ("weibull", False, 400, 0.95),
        ("weibull", True, 50, 0.8),
        ("bayes-weibull", True, 50, 0.8),
    ],
)
def test_intervals_cover_with_late_entry_and_groups(model, groups, repeats, level):
    ratio = np.exp(LOG_RATIO if model in HAZARDS else -LOG_RATIO / SHAPE)
    name = "hazard_ratio" if model in HAZARDS else "time_ratio"
    frailties = np.exp(groups * FRAILTY * stats.norm.ppf((np.arange(2000) + 0.5) / 2000))
    alive, covered, widths = np.exp(-(0.6**SHAPE) * np.exp(LOG_RATIO) * frailties).mean(), [], []
    for seed in range(repeats):
        data = cohort(seed, late=True, groups=groups)
        found = lb.fit("Surv(start, stop, e) ~ x" + groups * " + (1 | g)", data, model)
        row = found.coefficients(level=level).row(-1, named=True)
        if groups:
            means = found.means("x", data.head(1), at=[1], time=0.6, level=level)
            ends = means["lower", "upper"].row(0)
        else:
            chances = found.predict({"x": [1]}, level=level, times=[0.6])
            ends = chances["lower_after_0.6", "upper_after_0.6"].row(0)
        covered.append(
            [row[f"{name}_lower"] < ratio < row[f"{name}_upper"], ends[0] < alive < ends[1]]
        )
        widths.append([row["estimate"], row["std_error"]])
    for held in np.transpose(covered):
        assert_covers(held, level)
    estimates, errors = np.transpose(widths)
    close(errors.mean(), estimates.std(), 2.5 / np.sqrt(2 * repeats))


@pytest.mark.parametrize("model", ["cox", "bayes-hazard", "weibull", "lognormal"])
def test_splitting_a_row_into_adjoining_spans_changes_no_fit(model):
    whole, cut = DATA.with_columns(start=0.0), pl.col("u") * 0.37
    spans = pl.concat([whole.with_columns(u=cut, e=False), whole.with_columns(start=cut)])
    found = lb.fit("Surv(start, u, e) ~ a + b + g", spans, model)
    expected = lb.fit(FORMULA, whole, model)
    same_tables(found.coefficients(), expected.coefficients(), 1e-6)
    same_tables(found.predict(DATA, times=[2]), expected.predict(DATA, times=[2]), 1e-6)
    key = "log_evidence" if model == "bayes-hazard" else "log_likelihood"
    close(found.stats[key], expected.stats[key])


def test_a_cox_model_of_no_terms_is_nelson_aalen():
    rows = DATA.sort("u")
    hazard = (rows["e"].to_numpy() / np.arange(150, 0, -1))[rows["u"].to_numpy() <= 2].sum()
    found = lb.fit("Surv(u, e) ~ 1", DATA, "cox").predict(DATA.head(1), times=[2])
    close(found["p_after_2"], [np.exp(-hazard)])


def test_clustered_errors_of_cox_are_the_jackknifes():
    data = cohort(0, 1500, late=True, groups=True).with_columns(z=pl.col("g").cast(int) % 2)
    formula = "Surv(start, stop, e) ~ z + x"
    found = lb.fit(formula, data, "cox", cluster="g").coefficients()["std_error"]
    each = [
        lb.fit(formula, data.filter(pl.col("g") != g), "cox").coefficients()["estimate"]
        for g in data["g"].unique()
    ]
    close(found, np.std(each, axis=0) * np.sqrt(24), 0.15)
    assert found[0] > 2 * lb.fit(formula, data, "cox").coefficients()["std_error"][0]


@pytest.mark.parametrize("model", ["cox", "bayes-hazard", "weibull", "bayes-lognormal"])
def test_every_answer_comes_from_one_curve(model):
    found, row = lb.fit(FORMULA, DATA, model), DATA.head(1).with_columns(a=0.0, b=0.0, run=1.0)
    steps = 0.03 if model == "cox" else 1e-6

    def alive(time, **options):
        return found.predict(row, times=[time], **options).select(pl.col("^p_after.*$")).item()

    close(alive(2, since="run"), alive(2) / alive(1))
    assert alive(0.5, since="run") == 1
    for since in None, "run":
        asked = found.predict(row, quantiles=[0.2], cuts=[2], labels=["a", "b"], since=since)
        close(alive(asked["q_0.2"][0], since=since), 0.8, 0, steps)
        close(asked["p_b"], [alive(2, since=since)])
        chosen = found.predict(row, loss=lb.UnitLoss(over=4, under=1), since=since)
        close(chosen["action"], asked["q_0.2"], 1e-6)
    close(found.means("a", row, at=[0], time=2)["estimate"], [alive(2)], 5e-3)
    grid = np.linspace(0.02, 2, 100).round(2)
    curve = found.predict(row, times=grid).select(pl.col("^p_after.*$")).row(0)
    area = integrate.trapezoid([1, *curve], [0, *grid])
    close(found.means("a", row, at=[0], within=2)["estimate"], [area], 5e-3)


def test_what_is_left_of_a_weibull_life_and_its_cost():
    model, row = lb.fit(FORMULA, DATA, "weibull"), DATA.head(1).with_columns(run=1.5)
    power = 1 / model.stats["sigma"]
    law = stats.weibull_min(
        power, scale=model.predict(row)["mean"][0] / stats.weibull_min.mean(power)
    )
    found = model.predict(row, since="run", loss=lb.UnitLoss(over=4, under=1)).row(0, named=True)
    close(found["mean"], law.expect(lambda t: t, lb=1.5, conditional=True), 1e-7)
    action = found["action"]
    cost = law.expect(lambda t: max(4 * (action - t), t - action), lb=1.5, conditional=True)
    close(found["risk"], cost, 1e-5)


@pytest.mark.parametrize("model", HAZARDS)
def test_nothing_is_said_past_the_last_time(model):
    found = lb.fit(FORMULA, DATA, model)
    assert found.predict(DATA.head(1), times=[11])["p_after_11"][0] is None
    with pytest.raises(lb.InputError, match="nothing is known at 11"):
        found.means("g", DATA, time=11)
    with pytest.raises(lb.InputError, match=r"time=.*within="):
        found.effects("g", DATA)


def test_the_scores_against_brute_force():
    model, data = lb.fit(FORMULA, DATA, "weibull"), with_bounds(table(seed=3), 3).sort("u")
    found, predicted = model.evaluate(data, times=[2]), model.predict(data, times=[2])
    time, event, mean = data["u"].to_numpy(), data["e"].to_numpy(), predicted["mean"].to_numpy()
    pairs = event[:, None] & (time[:, None] < time)
    close(found["concordance"], (mean[:, None] < mean)[pairs].mean())
    power = 1 / model.stats["sigma"]
    law = stats.weibull_min(power, scale=mean / stats.weibull_min.mean(power))
    close(found["log_score"], np.where(event, law.logpdf(time), law.logsf(time)).mean())
    watched, alive = np.cumprod(1 - ~event / np.arange(150, 0, -1)), law.sf(2)
    early = (alive**2 / watched.clip(1e-9))[event & (time <= 2)].sum()
    close(
        found["brier_2"],
        (early + ((1 - alive) ** 2)[time > 2].sum() / watched[time <= 2][-1]) / 150,
    )


def test_validation_and_comparison_prefer_the_true_terms():
    formulas = ["Surv(u, e) ~ b", "Surv(u, e) ~ a + b"]
    found = lb.compare(formulas, DATA, "bayes-weibull", times=[2])
    assert found["loo_log_score"].arg_max() == found["loo_concordance"].arg_max() == 1
    assert found["loo_brier_2"].arg_min() == 1
    model = lb.fit(formulas[1], DATA, "cox")
    held, seen = model.validate(DATA, folds=5, times=[2]), model.evaluate(DATA, times=[2])
    assert seen["brier_2"] < held["brier_2"] < 1.15 * seen["brier_2"] and held["log_score"] is None


@pytest.mark.parametrize("model", HAZARDS)
def test_crossing_hazards_are_found_and_mended(model):
    rng = np.random.default_rng(0)
    g, x = rng.choice(["new", "old"], 400), rng.normal(size=400)
    time = (rng.exponential(size=400) / np.exp(x / 2)) ** np.where(g == "new", 0.5, 1.2)
    data = pl.DataFrame({"t": time.clip(0, 2), "e": time < 2, "g": g, "x": x})
    found = lb.fit("Surv(t, e) ~ x + g", data, model).diagnose(data)
    assert found.filter(check="proportional hazards")["remedy"].to_list() == ["tv(g)"]
    for term in "tv(g)", "strata(g)":
        assert lb.fit(f"Surv(t, e) ~ x + {term}", data, model).diagnose(data)["passed"].all()


@quick_and_long("repeats, most", (30, 0.15), (300, 0.08))
def test_proportional_hazards_raise_few_alarms(repeats, most):
    each = (cohort(seed, late=True).drop("g") for seed in range(repeats))
    found = [lb.fit("Surv(start, stop, e) ~ x", data, "cox").diagnose(data) for data in each]
    assert np.mean([not checks["passed"].all() for checks in found]) <= most


@pytest.mark.parametrize("model", ["tobit", "bayes-linear", "bayes-student"])
def test_bounds_that_meet_are_the_plain_response(model):
    found = lb.fit("between(y, y) ~ a + b", DATA, model).coefficients()
    plain = lb.fit("y ~ a + b", DATA, "ols" if model == "tobit" else model).coefficients()
    close(found["estimate"], plain["estimate"], 0, 0.01 * plain["std_error"].min())
    close(found["std_error"], plain["std_error"], 0.015)


def test_an_empty_bound_is_open_and_so_is_a_time_of_zero():
    assert lb.fit("between(lo, hi) ~ a", DATA, "tobit").stats["n_rows"] == 150
    empty = DATA.with_columns(pl.col("least").replace(0, None))
    found, expected = (lb.fit("between(least, most) ~ a", d, "weibull") for d in (DATA, empty))
    same_tables(found.coefficients(), expected.coefficients())


def test_a_band_forty_sds_out_has_its_log_score():
    model = lb.fit("between(lo, hi) ~ 1", DATA, "tobit")
    mean, sd = model.predict(DATA.head(1))["mean", "std"].row(0)
    for sign in 1, -1:
        low, high = sorted(mean + sign * sd * np.array([40, 41]))
        close(model.evaluate({"lo": [low], "hi": [high]})["log_score"], stats.norm.logsf(40), 1e-9)


@pytest.mark.parametrize(
    ("formula", "changes", "model", "message"),
    [
        (FORMULA, {"e": pl.col("e") + 1}, "cox", "as in e == 2"),
        (FORMULA, {"e": pl.col("w") % 3}, "auto", "as in e == 2"),
        (FORMULA, {"e": pl.col("c")}, "weibull", "holds words"),
        (FORMULA, {"u": pl.int_range(150) - 3.0}, "auto", "-3 in row 1, but a time can't be neg"),
        ("Surv(v, u, e) ~ a", {}, "cox", r"in row \d+, but it must come after v"),
        ("between(hi, lo) ~ a", {}, "tobit", r"in row \d+, but it can't be above lo"),
        (FORMULA, {"e": False}, "bayes-hazard", "no events"),
        (FORMULA, {"e": pl.col("g") != "east"}, "cox", '"east" of g has no events'),
        (FORMULA, {"e": pl.col("g") != "south"}, "lognormal", '"south" of g has no events'),
        (FORMULA, {"b": -pl.col("u").rank()}, "cox", "no finite estimate for b"),
        (FORMULA, {"b": -pl.col("u")}, "cox", "no finite estimate for b"),
        (FORMULA, {"b": pl.col("e") * 1.0}, "weibull", "no finite estimate for b"),
        (FORMULA, {}, "poisson", "takes no Surv"),
        (FORMULA + " + (1 | h)", {}, "cox", "Use bayes-hazard"),
        (FORMULA + " + strata(h)", {}, "weibull", "is for cox and bayes-hazard"),
        ("u ~ a", {}, "cox", "needs a response such as Surv"),
    ],
)
def test_bad_input_is_named(formula, changes, model, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA.with_columns(**changes), model)


def test_cox_refuses_more_rows_than_it_may_hold(monkeypatch):
    monkeypatch.setattr(cox, "MOST_CELLS", 900)
    with pytest.raises(lb.InputError, match="the limit is 100 rows"):
        lb.fit(FORMULA, DATA, "cox")


@pytest.mark.parametrize("model", [name for name in TIMES if "lognormal" not in name])
def test_the_plot_draws_kaplan_meier_and_the_numbers_at_risk(model):
    ax = lb.plot.survival(lb.fit(FORMULA, DATA, model), DATA, by="g")
    steps = [line for line in ax.lines if line.get_drawstyle() == "steps-post"]
    east = DATA.filter(g="east")
    expected = stats.ecdf(stats.CensoredData.right_censored(east["u"], ~east["e"].to_numpy())).sf
    times, heights = steps[0].get_data()
    close(heights, expected.evaluate(times), 0, 1e-12)
    plt.close(ax.figure)
    assert len(steps) == 3 and ax.texts[0].get_text() == str(len(east))


@pytest.mark.slow
def test_from_a_file_to_a_decision_on_the_command_line(tmp_path):
    DATA.with_columns(run=1.0).write_csv(rows := tmp_path / "rows.csv")
    saved = tmp_path / "m.json"
    assert "Events" in run("fit", rows, FORMULA, "-o", saved).stdout
    model = lb.fit(FORMULA, DATA)
    printed = run("predict", saved, rows, "--times", "2,3", "--since", "run").stdout
    expected = model.predict(rows, times=[2, 3], since="run")
    same_tables(pl.read_csv(printed.encode(), schema=expected.schema), expected)
    printed = run("effects", saved, rows, "g", "--within", "3").stdout
    same_tables(pl.read_csv(printed.encode()), model.effects("g", DATA, within=3))
    assert "Brier score at 2" in run("evaluate", saved, rows, "--times", "2").stdout


@pytest.mark.parametrize("model", ["weibull", "lognormal"])
def test_heavy_censoring_carries_the_error_of_sigma_into_the_slopes(model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    time = np.exp(1 + x / 2) * rng.weibull(2, len(x))
    data = {"x": x, "t": np.minimum(time, 0.7), "e": time < 0.7}
    bayes, classical = (lb.fit("Surv(t, e) ~ x", data, name) for name in (f"bayes-{model}", model))
    close(bayes.coefficients()["std_error"], classical.coefficients()["std_error"], rtol=0.03)
