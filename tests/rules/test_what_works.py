"""The table in the manual of what works with what."""

import re
from itertools import compress

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.methods.registry import MODELS
from tests.support import ROOT, response_for, wide_table

RNG = np.random.default_rng(0)
DATA = wide_table(80).with_columns(paid=RNG.gamma(RNG.poisson(1.0, 80)))
LINES = (
    (ROOT / "docs/choosing.md").read_text("utf-8").split("## What works with what")[1].splitlines()
)
HEADER, _, *ROWS = (
    [cell.strip() for cell in line.split("|")[1:-1]] for line in LINES if line.startswith("|")
)
CELLS = {name: row[1:] for row in ROWS for name in re.findall("`(.+?)`", row[0])}
# By column: what a refusal must say. Any other error is a fault.
REFUSALS = {
    "Groups, `s`, `te`, `ar1`": r"takes no (offset, )?(groups or smooths|groups\.|series)",
    "`noise`": 'has no option "noise"',
    "`hurdle`": 'has no option "hurdle"',
    "`impute`": "impute is for a fit that has intervals",
    "`cluster`": 'has no option "cluster"',
    "`effects`": "has no linear predictor to ask",
    "`anova`": "has no linear predictor to ask|has no tests|anova is for classical fits",
    "`best`": "has no linear predictor to ask|needs intervals|no one mean or probability",
    "`update`": "can't be updated.*Refit on all the rows",
}
TERMS = {
    "Groups": "(1 | h)",
    "`s`": "s(b, k=4)",
    "`te`": "te(a, b, k=4)",
    "`ar1`": "ar1(w)",
    "`season`": "season(w, 2)",
}


def works(model, column):
    """Return the cell: "yes", nothing, or the kinds of term that work if only some do."""
    family = model.removeprefix("bayes-")
    response = {"ordinal": "r", "tweedie": "paid"}.get(family, response_for(model))
    asked = {"time": 3} if "Surv" in response else {}

    def fit(more="", data=DATA, y=response, **options):
        return lb.fit(f"{y} ~ a{more}", data, model, **options)

    with_zeros = {"poisson": "m", "negbin": "o", "gamma": "vz", "lognormal": "vz"}.get(
        family, response
    )
    holes = DATA.with_columns(a=pl.when(pl.int_range(80) > 1).then("a"))
    calls = {
        "Groups, `s`, `te`, `ar1`": [lambda t=t: fit(f" + {t}") for t in TERMS.values()],
        "`noise`": [lambda: fit(noise="~ w")],
        "`hurdle`": [lambda: fit(y=with_zeros, hurdle="~ 1")],
        "`impute`": [lambda: fit(data=holes, impute=True)],
        "`cluster`": [lambda: fit(cluster="h")],
        "`effects`": [lambda: fit().effects("a", DATA, **asked)],
        "`anova`": [lambda: fit().anova()],
        "`best`": [lambda: fit().best({"a": (0, 1)}, **asked)],
        "`update`": [lambda: fit().update(DATA[::2].with_columns(pl.col("a") + 1e-3))],
    }[column]
    worked = []
    for call in calls:
        try:
            call()
            worked.append(True)
        except lb.InputError as error:
            assert re.search(REFUSALS[column], str(error)), column
            worked.append(False)
    if all(worked):
        return "yes"
    return ", ".join(compress(TERMS, worked))


def test_every_model_is_in_the_table():
    assert sorted(CELLS) == sorted(MODELS)


@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore::linbayes.DataWarning", "ignore::linbayes.errors.ConvergenceWarning"
)
@pytest.mark.parametrize("model", MODELS)
def test_each_cell(model, few_imputations):
    for column, cell in zip(HEADER[1:], CELLS[model], strict=True):
        assert works(model, column) == cell, column
