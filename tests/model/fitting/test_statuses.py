"""A third status is never censored unasked."""

import ast
import re
import shlex

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import run, same_tables


def cohort(statuses, n=90):
    rng = np.random.default_rng(0)
    column = pl.Series([statuses[at % len(statuses)] for at in range(n)])
    return pl.DataFrame({"t": rng.exponential(size=n), "x": rng.normal(size=n), "status": column})


def same_as_events(model, data, *events):
    marked = data.with_columns(e=pl.col("status").is_in(events).fill_null(False))
    plain = lb.fit("Surv(t, e) ~ x", marked, "weibull")
    same_tables(model.coefficients(), plain.coefficients())
    assert model.evaluate(data) == pytest.approx(plain.evaluate(marked))


def refusal(formula, data, **options):
    with pytest.raises(lb.InputError) as caught:
        lb.fit(formula, data, "weibull", **options)
    text = str(caught.value)
    listed = ast.literal_eval(re.search(r"censored=(\[.*?\])", text)[1])
    return text, listed


@pytest.mark.parametrize(
    ("statuses", "written", "events"),
    [
        (["alive", "dead", "lost"], 'status == "dead"', ["dead"]),
        ([0, 1, 2], "status == 2", [2]),
        ([0, 1, 2], "I(2 == status)", [2]),
        ([0, 1, 2, 3], "status >= 2", [2, 3]),
        ([0, 1, 2, 3], "(status == 1) + (status == 3)", [1, 3]),
    ],
)
def test_a_third_status_is_refused_with_a_remedy_that_works(statuses, written, events):
    data = cohort(statuses, 96)
    text, listed = refusal(f"Surv(t, {written}) ~ x", data)
    assert f"in {96 // len(statuses)} rows" in text
    response = re.search(r"write (.*) with censored", text)[1]
    same_as_events(lb.fit(f"{response} ~ x", data, "weibull", censored=listed), data, *events)


def test_one_value_on_the_censored_side_stands():
    data = cohort([0, 1, 2])
    same_as_events(lb.fit("Surv(t, status > 0) ~ x", data, "weibull"), data, 1, 2)
    wear = data.with_columns(status=np.linspace(0, 1, 90))
    assert lb.fit("Surv(t, status > 0.5) ~ x", wear, "cox").stats["n_events"] == 45


@pytest.mark.parametrize(
    ("statuses", "censored", "event"),
    [
        ([1, 2], [1], 2),
        ([1, 2], 1, 2),
        ([True, False], [True], False),
        (["Alive", "Dead"], "alive", "Dead"),
        (["death", None, "lost"], ["", "lost"], "death"),
        ([7.0, None], [None], 7.0),
    ],
)
def test_censored_values_of_any_type(statuses, censored, event, tmp_path):
    data = cohort(statuses)
    lb.fit("Surv(t, status) ~ x", data, "weibull", censored=censored).save(tmp_path / "m.json")
    same_as_events(lb.load(tmp_path / "m.json"), data, event)


@pytest.mark.parametrize("censored", [["alive"], ["alive", "lost"], ["alive", None]])
def test_several_causes_are_refused_with_two_remedies_that_work(censored):
    data = cohort([*censored, "death", "relapse", "death"])
    text, listed = refusal("Surv(t, status) ~ x", data, censored=censored)
    same_as_events(lb.fit("Surv(t, status) ~ x", data, "weibull", censored=listed), data, "death")
    either = lb.fit(
        re.search(r"write (.*)\.$", text)[1] + " ~ x", data, "weibull", censored=censored
    )
    same_as_events(either, data, "death", "relapse")


@pytest.mark.parametrize(
    ("status", "options"), [('status == "dead"', {}), ("status", {"censored": ["alive"]})]
)
def test_new_rows_may_bring_no_third_status(status, options):
    model = lb.fit(f"Surv(t, {status}) ~ x", cohort(["alive", "dead"]), "cox", **options)
    with pytest.raises(lb.InputError, match='status is "daed" in row 3, and the model knows only'):
        model.evaluate(cohort(["alive", "dead", "daed"]))


def test_a_censored_that_cannot_be_meant():
    data = cohort(["alive", "dead"])
    with pytest.raises(lb.InputError, match="needs a response such as Surv"):
        lb.fit("t ~ x", data, censored=["alive"])
    with pytest.raises(lb.InputError, match="makes that an event"):
        lb.fit('Surv(t, status == "dead") ~ x', data, censored=["dead"])
    with pytest.warns(lb.DataWarning, match='"lost", which status never is'):
        model = lb.fit("Surv(t, status) ~ x", data, "cox", censored=["alive", "lost"])
    assert model.evaluate(cohort(["alive", "dead", "lost"]))["n_events"] == 30


@pytest.mark.parametrize("statuses", [["alive", "dead", "lost to follow-up"], [0, 2, 1]])
def test_the_printed_flag_works(statuses, tmp_path):
    data, file = cohort(statuses), tmp_path / "rows.csv"
    data.write_csv(file)
    printed = run("fit", file, f"Surv(t, status == {statuses[1]!r}) ~ x", status=2).stderr
    flag = shlex.split(re.search(r"\((--censored .*)\)", " ".join(printed.split()))[1])
    run("fit", file, "Surv(t, status) ~ x", "--model", "weibull", *flag, "-o", tmp_path / "m.json")
    same_as_events(lb.load(tmp_path / "m.json"), data, statuses[1])
