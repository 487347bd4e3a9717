import numpy as np
import pytest
from scipy import optimize, stats

from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.series import moved_quantiles
from tests.support import close

NODES = np.linspace(-7, 7, 21)
WEIGHTS = stats.norm.pdf(NODES) / stats.norm.pdf(NODES).sum()


@pytest.mark.parametrize("level", [0.01, 0.5, 0.95, 0.999, 1 - 1e-9])
def test_intervals_of_nearly_equal_gaussians_against_root_finding(level):
    shift, stretch = (a.ravel() for a in np.meshgrid([0, 0.01, 0.1], [1e-3, 0.03, 0.07, 0.1, 0.3]))
    offsets, squares = np.outer(shift, NODES), np.exp(np.outer(stretch, NODES))
    found = Mixture(WEIGHTS, offsets, squares, np.inf).interval(level, np.zeros(len(shift)))
    for sign, ends in zip((1, -1), found, strict=True):
        for end, mean, square in zip(ends, sign * offsets, squares, strict=True):

            def miss(at, mean=mean, square=square):
                return stats.norm.cdf(at, mean, square**0.5) @ WEIGHTS - (1 - level) / 2

            close(sign * end, optimize.brentq(miss, -50, 50, xtol=1e-13), 0, 1e-8)


def test_the_series_takes_ordinary_rows_and_leaves_wide_ones():
    variances = np.exp(np.outer([0.03, 0.5], NODES))
    excesses = variances / (variances @ WEIGHTS)[:, None] - 1
    exact = moved_quantiles(0 * excesses, excesses, WEIGHTS, np.array([-1.96, 1.96]))[1]
    assert exact.tolist() == [True, False]
