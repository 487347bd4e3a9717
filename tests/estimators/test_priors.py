"""MinimumRiskClassifier under other class frequencies than those of its rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import linbayes as lb
from tests.support import close


def population(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 1))
    return x, (rng.logistic(size=n) < 1.5 * x[:, 0] - 3) * 1


def cases_and_controls(n, seed):
    x, y = population(n, seed)
    kept = (y == 1) | (np.arange(n) % 10 == 0)
    return x[kept], y[kept]


X, Y = population(30_000, 0)
BALANCED, PRIORS = cases_and_controls(30_000, 1), np.bincount(Y) / len(Y)
AT = np.array([[0.0], [1.0], [2.0]])
WRAPPERS = {
    "alone": FrozenEstimator,
    "last step": lambda fitted: make_pipeline(FunctionTransformer(), FrozenEstimator(fitted)),
    "frozen pipeline": lambda fitted: FrozenEstimator(make_pipeline(fitted)),
    "search": lambda fitted: GridSearchCV(make_pipeline(FrozenEstimator(fitted)), {}, cv=2),
}


def is_the_population(model):
    close(model.predict_proba(AT)[:, 1], expit(1.5 * AT[:, 0] - 3), 0.12)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_our_frozen_estimators_know_their_training_frequencies(wrap):
    inner = wrap(lb.LogisticRegression().fit(*BALANCED))
    is_the_population(lb.MinimumRiskClassifier(inner, priors=PRIORS).fit(X, Y))


def test_the_frequencies_follow_weights_and_updates():
    x, y = BALANCED[0][:400], BALANCED[1][:400]
    updated = lb.BayesianLogisticRegression().fit(x, y).partial_fit(x, y, sample_weight=2.0 * y + 1)
    for inner in (updated, lb.OrdinalRegression().fit(x, y, y + 1.0)):
        model = lb.MinimumRiskClassifier(FrozenEstimator(inner)).fit(X[:99], Y[:99])
        close(model.training_priors_[1], np.average(y, weights=y + 1))


@pytest.mark.parametrize(
    "wrap",
    [
        *WRAPPERS.values(),
        lambda fitted: VotingClassifier([("a", FrozenEstimator(fitted))], voting="soft"),
        lambda fitted: FixedThresholdClassifier(FrozenEstimator(fitted)),
        lambda fitted: FrozenEstimator(CalibratedClassifierCV(fitted).fit(*BALANCED)),
        lambda fitted: FrozenEstimator(GridSearchCV(fitted, {}, cv=2).fit(*BALANCED)),
    ],
)
def test_other_frozen_estimators_need_training_priors(wrap):
    model = lb.MinimumRiskClassifier(wrap(LogisticRegression().fit(*BALANCED)), priors=PRIORS)
    with pytest.raises(lb.InputError, match="training_priors"):
        model.fit(X, Y)
    shares = np.bincount(BALANCED[1]) / len(BALANCED[1])
    is_the_population(model.set_params(training_priors=shares).fit(X, Y))


def test_what_is_fitted_after_a_frozen_part_takes_the_frequencies_of_its_rows():
    frozen = FrozenEstimator(LogisticRegression().fit(X, Y))
    scaler = FrozenEstimator(StandardScaler().fit(X))
    for inner in (
        CalibratedClassifierCV(frozen),
        StackingClassifier([("a", frozen)], LogisticRegression(), stack_method="decision_function"),
        make_pipeline(scaler, LogisticRegression()),
    ):
        is_the_population(lb.MinimumRiskClassifier(inner, priors=PRIORS).fit(*BALANCED))


def test_scores_and_thresholds_from_cases_and_controls_hold_in_the_population():
    loss = lb.Loss([[0, 1], [8, 1]], classes=[0, 1], actions=["wait", "act"])
    model = lb.MinimumRiskClassifier(lb.LogisticRegression(), loss, PRIORS).fit(*BALANCED)
    rows, (x, y) = cases_and_controls(100_000, 2), population(200_000, 3)
    p, acts = model.predict_proba(x)[:, 1], model.decide(x).action == "act"
    cost, scores = np.where(acts, 1, 8 * y).mean(), model.evaluate(*rows)
    close([scores["loss"], -model.score(*rows)], cost, 0.04)
    close(scores["brier"], np.mean((p - y) ** 2), 0.04)
    close(y[p >= model.threshold(*rows, precision=0.3)].mean(), 0.3, 0.06)
    close(model.set_params(loss=None).score(*rows), ((p > 0.5) == y).mean(), 0.01)
    with pytest.raises(lb.InputError, match='none of "1"'):
        model.evaluate(x[y == 0], y[y == 0])


@pytest.mark.parametrize("container", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_a_recall_set_on_the_training_rows_holds_on_new_ones(container):
    rng, recalls = np.random.default_rng(0), []
    for _ in range(8):
        x = rng.normal(size=(3200, 60))
        y = np.where(rng.logistic(size=3200) < x[:, 0], "yes", "no")
        model = lb.MinimumRiskClassifier(LogisticRegression(), priors={"no": 0.9, "yes": 0.1})
        order = rng.permutation(200)
        cut = model.fit(container(x[:200]), y[:200]).threshold(
            container(x[order]), y[order], recall=0.9
        )
        recalls.append(np.mean(model.predict_proba(x[200:][y[200:] == "yes"])[:, 1] >= cut))
    assert 0.86 < np.mean(recalls) < 0.95


def test_training_rows_whose_weights_are_gone_set_no_threshold():
    model = lb.MinimumRiskClassifier(LogisticRegression()).fit(X[:500], Y[:500], 1.0 + Y[:500])
    with pytest.raises(lb.InputError, match="Give other rows"):
        model.threshold(X[:500], Y[:500], recall=0.8)
