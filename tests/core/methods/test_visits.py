"""The mixed model for repeated measures, `us(visit | id)`, as `reml` fits it."""

import json

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats
from scipy.optimize import minimize

import linbayes as lb
from tests import trials
from tests.rates import assert_covers, holds
from tests.support import cases, close, quick_and_long, run, same_models, same_tables, shared
from tests.trials import FORMULA, trial

DATA = trial(30, holes=0.1)
PRECISIONS = {"weights": "w", "weight_type": "precision"}
NUMBER = pl.col("visit").str.slice(1).cast(int)
each_model = pytest.mark.parametrize("name", ["reml", "bayes-linear"])


@pytest.mark.parametrize(
    "case",
    cases("designs/classical.json", lambda every: [c for c in every if "us(" in c["formula"]]),
)
@pytest.mark.parametrize("options", [{}, {"errors": "classical"}])
def test_a_trial_of_depression_matches_gls(case, options):
    model = lb.fit(case["formula"], shared(f"designs/{case['file']}"), case["model"], **options)
    table, result = model.coefficients(), case["result"]
    close(table["estimate"], [result["coef"][term] for term in table["term"]], 0, 1e-4)
    close(table["std_error"], [result["stderr"][term] for term in table["term"]], 1e-4)
    close(model.stats["reml_log_likelihood"], result["reml_log_likelihood"], 1e-8)


# From R's mmrm: before, arm and the last interaction, with their errors and degrees of freedom.
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {},
            [
                [0.29901867, 0.17551784, 25.514141],
                [0.54293804, 0.91557554, 24.636629],
                [0.40746090, 1.24650259, 18.969717],
            ],
        ),
        (
            PRECISIONS,
            [
                [0.23182236, 0.14428246, 29.703328],
                [1.24152424, 0.84640956, 28.469609],
                [0.30949198, 1.29868743, 19.332990],
            ],
        ),
    ],
)
def test_dropout_and_holes_match_mmrm(options, expected):
    table = lb.fit(FORMULA, DATA, "reml", errors="classical", **options).coefficients()
    close(table[[1, 2, 8]]["estimate", "std_error", "df"], expected, 1e-4)


def test_type_two_tests_match_those_that_car_gives_gls():
    table = lb.fit(FORMULA, DATA, "reml", errors="classical").anova()
    close(table["statistic"] * table["df"], [2.9023798, 0.00751337, 2.4291448, 2.6349392], 1e-4)


def test_a_site_beside_the_visits_maximises_the_restricted_likelihood():
    sites = trials.dummies(DATA["site"])
    data = DATA.with_columns(pl.col("y") + sites @ [3, -2, 0, 4, -3, 1])
    model = lb.fit(f"{FORMULA} + (1 | site)", data, "reml", errors="classical")

    def solved(point):
        root = np.zeros((4, 4))
        root[np.tril_indices(4)] = point[1:]
        v = trials.of_rows(data, root @ root.T) + point[0] ** 2 * sites @ sites.T
        return trials.gls(trials.columns(data), data["y"].to_numpy(), v)

    root = np.linalg.cholesky(trials.fitted_covariance(model))
    point = np.append(model.scales().filter(group="site")["estimate"], root[np.tril_indices(4)])
    estimates, covariance, height = solved(point)
    close(model.coefficients()["estimate"], estimates, 1e-6)
    close(model.coefficients()["std_error"], np.sqrt(covariance.diagonal()), 1e-6)
    close(model.stats["reml_log_likelihood"], height)
    assert -minimize(lambda point: -solved(point)[2], point).fun < height + 1e-6


def test_complete_rows_give_each_visit_its_own_regression():
    data = trial(20, dropout=0)
    model = lb.fit("y ~ arm * visit + us(visit | id)", data, "reml", errors="classical")
    last = data.filter(visit="v04")
    alone = lb.fit("y ~ arm", last, "ols")
    same_tables(model.effects("arm", last), alone.effects("arm", last), 1e-4)
    same_tables(model.predict(last), alone.predict(last), 1e-4)
    bounds = alone.stats["sigma"] * np.sqrt(18 / stats.chi2.ppf([0.975, 0.025], 18))
    close(model.scales()["lower", "upper"].row(3), bounds, 1e-3)


def test_compare_takes_the_likelihood_of_mmrm_and_leaves_out_the_same_subjects():
    formulas = [FORMULA.replace("*", "+"), FORMULA, "y ~ before + arm + visit + (1 | id)"]
    table = lb.compare(formulas, DATA, "reml")
    close(table["aic"][:2], [2 * 206.85651 + 2 * 16, 2 * 205.56902 + 2 * 19], 1e-7)
    close(table["p_value"][1], stats.chi2.sf(2 * (206.85651 - 205.56902), 3), 1e-4)
    # With its subject's other rows to go by, the last would err by a third less.
    close(table["loo_rmse"][2], table["loo_rmse"][0], 0.02)


@each_model
def test_visits_may_be_numbers_or_ordered_categories(name):
    expected = lb.fit(FORMULA, DATA, name)
    weeks = DATA.with_columns(visit=4 * NUMBER)
    numeric = lb.fit(FORMULA.replace("* visit", "* C(visit)"), weeks, name)
    assert numeric.scales()["term"][:4].to_list() == [f"visit[{4 * n}]" for n in range(1, 5)]
    names = ["start", "early", "middle", "end"]
    stage = NUMBER.replace_strict(range(1, 5), names, return_dtype=pl.Enum(names))
    ordered = lb.fit(FORMULA, stages := DATA.with_columns(visit=stage), name)
    assert ordered.effects("arm", stages, by="visit")["visit"].to_list() == names
    for model, rows in (numeric, weeks), (ordered, stages):
        same_tables(model.predict(rows), expected.predict(DATA), 1e-6)
        close(model.scales()["estimate"], expected.scales()["estimate"], 1e-6)


@each_model
def test_a_number_outside_us_is_a_slope(name):
    data = DATA.with_columns(week=NUMBER, y=pl.col("y") + 3 * NUMBER)
    model, expected = (
        lb.fit(f"y ~ arm * week + us({visit} | id)", data, name) for visit in ("week", "visit")
    )
    for ask in (
        lambda m: m.effects("week", data, by="arm"),
        lambda m: m.effects("arm", data, given={"week": 2.5}),
        lambda m: m.inverse("week", [16], data, given={"arm": "control"}),
    ):
        same_tables(ask(model), ask(expected), 1e-5)
    between = data[:2].with_columns(week=2.5)
    found, names = model.predict(between), ("mean", "mean_lower", "mean_upper")
    same_tables(found[names], expected.predict(between)[names], 1e-5)
    close(model.scorer()(between.row(0, named=True)), found["mean"][0])
    drawn = [lb.plot.curve(m, data, "week", ax=Figure().subplots()) for m in (model, expected)]
    assert all(ax.get_xlabel() == "week" and ax.lines for ax in drawn)
    assert found["lower"].is_null().all() and found["std"].is_null().all()
    with pytest.raises(lb.InputError, match="its noise is not"):
        model.predict(between, total=True)
    with pytest.raises(lb.InputError, match="its noise is not"):
        model.sample(5, 0, data=between, responses=True)
    with pytest.raises(lb.InputError, match="never saw"):
        model.evaluate(between)


def named(names):
    return DATA.with_columns(visit=NUMBER.replace_strict(range(1, 5), names))


@pytest.mark.parametrize("as_pandas", [False, True])
def test_visits_in_words_are_in_order_of_time(as_pandas, tmp_path):
    data = named(names := ["Week 2", "Week 4", "Week 8", "Week 12"])
    data = data.to_pandas().astype({"visit": "category"}) if as_pandas else data
    model = lb.fit(FORMULA, data, "reml")
    assert list(model.scales()["term"][:4]) == [f"visit[{name}]" for name in names]
    assert list(model.means("visit", data)["visit"]) == names
    assert list(model.effects("arm", data, by="visit")["visit"]) == names
    assert "visit[T.Week 2]" in list(model.coefficients()["term"])  # as in any other model
    model.report(data, tmp_path / "r.html", of="arm")
    assert "at the last one, visit Week 12" in (tmp_path / "r.html").read_text()


def test_a_report_never_guesses_the_last_visit(tmp_path):
    data = named(names := ["start", "early", "middle", "end"])
    with pytest.raises(lb.InputError, match="don't say which visit is the last"):
        lb.fit(FORMULA, data, "reml").report(data, tmp_path / "r.html", of="arm")
    ordered = data.cast({"visit": pl.Enum(names)})
    lb.fit(FORMULA, ordered, "reml").report(data, tmp_path / "r.html", of="arm")
    assert "at the last one, visit end" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("factor", [1e-2, 1e-4, 1e3])
def test_one_visit_may_have_far_less_or_more_noise_than_the_others(factor):
    """With complete rows and a mean for each arm at each visit, the sds are those of each visit."""
    data = trial(60, dropout=0).with_columns(y=pl.col("y") * factor ** (NUMBER == 1).cast(float))
    sds = data.group_by("visit", "arm").agg(pl.col("y").var()).group_by("visit").agg(pl.mean("y"))
    model = lb.fit("y ~ arm * visit + us(visit | id)", data, "reml")
    close(model.scales()["estimate"][:4], sds.sort("visit")["y"].sqrt(), 1e-4)
    # A slope that all visits share makes least squares a poor start.
    model = lb.fit(FORMULA, data, "reml", errors="classical")
    v = trials.of_rows(data, covariance := trials.fitted_covariance(model))
    x, y = trials.columns(data), data["y"].to_numpy()
    height = trials.gls(x, y, v)[2]
    close(model.stats["reml_log_likelihood"], height, 0, 1e-3)
    for change in 0.98, 1.02:
        factors = np.array([change, 1, 1, 1])
        moved = trials.of_rows(data, covariance * np.outer(factors, factors))
        assert trials.gls(x, y, moved)[2] < height


@each_model
def test_an_arm_with_no_rows_at_a_visit_is_named(name):
    with pytest.warns(lb.DataWarning, match=r"arm\[T.treated\]:visit\[T.v04\]"):
        lb.fit(FORMULA, trial(60).filter((pl.col("arm") == "control") | (NUMBER < 4)), name)


@pytest.mark.parametrize(
    ("term", "message"),
    [("us(id | visit)", r"Did you mean us\(visit \| id\)"), ("cs(visit | id)", "compound symm")],
)
def test_a_miswritten_covariance_gets_its_remedy(term, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(f"y ~ arm + {term}", DATA)


@each_model
def test_a_file_keeps_the_covariance(name, tmp_path):
    model = lb.fit(FORMULA, DATA, name)
    model.save(tmp_path / "m.json")
    loaded = lb.load(tmp_path / "m.json")
    same_models(loaded, model, DATA)
    same_tables(loaded.scales(), model.scales())
    same_tables(loaded.predict(DATA, total=True), model.predict(DATA, total=True))
    assert str(loaded.summary()) == str(model.summary())


def test_the_command_line_fits_and_asks(tmp_path):
    DATA.write_csv(rows := tmp_path / "trial.csv")
    options = "--model", "reml", "--errors", "kenward-roger", "-o", tmp_path / "m.json"
    summary = run("fit", rows, FORMULA, *options).stdout
    assert "Correlations within each id" in summary and "Kenward and Roger's" in summary
    table = run("effects", tmp_path / "m.json", rows, "arm", "--by", "visit", "--json").stdout
    expected = lb.fit(FORMULA, DATA, "reml", errors="kenward-roger").effects(
        "arm", DATA, by="visit"
    )
    same_tables(pl.DataFrame(json.loads(table)), expected, 1e-6)


def test_a_row_has_its_visits_sd_and_a_total_the_correlations():
    model = lb.fit(FORMULA, trial(400), "reml")
    covariance = trials.fitted_covariance(model)
    new = pl.DataFrame({"visit": ["v01", "v04"], "arm": "treated", "before": 20.0})
    close(model.predict(new)["std"], np.sqrt(covariance.diagonal()[[0, 3]]), 0.01)
    for subject in 0, 9999:  # one who is in the trial, and one who is not
        same_tables(model.predict(new.with_columns(id=subject)), model.predict(new))
    ends = covariance[np.ix_([0, 3], [0, 3])]
    close(model.predict(new.with_columns(id=1), total=True)["std"], np.sqrt(ends.sum()), 0.01)
    close(model.predict(new, total=True)["std"], np.sqrt(ends.trace()), 0.01)


def test_drawn_responses_are_correlated_within_a_subject():
    model = lb.fit(FORMULA, trial(400))
    new = pl.DataFrame({"id": [1, 1, 2], "visit": ["v03", "v04", "v04"]})
    new = new.with_columns(arm=pl.lit("control"), before=20.0)
    drawn = model.sample(4000, 0, data=new, responses=True).sort("row", "draw")
    expected = trials.fitted_covariance(model)[np.ix_([2, 3, 3], [2, 3, 3])]
    expected[2, :2] = expected[:2, 2] = 0
    close(np.cov(drawn["response"].to_numpy().reshape(3, -1)), expected, 0, 1.0)


def test_an_exported_mean_of_logs_takes_its_visits_variance():
    data = DATA.with_columns((pl.col("y") / 5).exp())
    model = lb.fit(FORMULA.replace("y", "log(y)", 1), data, "reml")
    row = {"visit": "v04", "arm": "treated", "before": 20.0}
    expected = np.exp(model.scorer()(row) + trials.fitted_covariance(model)[3, 3] / 2)
    close(model.scorer(units="original")(row), expected)


def test_a_total_in_the_original_units_allows_for_the_correlations():
    data = trial(1000).with_columns((pl.col("y") / 20).exp())
    model = lb.fit(FORMULA.replace("y", "log(y)", 1), data, "reml")
    new = pl.DataFrame({"id": 1, "visit": ["v03", "v04"], "arm": "treated", "before": 20.0})
    means = model.predict(new, units="original")["mean"].to_numpy()
    variance = means @ np.expm1(trials.fitted_covariance(model)[2:, 2:]) @ means
    close(model.predict(new, total=True, units="original")["std"], np.sqrt(variance), 0.02)


def test_a_plot_of_effects_is_labelled_by_visit_alone():
    table = lb.fit(FORMULA, DATA, "reml").effects("arm", DATA, by="visit")
    labels = lb.plot.effects(table, ax=Figure().subplots()).get_yticklabels()
    assert sorted(label.get_text() for label in labels) == table["visit"].to_list()


def test_folds_keep_subjects_whole():
    model, errors = lb.fit(FORMULA, DATA, "reml"), []
    for _, rows in DATA.group_by("id"):
        others = lb.fit(FORMULA, DATA.join(rows, on="id", how="anti"), "reml")
        errors += (rows["y"] - others.predict(rows)["mean"]).to_list()
    close(model.validate(DATA)["rmse"], np.sqrt(np.mean(np.square(errors))), 1e-5)
    close(model.validate(DATA, folds=30)["rmse"], np.sqrt(np.mean(np.square(errors))), 1e-5)


def test_the_summary_of_random_visits_and_diagnose_point_to_us():
    data = trial(150)
    with pytest.warns(lb.DataWarning, match=r"us\(visit \| id\) is the same model"):
        model = lb.fit("y ~ arm * visit + (0 + visit | id)", data, "reml")
    assert "us(visit | id)" in " ".join(str(model.summary()).split())
    findings = lb.fit("y ~ before + arm * visit + (1 | id)", data, "reml").diagnose(data)
    assert "us(visit | id)" in findings["remedy"]
    assert lb.fit(FORMULA, data, "reml").diagnose(data)["passed"].all()


BAD_ROWS = {
    'id "1" has 2 rows at the visit "v0.".*Drop or average': pl.concat(
        [DATA, DATA.filter(id=1)[:1].with_columns(y=0.0)]
    ),
    'No id has both the visit "v01" and "v04".*Join those': DATA.filter(
        1 + 3 * (pl.col("id") < 15) != NUMBER
    ),
    'too few subjects .* "v12" has 13 subjects, and needs at least 14': trial(14, 12),
    'At the visit "v01".*as a baseline does': DATA.with_columns(
        y=pl.when(NUMBER == 1).then("before").otherwise("y")
    ),
    "visit has 13 values.*at most 12 visits": trial(100, 13),
}


@each_model
@pytest.mark.parametrize("message", BAD_ROWS)
def test_bad_rows_are_named(name, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(FORMULA, BAD_ROWS[message], name)


def test_a_curve_takes_no_visits():
    with pytest.raises(lb.InputError, match=r"A curve can't go with us\(visit"):
        lb.fit("y ~ a * before", DATA, start={"a": 1}, parameters={"a": "~ us(visit | id)"})


def test_a_likelihood_with_no_maximum_is_refused():
    with pytest.raises(lb.InputError, match='At the visit "v04", with 6 subjects'):
        lb.fit(FORMULA, trial(6, dropout=0), "reml")


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        (" + (1 | id)", {}, "already holds all that a subject's rows share"),
        (" + ar1(step | site)", {}, "is a series"),
        ("", {"cluster": "step"}, "Some subject has rows in several clusters"),
        (" + (1 | site)", {"errors": "robust"}, "for a model with no groups"),
        ("", {"weights": "w", "weight_type": "sampling"}, "takes no sampling weights"),
        ("", {"weights": "step", "weight_type": "count"}, "A count makes several rows"),
        ("", {"noise": "~ arm"}, "can't go with noise"),
        ("", {"impute": True}, "allows for missed visits by itself"),
        ("", {"model": "ols"}, "is for reml and bayes-linear"),
        ("", {"model": "bayes-student"}, "is for reml and bayes-linear"),
    ],
)
def test_what_cannot_go_with_visits_is_refused(more, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(FORMULA + more, DATA.with_columns(step=NUMBER), **options)


@quick_and_long("repeats, level", (100, 0.8), (2500, 0.95))
def test_the_default_test_keeps_its_size_with_24_subjects_and_dropout(repeats, level):
    at_last, overall = [], []
    for seed in range(repeats):
        model = lb.fit(FORMULA, data := trial(24, seed=seed, effect=0), "reml")
        at_last.append(model.effects("arm", data, given={"visit": "v04"})["p_value"].item())
        overall.append(model.anova().filter(term="arm:visit")["p_value"].item())
    for p_values in np.array([at_last, overall]):
        assert_covers(p_values > 1 - level, level)
        assert level < 0.95 or 0.04 <= np.mean(p_values < 0.05) <= 0.065


@pytest.mark.filterwarnings("ignore:Far outside the training rows")
@each_model
@quick_and_long("repeats, level", (25, 0.8), (600, 0.95))
def test_intervals_cover_with_24_subjects_and_dropout(name, repeats, level):
    held = {"effects": [], "sds": [], "correlations": [], "rows": []}
    sds = np.sqrt(trials.covariance(4).diagonal())
    correlations = (trials.covariance(4) / np.outer(sds, sds))[np.triu_indices(4, 1)]
    for seed in range(repeats):
        model = lb.fit(FORMULA, data := trial(24, seed=seed), name)
        effects = model.effects("arm", data, by="visit", level=level)
        held["effects"].append(holds(effects, [0.75, 1.5, 2.25, 3]))
        held["sds"].append(holds(model.scales(level)[:4], sds))
        held["correlations"].append(holds(model.scales(level)[4:], correlations))
        new = trial(24, seed=10**6 + seed, dropout=0)
        held["rows"].append(holds(model.predict(new, level=level), new["y"]))
    for each in held.values():
        assert_covers(each, level)
