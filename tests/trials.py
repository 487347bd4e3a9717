"""Simulated trials with repeated visits, and their likelihood with every matrix written out."""

import numpy as np
import polars as pl
from scipy.special import expit

FORMULA = "y ~ before + arm * visit + us(visit | id)"


def covariance(n_visits):
    """The sds double over the visits, and the correlations fall off with the time between them."""
    steps = np.arange(n_visits)
    sds = 2 + 2 * steps / (n_visits - 1)
    return np.outer(sds, sds) * (0.35 + 0.65 * 0.6 ** np.abs(steps - steps[:, None]))


def trial(n=60, n_visits=4, seed=0, effect=3.0, dropout=0.3, holes=0.0):
    """Two arms, whose difference grows to `effect` at the last visit.

    About the share `dropout` have left by then, mostly after a high y. `holes` is the share of the
    other visits that are missed. The column `mean` is each row's true one.
    """
    rng = np.random.default_rng(seed)
    before, treated = rng.normal(20, 3, n), np.arange(n) % 2
    time = np.arange(1, n_visits + 1) / n_visits
    mean = 10 + 0.6 * (before[:, None] - 20) + time * (effect * treated[:, None] - 2)
    y = mean + rng.normal(size=mean.shape) @ np.linalg.cholesky(covariance(n_visits)).T
    hazard = 2 * (1 - (1 - dropout) ** (1 / (n_visits - 1))) * expit((y - mean.mean(axis=0)) / 2)
    leaves = rng.random(y.shape) < hazard
    is_seen = (leaves.cumsum(axis=1) - leaves == 0) & (rng.random(y.shape) >= holes)
    subjects, visits = np.nonzero(is_seen)
    return pl.DataFrame(
        {
            "id": subjects,
            "visit": [f"v{visit + 1:02}" for visit in visits],
            "arm": np.array(["control", "treated"])[treated[subjects]],
            "site": np.char.add("s", (subjects // 2 % 6).astype(str)),
            "before": before[subjects],
            "w": rng.uniform(0.5, 2, len(subjects)),
            "mean": mean[is_seen],
            "y": y[is_seen],
        }
    )


def dummies(column):
    return np.equal.outer(column.to_numpy(), np.unique(column.to_numpy())).astype(float)


def columns(data):
    """Return the design of FORMULA, in the order of its coefficients."""
    treated, later = dummies(data["arm"])[:, 1:], dummies(data["visit"])[:, 1:]
    return np.column_stack([np.ones(len(data)), data["before"], treated, later, treated * later])


def of_rows(data, of_visits):
    """Return the covariance of all the rows, given that of the visits."""
    visits, subjects = dummies(data["visit"]), dummies(data["id"])
    return visits @ of_visits @ visits.T * (subjects @ subjects.T)


def fitted_covariance(model):
    """Return the visits' covariance from a model's scales."""
    scales = model.scales().filter(group="id")["estimate"].to_numpy()
    count = model.stats["n_visits"]
    above = np.zeros((count, count))
    above[np.triu_indices(count, 1)] = scales[count:]
    return np.outer(scales[:count], scales[:count]) * (above + above.T + np.eye(count))


def gls(x, y, v):
    """Return the estimates, their covariance and the restricted log likelihood."""
    precision = np.linalg.inv(v)
    covariance = np.linalg.inv(x.T @ precision @ x)
    estimates = covariance @ x.T @ precision @ y
    residuals = y - x @ estimates
    deviance = np.linalg.slogdet(v)[1] - np.linalg.slogdet(covariance)[1]
    deviance += residuals @ precision @ residuals + (len(y) - x.shape[1]) * np.log(2 * np.pi)
    return estimates, covariance, -deviance / 2
