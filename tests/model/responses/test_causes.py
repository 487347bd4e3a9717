"""A model of competing risks: its rows, its questions, its scores and its refusals."""

import json
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.cohorts import CAUSES, chances, cohort, fit
from tests.support import HAZARDS, close, no_warnings, run, same_tables

DATA = cohort(300).with_row_index("id")
LOSS = {
    "death": {"wait": 5, "treat": 6},
    "relapse": {"wait": 10, "treat": 3},
    "none": {"wait": 0, "treat": 2},
}


@cache
def fitted(model="cox", terms="x + arm"):
    return fit(terms, DATA, model)


def recoded(count, label, data=DATA):
    """Give the first few deaths another status."""
    is_early = (pl.col("status") == "death") & ((pl.col("status") == "death").cum_sum() <= count)
    return data.with_columns(status=pl.when(is_early).then(pl.lit(label)).otherwise("status"))


@pytest.mark.parametrize("model", HAZARDS)
def test_each_hazard_is_the_fit_of_that_cause_alone(model):
    both = fitted(model, "x + arm + (1 | site)" if model != "cox" else "x + arm")
    assert both.causes == CAUSES and both.stats["n_events"] == (DATA["status"] != "alive").sum()
    for cause, other in zip(CAUSES, CAUSES[::-1], strict=True):
        alone = lb.fit(both.formula, DATA, model, censored=["alive", other])
        assert alone.causes is None and both.stats["causes"][cause] == alone.stats
        same_tables(both.coefficients(part=cause), alone.coefficients())
        same_tables(both.cause(cause).predict(DATA[:3]), alone.predict(DATA[:3]))
        questions = [lb.Model.coefficients, lb.Model.covariance, lambda m: m.contrast({"x": 2})]
        questions += [lambda m: m.explain(DATA[:3])]
        questions += [lb.Model.anova] if model == "cox" else [lb.Model.scales, lb.Model.groups]
        for ask in questions:
            same_tables(ask(both).filter(cause=cause).drop("cause"), ask(alone))
    assert both.sample(3, 0)["cause"].to_list() == ["death"] * 3 + ["relapse"] * 3
    assert "without the other causes" in " ".join(both.cause("death").summary().sentences)
    assert 'For "relapse": Coefficients' in both.summary()


def test_each_cause_has_its_own_ratio_over_time():
    model = fitted("cox", "tv(x) + arm")
    expected = model.cause("relapse").coefficients(times=[0.5, 1])
    same_tables(model.coefficients(part="relapse", times=[0.5, 1]), expected)
    same_tables(model.coefficients(times=[0.5, 1]).filter(cause="relapse").drop("cause"), expected)
    with pytest.raises(lb.InputError, match=ONE):
        lb.plot.hazard_ratio(model)


def test_the_default_model_takes_causes_of_any_type():
    codes = DATA.with_columns(
        pl.col("status").replace_strict({"alive": 0, "death": 2, "relapse": 1})
    )
    model = lb.fit("Surv(t, status) ~ x + arm", codes, censored=0)
    assert model.kind == "bayes-hazard" and model.causes == ["1", "2"]
    same_tables(model.coefficients(part=2), fitted(model.kind).coefficients(part="death"))
    for end in ("p", "lower", "upper"):
        expected = chances(fitted(model.kind).predict(DATA[:5], times=[1]), 1, end)
        close(chances(model.predict(DATA[:5], times=[1]), 1, end, ["2", "1"]), expected)


@pytest.mark.parametrize("model", HAZARDS)
def test_counts_spans_and_units_change_no_answer(model):
    def answers(fitted, data, time=1):
        table = fitted.predict(DATA[:4], times=[time])
        means = fitted.means("arm", data, time=time).select("estimate", "std_error")
        scores = fitted.evaluate(data, LOSS, times=[time])
        names = "n_events", "concordance_death", f"brier_relapse_by_{time}", "loss"
        by_row = [chances(table, time, end).ravel() for end in ("p", "lower", "upper")]
        return [*np.concatenate(by_row), *means.to_numpy().ravel(), *map(scores.get, names)]

    expected = answers(fitted(model), DATA)
    t = pl.col("t")
    early = DATA.with_columns(
        t=t.clip(0, 0.5), status=pl.when(t > 0.5).then(pl.lit("alive")).otherwise("status")
    )
    spans = pl.concat([DATA.filter(t > 0.5).with_columns(start=0.5), early])
    close(answers(fit("x + arm", spans, model, "start, t", subject="id"), spans), expected, 1e-6)
    days = DATA.with_columns(t=365 * t)
    close(answers(fit("x + arm", days, model), days, 365), expected, 1e-6)
    counted = DATA.with_columns(w=pl.col("id") % 3)
    repeated = counted[np.repeat(np.arange(len(DATA)), counted["w"])]
    weighted = fit("x + arm", counted, model, weights="w", weight_type="count")
    close(answers(weighted, counted), answers(fit("x + arm", repeated, model), repeated), 1e-6)


def test_a_subject_whose_columns_change_keeps_its_cause():
    t = pl.col("t")
    early = DATA.with_columns(
        t=t.clip(0, 0.5), status=pl.when(t > 0.5).then(pl.lit("alive")).otherwise("status")
    )
    spans = pl.concat([early, DATA.filter(t > 0.5).with_columns(start=0.5, x=pl.col("x") + 1)])
    model = fit("x + arm", spans, times="start, t", subject="id")
    alone = lb.fit(model.formula, spans, "cox", censored=["alive", "death"], subject="id")
    same_tables(model.coefficients(part="relapse"), alone.coefficients())
    scores, p = model.evaluate(spans, times=[0.4]), model.predict(DATA, times=[0.4])
    had = (DATA["status"] == "relapse") & (DATA["t"] <= 0.4)
    close(scores["brier_relapse_by_0.4"], ((p["p_relapse_by_0.4"] - had) ** 2).mean())
    assert model.validate(spans, folds=3)["n_subjects"] == len(DATA)


def test_a_loss_over_the_causes_gives_the_action_of_least_risk(tmp_path):
    rows = DATA[:40].with_columns(x=pl.when(pl.col("id") > 0).then("x"), price=pl.col("site") / 5)
    loss = LOSS | {"none": {"wait": 0, "treat": "price"}}
    table = fitted().predict(rows, times=[1], loss=loss)
    p = chances(table, 1)[:, 1:]
    risks = np.array([[5, 10, 0] @ p, [6, 3] @ p[:2] + rows["price"][1:].to_numpy() * p[2]])
    assert table["action"].to_list() == [None, *np.array(["wait", "treat"])[risks.argmin(axis=0)]]
    assert table["action"].n_unique() == 3
    close(table["risk"][1:], risks.min(axis=0))
    (tmp_path / "loss.csv").write_text("end,wait,treat\nalive,0,price\nrelapse,10,3\ndeath,5,6\n")
    assert fitted().predict(rows, times=[1], loss=tmp_path / "loss.csv").equals(table)


@pytest.mark.parametrize("model", HAZARDS)
def test_scores_allow_for_censoring(model):
    """Rows that are all watched until the time give plain means, which censored ones estimate."""
    whole = cohort(6000, 1, watched=(2, 3))
    table = fitted(model).predict(whole, times=[1], loss=LOSS)
    states = np.where(whole["t"] <= 1, whole["status"], "none")
    errors = (chances(table, 1) - (states == np.array([*CAUSES, "none"])[:, None])) ** 2
    cost = np.mean([LOSS[state][a] for state, a in zip(states, table["action"], strict=True)])
    names = ["brier_death_by_1", "brier_relapse_by_1", "brier_1", "loss"]
    scores = fitted(model).evaluate(whole, LOSS, times=[1])
    close([scores[name] for name in names], [*errors.mean(axis=1), cost])
    lost = np.random.default_rng(0).uniform(0, 2, len(whole))
    censored = whole.with_columns(
        t=np.minimum(whole["t"], lost), status=np.where(whole["t"] > lost, "alive", whole["status"])
    )
    estimated = fitted(model).evaluate(censored, LOSS, times=[1])
    close([estimated[name] for name in names], [scores[name] for name in names], 0.03)
    each = [fitted(model).cause(cause).evaluate(whole) for cause in CAUSES]
    close([scores[f"concordance_{c}"] for c in CAUSES], [own["concordance"] for own in each])
    if model != "cox":
        close(scores["log_score"], sum(own["log_score"] for own in each))
    assert "Brier score of death by 1" in scores._repr_html_()


def test_validation_refits_every_cause():
    data = cohort(400, watched=(2, 3)).with_columns(half=pl.col("site") % 2)
    scores = fit("x + arm", data).validate(data, by="half", times=[1])
    halves = data.partition_by("half")
    each = [fit("x + arm", a).evaluate(b, times=[1]) for a, b in (halves, halves[::-1])]
    for name in ("brier_1", "brier_death_by_1", "brier_relapse_by_1"):
        close(scores[name], np.mean([own[name] for own in each]))
    formulas = ["Surv(t, status) ~ arm", "Surv(t, status) ~ x + arm"]
    table = lb.compare(formulas, DATA[:120], "cox", censored="alive", times=[1])
    narrow, wide = (fit(terms, DATA[:120]).stats["causes"] for terms in ("arm", "x + arm"))
    gain = sum(wide[c]["log_likelihood"] - narrow[c]["log_likelihood"] for c in CAUSES)
    close(table["p_value"][1], np.exp(-gain))  # a chi-square's tail, on two degrees of freedom
    for name in ("loo_brier_death_by_1", "loo_brier_relapse_by_1"):
        assert table[name][1] < table[name][0]
    assert table["loo_concordance_death"][1] > table["loo_concordance_death"][0]


def test_diagnose_names_the_cause():
    data = cohort(1500)
    bent = pl.when(status="relapse").then(pl.col("x").abs() > 0.5).otherwise(True)
    data = data.with_columns(status=pl.when(bent).then("status").otherwise(pl.lit("alive")))
    faults = fit("x + arm", data).diagnose(data).filter(~pl.col("passed"))
    assert faults.filter(check="curve")["cause"].to_list() == ["relapse"]
    assert faults.filter(check="curve")["finding"][0].startswith('For "relapse": ')
    assert fitted().diagnose(DATA)["passed"].all()


@pytest.mark.parametrize("is_shared", [False, True])
def test_diagnose_finds_group_effects_that_the_causes_share(is_shared):
    frailty = np.random.default_rng(0).normal(0, 0.7, (2, 60))
    data = cohort(1800, frailty=frailty[[0, 0]] if is_shared else frailty)
    table = fit("x + arm + (1 | site)", data, "bayes-hazard").diagnose(data)
    assert table.filter(check="shared groups")["passed"].to_list() == [not is_shared]


def test_the_plot_draws_each_incidence_over_aalen_johansens_steps():
    data = cohort(600, watched=(2, 3))
    ax = lb.plot.survival(fit("x + arm", data), data, "arm")
    assert ax.get_ylabel() == "Cumulative incidence"
    lines = iter(ax.lines)
    for arm, cause in ((arm, cause) for arm in "ab" for cause in CAUSES):
        curve, steps, rows = next(lines), next(lines), data.filter(arm=arm)
        assert curve.get_label() == f"{cause}, arm = {arm}"
        share = len(rows.filter(pl.col("t") <= 1.5, status=cause)) / len(rows)
        close(steps.get_ydata()[np.searchsorted(steps.get_xdata(), 1.5) - 1], share)
        close(np.interp(1.5, *curve.get_data()), share, 0, 0.04)
    assert steps.get_label() == "Aalen-Johansen"
    plt.close("all")


@pytest.mark.slow
def test_the_report_tells_each_cause(tmp_path):
    model = fitted("bayes-hazard", "s(x) + arm + (1 | site)")
    model.report(DATA, tmp_path / "page.html", times=[1], loss=LOSS)
    page = (tmp_path / "page.html").read_text("utf-8").replace("&#34;", '"')
    effects = model.effects("arm", DATA, time=1)
    for cause, estimate in zip(CAUSES, effects["estimate"], strict=True):
        assert f'chance of "{cause}" by 1 (in the units of t) is {100 * abs(estimate):.3g}' in page
        assert f'For "{cause}": The smooth s(x)' in page
    assert "Cumulative incidence by" in page and '"treat" for' in page


@pytest.mark.slow
def test_a_report_of_one_column_tells_its_effect_on_each_cause(tmp_path):
    model = fitted("cox", "x + tv(arm)")
    model.report(DATA, tmp_path / "page.html", of="arm", time=1)
    page = (tmp_path / "page.html").read_text("utf-8").replace("&#34;", '"')
    for cause, estimate in model.effects("arm", DATA, time=1).select("cause", "estimate").rows():
        assert f'chance of "{cause}" by 1 (in the units of t) is {100 * abs(estimate):.3g}' in page


def test_the_command_line_and_the_file(tmp_path):
    DATA.write_csv(rows := tmp_path / "rows.csv")
    options = "--model", "cox", "--censored", "alive", "--cluster", "site"
    with pytest.warns(lb.DataWarning, match="only 20 clusters"):
        model = fit("x + arm", DATA, cluster="site")
    printed = run(
        "fit", rows, model.formula, *options, "--json", "-o", saved := tmp_path / "m.json"
    )
    assert {row["cause"] for row in json.loads(printed.stdout)["coefficients"]} == set(CAUSES)
    table = pl.read_csv(run("predict", saved, rows, "--times", 1).stdout.encode())
    same_tables(table, model.predict(DATA, times=[1]))
    table = pl.read_csv(run("effects", saved, rows, "arm", "--time", 1).stdout.encode())
    same_tables(table, model.effects("arm", DATA, time=1))
    assert "Concordance of death" in run("validate", saved, rows, "--folds", 3).stdout
    model.cause("death").save(saved)
    assert lb.load(saved).evaluate(DATA) == model.cause("death").evaluate(DATA)


@pytest.mark.parametrize("model", HAZARDS)
def test_a_cause_with_few_events_is_named(model):
    with pytest.raises(lb.InputError, match='cause "stroke" has only 2 events'):
        fit("x", recoded(2, "stroke"), model)
    with pytest.warns(lb.DataWarning, match='cause "stroke" has only 6 events'):
        fit("x", recoded(6, "stroke"), model)
    with no_warnings():
        fit("x", recoded(4, "stroke").with_columns(w=5), model, weights="w", weight_type="count")


def test_a_cause_with_no_events_is_named():
    declared = DATA.cast({"status": pl.Enum(["alive", "death", "stroke", "relapse"])})
    data, is_other = recoded(20, "stroke"), pl.col("status") != "stroke"
    for rows, options in (
        (declared, {}),
        (data.with_columns(x=pl.when(is_other).then("x")), {}),
        (data.with_columns(w=is_other.cast(int)), {"weights": "w", "weight_type": "count"}),
    ):
        with pytest.warns(lb.DataWarning, match='No usable row has the status "stroke"'):
            model = fit("x", rows, **options)
        with pytest.raises(lb.InputError, match='no cause "stroke"'):
            model.coefficients(part="stroke")
    with pytest.raises(lb.InputError, match='status is "stroke" in row'):
        model.evaluate(data.drop("id"))
    scores = model.evaluate(DATA.filter(pl.col("status") != "death"), times=[1])
    assert scores["concordance_death"] is None
    assert scores["concordance"] == pytest.approx(scores["concordance_relapse"])


def test_a_cause_with_no_events_in_a_fold_a_stratum_or_a_level_is_named():
    is_apart = (pl.col("site") >= 4) & (pl.col("status") == "death")
    data = DATA.with_columns(
        status=pl.when(is_apart).then(pl.lit("alive")).otherwise("status"),
        region=pl.when(pl.col("site") < 4).then(pl.lit("east")).otherwise(pl.lit("west")),
    )
    with pytest.raises(lb.InputError, match=r'fold . of 2.*no event of the cause "death"'):
        fit("x", data).validate(data, by="region")
    with pytest.raises(lb.InputError, match='For "death": The stratum "west" has no events'):
        fit("x + strata(region)", data, "bayes-hazard")
    with pytest.raises(lb.SeparationError, match='For "death": The level "west" of region has no'):
        fit("x + region", data)
    with pytest.warns(lb.DataWarning, match='"death" has no events where the stratum is "west"'):
        model = fit("x + strata(region)", data)
    with no_warnings():
        means = model.means("region", data, time=1).filter(region="west", cause="death")
    close(means.select("estimate", "lower", "upper").row(0), 0, 0, 1e-200)
    with pytest.warns(lb.DataWarning) as caught:
        fit("x", data, cluster="region").validate(data)
    assert any('no event of the cause "death"' in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("data", "censored", "message"),
    [
        (recoded(20, "Death"), "alive", 'would be a cause of its own, but looks like "Death"'),
        (recoded(20, "Alive"), "alive", '"Alive" in 20 rows, which would be a cause'),
        (DATA, "allive", 'but looks like "allive"'),
        (DATA.with_columns(status=pl.col("id") % 30), 0, "over 20 values"),
        (DATA, None, "several are competing risks"),
        (DATA.with_columns(status=pl.col("id") % 3), None, "several are competing risks"),
    ],
)
def test_a_status_that_cannot_be_meant(data, censored, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("Surv(t, status) ~ x", data, "cox", censored=censored)


ONE = r'asked only of one.*model.cause\("death"\)'


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: fit("x", DATA, "bayes-weibull"), "use bayes-hazard or cox"),
        (lambda m: lb.fit('Surv(t, status == "death") ~ x', DATA), "is a competing event"),
        (lambda m: fit("x", DATA, impute=True), r"write fill\(x\)"),
        (lambda m: fit("x", DATA, weights="t", weight_type="precision"), "precision"),
        (lambda m: lb.search("Surv(t, status) ~ x", DATA, censored="alive"), "use fit"),
        (lambda m: m.update(DATA), "Refit on all the rows"),
        (lambda m: m.means("arm", DATA), "Give time="),
        (lambda m: m.means("arm", DATA, time=99), "nothing is known at 99"),
        (lambda m: m.predict(DATA, loss=LOSS), "by one time"),
        (lambda m: m.predict(DATA, times=[1], loss={c: LOSS[c] for c in CAUSES}), "and one more"),
        (lambda m: m.predict(DATA, loss=lb.UnitLoss(over=1, under=2)), "takes no UnitLoss"),
        (lambda m: m.predict(DATA, cuts=[1]), "takes no cuts"),
        (lambda m: m.predict(DATA, unseen="average"), 'Give unseen="null"'),
        (lambda m: m.predict(DATA, total=True), "A total is for"),
        (lambda m: m.evaluate(DATA, LOSS, times=[99]), "Give an earlier time"),
        (lambda m: m.threshold(DATA, recall=0.9), "two classes"),
        (lambda m: m.cause("death").cause("death"), "has no causes"),
        (lambda m: m.best({"x": (0, 1), "arm": ["a"]}, time=1), ONE),
        (lambda m: m.suggest(DATA, time=1), ONE),
        (lambda m: m.plan(DATA, 1, term="x", time=1), ONE),
        (lambda m: m.sample(2, data=DATA, responses=True), ONE),
        (lambda m: m.check(DATA), ONE),
        (lambda m: m.to_sql("sqlite", link=True), ONE),
        (lambda m: lb.plot.schoenfeld(m, DATA), ONE),
        (lambda m: lb.plot.smooth(m), ONE),
        (lambda m: lb.plot.groups(m), ONE),
        (lambda m: lb.plot.prior(m), ONE),
        (lambda m: lb.plot.curve(m, DATA), ONE),
        (lambda m: lb.plot.simulations(m, DATA), ONE),
    ],
)
def test_what_it_cannot_answer_is_refused_with_a_remedy(ask, message):
    with pytest.raises(lb.InputError, match=message):
        ask(fitted("bayes-hazard", "s(x) + arm + (1 | site)"))


@pytest.mark.parametrize("model", HAZARDS)
def test_part_keeps_the_rows_of_one_cause(model):
    questions = [
        lambda **part: fitted(model).means("arm", DATA, time=1, **part),
        lambda **part: fitted(model).means(None, DATA, by="arm", time=1, **part),
        lambda **part: fitted(model).effects("arm", DATA, time=1, ratio=True, **part),
    ]
    for ask in questions:
        same_tables(ask(part="relapse"), ask().filter(cause="relapse"))
    given = {"arm": DATA["arm"][0]}
    chance = fitted(model).predict({"x": [0.5], "arm": DATA["arm"][:1]}, times=[1])["p_death_by_1"]
    found = fitted(model).inverse("x", chance, given=given, time=1, part="death", between=(0, 1))
    close(found["estimate"], [0.5], 1e-4)
    with pytest.raises(lb.InputError, match='no cause "other"'):
        questions[0](part="other")


def racing(periods):
    """Two causes whose hazards both rise with x, with times exact or in whole periods."""
    rng = np.random.default_rng(1)
    x = rng.lognormal(0, 0.8, 600)
    ends = rng.exponential([np.exp(-0.9 * x) * 40, np.exp(-0.5 * x) * 60, np.full(600, 30)])
    t = ends.min(axis=0) if periods is None else np.ceil(ends.min(axis=0) * periods) / periods
    return pl.DataFrame({"t": t, "end": np.array(["p", "q", "c"])[ends.argmin(axis=0)], "x": x})


@pytest.mark.filterwarnings("ignore:Far outside")
def test_far_out_an_incidence_is_the_posterior_chance_of_being_first():
    model = lb.fit("Surv(t, end) ~ x", racing(None), censored="c")
    x, rng, logs = np.array([20.0, 30.0, 100.0]), np.random.default_rng(0), []
    for cause in "pq":  # each hazard's own interval, early on, gives its log's mean and sd
        own = model.cause(cause).predict({"x": [-1.0, 0.0, 1.0]}, times=[1e-4])
        ends = np.log(-np.log(own.select("^(lower|upper)_after.*$").to_numpy()))
        variances = (np.diff(ends)[:, 0] / 3.92) ** 2
        slope, error = model.coefficients(part=cause).select("estimate", "std_error").row(0)
        variance = variances[1] + x * (variances[2] - variances[0]) / 2 + (x * error) ** 2
        logs.append(ends[1].mean() + slope * x + np.sqrt(variance) * rng.normal(size=(400_000, 1)))
    chance = np.exp(logs[1] - np.logaddexp(*logs))
    table = model.predict({"x": x}, times=[10])
    close(table["p_q_by_10"], chance.mean(axis=0), 0.3)
    means = model.means("x", racing(None)[:1], at=x.tolist(), time=10, part="q")
    close(means["estimate"], table["p_q_by_10"], 1e-6)
    # The delta method's error: the mean slope in the gap between the log hazards, times its sd.
    errors = (chance * (1 - chance)).mean(axis=0) * (logs[1] - logs[0]).std(axis=0)
    close(means["std_error"], errors, 0.3)


@pytest.mark.filterwarnings("ignore:Far outside")
@pytest.mark.parametrize(("model", "periods"), [("cox", 1), ("bayes-hazard", 1), ("auto", 2)])
def test_far_out_in_whole_periods_the_faster_cause_takes_all(model, periods):
    data = racing(periods)
    model = lb.fit("Surv(t, end) ~ x", data, model, censored="c")
    table = model.predict({"x": [60.0, 200.0, 1e5]}, times=[10])
    assert (table["p_p_by_10"][:2] > 0.95).all() and table["p_p_by_10"][2] is None
    with pytest.raises(lb.InputError, match="can't be compared"):
        model.means("x", data[:1], at=[1e5], time=10)
    with pytest.raises(lb.InputError, match="No crossing"):
        model.inverse("x", 0.49, time=10, part="q")
