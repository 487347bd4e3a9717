"""What is written reads back the same, and never runs in a spreadsheet."""

import zipfile
from datetime import UTC, date, datetime

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.io.write import write_table
from tests.io.helpers import days, read, saved
from tests.support import close, run, table

TEXTS = [
    "+N",
    "-A1",
    "=1+1",
    "@x",
    "'+N",
    "''=2",
    "'tis",
    "'-5",
    "-5",
    "007",
    "{=A1}",
    "a",
    "ftp://a",
]
TEXTS += ["<r><t>x</t></r>"]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet", "a.xlsx"])
def test_text_and_names_come_back(name, tmp_path):
    frame = pl.DataFrame({"-id": TEXTS, "y": np.arange(len(TEXTS)) / 4})
    write_table(frame.iter_slices(5), tmp_path / name)
    assert read(tmp_path / name, "-id") == TEXTS
    assert read(tmp_path / name, "y") == frame["y"].to_list()


def test_nothing_that_is_written_runs(tmp_path):
    for name in "a.csv", "a.xlsx":
        write_table([pl.DataFrame({"=id": TEXTS})], tmp_path / name)
    cells = (tmp_path / "a.csv").read_text().splitlines()
    assert [cell for cell in cells if cell[0] in "=+-@"] == ["-5"]
    sheet = zipfile.ZipFile(tmp_path / "a.xlsx").read("xl/worksheets/sheet1.xml")
    assert sheet.count(b't="inlineStr"') == len(TEXTS) + 1
    assert b"<f>" not in sheet and b"<f " not in sheet and b"hyperlink" not in sheet


@pytest.mark.parametrize("name", ["next.csv", "next.xlsx"])
def test_a_suggested_sheet_has_the_levels_of_its_model(name, tmp_path):
    rows = {"y": np.sin(np.arange(30)), "n": np.resize(["+N", "-N", "none"], 30)}
    lb.fit("y ~ n", rows).save(model := tmp_path / "m.json")
    run("suggest", model, "n=+N,-N", "-n", 2, "-o", tmp_path / name)
    assert set(lb.load(model).predict(tmp_path / name, keep="n")["n"]) <= {"+N", "-N"}


def test_a_kept_identifier_gains_no_quote_however_often_it_is_kept(tmp_path):
    lb.fit("y ~ a", table()).save(model := tmp_path / "m.json")
    path = saved(tmp_path, "id,a\n-A1,1\n007,2\n")
    for name in "1.csv", "2.xlsx", "3.csv":
        run("predict", model, path, "--keep", "id,a", "-o", path := tmp_path / name)
        assert read(path, "id", "text") == ["-A1", "007"]
    close(read(path, "mean"), lb.load(model).predict({"a": [1, 2]})["mean"])


def test_a_workbook_keeps_what_excel_would_change(tmp_path):
    frame = pl.DataFrame(
        {
            "id": [2**53 + 1, 7, None],
            "x": [np.inf, np.nan, 0.1],
            "ok": [True, None, False],
            "day": [date(1850, 1, 2), date(2024, 2, 29), None],
            "moment": [datetime(1970, 1, 2, 12, tzinfo=UTC)] * 3,
        }
    )
    write_table([frame], path := tmp_path / "a.xlsx")
    assert read(path, "id", "text") == [str(2**53 + 1), "7", None]
    assert read(path, "x") == [np.inf, None, 0.1]
    assert read(path, "ok") == [1, None, 0]
    assert read(path, "day") == days("1850-01-02", "2024-02-29", None)
    assert read(path, "moment") == [1.5] * 3


@pytest.mark.parametrize("values", [np.zeros(2**20), ["x" * 40_000], [[1]]], ids=range(3))
def test_what_a_sheet_cannot_hold_is_refused(values, tmp_path):
    with pytest.raises(lb.InputError, match="parquet"):
        write_table([pl.DataFrame({"x": values})], tmp_path / "a.xlsx")
    assert not list(tmp_path.iterdir())
