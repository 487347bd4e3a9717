"""The quadrature rules over η, on densities that lie near and far."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import gamma

from linbayes.core.families.gamma import Gamma


@pytest.mark.parametrize("sd", [0.002, 0.02, 0.04, 0.1])
def test_a_density_is_averaged_with_few_nodes_only_where_they_serve(sd):
    y, z = np.geomspace(0.001, 12, 60), np.linspace(-12, 12, 4001)[:, None]

    def log_density(y, eta):
        return gamma.logpdf(y, 5, scale=np.exp(eta) / 5)

    exact = logsumexp(log_density(y, sd * z) - z**2 / 2, axis=0) - logsumexp(-(z**2) / 2)
    found, n_nodes = np.empty(60), np.empty(60)
    for rows, offsets, logs in Gamma(0.2).rules(y, np.zeros(60), np.full(60, sd**2), sharp=True):
        found[rows] = logsumexp(log_density(y[rows], offsets) + logs, axis=0)
        n_nodes[rows] = len(offsets)
    np.testing.assert_allclose(found, exact, rtol=0, atol=1e-8)
    assert (np.median(n_nodes) < 10) == (sd < 0.05)
