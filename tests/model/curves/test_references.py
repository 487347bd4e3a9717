"""Curves against NIST's certified values and against R."""

import json

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.model.fitted import state_of
from tests.support import cases, close, quick_and_long, shared


@pytest.mark.parametrize("start", [0, 1])
def test_nist_certified_values_are_reached_from_either_start(start):
    certified = json.loads(shared("curves/certified.json").read_text())
    for name, case in certified.items():
        data = shared(f"curves/{name}.csv")
        model = lb.fit(case["formula"], data, "ols", start=case["starts"][start])
        table = model.coefficients()
        # The residuals of Lanczos1 are rounding errors, so its standard errors have few digits.
        rtol = 1e-2 if name == "lanczos1" else 1e-6
        close(table["estimate"], list(case["coef"].values()), 1e-7)
        close(table["std_error"], list(case["stderr"].values()), rtol)
        close(model.stats["sigma"], case["sigma"], rtol)


@pytest.mark.parametrize(
    "case", cases("designs/classical.json", lambda file: [c for c in file if "hill" in c["id"]])
)
def test_dnase_agrees_with_nls(case):
    model = lb.fit(case["formula"], shared("designs") / case["file"], "ols")
    table, expected = model.coefficients(), case["result"]
    assert table["term"].to_list() == list(expected["coef"])
    close(table["estimate"], list(expected["coef"].values()), 1e-5, 1e-6)
    close(table["std_error"], list(expected["stderr"].values()), 1e-5)
    close(model.stats["sigma"], expected["sigma"], 1e-8)


def orange(model, response="girth"):
    formula, data = f"{response} ~ logistic(age)", shared("designs/orange.csv")
    return lb.fit(formula, data, model, parameters={"capacity": "~ (1 | tree)"})


def theophylline(model, response="level"):
    return lb.fit(
        f"{response} ~ dose * exp(lke + lka - lcl) / (exp(lka) - exp(lke))"
        " * (exp(-exp(lke) * hours) - exp(-exp(lka) * hours))",
        shared("designs/theophylline.csv"),
        model,
        start={"lke": -2.5, "lka": 0.5, "lcl": -3},
        parameters={"lka": "~ (1 | subject)", "lcl": "~ (1 | subject)"},
    )


def every_coefficient(model):
    state = state_of(model)
    return state.fit.every_coefficient(state.layout, 0.95)


# From nlme with method="ML": the estimates, their errors, and the sds of the groups.
NLME = [
    (orange, "girth", [191.05146, 722.5657, 0.0029054991], [16.154, 35.153, 2.2919e-4], [31.48256]),
    (
        theophylline,
        "level",
        [-2.4547027, 0.4657295, -3.2272222],
        [0.05249, 0.198565, 0.06001],
        [0.643583, 0.166928],
    ),
]


@pytest.mark.parametrize(("fit", "response", "estimates", "errors", "sds"), NLME)
def test_groups_agree_with_nlme(fit, response, estimates, errors, sds):
    likeliest = fit("tobit", f"between({response}, {response})")
    gaps = (every_coefficient(likeliest)["estimate"] - estimates) / errors
    close(gaps, 0 * gaps, atol=1e-3)
    close(likeliest.scales()["estimate"], sds, 1e-3)
    restricted = every_coefficient(fit("reml"))
    close((restricted["estimate"] - estimates) / errors, 0 * gaps, atol=0.03)
    close(restricted["std_error"], errors, 0.07)


def metropolis(model, curve, y, varying, n_steps, n_chains=100):
    """Draw the parameters and the groups' sds, by Metropolis within Gibbs. `y` is by group."""
    state, rng = state_of(model), np.random.default_rng(0)
    (centres, widths), units = state.fit.prior_moments, state.design.point.units
    table, n_groups = every_coefficient(model), len(y)
    means = np.tile(table["estimate"][:, None], n_chains)
    theta = np.repeat(means[:, :, None], n_groups, axis=2)
    sds = np.tile(units[:, None], n_chains)

    def squares(theta):
        return ((y - curve(*theta[..., None])) ** 2).sum(axis=2)

    def accepts(log_ratio):
        return np.log(rng.random(log_ratio.shape)) < log_ratio

    def of_sd(sd, at):  # on the log scale, under a half-t(3)
        spread = ((theta[at] - means[at, :, None]) ** 2).sum(axis=1)
        prior = -2 * np.log1p((sd / units[at]) ** 2 / 3)
        return prior - (n_groups - 1) * np.log(sd) - spread / (2 * sd**2)

    now, draws = squares(theta), []
    for _ in range(n_steps):
        variance = now.sum(axis=1) / rng.chisquare(y.size, n_chains)
        for at, step in enumerate(table["std_error"]):
            moved = theta.copy()
            moved[at] += step * rng.normal(size=(n_chains, n_groups if at in varying else 1))
            then = squares(moved)
            gain = (now - then) / (2 * variance[:, None])
            if at in varying:
                gaps = np.array([theta[at], moved[at]]) - means[at, :, None]
                taken = accepts(gain + (gaps[0] ** 2 - gaps[1] ** 2) / (2 * sds[at, :, None] ** 2))
            else:
                gaps = (np.array([theta[at, :, 0], moved[at, :, 0]]) - centres[at]) / widths[at]
                taken = accepts(gain.sum(axis=1) + (gaps[0] ** 2 - gaps[1] ** 2) / 2)[:, None]
            theta, now = np.where(taken, moved, theta), np.where(taken, then, now)
            if at not in varying:
                means[at] = theta[at, :, 0]
                continue
            precision = n_groups / sds[at] ** 2 + 1 / widths[at] ** 2
            total = theta[at].sum(axis=1) / sds[at] ** 2 + centres[at] / widths[at] ** 2
            means[at] = rng.normal(total / precision, precision**-0.5)
            other = sds[at] * np.exp(rng.normal(0, 0.6, n_chains))
            sds[at] = np.where(accepts(of_sd(other, at) - of_sd(sds[at], at)), other, sds[at])
        draws.append(np.vstack([means, sds[varying]]))
    return np.hstack(draws[n_steps // 5 :])


@quick_and_long(("n_steps", "tolerance"), (600, 0.3), (8000, 0.1))
@pytest.mark.parametrize("name", ["orange", "theophylline"])
def test_a_posterior_with_groups_agrees_with_mcmc(name, n_steps, tolerance):
    rows = pl.read_csv(shared(f"designs/{name}.csv"))
    if name == "orange":
        model, varying = orange("auto"), [0]
        n_steps *= 3  # its chains mix slowly
        age, y = (rows[column].to_numpy().reshape(5, -1) for column in ("age", "girth"))

        def curve(capacity, midpoint, rate):
            return capacity / (1 + np.exp(-rate * (age - midpoint)))
    else:
        model, varying = theophylline("auto"), [1, 2]
        dose, t, y = (rows[c].to_numpy().reshape(12, -1) for c in ("dose", "hours", "level"))

        def curve(*logs):
            ke, ka, clearance = np.exp(logs)
            return dose * ke * ka / clearance / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))

    draws, table = metropolis(model, curve, y, varying, n_steps), every_coefficient(model)
    lower, median, upper = np.quantile(draws, [0.025, 0.5, 0.975], axis=1)
    sds, scales = draws.std(axis=1), model.scales()
    expected = {"estimate": draws.mean(axis=1), "std_error": sds, "lower": lower, "upper": upper}
    for column, values in expected.items():
        close(table[column] / sds[:3], values[:3] / sds[:3], 0, tolerance)
    close(scales["estimate"] / sds[3:], median[3:] / sds[3:], 0, tolerance)
