"""Values that could be dates, amounts, codes or no answer are never settled by a guess."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import linbayes as lb
from tests.io.helpers import days, read, saved, terms
from tests.support import close

MONTHS = np.repeat([202311, 202312, 202401, 202402], 5)
Y = np.random.default_rng(0).normal(size=20)


def cells(folder, name, values, **options):
    text = f"y,{name}\n" + "".join(f"1,{value}\n" for value in values)
    return read(saved(folder, text), name, **options)


def test_months_under_another_name_get_one_answer_from_every_source(tmp_path):
    frame = pd.DataFrame({"y": Y, "t": MONTHS})
    for month, rows in frame.groupby("t"):
        rows.to_csv(tmp_path / f"{month}.csv", index=False)
    dated = lb.fit("y ~ month", {"y": Y, "month": MONTHS}, "ols").coefficients()["estimate"]
    for data in frame, frame[::-1], str(tmp_path / "*.csv"), dd.from_pandas(frame, 4):
        with pytest.raises(lb.InputError, match=r"date_format.*I\(t\)"):
            lb.fit("y ~ t", data, "ols")
        close(lb.fit("y ~ t", data, "ols", date_format="%Y%m").coefficients()["estimate"], dated)


def test_amounts_stay_numbers():
    slope = lb.fit("y ~ I(pop)", {"y": Y, "pop": MONTHS}, "ols").coefficients()["estimate"][1]
    close(slope, np.polyfit(MONTHS - 202311, Y, 1)[0])
    mean = lb.fit("pay ~ 1", {"pay": MONTHS}, "ols").coefficients()["estimate"][0]
    close(mean, MONTHS.mean())
    late = pd.DataFrame({"y": Y, "pop": [*MONTHS[:19], 202450]})
    assert terms(lb.fit("y ~ pop", dd.from_pandas(late, 4), "ols"))[1] == "pop"


@pytest.mark.parametrize(
    "name, values",
    [
        ("date", ["Jan-12", "Jan-19", "Jan-26", "Feb-02"]),
        ("date", ["Jan 10", "Jan 17", "Jan 24", "Feb 14"]),
        ("size", ["Mar-5", "Jun-10", "Nov-15"]),
        ("gene", ["SEPT10", "SEPT11", "MARCH10", "DEC10"]),
        ("week", ["2020-01", "2020-02"]),
    ],
)
def test_days_and_codes_are_levels(name, values, tmp_path):
    assert cells(tmp_path, name, values) == values


@pytest.mark.parametrize(
    "name, value, date_format, day",
    [
        ("quarter", "2020-02", None, "2020-04-01"),
        ("week", "2020-02", "%Y-%W", "2020-01-13"),
        ("week", "2020-02", "%G-%V", "2020-01-06"),
        ("weekly_sales_month", "202002", None, "2020-02-01"),
        ("headquarters_month", "202002", None, "2020-02-01"),
        ("month", "202311.0", None, "2023-11-01"),
        ("month", "Jan-19", None, "2019-01-01"),
        ("t", "25/11/63", "%d/%m/%y from 1930", "1963-11-25"),
        ("t", "25/11/05", "%d/%m/%y from 1930", "2005-11-25"),
        ("t", "25/11/75", "%d/%m/%y from 2000", "2075-11-25"),
    ],
)
def test_a_name_or_a_format_settles_a_date(name, value, date_format, day, tmp_path):
    assert cells(tmp_path, name, [value, ""], date_format=date_format) == [*days(day), None]


@pytest.mark.parametrize("frequency", ["Q-MAR", "Q-JAN", "Q-NOV"])
def test_a_fiscal_quarter_is_at_its_start(frequency):
    periods = pd.period_range("1969-01-01", periods=9, freq=frequency)
    assert read(pd.DataFrame({"t": periods}), "t") == days(*periods.start_time.strftime("%F"))


def test_ids_from_a_workbook_are_kept_whole(tmp_path):
    pd.DataFrame({"id": [1001], "x": [0.5]}).to_excel(tmp_path / "new.xlsx", index=False)
    model = lb.fit("y ~ x", {"y": Y, "x": Y**2}, "ols")
    assert str(model.predict(tmp_path / "new.xlsx", keep=["id"])["id"][0]) == "1001"


def test_no_row_is_lost_by_its_label(tmp_path):
    labels = {0: "Did not refuse", 1: "Missing 1-5 teeth", 2: "Unknown primary", 9: "Refused"}
    path = tmp_path / "rows.dta"
    pd.DataFrame({"x": [0, 1, 2, 9]}).to_stata(path, value_labels={"x": labels})
    with pytest.raises(lb.InputError, match=r'but 9 \("Refused"\) may'):
        read(path, "x", "number")
    assert read(path, "x", "number", missing=["Refused"]) == [0, 1, 2, None]


def test_the_index_of_a_dask_frame_is_a_column():
    frame = pd.DataFrame({"y": Y, "x": Y**2}, pd.date_range("2020-01-01", periods=20, name="t"))
    expected = lb.fit("y ~ t", frame, "ols").coefficients()["estimate"]
    close(lb.fit("y ~ t", dd.from_pandas(frame, 3), "ols").coefficients()["estimate"], expected)
    assert terms(lb.fit("y ~ .", dd.from_pandas(frame, 3), "ols")) == ["Intercept", "x"]


@pytest.mark.filterwarnings("ignore:The digits")
@pytest.mark.parametrize("levels", [["01", "02"], ["a", "b"]])
def test_text_that_starts_empty_is_text_through_dask(levels):
    frame = pd.DataFrame({"y": Y, "g": pd.array([None] * 10 + levels * 5, dtype="string")})
    expected = ["Intercept", f"g[T.{levels[1]}]"]
    assert terms(lb.fit("y ~ g", dd.from_pandas(frame, 2), "ols")) == expected


def test_a_late_row_settles_that_the_day_is_first(tmp_path):
    dates = cells(tmp_path, "t", ["02/01/2020"] * 1_000_000 + ["13/01/2020"])
    assert [dates[0], dates[-1]] == days("2020-01-02", "2020-01-13")
