"""Yardsticks that the tests and the accuracy benchmark share."""

from types import SimpleNamespace

import numpy as np
from scipy import optimize, stats
from scipy.special import log_softmax, logsumexp, softmax

import linbayes as lb


def digits(found, certified):
    errors = [
        abs(a - float(b)) / (abs(float(b)) or 1) for a, b in zip(found, certified, strict=True)
    ]
    return -np.log10(max(*errors, 1e-15))


def nist_formula(case):
    terms = f"poly(x, {case['degree']})" if case["degree"] else "."
    return f"y ~ {terms}{'' if case['intercept'] else ' - 1'}"


def simulated_coverage(n, p, repeats, rng):
    covered = []
    for _ in range(repeats):
        x = rng.normal(size=(n + 20, p))
        y = 2 + x @ rng.normal(size=p) + rng.normal(size=n + 20)
        lower, upper = lb.BayesianLinearRegression().fit(x[:n], y[:n]).predict_interval(x[n:]).T
        covered.append((lower <= y[n:]) & (y[n:] <= upper))
    return np.mean(covered)


def as_table(x, y):
    return {"y": y, **{f"x{at}": column for at, column in enumerate(x.T)}}


def default_coverage(n, p, repeats, rng):
    """Of the prediction intervals of `lb.fit`."""
    covered = []
    for _ in range(repeats):
        x = rng.normal(size=(n + 20, p))
        y = 2 + x @ rng.normal(size=p) + rng.normal(size=n + 20)
        model = lb.fit("y ~ .", as_table(x[:n], y[:n]))
        covered.append(model.evaluate(as_table(x[n:], y[n:]))["coverage"])
    return np.mean(covered)


def treatment_coverage(n_unrelated, repeats, rng):
    """The mean estimate of an effect of 0.6 in 100 rows, and how often its interval holds it."""
    found = []
    for _ in range(repeats):
        x = np.column_stack([rng.integers(0, 2, 100), rng.normal(size=(100, n_unrelated))])
        row = lb.fit("y ~ .", as_table(x, 0.6 * x[:, 0] + rng.normal(size=100))).coefficients()[1]
        found.append([row["estimate"][0], row["lower"][0] < 0.6 < row["upper"][0]])
    return np.mean(found, axis=0)


def spread_rows(x):
    return np.linspace(0, len(x) - 1, 20).astype(int)


def sampled_posterior(x, y, draws, seed=0):
    """Adaptive importance sampling under the default logistic prior, with none of our code.

    Coefficients are against class 0.
    """
    z = np.column_stack([np.ones(len(x)), (x - x.mean(axis=0)) / x.std(axis=0)])
    others, size = y.max(), z.shape[1]
    variances = np.diag(np.append(10.0, np.full(size - 1, 2.5)) ** 2)
    prior = stats.multivariate_normal(cov=np.kron((np.eye(others) + 1) / 2, variances))

    def log_proba(points, rows):
        scores = points.reshape(-1, others, size) @ rows.T
        return log_softmax(np.pad(scores, ((0, 0), (1, 0), (0, 0))), axis=1)

    def log_joint(points):
        parts = np.array_split(points, len(points) // 2000 + 1)
        fits = [log_proba(part, z)[:, y, np.arange(len(y))].sum(axis=1) for part in parts]
        return np.concatenate(fits) + prior.logpdf(points)

    start = optimize.minimize(lambda point: -log_joint(point[None])[0], np.zeros(others * size))
    centre, shape, rng = start.x, start.hess_inv, np.random.default_rng(seed)
    for count in (draws // 6, draws // 6, draws // 6, draws):
        proposal = stats.multivariate_t(centre, shape, df=12)
        points = proposal.rvs(count, random_state=rng).reshape(count, -1)
        logs = log_joint(points) - proposal.logpdf(points)
        weights = softmax(logs)
        centre, shape = weights @ points, np.cov(points.T, aweights=weights)
    raw = points.reshape(draws, others, size) / np.append(1.0, x.std(axis=0))
    raw[:, :, 0] -= raw[:, :, 1:] @ x.mean(axis=0)
    raw = raw.reshape(draws, -1)
    return SimpleNamespace(
        mean=weights @ raw,
        sd=np.sqrt(weights @ (raw - weights @ raw) ** 2),
        proba=np.tensordot(weights, np.exp(log_proba(points, z[spread_rows(x)])), 1).T,
        log_evidence=logsumexp(logs) - np.log(draws),
    )
