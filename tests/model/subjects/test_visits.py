"""Means and effects in a model of repeated visits are of every subject, whoever dropped out."""

import polars as pl
import pytest

import linbayes as lb
from tests.support import close, same_tables
from tests.trials import FORMULA, trial


def test_least_squares_means_match_emmeans():
    """Those are of R's mmrm, with `at` the subjects' mean of the baseline."""
    data = trial(30, holes=0.1)
    table = lb.fit(FORMULA, data, "reml", errors="kenward-roger").means("arm", data, by="visit")
    expected = [
        [9.2679486, 0.64527865, 24.353765],
        [9.8108866, 0.64547715, 24.345032],
        [9.8126884, 1.16298236, 24.662442],
        [10.7630874, 1.19635324, 25.686483],
    ]
    close(table[[0, 1, 6, 7]]["estimate", "std_error", "df"], expected, 1e-4)


@pytest.mark.parametrize("name", ["reml", "bayes-linear"])
def test_dropout_does_not_bias_the_means(name):
    data, whole = trial(4000, dropout=0.6), trial(4000, dropout=0)
    model = lb.fit(FORMULA, data, name)
    found = model.means("arm", data, by="visit")
    same_tables(found, model.means("arm", whole, by="visit"))
    assert ((found["estimate"][-2:] - pl.Series([8, 11])).abs() < 3 * found["std_error"][-2:]).all()
    stayers = data.filter(visit="v04")
    assert (model.means("arm", stayers)["estimate"] < found["estimate"][-2:] - 0.3).all()


def test_an_effect_that_depends_on_the_baseline_is_averaged_over_all_subjects():
    data, whole = trial(200, dropout=0.6), trial(200, dropout=0)
    model = lb.fit("y ~ before * arm * visit + us(visit | id)", data, "reml")
    for asked in {}, {"by": "visit"}, {"given": {"visit": "v04"}}:
        same_tables(model.effects("arm", data, **asked), model.effects("arm", whole, **asked))
    same_tables(model.means("visit", data, by="arm"), model.means("visit", whole, by="arm"))
