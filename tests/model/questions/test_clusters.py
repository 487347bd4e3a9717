"""What clusters and a survey's subpopulations mean for questions asked after the fit."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


def firms(seed, *, slopes=0.0, bend=0.0, within=0.3):
    rng, firm = np.random.default_rng(seed), np.repeat(np.arange(60), 20)
    x = rng.normal(size=60)[firm] + within * rng.normal(size=1200)
    own = rng.normal(size=60)[firm] + slopes * rng.normal(size=60)[firm] * x
    y = x + bend * x**2 + own + rng.normal(size=1200)
    return pl.DataFrame({"x": x, "y": y, "firm": [f"f{at}" for at in firm]})


def failed(rows):
    found = lb.fit("y ~ x", rows, "ols", cluster="firm").diagnose(rows)
    return set(found.filter(~pl.col("passed"))["check"])


def test_diagnose_takes_the_clusters_as_given():
    assert sum(bool(failed(firms(seed)) & {"curve", "groups"}) for seed in range(20)) <= 1
    assert sum("curve" in failed(firms(seed, bend=1.0)) for seed in range(10)) >= 8


def test_one_huge_cluster_tells_little_of_a_slope_that_differs_by_cluster():
    rows = firms(0, slopes=1.0, within=3.0)
    fit = lb.fit("y ~ x", rows, "ols", cluster="firm")
    now = fit.coefficients()["std_error"][1]
    one, many = (
        fit.plan(new, [1], term="x").row(0)[1] for new in (rows.with_columns(firm=0), rows)
    )
    close(one / many, 2**0.5, 0.05)
    close(many, now / 2**0.5, 0.05)


def test_a_total_is_refused():
    rows = firms(0)
    with pytest.raises(lb.InputError, match=r"\(1 \| firm\)"):
        lb.fit("y ~ x", rows, "ols", cluster="firm").predict(rows, total=True)


@pytest.mark.parametrize("cluster", ["unit", None])
def test_the_units_outside_a_subpopulation_were_still_sampled(cluster):
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(40), 5) if cluster else np.arange(200)
    stratum = np.arange(200) // 20
    inside = (unit % 4 == 0) | ((unit % 4 == 1) & (stratum < 5))
    w, y = inside * rng.uniform(1, 3, 200), rng.normal(stratum)
    rows = pl.DataFrame({"y": y, "w": w, "unit": unit, "stratum": stratum})
    # The linearised variance of a ratio, in which the other units have scores of zero.
    scores = np.bincount(unit, w * (y - np.average(y, weights=w)) / w.sum()).reshape(10, -1)
    expected = np.sqrt(scores.var(axis=1, ddof=1).sum() * scores.shape[1])
    design = {"weight_type": "sampling", "cluster": cluster, "survey_strata": "stratum"}
    for table in rows, dd.from_pandas(rows.to_pandas(), 3):
        fit = lb.fit("y ~ 1", table, "ols", weights="w", **design)
        close(fit.coefficients()["std_error"][0], expected, 1e-8)


def test_uneven_sampling_weights_widen_the_interval_of_the_auc():
    rng, found = np.random.default_rng(0), []
    for _ in range(40):
        x = rng.normal(size=600)
        rows = {"x": x, "y": rng.logistic(size=600) < x, "w": rng.lognormal(0, 1, 600)}
        fit = lb.fit("y ~ x", rows, "logistic", weights="w", weight_type="sampling")
        scores = fit.validate(rows, folds=2)
        found.append([scores["auc"], (scores["auc_upper"] - scores["auc_lower"]) / 3.92])
    aucs, errors = np.transpose(found)
    close(errors.mean(), aucs.std(ddof=1), 0.25)
