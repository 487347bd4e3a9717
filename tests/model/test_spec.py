"""A specification is all that was asked for, so a saved model can be asked of other rows."""

import numpy as np
import pandas as pd
import pytest

import linbayes as lb
from linbayes.io.open import open_table
from linbayes.io.options import Reading
from linbayes.model.fitting.fit import fit_table
from tests.support import same_models, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
DATA, OTHER = wide_table(), wide_table(seed=1)
CLASSES = sorted(DATA["k"].unique())
CALLS = {
    "baseline": ("y ~ a + g", "ols", {"baseline": {"g": "south"}}),
    "no intercept": ("y ~ a + b", "auto", {"fit_intercept": False}),
    "event": ("c ~ a", "auto", {"event": "no", "link": "probit"}),
    "order": ("r ~ a", "auto", {"order": np.arange(2, -3, -1)}),
    "priors by class": ("k ~ a + b", "lda", {"priors": pd.Series([0.2, 0.3, 0.5], CLASSES)}),
    "priors in order": ("k ~ a + b", "qda", {"priors": np.array([0.2, 0.3, 0.5])}),
    "infinite C": ("c ~ a", "logistic", {"C": np.inf}),
    "folds": ("y ~ a + b", "lasso", {"alpha": "cv", "cv": np.int64(4)}),
    "weights": ("m ~ a", "poisson", {"weights": "w", "weight_type": "sampling", "cluster": "h"}),
    "stated prior": ("y ~ a", "auto", {"prior": lb.Prior({"a": (3, 1)})}),
    "known errors": ("y ~ a + (1 | h)", "reml", {"se": "v"}),
    "noise": ("y ~ s(a)", "auto", {"noise": "~ b"}),
    "censored": ("Surv(u, g) ~ a", "cox", {"censored": ("east", "north")}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_saved_specification_gives_the_same_call_on_other_rows(name, tmp_path):
    formula, model, options = CALLS[name]
    lb.fit(formula, DATA, model, **options).save(tmp_path / "m.json")
    spec = lb.load(tmp_path / "m.json")._state.spec
    refitted = lb.Model(fit_table(spec, open_table(OTHER, Reading())))
    expected = lb.fit(formula, OTHER, model, **options)
    same_models(refitted, expected, DATA)


def test_editing_an_option_after_the_fit_changes_no_fold():
    order = [-2, -1, 0, 1, 2]
    model = lb.fit("r ~ a", DATA, "ordinal", order=order)
    before = model.validate(DATA, folds=3)
    order[:2] = -1, -2
    after = model.validate(DATA, folds=3)
    assert after == before


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("ols", {"clustre": "h"}, 'no option "clustre".*"cluster"'),
        ("lasso", {"cv": 3, "alpha": 0.1}, "cv has no effect"),
        ("ols", {"weight_type": "sampling"}, "no effect without weights"),
        ("reml", {"se": "v", "weights": "w"}, "Give it or weights"),
        ("ols", {"impute": "yes"}, "True or False"),
        ("ols", {"fit_intercept": "False"}, "True or False"),
        ("probit", {}, 'link="probit"'),
    ],
)
def test_what_no_table_could_make_right_is_refused_before_any_is_opened(model, options, message):
    with pytest.raises(lb.InputError, match=message):
        lb.fit("y ~ a", "no such file.csv", model, **options)


def test_options_may_be_numpy_values_or_pandas_series():
    given = lb.fit("y ~ a + g", DATA, sigma=np.int64(3), baseline=pd.Series({"g": "south"}))
    same_models(given, lb.fit("y ~ a + g", DATA, sigma=3.0, baseline={"g": "south"}), DATA)


def test_one_class_is_not_both_the_event_and_the_baseline():
    with pytest.raises(lb.InputError, match="both the event and the baseline"):
        lb.fit("c ~ a", DATA, event="yes", baseline={"c": "yes"})
