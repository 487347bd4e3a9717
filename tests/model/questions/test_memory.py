"""A question about a few rows takes memory for those rows, however many levels the model has."""

import tracemalloc

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import linbayes as lb
from linbayes.core.posterior import predictor
from linbayes.model.questions import averaging
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")


def peak_of(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def long_table(n):
    rng = np.random.default_rng(0)
    x, path = rng.normal(size=n), lfilter([0.5], [1, -0.8], rng.normal(size=n))
    y = x + path + rng.normal(size=n) / 2
    return pl.DataFrame({"x": x, "t": np.arange(n), "g": np.arange(n) // 2, "y": y})


@pytest.mark.slow
@pytest.mark.parametrize("term", ["ar1(t)", "(1 | g)"])
def test_questions_about_a_few_rows(term):
    n = 20_000
    data = long_table(n)
    model, of_fit = peak_of(lambda: lb.fit(f"y ~ x + {term}", data))
    few = pl.concat([data[:: n // 6], data.tail(6).with_columns(pl.col("t", "g") + 6)])
    questions = {
        "means": lambda: model.sample(4000, 0, data=few),
        "responses": lambda: model.sample(4000, 0, data=few, responses=True),
        "total": lambda: model.predict(few, total=True),
        "by": lambda: model.means("x", data.head(40), at=range(10), by="t", groups="known"),
        "suggest": lambda: model.suggest(few.drop("y"), 2),
        "plan": lambda: model.plan(data.head(400), 2, term="x"),
    }
    peaks = {name: peak_of(question)[1] for name, question in questions.items()}
    assert max(peaks.values()) < max(of_fit, 50e6), peaks


@pytest.mark.slow
def test_the_report_of_a_long_series(tmp_path):
    data = long_table(500_000)
    model, of_fit = peak_of(lambda: lb.fit("y ~ x + ar1(t)", data))
    assert peak_of(lambda: model.report(data, tmp_path / "page.html"))[1] < of_fit


def test_averages_by_many_values_are_held_a_few_at_a_time(monkeypatch):
    data = long_table(20_000).with_columns(cell=pl.col("t") % 100)
    model = lb.fit("y ~ x + (1 | g)", data)
    monkeypatch.setattr(averaging, "_MOST_GRADIENTS", 2**18)
    table, peak = peak_of(lambda: model.means("x", data, at=[0, 1, 2], by="cell", groups="known"))
    assert len(table) == 300 and peak < 300 * 10_000 * 8 / 2


def test_draws_in_batches_give_the_same_average(monkeypatch):
    data = long_table(200).with_columns(
        n=pl.col("y").clip(-2, 2).exp().round(), g=pl.col("t") // 10
    )
    model = lb.fit("n ~ x + (1 | g)", data, "bayes-poisson")
    expected = model.effects("x", data)
    monkeypatch.setattr(predictor, "_MOST_COPIED", 0)
    monkeypatch.setattr(predictor, "MOST_DRAWN_CELLS", 10_000)
    for name in "estimate", "lower", "upper":
        close(model.effects("x", data)[name], expected[name], 0, 0.1 * expected["std_error"][0])


@pytest.mark.parametrize("responses", [False, True])
def test_no_rows_have_no_draws(responses):
    data = long_table(60)
    assert lb.fit("y ~ x", data).sample(5, data=data.clear(), responses=responses).is_empty()
