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


NUMBER = pl.col("visit").str.slice(1).cast(int)


@pytest.mark.parametrize("by", ["arm", "visit"])
def test_a_column_that_the_arm_and_the_visit_decide_is_filled_from_the_same_arm(by):
    on = ((pl.col("arm") == "treated") & (NUMBER > 2)).cast(int)
    data, whole = (trial(80, dropout=share).with_columns(on=on) for share in (0.5, 0))
    model = lb.fit("y ~ before + arm + on + visit + us(visit | id)", data, "reml")
    same_tables(model.means(None, data, by=by), model.means(None, whole, by=by))


def test_any_other_changing_column_is_borrowed_from_like_subjects_and_named():
    data, whole = (
        trial(200, dropout=share).with_columns(dose=pl.col("w") + 10 * (pl.col("id") % 2))
        for share in (0.5, 0)
    )
    model = lb.fit("y ~ dose + visit + us(visit | id)", data, "reml")
    with pytest.warns(lb.DataWarning, match="Nothing says what dose would have been"):
        found = model.means(None, data, by="arm")
    close(found["estimate"], model.means(None, whole, by="arm")["estimate"], 0, 0.02)
    same_tables(model.effects("dose", data, at=[1, 2]), model.effects("dose", whole, at=[1, 2]))


def test_a_repeated_row_is_named_where_it_keeps_missed_visits_out():
    model = lb.fit(FORMULA, data := trial(30), "reml")
    with pytest.warns(lb.DataWarning, match="several rows at one visit.*drop the repeats"):
        model.means("arm", pl.concat([data, data[:1]]), by="visit")
    whole = trial(30, dropout=0)
    same_tables(model.means("arm", pl.concat([whole, whole])), model.means("arm", data))


@pytest.mark.filterwarnings("ignore:Dropped")
def test_a_visit_with_no_responses_yet_is_left_out():
    data = trial(30)
    interim = data.with_columns(y=pl.when(NUMBER < 4).then("y"))
    model = lb.fit(FORMULA, interim, "reml")
    with pytest.warns(lb.DataWarning, match='has no responses: the visit "v04"'):
        found = model.effects("arm", interim, by="visit")
    same_tables(found, model.effects("arm", interim.drop_nulls(), by="visit"))
    with pytest.raises(lb.InputError, match=r"never saw.*Drop such rows"):
        model.effects("arm", data, by="visit")
