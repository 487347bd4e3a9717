"""Series and a surface beside glmmTMB and bam, trends and seasons, and a long series' memory."""

import time

import numpy as np
import polars as pl
from scipy.signal import lfilter

import linbayes as lb
from benchmarks.harness import duration, peak_megabytes
from benchmarks.scales import race


def long_series(model: str, n: int = 1_000_000) -> float:
    """The seconds that its fit takes."""
    rng = np.random.default_rng(0)
    x, path = rng.normal(size=n), lfilter([0.6], [1, -0.8], rng.normal(size=n))
    table = pl.DataFrame({"t": np.arange(n), "x": x, "y": 0.5 * x + path + rng.normal(size=n)})
    start = time.perf_counter()
    lb.fit("y ~ x + ar1(t)", table, model)
    return time.perf_counter() - start


def structural(formula: str, n: int, n_groups: int) -> float:
    """The seconds that a Bayesian fit takes, to a walk with two cycles and some groups."""
    rng, t = np.random.default_rng(0), np.arange(n)
    g = rng.integers(n_groups, size=n)
    cycles = np.sin(2 * np.pi * t / 12) + np.sin(2 * np.pi * t / 7) + np.sin(2 * np.pi * t / 365)
    mean = cycles + lfilter([0.3], [1, -0.95], rng.normal(size=n)) + rng.normal(size=n_groups)[g]
    table = pl.DataFrame({"t": t, "g": g, "y": mean + rng.normal(size=n)})
    start = time.perf_counter()
    lb.fit(formula, table)
    return time.perf_counter() - start


STRUCTURAL: list[tuple[str, int, int]] = [
    ("y ~ trend(t) + season(t, 12)", 120, 1),
    ("y ~ trend(t) + season(t, 7) + season(t, 365.25)", 1826, 1),
    ("y ~ ar1(t)", 20_000, 1),
    ("y ~ ar1(t) + (1 | g)", 20_000, 400),
    ("y ~ ar1(t) + (1 | g)", 200_000, 400),
]


def run() -> None:
    print("| Formula | Rows | Time |\n|---|---|---|")
    for formula, n, n_groups in STRUCTURAL:
        cell = formula.replace("|", "\\|")
        print(f"| `{cell}` | {n:,} | {duration(structural(formula, n, n_groups))} |", flush=True)
    print()
    race({"series": 30, "surface": 3})
    print("\n| One series of a million times | Time | Peak |\n|---|---|---|")
    for model in "reml", "bayes-linear":
        peak = peak_megabytes(f"from benchmarks.series import *; long_series({model!r})")
        print(f"| {model} | {duration(long_series(model))} | {peak} |", flush=True)
