"""The nearest point with no negative entry."""

import numpy as np
import pytest
from scipy.optimize import lsq_linear

from linbayes.core.linalg import orthant
from tests.support import close


@pytest.mark.parametrize("most_pivots", [40, 0])
def test_it_is_bounded_least_squares(most_pivots, monkeypatch):
    monkeypatch.setattr(orthant, "_MOST_PIVOTS", most_pivots)
    rng = np.random.default_rng(0)
    factor = np.linalg.cholesky(np.corrcoef(rng.normal(size=(12, 15)))).T
    points = rng.normal(1.0, 1.0, (40, 12))
    whitening = np.linalg.inv(factor).T
    expected = [lsq_linear(whitening, whitening @ p, (0, np.inf), "bvls").x for p in points]
    close(orthant.nearest_non_negative(points, factor), expected, 0, 1e-9)
