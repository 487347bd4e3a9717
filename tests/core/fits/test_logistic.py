"""A logistic fit with a large category, whose posterior holds its levels apart."""

import numpy as np
import polars as pl

import linbayes as lb
from linbayes.core.inference.pooling import pooled
from linbayes.model.fitted import state_of


def test_pooling_equal_fits_with_a_large_category_changes_nothing():
    rng, n = np.random.default_rng(0), 1040
    levels = [f"g{row % 520}" for row in range(n)]
    data = pl.DataFrame({"a": rng.normal(size=n), "g": levels, "c": rng.random(n) < 0.5})
    state = state_of(lb.fit("c ~ a + g", data, "bayes-logistic", prior="weak"))
    assert state.layout.large is not None
    before = state.fit.coefficients(state.layout, 0.9)
    after = pooled([state.fit] * 2, state.layout).coefficients(state.layout, 0.9)
    for column in "estimate", "std_error":
        np.testing.assert_allclose(after[column], before[column], rtol=1e-8)
