"""Files that once lost rows or changed values in silence, through the command line."""

import csv
import io
import json
import random
import zipfile
from datetime import date, datetime, timedelta

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

import linbayes as lb
from linbayes.io.csv import parse
from tests.support import close, quick_and_long, run, same_models, shared, table

SLOPE = 1.966765
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def fitted(path, formula="y ~ x", *flags, model="ols"):
    """The statistics and estimates, and the warnings."""
    result = run("fit", path, formula, "--model", model, "--json", *flags)
    found = json.loads(result.stdout)
    return found["stats"] | {
        row["term"]: row["estimate"] for row in found["coefficients"]
    }, result.stderr


def refusal(path, formula="y ~ x", *flags):
    return run("fit", path, formula, "--model", "ols", *flags, status=2).stderr


def saved(folder, content, name="a.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "flags", "n_dropped"),
    [
        ("row_names.txt", [], 0),
        ("spaces.dat", [], 0),
        ("comments.csv", [], 0),
        ("comments.csv", ["--comment", "#"], 0),
        ("no_header.data", ["--names", "x,y,tree"], 0),
        ("stars.csv", ["--missing", "***", "--missing", "-999"], 2),
        ("stars.csv", ["--missing", "***,-999.0"], 2),
        ("empty_row.csv", [], 1),
        ("durations.xlsx", [], 0),
    ],
)
def test_the_shared_files_give_the_slope(name, flags, n_dropped):
    found, warned = fitted(shared(f"files/{name}"), "y ~ x", *flags)
    close(found["x"], SLOPE, 1e-6)
    assert (found["n_rows"], found["n_dropped"], warned) == (24, n_dropped, "")


def test_the_shared_files_that_need_a_message():
    folder = shared("files")
    assert "--names" in refusal(folder / "no_header.data")
    assert "--names" in refusal(folder / "no_header.data", "fir ~ .")
    assert "row 5 opens a quote" in refusal(folder / "stray_quote.csv")
    assert '"10²" (row 25)' in refusal(folder / "superscript.csv")
    assert '"26/03/21" (row 2)' in refusal(folder / "short_year.csv", "y ~ day")
    assert "3 columns, and names has 2" in refusal(
        folder / "no_header.data", "y ~ x", "--names", "x,y"
    )


def test_the_other_shared_files(tmp_path):
    folder, model = shared("files"), tmp_path / "m.json"
    found, _ = fitted(folder / "bare_na.csv", "answer ~ x", model="logistic")
    assert (found["event"], found["n_dropped"]) == ("Yes", 8)
    assert fitted(folder / "compact_dates.csv", "y ~ day", "--date-format", "%Y%m%d")[0][
        "day"
    ] == pytest.approx(1)
    found, _ = fitted(folder / "pandas.parquet", "state ~ .", model="logistic")
    assert found["lr_df"] == 1 and found["x"] == pytest.approx(0.47342, 1e-4)
    assert fitted(folder / "row_names.txt", "y ~ .")[0]["rank"] == 2
    assert fitted(folder / "utf8.csv", "côté ~ x + g")[0]["g[T.côté]"]
    run("fit", folder / "empty_row.csv", "y ~ x", "-o", model)
    assert lb.load(model).predict(folder / "empty_row.csv")[
        "mean"
    ].is_null().arg_true().to_list() == [10]
    found, _ = fitted(folder / "codes.csv", "y ~ C(code)", "-o", model)
    expected = found["Intercept"] + found["C(code)[T.2.10]"]
    close(lb.load(model).predict(saved(tmp_path, "code\n2.10\n"))["mean"], [expected])


@pytest.mark.parametrize("flags", [[], ["--decimal", ","]])
def test_a_model_remembers_its_decimal_mark(flags, tmp_path):
    folder, model = shared("files"), tmp_path / "m.json"
    fitted(folder / "comma_fit.tsv", "y ~ x", "-o", model, *flags)
    for more, expected in (([], 7.3723), (["--decimal", "."], 1.478)):
        shown = run("predict", model, folder / "comma_new.tsv", *more).stdout
        close(pl.read_csv(io.StringIO(shown))["mean"], [expected], 1e-4)


def test_a_model_remembers_its_dates_and_missing_marks(tmp_path):
    rows = "day,x,y\n13/01/2024,1,13\n14/01/2024,0,14\n"
    rows += "20/01/2024,1,20.1\n21/01/2024,0,21\n22/01/2024,-9,0\n"
    lb.fit("y ~ day + x", saved(tmp_path, rows), "ols", missing=-9).save(tmp_path / "m.json")
    model = lb.load(tmp_path / "m.json")
    expected = model.predict({"day": [date(2024, 2, 1), None], "x": [0, 0]})
    for new in ("day,x\n01/02/2024,0\n02/02/2024,-9.0\n", "day,x\n2024-02-01,0\n,0\n"):
        assert model.predict(saved(tmp_path, new)).equals(expected)
    assert model.predict(saved(tmp_path, "day,x\n01/02/2024,0\n01/13/2024,-9\n"))["mean"][0] < 3


@pytest.mark.parametrize("run_size", [12, 10**6])
@pytest.mark.parametrize("quote", ["", '"'])
def test_blank_lines_separators_comments_and_totals(run_size, quote, tmp_path, monkeypatch):
    monkeypatch.setattr(parse, "_run_size", lambda _: run_size)
    lines = [
        "% made today",
        "n,x,y",
        f"{quote}a{quote},1,2",
        "",
        ",,",
        "% it's 5\" long, or so",
        "b,2,3.5",
        "  ",
        "c,4,8",
        ",,",
        "Total,7,13.5",
        ",,",
        "",
        ",,",
    ]
    path = saved(tmp_path, "\r\n".join(lines))
    with pytest.warns(lb.DataWarning, match="Total") as caught:
        model = lb.fit("y ~ x", path, "ols", comment="%")
    assert len(caught) == 1 and '"Total"' in model.summary() and model.stats["n_rows"] == 3
    assert model.predict(path, comment="%", keep="n")["n"].to_list()[:4] == ["a", None, "b", "c"]
    assert model.stats["n_dropped"] == 1 or run_size < 100


@pytest.mark.parametrize(
    "content",
    [
        "  x   y  site\n  1   2  a\n 10  21  b \n  3   6  a\n",
        "x y\n1,0 2,0\n10,0 21,0\n3,0 6,0\n",
        "# a, b\n" * 300 + "x;y\n1;2\n10;21\n3;6\n",
        "#,x,y\n#1,1,2\n#2,10,21\n#3,3,6\n",
        "x\ty\nr1\t1\t2\nr2\t10\t21\nr3\t3\t6\n",
        f'x,y,note\n1,2,"{"long, " * 30_000}\nend"\n10,21, "b"\n3,6,c\n',
    ],
    ids=range(6),
)
def test_more_layouts(content, tmp_path):
    close(fitted(saved(tmp_path, content))[0]["x"], np.polyfit([1, 10, 3], [2, 21, 6], 1)[0])


def test_a_title_as_wide_as_the_table_and_quotes_that_join_rows(tmp_path):
    path = saved(tmp_path, "Trial one, final\nx,y\n1,2\n2,4.5\n3,6\n")
    assert '"Trial one, final"' in refusal(path) and "--skip-rows" in refusal(path)
    assert fitted(path, "y ~ x", "--skip-rows", 1)[0]["n_rows"] == 3
    path = saved(tmp_path, 'n,x,y\na,1,2\n"b,2,4\nc",3,7\nd,4,8\ne,5,9\n')
    assert "row 2 has a quoted value of 2 lines" in fitted(path)[1]
    assert "3 fields" in refusal(saved(tmp_path, "x,y\n1,2,5\n2,3,5\n3,7,5\n"))


@pytest.mark.slow
def test_valid_utf8_is_read_as_utf8(tmp_path):
    rng = random.Random(0)
    for _ in range(150):
        name = "".join(rng.choices("aéôñüßøж日€µ°ł", k=rng.randint(1, 5)))
        path = saved(
            tmp_path,
            f"{name},x,n\n" + "".join(f"{at},{at % 3},{name}\n" for at in range(rng.randint(3, 9))),
        )
        assert lb.fit(f"`{name}` ~ x", path, "ols").stats["n_dropped"] == 0


def test_months_and_fractions_of_a_second(tmp_path):
    assert fitted(saved(tmp_path, "x,y\n2024-01,0\n2024-02,31\n2024-03,60\n"))[0][
        "x"
    ] == pytest.approx(1)
    assert "x[T.2012-13]" in fitted(saved(tmp_path, "x,y\n2011-12,0\n2012-13,3\n2012-13,6\n"))[0]
    for mark in ".:":
        rows = "".join(
            f"2024-01-01 00:00:00{mark}{digits},0.{digits}\n" for digits in ("5", "25", "125001")
        )
        found, _ = fitted(
            saved(tmp_path, "x,y\n" + rows), "y ~ x", "--date-format", f"%Y-%m-%d %H:%M:%S{mark}%f"
        )
        close(found["x"], 86_400, 1e-4)


@quick_and_long("repeats", (120,), (600,))
def test_damage_to_one_cell_or_quote_never_loses_a_row(repeats, tmp_path):
    rng, n_read = random.Random(0), 0
    for _ in range(repeats):
        separator, mark, n = rng.choice(",;\t| "), rng.choice(".,"), rng.randint(4, 12)
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        rows = [[f"{rng.uniform(0, 9):.2f}".replace(".", mark) for _ in "xy"] for _ in range(n)]
        for row in rows:
            row.insert(1, rng.choice(["ok", "a b", f"a{separator}b", 'say "hi"', "two\nlines"]))
        if damaged_cell := rng.random() < 0.4:
            rng.choice(rows)[rng.randrange(3)] = rng.choice(["", "?", "x", "1e", "#", "NA", " "])
        out = io.StringIO()
        csv.writer(out, delimiter=separator, quoting=quoting, lineterminator="\n").writerows(
            [["x", "note", "y"], *rows]
        )
        text = out.getvalue()
        if not damaged_cell:
            at = rng.randrange(text.index("\n") + 1, len(text) - 1)
            text = text[:at] + (text[at + 1 :] if text[at] == '"' else '"' + text[at:])
        try:
            stats = lb.fit("y ~ x", saved(tmp_path, text), "ols").stats
        except lb.InputError:
            continue
        assert stats["n_rows"] + stats["n_dropped"] == n, text
        n_read += 1
    assert n_read > repeats / 4


def test_merged_cells_error_values_and_checksums(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for at, row in enumerate([["x", "y"], [1, 2], [2, 3], [3, 9], [4, 7], [5, 0]]):
            sheet.write_row(at + 2, 2, row)
        sheet.write(2, 1, "site")
        sheet.merge_range(3, 1, 4, 1, "north")
        sheet.merge_range(5, 1, 7, 1, "south")
        sheet.write_formula(7, 3, "=1/0", None, "#DIV/0!")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(other := tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"#DIV/0!", b"#SPILL!"))
    found, warned = fitted(other, "y ~ site")
    assert (found["site[T.south]"], found["n_dropped"]) == (
        pytest.approx(5.5),
        1,
    ) and "B4:B5" in warned
    changed = saved(tmp_path, other.read_bytes().replace(b"<v>9</v>", b"<v>8</v>"), "c.xlsx")
    assert "damaged" in refusal(changed)


def test_partitioned_folders(tmp_path):
    data = (
        table().with_columns(pl.col("g").replace("east", "far east/1")).select("y", "a", "g", "w")
    )
    pq.write_to_dataset(data.to_arrow(), tmp_path / "t", partition_cols=["g", "w"])
    for source in (tmp_path / "t", tmp_path / "t" / "**" / "*.parquet"):
        same_models(lb.fit("y ~ .", source), lb.fit("y ~ .", data), data)


def test_times_as_parquet_and_arrow_specify_them(tmp_path):
    days = [0, 150_000, 400_000]
    moments = [datetime(1500, 1, 1) + timedelta(count) for count in days]
    for zone, options in (
        (None, {"use_deprecated_int96_timestamps": True, "store_schema": False}),
        ("+05:30", {}),
    ):
        rows = pa.table({"x": pa.array(moments, pa.timestamp("us", zone)), "y": days})
        pq.write_table(rows, path := tmp_path / "a.parquet", **options)
        for source in (path, rows):
            if source is path and options and pl.__version__.startswith("1."):
                with pytest.raises(lb.InputError, match="Upgrade polars"):
                    lb.fit("y ~ x", source, "ols")
                continue
            model = lb.fit("y ~ x", source, "ols")
            close(model.predict({"x": [date(1500, 1, 2)]})["mean"], [1], 1e-6)


def test_nulls_in_arrow_dates_and_nullable_dask_columns():
    days = pa.array([date(2020, 1, 1), None, date(2020, 1, 3), date(2020, 1, 9)])
    frame = pa.table({"x": days, "y": [1.5, 0, 3.5, 9.5]}).to_pandas(types_mapper=pd.ArrowDtype)
    close(lb.fit("y ~ x", frame, "ols").coefficients()["estimate"][1], 1)
    frame = pd.DataFrame({"x": [None, None, 1.5, 2, 4], "y": [1, 2, 3, 4, 8]}, dtype="Float64")
    lazy = dd.from_pandas(frame, 3)
    close(lb.fit("y ~ x", lazy, "ols").predict(lazy).compute()["mean"], [np.nan, np.nan, 3, 4, 8])
    close(lb.LinearRegression().fit(lazy.dropna()[["x"]], lazy.dropna()["y"]).coef_, [2])
    with pytest.raises(lb.InputError, match="NaN"):
        lb.LinearRegression().fit(lazy[["x"]], lazy["y"])


def test_a_pandas_series_is_one_row():
    frame = table().to_pandas()
    model = lb.fit("y ~ a + g", frame)
    pd.testing.assert_frame_equal(model.predict(frame.loc[7]), model.predict(frame.loc[[7]]))
