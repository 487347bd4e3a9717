"""A sample of rows is uniform, and the same however the rows are ordered or split."""

import numpy as np
import pytest
from scipy import stats

from linbayes.common.columns import Chunk
from linbayes.model.data import subsample
from linbayes.parallel.parts import LocalParts


def sampled(values, most, piece):
    whole = Chunk({"x": values}, np.arange(1, len(values) + 1))
    rows, n_rows = subsample.sample_rows(LocalParts.of(list(whole.pieces(piece))), most)
    assert n_rows == len(values) and len(rows) == min(most, n_rows)
    assert (np.diff(rows.numbers) > 0).all()
    np.testing.assert_array_equal(rows.columns["x"], values[rows.numbers - 1])
    return rows


@pytest.mark.parametrize("first_bits", [2, 18])
@pytest.mark.parametrize("most", [1, 300, 19_999, 20_000])
def test_order_pieces_and_passes_change_nothing(first_bits, most, monkeypatch):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(20_000) < 0.5, rng.integers(0, 3, 20_000), rng.random(20_000))
    values[:500] = np.nan
    expected = np.sort(sampled(values, most, 10**6).columns["x"])
    monkeypatch.setattr(subsample, "_FIRST_BITS", first_bits)
    for rows in values[::-1], np.sort(values):
        np.testing.assert_array_equal(np.sort(sampled(rows, most, 3000).columns["x"]), expected)


def test_distinct_rows_are_sampled_evenly():
    values = np.random.default_rng(0).random(100_000)
    rows = sampled(values, 2000, 30_000)
    for shares in rows.columns["x"], rows.numbers / len(values):
        assert stats.kstest(shares, "uniform").pvalue > 0.01


def test_a_row_that_comes_many_times_is_taken_in_proportion_and_from_all_over():
    values = np.append(np.zeros(90_000), np.arange(1.0, 10_001))
    rows = sampled(values, 1000, 7000)
    zeros = rows.numbers[rows.columns["x"] == 0]
    assert abs(len(zeros) - 900) <= 1
    assert stats.kstest(zeros / 90_000, "uniform").pvalue > 0.01
