"""Each kind of model at its usual size and at ten times the rows and groups."""

import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import duration, peak_megabytes

ROWS, PLAIN = 100_000, "x0 + x1 + x2 + x3 + x4"
KINDS = [
    (f"count ~ {PLAIN}", "poisson", None),
    (f"count ~ {PLAIN}", "negbin", None),
    (f"cost ~ {PLAIN}", "gamma", None),
    (f"count ~ {PLAIN}", "bayes-negbin", None),
    (f"y ~ {PLAIN}", "bayes-student", None),
    (f"y ~ {PLAIN}", "bayes-linear", "~ x0"),
    (f"y ~ {PLAIN} + (1 + x0 | g)", "reml", None),
    (f"y ~ {PLAIN} + (1 + x0 | g)", "bayes-linear", None),
    ("y ~ s(x0) + s(x1)", "bayes-linear", None),
    (f"event ~ {PLAIN} + (1 | g)", "bayes-logistic", None),
    (f"count ~ {PLAIN} + (1 | g)", "bayes-poisson", None),
    (f"y ~ {PLAIN} + C(g)", "ols", None),
    (f"event ~ {PLAIN} + C(g)", "bayes-logistic", None),
]


def table(n: int) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=(n, 5)), rng.integers(n // 100, size=n)
    score = x @ [0.5, -0.3, 0.2, 0.1, 0] + rng.normal(0, 0.5, n // 100)[g]
    cost = rng.gamma(4, np.exp(score) / 4)
    return pl.DataFrame(x, [f"x{at}" for at in range(5)]).with_columns(
        g=g,
        y=score + rng.normal(size=n),
        event=score > rng.logistic(size=n),
        cost=cost,
        count=rng.poisson(cost),
    )


def timed_fit(kind: int, n: int, report: str) -> None:
    (formula, model, noise), data = KINDS[kind], table(n)
    options = {"noise": noise} if noise else {}
    lb.fit(formula, table(2000), model, **options)  # loads the modules
    start = time.perf_counter()
    lb.fit(formula, data, model, **options).coefficients()
    Path(report).write_text(str(time.perf_counter() - start))


def run() -> None:
    print(f"| Formula | Model | {ROWS:,} rows | Peak | {10 * ROWS:,} rows | Peak | Time ratio |")
    print("|---|---|---|---|---|---|---|")
    for kind, (formula, model, noise) in enumerate(KINDS):
        cells, times = [], []
        for n in (ROWS, 10 * ROWS):
            with tempfile.NamedTemporaryFile("r") as report:
                call = f"growth.timed_fit({kind}, {n}, {report.name!r})"
                peak = peak_megabytes(f"from benchmarks import growth; {call}")
                times.append(float(report.read() or "nan"))
            cells += [duration(times[-1]), peak]
        shown = formula.replace(PLAIN, "...").replace("|", "\\|") + f"`, `noise={noise}" * bool(
            noise
        )
        print(
            f"| `{shown}` | `{model}` | {' | '.join(cells)} | {times[1] / times[0]:.1f} |",
            flush=True,
        )
