"""Two classes' averaged probabilities, against a dense quadrature in log space."""

import numpy as np
from scipy.special import log_expit, logsumexp

from linbayes.core.families.links import LOGIT
from linbayes.core.fits.probabilities import averaged_log_proba, mixed_log_proba


def test_a_mixture_keeps_the_digits_of_both_classes():
    means = np.array([[-60.0, -55.0], [-1.0, 2.0], [3.0, -0.5], [70.0, 45.0]])
    variances = np.array([[1.0, 4.0], [0.3, 2.0], [1.5, 0.01], [2.0, 0.5]])
    weights, z = np.array([0.7, 0.3]), np.linspace(-12, 12, 4001)
    eta = means[..., None] + np.sqrt(variances)[..., None] * z
    log_weights = np.log(weights)[:, None] - z**2 / 2 - logsumexp(-(z**2) / 2)
    expected = [logsumexp(log_expit(sign * eta) + log_weights, axis=(1, 2)) for sign in (-1, 1)]
    logs = mixed_log_proba(LOGIT, means, variances, weights, "quadrature")
    np.testing.assert_allclose(logs.T, expected, rtol=0, atol=1e-6)


def test_even_odds_are_an_exact_tie():
    logs = averaged_log_proba(LOGIT, np.zeros(3), np.array([0.1, 7.0, 900.0]), "quadrature")
    assert (logs[:, 0] == logs[:, 1]).all()
    np.testing.assert_allclose(np.exp(logs), 0.5, rtol=1e-15)
