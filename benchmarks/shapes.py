"""Shapes beside the usual ones: many levels, many classes, rare events and wide products."""

from contextlib import suppress
from functools import partial

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import (
    columns,
    duration,
    fastest,
    header,
    labels,
    optional,
    peak_megabytes,
    row,
    seconds,
)
from benchmarks.multilevel import FOLDER, workloads


def within(work: str, ours: float, beside: str, theirs: float, most: float) -> None:
    ratio = ours / theirs
    verdict = f"{most:g}" + " (missed)" * (ratio > most)
    cells = work, duration(ours), beside, duration(theirs), f"{ratio:.3g}", verdict
    print(f"| {' | '.join(cells)} |", flush=True)


def levels_table() -> pl.DataFrame:
    table = workloads().table("levels")
    chance = np.random.default_rng(1).logistic(size=len(table))
    return table.with_columns(event=pl.col("y") > chance)


def levels_beside_pyfixest(table: pl.DataFrame) -> None:
    formula = workloads().FORMULAS["levels"]

    def ours() -> pl.DataFrame:
        return lb.fit(formula, table, "ols").coefficients()

    if not (pyfixest := optional("pyfixest")):
        return
    frame, expected = table.to_pandas().astype({"g": "category"}), ours()[1:6]

    def theirs(**options: object) -> object:
        return pyfixest.feols(formula.replace("+ g", "| g"), frame, vcov="iid", **options).tidy()

    def agrees(found: object) -> bool:
        both = found[["Estimate", "Std. Error"]], expected["estimate", "std_error"]
        return np.allclose(*both, rtol=1e-6, atol=0)

    lean = partial(theirs, lean=True, copy_data=False, store_data=False, fixef_rm="none")
    theirs()  # the first call compiles
    found = fastest({"pyfixest": [theirs], "pyfixest, lean": [lean]}, agrees)
    row("3,000 levels, `ols` with standard errors", seconds(ours), *found, 1)


def many_classes() -> tuple[np.ndarray, np.ndarray]:
    z = columns(5000, 3)[1]
    return z, labels(z, 200)


def classes_beside_scikit_learn() -> None:
    from benchmarks.logistic import race, scikit_learn

    peers = scikit_learn("lbfgs") | scikit_learn("newton-cg") | scikit_learn("newton-cholesky")
    race("Logistic, 200 classes, 5,000 x 3", *many_classes(), peers, 1)


def levels_beside_least_squares(table: pl.DataFrame) -> None:
    formula = workloads().FORMULAS["levels"]

    def timed(formula: str, model: str) -> float:
        return seconds(lambda: lb.fit(formula, table, model).coefficients())

    ols = timed(formula, "ols")
    within("3,000 levels, `bayes-linear`", timed(formula, "bayes-linear"), "`ols`", ols, 3)
    taken = timed(formula.replace("y", "event"), "bayes-logistic")
    within("3,000 levels, `bayes-logistic`", taken, "`ols`", ols, 15)


def rare_events() -> None:
    for width in (3, 10):
        x, z = columns(100_000, width)
        fit, y = lb.BayesianLogisticRegression().fit, labels(z)
        balanced = seconds(partial(fit, x, y))
        rare = (np.isin(np.arange(len(y)), np.flatnonzero(y)[:count]) for count in (1, 2, 5))
        worst = max(seconds(partial(fit, x, each)) for each in rare)
        work = f"`bayes-logistic`, 100,000 x {width}, the worst of 1, 2 and 5 positives"
        within(work, worst, "balanced", balanced, 5)


def prediction_with_levels() -> None:
    rng = np.random.default_rng(0)
    for n_rows in (2000, 100_000):
        g, x = rng.integers(100, size=n_rows), rng.normal(size=n_rows)
        y = rng.normal(size=100)[g] + x + rng.normal(size=n_rows)
        table = pl.DataFrame({"g": g.astype(str), "x": x, "y": y})
        new = table.sample(100_000, with_replacement=True, seed=0)
        ols, bayes = (
            seconds(partial(lb.fit("y ~ x + g", table, model).predict, new))
            for model in ("ols", "bayes-linear")
        )
        work = f"`bayes-linear` prediction, 100 levels, fitted to {n_rows:,} rows"
        within(work, bayes, "`ols`", ols, 3)


def prediction_of_classes() -> None:
    from tests.references import averaged_softmax

    for n_rows in (200, 2000):
        x, z = columns(n_rows, 8)
        model = lb.BayesianLogisticRegression().fit(x, labels(z, 5))
        new = np.resize(x, (20_000, 8))
        each = seconds(partial(model.predict_proba, new)) / len(new)
        error = np.abs(model.predict_proba(x[:200]) - averaged_softmax(model, x[:200])).max()
        print(
            f"- `bayes-logistic` prediction, 5 classes, fitted to {n_rows:,} rows: "
            f"{1e6 * each:.1f} µs a row, with a worst error of {error:.1e}."
        )


def crossed_categories() -> None:
    rng = np.random.default_rng(0)
    a, b = (rng.permutation(np.arange(300) % 95).astype(str) for _ in "ab")
    for model in ("ols", "bayes-linear", "bayes-logistic"):
        y = rng.integers(2, size=300) if model == "bayes-logistic" else rng.normal(size=300)
        with suppress(lb.InputError):
            str(lb.fit("y ~ a * b", {"a": a, "b": b, "y": y}, model).summary())


def fit_many_classes() -> None:
    lb.LogisticRegression().fit(*many_classes())


def wide_densities() -> None:
    x = np.random.default_rng(0).normal(size=(60, 5000))
    for covariance in ("auto", "shared", "full"):
        lb.GaussianClassifier(covariance=covariance).fit(x, np.arange(60) % 3).predict_proba(x)


def product_of_bases() -> None:
    a, b, noise = np.random.default_rng(0).uniform(size=(3, 2000))
    table = {"a": a, "b": b, "y": np.sin(6 * a * b) + noise}
    for size in (12, 20, 30):
        str(lb.fit(f"y ~ gauss(a, {size}) * gauss(b, {size})", table).summary())


def memory() -> None:
    print("\n| Work | Peak memory (at most 500 MB) |\n|---|---|")
    for work, function in [
        ("`a * b`, 95 levels each, 300 rows", crossed_categories),
        ("Logistic, 200 classes", fit_many_classes),
        ("Gaussian classifiers, 60 x 5,000", wide_densities),
        (
            "The summary of `gauss(a, k) * gauss(b, k)`, the worst of k = 12, 20 and 30",
            product_of_bases,
        ),
    ]:
        code = f"from benchmarks import shapes; shapes.{function.__name__}()"
        print(f"| {work} | {peak_megabytes(code)} |", flush=True)


def run() -> None:
    table = levels_table() if FOLDER.is_dir() else None
    header()
    if table is not None:
        levels_beside_pyfixest(table)
    classes_beside_scikit_learn()
    print("\n| Work | Time | Beside our own | Its time | Ratio | At most |")
    print("|---|---|---|---|---|---|")
    if table is not None:
        levels_beside_least_squares(table)
    rare_events()
    prediction_with_levels()
    print()
    prediction_of_classes()
    memory()
