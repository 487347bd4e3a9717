"""Robust and clustered errors, against statsmodels, refitting and simulation."""

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import linbayes as lb
from linbayes.formula import design
from tests.rates import assert_covers
from tests.support import (
    close,
    formula_for,
    response_for,
    same_models,
    same_tables,
    table,
)

DATA = table()
CLASSICAL = [
    ("ols", ""),
    ("poisson", ""),
    ("negbin", ""),
    ("gamma", ""),
    ("logistic", "c"),
    ("logistic", "k"),
]
KINDS = [{"errors": "robust"}, {"cluster": "h"}]
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")


@pytest.mark.parametrize(("model", "classes"), CLASSICAL)
@pytest.mark.parametrize("options", KINDS)
def test_weights_blocks_dask_and_saving(model, classes, options, monkeypatch, tmp_path):
    formula, repeated = (
        formula_for(model, classes=classes),
        DATA[np.repeat(np.arange(150), DATA["w"])],
    )
    expected = lb.fit(formula, repeated, model, **options)
    monkeypatch.setattr(design.Design, "block_rows", 17)
    lb.fit(
        formula,
        dd.from_pandas(DATA.to_pandas(), 2),
        model,
        weights="w",
        weight_type="count",
        **options,
    ).save(tmp_path / "m.json")
    same_models(loaded := lb.load(tmp_path / "m.json"), expected, DATA, 1e-7)
    close(
        loaded.contrast({"a": 1})["p_value"],
        expected.coefficients().filter(term="a")["p_value"],
        1e-6,
    )
    with pytest.raises(lb.InputError, match="Refit"):
        loaded.update(DATA)


@pytest.mark.parametrize("model", ["negbin", "gamma"])
def test_hc3_holds_the_dispersion_fixed(model):
    found = lb.fit(formula_for(model, "a"), DATA, model, errors="robust")
    x, mean = np.c_[np.ones(150), DATA["a"]], found.predict(DATA)["mean"].to_numpy()
    weight = mean / (1 + mean / found.stats["theta"]) if model == "negbin" else np.ones(150)
    z = x @ np.linalg.inv(x.T * weight @ x)
    slopes = weight * (DATA[response_for(model)].to_numpy() / mean - 1)
    moves = z * (slopes / (1 - weight * (z * x).sum(axis=1)))[:, None]
    close(found.covariance()[:, 1:], moves.T @ moves, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "classes"), [*CLASSICAL[:2], *CLASSICAL[4:]])
def test_hc3_is_close_to_the_jackknife(model, classes):
    formula = formula_for(model, "a + b", classes)
    whole = lb.fit(formula, DATA, model, errors="robust").coefficients()
    each = (DATA.filter(pl.int_range(150) != at) for at in range(150))
    moves = [
        lb.fit(formula, rows, model).coefficients()["estimate"] - whole["estimate"] for rows in each
    ]
    close(whole["std_error"], np.linalg.norm(moves, axis=0), 1e-9 if model == "ols" else 0.04)


def test_least_squares_with_precisions_against_statsmodels():
    data = DATA.with_columns(pl.col("w") + 0.5)
    peer = smf.wls("y ~ a + b", data.to_pandas(), weights=data["w"].to_numpy())
    clusters = {"groups": data["h"].rank("dense").to_numpy().astype(int)}
    for options, expected in zip(
        KINDS,
        [
            peer.fit(cov_type="HC3", use_t=True),
            peer.fit(cov_type="cluster", cov_kwds=clusters, use_t=True),
        ],
        strict=True,
    ):
        found = lb.fit("y ~ a + b", data, "ols", weights="w", weight_type="precision", **options)
        close(
            found.coefficients()["std_error", "p_value"],
            np.c_[expected.bse, expected.pvalues],
            1e-7,
        )
        close(
            [found.stats["f_statistic"], found.stats["f_p_value"]],
            [expected.fvalue, expected.f_pvalue],
            1e-7,
        )


def test_a_row_of_trials_is_one_unit():
    data = DATA.with_columns(n=pl.col("m") + pl.col("o")).filter(pl.col("n") > 0)
    found = lb.fit("cbind(m, o) ~ a", data, "logistic", errors="robust")
    x, p, n = (
        np.c_[np.ones(len(data)), data["a"]],
        found.predict(data)["p_m"].to_numpy(),
        data["n"].to_numpy(),
    )
    bread = np.linalg.inv(x.T * (n * p * (1 - p)) @ x)
    moves = (
        x
        @ bread
        * ((data["m"].to_numpy() - n * p) / (1 - n * p * (1 - p) * (x @ bread * x).sum(axis=1)))[
            :, None
        ]
    )
    close(found.covariance()[:, 1:], moves.T @ moves, 1e-6)
    shares = lb.fit("I(m / n) ~ a", data, "logistic", weights="n", errors="robust")
    same_tables(shares.covariance(), found.covariance())


@pytest.mark.calibration
def test_a_clustered_slope_is_covered():
    rng, g, covered = np.random.default_rng(0), np.repeat(np.arange(50), 8), []
    for _ in range(1000):
        x, noise = rng.normal(size=(2, 50))[:, g] + rng.normal(size=(2, 400))
        lower, upper = (
            lb.fit("y ~ .", {"y": x + noise, "x": x, "g": g}, "ols", cluster="g")
            .coefficients()["lower", "upper"]
            .row(1)
        )
        covered.append(lower < 1 < upper)
    assert_covers(covered)


def test_few_clusters_missing_labels_and_wrong_models():
    holes = DATA.with_columns(pl.when(pl.int_range(150) > 1).then("h"))
    with pytest.warns(lb.DataWarning, match="only 10 clusters"):
        found = lb.fit("c ~ a", holes, "logistic", cluster="h")
    assert "2 rows (no value for h in 2)" in found.summary() and "in 10 clusters" in found.summary()
    table_ = found.coefficients()
    close(table_["p_value"], 2 * stats.t.sf(table_["t_value"].abs(), 9))
    assert lb.fit("y ~ C(h)", DATA, "ols", cluster="g").anova()["p_value"][0] is None
    with pytest.warns(lb.DataWarning, match="1 row that alone"):
        lb.fit("y ~ a + z", DATA.with_columns(z=pl.int_range(150) == 3), "ols", errors="robust")
    for data, model, options, message in [
        (DATA.with_columns(h=1), "logistic", {}, "only one level"),
        (DATA, "logistic", {"C": 1}, "no penalty"),
        (DATA, "lda", {}, "belongs to ols"),
        (DATA.drop("h"), "logistic", {}, 'no column "h" for cluster'),
    ]:
        with pytest.raises(lb.InputError, match=message):
            lb.fit("c ~ a", data, model, cluster="h", **options)
