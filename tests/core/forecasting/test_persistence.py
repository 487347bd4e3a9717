"""What persistent errors add to a total's variance, against the dense Gaussian formulas."""

import numpy as np
from scipy.linalg import toeplitz
from scipy.special import softmax

from linbayes.core.forecasting import persistence


def test_the_recursions_give_the_conditional_mean_squares():
    rng, n, responses = np.random.default_rng(0), 30, np.array([1.0, 0.4, 0.5, 0.7])
    errors = 0.6 + rng.normal(size=n)
    loadings, logs, moments = np.tril(toeplitz(responses)), [], []
    for memory in persistence._MEMORIES:
        for share in persistence._SHARES:
            joint = share * toeplitz(np.exp(-np.arange(n + 4) / memory / 2))
            joint += (1 - share) * np.eye(n + 4)
            slopes = np.linalg.solve(joint[:n, :n], joint[:n, n:]).T
            scale = errors @ np.linalg.solve(joint[:n, :n], errors) / n
            covariance = scale * (joint[n:, n:] - slopes @ joint[:n, n:])
            logs.append(-(np.linalg.slogdet(joint[:n, :n])[1] + n * np.log(scale)) / 2)
            variances = np.diag(loadings @ covariance @ loadings.T)
            moments.append(variances + (loadings @ slopes @ errors) ** 2)
    expected = softmax(logs) @ np.array(moments) / np.cumsum(responses**2)
    np.testing.assert_allclose(persistence.variance_ratios(errors, responses, 4.0), expected)
    assert expected[-1] > 1.2 * expected[0]
