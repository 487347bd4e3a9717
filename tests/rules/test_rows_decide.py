"""Where rows are plenty a default agrees with its classical twin, and no origin matters."""

from dataclasses import dataclass, field
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

import linbayes as lb
from tests.model.curves.assays import curve_call, with_readings
from tests.support import close, numbers, quick_and_long, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@dataclass(frozen=True)
class Twins:
    response: str
    default: str
    classical: str
    options: dict = field(default_factory=dict)  # "{}" in one stands for the terms
    more: str = ""

    def __str__(self):
        return "-".join([self.default, self.response[:7], *self.options]) + "-groups" * bool(
            self.more
        )

    def fit(self, model, terms, data, **more):
        options = {name: value.format(terms) for name, value in self.options.items()} | more
        if model == self.classical:
            options.pop("prior", None)
        return lb.fit(f"{self.response} ~ {terms}{self.more}", data, model, **options)


TWINS = [
    Twins("y", "bayes-linear", "ols"),
    Twins("y", "bayes-linear", "ols", {"prior": "shrink"}),
    Twins("grouped", "bayes-linear", "reml", more=" + (1 | site)"),
    Twins("uneven", "bayes-linear", "reml", {"noise": "~ {}"}),
    Twins("between(lo, hi)", "bayes-linear", "tobit"),
    Twins("yes", "bayes-logistic", "logistic"),
    Twins("kind", "bayes-logistic", "logistic"),
    Twins("grade", "bayes-ordinal", "ordinal"),
    Twins("count", "bayes-poisson", "poisson"),
    Twins("claims", "bayes-negbin", "negbin"),
    Twins("visits", "bayes-poisson", "poisson", {"hurdle": "~ {}"}),
    Twins("amount", "bayes-gamma", "gamma"),
    Twins("share", "bayes-beta", "beta"),
    Twins("Surv(time, event)", "bayes-weibull", "weibull"),
    Twins("Surv(time, event)", "bayes-lognormal", "lognormal"),
    Twins("Surv(time, event)", "bayes-hazard", "cox"),
]
SLOW_TWINS = [
    Twins("paid", "bayes-tweedie", "tweedie"),
    Twins("visits", "bayes-poisson", "poisson", {"zeros": "~ 1"}),
    Twins("yes", "bayes-logistic", "logistic", more=" + (1 | site)"),
]
every_pair = pytest.mark.parametrize("twins", [*TWINS, *SLOW_TWINS], ids=str)


def share_of(formulas, twins, step):
    """Return every `step`th formula, or half as many for a slow pair. The pairs take turns."""
    step *= 2 if twins in SLOW_TWINS else 1
    return list(formulas)[[*TWINS, *SLOW_TWINS].index(twins) % step :: step]


def everyday_columns(n, rng):
    city, before = rng.integers(4, size=n), rng.normal(70, 15, n)
    return pl.DataFrame(
        {
            "year": rng.integers(1995, 2025, n),
            "day": [date(2024, 1, 1) + timedelta(int(k)) for k in rng.integers(200, size=n)],
            "lat": rng.normal(40.7, 0.05, n),
            "lon": rng.normal(-74.0, 0.05, n),
            "city": np.array(list("abcd"))[city],
            "north": 35 + 5 * city + rng.normal(0, 0.05, n),
            "income": rng.lognormal(10.5, 0.7, n).round(2),
            "before": before,
            "after": before + rng.normal(0, 0.3, n),
            "bonus": rng.exponential(800, n) * (rng.random(n) < 0.1),
            "stars": rng.integers(1, 6, n),
            "arm": rng.choice(["control", "treated"], n),
            "site": rng.integers(40, size=n).astype(str),
        }
    )


def z(column):
    return (column - column.mean()) / column.std()


YEAR, LAT, LON, INCOME, BONUS, STARS = (
    z(pl.col(name)) for name in ("year", "lat", "lon", "income", "bonus", "stars")
)
TREATED, CHANGE = (pl.col("arm") == "treated") - 0.5, z(pl.col("after") - pl.col("before"))
# By terms: a signal along the direction that a careless prior would pin.
SIGNALS = {
    "year * arm": YEAR * TREATED,
    "year + I(year**2) + income": YEAR**2 + INCOME / 2,
    "day * stars + bonus": z(pl.col("day").cast(int)) * STARS + BONUS / 2,
    "lat * lon": LAT * LON + LAT,
    "before + after + bonus": CHANGE + BONUS / 2,
    "(before + after) * arm": CHANGE * TREATED,
    "lat * lon * arm": LAT * LON * TREATED,
    "poly(year, 3) * arm": YEAR**3 * TREATED,
    "stars + stars:year": pl.col("stars") * YEAR,
    "year + stars + year:stars:arm": YEAR * STARS,
    "north + city": pl.col("north") - pl.col("north").mean().over("city"),
}


def with_responses(data, signal, rng):
    n, eta = len(data), 0.5 * data.select(z(signal)).to_series().to_numpy()
    eta, effects = eta.clip(-2.5, 2.5), rng.normal(size=40)[data["site"].cast(int)]
    y, mean, time = eta + rng.normal(size=n), np.exp(eta), np.exp(eta) * rng.weibull(1.5, n)
    watched = rng.uniform(0, 4, n)
    return data.with_columns(
        y=y,
        grouped=y + effects,
        uneven=eta + np.exp(eta / 2) * rng.normal(size=n),
        lo=np.where(y < 1, -np.inf, y),
        hi=np.maximum(y, 1),
        yes=eta + rng.logistic(size=n) > 0,
        kind=np.array(list("pqr"))[(np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(n, 3))).argmax(1)],
        grade=np.digitize(eta + rng.logistic(size=n), [-1, 0, 1]),
        count=rng.poisson(2 * mean),
        claims=rng.poisson(mean * rng.gamma(2, 1, n)),
        visits=rng.poisson(3 * mean) * (rng.random(n) < expit(eta + 0.5)),
        amount=mean * rng.gamma(3, 100, n),
        paid=rng.gamma(2 * rng.poisson(mean), 50),
        share=rng.beta(10 * expit(eta), 10 * expit(-eta)),
        time=np.minimum(time, watched),
        event=time < watched,
    )


def tables_of(model, twins):
    parts = [None, *(twins.options.keys() - {"prior"})]
    return pl.concat(
        model.coefficients(part=part)["term", "estimate", "std_error"] for part in parts
    )


@every_pair
@quick_and_long("step, seed", (3, 0), (2, 1))
def test_with_plenty_of_rows_the_default_agrees_with_its_classical_twin(twins, step, seed):
    rng, gaps = np.random.default_rng(seed), {}
    columns = everyday_columns(2000, rng)
    for terms in share_of(SIGNALS, twins, step):
        data = with_responses(columns, SIGNALS[terms], rng)
        default = twins.fit(twins.default, terms, data)
        ours, theirs = (
            tables_of(m, twins) for m in (default, twins.fit(twins.classical, terms, data))
        )
        assert ours["term"].equals(theirs["term"])
        gaps[terms] = ((ours["estimate"] - theirs["estimate"]) / theirs["std_error"]).abs().max()
        if "variance_ratio" in default.stats:  # as far rows can, where the signal is clipped
            assert (ours["std_error"] > 0.9 * theirs["std_error"]).all()
            ours = tables_of(twins.fit(twins.default, terms, data, errors="classical"), twins)
        close(ours["std_error"], theirs["std_error"], 0.1)
    assert max(gaps.values()) < 0.3, gaps


@pytest.mark.parametrize(
    ("ours", "theirs", "response"),
    [
        (lb.BayesianLinearRegression(), lb.LinearRegression(), "y"),
        (lb.BayesianLogisticRegression(), lb.LogisticRegression(C=np.inf), "yes"),
    ],
)
def test_the_estimators_follow_columns_that_nearly_agree(ours, theirs, response):
    rng = np.random.default_rng(0)
    data = with_responses(everyday_columns(2000, rng), CHANGE, rng)
    x, y = data["before", "after"].to_numpy(), data[response].to_numpy()
    close(ours.fit(x, y).coef_, theirs.fit(x, y).coef_, 0.03)


# In each, a shift of t, or of t and u, leaves the model as it is.
SHIFTED = {
    "t * arm": "t",
    "t * u": "tu",
    "t * u * arm": "tu",
    "arm + t:arm": "t",
    "u + t:u": "t",
    "t + I(t**2)": "t",
    "(t + I(t**2)) * arm": "t",
    "poly(t, 2) * arm": "t",
    "poly(t, 2) * u": "tu",
    "gauss(t, 4) * u": "tu",
    "s(t, k=6, by=arm)": "t",
    "s(t, k=6):u": "t",
    "te(t, u, k=4)": "tu",
    "t * arm + (t | site)": "t",
    "0 + arm + t": "t",
    "0 + arm + t:arm": "t",
}


def shifted_predictions(twins, terms):
    rng = np.random.default_rng(0)
    data = everyday_columns(200, rng).with_columns(
        t=rng.uniform(0, 20, 200), u=rng.normal(0, 10, 200), site=pl.col("site").str.tail(1)
    )
    data = with_responses(data, z(pl.col("t")) * (TREATED + z(pl.col("u"))), rng)
    moved = data.with_columns(pl.col(*SHIFTED[terms]) + 2000)
    return (twins.fit(twins.default, terms, d).predict(d.head(8)) for d in (data, moved))


def applies(twins, terms):
    has_scales = any(mark in terms for mark in ("s(t, k", "te(", "|"))
    if has_scales and (twins.options or twins.more or twins.response == "kind"):
        return False
    has_level = (
        twins.default in ("bayes-ordinal", "bayes-hazard") or "~ {}" in twins.options.values()
    )
    return not (has_level and terms.startswith("0"))


@every_pair
def test_a_shift_by_2000_changes_no_prediction(twins):
    gaps = {}
    for terms in (own for own in share_of(SHIFTED, twins, 5) if applies(twins, own)):
        before, after = (np.nan_to_num(numbers(own)) for own in shifted_predictions(twins, terms))
        gaps[terms] = np.abs((after - before) / (np.abs(before).max(axis=0) + 1e-300)).max()
    assert max(gaps.values()) < 1e-4, gaps


# By name: the formula, the default model and the options; and then the classical model.
LATER_TWINS = {
    "named curve": (*curve_call("bayes-named", "a + b + g"), "ols"),
    "written curve": (*curve_call("bayes-written", "a + b + g"), "reml"),
    "probit": ("c ~ a + b", "bayes-logistic", {"link": "probit"}, "logistic"),
    "cloglog": ("c ~ a + b", "bayes-logistic", {"link": "cloglog"}, "logistic"),
    "causes": ("Surv(u, end) ~ a + b + g", "bayes-hazard", {"censored": "alive"}, "cox"),
    "visits": ("y ~ a + b + g + us(g | id)", "bayes-linear", {}, "reml"),
}


@pytest.mark.parametrize("name", LATER_TWINS)
def test_curves_links_causes_and_visits_agree_with_their_classical_twins(name):
    formula, default, options, classical = LATER_TWINS[name]
    data = with_readings(wide_table(2000)).with_columns(id=pl.int_range(pl.len()).over("g"))
    part = next(iter(options.get("parameters", [None])))
    ours, theirs = (
        lb.fit(formula, data, model, **options).coefficients(part=part)
        for model in (default, classical)
    )
    assert ours["term"].equals(theirs["term"])
    assert ((ours["estimate"] - theirs["estimate"]) / theirs["std_error"]).abs().max() < 0.3
    close(ours["std_error"], theirs["std_error"], 0.1)
