"""The small fits whose files are kept, so that every later release is tested on opening them.

Between them they have every model, term, link, kind of factor and record. Most cases bring
several of those at once, which keeps the files few.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import cache

import numpy as np
import polars as pl

import linbayes as lb
from linbayes.core.latent.strategy import forced
from tests.support import CENSORED, MODELS, SEVERAL, formula_for, wide_table

N_NEW_ROWS = 6


@cache
def rows(n=90, seed=0):
    """Return the shared table, with columns for series, visits, doses and causes."""
    data, at = wide_table(n, seed), np.arange(n)
    rng = np.random.default_rng([seed, 4])
    dose = 2.0 ** (at % 7 - 2)
    subjects = rng.normal(size=n)[at // 3]
    return data.with_columns(
        w=pl.col("w") + 1,
        h=pl.Series([f"h{level}" for level in np.argsort(np.argsort(data["y"])) * 4 // n]),
        t=at % 15,
        day=pl.Series([str(date(2024, 1, 1) + timedelta(4 * int(step))) for step in at]),
        id=at // 3,
        study=at,
        visit=pl.Series(np.resize(["v1", "v2", "v3"], n)),
        score=data["a"] + subjects + rng.normal(size=n),
        dose=dose,
        signal=2 + 8 * dose / (1.5 + dose) + rng.normal(0, 0.3, n),
        left=1 + 5 * np.exp(-dose / 4) + rng.normal(0, 0.1, n),
        fate=pl.when("e").then("c").otherwise(pl.lit("alive")),
        big=rng.poisson(np.exp(2 + data["a"].to_numpy() + rng.normal(size=n))),
        periods=pl.col("u").ceil(),
    )


def with_holes(seed=0):
    is_kept = pl.int_range(pl.len()) % 6 != 2
    return rows(seed=seed).with_columns(pl.when(is_kept).then(pl.col("a", "g")))


def few_rows(seed=0):
    """Return fewer rows than a formula of `WIDE` has columns, one of which comes twice."""
    return rows(seed=seed)[[0, 1, 2, 3, 4, 5, 0]]


def many_levels(seed=0):
    """Return rows with a category of just over 500 levels."""
    at, rng = np.arange(1010), np.random.default_rng(seed)
    return pl.DataFrame({"site": (at % 505).astype(str), "y": rng.integers(0, 9, len(at))})


def many_rows(seed=0):
    return rows(400, seed)


@dataclass(frozen=True)
class Case:
    """A fit. Its table is a function of a seed, so that another seed gives new rows."""

    formula: str
    model: str = "auto"
    options: dict = field(default_factory=dict)
    table: Callable[..., pl.DataFrame] = rows
    strategy: dict = field(default_factory=dict)  # for a route that only large data would take
    searched: bool = False
    updated: bool = False

    def fitted(self):
        route = lb.search if self.searched else lb.fit
        with forced(**self.strategy):
            model = route(self.formula, self.table(), self.model, **self.options)
        return model.update(self.table(seed=2)) if self.updated else model


COUNTED = {"weights": "w", "weight_type": "count"}
PRECISE = {"weights": "w", "weight_type": "precision"}
SAMPLED = {"weights": "w", "weight_type": "sampling"}
IMPUTED = {"impute": True}
WIDE = "a + b + v + s + u + dose + score"

EACH_MODEL = {name: Case(formula_for(name, "a + g"), name) for name in MODELS + CENSORED} | {
    "bayes-tweedie": Case("vz ~ a", "bayes-tweedie")
}
# Further predictors, ordered classes and links.
EACH_ROUTE = {name: Case(f"{y} ~ a{more}", *how) for name, (y, more, *how) in SEVERAL.items()} | {
    "risk-ratio": Case("I(m == 0) ~ g", "logistic", {"link": "log"}),
    "risk-difference": Case("c ~ g", "bayes-logistic", {"link": "identity"}),
    "many-classes": Case("k ~ a", "bayes-logistic", {"check": True}),
    "trials": Case("cbind(m, o + 1) ~ a + offset(b / 4)", "bayes-logistic", updated=True),
    "responses": Case("y + b ~ a", "ols"),
    "logged": Case("log(v) ~ a + g"),
    "widened": Case("big ~ a", "bayes-poisson"),
    "separate-noise": Case("y ~ a + (1 | h)", "reml", {"noise": "~ b"}),
    "joint-noise": Case("y ~ a", options={"noise": "~ b"}),
    "skewed": Case("y ~ poly(a, 2)", "bayes-student", {"df": 1}),
    "student-classes": Case("k ~ a + b", "qda", {"predictive": "student", "shrinkage": "auto"}),
}
TERMS = {
    "bases": Case("y ~ poly(a, 2) + gauss(b, 3) + sigmoid(v, 2) + C(w) + scale(s):g", "ols"),
    "prepared": Case(
        "y ~ fill(a) + isna(a) + cut(b, [0]) + clip(v, 0, 5)", "ols", table=with_holes
    ),
    "calendar": Case('y ~ weekday(day) + holiday(day, "US")', "reml"),
    "smooths": Case("y ~ s(a, k=5) + s(t, k=4, period=15) + s(b, k=4):v", "reml"),
    "surface": Case("y ~ te(a, b, k=4)", "reml"),
    "monotone": Case("y ~ s(a, k=4, shape='increasing')"),
    "slopes": Case("y ~ b + (1 + b | h)", "reml", {"errors": "kenward-roger"}),
    "nested": Case("m ~ a + (1 | g/h)", "bayes-poisson"),
    "crossed": Case("y ~ a + (1 | h) + (1 | g)", options={"sigma": 2.0}),
    "iterative": Case("y ~ a + (1 | h) + (1 | g)", "reml", strategy={"factor": "iterative"}),
    "series": Case("y ~ a + ar1(t)"),
    "classical-series": Case("y ~ a + ar1(t | g)", "reml"),
    "trend": Case("y ~ trend(t) + season(t, 3)", "reml"),
    "visits": Case("score ~ a + visit + us(visit | id)", "reml"),
    "bayes-visits": Case("score ~ a + us(visit | id)"),
    "large-category": Case("y ~ C(site)", "ols", table=many_levels),
}
PRIORS_AND_PENALTIES = {
    "stated": Case("y ~ a + b", options={"prior": lb.Prior({"a": (3, 1)})}),
    "conjugate": Case("y ~ a", options={"prior": lb.NormalInverseGamma(0, 1, 2, 3)}),
    "wide": Case(f"y ~ {WIDE}", table=few_rows),
    "deficient": Case("y ~ a + I(2 * a)", "ols"),
    "ridge-loo": Case("y ~ a + b", "ridge", {"alpha": "loo"}),
    "lasso-cv": Case("y ~ a + b", "lasso", {"alpha": "cv"}),
    "logistic-cv": Case("c ~ a + b", "logistic", {"C": "cv"}),
}
ROW_DESIGNS = {
    "counts": Case("y ~ a", options=COUNTED),
    "precisions": Case("v ~ a", "bayes-gamma", PRECISE),
    "survey": Case("y ~ a", "ols", SAMPLED | {"cluster": "id", "survey_strata": "g"}),
    "sampled-groups": Case("y ~ a + (1 | id)", options=SAMPLED),
    "robust": Case("m ~ a", "bayes-negbin", {"errors": "robust"}),
    "studies": Case("y ~ a + (1 | study)", "reml", {"se": "v"}),
}
TIMES = {
    "strata": Case("Surv(u, e) ~ a + strata(g)", "cox", {"cluster": "id"}),
    "frailty": Case("Surv(u / 2, u, e) ~ a + (1 | h)", options={"subject": False}),
    "varying": Case("Surv(u, e) ~ tv(a) + s(b, k=4)", "cox"),
    "bayes-varying": Case("Surv(u, e) ~ tv(a)"),
    "statuses": Case("Surv(u, fate) ~ a", "cox", {"censored": ["alive", "no"]}),
    "causes": Case("Surv(u, fate) ~ a", "cox", {"censored": ["alive"], "cluster": "id"}),
    "bayes-causes": Case("Surv(u, fate) ~ a", options={"censored": ["alive"]}),
    "periods": Case("Surv(periods, e) ~ a", "bayes-weibull"),
    "limits": Case("between(lo, hi) ~ a"),
}
CURVES = {
    "hill": Case("signal ~ hill(dose)", "ols"),
    "emax": Case("signal ~ emax(dose)", "ols"),
    "michaelis": Case("signal ~ michaelis(dose)"),  # the fewest parameters, as a sample is large
    "decay": Case("left ~ decay(dose)", "ols"),
    "logistic-curve": Case("signal ~ logistic(log(dose))", "ols"),
    "gompertz": Case("signal ~ gompertz(log(dose))", "ols"),
    "written-curve": Case(
        "signal ~ top * dose / (half + dose)",
        "reml",
        {"start": {"top": 10, "half": 1}, "parameters": {"top": "~ 1 + (1 | g)"}},
    ),
}
IMPUTATIONS = {
    "imputed": Case("y ~ a + g + (1 | h)", options=IMPUTED, table=with_holes),
    "imputed-ols": Case("y ~ a + log(v) + g", "ols", IMPUTED, with_holes),
    "imputed-series": Case("y ~ a + ar1(t)", "reml", IMPUTED, with_holes),
    "imputed-classes": Case("c ~ a + b", "qda", IMPUTED, with_holes),
}
SEARCHES = {
    "searched": Case("y ~ a + b + g", table=with_holes, searched=True),
    "searched-curve": Case("signal ~ dose", table=many_rows, searched=True),
    "searched-classes": Case("c ~ a + b", options={"focus": ["b"]}, searched=True),
}
CASES = (
    EACH_MODEL
    | EACH_ROUTE
    | TERMS
    | PRIORS_AND_PENALTIES
    | ROW_DESIGNS
    | TIMES
    | CURVES
    | IMPUTATIONS
    | SEARCHES
)


def _sales(days_apart, n_steps):
    """Return sales that are seasonal, rare or lumpy, with their prices."""
    rng, at = np.random.default_rng(0), np.arange(n_steps)
    days = [str(date(2022, 1, 3) + timedelta(days_apart * int(step))) for step in at]
    price = rng.uniform(1, 2, n_steps).round(2)
    steady = 60 + at / 4 + 9 * np.sin(at * 2 * np.pi / 7) - 8 * price
    series = {
        "steady": (steady + rng.normal(size=n_steps)).round(1),
        "rare": rng.poisson(0.6, n_steps),
        "lumpy": (rng.gamma(2, 9, n_steps) * (rng.random(n_steps) < 0.4)).round(1),
    }
    columns = {"day": days, "price": price, "offer": np.where(at % 5, "none", "half")}
    return pl.concat(
        pl.DataFrame(columns | {"item": name, "sold": sold.astype(float)})
        for name, sold in series.items()
    )


@dataclass(frozen=True)
class ForecastCase:
    """A forecaster, and the rows of any regressors in the steps that it is to forecast."""

    response: str
    table: Callable[[], pl.DataFrame]
    options: dict

    def fitted(self):
        past = self.table().filter(~self._is_future())
        return lb.Forecaster(past, self.response, time="day", **self.options)

    def future(self):
        rows = self.table().filter(self._is_future()).drop("sold")
        return rows.to_dict(as_series=False) if "~" in self.response else None

    @staticmethod
    def _is_future():
        return pl.col("day").rank("dense", descending=True) <= N_NEW_ROWS


FORECASTS = {
    "items": ForecastCase("sold", lambda: _sales(7, 46), {"by": "item"}),
    "regressors": ForecastCase(
        "sold ~ price + offer", lambda: _sales(1, 66).head(66), {"holidays": "US"}
    ),
}
