"""Families of several predictors against their definitions, and their laws against simulation."""

import mpmath
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from linbayes.core.families.beta import Beta
from linbayes.core.families.composed import composed
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT
from linbayes.core.families.student import StudentT
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.integration.several import RowGaussians
from linbayes.core.predictive.distributional import JointPredictive
from tests.support import close

D = 0.4


def counts(eta, dispersion=D):
    return stats.nbinom(1 / dispersion, 1 / (1 + dispersion * np.exp(eta)))


def draw_inflated(rng, eta):
    drawn = counts(eta[0], D * np.exp(2 * eta[1])).rvs(random_state=rng)
    return drawn * (rng.logistic(size=len(drawn)) > eta[2])


def draw_hurdle(rng, eta):
    law = counts(eta[0])
    return law.ppf(rng.uniform(law.cdf(0), 1)) * (rng.logistic(size=eta.shape[1]) > eta[1])


def draw_amounts(rng, eta):
    return rng.gamma(1 / D, D * np.exp(eta[0])) * (rng.logistic(size=eta.shape[1]) > eta[1])


def draw_shares(rng, eta):
    latent, mean = eta[0] + rng.logistic(size=eta.shape[1]), expit(eta[0])
    inside = rng.beta(mean / D, (1 - mean) / D)
    return np.where(latent < -eta[1], 0.0, np.where(latent > -eta[2], 1.0, inside))


def draw_claims(rng, eta, p=1.4):
    number = rng.poisson(np.exp((2 - p) * eta[0]) / (D * 5 * (2 - p)))
    return rng.gamma(number * (2 - p) / (p - 1), D * 5 * (p - 1) * np.exp((p - 1) * eta[0]))


def draw_outliers(rng, eta):
    return eta[0] + D**0.5 * np.exp(eta[1]) * rng.standard_t(6, eta.shape[1])


CASES = {
    "inflated": (NegativeBinomial(D), ["noise", "zeros"], [1.2, 0.2, -0.5], draw_inflated),
    "hurdle": (NegativeBinomial(D), ["hurdle"], [0.4, -0.5], draw_hurdle),
    "amounts": (Gamma(D), ["hurdle"], [1.0, -1.0], draw_amounts),
    "shares": (Beta(D), [LOWER_CUT, UPPER_CUT], [0.3, 2.0, -2.0], draw_shares),
    "claims": (Tweedie(5 * D, power=1.4), [], [0.7], draw_claims),
    "outliers": (StudentT(D, df=6), ["noise"], [3.0, 0.3], draw_outliers),
}


@pytest.mark.parametrize("name", [*CASES, "power"])
def test_derivatives_are_those_of_the_density(name):
    base, names, centre, draw = CASES.get(
        name, (Tweedie(D), ["noise", "power"], [0.7, 0.5, 0], draw_claims)
    )
    family, rng, step = composed(base, names), np.random.default_rng(0), 1e-4
    eta = np.array(centre)[:, None] + 0.3 * rng.normal(size=(len(centre), 30))
    y, eta = draw(rng, eta), eta[:, None]
    _, gradient, curvatures = family.terms(y, eta, True)
    entries, third = family.hessian_entries(curvatures), family.skew(y, eta, np.ones((1, 30, 3, 3)))
    for k, move in enumerate(step * np.eye(len(eta))[:, :, None, None]):
        up, down = (family.terms(y, eta + own, True) for own in (move, -move))
        close(gradient[k], (up[0] - down[0]) / (2 * step), 1e-5, 1e-6)
        for j in range(k + 1):
            close(entries[j, k], (up[1][j] - down[1][j]) / (2 * step), 1e-4, 1e-5)
        total = sum(
            own * (1 + (a < b)) for (a, b), own in family.hessian_entries(up[2] - down[2]).items()
        )
        close(third[k], total / (2 * step), 0.01, 0.01)


@pytest.mark.parametrize("name", CASES)
def test_a_new_rows_law_is_that_of_simulated_rows(name):
    base, names, centre, draw = CASES[name]
    rng, size, n = np.random.default_rng(1), len(centre), 400_000
    covariance = 0.03 * (np.eye(size) + 0.6) + np.diag([0.2, 0, 0][:size])
    eta = rng.multivariate_normal(centre, covariance, n).T
    y, family = draw(rng, eta), composed(base, names)
    means = np.append(centre, np.log(base.dispersion))[None, None]
    spread = RowGaussians(np.ones(1), means, np.pad(covariance, (0, 1))[None, None])
    law = JointPredictive(family, spread, (*[5] * (size - 1), 1))
    close(law.mean, [y.mean()], 0, 4 * y.std() / n**0.5)
    close(law.std(), [y.std()], 0.015)
    for share in 0.05, 0.5, 0.8, 0.97:
        (found,) = end = law.quantile(share)
        assert (y < found).mean() - 0.003 <= share <= (y <= found).mean() + 0.003
        close(law.cdf_and_sf(end), [[(y <= found).mean()], [(y > found).mean()]], 0, 0.003)
        sides = np.maximum(found - y, 0).mean(), np.maximum(y - found, 0).mean()
        close(np.ravel(law.partial_expectations(end)), sides, 0, 4 * y.std() / n**0.5)
    close(np.ravel(law.mean_interval(0.9)), np.quantile(family.mean(eta), [0.05, 0.95]), 0.03)
    for value in 0.0, 1.0, np.quantile(y, 0.7, method="nearest"):
        each = np.exp(family.log_likelihood(np.array([value]), eta[:, :20_000, None]))
        close(np.exp(law.log_density(np.array([value]))), [each.mean()], 0, 4 * each.std() / 141)
        if (y == value).sum() > 1000:
            close(each.mean(), (y == value).mean(), 0.03)


@pytest.mark.parametrize("power", [1.05, 1.3, 1.7, 1.98])
@pytest.mark.parametrize("dispersion", [1e-5, 0.02, 3.0])
def test_many_tweedie_rows_at_once_are_as_each_alone(power, dispersion):
    rng = np.random.default_rng(0)
    y, eta = rng.gamma(4.0, size=900) * (rng.random(900) < 0.8), rng.normal(1, 0.1, (2, 900))
    family = Tweedie(dispersion * rng.uniform(1, 2, (2, 900)), power=np.array([[power], [1.5]]))
    together = family.log_density_jet(y, eta, 3)
    close(together.value, family.log_saturated(y) - family.loss(y, eta), 1e-11, 1e-10)
    for row in y.argmin(), y.argmax(), 7, 8:
        alone = Tweedie(family.dispersion[0, row], power=power)
        expected = alone.log_density_jet(y[[row]], eta[0, [row]], 3)
        close(together.value[0, [row]], expected.value, 1e-11, 1e-10)
        for key, derivative in expected.derivatives.items():
            close(together.derivative(*key)[0, [row]], derivative, 1e-6, 1e-9 / dispersion)


@pytest.mark.parametrize("power", [1.02, 1.5, 1.98])
def test_the_tweedie_density_is_smooth_where_the_saddlepoint_takes_over(power):
    dispersions = np.array([1 - 1e-12, 1 + 1e-12]) / (2e5 * (2 - power))
    jet = Tweedie(dispersions, power=power).log_density_jet(np.ones(2), np.zeros(2), 1)
    close(*jet.value, 0, 2e-10)
    for derivative in jet.derivatives.values():
        close(*derivative, 0, 1e-7)


@pytest.mark.parametrize("power", [1.02, 1.3, 1.7, 1.98])
@pytest.mark.parametrize("dispersion", [0.003, 0.3, 30])
@pytest.mark.parametrize("y", [0.01, 2.5])
def test_the_tweedie_density_is_its_series(power, dispersion, y):
    family, mean = Tweedie(dispersion, power=power), 2.0
    rate, shape = mean ** (2 - power) / (dispersion * (2 - power)), (2 - power) / (power - 1)
    scale, peak = (
        dispersion * (power - 1) * mean ** (power - 1),
        y ** (2 - power) / (dispersion * (2 - power)),
    )
    z = mpmath.log(rate) + shape * mpmath.log(y / scale)
    near = range(max(int(peak - 9 * peak**0.5) - 20, 1), int(peak + 9 * peak**0.5) + 20)
    terms = (mpmath.exp(j * z - mpmath.loggamma(j + 1) - mpmath.loggamma(shape * j)) for j in near)
    expected = float(mpmath.log(mpmath.fsum(terms) / y)) - rate - y / scale
    y = np.array([y])
    close(family.log_saturated(y) - family.loss(y, np.log([mean])), [expected], 1e-9, 1e-9)
