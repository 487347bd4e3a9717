"""A family that has a quicker log likelihood gives the one that its fit uses."""

import numpy as np
import pytest

from linbayes.core.families.ordinal import Ordinal
from linbayes.core.families.piecewise import Hazard
from linbayes.core.families.registry import probability_links


@pytest.mark.parametrize("link", probability_links())
@pytest.mark.parametrize("centre", [0.0, -95.0, 95.0])
def test_ordered_classes(link, centre):
    family, y = Ordinal(np.ones(4), link=link), np.arange(40) % 4
    eta = centre + np.random.default_rng(0).normal(0, 0.4, (3, 40))
    passing = eta + np.array([1.0, 0.0, -0.7])[family.constants_of(y)][:, None]
    for rows in slice(None), y == 0, y == 3:
        expected = family.log_density(y[rows], passing[..., rows], 0).value
        found = family.log_likelihood(y[rows], passing[..., rows])
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("step", [0.0, 0.5])
def test_hazards(step):
    family, eta = Hazard(log_rate=-2.0), np.random.default_rng(0).normal(size=(2, 3, 10))
    y = np.zeros((10, 7))
    y[::2, -2], y[::4, -1] = 1.0, step
    expected = family.log_saturated(y) - family.terms(y, eta, False)[0]
    np.testing.assert_allclose(family.log_likelihood(y, eta), expected, rtol=1e-12)
