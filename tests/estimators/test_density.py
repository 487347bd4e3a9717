"""Boundaries and Bayes risks of known densities, against closed forms and mpmath."""

import math
import pickle

import mpmath as mp
import numpy as np
import pytest
from scipy import stats

import linbayes as lb
from tests.support import close, no_warnings


def test_the_textbooks_example():
    model = lb.DensityClassifier([stats.norm(mean, 0.5**0.5) for mean in (0, 1)])
    loss = lb.Loss([[0, 0.5], [1, 0]], classes=[0, 1])
    boundary = pickle.loads(pickle.dumps(model.boundary(0, 1, loss)))
    assert (type(boundary), boundary.kind) == (lb.Boundary, "point")
    close([*model.boundary(0, 1).roots, *boundary.roots], [0.5, (1 - math.log(2)) / 2], 1e-11)
    close([model.bayes_error(), model.bayes_risk(loss)], [0.2397500611, 0.1613318743], 1e-9)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1e6, 1), (0, 1e-9), (-3e12, 1e9)])
@pytest.mark.parametrize("sd", [1.01, 3])
def test_normal_densities_agree_with_the_gaussian_classifier(origin, unit, sd):
    means, sds = origin + unit * np.array([0, 1]), unit * np.array([1, sd])
    ours = lb.DensityClassifier(list(map(stats.norm, means, sds)), [0.6, 0.4])
    gaussian = lb.GaussianClassifier.from_params(means, sds**2, [0.6, 0.4])
    loss = lb.Loss([[0, 1, 4], [6, 1, 0]], classes=[0, 1], actions=list("abc"))
    roots = (model.boundary(0, 1).roots for model in (ours, gaussian))
    close(*((each - origin) / unit for each in roots), 1e-8)
    close(ours.boundary(0, 1)(means), gaussian.boundary(0, 1)(means), 1e-8)
    close(ours.bayes_risk(loss), gaussian.bayes_risk(loss), 1e-8)


def cauchy(x):
    return 1 / (np.pi * (1 + x**2))


CLOSED_FORMS = {
    "cauchy": ([stats.cauchy(0), stats.cauchy(3)], [1.5], 0.5 - math.atan(1.5) / math.pi),
    "functions": ([cauchy, lambda x: cauchy(x - 3)], [1.5], 0.5 - math.atan(1.5) / math.pi),
    "pareto": ([stats.pareto(0.2), stats.pareto(0.1)], [1024], 0.375),
    "laplace": ([stats.laplace(0), stats.laplace(2)], [1], math.exp(-1) / 2),
    "disjoint": ([stats.uniform(0, 1), stats.uniform(3, 5)], [2], 0),
    "far apart": ([stats.norm(0), stats.norm(200)], [100], 0),
    "tied between": ([stats.uniform(0, 2), stats.uniform(1, 2)], [1.5], 0.25),
    "nested": ([stats.uniform(0, 4), stats.uniform(1, 1)], [1, 2], 0.125),
    "steps": (
        [lambda x: (abs(x - 2.1) < 2) / 4, lambda x: 1.0 * (abs(x - 1.6) < 0.5)],
        [1.1, 2.1],
        0.125,
    ),
    "poles": ([stats.beta(0.5, 1), stats.beta(1, 0.5)], [0.5], 1 - 0.5**0.5),
    "same": ([stats.t(3), stats.t(3)], [], 0.5),
    "coins": ([stats.bernoulli(0.2), stats.bernoulli(0.7)], [0.5], 0.25),
    "wide counts": ([stats.randint(0, 10**7), stats.randint(0, 4 * 10**7)], [10**7 - 0.5], 0.125),
    "listed": (
        [stats.rv_discrete(values=([0.5, 2, 9], p)) for p in ([0.6, 0.1, 0.3], [0.2, 0.7, 0.1])],
        [1.25, 5.5],
        0.2,
    ),
}


@pytest.mark.parametrize(("laws", "roots", "error"), CLOSED_FORMS.values(), ids=CLOSED_FORMS)
def test_closed_forms(laws, roots, error):
    model = lb.DensityClassifier(laws)
    with no_warnings():
        assert len(model.boundary(0, 1).roots) == len(roots)
        close(model.boundary(0, 1).roots, roots, 1e-9)
        close(model.bayes_error(), error, 0, 1e-9)


def test_four_crossings_against_mpmath():
    def gap(x):
        return mp.npdf(x) - mp.exp(-abs(x)) / 2

    # x² / 2 - |x| + log(2 π) / 2 - log 2 = 0
    near, far = (1 + sign * mp.sqrt(1 - mp.log(mp.pi / 2)) for sign in (-1, 1))
    model = lb.DensityClassifier([stats.norm(), stats.laplace()])
    assert model.boundary(0, 1).kind == "several points"
    close(model.boundary(0, 1).roots, np.array([-far, -near, near, far], dtype=float))
    close(model.bayes_error(), float(0.5 - mp.quad(gap, [near, far])))


def test_two_crossings_that_nearly_touch():
    odds = 2 * math.exp(-1e-9)  # at 2, the wider density would only touch the narrower
    laws = [stats.norm(0.3, 1), lambda x: stats.norm.pdf(x, 0.3, 2)]
    model = lb.DensityClassifier(laws, np.array([1, odds]) / (1 + odds))
    close(model.boundary(0, 1).roots - 0.3, np.array([-1, 1]) * math.sqrt(8e-9 / 3), 1e-4)
    assert model.set_params(priors=[0.3, 0.7]).boundary(0, 1).kind == "empty"


def test_rounding_noise_far_in_a_tail_is_no_boundary():
    laws = stats.jf_skew_t(8, 4), stats.jf_skew_t(8, 4, loc=0.2, scale=1.3)
    x = np.linspace(-300, 300, 600_001)
    crossings = x[:-1][np.diff(laws[0].logpdf(x) > laws[1].logpdf(x))]
    close(lb.DensityClassifier(laws).boundary(0, 1).roots, crossings, 0, 1e-3)


def test_three_classes_and_a_referral_against_mpmath():
    laws, priors = [stats.expon(), stats.gamma(3), stats.lognorm(1, scale=5)], [0.5, 0.3, 0.2]
    costs = [[0, 2, 3, 0.6], [1, 0, 2, 0.6], [4, 1, 0, 0.6]]

    def least(x):
        heights = mp.exp(-x), x * x * mp.exp(-x) / 2, mp.npdf(mp.log(x / 5)) / x
        return min(mp.fdot(np.multiply(column, priors), heights) for column in np.transpose(costs))

    edges = [*np.linspace(0, 12, 241), 30, 100, mp.inf]
    risk = lb.DensityClassifier(laws, priors).bayes_risk(lb.Loss(costs, [0, 1, 2], list("abcd")))
    close(risk, float(mp.quad(least, edges, method="gauss-legendre", maxdegree=2)), 1e-5)


@pytest.mark.parametrize(
    "laws",
    [
        [stats.poisson(3), stats.poisson(7)],
        [stats.poisson(40_000), stats.nbinom(40_000, 0.499)],
        [stats.zipf(2.5), stats.geom(0.3), stats.binom(9, 0.5, loc=2)],
    ],
)
def test_counts_against_a_sum_over_every_value(laws):
    values = np.arange(300_000)
    masses = np.array([law.pmf(values) for law in laws]) / len(laws)
    close(lb.DensityClassifier(laws).bayes_error(), (masses.sum(0) - masses.max(0)).sum(), 1e-8)


@pytest.mark.skipif(not hasattr(stats, "Binomial"), reason="needs SciPy's newer distributions")
def test_scipys_newer_distributions():
    normals = lb.DensityClassifier([stats.Normal(mu=0, sigma=1), stats.Normal(mu=2, sigma=1)])
    close(normals.bayes_error(), stats.norm.cdf(-1))
    coins = lb.DensityClassifier([stats.Binomial(n=3, p=p) for p in (0.2, 0.8)])
    close(coins.bayes_error(), 0.104)
    assert coins.predict([[1], [2]]).tolist() == [0, 1]


def test_more_dimensions():
    normals = lb.DensityClassifier([stats.multivariate_normal(m) for m in ([0, 0], [3, 4])])
    close(normals.bayes_error(), stats.norm.cdf(-2.5))
    heavy = lb.DensityClassifier([stats.multivariate_t(m, df=3) for m in ([0, 0], [3, 4])])
    close(heavy.bayes_error(tol=3e-4), stats.t(3).cdf(-2.5), 0, 3e-4)
    with pytest.raises(lb.InputError, match="one column"):
        heavy.boundary(0, 1)


@pytest.mark.parametrize(
    ("laws", "message"),
    [
        ([stats.poisson(3), stats.norm()], "discrete and some continuous"),
        ([stats.norm(), lambda x: np.exp(-(x**2))], "integrates to 1.77245"),
        ([lambda x: cauchy(x[:, 0]) * cauchy(x[:, 1])] * 2, "rvs"),
        ([stats.vonmises(2), stats.vonmises(2, loc=1)], "periodic"),
        ([stats.norm(), stats.norm(0, -1)], "invalid parameters"),
    ],
)
def test_what_has_no_bayes_error_is_refused(laws, message):
    with pytest.raises(lb.InputError, match=message):
        lb.DensityClassifier(laws).bayes_error()
