"""`noise=`: against quadrature, in levels of three rows, among many small groups, with weights."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logsumexp, ndtr
from scipy.stats import nbinom

import linbayes as lb
from tests.rates import holds
from tests.support import close


def drawn(rng, family, eta, log_spread):
    """Return responses and their means. The log spread is against the family's entry in LEVELS."""
    spread = np.exp(LEVELS[family] + log_spread)
    if family == "linear":
        return rng.normal(eta, spread), eta
    if family == "student":
        return eta + spread * rng.standard_t(4, len(eta)), eta
    if family == "beta":
        mean = expit(eta)
        return np.clip(rng.beta(mean / spread**2, (1 - mean) / spread**2), 1e-9, 1 - 1e-9), mean
    mean = np.exp(eta + 3)
    amounts = rng.gamma(spread**-2, mean * spread**2)
    return (np.maximum(amounts, 1e-200) if family == "gamma" else rng.poisson(amounts)), mean


LEVELS = {"linear": 0.0, "student": 0.0, "gamma": -0.8, "negbin": -0.8, "beta": -1.7}


def fanning(seed, n):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return x, x + np.exp(0.7 * x) * rng.normal(size=n)


def slope_cdf(x, y, values):
    """By quadrature over the noise's two coefficients, with the mean's integrated exactly."""
    z = (x - x.mean()) / x.std(ddof=1)
    level, slope = (a.reshape(-1, 1) for a in np.meshgrid(*[np.linspace(-2, 2.5, 181)] * 2))
    log_sd = level + slope * z
    w = np.exp(-2 * log_sd)
    total = w.sum(axis=1)
    dx, dy = (v - (w @ v / total)[:, None] for v in (x, y))
    precision = (w * dx**2).sum(axis=1) + (x.std() / (2.5 * y.std())) ** 2
    mean = (w * dx * dy).sum(axis=1) / precision
    misfit = (w * dy**2).sum(axis=1) - precision * mean**2 + (slope[:, 0] / 2.5) ** 2
    logs = -log_sd.sum(axis=1) - (misfit + np.log(total * precision)) / 2
    return ndtr((np.array(values)[:, None] - mean) * precision**0.5) @ np.exp(
        logs - logsumexp(logs)
    )


@pytest.mark.parametrize("n", [40, 180, 400])
@pytest.mark.parametrize("formula", ["y ~ x", "between(y, copy) ~ x"])
def test_the_slope_has_the_interval_that_quadrature_gives(formula, n):
    for seed in range(3):
        x, y = fanning(seed, n)
        table = lb.fit(formula, {"x": x, "y": y, "copy": y}, noise="~ x").coefficients()
        close(slope_cdf(x, y, table["lower", "upper"].row(1)), [0.025, 0.975], 0, 0.005)


def test_equal_bounds_give_the_plain_response_s_interval():
    for seed in range(8):
        x, y = fanning(seed, 40)
        fits = (
            lb.fit(formula, {"x": x, "y": y, "copy": y}, noise="~ x")
            for formula in ("y ~ x", "between(y, copy) ~ x")
        )
        plain, bounded = (fit.coefficients()["lower", "upper"].row(1) for fit in fits)
        close(plain, bounded, 0, 0.02 * np.ptp(bounded))


@pytest.mark.calibration
@pytest.mark.filterwarnings("ignore::linbayes.DataWarning", "always::linbayes.ConvergenceWarning")
@pytest.mark.parametrize("family", LEVELS)
def test_levels_of_three_rows_are_covered(family, recwarn):
    """Three rows leave much to the prior, so the coverage at one truth is only near 95%."""
    rng, of_means, of_rows = np.random.default_rng(0), [], []
    level = np.repeat(list("abcdef"), [40, 40, 3, 3, 3, 3])
    for _ in range(300):
        y, means = drawn(rng, family, *np.zeros((2, len(level))))
        model = lb.fit("y ~ level", {"level": level, "y": y}, f"bayes-{family}", noise="~ level")
        ends = model.predict({"level": list("cdef")})
        new = drawn(rng, family, *np.zeros((2, 400)))[0].reshape(-1, 4)
        of_means.append(holds(ends, means[0], "mean_"))
        of_rows.append(holds(ends, new))
    assert 0.92 <= np.mean(of_means) <= 0.975
    assert 0.92 <= np.mean(of_rows) <= 0.975
    # One table of counts warns that its integral is poor, and its intervals count above too.
    assert sum(issubclass(w.category, lb.ConvergenceWarning) for w in recwarn) <= 1


def width_for_counts(counts):
    """Of the log mean's interval, on a grid. Both priors are about those of a small level."""
    eta, spread = np.linspace(-4, 4, 321)[:, None], np.linspace(-7, 4, 45)
    theta = np.exp(-2 * (LEVELS["negbin"] + spread))
    logs = sum(nbinom.logpmf(y, theta, theta / (theta + np.exp(3 + eta))) for y in counts)
    weights = np.exp(logs - (eta**2 + spread**2) / 8).sum(axis=1)
    return np.ptp(np.interp([0.025, 0.975], weights.cumsum() / weights.sum(), eta[:, 0]))


@pytest.mark.slow
def test_a_level_of_three_counts_is_as_wide_as_its_exact_posterior():
    rng, level, ratios = np.random.default_rng(0), np.repeat(list("abcdef"), [40, 40, *[3] * 4]), []
    for _ in range(8):
        y = drawn(rng, "negbin", *np.zeros((2, len(level))))[0]
        model = lb.fit("y ~ level", {"level": level, "y": y}, "bayes-negbin", noise="~ level")
        ends = model.predict({"level": list("cdef")})
        widths = np.log(ends["mean_upper"] / ends["mean_lower"]).to_numpy()
        ratios += list(widths / [width_for_counts(y[level == name]) for name in "cdef"])
    assert abs(np.median(ratios) - 1) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize("family", LEVELS)
def test_groups_of_three_rows_do_not_bias_the_noise(family):
    rng, group = np.random.default_rng(1), np.arange(6000) // 3
    x, w, effect = rng.normal(size=6000), *rng.normal(size=(2, 2000))[:, group]
    eta = 0.3 * x + (1.5 if family in ("linear", "student") else 0.6) * effect
    rows = {"group": group, "x": x, "w": w, "y": drawn(rng, family, eta, 0.3 * (x + w))[0]}
    model = lb.fit("y ~ x + (1 | group)", rows, f"bayes-{family}", noise="~ x + w")
    table = model.coefficients(part="noise")
    close(table["estimate"], [LEVELS[family], 0.3, 0.3], 0, 0.05)
    # A log sd from m degrees of freedom has the variance 1 / 2m, and other families say less.
    assert table["std_error"].is_between(12_000**-0.5, 0.025).all()


@pytest.mark.parametrize("n", [30, 300])
def test_a_level_of_one_row_learns_nothing_of_its_noise(n):
    level = ["alone"] + ["a", "b"] * (n // 2)
    y = np.random.default_rng(0).normal(size=len(level))
    table = lb.fit("y ~ level", {"level": level, "y": y}, noise="~ level").coefficients(
        part="noise"
    )
    alone = table.filter(pl.col("term").str.contains("alone"))
    assert abs(alone["estimate"][0]) < 1 < alone["std_error"][0]


@pytest.mark.parametrize("n", [60, 600])
def test_a_precision_scales_its_row(n):
    """Without an intercept in the mean, multiplying a row by √w undoes its weight."""
    x, y = fanning(0, n)
    root = np.random.default_rng(1).uniform(5, 20, n)
    rows = pl.DataFrame({"x": x, "y": y, "u": x / root, "v": y / root, "w": root**2})
    plain = lb.fit("y ~ 0 + x", rows, noise="~ x")
    weighted = lb.fit("v ~ 0 + u", rows, noise="~ x", weights="w", weight_type="precision")
    for part in None, "noise":
        one, other = (m.coefficients(part=part)["lower", "upper"] for m in (plain, weighted))
        close(one.to_numpy(), other.to_numpy(), 0, 0.01)
    close(weighted.stats["sigma"], plain.stats["sigma"], 0.005)
    close(weighted.predict(rows)["std"] * root, plain.predict(rows)["std"], 0.01)


def test_the_answer_does_not_jump_where_the_level_becomes_a_coefficient():
    x, y = fanning(0, 200)
    group = np.arange(200) % 10
    rows = pl.DataFrame({"x": x, "y": y + np.sin(group), "group": group})
    below, above = (
        lb.fit(
            "y ~ x + (1 | group)",
            rows.with_columns(k=count),
            noise="~ x",
            weights="k",
            weight_type="count",
        )
        for count in (1 - 1e-6, 1.0)
    )
    close(below.stats["log_evidence"], above.stats["log_evidence"], 0, 0.1)
    close(below.stats["sigma"], above.stats["sigma"], 0.01)
    close(*(m.stats["variance_share"]["group"] for m in (below, above)), 0.03)
    close(below.predict(rows).to_numpy(), above.predict(rows).to_numpy(), 0, 0.05)


def test_the_posterior_of_the_mean_is_a_prior():
    x, y = fanning(0, 60)
    model = lb.fit("y ~ x", {"x": x, "y": y}, noise="~ x")
    again = lb.fit("y ~ x", {"x": x[:3], "y": y[:3]}, prior=model.posterior, sigma=1e6)
    columns = "estimate", "std_error"
    close(again.coefficients()[columns].to_numpy(), model.coefficients()[columns].to_numpy(), 1e-3)


@pytest.mark.parametrize("noise", ["~ s(x)", "~ (1 | group)"])
def test_the_response_s_units_play_no_part_in_the_noise(noise):
    rng, group = np.random.default_rng(0), np.arange(120) % 8
    x = group + rng.uniform(size=120)
    y = np.exp(np.sin(x) / 2) * rng.normal(size=120)
    tables = [{"x": x, "group": group, "y": unit * y} for unit in (1.0, 1e-3)]
    plain, small = (lb.fit("y ~ 1", rows, noise=noise).predict(rows)["std"] for rows in tables)
    close(1e3 * small, plain, 1e-3)
