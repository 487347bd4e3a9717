import mpmath as mp
import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import gammaln, logsumexp

import linbayes as lb
from tests.rates import assert_covers
from tests.references import simulated_coverage
from tests.support import close, numbers, regression, shared


@pytest.mark.calibration
@pytest.mark.parametrize(("n", "p"), [(6, 2), (10, 2), (30, 5), (30, 60)])
def test_default_intervals_cover(n, p):
    assert_covers(simulated_coverage(n, p, 400, np.random.default_rng(n + p)))


def by_brute_force(x, y, new, scale=None):
    """The default posterior from N x N kernels on a fine grid: evidence, weights and t's."""
    scale = x.std(axis=0) if scale is None else scale
    z, z_new = (x - x.mean(axis=0)) / scale, (new - x.mean(axis=0)) / scale
    n, r, log_tau = len(y), y - y.mean(), np.arange(-25, 12, 0.05)
    logs, means, scales = [], [], []
    for tau in np.exp(log_tau):
        values, vectors = np.linalg.eigh(z @ z.T)
        values = np.where(values > 1e-9, values, 0.0)
        inverse = vectors / (1 + tau**2 * values) @ vectors.T
        misfit = r @ inverse @ r
        volume = np.log1p(tau**2 * values).sum() + np.log(n)
        logs.append(
            gammaln((n - 1) / 2)
            - (n - 1) / 2 * np.log(np.pi * misfit)
            - volume / 2
            + np.log(stats.halfcauchy.pdf(tau) * tau)
        )
        covariance = np.linalg.inv(z.T @ z + np.eye(z.shape[1]) / tau**2)
        means.append(
            y.mean() + z_new @ covariance @ z.T @ r
            if n > z.shape[1]
            else y.mean()
            + tau**2
            * z_new
            @ z.T
            @ (vectors * (values > 0) / (1 + tau**2 * values) @ vectors.T)
            @ r
        )
        scales.append(np.sqrt(misfit / (n - 1) * (1 + 1 / n + z_new @ covariance @ z_new)))
    total = logsumexp(logs)
    return total + np.log(0.05), np.exp(logs - total), stats.t(n - 1, means, scales)


@pytest.mark.parametrize("shape", [(7, 2), (40, 5), (8, 20)])
def test_shrinking_posterior_against_brute_force(shape):
    x, y = regression(*shape)
    new = np.full(shape[1], 1.3)
    evidence, weights, parts = by_brute_force(x, y, new)
    model = lb.BayesianLinearRegression(prior="shrink").fit(x, y)
    mean, std = model.predict([new], return_std=True)
    close(model.log_evidence_, evidence, 1e-6)
    close(mean, weights @ parts.mean(), 1e-5)
    close(std**2, weights @ (parts.var() + (parts.mean() - mean) ** 2), 1e-4)
    close(
        [weights @ parts.cdf(end) for end in model.predict_interval([new], 0.9)[0]],
        [0.05, 0.95],
        1e-4,
    )


def test_the_grid_follows_the_mass_when_there_are_many_rows():
    x, y = regression(100, 3, noise=1e-6)
    bayes = lb.BayesianLinearRegression().fit(x, y, np.full(100, 1e7)).coefficients()
    least = lb.LinearRegression().fit(x, y, np.full(100, 1e7)).coefficients()
    close(bayes["estimate"], least["estimate"], 1e-11)
    close(bayes["std_error"], least["std_error"], 1e-6)


@pytest.mark.parametrize(("x_offset", "y_offset"), [(0, 0), (0, 1e9), (1e6, 0)])
@pytest.mark.parametrize("informed", [True, False])
def test_conjugate_posterior_against_mpmath(x_offset, y_offset, informed):
    x, y = regression(25, 2)
    x, y = x + x_offset, y + y_offset
    precision = np.array([[0.01, 0.002, 0], [0.002, 2, 0.5], [0, 0.5, 1]])
    prior = lb.NormalInverseGamma([y_offset * informed + 0.5, -1, 2], precision, 2, 3)
    model = lb.BayesianLinearRegression(prior=prior).fit(x, y)
    with mp.workdps(60):
        phi, t = mp.matrix(np.column_stack([np.ones(25), x]).tolist()), mp.matrix(y.tolist())
        first, start = mp.matrix(precision.tolist()), mp.matrix(prior.mean.tolist())
        second = phi.T * phi + first
        mean = mp.lu_solve(second, phi.T * t + first * start)
        shape, scale = (
            2 + 12.5,
            3 + (t.T * t + start.T * first * start - mean.T * second * mean)[0] / 2,
        )
        evidence = (
            -12.5 * mp.log(2 * mp.pi)
            + mp.log(mp.det(first) / mp.det(second)) / 2
            + 2 * mp.log(3)
            - shape * mp.log(scale)
            + mp.loggamma(shape)
            - mp.loggamma(2)
        )
        half = mp.sqrt(scale / shape * (1 + (phi[0, :] * second**-1 * phi[0, :].T)[0]))
    posterior = model.posterior_
    close(posterior.mean, list(mean))
    close(posterior.precision, second.tolist())
    close([posterior.shape, posterior.scale, model.log_evidence_], [shape, scale, evidence], 1e-10)
    close(np.diff(model.predict_interval(x[:1])[0]), 2 * stats.t.ppf(0.975, 29) * float(half), 1e-7)

    half_way = lb.BayesianLinearRegression(prior=prior).fit(x[:10], y[:10])
    rest = lb.BayesianLinearRegression(prior=half_way.posterior_).fit(x[10:], y[10:])
    close(rest.coef_, model.coef_, 1e-6)
    close(half_way.log_evidence_ + rest.log_evidence_, model.log_evidence_, 1e-7)


@pytest.mark.parametrize("named_intercept", [False, True])
def test_a_prior_by_term_against_quadrature(named_intercept):
    rng = np.random.default_rng(3)
    x = rng.normal(5, 2, 12)
    y = 1 + 2 * x + rng.normal(size=12)
    terms = {"speed": (3.0, 0.5)} | ({"Intercept": (0.0, 1.5)} if named_intercept else {})
    model = lb.fit("y ~ speed", {"speed": x, "y": y}, prior=lb.Prior(terms))
    a, b = np.meshgrid(np.linspace(-14, 12, 1100), np.linspace(-0.5, 5, 1100))
    rss = ((y - a[..., None] - b[..., None] * x) ** 2).sum(axis=-1)
    density = np.exp(gammaln(6)) * (np.pi * rss) ** -6 * stats.norm.pdf(b, 3, 0.5)
    density *= stats.norm.pdf(a, 0, 1.5) if named_intercept else 1
    close(model.stats["log_evidence"], np.log(density.sum() * (26 / 1099) * (5.5 / 1099)), 1e-6)
    means = np.array([np.average(v, weights=density) for v in (a, b)])
    sds = np.sqrt(
        [np.average((v - m) ** 2, weights=density) for v, m in zip((a, b), means, strict=True)]
    )
    close(model.coefficients()["estimate"], means, 0, 1e-4)
    close(model.coefficients()["std_error"], sds, 1e-4)


def test_known_noise_gives_the_gaussian_posterior():
    x, y = regression(15, 2)
    covariance = np.array([[4, 0, 0.2], [0, 1, 0.3], [0.2, 0.3, 2]])
    prior = lb.Prior.from_covariance(["Intercept", "x0", "x1"], [1, 0, -1], covariance)
    model = lb.BayesianLinearRegression(prior=prior, sigma=0.7).fit(x, y)
    phi = np.column_stack([np.ones(15), x])
    close(model.covariance_, np.linalg.inv(np.linalg.inv(covariance) + phi.T @ phi / 0.49))
    marginal = stats.multivariate_normal(
        phi @ prior.mean, phi @ covariance @ phi.T + 0.49 * np.eye(15)
    )
    close(model.log_evidence_, marginal.logpdf(y))


@pytest.mark.parametrize("shape", [(12, 3), (12, 30)])
def test_draws_match_the_intervals(shape):
    model = lb.BayesianLinearRegression().fit(*regression(*shape))
    draws, found = model.sample(100_000, seed=1), model.coefficients(0.8)
    close((draws < found["lower"].to_numpy()).mean(axis=0), 0.1, 0, 0.004)
    close(draws.std(axis=0), found["std_error"], 0.02)
    close(np.sqrt(model.covariance_.diagonal()), found["std_error"])


@pytest.mark.parametrize(
    "options",
    [
        {"model": "ols"},
        {"model": "ridge", "alpha": 3},
        {"prior": lb.NormalInverseGamma(0, 0.5, 2, 2)},
        {"prior": lb.Prior({"a": (1, 1), "b": (0, 2)})},
    ],
)
def test_leave_one_out_against_refitting(options):
    x, y = regression(14, 2)
    data = {"a": x[:, 0], "b": x[:, 1], "y": y, "w": np.arange(14) % 3 + 1}
    errors, scores = [], []
    for at in range(14):
        refit = lb.fit(
            "y ~ a + b",
            data | {"w": data["w"] - (np.arange(14) == at)},
            weights="w",
            weight_type="count",
            **options,
        )
        found = refit.evaluate({name: data[name][at : at + 1] for name in "aby"})
        errors.append(found["rmse"] ** 2)
        scores.append(found["log_score"])
    found = lb.fit("y ~ a + b", data, weights="w", weight_type="count", loo=True, **options).stats
    close(found["press"], data["w"] @ errors, 1e-7)
    close(found["loo_log_score"], np.average(scores, weights=data["w"]), 1e-7)


@pytest.mark.slow
def test_shrunk_leave_one_out_against_refitting_at_the_same_scaling():
    x, y = regression(10, 2)
    errors = []
    for at in range(10):
        _, weights, parts = by_brute_force(
            np.delete(x, at, 0), np.delete(y, at), x[at], x.std(axis=0)
        )
        errors.append(y[at] - weights @ parts.mean())
    close(
        lb.BayesianLinearRegression(prior="shrink", loo=True).fit(x, y).stats_["press"],
        np.sum(np.square(errors)),
        1e-6,
    )


def test_an_exact_fit_warns_and_has_no_evidence():
    x, _ = regression(20, 2)
    with pytest.warns(lb.DataWarning, match="fitted exactly"):
        model = lb.BayesianLinearRegression().fit(x, 1e6 + x @ [2.0, -1.0])
    close(model.coef_, [2, -1])
    assert (model.sigma_, model.log_evidence_) == (0, None)


def test_bad_priors_are_refused():
    with pytest.raises(lb.InputError, match="negative eigenvalue"):
        lb.NormalInverseGamma([0, 0], [[1, 2], [2, 1]], 1, 1)
    with pytest.raises(lb.InputError, match=r'"sped".*Did you mean "speed"'):
        lb.fit(
            "y ~ speed",
            {"speed": [1, 2, 3, 4], "y": [1, 3, 2, 5]},
            prior=lb.Prior({"sped": (0, 1)}),
        )
    with pytest.raises(lb.InputError, match="positive sd"):
        lb.Prior({"speed": (0, -1)})


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_unit_of_the_response_scales_the_coefficients(unit):
    data = pl.read_csv(shared("faults/response_units.csv"))
    scaled = lb.fit("y ~ .", data.with_columns(pl.col("y") * unit))
    close(numbers(scaled.coefficients()), unit * numbers(lb.fit("y ~ .", data).coefficients()))
