"""An estimator answers in the kind of frame that it was fitted on, as a `Model` does."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone, is_classifier

import linbayes as lb
from tests.support import same_tables, table

DATA = table(60)
POLARS = DATA["a", "b"]
ARRAY = POLARS.to_numpy()
PANDAS = pd.DataFrame(ARRAY, columns=POLARS.columns)
ESTIMATORS = [
    lb.LinearRegression(),
    lb.Lasso(alpha=0.1),
    lb.GammaRegression(),
    lb.LogisticRegression(),
    lb.OrdinalRegression(),
    lb.GaussianClassifier(),
]


def fitted(estimator, x):
    return clone(estimator).fit(x, DATA["c" if is_classifier(estimator) else "v"].to_numpy())


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_coefficients_are_pandas_only_after_a_fit_to_pandas(estimator):
    on_pandas, on_polars, on_array = (fitted(estimator, x) for x in (PANDAS, POLARS, ARRAY))
    assert type(on_pandas.coefficients()) is pd.DataFrame
    assert type(on_polars.coefficients()) is type(on_array.coefficients()) is pl.DataFrame
    same_tables(pl.from_pandas(on_pandas.coefficients()), on_polars.coefficients())
    assert type(pickle.loads(pickle.dumps(on_pandas)).coefficients()) is pd.DataFrame
    assert type(on_pandas.predict(PANDAS)) is np.ndarray


@pytest.mark.parametrize("estimator", [lb.LinearRegression(), lb.GaussianClassifier()], ids=repr)
def test_a_refit_changes_the_kind_and_further_rows_do_not(estimator):
    y = DATA["c" if is_classifier(estimator) else "v"].to_numpy()
    model = clone(estimator).partial_fit(PANDAS, y).partial_fit(POLARS, y)
    assert type(model.coefficients()) is pd.DataFrame
    assert type(model.fit(ARRAY, pd.Series(y)).coefficients()) is pl.DataFrame


def test_a_classifier_from_known_parameters_answers_in_polars():
    assert type(lb.GaussianClassifier.from_params([0, 1], 0.5).coefficients()) is pl.DataFrame


def test_an_estimator_does_not_load_the_model_package():
    code = """
import sys
from linbayes import LinearRegression
LinearRegression().fit([[0], [1], [2]], [1, 3, 4]).coefficients()
assert "linbayes.model" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
