"""The demonstration: intervals and an amount from real data, and an action from simulated data."""

from __future__ import annotations

import warnings
from importlib.resources import as_file, files
from pathlib import Path

import click
import numpy as np
import polars as pl

import linbayes as lb
from linbayes.display.evaluation import describe_evaluation
from linbayes.display.summary import Table
from linbayes.io.write import check_output, replacing

_BAMBOO = files("linbayes") / "data" / "bamboo.csv"
_LOSS = {
    "healthy": {"discharge": 0, "retest": 1, "treat": 4},
    "ill": {"discharge": 20, "retest": 5, "treat": 1},
}
_NEW = {"patient": ["A", "B", "C"], "age": [35, 55, 70], "marker": [3.2, 5.1, 6.8]}


def _patients(n: int, seed: int) -> pl.DataFrame:
    """Simulate `n` patients, whose log odds of being ill rise with their age and marker."""
    rng = np.random.default_rng(seed)
    age, marker = rng.integers(30, 80, n), rng.normal(5, 1.5, n).round(1)
    ill = rng.logistic(size=n) < -1.8 + 0.05 * (age - 55) + 1.1 * (marker - 5)
    return pl.DataFrame({"age": age, "marker": marker, "status": np.where(ill, "ill", "healthy")})


def _loss_table() -> pl.DataFrame:
    return pl.DataFrame([{"true class": label, **row} for label, row in _LOSS.items()])


def _show(title: str, frame: pl.DataFrame) -> None:
    click.echo(f"\n{Table(title, frame.to_dict(as_series=False)).text()}")


def save_data(folder: str) -> list[str]:
    """Write the examples' files to a folder, and return their names.

    Nothing is written if a file of one of those names is there with other content.
    """
    tables = {
        "patients.csv": _patients(300, 2),
        "new.csv": pl.DataFrame(_NEW),
        "loss.csv": _loss_table(),
    }
    contents = {"bamboo.csv": _BAMBOO.read_bytes()}
    contents |= {name: table.write_csv().encode() for name, table in tables.items()}
    for name, content in contents.items():
        path = Path(folder, name)
        check_output(path, ())
        if path.exists() and path.read_bytes() != content:
            raise lb.InputError(f'"{path}" already exists. Choose another folder.')
    for name, content in contents.items():
        with replacing(Path(folder, name)) as file:
            file.write(content)
    return list(contents)


def _predict_intake() -> None:
    """Print the first example: a gamma regression, and its prediction intervals."""
    click.echo("1. How much bamboo (kg) does a giant panda eat in a night?\n")
    with as_file(_BAMBOO) as path:
        model = lb.fit("intake ~ sex + age + month + I(month > 6)", path, "bayes-gamma")
    click.echo(model.summary())
    animals = {"sex": ["female", "male"], "age": [10.5, 13.5], "month": [2, 11]}
    predicted = model.predict(animals, keep=list(animals))
    _show("Predictions, with 95% intervals", predicted.drop("mean_lower", "mean_upper"))


def _treat_patients() -> None:
    """Print the second example: a logistic regression, and each patient's action of least risk."""
    click.echo("\n\n2. Who should be treated? (Simulated patients.)\n")
    model = lb.fit("status ~ age + marker", _patients(300, 2))
    click.echo(model.summary())
    _show("The loss", _loss_table())
    decided = model.predict(_NEW, level=0.95, loss=_LOSS, keep=list(_NEW))
    _show(
        "The action of least risk",
        decided.select(*_NEW, "p_ill", "lower_ill", "upper_ill", "action", "risk"),
    )
    scores = describe_evaluation(model.evaluate(_patients(2000, 3), _LOSS))
    realised_loss = next(table for table in scores.tables if "loss" in table.title)
    click.echo(f"\n{realised_loss.text()}")


def _order_bamboo() -> None:
    """Print the third example: a mixed model, and the amount of least risk for a new group."""
    click.echo("\n\n3. How much bamboo should be ordered for a panda that we have never fed?\n")
    with as_file(_BAMBOO) as path:
        model = lb.fit("log(intake) ~ s(month) + (1 | panda)", path)
    click.echo(model.summary())
    animals = {"panda": ["Lili", "new"] * 2, "month": [6, 6, 9, 9]}
    with warnings.catch_warnings(action="ignore", category=lb.DataWarning):  # that one is new
        loss = lb.UnitLoss(under=5, over=1)
        orders = model.predict(animals, loss=loss, units="original", keep=list(animals))
    _show(
        "The order (action) in kg, if a kg too few costs 5 and a kg too many costs 1",
        orders.select("panda", "month", "mean", "lower", "upper", "action", "risk"),
    )


def run_demo() -> None:
    """Print the three examples in turn."""
    _predict_intake()
    _treat_patients()
    _order_bamboo()
    click.echo("\nTo try the other commands on this data: linbayes demo --save .")
