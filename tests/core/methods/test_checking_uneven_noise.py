"""`check` of the models that "auto" gives a number, whose posteriors may be approximate."""

import numpy as np
import pytest

import linbayes as lb
from tests.support import wide_table

DATA = wide_table()


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a + b", {"noise": "~ b"}),
        ("y ~ a + offset(b) + (1 | h)", {"noise": "~ g"}),
        ("y ~ a", {"noise": "~ b", "weights": "v", "weight_type": "precision"}),
        ("between(lo, hi) ~ a", {}),
        ("Surv(u, e) ~ a", {}),
    ],
)
def test_importance_sampling_agrees_with_the_fit(formula, options):
    model = lb.fit(formula, DATA, check=True, **options)
    found = model.check(DATA, draws=2000)
    assert found.reliable and "can be trusted" in model.summary()
    assert found.log_evidence == pytest.approx(model.stats["log_evidence"], abs=0.3)


def test_many_rows_and_other_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    rows = {"x": x, "y": x + rng.normal(size=1000) * np.exp(x / 3)}
    model = lb.fit("y ~ x", rows, noise="~ x")
    found = model.check(rows, draws=2000)
    assert found.reliable
    assert found.log_evidence == pytest.approx(model.stats["log_evidence"], abs=0.1)
    with pytest.raises(lb.InputError, match="same rows"):
        model.check(rows | {"y": rows["y"] + 1})


def test_an_exact_posterior_has_nothing_to_check():
    with pytest.raises(lb.InputError, match="has an exact one"):
        lb.fit("y ~ a + (1 | h)", DATA).check(DATA)
