"""The matrices of a trend and of a season give the covariances that their definitions state."""

import mpmath
import numpy as np
import pytest
from scipy.stats import norm, t

import linbayes as lb
from linbayes.core.priors.groups import GroupColumns
from linbayes.core.priors.season import Season
from linbayes.core.priors.trend import Trend
from linbayes.core.summaries.timeline import Timeline, as_points

TIMES = np.array([0.0, 0.3, 1.0, 2.0, 7.5, 40.0])


def covariance_of(process, values, times):
    """Return the covariance of what the process adds to η at these times after its start."""
    parameters = tuple(np.array([value]) for value in values)
    z = np.array(list(process.states.values()))
    earlier, apart = np.minimum.outer(times, times), np.abs(np.subtract.outer(times, times))
    steps = process.moves(parameters, apart.ravel())[0][0]
    return (steps @ process.covariances(parameters, earlier.ravel())[0] @ z @ z).reshape(
        apart.shape
    )


@pytest.mark.parametrize("memory", [0.2, 5.0, 1e7])
def test_a_trend_is_a_walk_and_an_integrated_slope_and_a_line(memory):
    def exact(a, b):
        a, b, m = map(mpmath.mpf, (a, b, memory))
        fading = mpmath.exp(-a / m) + mpmath.exp(-b / m) - mpmath.exp(-abs(a - b) / m) - 1
        slope = (0.4 * m) ** 2 * (2 * min(a, b) / m + fading)
        return float(0.5**2 * (1 + min(a, b)) + slope + 0.3**2 * a * b)

    with mpmath.workdps(50):
        expected = [[exact(a, b) for b in TIMES] for a in TIMES]
    found = covariance_of(Trend(), (0.5, 0.4, memory, 0.3), TIMES)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("period", [2, 7, 12])
def test_a_rough_season_is_a_walk_for_each_place_less_their_mean(period):
    times = np.arange(30.0)
    same_place = np.subtract.outer(times, times) % period == 0
    walks = 2.0**2 + 0.3**2 * np.minimum.outer(times, times)
    expected = walks * (same_place - 1 / period) / (1 - 1 / period)
    found = covariance_of(Season(period), (2.0, 0.3, 0.0), times)
    np.testing.assert_allclose(found, expected, atol=1e-11)


def test_a_long_season_has_a_few_harmonics_at_any_times():
    k, apart = np.arange(1, 13), np.subtract.outer(TIMES, TIMES)
    waves = np.cos(2 * np.pi * apart[..., None] * k / 365.25) @ k**-2.0 / np.sum(k**-2.0)
    expected = (4 + 0.09 * np.minimum.outer(TIMES, TIMES)) * waves
    np.testing.assert_allclose(covariance_of(Season(365.25), (2, 0.3, 1.0), TIMES), expected)


@pytest.mark.parametrize("arguments", [(1.5,), (np.nan,), (12, 7), (12, 2.5)])
def test_a_season_that_the_steps_cannot_show_is_refused(arguments):
    with pytest.raises(lb.InputError, match="season"):
        Season(*arguments)


def test_relative_sds_have_a_half_t_size_and_a_lognormal_ratio():
    class Timed:
        times = Timeline.of(as_points(np.zeros(6, np.intp), TIMES))

    prior = Season(12).prior(Timed(), GroupColumns(np.ones(1), np.zeros(1)))
    size, change, _ = prior.hyperparameters
    theta = np.random.default_rng(0).normal(size=(5, 3))
    log_size = np.average(theta[:, :2], axis=1, weights=[size.log_sd**-2, change.log_sd**-2])
    expected = norm.logpdf(theta[:, 0] - theta[:, 1], scale=np.hypot(size.log_sd, change.log_sd))
    expected += np.log(2 * t.pdf(np.exp(log_size), 3)) + log_size + norm.logpdf(theta[:, 2])
    np.testing.assert_allclose(prior.log_density(theta), expected)
