"""Latency on 200 x 8, and the start-up of the command line."""

import subprocess
import sys
import time
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
from sklearn import linear_model as sk

import linbayes as lb
from benchmarks.harness import columns, fastest, header, labels, optional, response, row, seconds
from benchmarks.nuts import sampler


def nuts(numpyro: Any, z: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The seconds to compile and run one chain, and to run four once compiled."""
    from numpyro.distributions import Bernoulli, Normal

    def model() -> None:
        intercept = numpyro.sample("intercept", Normal(0, 10))
        slopes = numpyro.sample("slopes", Normal(0, 2.5).expand([z.shape[1]]))
        numpyro.sample("y", Bernoulli(logits=intercept + z @ slopes), obs=y)

    start = time.perf_counter()
    sample = sampler(model)
    return time.perf_counter() - start, seconds(sample)


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def run() -> None:
    header()
    x, z = columns(200, 8)
    y, c = response(z), labels(z)
    ours, theirs = lb.LinearRegression(), sk.LinearRegression()
    row(
        "Least squares fit",
        seconds(partial(ours.fit, x, y)),
        "LinearRegression",
        seconds(partial(theirs.fit, x, y)),
        1,
    )
    row(
        "Its prediction of one row",
        seconds(partial(ours.predict, x[:1])),
        "LinearRegression",
        seconds(partial(theirs.predict, x[:1])),
        1,
    )
    ours, theirs = (
        lb.LogisticRegression().fit(x, c),
        sk.LogisticRegression(solver="newton-cholesky").fit(x, c),
    )
    settings = {
        solver: [
            partial(sk.LogisticRegression(solver=solver, tol=tol).fit, x, c) for tol in (1e-4, 1e-8)
        ]
        for solver in ("lbfgs", "newton-cholesky")
    }
    found = fastest(
        settings, lambda peer: np.allclose(peer.predict_proba(x), ours.predict_proba(x), atol=1e-4)
    )
    row("Logistic fit", seconds(partial(ours.fit, x, c)), *found, 1)
    row(
        "Its prediction of one row",
        seconds(partial(ours.predict_proba, x[:1])),
        "LogisticRegression",
        seconds(partial(theirs.predict_proba, x[:1])),
        1,
    )

    imports = seconds(partial(python, "-c", "import scipy.linalg, scipy.special, polars"), 6)
    command = [
        "-m",
        "linbayes",
        "fit",
        str(files("linbayes") / "data" / "bamboo.csv"),
        "intake ~ sex + age + month",
    ]
    row(
        "`linbayes fit`, 48 rows",
        seconds(partial(python, *command), 6),
        "importing SciPy and polars",
        imports,
        1 / 1.5,
    )

    bayes = seconds(partial(lb.BayesianLogisticRegression().fit, x, c))
    if numpyro := optional("numpyro"):
        cold, warm = nuts(numpyro, (z - z.mean(axis=0)) / z.std(axis=0), c)
        row("Bayesian logistic fit", bayes, "NUTS, compiling and one chain", cold, 500)
        row("Bayesian logistic fit", bayes, "NUTS, already compiled", warm, 500)
