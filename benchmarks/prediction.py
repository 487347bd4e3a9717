"""Prediction with intervals from a smooth and groups, beside our own `reml`."""

from functools import partial

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import seconds

NEW_ROWS = 50_000
# The response, and the most that each may take, in times of `reml`.
MODELS = {
    "reml": ("y", 1),
    "bayes-linear": ("y", 6),
    "bayes-logistic": ("event", 6),
    "bayes-poisson": ("count", 6),
    "bayes-negbin": ("spread", 15),
    "bayes-gamma": ("cost", 15),
    "bayes-student": ("y", 15),
}


def table(n: int, n_levels: int) -> pl.DataFrame:
    rng = np.random.default_rng(n)
    x, z, g = rng.random(n), rng.normal(size=n), rng.integers(n_levels, size=n)
    eta = np.sin(5 * x) + 0.3 * z + np.random.default_rng(0).normal(0, 0.6, n_levels)[g]
    return pl.DataFrame({"x": x, "z": z, "g": g}).with_columns(
        y=eta + rng.normal(size=n),
        event=eta > rng.logistic(size=n),
        count=rng.poisson(np.exp(1 + eta)),
        spread=rng.poisson(np.exp(1 + eta) * rng.gamma(2, 0.5, n)),
        cost=np.exp(eta) * rng.gamma(4, 0.25, n),
    )


def run() -> None:
    print("| Model | Fitted to 200 rows | To 5,000 | At most |\n|---|---|---|---|")
    times = {}
    for name, (response, most) in MODELS.items():
        cells = []
        for n, n_levels in (200, 20), (5000, 100):
            model = lb.fit(f"{response} ~ s(x) + z + (1 | g)", table(n, n_levels), name)
            taken = seconds(partial(model.predict, table(NEW_ROWS, n_levels), level=0.95))
            ratio = taken / times.setdefault(n, taken)
            missed = " (missed)" if ratio > most else ""
            cells.append(f"{1e6 * taken / NEW_ROWS:.1f} µs, {ratio:.1f} x{missed}")
        print(f"| `{name}` | {' | '.join(cells)} | {most} x |", flush=True)
