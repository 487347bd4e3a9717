"""The one search for classical hyperparameters."""

from functools import partial

import numpy as np
import polars as pl
import pytest
from scipy.optimize import minimize

import linbayes as lb
from linbayes.core.latent import maximum
from linbayes.core.latent.profile import Profile
from linbayes.core.methods import laplace, stacked
from tests.support import close, same_tables, wide_table

ROWS = wide_table(120).with_columns(f=np.char.add("f", (np.arange(120) % 8).astype(str)))
ROWS = ROWS.with_columns(effect=np.random.default_rng(1).normal(size=8)[np.arange(120) % 8])
ROWS = ROWS.with_columns(
    y=pl.col("y") + pl.col("effect") * (1 + pl.col("a")),
    o=(pl.col("o") * (pl.col("effect") / 2).exp()).round().cast(int),
)
MODELS = [
    ("o ~ s(a) + b + (1 | f)", "negbin", {}),
    ("m ~ a + b + (1 + b | f)", "poisson", {}),
    ("c ~ a + b + (1 | f)", "logistic", {}),
    ("y ~ a + b + (1 | f)", "reml", {"noise": "~ b"}),
]


@pytest.mark.parametrize(("formula", "model", "options"), MODELS)
def test_the_order_of_the_rows_changes_nothing(formula, model, options):
    shuffled = ROWS.sample(fraction=1, shuffle=True, seed=0)
    first, second = (lb.fit(formula, rows, model, **options) for rows in (ROWS, shuffled))
    same_tables(first.coefficients(), second.coefficients(), 1e-7)
    same_tables(first.scales(), second.scales(), 1e-6)
    same_tables(first.groups(), second.groups(), 1e-6)


@pytest.mark.parametrize("cheap", [True, False])
def test_both_ways_reach_the_maximum_and_curvature_of_the_values(monkeypatch, cheap):
    reached = []

    def recorded(likelihood):
        reached.append(maximum.highest_maximum(likelihood))
        return reached[-1]

    monkeypatch.setattr(laplace, "highest_maximum", recorded)
    monkeypatch.setattr(Profile, "cheap", cheap)
    lb.fit("o ~ a + (1 | f)", ROWS, "negbin")
    likelihood, mode = reached[0].likelihood, reached[0].mode

    def loss(point):
        return -likelihood.log_density(point[None])[0]

    best = minimize(loss, mode.point + 0.1, method="BFGS", jac="3-point", tol=1e-6)
    close(mode.point, best.x, 0, 1e-4)
    for move in 0.01 * np.array([[1, 0], [0, 1], [1, 1]]):
        fall = loss(mode.point + move) + loss(mode.point - move) - 2 * loss(mode.point)
        close(move @ mode.curvature @ move, fall, 2e-3)


def test_a_step_of_the_search_takes_one_fit_and_not_a_square_of_them(monkeypatch):
    sizes, solve = [], Profile.solve

    def counted(problem, points, rest):
        sizes.append(len(points))
        return solve(problem, points, rest)

    monkeypatch.setattr(Profile, "solve", counted)
    monkeypatch.setattr(laplace, "_intervals", lambda *_: pytest.fail("searched"))
    with pytest.raises(pytest.fail.Exception, match="searched"):
        lb.fit("o ~ s(a) + s(b) + (1 + b | f)", ROWS, "poisson")
    # With five hyperparameters, each step by differences of values would take 31 fits.
    assert sum(sizes) < 3 * 31


def test_reml_estimates_the_same_noise_under_robust_errors():
    exact, by_laplace = (
        lb.fit("y ~ a + b", ROWS, "reml", noise="~ b", errors=errors)
        for errors in ("auto", "robust")
    )
    for part in None, "noise":
        close(*(fit.coefficients(part=part)["estimate"] for fit in (exact, by_laplace)), 1e-6)


@pytest.mark.parametrize("integral", ["quadrature", "ep"])
def test_a_closer_integral_can_be_forced_and_agrees_where_groups_are_large(monkeypatch, integral):
    usual = lb.fit("o ~ a + (1 | f)", ROWS, "poisson")
    forced = partial(laplace.maximise_likelihood, integral=integral)
    monkeypatch.setattr(stacked, "maximise_likelihood", forced)
    closer = lb.fit("o ~ a + (1 | f)", ROWS, "poisson")
    assert usual.stats["method"] != closer.stats["method"]
    gaps = (closer.coefficients()["estimate"] - usual.coefficients()["estimate"]).abs()
    assert (gaps < 0.05 * usual.coefficients()["std_error"]).all()
