"""Messages name the true cause."""

import warnings

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import wide_table

DATA = wide_table()


def said(*arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            lb.fit(*arguments, **options)
        except lb.InputError as error:
            return str(error)
    return " ".join(str(each.message) for each in caught)


def test_check_on_a_measurement():
    assert "bayes-linear, has an exact one" in said("y ~ a", DATA, check=True)


@pytest.mark.parametrize("weight", [1 / 150, 1e-12])
@pytest.mark.parametrize(
    "formula, model",
    [
        ("y ~ a + (1 | h)", "reml"),
        ("y ~ s(a)", "auto"),
        ("m ~ a", "poisson"),
        ("o ~ a", "negbin"),
        ("v ~ a", "bayes-gamma"),
        ("r ~ a", "ordinal"),
        ("Surv(u, e) ~ a", "cox"),
    ],
)
def test_very_small_weights(formula, model, weight):
    text = said(
        formula, DATA.with_columns(w=pl.lit(weight)), model, weights="w", weight_type="count"
    )
    assert text.startswith("Weights are counts") and "exactly" not in text


@pytest.mark.parametrize("model", ["reml", "bayes-linear"])
def test_groups_that_dwarf_the_noise(model):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(20), 6)
    x, effects = rng.normal(size=120), rng.normal(size=20)[g]
    data = {"g": g, "x": x, "y": x + 1e5 * effects + rng.normal(size=120)}
    assert said("y ~ x + (1 | g)", data, model) == ""
    assert "groups differ" in said(
        "y ~ x + (1 | g)", data | {"y": data["y"] + 1e7 * effects}, model
    )
    assert "fitted exactly" in said("y ~ x + (1 | g)", data | {"y": 2 * x}, model)


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize(
    "formula, model, asked",
    [
        ("k ~ a + (1 | h)", "auto", {"level": 0.9}),
        ("r ~ a", "bayes-ordinal", {"level": 0.9}),
        ("y ~ a + (1 | h)", "auto", {"cuts": [-40, 40]}),
        ("o ~ a", "bayes-negbin", {"cuts": [0, 9000]}),
        ("Surv(u, e) ~ a", "bayes-weibull", {"times": [1e-18, 3]}),
        ("Surv(u, e) ~ a + (1 | h)", "auto", {"times": [1e-18, 3]}),
    ],
)
def test_no_probability_is_above_one(formula, model, asked):
    fitted, chances = lb.fit(formula, DATA, model), pl.selectors.matches("^(p|lower|upper)_")
    for found in fitted.predict({"a": np.linspace(-12, 12, 60)}, **asked), fitted.coefficients():
        assert np.nanmax(found.select(chances).to_numpy(), initial=0) <= 1
