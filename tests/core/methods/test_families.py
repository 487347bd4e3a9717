"""Counts, amounts, trials, offsets, outliers and uneven noise, as users meet them."""

import json

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import logit, logsumexp

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.references import family_coverage, noise_coverage
from tests.support import (
    AMOUNTS,
    COUNTS,
    REGRESSIONS,
    close,
    formula_for,
    no_warnings,
    quick_and_long,
    response_for,
    run,
    same_tables,
    table,
)

DATA = table().with_columns(years=pl.col("w") + 0.5)
FAMILIES = [*COUNTS, *AMOUNTS, "bayes-student"]
BAYESIAN = [name for name in FAMILIES if name.startswith("bayes")]
quiet = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@pytest.mark.calibration
@quiet
@pytest.mark.parametrize("model", FAMILIES)
def test_intervals_cover_at_40_rows(model):
    coefficients, new, strictly = family_coverage(model, 150, np.random.default_rng(0))
    assert_covers(coefficients)
    assert_covers(new, strictly=strictly)


@quiet
@quick_and_long("repeats, margin", (25, 0.045), (60, 0.03))
def test_intervals_follow_the_noise(repeats, margin):
    assert (np.abs(noise_coverage(repeats, np.random.default_rng(0)) - 0.95) < margin).all()


@quiet
@pytest.mark.parametrize("model", [*COUNTS, *AMOUNTS])
def test_doubling_an_exposure_doubles_the_mean(model):
    found = lb.fit(formula_for(model, "a + offset(log(years))"), DATA, model)
    doubled = found.predict(DATA.with_columns(pl.col("years") * 2))
    close(doubled["mean"], 2 * found.predict(DATA)["mean"])
    assert (doubled["lower"] >= 0).all()
    assert (model in COUNTS) == (doubled["upper"] == doubled["upper"].round()).all()
    close(found.coefficients()["ratio_upper"], found.coefficients()["upper"].exp())
    with pytest.raises(lb.InputError, match="years"):
        found.predict(DATA.drop("years"))
    with pytest.raises(lb.InputError, match=r"in row 1, where years is 0"):
        lb.fit(found.formula, DATA.with_columns(years=0.0), model)


@pytest.mark.parametrize("model", [m for m in REGRESSIONS if response_for(m) == "y"])
def test_an_offset_is_taken_from_a_gaussian_or_student_response(model):
    found = lb.fit("y ~ a + offset(3 * b)", DATA, model)
    expected = lb.fit("I(y - 3 * b) ~ a", DATA, model)
    same_tables(found.coefficients(), expected.coefficients())
    close(found.predict(DATA)["mean"], expected.predict(DATA)["mean"] + 3 * DATA["b"])


def test_an_offset_in_a_logistic_model():
    plain = lb.fit("c ~ a + b", DATA, "logistic")
    moved = lb.fit("c ~ a + b + offset(2 * b)", DATA, "logistic")
    close(moved.coefficients()["estimate"], plain.coefficients()["estimate"] - pl.Series([0, 0, 2]))
    same_tables(moved.predict(DATA, level=0.9), plain.predict(DATA, level=0.9))
    pinned = lb.fit("c ~ a + b", DATA, prior=lb.Prior({"b": (-0.5, 1e-6)}))
    found = lb.fit("c ~ a + offset(-0.5 * b)", DATA).predict(DATA)["p_yes"]
    close(logit(found), logit(pinned.predict(DATA)["p_yes"]), 0, 2e-3)
    for model, response, options in (("logistic", "k", {"C": 1.0}), ("lda", "c", {})):
        with pytest.raises(lb.InputError, match=r"(?i)offset"):
            lb.fit(f"{response} ~ a + offset(b)", DATA, model, **options)


@pytest.mark.parametrize("model", ["logistic", "bayes-logistic"])
def test_trials_are_their_rows_one_by_one(model):
    data = DATA.with_columns(n=pl.col("m") + pl.col("o")).filter(pl.col("n") > 0)
    each = [data[np.repeat(np.arange(len(data)), data[name])] for name in "mo"]
    rows = pl.concat(part.with_columns(e=at == 0) for at, part in enumerate(each))
    expected, found = lb.fit("e ~ a + g", rows, model), lb.fit("cbind(m, o) ~ a + g", data, model)
    shares = lb.fit("I(m / n) ~ a + g", data, model, weights="n")
    same_tables(found.coefficients(), expected.coefficients())
    same_tables(shares.coefficients(), expected.coefficients())
    assert found.predict(data).columns == ["predicted", "p_o", "p_m"]
    assert found.stats["n_rows"] == found.evaluate(data)["n_rows"] == len(data)
    close(found.evaluate(data)["log_loss"], expected.evaluate(rows)["log_loss"])


@pytest.mark.parametrize(
    ("formula", "model", "value", "message"),
    [
        *(("z ~ a", name, -1, "z is -1 in row 7") for name in COUNTS),
        *(("z ~ a", name, 2.5, "z is 2.5 in row 7") for name in COUNTS),
        *(("z ~ a", name, 0, "z is 0 in row 7") for name in AMOUNTS),
        ("cbind(z, 30 - z) ~ a", "logistic", 31, "row 7, where z is 31.*more successes than"),
        ("cbind(z, o) ~ a", "bayes-logistic", 0.5, "z is 0.5 in row 7"),
    ],
)
def test_a_bad_response_is_named_with_its_row(formula, model, value, message):
    z = pl.when(pl.int_range(150) == 6).then(value).otherwise(pl.col("m") + 1)
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA.with_columns(z=z), model)


def test_the_wrong_model_for_counts_says_so():
    assert "residuals' own" in " ".join(
        lb.fit("o ~ a + b + g", DATA, "bayes-poisson").summary().split()
    )
    for model in ("poisson", "bayes-poisson"):
        with pytest.warns(lb.DataWarning, match="overdispersed.*negbin"):
            lb.fit("o ~ a + b + g", DATA, model, errors="classical")
        with no_warnings():
            lb.fit("m ~ a + b + g", DATA, model)
    with pytest.warns(lb.DataWarning, match="go below zero.*poisson, negbin"):
        assert lb.fit("o ~ a + b", DATA).kind == "bayes-linear"
    even = DATA.with_columns(z=(1 + pl.col("a") / 3).exp().round())
    with pytest.warns(lb.DataWarning, match="this is the Poisson fit"):
        found = lb.fit("z ~ a", even, "negbin")
    same_tables(found.predict(even), lb.fit("z ~ a", even, "poisson").predict(even))


def test_zeros_that_a_term_singles_out_have_no_maximum():
    data = DATA.with_columns(pl.col("m") * (pl.col("g") != "south"))
    with pytest.raises(lb.InputError, match=r"all zero.*g\[T.south\]"):
        lb.fit("m ~ a + g", data, "poisson")


@quiet
def test_the_evidence_is_the_integral():
    y, dispersion = DATA["o"].to_numpy()[:30], np.exp(np.linspace(-16, 5, 400))[:, None, None]
    level = np.linspace(-2, 4, 300)[:, None]
    logs = stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * np.exp(level))).sum(axis=2)
    root = np.sqrt(dispersion[:, 0])
    logs += stats.t(3).logpdf(root) + np.log(root)  # half-t in the root, by the log of its square
    expected = logsumexp(logs) + np.log(21 / 399 * 6 / 299)
    close(lb.fit("o ~ 1", DATA[:30], "bayes-negbin").stats["log_evidence"], expected, 0, 0.02)


@pytest.mark.parametrize("model", BAYESIAN)
def test_draws_and_the_check_agree_with_the_table(model):
    found = lb.fit(formula_for(model), DATA, model)
    draws, summary = found.sample(20_000, 0), found.coefficients()
    gaps = (draws[:, :5].mean().to_numpy()[0] - summary["estimate"]) / summary["std_error"]
    close(gaps, np.zeros(5), 0, 0.03)
    close(draws[:, :5].std().row(0), summary["std_error"], 0.03)
    for name in draws.columns[5:]:
        close(draws[name].median(), found.stats[name], 0.02)
    check = found.check(DATA)
    assert check.reliable and abs(check.log_evidence - found.stats["log_evidence"]) < 0.1
    with pytest.raises(lb.InputError, match="rows"):
        found.check(table(seed=1))


def test_a_poisson_posterior_updates():
    prior = lb.Prior({"a": (0, 1), "b": (0, 1)})
    whole = lb.fit("m ~ a + b", DATA, "bayes-poisson", prior=prior)
    parts = lb.fit("m ~ a + b", DATA[:75], "bayes-poisson", prior=prior).update(DATA[75:])
    found, expected = parts.coefficients(), whole.coefficients()
    assert ((found["estimate"] - expected["estimate"]) / expected["std_error"]).abs().max() < 0.1
    close(found["std_error"], expected["std_error"], 0.05)
    close(parts.stats["log_evidence"], whole.stats["log_evidence"], 0, 0.2)


def test_an_outlier_barely_moves_a_student_fit():
    wild = DATA.with_columns(pl.col("y") + 300 * (pl.col("a") == pl.col("a").max()))
    found, clean = (lb.fit("y ~ a + b", rows, "bayes-student") for rows in (wild, DATA))
    close(found.coefficients()["estimate"], clean.coefficients()["estimate"], 0, 0.06)


@pytest.mark.slow
@quiet
def test_compare_chooses_between_poisson_and_negative_binomial():
    names = ["bayes-poisson", "bayes-negbin"]
    assert lb.compare("o ~ a + b + g", DATA, names)["probability"][1] > 0.999
    assert lb.compare("m ~ a + b + g", DATA, names)["probability"][0] > 0.5
    aic = lb.compare("o ~ a + b", DATA, ["poisson", "negbin"])["aic"]
    assert aic[1] < aic[0] - 10
    mixed = lb.compare("o ~ a", DATA, ["bayes-linear", "bayes-negbin"])
    assert mixed["probability"].null_count() == 2 and "densities" in mixed["note"][0]


@quiet
def test_the_noise_has_its_own_regression():
    rng = np.random.default_rng(5)
    data = table(4000).with_columns(e=rng.normal(size=4000))
    sd = (0.3 + 0.5 * pl.col("b") - 0.4 * (pl.col("g") == "north")).exp()
    data = data.with_columns(y=pl.col("a") + sd * pl.col("e"))
    found = lb.fit("y ~ a", data, noise="~ b + g")
    close(list(found.stats["noise"].values()), [0.3, 0.5, -0.4, 0], 0, 0.06)
    close(found.predict(data)["std"], data.select(sd).to_series(), 0.08)
    assert found.stats["log_evidence"] > lb.fit("y ~ a", data).stats["log_evidence"] + 500
    with pytest.raises(lb.InputError, match="b"):
        found.predict(data.drop("b"))


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("model", ["poisson", "bayes-gamma"])
def test_from_the_command_line(model, tmp_path):
    DATA.write_csv(data := tmp_path / "rows.csv")
    saved, formula = tmp_path / "m.json", formula_for(model, "a + g + offset(b / 9)")
    run("fit", data, formula, "--model", model, "-o", saved)
    run("predict", saved, data, "-o", tmp_path / "out.parquet")
    expected = lb.fit(formula, DATA, model)
    same_tables(pl.read_parquet(tmp_path / "out.parquet"), expected.predict(DATA))
    scores = json.loads(run("evaluate", saved, data, "--json").stdout)
    close(scores["log_score"], expected.evaluate(DATA)["log_score"])
    run("report", saved, data, "-o", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") >= 4


@quiet
def test_a_far_node_that_diverges_takes_no_weight():
    rng = np.random.RandomState(0)
    x = rng.uniform(size=(40, 3))
    x, y = x * (x >= 0.6), (4 * rng.uniform(size=40)).astype(int) + 1
    found, rough = (
        lb.BayesianNegativeBinomialRegression(method=name).fit(x, y) for name in ("ep", "corrected")
    )
    close(found.log_evidence_, rough.log_evidence_, 0, 0.05)
    close(found.coef_, rough.coef_, 0, 0.01)


@pytest.mark.calibration
@pytest.mark.parametrize("model", ["bayes-linear", "reml"])
def test_coefficients_allow_for_the_noise_that_was_learned(model):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        x = rng.normal(size=25)
        rows = {"x": x, "y": 1 + 2 * x + np.exp(0.7 * x) * rng.normal(size=25)}
        found = lb.fit("y ~ x", rows, model, noise="~ x")
        ends = pl.concat([found.coefficients(part=p)["lower", "upper"] for p in (None, "noise")])
        covered.append(holds(ends, [1, 2, 0, 0.7]))
    assert_covers(covered)
