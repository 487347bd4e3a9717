"""Simulated cohorts in which two causes compete, with their true incidences."""

import numpy as np
import polars as pl

import linbayes as lb

CAUSES = ["death", "relapse"]
SHAPES = np.array([1.5, 0.8])  # of the causes' Weibull hazards
_GRID = np.linspace(0, 1, 801) ** 2


def log_risks(rows):
    """Return each cause's log cumulative hazard at time 1, as (2, rows)."""
    x, treated = np.asarray(rows["x"]), np.asarray(rows["arm"]) == "b"
    return np.array([-0.7 + 0.6 * x - 0.3 * treated, -0.9 - 0.4 * x + 0.5 * treated])


def cohort(n=400, seed=0, frailty=None, late=False, watched=(0.5, 3)):
    """Rows of x, arm and site, which end at t with a status. `frailty` is (2, sites), of logs."""
    rng = np.random.default_rng([seed, 7])
    site = np.arange(n) % (20 if frailty is None else frailty.shape[1])
    rows = {"x": rng.normal(size=n), "arm": rng.choice(["a", "b"], n), "site": site}
    risks = np.exp(log_risks(rows) + (0 if frailty is None else frailty[:, site]))
    start = rng.uniform(0, 0.6, n) * (rng.random(n) < 0.6) * late
    times = (start ** SHAPES[:, None] + rng.exponential(size=(2, n)) / risks) ** (
        1 / SHAPES[:, None]
    )
    ends = np.vstack([times, start + rng.uniform(*watched, n)])
    status = np.array([*CAUSES, "alive"])[ends.argmin(axis=0)]
    return pl.DataFrame({**rows, "start": start, "t": ends.min(axis=0), "status": status})


def chances_from(hazards):
    """Integrate cumulative hazards, (2, ..., times), to each cause's chance and then none's."""
    hazards = hazards - hazards[..., :1]
    total = hazards.sum(axis=0)
    shares = np.diff(hazards) / np.maximum(np.diff(total), 1e-300)
    return np.array([*(shares * -np.diff(np.exp(-total))).sum(axis=-1), np.exp(-total[..., -1])])


def true_chances(logs, time=1.0):
    """Return the chances by a time, for `log_risks` of any shape after the first axis."""
    baselines = (time * _GRID) ** SHAPES[:, None]
    return chances_from(np.exp(logs)[..., None] * baselines.reshape(2, *[1] * (logs.ndim - 1), -1))


def fit(terms, data, model="cox", times="t", **options):
    return lb.fit(f"Surv({times}, status) ~ {terms}", data, model, censored="alive", **options)


def chances(table, time, end="p", causes=CAUSES):
    """Return a prediction's chances, or one end of their intervals, as (causes + 1, rows)."""
    names = [*(f"{end}_{cause}_by_{time}" for cause in causes), f"{end}_after_{time}"]
    return table.select(names).to_numpy().T


def held(table, time, truth):
    return (chances(table, time, "lower") <= truth) & (truth <= chances(table, time, "upper"))
