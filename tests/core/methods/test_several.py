"""Ratings, extra zeros, ends, noise and classical groups: by invariances and by simulation."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.linear_model import TweedieRegressor

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import SEVERAL, close, numbers, run, same_tables, wide_table

DATA = wide_table()
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@cache
def fitted(name):
    response, more, model, options = SEVERAL[name]
    return lb.fit(f"{response} ~ a + b + g{more}", DATA, model, **options)


def simulate(kind, rng, x, z, effect=0.0):
    """η is 0.5 + 0.6 x and the group's effect. A second predictor is -0.8 + 0.7 z."""
    eta, second, n = 0.5 + 0.6 * x + effect, -0.8 + 0.7 * z, len(x)
    mean, latent, kept = np.exp(eta), eta + rng.logistic(size=n), rng.logistic(size=n) > second
    if kind == "ordinal":
        return np.digitize(latent, [-1.0, 0.5, 2.0])
    if kind == "classes":
        return (np.array([0 * eta, eta, -0.3 * x]) + rng.gumbel(size=(3, n))).argmax(axis=0)
    if kind == "zeros":
        return rng.poisson(mean * np.e) * kept
    if kind == "hurdle":
        return stats.poisson.ppf(rng.uniform(np.exp(-mean), 1), mean) * kept
    if kind == "ends":
        inside = rng.beta(8 * expit(eta), 8 * expit(-eta))
        return np.where(latent < -2, 0.0, np.where(latent > 2.5, 1.0, inside))
    if kind == "tweedie":
        return rng.gamma(rng.poisson(mean**0.5), mean**0.5)
    if kind == "noise":
        return mean * rng.gamma(np.exp(-2 * second), np.exp(2 * second))
    return rng.poisson(mean)


@pytest.mark.calibration
@pytest.mark.parametrize(
    ("kind", "model", "groups", "repeats"),
    [
        ("ordinal", "ordinal", False, 80),
        ("ordinal", "bayes-ordinal", True, 80),
        ("zeros", "poisson", False, 80),
        ("zeros", "bayes-poisson", False, 80),
        ("hurdle", "poisson", False, 80),
        ("ends", "beta", False, 80),
        ("noise", "gamma", False, 80),
        ("counts", "poisson", True, 80),
        ("tweedie", "tweedie", False, 25),
        ("tweedie", "bayes-tweedie", False, 25),
        ("ends", "bayes-beta", False, 25),
        ("hurdle", "bayes-poisson", True, 25),
        ("noise", "bayes-gamma", True, 25),
        ("classes", "bayes-logistic", False, 25),
    ],
)
def test_coefficients_and_means_cover(kind, model, groups, repeats):
    """Few fits can tell 80% from 100%, and the standardised errors say more than coverage does."""
    level = 0.8
    options = {kind: "~ z"} if kind in ("zeros", "hurdle", "noise") else {}
    rng, many, covered, sizes = np.random.default_rng(0), np.ones(400_000), [], []
    far = simulate(kind, rng, many, many, groups * rng.normal(0, 0.5, len(many)))
    mean = (far == far.max()).mean() if kind in ("ordinal", "classes") else far.mean()
    formula = "y ~ x" + " + (1 | g)" * (groups or kind == "classes")
    for _ in range(repeats):
        (x, z), g = rng.normal(size=(2, 240)), np.arange(240) % 30
        y = simulate(kind, rng, x, z, groups * rng.normal(0, 0.5, 30)[g])
        found = lb.fit(formula, {"y": y, "x": x, "z": z, "g": g}, model, **options)
        means = found.means("x", {"x": [0], "z": [1], "g": [0]}, at=[1], level=level)
        rows = [(found.coefficients(level=level).filter(term="x")[0], 0.6), (means[-1], mean)]
        if options:
            second = found.coefficients(level=level, part=kind)
            rows += [(second[0], -0.8), (second[1], 0.7)]
        covered.append([holds(row, true) for row, true in rows])
        del rows[1]  # a mean is skewed, so its error says less than its interval
        sizes += [(row["estimate"].item() - true) / row["std_error"].item() for row, true in rows]
    assert_covers(covered, level)
    close(np.sqrt(np.mean(np.square(sizes))), 1, 3 / np.sqrt(2 * len(sizes)) + 0.03)


@pytest.mark.parametrize("name", SEVERAL)
def test_every_question_agrees_with_the_predictions(name):
    model, rows = fitted(name), DATA.head(20)
    wanted = pl.col("^p_.*$") if model.classes else pl.col("mean")
    if model.classes and len(model.classes) == 2:  # the questions are then about the event
        wanted = pl.col("p_yes")

    def average(data):
        return model.predict(data).select(wanted).mean().row(0)

    found = model.means("g", rows, at=["north"], groups="known")
    close(
        found["estimate"],
        average(rows.with_columns(g=pl.lit("north"))),
        0,
        0.05 * found["std_error"].max(),
    )
    up, down = (np.array(average(rows.with_columns(pl.col("b") + step))) for step in (0.01, -0.01))
    found = model.effects("b", rows, groups="known")
    close(found["estimate"], (up - down) / 0.02, 0, 0.05 * found["std_error"].max())
    table, draws = model.coefficients(), model.sample(4000, seed=0)
    close(np.sqrt(np.diag(numbers(model.covariance()))), table["std_error"], 1e-6)
    for row in table.iter_rows(named=True):
        own = draws.filter(pl.col("class") == row["class"]) if "class" in row else draws
        close(own[row["term"]].mean(), row["estimate"], 0, 0.08 * row["std_error"])
    assert model.diagnose(DATA).height >= 2 and model.explain(rows).height >= 20


def test_a_bayesian_hurdles_mean_is_that_of_its_simulated_responses():
    model, row = lb.fit("oz ~ a", DATA, "bayes-negbin", hurdle="~ b"), DATA.head(1)
    draws, rng = model.sample(200_000, seed=0), np.random.default_rng(0)
    mean, theta = np.exp(draws["Intercept"] + draws["a"] * row["a"]), draws["theta"].to_numpy()
    law = stats.nbinom(theta, theta / (theta + mean.to_numpy()))
    zero = draws["hurdle: Intercept"] + draws["hurdle: b"] * row["b"] > rng.logistic(
        size=len(theta)
    )
    y = np.where(zero, 0, law.ppf(rng.uniform(law.cdf(0), 1)))
    found = model.predict(row, quantiles=[0.8], loss=lb.UnitLoss(under=4, over=1))
    close(found["mean", "std"].row(0), [y.mean(), y.std()], 0.015)
    assert found["action"][0] == found["q_0.8"][0] == np.quantile(y, 0.8)
    close(model.sample(20_000, seed=1, data=row)["mean"].mean(), y.mean(), 0.015)


def test_a_classical_hurdle_is_two_separate_fits():
    model, zeros = (
        lb.fit("vz ~ a", DATA, "gamma", hurdle="~ b + (1 | h)"),
        "I(vz == 0) ~ b + (1 | h)",
    )
    first, second = (
        lb.fit("vz ~ a", DATA.filter(pl.col("vz") > 0), "gamma"),
        lb.fit(zeros, DATA, "logistic"),
    )
    close(model.coefficients()["estimate"], first.coefficients()["estimate"], 1e-6)
    same_tables(model.coefficients(part="hurdle"), second.coefficients(), 1e-3)
    close(
        model.stats["log_likelihood"],
        first.stats["log_likelihood"] + second.stats["log_likelihood"],
        1e-8,
    )


@pytest.mark.parametrize("model", ["ordinal", "bayes-ordinal"])
def test_two_ordered_classes_are_logistic(model):
    found = lb.fit("c ~ a + g", DATA, model, order=["no", "yes"])
    expected = lb.fit("c ~ a + g", DATA, model.replace("ordinal", "logistic"))
    close(found.predict(DATA)["p_yes"], expected.predict(DATA)["p_yes"], 0, 3e-3)
    close(
        found.coefficients()["estimate"].to_numpy() * [-1, 1, 1, 1],
        expected.coefficients()["estimate"],
        0,
        5e-3,
    )


def test_reversing_the_order_reverses_the_model():
    up, down = (lb.fit("r ~ a + (1 | h)", DATA, order=range(-2, 3)[::step]) for step in (1, -1))
    assert (up.classes, down.classes) == ([-2, -1, 0, 1, 2], [2, 1, 0, -1, -2])
    names = [f"p_{label}" for label in up.classes]
    same_tables(down.predict(DATA)[names], up.predict(DATA)[names], 1e-6)


def test_the_order_is_of_numbers_or_as_declared():
    assert lb.fit("r ~ a", DATA.with_columns(pl.col("r") + 10), "ordinal").classes == [
        8,
        9,
        10,
        11,
        12,
    ]
    declared = DATA.with_columns(pl.col("k").cast(pl.Enum(["r", "none", "q", "p"])))
    with pytest.warns(lb.DataWarning, match='No row has the class "none"'):
        found = lb.fit("k ~ a", declared, "bayes-ordinal").predict(DATA)
    expected = lb.fit("k ~ a", DATA, order=["r", "q", "p"]).predict(DATA)
    assert 0 < found["p_none"].max() < 0.002
    same_tables(found["p_r", "p_q", "p_p"], expected["p_r", "p_q", "p_p"], 2e-3)
    with pytest.warns(lb.DataWarning, match="ordered category.*bayes-ordinal"):
        lb.fit("k ~ a", declared)
    with pytest.raises(lb.InputError, match="order="):
        lb.fit("k ~ a", DATA.to_pandas().astype({"k": "category"}), "ordinal")


def test_ratings_are_scored_and_decided_as_classes():
    model = fitted("bayes-ordinal")
    proba, seen = numbers(model.predict(DATA)), DATA["r"].to_numpy()[:, None] <= np.arange(-2, 3)
    expected = ((proba.cumsum(axis=1) - seen) ** 2).sum(axis=1).mean() / 4
    close(model.evaluate(DATA)["ranked_probability_score"], expected)
    loss = {r: {"keep": 4.0 * (r < 0), "return": 1.0} for r in model.classes}
    close(
        model.predict(DATA, loss=lb.Loss(loss))["risk"], np.minimum(4 * proba[:, :2].sum(axis=1), 1)
    )
    far = model.evaluate({"a": [1e3, -1e3], "b": [0, 0], "g": ["east"] * 2, "r": [0, 0]})
    assert 10 < far["log_loss"] < np.inf


def passes_proportional_odds(seed, growth):
    """Check a fit to ratings whose noise is `growth` times as large in one arm."""
    rng = np.random.default_rng(seed)
    x = rng.integers(2, size=500)
    data = {"y": np.digitize(x + rng.logistic(size=500) * growth**x, [-1, 0.5, 2]), "x": x}
    found = lb.fit("y ~ x", data, "ordinal").diagnose(data)
    return found.filter(check="proportional odds")["passed"].item()


def test_the_check_of_proportional_odds_has_power():
    assert passes_proportional_odds(0, 1.0)
    assert not any(passes_proportional_odds(seed, 2.0) for seed in range(5))


@pytest.mark.calibration
def test_the_check_of_proportional_odds_raises_few_alarms():
    assert sum(not passes_proportional_odds(seed, 1.0) for seed in range(100)) <= 3


@pytest.mark.parametrize("model", ["bayes-logistic", "logistic"])
def test_groups_and_smooths_treat_the_classes_alike(model):
    formula, new = (
        "k ~ s(b, k=5) + (1 | h)",
        DATA.head(9).vstack(DATA.head(1).with_columns(h=pl.lit("new"))),
    )
    each = (lb.fit(formula, DATA, model, baseline={"k": first}).predict(new) for first in "pr")
    same_tables(*(own["p_p", "p_q", "p_r"] for own in each), 1e-4)


def test_an_offset_moves_each_class_against_the_first():
    found = lb.fit("k ~ a + offset(2 * a)", DATA, "logistic")
    expected = lb.fit("k ~ a", DATA, "logistic")
    close(
        np.add(found.coefficients()["estimate"].to_numpy(), [0, 2, 0, 2]),
        expected.coefficients()["estimate"],
        1e-6,
    )
    close(found.coefficients()["std_error"], expected.coefficients()["std_error"], 1e-6)
    same_tables(found.predict(DATA), expected.predict(DATA), 1e-6)


def test_a_noise_of_one_level_is_the_plain_model():
    found, plain = (lb.fit("v ~ a", DATA, "bayes-gamma", **own) for own in ({"noise": "~ 1"}, {}))
    same_tables(found.predict(DATA), plain.predict(DATA), 0.015)
    close(found.stats["log_evidence"], plain.stats["log_evidence"], 0, 0.02)
    close(np.exp(-2 * found.stats["noise"]["Intercept"]), plain.stats["shape"], 0.02)


def test_reml_with_a_noise_smooth_that_is_straight_is_the_plain_reml():
    rng = np.random.default_rng(3)
    data = DATA.with_columns(y=pl.col("y") + (pl.col("b") / 2).exp() * rng.normal(0, 2, 150))
    data = data.with_columns(z=pl.col("b") > 0).with_columns(pl.col("z").cast(int))
    found, expected = (
        lb.fit("y ~ a + b + g + (1 | h)", data, "reml", noise=noise) for noise in ("~ s(z)", "~ z")
    )
    for part in None, "noise":
        close(*(m.coefficients(part=part)["estimate"] for m in (found, expected)), 0, 0.01)
    grouped = lb.fit("y ~ a + b + g", data, "reml", noise="~ (1 | z)").scales()
    assert grouped["term"].to_list() == ["noise: Intercept"] and 0.1 < grouped["estimate"][0] < 0.6


def test_a_weibull_noise_by_level_is_a_fit_to_each():
    model = lb.fit("Surv(u, e) ~ g", DATA, "weibull", noise="~ g")
    alone, row = (
        lb.fit("Surv(u, e) ~ 1", DATA.filter(g="south"), "weibull"),
        {"g": ["south"], "run": [1.0]},
    )
    found, expected = (own.predict(row, times=[2], since="run") for own in (model, alone))
    exact = ["mean", "std", "lower", "upper", "p_after_2"]
    same_tables(found[exact], expected[exact], 1e-4)
    same_tables(
        found, expected, 0.02
    )  # one's intervals are by tangents, and the other's by secants
    close(
        model.means("g", row, time=2)["estimate"][-1],
        alone.predict(row, times=[2])["p_after_2"][0],
        1e-5,
    )


def test_a_classical_new_group_has_its_spread():
    model, row = fitted("laplace"), DATA.head(1).with_columns(h=pl.lit("new"))
    eta = numbers(model.explain(row)).sum()
    close(model.predict(row)["mean"], [np.exp(eta + model.scales()["estimate"][0] ** 2 / 2)])


def test_likelihood_ratio_tests_are_of_nested_formulas():
    formulas = ["y ~ a", "y ~ poly(a, 2)", "y ~ b"]
    found = lb.compare(formulas, DATA.head(40), "reml")
    plain = [lb.fit(formula, DATA.head(40), "ols").stats for formula in formulas]
    gain = plain[1]["log_likelihood"] - plain[0]["log_likelihood"]
    close(found["p_value"], [np.nan, stats.chi2.sf(2 * gain, 1), np.nan], 1e-6)
    close(found["aic"], [own["aic"] for own in plain], 1e-8)
    assert "p_value" not in lb.compare(formulas, DATA).columns


@pytest.mark.parametrize(
    ("formula", "model"), [("s", "bayes-beta"), ("r", "bayes-ordinal"), ("Surv(u, e)", "auto")]
)
def test_a_basis_learns_its_scale_in_the_newer_families(formula, model):
    """Of a column that has no effect, it then leaves less than a fixed prior would."""
    data = DATA.with_columns(z=np.random.default_rng(0).normal(size=150))
    learned, fixed = (
        lb.fit(f"{formula} ~ a + gauss(z, 8)", data, model, prior=prior).explain(data)[
            "gauss(z, 8)"
        ]
        for prior in (None, lb.Prior({"a": (0, 2.5)}))
    )
    assert learned.std() < 0.6 * fixed.std()


@pytest.mark.parametrize(
    ("formula", "model", "options", "message"),
    [
        ("k ~ a", "ordinal", {}, "never guessed.*order="),
        ("k ~ a", "auto", {"order": ["p", "q"]}, 'order lacks "r"'),
        ("k ~ a", "auto", {"order": ["p", "q", "r", "p"]}, "each class once"),
        ("k ~ a", "auto", {"order": "pqr"}, "must list the classes"),
        ("r ~ 0 + a", "ordinal", {}, "no intercept to remove"),
        ("r ~ I(r + 0 * a)", "ordinal", {}, "no finite estimate"),
        ("I(100 * s) ~ a", "beta", {}, "Divide a percentage by 100"),
        ("I(m + 1) ~ a", "bayes-poisson", {"zeros": "~ 1"}, "has no zeros, so zeros="),
        ("v ~ a", "lognormal", {"hurdle": "~ 1"}, "has no zeros, so hurdle="),
        ("I(0 * v) ~ a", "tweedie", {}, "zero in every row"),
        ("vz ~ a", "gamma", {}, "hurdle= or tweedie"),
        ("mz ~ a", "poisson", {"zeros": "~ 1", "hurdle": "~ 1"}, "not both"),
        ("mz ~ a", "poisson", {"zeros": "~ offset(b)"}, "takes no offset"),
        ("m ~ a + (1 | h)", "poisson", {"errors": "robust"}, "a model with no groups"),
        ("c ~ a + (1 | h)", "logistic", {"C": 1.0}, "With a penalty"),
    ],
)
def test_bad_input_is_named(formula, model, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(formula, DATA, model, **options)


def test_a_fit_that_lands_on_no_inflation_says_so_and_is_the_plain_one():
    data = DATA.with_columns(m=pl.col("m").clip(1) * (pl.int_range(150) > 0))
    with pytest.warns(lb.DataWarning, match="lands on no extra zeros"):
        found = lb.fit("m ~ a + b", data, "poisson", zeros="~ 1")
    same_tables(found.predict(data), lb.fit("m ~ a + b", data, "poisson").predict(data), 0.01)


@pytest.mark.parametrize(
    ("estimator", "response", "model"),
    [
        (lb.BetaRegression(), "se", "beta"),
        (lb.BayesianBetaRegression(), "s", "bayes-beta"),
        (lb.TweedieRegression(), "vz", "tweedie"),
        (lb.BayesianTweedieRegression(), "vz", "bayes-tweedie"),
        (lb.OrdinalRegression(order=["p", "q", "r"]), "k", "ordinal"),
        (lb.BayesianOrdinalRegression(), "r", "bayes-ordinal"),
    ],
    ids=repr,
)
def test_the_estimators_are_the_formulas(estimator, response, model):
    x, order = DATA["a", "b"].to_pandas(), {"order": estimator.order} if response == "k" else {}
    found, expected = (
        clone(estimator).fit(x, DATA[response]),
        lb.fit(f"{response} ~ a + b", DATA, model, **order),
    )
    same_tables(pl.from_pandas(found.coefficients()), expected.coefficients())
    close(found.coef_, expected.coefficients()["estimate"][-2:])
    close(np.sqrt(np.diag(found.covariance_)), expected.coefficients()["std_error"])
    predicted = numbers(expected.predict(DATA))
    close(
        *(
            (found.predict_proba(x), predicted)
            if expected.classes
            else (found.predict(x), predicted[:, 0])
        )
    )
    assert "Coefficients" in found.summary()


def test_on_the_command_line(tmp_path):
    DATA.write_csv(rows := tmp_path / "rows.csv")
    assert '"r" < "q" < "p"' in run("fit", rows, "k ~ a", "--order", "r,q,p").stdout
    printed = run(
        "fit", rows, "mz ~ a", "--model", "poisson", "--zeros", "~ b", "-o", tmp_path / "m.json"
    )
    assert "Log odds of an extra zero" in printed.stdout
    expected = lb.fit("mz ~ a", DATA, "poisson", zeros="~ b").effects("b", DATA)
    same_tables(
        pl.read_csv(run("effects", tmp_path / "m.json", rows, "b").stdout.encode()), expected
    )


@pytest.mark.parametrize("model", ["tweedie", "bayes-tweedie"])
def test_a_tweedie_fit_to_three_values_has_the_means_of_a_quasi_likelihood(model):
    x, y = make_blobs(random_state=0, n_samples=21)
    fitted = lb.fit("y ~ a + b", {"a": x[:, 0], "b": x[:, 1], "y": y + 1.0}, model)
    peer = TweedieRegressor(power=fitted.stats["power"], alpha=0, tol=1e-9).fit(x, y + 1)
    close(fitted.coefficients()["estimate"][1:], peer.coef_, 0.02)
