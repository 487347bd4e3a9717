"""Neither the source of the rows, their order nor the size of their blocks changes any answer.

Any kind of model may be asked any question, from each source in two orders. That makes thousands of
combinations. In those that are always tried, the sources take turns along each question and each
kind of model. A fuzzing run draws from the rest.
"""

import random
import re
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice, pairwise, product
from pathlib import Path

import dask
import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from distributed import Client, LocalCluster

import linbayes as lb
from linbayes.core.factors import kept_levels
from linbayes.core.inference import probability_best
from linbayes.core.methods import tuned_classes
from linbayes.formula import design
from linbayes.io.csv import parse
from linbayes.model.data import subsample
from linbayes.model.diagnostics import diagnosis
from linbayes.model.predicting import draws
from linbayes.model.questions import averaging
from linbayes.model.scoring import held_out
from linbayes.model.views import sample as plotted_rows
from linbayes.model.views import simulated
from linbayes.report import effects
from tests.model.curves.assays import CURVES, curve_call, with_readings
from tests.support import CENSORED, COMPETING, MODELS, SEVERAL, formula_for, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")

N = 160
DATA = with_readings(wide_table(N)).with_columns(
    t=np.random.default_rng(0).permutation(N),
    holed=pl.when(pl.int_range(N) % 7 > 0).then("b"),
    w=pl.col("w") + 1,
    id=pl.int_range(pl.len()).over("g"),
    date=pl.Series(19_680 + np.random.default_rng(1).integers(70, size=N)).cast(pl.Date),
)
# Sorted, the last class and level are first met in the last block.
ORDERS = {"given": np.arange(N), "sorted": DATA.select(pl.arg_sort_by("k", "g"))["k"].to_numpy()}
SOURCES = ["frame", "csv", "folder", "dask"]
VARIANTS = list(product(SOURCES, ORDERS))[1:]

KINDS = {name: (formula_for(name), name, {}) for name in MODELS + CENSORED}
KINDS |= {
    f"{name}*": (f"{y} ~ a + b + g{more}", model, options)
    for name, (y, more, model, options) in (SEVERAL | COMPETING).items()
}
KINDS |= {name: curve_call(name, "a + g") for name in CURVES}
KINDS |= {
    "groups": ("y ~ a + g + (1 | h)", "bayes-linear", {}),
    "smooth": ("y ~ s(a) + g", "reml", {}),
    "monotone": ("c ~ s(a, shape='increasing') + g + (1 | h)", "bayes-logistic", {}),
    "series": ("y ~ a + g + ar1(t)", "bayes-linear", {}),
    "calendar": ("y ~ a + g + month(date) + holiday(date, 'US', before=0, after=0)", "reml", {}),
    "seasons": ("m ~ a + trend(t) + season(t, 4)", "bayes-poisson", {}),
    "varying": ("Surv(u, e) ~ tv(a) + g + s(b)", "cox", {}),
    "varying levels": ("Surv(u, e) ~ a + tv(g, k=5) + (1 | h)", "bayes-hazard", {}),
    "visits": ("y ~ a + g + us(g | id)", "bayes-linear", {}),
    "mmrm": ("y ~ a + g + us(g | id)", "reml", {"errors": "kenward-roger"}),
    "trials": ("cbind(m, o) ~ a + g", "logistic", {}),
    "classes": ("k ~ a + g", "bayes-logistic", {}),
    "imputed": ("y ~ a + holed + g", "ols", {"impute": True}),
    "tuned": ("y ~ a + b + g", "ridge", {"alpha": "loo"}),
    "counted": ("m ~ a + g", "poisson", {"weights": "w", "weight_type": "count"}),
    "surveyed": ("y ~ a + g", "ols", {"weights": "v", "weight_type": "sampling", "cluster": "h"}),
}
QUICK_KINDS = [
    *["bayes-linear", "bayes-poisson", "logistic", "gaussian", "cox", "bayes-weibull"],
    *["ordinal*", "hurdle*", "groups", "series", "trials", "imputed", "counted", "surveyed"],
    *["calendar", "monotone", "visits", "mmrm", "cox-causes*", "bayes-named", "written"],
]


@dataclass(frozen=True)
class Rows:
    """The table from one source and in one order."""

    source: str
    order: str
    folder: Path

    def served(self, table, name):
        cuts = [0, 0, len(table) // 16, len(table) // 2, len(table) // 2 + 1, len(table)]
        pieces = [table[start:stop] for start, stop in pairwise(cuts)]
        path = self.folder / f"{name}-{self.order}"
        if self.source == "frame":
            return table
        if self.source == "dask":
            lazy = [dask.delayed(piece.to_pandas()) for piece in pieces]
            return dd.from_delayed(lazy, meta=table.clear().to_pandas())
        if self.source == "csv":
            table.write_csv(path.with_suffix(".csv"))
            return path.with_suffix(".csv")
        path.mkdir(exist_ok=True)
        for at, piece in enumerate(pieces):
            piece.write_parquet(path / f"part-{at}.parquet")
        return path

    @property
    def all(self):
        return self.served(DATA[ORDERS[self.order]], "all")

    @property
    def few(self):
        places = ORDERS[self.order]
        columns = "a", "b", "holed", "g", "h", "t", "date", "dose"
        return self.served(DATA[places[places < 6]].select(columns), "few")

    def as_given(self, table):
        """Put a table that has lines for each row back in the first order."""
        table = as_polars(table)
        places = np.repeat(ORDERS[self.order], len(table) // N)
        return table[np.argsort(places, kind="stable")]


def as_polars(table):
    table = table.compute() if isinstance(table, dd.DataFrame) else table
    return pl.from_pandas(table) if isinstance(table, pd.DataFrame) else table


def horizon(model):
    return {"time": 2.0} if "Surv" in model.formula else {}


def by_option(table):
    """The options' own columns come back as their source wrote them, which in a CSV is text."""
    return table.drop("b", "holed", "g", "h", "t", "date", "dose").cast({"a": pl.Float64}).sort("a")


def drawn(model, rows, **options):
    table = model.sample(3, 0, data=rows.all, **options)
    return rows.as_given(table.sort("row", "draw").drop("row"))


def without_row_numbers(text):
    return re.sub(r"\b[Rr]ows? \d[\d, and]*", "rows ", text)


def diagnosed(model, rows):
    table = model.diagnose(rows.all)
    words = table.drop(pl.selectors.float()).rows()
    return without_row_numbers(str(words)), table.select(pl.selectors.float())


def reported(model, rows):
    model.report(rows.all, rows.folder / "page.html")
    page = (rows.folder / "page.html").read_text("utf-8")
    return without_row_numbers(re.sub(r"base64,[^\"]*", "", page)).splitlines()


def exported(model, rows):
    data = model.to_arviz(rows.all, draws=2)
    groups = data.posterior_predictive, data.log_likelihood
    return [np.sort(values.to_numpy()) for group in groups for values in group.values()]


def marks(ax):
    """The coordinates of every line and dot, in no order."""
    points = [line.get_xydata() for line in ax.lines] + [c.get_offsets() for c in ax.collections]
    plt.close("all")
    return [np.sort(np.asarray(each, float), axis=0) for each in points]


def refitted(kind, rows):
    formula, name, options = KINDS[kind]
    model = lb.fit(formula, rows.all, name, **options)
    return model.coefficients(), model.predict(DATA)


QUESTIONS = {
    "fit": None,
    "update": lambda m, rows: m.update(rows.served(LATER[ORDERS[rows.order]], "new")).predict(DATA),
    "predict": lambda m, rows: rows.as_given(m.predict(rows.all)),
    "explain": lambda m, rows: rows.as_given(m.explain(rows.all)),
    "total": lambda m, rows: m.predict(rows.few, total=True, by="g"),
    "drawn means": drawn,
    "drawn responses": lambda m, rows: drawn(m, rows, responses=True),
    "means": lambda m, rows: m.means("g", rows.all, **horizon(m)),
    "effects": lambda m, rows: m.effects("a", rows.all, by="g", groups="known", **horizon(m)),
    "best": lambda m, rows: m.best(rows.few, **horizon(m)).pipe(by_option),
    "suggest": lambda m, rows: m.suggest(rows.few, 2, **horizon(m)).pipe(by_option),
    "plan": lambda m, rows: m.plan(rows.few, [1, 9], term="a", **horizon(m)),
    "evaluate": lambda m, rows: dict(m.evaluate(rows.all)),
    "threshold": lambda m, rows: float(m.threshold(rows.all, recall=0.8)),
    "check": lambda m, rows: vars(m.check(rows.all, draws=500)),
    "diagnose": diagnosed,
    "curve": lambda m, rows: marks(lb.plot.curve(m, rows.all, "a")),
    "simulations": lambda m, rows: marks(lb.plot.simulations(m, rows.all, n=20)),
    "residuals": lambda m, rows: marks(lb.plot.quantile_residuals(m, rows.all)),
    "survival": lambda m, rows: marks(lb.plot.survival(m, rows.all, "g")),
    "arviz": exported,
    "validate": lambda m, rows: dict(m.validate(rows.all)),
    "validate by": lambda m, rows: dict(m.validate(rows.all, by="h", folds=2)),
    "validate after": lambda m, rows: dict(m.validate(rows.all, after="t", folds=2)),
    "report": reported,
}
LATER = with_readings(wide_table(N, seed=1)).with_columns(
    DATA["w"], DATA["id"] + N, DATA["t"] + N, holed="b"
)
# A question is asked of every other kind above, unless it is slow or few answer it.
CHOSEN = {
    "fit": [kind for kind in QUICK_KINDS if kind != "imputed"]
    + ["varying", "varying levels", "named", "bayes-written"],
    "threshold": ["logistic", "trials"],
    "check": ["bayes-poisson", "bayes-weibull"],
    "survival": ["cox", "bayes-weibull", "varying"],
    "validate": ["logistic", "groups", "tuned", "counted", "named"],
    "validate by": ["cox", "trials", "gaussian", "surveyed"],
    "validate after": ["series", "ordinal*", "logistic", "bayes-linear"],
    "report": ["logistic", "counted"],
}


def quick_kinds(question):
    return CHOSEN.get(question, QUICK_KINDS[list(QUESTIONS).index(question) % 2 :: 2])


def assert_same(actual, expected):
    if isinstance(expected, pl.DataFrame):
        assert actual.columns == expected.columns
        for found, wanted in zip(actual, expected, strict=True):
            as_values = pl.Series.to_numpy if wanted.dtype.is_float() else pl.Series.to_list
            assert_same(as_values(found), as_values(wanted))
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float | np.ndarray):
        # Against a column's largest value, as a search for the scales ends within a tolerance.
        size = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * size + 1e-9)
    else:
        assert actual == expected


@pytest.fixture(scope="module", autouse=True)
def small_samples():
    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="synchronous"):
        patch.setattr(diagnosis, "MOST_ROWS", 120)
        patch.setattr(tuned_classes, "_MOST_ROWS", 120)
        patch.setattr(effects, "_AVERAGED_ROWS", 40)
        patch.setattr(plotted_rows, "MOST_POINTS", 70)
        patch.setattr(simulated, "MOST_POINTS", 70)
        patch.setattr(kept_levels, "MOST_DRAWN_CELLS", 0)
        patch.setattr(probability_best, "_CELLS", 2**16)
        patch.setattr(held_out, "_MOST_REFITS", 4)
        patch.setattr(held_out, "_BATCHES", 4)
        patch.setattr(draws, "_PIECE_ROWS", 50)
        yield


def small_blocks(patch):
    patch.setattr(design, "_BLOCK_CELLS", 8 * 45)
    patch.setattr(parse, "_run_size", lambda _: 20_000)
    patch.setattr(subsample, "_FIRST_BITS", 2)
    patch.setattr(averaging, "_MOST_GRADIENTS", 1)


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    """Ask a model that was fitted in memory. A refusal counts as an answer."""
    folder = tmp_path_factory.mktemp("sources")

    @cache
    def fitted(kind):
        formula, name, options = KINDS[kind]
        return lb.fit(formula, DATA, name, **options)

    @cache
    def ask(kind, question, source, order):
        rows = Rows(source, order, folder)
        if question == "fit":
            return refitted(kind, rows)
        try:
            return QUESTIONS[question](fitted(kind), rows)
        except lb.InputError as error:
            return f"Refused: {without_row_numbers(str(error))}"

    return ask


def combinations():
    for shift, question in enumerate(QUESTIONS):
        for place, kind in enumerate(quick_kinds(question)):
            yield kind, question, *VARIANTS[(2 * place + shift) % len(VARIANTS)]


def random_combinations(count):
    """Draw questions and sources at random, for each kind of model in turn."""
    rng = random.Random(0)
    for kind in islice(cycle(KINDS), count):
        drawn = kind, rng.choice(list(QUESTIONS)), *rng.choice(VARIANTS)
        yield pytest.param(*drawn, marks=pytest.mark.calibration)


@pytest.mark.parametrize(
    ("kind", "question", "source", "order"), [*combinations(), *random_combinations(5 * len(KINDS))]
)
def test_one_answer(kind, question, source, order, answer, monkeypatch):
    expected = answer(kind, question, "frame", "given")
    # The manual says that k folds are dealt in the order of the rows.
    if (kind, question) == ("imputed", "validate") or "other nine tenths" in str(expected):
        expected = answer(kind, question, "frame", order)
    small_blocks(monkeypatch)
    assert_same(answer(kind, question, source, order), expected)


@pytest.mark.parametrize("question", QUESTIONS)
def test_each_question_gets_more_than_refusals(question, answer):
    each = (answer(kind, question, "frame", "given") for kind in quick_kinds(question))
    assert not all(isinstance(given, str) and given.startswith("Refused") for given in each)


@pytest.mark.slow
def test_one_answer_on_a_cluster(answer, tmp_path, monkeypatch):
    questions = ["effects", "drawn responses", "diagnose"]
    expected = [answer("imputed", question, "frame", "given") for question in questions]
    formula, name, options = KINDS["imputed"]
    model, rows = lb.fit(formula, DATA, name, **options), Rows("dask", "sorted", tmp_path)
    small_blocks(monkeypatch)
    # Workers in this process see the lowered sizes too.
    settings = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=2, processes=False, silence_logs=50, **settings)
    with cluster, Client(cluster):
        assert_same([QUESTIONS[question](model, rows) for question in questions], expected)
