"""The filters against dense Gaussian algebra, statsmodels' filter, and importance sampling."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import nbinom

from linbayes.core.forecasting import kalman
from linbayes.core.forecasting.counts import filtered_counts
from linbayes.core.forecasting.fitting import Rows, SeriesFit
from linbayes.core.forecasting.outlook import Outlook
from linbayes.core.forecasting.smoothing import smoothed
from linbayes.core.forecasting.structure import SeriesStructure, System
from linbayes.core.priors.season import Season

AMOUNTS = SeriesStructure(52.0, (Season(7.0, 3), Season(30.5, 2)))
# The noise; a trend's step, slope, memory and drift; swings; and two seasons.
VALUES = np.array([0.7, 0.3, 0.05, 9.0, 0.04, 0.4, 3.0, 1.5, 0.1, 0.5, 0.8, 0.02, 1.0])
RNG = np.random.default_rng(0)
TIMES = {
    "every step": np.arange(70.0),
    "gaps": np.append(np.flatnonzero(RNG.random(80) < 0.7), [150.0, 151, 400]),
    "uneven": np.cumsum(RNG.exponential(size=40)),
}


def kernel(times, values):
    """Return η's covariance from the processes' definitions, and none of their matrices."""
    _, step, slope, memory, drift, swing, lasting, *seasons = values
    a = times[:, None] - times[0]
    b, apart = a.T, np.abs(a - a.T)
    fading = np.exp(-a / memory) + np.exp(-b / memory) - np.exp(-apart / memory) - 1
    total = step**2 * np.minimum(a, b) + drift**2 * a * b
    total += (slope * memory) ** 2 * (2 * np.minimum(a, b) / memory + fading)
    total += swing**2 / (1 - np.exp(-2 / lasting)) * np.exp(-apart / lasting)
    for season, (size, change, power) in zip(
        AMOUNTS.seasons, (seasons[:3], seasons[3:]), strict=True
    ):
        k = np.arange(1.0, season.harmonics + 1)
        waves = np.cos(2 * np.pi * apart[..., None] * k / season.period) @ softmax(
            -2 * power * np.log(k)
        )
        total += (size**2 + change**2 * np.minimum(a, b)) * waves
    return total


def differenced(covariance):
    """Return the covariance of the rows less the first, which a flat level doesn't touch."""
    return covariance[1:, 1:] - covariance[:1, 1:] - covariance[1:, :1] + covariance[0, 0]


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_the_innovations_are_those_of_a_dense_cholesky_factor(times):
    columns = 1e3 + np.random.default_rng(1).normal(size=(len(times), 2))
    values = np.array([VALUES, VALUES * 1.7])
    found = kalman.whitened(kalman.updates(System(AMOUNTS, values), times), columns)
    for node, own in enumerate(values):
        root = np.linalg.cholesky(
            differenced(kernel(times, own) + own[0] ** 2 * np.eye(len(times)))
        )
        np.testing.assert_allclose(found.log_sds[node], np.log(np.diag(root)), atol=1e-9)
        expected = np.linalg.solve(root, columns[1:] - columns[0])
        np.testing.assert_allclose(found.innovations[node], expected, atol=1e-8)


def test_the_innovations_are_those_of_statsmodels():
    structural = pytest.importorskip("statsmodels.tsa.statespace.structural")
    y = np.cumsum(np.random.default_rng(2).normal(size=90))
    peer = structural.UnobservedComponents(
        y, "llevel", freq_seasonal=[{"period": 7, "harmonics": 3}]
    )
    peer.initialize_known(np.zeros(7), np.diag([1e9, *[1.5**2 / 3] * 6]))
    expected = peer.filter([0.7**2, 0.3**2, 0.1**2 / 3]).standardized_forecasts_error[0, 1:]
    system = System(
        SeriesStructure(1.0, (Season(7.0),)), np.array([[0.7, 0.3, 0, 1, 0, 1.5, 0.1, 0]])
    )
    found = kalman.whitened(kalman.updates(system, np.arange(90.0)), y[:, None])
    np.testing.assert_allclose(found.innovations[0, :, 0], expected, atol=1e-5)


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_forecasts_and_draws_with_regressors_are_those_of_kriging(times):
    rng, n = np.random.default_rng(3), len(times)
    later = times[-1] + np.arange(1.0, 41)
    x, sds, y = rng.normal(size=(n + 40, 2)), np.array([2.0, 0.3]), rng.normal(size=n)
    fit = SeriesFit(
        AMOUNTS, np.tile(VALUES, (32, 1)), np.zeros(32, np.intp), sds, np.zeros(0, np.intp)
    )
    outlook = Outlook.of(fit, Rows(times, y, x[:n], np.zeros(2, np.intp)))
    ahead = later, x[n:], np.ones(40, bool)
    forecast = outlook.forecast(*ahead)

    everything = kernel(np.append(times, later), VALUES) + (x * sds**2) @ x.T
    joint = differenced(everything + VALUES[0] ** 2 * np.eye(n + 40))
    gain = np.linalg.solve(joint[: n - 1, : n - 1], joint[: n - 1, n - 1 :]).T
    covariance = joint[n - 1 :, n - 1 :] - gain @ joint[: n - 1, n - 1 :]
    np.testing.assert_allclose(forecast.quantile(0.5), y[0] + gain @ (y[1:] - y[0]), atol=1e-6)
    np.testing.assert_allclose(forecast.sds[0] / outlook.sds[0], np.diag(covariance) ** 0.5, 1e-7)

    totals = np.vstack(list(outlook.paths(*ahead, forecast))).sum(axis=0)
    square = (forecast.unit * outlook.sds[0]) ** 2 * outlook.dof / (outlook.dof - 2)
    assert totals.var() == pytest.approx(square * covariance.sum(), rel=0.08)


@pytest.mark.parametrize("level", [0.15, 6.0])
def test_the_filter_of_counts_agrees_with_importance_sampling(level):
    rng, times = np.random.default_rng(4), np.append(np.arange(9.0), [12.0, 13, 14])
    values = VALUES * np.array([0.5, 0.3, 0.3, 1, 0.3, 0.3, 1, 0.2, 0.2, 1, 0.2, 0.2, 1])
    y, x = 1.0 * rng.poisson(level, 12), rng.normal(size=(12, 1))
    system = System(SeriesStructure(52.0, AMOUNTS.seasons, "counts"), values[None])
    found = filtered_counts(system, times, y, np.zeros(12), x, np.array([0.2]))

    root = np.linalg.cholesky(kernel(times, values) + 1.5**2 + 0.04 * x @ x.T)
    eta, size = (
        np.log((y.sum() + 0.5) / 12) + rng.normal(size=(60_000, 12)) @ root.T,
        values[0] ** -2,
    )
    logs = nbinom.logpmf(y, size, size / (size + np.exp(eta))).sum(axis=1)
    assert found.log_densities.sum() == pytest.approx(logsumexp(logs) - np.log(len(logs)), abs=0.1)
    loading, weights = np.append(system.structure.loading, x[-1]), softmax(logs)
    mean = weights @ eta[:, -1]
    sd = np.sqrt(weights @ (eta[:, -1] - mean) ** 2)
    assert found.means[0] @ loading == pytest.approx(mean, abs=0.12 * sd)
    assert np.sqrt(loading @ found.covariance[0] @ loading) == pytest.approx(sd, rel=0.1)


def test_the_smoothed_parts_add_up_to_the_kriged_rows():
    times, rng = TIMES["gaps"], np.random.default_rng(5)
    x, y = rng.normal(size=(len(times), 1)), rng.normal(size=len(times))
    rows, variances = Rows(times, y, x, np.zeros(1, np.intp)), rng.uniform(0.2, 2, len(times))
    parts, _ = smoothed(System(AMOUNTS, VALUES[None]), rows, variances, (0.0, 4.0), np.array([0.5]))
    signal = kernel(times, VALUES) + 4.0 + 0.25 * x @ x.T
    precision = np.linalg.inv(signal + np.diag(variances))
    np.testing.assert_allclose(parts.means.sum(axis=1), signal @ precision @ y, atol=1e-9)
    trend = kernel(times, np.where(np.isin(np.arange(13), [5, 7, 8, 10, 11]), 0, VALUES)) + 4.0
    np.testing.assert_allclose(parts.means[:, 0], trend @ precision @ y, atol=1e-9)
    np.testing.assert_allclose(
        parts.sds[:, 0] ** 2, np.diag(trend - trend @ precision @ trend), 1e-8
    )
