"""Calendar terms give what columns made by polars give, and holidays find their true effects."""

import json
import sys
from datetime import date

import numpy as np
import polars as pl
import pytest
from scipy.linalg import block_diag
from scipy.optimize import minimize

import linbayes as lb
from linbayes.formula import holiday_calendar
from tests.support import quick_and_long

pytestmark = pytest.mark.filterwarnings("error::linbayes.errors.DataWarning")

MONTHS = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split()  # noqa: SIM905
WEEKDAYS = "Mon Tue Wed Thu Fri Sat Sun".split()  # noqa: SIM905
HOLIDAYS = 'y ~ weekday(day) + holiday(day, "US")'


def hourly(n=600):
    rng = np.random.default_rng(0)
    when = np.datetime64("2021-01-01", "us") + rng.integers(26_000, size=n).astype("m8[h]")
    parts = pl.col("when").dt
    return pl.DataFrame({"when": when, "x": rng.normal(size=n)}).with_columns(
        year=parts.year(),
        month=parts.strftime("%b").cast(pl.Enum(MONTHS)),
        weekday=parts.strftime("%a").cast(pl.Enum(WEEKDAYS)),
        hour=parts.hour(),
        y=parts.month().sin() + parts.weekday() / 3 + parts.hour().cos() + rng.normal(size=n),
    )


def daily(first=2016, last=2020, seed=0):
    """Christmas takes 6 away, its eve adds 4, Thanksgiving takes 3, and a Saturday adds 1."""
    day = pl.date_range(date(first, 1, 1), date(last, 12, 31), eager=True).alias("day")
    month, of_month, weekday = day.dt.month(), day.dt.day(), day.dt.weekday()
    thanksgiving = (month == 11) & (weekday == 4) & of_month.is_between(22, 28)
    december = (month == 12) * (4.0 * (of_month == 24) - 6.0 * (of_month == 25))
    mean = 10.0 + (weekday == 6) + december - 3.0 * thanksgiving
    noise = np.random.default_rng(seed).normal(0, 0.5, len(day))
    return pl.DataFrame({"day": day, "mean": mean, "y": mean + noise})


def numbers(frame):
    return frame.select(pl.selectors.float()).to_numpy()


@pytest.mark.parametrize(
    ("written", "by_columns"),
    [
        ("year(when) + month(when) + hour(when)", "year + month + C(hour)"),
        ("weekday(when) * x + C(year(when))", "weekday * x + C(year)"),
        ("(1 | month(when)) + (1 | year(when)/weekday(when))", "(1 | month) + (1 | year/weekday)"),
        ("s(hour(when), period=24) + s(x, by=year(when))", "s(hour, period=24) + s(x, by=year)"),
        ('I(weekday(when) == "Sun") + I(hour(when) > 8)', 'I(weekday == "Sun") + I(hour > 8)'),
    ],
)
def test_a_part_of_a_date_is_the_column_that_polars_makes(written, by_columns, tmp_path):
    data = hourly()
    lb.fit(f"y ~ {written}", data, "reml").save(tmp_path / "model.json")
    model, expected = lb.load(tmp_path / "model.json"), lb.fit(f"y ~ {by_columns}", data, "reml")
    found = model.predict(data.select("when", "x"))
    np.testing.assert_allclose(numbers(found), numbers(expected.predict(data)), rtol=1e-4)


def test_levels_are_readable_and_in_the_calendars_order():
    model = lb.fit(
        'y ~ weekday(when) + C(month(when), baseline="Mar") + (1 | hour(when))', hourly()
    )
    terms = model.coefficients()["term"].to_list()
    assert terms[1:7] == [f"weekday(when)[T.{day}]" for day in WEEKDAYS[1:]]
    assert [term[-4:-1] for term in terms[7:]] == [name for name in MONTHS if name != "Mar"]
    assert model.groups()["level"].to_list() == list(map(str, range(24)))


def test_a_later_date_is_not_far_outside_a_cycle():
    model = lb.fit("y ~ month(when) + s(hour(when))", hourly())
    later, earlier = (model.predict({"when": [f"{year}-05-06 07:00"]}) for year in (2090, 2022))
    assert later.equals(earlier)


@pytest.mark.parametrize("question", ["means", "effects"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"column": "weekday{}"},
        {"column": "x", "at": [0, 1], "by": "weekday{}"},
        {"column": "month{}", "at": ["Jan", "Jul"], "given": {"weekday{}": "Sat"}},
        {"column": "year{}", "at": [2021, 2023]},
    ],
)
def test_questions_set_a_calendar_term_as_they_would_its_column(question, arguments):
    data, formula = hourly(300), "y ~ weekday{0} * x + year{0} + (1 | month{0})"
    answers = []
    for suffix in "(when)", "":
        ask = getattr(lb.fit(formula.format(suffix), data, "reml"), question)
        answers.append(ask(data=data, **json.loads(json.dumps(arguments).replace("{}", suffix))))
    np.testing.assert_allclose(numbers(answers[0]), numbers(answers[1]), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("month(x)", "needs dates"),
        ("holiday(year, 'US')", "needs dates"),
        ("I(month(when) == 'March')", "one of Jan, Feb"),
        ("holiday(when)", "needs a country"),
        ("holiday(when, 'XX')", "ISO code"),
        ("holiday(when, 'US', before=-1)", "from 0 to 31"),
        ("holiday(when, 'US'):x", "can't be in an interaction"),
    ],
)
def test_mistakes_are_named(term, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit(f"y ~ {term}", hourly(100))


def test_a_date_that_only_calendar_terms_read_has_no_slope():
    with pytest.raises(lb.InputError, match=r'no slope.*ask of "month\(when\)"'):
        lb.fit("y ~ month(when)", hourly()).effects("when", hourly())


@pytest.fixture(scope="module")
def holidays_model():
    return lb.fit(HOLIDAYS, daily())


def test_holidays_and_their_eves_are_learned_and_idle_days_shrunk(holidays_model):
    effects = holidays_model.effects("holiday(day, 'US')", daily(2020))
    by_day = {row["contrast"].split(" - ")[0]: row for row in effects.to_dicts()}
    truths = {"Christmas Day": -6.0, "Christmas Day -1": 4.0, "Thanksgiving Day": -3.0}
    for name, truth in truths.items():
        assert by_day[name]["estimate"] == pytest.approx(truth, abs=0.8)
    idle = [row for name, row in by_day.items() if name not in truths]
    assert np.mean([row["lower"] < 0 < row["upper"] for row in idle]) > 0.9


def test_holidays_are_random_effects_with_two_scales():
    data = daily(2018, 2020)
    days, y = data["day"].cast(pl.Float64).to_numpy(), data["y"].to_numpy()
    columns = holiday_calendar.HolidayColumns(holiday_calendar.holiday_calendar("US", days))
    x = np.column_stack([np.ones(len(y)), columns.at(days) @ block_diag(*columns.roots)])

    def solved(log_ratios):
        precisions = np.repeat(np.exp(log_ratios), list(map(len, columns.roots)))
        matrix = x.T @ x + np.diag(np.append(0.0, precisions))
        fitted = x @ np.linalg.solve(matrix, x.T @ y)
        log_determinant = np.linalg.slogdet(matrix)[1] - np.log(precisions).sum()
        return (len(y) - 1) * np.log(y @ (y - fitted)) + log_determinant, fitted

    restricted = minimize(lambda point: solved(point)[0], [-1.0, -1.0], method="BFGS")
    model = lb.fit('y ~ holiday(day, "US")', data, "reml")
    np.testing.assert_allclose(model.predict(data)["mean"], solved(restricted.x)[1], atol=2e-3)


def test_a_holiday_that_no_row_had_has_the_priors_spread(holidays_model):
    predicted = holidays_model.predict({"day": ["2023-06-19", "2023-09-04"]})
    juneteenth, labor_day = (predicted["upper"] - predicted["lower"]) / 4
    assert juneteenth > 1.5 > 0.6 > labor_day


@quick_and_long("repeats", (20,), (300,))
def test_intervals_on_later_holidays_hold(repeats):
    """The truths have long tails and no correlation, so they are not the prior's own."""
    data = daily(2019, 2021)
    days = data["day"].cast(pl.Float64).to_numpy()
    columns = holiday_calendar.HolidayColumns(holiday_calendar.holiday_calendar("US", days))
    x, is_later = columns.at(days), data["day"].dt.year().to_numpy() == 2021
    sizes = np.repeat([1.5, 1.0], list(map(len, columns.roots)))
    asked, rng, held = is_later & x.any(axis=1), np.random.default_rng(0), []
    for _ in range(repeats):
        mean = x @ (sizes * rng.standard_t(8, len(sizes)))
        rows = data.with_columns(y=mean + rng.normal(0, 0.7, len(mean)))
        model = lb.fit('y ~ holiday(day, "US")', rows.filter(~is_later))
        lower, upper = numbers(model.predict(rows.filter(asked))["mean_lower", "mean_upper"]).T
        held.append(np.mean((lower < mean[asked]) & (mean[asked] < upper)))
    assert abs(np.mean(held) - 0.95) < 0.02 + 2 * np.std(held) / repeats**0.5


def test_a_saved_model_keeps_its_own_holidays(holidays_model, tmp_path, monkeypatch):
    holidays_model.save(tmp_path / "model.json")
    holiday_calendar._calendar.cache_clear()
    monkeypatch.setitem(sys.modules, "holidays", None)
    loaded, later = lb.load(tmp_path / "model.json"), daily(2050, 2050)
    np.testing.assert_allclose(
        numbers(loaded.predict(later)), numbers(holidays_model.predict(later))
    )
    with pytest.raises(lb.InputError, match=r"holidays of 2006 to 2050.*row 1"):
        loaded.predict({"day": ["2051-01-01"]})


def test_an_update_and_any_order_of_rows_give_one_fit():
    first, second = daily(2018, 2019), daily(2020, 2020, seed=1)
    whole = lb.fit(HOLIDAYS, pl.concat([first, second]).reverse(), "reml")
    updated = lb.fit(HOLIDAYS, first, "reml").update(second)
    np.testing.assert_allclose(*(numbers(m.predict(second)) for m in (whole, updated)), rtol=1e-5)


@pytest.mark.parametrize(("label", "span"), [("left", 7), ("right", -7)])
def test_weeks_need_their_span_and_then_hold_their_holidays(label, span):
    weeks = daily(2010).group_by_dynamic("day", every="1w").agg(pl.sum("y", "mean"))[1:-1]
    if label == "right":
        weeks = weeks.with_columns(pl.col("day").dt.offset_by("6d"))
    with pytest.raises(lb.InputError, match=r"whole weeks apart\. Add span=7"):
        lb.fit('y ~ holiday(day, "US")', weeks)
    model = lb.fit(f'y ~ holiday(day, "US", span={span})', weeks)
    effect = model.effects("holiday", weeks, at=["ordinary day", "Thanksgiving Day"])
    assert effect["estimate"][0] == pytest.approx(-3, abs=1)


def test_months_are_refused():
    months = daily().group_by_dynamic("day", every="1mo").agg(pl.sum("y"))
    with pytest.raises(lb.InputError, match=r"month\(day\) holds their holidays"):
        lb.fit('y ~ holiday(day, "US")', months)


def test_the_summary_the_tests_and_the_report_tell_of_them(holidays_model, tmp_path):
    assert "scales of the holidays" in str(holidays_model.summary())
    tests = dict(lb.fit(HOLIDAYS, daily(), "reml").anova().select("term", "p_value").rows())
    assert max(tests["weekday(day)"], tests["holiday(day, 'US')"]) < 1e-10
    holidays_model.report(daily(), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "is Christmas Day rather than ordinary day" in page
    assert "Where weekday(day) is Sat" in page
    assert "Where day is" not in page
