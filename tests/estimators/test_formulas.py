"""The estimators over frames are `fit` and `search`, within scikit-learn's tools."""

import pickle
import re

import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import linbayes as lb
from tests.model.searching.test_search import raw
from tests.support import close

DATA = raw(600)[0].drop("shop", "day")
X, Y = DATA.drop("y").to_pandas(), DATA["y"].to_numpy()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("formula", [".", None])
@pytest.mark.parametrize("kind", [lb.FormulaRegressor, lb.FormulaClassifier])
def test_scikit_learns_checks(kind, formula):
    results = check_estimator(kind(formula))
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("frame", [X, DATA.drop("y")], ids=["pandas", "polars"])
def test_they_are_fit_and_search(frame):
    searched = lb.FormulaRegressor().fit(frame, Y)
    assert f"y ~ {searched.formula_}" == lb.search("y ~ .", DATA).formula
    fitted = lb.FormulaRegressor("z * g", "ols").fit(frame, Y)
    close(fitted.predict(frame), lb.fit("y ~ z * g", DATA, "ols").predict(DATA)["mean"])
    close(pickle.loads(pickle.dumps(searched)).predict(frame), searched.predict(frame))


def test_classes_keep_their_labels_beside_a_column_called_y():
    frame, labels = X.rename(columns={"z": "y"}), np.where(Y > 1, 10, 9)
    classifier = lb.FormulaClassifier("y * g").fit(frame, labels)
    expected = lb.fit("c ~ z * g", DATA.with_columns(c=labels)).predict(DATA)
    close(classifier.predict_proba(frame), expected.select("p_9", "p_10"))
    assert classifier.predict(frame).tolist() == expected["predicted"].to_list()


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
def test_cross_validation_grid_searches_and_pipelines():
    assert cross_val_score(lb.FormulaClassifier(), X, Y > 1, cv=3, scoring="roc_auc").min() > 0.75
    grid = GridSearchCV(lb.FormulaRegressor(), {"formula": ["z + g", None]}, cv=2).fit(X, Y)
    assert grid.best_params_ == {"formula": None}
    pipeline = make_pipeline(SimpleImputer(), lb.FormulaRegressor("s(x0) + x1"))
    assert pipeline.fit(X[["x", "z"]], Y).score(X[["x", "z"]], Y) > 0.2


def test_slips_are_refused():
    with pytest.raises(lb.InputError, match="right side alone"):
        lb.FormulaRegressor("y ~ z").fit(X, Y)
    with pytest.raises(lb.InputError, match="is a model for FormulaClassifier"):
        lb.FormulaRegressor("z", "logistic").fit(X, Y)
    with pytest.raises(lb.InputError, match="lacks a value"):
        lb.FormulaRegressor("x").fit(X, Y).predict(X)


def test_a_search_does_not_take_weights_of_importance_for_evidence():
    rng = np.random.default_rng(0)
    noise, weights = rng.normal(size=(500, 6)), rng.uniform(50, 150, 500)
    assert lb.FormulaRegressor().fit(noise[:, 1:], noise[:, 0], weights).formula_ == "1"


@pytest.mark.parametrize("kind", [lb.FormulaRegressor, lb.FormulaClassifier])
def test_whole_weights_and_repeats_choose_the_terms_that_the_rows_alone_do(kind):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(200, 6)), rng.integers(1, 11, 200)
    y = 2 * x[:, 0] + rng.logistic(size=200)
    y = y > 0 if kind is lb.FormulaClassifier else y
    weighted, repeated = (
        kind().fit(x, y, weights),
        kind().fit(x.repeat(weights, 0), y.repeat(weights)),
    )
    assert weighted.formula_ == repeated.formula_
    assert set(re.findall(r"x\d", weighted.formula_)) == {"x0"}
    close(weighted.model_.stats["log_evidence"], repeated.model_.stats["log_evidence"], 1e-6)


@pytest.mark.parametrize("chance", [0.3, 0.003])
def test_the_counts_of_a_table_of_few_values_are_still_evidence(chance):
    rng, cells = np.random.default_rng(0), np.indices((2, 5, 5, 4)).reshape(4, -1).T
    events = rng.binomial(400, chance * np.where(cells[:, 0], 2.5, 1.0))
    x, y = np.vstack([cells, cells]), np.repeat([1, 0], len(cells))
    assert "x0" in lb.FormulaClassifier().fit(x, y, np.append(events, 400 - events)).formula_
