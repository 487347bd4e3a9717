"""Every question of the training rows, to every kind of model, as a multiple of the fit's time.

A question should take at most 5 times its fit, or half a second. `check`, `validate` and `report`
may take 15 times. Each row of the table is a model, and names the questions that take longest.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import linbayes as lb
from benchmarks.harness import duration

Work = Callable[[], Any]

# By name: the model, its response, and its options.
KINDS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "measurements": ("bayes-linear", "y", {}),
    "reml": ("reml", "y", {}),
    "outliers": ("bayes-student", "y", {}),
    "noise": ("bayes-linear", "y", {"noise": "~ b"}),
    "counts": ("bayes-negbin", "count", {}),
    "poisson": ("poisson", "events", {}),
    "zeros": ("bayes-negbin", "count_or_0", {"zeros": "~ b"}),
    "amounts": ("bayes-gamma", "amount", {}),
    "gamma": ("gamma", "amount", {}),
    "hurdle": ("bayes-gamma", "amount_or_0", {"hurdle": "~ b"}),
    "shares": ("bayes-beta", "share", {}),
    "two classes": ("bayes-logistic", "ill", {}),
    "logistic": ("logistic", "ill", {}),
    "multinomial": ("bayes-logistic", "brand", {}),
    "ordinal": ("bayes-ordinal", "rating", {}),
    "gaussian": ("gaussian", "brand", {}),
    "weibull": ("bayes-weibull", "Surv(time, died)", {}),
    "cox": ("cox", "Surv(time, died)", {}),
    "hazard": ("bayes-hazard", "Surv(time, died)", {}),
}
TERMS = {
    "plain": "a + b + c + arm",
    "group": "a + b + c + arm + (1 | site)",
    "smooth": "s(a) + b + c + arm",
}
REFITTING = ("check", "validate", "report")


def table(n_rows: int) -> pl.DataFrame:
    """Return a response of each kind, which rests on three numbers, an arm and one of 200 sites."""
    rng = np.random.default_rng(0)
    a, b, c = rng.standard_normal((3, n_rows))
    arm, site = rng.integers(0, 3, n_rows), rng.integers(0, 200, n_rows)
    eta = 0.6 * a - 0.4 * b + 0.2 * c + 0.3 * arm + 0.5 * rng.standard_normal(200)[site]
    mean, is_kept = np.exp(1 + eta / 2), rng.logistic(size=n_rows) > b - 1
    count = rng.poisson(mean * rng.gamma(2, 1 / 2, n_rows))
    amount = mean * rng.gamma(5, 0.2, n_rows)
    lifetime, watched = mean * rng.weibull(2, n_rows), rng.uniform(0, 12, n_rows)
    utilities = np.array([0 * a, eta, 0.5 * c - eta / 2, 0.5 * b]) + rng.gumbel(size=(4, n_rows))
    return pl.DataFrame(
        {
            "a": a,
            "b": b,
            "c": c,
            "arm": np.array(["none", "low", "high"])[arm],
            "site": np.char.add("s", site.astype(str)),
            "y": eta + rng.standard_normal(n_rows),
            "events": rng.poisson(mean),
            "count": count,
            "count_or_0": count * is_kept,
            "amount": amount,
            "amount_or_0": amount * is_kept,
            "share": rng.beta(12 * mean / (3 + mean), 36 / (3 + mean)),
            "ill": eta + rng.logistic(size=n_rows) > 0,
            "brand": np.array(list("pqrs"))[utilities.argmax(axis=0)],
            "rating": np.digitize(eta + rng.logistic(size=n_rows), [-1.5, -0.3, 0.8, 2]),
            "time": np.minimum(lifetime, watched),
            "died": lifetime < watched,
        }
    )


def fitted(kind: str, terms: str, rows: pl.DataFrame) -> lb.Model:
    name, response, options = KINDS[kind]
    return lb.fit(f"{response} ~ {TERMS[terms]}", rows, name, **options)


def questions(model: lb.Model, rows: pl.DataFrame, folder: str) -> dict[str, Work]:
    """Return each question by name. A model refuses those that don't apply to it."""
    predict = partial(model.predict, rows)
    horizon = {"time": 3.0} if "Surv" in model.formula else {}
    options = {"a": (-2, 2), "b": [0.0], "c": [0.0], "arm": ["none", "low", "high"]}
    loss: Any = lb.UnitLoss(3, 1)
    if classes := model.classes:
        loss = {k: {"wait": float(k == classes[-1]), "act": 0.3} for k in classes}
    return {
        "predict": predict,
        "intervals": partial(predict, level=0.9) if classes else partial(predict, cuts=[0.5, 2]),
        "quantiles": partial(predict, quantiles=[0.1, 0.9]),
        "loss": partial(predict, loss=loss),
        "totals": partial(predict, total=True, by="arm"),
        "times": partial(predict, times=[1, 3]),
        "evaluate": partial(model.evaluate, rows),
        "means": partial(model.means, "arm", rows, **horizon),
        "effects": partial(model.effects, "a", rows, **horizon),
        "contrast": partial(model.contrast, {"a": 1, "b": -1}),
        "explain": partial(model.explain, rows),
        "sample": partial(model.sample, 20, 0, data=rows, responses=True),
        "diagnose": partial(model.diagnose, rows),
        "threshold": partial(model.threshold, rows, recall=0.9),
        "best": partial(model.best, options, **horizon),
        "suggest": partial(model.suggest, options, 3, goal="max", **horizon),
        "plan": partial(model.plan, rows[:20], [5, 50], term="a", **horizon),
        "check": partial(model.check, rows),
        "validate": partial(model.validate, rows),
        "report": partial(model.report, rows, Path(folder, "report.html")),
    }


def allowed(question: str, fit_seconds: float) -> float:
    return max((15 if question in REFITTING else 5) * fit_seconds, 0.5)


def _once(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _timed(asked: dict[str, Work], fit_seconds: float) -> Iterator[tuple[str, float]]:
    """Time each question, and once more if it missed by so little that imports may be the cause."""
    for name, work in asked.items():
        try:
            seconds = _once(work)
        except lb.InputError:
            continue
        is_in_doubt = 0 < seconds - allowed(name, fit_seconds) < 0.5
        yield name, min(seconds, _once(work)) if is_in_doubt else seconds


def run() -> None:
    print("| Rows | Model | Terms | Fit | Questions met | Missed, in fits |\n" + "|---" * 6 + "|")
    for n_rows in (30_000, 300_000):
        rows = table(n_rows)
        for kind, terms in ((kind, terms) for kind in KINDS for terms in TERMS):
            try:
                model = fitted(kind, terms, rows)
            except lb.InputError:
                continue
            fit = _once(partial(fitted, kind, terms, rows))
            with tempfile.TemporaryDirectory() as folder:
                times = dict(_timed(questions(model, rows, folder), fit))
            missed = [
                f"`{name}` {seconds / fit:.0f} ({duration(seconds)})"
                for name, seconds in times.items()
                if seconds > allowed(name, fit)
            ]
            met = f"{len(times) - len(missed)} of {len(times)}"
            cells = f"{n_rows:,}", kind, terms, duration(fit), met, ", ".join(missed)
            print(f"| {' | '.join(cells)} |", flush=True)
