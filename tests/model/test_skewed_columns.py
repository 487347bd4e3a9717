"""A column whose sd is set by a few far rows, while its effect lies among the rest."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def skewed_rows(n=3000):
    rng = np.random.default_rng(0)
    x, group = rng.lognormal(0, 2.5, n), rng.integers(12, size=n)
    liking = 1 - x + rng.logistic(size=n)
    return pl.DataFrame(
        {
            "x": x,
            "group": group,
            "event": liking > 0,
            "grade": np.digitize(liking, [-1, 1]),
            "count": rng.poisson(np.exp(0.5 - x)),
        }
    )


@pytest.mark.parametrize(
    ("formula", "model"),
    [
        ("event ~ x", "logistic"),
        ("event ~ x + (1 | group)", "logistic"),
        ("grade ~ x", "ordinal"),
        ("count ~ x", "poisson"),
        ("count ~ x", "negbin"),
    ],
)
def test_the_default_prior_yields(formula, model, tmp_path):
    rows = skewed_rows()
    fit = lb.fit(formula, rows, f"bayes-{model}")
    ours, classical = (
        each.coefficients().filter(term="x")["estimate", "std_error"].row(0)
        for each in (fit, lb.fit(formula, rows, model))
    )
    assert abs(ours[0] - classical[0]) < 0.5 * classical[1]
    fit.save(tmp_path / "m.json")
    assert "Prior: shrink" in lb.load(tmp_path / "m.json").summary()


@pytest.mark.parametrize("model", ["bayes-poisson", "poisson", "bayes-negbin"])
def test_a_far_row_whose_interval_is_at_zero_has_a_mean_there(model):
    rows = skewed_rows()
    far = pl.DataFrame({"x": [1e3, 1e5]})
    fit = lb.fit("count ~ x", rows, model)
    assert fit.predict(far)["mean", "std"].to_numpy().max() < 1e-6
    close(fit.predict(rows)["mean"].sum(), rows["count"].sum(), 0.01)
