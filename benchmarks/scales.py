"""Models with many scales, beside R and GPBoost. Reading the table is timed for no one."""

import shutil
import subprocess
import sys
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
from tests.support import SHARED

FOLDER = SHARED.parent / "benchmarks"
TARGETS = {
    "many_smooths": 4,
    "binary_smooths": 3,
    "binary_slopes": 5,
    "binary_factors": 5,
    "binary_crossed": 20,
    "nested": 20,
}
GROUPINGS = {
    "binary_slopes": ["g"],
    "binary_factors": [f"g{at}" for at in range(5)],
    "binary_crossed": ["g", "h"],
    "nested": ["a", "b", "c"],
}


def workloads() -> Any:
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    return import_module("wider")


def fitted(name: str, table: pl.DataFrame) -> lb.Model:
    work = workloads().WORK[name]
    return lb.fit(work.formula, table, work.model, **work.options)


def by_r(name: str, table: pl.DataFrame) -> list[float] | None:
    """Its seconds, and its estimate and error for x0. None where R or its package is absent."""
    if not shutil.which("Rscript"):
        return None
    work = workloads().WORK[name]
    with tempfile.TemporaryDirectory() as folder:
        table.write_csv(path := Path(folder) / f"{name}.csv")
        command = ["Rscript", FOLDER / "wider_peers.R", path, work.peer, work.formula]
        done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else list(map(float, done.stdout.split()))


def by_gpboost(gpboost: Any, name: str, table: pl.DataFrame) -> tuple[float, float]:
    """Its seconds and its estimate for x0. Its slopes by group are uncorrelated."""
    x = table.select(pl.lit(1.0), *(f"x{at}" for at in range(5))).to_numpy()
    groups = table.select(pl.col(GROUPINGS[name]).rank("dense")).to_numpy()
    slopes = {"group_rand_coef_data": x[:, 1:4], "ind_effect_group_rand_coef": [1, 1, 1]}
    start = time.perf_counter()
    model = gpboost.GPModel(
        group_data=groups,
        likelihood="bernoulli_logit" if name.startswith("binary") else "gaussian",
        **(slopes if name == "binary_slopes" else {}),
    )
    model.fit(y=table["y"].to_numpy().astype(float), X=x)
    return time.perf_counter() - start, float(np.ravel(model.get_coef())[1])


def race(targets: dict[str, float]) -> None:
    if not FOLDER.is_dir():
        print("Skipped: the workloads are not in ../shared/benchmarks.")
        return
    print("| Table | linbayes | Peak | R | Its time | Speed-up | Target | GPBoost | x0 apart |")
    print("|---|---|---|---|---|---|---|---|---|")
    gpboost = optional("gpboost") if targets.keys() & GROUPINGS else None
    for name, target in targets.items():
        table = workloads().table(name)
        ours, theirs = seconds(partial(fitted, name, table), 7), by_r(name, table)
        estimate = fitted(name, table).coefficients().filter(term="x0")["estimate"].item()
        peak = peak_megabytes(
            f"from benchmarks.scales import *; fitted({name!r}, workloads().table({name!r}))"
        )
        if theirs is None:
            print(f"| {name} | {duration(ours)} | {peak} | skipped: R or its package is absent |")
            continue
        others, other_time = [theirs[1]], ""
        if gpboost and name in GROUPINGS:
            taken, other = by_gpboost(gpboost, name, table)
            others, other_time = [*others, other], duration(taken)
        ratio, peer = theirs[0] / ours, workloads().WORK[name].peer
        apart = ", ".join(f"{abs(estimate - other) / theirs[2]:.2f}" for other in others)
        print(
            f"| {name} | {duration(ours)} | {peak} | {peer} | {duration(theirs[0])} | {ratio:.3g} "
            f"| {target}{'' if ratio >= target else ' (missed)'} | {other_time} | {apart} |",
            flush=True,
        )


def run() -> None:
    race(TARGETS)
