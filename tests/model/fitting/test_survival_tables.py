"""Survival tables as clinics keep them are refused with the formula that is right."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close, run, same_tables


def clinic(n=150, seed=0):
    rng = np.random.default_rng(seed)
    x, day = rng.normal(size=n), np.timedelta64(1, "D")
    enrolled = np.datetime64("2019-01-01") + day * rng.integers(700, size=n)
    life, watched = np.ceil(rng.exponential(600 * np.exp(-x / 2))), rng.integers(30, 900, n)
    days, dead = np.minimum(life, watched).astype(int), pl.col("dead")
    columns = {"born": enrolled - day * rng.integers(15_000, 30_000, n), "enrolled": enrolled}
    columns |= {"last": enrolled + day * days, "days": days, "dead": life < watched, "x": x}
    return pl.DataFrame(columns).with_columns(
        died=pl.when(dead).then("last"),
        seen=pl.when(~dead).then("last"),
        to_death=pl.when(dead).then("days"),
        to_contact=pl.when(~dead).then("days"),
        months=(pl.col("days") / 30.4).round(1),
        outcome=pl.when(dead).then(pl.lit("dead")).otherwise(pl.lit("alive")),
        cause=pl.when(dead).then(pl.lit("cancer")),
        flag=pl.when(dead).then(1),
    )


def remedy(formula, data, **options):
    with pytest.raises(lb.InputError) as caught:
        lb.fit(formula, data, "cox", **options)
    return str(caught.value).partition(" Write: ")[2]


DURATION, FILLED = "Surv(last - enrolled, dead)", "Surv(coalesce(died, last) - enrolled, dead)"


@pytest.mark.parametrize(
    ("formula", "columns", "right"),
    [
        ("Surv(last, dead) ~ x", "", f"{DURATION} ~ x"),
        ("Surv(enrolled, last, dead) ~ x", "", f"{DURATION} ~ x"),
        ("Surv(last / 7, dead) ~ x", "", "Surv((last - enrolled) / 7, dead) ~ x"),
        ("Surv(died - enrolled, dead) ~ x", "born enrolled died last", f"{FILLED} ~ x"),
        ("Surv(died, dead) ~ x", "born enrolled died last", f"{FILLED} ~ x"),
        ("Surv(died, dead) ~ .", "enrolled died last", f"{FILLED} ~ ."),
        (
            "Surv(seen - enrolled, dead) ~ x",
            "enrolled died seen",
            "Surv(coalesce(seen, died) - enrolled, dead) ~ x",
        ),
        (
            "Surv(died - enrolled, died) ~ x",
            "enrolled died seen",
            "Surv(coalesce(died, seen) - enrolled, coalesce(died >= enrolled, 0)) ~ x",
        ),
        (
            "Surv(to_death, dead) ~ x",
            "to_death to_contact",
            "Surv(coalesce(to_death, to_contact), dead) ~ x",
        ),
        ("Surv(days, flag) ~ x", "", "Surv(days, coalesce(flag, 0)) ~ x"),
        ("Surv(days, cause == 'cancer') ~ x", "", "Surv(days, coalesce(cause == 'cancer', 0)) ~ x"),
        (f"{DURATION} ~ x * I(last - enrolled)", "", f"{DURATION} ~ x"),
        (f"{DURATION} ~ last + x + strata(dead)", "", f"{DURATION} ~ x"),
        (f"{DURATION} ~ x + days", "", f"{DURATION} ~ x"),
        ("Surv(days, dead) ~ x + offset(log(days)) + cause", "", "Surv(days, dead) ~ x"),
        (f"{DURATION} ~ .", "enrolled last died", f"{DURATION} ~ . - died"),
        ("Surv(days, dead) ~ .", "days months outcome", "Surv(days, dead) ~ . - months - outcome"),
    ],
)
def test_the_printed_formula_gives_the_right_fit(formula, columns, right):
    data = clinic().select(*columns.split(), "dead", "x") if columns else clinic()
    printed = remedy(formula, data)
    assert printed == right
    model = lb.fit(printed, data, "cox")
    same_tables(
        model.coefficients(), lb.fit("Surv(days, dead) ~ x", clinic(), "cox").coefficients()
    )
    assert model.stats["n_dropped"] == 0


def test_two_dates_that_give_the_time_through_the_dot():
    data = clinic().select("days", "dead", "enrolled", "last", "x")
    assert remedy("Surv(days, dead) ~ .", data) == "Surv(days, dead) ~ . - last"
    assert remedy("Surv(days, dead) ~ .^2", data) == "Surv(days, dead) ~ (. - last)^2"


def test_spans_between_dates_count_from_enrolment():
    data, middle = (
        clinic().filter(pl.col("days") > 9).with_row_index("id"),
        pl.col("enrolled") + pl.duration(days=5),
    )
    parts = (
        data.with_columns(a="enrolled", b=middle, dead=False),
        data.with_columns(a=middle, b="last"),
    )
    spans = pl.concat(parts).select("id", "born", "enrolled", "a", "b", "dead", "x")
    printed = remedy("Surv(a, b, dead) ~ x", spans, subject="id")
    assert printed == "Surv(a - enrolled, b - enrolled, dead) ~ x"
    assert remedy("Surv(a, b, dead) ~ x", spans.drop("enrolled")).startswith('Surv(a - "201')
    mended = remedy("Surv(a - enrolled, b - enrolled, dead) ~ x + x:I(b - enrolled)", spans)
    assert mended == printed


def test_what_is_known_at_entry_stands():
    data = clinic().with_columns(spent=pl.col("last") - pl.col("enrolled"), age=pl.col("x") + 60)
    plain = lb.fit("Surv(days, dead) ~ x", data, "cox")
    same_tables(lb.fit("Surv(spent, dead) ~ x", data, "cox").coefficients(), plain.coefficients())
    holed = data.with_columns(days=pl.when(pl.int_range(len(data)) % 5 > 0).then("days"))
    assert lb.fit("Surv(days, dead) ~ x", holed, "cox").stats["n_dropped"] == 30
    for formula in (
        f"{DURATION} ~ x + enrolled",
        "Surv(enrolled - born, last - born, dead) ~ I(enrolled - born)",
        "Surv(age, age + days / 365, dead) ~ age",
        'Surv(last - "2018-01-01", dead) ~ x',
    ):
        assert lb.fit(formula, data, "cox").stats["n_rows"] == len(data)


def test_a_fault_that_no_formula_mends():
    data = clinic()
    with pytest.raises(lb.InputError, match=r"to_death is empty in 100% .* as in coalesce"):
        lb.fit("Surv(to_death, dead) ~ x", data.select("to_death", "dead", "x"))
    with pytest.raises(lb.InputError, match="Take it out of noise"):
        lb.fit("Surv(days, dead) ~ x", data, "weibull", noise="~ dead")
    with pytest.raises(lb.InputError, match='add "" to censored'):
        lb.fit("Surv(days, cause) ~ x", data, censored=["lost"])


@pytest.mark.slow
def test_a_file_with_an_empty_date_of_death_answers_every_question(tmp_path):
    data, file, saved = clinic(), tmp_path / "clinic.csv", tmp_path / "model.json"
    data.select("enrolled", "died", "seen", "dead", "x").write_csv(file)
    printed = run("fit", file, "Surv(died, dead) ~ x", status=2).stderr.partition("Write: ")[2]
    run("fit", file, printed, "--model", "weibull", "-o", saved)
    model, plain = lb.load(saved), lb.fit("Surv(days, dead) ~ x", data, "weibull")
    assert model.validate(file, folds=3) == pytest.approx(plain.validate(data, folds=3))
    close(
        model.effects("x", file, time=300)["estimate"],
        plain.effects("x", data, time=300)["estimate"],
    )
    model.report(file, tmp_path / "page.html")
    assert "learned from 150 rows" in (tmp_path / "page.html").read_text()
