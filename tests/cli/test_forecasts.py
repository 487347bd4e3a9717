"""`linbayes forecast` and `linbayes backtest` give what Python does."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import run, same_tables

HOSTILE = "=<script>$x$"
SERIES = "sold", "--time", "month", "--by", "shop", "--ahead", 3
OPTIONS = {"time": "month", "by": "shop", "ahead": 3}


@pytest.fixture
def sales(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    months = np.arange("2020-01", "2023-01", dtype="datetime64[M]").astype("datetime64[D]")
    sold = np.random.default_rng(0).normal(100, 5, 72).round(1)
    rows = pl.DataFrame(
        {"shop": np.repeat([HOSTILE, "b"], 36), "month": np.tile(months, 2), "sold": sold}
    )
    rows.write_parquet("sales.parquet")
    return rows


def printed(*arguments):
    return pl.read_csv(io.StringIO(run(*arguments).stdout), try_parse_dates=True)


def test_a_workbook_is_forecast_to_a_workbook_with_a_page(sales):
    sales.filter(shop="b").write_excel("sales.xlsx")
    result = run("forecast", "sales.xlsx", *SERIES, "-o", "next.xlsx", "--report", "next.html")
    assert "1 series. Step: month." in result.stderr
    same_tables(pl.read_excel("next.xlsx"), lb.forecast(sales.filter(shop="b"), "sold", **OPTIONS))
    assert Path("next.html").read_text().count("<img") == 2


def test_a_label_stays_text_on_the_page(sales):
    lb.Forecaster(sales, "sold", time="month", by="shop").report("page.html", 3, total=True)
    page = Path("page.html").read_text()
    pictures = b"".join(map(base64.b64decode, re.findall('base64,(.*?)"', page))).decode()
    for text in page, pictures:
        assert "<script" not in text and "=&lt;script&gt;$x$" in text


def test_totals_orders_and_saved_series(sales):
    asked = "--total", "--total-over", "shop", "--under", 3, "--over", 1, "--quantiles", "0.1,0.9"
    options = {"total": ["shop", "month"], "loss": lb.UnitLoss(3, 1), "quantiles": [0.1, 0.9]}
    expected = lb.forecast(sales, "sold", **OPTIONS, **options)
    same_tables(printed("forecast", "sales.parquet", *SERIES, *asked, "--save", "f.json"), expected)
    same_tables(printed("forecast", "f.json", "--ahead", 3, *asked), expected)
    assert "What was chosen" in run("summary", "f.json").stdout
    assert [row["step"] for row in json.loads(run("summary", "f.json", "--json").stdout)] == [
        "month"
    ] * 2
    assert "holds fitted series" in run("predict", "f.json", "sales.parquet", status=2).stderr


def test_a_backtest_takes_a_count_of_origins_or_their_times(sales):
    expected = lb.backtest(sales, "sold", origins=2, **OPTIONS)
    for origins in "2", "2022-06-01,2022-09-01":
        same_tables(printed("backtest", "sales.parquet", *SERIES, "--origins", origins), expected)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (("sold", "--ahead", 3), "with --time"),
        (SERIES[1:], "name the column to forecast"),
        ((*SERIES, "-o", "sales.parquet"), "is also an input"),
        ((*SERIES, "-o", "a.csv", "--report", "a.csv"), "one name"),
        ((*SERIES, "--future", "sales.parquet"), "is for saved series"),
    ],
)
def test_bad_flags_get_one_message(sales, arguments, told):
    assert told in run("forecast", "sales.parquet", *arguments, status=2).stderr
