"""scikit-learn needs literal defaults in each signature, and they must be the registry's."""

import inspect
import math
import pydoc

import pytest
from sklearn.exceptions import NotFittedError

import linbayes as lb
from linbayes.core.methods import registry
from linbayes.core.methods.options import SHARED
from linbayes.estimators.base import Estimator
from tests.support import close, table

PUBLIC = [getattr(lb, name) for name in lb.__all__]
ESTIMATORS = [kind for kind in PUBLIC if inspect.isclass(kind) and issubclass(kind, Estimator)]
DATA = table(60)
X = DATA["a", "b"]


def registry_defaults(estimator):
    options = (*SHARED, *registry.MODELS[estimator._model].options)
    return {option.name: option.default for option in options}


def expected_defaults(estimator):
    """Return the registry's defaults as the estimator spells them."""
    defaults = registry_defaults(estimator) | {"fit_intercept": True}  # a formula's default
    if estimator is lb.LogisticRegression:
        assert defaults["C"] == math.inf
        defaults["C"] = 1.0  # as in scikit-learn, which is the one documented difference
    # In each of these, None on one side stands for the other's value. The tests below show that.
    spellings = [("weight_type", None, "count"), ("cv", None, 5), ("prior", "weak", None)]
    for name, in_registry, in_signature in spellings:
        if name in defaults and defaults[name] == in_registry:
            defaults[name] = in_signature
    return defaults


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_default_is_the_registry_s(estimator):
    defaults, expected = estimator().get_params(), expected_defaults(estimator)
    assert defaults == {name: expected[name] for name in defaults}


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_defaults_build_the_registry_s_method(estimator):
    differences = {"C": 1.0} if estimator is lb.LogisticRegression else {}
    if "standardize" in registry_defaults(estimator):
        differences["standardize"] = False  # a penalty is on the raw columns, as in scikit-learn
    expected = registry.options_of(registry.make_method(estimator._model, differences))
    assert registry.options_of(estimator()._method()) == expected


def test_the_default_folds_of_a_logistic_regression_are_the_registry_s():
    by_formula = lb.fit("c ~ a + b", DATA, "logistic", C="cv", standardize=False)
    estimator = lb.LogisticRegression(C="cv").fit(X, DATA["c"])
    close(estimator.stats_["cv_log_loss"], by_formula.stats["cv_log_loss"])


def test_a_family_s_statistic_is_a_documented_read_only_attribute():
    estimator = lb.GammaRegression()
    with pytest.raises(NotFittedError):
        estimator.shape_  # noqa: B018
    assert estimator.fit(X, DATA["v"]).shape_ == estimator.stats_["shape"]
    with pytest.raises(AttributeError, match="can't be set"):
        estimator.shape_ = 1.0
    assert "The estimate of the shape." in pydoc.render_doc(lb.GammaRegression)
