"""Two competing causes on 200,000 rows, with incidences for 1,000, beside R's coxph and survfit.

R takes its quickest route: a fit for each cause, whose curves are combined by hand. Its multi-state
survfit takes minutes. Times are whole days, since R keeps a point for each row and distinct time.
It gives no intervals, which linbayes does.
"""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import header, row, seconds

N_ROWS, N_PREDICTED, TIME = 200_000, 1000, 1825


def cohort() -> pl.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N_ROWS, 5))
    risks = np.exp(np.array([[0.5, 0.3, 0, -0.2, 0.1], [-0.3, 0, 0.4, 0.2, 0.1]]) @ x.T)
    times = 3000 * (rng.exponential(size=risks.shape) / risks) ** (1 / np.array([[1.4], [0.9]]))
    ends = np.vstack([times, rng.uniform(700, 3650, N_ROWS)])
    status = np.array(["death", "relapse", "alive"])[ends.argmin(axis=0)]
    columns = {f"x{at}": column for at, column in enumerate(x.T)}
    return pl.DataFrame({"days": np.ceil(ends.min(axis=0)), "status": status, **columns})


def incidences(rows: pl.DataFrame, model: str) -> np.ndarray:
    fitted = lb.fit("Surv(days, status) ~ x0 + x1 + x2 + x3 + x4", rows, model, censored="alive")
    return fitted.predict(rows[:N_PREDICTED], times=[TIME])[f"p_death_by_{TIME}"].to_numpy()


def by_r(rows: pl.DataFrame) -> np.ndarray | None:
    """Its seconds, and then its incidences. None where R or its package is absent."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        rows.write_csv(path := Path(folder) / "rows.csv")
        command = ["Rscript", Path(__file__).with_suffix(".R"), path]
        done = subprocess.run(command, capture_output=True, text=True)
    return None if done.returncode else np.array(done.stdout.split(), float)


def run() -> None:
    rows = cohort()
    if (theirs := by_r(rows)) is None:
        print("Skipped: R or its survival package is absent.")
        return
    header()
    for model, target in ("cox", 3), ("bayes-hazard", None):
        apart = np.abs(incidences(rows, model) - theirs[1:]).max()
        work = f"`{model}`, whose incidences are within {apart:.1g} of R's"
        row(work, seconds(partial(incidences, rows, model), 5), "coxph, survfit", theirs[0], target)
