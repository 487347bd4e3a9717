"""The wider responses and terms against R's results and long runs of NUTS."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy.special import digamma, expit, logit, softmax

import linbayes as lb
from linbayes.core.integration.lattice import weighted_quantiles
from linbayes.core.priors.scale import log_half_t
from tests.references import by_key, wider_errors, wider_fit
from tests.support import cases, close, shared

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

NUTS_LIMITS = {"mean": 0.1, "ends": 0.08, "scale": 0.08, "p_below": 0.015}


def beta_errors(model, data, result):
    """R differences its gradient by 0.001, which is too far for a column that runs to 444."""
    x, y = np.column_stack([np.ones(32), data["endpoint", "ASTM"]]), data["share"].to_numpy()

    def gradient(point):
        mean, precision = expit(x @ point[:3]), np.exp(point[3])
        gap = logit(y) - digamma(mean * precision) + digamma((1 - mean) * precision)
        rest = np.log1p(-y) - digamma((1 - mean) * precision) + digamma(precision)
        return precision * np.append(mean * (1 - mean) * gap @ x, (mean * gap + rest).sum())

    def errors(step):
        point = np.append(model.coefficients()["estimate"], np.log(model.stats["precision"]))
        rows = np.array(
            [gradient(point - move) - gradient(point + move) for move in step * np.eye(4)]
        )
        return np.sqrt(np.diag(np.linalg.inv((rows + rows.T) / (4 * step))))[:3]

    close(errors(1e-3), list(result["stderr"].values()), 1e-5)
    return dict(zip(result["stderr"], errors(1e-7), strict=True))


@pytest.mark.parametrize("case", cases("wider/classical.json"))
def test_classical_fits_agree_with_r(case):
    """R's optimisers stop early, which sets the tolerances."""
    errors = {"errors": "classical"} if "|" in case["formula"] else {}
    (model, data), result = wider_fit(case, **errors), case["result"]
    for key, estimate in result.get("coef", {}).items():
        row = by_key(model, key)
        close(row["estimate"], estimate, 0, 0.01 * row["std_error"])
    errors = (
        beta_errors(model, data, result) if case["model"] == "beta" else result.get("stderr", {})
    )
    for key, error in errors.items():
        close(by_key(model, key)["std_error"], error, 0.02 if "scales" in result else 0.005)
    for name in result.keys() & {"log_likelihood", "reml_log_likelihood", "concordance"}:
        close(model.stats[name], result[name], 0, 1e-3)
    for name in result.keys() & {"sigma", "theta", "shape", "precision", "dispersion", "power"}:
        close(model.stats[name], result[name], 2e-3)
    for row in result.get("scales", ()):
        found = model.scales().filter(group=row["group"], term=row["term"])
        close(found["estimate"], [row["estimate"]], 5e-3)
    for name, edf in result.get("edf", {}).items():
        close(model.stats["edf"][name], edf, 5e-3)
    if "p_after" in result:
        found = model.predict(data[result["rows"]], times=[result["time"]])
        close(found[f"p_after_{result['time']}"], result["p_after"], 1e-5)
    if "mean" in result:
        close(model.predict(data[result["rows"]])["mean"], result["mean"], 1e-3)


def use_the_sampled_path_prior(monkeypatch):
    """NUTS ran with a half-t on a path's own sd, and a correlation that is uniform on (0, 1)."""

    def log_density(prior, theta):
        rho = expit(theta[:, 1])
        return log_half_t(theta[:, 0] - np.log1p(-(rho**2)) / 2) + np.log(rho * (1 - rho))

    monkeypatch.setattr("linbayes.core.priors.ar1.AutoregressionPrior.log_density", log_density)
    monkeypatch.setattr("linbayes.core.summaries.timeline.Timeline.has_whole_steps", False)
    monkeypatch.setattr("linbayes.core.latent.integral.other_modes", lambda *_: ())


def under_todays_priors(each):
    """test_baseline_hazard.py has the hazard models, under the prior that NUTS sampled."""
    return [case for case in each if case["model"] != "bayes-hazard"]


@pytest.mark.parametrize("case", cases("wider/posterior.json", under_todays_priors))
def test_posteriors_agree_with_nuts(case, monkeypatch):
    if "ar1" in case["formula"]:
        use_the_sampled_path_prior(monkeypatch)
    errors = wider_errors(case, *wider_fit(case, errors="classical"))
    if case["id"] == "discoveries-bayes-poisson":  # its chains diverged, and missed a long tail
        del errors["ends"]
    assert all(errors[kind] < NUTS_LIMITS[kind] for kind in errors), errors


@pytest.mark.parametrize(
    "case",
    cases("wider/posterior.json", lambda every: [c for c in every if "between" in c["formula"]]),
)
def test_a_censored_posterior_agrees_with_nuts_under_the_prior_it_was_sampled_with(case):
    """That prior took the response's size from the rows' finite ends, as if they were exact."""
    data, terms = wider_fit(case)[1], case["formula"].split(" ~ ")[1].split(" + ")
    ends = data.select(pl.col("lo", "hi").cast(float).replace([-np.inf, np.inf], None))
    size = ends.mean_horizontal().std(ddof=0)
    prior = lb.Prior({term: (0, 2.5 * size / data[term].std(ddof=0)) for term in terms})
    errors = wider_errors(case, lb.fit(case["formula"], data, prior=prior), data)
    assert all(errors[kind] < NUTS_LIMITS[kind] for kind in errors), errors


@pytest.mark.slow
def test_the_tail_that_nuts_missed_is_there(monkeypatch):
    """A level is ever less known as the correlation nears 1. This samples each node exactly."""
    data = pl.read_csv(shared("wider/discoveries.csv"))
    y, years = data["count"].to_numpy(), data["year"].to_numpy()
    rng, prior, logs, levels = np.random.default_rng(0), np.append(0.0, np.ones(len(y))), [], []
    for sd, rho in product(np.exp(np.arange(-2.2, 2.6, 0.3)), expit(np.arange(-2, 10, 0.7))):
        root = sd * np.linalg.cholesky(rho ** np.abs(years[:, None] - years))
        x, u = np.column_stack([np.ones(len(y)), root]), 1 - prior
        for _ in range(10):
            precision = x.T * np.exp(x @ u) @ x + np.diag(prior)
            step = np.linalg.solve(precision, x.T @ (y - np.exp(x @ u)) - prior * u)
            u = u + step / max(1, np.abs(x @ step).max())
        spread = np.linalg.cholesky(np.linalg.inv(precision))
        z = rng.standard_normal((1000, len(u)))
        draws = u + z @ spread.T
        fit = (y * (draws @ x.T) - np.exp(draws @ x.T)).sum(axis=1) - draws**2 @ prior / 2
        fit += (z**2).sum(axis=1) / 2 + np.log(spread.diagonal()).sum()
        logs.append(fit + np.log(sd * rho * (1 - rho)) - 2 * np.log1p(sd**2 / 3))
        levels.append(draws[:, 0])
    ends = weighted_quantiles(np.ravel(levels), softmax(np.ravel(logs)), [0.025, 0.975])
    use_the_sampled_path_prior(monkeypatch)
    found = lb.fit("count ~ ar1(year)", data, "bayes-poisson").coefficients()
    close(found["lower", "upper"].row(0), ends, 0, 0.04 * np.ptp(ends))
