"""Means, effects, contrasts, tests and explanations, against brute force and refitting."""

import io
import json
from datetime import date
from functools import cache, partial

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit, logit
from statsmodels.stats.multitest import multipletests

import linbayes as lb
from linbayes.core.inference import averages
from linbayes.formula import design
from tests.rates import assert_covers
from tests.support import (
    MODELS,
    WITH_SCALES,
    close,
    formula_for,
    response_for,
    run,
    same_tables,
    table,
)

DATA = table()
LINEAR_PREDICTOR = [name for name in MODELS if name not in ("gaussian", "lda", "qda")]
CASES = [(name, "c", "poly(a, 2) + b * g + offset(w / 9)") for name in LINEAR_PREDICTOR]
CASES += [(name, "c", "s(a, k=5) + b + g + (1 + b | h)") for name in WITH_SCALES]
CASES += [(name, "k", "poly(a, 2) + b + g") for name in ("logistic", "bayes-logistic")]
every_case = pytest.mark.parametrize(("model", "classes", "terms"), CASES)
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def fit(model, classes="c", terms="a + b * g", data=DATA, **options):
    return lb.fit(formula_for(model, terms, classes), data, model, **options)


@cache
def fitted(model, classes, terms):
    return fit(model, classes, terms)


def mean_prediction(model, data):
    found = model.predict(data).select(pl.selectors.matches("^(mean|p_.*)$")).mean().to_numpy()[0]
    return found[-1:] if len(found) == 2 else found


@every_case
def test_means_and_slopes_are_those_of_the_predictions(model, classes, terms, tmp_path):
    fitted(model, classes, terms).save(tmp_path / "m.json")
    found = lb.load(tmp_path / "m.json")
    levels = ["east", "north", "south"]
    expected = np.array([mean_prediction(found, DATA.with_columns(g=pl.lit(g))) for g in levels]).T
    up, down = (mean_prediction(found, DATA.with_columns(pl.col("a") + h)) for h in (1e-4, -1e-4))
    for table_, values in [
        (found.means("g", DATA, groups="known"), expected),
        (found.effects("g", DATA, groups="known"), expected[:, 1:] - expected[:, :1]),
        (found.effects("a", DATA, groups="known"), (up - down) / 2e-4),
    ]:
        slack = 0.02 * table_["std_error"].max() if model.startswith("bayes") else 1e-7
        close(table_["estimate"], values.ravel(), 0, slack)


@pytest.mark.parametrize("model", [name for name in WITH_SCALES if name != "reml"])
@pytest.mark.parametrize("terms", ["a + b * g", "a + g + (1 | h)"])
def test_bayesian_effects_against_draws(model, terms):
    found, rows = fit(model, terms=terms, data=DATA[:60]), DATA[:24]
    rows = rows.with_columns(h=pl.Series(["x", "x", "z", *rows["h"][3:]]))

    def drawn(g):
        draws = found.sample(60_000, 1, data=rows.with_columns(g=pl.lit(g)))
        return draws["mean"].to_numpy().reshape(-1, 24).mean(axis=1)

    east, north = drawn("east"), drawn("north")
    effects = partial(found.effects, "g", rows, groups="known")
    checks = [(found.means("g", rows, groups="known")[0], east, 0), (effects()[0], north - east, 0)]
    if east.min() > 0:
        checks.append((effects(ratio=True)[0], north / east, 1))
    for row, draws, nothing in checks:
        lower, upper = np.quantile(draws, [0.025, 0.975])
        close(row["estimate"], [draws.mean()], 0, 0.01 * (upper - lower))
        shares = [(draws < end).mean() for end in row["lower", "upper"].row(0)]
        close(shares, [0.025, 0.975], 0, 0.004)  # the two samples' standard error is 0.0011
        if "|" not in terms:  # under a log link, a new group's mean has no sd
            close(row["std_error"], [draws.std()], 0.015 * np.sqrt(stats.kurtosis(draws) + 2))
        if "p_positive" in row:
            close(row["p_positive"], [(draws > nothing).mean()], 0, 0.01)
        assert ("(1" in terms) == ("groups" in row and row["groups"][0] == "known and new")


@pytest.mark.parametrize(
    ("model", "classes"), [("bayes-logistic", "c"), ("bayes-logistic", "k"), ("bayes-poisson", "")]
)
def test_the_expansion_for_tight_rows_is_as_good_as_draws(model, classes, monkeypatch):
    found = fit(model, classes, data=table(40_000))
    quick = found.effects("b", DATA), found.means("g", DATA)
    monkeypatch.setattr(averages, "LOOSE", 0.0)
    for one, other in zip(quick, (found.effects("b", DATA), found.means("g", DATA)), strict=True):
        gaps = (one["estimate", "lower", "upper"] - other["estimate", "lower", "upper"]) / one[
            "std_error"
        ]
        assert 0 < np.abs(gaps.to_numpy()).max() < 0.04


@pytest.mark.calibration
@pytest.mark.parametrize("model", ["logistic", "bayes-logistic"])
def test_a_risk_difference_is_covered(model):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        x, t = rng.normal(size=200), rng.random(200) < 0.5
        data = {"x": x, "t": t, "y": rng.random(200) < expit(x + 0.8 * t - 1)}
        effect = lb.fit("y ~ x + t", data, model).effects("t", data)
        lower, upper = effect["lower", "upper"].row(0)
        covered.append(lower < np.mean(expit(x - 0.2) - expit(x - 1)) < upper)
    assert_covers(covered)


@every_case
def test_blocks_weights_and_sources_change_no_answer(model, classes, terms, monkeypatch):
    found = fit(model, classes, terms, weights="w", weight_type="count")
    repeated = DATA[np.repeat(np.arange(150), DATA["w"])]
    ones = repeated.with_columns(w=1) if "offset" not in terms else DATA
    expected = found.effects("b", ones, by="g")
    monkeypatch.setattr(design.Design, "block_rows", 41)
    same_tables(found.effects("b", DATA.reverse(), by="g"), expected, 1e-6)
    same_tables(found.effects("b", dd.from_pandas(DATA.to_pandas(), 2), by="g"), expected, 1e-6)


def test_by_pairs_ratios_and_stated_values():
    model = fit("poisson")
    north = model.effects("b", DATA.filter(g="north"))
    same_tables(model.effects("b", DATA, by="g").filter(g="north").drop("g"), north)
    pairs = model.effects("g", DATA, pairs=True)
    assert pairs["contrast"].to_list() == ["north - east", "south - east", "south - north"]
    raw = 2 * stats.norm.sf((pairs["estimate"] / pairs["std_error"]).abs())
    close(pairs["p_value"], multipletests(raw, method="holm")[1])
    ratio = model.effects("a", DATA, at=[1, 2], ratio=True)
    expected = model.coefficients().filter(term="a")
    close(
        ratio["estimate", "lower", "upper", "p_value"],
        expected["ratio", "ratio_lower", "ratio_upper", "p_value"],
        1e-7,
    )
    assert fit("ols", terms="a + w").means("w", DATA)["w"].to_list() == [0, 1, 2, 3]
    assert fit("ols", terms="C(w)").effects("w", DATA, at=[3, 1])["contrast"].to_list() == ["1 - 3"]


def test_a_slope_follows_transforms_units_and_dates():
    data = DATA.with_columns(
        x=(4 * pl.col("a")).exp(), day=date(2026, 1, 1) + pl.duration(days="m")
    )
    model = lb.fit("y ~ log(x) + I(b > 0) + b + day", data, "ols")
    slopes = dict(model.coefficients()["term", "estimate"].rows())
    close(model.effects("x", data)["estimate"], [slopes["log(x)"] * (1 / data["x"]).mean()], 1e-6)
    with pytest.warns(lb.DataWarning, match="leaves out the jump at b > 0"):
        close(model.effects("b", data.with_columns(b=0.0))["estimate"], [slopes["b"]], 1e-8)
    week = model.effects("day", data, at=["2026-01-01", date(2026, 1, 8)])
    close(week["estimate"], [7 * slopes["day"]], 1e-8)
    far = DATA.with_columns(pl.col("a") * 1e-6 + 1e3)
    close(
        fit("logistic", data=far).effects("a", far)["estimate"] * 1e-6,
        fit("logistic").effects("a", DATA)["estimate"],
        1e-6,
    )


@pytest.mark.parametrize("model", ["ols", "reml", "logistic", "poisson"])
def test_what_dependent_columns_leave_undetermined_is_null(model):
    data = DATA.with_columns(z=2 * pl.col("a"))
    found, plain = fit(model, terms="a + z + g", data=data), fit(model, terms="a + g")
    assert set(found.effects("z", data).row(0)[1:]) == {None}
    same_tables(found.effects("g", data), plain.effects("g", data), 1e-6)
    same_tables(found.contrast({"a": 1, "z": 2})[:, 1:], plain.contrast({"a": 1})[:, 1:], 1e-6)
    assert found.covariance()["a"].null_count() == 5
    assert found.anova()["df"].to_list() == [0, 0, 2]
    close(found.anova()["p_value"][2], plain.anova()["p_value"][1], 1e-6)


@every_case
def test_a_contrast_of_one_term_is_its_coefficient(model, classes, terms):
    found = fitted(model, classes, terms)
    columns, coefficients = ["estimate", "std_error", "lower", "upper"], found.coefficients()
    for term in coefficients["term"][:3]:
        expected = coefficients.filter(term=term)[columns]
        close(found.contrast({term: 1})[columns], expected, 1e-4 if model == "reml" else 1e-7)
    if model != "lasso":
        variances = found.covariance().select(pl.selectors.float()).to_numpy().diagonal()
        close(np.sqrt(variances), coefficients["std_error"], 1e-7)


@pytest.mark.parametrize(
    "terms",
    [
        ["a", "g", "k", "a:g", "g:k"],
        ["g:k", "g:a"],
        ["g", "k", "0"],
        ["g", "h", "g:h"],
        ["poly(a, 2)", "c", "poly(a, 2):c"],
    ],
)
def test_type_two_tests_are_differences_of_nested_fits(terms):
    def rss(chosen):
        if chosen == ["0"]:
            return (DATA["y"] ** 2).sum(), 0
        found = lb.fit(f"y ~ {' + '.join(chosen) or 1}", DATA, "ols").stats
        return found["rss"], found["rank"]

    whole = lb.fit(f"y ~ {' + '.join(terms)}", DATA, "ols")
    for term, df, statistic, *_ in whole.anova().rows():
        others = [t for t in terms if not set(term.split(":")) <= set(t.split(":"))]
        (before, rank), (after, larger) = rss(others), rss([*others, term])
        assert df == larger - rank
        close(statistic, (before - after) / df / whole.stats["sigma"] ** 2, 1e-7)


@pytest.mark.parametrize(
    ("model", "classes", "extra", "options"),
    [
        ("logistic", "k", "", {}),
        ("negbin", "", "", {"cluster": "h"}),
        ("reml", "", " + (1 | h)", {}),
        ("gamma", "", " - 1", {"errors": "robust"}),
    ],
)
def test_no_baseline_or_term_order_changes_a_test(model, classes, extra, options):
    one = fit(model, classes, f"a * g + C(w){extra}", **options).anova()
    other = fit(model, classes, f"C(w) + a * g{extra}", baseline={"g": "south"}, **options).anova()
    same_tables(one.sort("term"), other.sort("term"), 1e-6)


def test_reml_tests_a_split_plot_and_a_smooth():
    rng, plot = np.random.default_rng(0), np.repeat(np.arange(12), 5)
    data = pl.DataFrame(
        {"y": rng.normal(size=12)[plot] + rng.normal(size=60), "p": plot, "t": plot % 3}
    )
    expected = stats.f_oneway(*data["y"].to_numpy().reshape(4, 3, 5).mean(axis=2).T)
    close(lb.fit("y ~ C(t) + (1 | p)", data, "reml").anova().row(0)[2:], [*expected, 9], 1e-3)
    wave = DATA.with_columns(
        y=pl.col("a").cos() + pl.col("v").log() - pl.col("a") / 2 + 0.35 * pl.col("b")
    )
    found = lb.fit("y ~ s(a) + s(b)", wave, "reml").anova()
    assert found["term"].to_list() == ["s(a)", "s(b)"]
    assert found["p_value"][0] < 1e-6 and found["p_value"][1] > 0.01


@every_case
def test_an_explanation_adds_up_and_starts_from_the_average_row(model, classes, terms):
    found = fitted(model, classes, terms)
    parts = found.explain(DATA).select(pl.selectors.float())
    predicted = found.predict(DATA, level=1e-6)
    if classes == "k" and model == "logistic":
        score = np.log(predicted["p_q", "p_r"].to_numpy() / predicted[["p_p"]].to_numpy()).ravel()
    elif classes == "k":
        coefficients = found.coefficients()["estimate"].to_numpy().reshape(2, -1)
        a, b, g = DATA["a"], DATA["b"], DATA["g"]
        score = (
            np.column_stack([0 * a + 1, a, a**2, b, g == "north", g == "south"]) @ coefficients.T
        ).ravel()
    elif found.classes:
        score = logit(predicted["lower_yes"].to_numpy())
    elif response_for(model) == "s":
        score = logit(predicted["mean_lower"].to_numpy())
    else:
        score = predicted["mean"] if response_for(model) == "y" else predicted["mean_lower"].log()
    # Over learned scales, the median of a score is only near its mean.
    mixed = model.startswith("bayes") and response_for(model) != "y"
    close(
        parts.sum_horizontal(), score, 0, 0.2 if mixed and "|" in terms else 2e-3 if mixed else 1e-5
    )
    close(parts.drop("baseline").mean().row(0), [0] * (parts.width - 1), 0, 1e-10)


def test_an_explanation_names_terms_keeps_rows_and_follows_an_update():
    formula = "y ~ s(a, by=g, k=5) + b + (1 | h) + offset(w)"
    model = lb.fit(formula, DATA[:90]).update(DATA[90:].with_columns(pl.col("h") + "x"))
    rows = pl.concat([DATA[:90], DATA[90:].with_columns(pl.col("h") + "x")])
    found = model.explain(rows)
    assert set(found.columns) == {"baseline", "s(a, by=g, k=5)", "g", "b", "(1 | h)", "offset(w)"}
    close(found["baseline"][0], model.predict(rows)["mean"].mean())
    holes = model.explain(
        {"a": [0, None], "g": ["east"] * 2, "b": [1, 1], "w": [0, 0], "id": [7, 8]}, keep="id"
    )
    assert holes["id"].to_list() == [7, 8] and holes["b"].is_null().to_list() == [False, True]
    both = lb.fit("y + b ~ a", DATA, "ols")
    close(both.explain(DATA)["baseline", "a"].sum_horizontal(), both.predict(DATA)["mean"])
    close(
        both.effects("a", DATA)["estimate"], both.coefficients().filter(term="a")["estimate"], 1e-8
    )


@pytest.mark.parametrize(
    ("model", "ask", "message"),
    [
        ("ols", lambda m: m.means("k", DATA), '"k" is not a predictor'),
        ("ols", lambda m: m.means("g", DATA, at=["west"]), 'no level "west"'),
        ("ols", lambda m: m.means("a", DATA), "Choose some with at"),
        ("ols", lambda m: m.means("a", DATA, at=["low"]), "needs a number"),
        ("ols", lambda m: m.effects("a", DATA, at=[1, 1.0]), "all different"),
        ("ols", lambda m: m.effects("a", DATA, ratio=True), "need values in at"),
        ("ols", lambda m: m.effects("a", DATA, at=[-2, 2], ratio=True), "above zero"),
        ("ols", lambda m: m.effects("a", DATA, by="sight"), 'no column "sight"'),
        ("ols", lambda m: m.effects("a", DATA.clear()), "no rows"),
        ("ols", lambda m: m.contrast({"g": 1}), "not a term"),
        ("bayes-linear", lambda m: m.anova(), "use compare"),
        ("lasso", lambda m: m.covariance(), "no covariance"),
        ("qda", lambda m: m.effects("a", DATA), "bayes-logistic"),
        ("lda", lambda m: m.explain(DATA), "no linear predictor"),
    ],
)
def test_a_question_that_has_no_answer_says_why(model, ask, message):
    with pytest.raises(lb.InputError, match=message):
        ask(fit(model))


def test_incomplete_rows_are_counted():
    holes = DATA.with_columns(pl.when(pl.int_range(150) > 2).then("a"))
    with pytest.warns(lb.DataWarning, match="incomplete: 3 rows"):
        same_tables(fit("ols").means("g", holes), fit("ols").means("g", DATA[3:]))


def test_the_commands_give_the_same_tables(tmp_path):
    DATA.write_csv(data := tmp_path / "rows.csv")
    run(
        "fit",
        data,
        "c ~ a + b * g",
        "--model",
        "logistic",
        "--cluster",
        "h",
        "-o",
        saved := tmp_path / "m.json",
    )
    model = fit("logistic", cluster="h")
    for arguments, expected in [
        (
            ("means", data, "a", "--at", "-1,2", "--by", "g"),
            model.means("a", DATA, at=[-1, 2], by="g"),
        ),
        (
            ("effects", "g", data, "--pairs", "--ratio", "--level", 0.9),
            model.effects("g", DATA, pairs=True, ratio=True, level=0.9),
        ),
        (("contrast", "a=1", "b=-2"), model.contrast({"a": 1, "b": -2})),
        (("covariance",), model.covariance()),
        (("anova",), model.anova()),
        (("explain", data, "--keep", "h"), model.explain(DATA, keep="h")),
    ]:
        shown = run(arguments[0], saved, *arguments[1:]).stdout
        same_tables(pl.read_csv(io.StringIO(shown), schema=expected.schema), expected)
    assert json.loads(run("anova", saved, "--json").stdout)[0]["term"] == "a"
