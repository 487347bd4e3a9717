import numpy as np
import pytest

import linbayes as lb
from linbayes.core.integration.local_fits import by_local_fits
from tests.support import close


@pytest.mark.parametrize(("jump", "most_evaluated"), [(0.0, 0.1), (1.0, 0.3)])
def test_few_rows_are_evaluated_but_for_those_near_a_jump(jump, most_evaluated):
    rng = np.random.default_rng(0)
    key, features = rng.uniform(-2, 2, 6000), rng.normal(0, 0.001, (6000, 2))
    exact = np.sin(key + features[:, 0]) + np.exp(features[:, 1]) + jump * (key > 0.3)
    counts = []

    def function(rows):
        counts.append(len(rows))
        return exact[rows]

    close(by_local_fits(function, key, features, np.full(6000, 1e-4)), exact, 0, 1e-4)
    assert sum(counts) < most_evaluated * 6000


def test_tweedie_intervals_of_many_rows_are_those_of_a_few():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    y = rng.gamma(2 * rng.poisson(4 * np.exp(x / 2)))
    model = lb.fit("y ~ x", {"x": x, "y": y}, "tweedie")
    many, few = model.predict({"x": x}), model.predict({"x": x[:200]})
    for end in "lower", "upper":
        close(many[end][:200], few[end], 2e-4)
