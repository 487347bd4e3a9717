"""Hazard ratios that vary with time, and smooths in Cox's model, beside R."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import duration, peak_megabytes, seconds

PLAIN = " + ".join(f"x{at}" for at in range(4))
# Each peer's code leaves in `ratio` the log hazard ratio of the arm at time 1.
_SPLINE = "basis <- function(t) cbind(1, ns(t, knots = c(0.3, 0.8, 1.5), Boundary.knots = c(0, 3)))"
_AT_ONE = "ratio <- basis(1) %*% coef(fit)[1:5]"
PEERS = {
    "coxph with tt()": f"""{_SPLINE}
        fit <- coxph(Surv(t, d) ~ tt(arm) + {PLAIN}, rows, tt = function(x, t, ...) x * basis(t))
        {_AT_ONE}""",
    "survSplit and coxph": f"""{_SPLINE}
        spans <- survSplit(Surv(t, d) ~ ., rows, cut = seq(0.1, 2.9, 0.1), episode = "k")
        fit <- coxph(Surv(tstart, t, d) ~ I(arm * basis(k / 10 - 0.05)) + {PLAIN}, spans)
        {_AT_ONE}""",
    "mgcv's cox.ph": """
        fit <- gam(t ~ arm + s(x0) + s(x1) + x2 + x3, cox.ph(), rows, weights = d)
        ratio <- coef(fit)[1]""",
}
WORK = [
    (f"tv(arm) + {PLAIN}", "cox", 2_000, "coxph with tt()"),
    (f"tv(arm) + {PLAIN}", "cox", 50_000, "survSplit and coxph"),
    (f"tv(arm) + {PLAIN}", "cox", 200_000, None),
    (f"tv(arm) + {PLAIN}", "bayes-hazard", 50_000, "survSplit and coxph"),
    (f"tv(arm) + {PLAIN}", "bayes-hazard", 200_000, None),
    ("arm + s(x0) + s(x1) + x2 + x3", "cox", 20_000, "mgcv's cox.ph"),
]


def table(n: int) -> pl.DataFrame:
    """The arms' times are Weibull with different shapes, so that their hazards cross."""
    rng = np.random.default_rng(0)
    arm, x = rng.integers(2, size=n), rng.normal(size=(4, n))
    hazards = rng.exponential(size=n) / np.exp(0.3 * x.sum(axis=0))
    time, watched = 2 * hazards ** np.where(arm, 1.3, 1.0), rng.exponential(6, n).clip(0, 3)
    columns = {"t": np.minimum(time, watched), "d": 1 * (time < watched), "arm": arm}
    return pl.DataFrame(columns | {f"x{at}": values for at, values in enumerate(x)})


def fitted(terms: str, model: str, rows: pl.DataFrame) -> lb.Model:
    return lb.fit(f"Surv(t, d) ~ {terms}", rows, model)


def by_r(peer: str, rows: pl.DataFrame) -> list[float] | None:
    """Its seconds, and its log ratio. None where R or its packages are absent."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        rows.write_csv(path := Path(folder) / "rows.csv")
        script = f"""library(survival); library(splines); library(mgcv)
            rows <- read.csv(commandArgs(TRUE)[1])
            cat(system.time({{ {PEERS[peer]} }})[["elapsed"]], ratio)"""
        done = subprocess.run(["Rscript", "-e", script, path], capture_output=True, text=True)
    return None if done.returncode else list(map(float, done.stdout.split()))


def run() -> None:
    print("| Terms | Model | Rows | linbayes | Peak | R | Its time | Speed-up | Errors apart |")
    print("|---|---|---|---|---|---|---|---|---|")
    for terms, model, n, peer in WORK:
        rows = table(n)
        ours, fit = seconds(partial(fitted, terms, model, rows), 3), fitted(terms, model, rows)
        arm = fit.coefficients(times=[1] if "tv" in terms else None).row(0, named=True)
        peak = peak_megabytes(
            f"from benchmarks.over_time import *; fitted({terms!r}, {model!r}, table({n}))"
        )
        beside = "| | |"
        if peer and (theirs := by_r(peer, rows)):
            apart = abs(arm["estimate"] - theirs[1]) / arm["std_error"]
            beside = f"{peer} | {duration(theirs[0])} | {theirs[0] / ours:.3g} | {apart:.2f}"
        elif peer:
            beside = "skipped: R or its package is absent | | |"
        line = f"| `{terms}` | {model} | {n:,} | {duration(ours)} | {peak} | {beside} |"
        print(line, flush=True)
