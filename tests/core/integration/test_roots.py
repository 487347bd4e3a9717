"""The searches for many roots at once, against SciPy's quantiles."""

import numpy as np
import pytest
from scipy import special, stats

from linbayes.core.integration.roots import alike_roots, least_whole, rising_root


def gamma_search(shapes, z, calls):
    """Return the function whose root is a gamma's log quantile, in units of its rough sd."""

    def miss(x, rows):
        calls.append(len(rows))
        y = shapes[rows] * np.exp(x / np.sqrt(shapes[rows]))
        return (
            special.ndtri(np.clip(special.gammainc(shapes[rows], y), 1e-300, 1 - 1e-16)) - z[rows]
        )

    exact = np.log(stats.gamma.ppf(special.ndtr(z), shapes) / shapes) * np.sqrt(shapes)
    return miss, exact


def test_alike_functions_take_half_the_evaluations():
    rng = np.random.default_rng(0)
    shapes, z, calls = rng.uniform(3, 3.3, 6000), np.repeat([-1.96, 1.96], 3000), []
    miss, exact = gamma_search(shapes, z, calls)
    rising_root(miss, z)
    plain = sum(calls)
    roots = alike_roots(miss, z, np.array([np.ones(6000), shapes]))
    np.testing.assert_allclose(roots, exact, atol=3e-8, rtol=0)
    assert sum(calls) - plain < 0.55 * plain


def test_traits_that_mislead_change_no_root():
    rng = np.random.default_rng(1)
    shapes, z = np.exp(rng.uniform(-1, 6, 5000)), rng.normal(0, 1.2, 5000)
    miss, exact = gamma_search(shapes, z, [])
    roots = alike_roots(miss, z, rng.standard_cauchy((2, 5000)))
    np.testing.assert_allclose(roots, exact, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("n", [1, 2, 40])
@pytest.mark.parametrize("wrong_by", [-3.0, -0.4, 0.0, 0.4, 3.0])
def test_the_least_whole_number_is_found_from_any_start(n, wrong_by):
    rng = np.random.default_rng(n)
    for scale in 0.01, 1.0, 6.0, 40.0, 1e4:
        means, chances = scale * rng.uniform(0.5, 2, n), rng.uniform(0.01, 0.99, n)

        def miss(y, rows, means=means, chances=chances):
            return special.pdtr(y, means[rows]) - chances[rows]

        found = least_whole(miss, np.log1p(means) + wrong_by, 1 / np.sqrt(1 + means))
        np.testing.assert_array_equal(found, stats.poisson.ppf(chances, means))
