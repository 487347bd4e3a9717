"""Regression on 500,000 x 100."""

import tracemalloc
from functools import partial

import numpy as np
from sklearn import linear_model as sk

import linbayes as lb
from benchmarks.harness import columns, fastest, header, response, row, seconds


def lasso_objective(model: object, x: np.ndarray, y: np.ndarray, alpha: float) -> float:
    return np.mean((y - model.predict(x)) ** 2) / 2 + alpha * np.abs(model.coef_).sum()


def run() -> None:
    x, z = columns(500_000, 100)
    y = response(z)
    del z
    header()
    bayes, peer = lb.BayesianLinearRegression(prior="shrink"), sk.BayesianRidge()
    for order in "FC":
        x = np.asarray(x, order=order)
        ours, work = seconds(partial(bayes.fit, x, y)), f"Bayesian fit, {order} order"
        row(work, ours, "`X.T @ X`", seconds(partial(np.matmul, x.T, x)), 0.5)
        row(work, ours, "BayesianRidge", seconds(partial(peer.fit, x, y)), 15)
    theirs = seconds(lambda: peer.predict(x, return_std=True))
    row(
        "Prediction with sd",
        seconds(lambda: bayes.predict(x, return_std=True)),
        "BayesianRidge",
        theirs,
        1,
    )
    row(
        "Prediction intervals",
        seconds(lambda: bayes.predict_interval(x)),
        "BayesianRidge's sd",
        theirs,
        1 / 3,
    )
    ours = seconds(lambda: lb.LinearRegression().fit(x, y).coefficients())
    row(
        "Least squares with errors",
        ours,
        "LinearRegression",
        seconds(lambda: sk.LinearRegression().fit(x, y)),
        15,
    )
    row(
        "Ridge",
        seconds(lambda: lb.Ridge().fit(x, y)),
        "Ridge",
        seconds(lambda: sk.Ridge().fit(x, y)),
        1.5,
    )
    ours = seconds(lambda: lb.Ridge(alpha="loo").fit(x, y))
    row(
        'Ridge, `alpha="loo"`',
        ours,
        "RidgeCV, its 3 default alphas",
        seconds(lambda: sk.RidgeCV().fit(x, y)),
        10,
    )
    grid = np.geomspace(1e-3, 1e6, 13)
    row(
        'Ridge, `alpha="loo"`',
        ours,
        "RidgeCV, 13 alphas as ours tries",
        seconds(lambda: sk.RidgeCV(grid).fit(x, y)),
        10,
    )

    best = lasso_objective(lb.Lasso(alpha=0.1).fit(x, y), x, y, 0.1)
    attempts = (
        partial(sk.Lasso(0.1, precompute=True, tol=tol).fit, x, y) for tol in (1e-4, 1e-6, 1e-8)
    )
    found = fastest(
        {"Lasso(precompute=True)": attempts},
        lambda m: lasso_objective(m, x, y, 0.1) < best * (1 + 1e-9),
    )
    row("Lasso", seconds(lambda: lb.Lasso(alpha=0.1).fit(x, y)), *found, 2)
    ours = seconds(lambda: lb.Lasso(alpha="cv").fit(x, y))
    row('Lasso, `alpha="cv"`', ours, "LassoCV", seconds(lambda: sk.LassoCV().fit(x, y)), 3)

    tracemalloc.start()
    bayes.fit(x, y)
    share = tracemalloc.get_traced_memory()[1] / x.nbytes
    tracemalloc.stop()
    print(f"\nThe Bayesian fit allocates {share:.1%} of X at its peak (target: under 10%).")
