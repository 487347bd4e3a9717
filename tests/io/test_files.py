import csv
import datetime
import gzip
import io
import re

import polars as pl
import pytest
import xlsxwriter

import linbayes as lb
from linbayes.io.csv import parse
from tests.support import close, no_warnings, run, same_models, table

DATA = table(40).select(
    (pl.col("y") * 700).round(2),
    pl.col("a").round(2),
    n=(pl.col("b") * 2000).round().cast(pl.Int64),
    ok=pl.col("c") == "yes",
    g=pl.col("g").replace({"east": "Zürich café", "north": "None"}),
    day=pl.date(2024, 1, 1) + pl.duration(days=pl.int_range(40) * 17 % 300),
)
FORMULA = "y ~ a + n + ok + g + day"
CLEAN = lb.fit(FORMULA, DATA, "ols")


def text(separator=",", number=str, day="%Y-%m-%d", truth=("false", "true"), data=DATA, **options):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator="\n", **options)
    writer.writerow(data.columns)
    for y, a, n, ok, g, when in data.rows():
        writer.writerow([number(y), number(a), number(n), truth[ok], g, when.strftime(day)])
    return out.getvalue()


def european(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


SAME = {
    "bom and crlf": text().replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": text().replace("\n", "\r"),
    "utf-16 tabs": text("\t").encode("utf-16"),
    "gzip": gzip.compress(text().encode()),
    "decimal commas": text(";", lambda v: str(v).replace(".", ",")),
    "quoted decimal commas": text(",", lambda v: str(v).replace(".", ",")),
    "thousands": text(number="{:,}".format),
    "european thousands": text(";", european, "%d.%m.%Y", ("FALSCH", "WAHR")),
    "spaced thousands": text(";", lambda v: european(v).replace(".", "\u00a0")),
    "accounting": text(number=lambda v: f"(${-v})" if v < 0 else f"${v}"),
    "typographic minus": text(number=lambda v: str(v).replace("-", "−")),
    "title": "Survey of 2024\n\n" + text(),
    "padded title": "Survey,,,,,\nExported,2024-05-01,,,,\n,,,,,\n" + text(),
    "comment": "# a, b, c, d, e, f\n# by the lab\n" + text(),
    "separator line": "sep=;\n" + text(";"),
    "empty rows": text().replace("\n", "\n\n  \n", 3) + ",,,,,\n\n",
    "empty columns": re.sub(r"(?m)^(.+)$", r",\1,,", text()),
    "spaces": text().replace(",", " , "),
    "spaces and quotes": text(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "capitals": text(truth=("FALSE", "TRUE")).replace("y,a,n", "Y,A,N", 1),
    "day first": text(day="%d/%m/%Y"),
    "month first": text(day="%m/%d/%Y"),
    "month names": text(day="%d %b %Y"),
    "chinese dates": text(day="%Y年%m月%d日"),
    "times": text(day="%Y-%m-%dT01:00:00+01:00"),
}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("small_runs", [False, True])
@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them(name, small_runs, tmp_path, monkeypatch):
    if small_runs:
        monkeypatch.setattr("linbayes.io.csv.decode.SAMPLE_BYTES", 1200)
        monkeypatch.setattr(parse, "_run_size", lambda _: 100)
    path = write(tmp_path / "data.csv", SAME[name])
    with no_warnings():
        model = lb.fit("y ~ .", path, "ols")
    assert model.stats["n_dropped"] == 0
    close(model.coefficients()["estimate"], CLEAN.coefficients()["estimate"])
    close(CLEAN.predict(path)["mean"], CLEAN.predict(DATA)["mean"])


def test_gbk_with_chinese_names_and_aligned_tables(tmp_path):
    content = "体重,性别,年龄\n" + "".join(
        f"{50 + at * at % 7},{'男女'[at % 2]}性,{at}\n" for at in range(12)
    )
    model = lb.fit("体重 ~ 性别 + 年龄", write(tmp_path / "a.csv", content.encode("gbk")), "ols")
    assert model.coefficients()["term"].to_list() == ["Intercept", "性别[T.男性]", "年龄"]
    lines = model.summary().split("\n\n")[1].splitlines()[1:]
    assert len({len(line.encode("gbk")) for line in lines}) == 1


def test_a_tiny_utf8_file_is_not_taken_for_another_encoding(tmp_path):
    path = write(tmp_path / "l.csv", "truth,wait,treat\nyes,1250.5,300\nno,−20.25,400\n")
    close(lb.fit("c ~ a", table()).threshold(loss=path), 420.25 / (420.25 + 950.5))


@pytest.mark.parametrize("word", ["", "NA", "n/a", "NaN", "NULL", " - ", "#N/A", "."])
def test_spellings_of_missing(word, tmp_path):
    path = write(tmp_path / "a.csv", text() + f"1,{word},1,true,None,2024-01-01\n")
    model = lb.fit(FORMULA, path, "ols")
    assert model.stats["n_dropped"] == 1
    same_models(model, CLEAN, DATA)


@pytest.mark.parametrize(
    ("content", "message", "settled"),
    [
        ('y,x\n1,"1,234"\n2,"2,500"\n4,"3,100"\n', "--decimal", {"decimal": ","}),
        ("y;x\n1;1.234\n2;2.500\n4;3.100\n", "--decimal", {"decimal": "."}),
        (
            "y,x\n1,01/02/2024\n2,03/02/2024\n4,04/02/2024\n",
            "--date-format",
            {"date_format": "%d/%m/%Y"},
        ),
        ("y,y\ny,x\n1,2\n2,3\n4,4\n", "--skip-rows", {"skip_rows": 1}),
    ],
)
def test_ambiguous_files_name_the_flag(content, message, settled, tmp_path):
    path = write(tmp_path / "a.csv", content)
    with pytest.raises(lb.InputError, match=message):
        lb.fit("y ~ x", path, "ols")
    assert 0.5 < lb.fit("y ~ x", path, "ols", **settled).coefficients()["estimate"][1] < 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y,x\n1,2\n2,about 3\n4,5\n", r'x has "about 3" \(row 2\).*C\(x\)'),
        ("y,x\n" + "".join(f"{at},{at} kg\n" for at in range(20)), r'"0 kg" \(row 1\)'),
        ("y,x\n" + "1,ND\n" * 9 + "1,2\n2,3\n3,5\n4,8\n", r'"ND" \(row 1\)'),
        ("y,x\n1,2\n2,3,5\n4,5\n", "row 2 has 3 fields"),
        ('y,x\n1,a\n2,"b\n4,a\n5,b\n', "row 2 opens a quote"),
        ("y,x\n1,2\n2,inf\n4,5\n", "x is infinite in row 2"),
        ("y,x\n1,\n2,\n", "no values in x"),
        ("y,x\n", "no rows"),
        ("", "is empty"),
        (gzip.compress(b"y,x\n1,2\n" * 99)[:-9], "damaged"),
        (b"PK\x03\x04 and no more", "Excel"),
        (b"PAR1 and no more", "damaged"),
        (bytes(range(256)), "--encoding"),
    ],
    ids=range(13),
)
def test_bad_files_name_the_cause(content, message, tmp_path):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("y ~ x", write(tmp_path / "a.csv", content))


@pytest.mark.slow
def test_a_decimal_or_a_word_a_million_rows_down(tmp_path):
    for separator, late in ((",", "0.5"), (";", "0,5")):
        start = f"y{separator}x\n" + f"1{separator}0\n2{separator}1\n3{separator}2\n" * 350_000
        path = write(tmp_path / "a.csv", f"{start}1{separator}{late}\n")
        close(
            lb.fit("x ~ 1", path, "ols").coefficients()["estimate"], 1_050_000.5 / 1_050_001, 1e-13
        )
    with pytest.raises(lb.InputError, match=r'"oops" \(row 1050001\)'):
        lb.fit("y ~ x", write(tmp_path / "a.csv", f"{start}1;oops\n"))


def test_line_breaks_and_inch_marks_inside_values(tmp_path, monkeypatch):
    monkeypatch.setattr(parse, "_run_size", lambda _: 20)
    for cell, level in [('"two\nlines"', "two\nlines"), ('5" pipe', '5" pipe')]:
        path = write(tmp_path / "a.csv", "y,g\n" + f"1,{cell}\n4,0 none\n2,{cell}\n" * 9)
        model = lb.fit("y ~ g", path, "ols")
        assert (model.stats["n_rows"], model.coefficients()["term"][1]) == (27, f"g[T.{level}]")


def test_suspicious_columns_get_a_message(tmp_path):
    with pytest.warns(lb.DataWarning, match="left out"):
        path = write(tmp_path / "a.csv", "name,x,y\na,1,2\nb,2,5\nc,3,5\nTotal,6,12\n")
        assert lb.fit("y ~ x", path, "ols").stats["n_rows"] == 3
    with pytest.warns(lb.DataWarning, match='letter case.*"Male" and "male" and "male."'):
        lb.fit("y ~ g", {"y": [1, 2, 3, 5], "g": ["Male", "male", "Male", "male."]})
    with pytest.warns(lb.DataWarning, match="kept as a level"):
        path = write(tmp_path / "a.csv", "y,g\n1,NA\n2,EU\n3,NA\n5,EU\n")
        assert lb.fit("y ~ g", path).coefficients()["term"][1] == "g[T.NA]"
    with pytest.raises(lb.InputError, match=r"identifier.*\. - name"):
        lb.fit("y ~ .", DATA.with_columns(name=pl.format("P{}x{}", "n", "a")))
    with pytest.warns(lb.DataWarning, match="patient_id, which looks like an identifier"):
        lb.fit("y ~ .", DATA.with_row_index("patient_id"))
    with pytest.raises(lb.InputError, match="more than 20,000 levels"):
        lb.fit("y ~ C(a)", table(21_000))


def test_codes_are_the_same_levels_however_they_are_typed(tmp_path):
    model = lb.fit(
        "y ~ C(x)",
        write(tmp_path / "a.csv", "y,x\n1,2\n2,2.0\n4,10\n5,10\n7,3+\n9,3+\n3,NA\n"),
        "ols",
    )
    close(model.predict({"x": [10.0, 2.0]})["mean"], [4.5, 1.5])


def workbook(path, sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for at, row in enumerate(rows):
                sheet.write_row(at, 1, row)
    return path


def test_workbooks(tmp_path):
    rows = [
        ["Survey"],
        [],
        DATA.columns,
        *DATA.rows(),
        [],
        [1, "n/a", 1, True, "None", datetime.date(2024, 1, 1)],
    ]
    path = workbook(tmp_path / "a.xlsx", {"Notes": [["Read me"]], "Data": rows})
    same_models(lb.fit("y ~ .", path, "ols"), CLEAN, DATA)
    tiny = [["y", "x"], [1.2345678901234e-12, 1], ["NA", 2], ["2,5e-12", 3]]
    path = workbook(tmp_path / "b.xlsx", {"Data": rows, "Tiny": tiny})
    with pytest.raises(lb.InputError, match="--sheet"):
        lb.fit(FORMULA, path)
    close(
        lb.fit("y ~ 1", path, "ols", sheet="Tiny").coefficients()["estimate"],
        3.7345678901234e-12 / 2,
        1e-14,
    )


@pytest.mark.parametrize(
    "content",
    [
        ",wait,act\nno,0,1.5\nyes,8,1.5\n",
        "Costs;;\r\nclass; wait ;act\r\nYES;8;1,5\r\nno;0;1,5\r\n;;\r\n",
        None,
    ],
)
def test_loss_files(content, tmp_path):
    rows = [["true", "wait", "act"], ["no", 0, 1.5], ["yes", 8, 1.5]]
    path = (
        write(tmp_path / "l.csv", content)
        if content
        else workbook(tmp_path / "l.xlsx", {"L": rows})
    )
    assert lb.fit("c ~ a", table()).threshold(loss=path) == 1.5 / 8


def test_labels_stay_text_in_csv_and_in_the_terminal(tmp_path):
    labels = {"p": "=1+1", "q": "\x1b[31m[bold]red", "r": "-5"}
    table().with_columns(pl.col("k").replace(labels), pl.col("a").alias("@a")).write_parquet(
        tmp_path / "a.parquet"
    )
    summary = run("fit", tmp_path / "a.parquet", "k ~ `@a`", "-o", tmp_path / "m.json").stdout
    assert "\\x1b[31m[bold]red" in summary
    header, *rows = csv.reader(
        io.StringIO(
            run("predict", tmp_path / "m.json", tmp_path / "a.parquet", "--keep", "@a,k").stdout
        )
    )
    assert header[0] == "'@a"
    assert {row[1] for row in rows} == {"'=1+1", "\\x1b[31m[bold]red", "-5"}
