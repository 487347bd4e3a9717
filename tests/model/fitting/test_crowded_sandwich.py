"""Sandwich errors where the coefficients are nearly as many as the rows, or more."""

import warnings

import numpy as np
import pytest

import linbayes as lb
from tests.rates import assert_covers, holds
from tests.support import quick_and_long, same_tables

SAMPLED = {"weights": "w", "weight_type": "sampling"}
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def wide_rows(n_rows, n_columns, seed=0, weight_sd=0.3):
    """Return a formula's right side, the rows and the true slopes. The weights say nothing of y."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n_rows, n_columns))
    slopes = rng.normal(0, 1.5 / np.sqrt(n_columns), n_columns)
    columns = {f"x{at}": column for at, column in enumerate(x.T)}
    others = {
        "y": x @ slopes + rng.normal(size=n_rows),
        "c": x @ slopes + rng.logistic(size=n_rows) > 0,
        "m": rng.poisson(np.exp(x @ slopes / 2)),
        "w": rng.lognormal(0, weight_sd, n_rows),
        "pair": np.arange(n_rows) // 2,
        "half": np.arange(n_rows) % 2,
    }
    return " + ".join(columns), columns | others, slopes


@pytest.mark.parametrize("shape", [(30, 60), (30, 27)])
@pytest.mark.parametrize(
    ("response", "model", "options", "design"),
    [
        ("y", "bayes-linear", {}, SAMPLED),
        ("y", "bayes-linear", {}, {"errors": "robust"}),
        ("y", "bayes-linear", {}, {"cluster": "pair"}),
        ("y", "bayes-linear", {}, SAMPLED | {"survey_strata": "half"}),
        ("y", "ridge", {"alpha": 10.0}, SAMPLED),
        ("c", "bayes-logistic", {"prior": "weak"}, SAMPLED),
        ("c", "logistic", {"C": 1.0}, SAMPLED),
        ("m", "bayes-poisson", {}, SAMPLED),
    ],
)
def test_a_true_model_has_about_its_own_errors(shape, response, model, options, design):
    terms, rows, _ = wide_rows(*shape)
    own, sandwich = (
        lb.fit(f"{response} ~ {terms}", rows, model, **options, **more).coefficients()["std_error"]
        for more in ({}, design)
    )
    assert not sandwich.null_count()
    assert 0.8 < (sandwich / own).median() < 1.3


@pytest.mark.parametrize("shape", [(30, 60), (60, 50)])
@quick_and_long("repeats", (20,), (200,))
def test_slopes_are_covered_under_uneven_sampling_weights(shape, repeats):
    held = []
    for seed in range(repeats):
        terms, rows, slopes = wide_rows(*shape, seed, weight_sd=0.7)
        held.append(holds(lb.fit(f"y ~ {terms}", rows, **SAMPLED).coefficients()[1:], slopes))
    assert_covers(held)


def test_a_sampling_weight_above_the_mean_is_no_repeat_of_its_row():
    terms, rows, _ = wide_rows(30, 60)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = lb.fit(f"y ~ {terms}", rows, **SAMPLED)
    assert not [each for each in caught if "once" in str(each.message)]
    twin = lb.fit(f"y ~ {terms}", rows, weights="w", weight_type="precision")
    same_tables(model.coefficients()["term", "estimate"], twin.coefficients()[:, :2], 1e-6)
