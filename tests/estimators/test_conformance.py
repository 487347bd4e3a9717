import pickle

import numpy as np
import pytest
from scipy.special import expit
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import linbayes as lb
from tests.support import close, table

BASES = [lb.PolynomialBasis(), lb.GaussianBasis(4), lb.SigmoidBasis(3)]
PREDICTORS = [
    lb.LinearRegression(),
    lb.Ridge(),
    lb.Ridge(alpha="loo"),
    lb.Lasso(),
    lb.Lasso(alpha="cv", cv=2),
    lb.BayesianLinearRegression(),
    lb.BayesianStudentRegression(),
    lb.PoissonRegression(),
    lb.NegativeBinomialRegression(),
    lb.GammaRegression(),
    lb.BayesianGammaRegression(),
    lb.TweedieRegression(),
    lb.BayesianTweedieRegression(),
    lb.BayesianPoissonRegression(),
    lb.BayesianNegativeBinomialRegression(),
    lb.BayesianOrdinalRegression(),
    lb.LogisticRegression(),
    lb.LogisticRegression(l1_ratio=0.5),
    lb.BayesianLogisticRegression(),
    lb.GaussianClassifier(),
    lb.MinimumRiskClassifier(lb.LogisticRegression()),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("estimator", BASES + PREDICTORS, ids=repr)
def test_scikit_learns_checks(estimator):
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
@pytest.mark.parametrize("estimator", PREDICTORS, ids=repr)
def test_pipelines_searches_and_pickles(estimator):
    data = table().to_pandas()
    x, y = data[["a", "b"]], data["c" if is_classifier(estimator) else "v"]
    pipeline = make_pipeline(lb.PolynomialBasis(), clone(estimator)).set_output(transform="pandas")
    best = (
        GridSearchCV(pipeline, {"polynomialbasis__degree": [2, 3]}, cv=2).fit(x, y).best_estimator_
    )
    assert list(best[-1].feature_names_in_[:2]) == ["a", "a^2"]
    assert (pickle.loads(pickle.dumps(best)).predict(x) == best.predict(x)).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_unpenalised_ordinal_fit_fails_only_the_checks_whose_classes_are_separated():
    results = check_estimator(lb.OrdinalRegression(), on_fail=None)
    failures = [result["exception"] for result in results if result["status"] == "failed"]
    assert len(failures) < len(results) / 2
    assert all(isinstance(own.__cause__ or own, lb.SeparationError) for own in failures)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("estimator", [lb.BetaRegression(), lb.BayesianBetaRegression()], ids=repr)
def test_a_beta_fit_fails_only_the_checks_whose_responses_are_not_shares(estimator):
    results = check_estimator(estimator, on_fail=None)
    failures = [result["exception"] for result in results if result["status"] == "failed"]
    assert len(failures) < len(results)
    assert all("share" in str(own.__cause__ or own.__context__ or own) for own in failures)


def test_priors_survive_cloning():
    data = table().to_pandas()
    for prior in (lb.Prior({"a": (1, 0.1)}), lb.NormalInverseGamma(0, 1, 1, 1)):
        model = lb.BayesianLinearRegression(prior=prior).fit(data[["a"]], data["y"])
        close(clone(model).fit(data[["a"]], data["y"]).coef_, model.coef_)


def test_bases_follow_their_formulas_and_stay_frozen():
    train, new = np.array([[0], [4]], dtype=np.int32), np.array([[100_000]], dtype=np.int32)
    close(lb.PolynomialBasis(3).fit(train).transform(new), [[1e5, 1e10, 1e15]])
    close(
        lb.GaussianBasis(3).fit(train).transform([[5]]),
        np.exp(-((5 - np.array([[0, 2, 4]])) ** 2) / 8),
    )
    close(lb.SigmoidBasis(centres=[1, 3], width=4).fit(train).transform([[5]]), expit([[1, 0.5]]))


@pytest.mark.parametrize(
    ("term", "basis"),
    [
        ("poly(a, 2)", BASES[0]),
        ("gauss(a, 4)", BASES[1]),
        ("sigmoid(a, centres=[-1, 0.5], width=2)", lb.SigmoidBasis(centres=[-1, 0.5], width=2)),
    ],
)
def test_formulas_and_transformers_agree(term, basis):
    data = table()
    expected = make_pipeline(clone(basis), lb.Ridge()).fit(data[["a"]], data["y"])[-1].coef_
    close(lb.fit(f"y ~ {term}", data, "ridge").coefficients()["estimate"][1:], expected)
