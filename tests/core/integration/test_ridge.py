"""Integrals along a curved ridge, against fine grids."""

import numpy as np
import polars as pl
import pytest
from scipy.special import logsumexp

import linbayes as lb
from linbayes.core.integration.lattice import KNOWN, weigh, weighted_quantiles
from linbayes.core.integration.mode import FromValues, maximise
from linbayes.core.integration.ridge import RidgeProposal

TAILS = [0.025, 0.5, 0.975]


def two_variances(points):
    """The sum of their squares is known to 0.3%, and the second's share only roughly."""
    first, second = np.exp(2 * points.T)
    return points.sum(axis=1) - ((first + second - 1) / 0.003) ** 2 / 2 - (second / 0.3) ** 2 / 2


def test_a_ridge_has_its_integral_and_its_quantiles():
    mode = maximise(FromValues(two_variances, 1e-4), np.array([-0.1, -0.85]), 1e-8, 1e-6)
    proposal = RidgeProposal.along(two_variances, mode, np.ones(2, bool), KNOWN, 1)
    nodes = weigh(two_variances, proposal, 13)
    fine = proposal.filled_in(nodes)
    # In the sum and the second sd, the density is smooth.
    total, sd = np.meshgrid(np.linspace(0.98, 1.02, 201), (np.arange(2000) + 0.5) * 0.98 / 2000)
    logs = (
        -(((total - 1) / 0.003) ** 2) / 2 - (sd**2 / 0.3) ** 2 / 2 - np.log(4 * (total - sd**2)) / 2
    )
    assert nodes.log_integral == pytest.approx(logsumexp(logs) + np.log(2e-4 * 4.9e-4), abs=0.02)
    weights = np.exp(logs - logsumexp(logs)).ravel()
    for coordinate, exact in enumerate([np.sqrt(total - sd**2), sd]):
        found = weighted_quantiles(np.exp(fine.points[:, coordinate]), fine.weights, TAILS)
        np.testing.assert_allclose(
            found, weighted_quantiles(exact.ravel(), weights, TAILS), atol=0.015
        )


def test_straight_axes_are_left_alone():
    def gaussian(points):
        return -(((points[:, 0] - points[:, 1]) / 0.01) ** 2) / 2 - points[:, 1] ** 2 / 2

    mode = maximise(FromValues(gaussian, 1e-3), np.zeros(2), 1e-8, 1e-6)
    assert RidgeProposal.along(gaussian, mode, np.ones(2, bool), KNOWN, 1) is None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", ["bayes-linear", "reml", "bayes-student"])
def test_a_grouping_with_few_repeats_leaves_its_sd_in_doubt(model, seed):
    n, n_pairs = 12_000, 80
    y = np.random.default_rng(seed).normal(size=n)
    data = pl.DataFrame({"y": y, "g": np.arange(n) % (n - n_pairs)})
    options = {"df": 1000} if "student" in model else {}
    scales = lb.fit("y ~ 1 + (1 | g)", data, model, **options).scales().row(0, named=True)
    # The likelihood, in the sd of g and the total variance, which is all but known.
    sd, variance = np.linspace(0, 0.9, 901), y.var()
    sums, gaps = (((y[:n_pairs] + sign * y[-n_pairs:]) ** 2).sum() / 2 for sign in (1, -1))
    logs = sum(
        -(squares / of_pair + n_pairs * np.log(of_pair)) / 2
        for squares, of_pair in ((sums, variance + sd**2), (gaps, variance - sd**2))
    )
    lower, _, upper = weighted_quantiles(sd, np.exp(logs - logsumexp(logs)), TAILS)
    assert scales["lower"] < lower + 0.03
    assert scales["upper"] == pytest.approx(upper, abs=0.06)
