"""Memory, files and Dask are sources for one fold, so they give one model."""

import os
import signal
import sys
import tempfile
from functools import partial
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import dask.multiprocessing
import numpy as np
import polars as pl
import pytest
from dask.local import synchronous_executor
from distributed import Client, LocalCluster
from sklearn.base import clone, is_classifier

import linbayes as lb
from linbayes.io.csv import parse as delimited
from linbayes.io.open import OnCluster
from linbayes.parallel.dask import import_dask
from tests.support import (
    CENSORED,
    CLASSIFIERS,
    LINEAR,
    MODELS,
    SEVERAL,
    classification,
    close,
    formula_for,
    run,
    same_models,
    wide_table,
)

# Sorted, so that the last class and level first appear in the last block.
DATA = wide_table(400).sort("k", "g")
DATA = DATA.with_columns(a=pl.when(pl.int_range(400) % 50 > 0).then("a"))
DATA = DATA.with_columns(g=pl.when(pl.int_range(400) >= 380).then(pl.lit("zenith")).otherwise("g"))
EDGES = [0, 0, 7, 7, 150, 151, 380, 400]
# Without a cluster Dask reads each piece again in each pass, and some fits make hundreds.
FEW_EDGES = [0, 0, 380, 400]
EVERY = [(model, {}) for model in MODELS + CENSORED] + [
    ("lasso", {"alpha": "cv"}),
    ("ridge", {"alpha": "loo"}),
    ("bayes-linear", {"loo": True}),
    ("logistic", {"C": 0.5, "l1_ratio": 0.5}),
    ("qda", {"shrinkage": "auto"}),
]
pytestmark = pytest.mark.filterwarnings("ignore::linbayes.RankWarning")


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def pieces(edges=EDGES):
    return [DATA[start:stop] for start, stop in pairwise(edges)]


def dask_frame(read=lambda piece: piece, edges=EDGES):
    parts = [dask.delayed(read)(piece.to_pandas()) for piece in pieces(edges)]
    return dd.from_delayed(parts, meta=DATA.clear().to_pandas())


def check_against_memory(model, options, sources):
    terms = "poly(a, 2) + gauss(b, 3)" if model == "logistic" else "poly(a, 2) + gauss(b, 3) + g"
    formula = formula_for(model, terms, "c" if model == "bayes-logistic" else "k")
    expected = lb.fit(formula, DATA, model, weights="w", weight_type="count", **options)
    for data in sources:
        found = lb.fit(formula, data, model, weights="w", weight_type="count", **options)
        same_models(found, expected, DATA)
        for name, value in expected.stats.items():
            assert found.stats[name] == (
                pytest.approx(value, 1e-6, 1e-9) if isinstance(value, float) else value
            )
    scores, truth = expected.evaluate(dask_frame()), expected.evaluate(DATA)
    for name in truth.keys() & {"rmse", "auc", "log_loss", "concordance", "n_dropped"}:
        close(scores[name], truth[name])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    for at, piece in enumerate(pieces()):
        piece.write_csv(folder / f"{at}.csv")
        piece.write_parquet(folder / f"{at}.parquet")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("model", "options"), EVERY)
def test_memory_files_and_dask_give_one_model(model, options, folder, monkeypatch):
    monkeypatch.setattr(delimited, "_run_size", lambda _: 9000)
    # Every task and result is pickled, as it would be on its way to a worker and back.
    pickling = partial(dask.multiprocessing.get, pool=synchronous_executor)
    with dask.config.set(scheduler=pickling):
        frame = dask_frame(edges=EDGES if model in [*LINEAR, *CLASSIFIERS] else FEW_EDGES)
        check_against_memory(model, options, [folder / "*.csv", folder / "*.parquet", frame])


# Each pass over the rows is a round trip to the workers, so one model stands for each route.
ROUTES = ["bayes-linear", "poisson", "bayes-logistic", "qda", "cox"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "options"), [pair for pair in EVERY if pair[0] in ROUTES])
def test_a_cluster_gives_the_same_model(model, options, client, folder, monkeypatch):
    monkeypatch.setattr(delimited, "_run_size", lambda _: 9000)
    check_against_memory(model, options, [dask_frame(), OnCluster(folder / "*.csv")])


def test_predictions_stay_lazy_or_stream(client, tmp_path):
    model = lb.fit("k ~ a + g", DATA)
    lazy, expected = model.predict(dask_frame()), model.predict(DATA)
    assert isinstance(lazy, dd.DataFrame)
    close(lazy.compute()["p_q"], expected["p_q"])
    DATA.write_csv(tmp_path / "a.csv")
    model.predict(tmp_path / "a.csv", output=tmp_path / "out.parquet")
    assert pl.read_parquet(tmp_path / "out.parquet").equals(expected)


@pytest.mark.parametrize(
    "estimator",
    [
        lb.LinearRegression(),
        lb.Lasso(alpha="cv"),
        lb.BayesianLinearRegression(),
        lb.LogisticRegression(),
        lb.BayesianLogisticRegression(),
        lb.GaussianClassifier(),
    ],
    ids=repr,
)
def test_estimators_take_dask_arrays(estimator, client):
    x, y = classification(300, 4)
    y, weight = y if is_classifier(estimator) else y + x[:, 0], np.arange(300) % 3
    lazy_x = da.from_array(x, chunks=((100, 0, 7, 193), 2))
    found = clone(estimator).fit(lazy_x, da.from_array(y, chunks=64), weight)
    method = "predict_proba" if is_classifier(estimator) else "predict"
    predicted = getattr(found, method)(lazy_x)
    assert isinstance(predicted, da.Array)
    close(predicted.compute(), getattr(clone(estimator).fit(x, y, weight), method)(x), 1e-8)


def test_separation_is_found_on_a_cluster(client):
    with pytest.raises(lb.SeparationError, match=r"g\[T.zenith\]"):
        lb.fit("k ~ a + g", dask_frame(), "logistic")


@pytest.mark.slow
def test_the_command_line_joins_a_cluster_or_starts_one(client, tmp_path):
    DATA.write_parquet(tmp_path / "a.parquet")
    command = ["fit", tmp_path / "a.parquet", "c ~ a + g"]
    expected = run(*command).stdout
    assert run(*command, "--scheduler", client.scheduler.address).stdout == expected
    assert run(*command, "--workers", 2).stdout == expected


@pytest.mark.slow
def test_a_worker_killed_in_mid_fit(client, tmp_path):
    marker = tmp_path / "killed"

    def read(piece):
        if len(piece) == 20 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return piece

    found = lb.fit("c ~ a + b + g", dask_frame(read))
    assert marker.exists()
    same_models(found, lb.fit("c ~ a + b + g", DATA), DATA)


def test_without_the_extra_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(lb.InputError, match=r"pip install .*\[dask\]"):
        import_dask("distributed")


@pytest.mark.parametrize("model", ["logistic", "ols", "bayes-linear"])
def test_a_csv_is_parsed_once_and_the_spill_has_no_name(model, tmp_path, monkeypatch):
    DATA.write_csv(tmp_path / "a.csv")
    parse, parsed = delimited.Dialect.by_polars, []

    def counting(self, run, *arguments, **options):
        parsed.append(len(run))
        assert os.listdir(tmp_path) == ["a.csv"]  # so no way of stopping can leave a file behind
        return parse(self, run, *arguments, **options)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(delimited, "_run_size", lambda _: 3000)
    monkeypatch.setattr(delimited.Dialect, "by_polars", counting)
    lb.fit(formula_for(model, "poly(scale(a), 3) + g"), tmp_path / "a.csv", model)
    assert len(parsed) > 5
    assert sum(parsed) < (tmp_path / "a.csv").stat().st_size


@pytest.mark.parametrize("name", ["judges", "inflated", "sites", "ends", "kinds"])
def test_several_predictors_from_files_and_from_dask(name, folder):
    response, more, model, options = SEVERAL[name]
    formula = f"{response} ~ a + g{more}"
    expected = lb.fit(formula, DATA, model, **options)
    for data in str(folder / "*.csv"), dask_frame(edges=FEW_EDGES):
        same_models(lb.fit(formula, data, model, **options), expected, DATA, 1e-6)
