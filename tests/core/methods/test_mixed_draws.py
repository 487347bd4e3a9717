"""The Gibbs steps behind an imputation, against dense algebra and known parameters."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from linbayes.core.methods.level_index import LevelIndex
from linbayes.core.methods.mixed_draws import (
    ClassDraw,
    Covariates,
    MixedDraw,
    _CollapsedTerm,
    _polya_gamma,
)
from tests.support import close

TIMES = np.array([0.0, 1, 2, 5, 6, 0, 2])
SERIES = np.array([0, 0, 0, 0, 0, 1, 1])
GAPS = np.array([np.inf, 1, 1, 3, 1, np.inf, 2])


def path_covariance(step, rho):
    lags = np.abs(TIMES[:, None] - TIMES)
    return step**2 / (1 - rho**2) * rho**lags * (SERIES[:, None] == SERIES)


@pytest.mark.parametrize("rho", [0.8, -0.5])
def test_a_path_has_the_precision_and_noise_of_an_autoregression(rho):
    precision = LevelIndex(np.arange(7), GAPS, True).precision(np.log(0.6), np.arctanh(rho))
    covariance, rng = path_covariance(0.6, rho), np.random.default_rng(0)
    close(precision.times(covariance), np.eye(7), 0, 1e-12)
    close(precision.solve(np.eye(7)), covariance, 0, 1e-12)
    close(np.cov(np.transpose([precision.noise(rng) for _ in range(5000)])), covariance, 0, 0.07)


def test_the_collapsed_posterior_is_that_of_the_dense_gaussian():
    rng = np.random.default_rng(0)
    index = LevelIndex(np.resize(np.arange(7), 12), GAPS, True)
    x, y, precisions = rng.normal(size=(12, 2)), rng.normal(size=12), rng.uniform(1, 3, 12)
    given = Covariates(x, np.array([0.5, 2.0]), [index], np.ones(12))
    collapsed, gaps = _CollapsedTerm.of(index, given, y, precisions), []
    for noise, step, rho in (0.3, 0.6, 0.8), (1.5, 0.1, -0.4), (0.05, 2.0, 0.99):
        z = np.eye(7)[index.codes]
        covariance = x / given.prior_precisions @ x.T + z @ path_covariance(step, rho) @ z.T
        exact = stats.multivariate_normal(cov=covariance + np.diag(noise**2 / precisions)).logpdf(y)
        for sd in noise, step / np.sqrt(1 - rho**2):
            exact += stats.halfcauchy.logpdf(sd) + np.log(sd)
        exact += np.log(1 - rho**2) / 2
        point = np.array([np.log(noise), np.log(step), np.arctanh(rho)])
        gaps.append(collapsed.log_posterior(point) - exact)
    close(gaps, [gaps[0]] * 3, 0, 1e-8)


def test_crossed_groupings_find_their_scales():
    rng = np.random.default_rng(0)
    terms = [LevelIndex.of_groups(rng.integers(0, size, 3000)) for size in (100, 200)]
    x = np.column_stack([np.ones(3000), rng.normal(size=3000)])
    mean = x @ [1, 0.5]
    for term, sd in zip(terms, (0.8, 0.3), strict=True):
        mean = mean + sd * stats.zscore(rng.normal(size=len(term)))[term.codes]
    y, draw = mean + rng.normal(0, 0.2, 3000), MixedDraw.first(terms, 3000)
    for _ in range(20):
        draw = draw.redrawn(Covariates(x, np.ones(2), terms, np.ones(3000)), y, rng)
    close(
        np.exp([draw.log_noise, draw.hyperparameters[0][0], draw.hyperparameters[1][0]]),
        [0.2, 0.8, 0.3],
        0.2,
    )
    assert np.std(draw.mean(terms) - mean) < 0.1


@pytest.mark.parametrize("z", [0.0, 2.0, -9.0])
def test_polya_gamma_draws_have_their_laplace_transform(z):
    drawn = _polya_gamma(np.full(100_000, z), np.random.default_rng(0))
    for t in 1.0, 10.0:
        close(np.exp(-t * drawn).mean(), np.cosh(z / 2) / np.cosh(np.sqrt(z**2 / 4 + t / 2)), 0.01)


def test_a_class_follows_its_covariate_and_its_group():
    rng = np.random.default_rng(0)
    groups = LevelIndex.of_groups(np.arange(3000) % 30)
    x = np.column_stack([np.ones(3000), rng.normal(size=3000)])
    chances = expit(x @ [-0.5, 1] + rng.normal(0, 1.5, 30)[groups.codes])
    codes = 1 * (rng.random(3000) < chances)
    given = Covariates(x, np.full(2, 0.1), [groups], np.ones(3000))
    draw = ClassDraw.first(given, codes, 2)
    for _ in range(30):
        draw = draw.redrawn(given, codes, rng)
    assert np.abs(np.exp(draw.log_probabilities([groups])[:, 1]) - chances).mean() < 0.06
