"""Each check's power on a planted fault, and its false alarms on right models."""

import datetime as dt

import numpy as np
import polars as pl
import pytest
from scipy.signal import lfilter

import linbayes as lb
from tests.support import no_warnings, quick_and_long, run, shared, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def faults(formula, data, model="auto", **options):
    found = lb.fit(formula, data, model, **options).diagnose(data).filter(~pl.col("passed"))
    return dict(found["check", "remedy"].rows())


def test_the_wool_needs_a_log():
    data = shared("answers/wool.csv")
    assert next(iter(faults("cycles ~ len + amp + load", data).values())) == "log(cycles)"
    assert faults("log(cycles) ~ len + amp + load", data) == {}


def test_the_mares_are_alike_in_time():
    data, formula = shared("wider/ovary.csv"), "follicles ~ sine + cosine + time + (1 | mare)"
    assert faults(formula, data)["serial correlation"] == "ar1(time | mare)"
    assert "serial correlation" not in faults(f"{formula} + ar1(time | mare)", data)


def test_the_biochemists_have_too_many_zeros():
    data, formula = shared("wider/biochemists.csv"), "art ~ ment + kid5"
    assert faults(formula, data, "poisson")["zeros"] == 'zeros="~ ment + kid5"'
    assert "zeros" not in faults(formula, data, "negbin")


def panel(rng):
    """Twenty sites on ten days, with two numbers, a category and columns that no model uses."""
    day = np.tile(np.arange(10), 20)
    return pl.DataFrame(
        {
            "x": rng.normal(size=200),
            "z": rng.uniform(-2, 2, 200),
            "kind": rng.choice(list("abc"), 200),
            "site": np.repeat([f"s{at}" for at in range(20)], 10),
            "day": [dt.date(2026, 1, 1) + dt.timedelta(7 * int(each)) for each in day],
            "id": np.arange(200),
            "clerk": rng.choice(list("pqrstu"), 200),
        }
    )


def by_site(rng, sd):
    return np.repeat(sd * rng.normal(size=20), 10)


def drifting(rng):
    return lfilter([0.87], [1, -0.5], rng.normal(size=(20, 30)))[:, -10:].ravel()


PLAIN, GROUPED = "y ~ x + z + kind", "y ~ x + z + kind + (1 | site)"
# The response from a generator, x and z; the model; the remedy; and the model that follows it.
PLANTED = {
    "zeros": (
        lambda rng, x, z: rng.poisson(np.exp(1 + x / 3)) * (rng.random(200) > 0.2),
        (PLAIN, "poisson"),
        'zeros="~ x + z + kind"',
        (PLAIN, {"zeros": "~ x + z + kind"}),
    ),
    "serial correlation": (
        lambda rng, x, z: x + by_site(rng, 1) + drifting(rng),
        (GROUPED, "reml"),
        "ar1(day | site)",
        (f"{GROUPED} + ar1(day | site)", {}),
    ),
    "log": (
        lambda rng, x, z: np.exp(2 + x / 4 + z / 5 + rng.normal(size=200) / 5),
        (PLAIN, "ols"),
        "log(y)",
        ("log(y) ~ x + z + kind", {}),
    ),
    "interaction": (
        lambda rng, x, z: x + z + 0.3 * x * z + rng.normal(size=200),
        (PLAIN, "ols"),
        "x:z",
        (f"{PLAIN} + x:z", {}),
    ),
    "slopes": (
        lambda rng, x, z: x * (1 + by_site(rng, 0.6)) + by_site(rng, 1) + rng.normal(size=200),
        (GROUPED, "reml"),
        "(1 + x | site)",
        ("y ~ x + z + kind + (1 + x | site)", {}),
    ),
}


@pytest.mark.parametrize("check", PLANTED)
@quick_and_long("repeats, least", (8, 0.6), (60, 0.8))
def test_a_planted_fault_is_found_and_its_remedy_mends_it(check, repeats, least):
    response, (formula, model), remedy, (mended, options) = PLANTED[check]
    rng, found = np.random.default_rng(0), []
    for at in range(repeats):
        data = panel(rng)
        data = data.with_columns(y=response(rng, data["x"].to_numpy(), data["z"].to_numpy()))
        found.append(faults(formula, data, model).get(check) == remedy)
        if not at:
            assert check not in faults(mended, data, model, **options)
    print(f"{check}: found in {np.mean(found):.1%}")
    assert np.mean(found) >= least


SOUND = {
    "ols": (PLAIN, lambda rng, eta: 8 + eta + rng.normal(size=200)),
    "reml": (GROUPED, lambda rng, eta: 8 + eta + by_site(rng, 1) + rng.normal(size=200)),
    "poisson": (GROUPED, lambda rng, eta: rng.poisson(np.exp(eta + by_site(rng, 0.5)))),
    "negbin": (PLAIN, lambda rng, eta: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, 200))),
    "bayes-logistic": (GROUPED, lambda rng, eta: eta + by_site(rng, 1) > rng.logistic(size=200)),
    "gamma": (PLAIN, lambda rng, eta: np.exp(eta) * rng.gamma(4, 0.25, 200)),
    "ordinal": (PLAIN, lambda rng, eta: np.digitize(eta + rng.logistic(size=200), [-1, 0, 2])),
    "cox": (
        "Surv(y, y < 2) ~ x + z + kind",
        lambda rng, eta: rng.exponential(np.exp(-eta)).clip(0, 2),
    ),
}


def false_alarms(model, repeats, rng):
    (formula, response), alarms = SOUND[model], []
    for _ in range(repeats):
        data = panel(rng)
        y = response(rng, (0.3 + 0.5 * data["x"] - 0.3 * data["z"]).to_numpy())
        alarms.append(bool(faults(formula, data.with_columns(y=y), model)))
    print(f"{model}: faulted in {np.mean(alarms):.1%}")
    return np.mean(alarms)


@pytest.mark.calibration
def test_the_whole_table_seldom_faults_a_right_model():
    """A finding must also be large enough to matter, so alarms have no lower bound."""
    shares = [false_alarms(model, 60, np.random.default_rng(1)) for model in SOUND]
    assert max(shares) <= 0.1 and np.mean(shares) <= 0.06


@pytest.mark.parametrize(
    "formula, outcome",
    [
        ("c ~ a", pl.when(c="yes").then(pl.col("g"))),
        ("y ~ a", (pl.col("y") // 3).cast(pl.String) + " and up"),
        ("Surv(u, e) ~ a", pl.when("e").then(pl.lit("died")).otherwise(pl.lit("alive"))),
    ],
)
def test_a_column_that_gives_the_response_away_is_never_advised(formula, outcome):
    data = wide_table(300)["a", "g", "c", "y", "u", "e"].with_columns(status=outcome)
    data = data.select(
        "a",
        "status",
        *(name for name in "cyue" if name in formula.split("~")[0].replace("Surv", "")),
    )
    found = lb.fit(formula, data).diagnose(data)
    assert "status, which may be an outcome" in found.filter(check="outcomes")["finding"][0]
    assert not found["remedy"].str.contains("status").any()


def test_neither_a_sorted_response_nor_a_measured_column_is_a_time():
    data = wide_table(300)["a", "b", "y"].sort("y").with_row_index("id")
    assert "serial correlation" not in faults("y ~ a", data.rename({"b": "time"}))
    rng, sites = np.random.default_rng(0), np.repeat(list("abcdefgh"), 10)
    apart = {"site": sites, "y": np.repeat(1000 * rng.normal(size=8), 10) + rng.normal(size=80)}
    assert faults("y ~ 1", apart)["groups"] == "(1 | site)"


def test_an_unreadable_column_that_no_one_asked_for_is_passed_over(tmp_path):
    data = wide_table()["a", "y"].with_columns(dose=pl.Series([*map(str, range(149)), "oops"]))
    data.write_csv(path := tmp_path / "rows.csv")
    assert lb.fit("y ~ a", path).diagnose(path)["passed"].all()


def test_large_prices_get_no_hint_about_counts():
    rng = np.random.default_rng(0)
    size = rng.normal(size=200)
    with no_warnings():
        lb.fit("price ~ size", {"size": size, "price": np.exp(12 + size).round()})


def test_the_command_line_gets_flags_to_paste(tmp_path):
    rows, model, page = (tmp_path / name for name in ("rows.csv", "m.json", "page.html"))
    wide_table(400)["a", "b", "mz"].write_csv(rows)
    run("fit", rows, "mz ~ a + b", "--model", "poisson", "-o", model)
    said = " ".join(run("diagnose", model, rows).stdout.split())
    assert "Try: --zeros '~ a + b'" in said and "Try: --model negbin" in said
    run("report", model, rows, "-o", page)
    assert "--model negbin" in page.read_text("utf-8")
