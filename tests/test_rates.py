"""The bounds that the coverage tests share can fail."""

import numpy as np
import pytest

from tests.rates import assert_covers


def trials(n_held, n):
    return np.arange(n) < n_held


def test_nominal_coverage_passes():
    assert_covers(trials(114, 120))
    assert_covers(trials(32, 40), 0.8)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (trials(120, 120), "the most"),
        (np.ones((20, 5)), "the most"),
        (trials(364, 400), "the least"),
        (trials(57, 60), "can't tell"),
        (np.repeat(trials(57, 60)[:, None], 50, axis=1), "can't tell"),
    ],
    ids=["all", "all pooled", "91%", "too few", "copies add nothing"],
)
def test_wrong_coverage_and_weak_simulations_fail(held, message):
    with pytest.raises(AssertionError, match=message):
        assert_covers(held)


def test_independent_intervals_of_one_fit_add_up():
    draws = np.random.default_rng(0).random((30, 30))
    assert_covers(draws < 0.95)
    with pytest.raises(AssertionError, match="the least"):
        assert_covers(draws < 0.91)


def test_the_ends_of_an_interval_for_a_count_may_straddle_the_level():
    assert_covers(trials(396, 400), strictly=trials(360, 400))
    with pytest.raises(AssertionError, match="the most"):
        assert_covers(trials(400, 400), strictly=trials(396, 400))
