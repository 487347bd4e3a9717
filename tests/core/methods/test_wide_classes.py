"""Gaussian classifiers on far fewer rows than columns."""

import tracemalloc

import numpy as np
import polars as pl
import pytest

import linbayes as lb
from tests.support import close, same_tables

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.errors.RankWarning")


def rows(width):
    rng, y = np.random.default_rng(0), np.arange(61) % 3
    x = (rng.normal(size=(61, width)) + 0.1 * y[:, None]) * 10 ** rng.uniform(-1, 1, width)
    x[:, 5] = 7.0
    return x, y


@pytest.mark.parametrize("covariance", ["auto", "shared", "full", "diagonal", "spherical"])
@pytest.mark.parametrize(
    "options", [{}, {"shrinkage": 0.3, "predictive": "student"}, {"shrinkage": "auto"}]
)
def test_short_roots_give_the_answer_of_square_ones(covariance, options, monkeypatch):
    (x, y), new = rows(510), np.random.default_rng(1).normal(size=(5, 510))
    found = lb.GaussianClassifier(covariance=covariance, **options).fit(x, y)
    monkeypatch.setattr("linbayes.core.solvers.covariance.is_wide", lambda *shape: False)
    expected = lb.GaussianClassifier(covariance=covariance, **options).fit(x, y)
    assert found._fitted.independent_sds is not None and expected._fitted.independent_sds is None
    for method in ("predict_log_proba", "mahalanobis", "transform"):
        close(getattr(found, method)(new), getattr(expected, method)(new), 1e-7, 1e-7)
    close(found.covariances_, expected.covariances_, 1e-8, 1e-10)
    same_tables(found.coefficients(), expected.coefficients(), 1e-9)
    if not options:
        drawn, labels = found.sample(6000, seed=0)
        close(np.mean(found.mahalanobis(drawn)[np.arange(6000), labels] ** 2), 510, 0.005)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gaussian", "lda", "qda"])
def test_no_square_of_the_columns_is_made_or_saved(model, tmp_path):
    width = 2400  # at which one square outweighs the model and the copies that saving makes
    x, y = rows(width)
    data = pl.DataFrame(x).with_columns(y=pl.Series(y).cast(pl.String))
    lb.fit("y ~ column_0", data, model)  # so that importing isn't counted
    tracemalloc.start()
    found = lb.fit("y ~ .", data, model)
    found.save(tmp_path / "m.json")
    same_tables(lb.load(tmp_path / "m.json").predict(data), found.predict(data))
    assert str(found.summary())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < width**2 * 8
