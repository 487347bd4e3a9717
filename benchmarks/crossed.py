"""Large crossed groupings beside GPBoost, and how their cost grows. No table's making is timed."""

import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import duration, optional, peak_megabytes, seconds
from benchmarks.scales import FOLDER, workloads
from benchmarks.shapes import within

FORMULA = "y ~ x + (1 | g) + (1 | h)"


def large() -> Any:
    workloads()  # which puts their folder on the path
    return import_module("large")


def fitted(name: str, table: pl.DataFrame) -> lb.Model:
    work = large().WORK[name]
    return lb.fit(work.formula, table, work.model)


def file_megabytes(model: lb.Model) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "model.json")
        return path.stat().st_size / 1e6


def beside_gpboost() -> None:
    if not optional("gpboost"):
        return
    print(
        "| Table | linbayes | Levels' sds | Peak | File | GPBoost | Speed-up | Target | x0 apart |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    for name in "ratings", "clicks", "regions":
        table = large().table(name)
        start = time.perf_counter()
        model = fitted(name, table)
        middle = time.perf_counter()
        model.groups()
        of_levels, ours = time.perf_counter() - middle, middle - start
        ours = ours if ours > 2.5 else seconds(partial(fitted, name, table))
        theirs, slope = large().gpboost(name, table)
        peak = peak_megabytes(
            f"from benchmarks.crossed import *; fitted({name!r}, large().table({name!r})).groups()"
        )
        found = model.coefficients().row(by_predicate=pl.col("term") == "x0", named=True)
        print(
            f"| {name} | {duration(ours)} | {duration(of_levels)} | {peak} "
            f"| {file_megabytes(model):.1f} MB | {duration(theirs)} | {theirs / ours:.3g} "
            f"| 2{'' if theirs >= 2 * ours else ' (missed)'} "
            f"| {abs(found['estimate'] - slope) / found['std_error']:.2f} |",
            flush=True,
        )


def table_of(n: int, design: str, *, binary: bool) -> pl.DataFrame:
    """The levels grow in number with the rows."""
    rng = np.random.default_rng(1)
    g = rng.integers(n // 20, size=n)
    h = rng.integers(n // 40, size=n)
    if design == "regions":  # of 25 levels, which 3% of the rows leave
        h = np.where(rng.random(n) < 0.03, h, g % (n // 1000) * 25 + rng.integers(25, size=n))
    x = rng.normal(size=n)
    eta = 0.5 * x + rng.normal(0, 0.7, n // 20)[g] + rng.normal(0, 0.5, n // 40)[h]
    y = 1 * (rng.logistic(size=n) < eta) if binary else eta + rng.normal(size=n)
    return pl.DataFrame({"y": y, "x": x, "g": g, "h": h})


def with_levels(table: pl.DataFrame, model: str) -> None:
    lb.fit(FORMULA, table, model).groups()


def growth() -> None:
    print(
        "\n| Work | Time | Beside our own | Its time | Ratio | At most |\n|---|---|---|---|---|---|"
    )
    for design, model, n in (
        ("random", "bayes-linear", 100_000),
        ("regions", "reml", 100_000),
        ("random", "bayes-logistic", 100_000),
    ):
        tables = (table_of(size, design, binary="logistic" in model) for size in (10 * n, n))
        whole, tenth = (seconds(partial(with_levels, table, model), 2) for table in tables)
        within(f"`{model}`, {design}, {10 * n:,} rows", whole, "a tenth of all", tenth, 15)
    table = large().table("nested")
    found, written = (
        seconds(partial(lb.fit, formula, table, "reml"), 1)
        for formula in (large().WORK["nested"].formula, "y ~ x0 + (1 | h/g)")
    )
    within("`nested`", found, "`(1 \\| h/g)`", written, 1.5)
    table, work = large().table("series_and_groups"), large().WORK["series_and_groups"]
    both, alone = (
        seconds(partial(lb.fit, formula, table, work.model), 1)
        for formula in (work.formula, "y ~ x0 + ar1(t)")
    )
    within("`series_and_groups`", both, "the series alone", alone, 10)


def run() -> None:
    if not FOLDER.is_dir():
        print("Skipped: the workloads are not in ../shared/benchmarks.")
        return
    beside_gpboost()
    growth()
