"""Each link of a probability against mpmath and quadrature, alone and in its families."""

import pickle

import mpmath as mp
import numpy as np
import pytest
from scipy import integrate, stats

from linbayes.core.families.beta import Beta
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.composed import composed
from linbayes.core.families.links import LOG, LOGIT
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT, Ordinal
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.registry import probability_link
from linbayes.errors import InputError
from tests.support import close

# The symmetric links, with their inverses in mpmath and in SciPy. test_edges.py has the others.
EXACT = {
    "logit": (lambda x: 1 / (1 + mp.exp(-x)), stats.logistic),
    "probit": (mp.ncdf, stats.norm),
}
every_link = pytest.mark.parametrize(
    "link", list(map(probability_link, EXACT)), ids=lambda link: link.name
)


@every_link
@pytest.mark.parametrize("eta", [-1e4, -200, -38, -8, -5.01, -4.99, -1, 0.1, 3, 8, 37])
def test_log_tails_and_their_derivatives(link, eta):
    inverse = EXACT[link.name][0]

    def exact(x):
        return mp.log(inverse(x)) if eta < 0 else mp.log1p(-inverse(-x))

    with mp.workdps(120):
        expected = [float(mp.diff(exact, eta, n)) for n in range(4)]
    eta = np.array([float(eta)])
    close(np.ravel(link.log_inverse_terms(eta, 3)), expected, 1e-10, 1e-100 * (eta[0] < 0))
    close([link.log_inverse(eta)[0], link.log_complement(-eta)[0]], expected[:1] * 2, 1e-12, 0)


@every_link
@pytest.mark.parametrize("power", [1.0, 0.3])
@pytest.mark.parametrize(
    ("mean", "sd"), [(-38, 1), (-3, 0.1), (0.5, 2), (5, 30), (-40, 12), (6, 1)]
)
def test_averages_over_a_gaussian(link, mean, sd, power):
    law, eta = EXACT[link.name][1], mean + sd * np.linspace(-35, 35, 60_001)
    weights = stats.norm.pdf(eta, mean, sd) * (eta[1] - eta[0])
    logs = stats.norm.logpdf(eta, mean, sd) + power * law.logcdf(eta) + np.log(eta[1] - eta[0])
    tilted = np.exp(logs - logs.max())
    log_mass, tilted = logs.max() + np.log(tilted.sum()), tilted / tilted.sum()
    shift = tilted @ (eta - mean)
    expected = [log_mass, shift / sd**2, (1 - tilted @ (eta - mean - shift) ** 2 / sd**2) / sd**2]
    means, variances = np.array([[mean, -mean], [sd**2] * 2], float)
    terms = Binomial(link=link).tilted(np.array([1, 0]), means, variances, np.full(2, power))
    close(terms[:, 0], expected, 1e-5, 1e-5)
    close(terms[:, 1] * [1, -1, 1], expected, 1e-5, 1e-5)
    if power == 1:
        close(link.log_mean(means, variances)[0], log_mass, 1e-8, 1e-8)
        close(link.log_mean_complement(means, variances)[1], log_mass, 1e-8, 1e-8)
        close(link.mean(means, variances)[0], np.exp(log_mass), 3e-4, 0)
        close(link.moments(means, variances)[1][0], weights @ law.cdf(eta) ** 2, 1e-6, 1e-30)
        close(link.derivatives(means, variances)[0][0], weights @ law.pdf(eta), 1e-6, 0)
        first = weights @ np.exp(law.logpdf(eta) - law.logcdf(eta))
        close(link.mean_log_derivatives(means, variances)[0][0], first, 3e-4, 1e-10)


@every_link
def test_the_binomial_s_information(link):
    law, eta = EXACT[link.name][1], np.array([-20.0, -1, 0.3, 6])
    expected = law.pdf(eta) ** 2 / law.cdf(eta) / law.sf(eta)
    close(Binomial(link=link).information(eta), expected, 1e-10, 0)


@every_link
@pytest.mark.parametrize("eta", [-39.0, -1.0, 39.0])
def test_a_middle_class_in_either_tail(link, eta):
    inverse, sign = EXACT[link.name][0], -np.sign(eta)

    def exact(lower, upper):
        return mp.log(abs(inverse(sign * lower) - inverse(sign * upper)))

    point = (eta + 0.1, eta - 0.1)
    jet = Ordinal(np.ones(3), link=link).log_density(np.array([1]), np.array(point)[:, None], 3)
    close(jet.value, [float(exact(*map(mp.mpf, point)))])
    for key, derivative in jet.derivatives.items():
        expected = mp.diff(exact, point, (key.count(0), key.count(1)))
        close(derivative, [float(expected)], 1e-8, 1e-8)


@every_link
def test_shares(link):
    family, y, eta = Beta(0.2, link=link), np.array([0.1, 0.6, 0.97]), np.array([-3.0, 0.4, 2])
    means = EXACT[link.name][1].cdf(eta)
    law = stats.beta(means / 0.2, (1 - means) / 0.2)
    close(family.log_saturated(y) - family.loss(y, eta), law.logpdf(y))
    close([family.cdf(y, eta), family.survival(y, eta)], [law.cdf(y), law.sf(y)])
    up, down = ([family.loss(y, at), *family.derivatives(y, at)] for at in (eta + 1e-5, eta - 1e-5))
    derivatives = [*family.derivatives(y, eta), family.third(y, eta)]
    close(derivatives, np.subtract(up, down) / 2e-5, 1e-6, 1e-8)
    jet = family.log_density_jet(y, eta, 3)
    close([-jet.derivative(*[0] * n) for n in (1, 2, 3)], derivatives, 1e-9, 1e-9)
    middle = stats.beta(means[1] / 0.2, (1 - means[1]) / 0.2)
    expected = middle.expect(lambda y: family.derivatives(np.array(y), eta[1])[0] ** 2)
    close(family.information(eta)[1], expected, 1e-6)


@every_link
def test_the_ends_of_an_ordered_beta(link):
    family, law = composed(Beta(0.1, link=link), [LOWER_CUT, UPPER_CUT]), EXACT[link.name][1]
    eta, y = np.array([[0.2], [1.5], [-1.0]]), np.linspace(0, 1, 2001)
    density = np.exp(family.log_likelihood(y, np.repeat(eta, len(y), axis=1)))
    close(density[[0, -1]], [law.sf(1.7), law.cdf(-0.8)])
    close(density[0] + density[-1] + integrate.trapezoid(density[1:-1], y[1:-1]), 1.0, 1e-5)
    close(family.cdf(np.zeros(1), eta), density[:1])


@every_link
def test_a_family_keeps_its_link(link):
    family = pickle.loads(pickle.dumps(Beta(link=link))).at(0.3)
    assert composed(family, ["noise", LOWER_CUT]).at(0.1).link == link


def test_a_family_refuses_a_link_by_name():
    with pytest.raises(
        InputError, match=r"Poisson family can't take this logit link\. Use its log"
    ):
        Poisson(link=LOGIT)
    with pytest.raises(InputError, match="Binomial family can't take this log link"):
        Binomial(link=LOG)
