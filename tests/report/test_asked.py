"""A report of one effect opens with the numbers that `effects` gives, and ranks no others."""

import html
import re

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.display.rounding import number
from linbayes.model.diagnostics import diagnosis
from linbayes.model.scoring import held_out
from linbayes.report import page
from tests import cohorts, trials
from tests.core.methods.test_varying_ratios import lives
from tests.support import (
    CENSORED,
    GAUSSIAN_CLASSIFIERS,
    MODELS,
    SEVERAL,
    formula_for,
    run,
    wide_table,
)

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.DataWarning")

DATA = wide_table()
COHORT = lives(500).select(
    "arm", "w", "g", "d", years="t", fate=pl.when(~pl.col("d")).then(pl.lit("alive")).otherwise("s")
)


@pytest.fixture
def pages(tmp_path, monkeypatch):
    """A function from a model, its rows and options to the page's text and its plots' titles."""
    monkeypatch.setattr(held_out, "_MOST_REFITS", 2)  # the scores play no part here
    monkeypatch.setattr(held_out, "_BATCHES", 2)

    def written(model, data, *, draws=False, **options):
        with monkeypatch.context() as patch:
            if not draws:
                patch.setattr(page, "pictures_of", lambda *_, **__: [])
                patch.setattr("linbayes.report.asked_section.if_it_suits", lambda *_: [])
            model.report(data, tmp_path / "page.html", **options)
        body = (tmp_path / "page.html").read_text(encoding="utf-8").partition("<main>")[2]
        text = html.unescape(re.sub(r"<.*?>", "", body)).strip()
        return text, [html.unescape(title) for title in re.findall(r'alt="([^"]+)"', body)]

    return written


def told(row, chance=False):
    """How a sentence writes one row of `effects`."""
    size = f"{number(100 * abs(row['estimate']))} percentage points" if chance else None
    return (
        f"is {size or number(abs(row['estimate']))} {'lower' if row['estimate'] < 0 else 'higher'}"
    )


KINDS = {
    name: (formula_for(name), name, {})
    for name in MODELS + CENSORED
    if name not in GAUSSIAN_CLASSIFIERS
}
KINDS |= {
    f"{name}*": (f"{y} ~ a + b + g{more}", *rest) for name, (y, more, *rest) in SEVERAL.items()
}
KINDS |= {
    "classes": ("k ~ a + b + g", "logistic", {}),
    "trials": ("cbind(m, o) ~ a + b + g", "logistic", {}),
    "two": ("y + m ~ a + b + g", "ols", {}),
    "groups": ("y ~ a + b + g + (1 | h)", "reml", {}),
    "strata": ("Surv(u, e) ~ a + b + strata(g)", "cox", {}),
}
QUICK = ["ols", "lasso", "logistic", "bayes-poisson", "cox", "weibull", "classes", "two", "groups"]


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in QUICK else pytest.mark.calibration) for k in KINDS]
)
def test_it_opens_with_the_effect_then_checks_and_ranks_no_other(kind, pages):
    formula, name, options = KINDS[kind]
    model = lb.fit(formula, DATA, name, **options)
    time = {"time": 2.0} if "Surv" in formula or "lognormal" in name else {}
    text, _ = pages(model, DATA, of="g", **time)
    assert text.startswith("The effect of g")
    order = ["Where g is north rather than east", "adjusted for a and b.", "Is the model wrong?\n"]
    places = [text.index(words) for words in (*order, "What was fitted")]
    assert places == sorted(places)
    assert not time or "the chance of surviving past 2" in text
    assert "The largest effects" not in text and "Where a is" not in text
    if "ordinal" not in name:  # which is told by the chance of a middle class or above
        for row in model.effects("g", DATA, **time).rows(named=True):
            assert told(row, bool(time or model.classes)) in text


def test_a_risk_has_its_ratio_and_is_of_all_the_rows(pages, monkeypatch):
    monkeypatch.setattr(diagnosis, "MOST_ROWS", 60)
    model = lb.fit("c ~ g * a + b", DATA, "logistic")
    text, titles = pages(model, DATA, draws=True, of="g", at=["south", "north"])
    asked = {"column": "g", "data": DATA, "at": ["south", "north"]}
    assert "rather than south, the chance" in text
    assert told(model.effects(**asked).row(0, named=True), chance=True) in text
    ratio = model.effects(**asked, ratio=True)["estimate"].item()
    assert re.search(rf"north / south\s*{ratio:.5g}", text)
    assert "lets the effect differ with a," in text
    assert titles == ["The fit along g", "Calibration"]


def test_a_number_is_told_by_usual_values_its_slope_and_its_shape(pages):
    data = DATA.with_columns(y=3 * pl.col("a") ** 2 + pl.col("y") / 3)
    model = lb.fit("y ~ s(a) + b", data)
    text, _ = pages(model, data, of="a")
    assert "y falls, then rises." in text and "No values of a were asked for" in text
    assert f"{model.effects('a', data)['estimate'].item():.5g}" in text
    text, _ = pages(model, data, of="a", at=[0, 1], given={"b": 2})
    assert text.startswith("The effect of a at b 2") and "adjusted for no other column" in text
    assert told(model.effects("a", data, at=[0, 1]).row(0, named=True)) in text


@pytest.mark.parametrize("name", ["cox", "bayes-hazard"])
def test_survival_is_at_the_time_that_was_asked_for_and_follows_a_varying_ratio(name, pages):
    model = lb.fit("Surv(years, d) ~ tv(arm) + tv(w)", COHORT, name)
    text, titles = pages(model, COHORT, draws=True, of="arm", time=0.5, times=[2])
    assert text.startswith("The effect of arm at 0.5 years") and "No time was asked" not in text
    assert told(model.effects("arm", COHORT, time=0.5).row(0, named=True), chance=True) in text
    ratios = re.findall(r"([\d.]+) \(95% interval: [\d.]+ to [\d.]+\) at ([\d.]+) year", text)
    table = model.coefficients(times=[float(time) for _, time in ratios]).filter(term="arm[T.b]")
    assert len(ratios) == 3
    assert [ratio for ratio, _ in ratios] == [number(value) for value in table["hazard_ratio"]]
    assert titles[:2] == ["Survival by arm", "The hazard ratio of arm over time"]
    assert not any("of w" in title for title in titles)


def test_a_fault_stands_beside_the_effect_and_a_default_time_is_said(pages):
    text, _ = pages(lb.fit("Surv(years, d) ~ arm + s(w)", COHORT, "cox"), COHORT, of="arm")
    assert "No time was asked for, so this is at" in text and "Try: tv(arm)" in text
    assert text.index("a check found a fault") < text.index("What it is adjusted for")


def test_an_arm_of_0_and_1_has_its_ratios_and_no_slope(pages):
    data = COHORT.with_columns(arm=1 * (pl.col("arm") == "b"), high=pl.col("w") > 0)
    model = lb.fit("Surv(years, d) ~ arm * high", data, "cox")
    text, _ = pages(model, data, of="arm", time=1)
    assert "for one unit of arm" not in text and "usual ones" not in text
    low, high = model.means("arm", data, time=1)["estimate"]
    ratio = model.effects("arm", data, time=1, ratio=True)["estimate"].item()
    assert ratio == pytest.approx(high / low) and re.search(rf"1 / 0\s*{ratio:.5g}", text)
    of_arm, _, further = model.coefficients()["estimate"]
    least, most = map(number, np.sort(np.exp([of_arm, of_arm + further])))
    assert f"The hazard ratio differs between the rows, from {least} to {most}." in text


@pytest.mark.parametrize("name", ["cox", "bayes-hazard"])
def test_chances_after_late_entry_say_where_they_start(name, pages):
    data = COHORT.with_columns(entry=50 + pl.col("w").abs().round(), many=3.0 + pl.col("d"))
    data = data.with_columns(age=pl.col("entry") + pl.col("years"))
    options = {"censored": "alive", "subject": False, "weights": "many", "weight_type": "sampling"}
    model = lb.fit("Surv(entry, age, fate) ~ arm", data, name, **options)
    text, _ = pages(model, data, of="arm", time=51)
    said = text.index("given survival to the first entry, at 50.")
    assert said < text.index("What it is adjusted for")
    ax = lb.plot.survival(model, data)
    assert ax.get_ylabel() == "Cumulative incidence from 50"
    assert {line.get_xdata()[0] for line in ax.lines} == {50} and ax.get_xlim()[0] > 49
    assert ax.texts[0].get_text() == str((data["entry"] == 50).sum())  # rows, and not weights


def test_a_check_is_named_once_for_all_the_causes(pages):
    data = cohorts.cohort()
    text, _ = pages(cohorts.fit("x + arm", data), data, of="arm", time=1)
    assert re.search(r"no fault: (.*?)\.", text)[1].count("proportional hazards") == 1


@pytest.mark.parametrize("terms", ["arm + w", "tv(arm) + s(w)"])
def test_each_cause_has_its_incidence_and_its_ratio(terms, pages):
    model = lb.fit(f"Surv(years, fate) ~ {terms}", COHORT, "cox", censored=["alive"])
    text, titles = pages(model, COHORT, draws="tv" in terms, of="arm", time=1)
    for row in model.effects("arm", COHORT, time=1).rows(named=True):
        sentence = f'the chance of "{row["cause"]}" by 1 year {told(row, chance=True)}'
        after = text[text.index(sentence) :].partition("\n")[0]
        times = [float(time) for time in re.findall(r"\) at ([\d.]+) year", after)] or None
        ratios = model.coefficients(part=row["cause"], times=times).filter(term="arm[T.b]")
        assert len(ratios) == (3 if "tv" in terms else 1)
        assert all(f"{number(ratio)} (95%" in after for ratio in ratios["hazard_ratio"])
    assert titles[:2] == ["The differences", "Cumulative incidence by arm"] * ("tv" in terms)


@pytest.mark.parametrize(
    ("options", "labels"),
    [({"model": "reml", "errors": "kenward-roger"}, ["v01", "v02", "v03"]), ({}, [2, 6, 12])],
)
def test_a_trial_of_visits_is_told_at_the_last_or_at_the_one_named(options, labels, pages):
    data = trials.trial(n_visits=3).drop("mean", "w")
    data = data.with_columns(pl.col("visit").replace_strict(["v01", "v02", "v03"], labels))
    model = lb.fit(trials.FORMULA, data, **options)
    second, last = model.effects("arm", data, by="visit").rows(named=True)[1:]
    text, titles = pages(model, data, draws=bool(options), of="arm")
    assert text.startswith(f"The effect of arm at visit {labels[2]}") and told(last) in text
    assert f"No visit was asked for, so this is at the last one, visit {labels[2]}." in text
    assert "adjusted for before." in text and f"{second['estimate']:.5g}" in text
    assert titles[:1] == ["The differences at every visit"] * bool(options)
    text, _ = pages(model, data, of="arm", time=labels[1])
    assert told(second) in text and told(last) not in text and "No visit" not in text
    with pytest.raises(lb.InputError, match="time names a visit"):
        pages(model, data, of="arm", time="7")


@pytest.mark.parametrize("name", ["ols", "bayes-linear"])
def test_a_curve_is_told_by_its_response_or_by_one_parameter(name, pages):
    rng, dose = np.random.default_rng(0), np.tile(np.geomspace(0.1, 100, 10), 6)
    is_new = np.arange(60) >= 30
    y = 10 * dose / (dose + np.where(is_new, 2, 6)) + rng.normal(0, 0.4, 60)
    data = pl.DataFrame({"dose": dose, "drug": np.where(is_new, "new", "known"), "y": y})
    model = lb.fit("y ~ hill(dose)", data, name, parameters={"ed50": "~ drug"})
    text, titles = pages(model, data, draws=name == "ols", of="drug")
    assert told(model.effects("drug", data).row(0, named=True)) in text
    assert titles[:1] == ["The fit along drug"] * (name == "ols")
    text, _ = pages(model, data, of="drug", part="ed50")
    assert text.startswith("The effect of drug on ed50") and "differ with" not in text
    assert f"ed50 {told(model.effects('drug', data, part='ed50').row(0, named=True))}" in text
    assert f"{model.effects('drug', data, part='ed50', ratio=True)['estimate'].item():.5g}" in text
    ratio = model.effects("drug", data, part="ed50", ratio=True)["estimate"].item()
    assert f"rather than known, ed50 is {number(ratio)} times as large" in text
    assert "adjusted for no other column" in text and "y ~ hill(dose); ed50 ~ drug" in text
    assert f"Always guessing the mean would miss by {number(y.std())}." in text
    assert "Where dose is" in pages(model, data, of="dose")[0]
    with pytest.raises(lb.InputError, match=r'no effect on top.*"top": "~ drug"'):
        pages(model, data, of="drug", part="top")
    with pytest.raises(lb.InputError, match=r'no effect on ed50.*"~ drug \+ dose"'):
        model.effects("dose", data, part="ed50", at=[1, 2])


def test_a_column_of_the_noise_alone_has_no_effect_to_tell(pages):
    model = lb.fit("y ~ a", DATA, "reml", noise="~ a + g")
    with pytest.raises(lb.InputError, match="g is only in the formula of the noise"):
        pages(model, DATA, of="g")
    assert "Where a is" in pages(model, DATA, of="a")[0]


def test_part_tells_of_one_cause(pages):
    data = cohorts.cohort(300)
    model = cohorts.fit("x + arm", data, "cox")
    text, _ = pages(model, data, of="arm", time=1, part="relapse")
    row = model.effects("arm", data, time=1).filter(cause="relapse").row(0, named=True)
    assert told(row, chance=True) in text and 'the chance of "death"' not in text


def test_the_command_line_takes_the_same_options(tmp_path, pages):
    COHORT.write_parquet(tmp_path / "rows.parquet")
    model = lb.fit("Surv(years, d) ~ arm * g + w", COHORT, "weibull")
    model.save(tmp_path / "model.json")
    files = [tmp_path / name for name in ("model.json", "rows.parquet")]
    flags = "--of", "arm", "--time", "1.5", "--at", "b,a", "--given", "g=north"
    run("report", *files, "-o", tmp_path / "shell.html", *flags)
    row = model.effects("arm", COHORT, at=["b", "a"], given={"g": "north"}, time=1.5).row(
        0, named=True
    )
    text = (tmp_path / "shell.html").read_text(encoding="utf-8")
    assert "<h1>The effect of arm at 1.5 years and g north</h1>" in text
    assert told(row, chance=True) in text


def test_a_columns_text_stays_text(tmp_path, pages):
    data = DATA.with_columns(pl.col("g").replace("north", "<b>north</b>")).rename({"g": "<i>"})
    pages(lb.fit("y ~ `<i>` + a", data, "ols"), data, of="<i>", title="A trial")
    written = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<b>" not in written and "<i>" not in written
    assert "<h2>The effect of &lt;i&gt;</h2>" in written


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ a + g", {"of": "b"}, "not a predictor"),
        ("y ~ a + g", {"of": ["a", "g"]}, "one column"),
        ("y ~ a + g", {"of": "g", "time": 2}, "use given"),
        ("y ~ a + g", {"of": "g", "at": ["east"]}, "two or more values"),
        ("y ~ a + g", {"of": "g", "given": {"g": "east"}}, "only once"),
        ("y ~ a + g", {"at": [1, 2]}, "Name its column"),
        ("y ~ a + twice", {"of": "a"}, "can't be told apart"),
        ("Surv(u, e) ~ a", {"time": 2}, "give times"),
        ("Surv(u, e) ~ a", {"of": "a", "time": 99}, "nothing is known at 99"),
        ("Surv(u, e) ~ a", {"of": "a", "time": "late"}, "time"),
    ],
)
def test_what_cannot_be_told_is_named(formula, options, message, pages, tmp_path):
    data = DATA.with_columns(twice=2 * pl.col("a"))
    model = lb.fit(formula, data, "cox" if "Surv" in formula else "ols")
    with pytest.raises(lb.InputError, match=message):
        pages(model, data, **options)
    assert not (tmp_path / "page.html").exists()
