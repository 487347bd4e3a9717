"""Each family against SciPy's law, and what is built on it against brute force."""

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import expit

from linbayes.core.integration.mixture import Mixture
from linbayes.core.methods import registry
from linbayes.core.predictive.of_family import predictive_distribution
from linbayes.core.summaries.bounds import bounds_of
from tests.support import close

D = 0.4  # the dispersion
LAWS = {
    "poisson": lambda score: stats.poisson(np.exp(score)),
    "negbin": lambda score: stats.nbinom(1 / D, 1 / (1 + D * np.exp(score))),
    "gamma": lambda score: stats.gamma(1 / D, scale=D * np.exp(score)),
    "beta": lambda score: stats.beta(expit(score) / D, expit(-score) / D),
    "student": lambda score: stats.t(4, score, D**0.5),
    "weibull": lambda score: stats.weibull_min(D**-0.5, scale=np.exp(score)),
    "lognormal": lambda score: stats.lognorm(D**0.5, scale=np.exp(score)),
    "tobit": lambda score: stats.norm(score, D**0.5),
}
every_family = pytest.mark.parametrize("name", LAWS)
Y, SCORE = np.array([1.0, 2, 7, 40, 3e4]), np.array([-2.0, 0.5, 2, 3, 10.3])


def family_of(name):
    return registry.make_method(
        name if name == "tobit" else f"bayes-{name}", {}
    ).response_family.at(D)


def valid(name, y):
    """Responses that the family allows, from positive ones."""
    return y / (y + 8) if name == "beta" else y


def log_density(name, y, score):
    law = LAWS[name](score)
    return law.logpmf(y) if hasattr(law.dist, "pmf") else law.logpdf(y)


def test_every_family_is_here():
    assert {n.removeprefix("bayes-") for n, e in registry.MODELS.items() if e.family} == {
        *LAWS,
        "tweedie",
    }


@every_family
def test_the_law_and_its_derivatives(name):
    family, law, step, y = family_of(name), LAWS[name](SCORE), 1e-5, valid(name, Y)
    close(family.log_saturated(y) - family.loss(y, SCORE), log_density(name, y, SCORE))
    close(family.cdf(y, SCORE), law.cdf(y))
    close(family.variance(law.mean(), law.mean() ** 2), law.var())
    up, down = (
        np.array([family.loss(y, at), *family.derivatives(y, at)])
        for at in (SCORE + step, SCORE - step)
    )
    found = [*family.derivatives(y, SCORE), family.third(y, SCORE)]
    close(found, (up - down) / (2 * step), 1e-5, 1e-9)
    expected = LAWS[name](1.0).expect(lambda y: family.derivatives(y, 1.0)[0] ** 2)
    close(family.information(np.ones(1)), [expected], 1e-6)


@every_family
@pytest.mark.parametrize("y", [1.0, 9.0, 400.0])
@pytest.mark.parametrize("variance", [0.003, 0.3, 9.0])
def test_tilted_moments(name, y, variance):
    family, y = family_of(name), valid(name, y)
    mean = family.starting_eta(np.array([y]))[0] - 0.7 * variance**0.5
    grid = mean + np.linspace(-9, 9, 200_001) * variance**0.5
    tilted = np.exp(log_density(name, y, grid)) * stats.norm(mean, variance**0.5).pdf(grid)
    mass = integrate.trapezoid(tilted, grid)
    shift = integrate.trapezoid(tilted * (grid - mean), grid) / mass
    spread = integrate.trapezoid(tilted * (grid - mean - shift) ** 2, grid) / mass
    log_mass, slope, bend = family.tilted(*np.array([[y], [mean], [variance]]), 1.0)[:, 0]
    close(log_mass + family.log_saturated(np.array([y])), [np.log(mass)], 0, 1e-3)
    close(slope * variance / spread**0.5, shift / spread**0.5, 0, 2e-3)
    close(variance * (1 - bend * variance), spread, 5e-3)


@every_family
@pytest.mark.parametrize("variance", [0.002, 0.01, 0.5])
def test_a_new_rows_law_is_the_average_over_its_score(name, variance):
    scores = 2 + variance**0.5 * stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    true, family = LAWS[name](scores), family_of(name)
    law = predictive_distribution(
        family, np.array([2.0]), Mixture.single(np.array([variance])), np.array([D]), plug_in=False
    )
    close(law.mean, [true.mean().mean()], 1e-3)
    close(law.std(), [np.sqrt(true.var().mean() + true.mean().var())], 3e-3)
    for end, probability in zip(law.interval(0.9), (0.05, 0.95), strict=True):
        if family.response.whole:
            assert end == np.rint(end)
            assert true.cdf(end - 1).mean() < probability <= true.cdf(end).mean()
        else:
            close(true.cdf(end).mean(), probability, 0, 1e-4)


@every_family
def test_the_upper_tail_and_the_shortfall(name):
    family, law = family_of(name), LAWS[name](np.full(5, 1.2))
    y = valid(name, Y * 3)
    close(family.survival(y[:4], np.full(4, 1.2)), law.sf(y)[:4])
    amounts = valid(name, np.array([1.0, 2, 7]))
    expected = [LAWS[name](1.2).expect(lambda y, a=a: a - y, ub=a) for a in amounts]
    close(family.shortfall(amounts, np.full(3, 1.2)), expected, 1e-7)


@pytest.mark.parametrize("name", ["poisson", "negbin"])
def test_quantiles_of_counts_from_tiny_means_to_huge_ones(name):
    rng = np.random.default_rng(0)
    score, probability = rng.uniform(-12, 16, 2000), stats.norm.cdf(rng.uniform(-5, 5, 2000))
    certain = Mixture.single(np.zeros(len(score)))
    law = predictive_distribution(family_of(name), score, certain, np.array([D]), plug_in=True)
    # By the definition: among millions, SciPy's own quantiles disagree with its probabilities.
    found, true, rounding = law.quantile(probability), LAWS[name](score), 1e-10
    assert (true.cdf(found - 1) < probability + rounding).all()
    assert (true.cdf(found) >= probability - rounding).all()


@pytest.mark.parametrize("name", ["weibull", "lognormal", "tobit", "student"])
def test_censoring_takes_the_mass_between_the_bounds_given_the_entry(name):
    low, high = np.array([2, 2, -np.inf, 1, 3, 3]), np.array([2, np.inf, 3, 2.5, 3, np.inf])
    entry = np.array([-np.inf] * 4 + [1.5] * 2)
    y, eta, step = bounds_of(low, high, entry), np.linspace(0.2, 1.8, 6), 1e-5
    family, law = family_of(name).for_responses(y), LAWS[name](eta)
    mass = np.where(low == high, law.pdf(low), law.cdf(high) - law.cdf(low)) / law.sf(entry)
    close(family.log_saturated(y) - family.loss(y, eta), np.log(mass))
    up, down = (
        np.array([family.loss(y, at), family.derivatives(y, at)[0]])
        for at in (eta + step, eta - step)
    )
    close(family.derivatives(y, eta), (up - down) / (2 * step), 1e-6, 1e-9)
