"""Whole commands on a 2 GB CSV and the same rows as Parquet: wall time and peak memory."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import polars as pl

from benchmarks.harness import columns, labels, response

WIDTH, BLOCK_ROWS, BLOCKS = 50, 20_000, 100

# A small parent, because a child's peak memory starts from that of the process that forked it.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - start, peak / (1e6 if sys.platform == "darwin" else 1e3))
"""
STREAM = (
    "import polars as pl; pl.scan_csv({path!r}).select(pl.all().sum()).collect(engine='streaming')"
)
PANDAS = """
import pandas as pd; from sklearn.linear_model import *
d = pd.read_parquet({path!r}); {model}.fit(d.drop(columns=["y", "c"]), d[{response!r}])
"""
DASK_ML = """
import dask.dataframe as dd; from dask_ml.linear_model import *
d = dd.read_parquet({path!r}, split_row_groups=10).persist()
x = d.drop(columns=["y", "c"]).to_dask_array(True).persist()
y = d[{response!r}].to_dask_array(True).persist()
{model}(solver="newton", C=1e9).fit(x, y)
"""


def measure(work: str, *arguments: str, repeats: int = 2) -> tuple[float, float]:
    command = [sys.executable, "-c", MEASURE, sys.executable, "-W", "ignore", *arguments]
    runs = [subprocess.run(command, capture_output=True, text=True) for _ in range(repeats)]
    if runs[0].returncode:
        print(f"| {work} | failed | |")
        return float("nan"), float("nan")
    time, peak = min(tuple(map(float, done.stdout.split())) for done in runs)
    print(f"| {work} | {time:.3g} s | {peak:,.0f} MB |", flush=True)
    return time, peak


def write(folder: Path) -> None:
    x, z = columns(10 * BLOCK_ROWS, WIDTH)
    tenth = pl.DataFrame(x).with_columns(y=response(z), c=labels(z))
    tenth.write_csv(folder / "tenth.csv")
    whole = pl.concat([tenth] * (BLOCKS // 10))
    whole.write_csv(folder / "whole.csv")
    whole.write_parquet(folder / "whole.parquet", row_group_size=BLOCK_ROWS)


def run() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder)
        tenth, whole, parquet = (
            str(folder / f) for f in ("tenth.csv", "whole.csv", "whole.parquet")
        )
        print(
            f"{BLOCK_ROWS * BLOCKS:,} x {WIDTH}, {Path(whole).stat().st_size / 1e9:.2f} GB as "
            "CSV.\n"
        )
        print("| Command | Time | Peak memory |\n|---|---|---|")
        stream, _ = measure("polars streams the CSV", "-c", STREAM.format(path=whole))
        notes = []
        for model, formula, peer, dask_peer in [
            ("bayes-linear", "y ~ . - c", "Ridge()", "LinearRegression"),
            (
                "logistic",
                "c ~ . - y",
                "LogisticRegression(solver='newton-cholesky')",
                "LogisticRegression",
            ),
        ]:
            fit = ["-m", "linbayes", "fit", "--model", model]
            small = measure(f"{model}, a tenth of the CSV", *fit, tenth, formula)
            large = measure(f"{model}, the CSV", *fit, whole, formula)
            measure(f"{model}, Parquet", *fit, parquet, formula)
            given = {"path": parquet, "response": formula[0]}
            measure(
                f"pandas and scikit-learn's {peer}, Parquet",
                "-c",
                PANDAS.format(model=peer, **given),
                repeats=1,
            )
            if find_spec("dask_ml"):
                measure(
                    f"dask-ml's {dask_peer}, Parquet",
                    "-c",
                    DASK_ML.format(model=dask_peer, **given),
                    repeats=1,
                )
            notes.append(
                f"{model}: {large[0] / stream:.2f} x polars's time. Ten times the rows take "
                f"{large[0] / small[0]:.1f} x the time and {large[1] / small[1]:.2f} x the memory."
            )
        print("", *notes, sep="\n")
