"""The report's sentences have the rows' own numbers, and can't be read backwards."""

import html
import re

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.display.rounding import number
from linbayes.report import page
from linbayes.report.wording import signed_interval
from tests.support import table, with_bounds


@pytest.fixture
def text_of(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "pictures", lambda *_: [])

    def written(model, data, **options):
        model.report(data, tmp_path / "page.html", **options)
        body = (tmp_path / "page.html").read_text().partition("<main>")[2]
        return html.unescape(re.sub(r"<.*?>", "", body))

    return written


def test_it_opens_with_the_decision_in_counts_and_calls_a_profit_a_profit(text_of):
    data = table(400)["a", "b", "c"]
    model, loss = (
        lb.fit("c ~ a + b", data),
        {"no": {"call": 4, "skip": 0}, "yes": {"call": -3, "skip": 0}},
    )
    calls = (model.predict(data, loss=loss)["action"] == "call").sum()
    text = text_of(model, data, loss=loss)
    assert text.index("The decision") < text.index("What was fitted")
    assert f'Choose "call" for {calls} of 400 rows and "skip" for {400 - calls}.' in text
    assert f"make a profit of {-model.validate(data, loss=loss)['loss']:.3g} a row" in text
    assert "cost -" not in text


def test_an_error_has_its_baseline_and_an_amount_its_total(text_of):
    data, loss = table()["a", "v"], lb.UnitLoss(3, 1)
    model = lb.fit("log(v) ~ a", data)
    text = text_of(model, data, loss=loss, units="original")
    assert f"Always guessing the mean would miss by {number(np.std(data['v'].to_numpy()))}." in text
    total = model.predict(data, loss=loss, units="original")["action"].sum()
    assert f"Choose {number(total)} in all for these 150 rows" in text


def test_a_column_that_is_mostly_zero_is_compared_at_its_usual_other_value(text_of):
    rng = np.random.default_rng(0)
    debt = np.where(np.arange(1000) < 101, rng.integers(100, 999, 1000), 0)
    debt[debt.argmax()] = 9999
    data = {"debt": debt, "y": debt / 500 + rng.normal(size=1000)}
    usual = int(np.median(debt[debt > 0]))
    assert f"Where debt is {usual} rather than 0, y is" in text_of(lb.fit("y ~ debt", data), data)


def test_a_smooth_is_told_by_its_shape_and_its_own_test(text_of):
    rng = np.random.default_rng(1)
    hill, ramp, idle = rng.uniform(-1, 1, (3, 400))
    y = 3 * np.cos(2 * hill) + np.exp(1.5 * ramp) + 0.3 * rng.normal(size=400)
    data = pl.DataFrame({"hill": hill, "ramp": ramp, "idle": idle, "y": y})
    model = lb.fit("y ~ s(hill) + s(ramp) + s(idle)", data, "reml")
    text = text_of(model, data)
    legs = r"y rises, then falls\. At (\S+) rather than (\S+), it is (\S+) higher"
    peak, start, rise = map(float, re.search(legs, text).groups())
    assert abs(peak) < 0.15 and start < -0.9
    assert rise == pytest.approx(model.effects("hill", data, at=[start, peak])["estimate"][0], 0.01)
    assert 0.4 < float(re.search(r"Half of that has come by about (\S+)\.", text)[1]) < 0.7
    p_value = model.anova().filter(term="s(idle)")["p_value"].item()
    assert (
        "no clear effect of idle, straight or curved. The test of the whole curve gives "
        f"p = {p_value:.2g}." in text
    )


@pytest.mark.parametrize(
    "lower, upper, words",
    [(1, 2, "1 to 2"), (-5, -1, "1 to 5 lower"), (-5.84, 1.06, "5.84 lower to 1.06 higher")],
)
def test_an_interval_says_which_way_its_ends_lie(lower, upper, words):
    assert signed_interval({"lower": lower, "upper": upper}, 1, 0.95) == f" (95% interval: {words})"


@pytest.mark.parametrize("model", ["cox", "bayes-hazard"])
def test_a_hazard_model_shows_its_ratios_and_a_time_its_unit(text_of, model):
    data = (
        with_bounds(table())["u", "e", "g", "a"].rename({"u": "months"}).filter(pl.col("g") < "s")
    )
    fitted = lb.fit("Surv(months, e) ~ g + a", data, model)
    text = text_of(fitted, data, times=[3])
    row = fitted.coefficients().filter(term="g[T.north]")
    ratio, lower, upper = map(number, row.select(pl.selectors.starts_with("hazard_ratio")).row(0))
    assert f"The hazard ratio is {ratio} (95% interval: {lower} to {upper})." in text
    assert "surviving past 3 months is" in text


def test_no_fault_is_said_only_of_what_was_tested(text_of):
    data = table()["a", "b", "y"]
    text = text_of(lb.fit("y ~ a + b", data), data)
    tested = re.search(r"These checks found no fault: (.*?)\. Nothing else was tested", text)[1]
    assert "curve" in tested and "serial" not in tested and "groups" not in tested


def test_a_category_is_told_by_the_same_two_levels_whichever_comes_first(text_of):
    data = table(400)["y", "a", "b", "g"].with_columns(
        y=pl.col("y") + pl.col("g").replace_strict({"east": 0, "north": 4, "south": -4})
    )
    texts = [
        text_of(lb.fit("y ~ a + b + g", data, "ols", baseline={"g": first}), data)
        for first in ("east", "north")
    ]
    told = [re.search(r"Where g is .*?\)", text)[0] for text in texts]
    assert told[0] == told[1] and "south rather than north" in told[0]


def test_the_baseline_of_counts_knows_their_exposure(text_of):
    rng = np.random.default_rng(0)
    days, x = rng.integers(1, 200, 120), rng.normal(size=120)
    data = pl.DataFrame({"days": days, "x": x, "n": rng.poisson(days * np.exp(0.3 * x))})
    text = text_of(lb.fit("n ~ x + offset(log(days))", data, "poisson"), data)
    counts = data["n"].to_numpy()
    error = np.sqrt(np.mean((counts - days * counts.sum() / days.sum()) ** 2))
    assert f"one common rate would miss by {number(error)}." in text and "effect of days" in text


def test_a_classifiers_precision_is_not_the_beta_familys(text_of):
    data = table()["a", "c"]
    text = text_of(lb.fit("c ~ a", data), data)
    assert "Precision and recall" in text and "variance is mean" not in text


def test_the_largest_difference_among_many_idle_levels_is_called_chance(text_of):
    n_unhedged = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        data = pl.DataFrame({"y": rng.normal(size=360), "k": list("abcdefghijkl") * 30})
        text = text_of(lb.fit("y ~ k", data, "ols"), data)
        n_unhedged += "the largest of 66 differences between levels, and may be chance" not in text
    assert n_unhedged <= 4  # of which one is due, where an ordinary interval gives 16
    data = data.with_columns(y=pl.col("y") + 2 * (pl.col("k") == "c"))
    assert "may be chance" not in text_of(lb.fit("y ~ k", data), data)
