import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import linbayes as lb
from tests.support import classification, close

SCREEN = lb.Loss({0: {"pass": 0, "refer": 1, "stop": 4}, 1: {"pass": 6, "refer": 1, "stop": 0}})
X, Y = classification(400, 3)


def test_zero_one_loss_is_the_most_probable_class_of_any_estimator():
    x, y = classification(200, 3, 3)
    forest = RandomForestClassifier(4, random_state=0)  # few trees, so ties are common
    model = lb.MinimumRiskClassifier(forest).fit(x, y)
    assert not hasattr(forest, "classes_")
    assert (model.predict(x + 1) == forest.fit(x, y).predict(x + 1)).all()
    close(model.decide(x).risk, 1 - forest.predict_proba(x).max(axis=1), 0, 1e-15)


def test_actions_that_are_not_classes():
    model = lb.MinimumRiskClassifier(lb.LogisticRegression(), SCREEN).fit(X, Y)
    risks = model.predict_proba(X) @ SCREEN.costs
    action, risk = model.decide(X)
    assert action.tolist() == [SCREEN.actions[at] for at in risks.argmin(axis=1)]
    close(risk, risks.min(axis=1))
    with pytest.raises(lb.InputError, match="Use decide"):
        model.predict(X)


def test_costs_by_row():
    loss = lb.Loss({1: {"lend": "amount", "refuse": 0}, 0: {"lend": -1, "refuse": 0}})
    model = lb.MinimumRiskClassifier(lb.LogisticRegression(), loss).fit(X, Y)
    amount, p = np.linspace(0, 5, 400), model.predict_proba(X)[:, 1]
    close(
        model.decide(X, pd.DataFrame({"amount": amount})).risk,
        np.minimum(p * amount - (1 - p), 0),
        0,
        1e-14,
    )
    with pytest.raises(lb.InputError, match='"amount"'):
        model.decide(X)


@pytest.mark.parametrize("stated", [None, [0.7, 0.3]])
def test_deployment_priors_equal_a_refit(stated):
    inner = lb.GaussianClassifier(priors=stated).fit(X, Y)
    model = lb.MinimumRiskClassifier(FrozenEstimator(inner), priors={1: 0.01, 0: 0.99}).fit(X, Y)
    close(
        model.predict_proba(X),
        lb.GaussianClassifier(priors=[0.99, 0.01]).fit(X, Y).predict_proba(X),
    )


def test_ties_go_to_the_first_action():
    same = FrozenEstimator(lb.GaussianClassifier.from_params([0, 0], 1))
    for first, second in ("ab", "ba"):
        loss = lb.Loss({0: {first: 0.1, second: 0.3}, 1: {first: 0.5, second: 0.3}})
        assert lb.MinimumRiskClassifier(same, loss).fit([[0], [1]], [0, 1]).decide(
            [[2]]
        ).action == [first]


def test_thresholds_and_scores_against_scikit_learn():
    loss = lb.Loss({1: {0: 4, 1: 0}, 0: {0: 0, 1: 1}})
    model = lb.MinimumRiskClassifier(lb.LogisticRegression(), loss).fit(X, Y)
    p, weight = model.predict_proba(X)[:, 1], np.arange(400) % 3
    assert model.threshold() == 0.2
    assert (model.predict(X) == (p > 0.2)).all()
    precision, recall, cuts = metrics.precision_recall_curve(Y, p)
    frozen = lb.MinimumRiskClassifier(FrozenEstimator(model.estimator_)).fit(X, Y)
    caught = recall[:-1] * Y.sum()
    with_an_alarm = caught / (caught / precision[:-1] + 1)
    close(frozen.threshold(X, Y, precision=0.8), cuts[with_an_alarm >= 0.8 - 1e-12].min())
    close(frozen.threshold(X, Y, recall=0.9), cuts[caught / (Y.sum() + 1) >= 0.9].max())
    assert frozen.threshold(X, Y, recall=0.9, confidence=0.95) < frozen.threshold(X, Y, recall=0.9)
    found = model.evaluate(X, Y, weight)
    peers = {
        "log_loss": metrics.log_loss,
        "brier": metrics.brier_score_loss,
        "auc": metrics.roc_auc_score,
    }
    for name, peer in peers.items():
        close(found[name], peer(Y, p, sample_weight=weight))
    for name, said in [
        ("loss", p > 0.2),
        ("loss_most_probable", p > 0.5),
        ("loss_best_constant", p > 0),
    ]:
        close(found[name], np.average(np.where(Y == 1, 4.0 * ~said, said), weights=weight))


@pytest.mark.parametrize(
    ("costs", "message"),
    [
        ({0: {"a": 0, "b": 1}}, 'lacks "1"'),
        ({0: {"a": 0}, 1: {"a": 1}, 2: {"a": 1}}, 'names "2"'),
        ({0: {"a": 0, "b": 1}, 1: {"a": 1}}, 'no cost for action "b" when the true class is "1"'),
        ({0: {"a": np.nan}, 1: {"a": 1}}, "finite"),
        ([[0, 1], [1, 0]], "labelled"),
    ],
)
def test_bad_losses_are_refused(costs, message):
    with pytest.raises(lb.InputError, match=message):
        lb.MinimumRiskClassifier(lb.LogisticRegression(), lb.Loss(costs)).fit(X, Y)


def test_density_classifier_equals_the_gaussian_one_far_into_the_tails():
    x = np.linspace(-60, 60, 9)[:, None]
    densities = lb.DensityClassifier({"z": stats.norm(0, 1), "a": stats.norm(1, 2)}, [0.8, 0.2])
    gaussian = lb.GaussianClassifier.from_params([1, 0], [4, 1], [0.2, 0.8], ["a", "z"])
    close(densities.predict_log_proba(x), gaussian.predict_log_proba(x))
    with pytest.raises(lb.InputError, match="zero density"):
        lb.DensityClassifier([stats.uniform(), stats.expon()]).predict([[-1]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: GaussianNB(priors=[0.9, 0.1]),
        lambda: make_pipeline(StandardScaler(), GaussianNB(priors=[0.9, 0.1])),
        lambda: FrozenEstimator(GaussianNB().fit(X, Y, np.where(Y, 5, 1))),
        lambda: GridSearchCV(GaussianNB(), {"priors": [[0.9, 0.1]]}, cv=2),
        lambda: make_pipeline(lb.GaussianClassifier(covariance="diagonal", priors=[0.9, 0.1])),
        lambda: lb.MinimumRiskClassifier(GaussianNB(), priors=[0.9, 0.1]),
    ],
)
def test_an_estimators_own_priors_are_taken_out_once(make):
    model = lb.MinimumRiskClassifier(make(), priors=[0.2, 0.8]).fit(X, Y)
    close(model.predict_proba(X), GaussianNB(priors=[0.2, 0.8]).fit(X, Y).predict_proba(X), 1e-6)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 6}])
def test_the_class_weights_of_a_logistic_regression_are_undone(class_weight):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40_000, 1))
    y = rng.logistic(size=40_000) < x[:, 0] - 2
    inner = make_pipeline(StandardScaler(), LogisticRegression(class_weight=class_weight))
    model = lb.MinimumRiskClassifier(inner, priors=np.bincount(y) / len(y))
    found = model.fit(x, y.astype(int), np.ones(len(y))).predict_proba(x[:50])[:, 1]
    close(found, stats.logistic.cdf(x[:50, 0] - 2), 0.08)


def test_other_class_weights_need_training_priors():
    forest = make_pipeline(RandomForestClassifier(3, class_weight="balanced"))
    model = lb.MinimumRiskClassifier(forest).fit(X, Y)
    assert len(model.predict(X)) == 400
    for call in (model.set_params(priors=[0.2, 0.8]).predict, lambda x: model.fit(x, Y)):
        with pytest.raises(lb.InputError, match="training_priors"):
            call(X)
    close(model.set_params(training_priors=[0.5, 0.5]).fit(X, Y).training_priors_, 0.5)
