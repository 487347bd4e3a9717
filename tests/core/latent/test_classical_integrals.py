"""Classical fits that Laplace's method, or errors at the estimated scales, would mislead."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit, logsumexp
from scipy.stats import chi2

import linbayes as lb
from linbayes.workflows.nested import _tail
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def binary_levels(n_levels, size, sd):
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(n_levels), size), rng.normal(size=n_levels * size)
    y = rng.random(len(g)) < expit(-1 + x + sd * rng.normal(size=n_levels)[g])
    return {"y": y, "x": x, "g": g}


def path(rng, length, correlation):
    values = rng.normal(size=length)
    for at in range(1, length):
        values[at] = correlation * values[at - 1] + np.sqrt(1 - correlation**2) * values[at]
    return values


def test_binary_pairs_reach_the_exact_maximum():
    rows, (nodes, weights) = binary_levels(600, 2, 2.0), np.polynomial.hermite_e.hermegauss(80)

    def loss(point):
        eta = (point[0] + point[1] * rows["x"])[:, None] + point[2] * nodes
        each = rows["y"][:, None] * eta - np.logaddexp(0, eta)
        return -logsumexp(each.reshape(600, 2, -1).sum(axis=1), b=weights, axis=1).sum()

    exact = minimize(loss, [-1, 1, 2]).x
    fit = lb.fit("y ~ x + (1 | g)", rows, "logistic")
    close([*fit.coefficients()["estimate"], fit.scales()["estimate"][0]], exact, 2e-3)
    assert "adaptive quadrature" in str(fit.summary())
    laplace = lb.fit("y ~ x + (1 | g)", rows, "logistic", errors="classical")
    assert laplace.scales()["estimate"][0] < 0.85 * exact[2]
    close(fit.stats["log_likelihood"], laplace.stats["log_likelihood"], 1e-9)


def test_well_filled_levels_keep_laplaces_estimates():
    rows = binary_levels(40, 20, 1.0)
    default, laplace = (
        lb.fit("y ~ x + (1 | g)", rows, "logistic", **options).coefficients()["estimate"]
        for options in ({}, {"errors": "classical"})
    )
    close(default, laplace, 1e-9)


def test_many_effects_in_thin_levels_are_refused():
    rows = binary_levels(500, 5, 3.0) | {"z": np.random.default_rng(1).normal(size=2500)}
    with pytest.raises(lb.InputError, match="Use the Bayesian model"):
        lb.fit("y ~ x + (1 + x + z || g)", rows, "logistic")


@pytest.mark.slow
def test_a_binary_path_is_not_shrunk():
    rng = np.random.default_rng(0)
    t, x = np.arange(1500), rng.normal(size=1500)
    rows = {"y": rng.random(1500) < expit(x + 1.5 * path(rng, 1500, 0.7)), "x": x, "t": t}
    (sd, correlation) = lb.fit("y ~ x + ar1(t)", rows, "logistic").scales().rows(named=True)
    assert sd["lower"] < 1.5 < sd["upper"] and correlation["lower"] < 0.7 < correlation["upper"]
    laplace = lb.fit("y ~ x + ar1(t)", rows, "logistic", errors="classical")
    assert laplace.scales()["upper"][0] < 1.5


def ratings(n, sd, correlation):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    y = np.digitize(x + sd * path(rng, n, correlation) + rng.logistic(size=n), [-1, 1.5])
    return {"y": y, "x": x, "t": np.arange(n)}


@pytest.mark.parametrize("model", ["ordinal", "bayes-ordinal", "logistic", "bayes-logistic"])
def test_a_path_of_three_classes_that_would_be_shrunk_is_refused(model):
    with pytest.raises(lb.InputError, match=r"ar1\(t\) moves far.*round the times"):
        lb.fit("y ~ x + ar1(t)", ratings(600, 2.5, 0.7), model)


@pytest.mark.slow
def test_a_path_of_three_classes_is_fitted_where_it_is_slow_or_has_rows_enough():
    slow = lb.fit("y ~ x + ar1(t)", ratings(400, 1.0, 0.97), "bayes-ordinal").scales()
    assert slow["lower"][0] < 1 < slow["upper"][0]
    rows = ratings(600, 2.5, 0.7)
    assert len(lb.fit("y ~ x + ar1(t)", rows | {"t": rows["t"] // 10}, "bayes-ordinal").scales())


@pytest.mark.slow
def test_a_second_thin_grouping_does_not_shrink_the_slope():
    """The Bayesian fit of such rows agrees with a Gibbs sampler's."""
    rng, row = np.random.default_rng(0), np.arange(450)
    x, a, b = rng.normal(size=450), row // 3, rng.permutation(row) * 31 // 96
    eta = x + rng.normal(0, 2, 150)[a] + rng.normal(0, 2, 150)[b]
    rows = {"y": rng.logistic(size=450) < eta, "x": x, "a": a, "b": b}
    classical, bayesian = (
        lb.fit("y ~ x + (1 | a) + (1 | b)", rows, model) for model in ("logistic", "bayes-logistic")
    )
    close(*(each.coefficients()["estimate"][1] for each in (classical, bayesian)), 0.08)
    close(classical.scales()["estimate"], bayesian.scales()["estimate"], 0.1)


def series(model, seed):
    rng, t = np.random.default_rng(seed), np.repeat(np.arange(25), 3)
    level = path(rng, 25, 0.9)[t]
    responses = {
        "logistic": rng.random(75) < expit(level),
        "ordinal": np.digitize(level + rng.logistic(size=75), [-1, 1]),
        "weibull": np.exp(0.4 * level) * rng.exponential(size=75),
        "gamma": np.exp(0.4 * level) * rng.gamma(2, size=75) * (rng.random(75) < 0.7),
    }
    return {"y": responses[model], "t": t}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options"),
    [("logistic", {}), ("ordinal", {}), ("weibull", {}), ("gamma", {"hurdle": "~ 1"})],
)
def test_a_forecast_allows_for_the_scales_as_a_bayesian_one_does(model, options, tmp_path):
    def ends(fit):
        table = fit.predict({"t": [24, 30]}, level=0.95)
        return np.log(table.select(table.columns[-2:]).to_numpy())

    for seed in range(2):
        classical, bayesian = (
            lb.fit("y ~ ar1(t)", series(model, seed), name, **options)
            for name in (model, f"bayes-{model}")
        )
        ratios = np.diff(ends(classical)) / np.diff(ends(bayesian))
        assert ((ratios > 0.85) & (ratios < 1.35)).all(), ratios
        shifts = (ends(classical) - ends(bayesian)).mean(axis=1) / np.diff(ends(bayesian))[:, 0]
        assert np.abs(shifts).max() < 0.1, shifts
    classical.save(tmp_path / "model.json")
    close(ends(lb.load(tmp_path / "model.json")), ends(classical), 1e-9)


@pytest.mark.slow
def test_a_forecast_with_a_formula_for_the_noise_allows_for_the_scales(tmp_path):
    rng, t, side = np.random.default_rng(0), np.repeat(np.arange(15), 4), np.resize([0, 1], 60)
    y = 50 + 10 * (path(rng, 15, 0.9)[t] + rng.normal(size=60) * (0.5 + side / 2))
    ahead = {"t": [14, 14, 25], "side": [0, 1, 0]}
    classical, bayesian = (
        lb.fit("y ~ ar1(t)", {"y": y, "t": t, "side": side}, model, noise="~ side")
        for model in ("tobit", "bayes-linear")
    )
    classical.save(tmp_path / "model.json")
    ours, saved, theirs = (
        each.predict(ahead)["lower", "upper"].to_numpy()
        for each in (classical, lb.load(tmp_path / "model.json"), bayesian)
    )
    close(ours, theirs, 0, 1.0)  # a tenth of the noise
    close(saved, ours, 1e-9)


@pytest.mark.calibration
def test_a_test_of_no_spread_between_groups_has_its_size():
    rng, g, p_values = np.random.default_rng(0), np.repeat(np.arange(60), 4), []
    for _ in range(150):
        rows = {"y": rng.normal(size=240), "g": g}
        narrow, wide = (lb.fit(f, rows, "tobit").stats for f in ("y ~ 1", "y ~ (1 | g)"))
        p_values.append(_tail(2 * (wide["log_likelihood"] - narrow["log_likelihood"]), 1, 1))
    assert 0.22 < np.mean(np.array(p_values) < 0.3) < 0.38


@pytest.mark.slow
def test_a_variance_takes_half_the_tail_and_a_slope_all_of_it():
    rng = np.random.default_rng(0)
    rows = {"y": rng.poisson(3 * rng.gamma(8, 1 / 8, 200)), "x": rng.normal(size=200)}
    rows["g"] = np.argsort(np.argsort(rows["y"] + 30 * rng.random(200))) // 20
    for formulas, models, share in [
        ("y ~ x", ["poisson", "negbin"], 0.5),
        (["y ~ 1", "y ~ x"], "negbin", 1.0),
        (["y ~ 1", "y ~ (1 | g)"], "poisson", 0.5),
    ]:
        table = lb.compare(formulas, rows, models)
        statistic = table["aic"][0] - table["aic"][1] + 2
        close(table["p_value"][1], share * chi2.sf(statistic, 1), 1e-6)


@pytest.mark.calibration
def test_few_extra_zeros_beside_groups_are_covered():
    rng, g, held = np.random.default_rng(0), np.repeat(np.arange(20), 10), []
    for _ in range(100):
        x = rng.normal(size=200)
        y = rng.poisson(np.exp(1.2 + 0.3 * x + 0.4 * rng.normal(size=20)[g]))
        rows = {"y": y * (rng.random(200) > expit(-3 + 0.5 * x)), "x": x, "g": g}
        fit = lb.fit("y ~ x + (1 | g)", rows, "bayes-poisson", zeros="~ x")
        lower, upper = fit.coefficients(part="zeros")["lower", "upper"].to_numpy().T
        held.append((lower < [-3, 0.5]) & (upper > [-3, 0.5]))
    assert 0.92 < np.mean(held) < 0.985
