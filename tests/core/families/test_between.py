"""The chance between two cut points, against mpmath."""

import mpmath
import numpy as np
import pytest

from linbayes.core.families.links import LOGIT
from tests.support import close


@pytest.mark.parametrize(
    ("larger", "smaller"),
    [(0.3, -1.2), (2 + 1e-9, 2.0), (41.0, 40.0), (-300.0, -301.0), (800.0, -800.0), (-1.0, 1.0)],
)
def test_the_logit_keeps_its_digits(larger, smaller):
    with mpmath.workdps(200):
        expected = max(mpmath.sigmoid(larger) - mpmath.sigmoid(smaller), 0)
    close(LOGIT.between(np.array([larger]), np.array([smaller])), float(expected), 1e-12)
