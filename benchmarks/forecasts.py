"""Forecasts beside statsforecast's AutoETS, on samples of the M3 and tourism competitions."""

import time
from pathlib import Path

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import duration, optional, seconds

SERIES = Path(__file__).resolve().parents[2] / "shared" / "data" / "forecasts" / "series.parquet"
PERIODS = {"monthly": 12, "quarterly": 4, "yearly": 1}
# The priors were chosen on the first, third and so on of each set.
HALVES = {"All": slice(None), "Held out": slice(1, None, 2)}


def scores(ends: np.ndarray, y: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Each series' MASE, MSIS and coverage, from its median and the ends of its 95% interval."""
    median, lower, upper = ends
    interval = upper - lower + 40 * (np.maximum(lower - y, 0) + np.maximum(y - upper, 0))
    by_step = [np.abs(median - y) / units, interval / units, (lower <= y) & (y <= upper)]
    return np.mean(by_step, axis=2).T


def race(rows: pl.DataFrame, period: int, auto_ets: type) -> tuple[list[float], float, float]:
    """Our scores over the peer's and our coverage in each of `HALVES`, and both CPU times."""
    past, later = rows.filter(held=False), rows.filter(held=True)
    series = [part["y"].to_numpy() for part in past.partition_by("series")]
    y = later["y"].to_numpy().reshape(len(series), -1)
    units = np.array([[np.abs(one[period:] - one[:-period]).mean()] for one in series])
    start = time.perf_counter()
    table = lb.forecast(past, "y", time="date", by="series", ahead=y.shape[1])
    middle = time.perf_counter()
    answers = [auto_ets(period).forecast(one, y.shape[1], level=[95]) for one in series]
    end = time.perf_counter()
    ends = table.select("median", "lower", "upper").to_numpy().T.reshape(3, *y.shape)
    peer = np.array([[answer[key] for answer in answers] for key in ("mean", "lo-95", "hi-95")])
    ours, theirs = scores(ends, y, units), scores(peer, y, units)
    figures = []
    for half in HALVES.values():
        figures += [
            *(ours[half].mean(axis=0) / theirs[half].mean(axis=0))[:2],
            ours[half, 2].mean(),
        ]
    return figures, (middle - start) / len(series), (end - middle) / len(series)


def competitions() -> None:
    if not SERIES.exists():
        print("(The series are not in ../shared/data/forecasts.)")
        return
    if (models := optional("statsforecast.models")) is None:
        return
    titles = [f"{half}: {name}" for half in HALVES for name in ("MASE", "MSIS", "coverage")]
    print(f"| Set | {' | '.join(titles)} | A series | AutoETS |\n{'|---' * 9}|")
    every = []
    sets = pl.read_parquet(SERIES).sort("set", "series", "date").partition_by("set", as_dict=True)
    for (name,), rows in sets.items():
        figures, *times = race(rows, PERIODS[name.split("-")[1]], models.AutoETS)
        every.append(figures)
        cells = [*(f"{figure:.3f}" for figure in figures), *map(duration, times)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"| Mean | {' | '.join(f'{figure:.3f}' for figure in np.mean(every, axis=0))} | | |")


def five_years_of_days() -> None:
    rng, t = np.random.default_rng(0), np.arange(1826)
    eta = rng.normal(0, 0.005, len(t)).cumsum() + 0.2 * np.sin(t / 58.13) + 0.2 * (t % 7 > 4)
    rows = {
        "day": np.datetime64("2020-01-01") + t.astype("m8[D]"),
        "amounts": np.exp(5 + eta + rng.normal(0, 0.08, len(t))),
        "counts": rng.poisson(2 * np.exp(eta)),
    }
    lb.forecast(rows, "amounts", time="day", ahead=1, holidays="US")  # which loads the modules
    print("| Five years of days, with two seasons | Time | With holidays |\n|---|---|---|")
    for name in "amounts", "counts":
        times = [
            seconds(
                lambda y=name, h=place: lb.forecast(rows, y, time="day", ahead=28, holidays=h), 1
            )
            for place in (None, "US")
        ]
        print(f"| {name} | {' | '.join(map(duration, times))} |", flush=True)


def run() -> None:
    five_years_of_days()
    print()
    competitions()
