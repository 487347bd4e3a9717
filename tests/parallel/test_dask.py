"""Dask's partitions are split, numbered and typed as rows in memory are."""

import operator
import tracemalloc

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.dataframe.utils import clear_known_categories

import linbayes as lb
from linbayes.parallel.dask import DaskParts
from linbayes.parallel.parts import LocalParts
from tests.support import close

LEVELS = ["low", "middle", "high"]


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def test_parts_are_split_dropped_and_numbered_as_local_ones_are():
    words = ["ab cde f", "", "x", "gh x ijkl"]

    def worked(parts):
        parts = parts.split(str.split).map(lambda word: None if word == "x" else word).kept()
        placed = parts.numbered(len, lambda word, before: (before, word))
        return placed.split(lambda pair: [pair, pair]).fold(lambda pair: [pair], operator.add)

    expected = [(0, "ab"), (2, "cde"), (5, "f"), (6, "gh"), (8, "ijkl")]
    assert worked(DaskParts(list(map(dask.delayed, words))))[::2] == expected
    assert worked(LocalParts.of(words))[::2] == expected


def test_a_partition_is_never_encoded_whole():
    rng, n = np.random.default_rng(0), 200_000
    data = pd.DataFrame({"g": rng.integers(0, 100, n), "y": rng.normal(size=n)})
    frame = dd.from_pandas(data, 1)
    tracemalloc.start()
    lb.fit("y ~ C(g)", frame, "ols").predict(frame).compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * (n * 100 * 8)


@pytest.mark.slow
def test_holes_are_filled_in_means_and_effects():
    rng = np.random.default_rng(0)
    x, dose = rng.normal(size=(2, 300))
    data = pd.DataFrame({"x": x, "dose": dose, "y": x * dose + 2 * dose + rng.normal(size=300)})
    data.loc[::3, "dose"] = np.nan
    model = lb.fit("y ~ x * dose", data, "ols", impute=True)
    for ask in lambda rows: model.means("x", rows, at=[1]), lambda rows: model.effects("x", rows):
        close(ask(dd.from_pandas(data, 3))["estimate"], ask(data)["estimate"])


def ratings(n=300):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    codes = np.digitize(x + rng.logistic(size=n), [-1, 1])
    return pd.DataFrame({"x": x, "r": pd.Categorical.from_codes(codes, LEVELS, ordered=True)})


def of_unknown_levels(*partitions):
    meta = clear_known_categories(partitions[0].iloc[:0])
    return dd.from_delayed(list(map(dask.delayed, partitions)), meta=meta, verify_meta=False)


def same_fit(formula, frame, data):
    found, expected = (lb.fit(formula, rows) for rows in (frame, data))
    assert (found.kind, found.classes) == (expected.kind, expected.classes)
    assert list(found.coefficients()["term"]) == list(expected.coefficients()["term"])
    close(found.coefficients()["estimate"], expected.coefficients()["estimate"], 1e-6)


@pytest.mark.filterwarnings("ignore:r is an ordered category")
@pytest.mark.parametrize("formula", ["r ~ x", "x ~ r"])
def test_an_ordered_category_keeps_its_order(formula, tmp_path):
    data = ratings()
    data.to_parquet(tmp_path / "a.parquet")
    same_fit(formula, dd.read_parquet(tmp_path / "a.parquet"), data)
    same_fit(formula, dd.from_pandas(data, 3), data)


def test_partitions_that_each_lack_a_level_are_joined():
    data = ratings().sort_values("r")
    halves = (
        half.assign(r=half["r"].cat.remove_unused_categories()) for half in (data[150:], data[:150])
    )
    same_fit("x ~ r", of_unknown_levels(*halves), data)


def test_levels_that_pandas_found_by_itself_are_sorted_as_in_memory():
    data = ratings().astype({"r": str}).sort_values("r", ascending=False).reset_index(drop=True)
    lazy = dd.from_pandas(data, 7).astype({"r": "category"})
    same_fit("x ~ r", lazy, data.astype({"r": "category"}))


def test_partitions_of_different_orders_are_refused_by_name():
    data = ratings()
    turned = data.assign(r=data["r"].cat.reorder_categories(LEVELS[::-1]))
    with pytest.raises(lb.InputError, match="one order for the levels of r"):
        lb.fit("x ~ r", of_unknown_levels(data, turned))


def test_text_that_is_empty_in_the_first_partition_is_still_text():
    data = ratings().astype({"r": "string"})
    data.loc[:150, "r"] = None
    same_fit("x ~ r", dd.from_pandas(data, 3), data)
