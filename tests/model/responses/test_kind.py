"""What every kind of response must do alike."""

from functools import cache

import numpy as np
import pytest

import linbayes as lb
from linbayes.model.predicting.request import Request
from linbayes.model.responses.registry import KINDS, response_of
from linbayes.model.scoring.evaluation import labelled_rows
from tests.support import close, wide_table

pytestmark = pytest.mark.filterwarnings("ignore::linbayes.DataWarning")
DATA = wide_table(400)
DATA = DATA.with_columns(trials=DATA["m"] + DATA["o"] + 1).with_columns(
    share=DATA["m"] / (DATA["m"] + DATA["o"] + 1)
)
MODELS = {
    "Numbers": ("y ~ a + b + g", "bayes-linear", {}),
    "CensoredNumbers": ("between(lo, hi) ~ a + b + g", "tobit", {}),
    "EventTimes": ("Surv(u, e) ~ a + b + g", "weibull", {}),
    "HazardTimes": ("Surv(u, e) ~ a + b + g", "bayes-hazard", {}),
    "CompetingTimes": ("Surv(u, end) ~ a + b + g", "cox", {"censored": "alive"}),
    "Classes": ("c ~ a + b + g", "bayes-logistic", {}),
    "Ratings": ("r ~ a + b + g", "bayes-ordinal", {}),
    "Trials": ("cbind(m, o + 1) ~ a + b + g", "logistic", {}),
    "Proportions": ("share ~ a + b + g", "logistic", {"weights": "trials"}),
}


@cache
def fitted(kind):
    formula, model, options = MODELS[kind]
    return lb.fit(formula, DATA, model, **options)


def test_each_listed_kind_has_a_model_here():
    assert {kind.__name__ for kind in KINDS} == MODELS.keys()


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_has_the_same_kind_after_loading(kind, tmp_path):
    fitted(kind).save(tmp_path / "m.json")
    for model in fitted(kind), lb.load(tmp_path / "m.json"):
        assert type(response_of(model._state)).__name__ == kind


@pytest.mark.parametrize("kind", MODELS)
def test_the_rows_of_a_sound_model_lie_evenly_in_their_distributions(kind):
    """The middle of P(Y < y) and P(Y ≤ y) has a mean of a half, for any kind of response."""
    state = fitted(kind)._state
    request = Request(state)
    (rows,) = labelled_rows(request, state.table(DATA)).parts
    below, at_most = request.response.cumulative_spans(request, rows, 0, held_out=False)
    assert len(below) == len(DATA) and ((below >= 0) & (below <= at_most + 1e-12)).all()
    close(np.mean(below + at_most) / 2, 0.5, 0, 0.03)


@pytest.mark.parametrize("kind", MODELS)
def test_an_option_of_another_kind_is_refused(kind):
    is_of_classes = fitted(kind).classes is not None
    foreign = {"quantiles": [0.5]} if is_of_classes else {"threshold": 0.3}
    with pytest.raises(lb.InputError):
        fitted(kind).predict(DATA, **foreign)
