"""Series and a surface beside glmmTMB and bam, and the memory of one long series."""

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


def run() -> None:
    race({"series": 30, "surface": 3})
    print("\n| One series of a million times | Time | Peak |\n|---|---|---|")
    for model in "reml", "bayes-linear":
        peak = peak_megabytes(f"from benchmarks.series import *; long_series({model!r})")
        print(f"| {model} | {duration(long_series(model))} | {peak} |", flush=True)
