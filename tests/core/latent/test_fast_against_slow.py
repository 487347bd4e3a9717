"""The engine's fast ways, each against a slow and obvious one."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import stats
from scipy.special import softmax

import linbayes as lb
from linbayes.core.factors.cholesky import kinds
from linbayes.core.factors.cholesky.gaussians import BlockGaussians
from linbayes.core.integration.copula_proposal import CopulaProposal
from linbayes.core.integration.lattice import weigh
from linbayes.core.integration.mixture import Mixture
from linbayes.core.integration.mode import FromValues, maximise
from linbayes.core.latent import integral, problem, strategy, thin_levels
from linbayes.core.methods import multilevel, registry
from linbayes.core.predictive.of_family import predictive_distribution
from tests.support import close, quick_and_long, same_models, same_tables, table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def nested(n=400, seed=0):
    rng = np.random.default_rng(seed)
    c, x, k = rng.integers(72, size=n), rng.normal(size=n), rng.integers(70, size=n)
    effects = [rng.normal(0, 0.5, 72)[codes] for codes in (c, c // 3, c // 12, k)]
    eta = 0.5 * x + sum(effects) + 0.3 * x * rng.normal(size=24)[c // 3]
    columns = {"x": x, "a": c // 12, "b": c // 3, "c": c, "k": k}
    return pl.DataFrame(columns).with_columns(
        y=eta + rng.normal(size=n), m=rng.poisson(np.exp(eta))
    )


def searched(monkeypatch, module, *arguments, **options):
    """The problem that a fit integrates, and its mode."""
    seen = []

    def spy(*given):
        seen.append(given)
        return integral.integrate_scales(*given)

    monkeypatch.setattr(module, "integrate_scales", spy)
    lb.fit(*arguments, **options)
    return seen[0]


def flatten_trees(monkeypatch):
    monkeypatch.setattr(kinds, "_largest_chain", lambda nesting, sizes: (2,))


def test_a_tree_of_groupings_fits_as_dense_blocks_do(monkeypatch):
    data, formula = nested(), "y ~ x + (1 | a/b/c)"
    new = pl.concat([data[:20], data[:5].with_columns(c=-pl.col("c") - 1)])
    tree = lb.fit(formula, data, "reml", errors="classical")
    flatten_trees(monkeypatch)
    flat = lb.fit(formula, data, "reml", errors="classical")
    assert [len(fit._state.fit.posterior.structure.eliminated) for fit in (tree, flat)] == [3, 1]
    same_models(tree, flat, new, 1e-4)
    same_tables(tree.groups(), flat.groups(), 1e-4)


@pytest.mark.parametrize(
    ("formula", "model", "module"),
    [
        ("y ~ x + (1 | a) + (1 + x | a:b) + (1 | a:b:c) + (1 | k)", "bayes-linear", multilevel),
        ("m ~ x + (1 | a/b/c)", "bayes-poisson", thin_levels),
    ],
)
def test_a_tree_factors_as_dense_blocks_do(formula, model, module, monkeypatch):
    """At the same scales both are exact, so the density and its gradient must agree."""
    monkeypatch.setattr(strategy, "_MOST_REFITTING", 0)
    tree, mode = searched(monkeypatch, module, formula, nested(), model)
    flatten_trees(monkeypatch)
    flat, _ = searched(monkeypatch, module, formula, nested(), model)
    assert [len(each.structure.eliminated) for each in (tree, flat)] == [3, 1]
    points = mode.point + np.random.default_rng(0).normal(0, 0.1, (3, len(mode.point)))
    close(tree.log_density(points), flat.log_density(points), 1e-10)
    close(tree.slopes(points)[1], flat.slopes(points)[1], 0, 1e-7)


def test_reml_likelihood_of_a_tree_against_the_whole_covariance():
    data = nested(150)
    model = lb.fit("y ~ x + (1 | a/b/c)", data, "reml")
    same = [data[name].to_numpy() == data[name].to_numpy()[:, None] for name in "abc"]
    sds = model.scales()["estimate"]
    v = model.stats["sigma"] ** 2 * np.eye(150) + sum(
        s**2 * z for s, z in zip(sds, same, strict=True)
    )
    x, y = np.column_stack([np.ones(150), data["x"]]), data["y"].to_numpy()
    information = x.T @ np.linalg.solve(v, x)
    beta = np.linalg.solve(information, x.T @ np.linalg.solve(v, y))
    expected = stats.multivariate_normal(x @ beta, v).logpdf(y) + np.log(2 * np.pi)
    close(model.stats["reml_log_likelihood"], expected - np.linalg.slogdet(information)[1] / 2)
    close(model.coefficients()["estimate"], beta, 1e-7)
    close(model.coefficients()["std_error"], np.sqrt(np.diag(np.linalg.inv(information))), 1e-7)


@pytest.mark.parametrize("terms", ["s(x) + (1 + x | b)", "(1 | a/b/c) + (1 + x || k)"])
@pytest.mark.parametrize(("response", "module"), [("y", multilevel), ("m", thin_levels)])
def test_gradients_in_the_scales_are_exact(terms, response, module, monkeypatch):
    monkeypatch.setattr(strategy, "_MOST_REFITTING", 0)
    model = "bayes-linear" if response == "y" else "bayes-negbin"
    found, mode = searched(monkeypatch, module, f"{response} ~ x + {terms}", nested(), model)
    points = mode.point + np.random.default_rng(0).normal(0, 0.05, (2, len(mode.point)))
    close(found.slopes(points)[1], problem.differenced(found.log_density, points), 1e-4, 1e-5)


def test_the_average_information_is_near_the_curvature(monkeypatch):
    found, mode = searched(monkeypatch, multilevel, "y ~ x + (1 | c) + (1 | k)", nested(4000))
    exact = found.by_gradients(found.slopes).expand(mode.point, True)[0].curvature
    close(np.linalg.eigvals(np.linalg.solve(exact, found._expansion(mode.point)[2])).real, 1, 0.1)


@pytest.mark.parametrize("model", ["bayes-poisson", "bayes-negbin"])
def test_holding_the_sites_is_as_good_as_fitting_each_node(model, monkeypatch):
    fits, data = [], nested(1500)
    for most in (0, np.inf):
        monkeypatch.setattr(strategy, "_MOST_REFITTING", most)
        fits.append(lb.fit("m ~ x + (1 | c)", data, model))
    held, exact = (fit.coefficients() for fit in fits)
    gaps = (held["estimate", "lower", "upper"] - exact["estimate", "lower", "upper"]).to_numpy()
    assert 0 < np.abs(gaps / exact["std_error"].to_numpy()[:, None]).max() < 0.05
    same_tables(fits[0].scales(), fits[1].scales(), 0.02)
    close(fits[0].stats["log_evidence"], fits[1].stats["log_evidence"], 0, 0.1)


def test_sparse_rows_get_the_variances_of_the_whole_root(monkeypatch):
    data = nested()
    model = lb.fit("y ~ x + (1 + x | c) + (1 | k)", data, "reml")
    quick = model.predict(data)
    assert "_covariances" in vars(model._state.fit.posterior.gaussians)
    monkeypatch.setattr(BlockGaussians, "_by_covariance", lambda self, x: False)
    same_tables(quick, model.predict(data), 1e-6)


def test_many_skewed_scales_are_integrated():
    """Logs of gamma variables, whose integral and means are known."""
    shapes = np.linspace(0.6, 8, 25)

    def log_density(points):
        return stats.loggamma(shapes).logpdf(points).sum(axis=1)

    mode = maximise(FromValues(log_density, 0.01), np.zeros(25), 1e-6, 1e-4)
    proposal = CopulaProposal.of(log_density, mode, np.ones(25, dtype=bool))
    nodes = weigh(log_density, proposal, proposal.size(251))
    assert nodes.effective > 100 and abs(nodes.log_integral) < 0.1
    law = stats.loggamma(shapes)
    close((nodes.weights @ nodes.points - law.mean()) / law.std(), 0, 0, 0.2)


@pytest.mark.parametrize("name", ["poisson", "negbin", "gamma", "student"])
@pytest.mark.parametrize("variance", [0.003, 0.05, 0.3])
def test_one_rule_for_a_row_equals_the_sum_over_its_components(name, variance):
    rng = np.random.default_rng(0)
    weights, dispersions = softmax(rng.normal(size=9)), 0.4 * np.exp(rng.normal(0, 0.3, 9))
    offsets = rng.normal(0, 0.2, (30, 9)) * variance**0.5
    squares = variance * dispersions / 0.4 * np.exp(rng.normal(0, 0.1, (30, 9)))
    spread = Mixture(weights, offsets - (offsets @ weights)[:, None], squares, np.inf)
    family = registry.make_method(f"bayes-{name}", {}).response_family
    law = predictive_distribution(
        family, np.linspace(-1, 1.5, 30), spread, dispersions, plug_in=False
    )
    assert sum(len(rule.rows) for rule in law._rules[0]) > 15
    z, masses = np.polynomial.hermite_e.hermegauss(150)
    eta = law.eta[:, None] + spread.offsets + np.sqrt(squares) * z[:, None, None]
    for y in law.interval(0.95):
        expected = np.average(family.at(dispersions).cdf(y[:, None], eta), 0, masses) @ weights
        close(law.cdf_and_sf(y)[0], expected, 0, 1e-4)
    close(replace(law, eta=law.eta[:1], eta_mixture=spread.take([0])).interval(0.95)[1], y[:1])


def sampled_ends(x, y, model):
    """Of the coefficients of a Student regression, by importance sampling in two rounds."""
    design, n, rng = np.column_stack([np.ones(len(y)), x]), len(y), np.random.default_rng(0)
    table = model.coefficients()
    centre = np.append(table["estimate"], np.log(model.stats["sigma"]))
    shape = np.diag(np.append(table["std_error"] ** 2, 1.5 / n))
    for count in (20_000, 150_000):
        proposal = stats.multivariate_t(centre, shape, df=4)
        draws = proposal.rvs(count, random_state=rng)
        errors = (y - draws[:, :-1] @ design.T) / np.exp(draws[:, -1:])
        logs = -2.5 * np.log1p(errors**2 / 4).sum(axis=1) - n * draws[:, -1]
        logs -= ((draws[:, 1:-1] * x.std(axis=0) / (2.5 * y.std())) ** 2).sum(axis=1) / 2
        weights = softmax(logs - proposal.logpdf(draws))
        centre, shape = weights @ draws, np.cov(draws.T, aweights=weights)
    orders = draws[:, :-1].argsort(axis=0).T
    return np.array(
        [
            np.interp([0.025, 0.975], weights[o].cumsum(), draws[o, at])
            for at, o in enumerate(orders)
        ]
    )


@pytest.mark.parametrize(("n", "p", "outliers"), [(10, 1, 0), (15, 2, 0), (20, 2, 2)])
@quick_and_long("repeats", (2,), (12,))
def test_small_student_fits_have_their_skew(n, p, outliers, repeats):
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(n, p))
        y = x.sum(axis=1) + rng.standard_t(4, n) + 6 * (np.arange(n) < outliers)
        model = lb.fit("y ~ .", pl.DataFrame(x).with_columns(y=y), "bayes-student")
        true = sampled_ends(x, y, model)
        gaps = np.abs(model.coefficients()["lower", "upper"].to_numpy() - true)
        assert (gaps.max(axis=1) < 0.03 * np.ptp(true, axis=1)).all()


def test_a_long_fit_shows_progress_to_whoever_is_watching(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    lb.fit("y ~ a", table(), "ols")
    assert not capsys.readouterr().err
    monkeypatch.setattr("linbayes.display.progress.PATIENCE", 0.0)
    lb.fit("m ~ a + (1 | h)", table(), "bayes-poisson")
    assert "Refining the posterior" in capsys.readouterr().err
