"""A table with a tenth of its cells empty, beside R's mice with as many imputations."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import duration, seconds

# "norm" is its fastest method that gives proper imputations, and 5 iterations are its default.
MICE = """
suppressMessages(library(mice)); arguments <- commandArgs(TRUE); d <- read.csv(arguments[1])
f <- reformulate(setdiff(names(d), "y"), "y"); m <- as.integer(arguments[2])
taken <- system.time({
  filled <- mice(d, m = m, method = "norm", printFlag = FALSE, seed = 1)
  found <- summary(pool(lapply(complete(filled, "all"), function(one) lm(f, one))))
})[["elapsed"]]
cat(taken, found$estimate[2], found$std.error[2])
"""


def table(n: int = 10_000, width: int = 10) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, width)) + 0.7 * rng.normal(size=(n, 1))
    y = x @ np.linspace(0.5, -0.3, width) + rng.normal(size=n)
    x[rng.random(x.shape) < 0.1] = np.nan
    return pl.DataFrame({f"x{at}": own for at, own in enumerate(x.T)} | {"y": y}).fill_nan(None)


def by_mice(data: pl.DataFrame, imputations: int) -> list[str]:
    if not shutil.which("Rscript"):
        return []
    with tempfile.TemporaryDirectory() as folder:
        data.write_csv(path := Path(folder) / "rows.csv")
        command = ["Rscript", "-e", MICE, str(path), str(imputations)]
        return subprocess.run(command, capture_output=True, text=True).stdout.split()


def run() -> None:
    data = table()
    fit = partial(lb.fit, "y ~ .", data, "ols", impute=True)
    ours, model = seconds(fit, 5), fit()
    if not (found := by_mice(data, model.stats["n_imputations"])):
        print(f"linbayes took {duration(ours)}. Skipped: R or its package mice is absent.")
        return
    theirs, estimate, error = map(float, found)
    _, our_estimate, our_error, *_ = model.coefficients().row(1)
    print("| linbayes | mice | Speed-up | Target | x0 apart | Ratio of errors |")
    print("|---|---|---|---|---|---|")
    print(
        f"| {duration(ours)} | {duration(theirs)} | {theirs / ours:.3g} | 3 "
        f"| {abs(our_estimate - estimate) / error:.2f} | {our_error / error:.2f} |"
    )
