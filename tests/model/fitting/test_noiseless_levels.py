"""A level of `noise=` in which the response has no scatter."""

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def rows_with(in_level_a):
    """Return rows of three levels, where an expression gives the response in the first."""
    rng, level = np.random.default_rng(0), np.repeat(list("abc"), 20)
    rows = pl.DataFrame({"level": level, "x": rng.random(60), "y": rng.uniform(0.2, 0.8, 60)})
    is_first = pl.col("level") == "a"
    return rows.with_columns(
        y=pl.when(is_first).then(in_level_a).otherwise("y"),
        flag=is_first.cast(int),
        side=np.tile(["left", "right"], 30),
    )


@pytest.mark.parametrize("model", ["reml", "tobit", "gamma", "beta", "tweedie"])
@pytest.mark.parametrize(
    ("terms", "where"),
    [
        ("level", 'level is "a"'),
        ("flag", "flag is 1"),
        ("level:side", 'level is "a" and side is "left"'),
    ],
)
def test_a_classical_model_names_a_constant_level(model, terms, where):
    with pytest.raises(lb.SeparationError, match=f"y does not vary where {where},"):
        lb.fit(f"y ~ x + {terms}", rows_with(0.5), model, noise=f"~ {terms}")


def test_a_lifetime_that_is_constant_in_a_level_is_refused():
    rows = rows_with(0.5).with_columns(died=pl.col("level").ne("b") | (pl.col("x") < 0.7))
    with pytest.raises(lb.SeparationError, match='level is "a"'):
        lb.fit("Surv(y, died) ~ level", rows, "weibull", noise="~ level")


def test_reml_refuses_a_level_that_lies_on_a_line():
    with pytest.raises(lb.SeparationError, match="fits y exactly"):
        lb.fit("y ~ x * level", rows_with(2 * pl.col("x")), "reml", noise="~ level")


@pytest.mark.parametrize(("model", "sd"), [("reml", 1e-4), ("bayes-linear", 0.0)])
def test_the_other_levels_keep_their_means(model, sd):
    rows = rows_with(0.5 + sd * pl.col("x"))
    fit = lb.fit("y ~ level", rows, model, noise="~ level")
    means = rows.select(pl.col("y").mean().over("level"))["y"]
    close(fit.predict(rows)["mean"], means, 0, 2e-3)
