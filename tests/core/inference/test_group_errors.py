"""A classical fit's means, effects and totals over many small groups, known or new."""

import numpy as np
import polars as pl
import pytest
from scipy import special

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
ENDS = ["estimate", "lower", "upper"]


def world(seed, n_groups=200, size=4, first=0):
    """Return rows of every kind of response, with their true means."""
    rng, n = np.random.default_rng([seed, first]), n_groups * size
    g, x, year = np.arange(n) // size, rng.normal(size=n), rng.integers(5, size=n)
    eta = -1.5 + 0.5 * x + rng.normal(0, 0.8, n_groups)[g]
    chance, rate = special.expit(eta), np.exp(eta + 1)
    above_zero = special.expit(0.5 + rng.normal(0, 0.8, n_groups))[g]
    amount = rate * rng.gamma(3, 1 / 3, n)
    columns = {
        "yes": rng.random(n) < chance,
        "rating": np.digitize(eta + rng.logistic(size=n), [-2, 0]),
        "part": rng.beta(8 * chance, 8 * (1 - chance)).clip(1e-12, 1 - 1e-12),
        "count": rng.poisson(rate),
        "yearly": rng.poisson(rate * np.exp(year / 4)),
        "spread": rng.poisson(amount),
        "amount": amount,
        "spend": amount * (rng.random(n) < above_zero),
        "claim": rng.gamma(rng.poisson(2 * rate**0.5), rate**0.5 / 2),
        "size": rate * rng.lognormal(-0.5, 1, n),
        "time": rate * rng.weibull(1.5, n) / special.gamma(1 + 1 / 1.5),
    }
    truths = {"chance": chance, "rate": rate, "mean_spend": rate * above_zero}
    keys = {"g": g + first, "school": (g + first) // 20, "year": year, "x": x, "seen": 1}
    return pl.DataFrame(keys | columns | truths)


ROWS = world(0)
# By case: the formula, the model, its options, and the column of the true means.
CASES = {
    "logistic": ("yes ~ x + (1 | g)", "logistic", {}, "chance"),
    "beta": ("part ~ x + (1 | g)", "beta", {}, "chance"),
    "poisson": ("count ~ x + (1 | g)", "poisson", {}, "rate"),
    "negbin": ("spread ~ x + (1 | g)", "negbin", {}, "rate"),
    "gamma": ("amount ~ x + (1 | g)", "gamma", {}, "rate"),
    "hurdle": ("spend ~ x + (1 | g)", "gamma", {"hurdle": "(1 | g)"}, "mean_spend"),
    "tweedie": ("claim ~ x + (1 | g)", "tweedie", {}, "rate"),
    "logged": ("log(size) ~ x + (1 | g)", "reml", {}, "rate"),
    "weibull": ("Surv(time, seen) ~ x + (1 | g)", "weibull", {}, "rate"),
}


def fitted(case, rows, bayes=""):
    formula, name, options, _ = CASES[case]
    name = "bayes-linear" if bayes and name == "reml" else bayes + name
    units = {"units": "original"} if case == "logged" else {}
    return lb.fit(formula, rows, name, **options), units


@pytest.mark.parametrize(
    "formula",
    [
        "count ~ x + (1 | g)",
        "count ~ x + (x | g)",
        "count ~ s(x) + (1 | school / g)",
        "yearly ~ x + (1 | g) + (1 | year)",
    ],
)
def test_the_mean_of_the_fitted_counts_has_their_mean_and_its_poisson_error(formula):
    """Given the rows, the sum of their rates is a gamma whose shape is their total count."""
    model, counts = lb.fit(formula, ROWS, "poisson"), ROWS[formula.split()[0]]
    mean, error = counts.mean(), counts.sum() ** 0.5 / len(counts)
    row = model.means(None, ROWS).row(0, named=True)
    close(row["estimate"], mean, 0, 0.3 * error)
    close([row["std_error"], (row["upper"] - row["lower"]) / 3.92], [error, error], 0.08)


@pytest.mark.parametrize("case", ["logistic", "gamma", "hurdle", "logged", "weibull"])
def test_means_and_effects_agree_with_the_bayesian_twins(case):
    (classical, units), (twin, _) = fitted(case, ROWS), fitted(case, ROWS, "bayes-")
    for rows in ROWS[:400], ROWS[:400].with_columns(pl.col("g") + 1000):
        for question, column in ("means", None), ("effects", "x"):
            ours, theirs = (
                getattr(model, question)(column, rows, groups="known", **units)
                for model in (classical, twin)
            )
            close(ours[ENDS], theirs[ENDS], 0, 0.6 * theirs["std_error"][0])


@pytest.mark.parametrize("name", ["ordinal", "logistic"])
def test_each_class_has_its_share_of_the_rows(name):
    rows = ROWS.with_columns(pl.col("rating").cast(str))
    table = lb.fit("rating ~ x + (1 | g)", rows, name).means(None, rows)
    close(table["estimate"], np.bincount(ROWS["rating"]) / len(ROWS), 0, 0.004)


def test_a_total_is_the_mean_times_the_rows_and_one_group_keeps_its_predictions(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("linbayes.core.inference.sums._WORK", 2e6)
    model, _ = fitted("logistic", ROWS)
    model.save(tmp_path / "m.json")
    rows = pl.concat([ROWS[:400], world(0, 50, first=1000)])
    means = model.means(None, rows)
    total = model.predict(rows, total=True)["mean", "mean_lower", "mean_upper"]
    close(total.to_numpy() / len(rows), means[ENDS], 2e-3)
    same_tables(lb.load(tmp_path / "m.json").means(None, rows.reverse()), means)
    by_group = model.predict(rows)["p_True"].to_numpy().reshape(-1, 4).mean(axis=1)
    close(model.means(None, rows, by="g")["estimate"], by_group, 1e-6)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.calibration] * (case != "poisson")) for case in CASES],
)
def test_known_groups_and_few_or_many_new_ones_are_covered(case):
    held = []
    for seed in range(60):
        known = world(seed, 150).with_columns(part_of=0)
        few, many = world(seed, 10, first=1000), world(seed, 500, first=2000)
        rows = pl.concat([known, few.with_columns(part_of=1), many.with_columns(part_of=2)])
        model, units = fitted(case, known)
        table = model.means(None, rows, by="part_of", level=0.8, **units)
        truths = rows.group_by("part_of").mean().sort("part_of")[CASES[case][3]]
        held.append(holds(table, truths))
    for of_part in np.transpose(held):
        assert_covers(of_part, 0.8)
