"""The demonstration: intervals from real data, and a decision from simulated data."""

from __future__ import annotations

from importlib.resources import as_file, files

import click
import numpy as np
import polars as pl

import linbayes as lb
from linbayes.display.evaluation import describe_evaluation
from linbayes.display.summary import Table


def _patients(n: int, rng: np.random.Generator) -> pl.DataFrame:
    age, marker = rng.integers(30, 80, n), rng.normal(5, 1.5, n).round(1)
    ill = rng.logistic(size=n) < -1.8 + 0.05 * (age - 55) + 1.1 * (marker - 5)
    return pl.DataFrame({"age": age, "marker": marker, "status": np.where(ill, "ill", "healthy")})


def _show(title: str, frame: pl.DataFrame) -> None:
    click.echo(f"\n{Table(title, frame.to_dict(as_series=False)).text()}")


def run_demo() -> None:
    click.echo("1. How much bamboo (kg) does a giant panda eat in a night?\n")
    with as_file(files("linbayes") / "data" / "bamboo.csv") as path:
        model = lb.fit("intake ~ sex + age + month + I(month > 6)", path)
    click.echo(model.summary())
    pandas = {"sex": ["female", "male"], "age": [10.5, 13.5], "month": [2, 11]}
    predicted = model.predict(pandas, keep=list(pandas))
    _show("Predictions, with 95% intervals", predicted.drop("mean_lower", "mean_upper"))

    click.echo("\n\n2. Who should be treated? (Simulated patients.)\n")
    rng = np.random.default_rng(2)
    model = lb.fit("status ~ age + marker", _patients(300, rng))
    click.echo(model.summary())
    costs = {
        "healthy": {"discharge": 0, "retest": 1, "treat": 4},
        "ill": {"discharge": 20, "retest": 5, "treat": 1},
    }
    _show("The loss", pl.DataFrame([{"true class": label, **row} for label, row in costs.items()]))
    new = {"age": [35, 55, 70], "marker": [3.2, 5.1, 6.8]}
    decided = model.predict(new, 0.95, loss=lb.Loss(costs), keep=list(new))
    _show(
        "The action of least risk",
        decided.select(*new, "p_ill", "lower_ill", "upper_ill", "action", "risk"),
    )
    scores = describe_evaluation(model.evaluate(_patients(2000, rng), lb.Loss(costs)), ())
    click.echo(f"\n{next(table for table in scores.tables if 'loss' in table.title).text()}")
    click.echo('\nNext, on your own data:  linbayes fit data.csv "y ~ x1 + x2" -o model.json')
