import numpy as np
import pytest

from linbayes.core.integration.points import quantiles_over_points
from tests.support import close


@pytest.mark.parametrize("rule", ["hazen", "linear"])
@pytest.mark.parametrize("n_points", [1, 2, 33])
def test_quantiles_are_numpys(rule, n_points):
    values = np.random.default_rng(0).normal(size=(3, n_points, 4)).transpose(2, 0, 1)
    values[1, 2, 0] = np.nan
    shares = [0.0, 0.001, 0.3, 0.975, 1.0]
    close(quantiles_over_points(values, shares, rule), np.quantile(values, shares, -1, method=rule))
