from functools import reduce

import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from threadpoolctl import threadpool_limits

from linbayes.core.linalg import doubled
from linbayes.core.summaries.blocks import Block, array_source
from linbayes.core.summaries.layout import Layout
from linbayes.core.summaries.moments import Moments, block_moments, summarise
from tests.support import close, regression


def scatter(moments):
    return moments.factor.T @ moments.factor


@given(st.integers(0, 2**31), st.integers(1, 12), st.sampled_from([0.0, 1e9]))
def test_any_split_and_order_gives_the_whole(seed, n_blocks, offset):
    rng = np.random.default_rng(seed)
    x, y = regression(60, 4, seed)
    x, weight = x + offset, rng.uniform(0.1, 3, 60)
    parts = np.array_split(rng.permutation(60), np.unique(rng.integers(1, 60, n_blocks)))
    merged = reduce(
        Moments.merge, (block_moments((), Block(x[p], y[p, None], weight[p])) for p in parts)
    )
    rows = np.column_stack([x - offset, y])
    close(scatter(merged), np.cov(rows.T, aweights=weight, ddof=0) * weight.sum(), 0, 1e-10)
    close(
        merged.mean[:4] - offset + merged.mean_low[:4],
        weight @ rows[:, :4] / weight.sum(),
        0,
        1e-13,
    )


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("form", [np.ascontiguousarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("gap", [1.0, 1e-4, 1e-9])
def test_large_blocks_match_householder_qr_at_any_conditioning(threads, form, gap):
    x, noise = regression(40_000, 16)[0], np.random.default_rng(1).normal(size=40_000)
    x[:, 3] = x[:, 2] + gap * x[:, 3]
    y = x.sum(axis=1) + gap * noise
    with threadpool_limits(threads):
        found = summarise(array_source(form(x), y[:, None], None, Layout(("x",) * 16)))
    rows = np.column_stack([x, y])
    expected = np.linalg.qr(rows - rows.mean(axis=0), mode="r")
    close(found.factor.diagonal(), np.abs(expected.diagonal()), 1e-11 + 1e-14 / gap)


def test_exact_dependence_and_constants_survive_the_gram_route():
    x, y = regression(40_000, 16)
    x[:, 5], x[:, 7] = 0.1, x[:, 0] - x[:, 1]
    found = summarise(array_source(x, y[:, None], None, Layout(("x",) * 16)))
    assert not found.factor[:, 5].any()
    assert (
        np.linalg.norm(found.factor[:, 7] - found.factor[:, 0] + found.factor[:, 1]) < 1e-12 * 200
    )


def test_doubled_dot_product_survives_cancellation():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(500, 1)) * 1e8, rng.normal(size=500)
    a[-1] = -(a[:-1, 0] @ b[:-1]) / b[-1]
    with mp.workdps(60):
        exact = float(mp.fdot(a[:, 0].tolist(), b.tolist()))
    close(sum(doubled.dot(a, b)), [exact], 1e-12)
