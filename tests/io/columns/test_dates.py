"""Periods, dates in digits alone and years of two digits."""

from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import linbayes as lb
from tests.io.helpers import days, read, saved, terms
from tests.support import close, run

MONTHS = pd.date_range("2018-09-01", periods=30, freq="MS")
QUARTERS = pd.date_range("2004-07-01", periods=30, freq="QS")
WEEKS = pd.date_range("2020-11-02", periods=30, freq="W-MON")
DAYS = pd.date_range("2023-12-20", periods=30)
Y = np.cumsum(np.random.default_rng(0).normal(size=30))
SPELLINGS = [
    *(
        (MONTHS, how)
        for how in ("%b-%y", "%B %Y", "%b%Y", "%Y %b", "%m/%Y", "%m.%Y", "%YM%m", "%Y%m")
    ),
    *((QUARTERS, how) for how in ("%YQ{}", "%Y-Q{}", "%Yq{}", "Q{} %Y")),
    *((WEEKS, how) for how in ("%G-W%V", "%GW%V", "%G-W%V-%u")),
    *((DAYS, how) for how in ("%Y%m%d", "%d%b%Y")),
]


def since_1970(moments):
    return ((moments - pd.Timestamp(0)) / pd.Timedelta(days=1)).tolist()


def column(folder, name, cells):
    return saved(folder, f"y,{name}\n" + "".join(f"{at}.5,{x}\n" for at, x in enumerate(cells)))


@pytest.mark.parametrize("moments, how", SPELLINGS, ids=[how for _, how in SPELLINGS])
def test_a_period_stands_for_its_first_day(moments, how, tmp_path):
    cells = [moment.strftime(how).format(moment.quarter) for moment in moments]
    name = "date" if cells[0].isdecimal() else "t"
    path = column(tmp_path, name, cells)
    assert read(path, name) == since_1970(moments)
    model = lb.fit(f"y ~ {name}", path, "ols")
    alone = model.predict(column(tmp_path, name, cells[1:2]))["mean"]
    close(alone, model.predict({name: [moments[1].date()]})["mean"])


def test_months_as_numbers_give_the_series_that_dates_give(tmp_path):
    numbers = (MONTHS.year * 100 + MONTHS.month).to_numpy()
    lb.fit("y ~ ar1(t)", {"y": Y[:28], "t": numbers[:28]}, date_format="%Y%m").save(
        tmp_path / "m.json"
    )
    expected = lb.fit("y ~ ar1(t)", {"y": Y[:28], "t": MONTHS[:28].to_numpy()})
    upper = expected.predict({"t": MONTHS[28:29].to_numpy()})["upper"]
    assert numbers[28] == 202101
    for new in [202101], [202101.0], ["2021-01"]:
        close(lb.load(tmp_path / "m.json").predict({"t": new})["upper"], upper)
    assert (
        terms(lb.fit("y ~ C(t)", {"y": Y, "t": np.resize(numbers[:5], 30)}))[1] == "C(t)[T.201810]"
    )
    with pytest.raises(lb.InputError, match="202001 would count days"):
        lb.fit("y ~ I(month >= 202001)", {"y": Y, "month": numbers})
    with pytest.raises(lb.InputError, match=r'"999999" \(row 30\)'):
        lb.fit("y ~ month", {"y": Y, "month": [*numbers[:29], 999_999]})


def test_a_question_takes_months_as_the_data_has_them():
    rows = {"y": Y, "ym": (MONTHS.year * 100 + MONTHS.month).to_numpy()}
    means = lb.fit("y ~ ym", rows).means("ym", rows, at=[201901, 20190101, "2019-01-01"])[
        "estimate"
    ]
    close(means, [means[2]] * 3)


def test_a_name_tells_weeks_and_quarters_in_digits():
    weeks = [int(f"{week:%G%V}") for week in WEEKS]
    assert read({"week": weeks}, "week") == since_1970(WEEKS)
    quarters = (QUARTERS.year * 100 + QUARTERS.quarter).to_numpy()
    assert read({"quarter": quarters}, "quarter") == since_1970(QUARTERS)


def test_what_only_looks_like_dates_is_left_alone(tmp_path):
    prices = np.random.default_rng(0).integers(190_000, 210_000, 50).tolist()
    assert read({"price": prices}, "price") == prices
    assert read({"id": [200101, 200102, 200103, 200104]}, "id")[0] == 200101
    for cells in [f"{day:%b-%d}" for day in DAYS], ["12/2019", "13/2019"], ["2011-12", "2012-13"]:
        assert read(column(tmp_path, "t", cells), "t") == cells


def test_a_stray_among_periods_is_named(tmp_path):
    with pytest.raises(lb.InputError, match=r'"2005Q5" \(row 3\)'):
        read(column(tmp_path, "t", ["2005Q1", "2005Q2", "2005Q5"]), "t")


def test_two_digit_years(tmp_path):
    soon = date.today().year + 2
    cells, expected = ["03/14/75", f"03/14/{soon % 100}"], days("1975-03-14", f"{soon}-03-14")
    assert read(column(tmp_path, "due", cells), "due") == expected
    with pytest.raises(lb.InputError, match=f"{soon - 100} or {soon}"):
        read(column(tmp_path, "birth_date", cells), "birth_date")
    for options in [], ["--date-format", "%m/%d/%y"]:
        path = column(tmp_path, "t", ["03/14/75", "03/14/68", "03/14/71"])
        assert "1968 or 2068" in run("fit", path, "y ~ t", *options, status=2).stderr


@pytest.mark.parametrize("frequency", ["M", "Q", "W", "W-WED", "D", "h", "min", "s"])
def test_periods_of_pandas_from_every_source(frequency, tmp_path):
    periods = pd.period_range("1969-12-30", periods=6, freq=frequency).insert(2, pd.NaT)
    frame = pd.DataFrame({"t": periods})
    frame.to_parquet(tmp_path / "parquet")
    frame.to_feather(tmp_path / "feather")
    for data in frame, pa.Table.from_pandas(frame), tmp_path / "parquet", tmp_path / "feather":
        close(read(data, "t"), since_1970(periods.to_timestamp()))
        assert read(data, "t", "text")[0] == str(periods[0])


def test_a_period_of_a_year_is_its_number():
    assert read(pd.DataFrame({"t": pd.period_range("1969", periods=2, freq="Y")}), "t") == [
        1969,
        1970,
    ]


@pytest.mark.parametrize("index", [MONTHS, MONTHS.rename("month"), MONTHS.to_period()])
def test_an_index_of_dates_is_a_column_that_the_dot_leaves_out(index):
    frame, name = pd.DataFrame({"y": Y, "x": np.sin(Y)}, index), index.name or "index"
    assert read(frame, name) == since_1970(MONTHS)
    assert terms(lb.fit("y ~ .", frame)) == ["Intercept", "x"]
    assert lb.fit(f"y ~ ar1({name})", frame).predict(frame).index.equals(index)


def test_the_index_of_a_panel():
    index = pd.MultiIndex.from_product([["p", "q"], MONTHS[:15]], names=["firm", "month"])
    assert read(pd.DataFrame({"y": Y}, index), "firm") == ["p"] * 15 + ["q"] * 15
