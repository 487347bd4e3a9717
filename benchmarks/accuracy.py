"""Errors against certified values, long importance sampling and simulation."""

import json
import re
from functools import partial

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import columns, duration, labels, seconds
from tests.references import (
    default_coverage,
    digits,
    family_coverage,
    group_coverage,
    nist_formula,
    noise_coverage,
    posterior_errors,
    reference_rows,
    sampled_posterior,
    simulated_coverage,
    spread_rows,
    treatment_coverage,
    wider_errors,
    wider_fit,
)
from tests.support import AMOUNTS, COUNTS, SHARED

PIMA = ["npreg", "glu", "bp", "skin", "bmi", "ped", "age"]
PROBLEMS = [
    ("pima_tr", "type", PIMA),
    ("mtcars", "am", ["hp", "wt"]),
    ("iris", "Species", ["Sepal.Width"]),
    ("birthwt", "race", ["age", "lwt", "smoke", "bwt"]),
    ("fgl", "type", ["RI", "Na", "Mg", "Al"]),
    ("iris", "Species", ["Sepal.Length", "Sepal.Width", "Petal.Length", "Petal.Width"]),
]


def nist() -> None:
    print("| NIST set | Digits in the coefficients | In their standard errors |\n|---|---|---|")
    for name, case in json.loads((SHARED / "nist" / "certified.json").read_text()).items():
        found = lb.fit(nist_formula(case), SHARED / "nist" / case["file"], "ols").coefficients()
        print(
            f"| {name} | {digits(found['estimate'], case['coef']):.1f} | "
            f"{digits(found['std_error'], case['stderr']):.1f} |"
        )


def posteriors() -> None:
    print(
        "\n| Data, classes, slopes | Method | Mean, in sds | Probability | Log evidence | "
        "The check says |"
    )
    print("|---|---|---|---|---|---|")
    for file, response, predictors in PROBLEMS:
        data = pl.read_csv(SHARED / "real" / f"{file}.csv", infer_schema_length=None)
        x, y = data[predictors].to_numpy(), np.unique(data[response], return_inverse=True)[1]
        truth = sampled_posterior(x, y, 1_000_000)
        # The sample is under the default prior before any widening, which separated classes get.
        prior = lb.Prior({f"x{at}": (0, 2.5 / sd) for at, sd in enumerate(x.std(axis=0))})
        for method in ["auto", "corrected", "laplace"] if y.max() == 1 else ["auto"]:
            model = lb.BayesianLogisticRegression(method=method, prior=prior).fit(x, y)
            mean = np.abs(
                (model.coefficients()["estimate"].to_numpy() - truth.mean) / truth.sd
            ).max()
            proba = np.abs(model.predict_proba(x[spread_rows(x)]) - truth.proba).max()
            print(
                f"| {file}, {y.max() + 1}, {len(predictors)} | {model.stats_['method']} | "
                f"{mean:.3f} | {proba:.4f} | {abs(model.log_evidence_ - truth.log_evidence):.3f} "
                f"| {'trust' if model.check(x, y).reliable else 'do not trust'} |"
            )


def coverage() -> None:
    print("\n| Rows, columns | Through `fit` | Under `shrink` |\n|---|---|---|")
    rng = np.random.default_rng(0)
    for n, p in [(6, 2), (10, 2), (30, 5), (30, 60)]:
        found = default_coverage(n, p, 3000, rng), simulated_coverage(n, p, 3000, rng)
        print(f"| {n}, {p} | {found[0].mean():.1%} | {found[1].mean():.1%} |")
    print("\n| Unrelated columns | Mean estimate of 0.6 | Coverage |\n|---|---|---|")
    for p in (0, 5, 15):
        estimate, covered = treatment_coverage(p, 3000, rng).mean(axis=1)
        print(f"| {p} | {estimate:.3f} | {covered:.1%} |")


def against_nuts() -> None:
    print(
        "\n| Case | Time | Coefficient mean, in sds | Its ends | A row mean's ends | "
        "In a new group | Median group sd |\n|---|---|---|---|---|---|---|"
    )
    for case in json.loads((SHARED / "structured" / "posterior.json").read_text()):
        data = reference_rows(case)
        fit = partial(lb.fit, case["formula"], data, case["model"], errors="classical")
        errors = posterior_errors(case, fit(), data)
        kinds = ("mean", "ends", "row", "new", "sd")
        cells = (f"{errors[kind]:.3f}" if kind in errors else "" for kind in kinds)
        print(f"| {case['id']} | {duration(seconds(fit, 1))} | {' | '.join(cells)} |")


def wider_against_nuts() -> None:
    print("\n| Case | Coefficient mean, in sds | Its ends | Scale | Probability |")
    print("|---|---|---|---|---|")
    for case in json.loads((SHARED / "wider" / "posterior.json").read_text()):
        # These were sampled under other priors than ours, which the tests put in their place.
        if case["model"] == "bayes-hazard" or re.search("ar1|between", case["formula"]):
            continue
        errors = wider_errors(case, *wider_fit(case, errors="classical"))
        kinds = ("mean", "ends", "scale", "p_below")
        cells = (f"{errors[kind]:.4f}" if kind in errors else "" for kind in kinds)
        print(f"| {case['id']} | {' | '.join(cells)} |")


def family_and_group_coverage() -> None:
    print("\n| Design | Model | Coefficients | A new row |\n|---|---|---|---|")
    rng = np.random.default_rng(0)
    for design, simulate, models in [
        ("40 rows", family_coverage, [*COUNTS, *AMOUNTS, "bayes-student"]),
        ("6 groups of 8", group_coverage, ["bayes-linear", "reml"]),
    ]:
        for model in models:
            found = simulate(model, 1000, rng).mean(axis=1)
            print(f"| {design} | `{model}` | {found[0]:.1%} | {found[1]:.1%} |", flush=True)
    thirds = ", ".join(f"{share:.1%}" for share in noise_coverage(300, rng))
    print(f"\nWith noise=, by thirds of x: {thirds}.")


def drift() -> None:
    print("\n| Ten updates | Drift of the means, in sds | Of the sds |\n|---|---|---|")
    for n, classes, by_class in [
        (200, 2, False),
        (2000, 2, False),
        (2000, 3, False),
        (2000, 2, True),
    ]:
        x, z = columns(n, 8)
        y, model = labels(z, classes), lb.BayesianLogisticRegression()
        for rows in np.array_split(np.argsort(y) if by_class else np.arange(n), 10):
            model.partial_fit(x[rows], y[rows], classes=range(classes))
        found, batch = (
            model.coefficients(),
            lb.BayesianLogisticRegression().fit(x, y).coefficients(),
        )
        mean = ((found["estimate"] - batch["estimate"]) / batch["std_error"]).abs().max()
        sd = (found["std_error"] / batch["std_error"] - 1).abs().max()
        print(
            f"| {n:,} x 8, {classes} classes{', sorted by class' * by_class} | {mean:.2f} | "
            f"{sd:.1%} |"
        )


def run() -> None:
    if SHARED.is_dir():
        nist()
        posteriors()
        against_nuts()
        wider_against_nuts()
    coverage()
    family_and_group_coverage()
    drift()
