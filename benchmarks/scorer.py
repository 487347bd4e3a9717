"""The time that a scorer takes for one row, beside `predict`, for models of ten terms."""

import numpy as np
import polars as pl
from scipy.special import expit

import linbayes as lb
from benchmarks.harness import seconds

ROWS, CALLS = 3000, 1000
TARGET = 20  # microseconds

MIXED = (
    "ill ~ s(x0) + s(skewed0) + fill(holed) + isna(holed) + log(skewed1) + x1:x2 + poly(x3, 3)"
    " + region + month(day) + (1 | shop)"
)
FORMULAS = {
    "Ten numbers": "y ~ " + " + ".join(f"x{at}" for at in range(10)),
    "Ten smooths": "y ~ " + " + ".join(f"s(x{at})" for at in range(10)),
    "Ten smooths of skewed columns": "y ~ " + " + ".join(f"s(skewed{at})" for at in range(10)),
    "Logistic, with every kind of column": MIXED,
}


def table(n: int, seed: int, first_shop: int = 0) -> pl.DataFrame:
    rng = np.random.default_rng(seed)
    x, skewed = rng.uniform(-2, 2, (10, n)), rng.lognormal(0, 1.5, (10, n))
    shop = first_shop + rng.integers(0, 200, n)
    eta = np.sin(x).sum(axis=0) / 2 + np.log(skewed).sum(axis=0) / 8 + np.sin(shop)
    columns = {f"x{at}": values for at, values in enumerate(x)}
    columns |= {f"skewed{at}": values for at, values in enumerate(skewed)}
    columns |= {
        "holed": np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
        "region": rng.choice(["north", "south", "east", "west"], n),
        "day": np.datetime64("2020-01-01") + rng.integers(0, 1000, n).astype("m8[D]"),
        "shop": shop,
        "y": eta + rng.normal(size=n),
        "ill": rng.random(n) < expit(eta),
    }
    return pl.DataFrame(columns, nan_to_null=True)


def report(name: str, model: lb.Model, rows: list[dict[str, object]]) -> None:
    score = model.scorer()
    each = 1e6 * seconds(lambda: list(map(score, rows)), 0.3) / len(rows)
    of_predict = 1e6 * seconds(lambda: model.predict(rows[0]), 0.2)
    size = len(model.to_sql("postgres")) / 1000
    verdict = "" if each < TARGET else " (missed)"
    print(f"| {name} | {each:.1f} µs{verdict} | {of_predict:,.0f} µs | {size:.0f} kB |", flush=True)


def run() -> None:
    print("| Model | Scorer | `predict` of one row | SQL |\n|---|---|---|---|")
    data, rows = table(ROWS, 0), table(CALLS, 1).to_dicts()
    for name, formula in FORMULAS.items():
        report(name, model := lb.fit(formula, data), rows)
    report("The same, in a new group", model, table(CALLS, 1, first_shop=1000).to_dicts())
