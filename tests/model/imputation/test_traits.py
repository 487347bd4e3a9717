"""A trait that one row of a group has, and survival tables whose spans repeat or lack things."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
HAZARD = "Surv(start, stop, dead) ~ arm + age"


def animals(n_groups, size=4):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(n_groups), size)
    visit, diet = np.tile(np.arange(size), n_groups), np.array(["a", "b"])[g % 2]
    y = 5 * (diet == "b") + visit + rng.normal(size=n_groups)[g] + rng.normal(size=len(g))
    return pl.DataFrame({"g": g, "visit": visit, "diet": diet, "y": y})


def spans(n=90):
    """Each subject has three spans, and each span repeats the subject's end and fate."""
    rng, who, span = np.random.default_rng(1), np.repeat(np.arange(n), 3), np.tile([0, 1, 2], n)
    arm, age, fate = rng.integers(2, size=n), rng.normal(60, 8, n), rng.random(n) < 0.6
    end = rng.exponential(np.exp(arm + (60 - age) / 20))
    cuts = end[:, None] * np.c_[np.zeros(n), np.sort(rng.random((n, 2))), np.ones(n)]
    times = {"id": who, "span": span, "start": cuts[:, :3].ravel(), "stop": cuts[:, 1:].ravel()}
    traits = {"arm": np.array(["old", "new"])[arm][who], "age": age[who]}
    fates = {"dead": fate[who] & (span == 2), "end": end[who], "fate": 1 * fate[who]}
    return pl.DataFrame(times | traits | fates)


def only_where(data, condition, *names):
    return data.with_columns(pl.when(condition).then(pl.col(*names)))


@pytest.mark.parametrize(("n_groups", "twice"), [(4, 0), (16, 0), (16, 1)])
def test_a_column_recorded_once_is_a_trait_of_few_groups(n_groups, twice):
    data, formula = animals(n_groups, 8), "y ~ visit + diet + (1 | g)"
    once = only_where(data, pl.col("visit") <= (pl.col("g") < twice), "diet")
    model = lb.fit(formula, once, "reml", impute=True)
    same_tables(model.coefficients(), lb.fit(formula, data, "reml").coefficients(), 1e-5)
    assert "from other rows of the same group: diet" in str(model.summary())


def test_a_row_without_a_response_gives_its_groups_trait():
    data = only_where(animals(10), pl.col("visit") > 0, "y")
    once = only_where(data, pl.col("visit") == 0, "diet")
    model = lb.fit("y ~ diet", once, "ols", cluster="g", impute=True)
    same_tables(model.coefficients(), lb.fit("y ~ diet", data, "ols", cluster="g").coefficients())


@pytest.mark.parametrize("span", [0, 2])
def test_a_saved_model_fills_traits_from_a_tables_own_rows(span, tmp_path):
    data = spans()
    once = only_where(data, pl.col("span") == span, "arm", "age")
    lb.fit(HAZARD, once, "cox", subject="id", impute=True).save(tmp_path / "model.json")
    model, whole = lb.load(tmp_path / "model.json"), lb.fit(HAZARD, data, "cox", subject="id")
    once.head(100).write_csv(tmp_path / "1.csv")  # which parts one subject's spans
    once.slice(100).write_csv(tmp_path / "2.csv")
    for table in once, str(tmp_path / "*.csv"):
        assert model.evaluate(table)["n_rows"] == 90
        close(model.evaluate(table)["concordance"], whole.evaluate(data)["concordance"])
        close(
            model.validate(table, folds=3)["concordance"],
            whole.validate(data, folds=3)["concordance"],
        )
        same_tables(model.means("arm", table, time=1), whole.means("arm", data, time=1), 1e-6)
        close(
            model.predict(table, times=[1], keep="id")["p_after_1"],
            whole.predict(data, times=[1])["p_after_1"],
        )


def test_dask_predictions_take_a_trait_from_another_partition():
    dd, data = pytest.importorskip("dask.dataframe"), animals(12)
    model = lb.fit("y ~ diet", data, "ols", cluster="g", impute=True)
    once = only_where(data, pl.col("visit") == 0, "diet").sort("visit", "g").to_pandas()
    lazy = model.predict(dd.from_pandas(once, npartitions=4))
    close(lazy.compute(scheduler="sync")["mean"], model.predict(data.sort("visit", "g"))["mean"])


def test_a_hole_is_averaged_over_where_its_group_disagrees_or_has_no_label():
    model = lb.fit("y ~ diet", animals(12), "ols", cluster="g", impute=True)
    rows = {"g": [1, 1, 1, None, None], "diet": ["a", "b", None, "a", None]}
    unlabelled = model.predict({"diet": ["a", "b", None, "a", None]})["mean"]
    close(model.predict(rows)["mean"], unlabelled)
    assert unlabelled[0] + 1 < unlabelled[2] < unlabelled[1] - 1


@pytest.mark.parametrize("options", [{"subject": "id"}, {}])
def test_spans_may_not_repeat_their_subjects_end_or_fate(options):
    data = spans().drop("span")
    with pytest.raises(lb.InputError, match=r"Write: .* ~ \. - end - fate$"):
        lb.fit("Surv(start, stop, dead) ~ .", data, "cox", **options)
    with pytest.raises(lb.InputError, match="The end of follow-up can be read off end"):
        lb.fit("Surv(start, stop, dead) ~ age + end", data, "cox", **options)
    lb.fit("Surv(start, stop, dead) ~ . - end - fate", data, "cox", **options)


def test_a_trait_that_only_the_dead_have_is_still_refused():
    data = only_where(spans(), pl.col("dead"), "arm")
    with pytest.raises(lb.InputError, match=r"whether a subject has its event.*impute from"):
        lb.fit(HAZARD, data, "cox", subject="id", impute=True)


def test_rows_of_no_length_are_counted():
    data = spans().filter(pl.col("span") == 2)
    ended = data.with_columns(start=pl.when(pl.col("id") % 30 == 4).then("stop").otherwise("start"))
    with pytest.raises(lb.InputError, match=r"in 3 rows, of which the first is row 5.*Drop it"):
        lb.fit(HAZARD, ended, "cox")
    at_zero = data.with_columns(pl.col("end") * (pl.col("id") > 1), dead=True)
    with pytest.raises(lb.InputError, match=r"end is 0 at an event in 2 rows.*half the unit"):
        lb.fit("Surv(end, dead) ~ age", at_zero, "weibull")
