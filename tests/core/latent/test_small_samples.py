"""Few groups, few studies and imputed rows: degrees of freedom, and intervals that cover."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit

import linbayes as lb
from tests.rates import assert_covers
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

RESPONSES = {
    "poisson": lambda rng, eta: rng.poisson(np.exp(2 + eta)),
    "negbin": lambda rng, eta: rng.poisson(np.exp(2 + eta) * rng.gamma(4, 1 / 4, len(eta))),
    "gamma": lambda rng, eta: np.exp(eta) * rng.gamma(4, 1 / 4, len(eta)),
    "beta": lambda rng, eta: rng.beta(12 * expit(eta), 12 * expit(-eta)),
    "tweedie": lambda rng, eta: rng.gamma(2.0 * rng.poisson(2 * np.exp(eta / 2)), np.exp(eta / 2)),
    "logistic": lambda rng, eta: rng.logistic(size=len(eta)) < eta,
    "ordinal": lambda rng, eta: np.digitize(eta + rng.logistic(size=len(eta)), [-1, 0, 1]),
    "weibull": lambda rng, eta: np.exp(eta) * rng.weibull(2, len(eta)),
    "lognormal": lambda rng, eta: np.exp(eta + rng.normal(size=len(eta))),
    "tobit": lambda rng, eta: eta + rng.normal(size=len(eta)),
    "reml": lambda rng, eta: eta + rng.normal(size=len(eta)),
}
GROUPED = "y ~ arm + x + (1 | g)"


def clusters(model, seed=0, spread=0.8, n_groups=8, size=20):
    """Groups in two arms. Neither the arm nor x, which is alike in every group, has an effect."""
    rng, g = np.random.default_rng(seed), np.arange(n_groups * size) % n_groups
    y = RESPONSES[model](rng, rng.normal(0, spread, n_groups)[g])
    x = np.repeat(np.linspace(-1, 1, size), n_groups)
    return pl.DataFrame({"y": y, "arm": np.where(g % 2, "b", "a"), "x": x, "g": g})


def row(table, term="arm[T.b]"):
    return table.filter(term=term).row(0, named=True)


def covers(interval, truth):
    return interval["lower"] <= truth <= interval["upper"]


@pytest.mark.parametrize("name", sorted(RESPONSES.keys() - {"reml"}))
def test_an_arm_takes_t_on_the_groups_and_classical_errors_take_z(name, tmp_path):
    data = clusters(name)
    model, plain = lb.fit(GROUPED, data, name), lb.fit(GROUPED, data, name, errors="classical")
    arm, by_z = row(model.coefficients()), row(plain.coefficients())
    assert arm["estimate"] == by_z["estimate"] and "df" not in by_z
    close(model.scales()["estimate"], plain.scales()["estimate"])
    close(arm["df"], 6, 0.06)
    close(arm["std_error"] / by_z["std_error"], np.sqrt(8 / 6), 0.04)
    assert row(model.coefficients(), "x")["df"] > 100
    contrast = model.contrast({"arm[T.b]": 1}).row(0, named=True)
    for key in "lower", "upper", "p_value", "df":
        close(contrast[key], arm[key], 1e-6)
    close(row(model.anova(), "arm")["p_value"], arm["p_value"], 1e-6)
    model.save(tmp_path / "model.json")
    loaded = lb.load(tmp_path / "model.json")
    same_tables(loaded.coefficients(), model.coefficients())
    same_tables(loaded.predict(data[:5], level=0.9), model.predict(data[:5], level=0.9))


def test_a_gaussian_likelihood_gets_the_errors_of_reml():
    data = clusters("reml", size=4)
    ours, exact = (lb.fit(GROUPED, data, name) for name in ("tobit", "reml"))
    columns = "estimate", "std_error", "df"
    close(ours.coefficients()[columns], exact.coefficients()[columns], 5e-3)
    new = {"arm": ["a", "b"], "x": [0.0, 1.0], "g": [0, 99]}
    ends = "mean_lower", "mean_upper"
    close(ours.predict(new)[ends], exact.predict(new)[ends], 0, 0.01)
    close(ours.scales()["lower", "upper"], exact.scales()["lower", "upper"], 0, 0.02)


def test_effects_that_are_nearly_one_leave_the_groups_their_df():
    data, rng = clusters("reml", spread=0.0), np.random.default_rng(1)
    effects = rng.normal(0, 5, 8)[data["g"]]
    data = data.with_columns(y=data["y"] + (1 + 2 * data["x"]) * effects)
    close(lb.fit("y ~ x + (1 + x | g)", data, "tobit").coefficients()["df"], [7, 7], 0.05)


def test_a_ratio_of_means_is_the_coefficients_ratio():
    data = clusters("poisson")
    model = lb.fit(GROUPED, data, "poisson")
    arm, effect = row(model.coefficients()), model.effects("arm", data, ratio=True)
    close(
        effect["lower", "upper", "df"].row(0),
        [*np.exp([arm["lower"], arm["upper"]]), arm["df"]],
        1e-4,
    )


@pytest.mark.parametrize("name", ["ordinal", "logistic"])
def test_two_ordered_classes_have_a_new_groups_logistic_interval(name):
    data, new = clusters("logistic"), {"arm": ["a"], "x": [0.0]}
    model = lb.fit(GROUPED, data, "logistic")
    ends = lb.fit(GROUPED, data, name).predict(new, level=0.95).select(pl.selectors.float())
    close(ends, model.predict(new, level=0.95).select(pl.selectors.float()), 0, 0.005)
    narrow = lb.fit(GROUPED, data, name, errors="classical").predict(new, level=0.95)
    lower = next(column for column in ends.columns if column.startswith("lower"))
    assert ends[lower][0] < 0.8 * narrow[lower][0]


# One for each route: REML, and Laplace's method with no dispersion, with one, and with cuts. That
# the other families get the same degrees of freedom and errors is tested above.
@pytest.mark.calibration
@pytest.mark.parametrize(
    ("name", "repeats"),
    [("reml", 400), ("poisson", 120), ("logistic", 120), ("gamma", 120), ("ordinal", 120)],
)
def test_eight_groups_cover(name, repeats):
    models = [lb.fit(GROUPED, clusters(name, seed), name) for seed in range(repeats)]
    assert_covers([covers(row(model.coefficients()), 0) for model in models])
    assert_covers([covers(row(model.scales(), "Intercept"), 0.8) for model in models])


@pytest.mark.parametrize("spread", [0.0, 0.3, 1.0, 3.0])
def test_the_interval_of_an_sd_is_that_of_the_analysis_of_variance(spread):
    """With so many rows σ is as good as known, and the chi-square interval is exact."""
    for seed in range(4):
        data = clusters("reml", seed, spread / 10, size=200)
        model, means = lb.fit("y ~ (1 | g)", data, "reml"), data["g", "y"].group_by("g").mean()["y"]
        noise = model.stats["sigma"] ** 2 / 200
        exact = np.maximum(7 * means.var() / stats.chi2.ppf([0.975, 0.025], 7), noise)
        estimate, *ends = model.scales()["estimate", "lower", "upper"].row(0)
        lower, upper = (np.square(ends) + noise) / exact
        close(lower, 1, 0.1)
        # Beside an estimate of 0 the exact interval shrinks to nothing, and ours doesn't.
        assert upper > 0.85 and (upper < 1.15 or not estimate)


@pytest.mark.calibration
@pytest.mark.parametrize("name, repeats", [("reml", 150), ("poisson", 40)])
def test_an_sd_of_zero_is_covered(name, repeats):
    each = (clusters(name, seed, 0.0, n_groups=12, size=5) for seed in range(repeats))
    lowers = np.array([lb.fit(GROUPED, data, name).scales()["lower"][0] for data in each])
    assert (lowers > 0).sum() <= stats.binom.ppf(0.998, repeats, 0.025)
    assert lb.fit(GROUPED, clusters(name, 0, 1.0, 12, 5), name).scales()["lower"][0] > 0.3


def visits(seed=0, n=21):
    rng = np.random.default_rng(seed)
    y = rng.multivariate_normal(np.zeros(3), 1 + np.diag([1.0, 2.0, 4.0]), n).ravel()
    subject = np.arange(3 * n) // 3
    arm = np.array(["a", "b"])[subject % 2]
    return pl.DataFrame({"y": y, "id": subject, "arm": arm, "visit": ["u", "v", "w"] * n})


def test_f_tests_of_repeated_measures_have_the_textbooks_error_df():
    free = lb.fit("y ~ arm * visit + (0 + visit | id)", visits(), "reml").anova()
    close(free["df_error"], [19] * 3, 0.01)
    split_plot = lb.fit("y ~ arm * visit + (1 | id)", visits(), "reml").anova()
    close(split_plot["df_error"], [19, 38, 38], 0.01)


def test_an_f_test_across_two_strata_is_fai_and_cornelius_under_any_baseline():
    data = clusters("reml", size=6).with_columns(
        kind=pl.when(pl.col("arm") == "a")
        .then(pl.lit("p"))
        .otherwise(pl.when(pl.col("x") > 0).then(pl.lit("q")).otherwise(pl.lit("r")))
    )
    mean = (6 / 4 + 39 / 37) / 2  # of a squared t between groups, and of one within them
    for baseline in "pq":
        model = lb.fit("y ~ kind + (1 | g)", data, "reml", baseline={"kind": baseline})
        close(model.anova()["df_error"], [2 * mean / (mean - 1)], 1e-3)


def studies(errors, spread, seed):
    y = np.random.default_rng(seed).normal(0, np.hypot(errors, spread))
    return {"y": y, "s": np.array(errors), "study": np.arange(len(errors))}


@pytest.mark.parametrize("seed", range(12))
def test_a_meta_analysis_is_knapp_and_hartungs_or_the_common_effects(seed):
    data = studies([0.2, 0.25, 0.3, 0.2, 0.25, 0.35], 0.15, seed)
    model = lb.fit("y ~ (1 | study)", data, "reml", se="s")
    between, mean = model.scales()["estimate"][0] ** 2, row(model.coefficients(), "Intercept")
    weights = 1 / (between + data["s"] ** 2)
    variance = np.average((data["y"] - mean["estimate"]) ** 2, weights=weights) / 5
    common = 1 / (data["s"] ** -2).sum()
    half = max(stats.t.ppf(0.975, 5) * variance**0.5, stats.norm.ppf(0.975) * common**0.5)
    close(mean["upper"] - mean["estimate"], half, 1e-4)
    new = model.predict({"study": [99]})
    reach = stats.t.ppf(0.975, 4) * np.sqrt(between + max(variance, common))
    close(new["upper"] - new["mean"], [reach], 1e-4)


@pytest.mark.calibration
@pytest.mark.parametrize("first", [0.2, 1e-9])
def test_a_meta_analysis_covers_even_where_one_study_is_all_but_exact(first):
    each = (studies([first] + [0.2] * 7, 0.15, seed) for seed in range(500))
    tables = (lb.fit("y ~ (1 | study)", data, "reml", se="s").coefficients() for data in each)
    assert_covers([covers(row(table, "Intercept"), 0) for table in tables])


@pytest.mark.parametrize("name", ["reml", "bayes-linear"])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | study)"])
def test_a_tiny_error_acts_as_a_small_one(name, formula):
    data = studies([0.2] * 12, 0.3, 0) | {"x": np.linspace(1, 3, 12)}
    tables = [
        lb.fit(formula, data | {"s": [first] + [0.2] * 11}, name, se="s").coefficients()
        for first in (2e-4, 1e-7, 1e-14)
    ]
    for table in tables[1:]:
        close(table["lower", "upper"], tables[0]["lower", "upper"], 0, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ols", "reml", "logistic", "poisson", "gamma", "ordinal"])
def test_each_imputed_coefficient_has_barnard_and_rubins_df(name, tmp_path):
    rng, n = np.random.default_rng(0), 150
    x, z = rng.normal(size=(2, n))
    y = RESPONSES.get(name, RESPONSES["reml"])(rng, 0.1 * x + 0.3 * z)
    data = pl.DataFrame({"y": y, "x": np.where(np.arange(n) % 2, x, np.nan), "z": z})
    model = lb.fit("y ~ x + z", data.fill_nan(None), name, impute=True)
    table, complete = model.coefficients(), 147 if name in ("ols", "reml", "gamma") else 1e12
    for term in "xz":
        share = model.stats["missing_information"][term]
        observed = (complete + 1) / (complete + 3) * complete * (1 - share)
        between = share**2 / (model.stats["n_imputations"] - 1)
        close(row(table, term)["df"], 1 / (between + 1 / observed), 0.06)
        close(model.contrast({term: 1})["df"], [row(table, term)["df"]], 1e-6)
        close(row(model.anova(), term)["p_value"], row(table, term)["p_value"], 1e-6)
    assert row(table, "z")["df"] > 1.5 * row(table, "x")["df"]
    model.save(tmp_path / "model.json")
    same_tables(lb.load(tmp_path / "model.json").coefficients(), table)
