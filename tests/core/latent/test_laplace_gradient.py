"""The exact gradient of Laplace's evidence, against central differences of the evidence."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.core.fits.strategy import Approximation
from linbayes.core.latent.family_evidence import FamilyEvidence
from linbayes.core.latent.profile import Profile
from linbayes.core.methods import laplace
from linbayes.core.methods.latent import LatentModel
from tests.support import close, wide_table

ROWS = wide_table(120).with_columns(
    t=np.arange(120) // 3,
    f=np.char.add("f", (np.arange(120) % 7).astype(str)),
    half=pl.Series(np.arange(120) % 2).cast(str),
    trust=np.linspace(0.5, 2, 120),
    copies=np.arange(120) % 3 + 1,
)
GROUPED = "a + (1 | f)"


class Settled(FamilyEvidence):
    """A problem whose coefficients are found closely enough for differences of its values."""

    def solve(self, points, rest):
        return super().solve(points, rest, 1e-16)


class Caught(Exception):
    """It carries a problem out of a fit, before any search."""


def problem_of(monkeypatch, formula, model, options):
    """Return the likelihood that a classical fit would search, or the Bayesian one by Laplace."""

    def catch(problem):
        raise Caught(problem)

    monkeypatch.setattr(laplace, "highest_maximum", catch)
    under = LatentModel.under
    if model.startswith("bayes"):
        monkeypatch.setattr(LatentModel, "under", lambda *a, **k: catch(under(*a, **k).problem))
    with pytest.raises(Caught) as caught:
        lb.fit(formula, ROWS, model, **options)
    (problem,) = caught.value.args
    return (
        problem
        if isinstance(problem, Profile)
        else problem.as_kind(Settled).using(Approximation.LAPLACE)
    )


def assert_exact(problem, tolerance=1e-5):
    size, step = len(problem.start), 1e-4
    point = problem.start + np.random.default_rng(0).uniform(-0.5, 0.0, size)
    moves = step * np.eye(size)
    # A second call starts from the first one's fit, which settles the coefficients to rounding.
    _, problem = problem.warmed(point[None])
    _, (gradient,), problem = problem.gradients(point[None])
    up, down = np.split(problem.log_density(point + np.vstack([moves, -moves])), 2)
    expected = (up - down) / (2 * step)
    assert np.abs(expected).max() > 100 * tolerance
    close(gradient, expected, tolerance, tolerance)


FAMILIES = [
    ("m", "poisson", {}),
    ("c", "logistic", {}),
    ("k", "logistic", {}),
    ("o", "negbin", {}),
    ("v", "gamma", {"weights": "trust", "weight_type": "precision"}),
    ("o", "negbin", {"weights": "copies", "weight_type": "count"}),
    ("s", "beta", {}),
    ("se", "beta", {}),
    ("vz", "tweedie", {}),
    ("r", "ordinal", {}),
    ("Surv(u, e)", "weibull", {}),
    ("between(least, most)", "lognormal", {}),
    ("between(lo, hi)", "tobit", {}),
    ("mz", "poisson", {"zeros": "~ b"}),
    ("oz", "negbin", {"hurdle": "~ b + (1 | f)"}),
    ("oz", "negbin", {"zeros": "~ 1", "noise": "~ b"}),
    ("y", "reml", {"noise": "~ (1 | h)"}),
]
TERMS = [
    "s(a) + b",
    "te(a, b)",
    "a + (1 + a | f)",
    "a + (1 | f) + (1 | h)",
    "a + (1 | f/half)",
    "a + ar1(t)",
    "s(a) + ar1(t) + (1 | f)",
]
CLASSICAL = [(f"{y} ~ {GROUPED}", model, options) for y, model, options in FAMILIES]
CLASSICAL += [(f"o ~ {terms}", "negbin", {}) for terms in TERMS]
CLASSICAL += [("y ~ a", "reml", {"noise": "~ b", "errors": "robust"}), ("vz ~ a", "tweedie", {})]
CLASSICAL += [("Surv(u, e) ~ a + b", "weibull", {}), ("m ~ s(a) + (1 + b | f)", "poisson", {})]


@pytest.mark.parametrize(("formula", "model", "options"), CLASSICAL)
def test_the_profile_likelihood_has_its_gradient(monkeypatch, formula, model, options):
    assert_exact(problem_of(monkeypatch, formula, model, options))


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("c ~ a + b + (1 | h)", "logistic", {}),
        ("o ~ s(a) + (1 + b | f)", "negbin", {}),
        (f"r ~ {GROUPED}", "ordinal", {}),
        (f"mz ~ {GROUPED}", "poisson", {"zeros": "~ b"}),
    ],
)
@pytest.mark.parametrize("n_adjusted", [2, 99])
def test_the_adjusted_likelihood_has_its_gradient(monkeypatch, formula, model, options, n_adjusted):
    problem = problem_of(monkeypatch, formula, model, options)
    assert_exact(replace(problem, criterion=replace(problem.criterion, adjusted=n_adjusted)), 1e-4)


@pytest.mark.parametrize(
    ("formula", "model", "options"),
    [
        ("c ~ s(a) + (1 | f)", "bayes-logistic", {}),
        (f"k ~ {GROUPED}", "bayes-logistic", {}),
        ("o ~ a + ar1(t)", "bayes-negbin", {}),
        ("v ~ a + (1 + a | f)", "bayes-gamma", {}),
        (f"y ~ {GROUPED}", "bayes-student", {}),
        (f"s ~ {GROUPED}", "bayes-beta", {}),
        (f"r ~ {GROUPED}", "bayes-ordinal", {}),
        (f"Surv(u, e) ~ {GROUPED}", "bayes-hazard", {}),
        (f"oz ~ {GROUPED}", "bayes-negbin", {"zeros": "~ b"}),
    ],
)
def test_the_posterior_density_has_its_gradient(monkeypatch, formula, model, options):
    assert_exact(problem_of(monkeypatch, formula, model, options))
