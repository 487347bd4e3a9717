"""Curves: one assay beside SciPy's curve_fit, and 200 subjects beside R's nlme."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from scipy.optimize import curve_fit

import linbayes as lb
from benchmarks.harness import header, row, seconds

ABSORPTION = (
    "level ~ 4.5 * exp(lke + lka - lcl) / (exp(lka) - exp(lke))"
    " * (exp(-exp(lke) * t) - exp(-exp(lka) * t))"
)
# nlme is fastest by maximum likelihood, with exact derivatives and no errors for its variances.
NLME = f"""library(nlme)
    rows <- read.csv(commandArgs(TRUE)[1])
    curve <- deriv({ABSORPTION}, c("lke", "lka", "lcl"), function(t, lke, lka, lcl) NULL)
    fit <- function() nlme(level ~ curve(t, lke, lka, lcl), rows, fixed = lke + lka + lcl ~ 1,
        random = pdDiag(lka + lcl ~ 1), groups = ~subject, start = c(-2.5, 0.5, -3),
        control = list(apVar = FALSE))
    cat(min(replicate(5, system.time(fit())[["elapsed"]])), fixef(fit()))"""


def hill(dose: np.ndarray, bottom: float, top: float, ed50: float, slope: float) -> np.ndarray:
    return bottom + (top - bottom) / (1 + (ed50 / dose) ** slope)


def one_assay() -> None:
    truth, dose = (10, 100, 20, 1.2), np.repeat(3.0 ** np.arange(7), 3)
    y = hill(dose, *truth) + np.random.default_rng(1).normal(0, 4, len(dose))
    peer = partial(curve_fit, hill, dose, y, truth)
    fit = partial(lb.fit, "y ~ hill(dose)", {"dose": dose, "y": y})
    assert np.allclose(fit("ols").coefficients()["estimate"], peer()[0], rtol=1e-4)
    theirs = seconds(peer)
    for model, most in (("ols", 30), ("bayes-linear", 300)):
        ours = seconds(partial(fit, model))
        row(f"21 wells, `{model}`", ours, "curve_fit, from the truth", theirs, 1 / most)


def subjects(n: int = 200) -> pl.DataFrame:
    rng, t = np.random.default_rng(0), np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
    ke, (ka, clearance) = np.exp(-2.45), np.exp(rng.normal([0.45, -3.2], [0.5, 0.2], (n, 1, 2))).T
    ka, clearance = ka.T, clearance.T
    mean = 4.5 * ke * ka / clearance / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))
    level = rng.normal(mean, 0.7).ravel()
    return pl.DataFrame(
        {"subject": np.repeat(range(n), len(t)), "t": np.tile(t, n), "level": level}
    )


def many_subjects() -> None:
    if not shutil.which("Rscript"):
        print("| (R is not installed) | | | | | |")
        return
    rows, start = subjects(), {"lke": -2.5, "lka": 0.5, "lcl": -3}
    with tempfile.TemporaryDirectory() as folder:
        rows.write_csv(path := Path(folder) / "rows.csv")
        command = ["Rscript", "-e", NLME, str(path)]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    theirs, lke, *_ = map(float, done.stdout.split())
    parameters = dict.fromkeys(("lka", "lcl"), "~ (1 | subject)")
    fit = partial(lb.fit, ABSORPTION, rows, "reml", start=start, parameters=parameters)
    assert abs(fit().coefficients()["estimate"][0] - lke) < 1e-3
    row("200 subjects, two varying parameters, `reml`", seconds(fit), "nlme", theirs, 5)


def run() -> None:
    header()
    one_assay()
    many_subjects()
