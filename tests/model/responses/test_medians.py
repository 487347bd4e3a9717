"""Every survival model gives its median an interval, apart from that of a new row's time."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import TIMES, close, quick_and_long, response_for, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
DATA = wide_table(300).with_columns(age=pl.Series(np.tile([0.0, 1.5], 150)))
MEDIAN = ["median_lower", "median", "median_upper"]


@pytest.mark.parametrize("since", [None, "age"])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        *((model, {}) for model in TIMES),
        ("weibull", {"noise": "~ b"}),
        ("bayes-lognormal", {"noise": "~ b"}),
    ],
)
def test_the_ends_are_where_those_of_survival_pass_a_half(model, options, since):
    fitted = lb.fit(f"{response_for(model)} ~ a", DATA, model, **options)
    rows = DATA.filter(pl.col("a").abs() < 0.3).with_columns(pl.col("age") / 2)[:4]
    table = fitted.predict(rows, since=since)
    ends = table.select("lower", *MEDIAN, "upper").fill_null(np.inf).to_numpy()
    assert (np.diff(ends) > 0).all()
    for row, times in enumerate(table.select(MEDIAN).rows()):
        chances = fitted.predict(rows[row], since=since, times=times).row(0)[-9:]
        close([chances[1], chances[3], chances[8]], 0.5, 0, 0.02)
    assert "lower and upper bound a new row's own time" in " ".join(fitted.summary().sentences)


def test_a_lognormal_median_has_the_interval_of_its_intercept():
    model = lb.fit("Surv(u, e) ~ a", DATA, "lognormal")
    intercept = model.coefficients().select("lower", "estimate", "upper").row(0)
    close(model.predict({"a": [0.0]}).select(MEDIAN).row(0), np.exp(intercept), 1e-3)


def test_a_row_with_a_hole_has_a_wider_interval(few_imputations):
    model = lb.fit("Surv(u, e) ~ a + b", DATA, "weibull", impute=True)
    known, lacking = model.predict({"a": [0.0, None], "b": [0.0, 0.0]}).select(MEDIAN).to_numpy()
    assert lacking[0] < known[0] < lacking[1] < known[2] < lacking[2]


def test_a_total_has_no_median():
    model = lb.fit("Surv(u, e) ~ a", DATA, "weibull")
    for rows in DATA[:1], DATA[:5]:
        assert "median" not in model.predict(rows, total=True).columns


@quick_and_long("n_fits", [60], [600])
@pytest.mark.parametrize("model", ["weibull", "bayes-lognormal"])
def test_coverage(model, n_fits):
    rng, held = np.random.default_rng(1), []
    error = stats.gumbel_l if model == "weibull" else stats.norm
    rows = {"x": [-1.0, 0.0, 1.0], "age": [0.0, 1.0, 2.0]}
    with np.errstate(divide="ignore"):
        lasted = error.sf(2 * (np.log(rows["age"]) - rows["x"]))
    truth = np.exp(rows["x"] + error.isf(lasted / 2) / 2)
    for _ in range(n_fits):
        x = rng.normal(size=150)
        time = np.exp(x + error.rvs(size=150, random_state=rng) / 2)
        fitted = lb.fit("Surv(t, e) ~ x", {"t": time.clip(0, 2), "e": time < 2, "x": x}, model)
        held.append(holds(fitted.predict(rows, since="age", level=0.8), truth, "median_"))
    assert_covers(held, 0.8)
