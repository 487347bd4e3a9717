"""The series for a mixture's quantiles, by both of its routes."""

import numpy as np
import pytest
from scipy.special import ndtr

from linbayes.core.integration.series import moved_quantiles


@pytest.mark.parametrize("n_rows", [1, 3, 500])
def test_the_quantiles_have_their_probabilities(n_rows):
    rng = np.random.default_rng(0)
    weights, normal = rng.dirichlet(np.ones(9)), np.array([-1.96, 1.96])
    means, excesses = rng.normal(0, 0.05, (2, n_rows, 9))
    means -= (means @ weights)[:, None]
    excesses -= ((excesses + means**2) @ weights)[:, None]
    quantiles, is_trusted = moved_quantiles(means, excesses, weights, normal)
    below = ndtr((quantiles[:, :, None] - means) / np.sqrt(1 + excesses)) @ weights
    assert is_trusted.all()
    np.testing.assert_allclose(below - ndtr(normal)[:, None], 0, atol=1e-10)
