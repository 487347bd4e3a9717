"""The models with many scales, at ten times the rows and at ten times the levels."""

import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import duration, peak_megabytes

PLAIN = "x0 + x1 + x2 + x3 + x4"
# The model, its terms, its rows, and the levels of each column of labels.
KINDS = {
    "30 smooths": ("bayes-linear", " + ".join(f"s(z{at})" for at in range(30)), 10_000, {}),
    "10 smooths": ("bayes-logistic", " + ".join(f"s(z{at})" for at in range(10)), 10_000, {}),
    "3 slopes": ("bayes-logistic", f"{PLAIN} + (1 + x0 + x1 + x2 | g)", 10_000, {"g": 200}),
    "5 factors": (
        "bayes-logistic",
        f"{PLAIN} + " + " + ".join(f"(1 | g{at})" for at in range(5)),
        10_000,
        {f"g{at}": 50 for at in range(5)},
    ),
    "crossed": ("bayes-logistic", f"{PLAIN} + (1 | g) + (1 | h)", 40_000, {"g": 200, "h": 200}),
    "nested": ("reml", f"{PLAIN} + (1 | a/b/c)", 200_000, {"c": 3_200}),
}


def table(kind: str, n: int, more_levels: int) -> pl.DataFrame:
    model, terms, _, levels = KINDS[kind]
    rng = np.random.default_rng(0)
    columns = {f"x{at}": rng.normal(size=n) for at in range(5)}
    eta = 0.5 * columns["x0"] if levels else np.zeros(n)
    for at in range(terms.count("s(")):
        columns[f"z{at}"] = rng.random(n)
        eta += 0.4 * np.sin(at % 4 * 3 * columns[f"z{at}"])
    labels = {name: rng.integers(more_levels * count, size=n) for name, count in levels.items()}
    if "c" in labels:
        labels |= {"b": labels["c"] // 4, "a": labels["c"] // 40}
    for codes in labels.values():
        eta += rng.normal(0, 0.5, codes.max() + 1)[codes]
    y = eta - eta.mean() > rng.logistic(size=n) if "logistic" in model else eta + rng.normal(size=n)
    return pl.DataFrame({"y": y, **columns, **labels})


def timed_fit(kind: str, more_rows: int, more_levels: int, report: str) -> None:
    model, terms, n, _ = KINDS[kind]
    data = table(kind, more_rows * n, more_levels)
    lb.fit("y ~ s(x0)", data[:200], model)  # loads the modules
    start = time.perf_counter()
    lb.fit(f"y ~ {terms}", data, model)
    Path(report).write_text(str(time.perf_counter() - start))


def run() -> None:
    print(
        "| Terms | Model | Rows | Levels | As it is | Ten times the rows | Ten times the levels |"
    )
    print("|---|---|---|---|---|---|---|")
    for kind, (model, _, n, levels) in KINDS.items():
        cells = []
        for sizes in [(1, 1), (10, 1), (1, 10)] if levels else [(1, 1), (10, 1)]:
            with tempfile.NamedTemporaryFile("r") as report:
                call = f"tenfold.timed_fit({kind!r}, *{sizes}, {report.name!r})"
                peak = peak_megabytes(f"from benchmarks import tenfold; {call}")
                cells.append(f"{duration(float(report.read() or 'nan'))}, {peak}")
        most = f"{max(levels.values()):,}" if levels else ""
        print(f"| {kind} | `{model}` | {n:,} | {most} | {' | '.join(cells)} |", flush=True)
