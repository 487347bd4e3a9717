"""Models whose responses are transformed differently are compared on one scale, or not at all."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import linbayes as lb
from tests.support import close, table

DATA = table()


def test_compare_adds_the_jacobian():
    data = DATA.with_columns(y=(pl.col("y") / 6).exp()).filter(pl.col("w") > 0)
    formulas = ["y ~ a", "log(y) ~ a", "I(-3 * y + 1) ~ a", "I(y ** 0.5) ~ a"]
    found = lb.compare(formulas, data, "ols", weights="w", weight_type="count")
    logs = lb.fit("log(y) ~ a", data, "ols", weights="w", weight_type="count")
    median, sd = logs.predict(data)["mean"].exp(), np.sqrt(logs.stats["ml_variance"])
    close(
        found["aic"][1],
        6 - 2 * data["w"].to_numpy() @ stats.lognorm.logpdf(data["y"], sd, 0, median),
    )
    close(found["aic", "bic", "loo_log_score"].row(2), found["aic", "bic", "loo_log_score"].row(0))
    assert found["loo_rmse"].is_null().all() and found["aic"].arg_min() == 1

    found = lb.compare(formulas, data)
    alone = lb.fit("log(y) ~ a", data).stats["log_evidence"]
    close(found["log_evidence"][1], alone - data["y"].log().sum())
    close(found["probability"][2], found["probability"][0])
    close(
        lb.compare(formulas, data.with_columns(pl.col("y") * 1e6))["probability"],
        found["probability"],
        1e-7,
    )


@pytest.mark.parametrize("other", ["w ~ a", "abs(y) ~ a", "I(y * (y > 0)) ~ a"])
def test_responses_that_no_jacobian_joins_get_no_scores(other):
    found = lb.compare(["y ~ a", other], DATA, "ols")
    assert found["aic", "bic", "loo_log_score"].null_count().row(0) == (2, 2, 2)
    assert "responses differ" in found["note"][0]
