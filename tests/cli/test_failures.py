"""Faults while a command runs. None may pass for success, or leave a mess."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

import linbayes as lb
from linbayes.io import paths
from linbayes.io.csv import parse
from tests.support import quick_and_long, run, table

COMMAND = [sys.executable, "-m", "linbayes"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table().write_csv("data.csv")
    run("fit", "data.csv", "y ~ a", "-o", "m.json")


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["predict", "m.json", "data.csv"], ["summary", "m.json"]])
def test_output_that_does_not_fit_is_a_failure(arguments, unbuffered):
    """A limit on a file's size cuts a write short, as a disk that fills does."""
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    with open("out", "wb") as out:
        # The limit would cut short any bytecode that was written, and break later imports.
        environment = os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            [*COMMAND, *arguments],
            stdout=out,
            stderr=subprocess.PIPE,
            env=environment,
            preexec_fn=limit,
        )
    assert (
        done.returncode == 2
        and done.stderr.count(b"\n") == 1
        and b"can't be written" in done.stderr
    )


def test_standard_input_is_not_replaced(tmp_path):
    before = (tmp_path / "data.csv").read_bytes()
    with open("data.csv", "rb") as rows:
        done = subprocess.run(
            [*COMMAND, "predict", "m.json", "-", "-o", "data.csv"], stdin=rows, capture_output=True
        )
    assert b"also an input" in done.stderr and (tmp_path / "data.csv").read_bytes() == before


@pytest.mark.slow
def test_a_hang_up_leaves_no_temporary_file(tmp_path):
    table(300_000).write_parquet("many.parquet")
    run("fit", "data.csv", "o ~ a", "--model", "bayes-negbin", "-o", "m.json")
    (scratch := tmp_path / "scratch").mkdir()
    arguments = ["predict", "m.json", "many.parquet", "-o", scratch / "out.parquet"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # nohup would ignore it
    ) as process:
        while len(list(scratch.iterdir())) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 129 and not list(scratch.iterdir())


@pytest.mark.parametrize("change", [lambda rows: rows[:100], lambda rows: rows.reverse()])
@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_file_that_changes_is_an_error(change, kind, monkeypatch):
    getattr(table(), f"write_{kind}")("rows")
    os.utime("rows", (0, 0))
    monkeypatch.setattr(parse, "_run_size", lambda _: 2000)

    def open_then_change(path, reading):
        reader = paths.open_file(path, reading)
        getattr(change(table()), f"write_{kind}")("rows")
        return reader

    monkeypatch.setattr("linbayes.io.tables.open_file", open_then_change)
    with pytest.raises(lb.InputError, match="changed while it was being read"):
        lb.fit("y ~ a + g", "rows")


@quick_and_long("repeats", (100,), (400,))
def test_a_damaged_parquet_file_never_shows_a_panic(repeats, tmp_path):
    table(40)["y", "a", "g"].write_parquet("whole.parquet", compression="uncompressed")
    rng, whole, panics = random.Random(0), (tmp_path / "whole.parquet").read_bytes(), []
    for _ in range(repeats):
        content = bytearray(whole)
        content[rng.randrange(4, len(whole) - 8)] = rng.randrange(256)
        (tmp_path / "a.parquet").write_bytes(content)
        try:
            lb.fit("y ~ g", "a.parquet", "ols")
        except lb.InputError as error:
            if "Panic" in type(error.__cause__).__name__:
                panics.append(content)
    for content in [*panics[:2], whole[:200] + whole[-8:]]:
        (tmp_path / "a.parquet").write_bytes(content)
        done = subprocess.run(
            [*COMMAND, "fit", "a.parquet", "y ~ g"], capture_output=True, text=True
        )
        assert done.stderr == "Error: a.parquet is a damaged or incomplete Parquet file.\n"
