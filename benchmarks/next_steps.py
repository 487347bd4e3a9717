"""A loop of suggested runs beside random ones, and the time of each call for 1,000 options."""

from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import duration, seconds

Surface = Callable[[np.ndarray, np.ndarray], np.ndarray]
FIRST, RUNS, REPEATS, NOISE = 10, 30, 30, 0.1  # the noise's sd is a share of the surface's range


def bump(x: np.ndarray, z: np.ndarray, at: tuple[float, float], width: float) -> np.ndarray:
    return np.exp(-((x - at[0]) ** 2 + (z - at[1]) ** 2) / (2 * width**2))


SURFACES: dict[str, tuple[Surface, str]] = {
    "A tilted ridge": (
        lambda x, z: -((x - 0.7) ** 2) - (z - 0.4) ** 2 - 1.2 * (x - 0.7) * (z - 0.4),
        "y ~ poly(x, 2) + poly(z, 2) + x:z",
    ),
    "Waves": (lambda x, z: np.sin(7 * x) + x + np.cos(5 * z - 1.5), "y ~ s(x) + s(z)"),
    "Two peaks": (
        lambda x, z: bump(x, z, (0.75, 0.7), 0.2) + 0.7 * bump(x, z, (0.2, 0.3), 0.25),
        "y ~ te(x, z)",
    ),
}


def regret(surface: Surface, formula: str, seed: int, *, suggested: bool) -> float:
    """Of the setting that `best` picks after the last run, as a share of the range."""
    rng, side = np.random.default_rng(seed), np.linspace(0, 1, 21)
    options = pl.DataFrame({"x": side.repeat(21), "z": np.tile(side, 21)})
    heights = surface(*options.to_numpy().T)

    def measured(rows: pl.DataFrame) -> pl.DataFrame:
        noise = NOISE * np.ptp(heights) * rng.normal(size=len(rows))
        return rows["x", "z"].with_columns(y=surface(*rows["x", "z"].to_numpy().T) + noise)

    rows = measured(options[rng.choice(len(options), FIRST, replace=False)])
    while len(rows) < RUNS:
        if suggested:
            new = lb.fit(formula, rows).suggest(options, 2, goal="max")
        else:
            new = options[rng.choice(len(options), 2)]
        rows = pl.concat([rows, measured(new)])
    chosen = lb.fit(formula, rows).best(options)["x", "z"].to_numpy()[0]
    return float((heights.max() - surface(*chosen)) / np.ptp(heights))


def loops() -> None:
    print("| Surface | Formula | Regret, suggested | Regret, random |\n|---|---|---|---|")
    for name, (surface, formula) in SURFACES.items():
        cells = []
        for suggested in True, False:
            each = [regret(surface, formula, s, suggested=suggested) for s in range(REPEATS)]
            cells.append(f"{np.mean(each):.2%} ± {np.std(each) / np.sqrt(REPEATS - 1):.2%}")
        print(f"| {name} | `{formula}` | {' | '.join(cells)} |", flush=True)


def calls() -> None:
    rng = np.random.default_rng(0)
    x, z, site = rng.random(5000), rng.random(5000), rng.integers(0, 1000, 5000)
    eta = SURFACES["Two peaks"][0](x, z) + 0.3 * rng.normal(size=1000)[site]
    data = pl.DataFrame({"x": x, "z": z, "site": site, "y": eta + rng.normal(size=5000)})
    data = data.with_columns(won=pl.Series(eta + rng.logistic(size=5000) > 0))
    points, sites = data["x", "z"][:1000], data.select("site").unique().sort("site")
    print("\n| 1,000 options | best | suggest, 5 rows | plan, 5 sizes |\n|---|---|---|---|")
    for formula, options in (
        ("y ~ te(x, z)", points),
        ("won ~ s(x) + s(z) + (1 | site)", points),
        ("y ~ (1 | site)", sites),
    ):
        model = lb.fit(formula, data)
        each = (
            partial(model.best, options),
            partial(model.suggest, options, 5, goal="max"),
            partial(model.plan, options, [1, 2, 5, 10, 50], options=options, goal="max"),
        )
        shown = formula.replace("|", r"\|")
        print(f"| `{shown}` | {' | '.join(duration(seconds(call)) for call in each)} |", flush=True)


def run() -> None:
    loops()
    calls()
