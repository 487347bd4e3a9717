"""Files and platforms as other tools leave them."""

import ntpath
import os
import subprocess
import sys

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import linbayes as lb
from linbayes import cli
from linbayes.io import paths as files
from linbayes.parallel import threads
from tests.support import no_warnings, table

DATA = table(60)["a", "b", "y", "c"]
CSV = DATA.write_csv().encode()


@pytest.mark.parametrize("source", ["table", "batches", "parquet", "pandas"])
def test_an_ordered_arrow_dictionary_keeps_its_order(source, tmp_path):
    codes = pa.array((DATA["c"] == "no").cast(pl.Int8).to_list(), pa.int8())
    ill = pa.DictionaryArray.from_arrays(codes, pa.array(["well", "ill"]), ordered=True)
    rows = pa.table({"a": DATA["a"].to_numpy(), "y": ill})
    pq.write_table(rows, tmp_path / "rows.parquet", row_group_size=7)
    pandas = pytest.importorskip("pandas")
    data = {
        "table": pa.concat_tables([rows[:20], rows[20:]]),
        "batches": rows.to_reader(9),
        "parquet": tmp_path / "rows.parquet",
        "pandas": rows.to_pandas(types_mapper=pandas.ArrowDtype),
    }[source]
    assert lb.fit("y ~ a", data).classes == ["well", "ill"]


def test_a_dictionary_with_no_order_is_sorted(tmp_path):
    rows = pa.table({"a": [1, 2, 3, 4], "y": pa.array(list("zaaz")).dictionary_encode()})
    pq.write_table(rows, tmp_path / "rows.parquet")
    for data in rows, tmp_path / "rows.parquet":
        assert lb.fit("y ~ a", data).classes == ["a", "z"]


@pytest.mark.parametrize("names", [range(60), [f"car {at}" for at in range(60)]])
def test_row_names_stay_out_of_the_dot(names, tmp_path):
    pandas, rows = pytest.importorskip("pandas"), DATA.drop("c")
    pandas.DataFrame(rows.to_dict(as_series=False), names).to_csv(path := tmp_path / "rows.csv")
    as_r = tmp_path / "r.csv"
    as_r.write_text('""' + path.read_text())
    with no_warnings():
        for data in path, as_r, pandas.read_csv(path):
            assert list(lb.fit("y ~ .", data).coefficients()["term"]) == ["Intercept", "a", "b"]


def test_a_delta_lake_folder_is_refused(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "year=2025").mkdir()
    DATA.write_parquet(tmp_path / "year=2025" / "part.parquet")
    for name in tmp_path, tmp_path / "year=2025", tmp_path / "*" / "*.parquet":
        with pytest.raises(lb.InputError, match="Delta Lake"):
            lb.fit("y ~ a", name)


@pytest.mark.parametrize("first", [2**53, 10**20])
def test_whole_numbers_in_partition_folders_stay_exact(first, tmp_path):
    for at in 0, 1:
        (folder := tmp_path / f"site={first + at}").mkdir()
        DATA.write_parquet(folder / "part.parquet")
    model = lb.fit("y ~ C(site)", tmp_path)
    assert str(first + 1) in model.coefficients()["term"][1]
    kept = model.predict(tmp_path, keep=["site"])["site"].cast(pl.String)
    assert set(kept) == {str(first), str(first + 1)}


@pytest.mark.parametrize("name", ["p.feather", "p.tsv.gz", "p.parquet.gz", "p.csv.bz2", "p.DTA"])
def test_an_output_that_would_belie_its_name_is_refused(name, tmp_path):
    with pytest.raises(lb.InputError, match="are written as"):
        lb.fit("y ~ a", DATA).predict(DATA, output=tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_windows_expands_no_argument(monkeypatch, capsys, tmp_path):
    DATA.write_csv(tmp_path / "rows.csv")
    arguments = ["fit", str(tmp_path / "*.csv"), "y ~ a", "--noise", "~ b"]
    monkeypatch.setattr(sys, "argv", ["linbayes", *arguments])
    monkeypatch.setattr("click.core.os", type("os", (), {**vars(os), "name": "nt"}))
    monkeypatch.setattr("click.core._expand_args", lambda _: pytest.fail("they were expanded"))
    monkeypatch.setattr(cli, "own_streams", lambda: None)
    monkeypatch.setattr(cli, "gc", type("gc", (), {"set_threshold": int, "freeze": int}))
    with pytest.raises(SystemExit, match="0"):
        cli.main()
    assert "Fitted on 60 rows" in capsys.readouterr().out


def test_a_pattern_with_slashes_keeps_its_top_on_windows(monkeypatch):
    paths = type("path", (), {**vars(ntpath), "isfile": bool})
    monkeypatch.setattr(files, "os", type("os", (), {**vars(os), "sep": "\\", "path": paths}))
    monkeypatch.setattr(files.glob, "glob", lambda *_, **__: ["D:/run=1/year=2024/a.csv"])
    monkeypatch.setattr(files, "with_partitions", lambda _, top: top)
    assert files.find_files("D:/run=1/*/*.csv") == "D:/run=1"


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"])
def test_thread_limits_hold_where_blas_cannot_be_asked(name, monkeypatch):
    monkeypatch.setattr(threads, "_libraries", list)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    for each in "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "OPENBLAS_NUM_THREADS":
        monkeypatch.delenv(each, raising=False)
    assert threads.thread_count() == 8
    monkeypatch.setenv(name, "3")
    assert threads.thread_count() == 3


@pytest.mark.slow
def test_importing_changes_no_global_setting():
    code = """
import gc, os, warnings, numpy, polars, matplotlib.figure, scipy.stats, sklearn.linear_model
def settings():
    shared = dict(os.environ), list(warnings.filters), dict(dict.items(matplotlib.rcParams))
    return shared, numpy.geterr(), gc.get_threshold()
before = settings()
from linbayes import *
import linbayes.plot, linbayes.cli, linbayes.report.page
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
