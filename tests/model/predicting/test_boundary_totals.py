"""Totals and draws of a classical fit whose rate of extra zeros is at 0, or near it."""

import numpy as np
import pytest

import linbayes as lb
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr("linbayes.core.inference.sums._WORK", 4e6)


def counts(seed, rates=(0.0, 0.0)):
    rng = np.random.default_rng(seed)
    x, g = rng.normal(size=400), np.arange(400) % 2
    k = rng.poisson(np.exp(0.3 * x)) * (rng.random(400) >= np.take(rates, g))
    return {"x": x, "g": np.take(["a", "b"], g), "k": k}


@pytest.mark.parametrize("name", ["poisson", "negbin"])
@pytest.mark.parametrize("seed", range(4))
def test_with_no_extra_zeros_a_total_is_the_plain_models(name, seed):
    data = counts(seed)
    plain, inflated = (
        lb.fit("k ~ x", data, name, **options).predict(data, total=True)["lower", "upper"].row(0)
        for options in ({}, {"zeros": "~ 1"})
    )
    close(inflated, plain, 0, 0.06 * np.ptp(plain))


@pytest.mark.slow
@pytest.mark.parametrize("rates", [(0.0, 0.3), (0.3, 0.0), (0.3, 0.3)])
def test_a_total_has_the_spread_of_two_samples(rates):
    """The fitted total is near the rows' own, so a new one differs from it as two samples do."""
    spread = np.sqrt(2) * np.std([counts(seed, rates)["k"].sum() for seed in range(1000)])
    for data in (counts(seed, rates) for seed in range(3)):
        model = lb.fit("k ~ x * g", data, "poisson", zeros="~ g")
        close(model.predict(data, total=True)["std"], [spread], 0.15)


def test_draws_have_the_zeros_that_the_rows_have():
    data = counts(0)
    data["k"] = np.random.default_rng(0).binomial(4, 0.5, 400)
    model = lb.fit("k ~ 1", data, "poisson", zeros="~ 1")
    draws = model.sample(200, 0, data=data, responses=True)["response"].to_numpy()
    close((draws == 0).mean(), np.exp(-data["k"].mean()), 0.05)
