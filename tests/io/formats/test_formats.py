"""Files of Stata, SPSS, SAS, R and Arrow, JSON lines, and archives of any of them."""

import bz2
import gzip
import io
import json
import lzma
import sys
import zipfile
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import rdata

import linbayes as lb
from linbayes.io.formats import archives, stat_files
from tests.io.helpers import days, read, saved, terms
from tests.support import close, no_warnings, run, same_models, table

DATA = table(40)["y", "a", "g"].rename(str.upper)
FRAME = pd.DataFrame(DATA.to_dict(as_series=False)).astype({"G": object})
CSV = DATA.write_csv().encode()
FROM_R = Path(__file__).parent / "from_r"


def zipped(content, names=("rows", "__MACOSX/._rows", ".DS_Store")):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


PACKERS = [gzip.compress, bz2.compress, lzma.compress, zipped]
WRITERS = {
    "stata 10": lambda path: FRAME.to_stata(path, version=114, write_index=False),
    "stata 14": lambda path: FRAME.to_stata(path, version=118, write_index=False),
    "sav": lambda path: pyreadstat.write_sav(FRAME, path, row_compress=True),
    "zsav": lambda path: pyreadstat.write_sav(FRAME, path, compress=True),
    "por": lambda path: pyreadstat.write_por(FRAME, path),
    "xpt": lambda path: pyreadstat.write_xport(FRAME, path),
    "rds": lambda path: rdata.write_rds(path, FRAME),
    "feather": lambda path: FRAME.set_axis(range(80, 0, -2)).rename_axis("n").to_feather(path),
    "arrow stream": DATA.write_ipc_stream,
    "json lines": DATA.write_ndjson,
    "parquet": DATA.write_parquet,
    "csv": DATA.write_csv,
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_fits_and_predicts_whatever_its_name(kind, tmp_path):
    WRITERS[kind](path := tmp_path / "rows")
    expected, model = lb.fit("Y ~ .", DATA, "ols"), tmp_path / "m.json"
    run("fit", path, "Y ~ .", "--model", "ols", "-o", model)
    same_models(lb.load(model), expected, DATA)
    shown = pl.read_csv(io.StringIO(run("predict", model, path).stdout))
    close(shown["mean"], expected.predict(DATA)["mean"])
    for pack in PACKERS:
        with no_warnings():
            close(read(saved(tmp_path, pack(path.read_bytes()), "packed"), "A"), DATA["A"])


@pytest.mark.parametrize("kind", [k for k in WRITERS if k != "csv"])
def test_a_file_that_was_cut_off_is_refused(kind, tmp_path):
    WRITERS[kind](path := tmp_path / "rows")
    content = path.read_bytes()
    with pytest.raises(lb.InputError, match="cut_off"):
        read(saved(tmp_path, content[: len(content) * 9 // 10 - 1], "cut_off"), "Y")


@pytest.mark.parametrize("pack", PACKERS)
def test_damaged_archives_and_the_limit(pack, tmp_path, monkeypatch):
    with pytest.raises(lb.InputError, match="damaged"):
        read(saved(tmp_path, pack(CSV)[:-30], "rows.zip"), "Y")
    monkeypatch.setattr(archives, "MOST_BYTES", 1000)
    assert len(read(saved(tmp_path, pack(CSV)), "Y")) == 40
    swollen = b"y,x\n" + b"1,2\n" * 500_000
    for content in pack(swollen), zipped(pack(swollen)):
        with pytest.raises(lb.InputError, match="over 200 times its size"):
            lb.fit("y ~ x", saved(tmp_path, content))


def test_a_workbook_has_the_same_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MOST_BYTES", 1000)
    with pytest.raises(lb.InputError, match="over 200 times its size"):
        read(saved(tmp_path, zipped(b" " * 10**6, ["xl/workbook.xml"])), "Y")


def test_a_zip_archive_of_several_files_is_refused(tmp_path):
    with pytest.raises(lb.InputError, match=r'"a\.csv" and "b\.csv"'):
        read(saved(tmp_path, zipped(CSV, ["a.csv", "b.csv"])), "Y")


@pytest.mark.parametrize("kind, module", [("sav", "pyreadstat"), ("rds", "rdata")])
def test_a_missing_library_names_the_extra(kind, module, tmp_path, monkeypatch):
    WRITERS[kind](tmp_path / "rows")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(lb.InputError, match=r"\[formats\]"):
        read(tmp_path / "rows", "Y")


@pytest.mark.parametrize("kind", ["stata 14", "sav", "zsav"])
def test_a_long_file_is_read_in_parts(kind, tmp_path, monkeypatch):
    WRITERS[kind](tmp_path / "rows")
    monkeypatch.setattr(stat_files, "_CELLS", 21)
    assert read(tmp_path / "rows", "A") == DATA["A"].to_list()


LABELS = {
    "trust": {1: "none", 2: "some", 3: "full", 9: "Refused"},
    "age": {89: "89 or older", 999: "Don't know"},
    "twice": {1: "other", 2: "other"},
}


def survey(kind, path, rows=slice(None)):
    """Its fourth answer about trust is missing, in the way of each package."""
    frame = pd.DataFrame(
        {
            "y": np.sin(np.arange(8)),
            "trust": [3, 1, 2, 9 if kind == "sav" else "a", 1, 3, 2, 4],
            "age": [20, 31, 45, 52, 89, 999, 64, 70],
            "twice": [1, 2] * 4,
        }
    )[rows]
    missing = (
        {"missing_ranges": {"trust": [9]}}
        if kind == "sav"
        else {"missing_user_values": {"trust": ["a"]}}
    )
    getattr(pyreadstat, f"write_{kind}")(frame, path, variable_value_labels=LABELS, **missing)
    return path


@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_value_labels_are_levels_in_the_order_of_their_codes(kind, tmp_path):
    path = survey(kind, tmp_path / "rows")
    model = lb.fit("y ~ trust", path, "ols")
    assert terms(model)[1:] == ["trust[T.some]", "trust[T.full]", "trust[T.4]"]
    assert model.stats["n_dropped"] == 1
    assert model.predict(path, keep="trust")["trust"].to_list()[:4] == [
        "full",
        "none",
        "some",
        None,
    ]
    assert lb.fit("trust ~ y", path, "ordinal").classes == ["none", "some", "full", "4"]
    assert read(path, "trust", "number") == [3, 1, 2, None, 1, 3, 2, 4]
    assert read(path, "twice")[:2] == ["other (1)", "other (2)"]
    assert read(path, "trust", missing="none")[1] is read(path, "trust", missing=1)[1] is None


@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_a_measurement_with_a_few_labels_stays_a_number(kind, tmp_path):
    path = survey(kind, tmp_path / "rows")
    with pytest.warns(lb.DataWarning, match="89 or older"):
        with pytest.raises(lb.InputError, match=r"999 .* may stand for no answer"):
            lb.fit("y ~ age", path, "ols")
        model = lb.fit("y ~ age", path, "ols", missing="Don't know")
    assert (model.stats["n_dropped"], terms(model)) == (1, ["Intercept", "age"])
    alone = survey(kind, tmp_path / "one", slice(4, 5))
    close(model.predict(alone)["mean"], model.predict({"age": [89]})["mean"])


def test_the_labels_of_several_files_join_by_their_codes(tmp_path):
    paths = [survey("sav", tmp_path / "a", slice(0, 2)), survey("sav", tmp_path / "b", slice(2, 7))]
    assert terms(lb.fit("y ~ trust", paths, "ols"))[1:] == ["trust[T.some]", "trust[T.full]"]


def test_sas_takes_its_labels_from_a_catalog_beside_it(tmp_path, monkeypatch):
    frame = pd.DataFrame({"SEX": [2.0, 1.0, None]})
    pyreadstat.write_xport(frame, tmp_path / "rows.xpt", variable_format={"SEX": "SEXF8."})
    assert read(tmp_path / "rows.xpt", "SEX") == [2, 1, None]
    saved(tmp_path, b"", "formats.sas7bcat")  # no free library writes one
    catalog = SimpleNamespace(value_labels={"SEXF": {1.0: "male", 2.0: "female"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, catalog))
    assert read(tmp_path / "rows.xpt", "SEX") == ["female", "male", None]


@pytest.mark.parametrize("unit", ["tc", "td", "tw", "tm", "tq", "th"])
def test_the_dates_of_stata_are_those_that_pandas_reads(unit, tmp_path):
    frame = pd.DataFrame({"t": pd.to_datetime(["1955-08-17 06:00", None, "2024-12-31 18:00"])})
    frame.to_stata(path := tmp_path / "rows", convert_dates={"t": unit})
    close(read(path, "t"), read(pd.read_stata(path), "t"))


@pytest.mark.parametrize(
    "kind, shown, stored",
    [
        ("dta", "%tdnn/dd/CCYY", (date(2020, 3, 1) - date(1960, 1, 1)).days),
        *(("xport", f, (date(2020, 3, 1) - date(1960, 1, 1)).days) for f in ("DATE9.", "MONYY7.")),
        ("xport", "E8601DT19.", (date(2020, 3, 1) - date(1960, 1, 1)).total_seconds()),
        *(
            ("sav", f, (date(2020, 3, 1) - date(1582, 10, 14)).total_seconds())
            for f in ("ADATE10", "MOYR8", "DATETIME20")
        ),
    ],
)
def test_a_display_format_makes_a_number_a_date(kind, shown, stored, tmp_path):
    frame = pd.DataFrame({"T": [stored, None]})
    getattr(pyreadstat, f"write_{kind}")(frame, tmp_path / "rows", variable_format={"T": shown})
    assert read(tmp_path / "rows", "T") == days("2020-03-01", None)


def test_old_stata_files_do_not_say_their_encoding(tmp_path):
    pd.DataFrame({"g": ["abcd"]}).to_stata(path := tmp_path / "rows", version=114)
    path.write_bytes(path.read_bytes().replace(b"abcd", "北京".encode("gbk")))
    with pytest.warns(lb.DataWarning, match="encoding="):
        read(path, "g")
    with no_warnings():
        assert read(path, "g", encoding="gb18030") == ["北京"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["frame.rds", "frame_version_2.rds", "frame.RData"])
def test_the_columns_of_r(name):
    expected = {
        "y": [1.5, 2.25, None, 4, 7.5, 6],
        "count": [3, None, 1, 4, 1, 5],
        "ok": [1, 0, None, 1, 1, 0],
        "city": ["São Paulo", None, "NA", "東京", "Lima", "Lima"],
        "arm": ["placebo", "drug", None, "drug", "placebo", "drug"],
        "day": [-3655, -3654, -3653, -3652, -3651, None],
        "scaled": [-1, -0.5, 0, 0.5, 1, 1.5],
        "row_names": list("abcdef"),
    }
    assert {column: read(FROM_R / name, column) for column in expected} == expected
    assert read(FROM_R / name, "moment")[0] == days("2024-03-01")[0] + 0.5
    assert read(FROM_R / name, "id", "code")[:2] == ["9007199254740993", None]
    assert terms(lb.fit("y ~ arm", FROM_R / name, "ols"))[1] == "arm[T.drug]"
    assert lb.fit("grade ~ 1", FROM_R / name, "ordinal").classes == ["low", "mid", "high"]
    with pytest.raises(lb.InputError, match="nested holds"):
        read(FROM_R / name, "nested")


@pytest.mark.filterwarnings("error")
def test_other_tables_of_r():
    assert read(FROM_R / "labelled.rds", "trust") == ["full", "none", "some", None, "none", "full"]
    assert read(FROM_R / "labelled.rds", "sex")[:2] == ["m", "f"]
    assert read(FROM_R / "data_table.rds", "day")[:1] == days("2024-01-01")
    with pytest.raises(lb.InputError, match="holds no data frame"):
        read(FROM_R / "list.rds", "a")


def test_feather_keeps_an_order(tmp_path):
    ill = pd.Categorical(np.where(FRAME["Y"] > 0, "ill", "well"), ["well", "ill"], ordered=True)
    FRAME.assign(Y=ill).to_feather(tmp_path / "rows")
    assert lb.fit("Y ~ G", tmp_path / "rows").classes == ["well", "ill"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_as_programs_write_them(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr("linbayes.io.formats.json_lines._RUN_BYTES", 40)
    rows = [
        {"x": 1, "g": "NaN é"},
        {"g": "b", "x": np.nan},
        {"x": 2.5, "t": "2024-01-01"},
        {"x": -np.inf},
    ]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    path = saved(tmp_path, text.encode(encoding))
    assert read(path, "x") == [1, None, 2.5, -np.inf]
    assert read(path, "g") == ["NaN é", "b", None, None]
    assert read(path, "t") == days(None, None, "2024-01-01", None)


@pytest.mark.parametrize(
    "text, row",
    [
        ('{"x": 1}\n{"x": 2}\n{"x": ', 3),
        ('[{"x": 1}, {"x": 2}]', 1),
        ('{"x": 1}\n7\n', 2),
        ('{\n"x": [1]\n}', 1),
    ],
)
def test_json_that_is_not_lines_names_the_row(text, row, tmp_path):
    with pytest.raises(lb.InputError, match=f"row {row} is not one whole JSON object"):
        read(saved(tmp_path, text), "x")


def test_a_labelled_status_goes_by_its_codes(tmp_path):
    frame = FRAME.assign(T=np.exp(FRAME["Y"] / 9), E=(np.arange(40) % 3 > 0).astype(int))
    labels = {"E": {0: "alive", 1: "dead"}}
    pyreadstat.write_dta(frame, tmp_path / "rows", variable_value_labels=labels)
    expected = lb.fit("Surv(T, E) ~ A", frame, "cox").coefficients()["estimate"]
    for status in "E", 'E == "dead"':
        model = lb.fit(f"Surv(T, {status}) ~ A", tmp_path / "rows", "cox")
        close(model.coefficients()["estimate"], expected)


def test_a_label_that_two_codes_share_can_be_named_as_missing(tmp_path):
    frame = pd.DataFrame({"y": np.sin(np.arange(8)), "age": [20, 31, 98, 52, 99, 45, 64, 70]})
    labels = {"age": {98: "Refused", 99: "Refused"}}
    pyreadstat.write_sav(frame, str(tmp_path / "rows.sav"), variable_value_labels=labels)
    model = lb.fit("y ~ age", tmp_path / "rows.sav", "ols", missing=["Refused"])
    assert (model.stats["n_rows"], model.stats["n_dropped"]) == (6, 2)
