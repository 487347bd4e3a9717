"""A folder of Parquet files is one table, with every row or a refusal by name."""

from datetime import UTC, date, datetime, time

import numpy as np
import pandas as pd
import polars as pl
import pytest

import linbayes as lb
from tests.io.helpers import read, saved, terms
from tests.support import close, same_models, table

DATA = table(60)["y", "a", "g"]
pytestmark = pytest.mark.filterwarnings("ignore:.*whole numbers from 0 up")


def write(folder, parts):
    for name, frame in parts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(frame, pd.DataFrame):
            frame.to_parquet(folder / name)
        else:
            pl.DataFrame(frame).write_parquet(folder / name)
    return folder


def test_every_visible_file_is_read_whatever_its_name(tmp_path):
    names = ["a.parquet", "2023/b.PARQUET", "c.pq", "000000_0", "x.parquet/part-0.parquet", "[d]/e"]
    write(tmp_path, dict(zip(names, DATA.iter_slices(10), strict=True)))
    write(tmp_path, {"_temporary/0/a.parquet": DATA, "2023/.b.parquet": DATA, "2023/_c": DATA})
    saved(tmp_path, "", "_SUCCESS")
    (tmp_path / "2023" / "loop").symlink_to(tmp_path)
    same_models(lb.fit("y ~ .", tmp_path), lb.fit("y ~ .", DATA), DATA)


@pytest.mark.parametrize("name, content", [("more.csv", "y,a\n1,2\n"), ("cut.parquet", "")])
def test_any_other_file_is_refused_by_name(name, content, tmp_path):
    saved(write(tmp_path, {"a.parquet": DATA}), content, name)
    with pytest.raises(lb.InputError, match=name):
        lb.fit("y ~ a", tmp_path)


@pytest.mark.parametrize("log, kind", [("_delta_log", "Delta Lake"), (".hoodie", "Hudi")])
def test_a_logged_table_is_refused_at_any_depth(log, kind, tmp_path):
    write(tmp_path, {"a.parquet": DATA, "sales/000000_0": DATA})
    (tmp_path / "sales" / log).mkdir()
    for data in tmp_path, tmp_path / "sales", tmp_path / "sales" / "0*":
        with pytest.raises(lb.InputError, match=kind):
            lb.fit("y ~ a", data)


@pytest.mark.parametrize("keys", [["1.1", "1.10", "1.2"], ["007", "7", "8"], ["1.5", "2", "x"]])
@pytest.mark.parametrize("term", ["v", "C(v)"])
def test_partition_keys_stay_apart(keys, term, tmp_path):
    write(tmp_path, {f"v={key}/0": {"y": [at - 0.1, at + 0.1]} for at, key in enumerate(keys)})
    model = lb.fit(f"y ~ {term}", tmp_path, "ols")
    for at, key in enumerate(keys):
        close(model.predict({"v": [key]})["mean"], [at], atol=1e-12)
        alone = write(tmp_path / f"_new{at}", {f"v={key}/0": {"y": [0.0]}})
        close(model.predict(alone)["mean"], [at], atol=1e-12)


def test_partition_keys_that_are_numbers_stay_numbers(tmp_path):
    write(tmp_path, {f"_dose={key}/0": {"y": [1.0]} for key in ("0.50", "1.0", "2")})
    assert read(tmp_path, "_dose") == [0.5, 1, 2]


def test_a_date_joins_a_date_with_a_time(tmp_path):
    moments = [datetime(1970, 1, 2), datetime(1970, 1, 2, 12)]
    write(tmp_path, {"a": {"t": [date(1970, 1, 2)]}, "b": {"t": moments}})
    assert read(tmp_path, "t") == [1, 1, 1.5]
    assert len(set(read(tmp_path, "t", "text"))) == 2


@pytest.mark.parametrize(
    "first, second, expected",
    [([1], [2.5], [1, 2.5]), (["1"], [2], [1, 2]), ([None], ["a"], [None, "a"])],
)
def test_types_that_can_be_joined(first, second, expected, tmp_path):
    assert read(write(tmp_path, {"a": {"x": first}, "b": {"x": second}}), "x") == expected


@pytest.mark.parametrize(
    "first, second",
    [
        (date(2024, 1, 1), time(12)),
        (datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC)),
        (date(2024, 1, 1), 19_000),
        ("north", 3),
        (True, 2),
    ],
)
def test_types_that_cannot_be_joined_are_refused_if_used(first, second, tmp_path):
    write(tmp_path, {"a": DATA.with_columns(x=pl.lit(first)), "b": DATA.with_columns(x=second)})
    assert lb.fit("y ~ a", tmp_path).stats["n_rows"] == 120
    with pytest.raises(lb.InputError, match=r"x holds .* in .* and .* in "):
        lb.fit("y ~ x", tmp_path)


def graded(levels, ordered=True):
    grades = pd.Categorical(np.resize(levels, 12), levels, ordered=ordered)
    return pd.DataFrame({"y": np.sin(np.arange(12)), "g": grades})


@pytest.mark.parametrize("by_polars", [False, True])
def test_an_ordered_category_that_gains_a_level_keeps_its_order(by_polars, tmp_path):
    parts = {"a": ["none", "much"], "b": ["none", "some", "much"], "c": ["much", "all"]}
    frames = {name: graded(levels) for name, levels in parts.items()}
    if by_polars:
        frames = {
            name: {
                "y": frame["y"].to_list(),
                "g": pl.Series(list(frame["g"]), dtype=pl.Enum(parts[name])),
            }
            for name, frame in frames.items()
        }
    write(tmp_path, frames)
    assert terms(lb.fit("y ~ g", tmp_path))[1:] == ["g[T.some]", "g[T.much]", "g[T.all]"]
    assert lb.fit("g ~ y", tmp_path, "ordinal").classes == ["none", "some", "much", "all"]


@pytest.mark.parametrize("other", [["much", "none"], ["none", "some"]])
def test_orders_that_clash_or_leave_a_doubt_are_refused(other, tmp_path):
    write(tmp_path, {"a": graded(["none", "much"]), "b": graded(other)})
    with pytest.raises(lb.InputError, match="g is an ordered category"):
        lb.fit("y ~ g", tmp_path)


def test_categories_with_no_order_join_as_in_one_frame(tmp_path):
    write(tmp_path, {"a": graded(["b", "d"], False), "b": graded(["a", "c"], False)})
    assert terms(lb.fit("y ~ g", tmp_path))[1:] == ["g[T.b]", "g[T.c]", "g[T.d]"]


def test_an_order_survives_partitions_unless_it_names_them(tmp_path):
    frame = graded(["well", "ill"]).assign(site=np.repeat(["p", "q", "r"], 4))
    frame.to_parquet(tmp_path / "by_site", partition_cols=["site"])
    assert lb.fit("g ~ y", tmp_path / "by_site").classes == ["well", "ill"]
    frame.to_parquet(tmp_path / "by_g", partition_cols=["g"])
    with pytest.warns(lb.DataWarning, match="g is an ordered category, but names of folders"):
        lb.fit("g ~ y", tmp_path / "by_g")


@pytest.mark.parametrize("source", ["frame", "pandas", "lazy", "csv", "csvs", "parquet", "folder"])
def test_a_text_column_that_starts_empty_is_text(source, tmp_path, monkeypatch):
    monkeypatch.setattr("linbayes.io.csv.decode.SAMPLE_BYTES", 50_000)
    rows = table(20_100)["y", "g", "a"].with_columns(
        g=pl.when(pl.int_range(20_100) > 20_009).then("g")
    )
    rows.write_csv(tmp_path / "csv")
    rows.write_parquet(tmp_path / "parquet")
    rows[:50].write_csv(tmp_path / "1.csv")
    rows[50:].write_csv(tmp_path / "2.csv")
    write(tmp_path / "folder", {"a": rows[:50].with_columns(g=None), "b": rows[50:]})
    others = {
        "frame": rows,
        "pandas": rows.to_pandas(),
        "lazy": rows.lazy(),
        "csvs": tmp_path / "*.csv",
    }
    model = lb.fit("y ~ .", others.get(source, tmp_path / source), "ols")
    expected = lb.fit("y ~ .", rows.drop_nulls(), "ols")
    assert terms(model) == terms(expected)
    close(model.coefficients()["estimate"], expected.coefficients()["estimate"])
