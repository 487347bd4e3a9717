"""Logistic regression with C = 1. Our times include the covariance; the peers' don't."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression

import linbayes as lb
from benchmarks.harness import columns, fastest, header, labels, optional, row, seconds


def objective(model: object, x: np.ndarray, y: np.ndarray) -> float:
    scores = x @ np.atleast_2d(model.coef_).T + model.intercept_
    scores = np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores
    return (
        np.sum(logsumexp(scores, axis=1) - scores[np.arange(len(y)), y])
        + np.sum(model.coef_**2) / 2
    )


def race(
    work: str, x: np.ndarray, y: np.ndarray, peers: dict[str, Callable], target: float | None
) -> None:
    def time_ours() -> float:
        return seconds(lambda: lb.LogisticRegression().fit(x, y).covariance_)

    best = objective(lb.LogisticRegression().fit(x, y), x, y)

    def as_good(peer: object) -> bool:
        theirs = objective(peer, x, y)
        assert best <= theirs * (1 + 1e-13), "the peer found a better optimum"
        return theirs < best * (1 + 1e-9)

    for name, make in peers.items():
        attempts = (partial(make(tol).fit, x, y) for tol in (1e-4, 1e-6, 1e-8, 1e-10))
        before, found = time_ours(), fastest({name: attempts}, as_good)
        row(work, min(before, time_ours()), *found, target)


def scikit_learn(solver: str) -> dict[str, Callable]:
    return {solver: lambda tol: LogisticRegression(solver=solver, tol=tol, max_iter=2000)}


def run() -> None:
    header()
    x, z = columns(500_000, 100)
    y, newton = labels(z), scikit_learn("newton-cholesky")
    race("500,000 x 100", x, y, newton, 8)
    if glum := optional("glum"):
        make = partial(
            glum.GeneralizedLinearRegressor, family="binomial", alpha=1 / len(y), l1_ratio=0
        )
        race("500,000 x 100", x, y, {"glum": lambda tol: make(gradient_tol=tol)}, 3)
    race("The same, standardised", z, y, scikit_learn("lbfgs"), None)
    order = np.argsort(y, kind="stable")
    race("The same, sorted by class", x[order], y[order], newton, None)
    rare = labels(z, bias=7.9)
    race(f"The same, {rare.mean():.1%} positives", x, rare, newton, None)
    x, z = columns(200_000, 50)
    race("200,000 x 50, 5 classes", x, labels(z, 5), newton, 3)
