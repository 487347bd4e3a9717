"""`search` beside a tuned LightGBM on public tables, and its time on wide and long ones."""

import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import linbayes as lb
from benchmarks.harness import duration, optional
from tests.support import SHARED


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def error(y: pd.Series, predicted: np.ndarray) -> float:
    """Log loss for two classes, and otherwise the root mean squared error."""
    if set(y) == {0, 1}:
        return float(-np.mean(np.log(np.where(y == 1, predicted, 1 - predicted))))
    return float(np.sqrt(np.mean((predicted - y) ** 2)))


def boosted(lightgbm: Any, data: pd.DataFrame, held: pd.Series) -> np.ndarray:
    """LightGBM, with its leaves and rounds chosen in five folds."""
    x = data.drop(columns="y")
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude=["number", "bool"]), "category"))
    settings = {"learning_rate": 0.03, "feature_fraction": 0.7, "min_data_in_leaf": 10}
    settings |= {"objective": "binary" if set(data["y"]) == {0, 1} else "l2", "verbose": -1}
    rows, tried = partial(lightgbm.Dataset, x[~held], data["y"][~held]), []
    for leaves in 4, 12, 31:
        stop = [lightgbm.early_stopping(50, verbose=False)]
        chosen = settings | {"num_leaves": leaves}
        scores = lightgbm.cv(chosen, rows(), 3000, nfold=5, stratified=False, callbacks=stop)
        losses = next(values for name, values in scores.items() if name.endswith("mean"))
        tried.append((losses[-1], leaves, len(losses)))
    _, leaves, rounds = min(tried)
    return lightgbm.train(settings | {"num_leaves": leaves}, rows(), rounds).predict(x[held])


def searched(data: pd.DataFrame, held: pd.Series) -> pd.DataFrame:
    return lb.search("y ~ .", data[~held]).predict(data[held])


def public_tables(lightgbm: Any) -> None:
    print("| Table | Error | Over LightGBM's | Covered | Time | LightGBM's |")
    print("|---|---|---|---|---|---|")
    ratios, times = [], []
    for file in sorted((SHARED / "tables").glob("*.parquet")):
        data = pd.read_parquet(file)
        held = data.pop("held")
        table, ours = timed(partial(searched, data, held))
        predicted, theirs = timed(partial(boosted, lightgbm, data, held))
        y = data["y"][held]
        own = error(y, table["p_1" if "p_1" in table else "mean"].to_numpy())
        ratios.append(own / error(y, predicted))
        times.append((ours, theirs))
        covered = (
            f"{y.between(table['lower'], table['upper']).mean():.1%}" if "mean" in table else ""
        )
        print(
            f"| {file.stem} | {own:.4g} | {ratios[-1]:.3f} | {covered} | {duration(ours)} | "
            f"{duration(theirs)} |",
            flush=True,
        )
    totals = " | ".join(map(duration, np.sum(times, axis=0)))
    print(f"| All | | {np.exp(np.mean(np.log(ratios))):.3f} | | {totals} |\n")


def simulated(n_rows: int, n_columns: int, classes: bool) -> pd.DataFrame:
    """A third of the columns bend, a third are lines, and the rest but a category are noise."""
    rng, third = np.random.default_rng(0), n_columns // 3
    x, g = rng.normal(size=(n_columns - 1, n_rows)), rng.integers(8, size=n_rows)
    eta = sum(np.sin(2 * x[at]) / 2 + x[third + at] / 4 for at in range(third))
    eta += x[0] * x[1] / 2 + x[2] * (g == 1) + g % 3 / 2
    x[3:9, rng.random(n_rows) < 0.1] = np.nan
    y = rng.logistic(size=n_rows) < eta if classes else eta + rng.normal(size=n_rows)
    frame = pd.DataFrame(x.T, columns=[f"x{at}" for at in range(len(x))], copy=False)
    return frame.assign(g=pd.Categorical.from_codes(g, list("abcdefgh")), y=y)


def sizes() -> None:
    print("| Rows | Columns | Response | Time | Target | Peak memory so far |")
    print("|---|---|---|---|---|---|")
    for n_rows, n_columns, target in (3000, 80, 10), (1_000_000, 30, 120):
        for classes in False, True:
            _, taken = timed(partial(lb.search, "y ~ .", simulated(n_rows, n_columns, classes)))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts in kB
            print(
                f"| {n_rows:,} | {n_columns} | {'Two classes' if classes else 'A measurement'} | "
                f"{duration(taken)} | {target} s | {peak:.1f} GB |",
                flush=True,
            )


def run() -> None:
    if (lightgbm := optional("lightgbm")) and (SHARED / "tables").is_dir():
        public_tables(lightgbm)
    sizes()
