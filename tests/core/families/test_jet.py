"""Every family's derivatives, to the third order and in its dispersion, against mpmath."""

from itertools import combinations_with_replacement

import mpmath as mp
import numpy as np
import pytest
from scipy.special import polygamma

from linbayes.core.families.beta import Beta
from linbayes.core.families.binomial import Binomial
from linbayes.core.families.composed import composed
from linbayes.core.families.family import LOG_DISPERSION
from linbayes.core.families.gamma import Gamma
from linbayes.core.families.gaussian import Gaussian
from linbayes.core.families.jet import Jet
from linbayes.core.families.log_gamma import polygammas, stirling_remainder
from linbayes.core.families.lognormal import LogNormal
from linbayes.core.families.negbin import NegativeBinomial
from linbayes.core.families.normal import Normal
from linbayes.core.families.ordinal import LOWER_CUT, UPPER_CUT, Ordinal
from linbayes.core.families.piecewise import Hazard
from linbayes.core.families.poisson import Poisson
from linbayes.core.families.precisions import WithPrecisions
from linbayes.core.families.softmax import class_family
from linbayes.core.families.student import StudentT
from linbayes.core.families.tweedie import Tweedie
from linbayes.core.families.weibull import Weibull
from linbayes.core.summaries.bounds import bounds_of
from linbayes.core.summaries.precisions import packed
from tests.support import close


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def negbin(y, eta, s):
    theta, mean = mp.exp(-s), mp.exp(eta)
    ways = mp.loggamma(y + theta) - mp.loggamma(theta) - mp.loggamma(y + 1)
    return ways + y * eta - theta * s - (y + theta) * mp.log(mean + theta)


def gamma(y, eta, s):
    k = mp.exp(-s)
    return k * (mp.log(y) - s - eta - y / mp.exp(eta)) - mp.loggamma(k) - mp.log(y)


def beta(y, eta, s, inverse=sigmoid):
    a, b = inverse(eta) / mp.exp(s), (1 - inverse(eta)) / mp.exp(s)
    return (a - 1) * mp.log(y) + (b - 1) * mp.log(1 - mp.mpf(y)) - mp.log(mp.beta(a, b))


def tweedie(y, eta, s, u=0):
    p = mp.mpf("1.01") + mp.mpf("0.98") * sigmoid(u)
    count, shape = mp.exp((2 - p) * eta - s) / (2 - p), (2 - p) / (p - 1)
    if not y:
        return -count
    scaled = y * shape * count / mp.exp(eta)
    terms = (
        count**j * scaled ** (shape * j) / mp.gamma(shape * j) / mp.fac(j) for j in range(1, 45)
    )
    return mp.log(mp.fsum(terms) / y) - count - scaled


def z_of(y, eta, s):
    return (y - eta) / mp.exp(s / 2)


def normal(y, eta, s):
    return mp.log(mp.npdf(z_of(y, eta, s))) - s / 2


def student(y, eta, s):
    return mp.log(mp.mpf(3) / 8) - 2.5 * mp.log(1 + z_of(y, eta, s) ** 2 / 4) - s / 2


def weibull(y, eta, s):
    z = z_of(mp.log(y), eta, s)
    return z - mp.exp(z) - s / 2 - mp.log(y)


def student_cdf(y, eta, s):
    x = (z := z_of(y, eta, s)) / mp.sqrt(4 + z**2)
    return (2 + 3 * x - x**3) / 4


DENSITIES = {
    "poisson": (Poisson(), lambda y, eta, s: y * eta - mp.exp(eta) - mp.loggamma(y + 1), 3.0),
    "negbin": (NegativeBinomial(), negbin, 7.0),
    "negbin at 0": (NegativeBinomial(), negbin, 0.0),
    "gamma": (Gamma(), gamma, 2.5),
    "beta": (Beta(), beta, 0.3),
    "normal": (Normal(), normal, 1.9),
    "student": (StudentT(), student, 1.9),
    "weibull": (Weibull(), weibull, 1.5),
    "lognormal": (LogNormal(), lambda y, eta, s: normal(mp.log(y), eta, s) - mp.log(y), 2.5),
}
CDFS = {
    "gamma": lambda y, eta, s: mp.gammainc(mp.exp(-s), 0, y / mp.exp(eta + s), regularized=True),
    "normal": lambda y, eta, s: mp.ncdf(z_of(y, eta, s)),
    "student": student_cdf,
    "weibull": lambda y, eta, s: 1 - mp.exp(-mp.exp(z_of(mp.log(y), eta, s))),
    "lognormal": lambda y, eta, s: mp.ncdf(z_of(mp.log(y), eta, s)),
}


def check_jet(jet, exact, point, tolerance=1e-9):
    """Compare with a function of the predictors and, last, the log dispersion."""
    variables = [*range(len(point) - 1), LOG_DISPERSION]
    with mp.workdps(20):
        for size in 1, 2, 3:
            for key in combinations_with_replacement(variables, size):
                expected = float(mp.diff(exact, point, [key.count(v) for v in variables]))
                close(np.ravel(jet.derivative(*key)), [expected], tolerance, tolerance)


@pytest.mark.parametrize("dispersion", [1e-4, 0.07, 0.4, 30.0])
@pytest.mark.parametrize("name", DENSITIES)
def test_a_family_of_one_predictor(name, dispersion):
    family, exact, y = DENSITIES[name]
    family, rows, eta = family.at(dispersion), np.array([y]), np.array([0.7])
    jet = family.log_density_jet(rows, eta, 3)
    close(jet.value, [float(exact(y, mp.mpf(0.7), mp.log(dispersion)))], 1e-9)
    check_jet(jet, lambda eta, s: exact(y, eta, s), (0.7, np.log(dispersion)))
    close(-family.third(rows, eta), np.ravel(jet.derivative(0, 0, 0)), 1e-9, 1e-9)


def test_derivatives_in_theta_keep_their_digits_near_the_poisson():
    jet = NegativeBinomial(1e-7).log_density_jet(np.array([7.0]), np.array([0.7]), 3)
    with mp.workdps(40):
        for n in 1, 2, 3:
            expected = mp.diff(lambda s: negbin(7, mp.mpf(0.7), s), mp.log(1e-7), n)
            close(jet.derivative(*[LOG_DISPERSION] * n), [float(expected)], 1e-7, 0)


@pytest.mark.parametrize("name", CDFS)
@pytest.mark.parametrize(
    ("low", "high", "entry"), [(3, np.inf, 0), (-np.inf, 2, 0), (1, 2.5, 0.5), (3, 3, 1.5)]
)
def test_a_censored_row(name, low, high, entry):
    (family, density, _), cdf = DENSITIES[name], CDFS[name]

    def exact(eta, s):
        lasted = 1 - cdf(entry, eta, s) if entry else 1
        if low == high:
            return density(low, eta, s) - mp.log(lasted)
        below = cdf(low, eta, s) if low > 0 else 0
        return mp.log(((cdf(high, eta, s) if high < np.inf else 1) - below) / lasted)

    y = bounds_of(*np.array([[low], [high], [entry or -np.inf]], float))
    family, eta = family.at(0.4).censored(), np.array([0.7])
    jet = family.log_density_jet(y, eta, 3)
    close(jet.value, [float(exact(0.7, mp.log(0.4)))])
    check_jet(jet, exact, (0.7, np.log(0.4)), 1e-4 if name == "gamma" else 1e-9)
    close(-family.third(y, eta), jet.derivative(0, 0, 0), 1e-9, 1e-9)


def inflated(y, eta, noise, zeros, s):
    return mp.log(
        (y == 0) * sigmoid(zeros) + sigmoid(-zeros) * mp.exp(negbin(y, eta, s + 2 * noise))
    )


def hurdle(y, eta, zeros, s):
    above = negbin(y, eta, s) - mp.log(1 - mp.exp(negbin(0, eta, s)))
    return mp.log(sigmoid(-zeros)) + above if y else mp.log(sigmoid(zeros))


def ordered_beta(y, eta, lower, upper, s):
    masses = {0: sigmoid(-eta - lower), 1: sigmoid(eta + upper)}
    return mp.log(masses[y]) if y in masses else mp.log(1 - sum(masses.values())) + beta(y, eta, s)


@pytest.mark.parametrize(
    ("base", "names", "exact", "y"),
    [
        *[(NegativeBinomial(), ["noise", "zeros"], inflated, y) for y in (0, 4)],
        *[(NegativeBinomial(), ["hurdle"], hurdle, y) for y in (0, 4)],
        *[(Beta(), [LOWER_CUT, UPPER_CUT], ordered_beta, y) for y in (0, 0.3, 1)],
        *[(Tweedie(), ["power"], lambda y, eta, u, s: tweedie(y, eta, s, u), y) for y in (0, 2.5)],
    ],
)
def test_a_family_of_several_predictors(base, names, exact, y):
    family, point = composed(base.at(0.4), names), [0.7, 0.3, -0.9][: 1 + len(names)]
    rows, eta = np.array([float(y)]), np.array(point)[:, None]
    jet = family.log_density(rows, eta, 3, in_dispersion=True)
    close(jet.value + family.log_saturated(rows), [float(exact(y, *point, mp.log(0.4)))])
    check_jet(jet, lambda *variables: exact(y, *variables), (*point, np.log(0.4)))


def test_a_tweedie_of_many_amounts_whose_series_is_thinned():
    family, y = composed(Tweedie(0.002), ["power"]), np.array([2.0, 0.0, 2.2])
    eta, step = np.array([[0.7] * 3, [0.3] * 3]), np.array([[0], [1e-4]])
    jet = family.log_density(y, eta, 3)
    close(jet.value, family.log_density(y, eta, 0).value, 1e-9)
    up, down = (family.log_density(y, eta + move, 2) for move in (step, -step))
    close(jet.derivative(1), (up.value - down.value) / 2e-4, 1e-6, 1e-6)
    close(jet.derivative(1, 1), (up.derivative(1) - down.derivative(1)) / 2e-4, 1e-5, 1e-5)


COUNTS, CLASSES = np.array([0.0, 1, 4, 9]), np.array([0, 1, 2, 1])
EVENTS = np.column_stack([np.zeros((4, 5)), [1, 1, 0, 1], [0.5, 0.2, 0, 2]])


@pytest.mark.parametrize(
    ("family", "y"),
    [
        (Binomial(), CLASSES % 2),
        (class_family(3), CLASSES),
        (Ordinal(np.ones(3)), CLASSES),
        (Hazard(), EVENTS),
        (NegativeBinomial(), COUNTS),
        (WithPrecisions(base=Gamma()), packed(COUNTS + 1, np.array([1.0, 2, 3, 0.5]))),
        (composed(NegativeBinomial(), ["noise", "zeros"]), COUNTS),
        (composed(Poisson(), ["hurdle"]), COUNTS),
        (composed(Tweedie(), ["noise", "power"]), COUNTS),
    ],
)
def test_the_evidence_s_derivatives_are_those_of_the_solver_s_terms(family, y):
    size = 2 if isinstance(family, Hazard) else family.n_predictors  # its terms take two
    step = 1e-5
    eta = np.array([0.7, -0.3, 0.2])[:size, None] + np.linspace(0, 0.3, 4)

    def terms(eta, dispersion):
        loss, gradient, curvatures = (moved := family.at(dispersion)).terms(y, eta, True)
        return moved.log_saturated(y) - loss, -gradient.T, -moved.row_hessians(curvatures)

    exact = family.at(0.4).evidence_derivatives(y, eta)
    up, down = terms(eta, 0.4 * np.exp(step)), terms(eta, 0.4 * np.exp(-step))
    close(exact.log_density_in_dispersion, (up[0] - down[0]) / (2 * step), 1e-7, 1e-7)
    close(exact.gradient_in_dispersion, (up[1] - down[1]) / (2 * step), 1e-7, 1e-7)
    close(exact.hessian_in_dispersion, (up[2] - down[2]) / (2 * step), 1e-7, 1e-7)
    for k, move in enumerate(step * np.eye(size)[:, :, None]):
        change = terms(eta + move, 0.4)[2] - terms(eta - move, 0.4)[2]
        close(exact.hessian_in_eta[..., k], change / (2 * step), 1e-7, 1e-7)
    if not isinstance(family, Hazard):
        covariances = np.tile(np.eye(size) + 0.3, (4, 1, 1))
        expected = -np.einsum("nijk,njk->in", exact.hessian_in_eta, covariances)
        close(family.at(0.4).skew(y, eta, covariances), expected, 1e-9, 1e-12)


def test_the_gaussian_s_derivative_in_its_dispersion_includes_its_constant():
    exact = Gaussian(0.4).evidence_derivatives(COUNTS, np.ones((1, 4)))
    close(exact.log_density_in_dispersion, (COUNTS - 1) ** 2 / 0.8 - 0.5)


@pytest.mark.parametrize("log_x", [-55.0, -39.99, -3.3, 0.0, 2.3026, 7.77, 25.0])
def test_stirlings_remainder(log_x):
    def exact(s):
        return mp.loggamma(mp.exp(s)) - (mp.exp(s) - 0.5) * s + mp.exp(s) - mp.log(2 * mp.pi) / 2

    jet = stirling_remainder(Jet.variable(np.array(log_x), 0, 3))
    with mp.workdps(60):
        expected = [float(mp.diff(exact, log_x, order)) for order in range(4)]
    close(jet.value, expected[0], 1e-11, 0)
    close([jet.derivative(*[0] * n) for n in (1, 2, 3)], expected[1:], 1e-10, 1e-14 * (log_x < 0))


def test_polygammas_from_the_table():
    x = np.geomspace(1e-40, 1e12, 400)
    for order, values in enumerate(polygammas(x, 3)):
        close(values, polygamma(order, x), 1e-12, 0)
