"""The MMRM beside R's mmrm and nlme's gls, which are run where R and they are installed."""

import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import header, row, seconds

FORMULA = "y ~ before + arm * visit + us(visit | id)"
GLS_SECONDS = 90  # after which it is stopped
PEERS = {
    "mmrm": f"mmrm::mmrm({FORMULA}, d)",
    "mmrm, Kenward-Roger": (
        f'mmrm::mmrm({FORMULA}, d, method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")'
    ),
    "gls": (
        "nlme::gls(y ~ before + arm * visit, d, nlme::corSymm(form = ~ as.integer(visit) | id), "
        "nlme::varIdent(form = ~ 1 | visit))"
    ),
}
# The best of some runs leaves out the loading of the package.
SCRIPT = """d <- read.csv(commandArgs(TRUE), stringsAsFactors = TRUE); d$id <- factor(d$id)
times <- numeric(); for (run in 1:{runs}) times[run] <- system.time(m <- {call})[["elapsed"]]
cat(min(times), tail(coef(m), 1), tail(sqrt(diag(vcov(m))), 1))"""


def trial(n: int, n_visits: int, holes: float) -> pl.DataFrame:
    """A twentieth of the subjects leave after each visit, and some other visits are missed."""
    rng, steps = np.random.default_rng(0), np.arange(n_visits)
    sds, before, arm = np.linspace(2, 4, n_visits), rng.normal(20, 3, n), np.arange(n) % 2
    covariance = np.outer(sds, sds) * (0.35 + 0.65 * 0.6 ** np.abs(steps - steps[:, None]))
    y = rng.multivariate_normal(-0.2 * steps, covariance, n, method="cholesky")
    y += 0.6 * before[:, None] + 0.3 * np.outer(arm, steps)
    is_seen = (steps < rng.geometric(0.05, (n, 1))) & (rng.random(y.shape) >= holes)
    ids, visits = np.nonzero(is_seen)
    columns = {"id": ids, "before": before[ids], "arm": np.array(["a", "b"])[arm[ids]]}
    return pl.DataFrame(columns | {"visit": [f"v{at:02}" for at in visits], "y": y[is_seen]})


def by_r(peer: str, table: pl.DataFrame) -> list[float] | None:
    """Its seconds, and its last coefficient with that one's error. None where it is absent."""
    if not shutil.which("Rscript"):
        return None
    script = SCRIPT.format(call=PEERS[peer], runs=1 if peer == "gls" else 3)
    with tempfile.TemporaryDirectory() as folder:
        table.write_csv(path := Path(folder) / "trial.csv")
        limit = GLS_SECONDS if peer == "gls" else None
        try:
            command = ["Rscript", "-e", script, path]
            done = subprocess.run(command, capture_output=True, text=True, timeout=limit)
        except subprocess.TimeoutExpired:
            return [GLS_SECONDS]
    return None if done.returncode else list(map(float, done.stdout.split()))


def race(work: str, table: pl.DataFrame, peer: str, target: float, **options: str) -> float | None:
    fit = partial(lb.fit, FORMULA, table, "reml", **options)
    if (found := by_r(peer, table)) is None:
        print(f"| ({work}: R or its {peer} is not installed) | | | | | |")
        return None
    taken, *theirs = found
    if theirs:
        ours = fit().coefficients()["estimate", "std_error"].row(-1)
        assert np.allclose(ours, theirs, rtol=0, atol=0.01 * ours[1]), (ours, theirs)
    row(work, seconds(fit), peer if theirs else f"{peer}, stopped unfinished", taken, target)
    return taken


def run() -> None:
    header()
    work, table = "1,000 subjects and 8 visits, with dropout", trial(1000, 8, 0.0)
    race(work, table, "gls", 20)
    if taken := race(work, table, "mmrm", 1):
        row("The same, Bayesian", seconds(partial(lb.fit, FORMULA, table)), "mmrm", taken)
    race("The same, Kenward-Roger", table, "mmrm, Kenward-Roger", 1, errors="kenward-roger")
    race("500 subjects and 12 visits, with holes too", trial(500, 12, 0.1), "mmrm", 1)
