"""A seeded sweep over families, terms and options on 200 rows, which looks for slow corners.

`python -m benchmarks.sweep COUNT SEED` takes another sample of the combinations.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

import linbayes as lb
from benchmarks.harness import duration
from linbayes.core.methods.registry import MODELS

ROWS = 200
MOST_FOR_A_FIT, MOST_FOR_A_REPORT = 5.0, 10.0  # seconds

# By family: its response, and the estimators' names without "Regression".
FAMILIES = {
    "linear": ("number", "BayesianLinear"),
    "reml": ("number", "Linear"),
    "student": ("number", "BayesianStudent"),
    "tobit": ("between(low, high)", ""),
    "poisson": ("count", "Poisson"),
    "negbin": ("count", "NegativeBinomial"),
    "gamma": ("amount", "Gamma"),
    "lognormal": ("amount", ""),
    "tweedie": ("claims", "Tweedie"),
    "beta": ("share", "Beta"),
    "weibull": ("Surv(amount, event)", ""),
    "hazard": ("Surv(amount, event)", ""),
    "logistic": ("event", "Logistic"),
    "classes": ("kind", "Logistic"),
    "ordinal": ("rating", "Ordinal"),
}
TERMS = (
    "a + b + c + f",
    "a * f + poly(b, 3)",
    "a + (1 | g)",
    "a + (1 + a | g)",
    "a + (1 | g) + (1 | h)",
    "s(a) + b",
    "s(a) + s(b) + s(c) + (1 | g)",
    "s(a, by=f)",
    "te(a, b)",
    "a + ar1(t)",
    "a + ar1(t) + (1 | g)",
)
OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {},
    {"noise": "~ b"},
    {"noise": "~ s(b)"},
    {"noise": "~ (1 | g)"},
    {"zeros": "~ b"},
    {"zeros": "~ b", "noise": "~ c"},
    {"hurdle": "~ b + (1 | g)"},
    {"impute": True},
    {"cluster": "h"},
)
ODDITIES = ("", "", "", "no effects", "few values")


@dataclass(frozen=True)
class Case:
    """A model, and the seed and any oddity of its table."""

    family: str
    model: str
    terms: str
    options: dict[str, Any]
    oddity: str
    seed: int

    @property
    def formula(self) -> str:
        return f"{FAMILIES[self.family][0]} ~ {self.terms}"

    def __str__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        oddity = f" ({self.oddity})" if self.oddity else ""
        return f"`{self.formula}`, `{self.model}{options}`{oddity}".replace("|", "\\|")

    def table(self) -> pl.DataFrame:
        """Draw every kind of response, from effects that most of the formulas partly lack."""
        rng = np.random.default_rng(self.seed)
        a, b, c, noise = rng.normal(size=(4, ROWS))
        f, g, h = (rng.integers(count, size=ROWS) for count in (3, 12, 25))
        path = np.convolve(rng.normal(0, 0.2, ROWS), 0.8 ** np.arange(30))[:ROWS]
        eta = 0.5 * a + 0.3 * np.sin(2 * b) + rng.normal(0, 0.4, 12)[g] + path
        if self.oddity == "no effects":
            eta = np.zeros(ROWS)
        kept = rng.logistic(size=ROWS) > 0.5 * b - 1
        if not {"zeros", "hurdle"} & self.options.keys():
            kept[:] = True
        number = eta + noise
        amount = rng.gamma(3, np.exp(eta))
        claims = rng.gamma(2 * rng.poisson(np.exp(eta)))
        if self.oddity == "few values":
            number, amount, claims = np.rint(number), np.ceil(amount / 3), np.ceil(claims / 3)
        latent = eta + rng.logistic(size=ROWS)
        columns = {
            "number": number,
            "low": np.where(number > -0.5, number, np.nan),
            "high": np.maximum(number, -0.5),
            "count": rng.poisson(np.exp(1 + eta) * rng.gamma(4, 0.25, ROWS)) * kept,
            "amount": amount * kept,
            "claims": claims,
            "share": rng.beta(8 * expit(eta), 8 * expit(-eta)),
            "event": (latent > -0.5).astype(int),
            "kind": np.array(["p", "q", "r"])[np.digitize(latent, [-0.7, 0.7])],
            "rating": np.digitize(latent, [-1.5, -0.3, 1.0]),
            "a": np.where(rng.random(ROWS) < 0.15, np.nan, a) if "impute" in self.options else a,
            "b": b,
            "c": c,
            "t": np.arange(ROWS),
        }
        labels = {"f": f, "g": g, "h": h}
        columns |= {name: np.char.add(name, codes.astype(str)) for name, codes in labels.items()}
        return pl.DataFrame(columns).fill_nan(None)

    def fit(self, table: pl.DataFrame) -> lb.Model:
        return lb.fit(self.formula, table, self.model, **self.options)


def _models() -> list[tuple[str, str]]:
    names = {family: family.replace("classes", "logistic") for family in FAMILIES}
    return [
        (family, model)
        for family, name in names.items()
        for model in (name, f"bayes-{name}")
        if model in MODELS
    ]


def cases(seed: int = 0) -> Iterator[Case]:
    """Yield cases without end. Each model comes once a round, with the rest drawn at random."""
    rng, models = np.random.default_rng(seed), _models()
    while True:
        for at in rng.permutation(len(models)):
            family, model = models[at]
            takes = {"impute", *(option.name for option in MODELS[model].options)}
            options = [options for options in OPTIONS if options.keys() <= takes]
            terms, chosen, oddity = (
                choices[rng.integers(len(choices))] for choices in (TERMS, options, ODDITIES)
            )
            yield Case(family, model, terms, chosen, oddity, int(rng.integers(1000)))


def _taken(work: Callable[[], object]) -> float:
    """Time some work once. A refusal counts, as that should be quick too."""
    start = time.perf_counter()
    with suppress(lb.InputError):
        work()
    return time.perf_counter() - start


def _in_python(case: Case, folder: Path) -> Iterator[tuple[str, float]]:
    table, fitted = case.table(), []
    yield "fit", _taken(lambda: fitted.append(case.fit(table)))
    for model in fitted:
        yield "report", _taken(partial(model.report, table, folder / "report.html"))


def _on_the_command_line(case: Case, folder: Path) -> Iterator[tuple[str, float]]:
    def command(*words: object) -> float:
        arguments = [sys.executable, "-m", "linbayes", *map(str, words)]
        return _taken(partial(subprocess.run, arguments, capture_output=True))

    rows, saved = folder / "rows.csv", folder / "model.json"
    case.table().write_csv(rows)
    flags = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in case.options.items()
    ]
    yield "fit", command("fit", rows, case.formula, "--model", case.model, *flags, "-o", saved)
    if saved.exists():
        yield "report", command("report", saved, rows, "-o", folder / "page.html")


def _by_estimator(case: Case, folder: Path) -> Iterator[tuple[str, float]]:
    """Fit and predict the case's response, from the plain columns that an estimator takes."""
    response, name = FAMILIES[case.family]
    if not name:
        return
    if case.model.startswith("bayes-") and not name.startswith("Bayesian"):
        name = f"Bayesian{name}"
    table = case.table().drop_nulls("a")
    x, y = table.select("a", "b", "c").to_numpy(), table[response].to_numpy()
    estimator = getattr(lb, f"{name}Regression")()
    yield "fit", _taken(lambda: estimator.fit(x, y).predict(x))


ROUTES = {"Python": _in_python, "Command line": _on_the_command_line, "Estimator": _by_estimator}


def run(count: int = 100, seed: int = 0) -> None:
    found: dict[tuple[str, str], list[tuple[float, Case]]] = {}
    for _, case in zip(range(count), cases(seed), strict=False):
        for route, timings in ROUTES.items():
            with tempfile.TemporaryDirectory() as folder:
                for work, taken in timings(case, Path(folder)):
                    found.setdefault((route, work), []).append((taken, case))
    print("| Route | Work | Cases | Median | Slowest | At most | Over it | The slowest case |")
    print("|---|---|---|---|---|---|---|---|")
    for (route, work), timed in found.items():
        times = np.array([taken for taken, _ in timed])
        most = MOST_FOR_A_FIT if work == "fit" else MOST_FOR_A_REPORT
        cells = route, work, len(times), duration(np.median(times)), duration(times.max())
        verdict = f"{most:g} s", (times > most).sum(), timed[times.argmax()][1]
        print(f"| {' | '.join(map(str, cells + verdict))} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run(*map(int, sys.argv[1:]))
