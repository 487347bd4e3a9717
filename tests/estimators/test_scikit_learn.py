"""Scorers, metadata routing, and the columns and labels that scikit-learn's users bring."""

import pickle
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn import config_context
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import linbayes as lb
from tests.support import classification, close, table

COSTS = np.array([[0, 1, 4], [6, 1, 0]])
SCREEN = lb.Loss(COSTS, classes=[0, 1], actions=["pass", "refer", "stop"])
X, Y = classification(200, 3)
WEIGHT, GROUPS = 1.0 + 4 * Y + np.arange(200) % 3, np.arange(200) % 7


def minus_cost(proba, y, weight=None, costs=COSTS):
    return -np.average(costs[y, (proba @ costs).argmin(axis=1)], weights=weight)


def test_a_matrix_is_the_same_loss_as_its_mapping():
    by_name = {0: {"pass": 0, "refer": 1, "stop": 4}, 1: {"pass": 6, "refer": 1, "stop": 0}}
    assert lb.Loss(by_name) == SCREEN
    shuffled = pd.DataFrame(by_name).T.iloc[::-1, ::-1]
    assert lb.Loss(shuffled, classes=[0, 1], actions=SCREEN.actions) == SCREEN
    square = lb.Loss([[0, Decimal(1)], ["amount", 0]], classes=np.array(["a", "b"]))
    assert repr(square) == "Loss({'a': {'a': 0.0, 'b': 1.0}, 'b': {'a': 'amount', 'b': 0.0}})"


@pytest.mark.parametrize(
    ("table", "labels", "message"),
    [
        (COSTS, {"classes": [0, 1]}, "Name the columns in actions"),
        (COSTS.T, {"classes": [0, 1], "actions": list("abc")}, r"shape is \(3, 2\)"),
        ([[0, 1], [1]], {"classes": [0, 1]}, "shape"),
        (COSTS, {"classes": [0, 0], "actions": list("abc")}, "twice"),
        (COSTS, {"classes": {0, 1}, "actions": list("abc")}, "in order"),
        (COSTS, {"actions": list("abc")}, "labelled"),
        ({0: {0: 1}}, {"classes": [0]}, "its own labels"),
    ],
)
def test_a_matrix_with_unfit_labels_is_refused(table, labels, message):
    with pytest.raises(lb.InputError, match=message):
        lb.Loss(table, **labels)


def test_the_scorer_pickles_and_matches_classes_by_name():
    model = GaussianNB().fit(X, Y)
    turned = lb.Loss(COSTS[::-1], classes=[1, 0], actions=SCREEN.actions)
    scorer = pickle.loads(pickle.dumps(turned.scorer()))
    close(scorer(model, X, Y, sample_weight=WEIGHT), minus_cost(model.predict_proba(X), Y, WEIGHT))
    with pytest.raises(lb.InputError, match='y has "2"'):
        scorer(model, X, Y + 1)
    with pytest.raises(lb.InputError, match="predict_proba"):
        scorer(lb.Ridge().fit(X, Y), X, Y)


def test_the_scorer_reads_costs_from_x():
    frame = pd.DataFrame({"a": X[:, 0], "amount": WEIGHT})
    loss = lb.Loss([[0, 2], ["amount", 0]], classes=[0, 1])
    model = GaussianNB().fit(frame, Y)
    p = model.predict_proba(frame)[:, 1]
    costs = np.where(p * WEIGHT > 2 * (1 - p), 2 * (1 - Y), WEIGHT * Y)
    close(loss.scorer()(model, frame, Y), -costs.mean())


@pytest.mark.parametrize("estimator", [GaussianNB(), lb.LogisticRegression()], ids=repr)
def test_a_class_that_a_fold_lacks_still_costs(estimator):
    y, costs = np.where(np.arange(200) < 9, 0, Y + 1), np.array([[0, 7, 9], [1, 0, 1], [2, 3, 0]])
    scorer = lb.Loss(costs, classes=[0, 1, 2]).scorer()
    scores = cross_val_score(estimator, X, y, cv=KFold(2), scoring=scorer, error_score="raise")
    proba = np.pad(estimator.fit(X[100:], y[100:]).predict_proba(X[:100]), [(0, 0), (1, 0)])
    close(scores[0], minus_cost(proba, y[:100], costs=costs))
    assert np.isfinite(scores[1])


@pytest.mark.parametrize("several", [False, True])
def test_a_search_routes_weights_to_the_wrapped_fit_and_to_the_scorer(several):
    train, test = np.arange(120), np.arange(120, 200)
    with config_context(enable_metadata_routing=True):
        model = lb.MinimumRiskClassifier(GaussianNB().set_fit_request(sample_weight=True), SCREEN)
        scoring = {"score": SCREEN.scorer()} if several else SCREEN.scorer()
        search = GridSearchCV(model, {}, cv=[(train, test)], scoring=scoring, refit=False)
        search.fit(X, Y, sample_weight=WEIGHT)
    proba = GaussianNB().fit(X[train], Y[train], WEIGHT[train]).predict_proba(X[test])
    close(search.cv_results_["mean_test_score"], minus_cost(proba, Y[test], WEIGHT[test]))


@pytest.mark.skipif(
    not hasattr(GridSearchCV, "_check_scorers_accept_sample_weight"),
    reason="older searches weigh no scores without routing",
)
def test_a_search_weighs_several_scorers_without_routing():
    scoring, rows = {"cost": SCREEN.scorer(), "auc": "roc_auc"}, np.arange(200)
    search = GridSearchCV(GaussianNB(), {}, cv=[(rows, rows)], scoring=scoring, refit="cost")
    search.fit(X, Y, sample_weight=WEIGHT)
    close(search.best_score_, minus_cost(search.predict_proba(X), Y, WEIGHT))


def test_score_is_minus_the_cost_where_actions_are_not_classes():
    model = lb.MinimumRiskClassifier(GaussianNB(), SCREEN).fit(X, Y)
    close(model.score(X, Y, WEIGHT), minus_cost(model.predict_proba(X), Y, WEIGHT))
    close(cross_val_score(model, X, Y), cross_val_score(model, X, Y, scoring=SCREEN.scorer()))
    close(model.set_params(loss=None).score(X, Y), (model.predict(X) == Y).mean())


@pytest.mark.parametrize("routed", [False, True])
def test_groups_reach_an_inner_search(routed):
    def search():
        return GridSearchCV(LogisticRegression(), {"C": [0.01, 1]}, cv=GroupKFold(3))

    with config_context(enable_metadata_routing=routed):
        model = lb.MinimumRiskClassifier(search()).fit(X, Y, groups=GROUPS)
        if routed:
            outer = cross_val_score(model, X, Y, cv=GroupKFold(2), params={"groups": GROUPS})
            close(
                outer, cross_val_score(search(), X, Y, cv=GroupKFold(2), params={"groups": GROUPS})
            )
    expected = search().fit(X, Y, groups=GROUPS).cv_results_["mean_test_score"]
    close(model.estimator_.cv_results_["mean_test_score"], expected)


@pytest.mark.parametrize("asked", [True, "exposure", False])
def test_training_priors_follow_the_weights_that_the_classifier_was_given(asked):
    with config_context(enable_metadata_routing=True):
        steps = (
            StandardScaler().set_fit_request(sample_weight=True),
            LogisticRegression().set_fit_request(sample_weight=asked),
        )
        alias = {"exposure": WEIGHT**2} if asked == "exposure" else {}
        model = lb.MinimumRiskClassifier(make_pipeline(*steps)).fit(X, Y, WEIGHT, **alias)
        undecided = LogisticRegression().set_fit_request(sample_weight=None)
        with pytest.raises(UnsetMetadataPassedError):
            lb.MinimumRiskClassifier(undecided).fit(X, Y, WEIGHT)
    used = {True: WEIGHT, "exposure": WEIGHT**2, False: None}[asked]
    close(model.training_priors_[1], np.average(Y, weights=used))
    close(model.training_priors_[1], np.average(model.predict_proba(X)[:, 1], weights=used), 1e-2)


@pytest.mark.parametrize("routed", [False, True])
def test_groups_reach_the_lassos_splitter(routed):
    y = X[:, 0] + np.sin(GROUPS) + np.cos(np.arange(200))
    splits = list(GroupKFold(3).split(X, y, GROUPS))
    expected = lb.Lasso(alpha="cv", cv=splits).fit(X, y)
    with config_context(enable_metadata_routing=routed):
        pipeline = make_pipeline(lb.Lasso(alpha="cv", cv=GroupKFold(3)))
        pipeline.fit(X, y, **{"groups" if routed else "lasso__groups": GROUPS})
        with pytest.raises(lb.InputError, match="no use for groups"):
            lb.Lasso(alpha="cv").fit(X, y, groups=GROUPS)
    close(pipeline[-1].stats_["cv_rmse"], expected.stats_["cv_rmse"])


@pytest.mark.parametrize("routed", [False, True])
def test_groups_reach_the_logistic_splitter(routed):
    splits = list(GroupKFold(3).split(X, Y, GROUPS))
    expected = lb.LogisticRegression(C="cv", cv=splits).fit(X, Y)
    with config_context(enable_metadata_routing=routed):
        pipeline = make_pipeline(lb.LogisticRegression(C="cv", cv=GroupKFold(3)))
        pipeline.fit(X, Y, **{"groups" if routed else "logisticregression__groups": GROUPS})
        with pytest.raises(lb.InputError, match="no use for groups"):
            lb.LogisticRegression(C="cv").fit(X, Y, groups=GROUPS)
    close(pipeline[-1].C_, expected.C_)
    assert expected.C_ != lb.LogisticRegression(C="cv", cv=3).fit(X, Y).C_


CONTAINERS = {
    "objects": lambda table: table.to_pandas(),
    "arrow in pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "arrow": lambda table: table,
    "dask": lambda table: dd.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), 2),
}


@pytest.mark.filterwarnings("ignore:Dask currently")
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_decimal_columns_are_numbers(container):
    def decimals(values):
        return [None if np.isnan(value) else Decimal(f"{value:.3f}") for value in values]

    x, y = X[:, :1].round(3), X[:, 1].round(3)
    frame, both = (
        container(pa.table(columns))
        for columns in ({"x": decimals(x[:, 0])}, {"x": decimals(x[:, 0]), "y": decimals(y)})
    )
    expected = lb.LinearRegression().fit(x, y).coef_
    close(lb.LinearRegression().fit(frame, both["y"]).coef_, expected)
    close(lb.fit("y ~ x", both, "ols").coefficients()["estimate"][1], expected)
    proba = lb.LogisticRegression().fit(frame, Y).predict_proba(frame)
    close(np.asarray(proba), lb.LogisticRegression().fit(x, Y).predict_proba(x))
    holed = container(pa.table({"x": decimals(np.append(x[1:], np.nan))}))
    with pytest.raises(lb.InputError, match="x has a missing value"):
        lb.LinearRegression().fit(holed, y)
    with pytest.raises(lb.InputError, match="NaN"):
        lb.LinearRegression().fit(x, holed["x"])


@pytest.mark.parametrize("empty", [None, np.nan, pd.NA, "", " "], ids=repr)
@pytest.mark.parametrize("dtype", [None, object, "string", "category"])
def test_an_empty_label_is_named_with_its_row(empty, dtype):
    labels = ["a", "b", "a", "b", empty, "a"]
    labels = labels if dtype is None else pd.Series(labels, dtype=dtype)
    for model in (
        lb.GaussianClassifier(),
        lb.OrdinalRegression(),
        lb.MinimumRiskClassifier(GaussianNB()),
    ):
        with pytest.raises(lb.InputError, match=r"missing or empty label.*row index 4"):
            model.fit(X[:6], labels)


def test_an_empty_label_is_named_among_numbers_and_on_dask():
    for labels in (
        [0, 1, np.nan, 1],
        pl.Series([0, 1, None, 1]),
        pd.array([True, False, None, True]),
    ):
        with pytest.raises(lb.InputError, match=r"empty label.*row index 2"):
            lb.LogisticRegression().fit(X[:4], labels)
    labels = da.from_array(np.array(["a", "b", None, "a"], dtype=object), 2)
    with pytest.raises(lb.InputError, match="empty label"):
        lb.LogisticRegression().fit(da.from_array(X[:4], 2), labels)


def test_a_search_over_degrees_can_start_from_the_mean():
    x, y = X[:, :2], X[:, 2]
    pipeline = make_pipeline(lb.PolynomialBasis(0), lb.Ridge()).set_output(transform="pandas")
    close(pipeline.fit(x, y).predict(x), y.mean())
    assert pipeline[-1].feature_names_in_.tolist() == ["1"]


def test_estimators_read_the_names_of_a_dask_frame():
    import dask.dataframe as dd

    frame = dd.from_pandas(table()["a", "b", "y"].to_pandas(), 3)
    model = lb.LinearRegression().fit(frame[["a", "b"]], frame["y"].to_dask_array(lengths=True))
    assert list(model.feature_names_in_) == ["a", "b"]
    with pytest.raises(lb.InputError, match="same order"):
        model.predict(frame[["b", "a"]])
