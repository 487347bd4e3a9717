"""Work for each route through the engine, in calls that every release since 0.3.0 takes."""

import subprocess
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
import polars as pl

import linbayes as lb
from benchmarks import multilevel, scales
from benchmarks.harness import columns, labels, response
from tests.support import wide_table

Work = Callable[[], Any]

SMALL_FITS = [
    ("ols", "y ~ a + b + g", {}),
    ("bayes-linear", "y ~ a + b + g", {}),
    ("reml", "y ~ a + (1 + a | h)", {}),
    ("reml", "y ~ a + (1 | h)", {"noise": "~ b"}),
    ("bayes-linear", "y ~ s(a) + (1 | h)", {}),
    ("bayes-linear", "y ~ a + ar1(t)", {}),
    ("logistic", "c ~ a + b + g", {}),
    ("logistic", "c ~ a + (1 | h)", {}),
    ("bayes-logistic", "c ~ a + b + g", {}),
    ("bayes-logistic", "k ~ a + b + g", {}),
    ("bayes-logistic", "c ~ s(a) + (1 | h)", {}),
    ("bayes-ordinal", "r ~ a + b + g", {}),
    ("negbin", "o ~ a + b + g", {}),
    ("poisson", "m ~ s(a) + s(b) + (1 + a | h)", {}),
    ("bayes-poisson", "m ~ a + ar1(t)", {}),
    ("negbin", "oz ~ a + (1 | h)", {"zeros": "~ b", "noise": "~ b"}),
    ("bayes-gamma", "vz ~ a", {"hurdle": "~ b"}),
    ("cox", "Surv(u, e) ~ a + b + g", {}),
    ("bayes-hazard", "Surv(u, e) ~ a + b + g", {}),
]
ASKED_OF = [
    ("ols", "y ~ a + b + g"),
    ("bayes-logistic", "c ~ a + b + g"),
    ("bayes-poisson", "m ~ s(a) + (1 | h)"),
    ("bayes-ordinal", "r ~ a + b + g"),
]
FRAMES: dict[str, Callable[[Any], Any]] = {"a dict": dict, "pandas": pd.DataFrame}
LARGE_ESTIMATORS = {
    "LinearRegression": response,
    "Lasso": response,
    "BayesianLinearRegression": response,
    "PoissonRegression": lambda z: np.random.default_rng(1).poisson(np.exp(z[:, 0] / 2)),
    "LogisticRegression": labels,
    "BayesianLogisticRegression": labels,
    "GaussianClassifier": partial(labels, classes=5),
}


def _table(n_rows: int = 500) -> pl.DataFrame:
    return wide_table(n_rows).with_columns(t=np.arange(n_rows))


def _start_up() -> Work:
    bamboo = str(files("linbayes") / "data" / "bamboo.csv")
    command = [sys.executable, "-m", "linbayes", "fit", bamboo, "intake ~ sex + age + month"]
    return partial(subprocess.run, command, check=True, capture_output=True)


def _small_fit(model: str, formula: str, options: dict[str, str]) -> Work:
    return partial(lb.fit, formula, _table(), model, **options)


def _prediction(model: str, formula: str, n_rows: int, **options: float) -> Work:
    return partial(lb.fit(formula, _table(), model).predict, _table(30_000)[:n_rows], **options)


def _one_row(model: str, formula: str, kind: str) -> Work:
    row = _table()[:1].select("a", "b", "g", "h").to_dict(as_series=False)
    return partial(lb.fit(formula, _table(), model).predict, FRAMES[kind](row))


def _effect(model: str, formula: str) -> Work:
    return partial(lb.fit(formula, _table(), model).effects, "a", _table())


def _estimator(name: str, n_rows: int, n_columns: int) -> Work:
    x, standardised = columns(n_rows, n_columns)
    return partial(getattr(lb, name)().fit, x, LARGE_ESTIMATORS[name](standardised))


def _many_hyperparameters(name: str) -> Work:
    return partial(scales.fitted, name, scales.workloads().table(name))


def _multilevel(name: str, model: str) -> Work:
    workloads = multilevel.workloads()
    return partial(lb.fit, workloads.FORMULAS[name], workloads.table(name), model)


def _all_work() -> dict[str, Callable[[], Work]]:
    """Return, by name, a function that makes the data and returns the call to time."""
    work: dict[str, Callable[[], Work]] = {"start-up: `linbayes fit`, 48 rows": _start_up}
    for model, formula, options in SMALL_FITS:
        shown = ", ".join([model, formula.replace("|", "\\|"), *options])
        work[f"small: {shown}"] = partial(_small_fit, model, formula, options)
    for model, formula in ASKED_OF:
        work[f"question: {model}, one row"] = partial(_prediction, model, formula, 1)
        for kind in FRAMES:
            work[f"question: {model}, one row, {kind}"] = partial(_one_row, model, formula, kind)
        work[f"question: {model}, 3,000 intervals"] = partial(
            _prediction, model, formula, 3000, level=0.95
        )
        work[f"question: {model}, an effect"] = partial(_effect, model, formula)
    for name in LARGE_ESTIMATORS:
        work[f"estimator: {name}, 200 x 8"] = partial(_estimator, name, 200, 8)
        work[f"estimator: {name}, 200,000 x 50"] = partial(_estimator, name, 200_000, 50)
    if scales.FOLDER.is_dir():
        for name in "slopes", "crossed", "smooths":
            work[f"large: {name}, reml"] = partial(_multilevel, name, "reml")
            work[f"large: {name}, bayes-linear"] = partial(_multilevel, name, "bayes-linear")
        work["large: binary"] = partial(_multilevel, "binary", "bayes-logistic")
        for name in scales.workloads().WORK:
            work[f"large: {name}"] = partial(_many_hyperparameters, name)
    return work


WORK = _all_work()


@lru_cache(maxsize=1)
def prepared(name: str) -> Work:
    return WORK[name]()
