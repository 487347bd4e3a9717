"""Sparse 100,000 x 50,000 at 0.1%, and dense 500 x 20,000."""

from functools import partial

import numpy as np
from scipy import sparse
from sklearn import linear_model as sk

import linbayes as lb
from benchmarks.harness import fastest, header, row, seconds

TOLERANCES = (1e-4, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10)


def race(work: str, model: object, x: object, y: np.ndarray, peers: dict) -> None:
    """A peer is accurate once its slopes are within 1e-6 of ours, relative to their length."""
    ours, slopes = seconds(partial(model.fit, x, y)), model.coef_
    settings = {
        name: [partial(make(tol=tol).fit, x, y) for tol in TOLERANCES]
        for name, make in peers.items()
    }
    found = fastest(
        settings, lambda peer: np.linalg.norm(peer.coef_ - slopes) < 1e-6 * np.linalg.norm(slopes)
    )
    row(work, ours, *found, 1)


def run() -> None:
    header()
    rng = np.random.default_rng(0)
    x = sparse.random_array((100_000, 50_000), density=1e-3, format="csr", rng=rng)
    signal = x @ rng.standard_normal(50_000)
    ridges = {f"Ridge, {s}": partial(sk.Ridge, solver=s) for s in ("sparse_cg", "lsqr")}
    race("Sparse ridge", lb.Ridge(), x, signal + rng.standard_normal(100_000), ridges)
    solvers = {
        s: partial(sk.LogisticRegression, solver=s, max_iter=5000) for s in ("lbfgs", "newton-cg")
    }
    race(
        "Sparse L2 logistic",
        lb.LogisticRegression(),
        x,
        signal + rng.logistic(size=100_000) > 0,
        solvers,
    )

    x = rng.standard_normal((500, 20_000))
    y = x[:, :20] @ rng.standard_normal(20) + rng.standard_normal(500)
    for alpha in (0.2, 0.05):
        race(
            f"Wide lasso, alpha {alpha}",
            lb.Lasso(alpha=alpha),
            x,
            y,
            {"Lasso": partial(sk.Lasso, alpha, max_iter=10**5)},
        )
    ours = seconds(lambda: lb.BayesianLinearRegression(prior="shrink").fit(x, y))
    row(
        "Wide Bayesian regression",
        ours,
        "BayesianRidge",
        seconds(lambda: sk.BayesianRidge().fit(x, y)),
        1,
    )
