"""Weights that are precisions, in every family that has a dispersion."""

import re

import numpy as np
import polars as pl
import pytest
from scipy import optimize, stats
from scipy.special import expit, logsumexp

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import close, no_warnings, numbers, run, same_tables, shared

PRECISION = {"weights": "w", "weight_type": "precision"}


def cells(n=120, seed=0, groups=0.0):
    """Averages of w rows each. Every response has the slope 0.3, and a dispersion of 1 or 0.2."""
    rng = np.random.default_rng(seed)
    w, x, g = np.ceil(rng.lognormal(1.5, 1.2, n)), rng.normal(size=n), np.arange(n) % 8
    eta = 0.3 * x + groups * rng.normal(size=8)[g]
    mean, z = np.exp(eta), eta + rng.normal(size=n) / np.sqrt(w)
    claims = rng.poisson(2 * w * np.sqrt(mean))
    life = np.exp(eta - rng.gumbel(size=n) / np.sqrt(w))
    return pl.DataFrame(
        {
            "w": w,
            "x": x,
            "g": g.astype(str),
            "severity": rng.gamma(w, mean / w),
            "premium": rng.gamma(claims, np.sqrt(mean) / 2) / w,
            "share": rng.beta(expit(eta) * 5 * w, expit(-eta) * 5 * w),
            "wild": eta + rng.standard_t(4, n) / np.sqrt(w),
            "amount": np.exp(z),
            "lo": np.floor(2 * z) / 2,
            "hi": np.floor(2 * z) / 2 + 0.5,
            "time": np.minimum(life, 1.3),
            "event": life < 1.3,
        }
    )


DATA = cells()
W, X = DATA["w"].to_numpy(), DATA["x"].to_numpy()
SURV, BETWEEN = "Surv(time, event)", "between(lo, hi)"


def gamma_logs(eta, dispersion, _):
    return stats.gamma.logpdf(DATA["severity"], 1 / dispersion, scale=np.exp(eta) * dispersion)


def tweedie_logs(eta, dispersion, power):
    y, counts = DATA["premium"].to_numpy(), np.arange(1, 900)[:, None]
    rate = np.exp((2 - power) * eta) / (dispersion * (2 - power))
    shape, scale = (2 - power) / (power - 1), dispersion * (power - 1) * np.exp((power - 1) * eta)
    each = stats.poisson.logpmf(counts, rate) + stats.gamma.logpdf(
        y + (y == 0), counts * shape, scale=scale
    )
    return np.where(y > 0, logsumexp(each, axis=0), -rate)


def beta_logs(eta, dispersion, _):
    return stats.beta.logpdf(DATA["share"], expit(eta) / dispersion, expit(-eta) / dispersion)


def lognormal_logs(eta, dispersion, _):
    return stats.lognorm.logpdf(DATA["amount"], np.sqrt(dispersion), scale=np.exp(eta))


def weibull_logs(eta, dispersion, _):
    law = stats.weibull_min(dispersion**-0.5, scale=np.exp(eta))
    return np.where(DATA["event"], law.logpdf(DATA["time"]), law.logsf(DATA["time"]))


def tobit_logs(eta, dispersion, _):
    law = stats.norm(eta, np.sqrt(dispersion))
    return np.log(law.cdf(DATA["hi"]) - law.cdf(DATA["lo"]))


@pytest.mark.parametrize(
    ("model", "response", "logs", "spread", "power"),
    [
        ("gamma", "severity", gamma_logs, "shape", -1),
        ("tweedie", "premium", tweedie_logs, "dispersion", 1),
        ("beta", "share", beta_logs, "precision", -1),
        ("lognormal", "amount", lognormal_logs, "sigma", 2),
        ("weibull", SURV, weibull_logs, "sigma", 2),
        ("tobit", BETWEEN, tobit_logs, "sigma", 2),
    ],
)
def test_the_fit_maximises_the_exact_likelihood(model, response, logs, spread, power):
    fit = lb.fit(f"{response} ~ x", DATA, model, **PRECISION)
    found = fit.stats

    def total(at):
        return logs(at[0] + at[1] * X, np.exp(at[2]) / W, at[3]).sum()

    point = [*fit.coefficients()["estimate"], power * np.log(found[spread]), found.get("power", 0)]
    close(found["log_likelihood"], total(point), 1e-6)
    close(optimize.approx_fprime(point, total, 1e-6), 0, atol=0.02)
    close(found["bic"] - found["aic"], (np.log(120) - 2) * (3 + (model == "tweedie")))


def test_gamma_and_tweedie_agree_with_the_variance_weights_of_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    log = sm.families.links.Log()
    for model, response in ("gamma", "severity"), ("tweedie", "premium"):
        ours = lb.fit(f"{response} ~ x", DATA, model, **PRECISION)
        family = sm.families.Tweedie(log, var_power=ours.stats.get("power", 2.0))
        peer = sm.GLM(DATA[response].to_numpy(), sm.add_constant(X), family, var_weights=W)
        theirs = peer.fit(tol=1e-12)
        close(ours.coefficients()["estimate"], theirs.params, 1e-4, 1e-6)
        close(ours.coefficients()["std_error"], theirs.bse, 0.1)  # whose dispersion is Pearson's


def test_a_bayesian_posterior_is_that_of_the_exact_likelihood():
    slopes, levels, log_sds = np.meshgrid(*np.linspace([0, -0.3, -0.7], [0.6, 0.3, 0.7], 31).T)
    errors = DATA["wild"].to_numpy() - levels[..., None] - slopes[..., None] * X
    squares = errors**2 * W * np.exp(-2 * log_sds)[..., None]
    logs = -2.5 * np.log1p(squares / 4).sum(axis=-1) - len(X) * log_sds
    shares = np.exp(logs - logsumexp(logs))
    mean = (shares * slopes).sum()
    sd = np.sqrt((shares * (slopes - mean) ** 2).sum())
    fit = lb.fit("wild ~ x", DATA, "bayes-student", **PRECISION)
    close(fit.coefficients()["estimate"][1], mean, 0, 0.05 * sd)
    close(fit.coefficients()["std_error"][1], sd, 0.03)
    close(fit.stats["sigma"], np.exp((shares * log_sds).sum()), 0.02)


MODELS = [
    ("severity ~ x", "gamma", {}),
    ("severity ~ x", "gamma", {"errors": "robust"}),
    ("severity ~ s(x) + (1 | g)", "bayes-gamma", {}),
    ("severity ~ x + (1 | g)", "gamma", {}),
    ("severity ~ x", "gamma", {"noise": "x"}),
    ("premium ~ x", "tweedie", {}),
    ("share ~ x", "beta", {}),
    ("wild ~ x", "bayes-student", {}),
    ("amount ~ x", "lognormal", {"noise": "x"}),
    (f"{SURV} ~ x", "bayes-weibull", {}),
    (f"{BETWEEN} ~ x", "bayes-linear", {}),
]


def spread_of(fit):
    powers = {"shape": -1, "precision": -1, "dispersion": 1, "sigma": 2}
    (name,) = powers.keys() & fit.stats.keys()
    return fit.stats[name] ** powers[name]


def answers(fit, data):
    few, loss = data.head(4), lb.UnitLoss(under=3, over=1)
    scores = fit.evaluate(data.head(30))
    return [
        fit.coefficients(),
        fit.predict(few, quantiles=[0.2], loss=loss),
        fit.means("x", few, at=[0, 1]),
        pl.DataFrame({k: float(v) for k, v in scores.items() if isinstance(v, int | float)}),
    ]


@pytest.mark.parametrize(("formula", "model", "options"), MODELS)
def test_the_unit_of_the_weights_changes_only_the_dispersion(formula, model, options, tmp_path):
    data = cells(groups=0.3 * ("| g" in formula))
    scaled = data.with_columns(w=pl.col("w") / 365)
    first, second = (lb.fit(formula, d, model, **PRECISION, **options) for d in (data, scaled))
    close(spread_of(first), 365 * spread_of(second), 1e-4)
    second.save(tmp_path / "model.json")
    second = lb.load(tmp_path / "model.json")
    for ours, theirs in zip(answers(first, data), answers(second, scaled), strict=True):
        same_tables(ours, theirs, 1e-3)
    assert first.diagnose(data)["passed"].to_list() == second.diagnose(scaled)["passed"].to_list()
    assert "is that of a row of weight 1" in " ".join(str(second.summary()).split())


@pytest.mark.parametrize(("formula", "model", "options"), MODELS)
def test_equal_weights_are_no_weights(formula, model, options):
    data = DATA.with_columns(w=7.0)
    plain, weighted = (lb.fit(formula, data, model, **options, **o) for o in ({}, PRECISION))
    close(spread_of(weighted), 7 * spread_of(plain), 1e-4)
    for ours, theirs in zip(answers(plain, data), answers(weighted, data), strict=True):
        same_tables(ours, theirs, 1e-3)


def test_the_intercept_of_the_noise_and_draws_are_for_a_row_of_weight_one():
    data = cells(1500)
    noise = lb.fit("severity ~ x", data, "gamma", noise="x", **PRECISION).coefficients(part="noise")
    assert holds(noise, [0, 0]).all()
    draws = lb.fit("severity ~ x", data, "bayes-gamma", **PRECISION).sample(500, seed=0)
    close(draws["shape"].mean(), 1, 0.1)


@pytest.mark.calibration
@pytest.mark.parametrize(
    ("response", "model"),
    [("severity", "gamma"), ("severity", "bayes-gamma"), ("wild", "bayes-student")],
)
def test_intervals_cover_for_slopes_and_for_light_and_heavy_rows(response, model):
    slopes, light, heavy = [], [], []
    for seed in range(150):
        fit = lb.fit(f"{response} ~ x", cells(60, seed), model, **PRECISION)
        slopes.append(holds(fit.coefficients(0.8), [0, 0.3]))
        new = cells(30, 10_000 + seed)
        held = holds(fit.predict(new, level=0.8), new[response])
        light.append(held[new["w"].to_numpy() <= 4])
        heavy.append(held[new["w"].to_numpy() > 4])
    for each in slopes, light, heavy:
        assert_covers(each, 0.8)


@pytest.mark.parametrize(
    ("response", "model"),
    [("premium", "bayes-tweedie"), ("amount", "lognormal"), ("share", "bayes-beta")],
)
def test_a_row_has_the_law_of_its_own_weight_in_every_answer(response, model):
    fit = lb.fit(f"{response} ~ x", cells(800), model, **PRECISION)
    new = pl.DataFrame({"x": [0.0, 0.0], "w": [2.0, 50.0]})
    truths = {
        "premium": [np.sqrt(1 / 2), np.sqrt(1 / 50)],
        "amount": stats.lognorm.std(np.sqrt([1 / 2, 1 / 50])),
        "share": stats.beta.std([5, 125], [5, 125]),
    }
    predicted = fit.predict(new)
    close(predicted["std"], truths[response], 0.12)
    total = fit.predict(new, total=True)
    close(total["std"], np.hypot(*predicted["std"]), 0.05)
    for at in range(2):
        close(fit.means("x", new[at], at=[0])["estimate"], predicted["mean"][at], 0.005)
    with pytest.warns(UserWarning, match="for a row of weight 1"):
        same_tables(fit.predict(new.drop("w")), fit.predict(new.with_columns(w=1.0)), 1e-3)


def test_draws_of_new_rows_follow_their_weights():
    fit = lb.fit("severity ~ x", cells(800), "bayes-gamma", **PRECISION)
    new = pl.DataFrame({"x": [0.0, 0.0], "w": [2.0, 50.0]})
    draws = fit.sample(4000, seed=0, data=new, responses=True)
    sds = draws.group_by("row").agg(pl.col("response").std()).sort("row")["response"]
    close(sds, fit.predict(new)["std"], 0.05)


@pytest.mark.parametrize(("response", "model"), [("severity", "gamma"), ("premium", "tweedie")])
def test_a_planned_row_of_weight_four_tells_as_much_as_four_rows(response, model):
    fit = lb.fit(f"{response} ~ x", DATA, model, **PRECISION)
    heavy, many = (
        fit.plan({"x": [-1.0, 1.0], "w": [w, w]}, copies, term="x")
        for w, copies in [(40, 10), (10, 40)]
    )
    close(heavy["std_error"], many["std_error"], 0.02)
    gain = heavy["std_error"][0] ** -2 - fit.coefficients()["std_error"][1] ** -2
    close(gain, 800 / spread_of(fit), 0.05)


def test_true_gamma_averages_are_seldom_said_not_to_be_gamma():
    fits = (lb.fit("severity ~ x", cells(60, seed), "gamma", **PRECISION) for seed in range(100))
    assert sum("Pearson" in str(fit.summary()) for fit in fits) <= 7


@pytest.mark.parametrize("model", ["gamma", "bayes-gamma"])
def test_leaving_a_row_out_removes_all_of_its_precision(model):
    data = cells(40)
    fit = lb.fit("severity ~ x", data, model, **PRECISION)
    refits = (
        lb.fit("severity ~ x", pl.concat([data[:at], data[at + 1 :]]), model, **PRECISION)
        for at in range(len(data))
    )
    logs = [own.evaluate(data[at])["log_score"] for at, own in enumerate(refits)]
    close(fit.validate(data)["log_score"], np.mean(logs), 0, 0.02)


def test_a_large_category_and_a_sampled_start_keep_the_precisions():
    data = cells(9000).with_columns(level=(pl.int_range(9000) % 600).cast(str))
    for formula, model in ("severity ~ x", "gamma"), ("severity ~ x + level", "bayes-gamma"):
        close(lb.fit(formula, data, model, **PRECISION).stats["shape"], 1, 0.05)


def test_rows_that_deny_the_variance_widen_a_model_with_groups(monkeypatch):
    # The discount alone. The sandwich that follows it can only add, and has a test of its own.
    monkeypatch.setattr("linbayes.core.methods.widened._sandwiched", lambda own, _: own.fit)
    rng, data = np.random.default_rng(0), cells(1500, groups=0.3)
    wild = data.with_columns(pl.col("severity") * np.where(rng.random(1500) < 0.02, 8, 1))
    own, widened = (
        lb.fit("severity ~ x + (1 | g)", wild, "bayes-gamma", **PRECISION, **options)
        for options in ({"errors": "classical"}, {})
    )
    ratio = widened.coefficients()["std_error"][1] / own.coefficients()["std_error"][1]
    close(ratio**2, widened.stats["variance_ratio"], 0.1)
    close(widened.stats["shape"], own.stats["shape"], 0.1)


def test_files_dask_and_the_command_line_give_one_model(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    expected = lb.fit("severity ~ x", DATA, "bayes-gamma", **PRECISION)
    lazy = dd.from_pandas(DATA.to_pandas(), npartitions=3)
    DATA.write_csv(path := tmp_path / "cells.csv")
    flags = "--model", "bayes-gamma", "--weights", "w", "--weight-type", "precision"
    run("fit", path, "severity ~ x", *flags, "-o", tmp_path / "model.json")
    for fit in (
        lb.fit("severity ~ x", lazy, "bayes-gamma", **PRECISION),
        lb.load(tmp_path / "model.json"),
    ):
        close(numbers(fit.predict(DATA[:5])), numbers(expected.predict(DATA[:5])), 1e-6)


def test_what_has_no_meaning_is_refused_with_remedies_that_work():
    counts = np.random.default_rng(0).negative_binomial(2 * W, 0.5)
    data = DATA.with_columns(total=counts, rate=counts / W, ends=pl.col("share").round(0))
    with pytest.raises(lb.InputError, match=re.escape('offset(log(w)) and noise="log(w)"')):
        lb.fit("rate ~ x", data, "negbin", **PRECISION)
    totals = lb.fit("total ~ x + offset(log(w))", data, "negbin", noise="log(w)")
    assert holds(totals.coefficients(0.999), [np.log(2), 0]).all()
    with pytest.raises(lb.InputError, match="Drop hurdle and use bayes-tweedie"):
        lb.fit("premium ~ x", data, "bayes-gamma", hurdle="x", **PRECISION)
    with pytest.raises(lb.InputError, match="exactly 0 or 1"):
        lb.fit("ends ~ x", data.with_columns(ends=pl.col("share").round(1)), "beta", **PRECISION)
    with pytest.raises(lb.InputError, match="no dispersion"):
        lb.fit("total ~ x", data, "poisson", **PRECISION)


def test_prediction_uses_the_rows_precisions():
    cars = pl.read_csv(shared("real/mtcars.csv")).with_columns(w=1 / pl.col("wt") ** 2)
    model = lb.fit("mpg ~ wt", cars, "ols", weights="w", weight_type="precision")
    with no_warnings():
        found = model.predict({"wt": [4, 4, 4], "w": [1 / 16, None, 0]})
    close(found["lower", "upper"].row(0), [5.9518, 23.8613], 1e-5)
    assert found["lower"].null_count() == 2 and found["mean_lower"].null_count() == 0
    for method in (model.predict, model.evaluate):
        with pytest.warns(lb.DataWarning, match="no column w.*weight 1"):
            method(cars.drop("w"))
    inside = model.predict(cars, level=0.5).select(
        (pl.col("lower") < cars["mpg"]) & (cars["mpg"] < pl.col("upper"))
    )
    close(inside.mean().item(), model.evaluate(cars, level=0.5)["coverage"])
