"""Products of numbers far from zero are fitted about their means, which no answer may show."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from linbayes.model.fitting import origins
from tests.support import close, same_tables, table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")

DATA = table(300).with_columns(pl.col("a") + 5, pl.col("b") - 3, t=np.arange(300) % 7 + 2.0)


@pytest.mark.parametrize(
    ("response", "model"), [("m", "poisson"), ("m", "bayes-poisson"), ("k", "bayes-logistic")]
)
@pytest.mark.parametrize(
    "terms",
    [
        "a * b * g",
        "g + g:a + g:b + g:a:b",
        "poly(a, 2) * b + poly(t, 2)",
        "t + t:a + t:b + t:a:b",
        "a * b + offset(b)",
    ],
)
def test_moving_the_origins_changes_no_answer(response, model, terms, monkeypatch):
    """These columns are near enough to zero to be fitted either way."""
    formula, moved_factors = f"{response} ~ {terms}", []
    raw, choose = lb.fit(formula, DATA, model), origins.with_near_origins

    def watched(*arguments):
        moved_factors.extend((design := choose(*arguments)).origins)
        return design

    monkeypatch.setattr(origins, "_FAR", 1.0)
    monkeypatch.setattr("linbayes.model.fitting.learning.with_near_origins", watched)
    moved = lb.fit(formula, DATA, model)
    assert len(moved_factors) == 2
    same_tables(moved.coefficients(), raw.coefficients(), 1e-4)
    same_tables(moved.predict(DATA), raw.predict(DATA), 1e-3)
    same_tables(moved.effects("a", DATA), raw.effects("a", DATA), 1e-2)
    if model == "poisson":
        same_tables(moved.anova(), raw.anova(), 1e-6)


def test_a_stated_prior_is_on_the_raw_coefficient():
    data = DATA.with_columns(pl.col("a", "b") + 200)
    model = lb.fit("m ~ a * b", data, "bayes-poisson", prior=lb.Prior({"a": (0.25, 1e-5)}))
    close(model.coefficients()["estimate"][1], 0.25, 1e-4)


def test_powers_that_cancel_beyond_rounding_are_refused():
    data, powers = DATA.with_columns(a=2000 + 3 * pl.col("a")), "a + I(a**2) + I(a**3) + I(a**4)"
    with pytest.raises(lb.InputError, match=r"poly\(x, degree\)"):
        lb.fit(f"m ~ {powers}", data, "bayes-poisson")


def test_a_saved_model_keeps_its_origins(tmp_path):
    data = DATA.with_columns(pl.col("a", "b") + 2000)
    model = lb.fit("m ~ a * b * g", data, "bayes-poisson")
    model.save(tmp_path / "far.json")
    same_tables(lb.load(tmp_path / "far.json").predict(data), model.predict(data))
