"""A mean that is worked out from logs is right, by smearing, or is refused with a remedy."""

import re

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import close, no_warnings, numbers, same_tables, shared

ORIGINAL = {"units": "original"}
NEW = pl.DataFrame({"x": [0.5], "arm": ["a"]})
TRUTH = np.exp(1.25)  # the mean there


def amounts(n=2000, seed=0, noise=None):
    """Rows whose mean is exp(1 + x / 2), times 1.5 in arm b. By default their noise is gamma."""
    rng = np.random.default_rng(seed)
    x, treated = rng.normal(size=n), rng.random(n) < 0.5
    factors = noise(rng, treated) if noise else rng.exponential(size=n)
    y = np.exp(1 + x / 2) * np.where(treated, 1.5, 1) * factors
    groups = (np.arange(n) % 25).astype(str)
    return pl.DataFrame({"x": x, "arm": np.where(treated, "b", "a"), "g": groups, "y": y})


def lognormal(sd_a, sd_b=None):
    def noise(rng, treated):
        sd = np.where(treated, sd_b or sd_a, sd_a)
        return rng.lognormal(-(sd**2) / 2, sd)

    return noise


def with_zeros(rng, treated):
    chance = np.where(treated, 0.85, 0.6)
    return 300 * rng.gamma(2, 0.5, len(treated)) * (rng.random(len(treated)) < chance) / chance


def remedy(error, data):
    """Run the call that a refusal ends with."""
    return eval(re.search(r"lb\.fit\(.*\)", str(error.value))[0], {"lb": lb, "data": data})


def retransformation(data, name="y"):
    return data.group_by("arm").agg(pl.col(name).mean()).sort("arm")[name]


def test_the_mean_is_duans_and_its_error_is_that_of_the_delta_method():
    data = amounts()
    design = np.column_stack([np.ones(len(data)), data["x"], data["arm"] == "b"])
    logs, row = np.log(data["y"].to_numpy()), np.array([1, 0.5, 0])
    slopes = np.linalg.lstsq(design, logs)[0]
    residuals, gap = logs - design @ slopes, row - design.mean(axis=0)
    factors = np.exp(residuals)
    mean = np.exp(row @ slopes) * factors.mean()
    variance = residuals.var() * gap @ np.linalg.inv(design.T @ design) @ gap
    error = np.sqrt(variance + factors.var() / factors.mean() ** 2 / len(data))
    for model in "ols", "bayes-linear":
        fit = lb.fit("log(y) ~ x + arm", data, model)
        predicted, means = fit.predict(NEW, **ORIGINAL), fit.means("arm", NEW, **ORIGINAL)[0]
        close([predicted["mean"][0], means["estimate"][0]], mean, 0.005)
        close(predicted["std"], mean * factors.std() / factors.mean(), 0.01)
        for lower, upper in (
            predicted["mean_lower", "mean_upper"].row(0),
            means["lower", "upper"].row(0),
        ):
            close(np.log(upper / lower) / 2 / 1.96, error, 0.03)
        assert "smearing" in str(fit.summary())


@pytest.mark.calibration
def test_the_intervals_of_a_smeared_mean_and_effect_cover():
    of_rows, of_effects = [], []
    for seed in range(400):
        fit = lb.fit("log(y) ~ x + arm", amounts(400, seed), "ols")
        of_rows.append(holds(fit.predict(NEW, level=0.8, **ORIGINAL), TRUTH, "mean_"))
        of_effects.append(holds(fit.effects("arm", NEW, level=0.8, **ORIGINAL), TRUTH / 2))
    assert_covers(of_rows, 0.8)
    assert_covers(of_effects, 0.8)


@pytest.mark.calibration
@pytest.mark.parametrize(("n", "sd"), [(40, 0.5), (500, 2.0)])
def test_a_true_lognormal_model_keeps_its_textbook_mean(n, sd):
    repeats = 300
    changed = 0
    for seed in range(repeats):
        fit = lb.fit("log(y) ~ x + arm", amounts(n, seed, lognormal(sd)), "ols")
        logs, mean = fit.predict(NEW), fit.predict(NEW, **ORIGINAL)["mean"][0]
        changed += mean != pytest.approx(np.exp(logs["mean"][0] + logs["std"][0] ** 2 / 2))
    assert changed <= 1 + 0.02 * repeats


@pytest.mark.parametrize(
    ("terms", "model", "options"),
    [
        ("s(x) + arm + (1 | g)", "bayes-linear", {}),
        ("x + arm + (1 | g)", "reml", {}),
        ("x + arm", "bayes-linear", {"noise": "arm"}),
        ("x + arm", "reml", {"noise": "arm"}),
        ("x + arm", "bayes-student", {}),
        ("x + arm", "ols", {"cluster": "g"}),
    ],
)
def test_every_answer_of_every_model_is_smeared(terms, model, options):
    data = amounts(3000)  # whose Gaussian factor is 28% too large
    fit, rows = lb.fit(f"log(y) ~ {terms}", data, model, **options), data[:50]
    truths = np.exp(1 + rows["x"].to_numpy() / 2)
    means = fit.means("arm", rows, **ORIGINAL)
    close(means["estimate"], truths.mean() * np.array([1, 1.5]), 0.08)
    close((means["lower"] * means["upper"]).sqrt(), means["estimate"], 0.02)
    assert (means["upper"] / means["lower"] < 1.25).all()
    if "cluster" not in options:  # which has no totals
        total = fit.predict(rows.with_columns(arm=pl.lit("a")), total=True, **ORIGINAL)
        close(total["mean"], truths.sum(), 0.08)
        close((total["lower"] + total["upper"]) / 2, total["mean"], 0.04)
        close(total["std"], np.sqrt((truths**2).sum()), 0.25)
    best = fit.best({"x": [0.5], "arm": ["a", "b"]}, goal="max")
    close(best["estimate"], TRUTH * np.array([1.5, 1]), 0.1)


def test_the_stated_risk_is_what_the_amount_costs():
    fit, loss = lb.fit("log(y) ~ x + arm", amounts(5000)), lb.UnitLoss(under=4, over=1)
    action, risk = fit.predict(NEW, loss=loss, **ORIGINAL)["action", "risk"].row(0)
    close(risk, action - TRUTH + 5 * TRUTH * np.exp(-action / TRUTH), 0.05)


@pytest.mark.parametrize(
    ("response", "model", "noise"),
    [
        ("log(y + 1)", "bayes-linear", with_zeros),
        ("log(y)", "ols", lognormal(0.4, 1.1)),
        ("y", "lognormal", None),
        ("y", "bayes-lognormal", lognormal(0.4, 1.1)),
    ],
)
def test_a_denied_mean_is_refused_and_quantiles_stand(response, model, noise):
    data = amounts(1500, noise=noise)
    fit, units = lb.fit(f"{response} ~ arm", data, model), ORIGINAL if "log" in response else {}
    for ask in (
        lambda: fit.effects("arm", data, **units),
        lambda: fit.effects("arm", data, ratio=True),
        lambda: fit.predict(data, total=True, **units),
        lambda: fit.predict(data, loss=lb.UnitLoss(under=2, over=1), **units),
        lambda: fit.best({"arm": ["a", "b"]}, goal="max"),
        lambda: fit.means("arm", data, **units),
    ):
        with pytest.raises(lb.InputError, match="The rows deny this model's mean of y") as error:
            ask()
    close(remedy(error, data).means("arm", data)["estimate"], retransformation(data), 0.02)
    with pytest.warns(UserWarning, match="The mean is null in every row"):
        predicted = fit.predict(NEW, quantiles=[0.5], **units)
    assert predicted.select("mean", "std", "mean_lower", "mean_upper").row(0) == (None,) * 4
    shift = "+ 1" in response
    median = np.exp(np.log(data.filter(arm="a")["y"] + shift).mean()) - shift
    close(predicted["q_0.5"], median, 0.01)
    if units:
        with no_warnings():
            assert fit.means("arm", data)["estimate"].is_finite().all()


def test_the_remedy_for_a_bend_keeps_the_weights_and_follows_the_bend():
    data = amounts().with_columns(pl.col("y") * (-(pl.col("x") ** 2) / 2).exp(), w=2.0)
    data = data.rename({"x": "the dose", "y": "the cost"})
    fit = lb.fit("log(`the cost`) ~ `the dose` + arm", data, weights="w", weight_type="count")
    with pytest.raises(lb.InputError, match=r"s\(`the dose`\).*weights=") as error:
        fit.means("the dose", data, at=[0], **ORIGINAL)
    means = remedy(error, data).means("the dose", data, at=[0])
    close(means["estimate"], np.e * 1.25, 0.1)


def test_an_effect_that_is_all_in_the_noise_is_refused_though_the_means_are_near():
    data = amounts(60_000, noise=lognormal(0.3, 0.5))
    data = data.with_columns(y=pl.col("y") / pl.when(pl.col("arm") == "b").then(1.5).otherwise(1))
    fit = lb.fit("log(y) ~ x + arm", data, "ols")
    close(fit.means("arm", NEW, **ORIGINAL)["estimate"], TRUTH, 0.06)
    with pytest.raises(lb.InputError, match="deny"):
        fit.effects("arm", NEW, **ORIGINAL)


def test_a_rare_level_that_denies_its_mean_leaves_the_other_rows_theirs():
    data, rng = amounts(10_000, noise=lognormal(0.5)), np.random.default_rng(1)
    rare = data[:300].with_columns(pl.col("y") * rng.lognormal(0, 1.2, 300), arm=pl.lit("c"))
    fit = lb.fit("log(y) ~ x + arm", pl.concat([data, rare]), "ols")
    new = pl.DataFrame({"x": [0.5, 0.5, None], "arm": ["a", "c", "a"]})
    with pytest.warns(UserWarning, match="rows like those that deny it"):
        predicted = fit.predict(new, loss=lb.UnitLoss(under=2, over=1), **ORIGINAL)
    close(predicted["mean"][0], TRUTH, 0.05)
    assert predicted["risk"].is_null().to_list() == [False, True, True]
    assert predicted["action"][1] > 0
    assert fit.predict(data[:50], total=True, **ORIGINAL)["mean"][0] > 0
    with pytest.raises(lb.InputError, match='arm is "c"'):
        fit.predict(rare, total=True, **ORIGINAL)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [None, lognormal(1.0)])
def test_logged_bounds_give_a_right_mean_or_none(noise):
    data = amounts(noise=noise).with_columns(lo=2 ** pl.col("y").log(2).floor())
    data = data.with_columns(hi=pl.when(pl.col("lo") < 16).then(2 * pl.col("lo")))
    data = data.with_columns(pl.col("lo").clip(upper_bound=16), pl.col("hi").fill_null(np.inf))
    fit = lb.fit("between(log(lo), log(hi)) ~ x + arm", data, "tobit")
    if noise:
        means = fit.means("arm", NEW, **ORIGINAL)
    else:
        with pytest.raises(lb.InputError, match=r"between\(lo, hi\) ~") as error:
            fit.means("arm", NEW, **ORIGINAL)
        means = remedy(error, data).means("arm", NEW)
    close(means["estimate"], TRUTH * np.array([1, 1.5]), 0.08)


def test_the_remedy_for_logged_bounds_fits_with_a_formula_for_the_noise():
    data = amounts(noise=lognormal(0.4, 1.5)).with_columns(lo=2 ** pl.col("y").log(2).floor())
    data = data.with_columns(hi=2 * pl.col("lo"))
    fit = lb.fit("between(log(lo), log(hi)) ~ x + arm", data, "tobit")
    with pytest.raises(lb.InputError, match=r'"bayes-gamma", noise=') as error:
        fit.effects("arm", NEW, **ORIGINAL)
    means = remedy(error, data).means("arm", data)["estimate"]
    close(means, data.group_by("arm").agg(pl.mean("y")).sort("arm")["y"], 0.15)


def test_a_hurdle_is_judged_by_its_rows_above_zero():
    for noise, stands in (lognormal(1.0), True), (None, False):
        data = amounts(noise=noise).with_columns(pl.col("y") * (pl.int_range(2000) % 3 > 0))
        fit = lb.fit("y ~ x + arm", data, "lognormal", hurdle="1")
        assert ("deny" not in str(fit.summary())) == stands


def test_counts_are_copies_and_sampling_weights_speak_for_the_population():
    data = amounts(800).with_columns(w=1 + pl.int_range(800) % 3)
    counted = lb.fit("log(y) ~ x + arm", data, "ols", weights="w", weight_type="count")
    copied = lb.fit("log(y) ~ x + arm", data[np.repeat(np.arange(800), data["w"])], "ols")
    same_tables(counted.predict(NEW, **ORIGINAL), copied.predict(NEW, **ORIGINAL), 1e-7)
    data = amounts(20_000)
    chances = np.where(data["y"] > 4, 1.0, 0.2)
    sample = data.with_columns(w=1 / chances).filter(
        np.random.default_rng(1).random(20_000) < chances
    )
    fit = lb.fit("log(y) ~ x + arm", sample, "ols", weights="w", weight_type="sampling")
    close(fit.predict(NEW, **ORIGINAL)["mean"], TRUTH, 0.05)


def test_precisions_scale_the_smeared_noise():
    rng, w = np.random.default_rng(0), np.resize([1.0, 4.0], 6000)
    logs = (np.log(rng.exponential(size=6000)) + np.euler_gamma) / np.sqrt(w)
    fit = lb.fit("log(y) ~ 1", {"y": np.exp(logs), "w": w}, weights="w", weight_type="precision")
    truths = np.exp(np.euler_gamma * np.array([1, 0.5])) * [1, np.sqrt(np.pi) / 2]
    close(fit.predict({"w": [1.0, 4.0]}, **ORIGINAL)["mean"], truths, 0.03)


def test_the_source_saving_and_updates_keep_the_smearing_and_the_refusal(tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    formula, data = "log(y) ~ x + arm", amounts()
    whole = lb.fit(formula, data)
    expected = numbers(whole.predict(NEW, **ORIGINAL))
    data.reverse().write_csv(tmp_path / "rows.csv")
    whole.save(tmp_path / "model.json")
    lazy = dd.from_pandas(data.to_pandas(), npartitions=3)
    for fit in (
        lb.fit(formula, lazy),
        lb.fit(formula, tmp_path / "rows.csv"),
        lb.load(tmp_path / "model.json"),
    ):
        close(numbers(fit.predict(NEW, **ORIGINAL)), expected, 1e-8)
    updated = lb.fit(formula, data[:30]).update(data[30:31]).update(data[31:])
    close(numbers(updated.predict(NEW, **ORIGINAL)), expected, 0.01)
    uneven = amounts(noise=lognormal(0.4, 1.1))
    lb.fit(formula, uneven[:20]).update(uneven[20:]).save(tmp_path / "model.json")
    with pytest.raises(lb.InputError, match="deny"):
        lb.load(tmp_path / "model.json").means("arm", NEW, **ORIGINAL)


def test_the_report_says_why_it_has_no_effect(tmp_path):
    data = amounts(400, noise=with_zeros)
    lb.fit("log(y + 1) ~ arm", data).report(data, tmp_path / "page.html", **ORIGINAL)
    page = (tmp_path / "page.html").read_text()
    assert "bayes-tweedie" in page
    assert "rather than" not in page


@pytest.mark.slow
def test_real_amounts_with_zeros():
    training = pl.read_csv(shared("designs/training.csv"))
    with pytest.raises(lb.InputError, match="bayes-tweedie") as error:
        lb.fit("log(earnings + 1) ~ arm", training).means("arm", training, **ORIGINAL)
    means = remedy(error, training).means("arm", training)["estimate"]
    close(means, retransformation(training, "earnings"), 0.02)
    spending = pl.read_csv(shared("designs/spending.csv")).sample(fraction=1, shuffle=True, seed=0)
    spending = spending.with_columns(arm=(pl.int_range(len(spending)) % 2).cast(str))
    means = lb.fit("log(dollars + 1) ~ arm", spending).means("arm", spending[:9], **ORIGINAL)
    assert holds(means, spending["dollars"].mean()).all()
