"""Poisson regression. Our time includes the covariance; the peers' don't."""

from functools import partial

import numpy as np
from sklearn.linear_model import PoissonRegressor

import linbayes as lb
from benchmarks.harness import columns, fastest, header, optional, row, seconds


def run() -> None:
    header()
    x, z = columns(500_000, 100)
    rng = np.random.default_rng(1)
    y = rng.poisson(np.exp(0.5 + z @ rng.standard_normal(100) / 20)).astype(float)

    def objective(model: object) -> float:
        scores = x @ model.coef_ + model.intercept_
        return np.sum(np.exp(scores) - y * scores + y * np.log(np.maximum(y, 1)) - y)

    best = objective(lb.PoissonRegression().fit(x, y))
    peers = {
        "newton-cholesky": lambda tol: PoissonRegressor(alpha=0, solver="newton-cholesky", tol=tol)
    }
    if glum := optional("glum"):
        peers["glum"] = lambda tol: glum.GeneralizedLinearRegressor(
            family="poisson", alpha=0, gradient_tol=tol
        )
    for name, make in peers.items():
        attempts = (partial(make(tol).fit, x, y) for tol in (1e-2, 1e-3, 1e-4, 1e-6, 1e-8))
        found = fastest({name: attempts}, lambda peer: objective(peer) < best * (1 + 1e-9))
        ours = seconds(lambda: lb.PoissonRegression().fit(x, y).covariance_, 4)
        row("Poisson, 500,000 x 100", ours, *found, 3)
